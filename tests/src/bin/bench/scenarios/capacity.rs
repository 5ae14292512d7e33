//! How much data stays hot in a given memory, measured by what Redis needs for the same data.

use anyhow::Result;
use thermocline_tests::Program::{Redis, Thermocline};

use super::Scenario;
use crate::data::{self, player, user};
use crate::load::{Load, Request, Turn};
use crate::sample::{Metric, Sample};
use crate::stage::Stage;
use crate::subject::{Fsync, Setup, Subject};
use crate::target::{Base, Target};

pub const SCENARIO: Scenario = Scenario {
    name: "capacity",
    summary: "Data that stays hot in 512mb, in multiples of Redis's: json counters hashes board",
    peers: &[Redis],
    extras: &[],
    run,
};

/// The reads of each key, on average, before anything is measured.
const WARMING_PASSES: u64 = 5;

#[derive(Clone, Copy)]
enum Shape {
    Json,
    Counters,
    Hashes,
    Board,
}

fn run(stage: &mut Stage) -> Result<()> {
    let plan = stage.plan;
    let memory_mb = plan.size(512, 512);
    stage.describe(format!(
        "50 clients, 16 requests deep, read evenly among 3.4 million JSON profiles, 12 million \
         counters, 5 million hashes of six short fields, or the 6 million ranks of one board. \
         Each key is read {WARMING_PASSES} times on average first. `data per byte` is the share of \
         the data that needed no disk read, times Redis's RSS, over `maxmemory`."
    ));
    for (name, shape, count, times) in [
        ("json", Shape::Json, 3_400_000, 2.0),
        ("counters", Shape::Counters, 12_000_000, 1.25),
        ("hashes", Shape::Hashes, 5_000_000, 1.25),
        ("board", Shape::Board, 6_000_000, 0.8),
    ] {
        if !stage.wants_row(name) {
            continue;
        }
        let count = plan.size(count, count);
        let read = |request: &mut Request, turn: &mut Turn| shape.read(request, turn.below(count));
        let mut redis_size = None;
        stage.start(Setup { memory_mb, fsync: Fsync::EverySecond });
        stage.prepare("loading", |subject| shape.fill(subject, count));
        stage.prepare("filling the caches", |subject| {
            if subject.program == Redis {
                redis_size = Some(subject.info_figure("memory", "used_memory_rss")?);
                return Ok(());
            }
            subject.send(Load::PIPELINED.requests(WARMING_PASSES * count), read).map(drop)
        });
        let targets =
            [Target::at_least(Metric::DataPerByte, times, Base::Nothing), Target::rate(0.7, Redis)];
        stage.measure(name, &targets, |subject| {
            let load = Load::PIPELINED.lasting(2 * plan.trial_time());
            if subject.program != Thermocline {
                return subject.run(load, read);
            }
            let before = subject.info_figure("tiers", "hot_misses")?;
            let sample = subject.run(load, read)?;
            let misses = subject.info_figure("tiers", "hot_misses")? - before;
            let hot_size = redis_size.map(|size| size * shape.hot_share(&sample, misses));
            Ok(sample.with(Metric::DataPerByte, hot_size.map(|it| it / (memory_mb << 20) as f64)))
        });
    }
    Ok(())
}

impl Shape {
    fn fill(self, subject: &mut Subject, count: u64) -> Result<()> {
        match self {
            Self::Json => data::fill_profiles(subject, count),
            Self::Counters => data::fill_counters(subject, count),
            Self::Hashes => subject.fill_each("HSET", count, user, 6, |request, id, at| {
                let field = ["level", "coins", "gems", "wins", "losses", "seen"][at as usize];
                let most = [100, 1_000_000, 5000, 2000, 2000, 2_000_000_000][at as usize];
                request.arg(field).arg(fastrand::Rng::with_seed(6 * id + at).u64(..most));
            }),
            Self::Board => data::fill_board(subject, "board", count),
        }
    }

    fn read(self, request: &mut Request, id: u64) {
        match self {
            Self::Json => request.arg("GET").arg(user(id)),
            Self::Counters => request.arg("GET").arg(data::counter(id)),
            Self::Hashes => request.arg("HGETALL").arg(user(id)),
            Self::Board => request.arg("ZREVRANK").arg("board").arg(player(id)),
        };
    }

    /// The upper levels of a board are always hot, so only a member's sub-key and leaf count.
    fn hot_share(self, sample: &Sample, misses: f64) -> f64 {
        let rows_per_read = if matches!(self, Self::Board) { 2.0 } else { 1.0 };
        1.0 - misses / (rows_per_read * sample.get(Metric::Requests).unwrap_or(f64::NAN))
    }
}
