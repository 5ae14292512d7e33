//! In and out without downtime: from Redis or Valkey through Thermocline to a fresh one.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use anyhow::{Result, ensure};
use thermocline_tests::client::split;
use thermocline_tests::peers::skip_without;
use thermocline_tests::process::wait_for;
use thermocline_tests::server::Settings;
use thermocline_tests::{Client, Program};

use super::Node;

const LIBRARY: &str = "#!lua name=greeter
    redis.register_function{function_name='hi', callback=function() return 7 end, flags={'no-writes'}}";

/// One write of every type. `#` is the round, and `%` makes rounds share their keys.
const ROUND: &str = "
    SELECT 0
    SET string:# value-#
    SET lease:% # EX 100000
    INCRBYFLOAT float 0.1
    APPEND text #-and-some-more-to-make-it-long
    SETBIT bits # 1
    PFADD visitors #
    HSET hash:% field-# #
    HSET large-hash field-# # other-# a-value
    HEXPIRE large-hash 100000 FIELDS 1 field-#
    RPUSH list:% # item-#
    LPOP list:%
    SADD integers #
    SADD set a-# b-# c-#
    SPOP set
    ZADD board # player-#
    ZINCRBY zset:% 1.5 player
    GEOADD places 13.# 52.# place-#
    XADD stream * round #
    XREADGROUP GROUP workers worker-% COUNT 1 STREAMS stream >
    EVAL \"redis.call('SET', KEYS[1], redis.call('TIME')[2]) redis.call('INCR', KEYS[2])\" 2 time n
    SELECT 3
    MULTI
    INCR rounds
    RPUSH log #
    EXEC
";

fn write_rounds(client: &mut Client, rounds: impl Iterator<Item = usize>) -> Result<()> {
    for round in rounds {
        let text = ROUND.replace('#', &round.to_string()).replace('%', &(round % 7).to_string());
        let commands = text.trim().lines().map(split).collect::<Result<Vec<_>>>()?;
        for reply in client.pipeline(commands)? {
            ensure!(!reply.is_error(), "round {round}: {reply}");
        }
    }
    Ok(())
}

fn rounds_in(node: &mut Node) -> Result<i64> {
    node.client.run_ok("SELECT 3")?;
    let rounds = node.client.run("LLEN log")?.integer();
    node.client.run_ok("SELECT 0").and(rounds)
}

/// Keeps `primary` taking writes from before `work` until some time after it.
fn under_writes(primary: &mut Node, work: impl FnOnce(&mut Node) -> Result<()>) -> Result<()> {
    let (mut writer, is_done) = (primary.server.client()?, AtomicBool::new(false));
    thread::scope(|scope| {
        // Paced, so that unoptimised replicas keep up.
        let pause = |_: &usize| thread::sleep(std::time::Duration::from_millis(10));
        let rounds = (1000..).take_while(|_| !is_done.load(Relaxed)).inspect(pause);
        let writing = scope.spawn(move || write_rounds(&mut writer, rounds));
        let outcome = work(primary).and_then(|()| {
            let end = rounds_in(primary)? + 20;
            wait_for("more writes", || Ok((rounds_in(primary)? >= end).then_some(())))
        });
        is_done.store(true, Relaxed);
        writing.join().expect("the writer panicked").and(outcome)
    })
}

fn assert_same(source: &mut Node, target: &mut Node) -> Result<()> {
    let digest = source.client.run("DEBUG DIGEST")?;
    assert!(digest.text()?.contains(|digit| digit != '0'), "{digest}");
    assert_eq!(target.client.run("DEBUG DIGEST")?, digest);
    // The digest leaves these out.
    for line in [
        "XPENDING stream workers",
        "PEXPIRETIME lease:1",
        "HPEXPIRETIME large-hash FIELDS 3 field-1 field-1000 other-1",
        "FUNCTION LIST WITHCODE",
    ] {
        assert_eq!(target.client.run(line)?, source.client.run(line)?, "{line}");
    }
    Ok(())
}

