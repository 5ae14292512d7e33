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
use crate::dumps::run_all;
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

#[test]
fn a_replica_that_stops_reading_its_copy_stays_while_it_is_heard() -> Result<()> {
    let mut primary = Node::start(Program::Thermocline, &[("repl-timeout", "2")])?;
    write_much(&mut primary)?;
    let ask = |primary: &Node, port| -> Result<_> {
        let wishes = ["REPLCONF", "capa", "eof", "listening-port", port];
        let mut replica = FakeReplica::asking(primary, &wishes)?;
        replica.send(&["PSYNC", "?", "-1"]).map(|()| replica)
    };
    let mut busy = ask(&primary, "7")?;
    // Two silent ones in a row take well over the timeout.
    for dropped in 1..=2 {
        let _silent = ask(&primary, "8")?;
        wait_for("the silent replica to be dropped", || {
            busy.0.get_mut().write_all(b"\n")?;
            Ok((primary.server.log()?.matches("it read nothing").count() >= dropped).then_some(()))
        })?;
    }
    let info = primary.client.run("INFO replication")?.to_string();
    assert!(info.contains("port=7,state=send_bulk"), "{info}");
    Ok(())
}

#[test]
fn writes_go_in_forms_that_older_servers_know() -> Result<()> {
    let mut primary = Node::ours()?;
    primary.expect("RPUSH l a b c d e f", "6")?;
    primary.expect("ZADD z 1 a 2 b 3 c 4 d 5 e 6 f", "6")?;
    let mut replica = FakeReplica::online(&primary)?;
    for (line, sent) in [
        ("BLPOP none l 0", r#"["LPOP", "l"]"#),
        ("BRPOP none l 0", r#"["RPOP", "l"]"#),
        ("LMPOP 2 none l RIGHT COUNT 2", r#"["RPOP", "l", "2"]"#),
        ("BLMPOP 0 2 none l LEFT COUNT 9", r#"["LPOP", "l", "2"]"#),
        ("BZPOPMIN none z 0", r#"["ZPOPMIN", "z", "1"]"#),
        ("BZPOPMAX none z 0", r#"["ZPOPMAX", "z", "1"]"#),
        ("ZMPOP 2 none z MAX COUNT 2", r#"["ZPOPMAX", "z", "2"]"#),
        ("BZMPOP 0 2 none z MIN COUNT 9", r#"["ZPOPMIN", "z", "2"]"#),
        ("SET k v NX GET", r#"["SET", "k", "v"]"#),
    ] {
        primary.client.run(line)?;
        replica.wait_for_command(sent)?;
    }
    Ok(())
}

#[test]
fn a_replica_of_ours_gets_what_only_redis_has_a_format_for() -> Result<()> {
    if skip_without(Program::Redis)? {
        return Ok(());
    }
    let mut redis = Node::start(Program::Redis, &[])?;
    let lines = "XADD s 1-1 a 1\nXGROUP CREATE s g 0\nXREADGROUP GROUP g c STREAMS s >";
    run_all(&mut redis.client, lines)?;
    redis.expect("XNACK s g FAIL IDS 1 1-1", "1")?;
    let (mut middle, mut last) = (Node::ours()?, Node::ours()?);
    middle.follow(&mut redis)?;
    last.follow(&mut middle)?;
    assert_eq!(last.client.run("XPENDING s g")?, middle.client.run("XPENDING s g")?);
    Ok(())
}

#[test]
fn a_backup_of_a_replica_starts_as_a_primary() -> Result<()> {
    let (mut primary, mut replica) = Node::pair()?;
    primary.expect("INCR n", "1")?;
    replica.catch_up(&mut primary)?;
    let path = replica.client.run("BACKUP copy")?;
    let mut restored = Node::start(Program::Thermocline, &[("dir", path.text()?)])?;
    assert_eq!(restored.info("role")?, "master");
    restored.expect("INCR n", "2")
}
