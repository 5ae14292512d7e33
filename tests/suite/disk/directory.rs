//! Where the data lies, who can read it, and the files that it takes.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use thermocline_tests::{Program, Server};

use super::*;
use crate::support::{NO_FSYNC, expect};

/// A stopped server with one key, and its data directory.
fn stopped_server() -> Result<(Server, PathBuf)> {
    let mut server = Server::start(Program::Thermocline, NO_FSYNC)?;
    server.client()?.run_ok("SET k 1")?;
    server.stop()?;
    let data = server.dir().join("thermocline");
    Ok((server, data))
}

fn move_contents(from: &Path, to: &Path) -> Result<()> {
    let entries = fs::read_dir(from)?.collect::<Result<Vec<_>, _>>()?;
    fs::create_dir_all(to)?;
    for entry in entries {
        fs::rename(entry.path(), to.join(entry.file_name()))?;
    }
    Ok(())
}

#[test]
fn the_log_says_whether_the_directory_is_new() -> Result<()> {
    let (mut server, _) = stopped_server()?;
    server.start_again()?;
    let log = server.log()?;
    let lines = Vec::from_iter(log.lines().filter(|line| line.contains(" has ")));
    assert!(lines[0].contains("has created a new, empty data directory"), "{log}");
    assert!(lines[1].contains("has opened its data") && lines[1].contains("keys=1"), "{log}");
    Ok(())
}

#[test]
fn data_that_was_restored_into_dir_itself_is_served_unless_there_is_other_data() -> Result<()> {
    let (mut server, data) = stopped_server()?;
    move_contents(&data, server.dir())?;
    server.check()?;
    server.start_again()?;
    expect(&mut server.client()?, "GET k", "\"1\"")?;
    server.stop()?;

    let (_other, other_data) = stopped_server()?;
    move_contents(&other_data, &data)?;
    assert!(server.check().is_err_and(|error| error.to_string().contains("both ")));
    assert!(server.start_again().is_err_and(|error| format!("{error:#}").contains("both ")));
    Ok(())
}

#[test]
fn data_that_was_restored_one_folder_too_deep_is_named() -> Result<()> {
    let (mut server, data) = stopped_server()?;
    move_contents(&data, &data.join("thermocline"))?;
    let is_named = |error: anyhow::Error| format!("{error:#}").contains("one folder too deep");
    assert!(server.check().is_err_and(is_named));
    assert!(server.start_again().is_err_and(is_named));
    assert_eq!(fs::read_dir(&data)?.count(), 1);
    Ok(())
}

#[test]
fn other_users_can_read_neither_the_data_nor_its_copies() -> Result<()> {
    let (mut server, data) = stopped_server()?;
    let is_private = |path: &Path| anyhow::Ok(path.metadata()?.permissions().mode() & 0o007 == 0);
    assert!(is_private(&data)?);
    // As unpacking a backup may leave it.
    fs::set_permissions(&data, Permissions::from_mode(0o755))?;
    server.start_again()?;
    let mut client = server.client()?;
    client.run_ok("SAVE")?;
    let backup = PathBuf::from(client.run("BACKUP copy")?.text()?);
    for path in [data, server.dir().join("dump.rdb"), backup.join("thermocline")] {
        assert!(is_private(&path)?, "{}", path.display());
    }
    Ok(())
}

/// The small cap makes small table files, and so more of them than may be open.
#[test]
fn more_table_files_than_descriptors_are_served_checked_and_exported() -> Result<()> {
    const KEYS: u64 = 3200;
    let mut server = Server::start(Program::Thermocline, &[("maxdisk", "90mb"), NO_FSYNC[0]])?;
    server.limit_open_files(400);
    server.restart()?;
    let mut client = server.client()?;
    expect(&mut client, "CONFIG GET maxclients", r#"["maxclients", "60"]"#)?;
    let _idle = (1..60).map(|_| server.client()).collect::<Result<Vec<_>>>()?;
    assert!(!set(&mut client, 0..KEYS, 20_000, &[])?.iter().any(Reply::is_error));
    expect_values(&mut client, 0..KEYS, 20_000).with_context(|| server.log_tail())?;
    let open_tables = fs::read_dir(format!("/proc/{}/fd", server.pid()))?
        .filter_map(|link| link.ok()?.path().read_link().ok())
        .filter(|path| path.extension().is_some_and(|extension| extension == "sst"));
    assert!(open_tables.count() < 120);
    assert!(files_under(server.dir())?.len() > 150);
    server.kill_and_check()?;
    let export = server.tool("export", server.dir().join("all.rdb"))?.output()?;
    assert!(export.status.success(), "{}", String::from_utf8_lossy(&export.stderr));

    server.limit_open_files(100);
    assert!(server.start_again().is_err_and(|error| format!("{error:#}").contains("ulimit -n")));
    Ok(())
}

/// Each flush lists its file's first and last key, so long names hasten the growth.
#[test]
fn the_list_of_table_files_does_not_grow_with_every_flush() -> Result<()> {
    let server = Server::start(Program::Thermocline, NO_FSYNC)?;
    let (mut client, name) = (server.client()?, "k".repeat(30_000));
    for round in 0..80 {
        client.run_ok(&format!("SET {name} {round}"))?;
        client.run(&format!("BACKUP round-{round}"))?;
        fs::remove_dir_all(server.dir().join(format!("backups/round-{round}")))?;
    }
    for file in files_under(server.dir())? {
        if file.to_string_lossy().contains("MANIFEST") {
            assert!(file.metadata()?.len() < 3 << 20, "{}", file.display());
        }
    }
    Ok(())
}
