//! Whether clients of hot keys notice heavy work on other keys.

use std::thread;
use std::time::Instant;

use anyhow::{Result, anyhow, bail, ensure};
use thermocline_tests::Client;

use super::{BOTH_PEERS, Scenario};
use crate::data::{self, player, user};
use crate::load::{Load, Request, Turn};
use crate::sample::{Metric, Sample};
use crate::stage::Stage;
use crate::subject::{Fsync, Setup, Subject};
use crate::target::{Base, Target};

pub const SCENARIO: Scenario = Scenario {
    name: "isolation",
    summary: "Hot GETs beside heavy work: flood scan hits-after-scan union",
    peers: &[],
    extras: BOTH_PEERS,
    run,
};

fn run(stage: &mut Stage) -> Result<()> {
    let plan = stage.plan;
    let (count, hot) = (plan.size(1_000_000, 3_000_000), plan.size(20_000, 20_000));
    let (members, rounds) = (plan.size(500_000, 2_000_000), plan.rounds_or(1, 3));
    stage.describe(format!(
        "8 clients GET {hot} hot keys among {count} JSON profiles. Meanwhile 50 pipelining clients \
         read all keys evenly (`flood`), or one runs a whole SCAN, or a ZUNIONSTORE of {members} \
         members. `hits-after-scan` reads each hot key once, before and after a SCAN that ran \
         alone. Rounds: {rounds}."
    ));
    stage.start(Setup { memory_mb: 128, fsync: Fsync::EverySecond });
    stage.prepare("loading", |subject| data::fill_profiles(subject, count));
    let no_pause = [Target::at_most(Metric::Slowest, 0.05, Base::Nothing)];

    let flood_time = 4 * plan.trial_time();
    stage.measure_rounds("flood", &no_pause, rounds, |subject| {
        let (port, seed) = (subject.server.port(), subject.next_seed());
        hot_gets_beside(subject, hot, move || {
            Load::PIPELINED.lasting(flood_time).send(port, seed, get_among(count)).map(drop)
        })
    });
    stage.measure_rounds("scan", &no_pause, rounds, |subject| {
        let client = subject.client()?;
        hot_gets_beside(subject, hot, move || scan(client, count))
    });
    let survives = Target::at_least(Metric::HitRate, 0.95, Base::Own(Metric::HitRateBefore));
    stage.measure_rounds("hits-after-scan", &[survives], rounds, |subject| {
        let before = heat(subject, hot)?.get(Metric::HitRate);
        scan(subject.client()?, count)?;
        Ok(sweep(subject, hot)?.with(Metric::HitRateBefore, before))
    });

    if stage.wants_row("union") {
        stage.prepare("loading boards", |subject| {
            data::fill_board(subject, "east", members / 2)?;
            subject.fill(&["ZADD", "west"], members / 2, |request, id| {
                request.arg(data::score(id)).arg(player(members + id));
            })
        });
    }
    stage.measure_rounds("union", &no_pause, rounds, |subject| {
        subject.ask("DEL both")?;
        let mut client = subject.client()?;
        hot_gets_beside(subject, hot, move || {
            let stored = client.run("ZUNIONSTORE both 2 east west")?.integer()?;
            ensure!(stored == members as i64, "the union has {stored} members, not {members}");
            Ok(())
        })
    });
    Ok(())
}

fn get_among(keys: u64) -> impl Fn(&mut Request, &mut Turn) {
    move |request, turn| _ = request.arg("GET").arg(user(turn.below(keys)))
}

/// Reads each hot key once.
fn sweep(subject: &mut Subject, hot: u64) -> Result<Sample> {
    subject.run(Load::PIPELINED.requests(hot), |it, turn| _ = it.arg("GET").arg(user(turn.number)))
}

/// Reads the hot keys often enough for any cache to keep them, and measures the last time.
fn heat(subject: &mut Subject, hot: u64) -> Result<Sample> {
    sweep(subject, hot)?;
    sweep(subject, hot)?;
    sweep(subject, hot)
}

/// Measures hot GETs for as long as `work` runs on another thread.
pub fn hot_gets_beside(
    subject: &mut Subject,
    hot: u64,
    work: impl FnOnce() -> Result<()> + Send + 'static,
) -> Result<Sample> {
    heat(subject, hot)?;
    let started = Instant::now();
    let worker = thread::spawn(move || work().map(|()| started.elapsed().as_secs_f64()));
    let sample = subject.send(Load::new(8, 1).until(&|| worker.is_finished()), get_among(hot));
    let seconds = worker.join().map_err(|_| anyhow!("the other work panicked"))??;
    subject.settle()?;
    Ok(sample?.with(Metric::OtherWork, seconds))
}

fn scan(mut client: Client, keys: u64) -> Result<()> {
    let (mut cursor, mut seen) = ("0".to_owned(), 0);
    loop {
        let reply = client.call(&["SCAN", &cursor, "COUNT", "1000"])?;
        let [next, page] = reply.items()? else { bail!("SCAN => {reply}") };
        (cursor, seen) = (next.text()?.to_owned(), seen + page.items()?.len() as u64);
        if cursor == "0" {
            ensure!(seen >= keys, "SCAN gave {seen} of {keys} keys");
            return Ok(());
        }
    }
}
