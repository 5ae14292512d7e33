//! The store's share of the process's limit on open files.

use rustix::process::{Resource, getrlimit};

const OPEN_TABLES_MAX: u64 = 4096;

/// The file descriptors for the journal, compactions, logs and temporary files (clients' too).
const MARGIN: u64 = 320;

/// RocksDB keeps at least this many table files open, whatever it is told.
const OPEN_TABLES_MIN: u64 = 20;

/// The file descriptors that the rest of the process must leave to the store.
pub fn reserved_descriptors() -> u64 {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    (limit / 2).clamp(OPEN_TABLES_MIN + MARGIN, OPEN_TABLES_MAX + MARGIN)
}

/// The table files that may stay open between reads. Others are opened when needed.
pub(crate) fn open_tables_max() -> usize {
    (reserved_descriptors() - MARGIN) as usize
}
