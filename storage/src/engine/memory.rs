//! Changes how much memory the hot tier takes, in slices between which clients get the lock.

use crate::engine::lock::DROPPED_PER_HOLD;
use crate::engine::store::Store;

/// The hot tier's use of memory, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct HotUsage {
    pub bytes: usize,
    pub clean_bytes: usize,
    /// What the next checkpoint will take outside the tier.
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
        // A checkpoint copies its rows into a batch, and from there into the memtables.
        let write_reserve = 2 * hot.dirty_copy_bytes();
        let limit = limit(HotUsage {
            bytes: hot.bytes(),
            clean_bytes: hot.bytes() - hot.unsaved_bytes(),
            write_reserve,
        });
        self.ease_stall(&mut locked.state, |state| state.set_hot_limit(limit));
        while !locked.state.shrink_hot(DROPPED_PER_HOLD) {
            locked.yield_to_clients();
        }
    }
}
