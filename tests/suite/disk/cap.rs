//! `maxdisk`, and each `maxmemory-policy`.

use anyhow::{Context, Result};
use thermocline_tests::{Client, Program, Reply, Server};

use super::*;
use crate::support::{NO_FSYNC, expect, fill, noise};

const CAP: u64 = 32 << 20;
/// The rest of the cap is its reserve.
const DATA_MAX: u64 = 16 << 20;
const AT_CAP: &str = "OOM command not allowed when used disk > 'maxdisk'.";
const VALUE_BYTES: usize = 8000;

/// Three times what fits.
const KEYS: u64 = 3 * DATA_MAX / VALUE_BYTES as u64;
const FAVOURITES: Range<u64> = 0..50;

fn start(policy: &str) -> Result<(Server, Client)> {
    let settings = [("maxdisk", "32mb"), ("maxmemory-policy", policy), NO_FSYNC[0]];
    let server = Server::start(Program::Thermocline, &settings)?;
    let client = server.client()?;
    Ok((server, client))
}

/// Writes the keys, all of which must be taken, and checks the directory's size on the way.
fn overfill(
    server: &Server,
    numbers: Range<u64>,
    mut write: impl FnMut(&mut Client, Range<u64>) -> Result<Vec<Reply>>,
) -> Result<()> {
    let mut client = server.client()?;
    for start in numbers.clone().step_by(50) {
        let replies = write(&mut client, start..numbers.end.min(start + 50));
        let replies = replies.with_context(|| server.log_tail())?;
        assert_eq!(replies.iter().find(|reply| reply.is_error()), None, "{}", server.log_tail());
        let bytes = directory_bytes(server.dir())?;
        assert!(bytes < CAP, "{bytes} bytes at key {start}");
    }
    Ok(())
}

/// The share of the keys that exist.
fn kept(client: &mut Client, numbers: Range<u64>) -> Result<f64> {
    let request = Vec::from_iter([b"EXISTS".to_vec()].into_iter().chain(numbers.clone().map(key)));
    Ok(client.call(&request)?.integer()? as f64 / numbers.count() as f64)
}

