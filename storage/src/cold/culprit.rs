//! Finds the damaged table file when a RocksDB error does not name it.
//!
//! RocksDB parses a table's properties before it verifies them, and then says only what it could
//! not parse. Its C interface opens a single table only to ingest it. So each table is offered to a
//! scratch database, to see which gives the same error.

use std::fs;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use rocksdb::DB;

use super::ColdTier;
use super::files::is_table;
use crate::base::error::Failure;

/// Caches the latest error that was searched for and its file, since many commands may meet it.
static LATEST: Mutex<Option<(String, Option<PathBuf>)>> = Mutex::new(None);

/// The table in `folder` that gives the error `text`.
pub(super) fn find(folder: &Path, text: &str) -> Option<PathBuf> {
    let scratch = tempfile::TempDir::with_prefix("thermocline-probe-").ok()?;
    let db = DB::open_default(&scratch).ok()?;
    let absent = scratch.path().join("absent");
    let files = fs::read_dir(folder).ok()?.flatten().map(|entry| entry.path());
    // Ingesting `absent` too makes the call fail before an undamaged table would be copied.
    files.filter(|file| is_table(file)).find(|table| {
        let outcome = db.ingest_external_file(vec![table, &absent]);
        outcome.is_err_and(|error| error.as_ref().trim_end() == text)
    })
}

impl ColdTier {
    #[cold]
    pub(super) fn explain(&self, error: impl AsRef<str>) -> Failure {
        let text = error.as_ref().trim_end();
        if !text.starts_with("Corruption") || text.contains(".sst") {
            return Failure::new(text);
        }
        let mut latest = LATEST.lock();
        latest.take_if(|(known, _)| known != text);
        let (_, table) = latest.get_or_insert_with(|| (text.into(), find(self.db.path(), text)));
        Failure::at(table.as_deref().unwrap_or(self.db.path()))(text)
    }
}
