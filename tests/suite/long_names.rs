//! Names of keys, fields, members, groups and libraries that are too long for RocksDB's keys, and
//! the upgrade of those that format 1 stored there.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use thermocline_tests::process::wait_for;
use thermocline_tests::{Client, Program, Reply, Server};

use crate::sample::{needed_files, read_files, write_files};
use crate::support::{NO_FSYNC, expect, noise, scan_all};

/// In the year 2200.
const DEADLINE: &str = "7258118400000";

/// Row keys are 7 to 15 bytes longer than their names, and are abbreviated from 257 bytes up.
fn names(rounds: Range<usize>) -> Vec<String> {
    let lengths = || (241..=250).chain([2000]);
    rounds.flat_map(|round| lengths().map(move |len| format!("{round:n>len$}"))).collect()
}

/// Uses each name for a key with a deadline, and for one of everything else that has a name.
fn write(client: &mut Client, round: usize) -> Result<()> {
    for name in &names(round..round + 1) {
        let library = format!(
            "#!lua name={name}\nredis.register_function('f{round}_{}', function() return 1 end)",
            name.len()
        );
        let replies = client.pipeline([
            &["SET", name, "value", "PXAT", DEADLINE][..],
            &["HSET", "hash", name, "value"],
            &["HPEXPIREAT", "hash", DEADLINE, "FIELDS", "1", name],
            &["ZADD", "zset", "1", name],
            &["SADD", "set", name],
            &["XGROUP", "CREATE", "stream", name, "0", "MKSTREAM"],
            &["XGROUP", "CREATECONSUMER", "stream", name, name],
            &["FUNCTION", "LOAD", &library],
        ])?;
        ensure!(!replies.iter().any(Reply::is_error), "{replies:?}");
    }
    Ok(())
}

fn verify(client: &mut Client, rounds: Range<usize>) -> Result<()> {
    let mut names = names(rounds);
    names.sort();
    for scan in ["SCAN", "HSCAN hash", "ZSCAN zset", "SSCAN set"] {
        let mut found = scan_all(client, scan)?;
        found.retain(|reply| reply.bytes().is_ok_and(|bytes| bytes.len() > 200));
        found.sort();
        ensure!(found == Vec::from_iter(names.iter().map(Reply::bulk)), "{scan} differs");
    }
    ensure!(client.run("FUNCTION LIST")?.items()?.len() == names.len());
    ensure!(client.run("HGETALL hash")?.items()?.len() == 2 * names.len());
    for name in &names {
        expect(client, &format!("GET {name}"), "\"value\"")?;
        expect(client, &format!("PEXPIRETIME {name}"), DEADLINE)?;
        expect(client, &format!("HPEXPIRETIME hash FIELDS 1 {name}"), &format!("[{DEADLINE}]"))?;
        expect(client, &format!("ZSCORE zset {name}"), "\"1\"")?;
        expect(client, &format!("XGROUP CREATECONSUMER stream {name} {name}"), "0")?;
    }
    Ok(())
}

#[test]
fn long_names_are_stored_copied_imported_and_expired() -> Result<()> {
    let mut server = Server::start(Program::Thermocline, NO_FSYNC)?;
    write(&mut server.client()?, 0)?;
    server.restart()?;
    let mut client = server.client()?;
    write(&mut client, 1)?;
    verify(&mut client, 0..2)?;
    client.run_ok("DEBUG EVICT")?;
    client.pipeline([["COPY", "hash", "copy"], ["RENAME", "copy", "hash"]])?;
    client.run_ok("SAVE")?;
    server.kill_and_check()?;

    fs::remove_dir_all(server.dir().join("thermocline"))?;
    let import = server.tool("import", server.dir().join("dump.rdb"))?.output()?;
    ensure!(import.status.success(), "{}", String::from_utf8_lossy(&import.stderr));
    server.start_again()?;
    let mut client = server.client()?;
    verify(&mut client, 0..2)?;
    client.pipeline(names(0..2).iter().map(|name| ["PEXPIRE", name, "300"]))?;
    client.run_ok("DEBUG EVICT")?;
    wait_for("DBSIZE to fall", || Ok((client.run("DBSIZE")?.integer()? == 4).then_some(())))?;
    server.kill_and_check()
}

/// RocksDB's indexes once held each of these names several times.
#[test]
fn long_names_with_one_prefix_and_one_deadline_stay_within_maxmemory() -> Result<()> {
    let settings = [NO_FSYNC, &[("maxmemory", "128mb")]].concat();
    let mut server = Server::start(Program::Thermocline, &settings)?;
    let mut client = server.client()?;
    for (len, count, depth) in [(4000, 10_000, 50), (500_000, 100, 1)] {
        let prefix = noise(len, 1);
        for number in 1..=count {
            let name = format!("{prefix}{number}");
            client.send(&["SET", &name, "v", "PXAT", DEADLINE]);
            client.send(&["HSET", "hash", &name, "v"]);
            if number % depth == 0 {
                (0..2 * depth).try_for_each(|_| client.read().map(drop))?;
            }
        }
    }
    client.run_ok("DEBUG EVICT")?;
    expect(&mut client, "DBSIZE", "10101")?;
    assert_eq!(client.run("HVALS hash")?.items()?.len(), 10_100);
    server.expect_peak_memory(128 << 20)?;
    server.restart()?;
    server.expect_peak_memory(128 << 20)
}

