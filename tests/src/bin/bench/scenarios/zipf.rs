//! The workload that tiers are for: a few keys get most of the traffic.

use anyhow::Result;
use thermocline_tests::Program::{Kvrocks, Redis};

use super::{BOTH_PEERS, Scenario};
use crate::data::{self, Profile, user};
use crate::load::{Load, Request, Turn};
use crate::random::{Shuffle, Zipf};
use crate::stage::Stage;
use crate::subject::{Fsync, Setup};
use crate::target::Target;

pub const SCENARIO: Scenario = Scenario {
    name: "zipf",
    summary: "Skewed reads and writes on data 10x maxmemory: mixed",
    peers: BOTH_PEERS,
    extras: &[],
    run,
};

fn run(stage: &mut Stage) -> Result<()> {
    let plan = stage.plan;
    let count = plan.size(2_550_000, 5_100_000);
    stage.describe(format!(
        "{count} JSON profiles. 50 clients, 16 requests deep, send 90% GET and 10% SET to keys \
         drawn from Zipf's distribution with exponent 0.99."
    ));
    // Popularity has nothing to do with the order of loading.
    let (zipf, ids) = (Zipf::new(count, 0.99), Shuffle::new(count));
    let mixed = |request: &mut Request, turn: &mut Turn| {
        let key = user(ids.at(zipf.sample(&mut turn.random)));
        match turn.below(10) {
            0 => request.arg("SET").arg(key).arg(Profile(turn.below(count))),
            _ => request.arg("GET").arg(key),
        };
    };
    stage.start(Setup { memory_mb: plan.pick(64, 128), fsync: Fsync::EverySecond });
    stage.prepare("loading", |subject| data::fill_profiles(subject, count));
    stage.prepare("filling the caches", |subject| {
        subject.send(Load::PIPELINED.requests(plan.size(500_000, 5_000_000)), mixed).map(drop)
    });
    let load = Load::PIPELINED.lasting(2 * plan.trial_time());
    let targets = [Target::rate(2.5, Kvrocks), Target::rate(0.7, Redis)];
    stage.measure("mixed", &targets, |subject| subject.run(load, mixed));
    Ok(())
}
