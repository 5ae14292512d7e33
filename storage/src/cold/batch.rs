//! Writing to the cold tier.

use std::sync::atomic::Ordering::Relaxed;

use prost::Message;
use rocksdb::{ColumnFamily, WriteBatch, WriteOptions};
use thermocline_proto::schema;

use super::blobs::BLOB_LEN_MIN;
use super::{CATALOG_KEY, ColdTier, end_of};
use crate::base::disk_key::join_value;
use crate::base::error::Failure;
use crate::base::row::{Id, PendingWork, RowKey, Table, Value};

/// The most that a row takes in a batch beside its key and value, with a long key's digest.
pub(crate) const BATCH_ROW_OVERHEAD: usize = 48;

impl ColdTier {
    /// A batch that outgrows `capacity` is copied, and so takes twice its memory. Capacity that
    /// stays unused takes none.
    pub fn batch(&self, capacity: usize) -> Batch<'_> {
        let families = Table::ALL.map(|table| self.family(table));
        Batch {
            tier: self,
            families,
            freed: Default::default(),
            rows: WriteBatch::with_capacity_bytes(capacity),
        }
    }
}

/// Changes that reach the cold tier all at once.
pub(crate) struct Batch<'a> {
    tier: &'a ColdTier,
    freed: [u64; Table::ALL.len()],
    families: [&'a ColumnFamily; Table::ALL.len()],
    pub(super) rows: WriteBatch,
}

impl Batch<'_> {
    /// An empty value deletes the row.
    pub fn put(&mut self, key: &RowKey, value: &[u8]) {
        let family = self.families[key.table() as usize];
        if value.is_empty() {
            self.rows.delete_cf(family, key.disk_key());
        } else {
            self.rows.put_cf(family, key.disk_key(), join_value(key.in_table(), value));
        }
    }

    pub fn delete(&mut self, key: &RowKey) {
        self.put(key, &[]);
    }

    /// Only for [`Table::Uses`].
    pub fn merge(&mut self, key: &RowKey, value: &[u8]) {
        self.rows.merge_cf(self.families[key.table() as usize], key.disk_key(), value);
    }

    /// Notes that the batch makes a row smaller by `bytes`. RocksDB counts only tombstones.
    pub fn note_freed(&mut self, key: &RowKey, bytes: usize) {
        self.freed[key.table() as usize] += bytes as u64;
    }

    /// Like [`Batch::note_freed`], for a row of `old_len` bytes, if that is known, which gets
    /// `new_len`. A row in a blob file leaves all its bytes behind.
    pub fn note_replaced(&mut self, key: &RowKey, old_len: Option<usize>, new_len: usize) {
        let old_len = old_len.unwrap_or(new_len);
        let is_blob = old_len >= BLOB_LEN_MIN;
        self.note_freed(key, if is_blob { old_len } else { old_len.saturating_sub(new_len) });
    }

    pub fn delete_under(&mut self, prefix: &RowKey) {
        self.delete_between(prefix, &end_of(prefix));
    }

    /// Deletes the rows from `start`, which must be short, up to the disk key `end`.
    pub fn delete_between(&mut self, start: &RowKey, end: &[u8]) {
        self.rows.delete_range_cf(self.families[start.table() as usize], start.in_table(), end);
    }

    pub fn put_catalog(&mut self, catalog: &schema::Catalog) {
        self.rows.put(CATALOG_KEY, catalog.encode_to_vec());
    }

    pub fn size(&self) -> usize {
        self.rows.size_in_bytes()
    }

    pub fn commit(self) -> Result<(), Failure> {
        let mut options = WriteOptions::default();
        options.disable_wal(true);
        for (total, freed) in self.tier.freed.iter().zip(self.freed) {
            total.fetch_add(freed, Relaxed);
        }
        let outcome = self.tier.db.write_opt(self.rows, &options);
        self.tier.note_write(outcome.map_err(|error| self.tier.explain(error)))
    }
}

/// Turns collections under construction into garbage.
pub(crate) fn mark_dead(cold: &ColdTier, ids: impl Iterator<Item = Id>) -> Result<(), Failure> {
    for id in ids {
        let mut batch = cold.batch(0);
        batch.delete(&PendingWork::Construction.row(id));
        batch.put(&PendingWork::DeadCollection.row(id), &Value::MARK);
        batch.commit()?;
    }
    Ok(())
}
