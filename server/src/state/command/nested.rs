//! Running commands inside another, as `EXEC` does. They share its transaction.
//!
//! Until it commits, that transaction may have to start again. So an inner
//! command's effects outside the data are either deferred (the client's outbox) or undone.

use std::time::Instant;

use thermocline_proto::request::Request;
use thermocline_storage::{LockedTxn, Session, Txn};

use super::{Command, Context, Error, Flags, Outcome};
use crate::state::clients::Client;
use crate::state::clients::output::Output;
use crate::state::events::tracking;
use crate::state::server::Server;
use crate::state::stats::{Cost, Sample};

/// The keys of a later script that join a load.
const SCRIPT_KEYS_AHEAD_MAX: usize = 16;

pub type Undo = Box<dyn FnOnce(&mut Context<'_, '_>) + Send>;

/// Like a [`Context`], for a handler that runs on or off the execution lock.
pub struct Scope<'a, 't> {
    pub server: &'a Server,
    pub client: &'a mut Client,
    pub txn: &'a mut Txn<'t>,
}

/// Takes back what a detached transaction's commands did outside the data, after it was refused its
/// commit. The caller must not hold the execution lock, unless there is nothing to take back.
pub fn undo_uncommitted(server: &Server, client: &mut Client) {
    let steps = std::mem::take(&mut client.uncommitted);
    if !steps.is_empty() {
        let undo = |txn: &mut LockedTxn<'_>| Context { server, client, txn }.undo(steps);
        server.store.lock().dry_run(&mut Session::default(), undo);
    }
}

impl Scope<'_, '_> {
    /// Runs `body`, which may [`Scope::call`] commands. If it fails, all that they did to the
    /// client and the server is undone. The error must then be passed up, to undo their writes.
    pub fn atomically(
        &mut self,
        out: &mut Output,
        body: impl FnOnce(&mut Self, &mut Output) -> Outcome,
    ) -> Outcome {
        let outer = self.client.undo.replace(Vec::new());
        if outer.is_none() {
            self.client.deferred_bytes = 0;
        }
        let db = self.txn.db();
        let protocol = out.protocol;
        let published = self.client.outbox.len();
        let outcome = body(self, out).and_then(|()| out.check());
        let outcome = outcome.and_then(|()| match self.txn.locked() {
            Some(txn) => Ok(txn.check_journal_space()?),
            None => Ok(()),
        });
        let steps = std::mem::replace(&mut self.client.undo, outer).unwrap_or_default();
        if outcome.is_err() {
            if !steps.is_empty() {
                let Self { server, client, txn } = self;
                txn.under_lock(|txn| Context { server, client, txn }.undo(steps));
            }
            self.txn.select(db);
            out.protocol = protocol;
            self.client.outbox.truncate(published);
        } else if let Some(later_steps) = self.undo_steps() {
            later_steps.extend(steps);
        }
        outcome
    }

    /// Where to say how to take back a change, unless the transaction is sure to commit now.
    fn undo_steps(&mut self) -> Option<&mut Vec<Undo>> {
        match &mut self.client.undo {
            Some(steps) => Some(steps),
            None => self.txn.is_detached().then_some(&mut self.client.uncommitted),
        }
    }

    /// See [`Context::on_rollback`].
    pub fn on_rollback(&mut self, undo: impl FnOnce(&mut Context<'_, '_>) + Send + 'static) {
        if let Some(steps) = self.undo_steps() {
            steps.push(Box::new(undo));
        }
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
        // As in Redis, a script is charged as a whole, to the keys that it declares.
        if server.stats.key_traffic.is_watched() && !out.is_for_script() {
            let cost = Cost::new(nanos, request, out.len_since(mark));
            client.meter.note_inner_cost(server, (command, request), cost);
        }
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
        if command.is_write() && !command.may_only_read(request) {
            self.txn.expect_to_write()?;
        }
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
        outcome
    }
}

impl Context<'_, '_> {
    /// Says how to take back a change, should a command around this one fail or start again. The
    /// database, the protocol and the outbox need no such step.
    pub fn on_rollback(&mut self, undo: impl FnOnce(&mut Context<'_, '_>) + Send + 'static) {
        self.client.on_rollback(undo);
    }

    fn undo(&mut self, steps: Vec<Undo>) {
        for undo in steps.into_iter().rev() {
            undo(self);
        }
    }

    /// Runs a later command without effect, to add the rows that it would miss to the next load.
    /// Tells whether the command after it can have a dry run too.
    pub fn dry_run(&mut self, command: &Command, request: Request<'_>, out: &mut Output) -> bool {
        if command.flags.contains(Flags::RUNS_SCRIPT) {
            // A script may run for long, but is likely to use the keys that it is given.
            let keys = command.keys.iter().flat_map(|keys| keys.of(request));
            self.txn.dry_run(|txn| {
                keys.take(SCRIPT_KEYS_AHEAD_MAX).for_each(|key| drop(txn.open(key)));
            });
            return true;
        }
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
