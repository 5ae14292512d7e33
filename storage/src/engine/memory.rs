//! Changes how much memory the hot tier takes, in slices between which clients get the lock.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::base::options::Options;
use crate::engine::lock::DROPPED_PER_HOLD;
use crate::engine::store::Store;

const FLUSH_POLL: Duration = Duration::from_millis(2);

/// A flush that takes longer has probably failed, which the next write finds out.
const FLUSH_PATIENCE: Duration = Duration::from_secs(10);

/// The hot tier's use of memory, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct HotUsage {
    pub bytes: usize,
    pub clean_bytes: usize,
    /// What writes will soon take outside the tier.
    pub write_reserve: usize,
}

/// The size within which the store keeps the process by itself. Other threads allocate meanwhile.
fn size_max(options: &Options) -> usize {
    options.memory / 40 * 39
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

    /// Tells the store how to measure the process. `shrink` returns free pages to the system if the
    /// process is larger than it is told, and tells the size then. Only the first call counts.
    pub fn watch_memory(&self, shrink: impl Fn(usize) -> usize + Send + Sync + 'static) {
        self.checkpoints.shrink_process.get_or_init(|| Box::new(shrink));
    }

    /// Frees memory for `bytes` that the caller is about to allocate, as far as that is possible. It
    /// takes the lock itself, and may wait for a flush.
    ///
    /// The caller does this work itself, so it cannot outrun a governor or a flush that lacks CPU.
    pub(crate) fn make_way_for(&self, bytes: usize) {
        let Some(shrink_process) = self.checkpoints.shrink_process.get() else { return };
        let state = self.look();
        let size_max = size_max(state.options()).saturating_sub(bytes);
        let limit = state.hot().limit;
        drop(state);
        // Unless the governor knows of the bytes, it would meanwhile raise the limit again.
        self.checkpoints.claimed.fetch_add(bytes, Relaxed);
        let size = shrink_process(size_max);
        let mut has_enough_rows = false;
        // Even if there is room now, the tier must not grow into it.
        self.set_hot_limit(|usage| {
            has_enough_rows = usage.clean_bytes >= 2 * size.saturating_sub(size_max);
            limit.min((usage.bytes + size_max).saturating_sub(size))
        });
        let start = Instant::now();
        while shrink_process(size_max) > size_max
            && !has_enough_rows
            && self.cold.is_flushing()
            && start.elapsed() < FLUSH_PATIENCE
        {
            std::thread::sleep(FLUSH_POLL);
        }
        self.checkpoints.claimed.fetch_sub(bytes, Relaxed);
    }

    pub fn set_hot_limit(&self, limit: impl FnOnce(HotUsage) -> usize) {
        let mut locked = self.lock();
        let hot = locked.state.hot();
        let limit = limit(HotUsage {
            bytes: hot.bytes(),
            clean_bytes: hot.bytes() - hot.unsaved_bytes(),
            write_reserve: self.write_reserve(hot).max(self.checkpoints.claimed.load(Relaxed)),
        });
        self.ease_stall(&mut locked.state, |state| state.set_hot_limit(limit));
        let size_max = size_max(locked.state.options());
        while !locked.state.shrink_hot(DROPPED_PER_HOLD) {
            locked.yield_to_clients();
            // Rows that move into new segments leave free pages which no segment can use.
            if let Some(shrink_process) = self.checkpoints.shrink_process.get() {
                drop(locked);
                shrink_process(size_max);
                locked = self.lock();
            }
        }
    }
}
