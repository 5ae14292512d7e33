//! Concurrent clients under repeated `kill -9`. After each restart, every workload checks that the
//! data is as some prefix of its writes left it, and that the prefix holds all it was shown.

mod bulk;
mod contended;
mod lists;
mod modelled;
mod modules;
mod power;
mod streams;
mod transactions;

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;
use std::{io, thread};

use anyhow::{Context, Result, anyhow, ensure};
use fastrand::Rng;
use thermocline_tests::process::wait_for;
use thermocline_tests::server::Settings;
use thermocline_tests::{Client, Program, Reply, Server};

use crate::support::{CONSTANT_CUTS, TINY, knob, scan_all, seed};

/// Clients that share some keys, and know what those keys may hold.
trait Workload: Sync {
    fn name(&self) -> &str;

    fn clients(&self) -> usize;

    /// A little of the work of client number `index`. The server may die at any point in it.
    fn step(&self, index: usize, client: &mut Client, rng: &mut Rng) -> Result<()>;

    /// Checks the data after a restart, while no client runs.
    fn verify(&self, client: &mut Client) -> Result<()>;

    /// Has the next `verify` accept the loss of acknowledged writes. False if it cannot.
    fn allow_loss(&self) -> bool {
        false
    }
}

fn workloads() -> Vec<Box<dyn Workload>> {
    let mut workloads = modelled::workloads();
    workloads.extend(modules::workloads());
    workloads.extend(contended::workloads());
    workloads.push(Box::new(lists::Jobs));
    workloads.extend(transactions::workloads());
    workloads.push(Box::new(streams::Orders::default()));
    workloads
}

#[test]
fn fsync_always() -> Result<()> {
    survives_kills("always", &[])
}

#[test]
fn fsync_everysec() -> Result<()> {
    survives_kills("everysec", &[])
}

#[test]
fn fsync_no() -> Result<()> {
    survives_kills("no", &[])
}

#[test]
fn fsync_always_with_constant_checkpoints() -> Result<()> {
    survives_kills("always", &[TINY, CONSTANT_CUTS].concat())
}

#[test]
fn fsync_everysec_with_constant_checkpoints() -> Result<()> {
    survives_kills("everysec", &[TINY, CONSTANT_CUTS].concat())
}

#[test]
fn fsync_no_with_constant_checkpoints() -> Result<()> {
    survives_kills("no", &[TINY, CONSTANT_CUTS, &[("inline-work-limit", "20")]].concat())
}

fn survives_kills(policy: &str, settings: Settings) -> Result<()> {
    let seed = seed()?;
    let mut rng = Rng::with_seed(seed);
    let settings = [settings, &[("appendfsync", policy)]].concat();
    let mut server = Server::start(Program::Thermocline, &settings)?;
    let workloads = workloads();
    for kill in 1..=knob("THERMOCLINE_KILLS", 5)? {
        let mut round = || {
            work_until_killed(&mut server, &workloads, &mut rng)?;
            server.start_again()?;
            if rng.u8(..4) == 0 {
                // Whatever recovery goes on doing in the background must be safe to interrupt too.
                server.kill_and_restart()?;
            }
            let mut client = server.client()?;
            for workload in &workloads {
                workload.verify(&mut client).with_context(|| workload.name().to_owned())?;
            }
            verify_key_count(&mut client)
        };
        round().with_context(|| format!("seed {seed}, kill {kill}. {}", server.log_tail()))?;
    }
    server.kill_and_check()
}

fn work_until_killed(
    server: &mut Server,
    workloads: &[Box<dyn Workload>],
    rng: &mut Rng,
) -> Result<()> {
    let (workloads, pause) = (Vec::from_iter(workloads.iter().map(Box::as_ref)), rng.u64(..400));
    work_until(server, &workloads, rng, |server, work| {
        let busy = wait_for("every client to get some replies", || {
            Ok((work.has_ended() || work.warming_up.load(SeqCst) == 0).then_some(()))
        });
        thread::sleep(Duration::from_millis(pause));
        work.expect_crash();
        server.kill().and(busy)
    })
}

