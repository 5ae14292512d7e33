use anyhow::{Context, Result};
use thermocline_tests::{Client, Program, Server};

use super::{field, next, send, start};
use crate::support::{expect, on_both, wait_for_info};

/// Loops for 30 ms by the server's own clock.
const SLOW: &str = "EVAL \"local function now() local t = redis.call('TIME') return t[1] * 1e6 + t[2] end \
                    local start = now() while now() - start < 30000 do end\" 0";

/// The requests in the slow log, oldest first.
fn slow_requests(client: &mut Client) -> Result<Vec<String>> {
    let entries = client.run("SLOWLOG GET -1")?;
    entries.items()?.iter().rev().map(|entry| Ok(entry.items()?[3].to_string())).collect()
}

/// The next lines, as `db source words`, where the source is `lua` or `client`.
fn shown(monitor: &mut Client, count: usize) -> Result<Vec<String>> {
    let mut read = || {
        let line = monitor.read()?;
        let (time, rest) = line.text()?.split_once(" [").context("no source")?;
        let ((db, source), words) = (rest.split_once("] "))
            .and_then(|(origin, words)| Some((origin.split_once(' ')?, words)))
            .context("no words")?;
        assert!(time.parse::<f64>()? > 1e9);
        Ok(format!("{db} {} {words}", if source == "lua" { "lua" } else { "client" }))
    };
    (0..count).map(|_| read()).collect()
}

