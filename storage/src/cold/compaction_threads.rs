//! How many compactions may run at once.
//!
//! A running compaction keeps every file that its table had when it began. So while a slow one runs,
//! a fast one beside it frees nothing, and compacting a whole table could fill a tight disk.

use rocksdb::Env;

use super::ColdTier;
use crate::base::error::Failure;

pub(super) struct CompactionThreads {
    env: Env,
    usual: i32,
    pub is_disk_tight: bool,
    /// The long compactions that run on a tight disk.
    long_ones: u32,
}

impl CompactionThreads {
    /// RocksDB gives a quarter of its `jobs`, and at least one, to flushes.
    pub fn new(jobs: i32) -> Result<Self, Failure> {
        let usual = jobs - (jobs / 4).max(1);
        Ok(Self { env: Env::new()?, usual, is_disk_tight: false, long_ones: 0 })
    }

    fn set_long_ones(&mut self, count: u32) {
        self.long_ones = count;
        self.env.set_low_priority_background_threads(if count > 0 { 1 } else { self.usual });
    }
}

impl ColdTier {
    /// Calls `compact`. On a tight disk, its steps and other compactions take turns meanwhile.
    pub(super) fn with_long_compaction(&self, compact: impl FnOnce()) {
        let add = |more: i32| {
            let mut threads = self.compaction_threads.lock();
            let count = threads.long_ones.saturating_add_signed(more);
            threads.set_long_ones(count);
        };
        let is_disk_tight = self.compaction_threads.lock().is_disk_tight;
        add(is_disk_tight.into());
        compact();
        add(-i32::from(is_disk_tight));
    }
}
