//! `thermocline import` and `thermocline export`.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::Signal;
use thermocline_tests::peers::{redis_tool, skip_without};
use thermocline_tests::process::{Process, wait_for};
use thermocline_tests::{Program, Server};

use super::{
    check_rdb, expect_failure, fill_with_every_type, started_on, succeed, summary, unstarted,
};
use crate::disk::directory_bytes;
use crate::dumps::run_all;
use crate::replication::Node;
use crate::support::{NO_FSYNC, expect, fill, knob, noise};

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../proto/fixtures").join(name)
}

#[test]
fn the_files_of_every_release_load_as_they_do_in_redis_or_valkey() -> Result<()> {
    let ours = unstarted(Program::Thermocline, NO_FSYNC)?;
    for (name, peer) in [
        ("redis-8.8.rdb", Program::Redis),
        ("redis-6.2.rdb", Program::Redis),
        ("redis-7.4.rdb", Program::Redis),
        ("redis-7.2.rdb", Program::Redis),
        ("valkey-9.1.rdb", Program::Valkey),
    ] {
        if skip_without(peer)? {
            continue;
        }
        let theirs = started_on(peer, &[], &fixture(name))?;
        succeed(ours.tool("import", fixture(name))?.arg("--replace"))?;
        let exported = ours.dir().join("exported.rdb");
        let flags = (peer == Program::Valkey).then_some("--valkey");
        succeed(ours.tool("export", &exported)?.args(flags))?;
        assert_eq!(summary(&started_on(peer, &[], &exported)?)?, summary(&theirs)?, "{name}");
    }
    ours.check().map(drop)
}

#[test]
fn pipes_and_zstd_carry_the_same_data() -> Result<()> {
    let mut source = Server::start(Program::Thermocline, NO_FSYNC)?;
    fill_with_every_type(&mut source.client()?)?;
    let expected = summary(&source)?;
    // One more is in another database.
    let keys = source.client()?.run("DBSIZE")?.integer()? + 1;
    expect_failure(&mut source.tool("export", "-")?, "in use by another Thermocline")?;
    source.stop()?;
    let [plain, packed] = ["out.rdb", "out.rdb.ZST"].map(|name| source.dir().join(name));
    succeed(source.tool("export", "-")?.stdout(File::create(&plain)?))?;
    assert!(
        succeed(&mut source.tool("export", &packed)?)?.contains(&format!("exported keys={keys} "))
    );
    assert!(packed.metadata()?.len() < plain.metadata()?.len() / 2);

    let mut target = unstarted(Program::Thermocline, NO_FSYNC)?;
    let mut import = |operand: &Path, input: Stdio| {
        succeed(target.tool("import", operand)?.stdin(input))?;
        target.start_again()?;
        assert_eq!(summary(&target)?, expected, "{operand:?}");
        run_all(&mut target.client()?, "FLUSHALL\nFUNCTION FLUSH")?;
        target.stop()
    };
    import(&packed, Stdio::null())?;
    import("-".as_ref(), File::open(&packed)?.into())?;
    let mut export =
        source.tool("export", "-")?.stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    import("-".as_ref(), export.stdout.take().context("no pipe")?.into())?;
    assert!(export.wait()?.success());
    Ok(())
}

#[test]
fn redis_cli_can_pipe_a_live_redis_in_without_what_has_expired() -> Result<()> {
    if skip_without(Program::Redis)? {
        return Ok(());
    }
    let redis = Server::start(Program::Redis, &[("repl-diskless-sync-delay", "0")])?;
    let mut client = redis.client()?;
    fill_with_every_type(&mut client)?;
    let expected = summary(&redis)?;
    run_all(&mut client, "DEBUG SET-ACTIVE-EXPIRE 0\nSET gone soon PX 1")?;
    let mut fetch = Command::new(redis_tool("redis-cli")?);
    fetch.args(["-p", &redis.port().to_string(), "--rdb", "-"]);
    let mut fetch = fetch.stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let mut ours = unstarted(Program::Thermocline, NO_FSYNC)?;
    let report = succeed(ours.tool("import", "-")?.stdin(fetch.stdout.take().context("no pipe")?))?;
    fetch.wait()?;
    assert!(report.contains("expired_keys=1"), "{report}");
    ours.start_again()?;
    assert_eq!(summary(&ours)?, expected);
    Ok(())
}

