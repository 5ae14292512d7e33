//! `thermocline import`, against sending the same data as commands.

use std::fs;
use std::time::Instant;

use anyhow::{Result, ensure};

use super::Scenario;
use crate::data::{self, Job, user};
use crate::load::{Load, Request};
use crate::random::Shuffle;
use crate::sample::{Metric, Sample};
use crate::stage::Stage;
use crate::subject::{Fsync, Setup, Subject};
use crate::target::{Base, Target};

pub const SCENARIO: Scenario = Scenario {
    name: "import",
    summary: "An RDB against commands: strings hashes board, each also as NAME-commands NAME-save",
    peers: &[],
    extras: &[],
    run,
};

/// As many as Redis puts in one command when it rewrites its append-only file.
const MEMBERS_PER_COMMAND: u64 = 64;

fn run(stage: &mut Stage) -> Result<()> {
    let count = stage.plan.size(1_280_000, 12_800_000);
    stage.describe(format!(
        "{count} JSON profiles, hashes of four fields, or members of one board; each counts as a \
         request. `commands` sends them to an empty server from 4 clients, 256 requests deep, with \
         {MEMBERS_PER_COMMAND} members to a ZADD. `save` writes them with SAVE, and the last row \
         imports that file into an empty directory, and compares digests. One round."
    ));
    compare(stage, "strings", (count, 1), &|it, id| data::set_profile(it.arg("SET"), id));
    compare(stage, "hashes", (count, 1), &|request, id| {
        request.arg("HSET").arg(user(id)).arg("id").arg(id).arg("visits").arg(id % 1000);
        request.arg("friend").arg(user(id + 1)).arg("job").arg(Job(id));
    });
    let order = Shuffle::new(count);
    compare(stage, "board", (count / MEMBERS_PER_COMMAND, MEMBERS_PER_COMMAND), &|it, number| {
        it.arg("ZADD").arg("board");
        let first = number * MEMBERS_PER_COMMAND;
        (first..first + MEMBERS_PER_COMMAND).for_each(|at| data::score_player(it, order.at(at)));
    });
    Ok(())
}

fn compare(
    stage: &mut Stage,
    name: &str,
    (commands, items_each): (u64, u64),
    write: &dyn Fn(&mut Request, u64),
) {
    if !stage.wants(name) {
        return;
    }
    let items = (commands * items_each) as f64;
    let timed = |started: Instant| {
        let rate = items / started.elapsed().as_secs_f64();
        Sample::default().with(Metric::Requests, items).with(Metric::Rate, rate)
    };
    stage.start(Setup { memory_mb: 128, fsync: Fsync::EverySecond });
    let baseline = format!("{name}-commands");
    stage.measure_or_prepare(&baseline, &[], |subject| {
        subject.with_costs(|subject| {
            let (load, started) = (Load::new(4, 256).requests(commands), Instant::now());
            subject.send(load, |request, turn| write(request, turn.number)).map(|_| timed(started))
        })
    });
    stage.measure_or_prepare(&format!("{name}-save"), &[], |subject| {
        subject.with_costs(|subject| {
            let started = Instant::now();
            subject.ask("SAVE").map(|_| timed(started))
        })
    });
    let targets = [
        Target::at_least(Metric::Rate, 3.0, Base::Row(baseline.clone())),
        Target::at_most(Metric::ServerCpu, 0.33, Base::Row(baseline)),
    ];
    stage.measure_once(name, &targets, |subject| import(subject, items));
}

/// Replaces the server's data with that of its last SAVE, which must be the same.
pub fn import(subject: &mut Subject, items: f64) -> Result<Sample> {
    let (digest, dump) = (subject.ask("DEBUG DIGEST")?, subject.server.dir().join("dump.rdb"));
    subject.server.stop()?;
    fs::remove_dir_all(subject.server.dir().join("thermocline"))?;
    let (seconds, cpu_seconds) = subject.run_tool("import", &dump)?;
    fs::remove_file(dump)?;
    subject.server.start_again()?;
    // Compactions that the import has left to the server count too.
    subject.settle()?;
    let cpu_seconds = cpu_seconds + crate::machine::cpu_seconds(subject.server.pid())?;
    ensure!(subject.ask("DEBUG DIGEST")? == digest, "the imported data differs");
    Ok(Sample::default()
        .with(Metric::Requests, items)
        .with(Metric::Rate, items / seconds)
        .with(Metric::ServerCpu, cpu_seconds / items))
}
