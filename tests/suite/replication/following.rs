//! Thermocline as a replica.

use std::io::{BufRead, BufReader, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::time::Duration;

use anyhow::Result;
use thermocline_tests::client::encode;
use thermocline_tests::identity::Identity;
use thermocline_tests::process::{Port, wait_for};
use thermocline_tests::{Program, Reply};

use super::Node;
use crate::support::expect;

const ID: &str = "0123456789abcdef0123456789abcdef01234567";

/// The key `new`, and a checksum of zero, which means none.
const RDB: &[u8] = b"REDIS0009\xfe\x00\x00\x03new\x011\xff\0\0\0\0\0\0\0\0";

/// A primary that says what the test tells it to.
pub struct Puppet(TcpListener);

impl Puppet {
    pub fn new() -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        listener.set_nonblocking(true)?;
        Ok(Self(listener))
    }

    pub fn port(&self) -> Result<u16> {
        Ok(self.0.local_addr()?.port())
    }

    fn with_replica(replica: &mut Node) -> Result<Self> {
        let puppet = Self::new()?;
        replica.point_at(puppet.port()?)?;
        Ok(puppet)
    }

    /// Agrees to everything up to `PSYNC`, answers that, and returns it too.
    pub fn answer(&self, answer: &[&[u8]]) -> Result<(BufReader<TcpStream>, String)> {
        let (socket, _) = wait_for("the replica to connect", || Ok(self.0.accept().ok()))?;
        socket.set_read_timeout(Some(Duration::from_secs(60)))?;
        let mut socket = BufReader::new(socket);
        loop {
            let request = Reply::read(&mut socket)?.to_string();
            if request.contains("PSYNC") {
                socket.get_mut().write_all(&answer.concat())?;
                return Ok((socket, request));
            }
            socket.get_mut().write_all(b"+OK\r\n")?;
        }
    }
}

