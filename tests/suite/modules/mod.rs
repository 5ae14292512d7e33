//! The types that Redis has in modules. No server with those modules is at hand, so their replies
//! are in transcripts that do not run on Redis, and their encodings are spelled out here.

mod bloom;
mod json;
mod json_model;

use anyhow::{Result, ensure};
use thermocline_tests::{Client, Program, Reply, Server};

use crate::replication::Node;
use crate::support::{NO_FSYNC, TINY, expect};

/// Makes keys of each type. The replica's settings give them another layout than the primary's.
const WRITES: &[&str] = &[
    "BF.RESERVE filter:large 0.0001 50000",
    "BF.MADD filter:large a b c",
    "BF.INSERT filter:small CAPACITY 1 ITEMS a b c",
    "PEXPIREAT filter:small 7258118400000",
    r#"JSON.SET document $ '{"text":"longer than sixteen bytes","list":[1.0,2,{"a":null}],"n":1}'"#,
    "PEXPIREAT document 7258118400000",
    "JSON.SET number $ 1",
];

/// Changes each of those keys.
const MORE_WRITES: &[&str] = &[
    "BF.ADD filter:large d",
    "BF.MADD filter:small d e f g h",
    "JSON.NUMINCRBY document $..* 0.1",
    r#"JSON.MERGE document $ '{"n":null,"m":[0.123456]}'"#,
    r#"JSON.MSET number $ 2 document $.list[2].b '"new"'"#,
    "JSON.SET document $.rounded [0.123456] FPHA BF16",
    "JSON.ARRPOP document .list 0",
    "HELLO 3",
    "JSON.ARRPOP document FORMAT EXPAND $.m",
    "HELLO 2",
];

fn run_all(client: &mut Client, lines: &[&str]) -> Result<()> {
    for line in lines {
        let reply = client.run(line)?;
        ensure!(!reply.is_error(), "{line} => {reply}");
    }
    Ok(())
}

/// Each key's name, deadline and payload. A digest would not do: it ignores a module's values.
fn contents(client: &mut Client) -> Result<Vec<[Reply; 3]>> {
    let mut keys = client.run("KEYS *")?.items()?.to_vec();
    keys.sort();
    ensure!(!keys.is_empty(), "there are no keys");
    let mut contents = Vec::new();
    for key in keys {
        let deadline = client.call(&["PEXPIRETIME", key.text()?])?;
        let payload = client.call(&["DUMP", key.text()?])?;
        contents.push([key, deadline, payload]);
    }
    Ok(contents)
}

/// A payload of RDB version 9 around a module's id and items.
fn payload(id: u64, items: &[&[u8]]) -> Vec<u8> {
    let mut bytes = [b"\x07\x81", &id.to_be_bytes()[..], &items.concat(), b"\x00\x09\x00"].concat();
    let mut checksum = 0_u64;
    for byte in &bytes {
        checksum ^= u64::from(*byte);
        for _ in 0..8 {
            checksum = checksum >> 1 ^ ((checksum & 1) * 0x95ac_9329_ac4b_c9b5);
        }
    }
    bytes.extend(checksum.to_le_bytes());
    bytes
}

fn restore(client: &mut Client, key: &str, payload: &[u8]) -> Result<String> {
    Ok(client.call(&[b"RESTORE", key.as_bytes(), b"0", payload, b"REPLACE"])?.to_string())
}

/// Runs `work` on cold data. Returns the rows that it read and the bytes that it journaled.
fn cost(client: &mut Client, work: impl FnOnce(&mut Client) -> Result<()>) -> Result<[u64; 2]> {
    let figures = |client: &mut Client| -> Result<[u64; 2]> {
        let rows = client.info("tiers", "hot_misses")?.parse()?;
        Ok([rows, client.info("tiers", "journal_position")?.parse()?])
    };
    client.run_ok("DEBUG EVICT")?;
    let before = figures(client)?;
    work(client)?;
    let after = figures(client)?;
    Ok([after[0] - before[0], after[1] - before[1]])
}

