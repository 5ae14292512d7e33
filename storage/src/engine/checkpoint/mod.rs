//! Checkpoints move the dirty rows to the cold tier, which is then the whole database as of one
//! journal position.

mod rows;

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use prost::Message;
use thermocline_proto::schema;

use self::rows::{SortedRows, WRITING_BYTES_PER_ROW};
use crate::base::error::Failure;
use crate::base::row::Table;
use crate::base::units::{clock, fine_clock};
use crate::cold::usage::{RecentUses, usage_row};
use crate::cold::{BATCH_ROW_OVERHEAD, ColdTier, Drafts};
use crate::compression::Compressor;
use crate::engine::garbage::{Garbage, Horizon};
use crate::engine::lock::{DROPPED_PER_HOLD, Locked};
use crate::engine::state::State;
use crate::engine::store::Store;
use crate::hot::{DirtyRows, HotTier};

/// The frozen rows that become clean in one hold of the lock.
const THAWED_PER_HOLD: usize = 512;

/// Memory is kept free for batching this share of a checkpoint at least, since the work may change.
const BATCHED_SHARE_MIN: f64 = 1.0 / 8.0;

const FULL_DISK_PAUSE: Duration = Duration::from_millis(500);

/// The dirty rows and the catalog at one moment between two transactions.
pub(crate) struct Checkpoint {
    rows: Arc<DirtyRows>,
    catalog: schema::Catalog,
    /// The recent uses of keys, if the eviction policy needs them.
    uses: Option<RecentUses>,
    horizon: Horizon,
}

impl Checkpoint {
    pub(super) fn new(
        rows: Arc<DirtyRows>,
        catalog: schema::Catalog,
        uses: Option<RecentUses>,
        horizon: Horizon,
    ) -> Self {
        Self { rows, catalog, uses, horizon }
    }

    /// Takes a checkpoint during recovery, when no other thread uses `state`.
    pub fn take_in_recovery(state: &mut State, cold: &ColdTier, seed: u64) -> Result<(), Failure> {
        let mut checkpoint = state.freeze(seed, DirtyRows::default());
        // The crash has lost the record of recent uses, so every key that was written counts as used.
        if let Some(uses) = &mut checkpoint.uses {
            let now = clock();
            for (key, _) in checkpoint.rows.iter().filter(|(key, _)| key.table() == Table::Keys) {
                uses.note(key, now);
            }
        }
        let garbage = checkpoint.garbage();
        let frozen = checkpoint.rows.clone();
        let rows = SortedRows::new(&frozen, &garbage);
        checkpoint.write(cold, &rows, None, &mut cold.compressor(), |_| {})?;
        state.advance_epoch();
        state.thaw(0..checkpoint.rows.len(), |row| garbage.contains(row));
        state.end_checkpoint();
        state.shrink_hot(usize::MAX);
        Ok(())
    }

    fn garbage(&self) -> Garbage {
        Garbage::among(&self.rows, self.horizon)
    }

    /// [`ColdTier::add_drafts`] must follow if there are `drafts`.
    fn write(
        &mut self,
        cold: &ColdTier,
        rows: &SortedRows<'_>,
        mut drafts: Option<Drafts<'_>>,
        compressor: &mut Compressor,
        make_way_for: impl Fn(usize),
    ) -> Result<(), Failure> {
        let batch_bytes = rows.batch_bytes();
        // The batch is copied into the memtables.
        make_way_for(2 * batch_bytes);
        cold.learn_from(rows.plain(), |bytes| make_way_for(bytes + batch_bytes))?;
        // Each row may delete a record of uses.
        let usage_rows = self.uses.as_ref().map_or(0, |uses| self.rows.len() + uses.len());
        let other_bytes = (usage_rows + 2) * BATCH_ROW_OVERHEAD + self.catalog.encoded_len();
        let mut batch = cold.batch(batch_bytes + other_bytes);
        rows.write(compressor, &mut batch, drafts.as_mut())?;
        if let Some(uses) = &mut self.uses {
            let keys = self.rows.iter().filter(|(key, _)| key.table() == Table::Keys);
            for (key, row) in keys.filter(|(_, row)| row.value.is_empty()) {
                uses.forget(key);
                if row.needs_writing() {
                    batch.delete(&usage_row(key));
                }
            }
            uses.write(&mut batch);
        }
        batch.put_catalog(&self.catalog);
        match drafts {
            Some(drafts) => drafts.commit(batch),
            None => batch.commit(),
        }
    }
}

