//! Writes sorted rows as whole table files, which skip the memtables and every compaction.
//!
//! A file is durable as soon as it is added, ahead of any batch that has not been flushed. So it may
//! hold only rows that nothing refers to yet.

use std::path::Path;

use rocksdb::SstFileWriter;

use super::ColdTier;
use super::tuning::{FILE_BYTES_MIN, file_bytes};
use crate::base::budget::Budget;
use crate::base::disk_key::join_value;
use crate::base::error::Failure;
use crate::base::row::{RowKey, Table};
use crate::compression::Compressor;

/// A file's filter is built in memory, at about ten bytes for each row. This bounds the rows in a
/// file of the smallest size, and in proportion in a larger one.
const FILE_ROWS_MAX: u64 = 1 << 18;

/// Once there is a dictionary, the trainer sees only one row in this many.
const SAMPLED_ONE_IN: u32 = 16;

pub(crate) struct Tables<'a> {
    tier: &'a ColdTier,
    budget: Budget,
    /// Fails unless the disk can take a file of that size.
    check_space: &'a dyn Fn(u64) -> Result<(), Failure>,
    table: Table,
    compressor: Compressor,
    /// The latest dictionary that is known to be durable.
    durable_dictionary: Option<u8>,
    /// The rows since the trainer was last shown one.
    rows_unseen: u32,
    options: &'a rocksdb::Options,
    /// Where a file lies until it is added.
    draft: &'a Path,
    /// The limits at which the current file is finished. Bytes are counted before RocksDB
    /// compresses them.
    rows_max: usize,
    bytes_max: usize,
    file: Option<SstFileWriter<'a>>,
    /// The rows and bytes in the current file so far.
    rows: usize,
    bytes: usize,
}

impl<'a> Tables<'a> {
    pub fn new(
        tier: &'a ColdTier,
        budget: Budget,
        check_space: &'a dyn Fn(u64) -> Result<(), Failure>,
        table: Table,
        options: &'a rocksdb::Options,
        draft: &'a Path,
    ) -> Self {
        Self {
            tier,
            budget,
            check_space,
            table,
            compressor: tier.compressor(),
            durable_dictionary: None,
            rows_unseen: 0,
            options,
            draft,
            rows_max: 0,
            bytes_max: 0,
            file: None,
            rows: 0,
            bytes: 0,
        }
    }

    /// Keys must ascend.
    pub fn put(&mut self, key: &RowKey, value: &[u8]) -> Result<(), Failure> {
        let file = self.file.get_or_insert_with(|| SstFileWriter::create(self.options));
        if self.rows == 0 {
            let budget = self.budget;
            let size = file_bytes(budget, self.tier.all_table_bytes());
            self.rows_max = (FILE_ROWS_MAX * size.div_ceil(FILE_BYTES_MIN)) as usize;
            self.bytes_max = (2 * size).min(budget.disk_unit) as usize;
            file.open(self.draft)?;
        }
        // Several threads write tables at once, and would queue for the trainer with every row.
        self.rows_unseen += 1;
        if self.tier.dictionaries().latest_number().is_none() || self.rows_unseen == SAMPLED_ONE_IN
        {
            self.rows_unseen = 0;
            self.tier.learn_from([(self.table, value)], |_| {})?;
        }
        let value = join_value(key.in_table(), self.compressor.stored_form(self.table, value));
        let disk_key = key.disk_key();
        file.put(&disk_key, &value)?;
        self.rows += 1;
        self.bytes += disk_key.len() + value.len();
        if self.rows >= self.rows_max || self.bytes >= self.bytes_max {
            self.end_file()?;
        }
        Ok(())
    }

    /// Adds the file to the tier, if one has been begun.
    pub fn end_file(&mut self) -> Result<(), Failure> {
        let Some(mut file) = self.file.take() else { return Ok(()) };
        (self.rows, self.bytes) = (0, 0);
        file.finish()?;
        (self.check_space)(file.file_size())?;
        let latest_dictionary = self.tier.dictionaries().latest_number();
        if self.durable_dictionary != latest_dictionary {
            self.tier.flush()?;
            self.durable_dictionary = latest_dictionary;
        }
        self.tier.add_file(self.tier.family(self.table), self.draft)?;
        std::fs::remove_file(self.draft).map_err(Failure::at(self.draft))
    }
}