#[test]
fn old_data_is_served_until_a_copy_has_arrived_whole() -> Result<()> {
    let mut replica = Node::ours()?;
    replica.client.run_ok("SET old 1")?;
    let puppet = Puppet::with_replica(&mut replica)?;
    let head = format!("\n+FULLRESYNC {ID} 1000\r\n\n\n$EOF:{ID}\r\n");

    // All of the file but not its mark, and then a file that is not one.
    let (link, _) = puppet.answer(&[head.as_bytes(), RDB])?;
    replica.wait_for_info("master_sync_in_progress", "1")?;
    replica.expect("KEYS *", r#"["old"]"#)?;
    drop(link);
    let _link = puppet.answer(&[head.as_bytes(), &RDB[..11], &[99], &RDB[12..], ID.as_bytes()])?;
    let (mut link, _) = puppet.answer(&[head.as_bytes(), RDB, &ID.as_bytes()[..20]])?;
    replica.expect("KEYS *", r#"["old"]"#)?;

    link.get_mut()
        .write_all(&[&ID.as_bytes()[20..], b"*2\r\n$4\r\nINCR\r\n$3\r\nnew\r\n"].concat())?;
    replica.wait_for_info("slave_repl_offset", "1023")?;
    replica.expect("MGET old new", r#"[nil, "2"]"#)
}

#[test]
fn a_silent_primary_is_left_and_half_a_transaction_is_asked_for_again() -> Result<()> {
    let mut replica = Node::ours()?;
    let puppet = Puppet::with_replica(&mut replica)?;
    let head = format!("+FULLRESYNC {ID} 1000\r\n${}\r\n", RDB.len());
    let half = b"*1\r\n$5\r\nMULTI\r\n*2\r\n$4\r\nINCR\r\n$3\r\nnew\r\n";
    let _link = puppet.answer(&[head.as_bytes(), RDB, half])?;
    replica.wait_for_info("master_link_status", "up")?;
    replica.client.run_ok("CONFIG SET repl-timeout 1")?;
    let (_, request) = puppet.answer(&[])?;
    assert_eq!(request, format!(r#"["PSYNC", "{ID}", "1001"]"#));
    replica.expect("GET new", "\"1\"")
}

#[test]
fn a_transaction_with_anything_wrong_in_it_is_not_applied_at_all() -> Result<()> {
    let frames = |lines: &[&str]| {
        let mut bytes = Vec::new();
        lines.iter().for_each(|line| encode(&line.split(' ').collect::<Vec<_>>(), &mut bytes));
        bytes
    };
    let mut replica = Node::ours()?;
    for wrong in [
        frames(&["LPUSH key wrong-type"]),
        frames(&["SELECT 16"]),
        frames(&["CONFIG SET maxclients 1"]),
        b"DEL key\n".to_vec(),
    ] {
        let puppet = Puppet::with_replica(&mut replica)?;
        let head = format!("+FULLRESYNC {ID} 0\r\n${}\r\n", RDB.len());
        let (good, half) = (frames(&["SET key 1"]), frames(&["MULTI", "SET key 2"]));
        let _link =
            puppet.answer(&[head.as_bytes(), RDB, &good, &half, &wrong, &frames(&["EXEC"])])?;
        assert_eq!(puppet.answer(&[])?.1, r#"["PSYNC", "?", "-1"]"#);
        replica.expect("GET key", r#""1""#)?;
        assert_eq!(replica.info("slave_repl_offset")?, good.len().to_string());
    }
    Ok(())
}

#[test]
fn a_copy_is_acknowledged_only_once_the_journal_holds_it() -> Result<()> {
    let mut replica = Node::ours()?;
    let puppet = Puppet::with_replica(&mut replica)?;
    let head = format!("+FULLRESYNC {ID} 1000\r\n${}\r\n", RDB.len());
    let (mut link, _) = puppet.answer(&[head.as_bytes(), RDB])?;
    link.skip_until(b'*')?;
    replica.server.kill()?;
    replica.start_again()?;
    replica.expect("GET new", "\"1\"")
}

#[test]
fn a_command_that_cannot_be_applied_leads_to_a_fresh_copy() -> Result<()> {
    let mut replica = Node::ours()?;
    let puppet = Puppet::with_replica(&mut replica)?;
    let head = format!("+FULLRESYNC {ID} 1000\r\n${}\r\n", RDB.len());
    let commands = b"*2\r\n$7\r\nNO.SUCH\r\n$3\r\nnew\r\n*2\r\n$4\r\nINCR\r\n$3\r\nnew\r\n";
    let _link = puppet.answer(&[head.as_bytes(), RDB, commands])?;
    assert_eq!(puppet.answer(&[])?.1, r#"["PSYNC", "?", "-1"]"#);
    assert!(replica.server.log()?.contains("NO.SUCH"), "{}", replica.server.log_tail());
    replica.expect("GET new", "\"1\"")
}

#[test]
fn a_replica_describes_itself_and_refuses_writes() -> Result<()> {
    let (mut primary, mut replica) = Node::pair()?;
    let port = primary.server.port();
    let role = replica.client.run("ROLE")?.to_string();
    assert!(
        role.starts_with(&format!(r#"["slave", "127.0.0.1", {port}, "connected", "#)),
        "{role}"
    );
    assert!(replica.client.run("HELLO")?.to_string().contains(r#""role", "replica""#));
    assert!(replica.client.run("CLIENT LIST TYPE master")?.text()?.contains(" flags=M "));
    assert!(primary.client.run("CLIENT LIST TYPE replica")?.text()?.contains(" flags=S "));
    primary.expect("CLIENT KILL TYPE normal", "0")?;
    replica.expect("CLIENT KILL TYPE normal", "0")?;
    replica.expect("CONFIG GET slaveof", &format!(r#"["slaveof", "127.0.0.1 {port}"]"#))?;
    let again = format!("REPLICAOF 127.0.0.1 {port}");
    replica.expect(&again, "+OK Already connected to specified master")?;
    replica.expect_error("REPLICAOF 127.0.0.1 65536", "ERR Invalid master port")?;
    replica.expect_error("REPLICAOF \"a\\r\\nb\" 1", "ERR Invalid master host")?;
    replica.expect_error("SET a b", "READONLY")?;
    replica.expect_error("WAIT 0 0", "ERR WAIT cannot be used with replica")?;
    replica.expect_error("CONFIG SET replica-read-only no", "ERR CONFIG SET failed")?;
    replica.expect("PUBLISH __sentinel__:hello hi", "0")?;

    replica.client.run_ok("CONFIG SET replica-announce-ip replica.test replica-announce-port 7")?;
    replica.client.run_ok("CONFIG SET replica-priority 5 replica-announced no")?;
    assert_eq!([replica.info("slave_priority")?, replica.info("replica_announced")?], ["5", "0"]);
    replica.expect("CLIENT KILL TYPE master", "1")?;
    wait_for("the announced address", || {
        let role = primary.client.run("ROLE")?.to_string();
        Ok(role.contains(r#"[["replica.test", "7", ""#).then_some(()))
    })?;
    assert!(primary.info("slave0")?.starts_with("ip=replica.test,port=7,state=online,offset="));
    Ok(())
}

#[test]
fn demotion_ends_waits_and_stale_data_can_be_withheld() -> Result<()> {
    const DOWN: &str =
        "MASTERDOWN Link with MASTER is down and replica-serve-stale-data is set to 'no'.";
    let nobody = Port::reserve()?;
    Node::on_both(|mut node| {
        node.client.run_ok("SET a 1")?;
        let mut waiters = [node.server.client()?, node.server.client()?];
        for (waiter, words) in waiters.iter_mut().zip([["BLPOP", "q", "0"], ["WAIT", "1", "0"]]) {
            waiter.send(&words);
            waiter.flush()?;
        }
        node.wait_for_info("blocked_clients", "2")?;
        node.point_at(nobody.number)?;
        for mut waiter in waiters {
            assert!(waiter.read()?.to_string().starts_with("-UNBLOCKED force unblock"));
            assert!(waiter.is_closed()?);
        }

        node.expect("GET a", "\"1\"")?;
        node.expect_error("PSYNC ? -1", "NOMASTERLINK")?;
        node.client.run_ok("CONFIG SET replica-serve-stale-data no")?;
        for (line, error) in [
            ("GET a", DOWN),
            ("PING", DOWN),
            ("SET a 2", "READONLY"),
            (r#"EVAL "return 1" 0"#, DOWN),
            (r##"EVAL "#!lua flags=no-writes\nreturn 1" 0"##, DOWN),
            (
                r##"EVAL "#!lua flags=no-writes,allow-stale\nreturn redis.call('GET', 'a')" 0"##,
                "ERR Can not execute the command on a stale replica",
            ),
        ] {
            node.expect_error(line, error)?;
        }
        assert_eq!(node.info("master_link_down_since_seconds")?, "-1");
        node.client.run_ok("REPLICAOF NO ONE")?;
        node.expect("INCR a", "2")
    })
}

#[test]
fn a_stop_or_a_promotion_during_a_copy_keeps_the_old_data() -> Result<()> {
    let mut replica = Node::ours()?;
    replica.client.run_ok("SET old 1")?;
    let puppet = Puppet::with_replica(&mut replica)?;
    let head = format!("+FULLRESYNC {ID} 1000\r\n$EOF:{ID}\r\n");
    let _link = puppet.answer(&[head.as_bytes(), &RDB[..18]])?;
    replica.wait_for_info("master_sync_in_progress", "1")?;
    replica.server.stop()?;
    replica.start_again()?;

    let (mut link, _) = puppet.answer(&[head.as_bytes(), RDB])?;
    replica.wait_for_info("master_sync_in_progress", "1")?;
    replica.client.run_ok("REPLICAOF NO ONE")?;
    let _ = link.get_mut().write_all(ID.as_bytes());
    let _ = std::io::copy(&mut link, &mut std::io::sink());
    replica.expect("INCR old", "2")?;
    replica.expect("DBSIZE", "1")
}

#[test]
fn a_replica_logs_in_as_configured() -> Result<()> {
    let (mut primary, mut replica) = (Node::ours()?, Node::ours()?);
    primary.client.run_ok("ACL SETUSER copier on >sesame +psync +replconf +ping")?;
    primary.client.run_ok("CONFIG SET requirepass hunter2")?;
    primary.client.run_ok("SET a 1")?;
    replica.client.run_ok("CONFIG SET requirepass own")?;
    replica.point_at(primary.server.port())?;
    replica.wait_for_log("NOAUTH")?;
    replica.client.run_ok("CONFIG SET masterauth sesame")?;
    replica.wait_for_log("WRONGPASS")?;
    replica.client.run_ok("CONFIG SET masteruser copier")?;
    replica.catch_up(&mut primary)?;
    primary.expect("INCR a", "2")?;
    replica.catch_up(&mut primary)?;
    replica.expect("GET a", "\"2\"")?;
    assert!(!replica.server.log()?.contains("sesame"));
    expect(&mut primary.server.client()?, "SYNC", "-NOAUTH Authentication required.")
}

#[test]
fn links_use_tls_and_trust_only_the_configured_authority() -> Result<()> {
    use Program::{Redis, Thermocline};
    let (identity, untrusted) = (Identity::new()?, Identity::new()?);
    let [cert, key, ca] = ["leaf.crt", "leaf.key", "ca.crt"].map(|name| identity.path(name));
    let start = |program| -> Result<_> {
        let port = Port::reserve()?;
        let settings = [
            ("tls-port", &*port.number.to_string()),
            ("tls-cert-file", &cert),
            ("tls-key-file", &key),
            ("tls-ca-cert-file", &ca),
            ("tls-replication", "yes"),
        ];
        Ok((Node::start(program, &settings)?, port))
    };
    for (first, second) in [(Thermocline, Thermocline), (Redis, Thermocline), (Thermocline, Redis)]
    {
        if thermocline_tests::peers::skip_without(Redis)? && first != second {
            continue;
        }
        let ((mut primary, port), (mut replica, own_port)) = (start(first)?, start(second)?);
        primary.client.run_ok("SET a 1")?;
        if first == second {
            replica.client.call(&[
                "CONFIG",
                "SET",
                "tls-ca-cert-file",
                &untrusted.path("ca.crt"),
            ])?;
            replica.point_at(port.number)?;
            replica.wait_for_log("invalid peer certificate")?;
            replica.client.call(&["CONFIG", "SET", "tls-ca-cert-file", &ca])?;
        } else {
            replica.point_at(port.number)?;
        }
        replica.catch_up(&mut primary)?;
        primary.expect("INCR a", "2")?;
        primary.expect("WAIT 1 0", "1")?;
        replica.expect("GET a", "\"2\"")?;
        assert!(primary.info("slave0")?.contains(&format!(",port={},", own_port.number)));
    }
    Ok(())
}
