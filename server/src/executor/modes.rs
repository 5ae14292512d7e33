//! What becomes of a request from a restricted user, after `MULTI`, on a full disk, or while a RESP2
//! client has subscriptions.

use thermocline_proto::reply::ReplyWriter;
use thermocline_storage::Space;

use super::{Executor, stray_http};
use crate::state::acl::{
    Occasion, {self},
};
use crate::state::command::{
    Command, Error, Flags, Outcome, Queue, propagation, {self},
};
use crate::state::limits::disk;

impl Executor<'_> {
    /// The next request's command, if that is to run now. Otherwise the request has been answered.
    #[inline]
    pub(super) fn admit_next(&mut self) -> Option<&'static Command> {
        let admitted = match command::resolve(self.requests.get(self.next)) {
            Ok(command)
                if self.client.account.is_unrestricted()
                    && self.client.queue.is_none()
                    && !self.server.loading.is_on()
                    && self.server.replication.refusals().is_empty()
                    && self.client.subscriptions.is_empty()
                    && self.server.store.space() == Space::Ample
                    && !(command.is_write() && self.server.store.replication().is_replica()) =>
            {
                return Some(command);
            }
            Err(_) if stray_http::is_http(self.requests.get(self.next)) => {
                stray_http::warn(&self.client.mailbox.endpoints);
                self.client.is_closing = true;
                return None;
            }
            resolved => resolved.and_then(|command| self.admit_in_mode(command)),
        };
        admitted.map_err(|error| self.refuse(error)).ok()?
    }

    pub(super) fn check_access(&mut self, command: &Command) -> Outcome {
        let occasion =
            if self.client.queue.is_some() { Occasion::Queueing } else { Occasion::Request };
        acl::check(self.server, &mut self.client, (command, self.requests.get(self.next)), occasion)
    }

    fn admit_in_mode(&mut self, command: &'static Command) -> Outcome<Option<&'static Command>> {
        // This comes first, since many probes have no password and take NOAUTH for readiness.
        self.server.loading.admit(command)?;
        self.check_access(command)?;
        let ends_writing_queue = || {
            command.name == "exec"
                && self.client.queue.as_ref().is_some_and(Queue::has_write_command)
        };
        if (command.is_write() || ends_writing_queue())
            && self.server.store.replication().is_replica()
        {
            return Err(propagation::READ_ONLY);
        }
        let ends_growing_queue =
            || command.name == "exec" && self.client.queue.as_ref().is_some_and(Queue::grows_data);
        if command.grows_data() || ends_growing_queue() {
            disk::expect_room(self.server)?;
        }
        crate::state::replication::admit(self.server, &self.client, command)?;
        let is_listening = !self.client.subscriptions.is_empty() && !self.output.is_resp3();
        if is_listening && !command.flags.contains(Flags::WHILE_SUBSCRIBED) {
            let allowed = "(P|S)SUBSCRIBE / (P|S)UNSUBSCRIBE / PING / QUIT / RESET";
            let name = command.name;
            let text =
                format!("ERR Can't execute '{name}': only {allowed} are allowed in this context");
            return Err(text.into());
        }
        match &mut self.client.queue {
            Some(queue) if !command.flags.contains(Flags::UNQUEUED) => {
                queue.push(command, self.requests.get(self.next))?;
                self.client.last_command = Some(command.name);
                self.output.raw(b"+QUEUED\r\n");
                Ok(None)
            }
            _ => Ok(Some(command)),
        }
    }

    /// A refusal spoils the transaction, and that of `EXEC` itself ends it.
    #[cold]
    pub(super) fn refuse(&mut self, error: Error) {
        self.count_refusal();
        let name = self.requests.get(self.next).get(0).unwrap_or_default();
        if let (true, Error::Reply(text)) = (name.eq_ignore_ascii_case(b"EXEC"), &error) {
            self.client.end_transaction(self.server);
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
