//! The process's memory, as the kernel and the allocator see it.

use std::ffi::CStr;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::ptr::null_mut;
use std::sync::OnceLock;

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

/// The allocator's statistics, as of the latest call of [`allocated_bytes`].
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

/// What [`return_free_pages`] would give back.
pub fn free_page_bytes() -> usize {
    // jemalloc refreshes its statistics only when its epoch is advanced.
    let _ = tikv_jemalloc_ctl::epoch::advance();
    let figures = AllocatorFigures::read();
    let metadata = tikv_jemalloc_ctl::stats::metadata::read().unwrap_or(0);
    figures.resident.saturating_sub(figures.active + metadata)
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

/// Decides whether the process uses huge pages. They make hot lookups faster, but memory is then
/// taken and freed a huge page at a time, which a small `maxmemory` cannot afford. Redis must do
/// without them because it forks.
pub fn choose_page_size(maxmemory: u64) {
    let size = std::fs::read_to_string("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size");
    let is_affordable = size.is_ok_and(|size| affords_huge_pages(maxmemory, &size));
    if let Err(error) = rustix::thread::disable_transparent_huge_pages(!is_affordable) {
        tracing::debug!("cannot choose the page size: {error}");
    }
}

/// Stops using huge pages, for a process that needs its memory more than their speed. The kernel
/// fills the holes in a huge page, which can waste a seventh of a full heap.
pub fn give_up_huge_pages() {
    if rustix::thread::transparent_huge_pages_are_disabled() == Ok(false) {
        choose_page_size(0);
    }
}

/// Whether `maxmemory` holds enough huge pages of `size` bytes. The size varies: it is 2 MB with 4
/// KB pages, but 512 MB with 64 KB pages, as on some ARM servers.
fn affords_huge_pages(maxmemory: u64, size: &str) -> bool {
    const HUGE_PAGES_MIN: u64 = 256;
    size.trim().parse().is_ok_and(|size: u64| maxmemory / HUGE_PAGES_MIN >= size)
}

pub fn return_free_pages() {
    // 4096 stands for every arena.
    tell_allocator(c"arena.4096.purge");
}

/// Returns the free pages that are the least likely to be used again: those of large blocks.
pub fn return_free_blocks() {
    // Their arena is the one after the usual arena.
    tell_allocator(c"arena.1.purge");
}

pub fn empty_thread_cache() {
    tell_allocator(c"thread.tcache.flush");
}

fn tell_allocator(control: &CStr) {
    // SAFETY: the name is a C string, and no value is read or written.
    unsafe { tikv_jemalloc_sys::mallctl(control.as_ptr(), null_mut(), null_mut(), null_mut(), 0) };
}

/// The mappings of the program and its libraries.
static CODE: OnceLock<Vec<Range<usize>>> = OnceLock::new();

/// Notes where the code lies, and releases it: a third of it only start-up has needed.
///
/// # Safety
/// No file that is mapped now may ever be unmapped, or its addresses could come to belong to other memory.
pub unsafe fn release_startup_code() -> std::io::Result<()> {
    let mappings = unchanged_file_mappings(&std::fs::read("/proc/self/smaps")?);
    CODE.get_or_init(|| mappings);
    release_code_pages();
    Ok(())
}

/// Unmaps the pages of code. Those still in use come back from the page cache, without any breakpoints
/// that a debugger has set since start-up.
pub fn release_code_pages() {
    for pages in CODE.get().into_iter().flatten() {
        // SAFETY: the pages equal their file and cannot be written, so they come back as they were.
        unsafe { libc::madvise(pages.start as *mut _, pages.len(), libc::MADV_DONTNEED) };
    }
}

/// The read-only file mappings whose pages all equal their file. A read-only mapping with private
/// pages, from relocation or from a debugger, is left out.
fn unchanged_file_mappings(smaps: &[u8]) -> Vec<Range<usize>> {
    let (mut unchanged, mut mapping) = (Vec::new(), None);
    let address = |hex| usize::from_str_radix(hex, 16).ok();
    let smaps = String::from_utf8_lossy(smaps);
    for line in smaps.lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["Anonymous:", size, _] => unchanged.extend(mapping.take().filter(|_| size == "0")),
            [range, "r--p" | "r-xp", _offset, _device, inode, ..] if inode != "0" => {
                let ends = range.split_once('-');
                mapping = ends.and_then(|(start, end)| Some(address(start)?..address(end)?));
            }
            _ => {}
        }
    }
    unchanged
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn larger_huge_pages_need_a_larger_budget() {
        assert!(affords_huge_pages(512 << 20, "2097152\n"));
        assert!(!affords_huge_pages(511 << 20, "2097152\n"));
        assert!(!affords_huge_pages(64 << 30, "536870912\n"));
        assert!(affords_huge_pages(128 << 30, "536870912\n"));
    }

    #[test]
    fn only_pages_that_equal_their_file_are_released() {
        let smaps = "\
            1000-3000 r-xp 00001000 fe:00 71 /opt/my programs/thermocline\nAnonymous: 0 kB\n\
            3000-4000 r--p 00003000 fe:00 71 /relocated\nRss: 4 kB\nAnonymous: 4 kB\n\
            4000-5000 rw-p 00004000 fe:00 71 /writable\nAnonymous: 0 kB\n\
            5000-6000 r-xp 00000000 00:00 0 [vdso]\nAnonymous: 0 kB\n\
            a000-c000 r--p 00000000 fe:00 72 /library\nRss: 8 kB\nAnonymous:   0 kB\n";
        assert_eq!(unchanged_file_mappings(smaps.as_bytes()), [0x1000..0x3000, 0xa000..0xc000]);
    }
}
