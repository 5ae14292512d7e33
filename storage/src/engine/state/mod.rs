//! Everything that the execution lock guards. Only this module writes its fields.
//!
//! [`effects`] changes the data, [`caching`] moves rows between the tiers without changing them, and
//! [`pressure`] and [`expiry`] decide when writers must wait.

mod caching;
mod effects;
mod expiry;
mod pressure;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::Duration;

use parking_lot::Mutex;
use thermocline_proto::schema;

pub(crate) use self::effects::Savepoint;
use self::effects::Undo;
use self::expiry::Expiry;
use self::pressure::Pressure;
use crate::base::options::Options;
use crate::base::row::{Id, RowKey, Table};
use crate::base::units::{Millis, Position, clock};
use crate::cold::usage::{RecentUses, Usage};
use crate::compression::Dictionaries;
use crate::engine::catalog::Catalog;
use crate::engine::changes::Changes;
use crate::engine::key_locks::KeyLocks;
use crate::engine::read_view::ReadViews;
use crate::hot::HotTier;
use crate::replication::{LogWriter, Outgoing};

/// Totals since the store was opened, or since they were reset.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    /// Row lookups that the hot tier answered.
    pub hot_hits: u64,
    /// Rows read from the cold tier.
    pub hot_misses: u64,
    pub long_commands: u64,
    pub expired: Expired,
    /// The time in exclusive holds.
    pub lock_held: Duration,
}

/// What was removed because its deadline had passed, or to free disk space.
#[derive(Clone, Copy, Debug, Default)]
pub struct Expired {
    pub keys: u64,
    pub fields: u64,
    pub evicted_keys: u64,
}

pub(crate) struct State {
    hot: HotTier,
    catalog: Catalog,
    /// The cold tier has no rows under the ids from this one up, even after a running checkpoint.
    first_new_id: Id,
    key_locks: KeyLocks,
    read_views: ReadViews,
    options: Arc<Options>,
    pressure: Pressure,
    counters: Counters,
    /// The hot-tier hits of shared holds, which `counters` lacks.
    shared_hits: AtomicU64,
    /// Tasks to wake when a key lock is released or a write stall ends.
    blocked: Vec<Waker>,
    expiry: Expiry,
    /// Readers that share the execution lock add to these too.
    uses: Mutex<RecentUses>,
    records_uses_since: Millis,
    log_writer: LogWriter,
    /// The effects of this hold of the lock, which the journal has yet to be handed.
    unqueued: Vec<u8>,
    unqueued_start: Position,
    // The rest belongs to the running transaction.
    changes: Changes,
    outgoing: Outgoing,
    undo: Vec<Undo>,
    undo_bytes: Vec<u8>,
}

impl State {
    /// The state as of a catalog in the cold tier.
    pub fn new(
        stored: &schema::Catalog,
        databases: u32,
        options: Options,
        dictionaries: Arc<Dictionaries>,
    ) -> Self {
        let budget = options.budget();
        let mut log_writer = LogWriter::default();
        log_writer.restore(&stored.replication.clone().unwrap_or_default());
        let catalog = Catalog::new(stored, databases);
        let mut hot = HotTier::new(budget.hot, dictionaries);
        // Only the catalog of a new directory has no next id.
        if stored.next_id > 0 {
            hot.note_cold_rows(Table::Keys, catalog.next_id);
            hot.note_cold_rows(Table::Elements, catalog.next_id);
        }
        Self {
            hot,
            first_new_id: catalog.next_id,
            catalog,
            key_locks: KeyLocks::default(),
            read_views: ReadViews::default(),
            options: Arc::new(options),
            pressure: Pressure::new(budget, stored.position),
            counters: Counters::default(),
            shared_hits: AtomicU64::new(0),
            blocked: Vec::new(),
            expiry: Expiry::default(),
            uses: Mutex::default(),
            records_uses_since: clock(),
            log_writer,
            unqueued: Vec::new(),
            unqueued_start: stored.position,
            changes: Changes::default(),
            outgoing: Outgoing::default(),
            undo: Vec::new(),
            undo_bytes: Vec::new(),
        }
    }

