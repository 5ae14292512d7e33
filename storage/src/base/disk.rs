//! How much of the disk the data may take.
//!
//! The directory's *capacity* is what it holds plus what its volume has free, or `maxdisk` if that
//! is less. Table files may fill all of it but a *reserve*. The reserve is for short-lived files:
//! the journal, flushes and the output of compactions, each of which is scaled to fit it. So a
//! store that is full can still delete, give the space back, and recover from a crash.

use std::collections::HashMap;
use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::base::directory::Directory;
use crate::base::error::Failure;
use crate::base::quota;
use crate::base::units::KB;

/// The reserve is a fifth of the capacity, within these bounds, and never more than half.
const RESERVE_MIN: u64 = UNITS_PER_RESERVE * UNIT_MIN;
const RESERVE_MAX: u64 = 10 << 30;
const RESERVE_DIVISOR: u64 = 5;

/// The reserve holds this many of [`Disk::unit`], so that the largest compaction fits. No RocksDB
/// option bounds the compaction of level 0 into the first level. Under steady writes that level
/// grows to several times the size of level 0, so 8 units of input can give nearly 40 of output.
const UNITS_PER_RESERVE: u64 = 64;

/// A cache stays at its limit, where small files cost most of its speed. So it has larger units, and
/// its writes are paced to keep that compaction within 18 of them.
const UNITS_PER_CACHE_RESERVE: u64 = 32;
const UNIT_MIN: u64 = 256 * KB as u64;

/// What sets the capacity.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    Cap,
    Volume,
}

impl From<Limit> for Failure {
    fn from(limit: Limit) -> Self {
        Self::no_room(match limit {
            Limit::Cap => "command not allowed when used disk > 'maxdisk'.",
            Limit::Volume => "command not allowed when the disk is full.",
        })
    }
}

/// Whether the data may grow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Space {
    #[default]
    Ample,
    /// Growing writes wait for the evictor.
    Evicting,
    /// No growing write may begin.
    Full(Limit),
    /// Half the reserve is used too: even running scripts and long commands must stop writing.
    Overfull(Limit),
}

impl Space {
    pub(crate) const ALL: [Self; 6] = [
        Self::Ample,
        Self::Evicting,
        Self::Full(Limit::Cap),
        Self::Full(Limit::Volume),
        Self::Overfull(Limit::Cap),
        Self::Overfull(Limit::Volume),
    ];

    /// The limit that stops growing writes, if one does.
    #[inline]
    pub fn limit_reached(self) -> Option<Limit> {
        match self {
            Self::Ample | Self::Evicting => None,
            Self::Full(limit) | Self::Overfull(limit) => Some(limit),
        }
    }
}

/// The disk at one moment, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Disk {
    /// The table files.
    pub data: u64,
    /// The part of `data` that is garbage in blob files.
    pub(crate) blob_garbage: u64,
    /// What the volume has left.
    pub free: u64,
    /// The directory's size plus the volume's free space.
    pub(crate) volume: u64,
    pub(crate) cap: Option<u64>,
    /// The cap that sets the [`Disk::unit`]. It follows a lowered cap with some delay.
    pub(crate) sizing_cap: Option<u64>,
    /// Keys may be evicted to stay within the capacity.
    pub(crate) is_cache: bool,
    /// A snapshot is keeping deleted rows on disk, so neither evicting nor compacting frees
    /// anything.
    pub(crate) is_pinned: bool,
    /// The cold tier has failed to write for lack of space, whatever the volume says is free.
    pub(crate) is_exhausted: bool,
}

/// The bytes of the server's temporary files on the volume. They come out of the reserve.
pub static SCRATCH_BYTES: AtomicU64 = AtomicU64::new(0);

impl Disk {
    /// Measures the disk before the cold tier is open, by counting all of that tier's files as
    /// data.
    pub(crate) fn estimate(directory: &Directory, cap: Option<u64>) -> Result<Self, Failure> {
        Ok(Self {
            cap,
            sizing_cap: cap,
            ..Self::measure(directory, files(directory.cold()).map(size).sum())?
        })
    }

