//! A blocked client's own side of the wait.

use std::time::Duration;

use thermocline_storage::{Intent, Locked, QueuePosition, Stop};
use tokio::task::block_in_place;
use tokio::time::Instant;

use super::Executor;
use crate::io::output::Mark;
use crate::scripting::rejoin_workers;
use crate::state::acl;
use crate::state::command::{
    Command, Flags, {self},
};
use crate::state::events::blocking::{Block, Waiter};
use crate::state::pause::Scope;

impl Executor<'_> {
    #[inline]
    pub fn is_blocked(&self) -> bool {
        self.waiter.is_some()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.waiter.as_ref()?.deadline
    }

    pub fn has_turn(&self) -> bool {
        self.turn.is_some()
    }

    /// Comes before a turn or the end of a wait, since both block on the lock.
    pub async fn let_stall_pass(&mut self) {
        if self.is_blocked() {
            self.server.scripting.stall.passed().await;
        }
    }

    /// Takes back the reply of the command that has just asked to block.
    pub(super) fn start_waiting(
        &mut self,
        locked: &mut Locked<'_>,
        command: &'static Command,
        mark: Mark,
    ) {
        let Some(block) = self.output.block.take() else { return };
        self.output.truncate(mark);
        self.join_waiters(locked, command, *block);
    }

    /// Blocks the client if a pause concerns its next command, and tells whether it does.
    #[cold]
    pub(super) fn is_held_back(
        &mut self,
        locked: &mut Locked<'_>,
        (scope, remaining): (Scope, Duration),
    ) -> bool {
        let request = self.requests.get(self.next);
        // What is going to be refused need not wait for that.
        let is_permitted =
            |command: &&Command| acl::permits(self.server, &self.client, command, request);
        let Some(command) = command::resolve(request).ok().filter(is_permitted) else {
            return false;
        };
        let writes = |command: &Command| {
            command.intent() == Intent::Write || command.flags.contains(Flags::PUBLISHES)
        };
        let queue = self.client.queue.as_ref().filter(|_| command.name == "exec");
        let is_held_back = scope == Scope::All
            || writes(command)
            || queue.is_some_and(|queue| queue.iter().any(|(command, _)| writes(command)));
        if is_held_back {
            self.client.note_activity(command.name, std::time::Instant::now());
            self.join_waiters(locked, command, Block::paused(remaining));
        }
        is_held_back
    }

    fn join_waiters(&mut self, locked: &mut Locked<'_>, command: &'static Command, block: Block) {
        let (request, client) = (self.requests.get(self.next), &self.client);
        let waiter =
            Waiter::new(command, request, block, self.session.db, self.output.protocol, client);
        self.waiter = Some(self.server.waiters.join(locked, waiter));
    }

    pub(super) fn stop_waiting(&mut self) {
        if let Some(waiter) = self.waiter.take() {
            self.server.waiters.leave(self.server, &waiter);
        }
    }

    pub fn time_out(&mut self) {
        let Some(waiter) = self.waiter.clone() else { return };
        let was_waiting = self.server.waiters.leave(self.server, &waiter);
        // The reply, or a turn that came too late.
        self.collect_mail();
        self.turn = None;
        if was_waiting {
            let mark = self.output.mark();
            waiter.write_lapse(&mut self.output);
            self.end_wait(mark);
        }
    }

    /// Runs the blocked command once. If it stops, deals with the cause and keeps the turn, so that
    /// the caller can look at the socket before the next try.
    pub async fn take_turn(&mut self) {
        let (Some(waiter), Some(key)) = (self.waiter.clone(), self.turn.clone()) else { return };
        self.session.queue_position = waiter.rank;
        let mut stop = self.attempt(&waiter, &key, false);
        if let Some(Stop::Detach) = stop {
            let _slot = self.server.long_command_slots.acquire().await;
            stop = block_in_place(|| self.attempt(&waiter, &key, true));
            rejoin_workers().await;
        }
        match stop {
            Some(Stop::Miss) => self.load().await,
            Some(_) => self.wait().await,
            None => self.session.end_command(),
        }
        self.session.queue_position = QueuePosition::MAX;
    }

    /// Ends the turn, unless the attempt stops.
    fn attempt(&mut self, waiter: &Waiter, key: &[u8], is_long: bool) -> Option<Stop> {
        let (server, intent) = (self.server, waiter.command.intent());
        let mut locked = (!is_long).then(|| self.lock());
        let Self { session, output, .. } = self;
        let mark = output.begin_reply(is_long);
        let outcome = match &mut locked {
            Some(locked) => {
                locked.run(session, intent, |txn| waiter.attempt(server, txn, key, output))
            }
            None => (server.store)
                .run_detached(session, intent, |txn| waiter.attempt(server, txn, key, output))
                .map(|(attempt, hold)| {
                    locked = Some(hold);
                    attempt
                }),
        };
        let attempt = match waiter.conclude(outcome, output, mark) {
            Ok(attempt) => attempt,
            Err(stop) => return Some(stop),
        };
        self.turn = None;
        if attempt.ends_wait() {
            self.end_wait(mark);
        }
        let mut locked = locked.unwrap_or_else(|| server.store.lock());
        server.waiters.end_turn(server, &mut locked, (waiter, key), attempt);
        None
    }
}
