//! Data of every shape, sent in every way, beside steady small writes, a replica, backups, eviction
//! and a clock that steps both ways. Memory and disk must stay within their bounds throughout.

mod clients;
mod clock;
mod shapes;

use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use thermocline_tests::peers::skip_without;
use thermocline_tests::process::wait_for;
use thermocline_tests::{Client, Program, Reply, Server};

use self::clients::{ACCOUNTS, Cache, Keeper, expect_balance, fill_disk, transfer};
use self::clock::Clock;
use self::shapes::REQUEST_BYTES_MAX;
use crate::disk::directory_bytes;
use crate::replication::Node;
use crate::support::{knob, scan_page, seed};

const MAXMEMORY: u64 = 128 << 20;
const KEEPERS: u64 = 3;

/// What the table files may still take once all but the accounts is deleted.
const REMNANT_BYTES_MAX: u64 = 8 << 20;

struct Soak {
    primary: Node,
    replica: Node,
    redis: Server,
    clock: Clock,
    maxdisk: u64,
    /// Held during a backup, whose files come on top of `maxdisk`, even before it has linked them.
    backing_up: Mutex<()>,
}

#[test]
fn the_promises_hold_under_mixed_load() -> Result<()> {
    if skip_without(Program::Redis)? {
        return Ok(());
    }
    let duration = Duration::from_secs(knob("THERMOCLINE_SOAK_SECONDS", 20)?);
    let mut soak = Soak::start(knob("THERMOCLINE_SOAK_MB", 64_u64)? << 20)?;
    let mut rng = Rng::with_seed(seed()?);
    let mut steady = soak.primary.server.client()?;
    transfer(&mut steady)?;
    soak.replica.follow(&mut soak.primary)?;

    let is_over = AtomicBool::new(false);
    let outcome = thread::scope(|threads| {
        let writes =
            threads.spawn(|| repeat(&is_over, Duration::from_millis(2), || transfer(&mut steady)));
        let outcome = soak.mix(duration, &mut rng).and_then(|keys| soak.wind_down(&keys));
        is_over.store(true, Relaxed);
        writes.join().unwrap().and(outcome)
    });
    let logs = || [&soak.primary, &soak.replica].map(|node| node.server.log_tail()).join("\n");
    outcome.and_then(|()| soak.expect_memory()).with_context(logs)?;
    soak.replica.server.kill_and_check()?;
    soak.primary.server.kill_and_check()
}

/// Calls `step` until `is_over`. A failure ends the others' work too.
fn repeat(
    is_over: &AtomicBool,
    pause: Duration,
    mut step: impl FnMut() -> Result<()>,
) -> Result<()> {
    while !is_over.load(Relaxed) {
        step().inspect_err(|_| is_over.store(true, Relaxed))?;
        thread::sleep(pause);
    }
    Ok(())
}

impl Soak {
    fn start(maxdisk: u64) -> Result<Self> {
        let clock = Clock::new()?;
        let (memory, disk) = (MAXMEMORY.to_string(), maxdisk.to_string());
        // On a busy machine, the replica may be far behind for a while.
        let backlog = (8 * maxdisk).to_string();
        let settings = [
            ("maxmemory", &*memory),
            ("maxdisk", &*disk),
            ("maxmemory-policy", "volatile-lru"),
            ("repl-backlog-size", &*backlog),
            ("io-threads", "4"),
            ("appendfsync", "everysec"),
        ];
        let start = || {
            let mut node = Node::start(Program::Thermocline, &settings)?;
            clock.attach(&mut node.server)?;
            node.client = node.server.client()?;
            anyhow::Ok(node)
        };
        let (primary, replica) = (start()?, start()?);
        let redis = Server::start(Program::Redis, &[])?;
        Ok(Self { primary, replica, redis, clock, maxdisk, backing_up: Mutex::new(()) })
    }

