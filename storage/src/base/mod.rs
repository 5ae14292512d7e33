//! What every other layer builds on. Nothing here knows a tier or a transaction.

pub mod alarm;
pub mod budget;
pub mod descriptors;
pub mod directory;
pub mod disk;
pub mod disk_key;
pub mod error;
pub mod header;
pub mod kind;
pub mod options;
pub mod progress;
#[expect(unsafe_code, reason = "it calls libc, and stands in for some of its functions")]
pub mod quota;
pub mod row;
pub mod sample;
pub mod units;
mod value;
pub mod watermark;
