//! How well reads share the data: what a second worker gains, and what any number could.

use anyhow::Result;
use thermocline_tests::Program::Thermocline;

use super::rows::Datasets;
use super::table::{self, Flag};
use super::{HOT_SETUP, begin, hot_scale, hot_trial};
use crate::data::{self, Profile, user};
use crate::load::Load;
use crate::sample::Metric;
use crate::scenarios::Scenario;
use crate::stage::Stage;
use crate::subject::Subject;
use crate::target::{Base, Target};

pub const SCENARIO: Scenario = Scenario {
    name: "wide-workers",
    summary: "Costly reads with two workers, against one: named likewise",
    peers: &[],
    extras: &[],
    run: costly_reads,
};

pub const CEILING: Scenario = Scenario {
    name: "wide-ceiling",
    summary: "The rate that the time under exclusive access allows, at 90% reads: get-set",
    peers: &[],
    extras: &[],
    run: ceiling,
};

fn costly_reads(stage: &mut Stage) -> Result<()> {
    begin(stage, "Costly reads of hot data with `io-threads 2`, against `io-threads 1`.");
    let lines = table::parse(table::COMMANDS)?;
    let mut datasets = Datasets::new(hot_scale(stage.plan));
    let mut rows = Vec::new();
    for line in lines.iter().filter(|line| line.has(Flag::Costly)) {
        let last = line.data[line.data.len() - 1];
        rows.extend(datasets.row(line, last, |name| stage.wants_row(name)));
    }
    if rows.is_empty() {
        return Ok(());
    }
    let workers = |count: u32| vec![("io-threads", count.to_string())];
    let mut single = Subject::start_with(Thermocline, HOT_SETUP, workers(1))?;
    datasets.load(&mut single)?;
    stage.start_with(HOT_SETUP, |_| workers(2));
    stage.prepare("loading", |subject| datasets.load(subject).and_then(|()| single.settle()));

    let trial = hot_trial(stage.plan);
    let target = Target::at_least(Metric::Rate, 1.6, Base::Own(Metric::OneWorkerRate));
    for row in &rows {
        stage.note_size(row.dataset.describe());
        stage.measure(&row.name, std::slice::from_ref(&target), |subject| {
            let alone = row.measure(&mut single, trial)?.get(Metric::Rate);
            Ok(row.measure(subject, trial)?.with(Metric::OneWorkerRate, alone))
        });
    }
    stage.judge_ranked_mean(target);
    Ok(())
}

fn ceiling(stage: &mut Stage) -> Result<()> {
    let keys = stage.plan.size(100_000, 100_000);
    stage.describe(format!(
        "50 clients, 16 requests deep, pick evenly among {keys} hot JSON profiles. A tenth of the \
         requests, at random, are SETs, and the others GETs."
    ));
    stage.start(HOT_SETUP);
    stage.prepare("loading", |subject| data::fill_profiles(subject, keys));
    let load = Load::PIPELINED.lasting(stage.plan.trial_time());
    let target = Target::at_least(Metric::LockCeiling, 10e6, Base::Nothing);
    stage.measure("get-set", &[target], |subject| {
        subject.run(load, |request, turn| {
            let key = user(turn.below(keys));
            if turn.below(10) == 0 {
                request.arg("SET").arg(key).arg(Profile(turn.below(1 << 24)));
            } else {
                request.arg("GET").arg(key);
            }
        })
    });
    Ok(())
}
