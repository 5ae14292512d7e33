//! Keeps the data within the disk.
//!
//! The directory's *capacity* is what it holds plus what its volume has free, or the owner's cap if
//! that is less. Table files may fill it up to a *reserve*. That is for all that comes and goes:
//! the journal, flushes and the output of compactions, each of which is scaled to fit it. So a
//! store that is full can still delete, give the space back, and recover from a crash.

use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64};
use std::time::{Duration, Instant};

use crate::directory::Directory;
use crate::error::{Failure, Result};
use crate::options::{KB, MB, Options};
use crate::quota;
use crate::session::Obstacle;
use crate::state::State;
use crate::store::Store;
use crate::txn::Txn;

const TICK: Duration = Duration::from_millis(100);

/// The reserve is a fifth of the capacity, within these bounds, and never more than half.
const RESERVE_MIN: u64 = UNITS_PER_RESERVE * UNIT_MIN;
const RESERVE_MAX: u64 = 10 << 30;
const RESERVE_DIVISOR: u64 = 5;

/// See [`Disk::unit`]. No option of RocksDB bounds the compaction of the flushes into the first
/// level. Under steady writes it lets that level grow to several times their size, so with 8 units
/// of flushes the output can be nearly 40.
const UNITS_PER_RESERVE: u64 = 64;
const UNIT_MIN: u64 = 256 * KB as u64;

/// A transaction up to this size needs no look at the volume.
const ROUTINE_BYTES_MAX: u64 = 2 * MB as u64;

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
pub enum Room {
    #[default]
    Ample,
    /// Growing writes wait for the evictor.
    Evicting,
    /// None may begin.
    Full(Limit),
    /// Half the reserve is gone too, so none may go on, whatever its excuse.
    Overfull(Limit),
}

impl Room {
    const ALL: [Self; 6] = [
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

/// The latest [`Room`], for those who do not hold the lock.
#[derive(Default)]
pub(crate) struct SharedRoom(AtomicU8);

/// The disk at one moment, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Disk {
    /// The table files.
    pub data: u64,
    /// What the volume has left.
    pub free: u64,
    /// What the directory could take of the volume.
    volume: u64,
    cap: Option<u64>,
    /// Keys may be evicted to stay within the capacity.
    is_cache: bool,
    /// A snapshot keeps whatever is deleted, so neither evicting nor compacting frees anything.
    pub(crate) is_pinned: bool,
    /// The cold tier has failed to write for lack of space, whatever the volume says is free.
    is_exhausted: bool,
}

/// The bytes of the owner's own temporary files on the volume. They come out of the reserve.
pub static SCRATCH_BYTES: AtomicU64 = AtomicU64::new(0);

impl Disk {
    /// Before the cold tier is open to say which of its files count.
    pub(crate) fn estimate(directory: &Directory, options: &Options) -> Result<Self, Failure> {
        Self::measure(directory, files(directory.cold()).map(size).sum(), options)
    }

    pub(crate) fn measure(
        directory: &Directory,
        data: u64,
        options: &Options,
    ) -> Result<Self, Failure> {
        let mut free = free_bytes(directory.path())?;
        let mut own = data;
        // Counting every file keeps the capacity still while files come and go. Far from the limit
        // that is not worth a visit to each. A file that goes meanwhile counts twice, not never.
        if free < RESERVE_MAX * RESERVE_DIVISOR {
            own = [directory.cold(), directory.journal()].iter().flat_map(files).map(size).sum();
            own += SCRATCH_BYTES.load(Relaxed);
            free = free_bytes(directory.path())?;
        }
        Ok(Self { data, free, volume: own + free, cap: options.disk_max, ..Self::default() })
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

    /// Whether the data is within one more reserve of its limit.
    pub(crate) fn is_tight(self) -> bool {
        self.data + self.reserve() >= self.data_max()
    }

    /// The most that a memtable, a cut or a file should hold. It shrinks with the space that is
    /// left until that is tight. As a power of two it seldom changes.
    pub(crate) fn unit(self) -> u64 {
        let spare = (self.capacity().saturating_sub(self.data) / 2).max(self.reserve());
        1 << (spare / UNITS_PER_RESERVE).max(UNIT_MIN).ilog2()
    }

    /// Whether the reserve is nearly gone, as when another program has filled the volume.
    pub(crate) fn is_starved(self) -> bool {
        self.is_exhausted || self.free < (self.reserve() / 8).max(4 * UNIT_MIN)
    }

    pub(crate) fn is_evictable(self) -> bool {
        self.is_cache && !self.is_pinned && !self.is_starved()
    }

    fn room(self, more: u64) -> Room {
        if self.is_starved() {
            Room::Overfull(Limit::Volume)
        } else if self.is_cache && self.is_pinned {
            // A cache outgrows its cap for that long, rather than refuse writes.
            Self { cap: None, is_cache: false, ..self }.room(more)
        } else if self.data + more > self.data_max() + self.reserve() / 2 {
            Room::Overfull(self.limit())
        } else if self.data + more > self.data_max() {
            Room::Full(self.limit())
        } else {
            Room::Ample
        }
    }
}

fn free_bytes(path: &Path) -> Result<u64, Failure> {
    File::open(path).and_then(|folder| quota::free_bytes(&folder)).map_err(Failure::at(path))
}

fn files(folder: impl AsRef<Path>) -> impl Iterator<Item = Metadata> {
    let entries = folder.as_ref().read_dir().into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.metadata().ok())
}

fn size(file: Metadata) -> u64 {
    file.blocks() * 512
}

impl Store {
    #[inline]
    pub fn room(&self) -> Room {
        Room::ALL[usize::from(self.room.0.load(Relaxed))]
    }

