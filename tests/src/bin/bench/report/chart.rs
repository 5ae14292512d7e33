//! The chart: a bar for each target that compares Thermocline's speed with a peer's.

use super::Section;
use crate::sample::figure;
use crate::target::{Base, Bound, Verdict};

const WIDTH: usize = 900;
const TOP: usize = 70;
const LINE: usize = 18;
/// The axis is logarithmic, and reaches this many doublings to each side of 1x.
const DOUBLINGS: i32 = 3;

fn x_of(ratio: f64) -> f64 {
    600.0 + 80.0 * ratio.log2().clamp((-DOUBLINGS).into(), DOUBLINGS.into())
}

pub fn draw(sections: &[Section]) -> String {
    let verdicts = sections.iter().flat_map(|it| it.verdicts.iter().map(|one| (it.name, one)));
    let (mut bars, mut bottom) = (String::new(), TOP);
    for (scenario, verdict) in verdicts {
        if let Some(bar) = bar(scenario, verdict, bottom) {
            bars += &bar;
            bottom += LINE;
        }
    }
    let grid = (-DOUBLINGS..=DOUBLINGS).map(|power| {
        let ratio = 2_f64.powi(power);
        let (x, y, colour) = (x_of(ratio), TOP - 8, if power == 0 { "#555" } else { "#ddd" });
        format!(
            "<path d='M{x} {TOP}V{bottom}' stroke='{colour}'/>\
             <text x='{x}' y='{y}' text-anchor='middle'>{ratio}x</text>\n"
        )
    });
    let (grid, height) = (grid.collect::<String>(), bottom + LINE);
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{WIDTH}' height='{height}' \
         viewBox='0 0 {WIDTH} {height}' font-family='sans-serif' font-size='12'>\n\
         <rect width='100%' height='100%' fill='white'/>\n\
         <text x='12' y='22' font-size='15' font-weight='bold'>\
         Thermocline's throughput as a multiple of a peer's</text>\n\
         <text x='12' y='40'>A tick marks the target. Blue bars meet it; orange bars miss it. \
         What lies beyond the axis is drawn at its end.</text>\n\
         {grid}{bars}</svg>\n"
    )
}

fn bar(scenario: &str, verdict: &Verdict, top: usize) -> Option<String> {
    let Verdict { row, target, value } = verdict;
    let (Base::Peer(peer), Bound::AtLeast(bound)) = (&target.base, target.bound) else {
        return None;
    };
    let (one, end, tick, label) = (x_of(1.0), x_of((*value)?), x_of(bound), figure((*value)?));
    let colour = if verdict.is_met()? { "#2b7bba" } else { "#e07b22" };
    Some(format!(
        "<g transform='translate(0 {top})'>\
         <text x='12' y='13'>{scenario}/{row}, against {peer:?}</text>\
         <path d='M{one} 9H{end:.1}' stroke='{colour}' stroke-width='12'/>\
         <path d='M{tick:.1} 1V17' stroke='black' stroke-width='2'/>\
         <text x='892' y='13' text-anchor='end'>{label}x</text></g>\n"
    ))
}
