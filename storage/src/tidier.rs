//! Compacts the cold tier whole when writes have stopped and left much of it superseded.
//!
//! RocksDB only compacts as writes arrive, so an idle server would keep superseded rows, and look
//! through several files for each read, for good.

use std::time::Duration;

use crate::row::Table;
use crate::store::Store;

const TICK: Duration = Duration::from_secs(60);

/// More than RocksDB leaves in a large table by itself. It also bounds the extra writing: a table
/// is rewritten at most once for each eighth of it that was written or deleted.
const WASTE_MAX: f64 = 1.0 / 8.0;

impl Store {
    pub(crate) fn run_tidier(&self) {
        while self.tidier.wait(TICK) {
            for table in Table::ALL {
                let state = self.state.lock();
                let is_idle = state.position() == state.durable_at;
                drop(state);
                if is_idle && self.cold.waste(table) > WASTE_MAX {
                    self.cold.compact_table(table);
                }
            }
        }
    }
}
