//! Data that fits in memory, against Redis. Each row has servers of its own.

use anyhow::Result;
use thermocline_tests::Program::{Kvrocks, Redis};

use super::Scenario;
use crate::data::{self, Job, Name, Profile, player, user};
use crate::load::{Load, Request, Turn};
use crate::random::Shuffle;
use crate::sample::Sample;
use crate::stage::Stage;
use crate::subject::{Fsync, Setup, Subject};
use crate::target::Target;

pub const PIPELINED: Scenario = Scenario {
    name: "hot-pipelined",
    summary: "50 clients x 16 at everysec: get set incr hset-small hset-large hincrby lpush rpop \
              sadd zincrby-small zincrby-large top-ten",
    peers: &[Redis],
    extras: &[Kvrocks],
    run: pipelined,
};

pub const UNPIPELINED: Scenario = Scenario {
    name: "hot-unpipelined",
    summary: "50 clients at everysec: the same rows but for hset-large and zincrby-small",
    run: unpipelined,
    ..PIPELINED
};

pub const ALWAYS: Scenario = Scenario {
    name: "hot-always",
    summary: "An fsync before each reply: get set-1 set-50 set-pipelined hset-small hset-large \
              zincrby-small zincrby-large",
    run: always,
    ..PIPELINED
};

#[derive(Clone, Copy)]
enum Work {
    Get,
    Set,
    Incr,
    HsetSmall,
    HsetLarge,
    Hincrby,
    Lpush,
    Rpop,
    Sadd,
    ZincrbySmall,
    ZincrbyLarge,
    TopTen,
}

const TEN: [(&str, Work); 10] = [
    ("get", Work::Get),
    ("set", Work::Set),
    ("incr", Work::Incr),
    ("hset-small", Work::HsetSmall),
    ("hincrby", Work::Hincrby),
    ("lpush", Work::Lpush),
    ("rpop", Work::Rpop),
    ("sadd", Work::Sadd),
    ("zincrby-large", Work::ZincrbyLarge),
    ("top-ten", Work::TopTen),
];
const OTHER_SHAPES: [(&str, Work); 2] =
    [("hset-large", Work::HsetLarge), ("zincrby-small", Work::ZincrbySmall)];

/// Elements in each small hash and board.
const SMALL: u64 = 5;

fn pipelined(stage: &mut Stage) -> Result<()> {
    describe(stage, "50 clients, 16 requests deep.");
    for (rows, times) in [(&TEN[..], 0.9), (&OTHER_SHAPES, 0.8)] {
        rows.iter()
            .for_each(|&row| measure(stage, row, Load::PIPELINED, Fsync::EverySecond, times));
    }
    stage.judge_mean(&TEN.map(|(name, _)| name), Target::rate(1.3, Redis));
    Ok(())
}

fn unpipelined(stage: &mut Stage) -> Result<()> {
    describe(stage, "50 clients, one request at a time.");
    for row in TEN {
        measure(stage, row, Load::UNPIPELINED, Fsync::EverySecond, 1.0);
    }
    Ok(())
}

fn always(stage: &mut Stage) -> Result<()> {
    describe(stage, "50 clients, 16 requests deep; `set-1` and `set-50` are not pipelined.");
    for (row, load, times) in [
        (("get", Work::Get), Load::PIPELINED, 0.8),
        (("set-1", Work::Set), Load::SINGLE, 1.0),
        (("set-50", Work::Set), Load::UNPIPELINED, 1.0),
        (("set-pipelined", Work::Set), Load::PIPELINED, 1.0),
        (("hset-small", Work::HsetSmall), Load::PIPELINED, 0.8),
        (("hset-large", Work::HsetLarge), Load::PIPELINED, 0.8),
        (("zincrby-small", Work::ZincrbySmall), Load::PIPELINED, 0.8),
        (("zincrby-large", Work::ZincrbyLarge), Load::PIPELINED, 0.8),
    ] {
        measure(stage, row, load, Fsync::Always, times);
    }
    Ok(())
}

fn key_count(stage: &Stage) -> u64 {
    stage.plan.size(100_000, 100_000)
}

fn describe(stage: &mut Stage, clients: &str) {
    let keys = key_count(stage);
    stage.describe(format!(
        "{clients} Requests pick evenly among {keys} keys, or in the `large` rows and `top-ten` \
         go to one collection of {keys} elements. Strings are {} bytes of JSON.",
        Profile::BYTES
    ));
}

