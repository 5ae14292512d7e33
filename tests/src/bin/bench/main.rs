//! The benchmark: Thermocline, Redis and Kvrocks take turns at the same work under equal settings.
//!
//! A scenario (`scenarios`) puts servers on a `Stage` and measures rows. A row is the median of
//! several rounds of a trial, which mostly sends a `Load` to a `Subject`.

mod data;
mod load;
mod machine;
mod plan;
mod random;
mod report;
mod sample;
mod scenarios;
mod stage;
mod subject;
mod target;

use std::fs;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::Parser;

use crate::plan::Plan;
use crate::report::{chart, markdown};
use crate::scenarios::SCENARIOS;
use crate::stage::Stage;

/// The saved tables have all the rows of a ranking.
const PRINTED_RANKS_MAX: usize = 40;

fn main() -> Result<ExitCode> {
    let plan = Plan::parse();
    if plan.list {
        SCENARIOS.iter().for_each(|it| println!("{:16}{}", it.name, it.summary));
        return Ok(ExitCode::SUCCESS);
    }
    let chosen: Vec<_> = SCENARIOS.iter().filter(|it| plan.selects_scenario(it.name)).collect();
    ensure!(!chosen.is_empty(), "no scenario has that name: see --list");
    machine::ensure_temp_dir_is_on_disk()?;
    fs::create_dir_all(&plan.out).with_context(|| plan.out.display().to_string())?;
    let path = plan.out.join(plan.report_name());
    let (tables, drawing) = (path.with_extension("md"), path.with_extension("svg"));

    let started = Instant::now();
    let mut text = markdown::preamble(&plan, &machine::describe()?);
    print!("{text}");
    let mut sections = Vec::new();
    for (index, scenario) in chosen.iter().enumerate() {
        let seconds = started.elapsed().as_secs();
        eprintln!("[{}/{}, {seconds} s] {}", index + 1, chosen.len(), scenario.name);
        let section = Stage::perform(&plan, scenario);
        if section.rows.is_empty() && !section.failed() {
            continue;
        }
        print!("{}", markdown::section(&section, PRINTED_RANKS_MAX));
        text += &markdown::section(&section, usize::MAX);
        sections.push(section);
        // Saved as it goes, so that an interrupted run keeps what it measured.
        fs::write(&tables, text.clone() + &markdown::summary(&sections))?;
        fs::write(&drawing, chart::draw(&sections))?;
    }
    ensure!(!sections.is_empty(), "no row has that name: see --list");
    print!("{}", markdown::summary(&sections));
    let seconds = started.elapsed().as_secs();
    eprintln!("Took {seconds} s. Saved {} and {}", tables.display(), drawing.display());
    Ok(if sections.iter().any(|it| it.failed()) { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