#[test]
fn at_the_cap_only_growth_is_refused() -> Result<()> {
    let (server, mut client) = start("noeviction")?;
    let mut early = server.client()?;
    early.pipeline([&["MULTI"][..], &["DEL", "key:0"], &["SET", "new", "1"]])?;
    let (end, refusal) = fill_up(&mut client, 0, VALUE_BYTES, 2 * CAP)?;
    assert_eq!(refusal, format!("-{AT_CAP}"));
    assert!(end * VALUE_BYTES as u64 > DATA_MAX * 15 / 16);
    // Far from the next level, whatever the last flushes have added.
    client.run_ok("DEBUG EVICT")?;
    let data: u64 = wait_for("the last flush", || {
        let data: u64 = client.info("tiers", "disk_data_bytes")?.parse()?;
        Ok((data > end * VALUE_BYTES as u64).then_some(data))
    })?;
    client
        .run_ok(&format!("CONFIG SET maxdisk {}", (data + CAP - DATA_MAX - (1 << 19)).max(CAP)))?;

    expect(&mut early, "EXEC", &format!("-EXECABORT Transaction discarded because of: {AT_CAP}"))?;
    for (line, reply) in [
        ("INCR counter", refusal.as_str()),
        ("MULTI", "+OK"),
        ("LPUSH list a", &refusal),
        ("EXEC", "-EXECABORT Transaction discarded because of previous errors."),
        ("MULTI", "+OK"),
        ("DEL key:0", "+QUEUED"),
        ("EXEC", "[1]"),
        ("EXPIRE key:1 1000", "1"),
        (r##"EVAL "return redis.pcall('SET', 'a', 1)" 0"##, &refusal),
        (r##"EVAL "redis.call('DEL', 'key:2') return redis.call('INCR', 'a')" 0"##, "1"),
        (r##"EVAL "#!lua\nreturn 1" 0"##, &refusal),
        (r##"EVAL "#!lua flags=no-writes\nreturn 1" 0"##, "1"),
        (r##"EVAL "#!lua flags=allow-oom\nreturn redis.call('INCR', 'a')" 0"##, "2"),
    ] {
        expect(&mut client, line, reply)?;
    }
    assert_eq!(client.info("tiers", "disk_full")?, "1");
    expect_values(&mut client, 3..end, VALUE_BYTES)?;
    client.run_ok("CONFIG SET maxdisk 0")?;
    client.run_ok("SET new 1")?;
    client.run_ok("CONFIG SET maxdisk 32mb")?;
    expect(&mut client, "SET new 2", &refusal)?;
    delete(&mut client, 3..end / 3)?;
    wait_for_writes(&mut client)
}

#[test]
fn lru_keeps_what_is_read_and_what_is_new_across_a_restart() -> Result<()> {
    let (mut server, _) = start("allkeys-lru")?;
    let write = |client: &mut Client, numbers| {
        let replies = set(client, numbers, VALUE_BYTES, &[]);
        expect_values(client, FAVOURITES, VALUE_BYTES).and(replies)
    };
    overfill(&server, 0..KEYS - 300, write)?;
    server.kill_and_restart()?;
    overfill(&server, KEYS - 300..KEYS, write)?;
    let mut client = server.client()?;
    assert_eq!(kept(&mut client, KEYS - 500..KEYS)?, 1.0);
    assert!(kept(&mut client, FAVOURITES.end..KEYS / 2)? < 0.02);
    assert!(kept(&mut client, 0..KEYS)? > 0.2);
    Ok(())
}

#[test]
fn lfu_keeps_what_was_read_often_long_ago() -> Result<()> {
    let (server, mut client) = start("allkeys-lfu")?;
    set(&mut client, FAVOURITES, VALUE_BYTES, &[])?;
    (0..10).try_for_each(|_| expect_values(&mut client, FAVOURITES, VALUE_BYTES))?;
    overfill(&server, FAVOURITES.end..KEYS, |client, keys| set(client, keys, VALUE_BYTES, &[]))?;
    expect_values(&mut client, FAVOURITES, VALUE_BYTES)
}

#[test]
fn lrm_takes_no_notice_of_reads() -> Result<()> {
    let (server, mut client) = start("allkeys-lrm")?;
    overfill(&server, 0..KEYS, |client, numbers| {
        kept(client, FAVOURITES)?;
        set(client, numbers, VALUE_BYTES, &[])
    })?;
    assert_eq!((kept(&mut client, FAVOURITES)?, kept(&mut client, KEYS - 500..KEYS)?), (0.0, 1.0));
    Ok(())
}

#[test]
fn volatile_ttl_takes_early_deadlines_and_then_refuses() -> Result<()> {
    let (server, mut client) = start("volatile-ttl")?;
    set(&mut client, FAVOURITES, VALUE_BYTES, &[])?;
    set(&mut client, 50..100, VALUE_BYTES, &["EX", "1000000"])?;
    overfill(&server, 100..KEYS, |client, keys| set(client, keys, VALUE_BYTES, &["EX", "10000"]))?;
    expect_values(&mut client, 0..100, VALUE_BYTES)?;
    let (end, refusal) = fill_up(&mut client, KEYS, VALUE_BYTES, 2 * CAP)?;
    assert_eq!(refusal, format!("-{AT_CAP}"));
    assert_eq!(kept(&mut client, 50..KEYS)?, 0.0);
    expect_values(&mut client, FAVOURITES, VALUE_BYTES)?;
    expect_values(&mut client, KEYS..end, VALUE_BYTES)
}

#[test]
fn a_flush_and_a_long_write_that_waits_for_the_evictor_both_end() -> Result<()> {
    let (server, mut client) = start("allkeys-lru")?;
    set(&mut client, 0..1800, VALUE_BYTES, &[])?;
    let mut writer = server.client()?;
    writer.send(&[&b"SET"[..], b"large", &value(7 << 20, 0)]);
    writer.flush()?;
    wait_for("an eviction", || Ok((client.info("stats", "evicted_keys")? != "0").then_some(())))?;
    client.run_ok("SELECT 5")?;
    client.run_ok("FLUSHDB")?;
    assert_eq!(writer.read()?.to_string(), "+OK");
    Ok(())
}

#[test]
fn nothing_is_evicted_while_a_copy_pins_the_data() -> Result<()> {
    let (server, mut client) = start("allkeys-lru")?;
    set(&mut client, 0..1800, VALUE_BYTES, &[])?;
    let mut replica = server.client()?;
    replica.send(&["REPLCONF", "capa", "eof"]);
    replica.send(&["PSYNC", "?", "-1"]);
    replica.read().and_then(|_| replica.read())?;
    assert!(!set(&mut client, 1800..2800, VALUE_BYTES, &[])?.iter().any(Reply::is_error));
    expect(&mut client, "DBSIZE", "2800")?;
    drop(replica);
    wait_for("evictions", || Ok((client.run("DBSIZE")?.integer()? < 2200).then_some(())))?;
    assert!(kept(&mut client, 0..2800)? > 0.5);
    Ok(())
}

#[test]
fn collections_are_evicted_whole_and_announced() -> Result<()> {
    const HASHES: u64 = 100;
    let (server, mut client) = start("allkeys-random")?;
    client.run_ok("CONFIG SET notify-keyspace-events Ee")?;
    let mut listener = server.client()?;
    listener.run("SUBSCRIBE __keyevent@0__:evicted")?;
    for number in 0..HASHES {
        let fields = (0..100).map(|it| [it.to_string(), noise(4000, 100 * number + it)]);
        fill(&mut client, &format!("HSET key:{number}"), fields)?;
        assert!(directory_bytes(server.dir())? < CAP);
    }
    client.run_ok("CONFIG SET maxdisk 0")?;
    let evicted: u64 = client.info("stats", "evicted_keys")?.parse()?;
    assert!((50..75).contains(&evicted), "{evicted}");
    let mut lengths = vec![Reply::Integer(100); HASHES as usize];
    for _ in 0..evicted {
        let number: usize = listener.read()?.items()?[2].text()?["key:".len()..].parse()?;
        lengths[number] = Reply::Integer(0);
    }
    assert_eq!(client.pipeline((0..HASHES).map(|it| [b"HLEN".to_vec(), key(it)]))?, lengths);
    Ok(())
}

#[test]
fn writes_go_on_while_the_data_sinks_to_a_lowered_cap() -> Result<()> {
    let (server, mut client) = start("allkeys-lru")?;
    client.run_ok("CONFIG SET maxdisk 0")?;
    for first in (0..2 * KEYS).step_by(500) {
        set(&mut client, first..first + 500, VALUE_BYTES, &[])?;
    }
    let data = |client: &mut Client| Ok(client.info("tiers", "disk_data_bytes")?.parse::<u64>()?);
    wait_for("a flush", || data(&mut client).map(|data| (data > 2 * CAP).then_some(())))?;
    client.run_ok("CONFIG SET maxdisk 32mb")?;
    client.run_ok("SET first 1")?;
    assert!(data(&mut client)? > CAP, "the write has waited for the evictor");
    let mut next = 3 * KEYS;
    wait_for("the data to fit", || {
        client.run_ok(&format!("SET key:{next} 1"))?;
        next += 1;
        Ok((directory_bytes(&server.dir().join("thermocline/cold"))? < CAP).then_some(()))
    })?;
    assert!(kept(&mut client, 0..KEYS)? < 0.05);
    assert!(kept(&mut client, 2 * KEYS - 500..2 * KEYS)? > 0.9);
    Ok(())
}

#[test]
fn a_store_with_blob_files_that_becomes_a_cache_keeps_what_fits() -> Result<()> {
    let (server, mut client) = start("noeviction")?;
    client.run_ok("CONFIG SET maxdisk 0")?;
    for first in (0..KEYS).step_by(500) {
        set(&mut client, first..first + 500, VALUE_BYTES, &[])?;
    }
    let cold = server.dir().join("thermocline/cold");
    wait_for("a flush", || Ok((directory_bytes(&cold)? > CAP).then_some(())))?;
    client.run_ok("CONFIG SET maxmemory-policy allkeys-lru maxdisk 32mb")?;
    wait_for("the data to fit", || {
        client.run_ok("SET probe 1")?;
        let data: u64 = client.info("tiers", "disk_data_bytes")?.parse()?;
        Ok((data < DATA_MAX).then_some(()))
    })?;
    assert!(kept(&mut client, 0..KEYS)? > 0.15);
    Ok(())
}