#[test]
fn replicas_and_payloads_carry_every_value() -> Result<()> {
    let mut primary = Node::ours()?;
    let mut replica = Node::start(Program::Thermocline, TINY)?;
    run_all(&mut primary.client, WRITES)?;
    replica.follow(&mut primary)?;
    run_all(&mut primary.client, MORE_WRITES)?;
    replica.catch_up(&mut primary)?;
    let expected = contents(&mut primary.client)?;
    assert!(contents(&mut replica.client)? == expected);
    assert_eq!(primary.client.info("stats", "sync_full")?, "1");

    primary.client.run_ok("FLUSHALL")?;
    for [key, deadline, payload] in &expected {
        let deadline = deadline.integer()?.max(0).to_string();
        let request = [b"RESTORE", key.bytes()?, deadline.as_bytes(), payload.bytes()?, b"ABSTTL"];
        assert_eq!(primary.client.call(&request)?, Reply::ok());
    }
    replica.catch_up(&mut primary)?;
    for mut node in [primary, replica] {
        assert!(contents(&mut node.client)? == expected);
        node.server.kill_and_check()?;
    }
    Ok(())
}

#[test]
fn clients_find_the_modules_that_they_look_for() -> Result<()> {
    let server = Server::start(Program::Thermocline, NO_FSYNC)?;
    let client = &mut server.client()?;
    let (list, hello) = (client.run("MODULE LIST")?, client.run("HELLO")?);
    assert_eq!(hello.items()?.last(), Some(&list));
    for (name, category, read, write) in
        [("bf", "bloom", "bf.exists", "bf.add"), ("ReJSON", "json", "json.get", "json.del")]
    {
        assert!(list.to_string().contains(&format!(r#"["name", "{name}", "ver", 80800, "#)));
        let line = format!("module:name={name},ver=80800,");
        assert!(client.run("INFO modules")?.text()?.contains(&line));
        let commands = client.run(&format!("COMMAND LIST FILTERBY MODULE {name}"))?;
        assert!(commands.items()?.contains(&Reply::bulk(read)));
        client.run_ok(&format!("ACL SETUSER u reset ~* +@{category} -@write"))?;
        expect(client, &format!("ACL DRYRUN u {read} k x"), "+OK")?;
        for denied in [write, "rpush"] {
            let reply = client.run(&format!("ACL DRYRUN u {denied} k x"))?;
            assert!(reply.text()?.contains("no permissions"), "{reply}");
        }
    }
    Ok(())
}

#[test]
fn writes_are_published_in_the_class_of_modules() -> Result<()> {
    let server = Server::start(Program::Thermocline, &[("notify-keyspace-events", "Kdg")])?;
    let (mut client, mut subscriber) = (server.client()?, server.client()?);
    subscriber.run("SUBSCRIBE __keyspace@0__:k")?;
    for (line, event) in [
        ("BF.RESERVE k 0.01 10", Some("bf.reserve")),
        ("BF.ADD k a", Some("bf.add")),
        ("BF.ADD k a", None),
        ("BF.MADD k b c", Some("bf.madd")),
        ("DEL k", Some("del")),
        ("JSON.SET k $ [1,[]]", Some("json.set")),
        ("JSON.TOGGLE k $[*]", None),
        ("JSON.NUMINCRBY k $[0,0] 1", Some("json.numincrby")),
        ("JSON.ARRPOP k $[1]", None),
        ("JSON.FORGET k $[*]", Some("json.del")),
        ("JSON.MSET k $ 1", Some("json.mset")),
    ] {
        run_all(&mut client, &[line])?;
        if let Some(event) = event {
            assert_eq!(subscriber.read()?.items()?[2], Reply::bulk(event), "{line}");
        }
    }
    Ok(())
}
