//! The lines of blocked clients, one for each awaited key.
//!
//! A change to a key starts a *pass* down its line, within the same hold of the lock, so no other
//! command can take an element first. If a waiter's command needs the disk, is long or has to wait,
//! the pass pauses: the key is reserved, and the waiter gets a *turn* on its own task. Clients of
//! other keys go on meanwhile.
//!
//! Invariant: whenever the lock is free, every pass has ended or is paused at a waiter with a turn.

use std::collections::{BTreeMap, VecDeque};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashMap;
use parking_lot::Mutex;
use thermocline_proto::reply::ReplyWriter;
use thermocline_storage::{Change, Intent, Locked, QueuePosition, Session};

use super::{Attempt, Waiter};
use crate::state::clients::mailbox::Letter;
use crate::state::clients::output::Output;
use crate::state::replication::AckWait;
use crate::state::server::{Author, Server};
use crate::sys::endpoints::Endpoints;
use crate::sys::key_map::KeyMap;

/// All blocked clients. The line for each key is changed only under the execution lock.
pub struct Waiters {
    lines: Mutex<Lines>,
    count: AtomicUsize,
}

struct Lines {
    lines: KeyMap<Line>,
    /// The keys whose passes can go on.
    ready: VecDeque<(u32, Box<[u8]>)>,
    /// For each waiter with a turn, the keys whose passes are paused at it.
    turns: HashMap<QueuePosition, Vec<Box<[u8]>>>,
    last_queue_position: QueuePosition,
    /// Every waiter, by its client's id.
    all: HashMap<u64, Arc<Waiter>>,
    /// The waiters that wait for replicas' acknowledgements, by client id.
    for_acks: HashMap<u64, Arc<Waiter>>,
    /// The buffer in which a served waiter's reply is written.
    reply: Output,
}

#[derive(Default)]
struct Line {
    waiters: BTreeMap<QueuePosition, Arc<Waiter>>,
    /// How many waiters in this line must run again if the key is deleted.
    needing_key: usize,
    /// During a pass, the first queue position that has not seen the latest change.
    next: Option<QueuePosition>,
}

impl Waiters {
    pub fn new(directory: &Path) -> Self {
        let lines = Lines {
            lines: KeyMap::default(),
            ready: VecDeque::new(),
            turns: HashMap::default(),
            last_queue_position: 0,
            all: HashMap::default(),
            for_acks: HashMap::default(),
            reply: Output::new(directory),
        };
        Self { lines: Mutex::new(lines), count: AtomicUsize::new(0) }
    }

    #[inline]
    pub fn count(&self) -> usize {
        self.count.load(Relaxed)
    }

    pub fn count_with_timeout(&self) -> usize {
        self.lines.lock().all.values().filter(|waiter| waiter.deadline.is_some()).count()
    }

    pub fn holds(&self, client: u64) -> bool {
        self.lines.lock().all.contains_key(&client)
    }

    /// The awaited keys, and those among them whose deletion would end a wait.
    pub fn key_counts(&self) -> (usize, usize) {
        let lines = &self.lines.lock().lines;
        (lines.len(), lines.values().filter(|line| line.needing_key > 0).count())
    }

    /// Whether `CLIENT UNBLOCK` applies to a client.
    pub fn can_release(&self, client: u64) -> bool {
        let waiter = self.lines.lock().idle_waiter(client);
        waiter.is_some_and(|waiter| !waiter.block.is_pause())
    }

    /// Ends a client's wait with `error`, or as its timeout would. Only under the execution lock.
    pub fn release(&self, client: u64, error: Option<&str>) {
        let lines = &mut *self.lines.lock();
        if let Some(waiter) = lines.idle_waiter(client) {
            self.end_wait(lines, &waiter, error);
        }
    }

    fn end_wait(&self, lines: &mut Lines, waiter: &Waiter, error: Option<&str>) {
        lines.remove(waiter);
        self.count.store(lines.all.len(), Relaxed);
        let mut reply = (waiter.protocol, Vec::new());
        match error {
            Some(error) => reply.error(error),
            None => waiter.write_lapse(&mut reply),
        }
        waiter.mailbox.post(Letter::Served(reply.1), 0);
    }

    /// Ends the waits that replicas have now acknowledged.
    pub fn release_acknowledged(&self) {
        let lines = &mut *self.lines.lock();
        let is_met =
            |_: &u64, waiter: &mut Arc<Waiter>| waiter.block.acks().is_some_and(AckWait::is_met);
        let met: Vec<_> = lines.for_acks.extract_if(is_met).collect();
        for (_, waiter) in met {
            self.end_wait(lines, &waiter, None);
        }
    }

    /// Ends every wait but a pause with `error`, and then its connection. Only under the execution
    /// lock.
    pub fn dismiss_all(&self, error: &str) {
        let all: Vec<_> = self.lines.lock().all.values().cloned().collect();
        for waiter in all.iter().filter(|waiter| !waiter.block.is_pause()) {
            self.release(waiter.mailbox.id, Some(error));
            waiter.mailbox.post(Letter::Dismissal, 0);
        }
    }

