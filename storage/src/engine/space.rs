//! Measures the disk, and tells writers whether the data may grow. [`Disk`] has the arithmetic.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU8};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::base::disk::{Disk, Limit, Space, base_copy_bytes, free_bytes_at, shared_bytes};
use crate::base::error::Failure;
use crate::base::units::MB;
use crate::engine::ration::Ration;
use crate::engine::state::State;
use crate::engine::store::Store;

/// A transaction up to this size is journaled without checking the volume's free space.
const ROUTINE_BYTES_MAX: u64 = 2 * MB as u64;

const EVICTION_POLL: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct SpaceGauge {
    /// The current [`Space`], as an index into [`Space::ALL`], so that it can be read without the
    /// lock.
    verdict: AtomicU8,
    /// Keeps an older measurement from replacing a newer one.
    measuring: Mutex<()>,
    /// Present while a cache is over its limit.
    ration: Mutex<Option<Ration>>,
    /// Whether there is a ration, and the bytes that are left of its latest grant. They change only
    /// under the execution lock.
    is_rationed: AtomicBool,
    unused: AtomicI64,
}

impl Store {
    #[inline]
    pub fn space(&self) -> Space {
        Space::ALL[usize::from(self.space.verdict.load(Relaxed))]
    }

    /// The latest measurement of the disk. It takes the lock itself.
    pub fn disk(&self) -> Disk {
        self.state().disk()
    }

    /// Fails unless the cold tier can take `more` bytes for a job that has begun. It takes the lock
    /// itself, and may wait for the evictor.
    pub fn check_space(&self, more: u64) -> Result<(), Failure> {
        self.measure_disk()?;
        let mut state = self.state();
        while self.space() == Space::Evicting && !self.is_closing() {
            self.unblocked.wait_for(&mut state, EVICTION_POLL);
        }
        if self.space.is_rationed.load(Relaxed) {
            self.spend_ration(more as i64);
            return Ok(());
        }
        match state.disk().space(more) {
            Space::Overfull(limit) => Err(limit.into()),
            _ => Ok(()),
        }
    }

    /// Fails unless the volume can take a transaction of `bytes`, in the journal and then in tables.
    pub(super) fn check_journal_space(&self, bytes: u64) -> Result<(), Failure> {
        if bytes > ROUTINE_BYTES_MAX && free_bytes_at(self.path())? < 3 * bytes {
            return Err(Limit::Volume.into());
        }
        Ok(())
    }

    /// The bytes that the volume would lack if the table files that backups share were all replaced.
    pub fn backup_shortfall(&self) -> Option<u64> {
        self.disk().shortfall(shared_bytes(&self.directory))
    }

    /// Measures the disk, and fits the journal, the backlog and the cold tier to it.
    pub(crate) fn measure_disk(&self) -> Result<(), Failure> {
        let _measuring = self.space.measuring.lock();
        let mut disk = Disk::measure(&self.directory, self.cold.live_bytes())?;
        if self.disk().is_starved() || self.cold.has_had_background_errors() {
            // Writers must not resume before RocksDB has, or their checkpoint would stop them again.
            self.cold.probe();
        }
        self.refuse_writes_if_damaged();
        disk.blob_garbage = self.cold.blob_garbage();
        disk.is_exhausted = self.cold.is_out_of_space();
        self.replication.fit_within(disk.volume);

        let is_nearly_full = self.journal.is_nearly_full();
        let mut state = self.state();
        self.ease_stall(&mut state, |state| {
            state.set_journal_full(
                self.journal.lacks_spare() || (disk.is_starved() && is_nearly_full),
            );
        });
        self.judge(&mut state, disk);
        let budget = state.budget();
        let archive_journal_size = state.options().archive_journal_size;
        drop(state);

        self.journal.set_segment_size_max(budget.disk_unit);
        if self.journal.is_archived() {
            // `disk` has no cap: like the backlog, what waits for the archive comes on top of `maxdisk`.
            self.journal.set_kept_max(disk.archive_share().min(archive_journal_size));
            if base_copy_bytes(&self.directory) > disk.archive_share() {
                let _ = std::fs::remove_dir_all(self.directory.base_copy());
            }
        }
        // RocksDB saves its options in a file, which takes space.
        if disk.is_starved() || self.damage().is_some() { Ok(()) } else { self.cold.tune(budget) }
    }

    /// Recomputes [`Store::space`] after a change to the options or to whether the evictor can
    /// evict.
    pub(crate) fn review_space(&self, state: &mut State) {
        self.judge(state, state.disk());
    }

    fn judge(&self, state: &mut State, mut disk: Disk) {
        // A replica must hold whatever its primary does, so it ignores the cap and never evicts.
        let is_primary = !self.replication.is_replica();
        disk.cap = state.options().disk_max.filter(|_| is_primary);
        // A smaller unit allows fewer files in level 0. If there are more already, writes would stop
        // until they have been compacted.
        let before = state.disk();
        let is_lowered = before.volume > 0
            && disk.cap.unwrap_or(u64::MAX) < before.sizing_cap.unwrap_or(u64::MAX);
        let must_wait = is_lowered && !self.cold.has_few_flushed_files();
        disk.sizing_cap = if must_wait { before.sizing_cap } else { disk.cap };
        disk.is_cache = is_primary && state.options().eviction.is_some();
        disk.is_pinned = self.is_pinned(state);
        self.ease_stall(state, |state| state.set_disk(disk));

        let mut space = disk.space(0);
        let mut ration = self.space.ration.lock();
        if space != Space::Ample && state.can_evict() && disk.is_evictable() {
            let now = Instant::now();
            let unused = self.space.unused.load(Relaxed);
            let granted = ration.get_or_insert(Ration::new(disk, now)).grant(disk, unused, now);
            self.space.unused.store(granted, Relaxed);
            space = if granted > 0 { Space::Ample } else { Space::Evicting };
        } else {
            *ration = None;
            self.space.unused.store(0, Relaxed);
        }
        self.space.is_rationed.store(ration.is_some(), Relaxed);
        if self.set_space(space) || disk.is_starved() {
            self.wake_blocked(state);
        }
    }

    /// Counts bytes against the ration, if there is one. Once it is spent, growing writes wait for
    /// the next measurement. The caller holds the execution lock.
    #[inline]
    pub(crate) fn spend_ration(&self, bytes: i64) {
        if self.space.is_rationed.load(Relaxed)
            && self.space.unused.fetch_sub(bytes, Relaxed) <= bytes
        {
            self.set_space(Space::Evicting);
        }
    }

    /// Tells whether that is a change.
    fn set_space(&self, space: Space) -> bool {
        let index = Space::ALL.iter().position(|known| *known == space).unwrap_or_default() as u8;
        self.space.verdict.swap(index, Relaxed) != index
    }
}
