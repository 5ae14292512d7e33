//! A blocked client's own side of the wait.

use thermocline_proto::reply::ReplyWriter;
use thermocline_storage::{Locked, Rank, Stop};
use tokio::task::block_in_place;
use tokio::time::Instant;

use super::Executor;
use crate::blocking::Waiter;
use crate::command::Command;
use crate::output::Mark;
use crate::scripting::rejoin_workers;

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
        let (request, client) = (self.requests.get(self.next), &self.client);
        let waiter =
            Waiter::new(command, request, *block, self.session.db, self.output.protocol, client);
        self.waiter = Some(self.server.waiters.join(locked, waiter));
    }

    /// Tells whether the client was still waiting.
    pub(super) fn stop_waiting(&mut self) -> bool {
        self.waiter.take().is_some_and(|waiter| self.server.waiters.leave(self.server, &waiter))
    }

    pub fn time_out(&mut self) {
        let was_waiting = self.stop_waiting();
        // The reply, or a turn that came too late.
        self.collect_mail();
        self.turn = None;
        if was_waiting {
            self.output.null_array();
        }
    }

    /// Runs the blocked command once. If it stops, deals with the cause and keeps the turn, so that
    /// the caller can look at the socket before the next try.
    pub async fn take_turn(&mut self) {
        let (Some(waiter), Some(key)) = (self.waiter.clone(), self.turn.clone()) else { return };
        self.session.rank = waiter.rank;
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
        self.session.rank = Rank::MAX;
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
            self.waiter = None;
        }
        let mut locked = locked.unwrap_or_else(|| server.store.lock());
        server.waiters.end_turn(server, &mut locked, (waiter, key), attempt);
        None
    }
}
