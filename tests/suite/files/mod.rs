//! The whole data set to and from Redis's files.

mod first_start;
mod saves;
mod tools;

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use anyhow::{Result, ensure};
use thermocline_tests::peers::{redis_tool, skip_without};
use thermocline_tests::process::wait_for;
use thermocline_tests::server::Settings;
use thermocline_tests::{Client, Program, Reply, Server};

use crate::dumps::{DATASET, run_all};
use crate::support::{NO_FSYNC, TINY, expect};

const MORE: &str = r##"
    FUNCTION LOAD "#!lua name=greetings\nredis.register_function('hello', function() return 7 end)"
    HSET session token t user u
    HPEXPIREAT session 4102444800000 FIELDS 1 token
    PFADD visitors a b c
    GEOADD places 13.4 52.5 berlin
    SELECT 9
    SET other database PXAT 4102444800001
    SELECT 0
"##;

/// What a digest leaves out.
const DETAILS: [&str; 7] = [
    "PEXPIRETIME expiring-string",
    "HPEXPIRETIME session FIELDS 2 token user",
    "XINFO GROUPS stream",
    "XINFO GROUPS empty-stream",
    "XPENDING stream readers",
    "FUNCTION LIST WITHCODE",
    "FCALL hello 0",
];

fn fill_with_every_type(client: &mut Client) -> Result<()> {
    run_all(client, DATASET)?;
    run_all(client, MORE)
}

/// Equal for servers that hold the same data.
fn summary(server: &Server) -> Result<Vec<Reply>> {
    let mut client = server.client()?;
    ["DEBUG DIGEST"].iter().chain(&DETAILS).map(|line| client.run(line)).collect()
}

/// A server that is not running, with nothing in its directory.
fn unstarted(program: Program, settings: Settings) -> Result<Server> {
    let mut server = Server::start(program, settings)?;
    server.kill()?;
    fs::remove_dir_all(server.dir())?;
    fs::create_dir(server.dir())?;
    Ok(server)
}

/// A new server whose `dump.rdb` is a copy of `rdb`.
fn started_on(program: Program, settings: Settings, rdb: &Path) -> Result<Server> {
    let mut server = unstarted(program, settings)?;
    fs::copy(rdb, server.dir().join("dump.rdb"))?;
    server.start_again().map(|()| server)
}

/// Returns what a command printed, as `Err` if it failed.
fn outcome(command: &mut Command) -> Result<Result<String, String>> {
    let output = command.output()?;
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    ensure!(output.status.code().is_some(), "{command:?} ended with {}: {text}", output.status);
    Ok(if output.status.success() { Ok(text) } else { Err(text) })
}

fn succeed(command: &mut Command) -> Result<String> {
    outcome(command)?.map_err(|text| anyhow::anyhow!("{command:?} failed: {text}"))
}

#[track_caller]
fn expect_failure(command: &mut Command, cause: &str) -> Result<()> {
    let result = outcome(command)?;
    assert!(result.as_ref().is_err_and(|text| text.contains(cause)), "no {cause:?} in {result:?}");
    Ok(())
}

fn check_rdb(path: &Path) -> Result<()> {
    succeed(Command::new(redis_tool("redis-check-rdb")?).arg(path)).map(drop)
}

fn wait_for_save(client: &mut Client) -> Result<()> {
    crate::support::wait_for_info(client, "rdb_bgsave_in_progress", 0)?;
    assert_eq!(client.info("persistence", "rdb_last_bgsave_status")?, "ok");
    Ok(())
}

/// The `number`th transaction of a writer, which touches every type.
fn write_step(client: &mut Client, number: u64) -> Result<()> {
    let (id, some) = (number + 1, number % 300);
    let lines = format!(
        "MULTI\nINCR steps\nRPUSH queue {id}\nLTRIM queue -200 -1\nHINCRBY counts f{some} {id}\n\
         ZINCRBY board 1.5 m{some}\nSADD seen s{id}\nSREM seen s{some}\nXADD log {id}-1 n {id}\n\
         SET k{some} {id} PXAT 4102444800000\nDEL k{}\nEXEC",
        number * 7 % 300
    );
    let replies = client.pipeline(lines.lines().map(|it| it.split(' ').collect::<Vec<_>>()))?;
    ensure!(!replies.iter().flat_map(Reply::leaves).any(Reply::is_error), "{replies:?}");
    Ok(())
}

/// Runs `work` while a writer takes its steps from `first` on. Some come before, and some after.
fn under_writes(server: &Server, first: u64, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let (next, is_over) = (AtomicU64::new(first), AtomicBool::new(false));
    let mut client = server.client()?;
    let let_write = |count| {
        let goal = next.load(Relaxed) + count;
        wait_for("the writer", || Ok((next.load(Relaxed) >= goal).then_some(())))
    };
    std::thread::scope(|threads| {
        let writer = threads.spawn(|| {
            while !is_over.load(Relaxed) {
                write_step(&mut client, next.fetch_add(1, Relaxed))?;
            }
            anyhow::Ok(())
        });
        let outcome = let_write(300).and_then(|()| work()).and_then(|()| let_write(10));
        is_over.store(true, Relaxed);
        writer.join().expect("the writer has panicked").and(outcome)
    })
}

fn steps_in(server: &Server) -> Result<u64> {
    Ok(server.client()?.run("GET steps")?.text()?.parse()?)
}

/// A third Redis takes exactly the steps that each file holds, to show what that moment looked like.
#[test]
fn from_redis_and_back_under_writes_the_digest_is_the_same() -> Result<()> {
    if skip_without(Program::Redis)? {
        return Ok(());
    }
    for settings in [&[], TINY] {
        let [redis, model] =
            [Server::start(Program::Redis, &[])?, Server::start(Program::Redis, &[])?];
        let (mut origin, mut modeller) = (redis.client()?, model.client()?);
        fill_with_every_type(&mut origin)?;
        fill_with_every_type(&mut modeller)?;
        under_writes(&redis, 0, || {
            expect(&mut origin, "BGSAVE", "+Background saving started")?;
            wait_for_save(&mut origin)
        })?;

        let mut ours = unstarted(Program::Thermocline, &[NO_FSYNC, settings].concat())?;
        succeed(&mut ours.tool("import", redis.dir().join("dump.rdb"))?)?;
        ours.check()?;
        ours.start_again()?;
        let imported = steps_in(&ours)?;
        assert!(imported < steps_in(&redis)?);
        (0..imported).try_for_each(|number| write_step(&mut modeller, number))?;
        assert_eq!(summary(&ours)?, summary(&model)?);

        under_writes(&ours, imported, || ours.client()?.run_ok("SAVE"))?;
        let dump = ours.dir().join("dump.rdb");
        check_rdb(&dump)?;
        let fresh = started_on(Program::Redis, &[], &dump)?;
        let (saved, last) = (steps_in(&fresh)?, steps_in(&ours)?);
        assert!(imported < saved && saved < last);
        (imported..saved).try_for_each(|number| write_step(&mut modeller, number))?;
        assert_eq!(summary(&fresh)?, summary(&model)?);

        ours.kill()?;
        succeed(&mut ours.tool("export", &dump)?)?;
        (saved..last).try_for_each(|number| write_step(&mut modeller, number))?;
        assert_eq!(summary(&started_on(Program::Redis, &[], &dump)?)?, summary(&model)?);
    }
    Ok(())
}