    #[inline]
    pub fn hot(&self) -> &HotTier {
        &self.hot
    }

    #[inline]
    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    #[inline]
    pub fn options(&self) -> &Arc<Options> {
        &self.options
    }

    pub fn set_options(&mut self, options: Options) {
        if !self.options.tracks_uses() {
            self.records_uses_since = clock();
        }
        self.options = Arc::new(options);
    }

    #[inline]
    pub fn key_locks(&self) -> &KeyLocks {
        &self.key_locks
    }

    #[inline]
    pub fn key_locks_mut(&mut self) -> &mut KeyLocks {
        &mut self.key_locks
    }

    pub fn read_views(&self) -> &ReadViews {
        &self.read_views
    }

    pub fn read_views_mut(&mut self) -> &mut ReadViews {
        &mut self.read_views
    }

    /// Tells the long readers, if there are any, which keys the latest transaction has changed.
    #[inline]
    pub fn note_changes(&mut self) {
        if !self.read_views.is_empty() {
            self.read_views.note_changes(&self.changes);
        }
    }

    #[inline]
    pub fn changes(&self) -> &Changes {
        &self.changes
    }

    #[inline]
    pub fn changes_mut(&mut self) -> &mut Changes {
        &mut self.changes
    }

    #[inline]
    pub fn outgoing_mut(&mut self) -> &mut Outgoing {
        &mut self.outgoing
    }

    #[inline]
    pub fn log_writer(&self) -> &LogWriter {
        &self.log_writer
    }

    #[inline]
    pub fn counters(&self) -> Counters {
        Counters {
            hot_hits: self.counters.hot_hits + self.shared_hits.load(Relaxed),
            ..self.counters
        }
    }

    /// The hot tier's hits and misses together.
    pub fn lookups(&self) -> u64 {
        self.counters().hot_hits + self.counters.hot_misses
    }

    /// The curve starts again with its next update.
    pub fn forget_lookups(&mut self) {
        self.hot.curve().turn_off();
        self.counters = Counters { hot_hits: 0, hot_misses: 0, ..self.counters };
        self.shared_hits = AtomicU64::new(0);
    }

    pub fn reset_counters(&mut self) {
        self.hot.curve().restart_count(self.lookups());
        self.counters = Counters::default();
        self.shared_hits = AtomicU64::new(0);
    }

    #[inline]
    pub fn count_hits(&mut self, hits: u64) {
        self.counters.hot_hits += hits;
    }

    #[inline]
    pub fn count_shared_hits(&self, hits: u64) {
        self.shared_hits.fetch_add(hits, Relaxed);
    }

    /// The running transaction counts its removals here, so a rollback takes them back.
    pub fn expired_mut(&mut self) -> &mut Expired {
        &mut self.counters.expired
    }

    pub fn count_hold(&mut self, duration: Duration) {
        self.counters.lock_held += duration;
    }

    pub fn count_long_command(&mut self) {
        self.counters.long_commands += 1;
    }

    pub fn add_blocked(&mut self, task: Waker) {
        self.blocked.push(task);
    }

    pub fn wake_blocked(&mut self) {
        for task in self.blocked.drain(..) {
            task.wake();
        }
    }

    /// Notes a use for the evictor. Reads never wait for a checkpoint, so they go unnoted while one
    /// is overdue.
    pub fn note_use(&self, key: &RowKey, now: Millis, is_write: bool) {
        let mut uses = self.uses.lock();
        if is_write || uses.len() < 2 * self.uses_per_checkpoint() {
            uses.note(key, now);
        }
    }

    /// A key's uses since the last checkpoint began.
    pub fn recent_usage(&self, key: &RowKey) -> Option<Usage> {
        self.uses.lock().get(key)
    }

    /// When the store was opened, or later got an eviction policy that needs the uses of keys.
    pub fn records_uses_since(&self) -> Millis {
        self.records_uses_since
    }

    pub fn is_used_since_checkpoint(&self, key: &RowKey) -> bool {
        self.uses.lock().contains(key)
    }
}