fn pass_through(program: Program, settings: Settings) -> Result<()> {
    if skip_without(program)? {
        return Ok(());
    }
    let settings = [&[("enable-debug-command", "yes")], settings].concat();
    let (mut source, mut target) =
        (Node::start(program, &settings)?, Node::start(program, &settings)?);
    let mut middle = Node::ours()?;
    source.client.run_ok("XGROUP CREATE stream workers 0 MKSTREAM")?;
    source.client.call(&["FUNCTION", "LOAD", LIBRARY])?;
    write_rounds(&mut source.server.client()?, 0..300)?;
    middle.client.run_ok("SET replaced-by-the-copy 1")?;

    under_writes(&mut source, |source| {
        middle.follow(source)?;
        target.follow(&mut middle)
    })?;
    middle.catch_up(&mut source)?;
    target.catch_up(&mut middle)?;
    assert_same(&mut source, &mut target)?;
    middle.expect("FCALL_RO hi 0", "7")?;

    // Thermocline takes over, and both others go on from where they are.
    middle.client.run_ok("REPLICAOF NO ONE")?;
    target.catch_up(&mut middle)?;
    source.point_at(middle.server.port())?;
    write_rounds(&mut middle.server.client()?, 300..350)?;
    source.catch_up(&mut middle)?;
    let mut fresh = Node::start(program, &settings)?;
    fresh.follow(&mut middle)?;
    target.catch_up(&mut middle)?;
    assert_same(&mut source, &mut target)?;
    assert_same(&mut source, &mut fresh)?;
    assert_eq!(rounds_in(&mut fresh)?, rounds_in(&mut middle)?);
    Ok(())
}

#[test]
fn redis_to_thermocline_to_redis() -> Result<()> {
    pass_through(Program::Redis, &[])
}

#[test]
fn the_same_with_a_copy_from_disk_and_a_load_from_the_socket() -> Result<()> {
    pass_through(Program::Redis, &[("repl-diskless-sync", "no"), ("repl-diskless-load", "swapdb")])
}

#[test]
fn valkey_to_thermocline_to_valkey() -> Result<()> {
    pass_through(Program::Valkey, &[])
}

#[test]
fn the_newer_bit_operations_of_redis_are_applied() -> Result<()> {
    if skip_without(Program::Redis)? {
        return Ok(());
    }
    let (mut redis, mut ours) = (Node::start(Program::Redis, &[])?, Node::ours()?);
    ours.follow(&mut redis)?;
    for (seed, (key, len)) in (1..).zip([("a", 70_000), ("b", 9), ("c", 150_000)]) {
        redis.client.call(&["SET", key, &crate::support::noise(len, seed)])?;
    }
    redis.expect("SETBIT far 4000000 1", "0")?;
    for operation in ["DIFF", "DIFF1", "ANDOR", "ONE"] {
        for (index, keys) in
            ["a b c", "c a far", "b a a c", "none a", "far none"].iter().enumerate()
        {
            redis.client.run(&format!("BITOP {operation} {operation}{index} {keys}"))?.integer()?;
        }
    }
    redis.expect("BITOP DIFF a a b", "70000")?;
    ours.catch_up(&mut redis)?;
    assert_eq!(ours.client.run("DEBUG DIGEST")?, redis.client.run("DEBUG DIGEST")?);
    assert_eq!(redis.syncs()?, (1, 0));
    Ok(())
}

#[test]
fn a_library_that_uses_the_names_of_valkey_is_copied() -> Result<()> {
    if skip_without(Program::Valkey)? {
        return Ok(());
    }
    let (mut valkey, mut ours) = (Node::start(Program::Valkey, &[])?, Node::ours()?);
    let library = "#!lua name=counter
        server.register_function('count', function() return server.call('INCR', 'n') end)";
    valkey.client.call(&["FUNCTION", "LOAD", library])?;
    valkey.expect("FCALL count 0", "1")?;
    ours.follow(&mut valkey)?;
    ours.client.run_ok("REPLICAOF NO ONE")?;
    ours.expect("FCALL count 0", "2")?;
    ours.expect("EVAL 'return server == redis' 0", "1")
}
