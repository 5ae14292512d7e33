//! Moves rows into and out of the hot tier. Nothing here changes what a row holds.

use std::ops::Range;

use crate::base::error::Failure;
use crate::base::row::{RowKey, Table, Value};
use crate::base::units::Position;
use crate::cold::ColdTier;
use crate::engine::checkpoint::Checkpoint;
use crate::engine::state::State;
use crate::hot::{CommandId, DirtyRows, Epoch, Repacking};

impl State {
    /// Looks a row up on behalf of `user`, and returns it with the journal position that it depends
    /// on. Without a user, the row keeps its place in the LRU order.
    #[inline]
    pub fn get(&mut self, row: &RowKey, user: Option<CommandId>) -> Option<(Value, Position)> {
        let found = match user {
            Some(user) => self.hot.get(row, user),
            None => self.hot.peek(row).map(|(value, position)| (value.clone(), position)),
        };
        self.counters.hot_hits += u64::from(found.is_some());
        found
    }

    /// Corrects the count of hits, which stood at `before` when a try of a command began. Only its
    /// last try counts, and finding a row that was loaded for it is no hit.
    #[inline]
    pub fn settle_hits(&mut self, before: u64, is_last_try: bool) {
        // The command may have reset the counters.
        let found = self.counters.hot_hits.saturating_sub(before);
        if is_last_try {
            let loaded = found.min(self.unused_loads);
            self.unused_loads -= loaded;
            self.counters.hot_hits -= loaded;
        } else {
            self.counters.hot_hits -= found;
        }
    }

    pub fn count_disk_reads(&mut self, rows: u64) {
        self.counters.hot_misses += rows;
    }

    /// Adds rows that were read from the cold tier at `epoch`.
    pub fn fill(&mut self, rows: Vec<(RowKey, Value)>, epoch: Epoch) {
        self.count_disk_reads(rows.len() as u64);
        self.unused_loads += rows.len() as u64;
        for (row, value) in rows {
            self.hot.fill(row, value, epoch);
        }
    }

    /// Reads a cold row into the hot tier without letting go of the lock.
    pub fn load(&mut self, cold: &ColdTier, row: &RowKey) -> Result<Value, Failure> {
        let value = cold.get(row)?;
        self.count_disk_reads(1);
        self.hot.shrink(usize::MAX);
        self.hot.fill(row.clone(), value.clone(), self.hot.epoch());
        Ok(value)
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

    /// See [`HotTier::repack`].
    pub fn repack_hot(&mut self, progress: &mut Repacking, bytes: usize) -> bool {
        self.hot.repack(progress, bytes)
    }

    /// See [`HotTier::sort_new_keys`].
    pub fn sort_new_keys(&mut self, table: Table, most: usize) -> bool {
        self.hot.sort_new_keys(table, most)
    }

    /// Whether the cold tier lacks anything that a checkpoint would bring.
    pub fn has_unsaved_changes(&self) -> bool {
        self.position() != self.checkpoint_at() || self.uses.len() > 0
    }

    /// Begins a checkpoint. `next` is the empty map for later writes, allocated off the lock.
    pub fn freeze(&mut self, seed: u64, next: DirtyRows) -> Checkpoint {
        assert!(self.is_between_transactions(), "a checkpoint holds only whole transactions");
        self.note_checkpoint();
        let uses = std::mem::take(&mut self.uses);
        let mut catalog = self.catalog.stored(seed, self.position());
        catalog.replication = Some(self.log_writer.stored());
        Checkpoint::new(self.hot.freeze(next), catalog, self.options.tracks_uses().then_some(uses))
    }

    /// Notes that the frozen rows have reached the cold tier.
    pub fn advance_epoch(&mut self) {
        self.hot.advance_epoch();
    }

    /// See [`HotTier::thaw`].
    pub fn thaw(&mut self, indexes: Range<usize>) {
        self.hot.thaw(indexes);
    }

    /// See [`HotTier::end_checkpoint`].
    pub fn end_checkpoint(&mut self) -> impl Sized + use<> {
        self.hot.end_checkpoint()
    }
}
