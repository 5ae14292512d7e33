//! The HTTP port, and logs as JSON.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::path::Path;
use std::process::Command;
use std::thread;

use anyhow::{Context, Result, ensure};
use thermocline_tests::peers::{installed_at, on_path, skip_unless};
use thermocline_tests::process::{Port, wait_for};
use thermocline_tests::server::Settings;
use thermocline_tests::{Program, Server};

use crate::support::{NO_FSYNC, expect, fill, noise};

fn start(settings: Settings) -> Result<(Server, Port)> {
    let port = Port::reserve()?;
    let number = port.number.to_string();
    let settings = [&[("http-port", number.as_str())], NO_FSYNC, settings].concat();
    Ok((Server::start(Program::Thermocline, &settings)?, port))
}

/// Returns the status and the body, which HTTP/1.0 keeps from coming in chunks.
pub fn ask(port: &Port, method_and_path: &str) -> Result<(u16, String)> {
    let (mut socket, mut text) =
        (TcpStream::connect((Ipv4Addr::LOCALHOST, port.number))?, String::new());
    socket
        .write_all(format!("{method_and_path} HTTP/1.0\r\nHost: localhost\r\n\r\n").as_bytes())?;
    socket.read_to_string(&mut text)?;
    let (head, body) = text.split_once("\r\n\r\n").context("no response")?;
    Ok((head["HTTP/1.1 ".len()..][..3].parse()?, body.into()))
}

pub fn metric(port: &Port, name: &str) -> Result<f64> {
    let (text, start) = (ask(port, "GET /metrics")?.1, format!("thermocline_{name} "));
    let value = text.lines().find_map(|line| line.strip_prefix(&start));
    Ok(value.with_context(|| format!("no {name} in:\n{text}"))?.parse()?)
}

