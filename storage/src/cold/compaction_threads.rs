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
    is_disk_tight: bool,
    /// The long compactions that are running.
    long_ones: u32,
}

impl CompactionThreads {
    /// RocksDB gives a quarter of its `jobs`, and at least one, to flushes.
    pub fn new(jobs: i32) -> Result<Self, Failure> {
        let usual = jobs - (jobs / 4).max(1);
        Ok(Self { env: Env::new()?, usual, is_disk_tight: false, long_ones: 0 })
    }

    pub fn set_disk_tight(&mut self, is_tight: bool) {
        self.change(|threads| threads.is_disk_tight = is_tight);
    }

    fn count(&self) -> i32 {
        if self.is_disk_tight && self.long_ones > 0 { 1 } else { self.usual }
    }

    fn change(&mut self, edit: impl FnOnce(&mut Self)) {
        let before = self.count();
        edit(self);
        if self.count() != before {
            self.env.set_low_priority_background_threads(self.count());
        }
    }
}

impl ColdTier {
    /// Calls `compact`. While the disk is tight, its steps and other compactions take turns.
    pub(super) fn with_long_compaction(&self, compact: impl FnOnce()) {
        self.compaction_threads.lock().change(|threads| threads.long_ones += 1);
        compact();
        self.compaction_threads.lock().change(|threads| threads.long_ones -= 1);
    }
}
