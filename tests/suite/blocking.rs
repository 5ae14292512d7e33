//! Blocked clients, in ways that a scene cannot express.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use fastrand::Rng;
use thermocline_tests::client::split;
use thermocline_tests::peers::skip_without;
use thermocline_tests::server::Settings;
use thermocline_tests::{Client, Program, Reply, Server};

use crate::support::{NO_FSYNC, SUB_KEYED, expect, noise, on_both, seed, wait_for_info};

#[test]
fn a_timeout_never_comes_early() -> Result<()> {
    on_both(|server| {
        let (mut client, start) = (server.client()?, Instant::now());
        expect(&mut client, "BLPOP q 0.15", "nil-array")?;
        ensure!(start.elapsed() >= Duration::from_millis(149), "after {:?}", start.elapsed());
        Ok(())
    })
}

#[test]
fn requests_behind_a_blocked_one_wait_their_turn() -> Result<()> {
    on_both(|server| {
        let (mut client, mut pusher) = (server.client()?, server.client()?);
        client.send_raw(b"INCR n\r\nBLPOP q 0\r\nINCR n\r\nBLPOP q 0\r\nINC");
        assert_eq!(client.read()?, Reply::Integer(1));
        client.send_raw(b"R n\r\nINCR n\r\n");
        client.flush()?;
        expect(&mut pusher, "GET n", "\"1\"")?;
        expect(&mut pusher, "RPUSH q a b", "2")?;
        for expected in [r#"["q", "a"]"#, "2", r#"["q", "b"]"#, "3", "4"] {
            assert_eq!(client.read()?.to_string(), expected);
        }
        Ok(())
    })
}

#[test]
fn a_waiter_gets_a_huge_element_before_anyone_else() -> Result<()> {
    on_both(|server| {
        let (mut client, mut pusher, job) = (server.client()?, server.client()?, noise(3 << 20, 1));
        client.send(&["BLPOP", "q", "0"]);
        client.flush()?;
        wait_for_info(&mut pusher, "blocked_clients", 1)?;
        let replies = pusher.pipeline([&["RPUSH", "q", &job][..], &["LPOP", "q"]])?;
        ensure!(replies == [Reply::Integer(1), Reply::NullBulk], "the pusher took its own job");
        ensure!(client.read()?.items()?[1].text()? == job, "the job has changed");
        Ok(())
    })
}

/// Random commands from many clients, who must block and be served exactly as on Redis.
#[test]
fn waiters_are_served_as_by_redis() -> Result<()> {
    const CLIENTS: usize = 8;
    if skip_without(Program::Redis)? {
        return Ok(());
    }
    let servers =
        [Server::start(Program::Redis, &[])?, Server::start(Program::Thermocline, NO_FSYNC)?];
    let connect = || anyhow::Ok([servers[0].client()?, servers[1].client()?]);
    let (mut rng, mut director) = (Rng::with_seed(seed()?), connect()?);
    let mut clients: Vec<_> = (0..CLIENTS).map(|_| connect()).collect::<Result<_>>()?;
    let (mut waiting, mut history) = (BTreeSet::new(), Vec::new());
    for (index, [redis, ours]) in clients.iter_mut().enumerate() {
        redis.run(&format!("HELLO {} SETNAME c{index}", 2 + index % 2))?;
        ours.run(&format!("HELLO {}", 2 + index % 2))?;
    }
    // A cold key gives its waiter a turn, which may overlap with that of another key.
    let warm = ["EXISTS", "a", "b", "c"];
    for step in 0..1500 {
        let index = rng.usize(..CLIENTS);
        let (pair, lines) = if rng.bool() && waiting.insert(index) {
            (&mut clients[index], vec!["PING".into(), blocking_command(&mut rng)])
        } else {
            let writes = (0..rng.usize(1..4)).map(|_| write_command(&mut rng, step));
            let lines = ["MULTI".into()].into_iter().chain(writes).chain(["EXEC".into()]);
            (&mut director, lines.collect())
        };
        history.push(format!("{index}: {lines:?}"));
        let story = || history[history.len().saturating_sub(20)..].join("\n");
        for line in &lines {
            let words = split(line)?;
            pair.iter_mut().for_each(|client| client.send(&words));
        }
        let answered = if lines[0] == "PING" { 1 } else { lines.len() };
        (0..answered).try_for_each(|_| read_alike(pair)).with_context(story)?;

        let listing = director[0].run("CLIENT LIST")?;
        let blocked: Vec<_> = listing.text()?.lines().filter(|it| it.contains("flags=b")).collect();
        let is_served =
            |index: &usize| !blocked.iter().any(|it| it.contains(&format!("name=c{index}")));
        for index in waiting.extract_if(.., is_served) {
            read_alike(&mut clients[index]).with_context(story)?;
        }
        director.iter_mut().for_each(|client| client.send(&warm));
        read_alike(&mut director).with_context(story)?;
        let count = director[1].info("clients", "blocked_clients")?;
        ensure!(count == waiting.len().to_string(), "{count} are blocked after\n{}", story());
    }
    Ok(())
}

fn read_alike([redis, ours]: &mut [Client; 2]) -> Result<()> {
    let (expected, actual) = (redis.read()?, ours.read()?);
    ensure!(expected == actual, "Redis gives {expected}, and we give {actual}");
    Ok(())
}

fn two_keys(rng: &mut Rng) -> [char; 2] {
    [rng.char('a'..='c'), rng.char('a'..='c')]
}

