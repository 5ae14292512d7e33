//! `SAVE`, `BGSAVE`, `LASTSAVE` and `SHUTDOWN SAVE`.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use anyhow::Result;
use thermocline_tests::peers::skip_without;
use thermocline_tests::process::wait_for;
use thermocline_tests::{Program, Reply, Server};

use super::{check_rdb, started_on, wait_for_save};
use crate::dumps::run_all;
use crate::support::{NO_FSYNC, expect, files_under, fill, on_both};

#[test]
fn replies_and_figures_are_those_of_redis() -> Result<()> {
    on_both(|server| {
        let (mut client, dump) = (server.client()?, server.dir().join("dump.rdb"));
        let started = client.run("LASTSAVE")?.integer()?;
        client.run_ok("MSET a 1 b 2")?;
        expect(&mut client, "GET a", r#""1""#)?;
        for (field, value) in [
            ("rdb_changes_since_last_save", "2"),
            ("rdb_last_save_time", &started.to_string()),
            ("rdb_last_bgsave_time_sec", "-1"),
            ("rdb_current_bgsave_time_sec", "-1"),
            ("rdb_saves", "0"),
        ] {
            assert_eq!(client.info("persistence", field)?, value, "{field}");
        }
        wait_for("the next second", || {
            let time = client.run("TIME")?;
            let (now, micros): (i64, i64) =
                (time.items()?[0].text()?.parse()?, time.items()?[1].text()?.parse()?);
            // Redis dates a save by a coarser clock, which lags.
            Ok((now > started && micros > 50_000).then_some(()))
        })?;
        client.run_ok("SAVE")?;
        assert!(client.run("LASTSAVE")?.integer()? > started);
        assert_eq!(client.info("persistence", "rdb_changes_since_last_save")?, "0");
        assert_eq!(client.info("persistence", "rdb_saves")?, "1");

        expect(&mut client, "BGSAVE now", "-ERR syntax error")?;
        client.run_ok("MULTI")?;
        expect(&mut client, "SAVE", "-ERR Command not allowed inside a transaction")?;
        client.run_ok("DISCARD")?;
        fs::remove_file(&dump)?;
        run_all(&mut client, "MULTI\nBGSAVE")?;
        expect(&mut client, "EXEC", "[+Background saving scheduled]")?;
        wait_for("the file", || Ok(dump.exists().then_some(())))?;
        wait_for_save(&mut client)?;
        expect(&mut client, "BGSAVE SCHEDULE", "+Background saving started")?;
        wait_for_save(&mut client)
    })
}

#[test]
fn a_background_save_shows_the_moment_of_the_command_and_promotes_nothing() -> Result<()> {
    if skip_without(Program::Redis)? {
        return Ok(());
    }
    let server = Server::start(Program::Thermocline, NO_FSYNC)?;
    let mut client = server.client()?;
    fill(&mut client, "MSET", (0..20_000).map(|id| [format!("key:{id}"), id.to_string()]))?;
    fill(&mut client, "HSET wide", (0..5000).map(|id| [format!("f{id}"), id.to_string()]))?;
    client.run_ok("DEBUG EVICT")?;
    let hot_bytes = client.info("tiers", "hot_bytes")?;
    client.run_ok("SAVE")?;
    assert_eq!(client.info("tiers", "hot_bytes")?, hot_bytes);

    client.run_ok("SET last hot")?;
    let digest = client.run("DEBUG DIGEST")?;
    let replies = client.pipeline([["BGSAVE"], ["FLUSHALL"]])?;
    assert_eq!(replies, [Reply::simple("Background saving started"), Reply::ok()]);
    wait_for_save(&mut client)?;
    assert_ne!(client.info("persistence", "rdb_changes_since_last_save")?, "0");
    let dump = server.dir().join("dump.rdb");
    check_rdb(&dump)?;
    assert_eq!(started_on(Program::Redis, &[], &dump)?.client()?.run("DEBUG DIGEST")?, digest);
    Ok(())
}

#[test]
fn a_file_has_the_oldest_version_that_holds_the_data() -> Result<()> {
    let server = Server::start(Program::Thermocline, NO_FSYNC)?;
    let mut client = server.client()?;
    for (lines, header) in [
        ("HSET h a 1\nXADD s 1-1 a 1", "REDIS0009"),
        (
            r##"FUNCTION LOAD "#!lua name=l\nredis.register_function('f', function() end)""##,
            "REDIS0010",
        ),
        ("HEXPIRE h 1000 FIELDS 1 a", "REDIS0012"),
        ("HPERSIST h FIELDS 1 a\nFUNCTION FLUSH", "REDIS0009"),
    ] {
        run_all(&mut client, &format!("{lines}\nSAVE"))?;
        assert_eq!(&fs::read(server.dir().join("dump.rdb"))?[..9], header.as_bytes(), "{lines}");
    }
    Ok(())
}

#[test]
fn a_save_that_fails_or_is_killed_keeps_the_last_file() -> Result<()> {
    let mut server = Server::start(Program::Thermocline, &[("dbfilename", "my.rdb")])?;
    let [dump, draft] = ["my.rdb", "my.rdb.thermocline-draft"].map(|name| server.dir().join(name));
    let mut client = server.client()?;
    run_all(&mut client, "SET a 1\nSAVE\nSET b 2")?;
    let saved = fs::read(&dump)?;

    fs::create_dir(&draft)?;
    assert!(client.run("SAVE")?.to_string().starts_with("-ERR cannot write"));
    expect(&mut client, "BGSAVE", "+Background saving started")?;
    crate::support::wait_for_info(&mut client, "rdb_bgsave_in_progress", 0)?;
    assert_eq!(client.info("persistence", "rdb_last_bgsave_status")?, "err");
    assert_eq!(client.info("persistence", "rdb_changes_since_last_save")?, "1");
    fs::remove_dir(&draft)?;

    run_all(&mut client, "SETRANGE long 400000000 end\nBGSAVE")?;
    for line in ["BGSAVE", "SAVE"] {
        expect(&mut client, line, "-ERR Background save already in progress")?;
    }
    wait_for("the draft", || Ok(draft.exists().then_some(())))?;
    server.kill_and_restart()?;
    assert!(!draft.exists());
    assert_eq!(fs::read(&dump)?, saved);

    // The file is still known as the server's own, and stays as private as it was made.
    fs::set_permissions(&dump, fs::Permissions::from_mode(0o600))?;
    run_all(&mut server.client()?, "DEL long\nSAVE")?;
    assert_ne!(fs::read(&dump)?, saved);
    assert_eq!(dump.metadata()?.permissions().mode() & 0o777, 0o600);
    Ok(())
}

#[test]
fn by_default_only_shutdown_save_writes_a_file_and_the_server_never_loads_its_own() -> Result<()> {
    let mut server = Server::start(Program::Thermocline, NO_FSYNC)?;
    let dump = server.dir().join("dump.rdb");
    server.client()?.run_ok("SET a 1")?;
    server.restart()?;
    assert!(files_under(server.dir())?.iter().all(|it| it.parent() != Some(server.dir())));
    assert!(server.client()?.run("SHUTDOWN SAVE").is_err());
    assert!(server.wait()?.success(), "{}", server.log_tail());
    expect(&mut started_on(Program::Thermocline, &[], &dump)?.client()?, "GET a", r#""1""#)?;

    server.start_again()?;
    server.client()?.run_ok("FLUSHALL")?;
    server.restart()?;
    expect(&mut server.client()?, "DBSIZE", "0")
}

#[test]
fn a_save_point_needs_both_its_time_and_its_changes() -> Result<()> {
    on_both(|server| {
        let (mut client, dump) = (server.client()?, server.dir().join("dump.rdb"));
        client.run_ok(r#"CONFIG SET save "3600 1 1 3""#)?;
        expect(&mut client, "CONFIG GET save", r#"["save", "3600 1 1 3"]"#)?;
        client.run_ok("MSET a 1 b 2")?;
        let started = client.run("LASTSAVE")?.integer()?;
        wait_for("the time to pass", || {
            let now: i64 = client.run("TIME")?.items()?[0].text()?.parse()?;
            Ok((now > started + 2).then_some(()))
        })?;
        assert!(!dump.exists());
        client.run_ok("SET c 3")?;
        wait_for("the file", || Ok(dump.exists().then_some(())))?;
        wait_for_save(&mut client)?;
        expect(&mut started_on(Program::Thermocline, &[], &dump)?.client()?, "DBSIZE", "3")
    })
}

#[test]
fn save_points_make_a_shutdown_save_unless_it_is_told_not_to() -> Result<()> {
    // Without a command, the server gets SIGTERM.
    for (points, on_sigterm, command, is_saved) in [
        ("3600 1", "default", Some("SHUTDOWN"), true),
        ("3600 1", "default", Some("SHUTDOWN NOSAVE"), false),
        ("3600 1", "default", None, true),
        ("3600 1", "nosave now", None, false),
        ("", "save", None, true),
        ("", "save", Some("SHUTDOWN"), false),
    ] {
        let settings = [("save", points), ("shutdown-on-sigterm", on_sigterm)];
        let mut server = Server::start(Program::Thermocline, &settings)?;
        server.client()?.run_ok("SET a 1")?;
        if let Some(command) = command {
            assert!(server.client()?.run(command).is_err());
            assert!(server.wait()?.success(), "{}", server.log_tail());
        } else {
            server.stop()?;
        }
        assert_eq!(server.dir().join("dump.rdb").exists(), is_saved, "{settings:?} {command:?}");
    }
    Ok(())
}