#[test]
fn the_port_is_off_and_on_loopback_unless_told_otherwise() -> Result<()> {
    let server = Server::start(Program::Thermocline, &[("bind", "127.0.0.1")])?;
    let mut client = server.client()?;
    expect(&mut client, "CONFIG GET http-port", r#"["http-port", "0"]"#)?;
    expect(&mut client, "CONFIG GET http-bind", r#"["http-bind", "127.0.0.1 -::1"]"#)?;
    assert!(client.run("CONFIG SET http-bind 0.0.0.0")?.is_error());
    Ok(())
}

#[test]
fn metrics_follow_the_work_and_show_nothing_of_the_data() -> Result<()> {
    let (server, port) = start(&[("max-dirty-size", "8kb")])?;
    let mut client = server.client()?;
    for line in ["SELECT 3", "SET secret-key secret-value", "CLIENT SETNAME secret", "DEBUG EVICT"]
    {
        client.run_ok(line)?;
    }
    client.run(r#"EVAL "return {err='SECRET code'}" 0"#)?;
    client.run("secret-command")?;
    let count = |tier: &str| metric(&port, &format!("latency_seconds_count{{tier=\"{tier}\"}}"));
    let before = (count("hot")?, count("cold")?);
    (0..5).try_for_each(|_| expect(&mut client, "STRLEN secret-key", "12"))?;
    assert_eq!((count("hot")?, count("cold")?), (before.0 + 4.0, before.1 + 1.0));
    assert_eq!(metric(&port, r#"latency_seconds_bucket{tier="hot",le="+Inf"}"#)?, before.0 + 4.0);
    assert_eq!(metric(&port, r#"commands_total{command="strlen"}"#)?, 5.0);
    assert_eq!(metric(&port, r#"keys{db="3"}"#)?, 1.0);
    assert_eq!(metric(&port, "write_stall_seconds_total")?, 0.0);
    client.pipeline((0..200).map(|key| ["SET".into(), key.to_string(), noise(5000, key)]))?;
    assert!(metric(&port, "write_stall_seconds_total")? > 0.0);
    assert!(!ask(&port, "GET /metrics")?.1.to_lowercase().contains("secret"));
    Ok(())
}

#[test]
fn metrics_agree_with_info() -> Result<()> {
    let (server, port) = start(&[])?;
    let mut client = server.client()?;
    for line in ["SET a 1", "DEBUG EVICT", "GET a", "GET a", "GET a", "GET b", "GET c", "LLEN a"] {
        client.run(line)?;
    }
    for (name, field) in [
        ("connections_total", "total_connections_received"),
        ("error_replies_total", "total_error_replies"),
        ("keyspace_hits_total", "keyspace_hits"),
        ("keyspace_misses_total", "keyspace_misses"),
        ("memory_max_bytes", "maxmemory"),
        ("journaled_bytes_total", "journal_position"),
    ] {
        let shown: f64 = client.info("default", field)?.parse()?;
        assert!(shown > 0.0, "{field}");
        assert_eq!(metric(&port, name)?, shown, "{name}");
    }
    Ok(())
}

#[test]
fn health_tells_of_a_stuck_server_and_nothing_else_is_served() -> Result<()> {
    let (server, port) = start(&[("busy-reply-threshold", "10")])?;
    assert_eq!(ask(&port, "GET /health")?, (200, "ok\n".into()));
    assert_eq!(ask(&port, "HEAD /health?probe=1")?, (200, String::new()));
    assert_eq!(ask(&port, "POST /metrics")?.0, 405);
    assert_eq!(ask(&port, "GET /../thermocline/FORMAT")?.0, 404);

    let mut runaway = server.client()?;
    runaway.send(&["EVAL", "while true do end", "0"]);
    runaway.flush()?;
    wait_for("ill health", || {
        Ok((ask(&port, "GET /health")? == (503, "busy\n".into())).then_some(()))
    })?;
    server.client()?.run_ok("SCRIPT KILL")?;
    assert!(runaway.read()?.is_error());
    assert_eq!(ask(&port, "GET /health")?.0, 200);
    Ok(())
}

#[test]
fn the_status_page_draws_live_charts_in_a_browser() -> Result<()> {
    let folder = Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/browser"));
    let node = folder.join("node_modules/.bin/node");
    if skip_unless(installed_at(node.clone()))? || skip_unless(on_path("chromium"))? {
        return Ok(());
    }
    let (server, port) = start(&[("cluster-enabled", "yes")])?;
    let mut client = server.client()?;
    fill(&mut client, "MSET", (0..100).map(|it| [format!("{{secret}}{it}"), "secret".into()]))?;
    let mut browser = Command::new(node);
    browser
        .arg(folder.join("status.mjs"))
        .arg(on_path("chromium")?)
        .arg(format!("http://127.0.0.1:{}/", port.number));
    let watcher = thread::spawn(move || browser.output());
    while !watcher.is_finished() {
        client.run_ok("DEBUG EVICT")?;
        (0..50).try_for_each(|it| client.run(&format!("GET {{secret}}{}", it % 10)).map(drop))?;
        thread::sleep(std::time::Duration::from_millis(50));
    }
    let output = watcher.join().unwrap()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

#[test]
fn a_json_log_has_one_object_on_each_line() -> Result<()> {
    let mut server = Server::start(Program::Thermocline, &[("log-format", "json")])?;
    let mut client = server.client()?;
    client.call(&["EVAL", "redis.log(redis.LOG_WARNING, ARGV[1])", "0", "a \"b\"\n{c"])?;
    let log = server.log()?;
    let fields = "local it = cjson.decode(ARGV[1]) return {it.timestamp, it.level, it.message}";
    for line in log.lines() {
        assert_eq!(client.call(&["EVAL", fields, "0", line])?.items()?.len(), 3, "{line}");
    }
    let path = format!(r#""path":"{}/thermocline""#, server.dir().display());
    assert!(log.contains(&path) && !log.contains(r#""opened_ms":""#), "{log}");
    assert!(log.contains("Ready to accept") && log.contains("{c"), "{log}");
    server.stop()
}

#[test]
fn a_flush_is_logged_once_with_who_asked_for_it() -> Result<()> {
    let server = Server::start(Program::Thermocline, &[("log-format", "json")])?;
    let mut client = server.client()?;
    for line in ["ACL SETUSER ann on nopass +@all ~*", "AUTH ann any", "SELECT 2", "MSET a 1 b 2"] {
        client.run_ok(line)?;
    }
    // The cold row makes the script start again after its flush.
    for line in ["FLUSHDB", "SELECT 3", "SET cold 1", "DEBUG EVICT", "SELECT 2"] {
        client.run_ok(line)?;
    }
    let script = "redis.call('FLUSHDB') redis.call('SELECT', 3) return redis.call('GET', 'cold')";
    client.call(&["EVAL", script, "0"])?;
    client.run_ok("FLUSHALL")?;
    assert!(client.run("FLUSHALL NOW")?.is_error());
    let log = server.log()?;
    let lines: Vec<_> = log.lines().filter(|line| line.contains("FLUSH")).collect();
    let expected = [r#""db":2,"keys":2,"#, r#""db":2,"keys":0,"#, r#"client","keys":1,"#];
    assert_eq!(lines.len(), expected.len(), "{log}");
    for (line, figures) in lines.iter().zip(expected) {
        assert!(line.contains(figures) && line.contains(r#""user":"ann""#), "{line}");
        assert!(line.contains(r#""peer":"127.0.0.1:"#), "{line}");
    }
    Ok(())
}
