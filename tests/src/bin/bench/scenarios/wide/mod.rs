//! The `wide` scenarios, which time every data command and every way in, each for a moment.
//!
//! What is timed gets tuned, so a test fails if a data command has no row.

mod dataset;
mod growth;
mod kinds;
mod rows;
mod table;
mod template;
#[cfg(test)]
mod tests;
mod ways;
mod workers;

use anyhow::Result;
use thermocline_tests::Program::{self, Kvrocks, Redis, Thermocline};

use self::dataset::{Scale, Size};
pub use self::growth::SCENARIO as GROWTH;
use self::rows::{Datasets, Row, Trial};
use self::table::{Flag, Line};
use self::template::Slot;
pub use self::ways::SCENARIO as WAYS;
pub use self::workers::{CEILING, SCENARIO as WORKERS};
use super::Scenario;
use crate::data;
use crate::machine::PageCache;
use crate::plan::Plan;
use crate::stage::Stage;
use crate::subject::{Fsync, MoreSettings, Setup, Subject};
use crate::target::Target;

pub const HOT: Scenario = Scenario {
    name: "wide-hot",
    summary: "Every data command, hot: COMMAND[-VARIANT]:KIND-SIZE, such as zadd-new:zset-large",
    peers: &[Redis],
    extras: &[],
    run: hot,
};

pub const MODULES: Scenario = Scenario {
    name: "wide-modules",
    summary: "Every JSON and Bloom command, hot: named likewise",
    peers: &[Kvrocks],
    extras: &[],
    run: modules,
};

pub const COLD: Scenario = Scenario {
    name: "wide-cold",
    summary: "The rows of both, cold",
    peers: &[Kvrocks],
    extras: &[],
    run: cold,
};

const HOT_SETUP: Setup = Setup { memory_mb: 4096, fsync: Fsync::EverySecond };
const COLD_SETUP: Setup = Setup { memory_mb: 128, fsync: Fsync::EverySecond };

fn hot_scale(plan: &Plan) -> Scale {
    Scale { seed: plan.seed, elements: plan.size(60_000, 200_000), divisor: 1 }
}

fn hot_trial(plan: &Plan) -> Trial<'static> {
    Trial { time: plan.survey_time(), seed: plan.seed, is_cold: false, tls: None, second_port: 0 }
}

/// What the peers need to be measured fairly in so short a time.
fn peer_settings(program: Program) -> MoreSettings {
    match program {
        // Its child would take a core from whichever rows came next.
        Redis => vec![("auto-aof-rewrite-percentage", "0".to_owned())],
        // Its indexes and filters then stay, as ours do, when its cache is emptied.
        Kvrocks => vec![("rocksdb.cache_index_and_filter_blocks", "no".to_owned())],
        _ => Vec::new(),
    }
}

fn begin(stage: &mut Stage, about: &str) {
    let (seed, time) = (stage.plan.seed, stage.plan.survey_time());
    stage.survey();
    stage.describe(format!(
        "{about} A round has up to 16 clients, up to 16 requests deep, for {time:?}. A row gets \
         one, or three if it misses its target. Each of its commands counts as a request. \
         `--seed {seed}` repeats this run's data."
    ));
}

/// Starts the servers, loads the data of the chosen rows, and measures those.
fn measure_lines<'a>(
    stage: &mut Stage,
    lines: impl IntoIterator<Item = &'a Line>,
    settings: impl FnMut(Program) -> MoreSettings,
    trial: Trial,
    target: impl Fn(&Row) -> Target,
) -> Result<()> {
    let plan = stage.plan;
    let (setup, scale) = match trial.is_cold {
        true => (COLD_SETUP, Scale { elements: plan.size(250_000, 2_000_000), ..hot_scale(plan) }),
        false => (HOT_SETUP, hot_scale(plan)),
    };
    let mut datasets = Datasets::new(scale);
    let rows = datasets.rows(lines, |name| stage.wants_row(name));
    if rows.is_empty() {
        return Ok(());
    }
    stage.start_with(setup, settings);
    stage.prepare("loading", |subject| {
        ways::serve_all_slots(subject)?;
        datasets.load(subject)
    });
    if trial.is_cold {
        stage.prepare("loading profiles, among which the other keys lie", |subject| {
            data::fill_profiles(subject, plan.size(400_000, 4_000_000))?;
            subject.rest()?;
            PageCache::Warm.apply(subject.server.dir())
        });
    }
    for row in &rows {
        let needs_second = row.line.template.has(Slot::Port);
        let second = needs_second.then(|| Subject::start(Thermocline, HOT_SETUP)).transpose()?;
        let second_port = second.as_ref().map_or(0, |it| it.server.port());
        stage.note_size(row.dataset.describe());
        stage.measure(&row.name, &[target(row)], |subject| {
            row.measure(subject, Trial { second_port, ..trial })
        });
    }
    Ok(())
}

fn hot(stage: &mut Stage) -> Result<()> {
    begin(stage, "Every data command, on data that fits in memory.");
    let lines = table::parse(table::COMMANDS)?;
    let lines = lines.iter().filter(|line| !line.needs_module());
    measure_lines(stage, lines, peer_settings, hot_trial(stage.plan), |row| {
        Target::rate(if row.line.has(Flag::Scan) { 0.0 } else { 0.6 }, Redis)
    })?;
    stage.judge_ranked_mean(Target::rate(1.2, Redis));
    Ok(())
}

fn modules(stage: &mut Stage) -> Result<()> {
    begin(stage, "JSON documents of about 1 KB, 20 KB and 1 MB, and Bloom filters, in memory.");
    let lines = table::parse(table::COMMANDS)?;
    let lines = lines.iter().filter(|line| line.needs_module());
    measure_lines(stage, lines, peer_settings, hot_trial(stage.plan), |row| {
        let is_by_path = row.dataset.kind.name == "json" && !row.line.is_variant("all");
        let times = match row.line.command() {
            _ if is_by_path && row.size == Size::Large => 20.0,
            _ if is_by_path => 2.0,
            "bf.add" | "bf.exists" => 2.0,
            _ => 1.0,
        };
        Target::rate(times, Kvrocks)
    })
}

fn cold(stage: &mut Stage) -> Result<()> {
    begin(
        stage,
        "Every data command, on data that is read from the disk. Each time that a row has been \
         through its keys, our hot tier or Kvrocks's block cache is emptied, and the CPU time of \
         that counts as time of the row.",
    );
    let lines = table::parse(table::COMMANDS)?;
    let lines = lines.iter().filter(|line| !line.has(Flag::HotOnly));
    let trial = Trial { is_cold: true, ..hot_trial(stage.plan) };
    measure_lines(stage, lines, peer_settings, trial, |_| Target::rate(1.0, Kvrocks))?;
    stage.judge_ranked_mean(Target::rate(2.0, Kvrocks));
    Ok(())
}
