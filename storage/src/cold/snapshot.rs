//! The cold tier as one batch left it, whatever is written later.

use std::sync::Arc;

use rocksdb::{ReadOptions, properties};

use super::ColdTier;
use crate::base::row::Table;

struct Pinned<'a> {
    // This refers to the snapshot, so it is declared, and dropped, first.
    reads: ReadOptions,
    snapshot: rocksdb::Snapshot<'a>,
}

self_cell::self_cell!(
    /// It pins no memory, but the disk keeps every row that is replaced or deleted while it lives.
    pub(crate) struct ColdSnapshot {
        owner: Arc<ColdTier>,
        #[covariant]
        dependent: Pinned,
    }
);

fn reads_of(snapshot: &rocksdb::Snapshot<'_>) -> ReadOptions {
    let mut reads = ReadOptions::default();
    reads.set_snapshot(snapshot);
    reads.fill_cache(false);
    reads
}

impl ColdTier {
    pub fn snapshot_count(&self) -> u64 {
        self.property(Table::Keys, properties::NUM_SNAPSHOTS)
    }
}

impl ColdSnapshot {
    pub fn take(tier: Arc<ColdTier>) -> Self {
        Self::new(tier, |tier| {
            let snapshot = tier.db.snapshot();
            Pinned { reads: reads_of(&snapshot), snapshot }
        })
    }

    /// The options for a point read.
    pub fn reads(&self) -> &ReadOptions {
        &self.borrow_dependent().reads
    }

    /// New options for a scan, which takes them by value. The scan must end before the snapshot
    /// does.
    pub fn new_reads(&self) -> ReadOptions {
        reads_of(&self.borrow_dependent().snapshot)
    }
}
