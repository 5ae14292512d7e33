//! Applies a primary's stream of commands, or an append-only file, on the caller's own thread.
//!
//! A *unit* is one command, or all from `MULTI` to `EXEC`. It is one transaction, which also passes
//! its bytes on to this server's own stream. So the offset always tells what the data holds, and a
//! unit that fails leaves both as they were.

mod lookahead;
mod names;
mod unit;

use std::ops::Range;
use std::task::{Context as TaskContext, Poll, Wake, Waker};
use std::time::Instant;

use thermocline_proto::request::{ProtocolError, RequestQueue};
use thermocline_storage::{Intent, Locked, Misses, Position, Session, Stop, WARMED_MAX, warm};

use self::lookahead::Lookahead;
use self::names::Meaning;
use self::unit::Run;
use crate::executor::{COMMANDS_PER_HOLD, JOURNAL_LEAD_MAX, guess};
use crate::io::output::Output;
use crate::state::client::Client;
use crate::state::command::Error;
use crate::state::introspection::Standing;
use crate::state::server::{Author, Server};

/// How much of an error reply is quoted.
const QUOTED_MAX: usize = 256;

/// Why nothing more is applied.
#[derive(Debug, thiserror::Error)]
pub enum Halt {
    #[error("the server no longer follows this primary")]
    Superseded,
    #[error("the commands cannot be read: {0}")]
    Unreadable(#[from] ProtocolError),
    /// The same command may succeed later.
    #[error("cannot apply '{command}' for now: {reason}")]
    Deferred { command: String, reason: String },
    #[error("cannot apply '{command}': {reason}")]
    Refused { command: String, reason: String },
}

/// Why a hold of the lock ended.
enum Pause {
    Break,
    Load,
    Wait,
    Detach(Range<usize>),
}

pub struct Applier<'s> {
    server: &'s Server,
    run: Run<'s>,
    session: Session,
    /// The first request of the next unit.
    next: usize,
    /// So many requests from `next` on are known not to end that unit.
    searched: usize,
    loaded: Vec<Misses>,
    lookahead: Lookahead,
}

impl<'s> Applier<'s> {
    /// Goes on from the store's place in its primary's stream.
    pub fn new(server: &'s Server, client: Client) -> Self {
        let (mut applier, locked) = (Self::for_file(server, client), server.store.lock());
        applier.run.term = Some(locked.term());
        if let Some(history) = locked.history() {
            (applier.run.offset, applier.session.db) = (history.offset, history.db);
        }
        applier
    }

    /// For commands that belong to no stream.
    pub fn for_file(server: &'s Server, client: Client) -> Self {
        let (mut session, mut requests) = (Session::default(), RequestQueue::default());
        session.is_applying = true;
        requests.set_limits(usize::MAX / 4, usize::MAX / 4);
        let run = Run {
            server,
            client,
            requests,
            output: Output::new(server.store.path()),
            term: None,
            offset: 0,
            is_alone: false,
            is_superseded: false,
            current: 0,
            done: Vec::new(),
            is_asked_for_ack: false,
        };
        let (loaded, lookahead) = Default::default();
        Self { server, run, session, next: 0, searched: 0, loaded, lookahead }
    }

    /// The caller may only append.
    pub fn input(&mut self) -> &mut Vec<u8> {
        self.run.requests.input()
    }

    /// How much of the stream has been applied.
    pub fn offset(&self) -> u64 {
        self.run.offset
    }

    /// The journal holds all that has been applied from here on.
    pub fn position(&self) -> Position {
        self.session.observed()
    }

    /// Applies every whole unit of the input. Tells whether the primary asked to be told the offset.
    pub fn apply(&mut self) -> Result<bool, Halt> {
        let parsed = self.run.requests.parse();
        let outcome = self.apply_parsed().and_then(|()| Ok(parsed?));
        self.run.requests.forget(std::mem::take(&mut self.next));
        self.lookahead = Lookahead::default();
        if let (Err(Halt::Unreadable(_) | Halt::Refused { .. }), Some(_)) =
            (&outcome, self.run.term)
        {
            self.server.store.replication().insist_on_full_copy();
        }
        outcome.map(|()| std::mem::take(&mut self.run.is_asked_for_ack))
    }

    fn apply_parsed(&mut self) -> Result<(), Halt> {
        let store = &self.server.store;
        while self.next_unit().is_some() {
            let mut locked = store.lock();
            self.loaded.drain(..).for_each(|misses| locked.fill(misses));
            let pause = self.run_hold(&mut locked);
            self.server.scripting.stall.end(&locked);
            self.publish();
            drop(locked);
            match pause? {
                Pause::Break => {}
                Pause::Load => self.loaded = self.lookahead.load(store, &mut self.session),
                Pause::Wait => block_on(|context| store.poll_unblocked(&self.session, context)),
                Pause::Detach(unit) => self.run_detached(unit)?,
            }
            let due = self.position().saturating_sub(JOURNAL_LEAD_MAX);
            if !store.journal().is_safe(due) {
                block_on(|context| store.journal().poll_safe(due, context));
            }
        }
        Ok(())
    }

    fn next_unit(&mut self) -> Option<Range<usize>> {
        let requests = &self.run.requests;
        let is = |index, name: &[u8]| {
            requests.get(index).get(0).is_some_and(|word| word.eq_ignore_ascii_case(name))
        };
        if self.next < requests.len() && !is(self.next, b"MULTI") {
            return Some(self.next..self.next + 1);
        }
        let end = (self.next + self.searched..requests.len()).find(|index| is(*index, b"EXEC"));
        self.searched = end.unwrap_or(requests.len()) - self.next;
        Some(self.next..end? + 1)
    }

