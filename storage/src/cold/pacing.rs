//! Slows writers down while compactions are behind, so that RocksDB need not stop them.
//!
//! RocksDB's own slowdown is off. It sleeps for a whole batch at once, and lowers its rate for each
//! family that is behind, until one checkpoint takes seconds.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rocksdb::properties::{self, PropName};

use super::ColdTier;
use crate::base::budget::Budget;
use crate::base::row::Table;

const PAUSE_MAX: Duration = Duration::from_millis(400);
const POLL: Duration = Duration::from_millis(5);

/// The bytes that compactions have yet to write when pauses begin, and when RocksDB stops writes.
const DEBT_UNHURRIED: u64 = 64 << 30;
pub(super) const DEBT_MAX: u64 = 256 << 30;

/// In a full cache, the units of disk in level 0 and the first level at which pauses begin, and at
/// which they are longest. Those two are compacted as a whole, which must fit the reserve.
const UPPER_UNITS_UNHURRIED: u64 = 13;
const UPPER_UNITS_MAX: u64 = 18;

/// How many flushed files may wait in level 0 for a compaction before RocksDB stops writes.
pub(super) fn flushes_max(budget: Budget) -> u64 {
    let flush = budget.memtables.max(budget.dirty_max).max(1);
    let least = if budget.is_full_cache() { 16 } else { 8 };
    (8 * budget.disk_unit / flush as u64).clamp(least, 48)
}

impl ColdTier {
    /// Renews the figures that pacing goes by, and that are too costly to get for each batch.
    pub(super) fn set_pace(&self, budget: Budget) {
        self.flushes_max.store(flushes_max(budget), Relaxed);
        let mut upper_bytes = 0;
        for table in [Table::Keys, Table::Elements].into_iter().filter(|_| budget.is_full_cache()) {
            let first_level = self.property(table, properties::BASE_LEVEL);
            let files = self.files_of(table).into_iter();
            let upper = files.filter(|file| file.level as u64 <= first_level);
            upper_bytes = upper_bytes.max(upper.map(|file| file.size as u64).sum());
        }
        self.upper_units.store(upper_bytes / budget.disk_unit, Relaxed);
    }

    /// Comes before each large batch. Pauses for longer the further compactions are behind, and
    /// returns the *headroom*: from 1 while they keep up, to 0 where writes are about to stop.
    pub fn pace(&self) -> f64 {
        let start = Instant::now();
        loop {
            let headroom = self.headroom();
            if start.elapsed() >= PAUSE_MAX.mul_f64(1.0 - headroom) {
                return headroom;
            }
            std::thread::sleep(POLL);
        }
    }

    /// Gives a running flush a moment to bring the memtables down to `bytes`.
    pub fn await_flush(&self, bytes: usize) {
        let start = Instant::now();
        while self.memtable_bytes() > bytes && self.is_flushing() && start.elapsed() < PAUSE_MAX / 2
        {
            std::thread::sleep(POLL / 5);
        }
    }

    /// Whether some memtables are on their way to the disk, and will then be freed.
    pub fn is_flushing(&self) -> bool {
        self.highest(properties::NUM_IMMUTABLE_MEM_TABLE) > 0 && !self.is_out_of_space()
    }

    fn headroom(&self) -> f64 {
        let by_files = self.flushes_left() as f64 / (self.flushes_max.load(Relaxed) / 2 - 2) as f64;
        let debt = self.highest(properties::ESTIMATE_PENDING_COMPACTION_BYTES);
        let by_debt = DEBT_MAX.saturating_sub(debt) as f64 / (DEBT_MAX - DEBT_UNHURRIED) as f64;
        let by_reserve = UPPER_UNITS_MAX.saturating_sub(self.upper_units.load(Relaxed)) as f64
            / (UPPER_UNITS_MAX - UPPER_UNITS_UNHURRIED) as f64;
        by_files.min(by_debt).min(by_reserve).min(1.0)
    }

    /// How many more flushes may begin without a wait. This allows for a running flush adding a
    /// file.
    pub(super) fn flushes_left(&self) -> u64 {
        let waiting = self.highest(&properties::num_files_at_level(0));
        self.flushes_max.load(Relaxed).saturating_sub(waiting + 2)
    }

    /// Whether level 0 is short enough for any [`flushes_max`].
    pub fn has_few_flushed_files(&self) -> bool {
        self.highest(&properties::num_files_at_level(0)) <= 4
    }

    fn highest(&self, property: &PropName) -> u64 {
        let read = |family| self.db.property_int_value_cf(family, property).ok().flatten();
        self.all_families().filter_map(read).max().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::row::{RowKey, Value};

    #[test]
    fn the_headroom_is_gone_before_a_flush_would_wait_for_a_compaction() {
        let directory = tempfile::tempdir().unwrap();
        let cold = ColdTier::open(directory.path(), crate::Options::default().budget()).unwrap();
        let no_compaction = [("disable_auto_compactions", "true")];
        cold.db.set_options_cf(cold.family(Table::Keys), &no_compaction).unwrap();
        let mut flushes = 0;
        while cold.start_flush().unwrap() {
            let mut batch = cold.batch(0);
            batch.put(&RowKey::keyspace(1), &Value::MARK);
            batch.commit().and_then(|()| cold.flush()).unwrap();
            flushes += 1;
            assert_eq!(cold.headroom() < 1.0, flushes > 24, "{flushes}");
        }
        assert_eq!((flushes, cold.pace()), (46, 0.0));
    }
}