    /// Ends each wait for keys to which `error_for` its first key gives an error. Only under the
    /// execution lock.
    pub fn dismiss(&self, error_for: impl Fn(&[u8], &Endpoints) -> Option<String>) {
        let all: Vec<_> = self.lines.lock().all.values().cloned().collect();
        for waiter in all {
            let key = waiter.block.keys.as_request().get(0);
            if let Some(error) = key.and_then(|key| error_for(key, &waiter.mailbox.endpoints)) {
                self.release(waiter.mailbox.id, Some(&error));
            }
        }
    }

    /// Resumes the paused clients in their order of arrival. Only under the execution lock.
    pub fn release_paused(&self) {
        let paused: BTreeMap<_, _> = (self.lines.lock().all.iter())
            .filter(|(_, waiter)| waiter.block.is_pause())
            .map(|(client, waiter)| (waiter.queue_position, *client))
            .collect();
        for client in paused.into_values() {
            self.release(client, None);
        }
    }

    /// Puts `waiter` last in its lines, within the hold of the lock in which it found nothing.
    pub fn join(&self, locked: &mut Locked<'_>, waiter: Waiter) -> Arc<Waiter> {
        let lines = &mut *self.lines.lock();
        lines.last_queue_position += 1;
        let waiter = Arc::new(Waiter { queue_position: lines.last_queue_position, ..waiter });
        for key in waiter.block.keys.as_request().iter() {
            let line = lines.lines.get_or_default(waiter.db, key);
            let is_new = line.waiters.insert(waiter.queue_position, waiter.clone()).is_none();
            line.needing_key += usize::from(is_new && waiter.block.needs_keys);
        }
        lines.all.insert(waiter.mailbox.id, waiter.clone());
        self.count.store(lines.all.len(), Relaxed);
        match waiter.block.acks() {
            // Acknowledgements do not wait for the execution lock, so one may just have come.
            Some(wait) if wait.is_met() => self.end_wait(lines, &waiter, None),
            Some(wait) => {
                wait.replicas.ask_for_acks(locked, wait.offset);
                lines.for_acks.insert(waiter.mailbox.id, waiter.clone());
            }
            None => {}
        }
        waiter
    }

    /// Serves the clients that are blocked on keys that the latest transaction changed.
    pub fn wake(&self, server: &Server, locked: &mut Locked<'_>) {
        self.change(server, locked, |lines, locked| lines.note(locked, |_, _| true));
    }

    /// Runs again the commands that are blocked on `waiter`'s keys. Returns false, and does nothing,
    /// while writes are paused.
    pub fn retry(&self, server: &Server, waiter: &Waiter) -> bool {
        self.change(server, &mut server.store.lock(), |lines, _| {
            let may_write = server.pause.remaining().is_none();
            for key in waiter.block.keys.as_request().iter().filter(|_| may_write) {
                lines.start(waiter.db, key);
            }
            may_write
        })
    }

    /// Ends a wait, and returns whether it was still in progress. If it was not, the reply is
    /// already in the client's mailbox.
    pub fn leave(&self, server: &Server, waiter: &Waiter) -> bool {
        self.change(server, &mut server.store.lock(), |lines, locked| {
            lines.resume_passes(locked, waiter);
            lines.remove(waiter)
        })
    }

    /// Ends a waiter's turn at `key`, and serves the waiters behind it. This announces the changes
    /// that `attempt` made, so unless the attempt failed, it must be called in the hold of the lock
    /// that committed them.
    pub fn end_turn(
        &self,
        server: &Server,
        locked: &mut Locked<'_>,
        (waiter, key): (&Waiter, &[u8]),
        attempt: Attempt,
    ) {
        self.change(server, locked, |lines, locked| {
            lines.resume_passes(locked, waiter);
            lines.settle(server, locked, waiter, key, attempt);
        });
    }

    fn change<T>(
        &self,
        server: &Server,
        locked: &mut Locked<'_>,
        change: impl FnOnce(&mut Lines, &mut Locked<'_>) -> T,
    ) -> T {
        let lines = &mut *self.lines.lock();
        debug_assert!(lines.ready.is_empty(), "no pass is left ready when the lock is released");
        let result = change(lines, locked);
        while let Some((db, key)) = lines.ready.pop_front() {
            lines.pass(server, locked, db, &key);
        }
        self.count.store(lines.all.len(), Relaxed);
        result
    }
}

impl Lines {
    /// Starts or restarts a pass for each key that the latest transaction changed. A written key is
    /// skipped if `counts` returns false for it.
    fn note(&mut self, locked: &Locked<'_>, counts: impl Fn(u32, &[u8]) -> bool) {
        for change in locked.changes().iter() {
            match change {
                Change::Written { db, key } | Change::Signalled { db, key } if !counts(db, key) => {
                }
                Change::Written { db, key }
                | Change::Signalled { db, key }
                | Change::Expired { db, key }
                | Change::FieldsExpired { db, key, .. } => self.start(db, key),
                Change::Replaced { db } => {
                    for key in self.lines.names(db) {
                        self.start(db, &key);
                    }
                }
            }
        }
    }

