//! Applies a primary's stream of commands, or an append-only file, on the caller's own thread.
//!
//! A *unit* is one command, or everything from `MULTI` to `EXEC`. It runs as one transaction, which
//! also appends the unit's bytes to this server's own replication stream. So the stream's offset
//! always matches the data, and a unit that fails changes neither. The start of a large unit or request
//! waits on the disk until its end has arrived.

mod names;
mod unit;

use std::future::poll_fn;
use std::ops::Range;
use std::time::Instant;

use thermocline_proto::request::{ProtocolError, RequestQueue};
use thermocline_storage::driver::{self, LookAhead, Next, OwnThread, Task};
use thermocline_storage::{Intent, Locked, Position, Session, Stop, Txn, WARMED_MAX, warm};

use self::names::Meaning;
use self::unit::{Origin, Run};
use crate::io::request_spool::{BATCH_BYTES, RequestSpool, set_aside};
use crate::io::spool::Spool;
use crate::state::clients::Client;
use crate::state::clients::output::Output;
use crate::state::clients::profile::ClientState;
use crate::state::command::{Context, Error, Flags, Outcome, integer, undo_uncommitted};
use crate::state::guess::guess;
use crate::state::limits::client_memory;
use crate::state::server::{Author, Server};

/// After a miss, this many commands get a dry run, and their rows are read in parallel. The
/// primary's clients wait for the disk in parallel, so a replica that read the rows for its single
/// stream one by one would fall behind on cold data.
const LOOK_AHEAD_MAX: usize = 512;
const HOST: OwnThread = OwnThread { rows_per_thread: 48 };

/// Dry runs end early at this many misses, since one wide command may miss a thousand rows.
const LOADED_ROWS_MAX: usize = 2 * LOOK_AHEAD_MAX;

/// The most bytes of an error reply that a [`Halt`] quotes.
const QUOTED_MAX: usize = 256;

/// Why the applier has stopped.
#[derive(Debug, thiserror::Error)]
pub enum Halt {
    #[error("the server no longer follows this primary")]
    Superseded,
    #[error("the commands cannot be read: {0}")]
    Unreadable(#[from] ProtocolError),
    #[error("cannot read a large request back from the disk: {0}")]
    Spool(std::io::Error),
    /// The same command may succeed later.
    #[error("cannot apply '{command}' for now: {reason}")]
    Deferred { command: String, reason: String },
    #[error("cannot apply '{command}': {reason}")]
    Refused { command: String, reason: String },
}

pub struct Applier<'s> {
    server: &'s Server,
    run: Run<'s>,
    session: Session,
    /// The start of a large request. A buffer that grew as the request came would be copied.
    arriving: Option<Spool>,
    /// The requests of the current unit. It is empty until the unit's end has been found.
    unit: Range<usize>,
    /// How many requests from the unit's start have been searched for `EXEC` without finding it.
    searched: usize,
    /// The database in which the current unit starts.
    unit_db: u32,
    look_ahead: LookAhead,
    halt: Option<Halt>,
}

impl<'s> Applier<'s> {
    /// Makes an applier that resumes the primary's stream from the offset that the store has
    /// reached.
    pub fn new(server: &'s Server, client: Client) -> Self {
        let mut applier = Self::for_file(server, client);
        let locked = server.store.lock();
        applier.run.origin = Origin::Primary { term: locked.term() };
        if let Some(history) = locked.history() {
            applier.run.offset = history.offset;
            applier.session.db = history.db;
        }
        applier
    }

    /// Makes an applier with which a primary writes slots that it is importing. The commands go on to
    /// its replicas as they are.
    pub fn for_import(server: &'s Server, client: Client, era: u64) -> Self {
        let mut applier = Self::for_file(server, client);
        applier.run.origin = Origin::Import { era };
        applier
    }

    /// Makes an applier for the commands of a file, which belong to no replication stream.
    pub fn for_file(server: &'s Server, client: Client) -> Self {
        let mut requests = RequestQueue::default();
        requests.set_limits(usize::MAX / 4, usize::MAX / 4);
        let run = Run {
            server,
            client,
            spooled: RequestSpool::default(),
            requests,
            output: Output::new(server.store.path()),
            origin: Origin::File,
            offset: 0,
            is_superseded: false,
            current: 0,
            failed_name: None,
            done: Vec::new(),
            is_asked_for_ack: false,
        };
        Self {
            server,
            run,
            session: Session::applying(),
            arriving: None,
            unit: 0..0,
            searched: 0,
            unit_db: 0,
            look_ahead: LookAhead::default(),
            halt: None,
        }
    }

    /// The bytes that are yet to be applied. The caller may only append.
    pub fn input(&mut self) -> &mut Vec<u8> {
        self.run.requests.input()
    }

    /// How much of the stream has been applied.
    pub fn offset(&self) -> u64 {
        self.run.offset
    }

