//! The tools that ask a running server: `usage`, `preflight` and `ping`.

use std::process::Command;
use std::thread;

use anyhow::{Context, Result};
use thermocline_tests::identity::Identity;
use thermocline_tests::peers::{binary, skip_without};
use thermocline_tests::process::Port;
use thermocline_tests::{Program, Server};

use super::{figure, read};
use crate::support::{NO_FSYNC, expect, fill, noise};

/// Whether a tool succeeded, and all that it printed.
fn run(tool: &str, port: u16, args: &[&str], password: &str) -> Result<(bool, String)> {
    let mut command = Command::new(binary(Program::Thermocline)?);
    command.args([tool, &format!("127.0.0.1:{port}")]).args(args).env("REDISCLI_AUTH", password);
    let output = command.output()?;
    Ok((output.status.success(), String::from_utf8([output.stdout, output.stderr].concat())?))
}

/// The columns of the line that ends in `name`.
fn columns<'r>(report: &'r str, name: &str) -> Result<Vec<&'r str>> {
    let line = report.lines().find_map(|line| line.strip_suffix(&format!("  {name}")));
    Ok(line.with_context(|| format!("no {name} in:\n{report}"))?.split_whitespace().collect())
}

fn kilobytes(size: &str) -> Result<f64> {
    Ok(size.strip_suffix('K').with_context(|| format!("{size} is not in kilobytes"))?.parse()?)
}

#[test]
fn usage_adds_up_disk_memory_and_traffic_by_prefix() -> Result<()> {
    let server = Server::start(Program::Thermocline, NO_FSYNC)?;
    let (mut client, port) = (server.client()?, server.port());
    fill(&mut client, "MSET", (0..3000).map(|id| [format!("user:{id}"), noise(200, id)]))?;
    fill(&mut client, "MSET", (0..10).map(|id| [format!("rate:ip:{id}"), "1".into()]))?;
    client.run_ok("MSET plain 1 \"a\\n\\x1b[2J:b\" 1")?;
    client.run_ok("SELECT 2")?;
    fill(&mut client, "RPUSH queue:mail", (0..2000).map(|id| [noise(100, id)]))?;
    client.run_ok("DEBUG EVICT")?;
    expect(&mut client, "PRELOAD queue:mail", "1")?;
    client.run_ok("SELECT 0")?;
    read(&mut client, "rate:ip", 0..10)?;
    let hot_tier = |it: &mut _| anyhow::Ok((figure(it, "hot_misses")?, figure(it, "hot_bytes")?));
    let before = hot_tier(&mut client)?;

    let tool = thread::spawn(move || run("usage", port, &["--seconds", "1"], ""));
    while !tool.is_finished() {
        read(&mut client, "rate:ip", 0..10)?;
    }
    let (is_ok, report) = tool.join().unwrap()?;
    assert!(is_ok, "{report}");
    assert_eq!(hot_tier(&mut client)?, before);
    let (users, queues) = (columns(&report, "user:*")?, columns(&report, "queue:*")?);
    assert_eq!((users[0], users[2], users[3]), ("3000", "0B", "0"), "{report}");
    assert!((400.0..750.0).contains(&kilobytes(users[1])?), "{report}");
    assert!((190.0..260.0).contains(&kilobytes(queues[2])?), "{report}");
    assert_eq!(columns(&report, "rate:*")?[5], "100.0%", "{report}");
    assert_eq!(columns(&report, "queue:mail")?[2..], ["2", "list"], "{report}");
    assert_eq!(columns(&report, "(all)")?[0], "3013");
    assert!(report.contains(r"a\n\u{1b}[2J:*") && report.contains("(no prefix)"), "{report}");

    let (_, report) = run("usage", port, &["--seconds", "0", "--depth", "2", "--top", "3"], "")?;
    assert_eq!((columns(&report, "rate:ip:*")?[0], columns(&report, "(others)")?[0]), ("10", "2"));
    assert!(run("usage", port, &["--top", "many"], "")?.1.contains("--top takes a whole number"));
    Ok(())
}