    /// Runs all clients for `duration`, and returns the keys that are meant to stay.
    fn mix(&self, duration: Duration, rng: &mut Rng) -> Result<Vec<Vec<u8>>> {
        let server = &self.primary.server;
        let kept_bytes = (self.maxdisk / 4 / KEEPERS) as usize;
        let mut keepers = Vec::new();
        for _ in 0..KEEPERS {
            let (ours, redis) = (server.client()?, self.redis.client()?);
            keepers.push(Keeper::new(ours, redis, rng.fork(), kept_bytes));
        }
        fill_disk(&mut server.client()?, self.maxdisk, rng)?;
        let mut cache = Cache { client: server.client()?, rng: rng.fork(), count: 0 };
        let (mut ours, mut replica) = (server.client()?, self.replica.server.client()?);
        let (mut backing_up, mut restored) = (server.client()?, Node::ours()?.server);
        restored.stop()?;

        let (is_over, start) = (&AtomicBool::new(false), Instant::now());
        let mut next_backup = start + duration / 8;
        thread::scope(|threads| {
            let mut clients =
                vec![threads.spawn(|| repeat(is_over, Duration::ZERO, || cache.step()))];
            for keeper in &mut keepers {
                clients.push(threads.spawn(|| repeat(is_over, Duration::ZERO, || keeper.step())));
            }
            clients.push(threads.spawn(|| {
                repeat(is_over, Duration::from_millis(100), || {
                    if Instant::now() >= next_backup {
                        let backup = {
                            let _guard = self.backing_up.lock();
                            PathBuf::from(backing_up.run("BACKUP")?.text()?)
                        };
                        check_backup(&backup, &mut restored).context("a backup")?;
                        next_backup = Instant::now() + duration / 8;
                    }
                    Ok(())
                })
            }));
            let watched = repeat(is_over, Duration::from_millis(200), || {
                is_over.fetch_or(start.elapsed() >= duration, Relaxed);
                self.watch(&mut ours, &mut replica, rng)
            });
            clients
                .into_iter()
                .try_for_each(|client| client.join().expect("a client panicked"))
                .and(watched)
        })?;
        for field in ["total_commands_processed", "expired_keys", "evicted_keys"] {
            let count = ours.info("stats", field)?;
            println!("{field}: {count}");
            ensure!(count != "0", "the run was too short to have any {field}");
        }
        ensure!(ours.info("stats", "sync_full")? == "1", "the replica has needed another copy");
        Ok(keepers.iter().flat_map(Keeper::keys).collect())
    }

    /// Checks what must hold at every moment, and sometimes steps the clock.
    fn watch(&self, ours: &mut Client, replica: &mut Client, rng: &mut Rng) -> Result<()> {
        if rng.u8(..10) == 0 {
            self.clock.set_offset(rng.i64(-20..20))?;
        }
        expect_balance(ours)?;
        expect_balance(replica)?;
        scan_page(&ours.run(&format!("SCAN {}", rng.u64(..1 << 48)))?)?;
        ours.run("RANDOMKEY")?.bytes()?;
        if let Ok(_no_backup) = self.backing_up.try_lock() {
            let data = self.primary.server.dir().join("thermocline");
            let bytes =
                directory_bytes(&data.join("cold"))? + directory_bytes(&data.join("journal"))?;
            ensure!(
                bytes <= self.maxdisk,
                "{} MB on a disk of {}",
                bytes >> 20,
                self.maxdisk >> 20
            );
        }
        self.expect_memory()
    }

    fn expect_memory(&self) -> Result<()> {
        let bytes = MAXMEMORY + REQUEST_BYTES_MAX as u64;
        self.primary.server.expect_peak_memory(bytes).context("the primary")?;
        self.replica.server.expect_peak_memory(bytes).context("the replica")
    }

    /// Lets the cache expire, compares what is left with Redis, deletes it, and waits for its space.
    fn wind_down(&mut self, keys: &[Vec<u8>]) -> Result<()> {
        self.clock.set_offset(86_400)?;
        let mut redis = self.redis.client()?;
        let count = Reply::Integer(redis.run("DBSIZE")?.integer()? + ACCOUNTS.len() as i64);
        let ours = &mut self.primary.client;
        wait_for("the cache to expire", || Ok((ours.run("DBSIZE")? == count).then_some(())))?;
        self.replica.catch_up(&mut self.primary)?;
        ensure!(self.replica.client.run("DBSIZE")? == count, "the replica has other keys");
        for (number, key) in keys.iter().enumerate() {
            let digest = [b"DEBUG", b"DIGEST-VALUE".as_slice(), key];
            let expected = redis.call(&digest)?;
            ensure!(self.primary.client.call(&digest)? == expected, "key {number} differs");
            ensure!(self.replica.client.call(&digest)? == expected, "key {number} on the replica");
        }
        self.primary.client.pipeline(keys.iter().map(|key| [b"DEL", &key[..]]))?;
        for node in [&mut self.primary, &mut self.replica] {
            wait_for("the space to come back", || {
                let bytes: u64 = node.client.info("tiers", "disk_data_bytes")?.parse()?;
                Ok((bytes <= REMNANT_BYTES_MAX).then_some(()))
            })?;
        }
        Ok(())
    }
}

/// Checks a backup in place of the data of the stopped server `restored`.
fn check_backup(backup: &Path, restored: &mut Server) -> Result<()> {
    fs::remove_dir_all(restored.dir())?;
    fs::rename(backup, restored.dir())?;
    restored.start_again()?;
    expect_balance(&mut restored.client()?)?;
    restored.kill_and_check()?;
    // Its links would keep the table files on the volume.
    Ok(fs::remove_dir_all(restored.dir().join("thermocline"))?)
}