    fn start(&mut self, db: u32, key: &[u8]) {
        if self.lines.get_mut(db, key).is_some_and(|line| line.next.replace(0).is_none()) {
            self.ready.push_back((db, key.into()));
        }
    }

    fn pass(&mut self, server: &Server, locked: &mut Locked<'_>, db: u32, key: &[u8]) {
        while let Some(waiter) = self.next_in_line(db, key) {
            let has_turn = self.turns.contains_key(&waiter.queue_position);
            if !has_turn {
                // Only a waiter without a turn is passed. One that has a turn at another key keeps
                // its place, since it has not yet seen the change to this key.
                self.lines.get_or_default(db, key).next = Some(waiter.queue_position + 1);
                if self.serve(server, locked, &waiter, key) {
                    continue;
                }
                waiter.mailbox.post(Letter::Turn(key.into()), 0);
            }
            locked.reserve(db, key, waiter.queue_position);
            self.turns.entry(waiter.queue_position).or_default().push(key.into());
            return;
        }
    }

    /// Returns the next waiter that the pass has to visit, or ends the pass if there is none.
    fn next_in_line(&mut self, db: u32, key: &[u8]) -> Option<Arc<Waiter>> {
        let line = self.lines.get_mut(db, key)?;
        if let Some((_, waiter)) = line.waiters.range(line.next?..).next() {
            return Some(waiter.clone());
        }
        line.next = None;
        if line.waiters.is_empty() {
            self.lines.remove(db, key);
        }
        None
    }

    /// Runs a waiter's command under the lock. Returns false if it needs a turn on its own task.
    fn serve(
        &mut self,
        server: &Server,
        locked: &mut Locked<'_>,
        waiter: &Waiter,
        key: &[u8],
    ) -> bool {
        let mut session = Session::default();
        session.db = waiter.db;
        session.queue_position = waiter.queue_position;
        let out = &mut self.reply;
        out.protocol = waiter.protocol;
        let mark = out.begin_reply(false);
        // A write stall does not apply: the waiter only moves what another client was allowed to write.
        let outcome =
            locked.run(&mut session, Intent::Read, |txn| waiter.attempt(server, txn, key, out));
        let Ok(attempt) = waiter.conclude(outcome, out, mark) else { return false };
        if attempt.ends_wait() {
            waiter.mailbox.post(Letter::Served(out.take_buffer()), locked.queue_log());
        }
        self.settle(server, locked, waiter, key, attempt);
        true
    }

    fn settle(
        &mut self,
        server: &Server,
        locked: &mut Locked<'_>,
        waiter: &Waiter,
        key: &[u8],
        attempt: Attempt,
    ) {
        if attempt.ends_wait() {
            self.remove(waiter);
        }
        if attempt == Attempt::Failed {
            return;
        }
        server.announce(locked, Author { client: Some(waiter.mailbox.id), notified: 0 });
        // Restart passes only for the other keys that a served waiter wrote. Taking from this key,
        // or writing while blocking again, cannot help the waiters ahead of it.
        let is_served = attempt == Attempt::Served;
        self.note(locked, |db, written| is_served && (db, written) != (waiter.db, key));
        let line = self.lines.get_or_default(waiter.db, key);
        if attempt == Attempt::Absent && line.needing_key == 0 {
            line.next = Some(QueuePosition::MAX);
        }
    }

    fn resume_passes(&mut self, locked: &mut Locked<'_>, waiter: &Waiter) {
        for key in self.turns.remove(&waiter.queue_position).unwrap_or_default() {
            locked.release(waiter.db, &key);
            self.ready.push_back((waiter.db, key));
        }
    }

    /// Removes `waiter` from its lines, and returns whether it was waiting. An empty line is kept
    /// until its pass ends.
    fn remove(&mut self, waiter: &Waiter) -> bool {
        for key in waiter.block.keys.as_request().iter() {
            let Some(line) = self.lines.get_mut(waiter.db, key) else { continue };
            if line.waiters.remove(&waiter.queue_position).is_some() {
                line.needing_key -= usize::from(waiter.block.needs_keys);
            }
            if line.waiters.is_empty() && line.next.is_none() {
                self.lines.remove(waiter.db, key);
            }
        }
        self.for_acks.remove(&waiter.mailbox.id);
        self.all.remove(&waiter.mailbox.id).is_some()
    }

    /// Returns the client's waiter unless it has a turn. With a turn it is running its command
    /// again, and only its own task can stop that.
    fn idle_waiter(&self, client: u64) -> Option<Arc<Waiter>> {
        self.all
            .get(&client)
            .filter(|waiter| !self.turns.contains_key(&waiter.queue_position))
            .cloned()
    }
}
