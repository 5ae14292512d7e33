//! Sustained writes of new data, far past the memory bound.

use anyhow::Result;
use thermocline_tests::Program::{Kvrocks, Redis};

use super::Scenario;
use crate::data::{self, Profile};
use crate::load::{Load, Request};
use crate::random::Shuffle;
use crate::sample::Metric;
use crate::stage::Stage;
use crate::subject::{Fsync, Setup};
use crate::target::{Base, Target};

pub const SCENARIO: Scenario = Scenario {
    name: "ingest",
    summary: "Sustained writes past maxmemory: set-random zadd, and with --full set-sequential",
    peers: &[Kvrocks],
    extras: &[Redis],
    run,
};

fn run(stage: &mut Stage) -> Result<()> {
    let plan = stage.plan;
    let (count, rounds) = (plan.size(1_000_000, 10_000_000), plan.rounds_or(1, 3));
    stage.describe(format!(
        "50 clients, 16 requests deep, write {count} JSON profiles with SET, or as many members of \
         one board in random order with ZADD, to an empty server. Rounds: {rounds}."
    ));
    let targets =
        [Target::rate(1.5, Kvrocks), Target::at_most(Metric::Slowest, 1.0, Base::Nothing)];
    let mut measure = |name, write: &dyn Fn(&mut Request, u64)| {
        if !stage.wants_row(name) {
            return;
        }
        stage.start(Setup { memory_mb: plan.pick(64, 128), fsync: Fsync::EverySecond });
        stage.measure_rounds(name, &targets, rounds, |subject| {
            subject.renew()?;
            subject
                .run(Load::PIPELINED.requests(count), |request, turn| write(request, turn.number))
        });
    };
    measure("set-random", &|request, id| data::set_profile(request.arg("SET"), id));
    if plan.full {
        // The best case for a store that sorts by name.
        measure("set-sequential", &|request, id| {
            request.arg("SET").arg(("user:", 1_000_000_000 + id)).arg(Profile(id));
        });
    }
    let order = Shuffle::new(count);
    measure("zadd", &|it, at| data::score_player(it.arg("ZADD").arg("board"), order.at(at)));
    Ok(())
}
