//! Commands that must not slow down on large, cold collections, nor after mass deletion.

use std::time::Duration;

use anyhow::Result;

use super::{BOTH_PEERS, Scenario};
use crate::data::{self, user};
use crate::load::Load;
use crate::random::spread;
use crate::sample::{Metric, Sample};
use crate::stage::Stage;
use crate::subject::{Fsync, Setup, Subject};
use crate::target::{Base, Target};

pub const SCENARIO: Scenario = Scenario {
    name: "collections",
    summary: "1 million cold elements: whole- or trimmed-, then ping spop zrandmember zpopmin lpop \
              lindex rename-small rename-large unlink-small unlink-large",
    peers: &[],
    extras: BOTH_PEERS,
    run,
};

const KINDS: [&str; 3] = ["set", "board", "list"];
/// Just past the size at which any server still packs a collection into one value.
const SMALL: u64 = 2000;

fn run(stage: &mut Stage) -> Result<()> {
    let (count, requests) = (stage.plan.size(1_000_000, 1_000_000), stage.plan.size(1000, 1000));
    stage.describe(format!(
        "A set, a board and a list of {count} elements, whole and then with half removed. Each \
         round restarts the server and times its first {requests} requests (or one second of them), \
         from one client. RENAME and UNLINK go once to each of the three, and to three of {SMALL} \
         elements; UNLINK has one round."
    ));
    for phase in ["whole", "trimmed"] {
        if !stage.wants(phase) {
            continue;
        }
        stage.start(Setup { memory_mb: 128, fsync: Fsync::EverySecond });
        stage.prepare("loading", |it| {
            fill(it, "small", SMALL).and_then(|()| fill(it, "large", count))
        });
        let mut length = count;
        if phase == "trimmed" {
            length /= 2;
            stage.prepare("trimming", |subject| trim(subject, length));
        }
        let load = Load::SINGLE.requests(requests).lasting(Duration::from_secs(1));
        measure_picks(stage, phase, load, length);
        measure_whole_keys(stage, phase);
    }
    Ok(())
}

fn fill(subject: &mut Subject, size: &str, count: u64) -> Result<()> {
    subject.fill(&["SADD", &format!("{size}:set")], count, |it, id| _ = it.arg(user(id)))?;
    data::fill_board(subject, &format!("{size}:board"), count)?;
    data::fill_queue(subject, &format!("{size}:list"), count)
}

/// Removes `half`, from the end at which the pops will look.
fn trim(subject: &mut Subject, half: u64) -> Result<()> {
    subject.fill(&["SREM", "large:set"], half, |request, id| _ = request.arg(user(id)))?;
    subject.ask(&format!("ZREMRANGEBYRANK large:board 0 {}", half - 1))?;
    subject.ask(&format!("LTRIM large:list {half} -1"))?;
    let counts = ["SCARD large:set", "ZCARD large:board", "LLEN large:list"];
    counts.iter().try_for_each(|line| subject.expect_count(line, half))
}

fn measure_picks(stage: &mut Stage, phase: &str, load: Load, length: u64) {
    let ping = format!("{phase}-ping");
    stage.measure(&ping, &[], |subject| {
        subject.restart()?;
        subject.run(load, |request, _| _ = request.arg("PING"))
    });
    // The mean, because the median would hide the pops that go to disk.
    let target = [Target::at_most(Metric::Mean, 20.0, Base::Row(ping))];
    for (command, key) in [
        ("lindex", "large:list"),
        ("zrandmember", "large:board"),
        ("spop", "large:set"),
        ("zpopmin", "large:board"),
        ("lpop", "large:list"),
    ] {
        stage.measure(&format!("{phase}-{command}"), &target, |subject| {
            subject.restart()?;
            subject.run(load, |request, turn| {
                request.arg(command).arg(key);
                if command == "lindex" {
                    request.arg(spread(turn.number, length));
                }
            })
        });
    }
}

fn measure_whole_keys(stage: &mut Stage, phase: &str) {
    for command in ["rename", "unlink"] {
        // Single requests are noisy, so "no growth" allows 3x for hundreds of times the elements.
        let flat =
            [Target::at_most(Metric::Median, 3.0, Base::Row(format!("{phase}-{command}-small")))];
        for (size, targets) in [("small", &[][..]), ("large", &flat)] {
            let name = format!("{phase}-{command}-{size}");
            if command == "rename" {
                stage.measure(&name, targets, |subject| rename(subject, size));
            } else {
                stage.measure_once(&name, targets, |subject| unlink(subject, size));
            }
        }
    }
}

fn rename(subject: &mut Subject, size: &str) -> Result<Sample> {
    subject.restart()?;
    let sample = subject.run(Load::SINGLE.requests(KINDS.len() as u64), |request, turn| {
        let kind = KINDS[turn.number as usize];
        request.arg("RENAME").arg((size, (":", kind))).arg(("moved:", kind));
    })?;
    for kind in KINDS {
        subject.ask(&format!("RENAME moved:{kind} {size}:{kind}"))?;
    }
    subject.settle()?;
    Ok(sample)
}

fn unlink(subject: &mut Subject, size: &str) -> Result<Sample> {
    let exists = format!("EXISTS {size}:set {size}:board {size}:list");
    subject.expect_count(&exists, 3)?;
    subject.restart()?;
    let sample = subject.run(Load::SINGLE.requests(KINDS.len() as u64), |request, turn| {
        request.arg("UNLINK").arg((size, (":", KINDS[turn.number as usize])));
    })?;
    subject.expect_count(&exists, 0)?;
    Ok(sample)
}
