//! Every type, on one server with ten times as much data as memory, against Kvrocks.

use anyhow::Result;
use thermocline_tests::Program::Kvrocks;

use super::Scenario;
use crate::data::{self, Job, Name, Text, counter, player};
use crate::load::{Load, Nulls, Request, Turn};
use crate::machine::PageCache;
use crate::stage::Stage;
use crate::subject::{Fsync, Setup, Subject};
use crate::target::Target;

pub const SCENARIO: Scenario = Scenario {
    name: "cold",
    summary: "Every type in 128mb: get-absent get-10b get-4kb get-100kb hget hgetall lrange \
              sismember zrange xrange incr set-ex set-4kb set-100kb hset zincrby lpush sadd xadd",
    peers: &[Kvrocks],
    extras: &[],
    run,
};

/// A kind of key, and how many of them there are.
#[derive(Clone, Copy, PartialEq)]
enum Data {
    Nothing,
    Counters,
    Pages,
    Files,
    Hashes,
    Lists,
    Sets,
    SmallBoards,
    Board,
    Streams,
}

/// Builds a request from a key's id, and a number that is new each time.
type Work = for<'a> fn(&'a mut Request, u64, u64) -> &'a mut Request;

const FIELDS: u64 = 40;
const ELEMENTS: u64 = 100;

/// The reads come first, so that each finds the data as it was loaded.
const ROWS: [(&str, Data, Work); 19] = [
    ("get-absent", Data::Counters, |it, id, _| it.arg("GET").arg(Name("none:", id))),
    ("get-10b", Data::Counters, |it, id, _| it.arg("GET").arg(counter(id))),
    ("get-4kb", Data::Pages, |it, id, _| it.arg("GET").arg(Name("page:", id))),
    ("get-100kb", Data::Files, |it, id, _| it.arg("GET").arg(Name("file:", id))),
    ("hget", Data::Hashes, |it, id, new| {
        it.arg("HGET").arg(Name("hash:", id)).arg(("field:", new % FIELDS))
    }),
    ("hgetall", Data::Hashes, |it, id, _| it.arg("HGETALL").arg(Name("hash:", id))),
    ("lrange", Data::Lists, |it, id, _| it.arg("LRANGE").arg(Name("list:", id)).arg(0).arg(49)),
    ("sismember", Data::Sets, |it, id, new| {
        it.arg("SISMEMBER").arg(Name("set:", id)).arg(player(id + new % (4 * ELEMENTS)))
    }),
    ("zrange", Data::SmallBoards, |it, id, _| {
        it.arg("ZREVRANGE").arg(Name("board:", id)).arg(0).arg(9).arg("WITHSCORES")
    }),
    ("xrange", Data::Streams, |it, id, _| {
        it.arg("XREVRANGE").arg(Name("stream:", id)).arg("+").arg("-").arg("COUNT").arg(10)
    }),
    ("incr", Data::Counters, |it, id, _| it.arg("INCR").arg(counter(id))),
    ("set-ex", Data::Nothing, |it, _, new| {
        it.arg("SET").arg(Name("session:", new)).arg(Text(new, 100)).arg("EX").arg(3600)
    }),
    ("set-4kb", Data::Pages, |it, id, new| {
        it.arg("SET").arg(Name("page:", id)).arg(Text(new, 4096))
    }),
    ("set-100kb", Data::Files, |it, id, new| {
        it.arg("SET").arg(Name("file:", id)).arg(Text(new, 100_000))
    }),
    ("hset", Data::Hashes, |it, id, new| {
        it.arg("HSET").arg(Name("hash:", id)).arg(("field:", new % FIELDS)).arg(Text(new, 100))
    }),
    ("zincrby", Data::Board, |it, id, new| {
        it.arg("ZINCRBY").arg("board").arg(1 + new % 100_000).arg(player(id))
    }),
    ("lpush", Data::Lists, |it, id, new| it.arg("LPUSH").arg(Name("list:", id)).arg(Job(new))),
    ("sadd", Data::Sets, |it, id, new| it.arg("SADD").arg(Name("set:", id)).arg(player(new))),
    ("xadd", Data::Streams, |it, id, new| {
        it.arg("XADD").arg(Name("stream:", id)).arg("*").arg("job").arg(Job(new))
    }),
];

