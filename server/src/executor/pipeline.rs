//! A client's requests as a task of the driver: each command is one transaction.

use thermocline_proto::reply::Protocol;
use thermocline_storage::driver::{self, Next, Retry, Task};
use thermocline_storage::{Glance, Intent, Locked, Session, Shared, Txn, WARMED_MAX};

use super::worker::Worker;
use super::{Executor, warming};
use crate::io::reply_buffer::Mark;
use crate::scripting::rejoin_workers;
use crate::state::command::{
    self, Command, Context, Error, Outcome, Run, Sharing, undo_uncommitted,
};
use crate::state::server::{Author, Server};

/// After a miss, this many later commands get a dry run, so that one load serves them too.
const LOOK_AHEAD_MAX: usize = 128;

/// The requests that a client may run before the other tasks of its thread get their turn.
const REQUESTS_PER_STEP: usize = 256;

pub(super) struct Pipeline<'e, 's> {
    executor: &'e mut Executor<'s>,
    /// The command that was admitted and has yet to end, and where its reply starts.
    current: Option<(&'static Command, Mark)>,
    /// The client's protocol before that command.
    protocol: Protocol,
    /// The index of the first request whose rows have not been warmed.
    warmed_end: usize,
    /// The exclusive hold keeps the reads too, since rows were loaded for them.
    is_after_load: bool,
    /// The latest hold has ended only because the next request wants one of the other kind.
    is_changing_holds: bool,
}

impl<'e, 's> Pipeline<'e, 's> {
    pub fn new(executor: &'e mut Executor<'s>) -> Self {
        Self {
            protocol: executor.output.protocol,
            current: None,
            warmed_end: 0,
            is_after_load: executor.session.has_met_cold_tier(),
            is_changing_holds: false,
            executor,
        }
    }

    /// Runs some commands under the lock, and then deals with what stopped them, such as a miss that
    /// needs a load.
    #[inline]
    pub async fn step(mut self) {
        let server = self.executor.server;
        let Some((retry, has_stalled)) = self.run_holds() else {
            self.account_memory();
            return self.executor.sit_out_stall().await;
        };
        if has_stalled {
            rejoin_workers().await;
        }
        self.account_memory();
        match (self.current, retry) {
            (Some((command, _)), Some(retry)) => {
                driver::resolve(&server.store, &mut self, &Worker { server, command }, retry).await;
                // A command that was detached has ended by now, unless it had to wait.
                if self.current.is_none() {
                    self.executor.end_batch();
                }
            }
            (Some((command, _)), None) => self.executor.run_unlocked(command).await,
            (None, _) if self.executor.has_work() && !self.executor.wait.is_on() => {
                tokio::task::yield_now().await;
            }
            (None, _) => {}
        }
    }

    /// Runs reads in shared holds of the lock and all else in exclusive ones. Returns why the current
    /// command has to run again, if it does, and whether a script of this client stalled the server
    /// meanwhile. Returns `None` if a slow script has the lock.
    fn run_holds(&mut self) -> Option<(Option<Retry>, bool)> {
        let Server { store, scripting, .. } = self.executor.server;
        let end = self.executor.next + REQUESTS_PER_STEP;
        let mut is_shared = self.executor.should_share();
        loop {
            if is_shared {
                let mut shared = scripting.stall.share(store)?;
                self.executor.stopwatch.start();
                self.run_reads(&mut shared, end);
                if !self.is_changing_holds {
                    self.executor.end_batch();
                    return Some((None, false));
                }
            } else {
                let mut locked = scripting.stall.lock(store)?;
                self.executor.stopwatch.start();
                let retry = driver::run_hold(&mut locked, self);
                let has_stalled = scripting.stall.end(&locked);
                if !self.is_changing_holds || has_stalled || self.executor.next >= end {
                    if self.current.is_none() {
                        self.executor.stopwatch.stop();
                    }
                    self.executor.publish();
                    return Some((retry, has_stalled));
                }
            }
            self.is_changing_holds = false;
            is_shared = !is_shared;
        }
    }