#[test]
fn a_name_stays_within_maxmemory_up_to_its_limit_and_is_refused_beyond() -> Result<()> {
    const LIMIT: usize = 4 << 20;
    let settings = [NO_FSYNC, &[("maxmemory", "128mb")]].concat();
    let server = Server::start(Program::Thermocline, &settings)?;
    let mut client = server.client()?;
    let mut run = |line: &str, name: &str| {
        client.call(&Vec::from_iter(line.split(' ').map(|it| if it == "@" { name } else { it })))
    };
    let longest = noise(LIMIT, 1);
    let too_long = format!("{longest}x");
    for line in [
        "MSET a 1 @ 2",
        "GET @",
        "HSET hash a 1 @ 2",
        "HSETEX hash EX 1000 FIELDS 1 @ 2",
        "HGET hash @",
        "SADD set @",
        "ZADD zset 1 @",
        "GEOADD places 1 1 @",
        "XGROUP CREATE stream @ 0 MKSTREAM",
    ] {
        let reply = run(line, &too_long)?.to_string();
        assert!(reply.ends_with("only 1/32 of maxmemory (4194304 bytes)"), "{line} => {reply}");
        assert!(!run(line, &longest)?.is_error(), "{line}");
    }
    for line in ["SET a @", "HSET hash a @", "HSETEX hash FIELDS 1 a @", "XADD stream * @ @"] {
        assert!(!run(line, &too_long)?.is_error(), "{line}");
    }
    assert_eq!(run("HLEN hash", "")?, Reply::Integer(2));
    server.expect_peak_memory((128 << 20) + 2 * LIMIT as u64)
}

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/format-1-long-names").join(name)
}

#[test]
#[ignore = "replaces the committed files, and needs THERMOCLINE_BIN to be a build of format 1"]
fn make_the_fixtures_of_format_1() -> Result<()> {
    let mut server = Server::start(Program::Thermocline, &[])?;
    ensure!(fs::read_to_string(server.dir().join("thermocline/FORMAT"))? == "1\n");
    let replica = Server::start(Program::Thermocline, &[])?;
    replica.client()?.run_ok(&format!("REPLICAOF 127.0.0.1 {}", server.port()))?;
    let is_up = || Ok(replica.client()?.info("replication", "master_link_status")? == "up");
    wait_for("the replica", || is_up().map(|is_up: bool| is_up.then_some(())))?;
    drop(replica);
    let mut client = server.client()?;
    let id = client.info("replication", "master_replid")?;
    let next = client.info("replication", "master_repl_offset")?.parse::<u64>()? + 1;
    client.call(&["SET", "resumption", &format!("PSYNC {id} {next}")])?;
    write(&mut client, 0)?;
    let backup = PathBuf::from(client.run("BACKUP")?.text()?);
    write_files(&fixture("backup"), &needed_files(&backup)?)?;
    fs::remove_dir_all(backup)?;
    write(&mut client, 1)?;
    server.kill()?;
    write_files(&fixture("killed"), &needed_files(server.dir())?)
}

/// Checks a server that was started on the fixture `killed`.
pub fn verify_killed(server: &Server) -> Result<()> {
    ensure!(fs::read_to_string(server.dir().join("thermocline/FORMAT"))? == "2\n");
    verify(&mut server.client()?, 0..2)
}

fn start_on(name: &str) -> Result<Server> {
    let mut server = Server::start(Program::Thermocline, &[])?;
    server.kill()?;
    write_files(server.dir(), &read_files(&fixture(name))?)?;
    server.check()?;
    server.start_again()?;
    Ok(server)
}

#[test]
fn a_killed_server_of_format_1_is_upgraded_with_its_journal_and_its_backlog() -> Result<()> {
    let mut server = start_on("killed")?;
    let mut replica = server.client()?;
    let resumption = replica.run("GET resumption")?;
    let reply = replica.run(resumption.text()?)?;
    assert!(reply.to_string().starts_with("+CONTINUE"), "{reply}");
    let last = Reply::bulk(&names(1..2)[10]);
    while !replica.read()?.items()?.contains(&last) {}
    drop(replica);
    verify_killed(&server)?;
    server.kill_and_check()
}

#[test]
fn a_backup_of_format_1_is_restored() -> Result<()> {
    let mut server = start_on("backup")?;
    verify(&mut server.client()?, 0..1)?;
    write(&mut server.client()?, 1)?;
    server.restart()?;
    verify(&mut server.client()?, 0..2)?;
    server.kill_and_check()
}
