//! Runs one client's requests, in order, on the connection's own task.
//!
//! A pipeline runs under one hold of the execution lock until a command stops. The lock is then let
//! go, the cause is dealt with, and that command runs again from its start.

mod accounts;
mod mail;
mod memory;
mod modes;
mod recovering;
mod stalled;
mod stray_http;
mod waiting;
mod warming;

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use thermocline_proto::request::RequestQueue;
use thermocline_storage::{Locked, Misses, Session, Stop, WARMED_MAX};
use tokio::sync::SemaphorePermit;
use tokio::task::block_in_place;

pub use self::warming::{guess, note_rest};
use crate::io::output::{Mark, Output};
use crate::scripting::rejoin_workers;
use crate::state::client::{Client, Replies};
use crate::state::command::{
    Args, Command, Context, Error, Outcome, Run, {self},
};
use crate::state::events::blocking::Waiter;
use crate::state::limits::client_memory::Holding;
use crate::state::server::{Author, Server};

pub const COMMANDS_PER_HOLD: usize = 256;

/// After a miss, this many later commands are rehearsed, so that one load serves them too.
const LOOKAHEAD: usize = 128;

/// A command finds its rows one level at a time; beyond this depth rehearsing stops paying.
const REHEARSALS_MAX: u32 = 4;

/// Effects wait in memory until a reply needs them, and short requests may have large effects. So
/// a pipeline that is this many bytes ahead of the journal waits for it.
pub const JOURNAL_LEAD_MAX: u64 = 2 << 20;

/// Why a hold of the lock ended.
enum Pause {
    /// Others get a turn, or replies get sent.
    Break,
    Load,
    Wait,
    /// The next command runs off the lock.
    Leave(&'static Command),
    /// The client is blocked.
    Block,
    /// There was no hold, since a slow script has the lock.
    Stalled,
}

pub struct Executor<'s> {
    pub server: &'s Server,
    pub client: Client,
    pub session: Session,
    pub requests: RequestQueue,
    pub output: Output,
    /// The client has fallen too far behind its pushes, and must be dropped without a word.
    pub is_lagging: bool,
    /// Stands for the input's memory while a request that came back from a spool runs.
    pub restored: Option<SemaphorePermit<'static>>,
    holding: Holding,
    /// The command that the client is blocked in. No other runs meanwhile.
    waiter: Option<Arc<Waiter>>,
    /// The key that is reserved for that command.
    turn: Option<Box<[u8]>>,
    /// The index of the request that runs next.
    next: usize,
    /// When that request was first tried, if it has been.
    started: Option<Instant>,
    /// The reply to the request before it is not wanted.
    is_muted: bool,
    loaded: Option<Misses>,
    /// Where the rehearsed stretch of requests ends, and how often it was rehearsed.
    rehearsed: (usize, u32),
}

impl<'s> Executor<'s> {
    pub fn new(server: &'s Server, client: Client) -> Self {
        server.clients.lock().insert(client.id(), client.mailbox.clone());
        Self {
            server,
            holding: Holding::new(client.mailbox.clone()),
            restored: None,
            client,
            session: Session::default(),
            requests: RequestQueue::default(),
            output: Output::new(&server.data_path),
            is_lagging: false,
            waiter: None,
            turn: None,
            next: 0,
            started: None,
            is_muted: false,
            loaded: None,
            rehearsed: (0, 0),
        }
    }

    pub fn has_work(&self) -> bool {
        self.next < self.requests.len() && !self.client.is_closing
    }

    /// Forgets the requests that have run.
    pub fn clear(&mut self) {
        self.requests.clear();
        (self.next, self.rehearsed) = (0, (0, 0));
    }

    /// Ends the client's wait, watches and subscriptions.
    pub fn withdraw(&mut self) {
        self.stop_waiting();
        self.client.reset(self.server);
        self.publish();
    }

