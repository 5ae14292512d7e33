//! Backups: a data directory of its own that shares the table files, which never change.

use std::fs;
use std::path::Path;

use crate::directory::Directory;
use crate::error::Failure;
use crate::store::Store;

impl Store {
    /// The bytes that the volume would lack if the table files that backups share were all replaced.
    pub fn backup_shortfall(&self) -> Option<u64> {
        let disk = self.state.lock().disk;
        let room = disk.free.saturating_sub(disk.reserve());
        self.shared_bytes().checked_sub(room).filter(|bytes| *bytes > 0)
    }

    /// Makes `path` a data directory with every transaction that came before the call. Blocks, but
    /// not under the lock. On the same volume it takes hard links, and elsewhere copies.
    pub fn back_up(&self, path: &Path) -> Result<(), Failure> {
        // The tier stands between two transactions at every flush, so any later one will do too.
        self.cut_now();
        self.cold.flush()?;
        let copy = Directory::open(path)?;
        // RocksDB insists on creating the folder.
        fs::remove_dir(copy.cold()).map_err(Failure::at(&copy.cold()))?;
        self.cold.checkpoint(&copy.cold())?;
        crate::directory::sync_directory(path)
    }
}
