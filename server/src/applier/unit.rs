//! One unit of a primary's stream, as one transaction.

use std::ops::Range;
use std::time::Instant;

use thermocline_proto::request::{Request, RequestQueue};
use thermocline_storage::{Failure, Space, Stop, Txn};

use super::names::{self, Meaning};
use crate::io::request_spool::RequestSpool;
use crate::state::clients::Client;
use crate::state::clients::output::Output;
use crate::state::command::{Command, Error, Flags, Outcome};
use crate::state::server::Server;
use crate::state::stats::Sample;

/// Where the commands come from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Origin {
    /// They belong to no replication stream.
    File,
    /// The store had this term when the stream began. A later change of role gives it another.
    Primary { term: u64 },
    /// They write slots that this primary is importing, for as long as the cluster's era lasts.
    Import { era: u64 },
}

/// What a unit's transaction works with.
pub(super) struct Run<'s> {
    pub server: &'s Server,
    pub client: Client,
    /// The start of the current unit, if that is large. The rest is in `requests`.
    pub spooled: RequestSpool,
    pub requests: RequestQueue,
    pub output: Output,
    pub origin: Origin,
    /// How much of the stream has been applied.
    pub offset: u64,
    /// The server's role has changed since the stream began.
    pub is_superseded: bool,
    /// The request that ran last.
    pub current: usize,
    /// The name of the spooled command that has failed, if one has.
    pub failed_name: Option<Vec<u8>>,
    /// The unit's commands, with their requests and databases.
    pub done: Vec<(Sample, usize, u32)>,
    pub is_asked_for_ack: bool,
}

impl Run<'_> {
    pub fn unit(&mut self, txn: &mut Txn<'_>, unit: Range<usize>) -> Outcome {
        self.is_superseded = match self.origin {
            Origin::File => false,
            Origin::Primary { term } => term != txn.replication().term() || !txn.is_replica(),
            Origin::Import { era } => {
                txn.is_replica() || self.server.cluster().is_none_or(|it| it.import_era() != era)
            }
        };
        if self.is_superseded {
            return Err("ERR the role has changed".into());
        }
        if txn.db() >= txn.database_count() {
            return Err("ERR DB index is out of range".into());
        }
        if !self.spooled.is_empty() && txn.is_inline() {
            return Err(Stop::Detach.into());
        }
        // A lone data command may commit in steps if it is detached, so its bytes join this server's
        // stream now, with the first step. Any other unit's bytes join at its end, when it is known
        // which database the unit leaves selected.
        let may_take_steps = txn.is_detached()
            && unit.len() == 1
            && matches!(names::meaning(self.requests.get(unit.start)), Ok(Meaning::Run(it)) if it.is_data());
        if may_take_steps {
            self.relay(txn, unit.clone())?;
        }
        let Self { server, client, spooled, requests, output, is_asked_for_ack, .. } = self;
        let mut step = Step { server, client, output, is_asked_for_ack, may_take_steps };
        for batch in spooled.batches() {
            let batch = batch.read()?;
            for index in 0..batch.len() {
                let request = batch.get(index);
                let outcome = step.run(txn, &batch, index);
                let outcome =
                    outcome.inspect_err(|_| self.failed_name = request.get(0).map(Vec::from));
                if let Some(sample) = outcome? {
                    step.note_spooled(sample, request, txn.db());
                }
            }
        }
        for index in unit.clone() {
            self.current = index;
            if let Some(sample) = step.run(txn, requests, index)? {
                self.done.push((sample, index, txn.db()));
            }
        }
        if !may_take_steps {
            self.relay(txn, unit)?;
        }
        if let Some(txn) = txn.locked() {
            txn.check_journal_space()?;
        }
        Ok(())
    }

    fn relay(&self, txn: &mut Txn<'_>, unit: Range<usize>) -> Outcome {
        if self.origin == Origin::File {
            return Ok(());
        }
        for batch in self.spooled.batches() {
            let batch = batch.read()?;
            txn.replication().relay(batch.bytes_of(0..batch.len()))?;
        }
        Ok(txn.replication().relay(self.requests.bytes_of(unit))?)
    }
}

/// What one request of a unit works with.
struct Step<'a> {
    server: &'a Server,
    client: &'a mut Client,
    output: &'a mut Output,
    is_asked_for_ack: &'a mut bool,
    /// The request is the whole unit, so it need not wait for others before it commits.
    may_take_steps: bool,
}

impl Step<'_> {
    /// Returns the request's sample, if it is a command to run.
    #[inline]
    fn run(
        &mut self,
        txn: &mut Txn<'_>,
        requests: &RequestQueue,
        index: usize,
    ) -> Outcome<Option<Sample>> {
        // Refuse a request in the inline protocol: its bytes cannot be relayed unchanged.
        if !requests.bytes_of(index..index + 1).trim_ascii_start().starts_with(b"*") {
            return Err("ERR it is not an array of strings".into());
        }
        let request = requests.get(index);
        match names::meaning(request)? {
            Meaning::Run(command) if txn.is_detached() && !self.may_take_steps => {
                txn.nested(|txn| self.command(txn, command, request)).map(Some)
            }
            Meaning::Run(command) => self.command(txn, command, request).map(Some),
            Meaning::AskForAck => {
                *self.is_asked_for_ack = true;
                Ok(None)
            }
            Meaning::Nothing => Ok(None),
        }
    }

    /// Counts a command whose request will be gone by the commit, as one inside a script is counted.
    fn note_spooled(&mut self, sample: Sample, request: Request<'_>, db: u32) {
        let Self { server, client, .. } = self;
        if server.stats.monitors.has_any() {
            let sender = Some(&client.mailbox.endpoints);
            client.trace.add(client.trace.end(), (sample.command, request), db, sender);
        }
        if !sample.command.flags.contains(Flags::PRIMARY_ONLY) {
            client.meter.note_inner(server, &client.mailbox, (sample, request));
        }
    }

    fn command(
        &mut self,
        txn: &mut Txn<'_>,
        command: &'static Command,
        request: Request<'_>,
    ) -> Outcome<Sample> {
        let Self { server, client, output, .. } = self;
        let started = Instant::now();
        let mark = output.begin_reply(!txn.is_inline());
        // The primary's writes may pass the disk limit, but the reserve is kept for deleting and
        // recovering.
        if command.grows_data()
            && let Space::Overfull(limit) = server.store.space()
        {
            return Err(Stop::from(Failure::from(limit)).into());
        }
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
        Ok(Sample { command, nanos, lookups, has_failed: false, tier: None })
    }
}
