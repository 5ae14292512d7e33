//! The cold tier as one batch left it, whatever is written later.

use std::sync::Arc;

use rocksdb::{ReadOptions, properties};

use super::ColdTier;
use crate::base::row::Table;

struct Pinned<'a> {
    // These refer to the snapshot, so they are declared, and dropped, first.
    caching_reads: ReadOptions,
    passing_reads: ReadOptions,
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

fn reads_of(snapshot: &rocksdb::Snapshot<'_>, fills_cache: bool) -> ReadOptions {
    let mut reads = ReadOptions::default();
    reads.set_snapshot(snapshot);
    reads.fill_cache(fills_cache);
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
            let [caching_reads, passing_reads] = [true, false].map(|it| reads_of(&snapshot, it));
            Pinned { caching_reads, passing_reads, snapshot }
        })
    }

    /// The options for a point read. See [`ColdTier::point_reads`].
    pub fn reads(&self) -> &ReadOptions {
        let Pinned { caching_reads, passing_reads, .. } = self.borrow_dependent();
        if self.borrow_owner().caching.is_due() { caching_reads } else { passing_reads }
    }

    /// New options for a scan, which takes them by value. The scan must end before the snapshot
    /// does.
    pub fn new_reads(&self) -> ReadOptions {
        reads_of(&self.borrow_dependent().snapshot, false)
    }
}