/// A stopped server with every type, what it holds, and the RDB of other data that fills many tables.
fn old_data_and_a_new_file() -> Result<(Server, Vec<thermocline_tests::Reply>, Vec<u8>)> {
    let mut server =
        Server::start(Program::Thermocline, &[NO_FSYNC, &[("maxmemory", "64mb")]].concat())?;
    let mut client = server.client()?;
    fill(&mut client, "RPUSH long", (0..2000).map(|id| [noise(5000, id)]))?;
    run_all(&mut client, "SET a 1\nSELECT 15\nSET b 2\nSELECT 0\nSAVE\nFLUSHALL")?;
    fill_with_every_type(&mut client)?;
    let (expected, dump) = (summary(&server)?, server.dir().join("dump.rdb"));
    let bytes = fs::read(&dump)?;
    fs::remove_file(dump)?;
    server.stop().map(|()| (server, expected, bytes))
}

fn wait_until_small(server: &Server) -> Result<()> {
    let cold = server.dir().join("thermocline/cold");
    wait_for("the space to return", || Ok((directory_bytes(&cold)? < 2 << 20).then_some(())))
}

#[test]
fn a_refused_or_failed_import_leaves_the_data_and_takes_no_space() -> Result<()> {
    let (mut server, expected, good) = old_data_and_a_new_file()?;
    let file = server.dir().join("in.rdb");
    expect_failure(&mut server.tool("import", &file)?, "in.rdb: No such file")?;
    fs::write(&file, &good)?;
    expect_failure(&mut server.tool("import", &file)?, "With --replace")?;
    let few_databases = ["--replace", "--databases", "10"];
    expect_failure(server.tool("import", &file)?.args(few_databases), "must be at least 16")?;

    let mut flipped = good.clone();
    flipped[good.len() / 2] ^= 1;
    let unchecked = |records: &[u8]| [b"REDIS0011", records, b"\xff\0\0\0\0\0\0\0\0"].concat();
    for (bytes, cause) in [
        (good[..good.len() * 9 / 10].to_vec(), "cut off, in key \"long\""),
        (flipped, "damaged"),
        (Vec::new(), "cut off"),
        (b"*1\r\n$4\r\nPING\r\n".to_vec(), "not an RDB"),
        ([&unchecked(b""), &b"*1\r\n$4\r\nPING\r\n"[..]].concat(), "more follows the end"),
        (unchecked(b"\x00\x01k\x01a\x00\x01k\x01b"), "key \"k\" comes twice"),
        (unchecked(b"\xf5\x0d#!js name=x\n1"), "library \"#!js name=x\""),
        (b"\x28\xb5\x2f\xfd\x04".to_vec(), "cut off"),
        (b"\x28\xb5\x2f\xfd\x00\x88\x08\x00\x00R".to_vec(), "raise --maxmemory"),
    ] {
        fs::write(&file, bytes)?;
        expect_failure(server.tool("import", &file)?.arg("--replace"), cause)?;
    }
    server.check()?;
    server.start_again()?;
    assert_eq!(summary(&server)?, expected);
    wait_until_small(&server)
}

#[test]
fn a_killed_import_leaves_the_data_and_takes_no_space() -> Result<()> {
    let (mut server, expected, good) = old_data_and_a_new_file()?;
    server.start_again()?;
    wait_until_small(&server)?;
    server.stop()?;
    let (log, (input, mut pipe)) = (server.dir().join("log"), std::io::pipe()?);
    let mut command = server.tool("import", "-")?;
    command.arg("--replace").stdin(input).stderr(File::create(&log)?);
    let mut import = Process::spawn(command)?;
    pipe.write_all(&good[..good.len() - 100])?;
    wait_for("progress, and rows on disk", || {
        let is_stored = directory_bytes(&server.dir().join("thermocline/cold"))? > 3 << 20;
        Ok((is_stored && fs::read_to_string(&log)?.contains("reading the RDB: ")).then_some(()))
    })?;
    import.signal(Signal::KILL)?;
    import.wait()?;
    server.check()?;
    server.start_again()?;
    assert_eq!(summary(&server)?, expected);
    wait_until_small(&server)?;
    server.stop()?;

    fs::write(server.dir().join("in.rdb"), good)?;
    succeed(server.tool("import", server.dir().join("in.rdb"))?.arg("--replace"))?;
    server.start_again()?;
    let mut client = server.client()?;
    expect(&mut client, "FUNCTION LIST", "[]")?;
    expect(&mut client, "DBSIZE", "2")?;
    expect(&mut client, "LLEN long", "2000")
}

