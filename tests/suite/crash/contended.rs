//! Workloads in which two writers and a reader share the same keys.

use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use fastrand::Rng;
use thermocline_tests::Client;

use super::Workload;

const READER: usize = 0;

pub fn workloads() -> Vec<Box<dyn Workload>> {
    let counter = |add, get| Box::new(Counter { add, get, ..Counter::default() });
    vec![
        counter("INCR counter", "GET counter"),
        counter("HINCRBY counters field 1", "HGET counters field"),
        counter("ZINCRBY tally 1 member", "ZSCORE tally member"),
        // Half of this script would leave the counter far out of range.
        counter(
            r#"EVAL "redis.call('INCRBY','sum',1e6) return redis.call('DECRBY','sum',1e6-1)" 0"#,
            "GET sum",
        ),
        Box::new(Twins),
    ]
}

/// Keeps a reader from starving the writers of the processor.
fn pause() {
    thread::sleep(Duration::from_micros(500));
}

/// No increment is lost or applied twice, and no value that anyone saw is taken back.
#[derive(Default)]
struct Counter {
    add: &'static str,
    get: &'static str,
    sent: AtomicI64,
    acknowledged: AtomicI64,
    highest_seen: AtomicI64,
}

impl Counter {
    fn observe(&self, client: &mut Client, line: &str) -> Result<i64> {
        let seen = self.highest_seen.load(SeqCst);
        let reply = client.run(line)?;
        let value = if reply.is_null() { 0 } else { reply.integer()? };
        ensure!(value >= seen, "{line} gives {value}, after a client was shown {seen}");
        self.highest_seen.fetch_max(value, SeqCst);
        Ok(value)
    }
}

impl Workload for Counter {
    fn name(&self) -> &str {
        self.add
    }

    fn clients(&self) -> usize {
        3
    }

    fn step(&self, index: usize, client: &mut Client, _: &mut Rng) -> Result<()> {
        if index == READER {
            pause();
            return self.observe(client, self.get).map(drop);
        }
        self.sent.fetch_add(1, SeqCst);
        self.observe(client, self.add)?;
        self.acknowledged.fetch_add(1, SeqCst);
        Ok(())
    }

    fn verify(&self, client: &mut Client) -> Result<()> {
        let value = self.observe(client, self.get)?;
        let possible = self.acknowledged.swap(value, SeqCst)..=self.sent.swap(value, SeqCst);
        ensure!(possible.contains(&value), "the counter is {value}, outside {possible:?}");
        Ok(())
    }
}

/// Keys that one MSET always gives the same value. Nobody may ever see them differ.
struct Twins;

impl Twins {
    fn keys() -> impl Iterator<Item = String> {
        (0..16).map(|number| format!("twin:{number}"))
    }
}

impl Workload for Twins {
    fn name(&self) -> &str {
        "MSET"
    }

    fn allow_loss(&self) -> bool {
        true
    }

    fn clients(&self) -> usize {
        3
    }

    fn step(&self, index: usize, client: &mut Client, rng: &mut Rng) -> Result<()> {
        if index == READER {
            pause();
            return self.verify(client);
        }
        let value = rng.u64(..);
        let pairs: String = Self::keys().map(|key| format!(" {key} {value}")).collect();
        client.run_ok(&format!("MSET{pairs}"))
    }

    fn verify(&self, client: &mut Client) -> Result<()> {
        let reply =
            client.call(&Vec::from_iter(["MGET".into()].into_iter().chain(Self::keys())))?;
        ensure!(reply.items()?.windows(2).all(|it| it[0] == it[1]), "an MSET is torn: {reply}");
        Ok(())
    }
}
