//! A cache that has filled its disk, so that each write must evict as much as it adds.

use anyhow::Result;

use super::Scenario;
use crate::load::Load;
use crate::sample::Metric;
use crate::stage::Stage;
use crate::subject::{Fsync, Setup, Subject};
use crate::target::{Base, Target};

pub const SCENARIO: Scenario = Scenario {
    name: "maxdisk",
    summary: "SETs of 1 KB under allkeys-lru: uncapped, lowered and capped",
    peers: &[],
    extras: &[],
    run,
};

const VALUE_LEN: usize = 1000;

fn run(stage: &mut Stage) -> Result<()> {
    let count = stage.plan.size(1_000_000, 5_000_000);
    let cap = count * VALUE_LEN as u64;
    stage.describe(format!(
        "50 clients, 16 requests deep, SET {count} new keys to 1 KB of random bytes under \
         allkeys-lru, three times: without a cap, from the moment that maxdisk is lowered to {} MB, \
         which holds three quarters of those keys, and at that cap.",
        cap >> 20
    ));
    let mut noise = vec![0; 16 << 20];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    let write = |subject: &mut Subject, round: u64| {
        subject.run(Load::PIPELINED.requests(count), |request, turn| {
            let start = turn.below((noise.len() - VALUE_LEN) as u64) as usize;
            let key = ("cached:", round * count + turn.number);
            request.arg("SET").arg(key).arg(&noise[start..start + VALUE_LEN]);
        })
    };
    let prompt = Target::at_most(Metric::Slowest, 1.0, Base::Nothing);
    let half = Target::at_least(Metric::Rate, 0.5, Base::Row("uncapped".into()));
    stage.start(Setup { memory_mb: 128, fsync: Fsync::EverySecond });
    stage.measure_or_prepare("uncapped", &[], |subject| {
        subject.ask("CONFIG SET maxmemory-policy allkeys-lru")?;
        write(subject, 0)
    });
    stage.measure_or_prepare("lowered", std::slice::from_ref(&prompt), |subject| {
        subject.ask(&format!("CONFIG SET maxdisk {cap}"))?;
        write(subject, 1)
    });
    stage.measure_once("capped", &[half, prompt], |subject| write(subject, 2));
    Ok(())
}
