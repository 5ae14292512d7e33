//! The tables.

use thermocline_tests::Program::Thermocline;

use super::{Outcome, Row, Section};
use crate::plan::Plan;
use crate::sample::{Metric, Sample, figure};
use crate::target::{Base, Bound, Target, Verdict};

pub fn preamble(plan: &Plan, machine: &str) -> String {
    let size = plan.pick("Quick", "Full");
    let shrunk = match plan.percent {
        100 => String::new(),
        percent => format!(", **with data shrunk to {percent}%**"),
    };
    format!(
        "# Benchmark\n\n\
         {size} size{shrunk}, on {machine}. The load generator shares those cores.\n\n\
         The servers take turns. A figure is the median of a row's rounds ({}, unless its section \
         says otherwise); the slowest reply and peak RSS are the worst of them. CPU is per request \
         and includes background work. The ceiling is the rate at which Thermocline's execution \
         lock would never be free. The page cache is warm, except in rows named `dropped`. Redis \
         has no memory limit.\n\n",
        plan.rounds()
    )
}

/// Of a ranking, it shows only the worst `ranks_max` rows.
pub fn section(section: &Section, ranks_max: usize) -> String {
    let mut text = format!("## {}\n\n{}\n\n", section.name, section.description);
    if !section.ranking.is_empty() {
        text += &ranking(section, ranks_max);
    } else if !section.rows.is_empty() {
        let mut metrics = Sample::metrics(section.outcomes().flat_map(|it| &it.result));
        metrics.remove(&Metric::MaxMemory);
        let metrics = Vec::from_iter(metrics);
        let header = ["row", "settings", "server"].into_iter();
        let lines = section.rows.iter().flat_map(|row| row_lines(row, &metrics));
        text += &table(header.chain(metrics.iter().map(|it| it.name())).collect(), lines.collect());
    }
    text
}

/// A line per row, with Thermocline's figures and those that they are held against.
fn ranking(section: &Section, ranks_max: usize) -> String {
    let Section { ranking, rows, .. } = section;
    let mut columns = vec![(Thermocline, Metric::Rate), (Thermocline, Metric::ServerCpu)];
    match ranking[0].target.base {
        Base::Peer(peer) => columns.extend([(peer, Metric::Rate), (peer, Metric::ServerCpu)]),
        Base::Own(metric) => columns.push((Thermocline, metric)),
        Base::Nothing | Base::Row(_) => {}
    }
    let titles = columns.iter().map(|&(program, metric)| match program {
        Thermocline => metric.name().to_owned(),
        peer => format!("{peer:?}'s {}", metric.name().trim_start_matches("server ")),
    });
    let titles: Vec<_> = titles.collect();
    let mut header = vec!["row", "ratio", "target", "data"];
    header.extend(titles.iter().map(String::as_str));

    let mut lines = Vec::new();
    for verdict in ranking.iter().take(ranks_max) {
        let Some(row) = rows.iter().find(|row| row.name == verdict.row) else { continue };
        let ratio = match verdict.value.map(times) {
            Some(ratio) if verdict.is_met() == Some(false) => format!("**{ratio}**"),
            ratio => ratio.unwrap_or_default(),
        };
        let mut line = vec![row.name.clone(), ratio, bound(&verdict.target), row.settings.clone()];
        for &(program, metric) in &columns {
            line.push(row.get(program, metric).map(|it| metric.format(it)).unwrap_or_default());
        }
        lines.push(line);
    }
    let count = |state| ranking.iter().filter(|verdict| verdict.is_met() == state).count();
    let (met, missed, unknown) = (count(Some(true)), count(Some(false)), count(None));
    format!(
        "{missed} rows miss their target, {met} meet it, and {unknown} have no ratio. \
         The worst {} follow.\n\n{}",
        lines.len(),
        table(header, lines)
    )
}

