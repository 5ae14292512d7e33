//! A consumer group under `kill -9`, and the removals from a stream that commit in steps.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use fastrand::Rng;
use thermocline_tests::{Client, Program, Reply, Server};

use super::Workload;
use crate::support::{knob, seed};

const PRODUCER: usize = 0;

/// The producer leaves this many entries when it trims.
const KEPT: i64 = 300;

/// Order `n` has the id `0-n`. Two consumers read, claim and acknowledge.
#[derive(Default)]
pub struct Orders {
    added: AtomicI64,
    ledger: Mutex<Ledger>,
}

#[derive(Default)]
struct Ledger {
    /// Every order that a consumer was given as new.
    delivered: BTreeSet<i64>,
    /// Those of them for which no XACK has been sent.
    open: BTreeSet<i64>,
    acknowledged: BTreeSet<i64>,
}

fn number(id: &Reply) -> Result<i64> {
    Ok(id.text()?.strip_prefix("0-").context("a strange id")?.parse()?)
}

/// The numbers in the ids that lead each element of a reply.
fn numbers(listing: &Reply) -> Result<Vec<i64>> {
    listing.items()?.iter().map(|item| number(&item.items()?[0])).collect()
}

fn field<'r>(map: &'r Reply, name: &str) -> Result<&'r Reply> {
    let found = map.pairs()?.into_iter().find(|(key, _)| **key == Reply::bulk(name));
    Ok(found.with_context(|| format!("no {name} in {map}"))?.1)
}

/// Reads a group's pending entries, and checks that its consumers hold just those.
fn pending(group: &Reply) -> Result<Vec<i64>> {
    let (all, mut owned) = (numbers(field(group, "pending")?)?, Vec::new());
    for consumer in field(group, "consumers")?.items()? {
        owned.extend(numbers(field(consumer, "pending")?)?);
    }
    owned.sort_unstable();
    ensure!(all == owned, "{} entries are pending, but consumers hold {}", all.len(), owned.len());
    Ok(all)
}

impl Orders {
    fn ledger<T>(&self, change: impl FnOnce(&mut Ledger) -> Result<T>) -> Result<T> {
        change(&mut *self.ledger.lock().map_err(|_| anyhow!("a client panicked"))?)
    }

    fn consume(&self, name: &str, client: &mut Client, rng: &mut Rng) -> Result<()> {
        let count = rng.u8(1..6);
        let read =
            client.run(&format!("XREADGROUP GROUP g {name} COUNT {count} STREAMS orders >"))?;
        if read.is_null() {
            return Ok(());
        }
        let orders = numbers(&read.items()?[0].items()?[1])?;
        self.ledger(|ledger| {
            ledger.open.extend(&orders);
            let are_new = orders.iter().all(|order| ledger.delivered.insert(*order));
            ensure!(are_new, "one of {orders:?} was delivered as new twice");
            Ok(())
        })?;
        for order in orders {
            if rng.u8(..10) == 0 {
                // A claim drops an entry that was trimmed.
                self.ledger(|ledger| Ok(ledger.open.remove(&order)))?;
                client.run(&format!("XCLAIM orders g heir 0 0-{order}"))?.items()?;
            } else if rng.u8(..10) > 0 {
                self.ledger(|ledger| Ok(ledger.open.remove(&order)))?;
                let reply = client.run(&format!("XACK orders g 0-{order}"))?;
                ensure!(reply == Reply::Integer(1), "order {order} was not pending: {reply}");
                self.ledger(|ledger| Ok(ledger.acknowledged.insert(order)))?;
            }
        }
        Ok(())
    }
}

impl Workload for Orders {
    fn name(&self) -> &str {
        "XREADGROUP"
    }

    fn clients(&self) -> usize {
        3
    }

    fn step(&self, index: usize, client: &mut Client, rng: &mut Rng) -> Result<()> {
        if self.added.load(SeqCst) == 0 {
            client.run("XGROUP CREATE orders g 0 MKSTREAM")?;
        }
        if index != PRODUCER {
            return self.consume(&format!("worker{index}"), client, rng);
        }
        let order = self.added.load(SeqCst) + 1;
        let id = client.run(&format!("XADD orders MAXLEN ~ {KEPT} 0-* order {order}"))?;
        ensure!(number(&id)? == order, "order {order} got the id {id}");
        self.added.store(order, SeqCst);
        Ok(())
    }