    /// The journal position that must be safe before everything applied so far is durable.
    pub fn position(&self) -> Position {
        self.session.observed()
    }

    /// Applies every whole unit of the input. Tells whether the primary asked to be told the offset.
    pub fn apply(&mut self) -> Result<bool, Halt> {
        let mut parsed = self.run.requests.parse();
        if self.run.requests.needs_restoring() {
            self.restore_request()?;
            let restored = self.run.requests.parse_restored();
            self.apply_batch(restored)?;
            parsed = self.run.requests.parse();
        }
        self.apply_batch(parsed)?;
        Ok(std::mem::take(&mut self.run.is_asked_for_ack))
    }

    /// Applies and forgets the whole units that were parsed. `parsed` is how the parsing ended.
    fn apply_batch(&mut self, parsed: Result<(), ProtocolError>) -> Result<(), Halt> {
        let outcome = self.apply_parsed().and_then(|()| Ok(parsed?));
        self.run.requests.forget(self.unit.start);
        self.unit = 0..0;
        if outcome.is_ok() {
            self.spool_unfinished();
        }
        self.look_ahead = LookAhead::default();
        // Resuming from the same offset would only meet the same commands again.
        if matches!(self.run.origin, Origin::Primary { .. })
            && matches!(outcome, Err(Halt::Unreadable(_) | Halt::Refused { .. }))
        {
            self.server.store.replication().insist_on_full_copy();
        }
        outcome
    }

    /// Moves the requests that wait for their `EXEC`, and the start of the next, to the disk if they
    /// are large and it has room.
    fn spool_unfinished(&mut self) {
        let Run { server, spooled, requests, .. } = &mut self.run;
        let directory = server.store.path();
        if !requests.is_empty() && requests.buffered_bytes() >= BATCH_BYTES {
            let bytes = requests.bytes_of(0..requests.len());
            if spooled.append(directory, |file| file.write_all(bytes)).is_ok() {
                requests.forget(requests.len());
                self.searched = 0;
            }
        }
        let kept_max = if self.arriving.is_some() { 0 } else { client_memory::request_kept_max() };
        if requests.is_empty()
            && requests.buffered_bytes() > kept_max
            && let Err(error) = set_aside(requests, &mut self.arriving, directory)
        {
            tracing::debug!("cannot spool a large request: {error}");
        }
    }

    #[cold]
    fn restore_request(&mut self) -> Result<(), Halt> {
        let Some(spool) = self.arriving.take() else { return Ok(()) };
        self.run.requests.restore(|bytes| spool.read(bytes, 0)).map_err(Halt::Spool)
    }

    fn apply_parsed(&mut self) -> Result<(), Halt> {
        let store = &self.server.store;
        while self.find_unit() {
            let mut locked = store.lock();
            let retry = driver::run_hold(&mut locked, self);
            self.server.scripting.stall.end(&locked);
            self.publish();
            drop(locked);
            if let Some(retry) = retry {
                driver::block_on(driver::resolve(store, self, &HOST, retry));
            }
            if let Some(halt) = self.halt.take() {
                return Err(halt);
            }
            let due = driver::journal_due(&self.session);
            if !store.journal().is_safe(due) {
                driver::block_on(poll_fn(|context| store.journal().poll_safe(due, context)));
            }
        }
        Ok(())
    }

    /// Looks for the end of the current unit, and tells whether the input has all of it.
    fn find_unit(&mut self) -> bool {
        let requests = &self.run.requests;
        let start = self.unit.start;
        let is = |index, name: &[u8]| {
            requests.get(index).get(0).is_some_and(|word| word.eq_ignore_ascii_case(name))
        };
        if self.run.spooled.is_empty() && start < requests.len() && !is(start, b"MULTI") {
            self.unit.end = start + 1;
            return true;
        }
        let exec = (start + self.searched..requests.len()).find(|index| is(*index, b"EXEC"));
        self.searched = exec.unwrap_or(requests.len()) - start;
        self.unit.end = exec.map_or(start, |exec| exec + 1);
        exec.is_some()
    }

    /// Says why the command that ran last has failed.
    fn halt_for(&self, error: Error) -> Halt {
        if self.run.is_superseded {
            return Halt::Superseded;
        }
        let may_pass = matches!(&error, Error::Stop(Stop::Failed(failure)) if failure.is_refusal() || failure.is_read_only());
        let held_name = self.run.requests.get(self.run.current).get(0).unwrap_or_default();
        let command = quoted(self.run.failed_name.as_deref().unwrap_or(held_name));
        let mut reply = Output::in_memory();
        error.reply(&command, &mut reply);
        let reason = quoted(&reply.unsent().unwrap_or(b"-").trim_ascii_end()[1..]);
        if may_pass {
            Halt::Deferred { command, reason }
        } else {
            Halt::Refused { command, reason }
        }
    }

