//! What an archive takes from a running store, besides the journal: moments and base copies.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::Storage;
use crate::base::directory::{ARCHIVE_FOLDER, Directory, FORMAT_VERSION};
use crate::base::disk::free_bytes_at;
use crate::base::error::Failure;
use crate::base::units::{Micros, Position, fine_clock};
use crate::cold::files::catalog_in;
use crate::replication::History;

/// A script may hold the lock for long, and the writes before it must be archived all the same.
const LOCK_PATIENCE: Duration = Duration::from_millis(100);

/// Every transaction that had committed by `time` lies before `position`.
#[derive(Clone, Copy, Debug)]
pub struct Moment {
    pub position: Position,
    pub time: Micros,
}

/// The files of the cold tier at one moment, in a folder that is deleted when this is dropped. The
/// disk monitor deletes it earlier if the files that only it still holds take too much space.
pub struct BaseCopy {
    folder: PathBuf,
    pub files: Vec<PathBuf>,
    pub moment: Moment,
    pub format: &'static str,
}

impl BaseCopy {
    pub fn folder(&self) -> &Path {
        &self.folder
    }
}

impl Drop for BaseCopy {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.folder);
    }
}

/// At start-up, removes a base copy that a crash has left, or RocksDB's draft of one.
pub(super) fn remove_base_copy(directory: &Directory) -> Result<(), Failure> {
    let folder = directory.base_copy();
    for folder in [folder.with_extension("tmp"), folder].iter().filter(|it| it.exists()) {
        fs::remove_dir_all(folder).map_err(Failure::at(folder))?;
    }
    Ok(())
}

impl Storage {
    /// Whether the data directory at `path` was archived when it was last opened.
    pub fn was_archived(path: &Path) -> bool {
        path.join(ARCHIVE_FOLDER).exists()
    }

    /// The bytes that an archive in `folder` may still take, if that is on the data's volume. It
    /// leaves the reserve, and as much again for the data to grow.
    pub fn room_beside(&self, folder: &Path) -> Result<Option<u64>, Failure> {
        if !self.shares_volume_with(folder)? {
            return Ok(None);
        }
        Ok(Some(free_bytes_at(folder)?.saturating_sub(2 * self.disk().reserve())))
    }

    /// The replication ids of the data, or none if the lock could not be had.
    pub fn replication_ids(&self) -> Vec<String> {
        let history = self.try_lock_for(LOCK_PATIENCE).and_then(|locked| locked.history().cloned());
        let Some(History { id, earlier, .. }) = history else { return Vec::new() };
        earlier.iter().map(|(id, _)| id).chain([&id]).map(ToString::to_string).collect()
    }

    /// Syncs the journal, and returns its end. The time is 0 if the lock could not be had.
    pub fn synced_moment(&self) -> Moment {
        let moment = match self.try_lock_for(LOCK_PATIENCE) {
            Some(mut locked) => Moment { position: locked.queue_log(), time: fine_clock() },
            None => Moment { position: self.journal.written(), time: 0 },
        };
        self.journal.sync(moment.position);
        moment
    }

    /// Makes a base copy from hard links, blocking. There may be only one at a time.
    pub fn base_copy(&self) -> Result<BaseCopy, Failure> {
        let moment = Moment { position: 0, time: fine_clock() };
        self.checkpoint_now();
        let folder = self.directory.base_copy();
        let mut copy = BaseCopy { folder, files: Vec::new(), moment, format: FORMAT_VERSION };
        self.cold.copy_to(&copy.folder)?;
        let list = |folder| fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect();
        copy.files = std::io::Result::map_err(list(&copy.folder), Failure::at(&copy.folder))?;
        // The copy may hold a later checkpoint. It holds an earlier one if nothing has changed since.
        let catalog = catalog_in(&copy.folder)?;
        copy.moment = Moment { position: catalog.position, time: catalog.time.max(moment.time) };
        Ok(copy)
    }

    /// Is the same for every directory that was copied, restored or salvaged from this one.
    pub fn origin(&self) -> u64 {
        xxhash_rust::xxh3::xxh3_64(&self.seed.to_le_bytes())
    }
}
