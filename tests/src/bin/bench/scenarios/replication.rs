//! What a replica costs: its first copy, and the primary's speed from then on.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use thermocline_tests::Program::{Redis, Thermocline};

use super::Scenario;
use crate::data::{self, Profile, user};
use crate::load::{Load, PATIENCE};
use crate::machine;
use crate::sample::{Metric, Sample};
use crate::stage::Stage;
use crate::subject::{Fsync, Setup, Subject};
use crate::target::{Base, Target};

pub const SCENARIO: Scenario = Scenario {
    name: "replication",
    summary: "With a replica of the same program: set copy",
    peers: &[Redis],
    extras: &[],
    run,
};

fn run(stage: &mut Stage) -> Result<()> {
    let memory_mb = stage.plan.pick(64, 128);
    let large = (10 * (memory_mb << 20)) / Profile::BYTES as u64;
    let (hot, large) = (stage.plan.size(100_000, 100_000), stage.plan.size(large, large));
    stage.describe(format!(
        "`set` has 50 clients, 16 requests deep, overwrite {hot} hot JSON profiles while a replica \
         on the same machine follows. `copy` gives a new replica {large} of them, ten times \
         `maxmemory`, in one round; each key counts as a request. Redis holds them all in memory, \
         twice, so it copies only at full size."
    ));
    measure_writes(stage, hot);
    if !stage.plan.full {
        stage.keep_only(Thermocline);
    }
    measure_copy(stage, Setup { memory_mb, fsync: Fsync::EverySecond }, large);
    Ok(())
}

fn measure_writes(stage: &mut Stage, keys: u64) {
    if !stage.wants_row("set") {
        return;
    }
    let setup = Setup { memory_mb: 1024, fsync: Fsync::EverySecond };
    let load = Load::PIPELINED.lasting(stage.plan.trial_time());
    let mut replicas = Vec::new();
    stage.start(setup);
    stage.prepare("loading", |primary| {
        data::fill_profiles(primary, keys)?;
        replicas.push(attach(primary, Subject::start(primary.program, setup)?)?);
        Ok(())
    });
    stage.measure("set", &[Target::rate(0.9, Redis)], |primary| {
        let sample = primary.run(load, |request, turn| {
            request.arg("SET").arg(user(turn.below(keys))).arg(Profile(turn.below(1 << 24)));
        })?;
        // The replica's work must not run on in another server's turn.
        let mut client = primary.client()?;
        client.run_ok("SET last 1")?;
        ensure!(
            client.run("WAIT 1 0")?.integer()? == 1 && client.info("stats", "sync_full")? == "1"
        );
        Ok(sample)
    });
}

fn measure_copy(stage: &mut Stage, setup: Setup, keys: u64) {
    if !stage.wants_row("copy") {
        return;
    }
    stage.start(setup);
    stage.prepare("loading", |primary| data::fill_profiles(primary, keys));
    let targets = [Metric::PeakRss, Metric::ReplicaPeakRss]
        .map(|metric| Target::at_most(metric, 1.15, Base::Own(Metric::MaxMemory)));
    stage.measure_once("copy", &targets, |primary| {
        primary.forget_peak_rss()?;
        let (replica, started) = (Subject::start(primary.program, setup)?, Instant::now());
        let replica = attach(primary, replica)?;
        let seconds = started.elapsed().as_secs_f64();
        replica.expect_count("DBSIZE", keys)?;
        Ok(Sample::default()
            .with(Metric::Rate, keys as f64 / seconds)
            .with(Metric::OtherWork, seconds)
            .with(Metric::ReplicaPeakRss, machine::peak_rss(replica.server.pid())?))
    });
}

/// Returns once `replica` has its copy.
pub fn attach(primary: &Subject, replica: Subject) -> Result<Subject> {
    primary.ask("CONFIG SET repl-diskless-sync-delay 0")?;
    replica.ask(&format!("REPLICAOF 127.0.0.1 {}", primary.server.port()))?;
    let (mut client, started) = (replica.client()?, Instant::now());
    while client.info("replication", "master_link_status")? != "up" {
        ensure!(started.elapsed() < PATIENCE, "no copy came. {}", replica.server.log_tail());
        thread::sleep(Duration::from_millis(20));
    }
    Ok(replica)
}