    /// Runs requests until none is left, one blocks or the replies should be sent.
    pub async fn run(&mut self) {
        while self.has_work() && !self.output.is_long() && !self.is_blocked() {
            // Most mail is collected here, where spooling it holds up nobody else.
            self.collect_mail();
            let (pause, has_stalled) = self.run_locked();
            if has_stalled {
                rejoin_workers().await;
            }
            if self.has_work() {
                self.account_memory();
            }
            match pause {
                Pause::Stalled => {
                    self.sit_out_stall().await;
                    self.started = None;
                    self.publish();
                }
                Pause::Break if self.has_work() => tokio::task::yield_now().await,
                Pause::Break | Pause::Block => {}
                Pause::Load => {
                    self.server.introspection.events.time("cold-read", self.load()).await
                }
                Pause::Wait => self.wait().await,
                Pause::Leave(command) => self.run_unlocked(command).await,
            }
            if self.outruns_journal() {
                break;
            }
        }
    }

    fn outruns_journal(&self) -> bool {
        let due = self.session.observed().saturating_sub(JOURNAL_LEAD_MAX);
        !self.server.store.journal().is_safe(due)
    }

    fn lock(&mut self) -> Locked<'s> {
        self.fill(self.server.store.lock())
    }

    fn fill(&mut self, mut locked: Locked<'s>) -> Locked<'s> {
        if let Some(misses) = self.loaded.take() {
            locked.fill(misses);
        }
        locked
    }

    /// Also tells whether a script of this client stalled the server meanwhile.
    fn run_locked(&mut self) -> (Pause, bool) {
        let stall = &self.server.scripting.stall;
        let Some(locked) = stall.lock(&self.server.store) else { return (Pause::Stalled, false) };
        let mut locked = self.fill(locked);
        self.started.get_or_insert_with(Instant::now);
        let pause = self.run_hold(&mut locked);
        // A command that has stopped is timed from its first try.
        if matches!(pause, Pause::Break | Pause::Block) {
            self.started = None;
        }
        self.publish();
        (pause, stall.end(&locked))
    }

    fn run_hold(&mut self, locked: &mut Locked<'_>) -> Pause {
        for index in 0..COMMANDS_PER_HOLD {
            if index % WARMED_MAX == 0 {
                self.warm(locked);
            }
            if let Err(pause) = self.run_next(locked) {
                return pause;
            }
            if !self.has_work() || self.output.is_long() || locked.is_overdue() {
                break;
            }
        }
        Pause::Break
    }

    #[inline]
    fn run_next(&mut self, locked: &mut Locked<'_>) -> Result<(), Pause> {
        self.collect_mail();
        self.client.is_closing |= self.client.mailbox.is_killed();
        if self.client.is_closing {
            return Err(Pause::Break);
        }
        let pause = self.server.pause.remaining();
        if pause.is_some_and(|pause| self.is_held_back(locked, pause)) {
            return Err(Pause::Block);
        }
        // A pause is how the replication offset is held still for a change of primaries.
        self.session.spares_expired = pause.is_some();
        let mark = self.output.mark();
        let Some(command) = self.admit_next() else {
            self.client.end_request("");
            self.pass_over(mark);
            return Ok(());
        };
        let Self { server, client, session, requests, output, .. } = self;
        let request = requests.get(self.next);
        if let Run::Unlocked(_) = command.run {
            return Err(Pause::Leave(command));
        }
        // A data command with a huge reply leaves the lock; any other has to spool under it.
        output.begin_reply(!command.is_data());
        let outcome = locked.run(session, command.intent(), |txn| {
            command.execute(server, client, txn, request, output)
        });
        if outcome.is_ok() {
            self.committed(locked, command, mark);
        }
        let result = self.conclude(command, mark, outcome);
        if let Err(Pause::Load) = result {
            self.rehearse(locked);
        }
        result
    }

    #[inline]
    fn committed(&mut self, locked: &mut Locked<'_>, command: &'static Command, mark: Mark) {
        // The last monitor may have left midway.
        if self.server.introspection.monitors.has_any() || self.client.trace.end() > 0 {
            self.show_to_monitors(command, locked.queue_log());
        }
        if !self.client.effects.is_empty() {
            let effects = std::mem::take(&mut self.client.effects);
            effects.into_iter().for_each(|effect| effect(self.server, &mut self.client));
        }
        if let Some(history) = locked.history()
            && command.may_propagate()
        {
            self.client.written_offset = history.offset;
        }
        let mut author = Author { client: Some(self.client.id()), notified: 0 };
        if self.output.block.is_some() {
            self.start_waiting(locked, command, mark);
        } else if !self.client.outbox.is_empty() {
            author.notified = self.client.post_outbox(self.server, locked, self.session.observed());
        }
        self.server.after_commit(locked, author);
    }

    /// Moves on to the next request, unless this one has to run again.
    #[inline]
    fn conclude(
        &mut self,
        command: &'static Command,
        mark: Mark,
        outcome: Outcome,
    ) -> Result<(), Pause> {
        // Confirmations of subscriptions are pushes.
        let is_push = outcome.is_ok()
            && self.client.replies != Replies::On
            && command.name.ends_with("subscribe");
        if let Err(error) = outcome {
            self.output.truncate(mark);
            (self.output.errors, self.client.trace, self.client.effects) = Default::default();
            if error.is_retry() {
                self.client.meter.take_back();
            }
            match error {
                Error::Stop(Stop::Miss) => return Err(Pause::Load),
                Error::Stop(Stop::Wait) => return Err(Pause::Wait),
                Error::Stop(Stop::Detach) => return Err(Pause::Leave(command)),
                error => error.reply(command.name, &mut self.output),
            }
            if self.server.introspection.monitors.has_any() {
                self.show_to_monitors(command, 0);
            }
        }
        self.count(command, mark);
        self.session.end_command();
        self.client.end_request(command.name);
        self.advance(mark, is_push);
        if self.is_blocked() { Err(Pause::Block) } else { Ok(()) }
    }

    /// Adds the rows that the coming commands would miss to those of the one that stopped.
    fn rehearse(&mut self, locked: &mut Locked<'_>) {
        if self.next >= self.rehearsed.0 {
            self.rehearsed = (self.requests.len().min(self.next + LOOKAHEAD), 0);
        }
        self.rehearsed.1 += 1;
        if self.rehearsed.1 > REHEARSALS_MAX {
            return;
        }
        let Self { server, client, session, requests, output, .. } = self;
        for request in (self.next + 1..self.rehearsed.0).map(|index| requests.get(index)) {
            let Ok(command) = command::resolve(request) else { continue };
            let mut may_go_on = false;
            locked.dry_run(session, |txn| {
                may_go_on = Context { server, client, txn }.rehearse(command, request, output);
            });
            if !may_go_on || locked.is_overdue() {
                return;
            }
        }
    }

    async fn load(&mut self) {
        let mut misses = self.session.take_misses();
        self.loaded = if misses.load_from_memory(&self.server.store) {
            Some(misses)
        } else {
            self.server.loader.load(misses).await
        };
    }

    async fn wait(&mut self) {
        let Server { store, scripting, introspection, .. } = self.server;
        let _stalled = self.session.waits_for_disk().then(|| introspection.write_stalls.join());
        poll_fn(|cx| match scripting.stall.is_on() {
            true => Poll::Ready(()),
            false => store.poll_unblocked(&self.session, cx),
        })
        .await;
    }

    /// Blocks this thread, after handing its other tasks to another.
    async fn run_unlocked(&mut self, command: &'static Command) {
        let (server, mark) = (self.server, self.output.begin_reply(true));
        let _migration = match command.name {
            "migrate" => Some(server.migration_slots.acquire().await),
            _ => None,
        };
        // Others have no workspace, and `SHUTDOWN` must get through however many commands are stuck.
        let slot = match command.run {
            Run::Unlocked(_) => None,
            _ => Some(server.long_command_slots.acquire().await),
        };
        let outcome = block_in_place(|| {
            let Self { client, session, requests, output, .. } = self;
            let request = requests.get(self.next);
            if let Run::Unlocked(handler) = command.run {
                return handler(server, client, Args::new(command, request), output);
            }
            let ((), mut locked) = server.store.run_detached(session, command.intent(), |txn| {
                command.execute(server, client, txn, request, output)
            })?;
            self.committed(&mut locked, command, mark);
            Ok(())
        });
        drop(slot);
        rejoin_workers().await;
        if let Err(Pause::Wait) = self.conclude(command, mark, outcome) {
            return self.wait().await;
        }
        self.started = None;
        self.publish();
    }
}

impl Drop for Executor<'_> {
    fn drop(&mut self) {
        self.withdraw();
        self.server.clients.lock().remove(&self.client.id());
    }
}
