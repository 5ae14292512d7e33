//! How writes and reads fare as the data grows to many times the memory, against Kvrocks.

use anyhow::Result;
use thermocline_tests::Program::Kvrocks;

use super::Scenario;
use crate::data::{self, Text, user};
use crate::load::{Argument, Load, Nulls, Request, Turn};
use crate::machine::{self, PageCache};
use crate::random::Shuffle;
use crate::sample::{Metric, Sample};
use crate::stage::Stage;
use crate::subject::{Fsync, Setup, Subject};
use crate::target::{Base, Target};

pub const SCENARIO: Scenario = Scenario {
    name: "growth",
    summary: "Data far past 128mb: small-set-3m small-get-3m small-set-30m small-get-30m set-4kb \
              zadd-10m",
    peers: &[Kvrocks],
    extras: &[],
    run,
};

const SETUP: Setup = Setup { memory_mb: 128, fsync: Fsync::EverySecond };

fn run(stage: &mut Stage) -> Result<()> {
    stage.describe(
        "50 clients, 16 requests deep. The `small` rows draw from 40 million names: the last 3 \
         million SETs of 100 bytes before each size is reached, and then GETs. `set-4kb` writes \
         500,000 new values, and `zadd-10m` 10 million members in random order. `written` counts \
         from the server's start to the last write's end, and `raw bytes` are those of all names and values sent."
            .to_owned(),
    );
    if stage.wants("small") {
        small_values(stage);
    }
    if stage.wants_row("set-4kb") {
        let count = stage.plan.size(500_000, 500_000);
        stage.start(SETUP);
        stage.measure_once("set-4kb", &[Target::rate(1.5, Kvrocks), written(2.5)], |subject| {
            let sample = subject.run(Load::PIPELINED.requests(count), |request, turn| {
                request.arg("SET").arg(user(turn.number)).arg(Text(turn.number, 4096));
            })?;
            let sample = with_written(sample, subject, count, 4096);
            subject.rest()?;
            sample
        });
    }
    if stage.wants_row("zadd-10m") {
        let count = stage.plan.size(10_000_000, 10_000_000);
        let order = Shuffle::new(count);
        stage.start(SETUP);
        stage.measure_once("zadd-10m", &[Target::rate(1.5, Kvrocks)], |subject| {
            let sample = subject.run(Load::PIPELINED.requests(count), |request, turn| {
                data::score_player(request.arg("ZADD").arg("board"), order.at(turn.number));
            })?;
            let written = machine::written_bytes(subject.server.pid())?;
            subject.rest()?;
            Ok(sample.with(Metric::Written, written))
        });
    }
    Ok(())
}

fn small_values(stage: &mut Stage) {
    let plan = stage.plan;
    let names = plan.size(40_000_000, 40_000_000);
    let step = plan.size(3_000_000, 3_000_000);
    let set = |request: &mut Request, turn: &mut Turn| {
        request.arg("SET").arg(user(turn.below(names))).arg(Text(turn.below(1 << 32), 100));
    };
    let rate = Target::rate(1.5, Kvrocks);
    stage.start(SETUP);
    let mut steps_done = 0;
    for (size, steps, targets) in
        [("3m", 1, vec![rate.clone()]), ("30m", 10, vec![rate.clone(), written(4.0)])]
    {
        let [set_row, get_row] = ["set", "get"].map(|command| format!("small-{command}-{size}"));
        if steps_done > 0 && !stage.wants_row(&set_row) && !stage.wants_row(&get_row) {
            return;
        }
        stage.measure_or_prepare(&set_row, &targets, |subject| {
            // No pause comes before the measured writes, so they meet compactions as those stand.
            subject.send(Load::PIPELINED.requests((steps - steps_done - 1) * step), set)?;
            let sample = subject.run(Load::PIPELINED.requests(step), set)?;
            let sample = with_written(sample, subject, steps * step, 100);
            subject.rest()?;
            sample
        });
        steps_done = steps;
        stage.prepare("filling the page cache", |it| PageCache::Warm.apply(it.server.dir()));
        let load = Load::PIPELINED.lasting(3 * plan.trial_time()).with_nulls(Nulls::Accepted);
        stage.measure(&get_row, std::slice::from_ref(&rate), |subject| {
            subject.run(load, |request, turn| _ = request.arg("GET").arg(user(turn.below(names))))
        });
    }
}

fn written(times: f64) -> Target {
    Target::at_most(Metric::Written, times, Base::Own(Metric::RawBytes))
}

/// Adds what the server has written for `count` values of `value_len` bytes.
fn with_written(sample: Sample, subject: &Subject, count: u64, value_len: usize) -> Result<Sample> {
    let name_len = (0..1000).map(|id| user(id).to_vec().len()).sum::<usize>() as f64 / 1000.0;
    Ok(sample
        .with(Metric::Written, machine::written_bytes(subject.server.pid())?)
        .with(Metric::RawBytes, count as f64 * (name_len + value_len as f64)))
}
