//! The samples of one client's commands, which are added to the server's totals in batches.
//!
//! A command inside a script or transaction is only *tentative* until that has ended, since the
//! whole may start again.

use std::collections::VecDeque;

use thermocline_proto::request::Request;
use thermocline_storage::Lookups;

use super::command_log::{Excess, LoggedCommand};
use super::{Charge, Cost, Ledger, ServerStats, Tier};
use crate::state::clients::mailbox::Mailbox;
use crate::state::command::{Command, Flags};
use crate::state::server::Server;

/// More tentative samples than this are summed up, since a script may call commands without end.
const SAMPLES_MAX: usize = 512;

/// The measurements of one finished command.
pub struct Sample {
    pub command: &'static Command,
    pub nanos: u64,
    pub lookups: Lookups,
    pub has_failed: bool,
    /// `None` unless the request read or wrote data.
    pub tier: Option<Tier>,
}

#[derive(Default)]
pub struct Meter {
    samples: Vec<Sample>,
    /// How many of `samples` are certain. The rest are tentative.
    certain: usize,
    /// Tentative figures that few requests need, and that are therefore boxed.
    rare: Option<Box<Rare>>,
}

#[derive(Default)]
struct Rare {
    sums: Ledger,
    slow: VecDeque<LoggedCommand>,
    key_costs: Vec<Charge<Box<[u8]>>>,
}

impl Rare {
    fn charge_keys(&mut self, server: &Server) {
        for charge in self.key_costs.drain(..) {
            server.stats.key_traffic.charge(&charge);
        }
    }
}

impl Meter {
    pub fn shrink(&mut self) {
        self.samples.shrink_to_fit();
    }

    /// Notes a command that ran inside another.
    #[inline]
    pub fn note_inner(&mut self, server: &Server, client: &Mailbox, run: (Sample, Request<'_>)) {
        let (sample, request) = run;
        if server.stats.is_notable(sample.nanos) {
            self.note_slow(server, client, &sample, request);
        }
        self.samples.push(sample);
        if self.samples.len() - self.certain >= SAMPLES_MAX {
            let sums = &mut self.rare.get_or_insert_default().sums;
            for sample in self.samples.drain(self.certain..) {
                sums.enter(sample);
            }
        }
    }

    /// Notes what a command inside `EXEC` has cost its keys.
    #[cold]
    pub fn note_inner_cost(&mut self, server: &Server, run: (&Command, Request<'_>), cost: Cost) {
        let rare = self.rare.get_or_insert_default();
        rare.key_costs.push(Charge::new(run, cost));
        // Should so long a transaction start again, these count twice.
        if rare.key_costs.len() >= SAMPLES_MAX {
            rare.charge_keys(server);
        }
    }

    /// Notes a top-level command, which makes the samples of the commands inside it certain.
    #[inline]
    pub fn note(&mut self, server: &Server, client: &Mailbox, run: (Sample, Request<'_>)) {
        let (sample, request) = run;
        if server.stats.is_notable(sample.nanos) || self.rare.is_some() {
            self.note_rare(server, client, &sample, request);
        }
        self.samples.push(sample);
        self.certain = self.samples.len();
    }

    /// Discards the tentative samples.
    pub fn take_back(&mut self) {
        self.samples.truncate(self.certain);
        self.rare = None;
    }

    /// Adds the samples that are no longer tentative to the server's totals.
    #[inline]
    pub fn flush(&mut self, stats: &ServerStats) {
        if self.certain > 0 {
            let mut ledger = stats.ledger.lock();
            let certain = std::mem::take(&mut self.certain);
            for sample in self.samples.drain(..certain) {
                ledger.enter(sample);
            }
        }
    }

    #[cold]
    fn note_slow(&mut self, server: &Server, client: &Mailbox, run: &Sample, request: Request<'_>) {
        let settings = server.settings();
        if run.nanos >= Excess::Time.threshold(&settings) && run.command.is_in_slowlog() {
            let slow = &mut self.rare.get_or_insert_default().slow;
            slow.push_back(LoggedCommand::new(
                (run.command, request),
                run.nanos / 1000,
                client,
                &settings,
            ));
            slow.drain(..slow.len().saturating_sub(settings.slowlog_max_len));
        }
    }

    #[cold]
    fn note_rare(&mut self, server: &Server, client: &Mailbox, run: &Sample, request: Request<'_>) {
        let ServerStats { ledger, events, .. } = &server.stats;
        let is_fast = run.command.flags.contains(Flags::FAST);
        events.note(if is_fast { "fast-command" } else { "command" }, run.nanos);
        self.note_slow(server, client, run, request);
        if let Some(mut rare) = self.rare.take() {
            rare.charge_keys(server);
            ledger.lock().merge(&rare.sums);
            server
                .stats
                .command_log(Excess::Time)
                .extend(rare.slow, server.settings().slowlog_max_len);
        }
    }
}
