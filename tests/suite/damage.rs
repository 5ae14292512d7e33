//! Flipped bytes, and files that are cut short or missing. Each gives an error that names the file,
//! from `thermocline check` and from the server, and never a wrong value.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use thermocline_tests::process::wait_for;
use thermocline_tests::{Program, Reply, Server};

use crate::sample::{self, Files, read_files, write_files};
use crate::support::{expect, files_under, fill, knob, noise, seed};

struct Patient {
    server: Server,
    files: Files,
    replies: BTreeMap<String, Reply>,
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into()
}

impl Patient {
    fn new() -> Result<Self> {
        let (mut server, files) = sample::make()?;
        write_files(server.dir(), &files)?;
        server.start_again()?;
        let replies = sample::read(&mut server.client()?)?;
        server.kill()?;
        Ok(Self { server, files, replies })
    }

    /// The files whose names contain `part`, largest first.
    fn files_like(&self, part: &str) -> Vec<(PathBuf, Vec<u8>)> {
        let mut files = Vec::from_iter(self.files.clone());
        files.retain(|(path, _)| name_of(path).contains(part));
        files.sort_by_key(|(_, bytes)| usize::MAX - bytes.len());
        files
    }

    /// Replaces or removes one file, and tells whether that did harm which the check noticed.
    fn suffer(&mut self, path: &Path, bytes: Option<Vec<u8>>, culprit: &str) -> Result<bool> {
        let (server, mut files) = (&mut self.server, self.files.clone());
        files.remove(path);
        files.extend(bytes.map(|bytes| (path.into(), bytes)));
        write_files(server.dir(), &files)?;
        let complaint = server.check().err().map(|error| error.to_string());
        ensure!(read_files(server.dir())? == files, "the check changed the directory");

        let (logged, mut errors) = (server.log()?.len(), Vec::new());
        if server.start_again().is_ok() {
            let replies = sample::read(&mut server.client()?)?;
            for (line, reply) in replies.iter().filter(|it| self.replies[it.0] != *it.1) {
                ensure!(reply.is_error(), "{line} => {reply}");
                errors.push(reply.to_string());
            }
            server.kill()?;
        } else {
            errors.push(server.log()?.split_off(logged));
            let left = read_files(server.dir())?;
            let is_spared = |path: &PathBuf| left.get(path) == files.get(path);
            let mut data = files.keys().filter(|path| name_of(path).ends_with("journal"));
            ensure!(data.all(is_spared), "the refusal cost a segment");
            ensure!(
                culprit.ends_with(".sst")
                    || files.keys().filter(|path| name_of(path).ends_with(".sst")).all(is_spared),
                "the refusal cost a table"
            );
        }
        ensure!(errors.is_empty() || complaint.is_some(), "the check missed {errors:?}");
        for error in errors.iter().chain(&complaint) {
            ensure!(error.contains(culprit), "{culprit} is not named in: {error}");
        }
        Ok(complaint.is_some())
    }

    fn flip(&mut self, path: &Path, at: usize, bit: u8) -> Result<bool> {
        let mut bytes = self.files[path].clone();
        bytes[at] ^= 1 << bit;
        let outcome = self.suffer(path, Some(bytes), &name_of(path));
        outcome.with_context(|| format!("bit {bit} of byte {at} in {path:?}"))
    }
}

#[test]
fn a_flipped_bit_in_any_file() -> Result<()> {
    let (mut patient, mut rng) = (Patient::new()?, Rng::with_seed(seed()?));
    for (path, bytes) in patient.files_like("").into_iter().filter(|it| !it.1.is_empty()) {
        for _ in 0..knob("THERMOCLINE_FLIPS", 1)? {
            patient.flip(&path, rng.usize(..bytes.len()), rng.u8(..8))?;
        }
    }
    Ok(())
}

