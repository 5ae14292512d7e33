//! Starting in a directory where Redis has left its data.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use thermocline_tests::client::{encode, split};
use thermocline_tests::peers::skip_without;
use thermocline_tests::process::wait_for;
use thermocline_tests::server::Settings;
use thermocline_tests::{Program, Server};

use super::tools::fixture;
use super::{
    expect_failure, fill_with_every_type, succeed, summary, unstarted, wait_for_save, write_step,
};
use crate::dumps::run_all;
use crate::support::{NO_FSYNC, expect, files_under, wait_for_info};

const APPEND_ONLY: Settings = &[("appendonly", "yes")];
const MANIFEST: &str = "appendonlydir/appendonly.aof.manifest";
/// A Unix time in the past.
const NOON: u64 = 1_700_049_600;

/// Contents by path within `dir`.
type Files = BTreeMap<PathBuf, Vec<u8>>;

/// All that is not in Thermocline's own folder.
fn files_of(server: &Server) -> Result<Files> {
    let mut files = Files::new();
    for path in files_under(server.dir())? {
        let name = path.strip_prefix(server.dir())?;
        if !name.starts_with("thermocline") {
            files.insert(name.to_owned(), fs::read(&path)?);
        }
    }
    Ok(files)
}

fn files<const N: usize>(list: [(&str, Vec<u8>); N]) -> Files {
    list.into_iter().map(|(name, bytes)| (name.into(), bytes)).collect()
}

fn place(files: &Files, dir: &Path) -> Result<()> {
    for (name, bytes) in files {
        fs::create_dir_all(dir.join(name).with_file_name(""))?;
        fs::write(dir.join(name), bytes)?;
    }
    Ok(())
}

fn beside(files: &Files, program: Program, settings: Settings) -> Result<Server> {
    let server = unstarted(program, &[NO_FSYNC, settings].concat())?;
    place(files, server.dir()).map(|()| server)
}

fn commands(lines: &str) -> Vec<u8> {
    let mut bytes = Vec::new();
    lines.lines().for_each(|line| encode(&split(line).expect("quotes are balanced"), &mut bytes));
    bytes
}

/// An RDB without a checksum, begun at a Unix time of ten digits, in which the key `a` has `value`.
fn dump_of(value: &str, begun: u64) -> Vec<u8> {
    let key = [b"\x00\x01a", &[value.len() as u8][..], value.as_bytes()].concat();
    [b"REDIS0009\xfa\x05ctime\x0a", begun.to_string().as_bytes(), &key, b"\xff", &[0; 8]].concat()
}

#[track_caller]
fn expect_refusal(server: &mut Server, cause: &str) -> Result<()> {
    let seen = server.log()?.len();
    server.spawn_again()?;
    let (status, log) = (server.wait()?, server.log()?);
    assert!(status.code() == Some(1) && log[seen..].contains(cause), "{status}: {}", &log[seen..]);
    Ok(())
}

