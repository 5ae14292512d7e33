//! Thermocline's data: the types, the hot tier, the journal and the cold tier.
//!
//! ```text
//! types ─▶ entry, tree ─▶ txn ─▶ state ─▶ hot (dirty) ─▶ journal
//!                                            └─ at the next cut ─▶ cold
//! ```
//!
//! The cold tier is the whole database as of one journal position, and the journal holds every
//! write since. This crate knows nothing of RESP, clients or `tokio`.

mod alarm;
mod average_ttl;
mod backup;
mod catalog;
mod changes;
mod check;
mod claims;
mod cold;
mod cut;
mod descriptors;
mod digest;
mod directory;
mod disk;
mod entry;
mod error;
mod eviction;
mod expiry;
mod feed;
mod hot;
mod journal;
mod keyspace;
mod libraries;
mod lock;
mod options;
mod pattern;
mod progress;
mod quota;
mod recovery;
mod row;
mod sample;
mod session;
mod sizing;
mod sorter;
mod state;
mod store;
mod sweeper;
#[cfg(test)]
mod testing;
mod tidier;
mod transfer;
mod tree;
mod txn;
pub mod types;
mod uses;
mod warm;
mod watermark;

pub use average_ttl::AverageTtls;
pub use changes::{Cause, Change, Changes, Write};
pub use check::{Findings, check};
pub use descriptors::reserved_descriptors;
pub use digest::Digest;
pub use directory::{DATA_FOLDER, locate_data, sync_directory};
pub use disk::{Disk, Limit, Room, SCRATCH_BYTES};
pub use entry::{Entry, Kind};
pub use error::{Failure, Result, Stop};
pub use eviction::Hand;
pub use feed::{Batch, Feed, FeedReader, History, ReplicationId, Turn};
pub use hot::Repacking;
pub use journal::{Journal, Position};
pub use keyspace::KeyCounts;
pub use lock::{Locked, clock};
pub use options::{Eviction, Fsync, Options, PackedLimit, Ranking};
pub use pattern::KeyPattern;
pub use progress::Progress;
pub use row::{Millis, Slice};
pub use sample::sample;
pub use session::{Intent, Lookups, Misses, Rank, Session};
pub use sizing::HotUsage;
pub use sorter::{Sorted, Sorter, scratch_room};
pub use state::Counters;
pub use store::{Stats, Store};
pub use transfer::TransferError;
pub use tree::{Direction, End};
pub use txn::{Snapshot, Staged, Staging, Txn};
pub use warm::{Guess, WARMED_MAX};
