//! Holds the whole process to `maxmemory`.
//!
//! Everything but the hot tier has a fixed share or a short life. The hot tier gets what they leave
//! of the resident size that the kernel reports, so no estimate can drift from the truth.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use thermocline_storage::{HotUsage, Store};

use crate::state::server::Server;
use crate::sys::memory::{self, ResidentSize};

pub const TICK: Duration = Duration::from_millis(20);

/// Whether the hot tier has clean rows worth dropping.
static CAN_GIVE_WAY: AtomicBool = AtomicBool::new(false);

/// Waits while the process is over `maxmemory` and the hot tier still has rows to drop. This is
/// needed because clients can allocate memory faster than the governor frees whole pages.
pub async fn let_catch_up(server: &Server) {
    let is_over = || server.resident_size.bytes() as u64 > server.settings().maxmemory;
    if is_over() {
        // Growing buffers leave free pages faster than the governor's ticks return them to the OS.
        memory::return_free_pages();
    }
    while is_over() {
        tokio::time::sleep(TICK).await;
        if !CAN_GIVE_WAY.load(Relaxed) {
            return;
        }
    }
}

/// Lets the store free memory before a checkpoint or a spill that would not fit otherwise. Those
/// allocate between two ticks of the governor, in blocks too large to reuse free pages.
pub fn make_way_for_checkpoints(store: &Store) -> std::io::Result<()> {
    let resident_size = ResidentSize::open()?;
    store.watch_memory(move |size_max| shrink_towards(&resident_size, size_max));
    Ok(())
}

/// Returns free pages to the OS if the process is larger than `size_max`, and tells its size then.
/// As many as possible are kept, since getting a page back costs more than filling it.
fn shrink_towards(resident_size: &ResidentSize, size_max: usize) -> usize {
    let mut size = resident_size.bytes();
    for give_back in [memory::return_free_blocks, memory::return_free_pages] {
        if size > size_max {
            give_back();
            size = resident_size.bytes();
        }
    }
    size
}

/// The process's memory at one tick, in bytes.
#[derive(Clone, Copy)]
struct Reading {
    maxmemory: usize,
    resident: usize,
    /// The part of the resident size that the allocator could return to the OS at once.
    free_pages: usize,
}

/// The resident size to aim for. The margin covers what can grow between two ticks.
pub fn target(maxmemory: usize) -> usize {
    // Growth per tick hardly depends on `maxmemory`, so the margin is fixed, within bounds.
    const USUAL_MARGIN: usize = 12 << 20;
    maxmemory - USUAL_MARGIN.clamp(maxmemory / 40, maxmemory / 20)
}

#[derive(Default)]
pub struct Governor {
    /// The recent peak of all memory outside the hot tier. Checkpoints and flushes come in waves,
    /// and the tier must leave space for the next.
    overhead: usize,
    /// The recent peak of the free pages that had to be returned in one tick. Space is left for
    /// them, so that buffers which come and go need no page faults.
    churn: usize,
    code_released_at: Option<Instant>,
}

impl Governor {
    /// The peak fades by one part in this many at each tick, which halves it in two seconds.
    const FADING: usize = 128;

    /// Mapping the code that is in use again takes a few hundred page faults.
    const CODE_RELEASE_PAUSE: Duration = Duration::from_secs(2);

    pub fn tick(&mut self, server: &Server) {
        let maxmemory = server.settings().maxmemory as usize;
        let before = server.resident_size.bytes();
        let resident = shrink_towards(&server.resident_size, target(maxmemory));
        // Pages that had to be returned were mostly in use since the last tick, and will be again.
        let returned = before.saturating_sub(resident);
        self.churn = (self.churn - self.churn / Self::FADING).max(returned.min(maxmemory / 16));
        let mut reading = Reading { maxmemory, resident, free_pages: 0 };
        if before > maxmemory / 2 {
            memory::give_up_huge_pages();
            // The allocator also counts free pages that were never touched, until they are returned.
            reading.free_pages = memory::free_page_bytes();
        }
        // With no rows left to drop, what remains to give up is the code of work that has ended.
        if reading.resident > target(maxmemory)
            && !CAN_GIVE_WAY.load(Relaxed)
            && self.code_released_at.is_none_or(|at| at.elapsed() >= Self::CODE_RELEASE_PAUSE)
        {
            memory::release_code_pages();
            self.code_released_at = Some(Instant::now());
        }
        server.store.set_hot_limit(|usage| {
            CAN_GIVE_WAY.store(usage.clean_bytes > maxmemory / 16, Relaxed);
            self.hot_limit(reading, usage)
        });
    }

    fn hot_limit(&mut self, reading: Reading, usage: HotUsage) -> usize {
        let outside = reading.resident.saturating_sub(usage.bytes + reading.free_pages);
        let faded = self.overhead - self.overhead / Self::FADING;
        self.overhead = faded.max(outside + usage.write_reserve.max(self.churn));
        let limit = target(reading.maxmemory).saturating_sub(self.overhead);
        match reading.resident.checked_sub(reading.maxmemory) {
            Some(excess) => limit.min(usage.bytes.saturating_sub(excess / 2)),
            None => limit,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MB: usize = 1 << 20;

    /// The hot tier's limit in MB, when it holds 50 MB and the rest of the process `outside`.
    fn limit(governor: &mut Governor, outside: usize, write_reserve: usize) -> usize {
        let reading =
            Reading { maxmemory: 100 * MB, resident: (55 + outside) * MB, free_pages: 5 * MB };
        let usage =
            HotUsage { bytes: 50 * MB, clean_bytes: 50 * MB, write_reserve: write_reserve * MB };
        governor.hot_limit(reading, usage) / MB
    }

    #[test]
    fn the_tier_makes_way_for_writes_and_grows_back_after_them() {
        let mut governor = Governor::default();
        assert_eq!(limit(&mut governor, 20, 0), 75);
        assert_eq!(limit(&mut governor, 30, 25), 40);
        let later: Vec<_> = (0..200).map(|_| limit(&mut governor, 20, 0)).collect();
        assert_eq!((later[0], later[199]), (40, 75));
    }
}
