//! Workloads whose every step is a `MULTI`, which nobody may ever see in part.

use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::SeqCst;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use thermocline_tests::client::split;
use thermocline_tests::{Client, Reply};

use super::Workload;

pub fn workloads() -> Vec<Box<dyn Workload>> {
    vec![Box::new(Banks), Box::new(Editions::default())]
}

/// Runs `lines` as a transaction, and returns their replies.
fn transact(client: &mut Client, lines: &str) -> Result<Vec<Reply>> {
    let commands =
        format!("MULTI\n{lines}\nEXEC").lines().map(split).collect::<Result<Vec<_>>>()?;
    let reply = client.pipeline(commands)?.pop().context("no reply")?;
    ensure!(!reply.items()?.iter().any(Reply::is_error), "{lines} => {reply}");
    Ok(reply.items()?.to_vec())
}

/// Money moves between accounts in three hashes, so the balances always add up to nothing.
struct Banks;

impl Workload for Banks {
    fn name(&self) -> &str {
        "MULTI transfers"
    }

    fn allow_loss(&self) -> bool {
        true
    }

    fn clients(&self) -> usize {
        2
    }

    fn step(&self, _: usize, client: &mut Client, rng: &mut Rng) -> Result<()> {
        if rng.u8(..10) == 0 {
            return self.verify(client);
        }
        let amount = rng.u32(1..1000);
        let mut account = || format!("bank:{} {}", rng.u8(..3), rng.u8(..20));
        let lines = format!("HINCRBY {} -{amount}\nHINCRBY {} {amount}", account(), account());
        transact(client, &lines).map(drop)
    }

    fn verify(&self, client: &mut Client) -> Result<()> {
        let banks = Reply::Array(transact(client, "HVALS bank:0\nHVALS bank:1\nHVALS bank:2")?);
        let total = banks.leaves().into_iter().map(Reply::integer).sum::<Result<i64>>()?;
        ensure!(total == 0, "the balances add up to {total}: {banks}");
        Ok(())
    }
}

/// Each edition flushes a database of its own, and fills it again through a `RENAME`.
#[derive(Default)]
struct Editions {
    acknowledged: AtomicI64,
}

impl Workload for Editions {
    fn name(&self) -> &str {
        "MULTI with FLUSHDB and RENAME"
    }

    fn clients(&self) -> usize {
        1
    }

    fn step(&self, _: usize, client: &mut Client, _: &mut Rng) -> Result<()> {
        let edition = self.acknowledged.load(SeqCst) + 1;
        let pages: String = (0..8).map(|page| format!(" {page} {edition}")).collect();
        let lines = format!(
            "SET edition {edition}\nSELECT 9\nSET stale 1\nFLUSHDB\nHSET draft{pages}\n\
             RENAME draft book\nSET cover:{edition} 1\nSELECT 0"
        );
        transact(client, &lines)?;
        self.acknowledged.store(edition, SeqCst);
        Ok(())
    }

    fn verify(&self, client: &mut Client) -> Result<()> {
        let edition = client.run("GET edition")?.integer()?;
        let acknowledged = self.acknowledged.swap(edition, SeqCst);
        ensure!((0..=1).contains(&(edition - acknowledged)), "{edition} follows {acknowledged}");
        let lines = format!("SELECT 9\nDBSIZE\nEXISTS cover:{edition}\nHVALS book\nSELECT 0");
        let found = transact(client, &lines)?;
        let pages = Reply::Array(vec![Reply::bulk(edition.to_string()); 8]);
        let is_whole = found[1..4] == [Reply::Integer(2), Reply::Integer(1), pages];
        ensure!(is_whole, "edition {edition} is torn: {found:?}");
        Ok(())
    }
}
