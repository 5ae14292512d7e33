//! A command or script that writes tens of thousands of members, killed midway, is there whole or not at all.

use std::collections::BTreeSet;
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use thermocline_tests::{Client, Program, Server};

use super::{read_board, verify_key_count};
use crate::support::{fill, knob, seed};

const MEMBERS: usize = 20_000;
const SMALL_TARGET: &[&str] = &["DEL target", "ZADD target 1 m1 2 m2"];

type Board = Vec<(i64, String)>;

#[test]
fn zunionstore() -> Result<()> {
    is_atomic(SMALL_TARGET, "ZUNIONSTORE target 2 source source WEIGHTS 1 2", |source| {
        source.iter().map(|(score, member)| (score * 3, member.clone())).collect()
    })
}

#[test]
fn copy() -> Result<()> {
    is_atomic(SMALL_TARGET, "COPY source target REPLACE", Board::clone)
}

#[test]
fn zremrangebyrank() -> Result<()> {
    is_atomic(&["COPY source target REPLACE"], "ZREMRANGEBYRANK target 500 -501", |source| {
        [&source[..500], &source[MEMBERS - 500..]].concat()
    })
}

/// Lua's long brackets keep the script in one word.
#[test]
fn a_script_that_stores_and_removes() -> Result<()> {
    let script = "EVAL redis.call([[ZUNIONSTORE]],KEYS[1],2,KEYS[1],KEYS[2],[[WEIGHTS]],1,0)\
        return(redis.call([[ZREMRANGEBYRANK]],KEYS[1],500,-501)) 2 target source";
    is_atomic(&["COPY source target REPLACE"], script, |source| {
        [&source[..500], &source[MEMBERS - 500..]].concat()
    })
}

#[test]
fn spop() -> Result<()> {
    let settings = [("maxmemory", "64mb"), ("max-dirty-size", "32kb")];
    let mut server = Server::start(Program::Thermocline, &settings)?;
    let (mut client, mut rng) = (server.client()?, Rng::with_seed(seed()?));
    fill(&mut client, "SADD source", (0..MEMBERS).map(|number| [format!("m{number}")]))?;
    let (reset, pop) = ("SUNIONSTORE target source", format!("SPOP target {}", MEMBERS / 2));
    client.run(reset)?.integer()?;
    let start = Instant::now();
    let popped = client.run(&pop)?;
    let duration = start.elapsed();
    server.kill_and_restart()?;
    let gone = server.client()?.run("SDIFF source target")?;
    ensure!(BTreeSet::from_iter(gone.items()?) == BTreeSet::from_iter(popped.items()?));
    ensure!(gone.items()?.len() == MEMBERS / 2);

    for kill in 0..knob("THERMOCLINE_KILLS", 3)? {
        client = server.client()?;
        client.run(reset)?.integer()?;
        client.send(&pop.split(' ').collect::<Vec<_>>());
        client.flush()?;
        thread::sleep(duration.mul_f64(rng.f64()));
        server.kill_and_restart()?;
        client = server.client()?;
        let left = client.run("SCARD target")?.integer()?;
        ensure!([MEMBERS, MEMBERS / 2].contains(&(left as usize)), "kill {kill} left {left}");
        ensure!(client.run("SINTERCARD 2 source target")?.integer()? == left);
        verify_key_count(&mut client)?;
    }
    server.kill_and_check()
}

/// `reset` prepares the key `target`, and `command` turns it into `result` of the key `source`.
fn is_atomic(reset: &[&str], command: &str, result: fn(&Board) -> Board) -> Result<()> {
    let mut rng = Rng::with_seed(seed()?);
    let settings = [("maxmemory", "64mb"), ("max-dirty-size", "512kb")];
    let mut server = Server::start(Program::Thermocline, &settings)?;
    let mut client = server.client()?;
    let members: Vec<_> = (0..MEMBERS).map(|number| format!("m{number}")).collect();
    let mut source: Board = members.iter().map(|it| (rng.i64(1..5000), it.clone())).collect();
    source.sort_unstable();
    fill(&mut client, "ZADD source", source.iter().map(|it| [it.0.to_string(), it.1.clone()]))?;
    let after = result(&source);

    let reset = |client: &mut Client| {
        reset.iter().try_for_each(|line| client.run(line)?.integer().map(drop))
    };
    reset(&mut client)?;
    let before = read_board(&mut client, "target", &members)?;
    let start = Instant::now();
    client.run(command)?.integer()?;
    let duration = start.elapsed();

    // The first kill follows the reply. The others are spread over the time that the command takes.
    let kills: u32 = knob("THERMOCLINE_KILLS", 3)?;
    for kill in 0..kills {
        server.kill_and_restart()?;
        client = server.client()?;
        let found = read_board(&mut client, "target", &members)
            .with_context(|| format!("kill {kill}. {}", server.log_tail()))?;
        let (is_whole, count) = (found == after, found.len());
        ensure!(is_whole || (kill > 0 && found == before), "kill {kill} left {count} members");
        verify_key_count(&mut client)?;
        if kill + 1 < kills {
            if is_whole {
                reset(&mut client)?;
            }
            client.send(&command.split(' ').collect::<Vec<_>>());
            client.flush()?;
            thread::sleep(duration.mul_f64(f64::from(kill) + rng.f64()) / (kills - 1));
        }
    }
    ensure!(read_board(&mut client, "source", &members)? == source, "the source has changed");
    server.kill_and_check()
}
