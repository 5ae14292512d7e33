//! Restoring one server's past.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use thermocline_tests::process::wait_for;
use thermocline_tests::{Program, Server};

use super::{
    Archive, Moment, archived, data_of, digest, info, now, run_all, wait_for_the_present, write,
};
use crate::support::{CONSTANT_CUTS, NO_FSYNC, TINY, expect, fill, noise};

/// Each transaction keeps `count` equal to the lengths of three collections.
fn keep_writing(server: &Server, writer: u64, is_over: &AtomicBool) -> Result<()> {
    const SCRIPT: &str = "local n = redis.call('INCR', 'count') redis.call('RPUSH', 'list', n) \
        redis.call('ZADD', 'board', n, n) redis.call('HSET', 'hash', n, ARGV[1]) \
        redis.call('SET', 'key:' .. n % 50, ARGV[1], 'EX', 100000) redis.call('APPEND', 'log', n)";
    let mut client = server.client()?;
    for round in (0..).take_while(|_| !is_over.load(Relaxed)) {
        // The server is killed under this.
        let Ok(reply) = client.call(&["EVAL", SCRIPT, "0", &noise(40, writer + round)]) else {
            break;
        };
        ensure!(!reply.is_error(), "{reply}");
    }
    Ok(())
}

fn expect_whole_transactions(server: &Server) -> Result<()> {
    let mut client = server.client()?;
    let count = client.run("INCRBY count 0")?.to_string();
    ["LLEN list", "ZCARD board", "HLEN hash"]
        .iter()
        .try_for_each(|it| expect(&mut client, it, &count))
}

/// Under writes, flushes all data by mistake, and then loses the server with its directory.
pub fn undo_a_flushall(archive: &mut Archive) -> Result<()> {
    let mut server = archive.start(&[TINY, CONSTANT_CUTS].concat())?;
    let is_over = AtomicBool::new(false);
    let wait_for_writes = |least: i64| {
        let mut client = server.client()?;
        wait_for("writes", || Ok((client.run("LLEN list")?.integer()? >= least).then_some(())))
    };
    let (midway, digest) = thread::scope(|scope| {
        let (server, is_over) = (&server, &is_over);
        let writers = [0, 1 << 32].map(|it| scope.spawn(move || keep_writing(server, it, is_over)));
        let mistake = || {
            wait_for_writes(100)?;
            let midway = now();
            wait_for_writes(300)?;
            let mut client = server.client()?;
            run_all(&mut client, &["MULTI", "DEBUG DIGEST", "FLUSHALL"])?;
            let digest = client.run("EXEC")?.items()?[0].to_string();
            wait_for_writes(10)?;
            wait_for_the_present(server)?;
            anyhow::Ok((midway, digest))
        };
        let outcome = mistake();
        is_over.store(true, Relaxed);
        writers.into_iter().try_for_each(|writer| writer.join().expect("a writer has panicked"))?;
        outcome
    })?;
    server.kill()?;
    fs::remove_dir_all(server.dir())?;

    // The log's time for the flush is the one to give.
    let log = server.log()?;
    let line = log.lines().find(|line| line.contains("FLUSHALL")).context("no flush is logged")?;
    let time = line.split(' ').next().unwrap_or_default().to_owned();
    archive.expect_moment(&Moment { time, digest })?;
    archive.restored.kill_and_check()?;
    for args in [&["--until", &midway][..], &[]] {
        archive.restore(args)?;
        expect_whole_transactions(&archive.restored)?;
        assert!(archive.restored.client()?.run("LLEN list")?.integer()? >= 10);
    }
    Ok(())
}

#[test]
fn a_flushall_is_undone_from_a_folder() -> Result<()> {
    undo_a_flushall(&mut Archive::in_folder()?)
}