#[test]
fn the_ends_of_files_are_not_taken_for_torn_writes() -> Result<()> {
    let mut patient = Patient::new()?;
    for part in [".journal", "MANIFEST", ".sst"] {
        let (path, bytes) = patient.files_like(part).swap_remove(0);
        let (name, last) = (name_of(&path), bytes.iter().rposition(|it| *it != 0).unwrap_or(0));
        let (half, mut blanked) = (bytes.len() / 2, bytes.clone());
        blanked[half..].fill(0);
        // RocksDB's last record says nothing that matters.
        ensure!(
            patient.flip(&path, last, 0)? || part == "MANIFEST",
            "{name}: the flip went unseen"
        );
        for (harm, bytes) in
            [("cut", Some(bytes[..half].into())), ("blanked", Some(blanked)), ("removed", None)]
        {
            let culprit = if harm == "removed" && part == ".journal" { "/journal" } else { &name };
            let is_noticed = patient.suffer(&path, bytes, culprit).context(harm)?;
            ensure!(is_noticed, "{name} was {harm}, unnoticed");
        }
    }
    let (path, mut bytes) = patient.files_like(".journal").swap_remove(0);
    bytes.truncate(bytes.windows(3).rposition(|it| it == b"\xF7TJ").context("no frame")?);
    ensure!(patient.suffer(&path, Some(bytes), &name_of(&path)).context("cut between frames")?);
    // Left to itself, RocksDB would start anew and delete the tables.
    let (path, _) = patient.files_like("CURRENT").swap_remove(0);
    ensure!(patient.suffer(&path, None, "CURRENT")?);
    Ok(())
}

/// RocksDB's own error for this names no file.
#[test]
fn a_table_with_unreadable_properties_is_named() -> Result<()> {
    let mut patient = Patient::new()?;
    let (path, bytes) = patient.files_like(".sst").swap_remove(0);
    // The name of a property, which then sorts too early.
    let at = bytes.windows(10).rposition(|it| it == b"column.fam").context("no such property")?;
    ensure!(patient.flip(&path, at, 6)?);
    Ok(())
}

/// Flips a byte in the data of the largest table file, and returns its name.
pub fn damage_largest_table(server: &Server) -> Result<String> {
    let mut tables = files_under(server.dir())?;
    tables.retain(|path| name_of(path).ends_with(".sst"));
    let size = |path: &PathBuf| fs::metadata(path).map_or(0, |it| it.len());
    let path = tables.into_iter().max_by_key(size).context("there is no table")?;
    let (at, byte) = (size(&path) / 2, &mut [0]);
    let file = File::options().read(true).write(true).open(&path)?;
    file.read_exact_at(byte, at)?;
    file.write_all_at(&[!byte[0]], at)?;
    Ok(name_of(&path))
}

const KEYS: u64 = 400;

/// A server whose keys are all on disk.
fn cold_server() -> Result<Server> {
    let mut server = Server::start(Program::Thermocline, &[("warm-start", "no")])?;
    let pairs = (0..KEYS).map(|key| [key.to_string(), noise(200, key)]);
    fill(&mut server.client()?, "MSET", pairs)?;
    server.restart()?;
    Ok(server)
}

#[test]
fn damage_under_a_running_server_fails_only_the_commands_that_meet_it() -> Result<()> {
    let mut server = cold_server()?;
    let (name, mut client) = (damage_largest_table(&server)?, server.client()?);
    let names_it = |reply: &Reply| reply.is_error() && reply.to_string().contains(&name);
    let replies = client.pipeline((0..KEYS).map(|key| ["GET".into(), key.to_string()]))?;
    let (lost, kept): (Vec<_>, Vec<_>) = (0..).zip(replies).partition(|(_, it)| names_it(it));
    assert!((1..KEYS as usize / 4).contains(&lost.len()), "{} keys are lost", lost.len());
    assert!(kept.iter().all(|(key, reply)| *reply == Reply::bulk(noise(200, *key))));

    let (bad, good) = (lost[0].0, kept[0].0);
    for lines in [
        format!("MGET {good} {bad}"),
        format!("MSET {good} new {bad} new"),
        format!("EXISTS {bad}"),
        format!("SETNX {bad} new"),
        format!("RENAME {good} {bad}"),
        format!("BLPOP {bad} 0"),
        format!("WATCH {bad}"),
        format!("SUNION {bad}"),
        format!("MULTI\nSET {good} new\nGET {bad}\nEXEC"),
        format!("EVAL \"redis.call('SET', {good}, 'new') return redis.pcall('GET', {bad})\" 0"),
        "KEYS *".into(),
        format!("SCAN 0 COUNT {KEYS}"),
    ] {
        let replies: Vec<_> = lines.lines().map(|it| client.run(it)).collect::<Result<_>>()?;
        assert!(replies.last().is_some_and(names_it), "{lines} => {replies:?}");
        expect(&mut client, &format!("GET {good}"), &format!("{:?}", noise(200, good)))?;
    }
    assert!(server.log()?.contains(&name), "{}", server.log_tail());
    server.kill()?;
    assert!(server.check().is_err_and(|report| report.to_string().contains(&name)));
    Ok(())
}

