//! The `FAILOVER` command.

use std::io::Write;

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process};
use thermocline_tests::Program::{Redis, Thermocline, Valkey};
use thermocline_tests::peers::skip_without;
use thermocline_tests::process::{Port, wait_for};
use thermocline_tests::{Client, Reply};

use super::Node;
use super::following::Puppet;
use super::writers::Writers;
use crate::support::fill;

const STATE: &str = "master_failover_state";

fn signal(node: &Node, signal: Signal) -> Result<()> {
    Ok(kill_process(Pid::from_raw(node.server.pid() as i32).context("no process")?, signal)?)
}

fn send(node: &Node, words: &[&str]) -> Result<Client> {
    let mut client = node.server.client()?;
    client.send(words);
    client.flush()?;
    Ok(client)
}

/// A replica of `primary` that is stopped, and so lacks the last write.
fn lagging_replica(primary: &mut Node) -> Result<Node> {
    let mut replica = Node::ours()?;
    replica.follow(primary)?;
    primary.expect("INCR n", "1")?;
    primary.expect("WAIT 1 0", "1")?;
    signal(&replica, Signal::STOP)?;
    primary.expect("INCR n", "2")?;
    Ok(replica)
}

#[test]
fn no_acknowledged_write_is_lost_in_either_direction() -> Result<()> {
    for other in [Thermocline, Redis, Valkey] {
        if skip_without(other)? {
            continue;
        }
        let mut old = Node::ours()?;
        let (mut new, mut third) = (Node::start(other, &[])?, Node::ours()?);
        new.follow(&mut old)?;
        third.follow(&mut old)?;
        for _ in 0..2 {
            let writers = Writers::start(&[old.server.port(), new.server.port()], None)?;
            old.client.run_ok(&format!("FAILOVER TO 127.0.0.1 {}", new.server.port()))?;
            new.wait_for_info("role", "master")?;
            old.wait_for_info(STATE, "no-failover")?;
            let written = writers.stop()?;
            written.assert_kept(&mut new.client)?;
            for replica in [&mut old, &mut third] {
                replica.catch_up(&mut new)?;
                written.assert_kept(&mut replica.client)?;
            }
            std::mem::swap(&mut old, &mut new);
        }
        // The only full copies are the first of each replica.
        assert_eq!((old.syncs()?.0, new.syncs()?.0), (2, 0), "{other:?}");
    }
    Ok(())
}

#[test]
fn a_long_command_in_flight_is_either_handed_over_or_refused() -> Result<()> {
    let (mut old, mut new) = Node::pair()?;
    fill(&mut old.client, "SADD large", (0..30_000).map(|it| [format!("member-{it}")]))?;
    new.catch_up(&mut old)?;
    let before = old.client.info("all", "long_commands")?;
    let mut writer = send(&old, &["SUNIONSTORE", "copy", "large"])?;
    wait_for("the command to begin", || {
        Ok((old.client.info("all", "long_commands")? != before).then_some(()))
    })?;
    old.client.run_ok("FAILOVER")?;
    new.wait_for_info("role", "master")?;
    let reply = writer.read()?.to_string();
    assert!(reply == "30000" || reply.starts_with("-READONLY"), "{reply}");
    old.catch_up(&mut new)?;
    let size = if reply == "30000" { "30000" } else { "0" };
    old.expect("SCARD copy", size)?;
    new.expect("SCARD copy", size)
}

#[test]
fn bad_requests_get_the_errors_of_redis() -> Result<()> {
    const FORCE: &str =
        "-ERR FAILOVER with force option requires both a timeout and target HOST and IP.";
    Node::on_both(|mut primary| {
        primary.expect("FAILOVER", "-ERR FAILOVER requires connected replicas.")?;
        let _replica = lagging_replica(&mut primary)?;
        for (line, error) in [
            ("FAILOVER ABORT", "-ERR No failover in progress."),
            ("FAILOVER ABORT FORCE", "-ERR syntax error"),
            ("FAILOVER TO host", "-ERR syntax error"),
            ("FAILOVER TIMEOUT", "-ERR syntax error"),
            ("FAILOVER TIMEOUT 1 TIMEOUT 1", "-ERR syntax error"),
            ("FAILOVER TIMEOUT 0", "-ERR FAILOVER timeout must be greater than 0"),
            ("FAILOVER TO host port", "-ERR value is not an integer or out of range"),
            ("FAILOVER FORCE TIMEOUT 1", FORCE),
            ("FAILOVER TO 127.0.0.1 1 FORCE", FORCE),
            ("FAILOVER TO 127.0.0.1 99999", "-ERR FAILOVER target HOST and PORT is not a replica."),
            ("FAILOVER TIMEOUT 1000000", "+OK"),
            ("FAILOVER", "-ERR FAILOVER already in progress."),
            ("REPLICAOF NO ONE", "-ERR REPLICAOF not allowed while failing over."),
            ("PSYNC ? -1", "-NOMASTERLINK Can't SYNC while failing over"),
            ("FAILOVER ABORT", "+OK"),
        ] {
            primary.expect(line, error)?;
        }
        let nobody = Port::reserve()?;
        primary.point_at(nobody.number)?;
        primary.expect("FAILOVER", "-ERR FAILOVER is not valid when server is a replica.")
    })
}