    /// `data` is the size of the table files.
    pub(crate) fn measure(directory: &Directory, data: u64) -> Result<Self, Failure> {
        let mut free = free_bytes_at(directory.path())?;
        let mut own = data;
        // Counting every file keeps the capacity steady while temporary files come and go, but is
        // only worth its cost near the limit. Free space is read again afterwards, so that a file
        // deleted meanwhile is counted twice rather than missed.
        if free < RESERVE_MAX * RESERVE_DIVISOR {
            let folders = [directory.cold(), directory.journal(), directory.archive()];
            own = folders.iter().flat_map(files).map(size).sum();
            own += SCRATCH_BYTES.load(Relaxed) + base_copy_bytes(directory);
            free = free_bytes_at(directory.path())?;
        }
        Ok(Self { data, free, volume: own + free, ..Self::default() })
    }

    pub fn limit(self) -> Limit {
        if self.cap.is_some_and(|cap| cap <= self.volume) { Limit::Cap } else { Limit::Volume }
    }

    fn capacity(self) -> u64 {
        self.volume.min(self.cap.unwrap_or(u64::MAX))
    }

    pub(crate) fn reserve(self) -> u64 {
        (self.capacity() / RESERVE_DIVISOR).clamp(RESERVE_MIN, RESERVE_MAX).min(self.capacity() / 2)
    }

    /// The size of the table files at which growing writes stop.
    pub fn data_max(self) -> u64 {
        self.capacity() - self.reserve()
    }

    /// The size of the table files at which a cache begins to evict keys. That is early enough for
    /// writers not to wait.
    pub fn eviction_start(self) -> u64 {
        self.data_max() - self.data_max() / 16
    }

    /// What the journal that waits for an archive may take, and likewise the files that only a base
    /// copy still holds. It shrinks as the data grows, so neither keeps the data from growing.
    pub(crate) fn archive_share(self) -> u64 {
        if self.is_starved() {
            return 0;
        }
        self.data_max().saturating_sub(self.data) / 4 + self.reserve() / 16
    }

    /// Whether the data is within one more reserve of its limit.
    pub(crate) fn is_tight(self) -> bool {
        self.data + self.reserve() >= self.data_max()
    }

    /// The most bytes that a memtable, a checkpoint or a file should hold. The unit shrinks with
    /// the space that is left, until the disk is tight. It is rounded, so it seldom changes.
    pub(crate) fn unit(self) -> u64 {
        let disk = Self { cap: self.sizing_cap, ..self };
        let spare = (disk.capacity().saturating_sub(self.data) / 2).max(disk.reserve());
        if self.is_cache && self.is_tight() {
            let unit = (disk.reserve() / UNITS_PER_CACHE_RESERVE).max(UNIT_MIN);
            let step = 1 << (unit.ilog2() - 2);
            return unit / step * step;
        }
        1 << (spare / UNITS_PER_RESERVE).max(UNIT_MIN).ilog2()
    }

    /// Whether the reserve is nearly gone, as when another program has filled the volume.
    pub(crate) fn is_starved(self) -> bool {
        self.is_exhausted || self.free < (self.reserve() / 8).max(4 * UNIT_MIN)
    }

    pub(crate) fn is_evictable(self) -> bool {
        self.is_cache && !self.is_pinned && !self.is_starved()
    }

    /// How much of `bytes` the volume could not take without using the reserve.
    pub(crate) fn shortfall(self, bytes: u64) -> Option<u64> {
        let available = self.free.saturating_sub(self.reserve());
        bytes.checked_sub(available).filter(|bytes| *bytes > 0)
    }

