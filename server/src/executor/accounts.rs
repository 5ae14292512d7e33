//! The end of a request: what is counted and shown of it, and whether its reply is sent.

use std::time::Instant;

use thermocline_storage::Position;

use super::Executor;
use crate::io::output::Mark;
use crate::state::client::Replies;
use crate::state::command::{
    Command, {self},
};
use crate::state::introspection::{Sample, Standing, Tier};

impl Executor<'_> {
    /// Counts a command that has run to its end. That moment is also the start of the next.
    #[inline]
    pub(super) fn count(&mut self, command: &'static Command, mark: Mark) {
        let (now, client) = (Instant::now(), &mut self.client);
        let duration = now - self.started.replace(now).unwrap_or(now);
        client.note_activity(command.name, now);
        let (nanos, lookups) =
            (duration.as_nanos() as u64, std::mem::take(&mut self.session.lookups));
        let tier = if self.session.has_met_cold_tier() { Tier::Cold } else { Tier::Hot };
        let is_about_data = command.is_data() || !command.keys.is_empty() || command.name == "exec";
        let (has_failed, tier) = (self.output.is_error_at(mark), is_about_data.then_some(tier));
        let sample = Sample { command, nanos, lookups, has_failed, tier };
        client.meter.note(self.server, &client.mailbox, (sample, self.requests.get(self.next)));
    }

    /// Counts a request that may not run.
    #[cold]
    pub(super) fn count_refusal(&mut self) {
        let command = command::find(self.requests.get(self.next)).ok();
        self.client.last_command = command.map(|command| command.name);
        if let Some(command) = command {
            self.server.introspection.ledger.lock().of(command).rejected += 1;
        }
    }

    /// Moves on from a request that was queued or refused, with its reply at `mark`.
    pub(super) fn pass_over(&mut self, mark: Mark) {
        let now = Instant::now();
        (self.started, self.client.active_at) = (Some(now), Some(now));
        self.advance(mark, false);
    }

    /// Moves on from a request whose reply is at `mark`.
    #[inline]
    pub(super) fn advance(&mut self, mark: Mark, is_push: bool) {
        self.count_errors();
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
        if self.waiter.as_ref().is_some_and(|waiter| waiter.command.may_propagate()) {
            self.client.written_offset = u64::MAX;
        }
        if let Some(waiter) = self.waiter.take().filter(|_| self.output.is_error_at(mark)) {
            self.server.introspection.ledger.lock().of(waiter.command).failed += 1;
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
            self.server.introspection.ledger.lock().errors.merge(errors);
        }
    }

    /// Lets others see what the latest batch of requests has done.
    #[inline]
    pub(super) fn publish(&mut self) {
        let introspection = &self.server.introspection;
        self.count_errors();
        self.client.meter.flush(introspection);
        let standing = Standing::of(&self.client, self.session.db, self.output.protocol);
        self.client.mailbox.profile.publish(standing, &introspection.census);
    }

    /// Sends monitors the current command and those inside it, to be shown once `position` is safe.
    #[cold]
    pub(super) fn show_to_monitors(&mut self, command: &Command, position: Position) {
        let (client, request) = (&mut self.client, self.requests.get(self.next));
        client.trace.add(0, (command, request), self.session.db, Some(&client.mailbox.endpoints));
        self.server.introspection.monitors.show(std::mem::take(&mut client.trace), position);
    }
}
