//! Power cuts. The real binary runs under a recorder, which kills it at a chosen change to a file.
//! A model of the disk then drops or tears whatever was not synced.

mod disk;
mod machine;
mod operations;
mod workloads;

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;

use self::disk::Fate;
use self::machine::{Machine, Trap};
use super::{Workload, verify_key_count, work_until};
use crate::support::{TINY, knob, seed};

const ANY_FATE: &[Fate] = &[Fate::Kept, Fate::Dropped, Fate::Torn, Fate::Torn, Fate::Gapped];

/// More than a start makes.
const CHANGES_IN_A_START: u32 = 90;

/// Each crash leaves more data to check, so a long run starts afresh this often.
const CRASHES_PER_MACHINE: usize = 24;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Moment {
    Journal,
    Checkpoint,
    SegmentChange,
    LargeResult,
    BulkRemoval,
    Recovery,
    Drafts,
}

impl Moment {
    const ALL: [Self; 7] = [
        Self::Journal,
        Self::Checkpoint,
        Self::SegmentChange,
        Self::LargeResult,
        Self::BulkRemoval,
        Self::Recovery,
        Self::Drafts,
    ];

    fn trap(self, rng: &mut Rng) -> Trap {
        let (pattern, skipped_max, more_max) = match (self, rng.u8(..3)) {
            (Self::Journal, _) => ("* *.journal *", 60, 0),
            // A checkpoint reaches the disk with the next flush.
            (Self::Checkpoint | Self::Recovery, 0) => ("write */MANIFEST*", 3, 3),
            (Self::Checkpoint | Self::Recovery, _) => ("create *.sst *", 12, 30),
            (Self::SegmentChange, 0) => ("create *.journal *", 0, 6),
            (Self::SegmentChange, 1) => ("write *.journal 0", 0, 10),
            (Self::SegmentChange, _) => ("remove *.journal *", 0, 6),
            (Self::LargeResult, _) => ("sync */MANIFEST*", 2, 3),
            (Self::BulkRemoval, _) => ("sync *.journal *", 30, 1),
            (Self::Drafts, 0) => ("create *.draft *", 3, 60),
            (Self::Drafts, 1) => ("link *.draft *", 3, 12),
            (Self::Drafts, _) => ("remove *.draft *", 1, 12),
        };
        Trap { pattern, skipped: rng.u32(..=skipped_max), more: rng.u32(..=more_max) }
    }

    /// This is also what a long command holds before it spills, or commits a step.
    fn dirty_size(self, rng: &mut Rng) -> &'static str {
        match self {
            Self::Journal => ["16kb", "4mb"][rng.usize(..2)],
            Self::SegmentChange => "1mb",
            Self::Drafts => "32mb",
            _ => "16kb",
        }
    }
}

struct Trial {
    machine: Machine,
    loses_nothing: bool,
    fates: &'static [Fate],
    small: Vec<Box<dyn Workload>>,
    blobs: Box<dyn Workload>,
    bulk: Box<dyn Workload>,
    pages: Box<dyn Workload>,
    rng: Rng,
}

impl Trial {
    fn new(policy: &str, ignored_syncs: &str, mut rng: Rng) -> Result<Self> {
        let forms = if rng.bool() { TINY } else { &[("index-node-size", "128")] };
        let settings = [forms, &[("appendfsync", policy), ("maxmemory", "64mb")]].concat();
        // Small enough for the bulk commands to be long ones, with blobs that are one row each.
        let sizes = [
            ("inline-work-limit", "300"),
            ("string-max-inline-size", "32kb"),
            ("string-chunk-size", "8kb"),
        ];
        // On a small disk, segments are short and flushes are frequent.
        let disk = [("maxdisk", if rng.u8(..4) == 0 { "0" } else { "256mb" })];
        let machine = Machine::new(&[&settings[..], &sizes, &disk].concat(), ignored_syncs)?;
        let (loses_nothing, mut small) = (policy == "always", super::workloads());
        small.extend([workloads::ledger(), workloads::documents()]);
        small.retain(|workload| loses_nothing || workload.allow_loss());
        let (blobs, bulk, pages) = (workloads::blobs(), workloads::bulk(), workloads::pages());
        Ok(Self { machine, loses_nothing, fates: ANY_FATE, small, blobs, bulk, pages, rng })
    }

    /// Sometimes only the process dies, and what it left unsynced is at risk in the next crash.
    fn suffer(&mut self, trap: &Trap) -> Result<()> {
        self.machine.wait_for_trap().with_context(|| format!("{trap:?}"))?;
        if self.fates != ANY_FATE || self.rng.u8(..8) > 0 {
            self.machine.lose_power(self.fates, &mut self.rng)?;
        }
        Ok(())
    }

    /// Crashes a start, or what goes on in the background just after it.
    fn crash_start(&mut self) -> Result<()> {
        let trap = Trap { pattern: "*", skipped: 0, more: self.rng.u32(..CHANGES_IN_A_START) };
        self.machine.start_into(&trap)?;
        self.suffer(&trap)
    }

    /// Gives each workload the data that its checks count on.
    fn start(&mut self) -> Result<()> {
        self.machine.server.start_again()?;
        let mut client = self.machine.server.client()?;
        for workload in &self.small {
            for index in 0..workload.clients() {
                workload.step(index, &mut client, &mut self.rng)?;
            }
        }
        Ok(())
    }

