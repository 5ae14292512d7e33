//! Thermocline as a primary: for tools, old replicas and stalled ones.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use thermocline_tests::client::encode;
use thermocline_tests::peers::{redis_tool, skip_without};
use thermocline_tests::process::{Process, wait_for};
use thermocline_tests::{Program, Reply};

use super::Node;
use crate::support::noise;

/// A replica that does only what the test tells it to.
pub struct FakeReplica(BufReader<TcpStream>);

impl FakeReplica {
    fn asking(primary: &Node, request: &[&str]) -> Result<Self> {
        let socket = TcpStream::connect((Ipv4Addr::LOCALHOST, primary.server.port()))?;
        socket.set_read_timeout(Some(Duration::from_secs(60)))?;
        let mut replica = Self(BufReader::new(socket));
        replica.send(request).map(|()| replica)
    }

    /// One that has read its copy, and is counted.
    pub fn online(primary: &Node) -> Result<Self> {
        let mut replica = Self::asking(primary, &["PSYNC", "?", "-1"])?;
        ensure!(replica.line()?.starts_with("+FULLRESYNC "));
        replica.read_copy()?;
        let mut client = primary.server.client()?;
        wait_for("the replica to be online", || {
            let info = client.run("INFO replication")?;
            Ok(info.text()?.contains("port=0,state=online").then_some(()))
        })?;
        Ok(replica)
    }

    pub fn send(&mut self, request: &[&str]) -> Result<()> {
        let mut frame = Vec::new();
        encode(request, &mut frame);
        Ok(self.0.get_mut().write_all(&frame)?)
    }

    /// The next line that is not a sign of life.
    fn line(&mut self) -> Result<String> {
        let mut line = String::new();
        while line.trim().is_empty() {
            ensure!(self.0.read_line(&mut line)? > 0, "the primary hung up");
        }
        Ok(line.trim().to_owned())
    }

    fn read_copy(&mut self) -> Result<Vec<u8>> {
        let mut copy = vec![0; self.line()?.trim_start_matches('$').parse()?];
        self.0.read_exact(&mut copy)?;
        Ok(copy)
    }

    fn wait_for_command(&mut self, command: &str) -> Result<()> {
        wait_for(command, || {
            Ok(Reply::read(&mut self.0)?.to_string().eq_ignore_ascii_case(command).then_some(()))
        })
    }
}

/// More than the sockets of a link hold.
fn write_much(primary: &mut Node) -> Result<()> {
    let value = noise(1 << 20, 1);
    (0..16).try_for_each(|n| primary.client.call(&["SET", &n.to_string(), &value]).map(drop))
}

