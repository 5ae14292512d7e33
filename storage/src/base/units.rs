//! The units of size, time and journal position.

use std::time::SystemTime;

pub(crate) const KB: usize = 1024;
pub(crate) const MB: usize = 1024 * KB;

/// Milliseconds since 1970.
pub type Millis = u64;

/// Microseconds since 1970.
pub type Micros = u64;

/// The number of record bytes journaled since the directory was created.
pub type Position = u64;

pub fn clock() -> Millis {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as Millis
}

pub fn fine_clock() -> Micros {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as Micros
}
