//! The ten hot rows in the shapes that `redis-benchmark -r 100000 -P 16` sends: tiny values, names
//! padded with zeros, and one collection for all requests.

use std::io::Write;

use anyhow::Result;
use thermocline_tests::Program::{Kvrocks, Redis};

use super::Scenario;
use crate::load::{Argument, Load, Request};
use crate::stage::Stage;
use crate::subject::{Fsync, Setup};
use crate::target::Target;

pub const SCENARIO: Scenario = Scenario {
    name: "hot-stock",
    summary: "As redis-benchmark sends them: get set incr hset hincrby lpush rpop sadd zincrby \
              top-ten",
    peers: &[Redis],
    extras: &[Kvrocks],
    run,
};

/// A prefix, and a number in twelve digits.
struct Padded(&'static str, u64);

impl Argument for Padded {
    fn write(&self, out: &mut Vec<u8>) {
        write!(out, "{}{:012}", self.0, self.1).expect("a vector takes any bytes");
    }
}

/// Builds a request from a random number.
type Work = for<'a> fn(&'a mut Request, u64) -> &'a mut Request;

const SET: Work = |it, id| it.arg("SET").arg(Padded("key:", id)).arg("xxx");
const INCR: Work = |it, id| it.arg("INCR").arg(Padded("counter:", id));
const HSET: Work = |it, id| it.arg("HSET").arg("myhash").arg(Padded("element:", id)).arg("xxx");
const HINCRBY: Work = |it, id| it.arg("HINCRBY").arg("myhash").arg(Padded("element:", id)).arg(1);
const LPUSH: Work = |it, _| it.arg("LPUSH").arg("mylist").arg("xxx");
const SADD: Work = |it, id| it.arg("SADD").arg("myset").arg(Padded("element:", id));
const ZINCRBY: Work = |it, id| it.arg("ZINCRBY").arg("myzset").arg(1).arg(Padded("element:", id));

/// Each row's name, what fills the server first, and what is measured.
const ROWS: [(&str, Work, Work); 10] = [
    ("get", SET, |it, id| it.arg("GET").arg(Padded("key:", id))),
    ("set", SET, SET),
    ("incr", INCR, INCR),
    ("hset", HSET, HSET),
    ("hincrby", HINCRBY, HINCRBY),
    ("lpush", LPUSH, LPUSH),
    ("rpop", LPUSH, |it, _| it.arg("RPOP").arg("mylist")),
    ("sadd", SADD, SADD),
    ("zincrby", ZINCRBY, ZINCRBY),
    ("top-ten", ZINCRBY, |it, _| it.arg("ZREVRANGE").arg("myzset").arg(0).arg(9).arg("WITHSCORES")),
];

fn run(stage: &mut Stage) -> Result<()> {
    let plan = stage.plan;
    let names = plan.size(100_000, 100_000);
    stage.describe(format!(
        "50 clients, 16 requests deep, pick evenly among {names} keys, or as many elements of one \
         collection. Values have three bytes."
    ));
    for (name, fill, work) in ROWS {
        if !stage.wants_row(name) {
            continue;
        }
        stage.start(Setup { memory_mb: 1024, fsync: Fsync::EverySecond });
        // Every round pops no more than was pushed for it.
        let requests = if name == "rpop" { plan.pick(3, 20) * names } else { u64::MAX };
        let filling = Load::PIPELINED.requests(if name == "rpop" { requests } else { names });
        stage.measure(name, &[Target::rate(0.9, Redis)], |subject| {
            subject.send(filling, |request, turn| _ = fill(request, turn.number))?;
            subject.settle()?;
            let load = Load::PIPELINED.lasting(plan.trial_time()).requests(requests);
            subject.run(load, |request, turn| _ = work(request, turn.below(names)))
        });
    }
    stage.judge_mean(&ROWS.map(|(name, ..)| name), Target::rate(1.3, Redis));
    Ok(())
}
