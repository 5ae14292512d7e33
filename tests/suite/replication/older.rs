//! A Redis or Valkey replica is never sent a write that it would skip.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::time::Duration;

use anyhow::Result;
use thermocline_tests::Program::{Redis, Valkey};
use thermocline_tests::peers::skip_without;

use super::Node;

const DEADLINE: &str = "HPEXPIREAT hash 4102444800000 FIELDS 1 field";

/// With this, Redis 8 says no more about itself than Redis 6.2 does.
const UNDATED: (&str, &str) = ("repl-rdb-channel", "no");

#[test]
fn a_redis_of_unknown_age_shows_once_by_a_copy_that_it_has_a_command() -> Result<()> {
    if skip_without(Redis)? {
        return Ok(());
    }
    let (mut primary, mut replica) = (Node::ours()?, Node::start(Redis, &[UNDATED])?);
    replica.follow(&mut primary)?;
    for (line, copies) in [
        ("HSET hash field 1", 1),
        ("XADD stream 1-1 a 1", 1),
        ("XGROUP CREATE stream group 0", 2),
        ("XREADGROUP GROUP group consumer STREAMS stream >", 2),
        (DEADLINE, 3),
        ("HPERSIST hash FIELDS 1 field", 3),
        ("CLIENT KILL TYPE replica", 3),
        (DEADLINE, 3),
    ] {
        assert!(!primary.client.run(line)?.is_error(), "{line}");
        replica.catch_up(&mut primary)?;
        assert_eq!(primary.syncs()?.0, copies, "{line}");
    }
    replica.expect("HPEXPIRETIME hash FIELDS 1 field", "[4102444800000]")
}

#[test]
fn valkey_8_gets_neither_the_deadline_of_a_field_nor_a_copy_with_one() -> Result<()> {
    let mut primary = Node::ours()?;
    primary.expect("HSET hash field 1", "1")?;
    let port = primary.server.port();
    let connect = || -> Result<_> {
        let mut socket = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
        socket.set_read_timeout(Some(Duration::from_secs(60)))?;
        socket.write_all(b"REPLCONF capa psync2 version 8.1.0\r\nPSYNC ? -1\r\n")?;
        Ok(BufReader::new(socket))
    };
    let rest = |mut link: BufReader<TcpStream>| -> Result<_> {
        let mut bytes = Vec::new();
        link.read_to_end(&mut bytes)?;
        Ok(bytes.escape_ascii().to_string())
    };
    let mut link = connect()?;
    link.skip_until(b'$')?;
    primary.expect(DEADLINE, "[1]")?;
    let received = rest(link)?;
    assert!(received.contains("REDIS0009") && !received.contains("HPEXPIREAT"), "{received}");

    let received = rest(connect()?)?;
    assert!(!received.contains('$'), "{received}");
    primary.wait_for_log("the deadlines of hash fields need Valkey 9")
}

#[test]
fn a_library_that_only_valkey_loads_takes_the_link_of_redis_down() -> Result<()> {
    if skip_without(Redis)? || skip_without(Valkey)? {
        return Ok(());
    }
    let mut primary = Node::ours()?;
    let (mut redis, mut valkey) = (Node::start(Redis, &[])?, Node::start(Valkey, &[])?);
    redis.follow(&mut primary)?;
    valkey.follow(&mut primary)?;
    let load = |primary: &mut Node, name: &str, start: &str| {
        let source =
            format!("#!lua name={name}\n{start}.register_function('{name}', function() end)");
        primary.client.call(&["FUNCTION", "LOAD", &source])?.text().map(drop)
    };
    load(&mut primary, "common", "local server = redis; server")?;
    primary.client.run_ok("SET key 1")?;
    redis.catch_up(&mut primary)?;
    assert_eq!(primary.syncs()?.0, 2);

    load(&mut primary, "special", "server")?;
    valkey.catch_up(&mut primary)?;
    primary.wait_for_log("its copy has failed: a function library uses the name `server`")?;
    redis.wait_for_info("master_link_status", "down")?;
    redis.expect("GET key", r#""1""#)?;
    primary.client.run_ok("FUNCTION DELETE special")?;
    redis.catch_up(&mut primary)
}

#[test]
fn a_redis_that_may_lack_a_module_keeps_its_data_and_confirms_none_of_that_module() -> Result<()> {
    if skip_without(Redis)? {
        return Ok(());
    }
    let (mut primary, mut redis) = (Node::ours()?, Node::start(Redis, &[])?);
    primary.client.run_ok("SET key 1")?;
    redis.follow(&mut primary)?;
    primary.client.run_ok("JSON.SET document $ 1")?;
    primary.wait_for_log("its copy has failed: JSON documents need a module")?;
    primary.expect("WAIT 1 1", "0")?;
    redis.wait_for_info("master_link_status", "down")?;
    redis.expect("GET key", r#""1""#)
}

#[test]
fn a_module_s_writes_reach_only_replicas_that_are_said_to_have_it() -> Result<()> {
    let mut primary = Node::ours()?;
    // Its payload is long enough to be only skimmed.
    primary.client.run_ok("BF.RESERVE filter 0.01 1000000")?;
    let payload = primary.client.run("DUMP filter")?;
    let restore = [b"RESTORE".as_slice(), b"filter", b"0", payload.bytes()?];
    let (add, set) =
        ([b"BF.ADD".as_slice(), b"k", b"a"], [b"JSON.SET".as_slice(), b"k", b"$", b"1"]);
    let cases: [(_, _, &[&[u8]], _); 7] = [
        ("json", "", &set, true),
        ("json", "", &add, false),
        ("json", "", &restore, false),
        ("bloom", "", &restore, true),
        ("bloom", "", &set, false),
        ("json bloom", "version 9.1.0", &set, true),
        ("json bloom", "version 9.1.0", &add, false),
    ];
    for (number, (modules, version, request, is_sent)) in cases.into_iter().enumerate() {
        primary.client.run_ok("FLUSHALL")?;
        primary.client.run_ok(&format!("CONFIG SET replica-modules '{modules}'"))?;
        let mut socket = TcpStream::connect((Ipv4Addr::LOCALHOST, primary.server.port()))?;
        socket.set_read_timeout(Some(Duration::from_secs(60)))?;
        let port = number + 1;
        write!(socket, "REPLCONF capa psync2 listening-port {port} {version}\r\nPSYNC ? -1\r\n")?;
        let mut link = BufReader::new(socket);
        link.skip_until(b'$')?;
        assert!(!primary.client.call(request)?.is_error());
        // The link ends before the last bytes of a command that is withheld.
        primary.client.run_ok("SET next 1")?;
        let mut lines = link.split(b'\n');
        assert_eq!(lines.any(|line| line.unwrap() == b"next\r"), is_sent, "case {number}");
    }
    Ok(())
}
