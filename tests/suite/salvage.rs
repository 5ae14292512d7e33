//! A server with a bad block goes on serving, and `thermocline salvage` copies what is intact.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use thermocline_tests::process::wait_for;
use thermocline_tests::{Client, Program, Reply, Server};

use crate::damage::damage_largest_table;
use crate::sample::{self, read_files, write_files};
use crate::support::{NO_FSYNC, TINY, expect, fill, knob, noise, seed};

const KEYS: u64 = 600;

/// Salvages the directory of `damaged` into that of `target`, checks it and starts `target`. Returns
/// the report.
fn salvage(damaged: &Server, target: &mut Server) -> Result<String> {
    if target.is_running()? {
        target.kill()?;
    }
    fs::remove_dir_all(target.dir())?;
    let files = read_files(damaged.dir())?;
    let output = target.tool("salvage", damaged.dir())?.output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    ensure!(read_files(damaged.dir())? == files, "the damaged directory has changed");
    target.check()?;
    target.start_again()?;
    Ok(String::from_utf8(output.stdout)?)
}

fn get_all(client: &mut Client) -> Result<Vec<Reply>> {
    client.pipeline((0..KEYS).map(|key| ["GET".into(), format!("key:{key}")]))
}

#[test]
fn a_recent_copy_of_a_damaged_key_takes_no_later_write_with_it() -> Result<()> {
    let mut server = Server::start(Program::Thermocline, NO_FSYNC)?;
    let text = noise(100_000, 1);
    server.client()?.run_ok(&format!("SET source {text}"))?;
    server.restart()?;
    let mut files = read_files(server.dir())?;
    files.retain(|path, _| path.extension().is_some_and(|it| it == "blob"));
    let (blob, mut bytes) = files.pop_first().context("the value is in no blob file")?;
    for line in ["COPY source first", "COPY first second", "APPEND second !", "INCR later"] {
        server.client()?.run(line)?.integer()?;
    }
    server.kill()?;
    bytes[5000] ^= 1;
    fs::write(server.dir().join(blob), bytes)?;

    let mut target = Server::start(Program::Thermocline, NO_FSYNC)?;
    let report = salvage(&server, &mut target)?;
    expect(&mut target.client()?, "MGET source later", r#"[nil, "1"]"#)?;
    // A copy is whole if a flush came before the kill.
    let first = target.client()?.run("GET first")?;
    assert_eq!(first.is_null(), report.contains("lost key \"first\""), "{report}");
    assert!(first.is_null() || first == Reply::bulk(text));
    Ok(())
}

#[test]
fn a_bad_block_leaves_the_rest_readable_and_salvage_brings_back_no_old_value() -> Result<()> {
    let mut server = Server::start(
        Program::Thermocline,
        &[NO_FSYNC, &[("max-dirty-size", "8kb"), ("warm-start", "no")]].concat(),
    )?;
    // Older values lie in another file, under those that are damaged.
    let value = |key, is_old| if is_old { "old".to_owned() } else { noise(200, key) };
    for is_old in [true, false] {
        let pairs = (0..KEYS).map(|key| [format!("key:{key}"), value(key, is_old)]);
        fill(&mut server.client()?, "MSET", pairs)?;
        server.restart()?;
    }
    let mut target = Server::start(Program::Thermocline, NO_FSYNC)?;
    target.client()?.run_ok(&format!("REPLICAOF 127.0.0.1 {}", server.port()))?;
    wait_for("the copy", || {
        Ok((target.client()?.info("replication", "master_link_status")? == "up").then_some(()))
    })?;
    server.client()?.run_ok("DEBUG EVICT")?;
    let (name, mut client) = (damage_largest_table(&server)?, server.client()?);
    let lost = BTreeSet::from_iter(
        (0..).zip(get_all(&mut client)?).filter(|it| it.1.is_error()).map(|it| it.0),
    );
    assert!((1..KEYS as usize / 4).contains(&lost.len()), "{} keys are lost", lost.len());
    let expect_values = |client: &mut Client, is_lost: fn(&Reply) -> bool| {
        for (key, reply) in (0..).zip(get_all(client)?) {
            let is_right = if lost.contains(&key) {
                is_lost(&reply)
            } else {
                reply == Reply::bulk(value(key, false))
            };
            ensure!(is_right, "key {key} is {reply}");
        }
        Ok(())
    };

    // Each backup flushes, until a compaction meets the block.
    let mut written = 0;
    let refusal = wait_for("writes to be refused", || {
        let reply = client.call(&["SET", &format!("new:{written}"), "1"])?;
        written += u64::from(!reply.is_error());
        let intact = Vec::from_iter((0..KEYS).filter(|key| !lost.contains(key)).step_by(9));
        client.pipeline(
            intact.iter().map(|it| ["SET".into(), format!("key:{it}"), value(*it, false)]),
        )?;
        client.run("BACKUP")?;
        Ok(reply.to_string().contains("writes are refused").then_some(reply.to_string()))
    })?;
    assert!(refusal.contains(&name), "{refusal}");
    assert_eq!(client.info("persistence", "data_damaged")?, "1");
    expect_values(&mut client, Reply::is_error)?;
    assert!(client.run("PING")?.to_string().starts_with("-MISCONF"));
    target.kill()?;
    wait_for("a PONG without replicas", || Ok((!client.run("PING")?.is_error()).then_some(())))?;
    server.restart()?;
    expect_values(&mut server.client()?, Reply::is_error)?;
    server.kill()?;

    let report = salvage(&server, &mut target)?;
    expect_values(&mut target.client()?, Reply::is_null)?;
    let keys = KEYS + written - lost.len() as u64;
    assert!(
        report.ends_with(&format!("Keys copied: {keys}. Keys lost: {}\n", lost.len())),
        "{report}"
    );
    for key in lost {
        assert!(
            report.contains(&format!("lost key \"key:{key}\" in database 0")),
            "{key}: {report}"
        );
    }
    expect(&mut target.client()?, "SET again 1", "+OK")?;

    fs::remove_file(server.dir().join("thermocline/cold").join(name))?;
    salvage(&server, &mut target)?;
    assert!(!get_all(&mut target.client()?)?.contains(&Reply::bulk("old")));
    Ok(())
}

#[test]
fn salvage_copies_each_key_of_any_type_whole_or_not_at_all() -> Result<()> {
    let (mut server, files) = sample::make()?;
    let mut target = Server::start(Program::Thermocline, TINY)?;
    write_files(server.dir(), &files)?;
    assert!(salvage(&server, &mut target)?.ends_with("Keys lost: 0\n"));
    server.start_again()?;
    assert_eq!(sample::read(&mut target.client()?)?, sample::read(&mut server.client()?)?);
    let digests = |server: &Server, keys: &[Reply]| {
        let keys = keys.iter().map(|key| key.bytes().unwrap_or_default());
        server.client()?.pipeline(keys.map(|key| [&b"DEBUG"[..], b"DIGEST-VALUE", key]))
    };
    let keys = server.client()?.run("KEYS *")?.items()?.to_vec();
    let intact = digests(&server, &keys)?;
    server.stop()?;

    let files = sample::needed_files(server.dir())?;
    let is_table = |path: &std::path::Path| path.extension().is_some_and(|it| it == "sst");
    let tables = files.iter().filter(|(path, _)| is_table(path));
    let (path, bytes) = tables.max_by_key(|(_, bytes)| bytes.len()).context("there is no table")?;
    let mut rng = Rng::with_seed(seed()?);
    let flip = |_| {
        let mut bytes = bytes.clone();
        let at = rng.usize(..bytes.len() / 2);
        bytes[at] ^= 1;
        Some(bytes)
    };
    for bytes in
        (0..knob("THERMOCLINE_FLIPS", 1)?).map(flip).chain([Some(bytes[..100].into()), None])
    {
        let mut files = files.clone();
        files.remove(path);
        files.extend(bytes.map(|bytes| (path.clone(), bytes)));
        write_files(server.dir(), &files)?;
        let report = salvage(&server, &mut target)?;
        assert!(report.starts_with("lost "), "{report}");
        for ((key, digest), intact) in keys.iter().zip(digests(&target, &keys)?).zip(&intact) {
            let is_gone = target.client()?.call(&[b"EXISTS", key.bytes()?])?.integer()? == 0;
            assert!(digest == *intact || is_gone, "{key} has changed: {report}");
        }
    }
    Ok(())
}

#[test]
fn a_stream_is_not_salvaged_without_its_groups() -> Result<()> {
    let mut server = Server::start(Program::Thermocline, NO_FSYNC)?;
    server.client()?.pipeline((0..300).map(|_| ["XADD", "jobs", "*", "job", "one of many"]))?;
    server.restart()?;
    let older = read_files(server.dir())?;
    server.client()?.run_ok("XGROUP CREATE jobs workers 0")?;
    server.client()?.run("XREADGROUP GROUP workers first STREAMS jobs >")?;
    server.stop()?;
    let mut files = read_files(server.dir())?;
    let is_new_table = |path: &PathBuf| {
        !older.contains_key(path) && path.extension().is_some_and(|it| it == "sst")
    };
    let tables = files.iter_mut().filter(|(path, _)| is_new_table(path));
    tables.max_by_key(|(_, bytes)| bytes.len()).context("there is no table")?.1[20] ^= 1;
    write_files(server.dir(), &files)?;
    let report = salvage(&server, &mut Server::start(Program::Thermocline, NO_FSYNC)?)?;
    assert!(report.contains(r#"lost key "jobs""#), "{report}");
    Ok(())
}

#[test]
fn a_damaged_journal_is_salvaged_up_to_the_damage() -> Result<()> {
    let mut server = Server::start(Program::Thermocline, &[])?;
    for key in ["early", "damaged", "late"] {
        server.client()?.run_ok(&format!("SET {key} 1"))?;
    }
    server.kill()?;
    let path = server.dir().join("thermocline/journal/000000000001.journal");
    let mut bytes = fs::read(&path)?;
    let at = bytes.windows(7).position(|it| it == b"damaged").context("the write is missing")?;
    bytes[at] ^= 1;
    fs::write(&path, &bytes)?;
    let mut target = Server::start(Program::Thermocline, NO_FSYNC)?;
    assert!(salvage(&server, &mut target)?.starts_with("lost the latest writes"));
    expect(&mut target.client()?, "MGET early damaged late", r#"["1", nil, nil]"#)
}
