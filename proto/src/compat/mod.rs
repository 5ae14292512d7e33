//! Algorithms whose results clients can see, and which must therefore match Redis's bit for bit.

pub mod geohash;
pub mod glob;
pub mod hyperloglog;
pub mod number;
pub mod slot;
