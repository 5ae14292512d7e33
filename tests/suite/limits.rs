//! The settings that bound clients, and `rename-command`.

use std::time::Instant;

use anyhow::Result;
use thermocline_tests::process::wait_for;
use thermocline_tests::{Program, Server};

use crate::support::{expect, on_both};

#[test]
fn maxclients_refuses_one_more() -> Result<()> {
    on_both(|server| {
        let mut first = server.client()?;
        wait_for("the start-up probe to leave", || {
            Ok((first.info("clients", "connected_clients")? == "1").then_some(()))
        })?;
        first.run_ok("CONFIG SET maxclients 2")?;
        let mut second = server.client()?;
        expect(&mut second, "PING", "+PONG")?;
        let mut third = server.client()?;
        assert_eq!(third.read()?.to_string(), "-ERR max number of clients reached");
        assert!(third.is_closed()?);
        assert_eq!(first.info("stats", "rejected_connections")?, "1");

        second.run_ok("QUIT")?;
        assert!(second.is_closed()?);
        expect(&mut server.client()?, "PING", "+PONG")
    })
}

/// Not on Redis, which takes a minute to find the limit.
#[test]
fn maxclients_must_fit_the_limit_on_open_files() -> Result<()> {
    let server = Server::start(Program::Thermocline, &[("maxclients", "4000000000")])?;
    let mut client = server.client()?;
    let fitted = client.info("clients", "maxclients")?;
    let refusal = client.run("CONFIG SET maxclients 4000000000")?.to_string();
    assert!(refusal.ends_with(&format!("number of clients, try with {fitted}")), "{refusal}");
    Ok(())
}