#[test]
fn a_dump_is_imported_once_and_never_overwritten() -> Result<()> {
    let theirs = files([("dump.rdb", fs::read(fixture("redis-8.8.rdb"))?)]);
    let mut server = beside(&theirs, Program::Thermocline, &[])?;
    server.start_again()?;
    let mut client = server.client()?;
    expect(&mut client, "LLEN long-list", "600")?;
    expect(&mut client, "FCALL f 0", "nil")?;
    run_all(&mut client, "FLUSHALL\nFUNCTION FLUSH")?;
    server.kill()?;
    expect_failure(
        &mut server.tool("export", server.dir().join("dump.rdb"))?,
        "never overwritten",
    )?;

    server.start_again()?;
    expect(&mut server.client()?, "DBSIZE", "0")?;
    assert!(server.log()?.contains("only a first start imports them"), "{}", server.log_tail());
    assert_eq!(files_of(&server)?, theirs);

    let mut client = server.client()?;
    run_all(&mut client, "SET mine 1\nBGSAVE")?;
    wait_for_save(&mut client)?;
    client.run_ok("SAVE")?;
    let now = files_of(&server)?;
    assert_eq!(now[Path::new("dump.rdb.from-redis")], theirs[Path::new("dump.rdb")]);
    let copy = super::started_on(Program::Thermocline, &[], &server.dir().join("dump.rdb"))?;
    expect(&mut copy.client()?, "KEYS *", r#"["mine"]"#)
}

#[test]
fn a_dump_that_has_changed_since_the_import_keeps_its_name() -> Result<()> {
    let first = files([("dump.rdb", dump_of("first", NOON))]);
    let mut server = beside(&first, Program::Thermocline, &[])?;
    server.start_again()?;
    let later = files([("dump.rdb", dump_of("later", NOON))]);
    place(&later, server.dir())?;
    server.restart()?;
    let mut client = server.client()?;
    for line in ["SAVE", "BGSAVE", "SHUTDOWN SAVE"] {
        assert!(client.run(line)?.is_error(), "{line}");
    }
    assert!(client.run("SAVE")?.to_string().contains("dump.rdb was not written by this server"));
    run_all(&mut client, "MULTI\nBGSAVE\nEXEC")?;
    wait_for_info(&mut client, "rdb_bgsave_in_progress", 0)?;
    assert_eq!(client.info("persistence", "rdb_last_bgsave_status")?, "err");
    assert_eq!(files_of(&server)?, later);
    Ok(())
}

#[test]
fn of_a_dump_and_append_only_files_the_older_is_never_imported_unasked() -> Result<()> {
    const HOUR: u64 = 3600;
    const DOUBT: Result<&str, &str> = Err("times do not show");
    const STALE: Result<&str, &str> = Err("append-only files look newer");
    let (before, after, copied) = (NOON - HOUR, NOON + HOUR, NOON + 9 * HOUR);
    let yes = ("appendonly", "yes");
    // The dump was begun at noon. Each case gives when the base was begun, and then when the dump, the
    // base and the increment were last changed.
    for (base_begun, changed, setting, outcome) in [
        (before, [NOON, before, after], yes, Ok("aof")),
        (before, [NOON, before, after], ("hz", "10"), STALE),
        (before, [NOON, before, after], ("appendonly", "no"), STALE),
        (before, [NOON, before, after], ("import-from", "rdb"), Ok("rdb")),
        // Writes went on while a slow BGSAVE ran.
        (before, [NOON + 5, before, NOON + 2], ("appendonly", "no"), STALE),
        // The dump was written at shutdown, or after the append-only files were turned off.
        (before, [NOON, before, NOON], yes, Ok("aof")),
        (before, [NOON, before, before], yes, Ok("rdb")),
        (before, [NOON, before, before], ("import-from", "aof"), Ok("aof")),
        // A copy has reset the times, hours after the dump or at once.
        (before, [copied; 3], yes, DOUBT),
        (before, [copied + 1, copied, copied], ("appendonly", "no"), DOUBT),
        (before, [NOON + 1; 3], yes, DOUBT),
        (after, [copied; 3], yes, Ok("aof")),
    ] {
        let names = ["dump.rdb", "appendonlydir/base", "appendonlydir/increment"];
        let layout = files([
            (names[0], dump_of("rdb", NOON)),
            (names[1], dump_of("base", base_begun)),
            (names[2], commands("SET a aof")),
            (MANIFEST, b"file base seq 1 type b\nfile increment seq 1 type i\n".into()),
        ]);
        let mut server = beside(&layout, Program::Thermocline, &[setting])?;
        for (name, seconds) in names.iter().zip(changed) {
            let time = UNIX_EPOCH + Duration::from_secs(seconds);
            fs::File::open(server.dir().join(name))?.set_modified(time)?;
        }
        match outcome {
            Ok(source) => {
                server.start_again()?;
                let mut client = server.client()?;
                assert_eq!(client.run("GET a")?.text()?, source, "{changed:?}, {setting:?}");
                client.run_ok("SAVE")?;
                let kept = fs::read(server.dir().join("dump.rdb.from-redis"))?;
                assert_eq!(kept, dump_of("rdb", NOON));
            }
            Err(cause) => {
                expect_refusal(&mut server, cause)?;
                assert_eq!(files_of(&server)?, layout);
            }
        }
    }
    Ok(())
}

#[test]
fn a_dump_that_comes_later_fills_an_empty_store_but_never_replaces_data() -> Result<()> {
    let theirs = files([("dump.rdb", fs::read(fixture("redis-6.2.rdb"))?)]);
    for (line, len) in [("PING", "600"), ("SET mine 1", "0")] {
        let mut server = Server::start(Program::Thermocline, NO_FSYNC)?;
        server.client()?.run(line)?;
        place(&theirs, server.dir())?;
        server.restart()?;
        expect(&mut server.client()?, "LLEN long-list", len)?;
        server.client()?.run_ok("FLUSHALL")?;
        server.restart()?;
        expect(&mut server.client()?, "DBSIZE", "0")?;
    }
    Ok(())
}

#[test]
fn what_redis_has_written_loads_as_it_does_in_redis() -> Result<()> {
    if skip_without(Program::Redis)? {
        return Ok(());
    }
    let names = [("dbfilename", "d.rdb"), ("appenddirname", "logs"), ("appendfilename", "a b.aof")];
    for preamble in ["yes", "no"] {
        let format = [("aof-use-rdb-preamble", preamble), ("aof-timestamp-enabled", "yes")];
        let mut redis = Server::start(Program::Redis, &[APPEND_ONLY, &names, &format].concat())?;
        let mut client = redis.client()?;
        fill_with_every_type(&mut client)?;
        client.run_ok("SAVE")?;
        let saved = summary(&redis)?;
        run_all(&mut client, "BGREWRITEAOF")?;
        wait_for_info(&mut client, "aof_rewrite_in_progress", 0)?;
        run_all(&mut client, "SELECT 3\nSET a 1 EX 9999\nSPOP a-set\nSWAPDB 3 4\nSELECT 0")?;
        run_all(
            &mut client,
            "SPOP packed-set\nXREADGROUP GROUP readers cy COUNT 3 STREAMS stream >",
        )?;
        (0..50).try_for_each(|number| write_step(&mut client, number))?;
        let logged = summary(&redis)?;
        redis.stop()?;

        let theirs = files_of(&redis)?;
        for (choice, expected) in [("aof", &logged), ("rdb", &saved)] {
            let settings = [&[("import-from", choice)][..], &names].concat();
            let mut ours = beside(&theirs, Program::Thermocline, &settings)?;
            ours.start_again()?;
            assert_eq!(summary(&ours)?, *expected, "preamble {preamble}, {choice:?}");
            ours.kill_and_check()?;
            ours.start_again()?;
            assert_eq!(summary(&ours)?, *expected, "preamble {preamble}, {choice:?}, restarted");
            assert_eq!(files_of(&ours)?, theirs);
        }
    }
    Ok(())
}

#[test]
fn every_layout_of_append_only_files_loads_as_it_does_in_redis() -> Result<()> {
    if skip_without(Program::Redis)? {
        return Ok(());
    }
    let log = commands("SET a 1\nSELECT 2\nMULTI\nRPUSH l x\nRPUSH l y\nEXEC");
    let with = |tail: &[u8]| files([("appendonly.aof", [&log, tail].concat())]);
    // The key was alive when these ran.
    let late = commands("SET n 1 PXAT 1000\nINCR n\nPERSIST n\nSET gone 1 PXAT 1000\nINCR gone");
    let expired_in_base = b"REDIS0009\xfc\x01\0\0\0\0\0\0\0\x00\x01k\x01v\xff\0\0\0\0\0\0\0\0";
    let manifest =
        "file b seq 3 type b\nfile old seq 1 type h\nfile i2 seq 2 type i\nfile i3 seq 3 type i\n";
    let layouts = [
        with(&late),
        with(b"*3\r\n$3\r\nSET\r\n$1\r\nb\r\n$5\r\nab"),
        with(&commands("MULTI\nSET b 2")),
        with(&[0; 50]),
        files([("appendonly.aof", [fs::read(fixture("redis-6.2.rdb"))?, log.clone()].concat())]),
        files([
            ("appendonly.aof", log.clone()),
            (MANIFEST, b"file appendonly.aof seq 1 type b\n".into()),
        ]),
        files([
            (MANIFEST, manifest.into()),
            ("appendonlydir/b", expired_in_base.into()),
            ("appendonlydir/old", commands("SET superseded 1")),
            ("appendonlydir/i2", [commands("PERSIST k"), log.clone()].concat()),
            ("appendonlydir/i3", commands("SET in-database-0 again")),
            ("appendonly.aof", commands("SET superseded 2")),
        ]),
    ];
    let settings = [APPEND_ONLY, &[("aof-load-corrupt-tail-max-size", "100")]].concat();
    for (index, layout) in layouts.iter().enumerate() {
        let mut ours = beside(layout, Program::Thermocline, &settings)?;
        let mut redis = beside(layout, Program::Redis, &settings)?;
        ours.start_again()?;
        redis.start_again()?;
        expect(&mut redis.client()?, "EXISTS gone", "0")?;
        let digest = |server: &Server| server.client()?.run("DEBUG DIGEST");
        assert_eq!(digest(&ours)?, digest(&redis)?, "layout {index}");
        assert_eq!(files_of(&ours)?, *layout);
    }
    Ok(())
}

#[test]
fn the_only_data_there_is_gets_loaded_whatever_appendonly_says() -> Result<()> {
    let dump = files([("dump.rdb", fs::read(fixture("redis-7.0.rdb"))?)]);
    let log = files([("appendonly.aof", commands("SET short 1234"))]);
    for (layout, choice) in [(dump, "yes"), (log, "no")] {
        let mut server = beside(&layout, Program::Thermocline, &[("appendonly", choice)])?;
        server.start_again()?;
        expect(&mut server.client()?, "GET short", r#""1234""#)?;
    }
    Ok(())
}

#[test]
fn the_scripts_of_an_old_file_run_whatever_clients_may_do() -> Result<()> {
    let log = commands(r#"EVAL "redis.call('SET', 'a', 'scripted')" 0"#);
    let settings = [("requirepass", "secret")];
    let mut server = beside(&files([("appendonly.aof", log)]), Program::Thermocline, &settings)?;
    server.start_again()?;
    let mut client = server.client()?;
    client.run_ok("AUTH secret")?;
    expect(&mut client, "GET a", r#""scripted""#)
}

#[test]
fn the_server_refuses_to_start_until_the_files_can_be_loaded() -> Result<()> {
    let (dump, log) = (fs::read(fixture("redis-8.8.rdb"))?, commands("SET partial 1"));
    let single = |tail: &[u8]| files([("appendonly.aof", [&log, tail].concat())]);
    let two = || (MANIFEST, b"file i1 seq 1 type i\nfile i2 seq 2 type i\n".to_vec());
    let (first, second) = ("appendonlydir/i1", "appendonlydir/i2");
    let mut server = unstarted(Program::Thermocline, &[("aof-load-truncated", "no")])?;
    for (layout, cause) in [
        (files([("dump.rdb", dump[..dump.len() - 20].to_vec())]), "dump.rdb: the RDB is cut off"),
        (files([("appendonly.aof", dump[..500].to_vec())]), "appendonly.aof: the RDB is cut off"),
        (single(b"*2\r\n"), "cut off after byte 33. 'aof-load-truncated yes'"),
        (single(b"\0\0\0"), "damaged after byte 33. 'aof-load-corrupt-tail-max-size 3'"),
        (files([two(), (first, b"*2\r\n".into()), (second, log.clone())]), "it is not the last"),
        (files([two(), (first, log.clone())]), "i2: No such file"),
        (files([(MANIFEST, b"file i1\n".into())]), "manifest: line 1"),
        (files([(first, log.clone())]), "manifest is missing"),
        (single(&commands("TS.ADD k 1 1")), "TS.ADD"),
        (single(&commands("SELECT 99")), "out of range"),
    ] {
        fs::remove_dir_all(server.dir())?;
        place(&layout, server.dir())?;
        expect_refusal(&mut server, cause)?;
        expect_refusal(&mut server, cause)?;
        assert_eq!(files_of(&server)?, layout);
    }

    // The last import has left a key behind, which must never show.
    expect_failure(&mut server.tool("export", "-")?, "has yet to be imported")?;
    fs::remove_file(server.dir().join("appendonly.aof"))?;
    expect_refusal(&mut server, "has not finished")?;
    fs::write(server.dir().join("appendonly.aof"), commands("SET whole 1"))?;
    server.start_again()?;
    expect(&mut server.client()?, "KEYS *", r#"["whole"]"#)
}

#[test]
fn an_interrupted_import_starts_over_unless_another_takes_its_place() -> Result<()> {
    const COUNT: usize = 5000;
    // Keeps the import going for three seconds or so, however fast the build is.
    let linger = "local now = function() return 0 + redis.call('TIME')[1] end \
                  local start = now() repeat until now() > start + 2";
    let log = [commands("INCR n").repeat(COUNT), commands(&format!("EVAL \"{linger}\" 0"))];
    let layout = files([("appendonly.aof", log.concat())]);
    let mut server = beside(&layout, Program::Thermocline, &[])?;
    let mark = server.dir().join("thermocline/IMPORTING");
    let begin = |server: &mut Server| {
        let seen = server.log()?.len();
        server.spawn_again()?;
        wait_for("the import to begin", || {
            Ok((mark.exists() && server.log()?[seen..].contains("importing")).then_some(()))
        })
    };
    begin(&mut server)?;
    server.kill_and_check()?;
    begin(&mut server)?;
    server.stop()?;
    server.start_again()?;
    expect(&mut server.client()?, "GET n", &format!("\"{COUNT}\""))?;
    server.kill()?;

    fs::remove_dir_all(server.dir().join("thermocline"))?;
    begin(&mut server)?;
    server.kill()?;
    succeed(server.tool("import", fixture("redis-6.2.rdb"))?.arg("--replace"))?;
    server.start_again()?;
    expect(&mut server.client()?, "MGET n short", r#"[nil, "1234"]"#)
}
