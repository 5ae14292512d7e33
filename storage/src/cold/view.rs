//! The cold tier as one batch left it, whatever is written later.

use std::sync::Arc;

use rocksdb::{ReadOptions, properties};
use thermocline_proto::schema;

use super::ColdTier;
use crate::error::Failure;
use crate::row::Table;
use crate::store::Store;

/// It pins no memory, but the disk keeps every row that is replaced or deleted while it lives.
pub(crate) struct View {
    // Fields drop in order, and each refers to the next.
    reads: ReadOptions,
    snapshot: rocksdb::Snapshot<'static>,
    pub store: Arc<Store>,
}

impl ColdTier {
    pub fn has_views(&self) -> bool {
        self.property(Table::Keys, properties::NUM_SNAPSHOTS) > 0
    }
}

impl View {
    pub fn new(store: Arc<Store>) -> Self {
        // SAFETY: the tier lies within the `Arc`, which never moves it and outlives the snapshot.
        let tier: &'static ColdTier = unsafe { &*std::ptr::from_ref(&store.cold) };
        let mut view = Self { reads: ReadOptions::default(), snapshot: tier.db.snapshot(), store };
        view.reads = view.new_reads();
        view
    }

    /// The options for point reads, which add nothing to the block cache.
    pub fn reads(&self) -> &ReadOptions {
        &self.reads
    }

    /// The same for a scan, which consumes them. It must end before the view does.
    pub fn new_reads(&self) -> ReadOptions {
        let mut reads = ReadOptions::default();
        reads.set_snapshot(&self.snapshot);
        reads.fill_cache(false);
        reads
    }

    pub fn catalog(&self) -> Result<schema::Catalog, Failure> {
        let catalog = self.store.cold.catalog_with(&self.reads)?;
        catalog.ok_or_else(|| Failure::new("the cold tier has no catalog"))
    }
}
