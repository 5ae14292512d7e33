//! `HOTKEYS`, `OBJECT FREQ` and `OBJECT IDLETIME`, on Redis too.

use std::collections::BTreeMap;
use std::process::Command;

use anyhow::{Context, Result};
use thermocline_tests::peers::{redis_tool, skip_without};
use thermocline_tests::process::wait_for;
use thermocline_tests::{Client, Program, Reply};

use crate::support::{expect, on_both};

fn results(client: &mut Client) -> Result<BTreeMap<String, Reply>> {
    let reply = client.run("HOTKEYS GET")?;
    let fields = reply.items()?[0].items()?.as_chunks().0.iter();
    fields.map(|[name, value]| Ok((name.text()?.to_owned(), value.clone()))).collect()
}

#[test]
fn hotkeys_charges_bytes_and_time_to_keys() -> Result<()> {
    on_both(|server| {
        let mut client = server.client()?;
        expect(&mut client, "HOTKEYS GET", "nil")?;
        expect(&mut client, "HOTKEYS STOP", "nil")?;
        client.run_ok("HOTKEYS START METRICS 2 cpu NET COUNT 3")?;
        client.call(&["SET", "wide", &"x".repeat(5000)])?;
        client.pipeline((0..100).map(|_| ["INCR", "busy"]))?;
        client.run_ok("MSET a 1 b 2")?;
        client.call(&["EVAL", "return redis.call('STRLEN', KEYS[1])", "1", "a"])?;
        expect(
            &mut client,
            "HOTKEYS RESET",
            "-ERR hotkey tracking session in progress, stop tracking first",
        )?;
        assert!(client.run("HOTKEYS START METRICS 1 CPU")?.is_error());
        client.run_ok("HOTKEYS STOP")?;
        client.run("GET wide")?;

        let results = results(&mut client)?;
        assert_eq!(results.len(), 12, "{results:?}");
        assert_eq!(results["tracking-active"], Reply::Integer(0));
        assert_eq!(results["selected-slots"].to_string(), "[[0, 16383]]");
        assert_eq!(results["by-net-bytes"].to_string(), r#"["wide", 5037, "busy", 2892, "a", 98]"#);
        assert!(results["by-cpu-time-us"].items()?.contains(&Reply::bulk("busy")));
        client.run_ok("HOTKEYS RESET")?;
        expect(&mut client, "HOTKEYS GET", "nil")?;

        client.run_ok("HOTKEYS START METRICS 1 NET")?;
        client.pipeline([&["MULTI"][..], &["GET", "a"], &["GET", "wide"], &["EXEC"]])?;
        let charged = self::results(&mut client)?.remove("by-net-bytes").context("no keys")?;
        assert_eq!(charged.items()?[0], Reply::bulk("wide"));
        Ok(())
    })
}

#[test]
fn hotkeys_refuses_bad_options_and_ends_after_its_duration() -> Result<()> {
    on_both(|server| {
        let mut client = server.client()?;
        for (options, error) in [
            ("COUNT 5", "METRICS parameter is required"),
            ("METRICS 3 CPU NET CPU", "METRICS count must be > 0 and <= 2"),
            ("METRICS 2 CPU", "METRICS count does not match number of metric types provided"),
            ("METRICS 2 NET NET", "METRICS NET defined more than once!"),
            ("METRICS 1 DISK", "METRICS no valid metrics passed. Supported: CPU|NET"),
            ("METRICS 1 CPU COUNT 65", "COUNT must be between 1 and 64"),
            ("METRICS 1 CPU DURATION 0", "DURATION must be between 1 and 1000000"),
            ("METRICS 1 CPU SAMPLE 0", "SAMPLE ratio must be positive"),
            ("METRICS 1 CPU SLOTS 1 5", "SLOTS parameter cannot be used in non-cluster mode"),
            ("METRICS 1 CPU COUNT", "syntax error"),
        ] {
            expect(&mut client, &format!("HOTKEYS START {options}"), &format!("-ERR {error}"))?;
        }
        client.run_ok("HOTKEYS START METRICS 1 CPU DURATION 1")?;
        wait_for("tracking to end", || {
            Ok((client.info("hotkeys", "hotkeys-tracking-active")? == "0").then_some(()))
        })
    })
}

#[test]
fn redis_cli_finds_the_hottest_key_on_either_tier() -> Result<()> {
    if skip_without(Program::Redis)? {
        return Ok(());
    }
    on_both(|server| {
        let mut client = server.client()?;
        client.run_ok("CONFIG SET maxmemory-policy allkeys-lfu")?;
        client.run_ok("MSET hot 1 cool 1")?;
        client.pipeline((0..1000).map(|_| ["GET", "hot"]))?;
        for line in ["TYPE cool", "EXISTS cool", "TTL cool", "OBJECT ENCODING cool", "DEBUG EVICT"]
        {
            client.run(line)?;
        }
        expect(&mut client, "OBJECT FREQ cool", "5")?;
        assert!((12..30).contains(&client.run("OBJECT FREQ hot")?.integer()?));
        assert!(client.run("OBJECT IDLETIME hot")?.to_string().contains("LFU maxmemory policy is"));
        let mut cli = Command::new(redis_tool("redis-cli")?);
        let output = cli
            .args(["-h", "127.0.0.1", "-p", &server.port().to_string(), "--hotkeys"])
            .output()?;
        let report = String::from_utf8(output.stdout)?;
        let first = report.lines().find(|line| line.starts_with("hot key found"));
        assert!(
            output.status.success() && first.is_some_and(|it| it.ends_with("\"hot\"")),
            "{report}"
        );
        Ok(())
    })
}

#[test]
fn idle_time_grows_until_a_key_is_used() -> Result<()> {
    on_both(|server| {
        let mut client = server.client()?;
        client.run_ok("CONFIG SET maxmemory-policy allkeys-lru")?;
        client.run_ok("MSET used 1 idle 1")?;
        client.run("DEBUG EVICT")?;
        wait_for("the key to be idle", || {
            client.run("GET used")?;
            let used = client.run("OBJECT IDLETIME used")?.integer()?;
            Ok((used == 0 && client.run("OBJECT IDLETIME idle")?.integer()? > 0).then_some(()))
        })
    })
}
