//! Client-side caching: tells clients when keys that they may have cached change.
//!
//! A tracked read is recorded in its transaction's list of changes, which is processed in order
//! within the hold of the lock that commits it. So no write can slip in before the read is
//! remembered, except beside a long reader, whose read is then invalidated at once. An invalidation goes through the mailbox, so it follows the reply that it
//! invalidates.

mod prefixes;
mod readers;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashMap;
use parking_lot::Mutex;
use thermocline_proto::request::Request;
use thermocline_storage::{Cause, Changes, Locked, Txn};

use self::prefixes::Prefixes;
use self::readers::{Ids, Readers};
use crate::state::clients::Client;
use crate::state::clients::mailbox::{Letter, Mailbox, Push};
use crate::state::command::{Command, Flags};
use crate::state::server::Server;

/// The table of which clients have read each key may take `maxmemory` divided by this.
const MEMORY_SHARE: u64 = 16;

/// To keep the table within its limits, a transaction invalidates up to this many keys, and one more
/// for each that it read. If that is not enough, as after a limit was lowered, all keys are
/// invalidated with one message instead.
const TRIMMED_KEYS_MAX: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// Every read is tracked.
    Default,
    OptIn,
    OptOut,
    Broadcast,
}

/// What decides whether a client's reads are tracked.
#[derive(Clone, Copy, Default)]
pub struct Caching {
    /// `None` while tracking is off.
    pub mode: Option<Mode>,
    /// `CLIENT CACHING` has opted the next command or transaction in or out, against the mode.
    pub is_excepted: bool,
    /// The memory that its prefixes take.
    pub prefix_weight: usize,
}

impl Caching {
    #[inline]
    pub fn tracks_reads(self) -> bool {
        match self.mode {
            None | Some(Mode::Broadcast) => false,
            Some(Mode::OptIn) => self.is_excepted,
            Some(Mode::Default | Mode::OptOut) => !self.is_excepted,
        }
    }
}

/// Lists a read-only command's keys as read. A script's keys count only as it reads them.
pub fn note_reads(command: &Command, request: Request<'_>, txn: &mut Txn<'_>) {
    if command.is_data() && command.flags.contains(Flags::READONLY) {
        for key in command.keys.iter().flat_map(|keys| keys.of(request)) {
            txn.events().note_read(key);
        }
    }
}

/// A client that has tracking on.
#[derive(Clone)]
pub struct Tracker {
    pub mode: Mode,
    /// `NOLOOP`: the client gets no invalidations for its own writes.
    pub skips_own: bool,
    /// The id of the client that gets its invalidations.
    pub redirect: Option<u64>,
    /// The client named by `redirect` was gone when an invalidation was due.
    pub is_redirect_broken: bool,
    pub prefixes: BTreeSet<Box<[u8]>>,
}

impl Tracker {
    /// The redirect's client id as replies give it: 0 without a redirect, and -1 without tracking.
    pub fn redirect_of(tracker: Option<&Self>) -> i64 {
        tracker.map_or(-1, |tracker| tracker.redirect.unwrap_or(0).cast_signed())
    }
}

pub struct Totals {
    pub clients: usize,
    pub keys: usize,
    /// The number of tracked pairs of a key and a client.
    pub items: usize,
    pub prefixes: usize,
}

#[derive(Default)]
pub struct Tracking {
    table: Mutex<Table>,
    /// Changed only under the execution lock.
    is_used: AtomicBool,
}

#[derive(Default)]
struct Table {
    /// By client id.
    trackers: HashMap<u64, Tracker>,
    readers: Readers,
    prefixes: Prefixes,
}

/// Invalidations, each with the id of the client whose cache it concerns.
type Due = Vec<(u64, Push)>;

impl Tracking {
    pub fn tracker(&self, id: u64) -> Option<Tracker> {
        self.table.lock().trackers.get(&id).cloned()
    }

    /// Turns a client's tracking off, or on, which needs the execution lock.
    pub fn set(&self, client: &mut Client, tracker: Option<Tracker>) {
        if client.caching.mode.is_none() && tracker.is_none() {
            return;
        }
        let (id, mode) = (client.id(), tracker.as_ref().map(|tracker| tracker.mode));
        let is_excepted = client.caching.is_excepted && mode == client.caching.mode;
        let prefixes = tracker.iter().flat_map(|tracker| tracker.prefixes.iter());
        let prefix_weight = prefixes.map(|prefix| crate::state::limits::name_weight(prefix)).sum();
        client.caching = Caching { mode, is_excepted, prefix_weight };
        let Table { trackers, prefixes, .. } = &mut *self.table.lock();
        if let Some(old) = trackers.remove(&id) {
            for prefix in &old.prefixes {
                prefixes.remove(prefix, id);
            }
        }
        if let Some(new) = tracker {
            for prefix in &new.prefixes {
                prefixes.add(prefix, id);
            }
            trackers.insert(id, new);
            self.is_used.store(true, Relaxed);
        }
    }

    pub fn totals(&self) -> Totals {
        let Table { trackers, readers, prefixes } = &*self.table.lock();
        let (keys, items) = (readers.key_count(), readers.id_count());
        Totals { clients: trackers.len(), keys, items, prefixes: prefixes.len() }
    }

    /// Remembers the latest transaction's tracked reads, and sends invalidations for its changes.
    /// `author` is the id of its client.
    #[inline]
    pub fn follow(&self, server: &Server, locked: &mut Locked<'_>, author: Option<u64>) {
        if self.is_used.load(Relaxed) {
            self.follow_changes(server, locked, author);
        }
    }

