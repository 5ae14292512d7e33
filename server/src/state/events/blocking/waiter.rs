//! A blocked command, and one attempt to serve it.

use std::sync::Arc;

use thermocline_proto::reply::{Protocol, ReplyWriter};
use thermocline_proto::request::{OwnedRequest, Request};
use thermocline_proto::slot::key_slot;
use thermocline_storage::driver::TaskError;
use thermocline_storage::{QueuePosition, Stop, Txn, keyspace};
use tokio::time::Instant;

use super::Block;
use crate::io::reply_buffer::Mark;
use crate::state::acl;
use crate::state::clients::Client;
use crate::state::clients::mailbox::{Letter, Mailbox};
use crate::state::clients::output::Output;
use crate::state::cluster::routing::Slots;
use crate::state::command::{Args, Command, Error, Outcome, Run, propagation};
use crate::state::events::{notifications, tracking};
use crate::state::server::Server;

pub struct Waiter {
    pub command: &'static Command,
    pub queue_position: QueuePosition,
    pub deadline: Option<Instant>,
    pub(super) db: u32,
    pub(super) block: Block,
    pub(super) request: OwnedRequest,
    pub(super) protocol: Protocol,
    pub(super) mailbox: Arc<Mailbox>,
    pub(super) tracks_reads: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Attempt {
    Served,
    /// Served with an error, which committed nothing.
    Failed,
    Unserved,
    /// Unserved, since the key does not exist.
    Absent,
}

impl Attempt {
    pub fn ends_wait(self) -> bool {
        matches!(self, Self::Served | Self::Failed)
    }
}

impl Waiter {
    pub fn new(
        command: &'static Command,
        request: Request<'_>,
        mut block: Block,
        db: u32,
        protocol: Protocol,
        client: &Client,
    ) -> Self {
        let deadline = block.timeout.duration().and_then(|wait| Instant::now().checked_add(wait));
        let request = block.rewritten.take().unwrap_or_else(|| request.to_owned());
        let (mailbox, tracks_reads) = (client.mailbox.clone(), client.caching.tracks_reads());
        let queue_position = QueuePosition::MAX;
        Self {
            command,
            queue_position,
            deadline,
            db,
            block,
            request,
            protocol,
            mailbox,
            tracks_reads,
        }
    }

    /// The memory of its copy of the command.
    pub fn memory(&self) -> usize {
        self.request.size_bytes()
    }

    pub fn is_pause(&self) -> bool {
        self.block.is_pause()
    }

    /// Writes the reply to a wait that has timed out.
    pub fn write_lapse(&self, out: &mut impl ReplyWriter) {
        self.block.write_lapse(out);
    }

    /// Runs the command again, if what `key` now holds concerns it.
    pub fn attempt(
        &self,
        server: &Server,
        txn: &mut Txn<'_>,
        key: &[u8],
        out: &mut Output,
    ) -> Outcome<Attempt> {
        if let Some(cluster) = server.cluster() {
            let slot = Slots::One(key_slot(key));
            cluster.route(slot, !self.command.is_write(), &self.mailbox.endpoints)?;
        }
        if !self.block.needs_keys {
            // After a flush every awaited key is cold, but need not be read.
            let is_flushed = txn.is_inline() && keyspace::key_counts(txn, self.db).keys == 0;
            let kind = if is_flushed { None } else { txn.open(key)?.kind() };
            match kind {
                None => return Ok(Attempt::Absent),
                Some(kind) if kind != self.block.kind => return Ok(Attempt::Unserved),
                Some(_) => {}
            }
        }
        acl::check_blocked(server, &self.mailbox, self.command, self.request.as_request())?;
        propagation::begin(self.command, self.request.as_request(), txn)?;
        notifications::begin(self.command, txn);
        let args = Args::new(self.command, self.request.as_request());
        match self.command.run {
            Run::Read(handler) => handler(txn, args, out)?,
            Run::Write(handler) => handler(txn, args, out)?,
            _ => unreachable!("only data commands block on keys"),
        }
        propagation::end(self.command, txn);
        if self.tracks_reads {
            tracking::note_reads(self.command, self.request.as_request(), txn);
        }
        out.check()?;
        if let Some(time) = out.block.as_ref().and_then(|block| block.retry_time()) {
            self.mailbox.post(Letter::Retry(time), 0);
        }
        Ok(if out.block.is_some() { Attempt::Unserved } else { Attempt::Served })
    }

    /// Keeps the reply after `mark` if the attempt has ended the wait, and otherwise removes it.
    pub fn conclude(
        &self,
        outcome: Outcome<Attempt>,
        out: &mut Output,
        mark: Mark,
    ) -> Result<Attempt, Stop> {
        if !matches!(outcome, Ok(Attempt::Served)) {
            out.truncate(mark);
        }
        outcome.or_else(|error| match error {
            Error::Stop(stop) if stop.retry().is_some() => Err(stop),
            error => {
                error.reply(self.command.name, out);
                Ok(Attempt::Failed)
            }
        })
    }
}
