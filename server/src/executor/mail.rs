//! What other clients have posted to this one: pushes, and the outcome of a wait.

use thermocline_proto::reply::ReplyWriter;

use super::Executor;
use crate::state::clients::mailbox::Letter;

impl Executor<'_> {
    /// Adds the mail to the output, which then has to wait for the journal.
    #[inline]
    pub fn collect_mail(&mut self) {
        if self.client.mailbox.has_mail() {
            self.open_mail();
        }
    }

    fn open_mail(&mut self) {
        let mail = self.client.mailbox.collect();
        self.session.observe(mail.position);
        self.output.begin_reply(true);
        for letter in mail.letters {
            match letter {
                Letter::Push(push) => {
                    push.write(&mut self.output, !self.client.subscriptions.is_empty())
                }
                Letter::Lines(lines) => self.output.raw(&lines),
                Letter::Served(reply) => {
                    let mark = self.output.mark();
                    if let Some(error) = reply.strip_prefix(b"-") {
                        self.output.note_error(error);
                    }
                    self.output.raw(&reply);
                    self.end_wait(mark);
                }
                Letter::Turn(key) => self.wait.give_turn(key),
                Letter::Retry(time) => self.wait.retry_at = Some(time),
                Letter::Dismissal => self.client.is_closing = true,
            }
        }
        if mail.has_overflowed || self.output.check().is_err() {
            self.is_lagging = true;
            self.client.is_closing = true;
        }
    }
}
