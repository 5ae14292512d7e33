//! Writes sorted rows as whole table files, which skip the memtables and every compaction.
//!
//! A file is durable as soon as it is added, ahead of any batch that has not been flushed. So it may
//! hold only rows that nothing refers to yet.

use std::path::Path;

use rocksdb::{IngestExternalFileOptions, SstFileWriter};

use crate::error::Failure;
use crate::options::MB;
use crate::row::Table;
use crate::store::Store;

/// Counted before compression.
const FILE_BYTES_MAX: u64 = 64 * MB as u64;

/// A file's filter is built in memory, at about ten bytes for each row.
const FILE_ROWS_MAX: usize = 1 << 18;

pub(crate) struct Tables<'a> {
    store: &'a Store,
    table: Table,
    options: &'a rocksdb::Options,
    /// Where a file lies until it is added.
    draft: &'a Path,
    bytes_max: usize,
    file: Option<SstFileWriter<'a>>,
    /// What that file holds so far.
    rows: usize,
    bytes: usize,
}

impl<'a> Tables<'a> {
    pub fn new(
        store: &'a Store,
        table: Table,
        options: &'a rocksdb::Options,
        draft: &'a Path,
    ) -> Self {
        let bytes_max = store.state.lock().budget.disk_unit.min(FILE_BYTES_MAX) as usize;
        Self { store, table, options, draft, bytes_max, file: None, rows: 0, bytes: 0 }
    }

    /// Keys must ascend.
    pub fn put(&mut self, disk_key: &[u8], value: &[u8]) -> Result<(), Failure> {
        let file = self.file.get_or_insert_with(|| SstFileWriter::create(self.options));
        if self.rows == 0 {
            file.open(self.draft)?;
        }
        file.put(disk_key, value)?;
        self.rows += 1;
        self.bytes += disk_key.len() + value.len();
        if self.rows >= FILE_ROWS_MAX || self.bytes >= self.bytes_max {
            self.end_file()?;
        }
        Ok(())
    }

    /// Adds the file to the tier, if one has been begun.
    pub fn end_file(&mut self) -> Result<(), Failure> {
        let Some(mut file) = self.file.take() else { return Ok(()) };
        (self.rows, self.bytes) = (0, 0);
        file.finish()?;
        self.store.check_room(file.file_size())?;
        let mut options = IngestExternalFileOptions::default();
        options.set_move_files(true);
        let family = self.store.cold.family(self.table);
        Ok(self.store.cold.db.ingest_external_file_cf_opts(family, &options, vec![self.draft])?)
    }
}
