//! One unit of a primary's stream, as one transaction.

use std::ops::Range;
use std::time::Instant;

use thermocline_proto::request::RequestQueue;
use thermocline_storage::{Failure, Space, Stop, Txn};

use super::names::{self, Meaning};
use crate::state::clients::Client;
use crate::state::clients::output::Output;
use crate::state::command::{Command, Error, Outcome};
use crate::state::server::Server;
use crate::state::stats::Sample;

/// What a unit's transaction works with.
pub(super) struct Run<'s> {
    pub server: &'s Server,
    pub client: Client,
    pub requests: RequestQueue,
    pub output: Output,
    /// The store's term when the stream began, by which a later change of role is detected. It is
    /// `None` for a file.
    pub term: Option<u64>,
    /// How much of the stream has been applied.
    pub offset: u64,
    /// The server's role has changed since the stream began.
    pub is_superseded: bool,
    /// The request that ran last.
    pub current: usize,
    /// The unit's commands, with their requests and databases.
    pub done: Vec<(Sample, usize, u32)>,
    pub is_asked_for_ack: bool,
}

impl Run<'_> {
    pub fn unit(&mut self, txn: &mut Txn<'_>, unit: Range<usize>) -> Outcome {
        self.is_superseded =
            self.term.is_some_and(|term| term != txn.replication().term() || !txn.is_replica());
        if self.is_superseded {
            return Err("ERR the role has changed".into());
        }
        if txn.db() >= txn.database_count() {
            return Err("ERR DB index is out of range".into());
        }
        // A detached command may commit in steps, so its bytes join this server's stream now, with
        // the first step. Any other unit's bytes join at its end, when it is known which database
        // the unit leaves selected.
        let is_detached = txn.locked().is_none();
        if is_detached {
            self.relay(txn, unit.clone());
        }
        for index in unit.clone() {
            self.current = index;
            // Refuse a request in the inline protocol: its bytes cannot be relayed unchanged.
            if !self.requests.bytes_of(index..index + 1).trim_ascii_start().starts_with(b"*") {
                return Err("ERR it is not an array of strings".into());
            }
            match names::meaning(self.requests.get(index))? {
                Meaning::Run(command) => self.command(txn, command, index)?,
                Meaning::AskForAck => self.is_asked_for_ack = true,
                Meaning::Nothing => {}
            }
        }
        if let Some(txn) = txn.locked() {
            self.relay(txn, unit);
            txn.check_journal_space()?;
        }
        Ok(())
    }

    fn relay(&self, txn: &mut Txn<'_>, unit: Range<usize>) {
        if self.term.is_some() {
            txn.replication().relay(self.requests.bytes_of(unit));
        }
    }

    fn command(&mut self, txn: &mut Txn<'_>, command: &'static Command, index: usize) -> Outcome {
        let Self { server, client, requests, output, .. } = self;
        let started = Instant::now();
        let mark = output.begin_reply(!txn.is_inline());
        // The primary's writes may pass the disk limit, but the reserve is kept for deleting and
        // recovering.
        if command.grows_data()
            && let Space::Overfull(limit) = server.store.space()
        {
            return Err(Stop::from(Failure::from(limit)).into());
        }
        let request = requests.get(index);
        let outcome = command.execute(server, client, txn, request, output);
        // A script reports failure by writing an error reply, so the reply is checked too.
        let failure =
            output.is_error_at(mark).then(|| output.unsent().unwrap_or(b"-")[1..].to_vec());
        output.truncate(mark);
        outcome?;
        if let Some(text) = failure {
            return Err(Error::Reply(text.trim_ascii_end().to_vec().into()));
        }
        let nanos = started.elapsed().as_nanos() as u64;
        let lookups = txn.take_lookups();
        let sample = Sample { command, nanos, lookups, has_failed: false, tier: None };
        self.done.push((sample, index, txn.db()));
        Ok(())
    }
}