    /// Updates the statistics that other clients can see, at the end of a hold of the lock.
    fn publish(&mut self) {
        let stats = &self.server.stats;
        let client = &mut self.run.client;
        client.meter.flush(stats);
        client.active_at = Some(Instant::now());
        let state = ClientState::of(client, self.session.db, self.run.output.protocol);
        client.mailbox.profile.publish(state, &stats.census);
    }
}

impl Task for Applier<'_> {
    type Output = ();
    type Error = Error;

    fn session(&mut self) -> &mut Session {
        &mut self.session
    }

    fn prepare(&mut self, locked: &mut Locked<'_>, index: usize) -> Next {
        if self.halt.is_some() || !self.find_unit() {
            return Next::Stop;
        }
        let Self { run, session, unit, .. } = self;
        if matches!(run.origin, Origin::Primary { .. })
            && locked.history().is_none_or(|it| it.offset != run.offset)
        {
            self.halt = Some(Halt::Superseded);
            return Next::Stop;
        }
        if index.is_multiple_of(WARMED_MAX) && session.db < self.server.settings().databases {
            let coming = (unit.start..run.requests.len()).map(|index| run.requests.get(index));
            warm(locked.glance(), coming.map(|request| guess(session.db, request)));
        }
        run.current = unit.start;
        run.failed_name = None;
        self.unit_db = session.db;
        Next::Run
    }

    fn transaction(&mut self) -> (&mut Session, Intent, impl FnOnce(&mut Txn<'_>) -> Outcome) {
        (&mut self.session, Intent::Write, |txn| self.run.unit(txn, self.unit.clone()))
    }

    fn announce(&mut self, locked: &mut Locked<'_>) {
        let author = Author { client: Some(self.run.client.id()), notified: 0 };
        self.server.after_commit(locked, author);
    }

    fn committed(&mut self, locked: &mut Locked<'_>, (): ()) {
        let Run { server, client, spooled, requests, done, offset, .. } = &mut self.run;
        client.uncommitted.clear();
        let is_monitored = server.stats.monitors.has_any();
        for (sample, index, db) in done.drain(..) {
            let command = sample.command;
            let request = requests.get(index);
            if is_monitored {
                let sender = Some(&client.mailbox.endpoints);
                client.trace.add(client.trace.end(), (command, request), db, sender);
            }
            client.last_command = Some(command.name);
            // The statistics have no entry for a command that only a primary may send.
            if !command.flags.contains(Flags::PRIMARY_ONLY) {
                client.meter.note(server, &client.mailbox, (sample, request));
            }
        }
        if client.trace.end() > 0 {
            let trace = std::mem::take(&mut client.trace);
            server.stats.monitors.show(trace, locked.queue_log());
        }
        let notified = client.post_outbox(server, locked, self.session.observed());
        server.after_commit(locked, Author { client: Some(client.id()), notified });
        *offset +=
            std::mem::take(spooled).size() + requests.bytes_of(self.unit.clone()).len() as u64;
        self.unit.start = self.unit.end;
        self.searched = 0;
    }

    fn failed(&mut self, error: Error) {
        self.rolled_back();
        self.halt = Some(self.halt_for(error));
    }

    fn rolled_back(&mut self) {
        let Run { server, client, done, .. } = &mut self.run;
        undo_uncommitted(server, client);
        client.meter.take_back();
        client.outbox.clear();
        client.trace.truncate(0);
        done.clear();
        self.session.db = self.unit_db;
    }

    fn look_ahead(&mut self, locked: &mut Locked<'_>) {
        let Run { server, client, requests, output, current, .. } = &mut self.run;
        let coming = self.look_ahead.range(*current, requests.len(), LOOK_AHEAD_MAX);
        let databases = server.settings().databases;
        let mut db = self.unit_db;
        // Start at the current unit, since a `SELECT` in it sets the later commands' database.
        for index in self.unit.start..coming.end {
            let request = requests.get(index);
            let Ok(Meaning::Run(command)) = names::meaning(request) else { continue };
            if command.flags.contains(Flags::SELECTS_DB) {
                let number = integer(request.get(1).unwrap_or_default()).unwrap_or(-1);
                match u32::try_from(number) {
                    Ok(number) if number < databases => db = number,
                    _ => break,
                }
            } else if coming.contains(&index) {
                locked.dry_run(&mut self.session, |txn| {
                    txn.select(db);
                    Context { server, client, txn }.dry_run(command, request, output);
                });
                if locked.is_overdue() || self.session.miss_count() >= LOADED_ROWS_MAX {
                    self.look_ahead.end_after(index);
                    break;
                }
            }
        }
    }
}

fn quoted(text: &[u8]) -> String {
    String::from_utf8_lossy(&text[..text.len().min(QUOTED_MAX)]).replace(char::is_control, " ")
}