    /// Returns the report of `thermocline check` on what the crash left.
    fn crash(&mut self, moment: Moment) -> Result<String> {
        let trap = moment.trap(&mut self.rng);
        self.crash_at(moment, &trap)
    }

    fn crash_at(&mut self, moment: Moment, trap: &Trap) -> Result<String> {
        let dirty_size = moment.dirty_size(&mut self.rng);
        let mut client = self.machine.server.client()?;
        client.run_ok(&format!("CONFIG SET max-dirty-size {dirty_size}"))?;
        if moment == Moment::Drafts {
            // A small disk would keep checkpoints small.
            client.run_ok("CONFIG SET maxdisk 0")?;
        }
        // A first write, which is no change of segment, and a checkpoint, which syncs it.
        client.run("INCR pokes")?.integer()?;
        client.run_ok("DEBUG EVICT")?;

        let mut busy: Vec<_> = self.small.iter().map(Box::as_ref).collect();
        self.rng.shuffle(&mut busy);
        match moment {
            Moment::Journal => {}
            Moment::Checkpoint | Moment::Recovery => busy.insert(0, &*self.bulk),
            Moment::SegmentChange => busy = vec![&*self.blobs, busy[0]],
            Moment::LargeResult | Moment::BulkRemoval => busy = vec![&*self.bulk],
            Moment::Drafts => busy = vec![&*self.pages, busy[0]],
        }
        busy.truncate(6);
        work_until(&mut self.machine.server, &busy, &mut self.rng, |server, work| {
            work.expect_crash();
            self.machine.recorder.set_trap(trap)?;
            server.wait().map(drop)
        })
        .with_context(|| format!("{trap:?}"))?;
        self.suffer(trap)?;
        if moment == Moment::Recovery || (moment == Moment::Drafts && self.rng.bool()) {
            (0..self.rng.u8(1..4)).try_for_each(|_| self.crash_start())?;
        }
        let report = self.machine.server.check()?;
        self.verify().map(|()| report)
    }

    fn verify(&mut self) -> Result<()> {
        self.machine.server.start_again()?;
        let mut client = self.machine.server.client()?;
        for workload in self.small.iter().chain([&self.blobs, &self.bulk, &self.pages]) {
            if !self.loses_nothing {
                workload.allow_loss();
            }
            workload.verify(&mut client).with_context(|| workload.name().to_owned())?;
        }
        verify_key_count(&mut client)
    }
}

fn crash_count() -> Result<usize> {
    knob("THERMOCLINE_POWER_CUTS", Moment::ALL.len())
}

#[test]
fn fsync_always() -> Result<()> {
    survives("always")
}

#[test]
fn fsync_everysec() -> Result<()> {
    survives("everysec")
}

#[test]
fn fsync_no() -> Result<()> {
    survives("no")
}

fn survives(policy: &str) -> Result<()> {
    let (seed, crashes) = (seed()?, crash_count()?);
    let mut rng = Rng::with_seed(seed + policy.len() as u64 * 1000);
    let mut met = BTreeMap::new();
    for first in (0..crashes).step_by(CRASHES_PER_MACHINE) {
        let mut trial = Trial::new(policy, "", rng.fork())?;
        let started = trial.crash_start().and_then(|()| trial.start());
        started.with_context(|| format!("first start. {}", trial.machine.server.log_tail()))?;
        let end = crashes.min(first + CRASHES_PER_MACHINE);
        for (crash, moment) in (first..end).zip(Moment::ALL.into_iter().cycle()) {
            let report = trial.crash(moment).with_context(|| {
                format!(
                    "seed {seed}, crash {crash}, {moment:?}. {}",
                    trial.machine.server.log_tail()
                )
            })?;
            for sign in ["torn writes", "torn end of the list", "large results", "bulk removals"] {
                *met.entry(sign).or_insert(0) += usize::from(report.contains(sign));
            }
        }
        println!("{policy}: survived {end} crashes, which left {met:?}");
    }
    Ok(())
}

/// The trials would be worthless if they passed without the syncs.
#[test]
fn each_missing_sync_is_noticed() -> Result<()> {
    for (ignored, symptoms) in [
        ("*.journal", &["no prefix of the writes"][..]),
        ("./thermocline/journal", &["no prefix of the writes"]),
        ("*.sst", &[".sst"]),
        ("*/MANIFEST*", &["MANIFEST"]),
        ("./thermocline/cold", &["thermocline/cold", "missing"]),
    ] {
        let mut trial = Trial::new("always", ignored, Rng::with_seed(seed()?))?;
        (trial.small, trial.fates) = (vec![workloads::ledger()], &[Fate::Dropped]);
        trial.start()?;
        let Err(failure) = trial.crash(Moment::Journal) else { bail!("{ignored} needs no sync") };
        let failure = format!("{failure:#}");
        ensure!(symptoms.iter().any(|it| failure.contains(it)), "{ignored}: {failure}");
    }
    Ok(())
}

/// RocksDB by itself refuses a `MANIFEST` that grew before all of its sectors were written.
#[test]
fn a_torn_list_of_tables_does_not_stop_the_start() -> Result<()> {
    let mut trial = Trial::new("always", "", Rng::with_seed(seed()?))?;
    (trial.small, trial.fates) = (vec![workloads::ledger()], &[Fate::Gapped]);
    trial.start()?;
    let report = trial.crash_at(
        Moment::LargeResult,
        &Trap { pattern: "sync */MANIFEST*", skipped: 1, more: 0 },
    )?;
    ensure!(report.contains("torn end of the list"), "{report}");
    Ok(())
}