/// RocksDB's own errors about blobs name no file.
#[test]
fn a_damaged_blob_file_is_named() -> Result<()> {
    let mut server = Server::start(Program::Thermocline, &[])?;
    fill(&mut server.client()?, "MSET", (0..10).map(|key| [key.to_string(), noise(5000, key)]))?;
    server.stop()?;
    let files = read_files(server.dir())?;
    let (path, intact) =
        files.iter().find(|it| name_of(it.0).ends_with(".blob")).context("none")?;
    let names_it = |text: String| text.contains(&name_of(path));
    let flipped = |at: usize| {
        let mut bytes = intact.clone();
        bytes[at] ^= 0x20;
        bytes
    };
    // A crash may leave an unfinished file, to which nothing refers.
    let mut with_torn = files.clone();
    with_torn.insert(path.with_file_name("000999.blob"), flipped(35));
    write_files(server.dir(), &with_torn)?;
    server.check()?;

    let harms = [1, 35, intact.len() / 2, intact.len() - 32].map(flipped);
    for bytes in harms.into_iter().chain([intact[..intact.len() / 2].to_vec()]) {
        let mut files = files.clone();
        files.insert(path.clone(), bytes);
        write_files(server.dir(), &files)?;
        assert!(server.check().is_err_and(|report| names_it(report.to_string())));
        server.start_again()?;
        let replies =
            server.client()?.pipeline((0..10).map(|it| ["GET".into(), it.to_string()]))?;
        assert!(replies.iter().any(Reply::is_error));
        for (key, reply) in (0..).zip(replies) {
            let is_right = reply == Reply::bulk(noise(5000, key));
            assert!(is_right || (reply.is_error() && names_it(reply.to_string())), "{reply}");
        }
        server.kill()?;
    }
    Ok(())
}

/// The expirer used to ask for an unreadable row for ever, in silence, and expired nothing more.
#[test]
fn other_keys_expire_around_the_damage() -> Result<()> {
    let mut server = Server::start(Program::Thermocline, &[])?;
    let mut client = server.client()?;
    let sets = (0..KEYS).map(|key| format!("SET {key} {} PX 1500", noise(200, key)));
    // A pause holds expiry back, and outlasts this server.
    let lines: Vec<_> = ["MULTI".into()].into_iter().chain(sets).collect();
    client.pipeline(lines.iter().map(|line| Vec::from_iter(line.split(' '))))?;
    client.run("CLIENT PAUSE 1000000 WRITE")?;
    client.run("EXEC")?.items()?;
    server.stop()?;
    let name = damage_largest_table(&server)?;
    server.start_again()?;
    let tells = |line: &str| line.contains("cannot expire") && line.contains(&name);
    wait_for("the error", || Ok(server.log()?.lines().any(tells).then_some(())))?;
    let left = server.client()?.run("DBSIZE")?.integer()?;
    assert!((1..KEYS as i64 / 4).contains(&left), "{left} keys are left");
    Ok(())
}

#[test]
fn the_check_takes_only_a_data_directory_that_is_not_in_use() -> Result<()> {
    let mut server = cold_server()?;
    let refusal =
        |server: &Server| server.check().err().map(|it| it.to_string()).unwrap_or_default();
    assert!(refusal(&server).contains("in use"));
    server.stop()?;
    assert!(server.check()?.contains(&format!("is sound. Keys checked: {KEYS}")));
    fs::remove_dir_all(server.dir().join("thermocline"))?;
    assert!(refusal(&server).contains("holds no Thermocline data"));
    assert!(files_under(server.dir())?.is_empty());
    Ok(())
}
