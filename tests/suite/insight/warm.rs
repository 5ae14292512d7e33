//! The working set returns after a restart, a crash and a promotion, and `PRELOAD` brings in a key.

use std::fs;

use anyhow::Result;
use thermocline_tests::process::wait_for;
use thermocline_tests::{Client, Program, Server};

use super::{figure, misses, read};
use crate::replication::Node;
use crate::support::{NO_FSYNC, expect, fill, noise, wait_for_info};

const KEYS: u64 = 200;

fn fill_board(client: &mut Client) -> Result<()> {
    fill(client, "ZADD board", (0..3000).map(|id| [id.to_string(), format!("player:{id}")]))
}

fn read_board(client: &mut Client) -> Result<()> {
    let mut ids = (0..3000).step_by(13);
    ids.try_for_each(|id| expect(client, &format!("ZRANK board player:{id}"), &id.to_string()))
}

/// One command at a time, since a pipeline may load a row twice.
fn read_working_set(client: &mut Client) -> Result<()> {
    (0..KEYS).try_for_each(|id| read(client, "hot", id..=id))?;
    read_board(client)
}

/// Leaves data in database 3, all of it cold.
fn load(client: &mut Client) -> Result<()> {
    client.run_ok("SELECT 3")?;
    for prefix in ["hot", "idle"] {
        fill(client, "MSET", (0..KEYS).map(|id| [format!("{prefix}:{id}"), noise(100, id)]))?;
    }
    fill_board(client)?;
    client.run_ok("DEBUG EVICT")
}

/// Reads the working set, and waits until its list is saved.
fn use_and_list(client: &mut Client) -> Result<()> {
    let rows = misses(client, read_working_set)?;
    wait_for_info(client, "working_set_rows", rows as usize)
}

/// The rows that reading the working set misses, once preloading has ended.
fn misses_after_start(server: &Server) -> Result<f64> {
    let mut client = server.client()?;
    client.run_ok("SELECT 3")?;
    wait_for_info(&mut client, "preloading", 0)?;
    assert_eq!(misses(&mut client, |it| read(it, "idle", 0..10))?, 10.0);
    client.run("DEL idle:0 idle:1 idle:2 idle:3 idle:4 idle:5 idle:6 idle:7 idle:8 idle:9")?;
    misses(&mut client, read_working_set)
}

#[test]
fn the_working_set_returns_after_a_crash_with_the_latest_values() -> Result<()> {
    let mut server = Server::start(Program::Thermocline, NO_FSYNC)?;
    load(&mut server.client()?)?;
    // Otherwise replaying the journal would bring every row back.
    server.restart()?;
    let mut client = server.client()?;
    client.run_ok("SELECT 3")?;
    use_and_list(&mut client)?;
    client.run_ok("SET hot:1 newer")?;
    server.kill_and_restart()?;
    assert_eq!(misses_after_start(&server)?, 0.0);
    let mut client = server.client()?;
    client.run_ok("SELECT 3")?;
    expect(&mut client, "GET hot:1", r#""newer""#)?;
    server.kill_and_check()
}

#[test]
fn a_shutdown_saves_the_list_unless_warm_start_is_off() -> Result<()> {
    let mut server = Server::start(Program::Thermocline, NO_FSYNC)?;
    let mut client = server.client()?;
    load(&mut client)?;
    read_working_set(&mut client)?;
    server.restart()?;
    assert_eq!(misses_after_start(&server)?, 0.0);
    server.client()?.run_ok("CONFIG SET warm-start no")?;
    server.restart()?;
    assert!(misses_after_start(&server)? > KEYS as f64);
    Ok(())
}

#[test]
fn a_damaged_list_costs_only_the_warmth() -> Result<()> {
    let mut server = Server::start(Program::Thermocline, NO_FSYNC)?;
    let mut client = server.client()?;
    load(&mut client)?;
    read_working_set(&mut client)?;
    server.stop()?;
    let path = server.dir().join("thermocline/WORKING_SET");
    fs::write(&path, &fs::read(&path)?[..100])?;
    server.start_again()?;
    assert!(misses_after_start(&server)? > KEYS as f64);
    wait_for("a warning", || Ok(server.log()?.contains("cannot preload all").then_some(())))
}

#[test]
fn a_promoted_replica_preloads_what_its_primary_was_reading() -> Result<()> {
    let (mut primary, mut replica) = Node::pair()?;
    load(&mut primary.client)?;
    replica.catch_up(&mut primary)?;
    replica.client.run_ok("DEBUG EVICT")?;
    use_and_list(&mut primary.client)?;
    let list = |node: &Node, name| fs::read(node.server.dir().join("thermocline").join(name)).ok();
    wait_for("the list to reach the replica", || {
        Ok((list(&replica, "PRIMARY_WORKING_SET") == list(&primary, "WORKING_SET")).then_some(()))
    })?;
    assert_eq!(primary.client.info("stats", "sync_full")?, "1");
    primary.server.kill()?;
    replica.client.run_ok("REPLICAOF NO ONE")?;
    wait_for("preloading", || Ok(list(&replica, "PRIMARY_WORKING_SET").is_none().then_some(())))?;
    assert_eq!(misses_after_start(&replica.server)?, 0.0);
    Ok(())
}

#[test]
fn preload_brings_in_all_of_a_key_or_says_that_it_does_not_fit() -> Result<()> {
    let server =
        Server::start(Program::Thermocline, &[NO_FSYNC, &[("maxmemory", "64mb")]].concat())?;
    let mut client = server.client()?;
    fill_board(&mut client)?;
    client.call(&["HSET", "hash", "large", &noise(300_000, 1)])?;
    client.run_ok("DEBUG EVICT")?;
    for (key, reply) in [("board", "1"), ("hash", "1"), ("none", "0")] {
        expect(&mut client, &format!("PRELOAD {key}"), reply)?;
    }
    assert_eq!(misses(&mut client, read_board)?, 0.0);
    assert_eq!(misses(&mut client, |it| it.run("HGET hash large").map(drop))?, 0.0);

    client.call(&["SET", "huge", &"x".repeat(60 << 20)])?;
    client.run_ok("DEBUG EVICT")?;
    assert!(client.run("PRELOAD huge")?.to_string().contains("does not fit"));
    assert!(figure(&mut client, "hot_bytes")? < 1e6);
    client.run_ok("MULTI")?;
    client.run("PRELOAD board")?;
    assert!(client.run("EXEC")?.items()?[0].is_error());
    Ok(())
}