    fn verify(&self, client: &mut Client) -> Result<()> {
        let info = client.run("XINFO STREAM orders FULL COUNT 0")?;
        let (added, len) =
            (field(&info, "entries-added")?.integer()?, field(&info, "length")?.integer()?);
        let shown = self.added.swap(added, SeqCst);
        ensure!((shown..=shown + 1).contains(&added), "{added} orders, after {shown} were shown");
        ensure!((added.min(KEPT)..KEPT + 100).contains(&len), "{len} of {added} orders are left");
        let orders = numbers(field(&info, "entries")?)?;
        ensure!(orders.into_iter().eq(added - len + 1..=added), "the orders have a gap");

        let group = &field(&info, "groups")?.items()?[0];
        let (last, pending) = (number(field(group, "last-delivered-id")?)?, pending(group)?);
        let pending = BTreeSet::from_iter(pending);
        self.ledger(|ledger| {
            ensure!(ledger.delivered.last() <= Some(&last), "the group went back to {last}");
            ensure!(pending.last() <= Some(&last), "an order after {last} is pending");
            ensure!(ledger.open.is_subset(&pending), "a delivered order is no longer pending");
            ensure!(ledger.acknowledged.is_disjoint(&pending), "a settled order is pending again");
            Ok(())
        })
    }
}

const ENTRIES: i64 = 12_000;

#[test]
fn xtrim() -> Result<()> {
    is_atomic("XTRIM target MAXLEN 100")
}

#[test]
fn xgroup_delconsumer() -> Result<()> {
    is_atomic("XGROUP DELCONSUMER target g greedy")
}

#[test]
fn xgroup_destroy() -> Result<()> {
    is_atomic("XGROUP DESTROY target g")
}

#[test]
fn xcfgset() -> Result<()> {
    is_atomic("XCFGSET target IDMP-MAXSIZE 1")
}

/// Kills the server during `command`, which must then have changed `target` wholly or not at all.
fn is_atomic(command: &str) -> Result<()> {
    let settings = [("index-node-size", "128"), ("stream-node-max-entries", "2")];
    let mut server = Server::start(Program::Thermocline, &settings)?;
    let (mut client, mut rng) = (server.client()?, Rng::with_seed(seed()?));
    let adds = (1..=ENTRIES).map(|order| format!("XADD source 0-{order} order {order}"));
    let reads = (0..ENTRIES / 400).flat_map(|turn| {
        [("greedy".into(), 390), (format!("worker{turn}"), 10)].map(|(name, count)| {
            format!("XREADGROUP GROUP g {name} COUNT {count} CLAIM 999999999 STREAMS source >")
        })
    });
    let mut lines: Vec<_> = adds.chain(["XGROUP CREATE source g 0".into()]).chain(reads).collect();
    if command.starts_with("XCFGSET") {
        lines.push("XCFGSET source IDMP-DURATION 86400".into());
        lines
            .extend((0..ENTRIES / 4).map(|it| format!("XADD source IDMP {} {it} * a b", it % 500)));
    }
    for lines in lines.chunks(500) {
        let replies = client.pipeline(lines.iter().map(|it| Vec::from_iter(it.split(' '))))?;
        ensure!(!replies.iter().any(Reply::is_error), "cannot fill the stream");
    }
    let read = |client: &mut Client| client.run("XINFO STREAM target FULL COUNT 0");
    let start = |client: &mut Client| -> Result<Instant> {
        client.run("COPY source target REPLACE")?.integer()?;
        // This is also how much a step holds.
        client.run_ok("CONFIG SET max-dirty-size 16kb")?;
        client.send(&Vec::from_iter(command.split(' ')));
        client.flush().map(|()| Instant::now())
    };
    let before = client.run("XINFO STREAM source FULL COUNT 0")?;
    let started_at = start(&mut client)?;
    ensure!(!client.read()?.is_error(), "{command} failed");
    let (duration, after) = (started_at.elapsed(), read(&mut client)?);
    ensure!(before != after, "{command} changed nothing");

    let kills: u32 = knob("THERMOCLINE_KILLS", 3)?;
    for kill in 0..kills {
        server.kill_and_restart()?;
        client = server.client()?;
        start(&mut client)?;
        thread::sleep(duration.mul_f64(f64::from(kill) + rng.f64()) / kills);
        server.kill_and_check()?;
        server.start_again()?;
        let found = read(&mut server.client()?)?;
        ensure!(found == before || found == after, "kill {kill} tore it. {}", server.log_tail());
    }
    server.kill_and_check()
}
