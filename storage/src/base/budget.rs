//! How the one number `maxmemory` is divided.

use crate::base::disk::Disk;
use crate::base::options::Options;
use crate::base::units::MB;

/// Code, libraries and stacks.
const FIXED_MEMORY: usize = 20 * MB;

/// Indexes and filters that are not cached double the cost of every cold read, so they are worth more
/// than the same memory in rows. But writes and the hottest rows need this much first.
const HOT_BEFORE_INDEXES: usize = 32 * MB;

/// The shares of [`Options::memory`], in bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Budget {
    /// Clean, dirty and frozen rows together, until [`crate::Store::set_hot_limit`] says better.
    pub hot: usize,
    /// Dirty rows that start a checkpoint, and how far that may grow in a hot tier with the room.
    pub dirty: usize,
    pub dirty_max: usize,
    pub memtables: usize,
    /// The block cache takes only as much of this as the data's indexes and filters need.
    pub block_cache: usize,
    /// A table file's filter and index are built in memory, and take up to a tenth of its size.
    pub table_file_max: u64,
    /// What a long command may hold before it spills or commits a step.
    pub workspace: usize,
    /// Journal length that starts a checkpoint and a flush. It bounds the time that recovery takes.
    pub journal: u64,
    /// What the reserve on disk is measured in. See [`Disk::unit`].
    pub disk_unit: u64,
    pub is_disk_tight: bool,
}

impl Budget {
    /// Shrinks whatever ends up on the disk to suit a small one.
    pub fn within(self, disk: Disk) -> Self {
        let disk_unit = disk.unit();
        Self {
            dirty: self.dirty.min(disk_unit as usize),
            dirty_max: self.dirty_max.min(disk_unit as usize),
            memtables: self.memtables.min(disk_unit as usize),
            journal: self.journal.min(disk_unit),
            disk_unit,
            is_disk_tight: disk.is_tight(),
            ..self
        }
    }

    /// What a staged load may sort in memory. The hot tier makes way for it.
    pub fn sorting(self) -> usize {
        (self.workspace * 2).max(self.dirty.min(64 * MB))
    }
}

impl Options {
    pub(crate) fn budget(&self) -> Budget {
        let shared = self.memory.saturating_sub(FIXED_MEMORY);
        let dirty = self.dirty_size.unwrap_or((shared / 12).min(128 * MB));
        Budget {
            hot: shared * 2 / 5,
            dirty,
            dirty_max: self.dirty_size.unwrap_or((shared / 5).min(256 * MB)),
            memtables: (shared / 8).min(512 * MB),
            block_cache: (shared.saturating_sub(HOT_BEFORE_INDEXES) / 2)
                .clamp(shared / 6, shared / 5 * 2),
            table_file_max: shared as u64 / 3,
            workspace: (shared / 32).min(16 * MB).min(dirty),
            journal: (self.memory / 2).clamp(64 * MB, 512 * MB) as u64,
            disk_unit: u32::MAX.into(),
            is_disk_tight: false,
        }
    }
}