#[test]
fn export_needs_data_and_a_place_to_write() -> Result<()> {
    let mut server = unstarted(Program::Thermocline, &[])?;
    expect_failure(&mut server.tool("export", "-")?, "is --dir the server's?")?;
    assert_eq!(fs::read_dir(server.dir())?.count(), 0);
    server.start_again()?;
    server.stop()?;
    expect_failure(&mut server.tool("export", server.dir().join("no/file"))?, "cannot write")?;
    let (closed, pipe) = std::io::pipe()?;
    drop(closed);
    expect_failure(server.tool("export", "-")?.stdout(pipe), "Broken pipe")
}

#[test]
fn export_replaces_only_what_this_server_wrote() -> Result<()> {
    let (mut server, elsewhere) = (Server::start(Program::Thermocline, &[])?, tempfile::tempdir()?);
    server.stop()?;
    for name in ["dump.rdb", "dump.rdb.zst"] {
        let path = elsewhere.path().join(name);
        fs::copy(fixture("redis-7.2.rdb"), &path)?;
        expect_failure(&mut server.tool("export", &path)?, "not written by this server")?;
        assert!(fs::read(&path)? == fs::read(fixture("redis-7.2.rdb"))?);
        fs::remove_file(&path)?;
        succeed(&mut server.tool("export", &path)?)?;
        succeed(&mut server.tool("export", &path)?)?;
    }
    Ok(())
}

#[test]
fn an_import_ends_the_following_of_a_primary() -> Result<()> {
    let (_primary, replica) = Node::pair()?;
    let mut server = replica.server;
    server.stop()?;
    let log = succeed(server.tool("import", fixture("redis-7.2.rdb"))?.arg("--replace"))?;
    assert!(log.contains("no longer holds"), "{log}");
    server.start_again()?;
    assert_eq!(server.client()?.info("replication", "role")?, "master");
    assert!(server.client()?.run("DBSIZE")?.integer()? > 0);
    Ok(())
}

#[test]
fn large_elements_are_not_read_far_ahead() -> Result<()> {
    let mut server =
        Server::start(Program::Thermocline, &[NO_FSYNC, &[("maxmemory", "64mb")]].concat())?;
    let (mut client, value) = (server.client()?, "x".repeat(5 << 20));
    for field in 0..32 {
        client.call(&["HSET", "hash", &field.to_string(), &value])?.integer()?;
    }
    server.stop()?;
    let mut export = server.tool("export", "-")?;
    export.stdout(Stdio::null()).stderr(Stdio::null());
    let (status, peak) = Process::spawn(export)?.watch(Duration::from_secs(600))?;
    // One batch of rows would be all of the hash.
    assert!(status.success() && peak < 32 * value.len() as u64, "{status}, with {peak} bytes");
    Ok(())
}

/// With `THERMOCLINE_KEY_MB`, a string, a list, a set and a sorted set of that size join the hash.
#[test]
fn a_key_larger_than_maxmemory_passes_within_it() -> Result<()> {
    if skip_without(Program::Redis)? {
        return Ok(());
    }
    let chosen = knob("THERMOCLINE_KEY_MB", 0)?;
    let writes = [
        "'HSET', 'hash', i, text",
        "'APPEND', 'string', text",
        "'RPUSH', 'list', text",
        "'SADD', 'set', text",
        "'ZADD', 'zset', i % 1000, text",
    ];
    let (megabytes, kinds) = if chosen == 0 { (80, 1) } else { (chosen, writes.len()) };
    let redis = Server::start(Program::Redis, &[])?;
    let mut client = redis.client()?;
    for write in &writes[..kinds] {
        let script = format!(
            "for i = 1, {megabytes} * 256 do local text = i .. string.rep('x', 4096) redis.call({write}) end"
        );
        assert!(!client.call(&["EVAL", &script, "0"])?.is_error());
    }
    client.run_ok("SAVE")?;

    let ours = unstarted(Program::Thermocline, &[("maxmemory", "64mb"), ("loglevel", "warning")])?;
    let exported = ours.dir().join("out.rdb");
    for (tool, file) in [("import", &redis.dir().join("dump.rdb")), ("export", &exported)] {
        let (status, peak) =
            Process::spawn(ours.tool(tool, file)?)?.watch(Duration::from_secs(600))?;
        assert!(status.success() && peak <= 64 << 20, "{tool}: {status}, with {peak} bytes");
    }
    check_rdb(&exported)?;
    let digest = started_on(Program::Redis, &[], &exported)?.client()?.run("DEBUG DIGEST")?;
    assert_eq!(digest, client.run("DEBUG DIGEST")?);
    Ok(())
}
