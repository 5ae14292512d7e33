//! What a server does by itself: expire keys, and give disk space back.

use std::time::Instant;

use anyhow::Result;
use thermocline_tests::process::wait_for;
use thermocline_tests::{Program, Reply, Server};

use crate::disk::directory_bytes;
use crate::support::{NO_FSYNC, expect, fill, knob, noise, scan_all};

const VALUES: u64 = 4000;
const VALUE_BYTES: usize = 2000;

#[test]
fn unread_keys_expire_on_both_tiers_and_across_a_restart() -> Result<()> {
    let mut server = Server::start(Program::Thermocline, NO_FSYNC)?;
    for disturbance in ["none", "cold", "restart"] {
        let mut client = server.client()?;
        client.run_ok("SELECT 3")?;
        client.run_ok("SET distant 1 EX 100000")?;
        fill(&mut client, "HSET hash", (0..600).map(|it| [it.to_string(), "v".into()]))?;
        let keys: Vec<_> = (0..500).map(|number| format!("key:{number}")).collect();
        client.pipeline(keys.iter().map(|key| ["SET", key, "v", "PX", "700"]))?;
        client.pipeline([["PEXPIRE", "hash", "700"]])?;
        // Their entries in the expiry index are stale, and must not take the keys along.
        client.pipeline([["SET", "key:0", "overwritten"], ["EXPIRE", "distant", "200000"]])?;
        match disturbance {
            "cold" => client.run_ok("DEBUG EVICT")?,
            "restart" => server.kill_and_restart()?,
            _ => {}
        }
        let mut client = server.client()?;
        client.run_ok("SELECT 3")?;
        wait_for("DBSIZE to fall", || Ok((client.run("DBSIZE")?.integer()? <= 2).then_some(())))?;
        let mut left = scan_all(&mut client, "SCAN")?;
        left.sort_unstable();
        assert_eq!(left, ["distant", "key:0"].map(Reply::bulk), "after {disturbance}");
    }
    Ok(())
}

#[test]
fn unread_hashes_go_with_their_last_fields() -> Result<()> {
    let mut server = Server::start(Program::Thermocline, NO_FSYNC)?;
    let mut client = server.client()?;
    for (key, len) in [("packed", 10), ("large", 3000)] {
        let fields = || (0..len).map(|number: usize| number.to_string());
        fill(&mut client, &format!("HSET {key}"), fields().map(|it| [it, "v".into()]))?;
        for (lifetime, count) in [("1500", len), ("600", len / 2)] {
            let head = ["HPEXPIRE", key, lifetime, "FIELDS", &count.to_string()].map(String::from);
            client.call(&Vec::from_iter(head.into_iter().chain(fields().take(count))))?.items()?;
        }
    }
    server.kill_and_restart()?;
    let mut client = server.client()?;
    wait_for("DBSIZE to fall", || Ok((client.run("DBSIZE")?.integer()? == 0).then_some(())))
}

#[test]
fn a_deleted_hash_gives_its_space_back() -> Result<()> {
    gives_space_back("HSET large", "DEL large", false)
}

#[test]
fn an_expired_hash_gives_its_space_back() -> Result<()> {
    gives_space_back("HSET large", "PEXPIRE large 50", false)
}

#[test]
fn flushed_strings_give_their_space_back() -> Result<()> {
    gives_space_back("MSET", "FLUSHALL", false)
}

#[test]
fn a_flushed_hash_gives_its_space_back_after_a_crash() -> Result<()> {
    gives_space_back("HSET large", "FLUSHALL", true)
}

/// RocksDB weighs a deletion by its tombstone alone, so these few look too light to compact.
#[test]
fn a_few_large_fields_give_their_space_back_among_other_writes() -> Result<()> {
    let mut server = Server::start(Program::Thermocline, NO_FSYNC)?;
    let large = (0..8).map(|it| [it.to_string(), noise(500_000, it)]);
    fill(&mut server.client()?, "HSET hash", large)?;
    server.restart()?;
    let (mut client, (_, cold_full)) = (server.client()?, disk_bytes(&server)?);
    fill(&mut client, "HSET hash", (100..200).map(|it| [it.to_string(), "small".into()]))?;
    for field in 0..8 {
        expect(&mut client, &format!("HDEL hash {field}"), "1")?;
    }
    wait_for("the disk space to come back", || {
        Ok((disk_bytes(&server)?.1 < cold_full / 4).then_some(()))
    })
}

