//! Volumes that really fill up.

use std::fs::{self, File};
use std::io::Write;
use std::{env, thread};

use anyhow::{Context, Result, anyhow, ensure};
use thermocline_tests::process::wait_for;
use thermocline_tests::{Program, Reply, Server};

use super::*;
use crate::long_names;
use crate::sample::{read_files, write_files};
use crate::support::{expect, fill, skip_without_namespaces, unshare};

const FULL: &str = "-OOM command not allowed when the disk is full.";
const VALUE_BYTES: usize = 16_000;

/// Runs the calling test again, in a namespace where `$TMPDIR` is a volume of that size. The
/// servers' logs are on it too.
fn on_volume(megabytes: u64, test: impl FnOnce() -> Result<()>) -> Result<()> {
    const INSIDE: &str = "THERMOCLINE_ON_VOLUME";
    if env::var_os(INSIDE).is_some() {
        return test();
    }
    if skip_without_namespaces()? {
        return Ok(());
    }
    let (folder, thread) = (tempfile::tempdir()?, thread::current());
    let script = format!(r#"mount -t tmpfs -o size={megabytes}m none "$TMPDIR" && exec "$@""#);
    let mut command = unshare();
    command.args(["sh", "-c", &script, "sh"]).arg(env::current_exe()?);
    command.args(["--exact", thread.name().context("the test has no name")?]);
    let output = command.env("TMPDIR", folder.path()).env(INSIDE, "1").output()?;
    let report = String::from_utf8_lossy(&output.stdout);
    ensure!(report.contains("1 passed"), "{report}{}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

#[test]
fn a_full_volume_refuses_growth_and_recovers_through_deletions() -> Result<()> {
    on_volume(400, || {
        let mut server = Server::start(Program::Thermocline, &[])?;
        let mut client = server.client()?;
        let (end, refusal) = fill_up(&mut client, 0, VALUE_BYTES, 500 << 20)?;
        assert_eq!(refusal, FULL);
        assert!(end * VALUE_BYTES as u64 > 280 << 20, "only {end} keys fit");
        delete(&mut client, 0..10)?;
        let many = Vec::from_iter([b"MGET".to_vec()].into_iter().chain((10..300).map(key)));
        assert_eq!(client.call(&many)?.items()?[289], Reply::bulk(value(VALUE_BYTES, 299)));

        server.kill_and_restart()?;
        server.restart()?;
        let mut client = server.client()?;
        expect_values(&mut client, 10..end, VALUE_BYTES)?;
        fill_up(&mut client, end, VALUE_BYTES, 20 << 20)?;
        delete(&mut client, 10..end / 5)?;
        wait_for_writes(&mut client).with_context(|| server.log_tail())?;

        fill_up(&mut client, 2 * end, VALUE_BYTES, 200 << 20)?;
        client.run_ok("FLUSHALL")?;
        wait_for("the space", || Ok((directory_bytes(server.dir())? < 20 << 20).then_some(())))?;
        wait_for_writes(&mut client)
    })
}

#[test]
fn what_is_too_large_for_the_volume_is_refused_whole() -> Result<()> {
    on_volume(100, || {
        let server = Server::start(Program::Thermocline, &[])?;
        let (mut client, large) = (server.client()?, value(40 << 20, 1));
        assert_eq!(client.call(&[&b"SET"[..], b"first", &large])?.to_string(), "+OK");
        let copy = "COPY first second";
        expect(&mut client, copy, "1")?;
        let third = client.call(&[&b"SET"[..], b"third", &large])?;
        assert_eq!(third.to_string(), FULL);
        expect(&mut client, "DEL second", "1")?;
        wait_for_writes(&mut client)?;
        let script = r#"EVAL "for i = 1, 900 do redis.call('SET', i, ARGV[1]:rep(3e4)) end" 0 x"#;
        expect(&mut client, script, FULL)?;
        expect(&mut client, "EXISTS first second third 1", "1")?;
        assert!(client.run("GETRANGE first 0 999")? == Reply::bulk(&large[..1000]));
        Ok(())
    })
}

#[test]
fn a_stalled_request_takes_no_room_from_other_writers() -> Result<()> {
    on_volume(100, || {
        let server = Server::start(Program::Thermocline, &[("maxmemory", "64mb")])?;
        let (mut client, mut stalled) = (server.client()?, server.client()?);
        set(&mut client, 0..4000, VALUE_BYTES, &[])?;
        stalled.send_raw(b"*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$100000000\r\n");
        stalled.send_raw(&value(6 << 20, 0));
        stalled.flush()?;
        let (end, _) = fill_up(&mut client, 4000, VALUE_BYTES, 50 << 20)?;
        assert!(end * VALUE_BYTES as u64 > 77 << 20, "only {end} keys fit");
        Ok(())
    })
}

#[test]
fn a_cache_evicts_where_its_volume_ends() -> Result<()> {
    on_volume(40, || {
        for cap in ["1gb", "0"] {
            let settings = [("maxdisk", cap), ("maxmemory-policy", "allkeys-random")];
            let server = Server::start(Program::Thermocline, &settings)?;
            let replies = set(&mut server.client()?, 0..4000, VALUE_BYTES, &[])?;
            assert_eq!(replies.iter().find(|it| it.is_error()), None, "{}", server.log_tail());
            let limits = "set by the volume (allkeys-random); appendfsync always";
            assert!(
                server.log()?.contains("eviction begins at 22.") && server.log()?.contains(limits)
            );
        }
        Ok(())
    })
}

#[test]
fn a_volume_that_another_program_fills_stops_writes_only_for_that_long() -> Result<()> {
    on_volume(100, || {
        let mut server = Server::start(Program::Thermocline, &[])?;
        let mut client = server.client()?;
        fill(&mut client, "RPUSH queue", (0..100_000).map(|it| [it.to_string()]))?;
        set(&mut client, 0..500, VALUE_BYTES, &[])?;

        let hog = env::temp_dir().join("hog");
        let mut file = File::create(&hog)?;
        let mut take_all = || while file.write_all(&[1; 4096]).is_ok() {};
        wait_for("a refusal", || {
            take_all();
            Ok((client.run("SET probe 1")?.to_string() == FULL).then_some(()))
        })?;
        // Deletions go on until the journal's own space is used up.
        let (mut popped, mut is_refused) = (0, false);
        while popped < 99_000 && !is_refused {
            let replies = client.pipeline([["LPOP", "queue"]; 50])?;
            popped += replies.iter().filter(|reply| !reply.is_error()).count();
            is_refused = replies.iter().any(|reply| reply.to_string() == FULL);
            take_all();
        }
        // Long enough for the idle server to try a flush.
        for _ in 0..50 {
            take_all();
            expect_values(&mut client, 0..10, VALUE_BYTES)?;
            thread::sleep(std::time::Duration::from_millis(100));
        }

        drop(file);
        fs::remove_file(hog)?;
        wait_for_writes(&mut client)?;
        assert!(!set(&mut client, 500..1500, VALUE_BYTES, &[])?.iter().any(Reply::is_error));
        server.kill_and_restart()?;
        let mut client = server.client()?;
        expect(&mut client, "LLEN queue", &(100_000 - popped).to_string())?;
        expect_values(&mut client, 0..1500, VALUE_BYTES)
    })
}

#[test]
fn nightly_backups_are_refused_before_they_fill_the_volume() -> Result<()> {
    on_volume(150, || {
        let mut server = Server::start(Program::Thermocline, &[])?;
        let mut refusal = None;
        for night in 0..8 {
            // Each day replaces all the data, so that the last backup shares nothing any more.
            server.client()?.run_ok("FLUSHALL")?;
            let replies = set(&mut server.client()?, 0..1500, VALUE_BYTES, &[])?;
            assert_eq!(replies.iter().find(|reply| reply.is_error()), None, "night {night}");
            server.restart()?;
            let reply = server.client()?.run(&format!("BACKUP night-{night}"))?;
            if reply.is_error() {
                refusal = Some((night, reply.to_string()));
                break;
            }
        }
        let (night, refusal) = refusal.context("no backup was refused")?;
        assert!(night > 0 && refusal.contains("could fill the data's volume"), "{refusal}");
        assert_eq!(fs::read_dir(server.dir().join("backups"))?.count(), night);
        assert!(server.client()?.run("BACKUP urgent FORCE")?.text()?.ends_with("urgent"));
        Ok(())
    })
}

#[test]
fn an_upgrade_that_lacks_space_is_refused_and_loses_nothing() -> Result<()> {
    on_volume(64, || {
        let mut server = Server::start(Program::Thermocline, &[])?;
        server.kill()?;
        let files = read_files(&long_names::fixture("killed"))?;
        let hog = env::temp_dir().join("hog");
        // With too little space, RocksDB fails to open before the upgrade can be refused.
        for free in (1..40).map(|step| step * (16 << 10)) {
            write_files(server.dir(), &files)?;
            let mut file = File::create(&hog)?;
            while file.write_all(&[1; 64 << 10]).is_ok() {}
            file.set_len(file.metadata()?.len() - free)?;
            ensure!(server.start_again().is_err(), "it has started in {free} bytes");
            file.set_len(0)?;
            if server.log()?.contains("upgrading its long names needs 1 MB of free disk space") {
                assert_eq!(fs::read_to_string(server.dir().join("thermocline/FORMAT"))?, "1\n");
                server.start_again()?;
                return long_names::verify_killed(&server);
            }
        }
        Err(anyhow!("no upgrade was refused. {}", server.log_tail()))
    })
}
