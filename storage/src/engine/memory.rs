//! Changes how much memory the hot tier takes, in slices between which clients get the lock.

use std::time::{Duration, Instant};

use crate::base::units::MB;
use crate::engine::lock::DROPPED_PER_HOLD;
use crate::engine::store::Store;
use crate::hot::Repacking;

/// Pages come free only towards the end of a repacking, so it must outpace the writers with whom it
/// shares the lock.
const REPACKED_BYTES_PER_HOLD: usize = MB;

/// In bytes.
#[derive(Clone, Copy, Debug)]
pub struct HotUsage {
    pub bytes: usize,
    pub clean_bytes: usize,
    /// What checkpoints and memtables may yet take outside the tier.
    pub write_reserve: usize,
}

impl Store {
    /// Moves every dirty row to the cold tier, and empties the hot one. No key is deleted.
    pub fn empty_hot_tier(&self) {
        self.checkpoint_now();
        let mut locked = self.lock();
        while !locked.state.drop_clean(DROPPED_PER_HOLD) {
            locked.yield_to_clients();
        }
    }

    pub fn set_hot_limit(&self, limit: impl FnOnce(HotUsage) -> usize) {
        let mut locked = self.lock();
        let hot = locked.state.hot();
        let budget = locked.state.budget();
        // A huge `max-dirty-size` must not cost a server that is only read its whole tier.
        let next_checkpoint = budget.dirty.min(locked.options().memory / 12).max(hot.dirty_bytes());
        // A checkpoint copies its rows, and one that is under way has done so already.
        let copy = if hot.unsaved_bytes() > hot.dirty_bytes() { 0 } else { next_checkpoint };
        let memtables = budget.memtables.max(next_checkpoint);
        let limit = limit(HotUsage {
            bytes: hot.bytes(),
            clean_bytes: hot.bytes() - hot.unsaved_bytes(),
            write_reserve: copy + memtables.saturating_sub(self.cold.memtable_bytes()),
        });
        self.ease_stall(&mut locked.state, |state| state.set_hot_limit(limit));
        while !locked.state.shrink_hot(DROPPED_PER_HOLD) {
            locked.yield_to_clients();
        }
    }

    /// Moves clean rows to new allocations for about `time`, and tells whether all have moved.
    pub fn repack_hot(&self, progress: &mut Repacking, time: Duration) -> bool {
        let mut locked = self.lock();
        let start = Instant::now();
        while !locked.state.repack_hot(progress, REPACKED_BYTES_PER_HOLD) {
            if start.elapsed() > time {
                return false;
            }
            locked.yield_to_clients();
        }
        true
    }
}
