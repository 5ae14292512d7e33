//! Changing how much memory the hot tier takes.

use std::time::{Duration, Instant};

use crate::hot::Repacking;
use crate::lock::EVICTIONS_PER_HOLD;
use crate::options::MB;
use crate::store::Store;

/// Pages come free only towards the end of a repacking, so it must outpace the writers with whom it
/// takes turns.
const REPACKED_BYTES_PER_HOLD: usize = MB;

/// In bytes.
#[derive(Clone, Copy, Debug)]
pub struct HotUsage {
    pub bytes: usize,
    pub clean_bytes: usize,
    /// What cuts and memtables may yet take outside the tier.
    pub write_reserve: usize,
}

impl Store {
    /// Moves everything to the cold tier, and empties the hot one.
    pub fn evict_all(&self) {
        self.cut_now();
        let mut locked = self.lock();
        while !locked.state.hot.evict_clean(EVICTIONS_PER_HOLD) {
            locked.yield_to_clients();
        }
    }

    /// Has `listener` called, off the lock, before each cut copies its rows. It is told how large the
    /// process may be if the copies are to fit. Only the first listener counts.
    pub fn announce_cuts(&self, listener: impl Fn(usize) + Send + Sync + 'static) {
        self.before_copy.get_or_init(|| Box::new(listener));
    }

    pub fn set_hot_limit(&self, limit: impl FnOnce(HotUsage) -> usize) {
        let mut locked = self.lock();
        let (hot, budget) = (&locked.state.hot, locked.state.budget);
        // A huge `max-dirty-size` must not cost a server that is only read its whole tier.
        let next_cut = budget.dirty.min(locked.options().memory / 12).max(hot.dirty_bytes());
        // A cut copies its rows, and one that is under way has done so.
        let cut = if hot.unsaved_bytes() > hot.dirty_bytes() { 0 } else { next_cut };
        let memtables = budget.memtables.max(next_cut);
        locked.state.hot.limit = limit(HotUsage {
            bytes: hot.bytes(),
            clean_bytes: hot.bytes() - hot.unsaved_bytes(),
            write_reserve: cut + memtables.saturating_sub(self.cold.memtable_bytes()),
        });
        self.size_cuts(&mut locked.state);
        while !locked.state.hot.shrink(EVICTIONS_PER_HOLD) {
            locked.yield_to_clients();
        }
    }

    /// Moves clean rows to new allocations for about `time`, and tells whether all have moved.
    pub fn repack_hot(&self, progress: &mut Repacking, time: Duration) -> bool {
        let (mut locked, start) = (self.lock(), Instant::now());
        while !locked.state.hot.repack(progress, REPACKED_BYTES_PER_HOLD) {
            if start.elapsed() > time {
                return false;
            }
            locked.yield_to_clients();
        }
        true
    }
}
