//! A blocked client's own side of the wait. [`crate::state::events::blocking`] has the server's.

use std::sync::Arc;
use std::time::Duration;

use thermocline_storage::driver::{self, Next, Task};
use thermocline_storage::{Intent, Locked, QueuePosition, Session, Txn};
use tokio::time::Instant;

use super::Executor;
use super::worker::Worker;
use crate::io::reply_buffer::Mark;
use crate::state::acl;
use crate::state::clients::pause::Scope;
use crate::state::command::{self, Command, Error, Flags, Outcome};
use crate::state::events::blocking::{Attempt, Block, Waiter};
use crate::state::server::Server;

/// How long a timed retry is put off while writes are paused.
const PAUSED_RETRY_DELAY: Duration = Duration::from_millis(100);

/// The command that the client is blocked in, if any. No other runs meanwhile.
#[derive(Default)]
pub struct Wait {
    waiter: Option<Arc<Waiter>>,
    /// The key that is reserved for the command, which now has to run on the client's own task.
    turn: Option<Box<[u8]>>,
    /// See [`Block::retried_after`].
    pub retry_at: Option<Instant>,
}

impl Wait {
    #[inline]
    pub fn is_on(&self) -> bool {
        self.waiter.is_some()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.waiter.as_ref()?.deadline
    }

    pub fn has_turn(&self) -> bool {
        self.turn.is_some()
    }

    pub(super) fn give_turn(&mut self, key: Box<[u8]>) {
        self.turn = Some(key);
    }

    #[inline]
    pub(super) fn is_pause(&self) -> bool {
        self.waiter.as_ref().is_some_and(|waiter| waiter.is_pause())
    }

    #[inline]
    pub(super) fn memory(&self) -> usize {
        self.waiter.as_ref().map_or(0, |waiter| waiter.memory())
    }

    /// Ends a wait that has got its reply, and returns its command.
    pub(super) fn end(&mut self) -> Option<&'static Command> {
        self.waiter.take().map(|waiter| waiter.command)
    }

    /// Ends the wait without a reply.
    pub(super) fn abandon(&mut self, server: &Server) {
        if let Some(waiter) = self.waiter.take() {
            server.waiters.leave(server, &waiter);
        }
    }
}

