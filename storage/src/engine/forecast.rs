//! Tells the hit-rate curve how much the hot tier would get of another `maxmemory`.

use std::sync::atomic::Ordering::Relaxed;

use crate::base::options::Options;
use crate::engine::store::Store;
use crate::hot::CURVE_FACTORS;

/// The peak of what writes take fades by one part in this many at each update. That halves it in about two
/// seconds, as the governor does with its own peak.
const FADING: usize = 28;

/// What the process now takes besides clean rows, in bytes, by how it would change with `maxmemory`.
struct Overhead {
    fixed: usize,
    block_cache: usize,
    /// Dirty rows, their copies and the memtables, which grow as their budgets do.
    scaling: usize,
}

impl Overhead {
    fn new(total: usize, block_cache: usize, writes: usize) -> Self {
        let rest = total.saturating_sub(block_cache);
        let scaling = writes.min(rest);
        Self { fixed: rest - scaling, block_cache, scaling }
    }

    /// The total, if `now` were changed to have `memory`.
    fn at(&self, now: &Options, memory: usize) -> usize {
        let [present, other] = [now.budget(), Options { memory, ..now.clone() }.budget()];
        let [present_writes, other_writes] =
            [present, other].map(|budget| (budget.dirty_max + budget.memtables) as f64);
        let scaled = self.scaling as f64 * other_writes / present_writes.max(1.0);
        let block_cache_max = if memory < now.memory { other.block_cache } else { usize::MAX };
        self.fixed + self.block_cache.min(block_cache_max) + scaled as usize
    }
}

impl Store {
    /// Starts the hits, the misses and the curve afresh. The lookups of recovery and start-up say nothing
    /// about the clients' work.
    pub fn forget_lookups(&self) {
        self.state().forget_lookups();
    }

    /// Brings the hit-rate curve up to date, which is due about ten times a second. `target` gives the
    /// resident size that the owner would aim at with a given `maxmemory`.
    pub fn update_curve(&self, target: impl Fn(usize) -> usize) {
        let (block_cache, memtables) = (self.cold.block_cache_bytes(), self.cold.memtable_bytes());
        let mut state = self.state();
        let options = state.options().clone();
        if !options.estimates_hit_rates {
            return state.hot().curve().turn_off();
        }
        let clean_limit = state.hot().limit.saturating_sub(state.hot().unsaved_bytes());
        let total = target(options.memory).saturating_sub(clean_limit);
        let writes = state.hot().unsaved_bytes() + self.write_reserve(state.hot()) + memtables;
        let peak = self.write_memory_peak.load(Relaxed);
        let peak = writes.max(peak - peak / FADING);
        self.write_memory_peak.store(peak, Relaxed);
        let overhead = Overhead::new(total, block_cache, peak);
        state.update_curve(CURVE_FACTORS.map(|factor| {
            let memory = (options.memory as f64 * factor) as usize;
            target(memory).saturating_sub(overhead.at(&options, memory))
        }));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::units::MB;

    #[test]
    fn only_what_writes_take_grows_with_the_memory() {
        let now = Options { memory: 120 * MB, ..Options::default() };
        let at = |writes: usize, memory: usize| {
            let overhead = Overhead::new((45 + writes) * MB, 10 * MB, writes * MB);
            overhead.at(&now, memory * MB).div_ceil(MB)
        };
        assert_eq!([60, 120, 420].map(|memory| at(0, memory)), [42, 45, 45]);
        assert_eq!([120, 420].map(|memory| at(30, memory)), [75, 165]);
    }
}
