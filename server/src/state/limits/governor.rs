//! Holds the whole process to `maxmemory`.
//!
//! Everything but the hot tier has a fixed share or a short life. The hot tier gets what they leave
//! of the resident size that the kernel reports, so no estimate can drift from the truth.
//!
//! Dropping a row frees no page, but leaves a *hole* in one. Dropping more for that reason would
//! empty the tier. So the remaining rows are repacked into fewer pages instead.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use thermocline_storage::{HotUsage, Repacking, Store};

use crate::state::server::Server;
use crate::sys::memory::{self, ResidentSize, Unused};

pub const TICK: Duration = Duration::from_millis(20);

/// Whether the hot tier has clean rows worth dropping.
static CAN_GIVE_WAY: AtomicBool = AtomicBool::new(false);

/// Waits while the process is over `maxmemory` and the governor can still do something about that.
/// Clients can take memory faster than it frees whole pages.
pub async fn let_catch_up(server: &Server) {
    let is_over = || server.resident_size.bytes() as u64 > server.settings().maxmemory;
    if is_over() {
        // Buffers that grow leave free pages behind faster than a tick returns them.
        memory::return_free_pages();
    }
    while is_over() {
        tokio::time::sleep(TICK).await;
        if !CAN_GIVE_WAY.load(Relaxed) {
            return;
        }
    }
}

/// Has free pages returned before a checkpoint that would not fit otherwise. A checkpoint takes its
/// memory between two ticks, in one piece that no free pages can serve.
pub fn make_way_for_checkpoints(store: &Store) -> std::io::Result<()> {
    let resident_size = ResidentSize::open()?;
    store.announce_checkpoints(move |size_max| {
        if resident_size.bytes() > size_max {
            memory::return_free_pages();
        }
    });
    Ok(())
}

/// The process's memory at one tick, in bytes.
#[derive(Clone, Copy)]
struct Reading {
    maxmemory: usize,
    resident: usize,
    unused: Unused,
}

impl Reading {
    /// The resident size to aim for. The margin covers what can grow between two ticks.
    fn target(self) -> usize {
        self.maxmemory / 20 * 19
    }

    /// Whether holes keep the process over `maxmemory`. A repacking is then worth trying, however
    /// little the last one achieved.
    fn is_over_by_holes(self) -> bool {
        self.resident > self.maxmemory && self.unused.holes > self.maxmemory / 8
    }
}

#[derive(Default)]
pub struct Governor {
    /// The recent peak of all memory outside the hot tier. Checkpoints and flushes come in waves,
    /// and the tier must leave space for the next.
    overhead: usize,
    /// What the latest repacking could not close.
    lasting_holes: usize,
    repacking: Option<Repacking>,
}

impl Governor {
    pub fn tick(&mut self, server: &Server) {
        let maxmemory = server.settings().maxmemory as usize;
        let resident = server.resident_size.bytes();
        let mut reading = Reading { maxmemory, resident, unused: Unused::default() };
        if reading.resident > reading.target() {
            memory::return_free_pages();
            reading.resident = server.resident_size.bytes();
        }
        if reading.resident > maxmemory / 2 {
            reading.unused = Unused::read();
        }
        server.store.set_hot_limit(|usage| {
            CAN_GIVE_WAY.store(usage.clean_bytes > maxmemory / 16, Relaxed);
            self.hot_limit(reading, usage)
        });
        if self.repacking.is_none()
            && reading.resident > reading.target()
            && (self.closable_holes(reading) > 0 || reading.is_over_by_holes())
        {
            memory::bypass_thread_cache();
            self.repacking = Some(Repacking::default());
        }
        if let Some(repacking) = &mut self.repacking
            && server.store.repack_hot(repacking, TICK)
        {
            self.repacking = None;
            self.lasting_holes = Unused::read().holes;
        }
    }

    /// Rows that come and go always leave some holes, which are not worth a repacking.
    fn closable_holes(&self, reading: Reading) -> usize {
        let usual = reading.maxmemory / 32;
        reading.unused.holes.saturating_sub(self.lasting_holes.max(usual) + usual)
    }

    fn hot_limit(&mut self, reading: Reading, usage: HotUsage) -> usize {
        self.lasting_holes = self.lasting_holes.min(reading.unused.holes);
        let returnable = reading.unused.pages + self.closable_holes(reading);
        let outside = reading.resident.saturating_sub(usage.bytes + returnable);
        // Writes can take their memory faster than a repacking could free it.
        let overhead = outside + usage.write_reserve;
        self.overhead = overhead.max(self.overhead - self.overhead / 1024);
        let limit = reading.target().saturating_sub(self.overhead);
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

    /// The tier's size after two seconds in which dropping 60 MB of rows frees no page.
    fn tier_left(resident: usize) -> usize {
        let (mut governor, mut bytes) = (Governor::default(), 60 * MB);
        for _ in 0..100 {
            let unused = Unused { holes: 60 * MB - bytes, pages: 0 };
            let reading = Reading { maxmemory: 100 * MB, resident, unused };
            let usage = HotUsage { bytes, clean_bytes: bytes, write_reserve: 0 };
            bytes = bytes.min(governor.hot_limit(reading, usage));
        }
        bytes
    }

    #[test]
    fn only_passing_maxmemory_empties_the_tier() {
        assert_eq!(tier_left(94 * MB), 60 * MB);
        assert!((50 * MB..58 * MB).contains(&tier_left(97 * MB)));
        assert_eq!(tier_left(104 * MB), 0);
    }
}
