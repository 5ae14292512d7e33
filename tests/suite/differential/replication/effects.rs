//! What random commands seldom reach: bulk removals, eviction, expired keys on a replica, and
//! commands that cannot be applied.

use anyhow::Result;
use thermocline_tests::Program::{Redis, Thermocline, Valkey};
use thermocline_tests::peers::skip_without;
use thermocline_tests::process::wait_for;

use super::{Group, Member};
use crate::support::{CONSTANT_CUTS, TINY, expect, fill, noise, wait_for_info};

fn pair(settings: &[(&str, &str)]) -> Result<Group> {
    let mut group = Group::led_by(Thermocline, settings)?;
    group.add(0, Thermocline, settings)?;
    Ok(group)
}

/// The stream has the whole removal once its first step has committed, and recovery must then remove
/// the very same members.
#[test]
fn a_bulk_removal_is_the_same_after_a_crash_of_either() -> Result<()> {
    let mut group = pair(&[TINY, CONSTANT_CUTS].concat())?;
    fill(group.primary(), "SADD set", (0..6000).map(|it| [format!("member {it}")]))?;
    fill(group.primary(), "ZADD board", (0..6000).map(|it| [it.to_string(), it.to_string()]))?;
    for (victim, line) in [(0, "SPOP set 4000"), (1, "ZREMRANGEBYRANK board 100 5000")] {
        group.catch_up()?;
        let start: u64 = group.0[victim].info("master_repl_offset")?.parse()?;
        let mut remover = group.0[0].server.client()?;
        remover.send(&line.split(' ').collect::<Vec<_>>());
        remover.flush()?;
        // A `PING` or two are shorter than either command.
        wait_for("the first step", || {
            let offset: u64 = group.0[victim].info("master_repl_offset")?.parse()?;
            Ok((offset > start + 50).then_some(()))
        })?;
        group.0[victim].kill_and_restart()?;
        group.expect_equal()?;
    }
    expect(&mut group.0[1].client, "SCARD set", "2000")?;
    expect(&mut group.0[1].client, "ZCARD board", "1099")
}

