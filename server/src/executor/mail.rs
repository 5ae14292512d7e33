//! What other clients have posted to this one: pushes, and the outcome of a wait.

use thermocline_proto::reply::{Aggregate, ReplyWriter};

use super::Executor;
use crate::state::clients::mailbox::Letter;
use crate::state::events::channels::Topic;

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
        if let Some(cluster) = self.server.cluster().filter(|_| mail.position > 0) {
            cluster.gate.note_mail(&mut self.client.arrival, mail.position);
        }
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
                Letter::ChannelGone(channel) => self.end_subscription(&channel),
                Letter::Dismissal => self.client.is_closing = true,
            }
        }
        if mail.has_overflowed || self.output.check().is_err() {
            self.is_lagging = true;
            self.client.is_closing = true;
        }
    }

    /// Clients take an `sunsubscribe` that they have not asked for as the sign to subscribe elsewhere.
    fn end_subscription(&mut self, channel: &[u8]) {
        if self.server.channels.set(&mut self.client, Topic::Shard, channel, false) {
            self.output.aggregate(Aggregate::Push, 3);
            self.output.bulk("sunsubscribe");
            self.output.bulk(channel);
            self.output.integer(self.client.subscriptions.count(Topic::Shard));
        }
    }
}