    fn run_hold(&mut self, locked: &mut Locked<'_>) -> Result<Pause, Halt> {
        for index in 0..COMMANDS_PER_HOLD {
            let Some(unit) = self.next_unit().filter(|_| !locked.is_overdue()) else { break };
            let Self { run, session, .. } = self;
            if run.term.is_some() && locked.history().is_none_or(|it| it.offset != run.offset) {
                return Err(Halt::Superseded);
            }
            if index % WARMED_MAX == 0 && session.db < self.server.settings().databases {
                let coming = (unit.start..run.requests.len()).map(|index| run.requests.get(index));
                warm(locked, coming.map(|request| guess(session.db, request)));
            }
            let db = session.db;
            run.current = unit.start;
            match locked.run(session, Intent::Write, |txn| run.unit(txn, unit.clone())) {
                Ok(()) => self.committed(locked, unit),
                Err(error) => {
                    session.db = db;
                    let pause = self.stopped(error, unit)?;
                    if let Pause::Load = pause {
                        self.lookahead.rehearse(locked, &mut self.run, self.next, db);
                    }
                    return Ok(pause);
                }
            }
        }
        Ok(Pause::Break)
    }

    fn run_detached(&mut self, unit: Range<usize>) -> Result<(), Halt> {
        let (store, Self { run, session, .. }) = (&self.server.store, &mut *self);
        match store.run_detached(session, Intent::Write, |txn| run.unit(txn, unit.clone())) {
            Ok(((), mut locked)) => self.committed(&mut locked, unit),
            Err(error) => {
                self.stopped(error, unit)?;
                block_on(|context| store.poll_unblocked(&self.session, context));
            }
        }
        Ok(())
    }

    fn committed(&mut self, locked: &mut Locked<'_>, unit: Range<usize>) {
        let (server, Run { client, requests, done, .. }) = (self.server, &mut self.run);
        let is_monitored = server.introspection.monitors.has_any();
        for (sample, index, db) in done.drain(..) {
            let (command, request) = (sample.command, requests.get(index));
            if is_monitored {
                let sender = Some(&client.mailbox.endpoints);
                client.trace.add(client.trace.end(), (command, request), db, sender);
            }
            client.last_command = Some(command.name);
            if names::is_declared(command) {
                client.meter.note(server, &client.mailbox, (sample, request));
            }
        }
        if client.trace.end() > 0 {
            let trace = std::mem::take(&mut client.trace);
            server.introspection.monitors.show(trace, locked.queue_log());
        }
        let notified = client.post_outbox(server, locked, self.session.observed());
        server.after_commit(locked, Author { client: Some(client.id()), notified });
        self.run.offset += self.run.requests.bytes_of(unit.clone()).len() as u64;
        (self.next, self.searched, self.run.is_alone) = (unit.end, 0, false);
        self.session.end_command();
    }

    fn stopped(&mut self, error: Error, unit: Range<usize>) -> Result<Pause, Halt> {
        let run = &mut self.run;
        run.client.meter.take_back();
        run.client.outbox.clear();
        run.client.trace.truncate(0);
        run.done.clear();
        let request = run.requests.get(run.current);
        let is_data = || matches!(names::meaning(request), Ok(Meaning::Run(it)) if it.is_data());
        let is_passing = match &error {
            Error::Stop(Stop::Miss) => return Ok(Pause::Load),
            Error::Stop(Stop::Wait) => return Ok(Pause::Wait),
            Error::Stop(Stop::Detach) if unit.len() == 1 && is_data() => {
                return Ok(Pause::Detach(unit));
            }
            Error::Stop(Stop::Detach) => {
                run.is_alone = true;
                return Ok(Pause::Break);
            }
            _ if run.is_superseded => return Err(Halt::Superseded),
            Error::Stop(Stop::Failed(failure)) => failure.is_refusal(),
            _ => false,
        };
        let command = quoted(request.get(0).unwrap_or_default());
        let mut reply = Output::in_memory();
        error.reply(&command, &mut reply);
        let reason = quoted(reply.unsent().unwrap_or_default().trim_ascii_end().split_at(1).1);
        Err(match is_passing {
            true => Halt::Deferred { command, reason },
            false => Halt::Refused { command, reason },
        })
    }

    /// Lets others see what this hold of the lock has done.
    fn publish(&mut self) {
        let (introspection, client) = (&self.server.introspection, &mut self.run.client);
        client.meter.flush(introspection);
        client.active_at = Some(Instant::now());
        let standing = Standing::of(client, self.session.db, self.run.output.protocol);
        client.mailbox.profile.publish(standing, &introspection.census);
    }
}

fn quoted(text: &[u8]) -> String {
    String::from_utf8_lossy(&text[..text.len().min(QUOTED_MAX)]).replace(char::is_control, " ")
}

fn block_on(mut poll: impl FnMut(&TaskContext<'_>) -> Poll<()>) {
    struct Unpark(std::thread::Thread);

    impl Wake for Unpark {
        fn wake(self: std::sync::Arc<Self>) {
            self.0.unpark();
        }
    }

    let waker = Waker::from(std::sync::Arc::new(Unpark(std::thread::current())));
    while poll(&TaskContext::from_waker(&waker)).is_pending() {
        std::thread::park();
    }
}