#[test]
fn writes_and_expiry_wait_until_an_abort_or_the_timeout() -> Result<()> {
    Node::on_both(|mut primary| {
        let _replica = lagging_replica(&mut primary)?;
        let lines = [&["MULTI"][..], &["SET", "lease", "1", "PX", "50"], &["FAILOVER"], &["EXEC"]];
        primary.client.pipeline(lines)?;
        assert_eq!(primary.info(STATE)?, "waiting-for-sync");
        let mut writer = send(&primary, &["INCR", "n"])?;
        primary.wait_for_info("blocked_clients", "1")?;
        primary.client.run_ok("CLIENT UNPAUSE")?;
        wait_for("the deadline", || {
            Ok((primary.client.run("EXISTS lease")?.integer()? == 0).then_some(()))
        })?;
        primary.expect("DBSIZE", "2")?;
        primary.expect("GET n", "\"2\"")?;
        primary.client.run_ok("FAILOVER ABORT")?;
        assert_eq!(writer.read()?.to_string(), "3");

        primary.client.run_ok("FAILOVER TIMEOUT 50")?;
        primary.expect("INCR n", "4")?;
        assert_eq!([primary.info(STATE)?, primary.info("role")?], ["no-failover", "master"]);
        Ok(())
    })
}

#[test]
fn force_does_not_wait_and_the_new_roles_outlast_a_crash() -> Result<()> {
    let mut old = Node::ours()?;
    let mut new = lagging_replica(&mut old)?;
    let mut popper = send(&old, &["BLPOP", "queue", "0"])?;
    old.wait_for_info("blocked_clients", "1")?;
    let line = format!("FAILOVER TO 127.0.0.1 {} FORCE TIMEOUT 1", new.server.port());
    old.client.run_ok(&line)?;
    old.wait_for_info(STATE, "failover-in-progress")?;
    assert!(popper.read()?.to_string().starts_with("-UNBLOCKED"));
    old.client.run_ok("FAILOVER ABORT")?;
    old.expect("INCR n", "3")?;
    signal(&new, Signal::CONT)?;
    new.catch_up(&mut old)?;

    old.client.run_ok("FAILOVER")?;
    old.expect_error("INCR n", "READONLY")?;
    for node in [&mut old, &mut new] {
        node.server.kill()?;
        node.start_again()?;
    }
    new.expect("INCR n", "4")?;
    old.catch_up(&mut new)
}

#[test]
fn a_target_that_refuses_leaves_the_primary_in_its_place() -> Result<()> {
    Node::on_both(|mut old| {
        let mut new = Node::ours()?;
        new.follow(&mut old)?;
        new.client.run_ok("CONFIG SET requirepass unknown-to-the-primary")?;
        old.client.run_ok("FAILOVER")?;
        old.wait_for_info(STATE, "no-failover")?;
        old.expect("INCR n", "1")?;
        new.catch_up(&mut old)?;
        new.expect("GET n", "\"1\"")
    })
}

#[test]
fn a_lost_answer_does_not_make_two_primaries() -> Result<()> {
    let target = Puppet::new()?;
    let port = target.port()?.to_string();
    let mut old = Node::ours()?;
    let mut replica = Node::start(Thermocline, &[("replica-announce-port", &port)])?;
    replica.follow(&mut old)?;
    old.client.run_ok("FAILOVER")?;
    assert!(target.answer(&[])?.1.contains("FAILOVER"));
    target.answer(&[b"-LOADING\r\n"])?;

    let (mut socket, _) = target.answer(&[])?;
    assert_eq!(old.info(STATE)?, "failover-in-progress");
    socket.get_mut().write_all(b"-ERR PSYNC FAILOVER can't be sent to a master.\r\n")?;
    assert_eq!(Reply::read(&mut socket)?.items()?.len(), 3);
    socket.get_mut().write_all(b"+CONTINUE\r\n")?;
    old.wait_for_info("master_link_status", "up")?;
    old.expect_error("SET a 1", "READONLY")
}