#[test]
fn a_replica_hides_what_has_expired_until_its_primary_removes_it() -> Result<()> {
    let mut group = pair(&[])?;
    let lines = ["MULTI", "SET key 1 PX 200", "HSET hash a 1 b 2", "HPEXPIRE hash 200 FIELDS 1 a"];
    // A paused primary removes nothing.
    for line in lines.iter().chain(&["CLIENT PAUSE 600000 WRITE", "EXEC"]) {
        group.primary().run(line)?;
    }
    group.catch_up()?;
    let replica = &mut group.0[1].client;
    wait_for("the key to be hidden", || Ok(replica.run("GET key")?.is_null().then_some(())))?;
    expect(replica, "HGETALL hash", r#"["b", "2"]"#)?;
    expect(replica, "KEYS *", r#"["hash"]"#)?;
    expect(replica, "DBSIZE", "2")?;
    expect(group.primary(), "GET key", "nil")?;
    expect(group.primary(), "DBSIZE", "2")?;
    group.primary().run_ok("CLIENT UNPAUSE")?;
    let replica = &mut group.0[1].client;
    wait_for("the key to go", || Ok((replica.run("DBSIZE")?.integer()? == 1).then_some(())))?;
    group.expect_equal()
}

/// By the time that the replicas get to it, every first deadline here has passed.
#[test]
fn what_was_saved_from_expiring_in_time_is_saved_on_a_late_replica() -> Result<()> {
    if skip_without(Redis)? || skip_without(Valkey)? {
        return Ok(());
    }
    let mut group = pair(&[])?;
    group.add(0, Redis, &[])?;
    group.add(0, Valkey, &[])?;
    for replica in &mut group.0[1..] {
        replica.client.run_ok("CONFIG SET hash-max-listpack-entries 6")?;
    }
    let mut sleepers = [group.0[2].server.client()?, group.0[3].server.client()?];
    for sleeper in &mut sleepers {
        sleeper.send(&["DEBUG", "SLEEP", "0.5"]);
        sleeper.flush()?;
    }
    group.primary().run("MULTI")?;
    for (key, more) in [("small", ""), ("large", "x 1 y 2 z 3")] {
        for line in [
            &format!("HSET KEY a 1 b 2 c 3 d 4 e 5 {more}"),
            "HPEXPIRE KEY 1 FIELDS 5 a b c d e",
            "HINCRBY KEY c 1",
            "HINCRBYFLOAT KEY d 0.5",
            "HSET KEY e 6",
            "PEXPIRE KEY 1",
            "COPY KEY KEY:copy",
            "HPERSIST KEY FIELDS 3 a c d",
            "HPERSIST KEY:copy FIELDS 1 a",
            "HEXPIRE KEY 9000 FIELDS 1 b",
            "PERSIST KEY",
            "EXPIRE KEY:copy 9000",
        ] {
            group.primary().run(&line.replace("KEY", key))?;
        }
    }
    group.primary().run("EXEC")?;
    expect(group.primary(), "HMGET small a b c d e", r#"["1", "2", "4", "4.5", "6"]"#)?;
    group.expect_equal()
}

#[test]
fn a_replica_refuses_writes_as_redis_does() -> Result<()> {
    if skip_without(Redis)? {
        return Ok(());
    }
    let mut group = Group::led_by(Thermocline, &[])?;
    group.add(0, Redis, &[])?;
    group.add(0, Thermocline, &[])?;
    let library = "#!lua name=l\nredis.register_function('f', function() return 1 end)";
    group.primary().call(&["FUNCTION", "LOAD", library])?;
    group.primary().run("PFADD sketch a b")?;
    group.catch_up()?;
    for line in [
        "SET a 1",
        "BLPOP list 0",
        "FLUSHALL",
        "FUNCTION FLUSH",
        "PFCOUNT sketch",
        "PUBLISH channel message",
        "MULTI",
        "DEL sketch",
        "EXEC",
        r#"EVAL "return redis.call('EXISTS', 'sketch')" 0"#,
        r#"EVAL "return redis.call('DEL', 'sketch')" 0"#,
        r#"EVAL "return redis.pcall('DEL', 'sketch')" 0"#,
        r##"EVAL "#!lua\nreturn 1" 0"##,
        r##"EVAL "#!lua flags=no-writes\nreturn 1" 0"##,
        "FCALL f 0",
    ] {
        let expected = group.0[1].client.run(line)?.to_string();
        expect(&mut group.0[2].client, line, &expected)?;
    }
    // Redis's replica has cached the count, which makes it differ from its primary.
    group.0.remove(1);
    group.expect_equal()
}

#[test]
fn messages_and_entries_reach_a_replicas_clients() -> Result<()> {
    let mut group = pair(&[("notify-keyspace-events", "E$")])?;
    let (mut listener, mut reader) = (group.0[1].server.client()?, group.0[1].server.client()?);
    listener.run("PSUBSCRIBE *")?;
    reader.send(&["XREAD", "BLOCK", "0", "STREAMS", "stream", "$"]);
    reader.flush()?;
    wait_for_info(&mut group.0[1].client, "blocked_clients", 1)?;
    for line in ["PUBLISH news hello", "SET key 1", "XADD stream 1-1 a b"] {
        group.primary().run(line)?;
    }
    assert_eq!(listener.read()?.to_string(), r#"["pmessage", "*", "news", "hello"]"#);
    assert_eq!(listener.read()?.to_string(), r#"["pmessage", "*", "__keyevent@0__:set", "key"]"#);
    assert_eq!(reader.read()?.to_string(), r#"[["stream", [["1-1", ["a", "b"]]]]]"#);
    Ok(())
}

#[test]
fn migrated_and_evicted_keys_leave_the_replica_too() -> Result<()> {
    let (mut group, target) = (pair(&[])?, Member::start(Thermocline, &[])?);
    let value = noise(200_000, 1);
    group
        .primary()
        .pipeline((0..100).map(|it| ["SET".into(), format!("key{it}"), value.clone()]))?;
    let migrate = format!("MIGRATE 127.0.0.1 {} '' 0 60000 KEYS key0 key1", target.server.port());
    group.primary().run_ok(&migrate)?;
    group.expect_equal()?;
    expect(&mut group.0[1].client, "DBSIZE", "98")?;
    group.primary().run_ok("DEBUG EVICT")?;
    group.primary().run_ok("CONFIG SET maxmemory-policy allkeys-random maxdisk 32mb")?;
    wait_for("an eviction", || Ok((group.0[0].info("evicted_keys")? != "0").then_some(())))?;
    group.expect_equal()
}

#[test]
fn payloads_of_any_version_reach_every_kind_of_replica() -> Result<()> {
    if skip_without(Redis)? || skip_without(Valkey)? {
        return Ok(());
    }
    let (mut group, mut source) = (pair(&[])?, Member::start(Redis, &[])?);
    group.add(0, Redis, &[])?;
    group.add(0, Valkey, &[])?;
    for line in [
        "HSET hash a 1 b 2 c 3",
        "HEXPIRE hash 9000 FIELDS 2 a c",
        "XADD stream 1-1 a b",
        "XGROUP CREATE stream g 0",
        "XREADGROUP GROUP g c STREAMS stream >",
        r##"FUNCTION LOAD "#!lua name=l\nredis.register_function('f', function() end)""##,
    ] {
        assert!(!source.client.run(line)?.is_error(), "{line}");
    }
    for key in [&b"hash"[..], b"stream"] {
        let payload = source.client.call(&[b"DUMP", key])?;
        group.primary().call(&[b"RESTORE", key, b"9000000", payload.bytes()?])?;
    }
    let libraries = source.client.run("FUNCTION DUMP")?;
    group.primary().call(&[&b"FUNCTION"[..], b"RESTORE", libraries.bytes()?])?;
    group.expect_equal()?;
    expect(&mut group.0[3].client, "DBSIZE", "2")?;
    assert_eq!(group.0[3].client.run("FUNCTION LIST")?.items()?.len(), 1);
    Ok(())
}

#[test]
fn a_group_may_have_read_more_than_its_stream_has_had() -> Result<()> {
    let mut group = pair(&[])?;
    group.primary().pipeline(
        (1..7).map(|it| ["XADD", "stream", &it.to_string(), "a", "b"].map(String::from)),
    )?;
    for line in [
        "XTRIM stream MAXLEN 3",
        "XGROUP CREATE stream g 4 ENTRIESREAD 4",
        "XSETID stream 6 ENTRIESADDED 3",
        "XREADGROUP GROUP g c COUNT 1 STREAMS stream >",
    ] {
        assert!(!group.primary().run(line)?.is_error(), "{line}");
    }
    let groups = group.primary().run("XINFO GROUPS stream")?.to_string();
    assert!(groups.contains(r#""entries-read", 5"#), "{groups}");
    group.expect_equal()
}

#[test]
fn a_command_that_cannot_be_applied_brings_a_full_copy() -> Result<()> {
    if skip_without(Redis)? {
        return Ok(());
    }
    let mut group = Group::led_by(Redis, &[])?;
    group.add(0, Redis, &[])?;
    group.add(0, Thermocline, &[])?;
    for line in ["MULTI", "SET before 1", "ARSET array 0 a", "DEL array", "EXEC", "SET after 1"] {
        group.primary().run(line)?;
    }
    group.0[0].copies += 1;
    group.expect_equal()?;
    assert!(group.0[2].server.log()?.contains("cannot apply 'ARSET'"), "{}", group.logs());
    Ok(())
}

#[test]
fn a_promoted_replica_knows_the_messages_of_idempotent_producers() -> Result<()> {
    if skip_without(Redis)? {
        return Ok(());
    }
    let adds = |name| {
        [format!("XADD s IDMP p {name} * a 1"), format!("XADD s IDMPAUTO p * {name} 1 long 23")]
    };
    for (from, to) in [(Redis, Thermocline), (Thermocline, Redis), (Thermocline, Thermocline)] {
        let mut group = Group::led_by(from, &[("stream-idmp-duration", "9000")])?;
        let mut ids = Vec::new();
        for line in adds("copied") {
            ids.push(group.primary().run(&line)?);
        }
        group.add(0, to, &[])?;
        for line in adds("streamed") {
            ids.push(group.primary().run(&line)?);
        }
        group.expect_equal()?;
        let promoted = &mut group.0[1].client;
        promoted.run_ok("REPLICAOF NO ONE")?;
        for (line, id) in [adds("copied"), adds("streamed")].concat().iter().zip(ids) {
            assert_eq!(promoted.run(line)?, id, "{line}, from {from:?} to {to:?}");
        }
    }
    Ok(())
}

#[test]
fn a_replica_that_lacks_xnack_is_not_sent_it() -> Result<()> {
    if skip_without(Valkey)? {
        return Ok(());
    }
    let mut group = Group::led_by(Thermocline, &[])?;
    group.add(0, Valkey, &[])?;
    for line in ["XADD s 1 a b", "XGROUP CREATE s g 0", "XNACK s g FAIL IDS 1 1 FORCE"] {
        group.primary().run(line)?;
    }
    wait_for("the refusal", || {
        Ok(group.0[0].server.log()?.contains("need Redis 8.8").then_some(()))
    })?;
    assert!(!group.0[1].server.log()?.contains("== CRITICAL =="));
    Ok(())
}

#[test]
fn messages_are_forgotten_in_time_and_then_hold_back_no_replica() -> Result<()> {
    if skip_without(Valkey)? {
        return Ok(());
    }
    let mut group = pair(&[])?;
    for producer in ["p", "q", "r"] {
        group.primary().run("XADD s 1-* a b")?;
        group.primary().run_ok(&format!("XIDMPRECORD s {producer} old 1-0"))?;
    }
    group.add(0, Valkey, &[])?;
    group.expect_equal()?;
    group.0.pop();
    let first = group.primary().run("XADD s IDMP p old * a b")?;
    assert_ne!(first.text()?, "1-0");
    group.primary().run_ok("XCFGSET s IDMP-DURATION 1")?;
    let second = group.primary().run("XADD s IDMP p new * a b")?;
    wait_for("the message to be forgotten", || {
        Ok((group.primary().run("XADD s IDMP p new * a b")? != second).then_some(()))
    })?;
    group.expect_equal()?;
    group.0.iter_mut().try_for_each(|member| member.server.kill_and_check())
}