fn measure(stage: &mut Stage, (name, work): (&str, Work), load: Load, fsync: Fsync, times: f64) {
    if !stage.wants_row(name) {
        return;
    }
    let (keys, time) = (key_count(stage), stage.plan.trial_time());
    let stock = stage.plan.pick(1, 4) * load.depth.min(5);
    stage.start(Setup { memory_mb: 1024, fsync });
    stage.prepare("loading", |subject| work.fill(subject, keys));
    stage.measure(name, &[Target::rate(times, Redis)], |subject| match work {
        Work::Rpop => drain(subject, load.lasting(time), keys, stock),
        _ => subject.run(load.lasting(time), |request, turn| work.request(request, turn, keys)),
    });
}

/// Pushes `stock` jobs to each list, then pops no more than that.
fn drain(subject: &mut Subject, load: Load, keys: u64, stock: u64) -> Result<Sample> {
    subject.fill_each("LPUSH", keys, user, stock, |request, id, at| {
        _ = request.arg(Job(id * stock + at))
    })?;
    subject.settle()?;
    subject
        .run(load.requests(keys * stock), |request, turn| Work::Rpop.request(request, turn, keys))
}

impl Work {
    fn fill(self, subject: &mut Subject, keys: u64) -> Result<()> {
        match self {
            Self::Get | Self::Set => data::fill_profiles(subject, keys),
            Self::Incr => subject.fill(&["MSET"], keys, |it, id| _ = it.arg(user(id)).arg(id)),
            Self::HsetSmall => subject.fill_each("HSET", keys, user, SMALL, |request, id, at| {
                _ = request.arg(("field:", at)).arg(Job(id + at))
            }),
            Self::HsetLarge => subject.fill(&["HSET", "jobs"], keys, |request, id| {
                request.arg(user(id)).arg(Job(id));
            }),
            Self::Hincrby => subject.fill_each("HSET", keys, user, SMALL, |request, id, at| {
                _ = request.arg(("field:", at)).arg(id)
            }),
            Self::Lpush | Self::Rpop => {
                subject.fill_each("LPUSH", keys, user, 1, |request, id, _| _ = request.arg(Job(id)))
            }
            Self::Sadd => {
                subject.fill_each("SADD", keys, user, 1, |it, _, at| _ = it.arg(Name("tag:", at)))
            }
            Self::ZincrbySmall => subject
                .fill_each("ZADD", keys, user, SMALL, |it, _, at| _ = it.arg(at).arg(player(at))),
            Self::ZincrbyLarge | Self::TopTen => data::fill_board(subject, "board", keys),
        }
    }

    fn request(self, request: &mut Request, turn: &mut Turn, keys: u64) {
        let (id, at) = (turn.below(keys), turn.below(SMALL));
        let fresh = turn.below(1 << 24);
        match self {
            Self::Get => request.arg("GET").arg(user(id)),
            Self::Set => request.arg("SET").arg(user(id)).arg(Profile(fresh)),
            Self::Incr => request.arg("INCR").arg(user(id)),
            Self::HsetSmall => {
                request.arg("HSET").arg(user(id)).arg(("field:", at)).arg(Job(fresh))
            }
            Self::HsetLarge => request.arg("HSET").arg("jobs").arg(user(id)).arg(Job(fresh)),
            Self::Hincrby => request.arg("HINCRBY").arg(user(id)).arg(("field:", at)).arg(1),
            Self::Lpush => request.arg("LPUSH").arg(user(id)).arg(Job(fresh)),
            // Every list in turn, so that none runs dry.
            Self::Rpop => request.arg("RPOP").arg(user(Shuffle::new(keys).at(turn.number))),
            // Enough tags that most are new to their set, and few enough that sets stay small.
            Self::Sadd => request.arg("SADD").arg(user(id)).arg(Name("tag:", fresh % 100)),
            Self::ZincrbySmall => {
                request.arg("ZINCRBY").arg(user(id)).arg(1 + fresh % 10).arg(player(at))
            }
            // A step passes up to a thousand other players, so ranks really change.
            Self::ZincrbyLarge => {
                request.arg("ZINCRBY").arg("board").arg(1 + fresh % 100_000).arg(player(id))
            }
            Self::TopTen => request.arg("ZREVRANGE").arg("board").arg(0).arg(9).arg("WITHSCORES"),
        };
    }
}