/// Lets one checkpoint run at a time.
#[derive(Default)]
pub(super) struct Checkpoints {
    running: Mutex<()>,
    /// Damage has kept a checkpoint from ending. Its rows stay frozen, so no other can begin.
    is_stuck: AtomicBool,
    /// Kept from one checkpoint to the next, since it is costly to set up.
    compressor: Mutex<Option<Compressor>>,
    /// See [`Store::watch_memory`].
    pub(super) shrink_process: OnceLock<Box<dyn Fn(usize) -> usize + Send + Sync>>,
    /// The bytes for which [`Store::make_way_for`] is now making way.
    pub(super) claimed: AtomicUsize,
    /// The share of the latest checkpoint's bytes that suited drafts, and got them.
    drafted_share: Mutex<f64>,
}

/// The sole right to take checkpoints. While it is held, no other thread's checkpoint changes the
/// cold tier.
pub(crate) struct CheckpointGuard<'a> {
    store: &'a Store,
    _running: MutexGuard<'a, ()>,
}

impl Store {
    /// Blocks until the cold tier holds every write that came before the call, unless it is damaged.
    pub(crate) fn checkpoint_now(&self) {
        self.hold_checkpoints().take_if(|_| true);
    }

    pub(crate) fn hold_checkpoints(&self) -> CheckpointGuard<'_> {
        CheckpointGuard { store: self, _running: self.checkpoints.running.lock() }
    }

    /// `None` if a checkpoint goes on for longer than `patience`, as one does on a full disk.
    pub(crate) fn try_hold_checkpoints(&self, patience: Duration) -> Option<CheckpointGuard<'_>> {
        let _running = self.checkpoints.running.try_lock_for(patience)?;
        Some(CheckpointGuard { store: self, _running })
    }

    /// What writes are likely to take soon, beside their rows. A checkpoint copies rows into its batch, and
    /// from there into the memtables.
    pub(super) fn write_reserve(&self, hot: &HotTier) -> usize {
        let drafted_share =
            if self.cold.is_being_copied() { 0.0 } else { *self.checkpoints.drafted_share.lock() };
        let batched_share = (1.0 - drafted_share).max(BATCHED_SHARE_MIN);
        hot.growth_bytes().max((2.0 * batched_share * hot.dirty_copy_bytes() as f64) as usize)
    }

    /// Deals with a failure to save, while the journal holds everything. Damage makes the store
    /// read-only. A lack of space brings a pause, since RocksDB resumes by itself once there is some.
    /// Any other failure ends the process.
    pub(crate) fn endure(&self, failure: Failure) {
        if failure.is_damage() {
            self.cold.note_damage(&failure);
            self.refuse_writes_if_damaged();
        } else if failure.is_out_of_space() && !self.is_closing() {
            std::thread::sleep(FULL_DISK_PAUSE);
        } else {
            failure.fatal();
        }
    }

    /// What has made the store read-only, if anything has.
    pub fn damage(&self) -> Option<&str> {
        self.cold.damage()
    }

    pub(super) fn refuse_writes_if_damaged(&self) {
        if let Some(damage) = self.damage() {
            let mut state = self.state();
            state.set_damage(damage);
            self.wake_blocked(&mut state);
        }
    }
}

