//! Many clients share a few keys, under constant checkpoints and cold reads. Their replies must be those of
//! one order of commands, in which each comes after all that were answered before it was sent.

mod checker;
mod model;

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;

use anyhow::{Context, Result, anyhow, ensure};
use fastrand::Rng;
use thermocline_tests::client::split;
use thermocline_tests::peers::skip_without;
use thermocline_tests::server::Settings;
use thermocline_tests::{Client, Program, Reply, Server};

use self::checker::{Timed, linearize};
use self::model::{Command, MEMBERS, State};
use crate::support::{CONSTANT_CUTS, NO_FSYNC, SUB_KEYED, TINY, abridged, fill, knob, seed};

const CLIENTS: usize = 8;
const COMMANDS_PER_CLIENT: usize = 80;

/// Each client's commands and replies, in order.
type History = Vec<Vec<Timed<(Command, Reply)>>>;

fn verify(history: &History) -> Result<()> {
    let step = |state: &State, (command, reply): &(Command, Reply)| {
        let mut state = state.clone();
        (command.apply(&mut state) == *reply).then_some(state)
    };
    linearize(history, State::default(), step, |(command, _)| command.only_reads()).map_err(|(done, state)| {
        let next = history.iter().zip(done).filter_map(|(client, done)| client.get(done));
        let next: String = next.map(|it| abridged(format!("\n{it:?}"), 400)).collect();
        anyhow!(
            "not linearizable. The best order reaches {state:?}, and then none of these fits:{next}"
        )
    })
}

/// Sends short pipelines, since their commands are dry-run and their rows loaded together.
fn work(
    mut client: Client,
    mut rng: Rng,
    clock: &AtomicU64,
) -> Result<Vec<Timed<(Command, Reply)>>> {
    let mut done = Vec::new();
    while done.len() < COMMANDS_PER_CLIENT {
        let pipeline: Vec<_> = (0..rng.u8(1..4)).map(|_| Command::random(&mut rng)).collect();
        for command in &pipeline {
            command.lines().lines().try_for_each(|line| split(line).map(|it| client.send(&it)))?;
        }
        let sent = clock.fetch_add(1, SeqCst);
        for command in pipeline {
            let reply = command.lines().lines().try_fold(Reply::Null, |_, _| client.read())?;
            done.push(Timed {
                sent,
                answered: clock.fetch_add(1, SeqCst),
                operation: (command, reply),
            });
        }
    }
    Ok(done)
}

/// `disturbance` runs over and over beside the clients.
fn record(server: &Server, disturbance: &str, rng: &mut Rng) -> Result<History> {
    let mut client = server.client()?;
    client.run_ok("FLUSHALL")?;
    fill(&mut client, "ZADD source", (1..=MEMBERS).map(|it| [it.to_string(), it.to_string()]))?;
    let clients = (0..CLIENTS).map(|_| server.client()).collect::<Result<Vec<_>>>()?;
    let (clock, is_over) = (&AtomicU64::new(0), &AtomicBool::new(false));
    thread::scope(|scope| {
        let disturber = scope.spawn(move || {
            while !is_over.load(SeqCst) {
                client.run_ok(disturbance)?;
            }
            anyhow::Ok(())
        });
        let clients = clients.into_iter().map(|client| (client, rng.fork()));
        let threads = clients.map(|(client, rng)| scope.spawn(move || work(client, rng, clock)));
        let history = (Vec::from_iter(threads).into_iter())
            .map(|thread| thread.join().map_err(|_| anyhow!("a client panicked"))?)
            .collect();
        is_over.store(true, SeqCst);
        disturber.join().map_err(|_| anyhow!("the disturber panicked"))?.and(history)
    })
}