    /// Fails unless the cold tier can take `more` bytes for a job that has begun. It may wait for
    /// the evictor, so never under the lock.
    pub fn check_room(&self, more: u64) -> Result<(), Failure> {
        self.gauge()?;
        let mut state = self.state.lock();
        while self.room() == Room::Evicting && !self.gauger.is_closed() {
            self.room_made.wait_for(&mut state, TICK);
        }
        match state.disk.room(more) {
            Room::Overfull(limit) => Err(limit.into()),
            _ => Ok(()),
        }
    }

    /// Fails unless the volume can take a transaction of `bytes`, in the journal and then in tables.
    pub(crate) fn check_journal_room(&self, bytes: u64) -> Result<(), Failure> {
        if bytes > ROUTINE_BYTES_MAX && free_bytes(self.path())? < 3 * bytes {
            return Err(Limit::Volume.into());
        }
        Ok(())
    }

    /// The table files that a backup shares. Replacing them frees nothing.
    pub(crate) fn shared_bytes(&self) -> u64 {
        files(self.directory.cold()).filter(|file| file.nlink() > 1).map(size).sum()
    }

    /// Measures the disk and acts on it. Never under the lock.
    pub(crate) fn gauge(&self) -> Result<(), Failure> {
        let _turn = self.gauge_turn.lock();
        let options = self.state.lock().options.clone();
        let mut disk = Disk::measure(&self.directory, self.cold.live_bytes(), &options)?;
        disk.is_exhausted = self.cold.is_out_of_space();
        self.feed.fit_within(disk.volume);
        let is_journal_full =
            self.journal.lacks_spare() || (disk.is_starved() && self.journal.is_nearly_full());
        let mut state = self.state.lock();
        if state.is_journal_full && !is_journal_full {
            self.room_made.notify_all();
        }
        (state.disk, state.is_journal_full) = (disk, is_journal_full);
        self.judge_room(&mut state);
        let budget = state.budget;
        drop(state);
        self.journal.set_segment_size_max(budget.disk_unit);
        // RocksDB saves its options in a file.
        if disk.is_starved() { Ok(()) } else { self.cold.tune(budget) }
    }

    /// Follows a change to the measurement, the options or the evictor's prospects.
    pub(crate) fn judge_room(&self, state: &mut State) {
        // A replica must hold whatever its primary does.
        let is_primary = !self.feed().is_following();
        state.disk.cap = state.options.disk_max.filter(|_| is_primary);
        state.disk.is_cache = is_primary && state.options.eviction.is_some();
        state.disk.is_pinned = self.cold.has_views();
        state.budget = state.options.budget().within(state.disk);
        self.size_cuts(state);
        let room = match state.disk.room(0) {
            room if room != Room::Ample && state.can_evict && state.disk.is_evictable() => {
                Room::Evicting
            }
            room => room,
        };
        let before = self.room();
        let code = Room::ALL.iter().position(|known| *known == room).unwrap_or_default();
        self.room.0.store(code as u8, Relaxed);
        if room != before || state.disk.is_starved() {
            self.wake_blocked(state);
        }
    }

    /// The background thread that measures the disk.
    pub(crate) fn run_gauger(&self) {
        let (mut pause, mut reported) = (TICK, None);
        while self.gauger.wait(pause) {
            let start = Instant::now();
            pause = match self.gauge() {
                Ok(()) => TICK.max(start.elapsed().min(TICK) * 20),
                Err(failure) => {
                    tracing::warn!("cannot fit the data to the disk: {failure}");
                    50 * TICK
                }
            };
            let limit = self.room().limit_reached();
            if std::mem::replace(&mut reported, limit) != limit {
                let Disk { data, free, .. } = self.state.lock().disk;
                report(limit, data, free);
                self.tidier.ring();
            }
        }
    }
}

fn report(limit: Option<Limit>, data_bytes: u64, free_bytes: u64) {
    let cause = match limit {
        None => return tracing::info!(data_bytes, free_bytes, "the disk has room again"),
        Some(Limit::Cap) => "the data has reached maxdisk",
        Some(Limit::Volume) => "the disk is full, or a quota on it is used up",
    };
    tracing::warn!(data_bytes, free_bytes, "{cause}: growing writes are refused");
}

impl Txn<'_> {
    /// Stops while the evictor is making room, for a command that may make the data larger.
    #[inline]
    pub fn await_eviction(&mut self) -> Result<()> {
        match self.store.room() {
            Room::Evicting if !self.never_waits() => Err(self.wait_for(Obstacle::Eviction)),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_smaller_of_cap_and_volume_sets_the_limit() {
        let megabytes = |data: u64, volume: u64, cap: Option<u64>| {
            let (data, volume, cap) = (data << 20, volume << 20, cap.map(|cap| cap << 20));
            Disk { data, free: volume - data, volume, cap, ..Disk::default() }.room(0)
        };
        assert_eq!(megabytes(319, 400, None), Room::Ample);
        assert_eq!(megabytes(321, 400, Some(500)), Room::Full(Limit::Volume));
        assert_eq!(megabytes(361, 400, None), Room::Overfull(Limit::Volume));
        assert_eq!(megabytes(81, 400, Some(100)), Room::Full(Limit::Cap));
        assert_eq!(megabytes(25, 40, None), Room::Full(Limit::Volume));
        assert_eq!(megabytes(1_000_000, 1_010_241, None), Room::Ample);
        assert_eq!(megabytes(1_000_000, 1_010_239, None), Room::Full(Limit::Volume));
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
