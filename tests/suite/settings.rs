//! CONFIG and INFO.

use anyhow::Result;
use thermocline_tests::peers::skip_without;
use thermocline_tests::process::wait_for;
use thermocline_tests::{Client, Program, Server};

use crate::support::{NO_FSYNC, expect, fill, on_both};

fn setting(client: &mut Client, name: &str) -> Result<String> {
    Ok(client.call(&["CONFIG", "GET", name])?.pairs()?[0].1.text()?.into())
}

#[test]
fn config_get_takes_patterns() -> Result<()> {
    on_both(|server| {
        let mut client = server.client()?;
        assert_eq!(setting(&mut client, "port")?, server.port().to_string());
        assert_eq!(setting(&mut client, "DataBases")?, "16");
        let reply = client.run("CONFIG GET zset-max-listpack-* port p?rt no-such-setting")?;
        let mut names =
            reply.pairs()?.into_iter().map(|(name, _)| name.text()).collect::<Result<Vec<_>>>()?;
        names.sort_unstable();
        assert_eq!(names, ["port", "zset-max-listpack-entries", "zset-max-listpack-value"]);
        client.run("HELLO 3")?;
        expect(&mut client, "CONFIG GET databases", r#"map[("databases", "16")]"#)
    })
}

#[test]
fn config_set_changes_everything_or_nothing() -> Result<()> {
    on_both(|server| {
        let mut client = server.client()?;
        client.run_ok("CONFIG SET MaxMemory 100mb appendfsync NO")?;
        for refused in ["appendfsync sometimes", "databases 4", "no-such-setting 1", "loglevel"] {
            let reply = client.run(&format!("CONFIG SET maxmemory 200mb {refused}"))?;
            assert!(reply.is_error(), "{refused} => {reply}");
        }
        let mut other = server.client()?;
        assert_eq!(setting(&mut other, "maxmemory")?, "104857600");
        assert_eq!(setting(&mut other, "appendfsync")?, "no");
        Ok(())
    })
}

#[test]
fn defaults_are_safe() -> Result<()> {
    let server = Server::start(Program::Thermocline, &[])?;
    let mut client = server.client()?;
    assert_eq!(setting(&mut client, "appendfsync")?, "always");
    assert_eq!(setting(&mut client, "bind")?, "127.0.0.1 -::1");
    assert!(client.run("CONFIG SET maxmemory 1mb")?.is_error());
    Ok(())
}

#[test]
fn maxmemory_changes_on_a_running_server() -> Result<()> {
    let server = Server::start(Program::Thermocline, &[("maxmemory", "512mb"), NO_FSYNC[0]])?;
    let (mut client, value) = (server.client()?, "v".repeat(20_000));
    let wait_for_hot = |client: &mut Client, wanted: fn(u64) -> bool| {
        wait_for("the hot tier's size", || {
            client.pipeline((0..5000).map(|it| ["STRLEN".into(), it.to_string()]))?;
            Ok(wanted(client.info("tiers", "hot_bytes")?.parse::<u64>()? >> 20).then_some(()))
        })
    };
    fill(&mut client, "MSET", (0..5000).map(|it| [it.to_string(), value.clone()]))?;
    wait_for_hot(&mut client, |megabytes| megabytes > 90)?;
    client.run_ok("CONFIG SET maxmemory 64mb")?;
    wait_for_hot(&mut client, |megabytes| megabytes < 40)?;
    client.run_ok("CONFIG SET maxmemory 512mb")?;
    wait_for_hot(&mut client, |megabytes| megabytes > 90)?;
    expect(&mut client, "DBSIZE", "5000")
}

#[test]
fn databases_sets_how_many_there_are() -> Result<()> {
    let server = Server::start(Program::Thermocline, &[("databases", "2")])?;
    let mut client = server.client()?;
    client.run_ok("SELECT 1")?;
    expect(&mut client, "SELECT 2", "-ERR DB index is out of range")
}

/// The other tests rely on these settings and on DEBUG EVICT to reach the paths they aim at.
#[test]
fn info_shows_the_tiers_at_work() -> Result<()> {
    let server = Server::start(Program::Thermocline, &[])?;
    let mut client = server.client()?;
    let mut observer = server.client()?;
    let mut tiers = |field| -> Result<u64> { Ok(observer.info("tiers", field)?.parse()?) };
    let fields = || (0..100).map(|number| [format!("f{number}"), "v".repeat(50)]);

    fill(&mut client, "MSET", fields())?;
    assert!(tiers("hot_bytes")? + tiers("dirty_bytes")? >= 5000);
    let checkpoints = tiers("cuts")?;
    client.run_ok("DEBUG EVICT")?;
    assert_eq!((tiers("hot_bytes")?, tiers("dirty_bytes")?), (0, 0));
    assert!(tiers("cuts")? >= checkpoints.max(1));

    let (hits, misses) = (tiers("hot_hits")?, tiers("hot_misses")?);
    expect(&mut client, "STRLEN f1", "50")?;
    assert_eq!(tiers("hot_hits")?, hits, "a cold read is a hit as well");
    assert!(tiers("hot_misses")? > misses, "a cold read is not a miss");
    let (hits, misses) = (tiers("hot_hits")?, tiers("hot_misses")?);
    expect(&mut client, "STRLEN f1", "50")?;
    assert!(tiers("hot_hits")? > hits, "a second read is not a hit");
    assert_eq!((tiers("hot_misses")?, tiers("long_commands")?), (misses, 0));

    client.run_ok("CONFIG SET inline-work-limit 1 max-dirty-size 4kb")?;
    client.run_ok("CONFIG SET hash-max-listpack-entries 0")?;
    let checkpoints = tiers("cuts")?;
    for number in 0..20 {
        fill(&mut client, &format!("HSET hash:{number}"), fields())?;
    }
    assert!(tiers("cuts")? > checkpoints + 2, "max-dirty-size has no effect");
    assert_eq!(client.run("HKEYS hash:0")?.items()?.len(), 100);
    assert!(tiers("long_commands")? > 0, "inline-work-limit has no effect");
    Ok(())
}

/// Redis is the list: whatever it shows must be known here, and be set or refused in the same way.
#[test]
fn every_setting_of_redis_is_known() -> Result<()> {
    if skip_without(Program::Redis)? {
        return Ok(());
    }
    let other_default = "port dir bind maxmemory io-threads appendfsync appendonly maxclients \
        repl-backlog-size cluster-node-timeout";
    let start_up_only = "port tls-port bind cluster-announce-ip cluster-announce-hostname \
        cluster-announce-port cluster-announce-tls-port";
    let other_range =
        "maxmemory maxclients proto-max-bulk-len client-query-buffer-limit cluster-node-timeout";
    let is_in = |list: &str, name: &str| list.split(' ').any(|listed| listed == name);

    let redis = Server::start(Program::Redis, &[("enable-debug-command", "no")])?;
    let servers = [redis, Server::start(Program::Thermocline, &[])?];
    let (mut redis, mut ours) = (servers[0].client()?, servers[1].client()?);
    let mut differences = Vec::new();
    for (name, default) in redis.run("CONFIG GET *")?.pairs()? {
        let (name, default) = (name.text()?, default.text()?);
        let mut lines = Vec::new();
        if !is_in(other_default, name) {
            lines.push(vec!["CONFIG", "GET", name]);
        }
        if !is_in(start_up_only, name) {
            lines.push(vec!["CONFIG", "SET", name, default]);
            if default.parse::<i64>().is_ok() && !is_in(other_range, name) {
                lines.push(vec!["CONFIG", "SET", name, "-3000000000"]);
            }
        }
        for line in &lines {
            let (expected, actual) = (redis.call(line)?, ours.call(line)?);
            if actual != expected {
                differences.push(format!("{line:?} => {actual}, not {expected}"));
            }
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
    Ok(())
}

#[test]
fn no_client_chooses_a_path_that_is_written() -> Result<()> {
    let server = Server::start(Program::Thermocline, &[("enable-protected-configs", "yes")])?;
    let mut client = server.client()?;
    for name in ["dir", "dbfilename", "logfile", "pidfile", "unixsocket", "include"] {
        assert!(client.call(&["CONFIG", "SET", name, "x"])?.is_error(), "{name}");
    }
    Ok(())
}
