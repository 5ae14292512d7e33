//! Thin wrappers around the allocator and the operating system.

pub mod endpoints;
pub mod key_map;
#[expect(unsafe_code, reason = "controls jemalloc, and releases pages with `madvise`")]
pub mod memory;
