//! Six times as much data as memory: recovery, cold reads and size on disk.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use thermocline_tests::Program::{Kvrocks, Redis};
use thermocline_tests::Reply;

use super::Scenario;
use crate::data::{self, Profile, user};
use crate::load::{Argument, Load, PATIENCE, Request, Turn};
use crate::machine::{self, PageCache};
use crate::random::spread;
use crate::sample::{Metric, Sample};
use crate::stage::Stage;
use crate::subject::{Fsync, Setup, Subject};
use crate::target::{Base, Target};

pub const SCENARIO: Scenario = Scenario {
    name: "profiles",
    summary: "3 million JSON values in 128mb: load disk get-unpipelined-warm get-pipelined-warm \
              get-unpipelined-dropped get-pipelined-dropped",
    peers: &[Kvrocks],
    extras: &[Redis],
    run,
};

fn run(stage: &mut Stage) -> Result<()> {
    let plan = stage.plan;
    let count = plan.size(3_000_000, 3_000_000);
    let idle = Duration::from_secs(plan.pick(5, 60));
    stage.describe(format!(
        "{count} JSON profiles of {} bytes. `load` writes them with MSET (each key counts as a \
         request), kills the server at once, and checks DBSIZE and a sample of values. `disk` waits \
         until the directory has kept its size for {idle:?}. Both are one round. The GETs come from \
         50 clients and pick keys evenly.",
        Profile::BYTES
    ));
    stage.start(Setup { memory_mb: 128, fsync: Fsync::Always });
    let targets = [
        Target::at_most(Metric::PeakRss, 1.25, Base::Own(Metric::MaxMemory)),
        Target::at_most(Metric::Recovery, 5.0, Base::Nothing),
    ];
    stage.measure_or_prepare("load", &targets, |subject| load_and_crash(subject, count));

    let compact = Target::at_most(Metric::Disk, 0.5, Base::Own(Metric::RawBytes));
    stage.measure_once("disk", &[compact], |subject| {
        wait_until_idle(subject, idle)?;
        Ok(Sample::default().with(Metric::RawBytes, data::raw_profile_bytes(count)))
    });

    if !stage.wants("get") {
        return Ok(());
    }
    let get = |request: &mut Request, turn: &mut Turn| {
        request.arg("GET").arg(user(turn.below(count)));
    };
    stage.prepare("filling the caches", |subject| {
        PageCache::Warm.apply(subject.server.dir())?;
        subject.send(Load::PIPELINED.requests(plan.size(200_000, 1_000_000)), get).map(drop)
    });
    for (name, load, cache) in [
        ("get-unpipelined-warm", Load::UNPIPELINED, PageCache::Warm),
        ("get-pipelined-warm", Load::PIPELINED, PageCache::Warm),
        ("get-unpipelined-dropped", Load::UNPIPELINED, PageCache::Dropped),
        ("get-pipelined-dropped", Load::PIPELINED, PageCache::Dropped),
    ] {
        // Reads refill a dropped cache, so a faster server must not get more of them.
        let load = match cache {
            PageCache::Warm => load.lasting(plan.trial_time()),
            PageCache::Dropped => load.requests(plan.size(10_000, 20_000)),
        };
        stage.measure(name, &[Target::rate(1.5, Kvrocks)], |subject| {
            cache.apply(subject.server.dir())?;
            subject.run(load, get)
        });
    }
    Ok(())
}

fn load_and_crash(subject: &mut Subject, count: u64) -> Result<Sample> {
    let started = Instant::now();
    data::fill_profiles(subject, count)?;
    let rate = count as f64 / started.elapsed().as_secs_f64();
    let recovery = subject.crash()?;
    // Kvrocks keeps no count of its keys.
    if subject.program != Kvrocks {
        subject.expect_count("DBSIZE", count)?;
    }
    let mut client = subject.client()?;
    // The last writes are the likeliest to be lost.
    for id in (0..1000).flat_map(|turn| [spread(turn, count), count - 1 - turn]) {
        let reply = client.call(&[b"GET".to_vec(), user(id).to_vec()])?;
        ensure!(reply == Reply::bulk(Profile(id).to_vec()), "profile {id} came back as {reply}");
    }
    subject.settle()?;
    Ok(Sample::default()
        .with(Metric::Requests, count as f64)
        .with(Metric::Rate, rate)
        .with(Metric::Recovery, recovery))
}

fn wait_until_idle(subject: &Subject, idle: Duration) -> Result<()> {
    let started = Instant::now();
    loop {
        let before = machine::disk_bytes(subject.server.dir())?;
        thread::sleep(idle);
        subject.settle()?;
        // A server's own log may still grow a little.
        if (machine::disk_bytes(subject.server.dir())? - before).abs() < 1e6 {
            return Ok(());
        }
        ensure!(started.elapsed() < PATIENCE, "the directory still changes after {PATIENCE:?}");
    }
}
