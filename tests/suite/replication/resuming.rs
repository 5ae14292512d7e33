//! Going on without a full copy: after a broken link, a restart or a failover.

use std::fs;

use anyhow::Result;
use thermocline_tests::peers::skip_without;
use thermocline_tests::process::{Port, wait_for};
use thermocline_tests::{Program, Server};

use super::Node;
use crate::support::noise;

/// Writes in a database other than 0, which a resumed stream does not select again.
fn count(primary: &mut Node, replica: &mut Node, expected: usize) -> Result<()> {
    primary.client.run_ok("SELECT 5")?;
    primary.expect("INCR n", &expected.to_string())?;
    replica.catch_up(primary)?;
    replica.client.run_ok("SELECT 5")?;
    replica.expect("GET n", &format!("\"{expected}\""))
}

#[test]
fn a_broken_link_resumes_between_any_two_programs() -> Result<()> {
    use Program::{Redis, Thermocline, Valkey};
    for (first, second) in [
        (Thermocline, Thermocline),
        (Thermocline, Redis),
        (Redis, Thermocline),
        (Thermocline, Valkey),
        (Valkey, Thermocline),
    ] {
        if skip_without(first)? || skip_without(second)? {
            continue;
        }
        println!("{second:?} follows {first:?}");
        let (mut primary, mut replica) = (Node::start(first, &[])?, Node::start(second, &[])?);
        replica.follow(&mut primary)?;
        count(&mut primary, &mut replica, 1)?;
        primary.expect("CLIENT KILL TYPE replica", "1")?;
        count(&mut primary, &mut replica, 2)?;
        replica.expect("CLIENT KILL TYPE master", "1")?;
        count(&mut primary, &mut replica, 3)?;
        assert_eq!(primary.syncs()?, (1, 2));
    }
    Ok(())
}

#[test]
fn either_side_resumes_after_a_restart() -> Result<()> {
    let (mut primary, mut replica) = Node::pair()?;
    count(&mut primary, &mut replica, 1)?;
    replica.server.kill()?;
    primary.expect("INCR n", "2")?;
    // Nothing but the command has told it whom to follow.
    replica.start_again()?;
    replica.expect_error("SET a b", "READONLY")?;
    count(&mut primary, &mut replica, 3)?;
    assert_eq!(primary.syncs()?, (1, 1));

    replica.server.stop()?;
    primary.expect("INCR n", "4")?;
    primary.server.kill()?;
    primary.start_again()?;
    replica.start_again()?;
    count(&mut primary, &mut replica, 5)?;
    assert_eq!(primary.syncs()?, (0, 1));

    primary.server.stop()?;
    primary.start_again()?;
    count(&mut primary, &mut replica, 6)?;
    assert_eq!(primary.syncs()?, (0, 1));
    Ok(())
}

#[test]
fn after_a_failover_only_a_primary_that_went_on_needs_a_copy() -> Result<()> {
    let (mut old, mut new) = Node::pair()?;
    let (mut sibling, mut chained) = (Node::ours()?, Node::ours()?);
    sibling.follow(&mut old)?;
    count(&mut old, &mut new, 1)?;
    sibling.catch_up(&mut old)?;
    chained.follow(&mut sibling)?;

    // Without a primary, no PING can put one of them ahead.
    old.point_at(new.server.port())?;
    new.client.run_ok("REPLICAOF NO ONE")?;
    sibling.follow(&mut new)?;
    count(&mut new, &mut old, 2)?;
    count(&mut new, &mut chained, 3)?;
    assert_eq!(new.syncs()?.0, 0);
    assert_eq!(sibling.syncs()?.0, 1);

    old.client.run_ok("REPLICAOF NO ONE")?;
    old.expect("INCRBY n 100", "103")?;
    old.follow(&mut new)?;
    count(&mut new, &mut old, 4)?;
    assert_eq!(new.syncs()?.0, 1);
    Ok(())
}

#[test]
fn a_replica_that_the_backlog_has_left_behind_gets_a_copy() -> Result<()> {
    let mut primary = Node::start(Program::Thermocline, &[("repl-backlog-size", "64kb")])?;
    let (mut replica, mut chained) = (Node::ours()?, Node::ours()?);
    replica.follow(&mut primary)?;
    chained.follow(&mut replica)?;
    replica.server.stop()?;
    primary.wait_for_info("connected_slaves", "0")?;
    let (value, start) = (noise(100_000, 1), primary.info("repl_backlog_first_byte_offset")?);
    wait_for("the backlog to be trimmed", || {
        primary.client.pipeline([["SET", "large", &value]; 20])?;
        Ok((primary.info("repl_backlog_first_byte_offset")? != start).then_some(()))
    })?;
    replica.start_again()?;
    count(&mut primary, &mut chained, 1)?;
    assert_eq!((primary.syncs()?, &*primary.info("sync_partial_err")?), ((2, 0), "1"));
    chained.client.run_ok("SELECT 0")?;
    chained.expect("STRLEN large", "100000")
}

#[test]
fn a_promotion_outlasts_a_restart_with_the_old_setting() -> Result<()> {
    let mut primary = Node::ours()?;
    let address = format!("127.0.0.1 {}", primary.server.port());
    let file = tempfile::NamedTempFile::new()?;
    let (path, settings) = (Some(file.path().into()), [("replicaof", &*address)]);
    let mut replica = Node::of(Server::start_with_file(Program::Thermocline, path, &settings)?)?;
    replica.catch_up(&mut primary)?;
    replica.client.run_ok("SLAVEOF NO ONE")?;
    replica.client.run_ok("SET only-here 1")?;
    replica.server.kill()?;
    replica.start_again()?;
    assert_eq!(replica.info("role")?, "master");
    replica.expect("INCR only-here", "2")?;

    // The command line overrides the file.
    replica.client.run_ok("CONFIG REWRITE")?;
    replica.server.kill()?;
    replica.start_again()?;
    replica.expect("INCR only-here", "3")
}

#[test]
fn a_changed_setting_overrides_the_last_command() -> Result<()> {
    let (folder, nobody) = (tempfile::tempdir()?, Port::reserve()?);
    let file = folder.path().join("server.conf");
    fs::write(&file, "")?;
    let mut node =
        Node::of(Server::start_with_file(Program::Thermocline, Some(file.clone()), &[])?)?;
    node.point_at(nobody.number)?;
    node.client.run_ok("CONFIG REWRITE")?;
    assert!(fs::read_to_string(&file)?.contains(&format!("replicaof 127.0.0.1 {}", nobody.number)));
    node.server.stop()?;
    fs::write(&file, "")?;
    node.start_again()?;
    node.expect("INCR n", "1")
}