/// Every blob file keeps some live values, so none can simply be deleted.
#[test]
fn large_values_give_their_space_back_from_among_others() -> Result<()> {
    let mut server = Server::start(Program::Thermocline, NO_FSYNC)?;
    for first in [0, 500, 1000] {
        let pairs = (first..first + 500).map(|it| [it.to_string(), noise(6000, it)]);
        fill(&mut server.client()?, "MSET", pairs)?;
        server.restart()?;
    }
    let (mut client, (_, cold_full)) = (server.client()?, disk_bytes(&server)?);
    let (kept, deleted): (Vec<u64>, Vec<u64>) = (0..1500).partition(|it| it % 4 == 0);
    fill(&mut client, "DEL", deleted.iter().map(|it| [it.to_string()]))?;
    wait_for("the disk space to come back", || {
        Ok((disk_bytes(&server)?.1 < cold_full / 3).then_some(()))
    })?;
    client.run_ok("DEBUG EVICT")?;
    let values = client.pipeline(kept.iter().map(|it| ["GET".into(), it.to_string()]))?;
    assert!(kept.iter().zip(values).all(|(key, value)| value == Reply::bulk(noise(6000, *key))));
    server.kill_and_check()
}

#[test]
fn deleted_strings_give_their_space_back_beside_steady_writes() -> Result<()> {
    let mut server = Server::start(Program::Thermocline, NO_FSYNC)?;
    for (prefix, count, len) in [("page", 300, 30_000), ("row", 4000, 2000)] {
        let pairs = (0..count).map(|it| [format!("{prefix}{it}"), noise(len, it)]);
        fill(&mut server.client()?, "MSET", pairs)?;
    }
    server.restart()?;
    let (mut client, (_, cold_full)) = (server.client()?, disk_bytes(&server)?);
    // So many counters outweigh the tombstones.
    fill(&mut client, "MSET", (0..20_000).map(|it| [format!("counter{it}"), "0".into()]))?;
    for prefix in ["page", "row"] {
        fill(&mut client, "DEL", (0..4000).map(|it| [format!("{prefix}{it}")]))?;
    }
    client.run_ok("DEBUG EVICT")?;
    wait_for("the disk space to come back", || {
        client.run("INCR counter0")?;
        Ok((disk_bytes(&server)?.1 < cold_full / 4).then_some(()))
    })
}

#[test]
fn an_idle_server_shrinks_after_deletion_and_expiry_and_after_flushall() -> Result<()> {
    let megabytes: u64 = knob("THERMOCLINE_SPACE_MB", 10)?;
    for (lifetime, removal) in [(60 * megabytes, "DEL large"), (100_000_000, "FLUSHALL")] {
        let server = Server::start(Program::Thermocline, NO_FSYNC)?;
        let mut client = server.client()?;
        for batch in (0..megabytes).map(|it| it * 1000..(it + 1) * 1000) {
            fill(
                &mut client,
                "HSET large",
                batch.clone().map(|it| [it.to_string(), noise(1000, it)]),
            )?;
            let set = |it: u64| {
                ["SET".into(), it.to_string(), noise(1000, it), "PX".into(), lifetime.to_string()]
            };
            client.pipeline(batch.map(set))?;
        }
        client.run_ok("DEBUG EVICT")?;
        wait_for("a flush", || Ok((disk_bytes(&server)?.1 > megabytes << 19).then_some(())))?;
        assert!(!client.run(removal)?.is_error());
        let start = Instant::now();
        wait_for("the disk space to come back", || {
            Ok((disk_bytes(&server)?.1 < (megabytes << 20) / 10).then_some(()))
        })?;
        let bytes = directory_bytes(server.dir())?;
        println!("{bytes} bytes are left {:?} after {removal}", start.elapsed());
        assert!(bytes < 100_000_000);
    }
    Ok(())
}

fn gives_space_back(write: &str, delete: &str, crash: bool) -> Result<()> {
    let mut server = Server::start(Program::Thermocline, NO_FSYNC)?;
    let mut client = server.client()?;
    fill(&mut client, write, (0..VALUES).map(|it| [it.to_string(), noise(VALUE_BYTES, it)]))?;
    client.run_ok("DEBUG EVICT")?;
    server.restart()?;

    let data = VALUES * VALUE_BYTES as u64;
    let (reported_full, cold_full) = disk_bytes(&server)?;
    assert!(reported_full.min(cold_full) > data / 2, "{reported_full}, {cold_full} for {data}");
    let reply = server.client()?.run(delete)?;
    assert!(!reply.is_error(), "{delete} => {reply}");
    if crash {
        server.kill_and_restart()?;
    }
    wait_for("the disk space to come back", || {
        let (reported, cold) = disk_bytes(&server)?;
        Ok((reported < reported_full - data / 2 && cold < data / 8).then_some(()))
    })?;
    expect(&mut server.client()?, "DBSIZE", "0")
}

/// What the server reports, and what the files of the cold tier really hold.
fn disk_bytes(server: &Server) -> Result<(u64, u64)> {
    let cold = directory_bytes(&server.dir().join("thermocline/cold"))?;
    Ok((server.client()?.info("tiers", "disk_bytes")?.parse()?, cold))
}
