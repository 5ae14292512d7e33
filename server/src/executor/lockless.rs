//! Requests that are answered without the execution lock: those of commands that never take it, and
//! those that arrive while a script is busy or the store is being recovered.

use thermocline_proto::number::parse_i64;
use thermocline_proto::reply::ReplyWriter;
use tokio::task::block_in_place;

use super::Executor;
use crate::scripting::rejoin_workers;
use crate::state::command::{Args, Command, Flags, Outcome, Run};

impl Executor<'_> {
    /// Runs a [`Run::Unlocked`] command, after handing this thread's other tasks to another. It takes
    /// no slot for long commands, since `SHUTDOWN` must get through however many of them are stuck.
    pub(super) async fn run_unlocked(&mut self, command: &'static Command) {
        let mark = self.output.begin_reply(true);
        let outcome = block_in_place(|| self.call_handler(command));
        rejoin_workers().await;
        self.finish(command, mark, outcome.expect("an unlocked command needs no transaction"));
        self.session.end_command();
        self.end_batch();
    }

    /// Waits for a slow script to end. If it passes `busy-reply-threshold` first, answers one
    /// request without the lock.
    pub(super) async fn sit_out_stall(&mut self) {
        if let Some(kind) = self.server.scripting.stall.passed_or_busy().await {
            let mark = self.output.begin_reply(true);
            self.stopwatch.stop();
            self.stopwatch.start();
            if let Some(command) = self.admit_next(Some(kind.busy_error())) {
                let outcome = self.call_handler(command);
                self.finish(command, mark, outcome.expect("admission refuses any other command"));
            } else {
                self.pass_over(mark);
            }
            self.session.end_command();
        }
        self.end_batch();
    }

    /// Answers the next request during recovery. Returns false if the request has to wait until the
    /// store is open.
    pub fn answer_without_store(&mut self) -> bool {
        let mark = self.output.begin_reply(true);
        self.stopwatch.start();
        if let Some(command) = self.admit_next(None) {
            let Some(outcome) = self.call_handler(command).or_else(|| self.stand_in_for(command))
            else {
                self.stopwatch.stop();
                return false;
            };
            self.finish(command, mark, outcome);
        } else {
            self.pass_over(mark);
        }
        self.end_batch();
        true
    }

    /// Runs the next request, unless its command needs a transaction.
    fn call_handler(&mut self, command: &'static Command) -> Option<Outcome> {
        let (Run::Local(handler) | Run::Unlocked(handler)) = command.run else { return None };
        let args = Args::new(command, self.requests.get(self.next));
        Some(handler(self.server, &mut self.client, args, &mut self.output))
    }

    /// Answers, without the store, the commands that clients send as they connect.
    fn stand_in_for(&mut self, command: &'static Command) -> Option<Outcome> {
        let mut args = Args::new(command, self.requests.get(self.next));
        if let Some(handler) = command.during_recovery {
            return Some(handler(self.server, &mut self.client, args, &mut self.output));
        }
        if !command.flags.contains(Flags::SELECTS_DB) {
            return None;
        }
        let db = u32::try_from(parse_i64(args.next()?)?).ok();
        self.session.db = db.filter(|db| *db < self.server.settings().databases)?;
        self.output.ok();
        Some(Ok(()))
    }
}
