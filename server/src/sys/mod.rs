//! Thin wrappers around the allocator and the operating system.

pub mod descriptors;
pub mod endpoints;
pub mod key_map;
#[expect(unsafe_code, reason = "controls jemalloc, and releases pages with `madvise`")]
pub mod memory;
#[expect(unsafe_code, reason = "calls libc")]
pub mod process;
pub mod run_file;