    /// Whether the data could still grow if it were larger by `more` bytes.
    pub(crate) fn space(self, more: u64) -> Space {
        if self.is_starved() {
            Space::Overfull(Limit::Volume)
        } else if self.is_cache && self.is_pinned {
            // Eviction frees nothing while a snapshot exists, so a cache exceeds its cap until the
            // snapshot ends, rather than refuse writes.
            Self { cap: None, is_cache: false, ..self }.space(more)
        } else if self.data + more > self.data_max() + self.reserve() / 2 {
            Space::Overfull(self.limit())
        } else if self.data + more > self.data_max() {
            Space::Full(self.limit())
        } else {
            Space::Ample
        }
    }
}

pub(crate) fn free_bytes_at(path: &Path) -> Result<u64, Failure> {
    File::open(path).and_then(|folder| quota::free_bytes(&folder)).map_err(Failure::at(path))
}

/// The files in a folder, each with the number of its names there. A draft that was added has two.
fn files_with_links(folder: impl AsRef<Path>) -> impl Iterator<Item = (Metadata, u64)> {
    let entries = folder.as_ref().read_dir().into_iter().flatten().flatten();
    let mut files = HashMap::new();
    for file in entries.filter_map(|entry| entry.metadata().ok()) {
        files.entry(file.ino()).or_insert((file, 0)).1 += 1;
    }
    files.into_values()
}

fn files(folder: impl AsRef<Path>) -> impl Iterator<Item = Metadata> {
    files_with_links(folder).map(|(file, _)| file)
}

fn size(file: Metadata) -> u64 {
    file.blocks() * 512
}

/// The bytes of the table files that a backup shares. Replacing those frees nothing.
pub(crate) fn shared_bytes(directory: &Directory) -> u64 {
    let shared = files_with_links(directory.cold()).filter(|(file, links)| file.nlink() > *links);
    shared.map(|(file, _)| size(file)).sum()
}

/// The bytes of the files that only a base copy still holds.
pub(crate) fn base_copy_bytes(directory: &Directory) -> u64 {
    files(directory.base_copy()).filter(|file| file.nlink() == 1).map(size).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_link_from_outside_the_cold_tier_makes_a_file_shared() {
        let folder = tempfile::tempdir().unwrap();
        let directory = Directory::open(folder.path()).unwrap();
        let table = directory.cold().join("1.sst");
        std::fs::write(&table, [1; 4096]).unwrap();
        std::fs::hard_link(&table, directory.cold().join("keys-1.draft")).unwrap();
        assert_eq!((files(directory.cold()).count(), shared_bytes(&directory)), (1, 0));
        std::fs::hard_link(&table, folder.path().join("backup")).unwrap();
        assert_eq!(shared_bytes(&directory), size(table.metadata().unwrap()));
    }

    #[test]
    fn the_smaller_of_cap_and_volume_sets_the_limit() {
        let megabytes = |data: u64, volume: u64, cap: Option<u64>| {
            let (data, volume, cap) = (data << 20, volume << 20, cap.map(|cap| cap << 20));
            Disk { data, free: volume - data, volume, cap, ..Disk::default() }.space(0)
        };
        assert_eq!(megabytes(319, 400, None), Space::Ample);
        assert_eq!(megabytes(321, 400, Some(500)), Space::Full(Limit::Volume));
        assert_eq!(megabytes(361, 400, None), Space::Overfull(Limit::Volume));
        assert_eq!(megabytes(81, 400, Some(100)), Space::Full(Limit::Cap));
        assert_eq!(megabytes(25, 40, None), Space::Full(Limit::Volume));
        assert_eq!(megabytes(1_000_000, 1_010_241, None), Space::Ample);
        assert_eq!(megabytes(1_000_000, 1_010_239, None), Space::Full(Limit::Volume));
    }

    #[test]
    fn the_largest_compaction_fits_wherever_the_data_may_grow() {
        for volume in [32, 40, 400, 1000, 60_000, 4_000_000].map(|megabytes| megabytes << 20) {
            let empty = Disk { volume, ..Disk::default() };
            for data in (0..=100).map(|percent| empty.data_max() / 100 * percent) {
                assert!(data + 64 * Disk { data, ..empty }.unit() <= volume, "{data} of {volume}");
            }
        }
    }
}
