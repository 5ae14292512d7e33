//! How soon the working set is back after a restart, a crash and a promotion.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use thermocline_tests::Program::Thermocline;

use super::Scenario;
use super::replication::attach;
use crate::data::{self, user};
use crate::load::{Load, PATIENCE};
use crate::machine::PageCache;
use crate::sample::{Metric, Sample};
use crate::stage::Stage;
use crate::subject::{Fsync, Setup, Subject};
use crate::target::{Base, Target};

pub const SCENARIO: Scenario = Scenario {
    name: "warm",
    summary: "The time until 90% of reads hit again: restart crash promotion",
    peers: &[],
    extras: &[],
    run,
};

const SETUP: Setup = Setup { memory_mb: 128, fsync: Fsync::EverySecond };

/// One key in so many is in the working set.
const STRIDE: u64 = 10;

/// So few reads do little to warm the server themselves.
const PROBE_READS: u64 = 200;
const PROBE_INTERVAL: Duration = Duration::from_millis(100);

fn run(stage: &mut Stage) -> Result<()> {
    let hot = stage.plan.size(200_000, 200_000);
    stage.describe(format!(
        "{hot} of {} JSON profiles are read five times each on average. Then the server is restarted \
         or killed, or its replica is promoted, with the files dropped from the page cache. From then \
         on it gets {PROBE_READS} reads every {PROBE_INTERVAL:?}, until 90% of those need no disk.",
        STRIDE * hot
    ));
    let targets = [Target::at_most(Metric::Warming, 15.0, Base::Nothing)];
    let use_working_set = |subject: &mut Subject| {
        subject.ask("DEBUG EVICT")?;
        read(subject, hot, 5 * hot)?;
        subject.rest()
    };
    stage.start(SETUP);
    stage.prepare("loading", |subject| data::fill_profiles(subject, STRIDE * hot));
    for (name, is_crash) in [("restart", false), ("crash", true)] {
        stage.measure_once(name, &targets, |subject| {
            use_working_set(subject)?;
            if is_crash { subject.server.kill() } else { subject.server.stop() }?;
            PageCache::Dropped.apply(subject.server.dir())?;
            let started = Instant::now();
            subject.server.start_again()?;
            until_warm(subject, hot, started)
        });
    }
    stage.measure_once("promotion", &targets, |primary| {
        let mut replica = attach(primary, Subject::start(Thermocline, SETUP)?)?;
        use_working_set(primary)?;
        // The replica asks for the list once in a sixteenth of its link's age.
        replica.rest()?;
        PageCache::Dropped.apply(replica.server.dir())?;
        let started = Instant::now();
        replica.ask("REPLICAOF NO ONE")?;
        until_warm(&mut replica, hot, started)
    });
    Ok(())
}

/// Returns the share of the reads that needed no disk.
fn read(subject: &mut Subject, hot: u64, reads: u64) -> Result<f64> {
    let before = subject.info_figure("tiers", "hot_misses")?;
    subject.send(Load::new(4, 50).requests(reads), |request, turn| {
        request.arg("GET").arg(user(STRIDE * turn.below(hot)));
    })?;
    Ok(1.0 - (subject.info_figure("tiers", "hot_misses")? - before) / reads as f64)
}

fn until_warm(subject: &mut Subject, hot: u64, started: Instant) -> Result<Sample> {
    loop {
        let hits = read(subject, hot, PROBE_READS)?;
        if hits >= 0.9 {
            let seconds = started.elapsed().as_secs_f64();
            return Ok(Sample::default()
                .with(Metric::Warming, seconds)
                .with(Metric::HitRate, hits));
        }
        ensure!(started.elapsed() < PATIENCE, "the hit rate is still {hits}");
        thread::sleep(PROBE_INTERVAL);
    }
}