fn run(stage: &mut Stage) -> Result<()> {
    let plan = stage.plan;
    stage.describe(
        "50 clients, 16 requests deep, pick evenly among 5 million counters, 100,000 values of 4 KB, \
         2,000 of 100 KB, 50,000 hashes of 40 fields of 100 bytes, 40,000 lists of 100 jobs, 15,000 \
         sets and as many boards of 200 members, 50,000 streams of 20 entries, or the 3 million \
         members of one board. One server holds all that the chosen rows use."
            .to_owned(),
    );
    stage.start(Setup { memory_mb: 128, fsync: Fsync::EverySecond });
    let count = |data: Data| plan.size(data.count(), data.count());
    let mut loaded = vec![Data::Nothing];
    for (name, data, _) in ROWS {
        if stage.wants_row(name) && !loaded.contains(&data) {
            stage.prepare("loading", |subject| data.fill(subject, count(data)));
            loaded.push(data);
        }
    }
    stage.prepare("filling the page cache", |subject| PageCache::Warm.apply(subject.server.dir()));
    // Long enough for writes to pay for their checkpoints and flushes.
    let load = Load::PIPELINED.lasting(3 * plan.trial_time());
    for (name, data, work) in ROWS {
        let load =
            load.with_nulls(if name == "get-absent" { Nulls::Accepted } else { Nulls::Refused });
        let make = |request: &mut Request, turn: &mut Turn| {
            work(request, turn.below(count(data)), turn.below(1 << 32));
        };
        stage.measure(name, &[Target::rate(1.2, Kvrocks)], |subject| subject.run(load, make));
    }
    stage.judge_mean(&ROWS.map(|(name, ..)| name), Target::rate(2.0, Kvrocks));
    Ok(())
}

impl Data {
    fn count(self) -> u64 {
        match self {
            Self::Nothing | Self::Counters => 5_000_000,
            Self::Pages => 100_000,
            Self::Files => 2000,
            Self::Hashes | Self::Streams => 50_000,
            Self::Lists => 40_000,
            Self::Sets | Self::SmallBoards => 15_000,
            Self::Board => 3_000_000,
        }
    }

    fn fill(self, subject: &mut Subject, count: u64) -> Result<()> {
        let named = |prefix| move |id| Name(prefix, id);
        match self {
            Self::Nothing => Ok(()),
            Self::Counters => data::fill_counters(subject, count),
            Self::Pages => subject.fill_each("SET", count, named("page:"), 1, |it, id, _| {
                it.arg(Text(id, 4096));
            }),
            Self::Files => subject.fill_each("SET", count, named("file:"), 1, |it, id, _| {
                it.arg(Text(id, 100_000));
            }),
            Self::Hashes => {
                subject.fill_each("HSET", count, named("hash:"), FIELDS, |it, id, at| {
                    it.arg(("field:", at)).arg(Text(id * FIELDS + at, 100));
                })
            }
            Self::Lists => {
                subject.fill_each("RPUSH", count, named("list:"), ELEMENTS, |it, id, at| {
                    it.arg(Job(id * ELEMENTS + at));
                })
            }
            Self::Sets => {
                subject.fill_each("SADD", count, named("set:"), 2 * ELEMENTS, |it, id, at| {
                    it.arg(player(id + at));
                })
            }
            Self::SmallBoards => {
                subject.fill_each("ZADD", count, named("board:"), 2 * ELEMENTS, |it, id, at| {
                    data::score_player(it, id + at);
                })
            }
            Self::Board => data::fill_board(subject, "board", count),
            Self::Streams => {
                let sent = subject.send(Load::PIPELINED.requests(20 * count), |it, turn| {
                    it.arg("XADD").arg(Name("stream:", turn.number / 20));
                    it.arg("*").arg("job").arg(Job(turn.number));
                });
                sent.map(drop)
            }
        }
    }
}
