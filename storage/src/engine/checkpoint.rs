//! Checkpoints move the dirty rows to the cold tier, which is then the whole database as of one
//! journal position.

use std::hint::black_box;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use prost::Message;
use thermocline_proto::schema;

use crate::base::error::Failure;
use crate::base::row::Table;
use crate::base::units::{clock, fine_clock};
use crate::cold::usage::{RecentUses, usage_row};
use crate::cold::{BATCH_ROW_OVERHEAD, ColdTier};
use crate::compression::Compressor;
use crate::engine::garbage::{Garbage, Horizon};
use crate::engine::lock::Locked;
use crate::engine::state::State;
use crate::engine::store::Store;
use crate::hot::{BATCH_LEN, DirtyRows, OnDisk};

/// The frozen rows that become clean in one hold of the lock.
const THAWED_PER_HOLD: usize = 512;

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
        checkpoint.write(cold, &mut cold.compressor(), &garbage, |_| {})?;
        state.advance_epoch();
        state.thaw(0..checkpoint.rows.len(), |row| garbage.contains(row));
        state.end_checkpoint();
        state.shrink_hot(usize::MAX);
        Ok(())
    }

    fn garbage(&self) -> Garbage {
        Garbage::among(&self.rows, self.horizon)
    }

    fn batch_size_max(&self) -> usize {
        let bytes: usize = self.rows.iter().map(|(key, row)| key.len() + row.value.len()).sum();
        // Each row may delete a record of uses.
        let rows = 2 * self.rows.len() + self.uses.as_ref().map_or(0, RecentUses::len) + 1;
        bytes + rows * BATCH_ROW_OVERHEAD + self.catalog.encoded_len()
    }

    fn write(
        &mut self,
        cold: &ColdTier,
        compressor: &mut Compressor,
        garbage: &Garbage,
        make_way_for: impl Fn(usize),
    ) -> Result<(), Failure> {
        let changed =
            self.rows.iter().filter(|(key, row)| row.needs_writing() && !garbage.contains(key));
        // The leading bytes decide nearly every comparison without a visit to the row.
        let mut rows: Vec<_> = changed.map(|(key, row)| (leading(key), key, row)).collect();
        rows.sort_unstable_by(|a, b| (a.0, a.1).cmp(&(b.0, b.1)));
        let plain_rows = rows.iter().map(|(_, key, row)| (key.table(), &*row.value));
        cold.learn_from(plain_rows, make_way_for)?;
        let mut batch = cold.batch(self.batch_size_max());
        for rows in rows.chunks(BATCH_LEN) {
            // Sorted rows lie all over memory, so their cache misses are made to overlap.
            black_box(
                rows.iter().fold(0, |sum, (_, key, row)| sum ^ key.hash_word() ^ row.position),
            );
            for (_, _, row) in rows {
                black_box(row.value.iter().step_by(64).take(4).fold(0, |sum, byte| sum ^ byte));
            }
            for (_, key, row) in rows {
                batch.put(key, compressor.stored_form(key.table(), &row.value));
                let old_len = (row.on_disk != OnDisk::Unknown).then_some(row.disk_len as usize);
                batch.note_replaced(key, old_len, row.value.len());
            }
        }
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
        batch.commit()
    }
}

fn leading(key: &[u8]) -> u128 {
    let mut bytes = [0; 16];
    let len = key.len().min(bytes.len());
    bytes[..len].copy_from_slice(&key[..len]);
    u128::from_be_bytes(bytes)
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
        let hot = locked.state.hot();
        let (copy_bytes, write_reserve) = (hot.dirty_copy_bytes(), hot.write_reserve());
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
        store.make_way_for(write_reserve);
        let mut compressor = store.checkpoints.compressor.lock();
        let compressor = compressor.get_or_insert_with(|| store.cold.compressor());
        let garbage = checkpoint.garbage();
        let make_way_for = |bytes| store.make_way_for(bytes + copy_bytes);
        while let Err(failure) = checkpoint.write(&store.cold, compressor, &garbage, make_way_for) {
            store.endure(failure);
            if store.damage().is_some() {
                store.checkpoints.is_stuck.store(true, Relaxed);
                return false;
            }
        }

        // Thawing copies them once more, before any frozen row is freed.
        store.make_way_for(copy_bytes);
        let len = checkpoint.rows.len();
        let mut locked = store.lock();
        locked.state.advance_epoch();
        for start in (0..len).step_by(THAWED_PER_HOLD) {
            locked.state.thaw(start..len.min(start + THAWED_PER_HOLD), |row| garbage.contains(row));
            locked.yield_to_clients();
        }
        let _freed_off_the_lock = locked.state.end_checkpoint();
        drop(locked);
        if checkpoint.rows.iter().any(|(row, _)| row.table() == Table::PendingWork) {
            store.alarms.sweeper.ring();
        }
        true
    }
}