#[test]
fn the_slow_log_abridges_and_hides_secrets() -> Result<()> {
    on_both(|server| {
        let mut client = server.client()?;
        client.run_ok("CLIENT SETNAME al")?;
        client.run_ok("CONFIG SET slowlog-log-slower-than 0 slowlog-entry-max-argc 5")?;
        client.run_ok("SLOWLOG RESET")?;
        let long = format!("ECHO {}", "x".repeat(130));
        for line in [
            &long,
            "DEL 1 2 3 4 5",
            "HELLO 2 AUTH default hush",
            "ACL SETUSER al >hush",
            "CONFIG SET requirepass ''",
            "MULTI",
            "GET a",
            "EXEC",
        ] {
            client.run(line)?;
        }
        let expected = [
            r#"["SLOWLOG", "RESET"]"#,
            &format!(r#"["ECHO", "{}... (2 more bytes)"]"#, "x".repeat(128)),
            r#"["DEL", "1", "2", "3", "... (2 more arguments)"]"#,
            r#"["HELLO", "2", "AUTH", "(redacted)", "(redacted)"]"#,
            r#"["ACL", "SETUSER", "(redacted)", "(redacted)"]"#,
            r#"["CONFIG", "SET", "requirepass", "(redacted)"]"#,
            r#"["MULTI"]"#,
            r#"["GET", "a"]"#,
        ];
        assert_eq!(slow_requests(&mut client)?, expected);

        let (own, latest) = (client.run("CLIENT INFO")?, client.run("SLOWLOG GET 1")?);
        let latest = latest.items()?[0].items()?;
        assert_eq!([latest[4].text()?, latest[5].text()?], [field(own.text()?, "addr")?, "al"]);
        client.run_ok("CONFIG SET slowlog-max-len 2")?;
        expect(&mut client, "SLOWLOG LEN", "2")?;
        client.run_ok("CONFIG SET slowlog-log-slower-than -1")?;
        client.run_ok("SLOWLOG RESET")?;
        expect(&mut client, "SLOWLOG LEN", "0")
    })
}

#[test]
fn a_slow_command_is_an_entry_an_event_and_a_percentile() -> Result<()> {
    let server = start()?;
    let mut client = server.client()?;
    client
        .run_ok("CONFIG SET latency-monitor-threshold 20 latency-tracking-info-percentiles 50")?;
    client.run(SLOW)?;
    let entries = client.run("SLOWLOG GET -1")?;
    let is_script = |entry: &&thermocline_tests::Reply| entry.to_string().contains("EVAL");
    let entry = entries.items()?.iter().find(is_script).context("not logged")?;
    assert!(entry.items()?[2].integer()? >= 30_000);
    let history = client.run("LATENCY HISTORY command")?;
    assert!(history.items()?.last().context("no event")?.items()?[1].integer()? >= 30);
    assert!(client.run("LATENCY LATEST")?.to_string().contains(r#"["command", "#));
    assert!(client.run("LATENCY GRAPH command")?.text()?.starts_with("command - high "));
    assert!(client.run("LATENCY DOCTOR")?.text()?.contains("SLOWLOG"));
    expect(&mut client, "LATENCY RESET command nothing", "1")?;

    let percentiles = client.info("latencystats", "latency_percentiles_usec_eval")?;
    assert!(field(&percentiles, "p50")?.parse::<f64>()? >= 30_000.0);
    let histogram = client.run("LATENCY HISTOGRAM EVAL")?;
    let [_, _, calls, _, micros, within] = histogram.leaves()[..] else { panic!("{histogram}") };
    assert!(calls.integer()? == 1 && within.integer()? == 1 && micros.integer()? >= 32_768);
    Ok(())
}

#[test]
fn a_monitor_sees_each_command_once_in_any_tier() -> Result<()> {
    let check = |server: &Server, is_cold: bool| {
        let (mut monitor, mut client) = (server.client()?, server.client()?);
        client.run_ok("MSET a 1 b 2 c 3")?;
        if is_cold {
            client.run_ok("DEBUG EVICT")?;
        }
        monitor.run_ok("MONITOR")?;
        let script = "EVAL \"return redis.call('GET', 'c')\" 0";
        send(
            &mut client,
            &[
                "GET a",
                "LLEN a",
                "GET",
                "CONFIG GET port",
                "MULTI",
                "PING",
                "MGET a b",
                script,
                "EXEC",
            ],
        )?;
        send(
            &mut client,
            &["SELECT 2", r#"ECHO "\r\n+OK \"it's\" \xff\a""#, "HELLO 2 AUTH default hush"],
        )?;
        send(&mut client, &["BLPOP q 0.01", "PING"])?;
        let expected = [
            r#"0 client "GET" "a""#,
            r#"0 client "LLEN" "a""#,
            r#"0 client "MULTI""#,
            r#"0 client "PING""#,
            r#"0 client "MGET" "a" "b""#,
            r#"0 client "EVAL" "return redis.call('GET', 'c')" "0""#,
            r#"0 lua "GET" "c""#,
            r#"0 client "EXEC""#,
            r#"2 client "SELECT" "2""#,
            r#"2 client "ECHO" "\r\n+OK \"it's\" \xff\a""#,
            r#"2 client "HELLO" "2" "AUTH" "(redacted)" "(redacted)""#,
            r#"2 client "BLPOP" "q" "0.01""#,
            r#"2 client "PING""#,
        ];
        assert_eq!(shown(&mut monitor, expected.len())?, expected);
        send(&mut monitor, &["RESET"])?;
        assert_eq!(next(&mut monitor)?, "+RESET");
        server.client()?.run("GET a")?;
        expect(&mut monitor, "PING", "+PONG")
    };
    on_both(|server| check(server, false))?;
    check(&Server::start(Program::Thermocline, &[("inline-work-limit", "1")])?, true)
}

#[test]
fn a_monitor_that_does_not_read_is_dropped() -> Result<()> {
    let server = start()?;
    let (mut monitor, mut client) = (server.client()?, server.client()?);
    client.run_ok("CONFIG SET client-output-buffer-limit 'pubsub 1mb 0 0'")?;
    monitor.run_ok("MONITOR")?;
    let name = "x".repeat(1 << 20);
    (0..20).try_for_each(|_| client.call(&["PUBLISH", "nobody", &name]).map(drop))?;
    wait_for_info(&mut client, "client_output_buffer_limit_disconnections", 1)?;
    wait_for_info(&mut client, "connected_clients", 1)
}
