//! Compacts the cold tier whole when writes have stopped or the disk is full, and much is superseded.
//!
//! RocksDB only compacts as writes arrive, so an idle server would keep superseded rows, and look
//! through several files for each read, for good.

use std::time::Duration;

use crate::row::Table;
use crate::store::Store;

const TICK: Duration = Duration::from_secs(60);

/// More than RocksDB leaves in a large table by itself. It also bounds the extra writing: a table
/// is rewritten at most once for each eighth of it that was written or deleted, or each sixteenth
/// while that lies uncompressed.
const WASTE_MAX: f64 = 1.0 / 8.0;

/// On a full disk, less is worth the work.
const WASTE_MAX_WHEN_FULL: f64 = 1.0 / 64.0;

impl Store {
    /// Compacts a table whole, unless the copies that a backup keeps would fill the disk.
    pub(crate) fn tidy(&self, table: Table) {
        if self.backup_shortfall().is_none() {
            self.cold.compact_table(table);
        }
    }

    pub(crate) fn run_tidier(&self) {
        while self.tidier.wait(TICK) {
            let tracks_uses = self.state.lock().options.tracks_uses();
            if !tracks_uses && let Err(failure) = self.cold.clear(Table::Uses) {
                tracing::warn!("cannot delete the record of uses: {failure}");
            }
            for table in Table::ALL {
                let state = self.state.lock();
                let (is_idle, disk) = (state.position() == state.durable_at, state.disk);
                drop(state);
                let waste_max = match self.room().limit_reached() {
                    _ if disk.is_starved() || disk.is_pinned => continue,
                    Some(_) => WASTE_MAX_WHEN_FULL,
                    None if is_idle => WASTE_MAX,
                    None => continue,
                };
                if self.cold.waste(table) > waste_max {
                    self.tidy(table);
                }
            }
        }
    }
}
