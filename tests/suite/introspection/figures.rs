use std::ops::Range;

use anyhow::{Context, Result};
use thermocline_tests::process::wait_for;
use thermocline_tests::{Client, Program, Server};

use super::{field, send, start};
use crate::support::{CONSTANT_CUTS, NO_FSYNC, expect, fill, noise, on_both, wait_for_info};

/// Each command's calls, rejections and failures, and then the totals.
fn counts(client: &mut Client) -> Result<Vec<String>> {
    let info = client.run("INFO commandstats errorstats stats")?;
    let mut counts = Vec::new();
    for (name, value) in info.text()?.lines().filter_map(|line| line.split_once(':')) {
        if name.starts_with("cmdstat_") {
            let [calls, rejected, failed] =
                ["calls", "rejected_calls", "failed_calls"].map(|name| field(value, name));
            counts.push(format!("{name} {} {} {}", calls?, rejected?, failed?));
        } else if ["errorstat_", "keyspace_", "total_error_", "total_commands_"]
            .iter()
            .any(|prefix| name.starts_with(prefix))
        {
            counts.push(format!("{name} {value}"));
        }
    }
    counts.sort();
    Ok(counts)
}

#[test]
fn each_command_counts_once_however_often_it_is_tried() -> Result<()> {
    #[rustfmt::skip]
    let work = [
        "CONFIG RESETSTAT", "GET a", "GET nothing", "MGET b c nothing", "INCR d", "GETEX a", "LLEN a", "GET",
        "NOTHING", "MULTI", "LPUSH a x", "GET e", "HGETALL h", "EXEC", "SMEMBERS s", "BLPOP q 0.01",
        "EVAL \"for i = 1, 2000 do redis.call('EXISTS', 'f') end\" 0",
        "EVAL \"return redis.call('LLEN', 'g')\" 0",
    ];
    let run = |program, settings, is_cold| -> Result<Vec<String>> {
        let server = Server::start(program, settings)?;
        let mut client = server.client()?;
        for line in ["MSET a 1 b 2 c 3 d 4 e 5 f 6 g 7", "HSET h f v", "SADD s x y z"] {
            client.run(line)?;
        }
        if is_cold {
            client.run_ok("DEBUG EVICT")?;
        }
        send(&mut client, &work)?;
        work.iter().try_for_each(|_| client.read().map(drop))?;
        counts(&mut client)
    };
    let hot = run(Program::Thermocline, &[], false)?;
    assert!(hot.contains(&"cmdstat_get 3 1 0".into()) && hot.contains(&"keyspace_misses 2".into()));
    assert_eq!(run(Program::Thermocline, &[], true)?, hot);
    assert_eq!(run(Program::Thermocline, &[("inline-work-limit", "1")], true)?, hot);
    if !thermocline_tests::peers::skip_without(Program::Redis)? {
        assert_eq!(run(Program::Redis, &[], false)?, hot);
    }
    Ok(())
}

#[test]
fn sections_and_fields_have_redis_s_names() -> Result<()> {
    if thermocline_tests::peers::skip_without(Program::Redis)? {
        return Ok(());
    }
    let names = |program, sections: &str| -> Result<Vec<String>> {
        let server = Server::start(program, &[("appendonly", "yes")])?;
        server.client()?.run_ok("CONFIG RESETSTAT")?;
        let info = server.client()?.run(&format!("INFO {sections}"))?;
        let lines = info.text()?.split("# Tiers").next().unwrap_or_default().lines();
        Ok(lines.map(|line| line.split(':').next().unwrap_or_default().to_owned()).collect())
    };
    for sections in ["", "everything", "CPU commandstats"] {
        let (mut ours, theirs) =
            (names(Program::Thermocline, sections)?, names(Program::Redis, sections)?);
        let own = ["thermocline_version", "data_damaged", "archive_enabled"];
        ours.retain(|name| !theirs.contains(name) && !own.contains(&name.as_str()));
        assert!(ours.is_empty(), "INFO {sections}: {ours:?}");
    }
    Ok(())
}

#[test]
fn traffic_is_counted_to_the_byte_and_reset() -> Result<()> {
    on_both(|server| {
        let mut client = server.client()?;
        let id = client.run("CLIENT ID")?.integer()?;
        client.run_ok("SET brief 1 PX 1")?;
        for line in ["HSET h a 1 b 2 c 3", "HPEXPIRE h 1 FIELDS 2 a b", "HPEXPIRE h 90 FIELDS 1 c"]
        {
            client.run(line)?;
        }
        wait_for_info(&mut client, "expired_subkeys", 3)?;
        wait_for_info(&mut client, "expired_keys", 1)?;
        wait_for("a rate", || {
            Ok((client.info("stats", "instantaneous_ops_per_sec")? != "0").then_some(()))
        })?;
        client.run_ok("CONFIG RESETSTAT")?;
        let info = client.run("INFO stats")?;
        let request = "*2\r\n$4\r\nINFO\r\n$5\r\nstats\r\n".len();
        for line in [
            &format!("total_net_input_bytes:{request}"),
            "total_net_output_bytes:5",
            "total_reads_processed:1",
            "total_writes_processed:1",
            "total_connections_received:0",
            "expired_keys:0",
            "expired_subkeys:0",
        ] {
            assert!(info.text()?.lines().any(|found| found == line), "{line} in {info}");
        }
        assert!(server.client()?.run("CLIENT ID")?.integer()? > id);
        Ok(())
    })
}

#[test]
fn evicted_scripts_are_counted_until_a_reset() -> Result<()> {
    on_both(|server| {
        let mut client = server.client()?;
        client.pipeline((0..503).map(|n| ["EVAL".into(), format!("return {n}"), "0".into()]))?;
        assert_eq!(client.info("stats", "evicted_scripts")?, "3");
        client.run_ok("CONFIG RESETSTAT")?;
        assert_eq!(client.info("stats", "evicted_scripts")?, "0");
        Ok(())
    })
}

