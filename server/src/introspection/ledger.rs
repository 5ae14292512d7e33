//! The totals of commands and errors, since the start or `CONFIG RESETSTAT`.

use hdrhistogram::Histogram;
use thermocline_storage::Lookups;

use super::{ErrorCounts, Sample};
use crate::command::{self, Command};

#[derive(Default)]
pub struct Ledger {
    /// By [`Command::index`].
    commands: Vec<Option<Box<Calls>>>,
    pub commands_processed: u64,
    pub lookups: Lookups,
    pub errors: ErrorCounts,
}

/// One command's.
pub struct Calls {
    pub nanos: u64,
    /// Refused before they could run, and so not among the `durations`.
    pub rejected: u64,
    pub failed: u64,
    /// In nanoseconds, within a sixteenth.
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

    /// Those that have been called or refused.
    pub fn commands(&self) -> impl Iterator<Item = (&'static Command, &Calls)> {
        let all = command::all().iter().zip(&self.commands);
        all.filter_map(|(command, calls)| Some((command, calls.as_deref()?)))
    }
}
