//! What becomes of a request before it runs: it is refused, queued after `MULTI`, or let through.

use thermocline_proto::reply::ReplyWriter;

use super::{Executor, stray_http};
use crate::state::admission::{self, Caller};
use crate::state::cluster::routing::is_redirection;
use crate::state::command::{self, Command, Error, Flags, Outcome};

impl Executor<'_> {
    /// Admits the next request, and returns its command if it is to run now. `None` means that the
    /// request has been answered already. `busy_error` is given while a script is busy.
    #[inline]
    pub(super) fn admit_next(
        &mut self,
        busy_error: Option<&'static str>,
    ) -> Option<&'static Command> {
        self.admit_or_queue(busy_error).unwrap_or_else(|error| {
            self.refuse(error);
            None
        })
    }

    #[inline]
    fn admit_or_queue(
        &mut self,
        busy_error: Option<&'static str>,
    ) -> Outcome<Option<&'static Command>> {
        let request = self.requests.get(self.next);
        let command = match command::resolve(request) {
            Err(_) if stray_http::is_http(request) => {
                stray_http::warn(&self.client.mailbox.endpoints);
                self.client.is_closing = true;
                return Ok(None);
            }
            resolved => resolved?,
        };
        let caller = Caller::Client { is_resp3: self.output.is_resp3(), busy_error };
        admission::check(self.server, &mut self.client, (command, request), caller)?;
        if let Some(queue) = &mut self.client.queue
            && !command.flags.contains(Flags::UNQUEUED)
        {
            queue.push(command, request, &self.server.data_path)?;
            self.client.last_command = Some(command.name);
            self.output.raw(b"+QUEUED\r\n");
            return Ok(None);
        }
        Ok(Some(command))
    }

    /// Replies with `error`. After `MULTI`, this makes the later `EXEC` fail. If the refused
    /// command is `EXEC` itself, the queue is discarded.
    #[cold]
    fn refuse(&mut self, error: Error) {
        self.count_refusal();
        if command::find(self.requests.get(self.next)).is_ok_and(Command::runs_queue)
            && let Error::Reply(text) = &error
        {
            self.client.end_transaction(self.server);
            if is_redirection(text) {
                return self.output.error(text);
            }
            let reason = text.strip_prefix(b"ERR ").unwrap_or(text);
            self.output.error([b"EXECABORT Transaction discarded because of: ", reason].concat());
            return;
        }
        if let Some(queue) = &mut self.client.queue {
            queue.doom();
        }
        error.reply("", &mut self.output);
    }
}