#[test]
fn made_up_error_codes_are_few_and_plain() -> Result<()> {
    let server = start()?;
    let mut client = server.client()?;
    let fail = |client: &mut Client, text: &str| {
        client.call(&["EVAL", "return {err = ARGV[1]}", "0", text])
    };
    fail(&mut client, "A:1\r\n#B, x")?;
    assert_eq!(client.info("errorstats", "errorstat_A_1___B_")?, "count=1");
    (0..200).try_for_each(|number| fail(&mut client, &format!("E{number} x")).map(drop))?;
    assert_eq!(client.info("errorstats", "errorstat_OTHER")?, "count=73");
    assert_eq!(client.info("stats", "total_error_replies")?, "201");
    Ok(())
}

#[test]
fn the_run_id_changes_at_each_start() -> Result<()> {
    let mut server = start()?;
    let before = server.client()?.info("server", "run_id")?;
    assert!(before.len() == 40 && before.bytes().all(|byte| byte.is_ascii_hexdigit()));
    server.restart()?;
    assert_ne!(server.client()?.info("server", "run_id")?, before);
    Ok(())
}

#[test]
fn memory_reports_follow_the_data() -> Result<()> {
    let server = start()?;
    let mut client = server.client()?;
    client.call(&["SET", "a", &"x".repeat(20_000)])?;
    let stats = client.run("MEMORY STATS")?;
    let pairs = stats.pairs()?;
    let figure = |name: &str| {
        let found = pairs.iter().find(|(key, _)| key.text().is_ok_and(|key| key == name));
        found.map_or(Ok(-1), |(_, value)| value.integer())
    };
    assert_eq!(figure("keys.count")?, 1);
    assert!((20_000..figure("total.allocated")?).contains(&figure("dataset.bytes")?));
    assert!(client.run("MEMORY DOCTOR")?.text()?.ends_with("Nothing is wrong.\n"));
    assert!(client.run("MEMORY MALLOC-STATS")?.text()?.contains("Allocated:"));
    expect(&mut client, "MEMORY PURGE", "+OK")
}

#[test]
fn a_reset_zeroes_the_totals_of_the_tiers_and_of_saves() -> Result<()> {
    let server = Server::start(Program::Thermocline, &[CONSTANT_CUTS, NO_FSYNC].concat())?;
    let mut client = server.client()?;
    client.pipeline((0..200).map(|key| ["SET".into(), key.to_string(), noise(5000, key)]))?;
    for line in ["SAVE", "DEBUG EVICT", "KEYS *"] {
        client.run(line)?;
    }
    client.pipeline([["INCR", "n"]; 1000])?;
    let before = client.run("INFO")?;
    let after =
        client.pipeline([&["MULTI"][..], &["CONFIG", "RESETSTAT"], &["INFO"], &["EXEC"]])?;
    let totals = "write_stalls write_stall_us cuts hot_hits hot_misses long_commands rdb_saves";
    for line in totals.split(' ').map(|name| format!("\n{name}:0\r")) {
        assert!(!before.text()?.contains(&line), "{line}");
        assert!(after[3].items()?[1].text()?.contains(&line), "{line}");
    }
    Ok(())
}

#[test]
fn the_average_time_to_live_follows_the_keys() -> Result<()> {
    let server = start()?;
    let mut client = server.client()?;
    let wait_for_estimate = |client: &mut Client, db, start: &str, seconds: Range<u64>| {
        wait_for("an estimate", || {
            let line = client.info("keyspace", db)?;
            let ttl: u64 = line.strip_prefix(start).context(line.clone())?.parse()?;
            Ok(seconds.contains(&(ttl / 1000)).then_some(()))
        })
    };
    // One key among many has a deadline, and so has a field, which does not count.
    client.run_ok("SELECT 1")?;
    fill(&mut client, "MSET", (0..5000).map(|key| [key.to_string(), "1".into()]))?;
    for line in ["EXPIRE 7 50000", "HSET h f 1", "HEXPIRE h 900000 FIELDS 1 f", "DEBUG EVICT"] {
        client.run(line)?;
    }
    wait_for_estimate(&mut client, "db1", "keys=5001,expires=1,avg_ttl=", 49_000..50_001)?;

    server.client()?.pipeline((0..1500).map(|key| {
        let seconds = 10_000 + key % 2 * 20_000;
        ["SETEX".into(), key.to_string(), seconds.to_string(), "1".into()]
    }))?;
    wait_for_estimate(&mut client, "db0", "keys=1500,expires=1500,avg_ttl=", 18_000..22_000)?;
    client.run("PERSIST 7")?;
    assert_eq!(client.info("keyspace", "db1")?, "keys=5001,expires=0,avg_ttl=0");
    Ok(())
}

#[test]
fn waits_and_buffers_of_clients_are_counted() -> Result<()> {
    on_both(|server| {
        let (mut client, mut timed, mut patient) =
            (server.client()?, server.client()?, server.client()?);
        send(&mut timed, &["BLPOP q 1000"])?;
        send(&mut patient, &["BLPOP q 0", &format!("ECHO {}", noise(200_000, 0))])?;
        wait_for_info(&mut client, "blocked_clients", 2)?;
        assert_eq!(client.info("clients", "clients_in_timeout_table")?, "1");
        wait_for("the buffer", || {
            let peak: u64 = client.info("clients", "client_recent_max_input_buffer")?.parse()?;
            Ok((peak >= 200_000).then_some(()))
        })
    })
}
