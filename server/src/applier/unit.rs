//! One unit of a primary's stream, as one transaction.

use std::ops::Range;
use std::time::Instant;

use thermocline_proto::request::RequestQueue;
use thermocline_storage::{Failure, Space, Stop, Txn};

use super::names::{
    Meaning, {self},
};
use crate::io::output::Output;
use crate::state::client::Client;
use crate::state::command::{Command, Error, Outcome};
use crate::state::introspection::Sample;
use crate::state::server::Server;

/// What a unit's transaction works with.
pub(super) struct Run<'s> {
    pub server: &'s Server,
    pub client: Client,
    pub requests: RequestQueue,
    pub output: Output,
    /// The store's term that the stream belongs to. A file has none.
    pub term: Option<u64>,
    pub offset: u64,
    /// The unit was too long to run inline, and cannot be detached.
    pub is_alone: bool,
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
        if let Some(txn) = txn.locked().filter(|_| self.is_alone) {
            txn.run_alone();
        }
        // A detached command may commit in steps, and selects no other database.
        let is_detached = txn.locked().is_none();
        if is_detached {
            self.relay(txn, unit.clone());
        }
        for index in unit.clone() {
            self.current = index;
            // The bytes of an inline request could not be passed on as they came.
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
        let (started, mark) = (Instant::now(), output.begin_reply(!txn.is_inline()));
        // Whatever the primary has room for, the end of the volume is kept for deleting and recovering.
        if let (true, Space::Overfull(limit)) = (command.grows_data(), server.store.space()) {
            return Err(Stop::from(Failure::from(limit)).into());
        }
        let request = requests.get(index);
        let outcome = command.execute(server, client, txn, request, output);
        // A script's error is its reply.
        let failure =
            output.is_error_at(mark).then(|| output.unsent().unwrap_or(b"-")[1..].to_vec());
        output.truncate(mark);
        outcome?;
        if let Some(text) = failure {
            return Err(Error::Reply(text.trim_ascii_end().to_vec().into()));
        }
        let (nanos, lookups) = (started.elapsed().as_nanos() as u64, txn.take_lookups());
        self.done.push((
            Sample { command, nanos, lookups, has_failed: false, tier: None },
            index,
            txn.db(),
        ));
        Ok(())
    }
}
