//! Finds the damaged file when a RocksDB error does not name it.
//!
//! RocksDB parses a table's properties before it verifies them, and then says only what it could
//! not parse. Its C interface opens a single table only to ingest it. So each table is offered to a
//! scratch database, to see which gives the same error.
//!
//! No error about a blob names its file, so those files are read here. Numbers are little-endian.
//!
//! ```text
//! header  magic (4) | version (4) | column family (4) | zero (1) | compression (1) | zeros (16)
//! record  key length (8) | value length (8) | zeros (8) | CRC of those (4) | CRC of the rest (4) | key | value
//! footer  magic (4) | records (8) | zeros (16) | CRC (4)
//! ```

use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rocksdb::DB;

use super::ColdTier;
use super::crc::masked_checksum;
use super::files::{is_blob, is_table};
use crate::base::error::Failure;

/// A command waits no longer than this to learn a file's name. `thermocline check` reads them all.
pub(super) const BLOB_SEARCH_MAX: Duration = Duration::from_secs(1);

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

/// The oldest damaged blob file in `folder` that can be found within `patience`. A newer one may
/// only be unfinished.
fn find_blob_file(folder: &Path, patience: Duration) -> Option<PathBuf> {
    let start = Instant::now();
    let mut files = Vec::from_iter(fs::read_dir(folder).ok()?.flatten().map(|entry| entry.path()));
    files.sort_unstable();
    let is_damaged = |file: &PathBuf| match is_intact_blob_file(file) {
        Ok(is_intact) => !is_intact,
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => true,
        // It has just been collected.
        Err(_) => false,
    };
    files
        .into_iter()
        .filter(|file| is_blob(file))
        .take_while(|_| start.elapsed() < patience)
        .find(is_damaged)
}

fn is_intact_blob_file(path: &Path) -> io::Result<bool> {
    const MAGIC: [u8; 4] = 0x0024_8f37_u32.to_le_bytes();
    let file = File::open(path)?;
    let file_len = file.metadata()?.len();
    let mut file = BufReader::new(file);
    let mut header = [0; 30];
    file.read_exact(&mut header)?;
    let (magic, fields) = header.split_at(MAGIC.len());
    let is_known = matches!(fields[..10], [1, 0, 0, 0, 1 | 2, 0, 0, 0, 0, 0 | 4]);
    if magic != MAGIC || !is_known || fields[10..] != [0; 16] {
        return Ok(false);
    }
    let mut record = Vec::new();
    loop {
        let mut head = [0; 32];
        file.read_exact(&mut head)?;
        if head.starts_with(&MAGIC) {
            return Ok(head[28..] == masked_checksum(&head[..28]));
        }
        if head[24..28] != masked_checksum(&head[..24]) {
            return Ok(false);
        }
        let len = head.as_chunks().0[..2].iter().map(|word| u64::from_le_bytes(*word)).sum::<u64>();
        record.resize(len.min(file_len) as usize, 0);
        file.read_exact(&mut record)?;
        if head[28..] != masked_checksum(&record) {
            return Ok(false);
        }
    }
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
        let folder = self.db.path();
        // Damage to tables and to blobs has one status code, so only the words tell them apart.
        let search = || match text.to_ascii_lowercase().contains("blob") {
            true => find_blob_file(folder, self.blob_search_max),
            false => find(folder, text),
        };
        let (_, file) = latest.get_or_insert_with(|| (text.into(), search()));
        Failure::at(file.as_deref().unwrap_or(folder))(text)
    }
}
