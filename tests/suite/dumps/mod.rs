//! DUMP, RESTORE and digests, in both directions with Redis and Valkey. `differential` does the same
//! for every key that random commands leave.

mod migrate;

use anyhow::{Result, ensure};
use thermocline_tests::peers::skip_without;
use thermocline_tests::{Client, Program, Reply, Server};

use crate::support::{NO_FSYNC, TINY, expect, fill, knob, noise};

/// The commands from which the RDB fixtures were made.
pub const DATASET: &str = include_str!("../../../proto/fixtures/dataset.txt");

pub fn run_all(client: &mut Client, lines: &str) -> Result<()> {
    for line in lines.lines().map(str::trim).filter(|line| !line.is_empty()) {
        let reply = client.run(line)?;
        ensure!(!reply.is_error(), "{line} => {reply}");
    }
    Ok(())
}

fn restore(client: &mut Client, key: &str, payload: &Reply) -> Result<Reply> {
    client.call(&[b"RESTORE", key.as_bytes(), b"0", payload.bytes()?, b"REPLACE"])
}

fn copy(key: &str, from: &mut Client, to: &mut Client) -> Result<()> {
    assert_eq!(restore(to, key, &from.call(&["DUMP", key])?)?, Reply::ok(), "{key}");
    Ok(())
}

fn start_with(peer: Program, settings: &[(&str, &str)]) -> Result<Option<[Server; 2]>> {
    if skip_without(peer)? {
        return Ok(None);
    }
    let ours = Server::start(Program::Thermocline, &[NO_FSYNC, settings].concat())?;
    Ok(Some([ours, Server::start(peer, &[])?]))
}

#[test]
fn digests_are_those_of_redis() -> Result<()> {
    let more = "
        ZADD scores 1e15 a 1e21 b 123456789012345680 c 0.1 d 1e-7 e 100000000 f 5e-324 g -3e9 h
        HSET expiring a 1 b 2 gone 3
        HPEXPIREAT expiring 4102444800000 FIELDS 1 a
        SETBIT sparse 3000000 1
        SELECT 9
        SET other database
        SELECT 0
    ";
    for settings in [&[], TINY] {
        let Some([ours, redis]) = start_with(Program::Redis, settings)? else { return Ok(()) };
        let (mut ours, mut redis) = (ours.client()?, redis.client()?);
        expect(&mut ours, "DEBUG DIGEST", &format!("+{}", "0".repeat(40)))?;
        for client in [&mut ours, &mut redis] {
            run_all(client, DATASET)?;
            run_all(client, more)?;
        }
        let keys = redis.run("KEYS *")?;
        let keys = keys.items()?.iter().map(Reply::text).collect::<Result<Vec<_>>>()?;
        for _ in ["hot", "cold"] {
            for key in keys.iter().chain([&"absent"]) {
                let request = ["DEBUG", "DIGEST-VALUE", key];
                assert_eq!(ours.call(&request)?, redis.call(&request)?, "{key}");
            }
            assert_eq!(ours.run("DEBUG DIGEST")?, redis.run("DEBUG DIGEST")?);
            ours.run_ok("DEBUG EVICT")?;
        }
    }
    Ok(())
}

#[test]
fn a_payload_has_the_oldest_version_that_holds_the_value() -> Result<()> {
    let server = Server::start(Program::Thermocline, NO_FSYNC)?;
    let mut client = server.client()?;
    for (line, key, version) in [
        ("HSET h a 1 b 2", "h", 9),
        ("HEXPIRE h 1000 FIELDS 1 a", "h", 12),
        ("HPERSIST h FIELDS 1 a", "h", 9),
        ("XADD s 1-1 a 1", "s", 9),
        ("XGROUP CREATE s g $ ENTRIESREAD 1", "s", 9),
        ("XDEL s 1-1", "s", 10),
        ("XGROUP CREATECONSUMER s g c", "s", 11),
    ] {
        run_all(&mut client, line)?;
        let payload = client.call(&["DUMP", key])?;
        assert_eq!(payload.bytes()?.iter().rev().nth(9), Some(&version), "after {line}");
    }
    Ok(())
}

#[test]
fn values_come_from_valkey_and_go_back() -> Result<()> {
    let Some([ours, valkey]) = start_with(Program::Valkey, &[])? else { return Ok(()) };
    let (mut ours, mut valkey) = (ours.client()?, valkey.client()?);
    run_all(&mut valkey, &format!("{DATASET}\nPERSIST expiring-string"))?;
    let (digest, keys) = (valkey.run("DEBUG DIGEST")?, valkey.run("KEYS *")?);
    for key in keys.items()? {
        copy(key.text()?, &mut valkey, &mut ours)?;
        copy(key.text()?, &mut ours, &mut valkey)?;
    }
    assert_eq!([ours.run("DEBUG DIGEST")?, valkey.run("DEBUG DIGEST")?], [digest.clone(), digest]);

    run_all(&mut valkey, "HSET h a 1 b 2\nHPEXPIREAT h 4102444800000 FIELDS 1 b")?;
    copy("h", &mut valkey, &mut ours)?;
    expect(&mut ours, "HPEXPIRETIME h FIELDS 2 a b", "[-1, 4102444800000]")
}

