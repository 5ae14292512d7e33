//! Holds the whole process to `maxmemory`.
//!
//! Everything but the hot tier has a fixed share or a short life. The hot tier gets what they leave
//! of the resident size that the kernel reports, so no estimate can drift from the truth.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::server::Server;

pub const TICK: Duration = Duration::from_millis(20);

/// Whether the hot tier has clean rows worth evicting.
static CAN_GIVE_WAY: AtomicBool = AtomicBool::new(false);

/// Waits while the process is over `maxmemory` and the governor can still do something about that.
/// Clients can take memory faster than it frees whole pages.
pub async fn let_governor_catch_up(server: &Server) {
    while server.resident_size.bytes() as u64 > server.settings().maxmemory {
        tokio::time::sleep(TICK).await;
        if !CAN_GIVE_WAY.load(Relaxed) {
            return;
        }
    }
}

pub struct ResidentSize(File);

impl ResidentSize {
    pub fn open() -> std::io::Result<Self> {
        File::open("/proc/self/statm").map(Self)
    }

    pub fn bytes(&self) -> usize {
        let mut line = [0; 128];
        let len = self.0.read_at(&mut line, 0).unwrap_or(0);
        let pages = str::from_utf8(&line[..len]).ok().and_then(|line| line.split(' ').nth(1));
        pages.and_then(|pages| pages.parse().ok()).unwrap_or(0) * rustix::param::page_size()
    }
}

/// The bytes that are allocated, by Rust and RocksDB alike.
pub fn allocated_bytes() -> usize {
    use tikv_jemalloc_ctl::{epoch, stats};
    epoch::advance().and_then(|_| stats::allocated::read()).unwrap_or(0)
}

/// As of the latest [`allocated_bytes`].
pub struct AllocatorFigures {
    /// The pages that hold any allocation.
    pub active: usize,
    pub resident: usize,
}

impl AllocatorFigures {
    pub fn read() -> Self {
        use tikv_jemalloc_ctl::stats::{active, resident};
        Self { active: active::read().unwrap_or(0), resident: resident::read().unwrap_or(0) }
    }
}

/// A size as Redis prints it, such as `1.50M`.
pub fn for_people(bytes: usize) -> String {
    match bytes.max(1).ilog(1024) as usize {
        0 => format!("{bytes}B"),
        power => {
            let unit = ['K', 'M', 'G', 'T', 'P', 'E'][power - 1];
            format!("{:.2}{unit}", bytes as f64 / 1024f64.powi(power as i32))
        }
    }
}

/// Huge pages make hot lookups faster, but memory then comes and goes 2 MB at a time, which a small
/// budget cannot afford. Redis must do without them because it forks.
pub fn choose_page_size(maxmemory: u64) {
    const HUGE_PAGES_FROM: u64 = 512 << 20;
    if let Err(error) = rustix::thread::disable_transparent_huge_pages(maxmemory < HUGE_PAGES_FROM)
    {
        tracing::debug!("cannot choose the page size: {error}");
    }
}

pub fn return_free_pages() {
    use std::ptr::null_mut;
    // 4096 stands for every arena.
    let name = c"arena.4096.purge";
    // SAFETY: the name is a C string, and this control neither reads nor writes a value.
    unsafe { tikv_jemalloc_sys::mallctl(name.as_ptr(), null_mut(), null_mut(), null_mut(), 0) };
}

#[derive(Default)]
pub struct Governor {
    /// The recent peak of all memory outside the hot tier. Cuts and flushes come in waves, and the
    /// tier must leave room for the next.
    overhead: usize,
}

impl Governor {
    pub fn tick(&mut self, server: &Server) {
        // The margin covers what can grow between two ticks.
        let target = server.settings().maxmemory as usize / 20 * 19;
        let mut resident = server.resident_size.bytes();
        if resident > target {
            return_free_pages();
            resident = server.resident_size.bytes();
        }
        server.store.set_hot_limit(|hot_bytes, dirty_bytes| {
            let can_give_way = hot_bytes.saturating_sub(dirty_bytes) > target / 16;
            CAN_GIVE_WAY.store(can_give_way, Relaxed);
            let decayed = self.overhead - self.overhead / 256;
            // The next cut will copy the dirty rows, faster than eviction could free whole pages.
            self.overhead = decayed.max(resident.saturating_sub(hot_bytes) + dirty_bytes);
            target.saturating_sub(self.overhead)
        });
    }
}