    fn follow_changes(&self, server: &Server, locked: &mut Locked<'_>, author: Option<u64>) {
        let (table, mut due) = (&mut *self.table.lock(), Due::new());
        // The table is cleared here, and not when the last client stops tracking, since that
        // command may still be rolled back.
        if table.trackers.is_empty() {
            table.readers.clear();
            self.is_used.store(false, Relaxed);
            return;
        }
        table.apply(locked.changes(), author, &mut due);
        table.trim(server, TRIMMED_KEYS_MAX + locked.changes().len(), &mut due);
        table.send(server, locked, due);
    }

    /// Has every client drop its whole cache, since this node will not hear of changes to some keys.
    pub fn invalidate_all(&self, server: &Server, locked: &mut Locked<'_>) {
        let (table, mut due) = (&mut *self.table.lock(), Due::new());
        table.invalidate_all(|_| true, &mut due);
        table.send(server, locked, due);
    }
}

impl Table {
    fn send(&mut self, server: &Server, locked: &mut Locked<'_>, due: Due) {
        if due.is_empty() {
            return;
        }
        let position = locked.queue_log();
        for (id, push) in due {
            if let Some((mailbox, push)) = self.address(server, id, push) {
                mailbox.post(Letter::Push(push), position);
            }
        }
    }

    fn apply(&mut self, changes: &Changes, author: Option<u64>, due: &mut Due) {
        // For each prefix, its changed keys and who last wrote each.
        let mut broadcasts = BTreeMap::<&[u8], BTreeMap<&[u8], Option<u64>>>::new();
        let (mut is_just_flushed, mut has_read_others) = (false, false);
        for (cause, _, key) in changes.causes(0..changes.len()) {
            match (cause, author) {
                (
                    Cause::Written(_)
                    | Cause::Expired
                    | Cause::Evicted
                    | Cause::FieldsExpired { .. },
                    _,
                ) => {
                    // An expiry has no writer, so even the `NOLOOP` client that caused it is told.
                    let writer = author.filter(|_| matches!(cause, Cause::Written(_)));
                    let ids = self.readers.remove(key);
                    self.invalidate(key, ids, writer, due);
                    for prefix in self.prefixes.of(key) {
                        broadcasts.entry(prefix).or_default().insert(key, writer);
                    }
                }
                (Cause::Replaced, _) if !is_just_flushed => self.invalidate_all(|_| true, due),
                (Cause::Read, Some(id)) => {
                    self.readers.add(key, id, |id| self.trackers.contains_key(&id));
                }
                (Cause::Outdated, Some(id)) => {
                    due.push((id, Push::invalidation([key].into_iter())))
                }
                (Cause::ReadOthers, _) => has_read_others = true,
                _ => {}
            }
            is_just_flushed = cause == Cause::Replaced;
        }
        if has_read_others && let Some(id) = author {
            due.push((id, Push::invalidation_of_all()));
        }
        for (prefix, keys) in broadcasts {
            let all = Push::invalidation(keys.keys().copied());
            for id in self.prefixes.followers(prefix) {
                if Some(id) != author || !self.trackers[&id].skips_own {
                    due.push((id, all.clone()));
                    continue;
                }
                let others = keys.iter().filter(|(_, writer)| **writer != author);
                let mut others = others.map(|(key, _)| *key).peekable();
                if others.peek().is_some() {
                    due.push((id, Push::invalidation(others)));
                }
            }
        }
    }

    fn invalidate(&self, key: &[u8], mut ids: Ids, writer: Option<u64>, due: &mut Due) {
        ids.retain(|id| {
            self.trackers.get(id).is_some_and(|tracker| {
                tracker.mode != Mode::Broadcast && !(tracker.skips_own && writer == Some(*id))
            })
        });
        if !ids.is_empty() {
            let push = Push::invalidation([key].into_iter());
            due.extend(ids.into_iter().map(|id| (id, push.clone())));
        }
    }

    fn invalidate_all(&mut self, is_concerned: impl Fn(Mode) -> bool, due: &mut Due) {
        self.readers.clear();
        let concerned = self.trackers.iter().filter(|(_, tracker)| is_concerned(tracker.mode));
        due.extend(concerned.map(|(id, _)| (*id, Push::invalidation_of_all())));
    }

    /// Invalidates the oldest keys until the table of readers is within its limits.
    fn trim(&mut self, server: &Server, mut keys_left: usize, due: &mut Due) {
        let (settings, earlier) = (server.settings(), due.len());
        let keys_max = Some(settings.tracking_table_max_keys).filter(|most| *most > 0);
        while keys_max.is_some_and(|most| self.readers.key_count() > most)
            || self.readers.bytes() as u64 > settings.maxmemory / MEMORY_SHARE
        {
            if keys_left == 0 {
                due.truncate(earlier);
                return self.invalidate_all(|mode| mode != Mode::Broadcast, due);
            }
            let Some((key, ids)) = self.readers.remove_oldest() else { return };
            self.invalidate(&key, ids, None, due);
            keys_left -= 1;
        }
    }

    /// Returns the mailbox that gets client `id`'s invalidation, and the push to post there.
    fn address(&mut self, server: &Server, id: u64, push: Push) -> Option<(Arc<Mailbox>, Push)> {
        let tracker = self.trackers.get_mut(&id)?;
        let Some(target) = tracker.redirect else { return Some((server.mailbox(id)?, push)) };
        if let Some(mailbox) = server.mailbox(target) {
            return Some((mailbox, push.redirected()));
        }
        tracker.is_redirect_broken = true;
        Some((server.mailbox(id)?, Push::broken_redirect(target)))
    }
}
