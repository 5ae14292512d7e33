//! `BACKUP`.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI64};
use std::{fs, thread};

use anyhow::Result;
use thermocline_tests::{Program, Reply, Server};

use super::*;
use crate::support::{CONSTANT_CUTS, NO_FSYNC, TINY, expect};

/// Adds the next number to a key of each of several tables, in one transaction.
fn write_step(client: &mut Client, step: i64) -> Result<()> {
    let step = step.to_string();
    let replies = client.pipeline([
        &["MULTI"][..],
        &["INCR", "steps"],
        &["RPUSH", "list", &step],
        &["ZADD", "board", &step, &step],
        &["SET", &step, "1", "EX", "100000"],
        &["EXEC"],
    ])?;
    replies[5].items().map(drop)
}

#[test]
fn a_backup_under_writes_is_whole_and_has_all_that_came_before() -> Result<()> {
    let mut server =
        Server::start(Program::Thermocline, &[TINY, CONSTANT_CUTS, NO_FSYNC].concat())?;
    let (mut client, mut writer) = (server.client()?, server.client()?);
    let (acknowledged, is_done) = (AtomicI64::new(0), AtomicBool::new(false));
    let backups = thread::scope(|threads| {
        threads.spawn(|| {
            while !is_done.load(SeqCst) {
                write_step(&mut writer, acknowledged.load(SeqCst) + 1).unwrap();
                acknowledged.fetch_add(1, SeqCst);
            }
        });
        let backups = (1..=5).map(|number| {
            let before = wait_for("writes", || {
                Ok(Some(acknowledged.load(SeqCst)).filter(|steps| *steps > 300 * number))
            })?;
            Ok((before, client.run(&format!("BACKUP copy-{number}"))?.text()?.to_owned()))
        });
        let backups: Result<Vec<_>> = backups.collect();
        is_done.store(true, SeqCst);
        backups
    })?;
    server.stop()?;
    fs::remove_dir_all(server.dir().join("thermocline"))?;

    for (before, path) in backups {
        let copy = Server::start(Program::Thermocline, &[("dir", &path)])?;
        let mut client = copy.client()?;
        let steps: i64 = client.run("GET steps")?.text()?.parse()?;
        assert!(steps >= before, "{steps} of {before}");
        let numbers = Reply::Array((1..=steps).map(|it| Reply::bulk(it.to_string())).collect());
        assert!(client.run("LRANGE list 0 -1")? == numbers);
        assert!(client.run("ZRANGE board 0 -1")? == numbers);
        expect(&mut client, "DBSIZE", &(steps + 3).to_string())?;
        write_step(&mut client, steps + 1)?;
    }
    Ok(())
}

#[test]
fn a_backup_stays_in_its_folder_and_replaces_nothing() -> Result<()> {
    let server = Server::start(Program::Thermocline, &[("backup-dir", "kept")])?;
    let mut client = server.client()?;
    for name in ["../out", "/tmp/out", ".unfinished", "a/b", "\"\"", "\"a\\nb\""] {
        assert!(client.run(&format!("BACKUP {name}"))?.to_string().contains("name must"), "{name}");
    }
    assert!(client.run("CONFIG SET backup-dir /tmp")?.is_error());
    let path = client.run("BACKUP")?;
    let name = Path::new(path.text()?).strip_prefix(server.dir().join("kept"))?.display();
    let refusal = format!("-ERR A backup named '{name}' exists already");
    expect(&mut client, &format!("BACKUP {name}"), &refusal)?;
    assert_eq!(fs::read_dir(server.dir().join("kept"))?.count(), 1);
    Ok(())
}

#[test]
fn the_subcommands_of_redis_s_backup_make_no_backup() -> Result<()> {
    let server = Server::start(Program::Thermocline, &[])?;
    let mut client = server.client()?;
    for words in ["START", "seal", "Status", "list", "ABORT", "cleanup", "HELP me", "list FORCE"] {
        let refusal = client.run(&format!("BACKUP {words}"))?.to_string();
        assert!(refusal.ends_with("Try BACKUP HELP."), "{words}: {refusal}");
    }
    assert_eq!(client.run("BACKUP help")?.items()?[0], Reply::simple("BACKUP [<name>] [FORCE]"));
    expect(&mut client, "BACKUP one two", "-ERR syntax error")?;
    assert!(!server.dir().join("backups").exists());
    Ok(())
}
