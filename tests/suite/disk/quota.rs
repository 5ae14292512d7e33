//! Disk quotas, imposed by `quota.c`.

use std::fs;

use anyhow::{Context, Result};
use tempfile::TempDir;
use thermocline_tests::server::Settings;
use thermocline_tests::{Program, Server};

use super::*;
use crate::support::{NO_FSYNC, build_preload};

const FULL: &str = "-OOM command not allowed when the disk is full.";
const VALUE_BYTES: usize = 16_000;

/// The folder holds the file `quota`, whose removal lifts the quota.
fn start(megabytes: u64, is_visible: bool, settings: Settings) -> Result<(Server, TempDir)> {
    let folder = TempDir::new()?;
    let quota = folder.path().join("quota");
    fs::write(&quota, (megabytes << 20).to_string())?;
    let mut server = Server::start(Program::Thermocline, &[NO_FSYNC, settings].concat())?;
    server.set_variable("LD_PRELOAD", build_preload(folder.path(), include_str!("quota.c"))?);
    server.set_variable("QUOTA_FILE", quota);
    server.set_variable("QUOTA_FOLDER", server.dir().to_owned());
    if is_visible {
        server.set_variable("QUOTA_VISIBLE", "1");
    }
    server.restart()?;
    Ok((server, folder))
}

#[test]
fn a_quota_that_shows_only_in_errors_stops_writes_until_it_is_lifted() -> Result<()> {
    let (mut server, folder) = start(30, false, &[("maxmemory", "64mb")])?;
    let mut client = server.client()?;
    let filled = fill_up(&mut client, 0, VALUE_BYTES, 200 << 20);
    let (end, refusal) = filled.with_context(|| server.log_tail())?;
    assert_eq!(refusal, FULL);
    expect_values(&mut client, 0..end, VALUE_BYTES)?;

    fs::remove_file(folder.path().join("quota"))?;
    wait_for_writes(&mut client)?;
    assert!(!set(&mut client, end..end + 1000, VALUE_BYTES, &[])?.iter().any(Reply::is_error));
    server.kill_and_restart()?;
    expect_values(&mut server.client()?, 0..end + 1000, VALUE_BYTES)
}

#[test]
fn a_quota_that_can_be_asked_for_keeps_its_reserve() -> Result<()> {
    let (server, _folder) = start(48, true, &[])?;
    let mut client = server.client()?;
    let (end, refusal) = fill_up(&mut client, 0, VALUE_BYTES, 48 << 20)?;
    assert_eq!(refusal, FULL);
    assert!(end * VALUE_BYTES as u64 > 28 << 20, "only {end} keys fit");
    delete(&mut client, 0..end / 2)?;
    wait_for_writes(&mut client).with_context(|| server.log_tail())
}
