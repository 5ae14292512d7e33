//! What archiving costs a server that is written to as fast as it can be.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use thermocline_tests::Program::Thermocline;

use super::Scenario;
use crate::data::{self, Profile, user};
use crate::load::{Load, PATIENCE};
use crate::sample::Metric;
use crate::stage::Stage;
use crate::subject::{Fsync, Setup, Subject};
use crate::target::{Base, Target};

pub const SCENARIO: Scenario = Scenario {
    name: "archive",
    summary: "Pipelined SET with an archive, against a server without one: set",
    peers: &[],
    extras: &[],
    run,
};

fn run(stage: &mut Stage) -> Result<()> {
    let keys = stage.plan.size(100_000, 100_000);
    // A round must be several times as long as `archive-interval`, or the sending falls after it.
    let seconds = stage.plan.pick(6, 20);
    stage.describe(format!(
        "50 clients, 16 requests deep, overwrite {keys} hot JSON profiles for {seconds} s. The archive \
         is a folder on the same disk, with the default settings. Server CPU counts until it has all."
    ));
    stage.keep_only(Thermocline);
    let load = Load::PIPELINED.lasting(Duration::from_secs(seconds));
    let setup = Setup { memory_mb: 1024, fsync: Fsync::EverySecond };
    let prepare =
        |subject: &mut Subject| data::fill_profiles(subject, keys).and_then(|()| catch_up(subject));
    let write = |subject: &mut Subject| {
        subject.with_costs(|subject| {
            let sample = subject.send(load, |request, turn| {
                request.arg("SET").arg(user(turn.below(keys))).arg(Profile(turn.below(1 << 24)));
            })?;
            catch_up(subject).map(|()| sample)
        })
    };
    let mut plain = Subject::start(Thermocline, setup)?;
    prepare(&mut plain)?;
    stage.start_with(setup, |_| vec![("archive", "archive".into())]);
    stage.prepare("loading", prepare);
    // The target is finer than the drift of a machine's speed, so the two servers take turns.
    let target = Target::at_least(Metric::RateRatio, 0.9, Base::Nothing);
    stage.measure_rounds("set", &[target], stage.plan.rounds_or(5, 9), |archived| {
        let without = write(&mut plain)?.get(Metric::Rate);
        plain.rest()?;
        let sample = write(archived)?;
        archived.rest()?;
        let ratio = sample.get(Metric::Rate).zip(without).map(|(with, without)| with / without);
        Ok(sample.with(Metric::RateRatio, ratio))
    });
    Ok(())
}

/// Waits until any archive has every write. One that has skipped some fails the row.
fn catch_up(subject: &Subject) -> Result<()> {
    let (figure, started) = (|field| subject.info_figure("persistence", field), Instant::now());
    if figure("archive_enabled")? == 0.0 {
        return Ok(());
    }
    while figure("archive_lag_seconds")? > 0.0 {
        ensure!(started.elapsed() < PATIENCE, "the archive does not catch up");
        thread::sleep(Duration::from_millis(50));
    }
    ensure!(figure("archive_gaps")? == 0.0, "the archive has a gap");
    Ok(())
}
