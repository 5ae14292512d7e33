//! Compacts a table whole if much of it is superseded, once writes have stopped or the disk is full.
//!
//! RocksDB only compacts as writes arrive. So an idle server would keep superseded rows for good,
//! and look through several files for each read.

use std::sync::Arc;
use std::time::Duration;

use crate::base::row::Table;
use crate::engine::store::Store;

const TICK: Duration = Duration::from_secs(60);

/// A table with a larger share of waste is compacted. RocksDB by itself leaves less in a large
/// table. The share also bounds the extra writing: a table is rewritten at most once for each
/// eighth of it that was written or deleted, or each sixteenth while the new data is uncompressed.
const WASTE_MAX: f64 = 1.0 / 8.0;

/// On a full disk, a smaller gain is worth the work.
const WASTE_MAX_WHEN_FULL: f64 = 1.0 / 64.0;

pub(crate) struct IdleCompactor {
    store: Arc<Store>,
}

/// Compacts a table whole, unless the old files that a backup keeps would then fill the disk.
pub(super) fn compact_table(store: &Store, table: Table) {
    if store.backup_shortfall().is_none() {
        store.cold.compact_table(table);
    }
}

impl IdleCompactor {
    pub fn new(store: Arc<Store>) -> Self {
        Self { store }
    }

    pub fn run(self) {
        let store = &*self.store;
        if let Err(failure) = store.cold.learn_from_stored_keys() {
            tracing::warn!("cannot train a dictionary on the stored keys: {failure}");
        }
        while store.alarms.compactor.wait(TICK) {
            let tracks_uses = store.state().options().tracks_uses();
            if !tracks_uses && let Err(failure) = store.cold.clear(Table::Uses) {
                tracing::warn!("cannot delete the record of uses: {failure}");
            }
            for table in Table::ALL {
                if self.waste_max().is_some_and(|most| store.cold.waste(table) > most) {
                    compact_table(store, table);
                }
                if let Some(most) = self.waste_max().filter(|_| store.backup_shortfall().is_none())
                {
                    store.cold.collect_blobs(table, most);
                }
            }
        }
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
