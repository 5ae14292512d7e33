//! Whether the hit-rate curve is right, and what it costs.

use std::cell::Cell;
use std::thread;
use std::time::Duration;

use anyhow::Result;

use super::Scenario;
use crate::data::{self, Text, user};
use crate::load::{Load, Request, Turn};
use crate::random::{Shuffle, Zipf};
use crate::sample::{Metric, Sample};
use crate::stage::Stage;
use crate::subject::{Fsync, Setup, Subject};
use crate::target::{Base, Target};

pub const SCENARIO: Scenario = Scenario {
    name: "curve",
    summary: "Estimated hit rates against real ones, and their cost: uniform zipf shifting cost",
    peers: &[],
    extras: &[],
    run,
};

const SETUP: Setup = Setup { memory_mb: 128, fsync: Fsync::EverySecond };
const KEYS: u64 = 400_000;
const VALUE_BYTES: usize = 1000;

/// The first is the size at which the estimates are made.
const FACTORS: [f64; 4] = [1.0, 2.0, 4.0, 0.5];

fn run(stage: &mut Stage) -> Result<()> {
    let requests = stage.plan.size(5 * KEYS, 10 * KEYS);
    stage.describe(format!(
        "{KEYS} values of {VALUE_BYTES} bytes of JSON get {requests} pipelined requests in 128mb, and \
         the curve is read. Then `maxmemory` is set to each other size, and the same load runs as long \
         again before its hit rate is measured. `zipf` has the exponent 0.99 and 5% SETs. `shifting` \
         reads evenly in a window of a quarter of the keys, which moves on by one key in four requests. \
         The `cost` rows turn the curve off and on in one server. With 3,000 keys it samples them all."
    ));
    let (zipf, ids, turns) = (Zipf::new(KEYS, 0.99), Shuffle::new(KEYS), Cell::new(0));
    let get = |request: &mut Request, id| _ = request.arg("GET").arg(user(id));
    let uniform = |request: &mut Request, turn: &mut Turn| get(request, turn.below(KEYS));
    let skewed = |request: &mut Request, turn: &mut Turn| {
        let id = ids.at(zipf.sample(&mut turn.random));
        match turn.below(20) {
            0 => _ = request.arg("SET").arg(user(id)).arg(Text(turn.number, VALUE_BYTES)),
            _ => get(request, id),
        }
    };
    let shifting = |request: &mut Request, turn: &mut Turn| {
        get(request, (turns.replace(turns.get() + 1) / 4 + turn.below(KEYS / 4)) % KEYS);
    };
    stage.start(SETUP);
    stage.prepare("loading", |subject| {
        subject.fill(&["MSET"], KEYS, |request, id| {
            _ = request.arg(user(id)).arg(Text(id, VALUE_BYTES))
        })
    });
    measure_accuracy(stage, "uniform", requests, uniform);
    measure_accuracy(stage, "zipf", requests, skewed);
    measure_accuracy(stage, "shifting", requests, shifting);
    if stage.wants("cost") {
        stage.prepare("resizing", |subject| subject.set_memory(SETUP.memory_mb));
        measure_cost(stage, "cost-zipf", skewed);
        stage.start(SETUP);
        stage.prepare("loading", |subject| data::fill_profiles(subject, 100_000));
        measure_cost(stage, "cost-hot-100000", |request, turn| get(request, turn.below(100_000)));
        measure_cost(stage, "cost-hot-3000", |request, turn| get(request, turn.below(3000)));
    }
    Ok(())
}

fn measure_accuracy(
    stage: &mut Stage,
    name: &str,
    requests: u64,
    make: impl Fn(&mut Request, &mut Turn),
) {
    if !stage.wants(name) {
        return;
    }
    let mut estimates = Vec::new();
    for (index, factor) in FACTORS.into_iter().enumerate() {
        let memory_mb = (factor * SETUP.memory_mb as f64) as u64;
        stage.note_size(format!("{memory_mb}mb"));
        let target = Target::at_most(Metric::EstimateError, 0.05, Base::Nothing);
        stage.measure_or_prepare(&format!("{name}-{factor}x"), &[target], |subject| {
            subject.set_memory(memory_mb)?;
            subject.send(Load::PIPELINED.requests(requests), &make)?;
            if index == 0 {
                let estimate = |it| subject.info_figure("tiers", &format!("hit_rate_at_{it}x"));
                estimates = FACTORS.into_iter().map(estimate).collect::<Result<_>>()?;
            }
            let sample = subject.run(Load::PIPELINED.requests(requests / 5), &make)?;
            let error = sample.get(Metric::HitRate).map(|real| (real - estimates[index]).abs());
            Ok(sample.with(Metric::Estimate, estimates[index]).with(Metric::EstimateError, error))
        });
    }
}

/// The target is finer than a round's noise, so there are many short ones.
fn measure_cost(stage: &mut Stage, name: &str, make: impl Fn(&mut Request, &mut Turn)) {
    let load = Load::PIPELINED.requests(stage.plan.size(300_000, 1_000_000));
    let trial = |subject: &mut Subject, is_on: bool| {
        subject.ask(&format!("CONFIG SET hit-rate-curve {}", if is_on { "yes" } else { "no" }))?;
        // The server looks at the setting ten times a second, and must then find its sampling rates.
        thread::sleep(Duration::from_millis(200));
        subject.send(load, &make)?;
        subject.run(load, &make)
    };
    let mut starts_on = false;
    let target = Target::at_most(Metric::CpuRatio, 1.02, Base::Nothing);
    stage.measure_rounds(name, &[target], stage.plan.rounds_or(10, 20), |subject| {
        starts_on = !starts_on;
        let (first, second) = (trial(subject, starts_on)?, trial(subject, !starts_on)?);
        let (on, off): (Sample, Sample) = if starts_on { (first, second) } else { (second, first) };
        let cpu = on.get(Metric::ServerCpu).zip(off.get(Metric::ServerCpu));
        Ok(on.with(Metric::CpuRatio, cpu.map(|(on, off)| on / off)))
    });
}