impl CheckpointGuard<'_> {
    /// Takes a checkpoint if `is_wanted`, which is asked under the lock at the checkpoint's position.
    /// Returns false if damage has made that impossible, and then may not have asked.
    pub fn take_if(&self, is_wanted: impl FnOnce(&mut Locked<'_>) -> bool) -> bool {
        let store = self.store;
        if store.checkpoints.is_stuck.load(Relaxed) {
            return false;
        }
        let state = store.state();
        // Room for the next dirty rows is preallocated only if heavy writing forced this
        // checkpoint, since only then are as many rows likely to follow.
        let expected_len = if state.needs_checkpoint() { state.hot().dirty_len() } else { 0 };
        drop(state);
        let next = DirtyRows::with_capacity(expected_len);
        let mut locked = store.lock();
        if !is_wanted(&mut locked) || !locked.state.has_unsaved_changes() {
            return true;
        }
        let mut checkpoint = locked.state.freeze(store.seed, next);
        checkpoint.catalog.time = fine_clock();
        store.checkpoint_position.store(checkpoint.catalog.position, SeqCst);
        locked.wake_blocked();
        drop(locked);

        // A clean row has no journal position for a reply to wait for, so the journal must be
        // synced before these rows become clean.
        store.journal.sync(checkpoint.catalog.position);
        assert!(store.journal.is_synced(checkpoint.catalog.position));
        // Recovery can rebuild the backlog only from the checkpoint on, so the earlier part is
        // written now.
        store.replication.write();
        let garbage = checkpoint.garbage();
        if self.write(&mut checkpoint, &garbage).is_none() {
            store.checkpoints.is_stuck.store(true, Relaxed);
            return false;
        }

        let len = checkpoint.rows.len();
        let mut locked = store.lock();
        locked.state.advance_epoch();
        for start in (0..len).step_by(THAWED_PER_HOLD) {
            locked.state.thaw(start..len.min(start + THAWED_PER_HOLD), |row| garbage.contains(row));
            // The frozen rows are freed only at the end, so their copies must displace other rows.
            while !locked.state.shrink_hot(DROPPED_PER_HOLD) {
                locked.yield_to_clients();
            }
            locked.yield_to_clients();
        }
        let _freed_off_the_lock = locked.state.end_checkpoint();
        drop(locked);
        if checkpoint.rows.iter().any(|(row, _)| row.table() == Table::PendingWork) {
            store.alarms.sweeper.ring();
        }
        true
    }

    /// Brings the checkpoint's rows to the cold tier. `None` if damage has prevented that.
    fn write(&self, checkpoint: &mut Checkpoint, garbage: &Garbage) -> Option<()> {
        let Store { cold, checkpoints, .. } = self.store;
        let make_way_for = |bytes| self.store.make_way_for(bytes);
        let (frozen, budget) = (checkpoint.rows.clone(), self.store.look().budget());
        make_way_for(frozen.len() * WRITING_BYTES_PER_ROW);
        let mut rows = SortedRows::new(&frozen, garbage);
        rows.choose_drafts(budget, false);
        let suited_share = rows.drafted_share();
        // Where drafts were expected, no memory has been kept free for a batch.
        let wants_drafts = rows.choose_drafts(budget, *checkpoints.drafted_share.lock() > 0.5);
        let drafts = wants_drafts.then(|| cold.drafts(budget)).flatten();
        *checkpoints.drafted_share.lock() = if drafts.is_some() { suited_share } else { 0.0 };

        let mut compressor = checkpoints.compressor.lock();
        let compressor = compressor.get_or_insert_with(|| cold.compressor());
        if drafts.is_some() {
            match checkpoint.write(cold, &rows, drafts, compressor, make_way_for) {
                Ok(()) => return self.insist(|| cold.add_drafts()),
                // A batch needs neither space on the disk nor a descriptor.
                Err(failure) => tracing::warn!("a checkpoint does without its drafts: {failure}"),
            }
        }
        rows.forgo_drafts();
        self.insist(|| checkpoint.write(cold, &rows, None, compressor, make_way_for))
    }

    /// Repeats a step of a checkpoint until it succeeds. `None` if damage has ended the checkpoint.
    fn insist<T>(&self, mut step: impl FnMut() -> Result<T, Failure>) -> Option<T> {
        loop {
            match step() {
                Ok(outcome) => return Some(outcome),
                Err(failure) => self.store.endure(failure),
            }
            if self.store.damage().is_some() {
                return None;
            }
        }
    }
}