    /// Runs the requests before `end`, as far as they can run in a shared hold. At least one gets its
    /// try even if a writer is waiting, or else a reader could starve.
    #[inline]
    fn run_reads(&mut self, shared: &mut Shared<'_>, end: usize) {
        self.is_changing_holds = !self.executor.may_share();
        self.executor.session.spares_expired = false;
        while !self.is_changing_holds && self.get_ready(shared.glance()) {
            match self.admit() {
                Some(command)
                    if self.executor.sharing(command, self.executor.next) == Sharing::Never =>
                {
                    self.is_changing_holds = true;
                }
                Some(command) => self.read(shared, command),
                None => self.executor.session.end_command(),
            }
            if shared.is_overdue() || self.executor.next >= end {
                return;
            }
        }
    }

    #[inline]
    fn read(&mut self, shared: &mut Shared<'_>, command: &'static Command) {
        self.begin(command);
        let (session, _, body) = self.transaction();
        match shared.run(session, body) {
            Ok(()) => self.finish(Ok(())),
            Err(error) if error.is_retry() => {
                self.rolled_back();
                self.current = None;
                self.executor.note_wasted_try(command);
                self.is_changing_holds = true;
                return;
            }
            Err(error) => self.failed(error),
        }
        self.executor.session.end_command();
    }

    /// Warms rows and collects mail. Tells whether the next request is to be admitted.
    #[inline]
    fn get_ready(&mut self, data: Glance<'_>) -> bool {
        let executor = &mut *self.executor;
        if !executor.can_go_on() {
            return false;
        }
        if executor.next >= self.warmed_end {
            warming::warm_coming(data, &executor.requests, executor.next, executor.session.db);
            self.warmed_end = executor.next + WARMED_MAX;
        }
        executor.collect_mail();
        executor.client.is_closing |= executor.client.mailbox.is_killed();
        !executor.client.is_closing
    }

    /// The next request's command, or `None` if the request has been queued or refused.
    #[inline]
    fn admit(&mut self) -> Option<&'static Command> {
        let executor = &mut *self.executor;
        let mark = executor.output.mark();
        let command = executor.admit_next(None);
        if command.is_none() {
            executor.client.end_request("");
            executor.pass_over(mark);
        }
        command
    }

    #[inline]
    fn begin(&mut self, command: &'static Command) {
        let output = &mut self.executor.output;
        self.protocol = output.protocol;
        // A data command with a huge reply leaves the lock; any other has to spool under it.
        self.current = Some((command, output.begin_reply(!command.is_data())));
    }

    #[inline]
    fn account_memory(&mut self) {
        if self.executor.has_work() {
            self.executor.account_memory();
        }
    }

    #[inline]
    fn current(&self) -> (&'static Command, Mark) {
        self.current.expect("the driver runs only what was prepared")
    }

    #[inline]
    fn finish(&mut self, outcome: Outcome) {
        let (command, mark) = self.current();
        self.current = None;
        self.executor.finish(command, mark, outcome);
    }

    /// Takes back what a detached transaction had done to its client before it was refused its commit.
    fn undo_uncommitted(&mut self) {
        undo_uncommitted(self.executor.server, &mut self.executor.client);
        self.executor.output.protocol = self.protocol;
    }
}

impl Task for Pipeline<'_, '_> {
    type Output = ();
    type Error = Error;

    #[inline]
    fn session(&mut self) -> &mut Session {
        &mut self.executor.session
    }

