//! Keeps the drafts of checkpoints and staged loads in the page cache.
//!
//! RocksDB takes a file that is written outside it for one that nobody will read soon, and its C
//! interface cannot say otherwise. So it would have the kernel drop each draft's pages, and the latest
//! rows would come back from the disk. The linker prefers this `posix_fadvise` to the C library's.

use libc::{POSIX_FADV_DONTNEED, SYNC_FILE_RANGE_WRITE, c_int, off_t};

#[unsafe(no_mangle)]
extern "C" fn posix_fadvise(file: c_int, offset: off_t, len: off_t, advice: c_int) -> c_int {
    if advice != POSIX_FADV_DONTNEED {
        // SAFETY: it takes no pointer.
        return unsafe { libc::posix_fadvise64(file, offset, len, advice) };
    }
    // The advice also starts to write the pages, which shortens the final sync. That reports any error.
    // SAFETY: it takes no pointer.
    unsafe { libc::sync_file_range(file, offset, len, SYNC_FILE_RANGE_WRITE) };
    0
}
