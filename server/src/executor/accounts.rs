//! Finishing a request: updating statistics, showing it to monitors, and keeping or muting its
//! reply.

use std::time::{Duration, Instant};

use thermocline_storage::Position;

use super::Executor;
use crate::io::reply_buffer::Mark;
use crate::state::clients::Replies;
use crate::state::clients::profile::ClientState;
use crate::state::command::{self, Command, Flags, Outcome};
use crate::state::stats::{self, Charge, Cost, Sample, Tier, Trace};

/// Times a pipeline's commands with one reading of the clock each: the end of one command is the
/// start of the next. A command that has to run again is timed from its first try.
#[derive(Default)]
pub(super) struct Stopwatch {
    started: Option<Instant>,
}

impl Stopwatch {
    /// Starts the watch, unless it is running.
    #[inline]
    pub fn start(&mut self) {
        self.started.get_or_insert_with(Instant::now);
    }

    #[inline]
    pub fn stop(&mut self) {
        self.started = None;
    }

    /// Returns the time up to `now`, and starts again from there.
    #[inline]
    fn lap(&mut self, now: Instant) -> Duration {
        now - self.started.replace(now).unwrap_or(now)
    }
}

impl Executor<'_> {
    /// Moves on from a command that has run to its end, with its reply at `mark`.
    #[inline]
    pub(super) fn finish(&mut self, command: &'static Command, mark: Mark, outcome: Outcome) {
        let is_push = outcome.is_ok()
            && self.client.replies != Replies::On
            && command.flags.contains(Flags::PUSH_REPLY);
        if let Err(error) = outcome {
            self.take_back(mark);
            error.reply(command.name, &mut self.output);
            if self.server.stats.monitors.has_any() {
                self.show_to_monitors(command, 0);
            }
        }
        self.count(command, mark);
        self.client.end_request(command.name);
        self.advance(mark, is_push);
    }

    /// Drops the reply at `mark`, and all that its command would have done on commit.
    pub(super) fn take_back(&mut self, mark: Mark) {
        self.output.truncate(mark);
        self.output.errors = Default::default();
        self.client.trace = Trace::default();
        self.client.effects = Vec::new();
    }

    #[inline]
    fn count(&mut self, command: &'static Command, mark: Mark) {
        let now = Instant::now();
        let is_about_data = command.is_data() || !command.keys.is_empty() || command.runs_queue();
        let tier = if self.session.has_met_cold_tier() { Tier::Cold } else { Tier::Hot };
        let sample = Sample {
            command,
            nanos: self.stopwatch.lap(now).as_nanos() as u64,
            lookups: std::mem::take(&mut self.session.lookups),
            has_failed: self.output.is_error_at(mark),
            tier: is_about_data.then_some(tier),
        };
        if self.server.stats.key_traffic.is_watched() {
            self.charge_keys(command, sample.nanos, mark);
        }
        let client = &mut self.client;
        client.note_activity(command.name, now);
        client.meter.note(self.server, &client.mailbox, (sample, self.requests.get(self.next)));
    }

    /// Charges a command's cost to its keys. The commands inside `EXEC` are charged one by one.
    #[cold]
    fn charge_keys(&self, command: &Command, nanos: u64, mark: Mark) {
        if !command.runs_queue() {
            let request = self.requests.get(self.next);
            let cost = Cost::new(nanos, request, self.output.len_since(mark));
            self.server.stats.key_traffic.charge(&Charge::<&[u8]>::new((command, request), cost));
        }
    }

    /// Counts a request that may not run.
    #[cold]
    pub(super) fn count_refusal(&mut self) {
        let command = command::find(self.requests.get(self.next)).ok();
        self.client.last_command = command.map(|command| command.name);
        if let Some(command) = command {
            self.server.stats.ledger.lock().of(command).rejected += 1;
        }
    }

    /// Moves on from a request that was queued or refused, with its reply at `mark`.
    pub(super) fn pass_over(&mut self, mark: Mark) {
        let now = Instant::now();
        self.stopwatch.lap(now);
        self.client.active_at = Some(now);
        self.advance(mark, false);
    }

    /// Moves on from a request whose reply is at `mark`.
    #[inline]
    fn advance(&mut self, mark: Mark, is_push: bool) {
        self.count_errors();
        let request = self.requests.get(self.next);
        stats::note_sizes(self.server, &self.client.mailbox, request, self.output.len_since(mark));
        self.is_muted = self.client.replies != Replies::On;
        if self.is_muted {
            if !is_push {
                self.output.truncate(mark);
            }
            self.client.replies = match self.client.replies {
                Replies::SkipTwo => Replies::SkipOne,
                Replies::SkipOne => Replies::On,
                same => same,
            };
        }
        self.next += 1;
    }

    /// Ends the wait of a blocked command, whose reply is at `mark`.
    pub(super) fn end_wait(&mut self, mark: Mark) {
        if let Some(command) = self.wait.end() {
            if command.may_propagate() {
                // Another client's task may have run the command, so the replication offset of its
                // write is unknown. The maximum makes `WAIT` cover the whole stream.
                self.client.written_offset = u64::MAX;
            }
            if self.output.is_error_at(mark) {
                self.server.stats.ledger.lock().of(command).failed += 1;
            }
        }
        self.count_errors();
        if self.is_muted {
            self.output.truncate(mark);
        }
    }

    #[inline]
    fn count_errors(&mut self) {
        if !self.output.errors.is_empty() {
            let errors = std::mem::take(&mut self.output.errors);
            self.server.stats.ledger.lock().errors.merge(errors);
        }
    }

    /// Stops the stopwatch after a batch of requests, so that idle time is charged to no command.
    pub(super) fn end_batch(&mut self) {
        self.stopwatch.stop();
        self.publish();
    }

    /// Updates the statistics and the client's profile, which others can see, after a batch.
    #[inline]
    pub(super) fn publish(&mut self) {
        let stats = &self.server.stats;
        self.count_errors();
        self.client.meter.flush(stats);
        let state = ClientState::of(&self.client, self.session.db, self.output.protocol);
        self.client.mailbox.profile.publish(state, &stats.census);
    }

    /// Sends monitors the current command and those inside it, to be shown once `position` is safe.
    #[cold]
    pub(super) fn show_to_monitors(&mut self, command: &Command, position: Position) {
        let request = self.requests.get(self.next);
        let client = &mut self.client;
        client.trace.add(0, (command, request), self.session.db, Some(&client.mailbox.endpoints));
        self.server.stats.monitors.show(std::mem::take(&mut client.trace), position);
    }
}
