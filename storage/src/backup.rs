//! Backups: a data directory of its own that shares the table files, which never change.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::directory::Directory;
use crate::error::Failure;
use crate::store::Store;

impl Store {
    /// The bytes that the volume would lack if the table files that backups share were all replaced.
    pub fn backup_shortfall(&self) -> Option<u64> {
        self.shortfall(self.shared_bytes())
    }

    /// How much of `bytes` the volume could not take without using the reserve.
    fn shortfall(&self, bytes: u64) -> Option<u64> {
        let disk = self.state.lock().disk;
        let room = disk.free.saturating_sub(disk.reserve());
        bytes.checked_sub(room).filter(|bytes| *bytes > 0)
    }

    /// The bytes that the data's volume would come to lack for a new backup in `folder`. One on that
    /// volume grows to the size of the data, as the files that it shares are replaced.
    pub fn new_backup_shortfall(&self, folder: &Path) -> Result<Option<u64>, Failure> {
        let volume = |path| fs::metadata(path).map(|it| it.dev()).map_err(Failure::at(path));
        if volume(folder)? != volume(self.path())? {
            return Ok(None);
        }
        self.gauge()?;
        Ok(self.shortfall(self.cold.live_bytes()))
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
