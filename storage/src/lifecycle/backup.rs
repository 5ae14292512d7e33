//! Backups: a data directory of its own that shares the table files, which never change.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::Storage;
use crate::base::directory::{Directory, sync_directory};
use crate::base::error::Failure;

impl Storage {
    pub(super) fn shares_volume_with(&self, folder: &Path) -> Result<bool, Failure> {
        let volume = |path| fs::metadata(path).map(|it| it.dev()).map_err(Failure::at(path));
        Ok(volume(folder)? == volume(self.path())?)
    }

    /// The bytes that the data's volume would eventually lack if a new backup were made in
    /// `folder`. A backup on that volume grows to the size of the data, as the files that it shares
    /// are replaced.
    pub fn new_backup_shortfall(&self, folder: &Path) -> Result<Option<u64>, Failure> {
        if !self.shares_volume_with(folder)? {
            return Ok(None);
        }
        self.measure_disk()?;
        Ok(self.disk().shortfall(self.cold.live_bytes()))
    }

    /// Makes `path` a data directory with every transaction that came before the call, blocking. On
    /// the same volume it takes hard links, and elsewhere copies.
    pub fn back_up(&self, path: &Path) -> Result<(), Failure> {
        // Every flush leaves the cold tier between two transactions, so the copy is consistent even
        // if another flush follows this one.
        self.checkpoint_now();
        let copy = Directory::open(path)?;
        // RocksDB insists on creating the folder.
        fs::remove_dir(copy.cold()).map_err(Failure::at(&copy.cold()))?;
        self.cold.copy_to(&copy.cold())?;
        sync_directory(path)
    }
}
