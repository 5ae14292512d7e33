//! What becomes of a request while a slow script holds the execution lock.

use std::time::Instant;

use super::Executor;
use crate::state::command::{
    Args, Command, Flags, Run, {self},
};

impl Executor<'_> {
    /// Waits for the script to end, or else for it to be busy, and then answers one request.
    pub(super) async fn sit_out_stall(&mut self) {
        let Some(kind) = self.server.scripting.stall.passed_or_busy().await else { return };
        let (request, mark) = (self.requests.get(self.next), self.output.begin_reply(true));
        let is_nosave = request.iter().skip(1).any(|word| word.eq_ignore_ascii_case(b"NOSAVE"));
        let is_served = |command: &Command| match command.run {
            _ if command.flags.contains(Flags::NOT_WHILE_BUSY) => false,
            Run::Local(_) => self.client.queue.is_none() || command.flags.contains(Flags::UNQUEUED),
            _ => command.name == "shutdown" && is_nosave,
        };
        if let Ok(command) = command::resolve(request)
            && !is_served(command)
        {
            let error = self.check_access(command).err().unwrap_or_else(|| kind.busy_error());
            self.refuse(error);
        } else if let Some(command) = self.admit_next()
            && let Run::Local(handler) | Run::Unlocked(handler) = command.run
        {
            let args = Args::new(command, self.requests.get(self.next));
            self.started = Some(Instant::now());
            let outcome = handler(self.server, &mut self.client, args, &mut self.output);
            let _ = self.conclude(command, mark, outcome);
            return;
        }
        self.session.end_command();
        self.pass_over(mark);
    }
}