/// A line per server, then one per peer with Thermocline's figures divided by that peer's.
fn row_lines(row: &Row, metrics: &[Metric]) -> Vec<Vec<String>> {
    let line = |server: String, cell: &dyn Fn(Metric) -> Option<String>| {
        let cells = metrics.iter().map(|&metric| cell(metric).unwrap_or_default());
        [row.name.clone(), row.settings.clone(), server].into_iter().chain(cells).collect()
    };
    let mut lines = Vec::new();
    for Outcome { program, result } in &row.outcomes {
        let server = format!("{program:?}{}", if result.is_err() { " **failed**" } else { "" });
        lines.push(line(server, &|metric| Some(metric.format(row.get(*program, metric)?))));
    }
    for peer in row.outcomes.iter().map(|it| it.program).filter(|&it| it != Thermocline) {
        let ratio = |metric| {
            let ratio = row.get(Thermocline, metric)? / row.get(peer, metric)?;
            let is_input = matches!(metric, Metric::Requests | Metric::RawBytes);
            (ratio.is_finite() && !is_input).then(|| times(ratio))
        };
        if ratio(Metric::PeakRss).is_some() {
            lines.push(line(format!("*ratio to {peer:?}*"), &ratio));
        }
    }
    lines
}

/// Every target with its verdict, then every failure.
pub fn summary(sections: &[Section]) -> String {
    let verdicts = || sections.iter().flat_map(|it| it.verdicts.iter().map(|one| (it.name, one)));
    let count = |state| verdicts().filter(|(_, verdict)| verdict.is_met() == state).count();
    let (met, missed, unknown) = (count(Some(true)), count(Some(false)), count(None));
    let mut text = format!("## Targets\n\n{met} met, {missed} missed, {unknown} not measured.\n\n");
    let lines = verdicts().map(|(scenario, verdict)| verdict_line(scenario, verdict));
    text += &table(vec!["row", "figure", "Thermocline", "target", "verdict"], lines.collect());

    let mut failures = String::new();
    for Section { name, rows, failure, .. } in sections {
        failures.extend(failure.iter().map(|reason| format!("- {name}: {}\n", code(reason))));
        for row in rows {
            for Outcome { program, result } in &row.outcomes {
                if let Err(reason) = result {
                    failures += &format!("- {name}/{}, {program:?}: {}\n", row.name, code(reason));
                }
            }
        }
    }
    if failures.is_empty() { text } else { format!("{text}## Failures\n\n{failures}") }
}

fn verdict_line(scenario: &str, verdict: &Verdict) -> Vec<String> {
    let Verdict { row, target, value } = verdict;
    let metric = target.metric.name();
    let what = match &target.base {
        Base::Nothing => metric.to_owned(),
        Base::Peer(peer) => format!("{metric} ÷ {peer:?}'s"),
        Base::Own(other) => format!("{metric} ÷ {}", other.name()),
        Base::Row(other) => format!("{metric} ÷ that of {other}"),
    };
    let state =
        verdict.is_met().map_or("not measured", |met| if met { "met" } else { "**MISSED**" });
    let value = value.map(|value| show(target, value)).unwrap_or_default();
    vec![format!("{scenario}/{row}"), what, value, bound(target), state.to_owned()]
}

fn show(target: &Target, value: f64) -> String {
    match target.base {
        Base::Nothing => target.metric.format(value),
        _ => times(value),
    }
}

fn bound(target: &Target) -> String {
    match target.bound {
        Bound::AtLeast(bound) => format!("≥ {}", show(target, bound)),
        Bound::AtMost(bound) => format!("≤ {}", show(target, bound)),
    }
}

fn times(ratio: f64) -> String {
    format!("{}x", figure(ratio))
}

/// The first line of a server's words, as text that Markdown leaves alone.
fn code(text: &str) -> String {
    let line = text.lines().next().unwrap_or_default();
    format!("`{}`", line.replace(|it: char| it == '`' || it.is_control(), "'"))
}

/// Padded, so that it reads well in a terminal too.
fn table(header: Vec<&str>, mut lines: Vec<Vec<String>>) -> String {
    lines.insert(0, header.iter().map(|&it| it.to_owned()).collect());
    let width =
        |column: usize| lines.iter().map(|it| it[column].chars().count()).fold(3, usize::max);
    let widths: Vec<_> = (0..header.len()).map(width).collect();
    lines.insert(1, widths.iter().map(|&width| "-".repeat(width)).collect());
    let render = |line: &Vec<String>| {
        let cells = line.iter().zip(&widths).map(|(cell, &width)| format!("| {cell:width$} "));
        cells.collect::<String>() + "|\n"
    };
    lines.iter().map(render).collect::<String>() + "\n"
}
