//! Thermocline's data: the types, the hot tier, the journal and the cold tier.
//!
//! The cold tier is the whole database as of one journal position, and the journal holds every
//! write since. This crate knows nothing of clients or `tokio`. It knows RESP only as the encoding
//! of the replication stream, which is saved with the data.
//!
//! The modules are layers: each imports only those that are declared after it.

// Verifying or salvaging a directory that no server is using.
mod check;
// Opening, recovering, backing up, restoring and closing.
mod lifecycle;
// The background threads.
mod jobs;
// Drawing a pipeline's rows into the processor's cache.
mod cpu_cache;
// The data types, a folder each.
pub mod types;
// The counted B+tree from which collections are built.
mod btree;
// Transactions, keys and the execution lock.
mod engine;
// The stream of commands for replicas.
mod replication;
// RocksDB.
mod cold;
// The rows in memory.
mod hot;
// Dictionaries, and the rows that both tiers compress with them.
mod compression;
// The log of effects.
mod journal;
// Rows, errors, options and the data directory.
mod base;

#[cfg(test)]
mod testing;

pub use base::descriptors::reserved_descriptors;
pub use base::directory::{DATA_FOLDER, FORMAT_VERSION, locate_data, sync_directory};
pub use base::disk::{Disk, Limit, SCRATCH_BYTES, Space};
pub use base::error::{Failure, Result, Stop};
pub use base::kind::Kind;
pub use base::options::{Eviction, Fsync, Options, PackedLimit, Ranking};
pub use base::progress::Progress;
pub use base::row::Slice;
pub use base::sample::sample;
pub use base::units::{Micros, Millis, Position, clock, fine_clock};
pub use btree::{Direction, End};
pub use check::salvage::{Salvaged, salvage};
pub use check::{Findings, check};
pub use cpu_cache::{WARMED_MAX, warm};
pub use engine::average_ttl::AverageTtls;
pub use engine::changes::{Cause, Change, Changes, Event, Write};
pub use engine::entry::Entry;
pub use engine::external::{Element, MemoryTurn};
pub use engine::loading::Misses;
pub use engine::lock::Locked;
pub use engine::memory::HotUsage;
pub use engine::pattern::KeyPattern;
pub use engine::random_key::random_key;
pub use engine::session::{Intent, Lookups, QueuePosition, Session};
pub use engine::shared::{Glance, Shared};
pub use engine::slot_table::KeyCounts;
pub use engine::sorter::{Sorted, Sorter, scratch_space};
pub use engine::state::Counters;
pub use engine::store::{Stats, Store};
pub use engine::txn::Txn;
pub use engine::txn::events::Events;
pub use engine::txn::inspection::KeyUse;
pub use engine::txn::locked::LockedTxn;
pub use engine::txn::propagation::{CommandBatch, Propagation};
pub use engine::txn::snapshot::{Cargo, Snapshot};
pub use engine::txn::staging::{Staged, Staging};
pub use engine::txn::view::{Reads, View};
pub use engine::working_set::{ListDraft, ListOf, WarmStart, list_interval};
pub use engine::{driver, keyspace, libraries, slots};
pub use hot::{CURVE_FACTORS, PerFactor};
pub use jobs::evictor::Evictor;
pub use jobs::expirer::expire_due;
pub use journal::{Journal, Tail, TailEnd};
pub use lifecycle::Storage;
pub use lifecycle::archiving::{BaseCopy, Moment};
pub use lifecycle::restore::{NewDirectory, Restoration};
pub use replication::{History, LogReader, ReplicationId, ReplicationLog, RoleChange};
pub use types::data_type::Guess;
pub use types::digest::Digest;
pub use types::rdb::TransferError;
