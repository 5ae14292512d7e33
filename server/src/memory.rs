//! The process's memory, as the kernel and the allocator see it.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::ptr::null_mut;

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

/// Resident bytes that the allocator has free.
#[derive(Clone, Copy, Default)]
pub struct Unused {
    /// In pages that also hold an allocation.
    pub holes: usize,
    /// What [`return_free_pages`] would give back.
    pub pages: usize,
}

impl Unused {
    pub fn read() -> Self {
        let (allocated, figures) = (allocated_bytes(), AllocatorFigures::read());
        let needed = figures.active + tikv_jemalloc_ctl::stats::metadata::read().unwrap_or(0);
        Self {
            holes: figures.active.saturating_sub(allocated),
            pages: figures.resident.saturating_sub(needed),
        }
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
    // 4096 stands for every arena.
    let name = c"arena.4096.purge";
    // SAFETY: the name is a C string, and this control neither reads nor writes a value.
    unsafe { tikv_jemalloc_sys::mallctl(name.as_ptr(), null_mut(), null_mut(), null_mut(), 0) };
}

/// From now on this thread's allocations fill the oldest pages, rather than what it has just freed.
pub fn bypass_thread_cache() {
    // SAFETY: the name ends in a zero byte, and this control takes a `bool`.
    let _ = unsafe { tikv_jemalloc_ctl::raw::write(b"thread.tcache.enabled\0", false) };
}