#[test]
fn the_tools_log_in_and_speak_tls() -> Result<()> {
    let (identity, tls) = (Identity::new()?, Port::reserve()?);
    let [authority, certificate, key] =
        ["ca.crt", "leaf.crt", "leaf.key"].map(|it| identity.path(it));
    let settings = [
        ("requirepass", "hunter2"),
        ("tls-port", &tls.number.to_string()),
        ("tls-cert-file", &certificate),
        ("tls-key-file", &key),
        ("tls-auth-clients", "no"),
    ];
    let mut server = Server::start(Program::Thermocline, &settings)?;
    let (port, quick) = (server.port(), ["--seconds", "0"]);
    assert_eq!(run("ping", port, &[], "")?, (true, "ready\n".into()));
    assert!(run("usage", port, &quick, "")?.1.contains("put it in $REDISCLI_AUTH"));
    let (is_ok, refusal) = run("usage", port, &quick, "guess")?;
    assert!(!is_ok && refusal.contains("WRONGPASS") && !refusal.contains("guess"), "{refusal}");
    let options =
        [&quick[..], &["--user", "default", "--tls", "--tls-ca-cert-file", &authority]].concat();
    let (is_ok, report) = run("usage", tls.number, &options, "hunter2")?;
    assert!(is_ok && columns(&report, "(all)")?[0] == "0", "{report}");
    assert!(run("preflight", port, &[], "hunter2")?.1.contains("this is a Thermocline server"));
    server.stop()?;
    let (is_ok, refusal) = run("ping", port, &[], "")?;
    assert!(!is_ok && refusal.contains("cannot connect to 127.0.0.1:"), "{refusal}");
    Ok(())
}

#[test]
fn preflight_passes_a_plain_server_and_plans_for_its_data() -> Result<()> {
    for program in [Program::Redis, Program::Valkey] {
        if skip_without(program)? {
            continue;
        }
        let old = Server::start(program, &[])?;
        let mut client = old.client()?;
        client.run_ok("SELECT 5")?;
        fill(&mut client, "MSET", (0..3000).map(|id| [format!("user:{id}"), noise(200, id)]))?;
        let digest = client.run("DEBUG DIGEST")?;
        // The second run sees the commands of the first.
        run("preflight", old.port(), &[], "")?;
        let (is_ok, report) = run("preflight", old.port(), &[], "")?;
        assert!(is_ok && report.starts_with(&format!("{program:?} ")), "{report}");
        assert!(
            report.contains("with 3000 keys") && report.contains("maxmemory 128mb"),
            "{report}"
        );
        assert!(!report.contains("in its file") && !report.contains("Not checked"), "{report}");
        let data = report.split("about ").nth(1).and_then(|rest| rest.split(',').next());
        assert!((450.0..650.0).contains(&kilobytes(data.context("no plan")?)?), "{report}");
        assert_eq!(client.run("DEBUG DIGEST")?, digest);
    }
    Ok(())
}

#[test]
fn preflight_names_what_will_not_carry_over() -> Result<()> {
    if skip_without(Program::Redis)? {
        return Ok(());
    }
    let settings = [("maxmemory-policy", "allkeys-lfu"), ("hz", "50"), ("masterauth", "hunter2")];
    let old = Server::start(Program::Redis, &settings)?;
    let mut client = old.client()?;
    expect(&mut client, "VADD vectors VALUES 2 1 1 first", "1")?;
    let (is_ok, report) = run("preflight", old.port(), &[], "")?;
    for line in [
        "The command VADD is missing (calls: 1)",
        "The type vectorset is missing (keys: 1, such as vectors)",
        "The module vectorset is missing",
        "The setting maxmemory-policy: keys are evicted only at maxdisk",
        "These settings have no effect: enable-debug-command, hz",
        "things in the way of a move: 2",
    ] {
        assert!(!is_ok && report.contains(line), "no {line:?} in:\n{report}");
    }
    assert!(!report.contains("hunter2"), "{report}");

    // A managed service hides its settings.
    client.run_ok("ACL SETUSER default -config -memory")?;
    let (_, report) = run("preflight", old.port(), &[], "")?;
    assert!(
        report.contains("Not checked:\n  Settings: NOPERM") && report.contains("To plan"),
        "{report}"
    );
    Ok(())
}
