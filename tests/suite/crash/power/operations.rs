//! Power cuts after an operation that promises a file or a sync, and during an import or an upgrade.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use thermocline_tests::client::encode;
use thermocline_tests::process::wait_for;
use thermocline_tests::{Program, Server};

use super::disk::Fate;
use super::machine::{Machine, Trap};
use super::{ANY_FATE, CHANGES_IN_A_START, crash_count};
use crate::support::{expect, seed};
use crate::{long_names, sample};

#[test]
fn an_answered_backup_and_save_are_on_the_disk() -> Result<()> {
    let mut machine = Machine::new(&[("appendfsync", "no")], "")?;
    machine.server.start_again()?;
    let mut client = machine.server.client()?;
    client.run_ok("SET saved 1")?;
    let copy = Path::new(client.run("BACKUP")?.text()?).join("thermocline");
    client.run_ok("SAVE")?;
    let dump = machine.server.dir().join("dump.rdb");
    let saved = fs::read(&dump)?;
    machine.server.kill()?;
    machine.follow_trace()?;
    machine.lose_power(&[Fate::Dropped], &mut Rng::new())?;
    ensure!(fs::read(&dump)? == saved, "the RDB is not whole");

    let data = machine.server.dir().join("thermocline");
    fs::remove_dir_all(&data)?;
    fs::rename(copy, data)?;
    machine.server.check()?;
    machine.server.start_again()?;
    expect(&mut machine.server.client()?, "GET saved", "\"1\"")
}

#[test]
fn the_clock_and_a_shutdown_sync_what_no_reply_waited_for() -> Result<()> {
    let mut machine = Machine::new(&[("appendfsync", "everysec")], "")?;
    let restart_without_power = |machine: &mut Machine| {
        machine.follow_trace()?;
        machine.lose_power(&[Fate::Dropped], &mut Rng::new())?;
        machine.server.start_again()
    };
    machine.server.start_again()?;
    let mut client = machine.server.client()?;
    let checkpoints = client.info("all", "cuts")?;
    client.run_ok("SET early 1")?;
    // The writes keep an idle server's checkpoint from doing the job.
    let watermark = machine.server.dir().join("thermocline/SYNCED");
    let mut synced = || client.run("INCR busy").and_then(|_| Ok(fs::read(&watermark)?.pop()));
    wait_for("a sync", &mut synced)?;
    ensure!(client.info("all", "cuts")? == checkpoints, "only a checkpoint brought a sync");
    machine.server.kill()?;
    restart_without_power(&mut machine)?;

    client = machine.server.client()?;
    client.run_ok("CONFIG SET appendfsync no")?;
    client.run_ok("SET late 2")?;
    machine.server.stop()?;
    restart_without_power(&mut machine)?;
    expect(&mut machine.server.client()?, "MGET early late", r#"["1", "2"]"#)
}

#[test]
fn an_interrupted_import_is_done_once_and_whole() -> Result<()> {
    let commands: [&[&str]; 3] =
        [&["RPUSH", "list", "a"], &["SET", "text", "b", "EX", "99999"], &["INCR", "count"]];
    let (source, mut append_only) = (Server::start(Program::Thermocline, &[])?, Vec::new());
    commands.iter().for_each(|command| encode(command, &mut append_only));
    source.client()?.pipeline(commands)?;
    source.client()?.run_ok("SAVE")?;
    let dump = fs::read(source.dir().join("dump.rdb"))?;
    let files = [("dump.rdb", "no", dump), ("appendonly.aof", "yes", append_only)];

    let mut rng = Rng::with_seed(seed()?);
    for (name, is_append_only, bytes) in files.iter().cycle().take(crash_count()? / 3) {
        let mut machine =
            Machine::new(&[("appendonly", is_append_only), ("appendfsync", "no")], "")?;
        machine.place(name, bytes)?;
        // The import begins once there is a journal.
        let trap =
            Trap { pattern: "create *.journal *", skipped: 0, more: rng.u32(..CHANGES_IN_A_START) };
        let mut trial = || {
            machine.start_into(&trap)?;
            machine.wait_for_trap()?;
            machine.lose_power(ANY_FATE, &mut rng)?;
            machine.server.check()?;
            machine.server.start_again()?;
            let mut client = machine.server.client()?;
            expect(&mut client, "MGET text count", r#"["b", "1"]"#)?;
            expect(&mut client, "LRANGE list 0 -1", r#"["a"]"#)
        };
        trial().with_context(|| format!("{name}, {trap:?}. {}", machine.server.log_tail()))?;
    }
    Ok(())
}

#[test]
fn an_upgrade_from_format_1_survives_power_cuts() -> Result<()> {
    let files = sample::read_files(&long_names::fixture("killed"))?;
    let mut rng = Rng::with_seed(seed()?);
    for _ in 0..crash_count()? {
        let mut machine = Machine::new(&[], "")?;
        machine.place_all(&files)?;
        // The first change to a file after the search for long names.
        let trap = Trap { pattern: "create */FORMAT.new *", skipped: 0, more: rng.u32(..70) };
        let mut trial = || {
            machine.start_into(&trap)?;
            machine.wait_for_trap()?;
            machine.lose_power(ANY_FATE, &mut rng)?;
            machine.server.check()?;
            machine.server.start_again()?;
            long_names::verify_killed(&machine.server)?;
            machine.server.kill_and_check()
        };
        trial().with_context(|| format!("{trap:?}. {}", machine.server.log_tail()))?;
    }
    Ok(())
}