/// How the clients are doing.
#[derive(Default)]
struct Work {
    warming_up: AtomicUsize,
    expects_crash: AtomicBool,
    has_ended: AtomicBool,
}

impl Work {
    fn expect_crash(&self) {
        self.expects_crash.store(true, SeqCst);
    }

    /// Whether any client has stopped.
    fn has_ended(&self) -> bool {
        self.has_ended.load(SeqCst)
    }
}

/// Runs the workloads' clients until `crash` has seen to the server's death.
fn work_until(
    server: &mut Server,
    workloads: &[&dyn Workload],
    rng: &mut Rng,
    crash: impl FnOnce(&mut Server, &Work) -> Result<()>,
) -> Result<()> {
    let mut clients = Vec::new();
    for workload in workloads {
        for index in 0..workload.clients() {
            clients.push((workload, index, server.client()?, rng.fork()));
        }
    }
    let work = &Work { warming_up: clients.len().into(), ..Work::default() };
    thread::scope(|scope| {
        let threads = clients.into_iter().map(|(workload, index, mut client, mut rng)| {
            scope.spawn(move || {
                let outcome = (0..).try_for_each(|step| {
                    work.warming_up.fetch_sub(usize::from(step == 3), SeqCst);
                    workload.step(index, &mut client, &mut rng)
                });
                work.has_ended.store(true, SeqCst);
                match outcome {
                    Err(error) if work.expects_crash.load(SeqCst) && error.is::<io::Error>() => {
                        Ok(())
                    }
                    _ => outcome.with_context(|| workload.name().to_owned()),
                }
            })
        });
        let threads: Vec<_> = threads.collect();
        let crashed = crash(server, work);
        if server.is_running()? {
            server.kill()?;
        }
        for thread in threads {
            thread.join().map_err(|_| anyhow!("a client panicked"))??;
        }
        crashed
    })
}

fn verify_key_count(client: &mut Client) -> Result<()> {
    let found = BTreeSet::from_iter(scan_all(client, "SCAN")?).len();
    let counted = client.run("DBSIZE")?.integer()?;
    ensure!(counted == found as i64, "DBSIZE is {counted}, but SCAN finds {found} keys");
    Ok(())
}

/// Reads a sorted set of whole scores in order, and checks that each way of reading it agrees.
/// `candidates` must include every member that it ever had.
fn read_board(client: &mut Client, key: &str, candidates: &[String]) -> Result<Vec<(i64, String)>> {
    let listing = client.call(&["ZRANGE", key, "0", "-1", "WITHSCORES"])?;
    let board: Vec<(i64, String)> = (listing.pairs()?.into_iter())
        .map(|(member, score)| Ok((score.integer()?, member.text()?.to_owned())))
        .collect::<Result<_>>()?;
    ensure!(board.is_sorted_by(|a, b| a < b), "{key} is out of order");
    let count = client.call(&["ZCARD", key])?.integer()?;
    ensure!(count == board.len() as i64, "ZCARD is {count}, but ZRANGE has {}", board.len());

    let mut scored = Vec::new();
    for members in candidates.chunks(1000) {
        let scores = client.call(&[&["ZMSCORE".into(), key.into()], members].concat())?;
        for (member, score) in members.iter().zip(scores.items()?) {
            if !score.is_null() {
                scored.push((score.integer()?, member.clone()));
            }
        }
    }
    scored.sort_unstable();
    ensure!(scored == board, "ZMSCORE ({} members) and ZRANGE ({count}) differ", scored.len());

    for (rank, (score, member)) in board.iter().enumerate().step_by(board.len() / 40 + 1) {
        let below = board.partition_point(|(other, _)| other < score);
        for (line, expected) in [
            (format!("ZRANK {key} {member}"), Reply::Integer(rank as i64)),
            (format!("ZCOUNT {key} -inf ({score}"), Reply::Integer(below as i64)),
            (format!("ZRANGE {key} {rank} {rank}"), Reply::Array(vec![Reply::bulk(member)])),
        ] {
            let reply = client.run(&line)?;
            ensure!(reply == expected, "{line} => {reply}, but the whole range implies {expected}");
        }
    }
    Ok(board)
}
