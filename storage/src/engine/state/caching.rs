//! Moves rows into and out of the hot tier. Nothing here changes what a row holds.

use std::ops::Range;

use crate::base::error::Failure;
use crate::base::row::{RowKey, Table, Value};
use crate::cold::ColdTier;
use crate::engine::checkpoint::Checkpoint;
use crate::engine::garbage::Horizon;
use crate::engine::state::State;
use crate::hot::{DirtyRows, Epoch, PerFactor};

/// How much shrinking of the hot tier, in rows, is done for each row that is loaded under the lock.
/// This keeps up with the loads, whereas shrinking without a bound could move every row of the
/// tier.
const SHRINKING_PER_LOAD: usize = 256;

impl State {
    /// Counts a long command's reads, which add nothing to the hot tier.
    pub fn count_disk_reads(&mut self, rows: u64) {
        self.counters.hot_misses += rows;
        self.hot.curve().note_passing_reads(rows);
    }

    /// Adds rows that were read from the cold tier at `epoch`, and returns how many were still of use.
    pub fn fill(&mut self, rows: &[(RowKey, Value)], epoch: Epoch) -> u64 {
        self.counters.hot_misses += rows.len() as u64;
        self.hot.curve().note_loads(rows.len() as u64);
        self.hot.fill(rows, epoch)
    }

    /// Reads a cold row into the hot tier without letting go of the lock.
    pub fn load(&mut self, cold: &ColdTier, row: &RowKey) -> Result<Value, Failure> {
        let value = cold.get(row)?;
        self.counters.hot_misses += 1;
        self.hot.curve().note_loads(1);
        self.hot.shrink(SHRINKING_PER_LOAD);
        self.hot.fill(&[(row.clone(), value.clone())], self.hot.epoch());
        Ok(value)
    }

    /// See [`HotTier::preload`].
    pub fn preload(&mut self, row: &RowKey, stored: &Value) -> usize {
        self.hot.preload(row, stored)
    }

    /// See [`HotTier::update_curve`].
    pub fn update_curve(&mut self, limits: PerFactor<usize>) {
        self.hot.update_curve(limits, self.lookups());
    }

    pub fn set_hot_limit(&mut self, bytes: usize) {
        self.hot.limit = bytes;
        self.size_checkpoints();
    }

    /// See [`HotTier::shrink`].
    #[inline]
    pub fn shrink_hot(&mut self, most: usize) -> bool {
        self.hot.shrink(most)
    }

    /// See [`HotTier::drop_clean`].
    pub fn drop_clean(&mut self, most: usize) -> bool {
        self.hot.drop_clean(most)
    }

    /// See [`HotTier::sort_new_keys`].
    pub fn sort_new_keys(&mut self, table: Table, most: usize) -> bool {
        self.hot.sort_new_keys(table, most)
    }

    /// Whether the cold tier lacks anything that a checkpoint would bring.
    pub fn has_unsaved_changes(&self) -> bool {
        self.position() != self.checkpoint_at() || self.uses.lock().len() > 0
    }

    /// Begins a checkpoint. `next` is the empty map for later writes, allocated off the lock.
    pub fn freeze(&mut self, seed: u64, next: DirtyRows) -> Checkpoint {
        assert!(self.is_between_transactions(), "a checkpoint holds only whole transactions");
        self.note_checkpoint();
        self.read_views.begin_checkpoint();
        let uses = std::mem::take(self.uses.get_mut());
        let mut catalog = self.catalog.stored(seed, self.position());
        catalog.replication = Some(self.log_writer.stored());
        let horizon = Horizon {
            unseen_until: self.read_views.oldest_position().unwrap_or(self.position()),
            first_new_id: std::mem::replace(&mut self.first_new_id, self.catalog.next_id),
        };
        let uses = self.options.tracks_uses().then_some(uses);
        Checkpoint::new(self.hot.freeze(next), catalog, uses, horizon)
    }

    /// Notes that the frozen rows have reached the cold tier.
    pub fn advance_epoch(&mut self) {
        self.read_views.end_checkpoint();
        self.hot.advance_epoch();
    }

    /// See [`HotTier::thaw`].
    pub fn thaw(&mut self, indexes: Range<usize>, is_garbage: impl Fn(&RowKey) -> bool) {
        self.hot.thaw(indexes, is_garbage);
    }

    /// See [`HotTier::end_checkpoint`].
    pub fn end_checkpoint(&mut self) -> impl Sized + use<> {
        self.hot.end_checkpoint()
    }
}