fn is_linearizable(settings: Settings) -> Result<()> {
    let settings = [settings, &[("io-threads", "3")]].concat();
    let (seed, mut server) = (seed()?, Server::start(Program::Thermocline, &settings)?);
    let mut rng = Rng::with_seed(seed);
    let (histories, mut client) = (knob("THERMOCLINE_HISTORIES", 1)?, server.client()?);
    // On a busy machine, one history may meet too few disturbances.
    for round in 1.. {
        let history = record(&server, "DEBUG EVICT", &mut rng)?;
        verify(&history).with_context(|| format!("seed {seed}, history {round}"))?;
        let mut counts = Vec::new();
        for figure in ["cuts", "hot_misses", "long_commands"] {
            counts.push((figure, client.info("all", figure)?.parse::<u64>()?));
        }
        if round >= histories && counts.iter().all(|(_, count)| *count >= 20) {
            break;
        }
        ensure!(round < histories + 10, "the histories met only {counts:?}");
    }
    server.kill_and_check()
}

/// Large results spill, and removals commit in steps.
#[test]
fn with_long_commands() -> Result<()> {
    is_linearizable(&[TINY, CONSTANT_CUTS, &[("inline-work-limit", "50")]].concat())
}

#[test]
fn with_nearly_every_command_detached() -> Result<()> {
    is_linearizable(&[SUB_KEYED, NO_FSYNC, &[("inline-work-limit", "3")]].concat())
}

/// Also shows that the model is right.
#[test]
fn a_history_from_redis_passes_until_one_reply_is_changed() -> Result<()> {
    if skip_without(Program::Redis)? {
        return Ok(());
    }
    let redis = Server::start(Program::Redis, &[])?;
    let mut history = record(&redis, "SELECT 0", &mut Rng::with_seed(seed()?))?;
    verify(&history)?;
    // An increment that is applied twice, early on, so that the search is soon exhausted.
    let additions =
        history.iter_mut().flatten().filter(|it| matches!(it.operation.0, Command::AddToField(..)));
    let first = additions.min_by_key(|it| it.sent).context("nobody added to a field")?;
    if let (Command::AddToField(_, amount), Reply::Integer(sum)) = &mut first.operation {
        *sum += *amount;
    }
    ensure!(verify(&history).is_err(), "the changed history passed");
    Ok(())
}

#[test]
fn anomalies_are_rejected_unless_the_timing_excuses_them() {
    use Command::{Build, Count, Get, GetAll, Increment, SetPair, Shorten};
    let (one, nil, count) = (Reply::bulk("1"), Reply::NullBulk, Reply::Integer);
    let pair = |second: &Reply| Reply::Array(vec![one.clone(), second.clone(), nil.clone()]);
    // Each command has a client of its own.
    let passes = |commands: &[(u64, u64, Command, Reply)]| {
        let timed = |(sent, answered, command, reply)| {
            vec![Timed { sent, answered, operation: (command, reply) }]
        };
        verify(&commands.iter().cloned().map(timed).collect()).is_ok()
    };
    let write = (1, 6, Increment(0), count(1));
    assert!(passes(&[write.clone(), (5, 8, Get(0), nil.clone())]));
    assert!(!passes(&[write.clone(), (7, 8, Get(0), nil.clone())]), "a stale read");
    assert!(passes(&[write.clone(), (2, 4, Get(0), one.clone()), (3, 5, Get(0), nil.clone())]));
    assert!(
        !passes(&[write.clone(), (2, 3, Get(0), one.clone()), (4, 5, Get(0), nil.clone())]),
        "a write that is taken back"
    );
    assert!(!passes(&[write, (2, 5, Increment(0), count(1))]), "a lost update");

    let write = (1, 4, SetPair(0, 1), Reply::ok());
    assert!(passes(&[write.clone(), (2, 3, GetAll, pair(&one))]));
    assert!(!passes(&[write, (2, 3, GetAll, pair(&nil))]), "half of a command");

    let (build, shorten) = ((1, 2, Build(0, 1), count(MEMBERS)), (3, 6, Shorten(0, 50), count(50)));
    assert!(passes(&[build.clone(), shorten.clone(), (4, 5, Count(0), count(MEMBERS - 50))]));
    assert!(
        !passes(&[build, shorten, (4, 5, Count(0), count(MEMBERS - 20))]),
        "a step of a removal"
    );
}