#[test]
fn an_old_replica_gets_a_copy_of_known_length_then_writes_and_pings() -> Result<()> {
    let mut primary = Node::start(Program::Thermocline, &[("repl-ping-replica-period", "1")])?;
    primary.client.run_ok("SET before 1")?;
    let mut replica = FakeReplica::asking(&primary, &["SYNC"])?;
    let copy = replica.read_copy()?;
    assert!(copy.starts_with(b"REDIS") && copy.windows(6).any(|it| it == b"before"));
    primary.client.run_ok("SET after 2")?;
    replica.wait_for_command(r#"["SET", "after", "2"]"#)?;
    replica.wait_for_command(r#"["PING"]"#)
}

#[test]
fn bad_requests_are_refused() -> Result<()> {
    let mut primary = Node::ours()?;
    primary.expect_error("REPLCONF capa", "ERR syntax error")?;
    primary.expect_error("REPLCONF a b", "ERR Unrecognized REPLCONF option: a")?;
    primary.expect_error("REPLCONF listening-port x", "ERR value is not an integer")?;
    primary.expect_error("REPLCONF ip-address a,state=online", "ERR REPLCONF ip-address")?;
    primary.expect_error("REPLCONF rdb-filter-only x", "ERR Unsupported rdb-filter-only")?;
    primary.expect_error("PSYNC a b", "ERR value is not an integer")?;
    primary.expect_error("PSYNC a 1 FAILOVER", "ERR PSYNC FAILOVER can't be sent to a master")?;
    let _online = FakeReplica::online(&primary)?;
    let id = primary.info("master_replid")?;
    for offset in ["-5", "0", "999999", "9223372036854775807"] {
        let line = FakeReplica::asking(&primary, &["PSYNC", &id, offset])?.line()?;
        assert!(line.starts_with("+FULLRESYNC"), "{offset}: {line}");
    }
    Ok(())
}

#[test]
fn redis_cli_takes_files_and_watches_the_stream() -> Result<()> {
    if skip_without(Program::Redis)? {
        return Ok(());
    }
    let (mut primary, folder) = (Node::ours()?, tempfile::tempdir()?);
    primary.client.run_ok("SET a-key 1")?;
    let library = "#!lua name=a_library\nredis.register_function('f', function() end)";
    primary.client.call(&["FUNCTION", "LOAD", library])?;
    let (file, port) = (folder.path().join("file"), primary.server.port().to_string());
    let cli = |option: &str| -> Result<Command> {
        let mut command = Command::new(redis_tool("redis-cli")?);
        command.args(["-p", &port, option]);
        Ok(command)
    };
    for (option, has_keys) in [("--rdb", true), ("--functions-rdb", false)] {
        let output = cli(option)?.arg(&file).output()?;
        assert!(output.status.success(), "{output:?}");
        let check = Command::new(redis_tool("redis-check-rdb")?).arg(&file).output()?;
        assert!(check.status.success(), "{check:?}");
        let text = String::from_utf8_lossy(&fs::read(&file)?).into_owned();
        assert_eq!((text.contains("a-key"), text.contains("a_library")), (has_keys, true));
    }
    primary.wait_for_info("connected_slaves", "0")?;
    assert_eq!(primary.info("repl_backlog_active")?, "0");

    let mut watch = cli("--replica")?;
    watch.stdout(File::create(&file)?).stderr(File::create(folder.path().join("errors"))?);
    let _watching = Process::spawn(watch)?;
    wait_for("a write to be shown", || {
        primary.client.run_ok("SET watched 1")?;
        Ok(fs::read_to_string(&file)?.contains(r#""watched","1""#).then_some(()))
    })
}

#[test]
fn replicas_that_stall_during_a_copy_are_dropped_and_others_get_their_turn() -> Result<()> {
    let (mut primary, mut replica) = (Node::ours()?, Node::ours()?);
    write_much(&mut primary)?;
    let stall = |_| -> Result<_> {
        let mut stalled = FakeReplica::asking(&primary, &["REPLCONF", "capa", "eof"])?;
        stalled.send(&["PSYNC", "?", "-1"]).map(|()| stalled)
    };
    let _stalled = (0..3).map(stall).collect::<Result<Vec<_>>>()?;
    wait_for("two copies to run, and one to wait", || {
        let info = primary.client.run("INFO replication")?.to_string();
        let count = |state| info.matches(state).count();
        Ok(((count("send_bulk"), count("wait_bgsave")) == (2, 1)).then_some(()))
    })?;
    primary.client.run_ok("SET meanwhile 1")?;
    primary.client.run_ok("CONFIG SET repl-timeout 1")?;
    primary.wait_for_info("connected_slaves", "0")?;
    primary.client.run_ok("CONFIG SET repl-timeout 60")?;
    replica.follow(&mut primary)?;
    replica.expect("DBSIZE", "17")
}

#[test]
fn a_replica_that_falls_silent_or_too_far_behind_is_dropped() -> Result<()> {
    let limits = [("repl-backlog-size", "1mb"), ("client-output-buffer-limit", "replica 2mb 0 0")];
    let mut primary = Node::start(Program::Thermocline, &limits)?;
    let _silent = FakeReplica::online(&primary)?;
    primary.client.run_ok("CONFIG SET repl-timeout 1")?;
    primary.wait_for_info("connected_slaves", "0")?;

    primary.client.run_ok("CONFIG SET repl-timeout 600")?;
    let _behind = FakeReplica::online(&primary)?;
    wait_for("the replica to be dropped", || {
        write_much(&mut primary)?;
        Ok((primary.info("connected_slaves")? == "0").then_some(()))
    })
}
