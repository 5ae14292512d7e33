//! The totals of commands and errors, since the start or `CONFIG RESETSTAT`.

use hdrhistogram::Histogram;
use thermocline_storage::Lookups;

use super::{ErrorCounts, Sample};
use crate::state::command::{self, Command};

#[derive(Default)]
pub struct Ledger {
    /// By [`Command::index`].
    commands: Vec<Option<Box<Calls>>>,
    pub commands_processed: u64,
    pub lookups: Lookups,
    pub errors: ErrorCounts,
    /// By [`Tier`].
    pub tiers: [TierLatency; 2],
}

/// Whether memory alone could answer a request.
#[derive(Clone, Copy)]
pub enum Tier {
    Hot,
    Cold,
}

const BUCKETS: usize = 28;

/// The first bucket ends at 2 to this power, in nanoseconds. Each later bound is twice the
/// previous.
const FIRST_BUCKET_BITS: usize = 7;

#[derive(Default)]
pub struct TierLatency {
    pub buckets: [u64; BUCKETS],
    pub nanos: u64,
}

impl TierLatency {
    /// The bucket's upper bound in seconds, or `None` for the last bucket, which has none.
    pub fn seconds_max(bucket: usize) -> Option<f64> {
        (bucket + 1 < BUCKETS).then(|| (1u64 << (bucket + FIRST_BUCKET_BITS)) as f64 / 1e9)
    }

    #[inline]
    fn record(&mut self, nanos: u64) {
        let bits = (u64::BITS - nanos.leading_zeros()) as usize;
        self.buckets[bits.saturating_sub(FIRST_BUCKET_BITS).min(BUCKETS - 1)] += 1;
        self.nanos += nanos;
    }
}

/// The totals of one command.
pub struct Calls {
    pub nanos: u64,
    /// Refused before they could run, and so not among the `durations`.
    pub rejected: u64,
    pub failed: u64,
    /// In nanoseconds, accurate to one part in sixteen.
    pub durations: Histogram<u64>,
}

impl Default for Calls {
    fn default() -> Self {
        let Ok(durations) = Histogram::new(1) else { unreachable!("one digit is allowed") };
        Self { nanos: 0, rejected: 0, failed: 0, durations }
    }
}

impl Ledger {
    #[inline]
    pub fn of(&mut self, command: &Command) -> &mut Calls {
        let index = usize::from(command.index);
        if index >= self.commands.len() {
            self.commands.resize_with(index + 1, || None);
        }
        self.commands[index].get_or_insert_default()
    }

    #[inline]
    pub(super) fn enter(&mut self, sample: Sample) {
        self.commands_processed += 1;
        self.lookups += sample.lookups;
        if let Some(tier) = sample.tier {
            self.tiers[tier as usize].record(sample.nanos);
        }
        let calls = self.of(sample.command);
        calls.nanos += sample.nanos;
        calls.failed += u64::from(sample.has_failed);
        // The histogram grows to fit any value.
        let _ = calls.durations.record(sample.nanos);
    }

    pub(super) fn merge(&mut self, other: &Self) {
        self.commands_processed += other.commands_processed;
        self.lookups += other.lookups;
        for (command, more) in other.commands() {
            let calls = self.of(command);
            calls.nanos += more.nanos;
            calls.failed += more.failed;
            let _ = calls.durations.add(&more.durations);
        }
    }

    /// The commands that have been called or refused.
    pub fn commands(&self) -> impl Iterator<Item = (&'static Command, &Calls)> {
        let all = command::all().iter().zip(&self.commands);
        all.filter_map(|(command, calls)| Some((command, calls.as_deref()?)))
    }
}