#[test]
fn what_only_redis_8_has_is_kept_or_refused_by_name() -> Result<()> {
    let Some([mut server, redis]) = start_with(Program::Redis, &[])? else { return Ok(()) };
    let (mut ours, mut redis) = (server.client()?, redis.client()?);
    let lines = "
        XADD s 1-1 a 1
        XADD s IDMP producer message * a 2
        XGROUP CREATE s g 0
        XREADGROUP GROUP g c STREAMS s >
        XNACK s g FAIL IDS 1 1-1
        ARSET array 0 x
        VADD vectors VALUES 2 1 2 element
    ";
    run_all(&mut redis, lines)?;
    let groups = |client: &mut Client| -> Result<_> {
        Ok(client.run("XINFO STREAM s FULL")?.items()?.last().cloned())
    };
    let before = groups(&mut redis)?;
    copy("s", &mut redis, &mut ours)?;
    server.kill_and_check()?;
    server.start_again()?;
    let mut ours = server.client()?;
    for line in ["XPENDING s g", "XPENDING s g IDLE 999999999999999 - + 9"] {
        assert_eq!(ours.run(line)?, redis.run(line)?);
    }
    copy("s", &mut ours, &mut redis)?;
    assert_eq!(groups(&mut redis)?, before);
    let repeated = "XADD s IDMP producer message * a 2";
    assert_eq!(ours.run(repeated)?, redis.run(repeated)?);
    expect(&mut ours, "XCLAIM s g c 0 1-1 JUSTID", r#"["1-1"]"#)?;

    for (key, what) in [("array", "the type array"), ("vectors", "the module type vectorset")] {
        let reply = restore(&mut ours, "s", &redis.call(&["DUMP", key])?)?;
        assert_eq!(
            reply,
            Reply::error(format!("ERR Bad data format: Thermocline cannot hold {what}"))
        );
    }
    expect(&mut ours, "XLEN s", "2")
}

#[test]
fn a_checksum_of_zero_is_not_checked_and_a_wrong_one_is_refused() -> Result<()> {
    let Some(servers) = start_with(Program::Redis, &[])? else { return Ok(()) };
    for server in servers {
        let client = &mut server.client()?;
        for (checksum, is_taken) in [([0; 8], true), ([1; 8], false)] {
            let payload = Reply::bulk([b"\x00\x01v\x09\x00".as_slice(), &checksum].concat());
            assert_eq!(restore(client, "key", &payload)? == Reply::ok(), is_taken);
        }
        expect(client, "GET key", r#""v""#)?;
    }
    Ok(())
}

/// Each value is many times the workspace, so it is sorted on disk and spills.
#[test]
fn large_values_pass_both_ways() -> Result<()> {
    let len = knob("THERMOCLINE_ELEMENTS", 12_000)?;
    let settings = &[("max-dirty-size", "128kb"), ("maxmemory", "64mb")];
    let Some([mut server, redis]) = start_with(Program::Redis, settings)? else { return Ok(()) };
    let (mut ours, mut redis) = (server.client()?, redis.client()?);
    let members = || (0..len).map(|index| format!("{index}:{}", noise(20, index)));
    fill(&mut redis, "RPUSH list", members().map(|it| [it]))?;
    fill(&mut redis, "SADD set", members().map(|it| [it]))?;
    fill(&mut redis, "ZADD zset", members().map(|it| [it.len().to_string(), it]))?;
    fill(&mut redis, "HSET hash", members().map(|it| [it.clone(), it]))?;
    for (index, member) in members().enumerate().step_by(3) {
        let deadline = (4_102_444_800_000 + index % 1000).to_string();
        redis.send(&["HPEXPIREAT", "hash", &deadline, "FIELDS", "1", &member]);
        redis.send(&["XADD", "stream", "*", "field", &member]);
        redis.send(&["APPEND", "string", &member.repeat(20)]);
        (0..3).try_for_each(|_| redis.read().map(drop))?;
    }
    let lines = "
        XGROUP CREATE stream g 0
        XREADGROUP GROUP g a COUNT 1000 STREAMS stream >
        XREADGROUP GROUP g b STREAMS stream >
        XAUTOCLAIM stream g c 0 0 COUNT 100 JUSTID
    ";
    run_all(&mut redis, lines)?;
    let last = members().step_by(3).last().unwrap_or_default();
    let deadline = format!("HPEXPIRETIME hash FIELDS 1 {last}");
    let state = |client: &mut Client| {
        client.pipeline(["DEBUG DIGEST", "XPENDING stream g", &deadline].map(words))
    };
    let (expected, keys) =
        (state(&mut redis)?, ["list", "set", "zset", "hash", "stream", "string"]);
    keys.iter().try_for_each(|key| copy(key, &mut redis, &mut ours))?;
    server.kill_and_check()?;
    server.start_again()?;
    let mut ours = server.client()?;
    assert_eq!(state(&mut ours)?, expected);
    redis.run_ok("FLUSHALL")?;
    keys.iter().try_for_each(|key| copy(key, &mut ours, &mut redis))?;
    assert_eq!(state(&mut redis)?, expected);
    Ok(())
}

fn words(line: &str) -> Vec<&str> {
    line.split(' ').collect()
}
