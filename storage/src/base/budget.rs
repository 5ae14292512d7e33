//! How the one number `maxmemory` is divided.

use crate::base::disk::Disk;
use crate::base::options::Options;
use crate::base::units::MB;

/// The memory that is set aside for code, libraries and stacks.
const FIXED_MEMORY: usize = 20 * MB;

/// The hot tier's claim on memory ahead of the block cache, for writes and the hottest rows. Beyond
/// it, RocksDB's indexes and filters are worth more than rows, since a cold read costs double when
/// they are not cached.
const HOT_BEFORE_INDEXES: usize = 32 * MB;

/// The shares of [`Options::memory`], in bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Budget {
    /// The hot tier's first limit, for clean, dirty and frozen rows together.
    /// [`crate::Store::set_hot_limit`] adjusts it later.
    pub hot: usize,
    /// The dirty bytes that start a checkpoint. With a large hot tier this grows up to `dirty_max`.
    pub dirty: usize,
    pub dirty_max: usize,
    pub memtables: usize,
    /// The block cache takes only as much of this as the data's indexes and filters need.
    pub block_cache: usize,
    /// The size limit of a table file. Its filter and index are built in memory, and take up to a
    /// tenth of its size.
    pub table_file_max: u64,
    /// What a long command may hold before it spills or commits a step.
    pub workspace: usize,
    /// Journal length that starts a checkpoint and a flush. It bounds the time that recovery takes.
    pub journal: u64,
    /// What the reserve on disk is measured in. See [`Disk::unit`].
    pub disk_unit: u64,
    pub is_disk_tight: bool,
    /// Keys may be evicted when the disk is full.
    pub is_cache: bool,
}

impl Budget {
    /// Caps the shares that are later written to disk, so that they fit a small disk's reserve.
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

    /// Whether this is a cache that is at or near the limit of its disk.
    pub fn is_full_cache(self) -> bool {
        self.is_cache && self.is_disk_tight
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
            dirty_max: self.dirty_size.unwrap_or((shared / 4).min(256 * MB)),
            memtables: (shared / 8).min(512 * MB),
            block_cache: (shared.saturating_sub(HOT_BEFORE_INDEXES) / 2)
                .clamp(shared / 6, shared / 5 * 2),
            table_file_max: shared as u64 / 3,
            workspace: (shared / 32).min(16 * MB).min(dirty),
            journal: (self.memory / 2).clamp(64 * MB, 512 * MB) as u64,
            disk_unit: u32::MAX.into(),
            is_disk_tight: false,
            is_cache: self.eviction.is_some(),
        }
    }
}