impl Executor<'_> {
    /// Waits while a slow script has the lock, if the client is blocked. Taking a turn and ending a
    /// wait both need the lock, and would block the thread.
    pub async fn let_stall_pass(&mut self) {
        if self.wait.is_on() {
            self.server.scripting.stall.passed().await;
        }
    }

    /// Blocks the client if `CLIENT PAUSE` or a failover holds back its next command. Returns
    /// whether it did.
    #[cold]
    pub(super) fn hold_back(
        &mut self,
        locked: &mut Locked<'_>,
        (scope, remaining): (Scope, Duration),
    ) -> bool {
        let request = self.requests.get(self.next);
        // A request that will be refused anyway gets its error without waiting for the pause.
        let Ok(command) = command::resolve(request) else { return false };
        if !acl::permits(self.server, &self.client, command, request) {
            return false;
        }
        let writes = |command: &Command| {
            command.intent() == Intent::Write || command.flags.contains(Flags::PUBLISHES)
        };
        let queue = self.client.queue.as_ref().filter(|_| command.runs_queue());
        let is_held_back = scope == Scope::All
            || writes(command)
            || queue.is_some_and(|queue| queue.commands().any(writes));
        if is_held_back {
            self.client.note_activity(command.name, std::time::Instant::now());
            self.start_waiting(locked, command, Block::paused(remaining));
        }
        is_held_back
    }

    /// Blocks the client, whose next request has found that it must wait.
    pub(super) fn start_waiting(
        &mut self,
        locked: &mut Locked<'_>,
        command: &'static Command,
        block: Block,
    ) {
        assert!(!self.wait.is_on(), "a blocked client runs no command");
        self.wait.retry_at = block.retry_time();
        let Self { client, session, requests, output, .. } = &*self;
        let request = requests.get(self.next);
        let waiter = Waiter::new(command, request, block, session.db, output.protocol, client);
        self.wait.waiter = Some(self.server.waiters.join(locked, waiter));
    }

    /// Tries the blocked command again, if the time for that has come. Its reply comes by mail.
    pub fn retry_if_due(&mut self) {
        let Some(waiter) = &self.wait.waiter else { return };
        if self.wait.retry_at.take_if(|time| *time <= Instant::now()).is_some()
            && !self.server.waiters.retry(self.server, waiter)
        {
            self.wait.retry_at = Some(Instant::now() + PAUSED_RETRY_DELAY);
        }
    }

    pub fn time_out(&mut self) {
        let Some(waiter) = self.wait.waiter.clone() else { return };
        let was_waiting = self.server.waiters.leave(self.server, &waiter);
        // The mail may have the reply, or a turn that came too late.
        self.collect_mail();
        self.wait.turn = None;
        if was_waiting {
            let mark = self.output.mark();
            waiter.write_lapse(&mut self.output);
            self.end_wait(mark);
        }
    }

    /// Runs the blocked command once. If it needs a retry, resolves the cause, such as a miss, and
    /// keeps the turn, so that the caller can check the socket before the next try.
    pub async fn take_turn(&mut self) {
        let Some(waiter) = self.wait.waiter.clone() else { return };
        let Some(key) = self.wait.turn.clone() else { return };
        let server = self.server;
        let mark = self.output.mark();
        self.session.queue_position = waiter.queue_position;
        if let Some(cluster) = server.cluster() {
            cluster.gate.note_request(&mut self.client.arrival, &server.store);
        }
        let mut turn = Turn { executor: self, waiter: &waiter, key: &key, mark, has_failed: false };
        let retry = driver::run_hold(&mut server.store.lock(), &mut turn);
        if let Some(retry) = retry {
            let worker = Worker { server, command: waiter.command };
            driver::resolve(&server.store, &mut turn, &worker, retry).await;
        }
        if turn.has_failed {
            server.scripting.stall.passed().await;
            turn.end(&mut server.store.lock(), Attempt::Failed);
        }
        self.session.queue_position = QueuePosition::MAX;
    }
}

/// One attempt at a blocked command, as a task of the driver.
struct Turn<'a, 's> {
    executor: &'a mut Executor<'s>,
    waiter: &'a Waiter,
    key: &'a [u8],
    /// Where the reply starts.
    mark: Mark,
    /// The reply is an error, and the turn has yet to be ended under the lock.
    has_failed: bool,
}

impl Turn<'_, '_> {
    fn end(&mut self, locked: &mut Locked<'_>, attempt: Attempt) {
        self.executor.wait.turn = None;
        if attempt.ends_wait() {
            self.executor.end_wait(self.mark);
        }
        let server = self.executor.server;
        server.waiters.end_turn(server, locked, (self.waiter, self.key), attempt);
    }
}

impl Task for Turn<'_, '_> {
    type Output = Attempt;
    type Error = Error;

    fn session(&mut self) -> &mut Session {
        &mut self.executor.session
    }

    fn prepare(&mut self, _: &mut Locked<'_>, index: usize) -> Next {
        if index == 0 { Next::Run } else { Next::Stop }
    }

    fn transaction(
        &mut self,
    ) -> (&mut Session, Intent, impl FnOnce(&mut Txn<'_>) -> Outcome<Attempt>) {
        let Self { executor, waiter, key, .. } = self;
        let Executor { server, session, output, .. } = &mut **executor;
        (session, waiter.command.intent(), |txn| {
            output.begin_reply(!txn.is_inline());
            waiter.attempt(server, txn, key, output)
        })
    }

    fn committed(&mut self, locked: &mut Locked<'_>, attempt: Attempt) {
        if attempt != Attempt::Served {
            self.executor.output.truncate(self.mark);
        }
        self.end(locked, attempt);
    }

    fn failed(&mut self, error: Error) {
        self.executor.output.truncate(self.mark);
        error.reply(self.waiter.command.name, &mut self.executor.output);
        self.has_failed = true;
    }

    fn rolled_back(&mut self) {
        self.executor.output.truncate(self.mark);
    }
}