    #[inline]
    fn prepare(&mut self, locked: &mut Locked<'_>, index: usize) -> Next {
        if !self.get_ready(locked.glance()) {
            return Next::Stop;
        }
        let executor = &mut *self.executor;
        let pause = executor.server.pause.remaining();
        if pause.is_some_and(|pause| executor.hold_back(locked, pause)) {
            return Next::Stop;
        }
        // Expired keys are not deleted during a pause, since a change of primaries relies on the
        // pause to keep the replication offset still.
        executor.session.spares_expired = pause.is_some() || executor.server.pause.is_read_only();
        let Some(command) = self.admit() else { return Next::Skip };
        if index > 0 && !self.is_after_load && self.executor.should_leave_for(command) {
            self.is_changing_holds = true;
            return Next::Stop;
        }
        self.executor.note_exclusive_run(command);
        self.begin(command);
        if let Run::Unlocked(_) = command.run { Next::Stop } else { Next::Run }
    }

    #[inline]
    fn transaction(&mut self) -> (&mut Session, Intent, impl FnOnce(&mut Txn<'_>) -> Outcome) {
        let (command, _) = self.current();
        let Executor { server, client, session, requests, output, next, .. } = &mut *self.executor;
        let request = requests.get(*next);
        (session, command.intent(), move |txn| {
            if !txn.is_inline() {
                output.begin_reply(true);
            }
            command.execute(server, client, txn, request, output)?;
            if output.block.is_some() {
                // Other readers could miss the write that the command is to wait for.
                txn.stop_sharing()?;
                txn.expect_to_lock()?;
            }
            Ok(())
        })
    }

    fn may_only_read(&self) -> bool {
        let (command, _) = self.current();
        command.may_only_read(self.executor.requests.get(self.executor.next))
    }

    fn announce(&mut self, locked: &mut Locked<'_>) {
        let author = Author { client: Some(self.executor.client.id()), notified: 0 };
        self.executor.server.after_commit(locked, author);
    }

    #[inline]
    fn committed(&mut self, locked: &mut Locked<'_>, (): ()) {
        let (command, mark) = self.current();
        let executor = &mut *self.executor;
        let server = executor.server;
        // A trace must be emptied even if the last monitor left while the command ran.
        if server.stats.monitors.has_any() || executor.client.trace.end() > 0 {
            executor.show_to_monitors(command, locked.queue_log());
        }
        let client = &mut executor.client;
        client.uncommitted.clear();
        if !client.effects.is_empty() {
            for effect in std::mem::take(&mut client.effects) {
                effect(server, client);
            }
        }
        if let Some(history) = locked.history()
            && command.may_propagate()
        {
            client.written_offset = history.offset;
        }
        let mut author = Author { client: Some(client.id()), notified: 0 };
        if let Some(block) = executor.output.block.take() {
            executor.output.truncate(mark);
            executor.start_waiting(locked, command, *block);
        } else if !client.outbox.is_empty() {
            author.notified = client.post_outbox(server, locked, executor.session.observed());
        }
        server.after_commit(locked, author);
        self.finish(Ok(()));
    }

    fn failed(&mut self, error: Error) {
        self.undo_uncommitted();
        let Executor { server, client, .. } = &mut *self.executor;
        if self.current.is_some_and(|(command, _)| command.runs_queue()) && client.queue.is_some() {
            client.end_transaction(server);
        }
        self.finish(Err(error));
    }

    fn rolled_back(&mut self) {
        let (_, mark) = self.current();
        self.undo_uncommitted();
        self.executor.take_back(mark);
        self.executor.client.meter.take_back();
    }

    fn look_ahead(&mut self, locked: &mut Locked<'_>) {
        let Executor { server, client, session, requests, output, next, look_ahead, .. } =
            &mut *self.executor;
        for index in look_ahead.range(*next, requests.len(), LOOK_AHEAD_MAX) {
            let may_go_on = look_ahead.visit(index, session, |session| {
                let request = requests.get(index);
                let Ok(command) = command::resolve(request) else { return true };
                let mut may_go_on = false;
                locked.dry_run(session, |txn| {
                    may_go_on = Context { server, client, txn }.dry_run(command, request, output);
                });
                may_go_on
            });
            if !may_go_on || locked.is_overdue() {
                return;
            }
        }
    }
}
