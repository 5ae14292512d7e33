//! Algorithms whose results clients can see, and which must therefore match Redis's bit for bit.

pub mod bits;
pub mod bloom;
pub mod geohash;
pub mod glob;
pub mod hyperloglog;
mod murmur;
pub mod number;
pub mod slot;
mod slot_set;