#[test]
fn timeout_closes_only_idle_clients() -> Result<()> {
    let server = Server::start(Program::Thermocline, &[])?;
    let (mut subscriber, mut blocked) = (server.client()?, server.client()?);
    subscriber.run("SUBSCRIBE news")?;
    blocked.send(&["BLPOP", "jobs", "0"]);
    blocked.flush()?;
    let (mut idle, start) = (server.client()?, Instant::now());
    expect(&mut idle, "PING", "+PONG")?;

    let mut busy = server.client()?;
    busy.run_ok("CONFIG SET timeout 2")?;
    while busy.info("clients", "connected_clients")?.parse::<u32>()? > 3 {
        assert!(start.elapsed().as_secs() < 60, "the idle client is still connected");
        std::thread::sleep(std::time::Duration::from_millis(50));
    }
    assert!(idle.is_closed()? && start.elapsed().as_secs() >= 2);
    expect(&mut busy, "PUBLISH news hello", "1")?;
    expect(&mut busy, "RPUSH jobs one", "1")?;
    assert_eq!(blocked.read()?.to_string(), r#"["jobs", "one"]"#);
    Ok(())
}

#[test]
fn requests_are_bounded() -> Result<()> {
    let server = Server::start(Program::Thermocline, &[])?;
    let value = "v".repeat(1 << 20);
    let mut client = server.client()?;
    client.run_ok("CONFIG SET proto-max-bulk-len 1mb client-query-buffer-limit 2mb")?;
    assert!(!client.call(&["SET", "k", &value])?.is_error());
    client.send_raw(b"*2\r\n$4\r\nECHO\r\n$1048577\r\n");
    client.flush()?;
    assert_eq!(client.read()?.to_string(), "-ERR Protocol error: invalid bulk length");

    let mut client = server.client()?;
    client.send_raw(format!("*3\r\n$3\r\nSET\r\n$1048576\r\n{value}\r\n$1048576\r\n").as_bytes());
    client.flush()?;
    assert_eq!(client.read()?.to_string(), "-ERR Protocol error: too big request");
    Ok(())
}

#[test]
fn a_client_too_far_behind_its_replies_is_dropped() -> Result<()> {
    on_both(|server| {
        let (mut client, mut subscriber) = (server.client()?, server.client()?);
        let value = "v".repeat(200_000);
        client.call(&["SET", "k", &value])?;
        subscriber.run("SUBSCRIBE news")?;
        client.run_ok(r#"CONFIG SET client-output-buffer-limit "pubsub 100kb 0 0""#)?;
        client.call(&["PUBLISH", "news", &value])?;
        assert!(subscriber.is_closed()?);
        assert_eq!(client.run("GET k")?.text()?, value);

        client.run_ok(r#"CONFIG SET client-output-buffer-limit "normal 100kb 0 0""#)?;
        expect(&mut client, "STRLEN k", "200000")?;
        client.send(&["GET", "k"]);
        client.flush()?;
        assert!(client.is_closed()?);
        Ok(())
    })
}

#[test]
fn the_soft_output_limit_allows_its_seconds() -> Result<()> {
    let limit = [("client-output-buffer-limit", "pubsub 0 64kb 1")];
    let server = Server::start(Program::Thermocline, &limit)?;
    let (mut client, mut subscriber) = (server.client()?, server.client()?);
    subscriber.run("SUBSCRIBE news")?;
    let start = Instant::now();
    // More than the sockets hold.
    client.call(&["PUBLISH", "news", &"v".repeat(24 << 20)])?;
    wait_for("the subscriber to be dropped", || {
        Ok((client.run("PUBLISH news more")?.integer()? == 0).then_some(()))
    })?;
    assert!(start.elapsed().as_secs() >= 1);
    Ok(())
}

#[test]
fn renamed_commands_answer_only_to_their_new_names() -> Result<()> {
    let secret = "0123456789abcdef0123456789abcdef01234567";
    let renames = [
        ("rename-command flushall", ""),
        ("rename-command CONFIG", secret),
        ("rename-command GET", "fetch"),
        ("rename-command PFSELFTEST", ""),
    ];
    let server = Server::start(Program::Thermocline, &renames)?;
    let mut client = server.client()?;
    client.run_ok("SET k v")?;
    for line in ["FLUSHALL", "CONFIG GET port", "GET k", "\"\"", &format!("{secret}8 GET port")] {
        let reply = client.run(line)?.to_string();
        assert!(reply.starts_with("-ERR unknown command"), "{line} => {reply}");
    }
    expect(&mut client, "FeTcH k", "\"v\"")?;
    let line = format!("{} GET databases", secret.to_uppercase());
    expect(&mut client, &line, r#"["databases", "16"]"#)?;
    assert!(!server.log()?.contains(secret));
    Ok(())
}

#[test]
fn names_subscriptions_and_watches_are_bounded() -> Result<()> {
    let server = Server::start(Program::Thermocline, &[("maxmemory", "64mb")])?;
    let mut client = server.client()?;
    let long = "n".repeat(4097);
    for start in ["CLIENT SETNAME", "CLIENT SETINFO LIB-NAME", "HELLO 2 SETNAME"] {
        let refusal = "-ERR a client's name or library may take at most 4096 bytes";
        expect(&mut client, &format!("{start} {long}"), refusal)?;
    }
    client.run_ok(&format!("CLIENT SETNAME {}", &long[1..]))?;

    // Each counts as 3 MB.
    let [a, b] = ["a", "b"].map(|letter| letter.repeat(3 << 19));
    let refusal =
        |what| format!("-ERR a client's {what} may take only 1/16 of maxmemory (4194304 bytes)");
    assert_eq!(client.call(&["WATCH", &a])?.to_string(), "+OK");
    assert_eq!(client.call(&["WATCH", &b])?.to_string(), refusal("watched keys"));
    client.run_ok("MULTI")?;
    expect(&mut client, "SET unguarded 1", "+QUEUED")?;
    client.run("EXEC")?;
    expect(&mut client, "EXISTS unguarded", "0")?;
    assert_eq!(client.call(&["WATCH", &b])?.to_string(), "+OK");

    let count = |reply: thermocline_tests::Reply| reply.items()?[2].integer();
    assert_eq!(count(client.call(&["SUBSCRIBE", &a])?)?, 1);
    assert_eq!(count(client.call(&["SUBSCRIBE", &a])?)?, 1);
    assert_eq!(client.call(&["PSUBSCRIBE", "c", &b])?.to_string(), refusal("subscriptions"));
    assert_eq!(count(client.call(&["UNSUBSCRIBE", &a])?)?, 0);
    assert_eq!(count(client.call(&["PSUBSCRIBE", &b])?)?, 1);
    Ok(())
}

#[test]
fn renaming_commands_gives_no_secret_away() -> Result<()> {
    let settings = [
        ("rename-command AUTH", "hush-auth"),
        ("rename-command CONFIG", "hush-config"),
        ("rename-command FLUSHDB", "hush-flush"),
        ("slowlog-log-slower-than", "0"),
    ];
    let server = Server::start(Program::Thermocline, &settings)?;
    let (mut monitor, mut client) = (server.client()?, server.client()?);
    monitor.run_ok("MONITOR")?;
    let mut seen = String::new();
    for line in [
        "AUTH hush",
        "CONFIG SET requirepass hush",
        "MIGRATE 127.0.0.1 1 absent 0 1 AUTH hush",
        "hush-auth al hush",
        "hush-config SET masterauth hush",
        "hush-flush",
        "ACL LOG",
        "SLOWLOG GET -1",
    ] {
        seen += &client.run(line)?.to_string();
    }
    assert!(seen.contains(r#"["config", "SET", "masterauth", "(redacted)"]"#), "{seen}");
    assert!(!seen.contains("hush"), "{seen}");
    assert!(monitor.read()?.text()?.ends_with(r#" "AUTH" "(redacted)""#));
    assert!(monitor.read()?.text()?.ends_with(r#"] "auth" "(redacted)" "(redacted)""#));
    assert!(monitor.read()?.text()?.ends_with(r#"] "flushdb""#));
    Ok(())
}
