//! Collections of constant size whose contents turn over, which buries a naive store in tombstones.

use anyhow::Result;

use super::{BOTH_PEERS, Scenario};
use crate::data::{self, Job, player, score};
use crate::load::{Load, Request, Turn};
use crate::sample::{Metric, Sample};
use crate::stage::Stage;
use crate::subject::{Fsync, Setup, Subject};
use crate::target::{Base, Target};

pub const SCENARIO: Scenario = Scenario {
    name: "churn",
    summary: "The rate after millions of operations, against the rate at the start: queue board",
    peers: &[],
    extras: BOTH_PEERS,
    run,
};

/// A run is cut into this many windows. The first warms up.
const WINDOWS: usize = 20;
/// The windows at each end of the run whose median counts.
const COMPARED: usize = 5;

fn run(stage: &mut Stage) -> Result<()> {
    let plan = stage.plan;
    let (size, operations) = (plan.size(100_000, 100_000), plan.size(2_000_000, 20_000_000));
    let rounds = plan.rounds_or(1, 1);
    stage.describe(format!(
        "50 clients, 16 requests deep, send {operations} operations without a pause: LPUSH and RPOP \
         on a queue of {size} jobs, or ZADD and ZREMRANGEBYRANK on a board capped at {size}. Rate \
         and latency are those of the last quarter. Rounds: {rounds}."
    ));
    let steady = [Target::at_least(Metric::Rate, 0.9, Base::Own(Metric::StartingRate))];
    stage.start(Setup { memory_mb: 128, fsync: Fsync::EverySecond });
    stage.measure_rounds("queue", &steady, rounds, |subject| {
        subject.renew()?;
        data::fill_queue(subject, "queue", size)?;
        churn(subject, operations, |request, turn, added| match turn.number % 2 {
            0 => _ = request.arg("LPUSH").arg("queue").arg(Job(size + added)),
            _ => _ = request.arg("RPOP").arg("queue"),
        })
    });
    stage.measure_rounds("board", &steady, rounds, |subject| {
        subject.renew()?;
        data::fill_board(subject, "board", size)?;
        churn(subject, operations, |request, turn, added| {
            if turn.number % 2 == 0 {
                // Scores drift upwards, so newcomers land all over the board and push others out.
                let score = score(added + size / 2 + turn.below(size));
                request.arg("ZADD").arg("board").arg(score).arg(player(size + added));
            } else {
                request.arg("ZREMRANGEBYRANK").arg("board").arg(0).arg(("-", size + 1));
            }
        })
    });
    Ok(())
}

/// `make` alternates adding and removing, and is told how many elements were added before.
fn churn(
    subject: &mut Subject,
    operations: u64,
    make: impl Fn(&mut Request, &mut Turn, u64),
) -> Result<Sample> {
    let each = operations / WINDOWS as u64;
    subject.with_costs(|subject| {
        let mut windows = Vec::new();
        for window in 0..WINDOWS as u64 {
            windows.push(subject.send(Load::PIPELINED.requests(each), |request, turn| {
                let added = (window * each + turn.number) / 2;
                make(request, turn, added);
            })?);
            if windows.len() % COMPARED == 0 {
                eprintln!("    {}%", 100 * windows.len() / WINDOWS);
            }
        }
        let starting_rate = Sample::combine(&windows[1..=COMPARED]).get(Metric::Rate);
        Ok(Sample::combine(&windows[WINDOWS - COMPARED..])
            .with(Metric::Requests, operations as f64)
            .with(Metric::StartingRate, starting_rate))
    })
}
