//! Compacts a table whole if much of it is deleted, or superseded once writes have stopped or the
//! disk is full.
//!
//! RocksDB only compacts as writes arrive. So an idle server would keep superseded rows for good,
//! and look through several files for each read. Small writes hardly help, since RocksDB weighs a
//! deletion by its tombstone alone.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::base::error::Failure;
use crate::base::row::Table;
use crate::engine::store::Store;

const TICK: Duration = Duration::from_secs(10);

/// A table with a larger share of waste is compacted. RocksDB by itself leaves less in a large
/// table. The share also bounds the extra writing: a table is rewritten at most once for each
/// eighth of it that was written or deleted, or each sixteenth while the new data is uncompressed.
const WASTE_MAX: f64 = 1.0 / 8.0;

/// On a full disk, a smaller gain is worth the work.
const WASTE_MAX_WHEN_FULL: f64 = 1.0 / 64.0;

/// Beside writes, a table is compacted once this share of it is deleted.
const DELETED_MAX: f64 = 1.0 / 4.0;

/// Such a compaction is followed by a rest of this many times its duration, and of at least a tick.
/// Steady deletions would otherwise keep it going.
const REST_PER_WORK: u32 = 19;

/// With this share deleted, a compaction frees far more than it writes. It waits only for a tick.
const DELETED_MAX_WHILE_RESTING: f64 = 3.0 / 4.0;

/// A server is busy if it has this many lookups within such a time. A table is then rewritten only after
/// some more ticks without writes, since that slows the readers and the next burst of writes may undo it.
const BUSY_LOOKUPS: u64 = 500;
const BUSY_WITHIN: Duration = Duration::from_millis(100);
const SPARED_TICKS_MAX: u32 = 6;

pub(crate) struct Compactor {
    store: Arc<Store>,
    /// The ticks without writes that have been passed over since the last that was not.
    spared_ticks: u32,
}

/// Compacts a table whole, unless the old files that a backup keeps would then fill the disk.
pub(super) fn compact_table(store: &Store, table: Table) {
    if store.backup_shortfall().is_none() {
        store.cold.compact_table(table);
    }
}

impl Compactor {
    pub fn new(store: Arc<Store>) -> Self {
        Self { store, spared_ticks: 0 }
    }

    pub fn run(mut self) {
        let store = &*self.store.clone();
        if let Err(failure) = store.cold.learn_from_stored_keys() {
            tracing::warn!("cannot train a dictionary on the stored keys: {failure}");
        }
        let mut allowed_at = Instant::now();
        let mut rested_at = allowed_at;
        while store.alarms.compactor.wait(TICK) && store.damage().is_none() {
            let tracks_uses = store.state().options().tracks_uses();
            if !tracks_uses && let Err(failure) = store.cold.clear(Table::Uses) {
                tracing::warn!("cannot delete the record of uses: {failure}");
            }
            let spares_readers = self.should_spare_readers();
            for table in Table::ALL.into_iter().filter(|_| !spares_readers) {
                if self.waste_max().is_some_and(|most| store.cold.waste(table) > most) {
                    compact_table(store, table);
                }
                if let Some(most) = self.waste_max().filter(|_| store.backup_shortfall().is_none())
                {
                    store.cold.collect_blobs(table, most);
                }
            }
            let start = Instant::now();
            if start >= allowed_at {
                let most = if start >= rested_at { DELETED_MAX } else { DELETED_MAX_WHILE_RESTING };
                match self.compact_deleted(most) {
                    Ok(true) => {
                        allowed_at = Instant::now() + TICK;
                        rested_at = Instant::now() + start.elapsed() * REST_PER_WORK;
                    }
                    Ok(false) => {}
                    Err(_) if store.is_closing() => {}
                    Err(failure) => tracing::warn!("cannot compact deleted rows: {failure}"),
                }
            }
        }
    }

    /// Compacts the tables of which more than the share `most` is deleted. Tells whether there were any.
    fn compact_deleted(&self, most: f64) -> Result<bool, Failure> {
        let store = &*self.store;
        let is_due = |table: &Table| store.cold.deleted_share(*table) > most;
        let tables = Vec::from_iter(Table::ALL.into_iter().filter(is_due));
        if tables.is_empty() || store.disk().is_starved() || store.disk().is_pinned {
            return Ok(false);
        }
        store.checkpoint_now();
        store.cold.flush()?;
        for table in tables {
            compact_table(store, table);
        }
        Ok(true)
    }

    /// Whether to pass over this tick without writes, since the server is busy and its disk has room.
    fn should_spare_readers(&mut self) -> bool {
        let state = self.store.look();
        let (lookups, has_stopped) = (state.lookups(), state.position() == state.durable_at());
        drop(state);
        if !has_stopped || self.store.space().limit_reached().is_some() {
            return false;
        }
        std::thread::sleep(BUSY_WITHIN);
        let is_busy = self.store.look().lookups().saturating_sub(lookups) >= BUSY_LOOKUPS;
        let spares = is_busy && self.spared_ticks < SPARED_TICKS_MAX;
        self.spared_ticks = if spares { self.spared_ticks + 1 } else { 0 };
        spares
    }

    /// The share of waste beyond which to compact, unless this is no time for it.
    fn waste_max(&self) -> Option<f64> {
        let state = self.store.state();
        if state.disk().is_starved() || state.disk().is_pinned {
            None
        } else if self.store.space().limit_reached().is_some() {
            Some(WASTE_MAX_WHEN_FULL)
        } else {
            (state.position() == state.durable_at()).then_some(WASTE_MAX)
        }
    }
}