#[test]
fn large_results_and_spilled_transactions_are_in_the_journal() -> Result<()> {
    let mut archive = Archive::in_folder()?;
    let mut server = archive.start(&[("maxmemory", "64mb"), ("inline-work-limit", "100")])?;
    let mut client = server.client()?;
    client.call(&["SET", "huge", &noise(3 << 20, 1)])?;
    let spill = "for n = 1, 1500 do redis.call('SET', n, ARGV[1] .. n) end";
    ensure!(!client.call(&["EVAL", spill, "0", &noise(3000, 2)])?.is_error());
    let moment = write(&server, &["COPY huge copy", "DEL huge 7"])?;
    assert_eq!(archive.objects("/base-")?.len(), 1);
    archive.expect_moment(&moment)?;
    archive.restored.kill_and_check()?;

    // The server's own recovery replays the same effects.
    server.kill_and_restart()?;
    assert_eq!(digest(&server)?, moment.digest);
    server.kill_and_check()
}

#[test]
fn restarts_and_an_import_lose_nothing_and_a_base_copy_sends_only_new_files() -> Result<()> {
    let mut archive = Archive::in_folder()?;
    let mut server = archive.start(&[])?;
    let first = write(&server, &["SET a 1"])?;
    // Neither of these writes is sent before the server ends.
    run_all(&mut server.client()?, &["CONFIG SET archive-interval 3600000", "SET b 2"])?;
    let before_kill = Moment { digest: digest(&server)?, time: now() };
    server.kill_and_restart()?;
    archived(&server)?;
    run_all(&mut server.client()?, &["CONFIG SET archive-interval 3600000", "SET c 3"])?;
    let before_stop = Moment { digest: digest(&server)?, time: now() };
    server.stop()?;
    archive.expect(&[], &before_stop)?;
    assert_eq!(archive.objects("/base-")?.len(), 1);

    // So many similar values make a dictionary.
    let source = Server::start(Program::Thermocline, NO_FSYNC)?;
    let document = |it| {
        format!(
            r#"{{"id":{it},"plan":"premium","settings":{{"theme":"dark","text":"{}"}}}}"#,
            noise(20, it)
        )
    };
    fill(&mut source.client()?, "MSET", (0..3000).map(|it| [it.to_string(), document(it)]))?;
    source.client()?.run_ok("SAVE")?;
    let mut import = server.tool("import", source.dir().join("dump.rdb"))?;
    ensure!(import.arg("--replace").output()?.status.success());
    server.start_again()?;
    let imported = write(&server, &["SET d 4"])?;
    for moment in [&first, &before_kill, &imported] {
        archive.expect_moment(moment)?;
    }

    // A restored server has the archive's files, and so sends few.
    server.kill()?;
    archive.clear_restored()?;
    archive.run(&[])?;
    fs::remove_dir_all(data_of(&server))?;
    fs::rename(data_of(&archive.restored), data_of(&server))?;
    server.start_again()?;
    let last = write(&server, &["SET e 5"])?;
    let log = server.log()?;
    let line = log.lines().rfind(|line| line.contains("new base copy")).context("no base copy")?;
    let figure = |name| line.split(name).nth(1)?.split(' ').next()?.parse::<u64>().ok();
    assert!(figure(" sent_bytes=").unwrap() + 50_000 < figure(" bytes=").unwrap(), "{line}");
    assert_eq!(info(&server, "archive_lag_seconds")?, "0.00");
    archive.expect(&[], &last)
}

#[test]
fn the_retention_prunes_what_no_later_moment_needs() -> Result<()> {
    let mut archive = Archive::in_folder()?;
    let mut server = archive.start(&[])?;
    let old = write(&server, &["SET a 1"])?;
    let first_objects = archive.objects("")?;
    server.restart()?;
    server.client()?.run_ok("CONFIG SET archive-retention 1s")?;
    let mut client = server.client()?;
    wait_for("the first span to be pruned", || {
        client.run("INCR count")?;
        Ok(first_objects
            .iter()
            .all(|it| it.to_string_lossy().contains(".sst") || !it.exists())
            .then_some(()))
    })?;
    let recent = write(&server, &["CONFIG SET archive-retention 1h"])?;
    write(&server, &["FLUSHALL"])?;
    assert_eq!(info(&server, "archive_errors")?, "0", "{}", server.log_tail());
    server.kill()?;
    archive.expect_moment(&recent)?;
    archive.expect_refusal(&["--until", &old.time], "it begins at")
}