fn blocking_command(rng: &mut Rng) -> String {
    let [key, other] = two_keys(rng);
    match rng.u8(..6) {
        0 => format!("BLPOP {key} 0"),
        1 => format!("BRPOP {key} {other} 0"),
        2 => format!("BLMPOP 0 2 {key} {other} LEFT COUNT 2"),
        3 => format!("BZPOPMIN {key} {other} 0"),
        _ => format!("BLMOVE {key} {other} LEFT RIGHT 0"),
    }
}

fn write_command(rng: &mut Rng, step: usize) -> String {
    let [key, other] = two_keys(rng);
    match rng.u8(..12) {
        0 => format!("RPUSH {key} {step} {step}+"),
        1 | 2 => format!("LPUSH {key} {step}"),
        3 => format!("ZADD {key} 1 {step}"),
        4 => format!("RENAME {key} {other}"),
        5 => format!("BLPOP {key} 0"),
        6 => format!("SET {key} text"),
        _ => format!("DEL {key}"),
    }
}

#[test]
fn no_job_is_lost_or_doubled_on_cold_keys() -> Result<()> {
    relay_jobs(SUB_KEYED)
}

#[test]
fn no_job_is_lost_or_doubled_by_long_commands() -> Result<()> {
    relay_jobs(&[("inline-work-limit", "1")])
}

/// Workers pass jobs from `in` through `a` or `b` to `out`, while keys keep going cold. One worker
/// of each stage never times out, so a lost wake-up would leave a job behind.
fn relay_jobs(settings: Settings) -> Result<()> {
    const JOBS: usize = 600;
    let settings = [settings, NO_FSYNC, &[("io-threads", "3")]].concat();
    let mut server = Server::start(Program::Thermocline, &settings)?;
    let workers = [
        "BLMOVE in a LEFT RIGHT 0",
        "BLMOVE in b LEFT RIGHT 0",
        "BLMOVE in a LEFT RIGHT 0.001",
        "BLMOVE a out LEFT RIGHT 0",
        "BLMOVE b out LEFT RIGHT 0",
        "BLMOVE a b LEFT RIGHT 0.002",
        "BLMOVE b a LEFT RIGHT 0",
        "DEBUG EVICT",
        "SWAPDB 1 2",
    ];
    let (mut client, is_over) = (server.client()?, &AtomicBool::new(false));
    thread::scope(|scope| {
        let mut threads = Vec::new();
        for line in workers {
            let mut client = server.client()?;
            threads.push(scope.spawn(move || {
                loop {
                    match client.run(line) {
                        Ok(reply) => ensure!(!reply.is_error(), "{line} => {reply}"),
                        Err(error) => {
                            return if is_over.load(SeqCst) { Ok(()) } else { Err(error) };
                        }
                    }
                    thread::sleep(Duration::from_micros(500));
                }
            }));
        }
        let relayed = (0..JOBS).step_by(3).try_for_each(|first| {
            client.run(&format!("RPUSH in {first} {} {}", first + 1, first + 2))?;
            let done = client.pipeline([["BLPOP", "out", "0"]; 3])?;
            let done = done.iter().map(|reply| Ok(reply.items()?[1].text()?.parse()?));
            let done: BTreeSet<usize> = done.collect::<Result<_>>()?;
            ensure!(done.iter().copied().eq(first..first + 3), "got {done:?} for {first}");
            expect(&mut client, "EXISTS in a b out", "0")
        });
        is_over.store(true, SeqCst);
        server.kill()?;
        for thread in threads {
            thread.join().map_err(|_| anyhow!("a worker panicked"))??;
        }
        relayed
    })
}

/// The end of a connection arrives behind its input, which here is more than any socket buffers.
#[test]
fn a_blocked_client_that_sent_much_and_left_pops_nothing() -> Result<()> {
    on_both(|server| {
        let (mut gone, mut pusher) = (server.client()?, server.client()?);
        gone.send(&["BLPOP", "q", "0"]);
        gone.flush()?;
        wait_for_info(&mut pusher, "blocked_clients", 1)?;
        gone.send(&["SET", "large", &"x".repeat(40 << 20)]);
        gone.flush()?;
        drop(gone);
        wait_for_info(&mut pusher, "blocked_clients", 0)?;
        expect(&mut pusher, "RPUSH q job", "1")?;
        expect(&mut pusher, "EXISTS q large", "1")
    })
}

#[test]
fn much_input_behind_blocked_commands_runs_in_order_up_to_a_limit() -> Result<()> {
    let server = Server::start(Program::Thermocline, NO_FSYNC)?;
    let (mut client, mut pusher) = (server.client()?, server.client()?);
    let values: Vec<_> = (0..60).map(|number| noise(100_000, number)).collect();
    for batch in values.chunks(20) {
        client.send(&["BLPOP", "q", "0"]);
        batch.iter().for_each(|value| client.send(&["RPUSH", "list", value]));
    }
    client.flush()?;
    for batch in 0..3 {
        wait_for_info(&mut pusher, "blocked_clients", 1)?;
        expect(&mut pusher, "RPUSH q job", "1")?;
        assert_eq!(client.read()?.to_string(), r#"["q", "job"]"#);
        for length in 20 * batch + 1..=20 * batch + 20 {
            assert_eq!(client.read()?, Reply::Integer(length));
        }
    }
    let list = Reply::Array(values.iter().map(Reply::bulk).collect());
    assert!(client.run("LRANGE list 0 -1")? == list);

    pusher.run_ok("CONFIG SET client-query-buffer-limit 2mb")?;
    client.send(&["BLPOP", "q", "0"]);
    values.iter().for_each(|value| client.send(&["RPUSH", "list", value]));
    assert!(client.read().is_err());
    expect(&mut pusher, "RPUSH q job", "1")?;
    expect(&mut pusher, "LLEN q", "1")
}
