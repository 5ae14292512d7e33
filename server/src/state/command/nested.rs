//! Running commands inside another, as `EXEC` does. They share its transaction.
//!
//! Until it commits, that transaction may have to wait for a key and start again. So an inner
//! command's effects outside the data are either deferred (the client's outbox) or undone.

use std::time::Instant;

use thermocline_proto::request::Request;
use thermocline_storage::Stop;

use super::{Command, Context, Error, Flags, Outcome};
use crate::state::clients::output::Output;
use crate::state::events::tracking;
use crate::state::stats::Sample;

pub type Undo = Box<dyn FnOnce(&mut Context<'_, '_>) + Send>;

impl Context<'_, '_> {
    /// Runs `body`, which may [`Context::call`] commands. If it fails, all that they did to the
    /// client and the server is undone. The error must then be passed up, to undo their writes.
    pub fn atomically(
        &mut self,
        out: &mut Output,
        body: impl FnOnce(&mut Self, &mut Output) -> Outcome,
    ) -> Outcome {
        let outer = self.client.undo.replace(Vec::new());
        let db = self.txn.db();
        let protocol = out.protocol;
        let published = self.client.outbox.len();
        let outcome = body(self, out).and_then(|()| out.check());
        let outcome = outcome.and_then(|()| Ok(self.txn.check_journal_space()?));
        let steps = std::mem::replace(&mut self.client.undo, outer).unwrap_or_default();
        if outcome.is_err() {
            for undo in steps.into_iter().rev() {
                undo(self);
            }
            self.txn.select(db);
            out.protocol = protocol;
            self.client.outbox.truncate(published);
        } else if let Some(outer) = &mut self.client.undo {
            outer.extend(steps);
        }
        outcome
    }

    /// Says how to take back a change, should a command around this one fail or start again. The
    /// database, the protocol and the outbox need no such step.
    pub fn on_rollback(&mut self, undo: impl FnOnce(&mut Context<'_, '_>) + Send + 'static) {
        self.client.on_rollback(undo);
    }

    /// Runs one inner command, which never blocks. If it fails it leaves neither writes nor a
    /// reply. An error that [`Error::stops_transaction`] must be passed up.
    pub fn call(
        &mut self,
        command: &'static Command,
        request: Request<'_>,
        out: &mut Output,
    ) -> Outcome {
        let started = Instant::now();
        let mark = out.mark();
        let traced = self.client.trace.end();
        let outcome = self.try_call(command, request, out);
        let Self { server, client, txn } = self;
        let has_failed = outcome.is_err() || out.is_error_at(mark);
        let nanos = started.elapsed().as_nanos() as u64;
        let lookups = txn.take_lookups();
        let sample = Sample { command, nanos, lookups, has_failed, tier: None };
        client.meter.note_inner(server, &client.mailbox, (sample, request));
        if server.stats.monitors.has_any() {
            if outcome.is_err() {
                client.trace.truncate(traced);
            }
            let sender = Some(&client.mailbox.endpoints).filter(|_| !out.is_for_script());
            client.trace.add(traced, (command, request), txn.db(), sender);
        }
        outcome
    }

    fn try_call(&mut self, command: &Command, request: Request<'_>, out: &mut Output) -> Outcome {
        self.txn.take_lookups();
        let mark = out.mark();
        let Self { server, client, txn } = self;
        let outcome = txn.nested(|txn| command.execute(server, client, txn, request, out));
        out.block = None;
        if outcome.is_err() {
            out.truncate(mark);
            // Track the failed command's keys too: the outer reply may depend on the failure.
            if self.client.caching.tracks_reads() && !outcome.as_ref().is_err_and(Error::is_retry) {
                tracking::note_reads(command, request, self.txn);
            }
        }
        match outcome {
            Err(Error::Stop(Stop::Detach)) if self.txn.is_inline() => {
                self.txn.run_alone();
                self.try_call(command, request, out)
            }
            outcome => outcome,
        }
    }

    /// Runs a later command without effect, to add the rows that it would miss to the next load.
    /// Tells whether the command after it can have a dry run too.
    pub fn dry_run(&mut self, command: &Command, request: Request<'_>, out: &mut Output) -> bool {
        if command.is_data() && !command.flags.contains(Flags::RANDOM) {
            let mark = out.begin_reply(false);
            let Self { server, client, txn } = self;
            txn.dry_run(|txn| {
                let _ = command.execute(server, client, txn, request, out);
            });
            out.truncate(mark);
        }
        // Dry runs stop at a command that is not a data command, since it may change what later
        // commands mean, as `SELECT` does.
        command.is_data()
    }
}
