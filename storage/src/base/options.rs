//! What the owner of a store may tune.

use std::time::Duration;

use crate::base::units::{KB, MB};

/// When the journal is forced to the disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fsync {
    /// Before every reply.
    Always,
    EverySecond,
    /// Only at a checkpoint.
    Never,
}

/// The largest collection that stays packed in its key's row.
#[derive(Clone, Copy, Debug)]
pub struct PackedLimit {
    pub entries: usize,
    /// Bytes in one field, value or member.
    pub element_size: usize,
}

/// Which keys the evictor takes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ranking {
    LastUse,
    LastWrite,
    Frequency,
    Deadline,
    Chance,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Eviction {
    pub ranking: Ranking,
    /// Only keys that have a deadline may be evicted.
    pub needs_deadline: bool,
}

/// Everything that may change while the store is open. No stored byte depends on these values.
#[derive(Clone, Debug)]
pub struct Options {
    /// Bytes for the whole process.
    pub memory: usize,
    /// Bytes for the journal and the cold tier.
    pub disk_max: Option<u64>,
    /// How keys are evicted when the disk is full. If `None`, growing writes are refused instead.
    pub eviction: Option<Eviction>,
    pub fsync: Fsync,
    /// Whether the working set is saved, and preloaded after a start or a promotion.
    pub starts_warm: bool,
    pub estimates_hit_rates: bool,
    pub packed_hash: PackedLimit,
    pub packed_sorted_set: PackedLimit,
    pub packed_set: PackedLimit,
    pub packed_integer_set_entries: usize,
    /// The most entries in a packed list, if not negative. A packed list is never larger than a
    /// leaf.
    pub packed_list_size: i64,
    /// The most entries and bytes in a stream block, which an approximate trim removes whole. Zero
    /// means no limit.
    pub stream_block_entries: u64,
    pub stream_block_size: u64,
    /// What a new stream remembers of idempotent producers.
    pub producer_limits: thermocline_proto::rdb::ProducerLimits,
    pub sparse_hyperloglog_size: usize,
    /// Bytes in a leaf of a ranked index. An inner node holds twice as many.
    pub node_size: usize,
    pub string_inline_size: usize,
    pub string_chunk_size: usize,
    /// Dirty bytes that start a checkpoint; derived from `memory` if `None`.
    pub dirty_size: Option<usize>,
    /// Rows that a command may touch under the execution lock.
    pub inline_work: usize,
    /// Bytes of the replication stream that are kept for replicas to resume from.
    pub backlog_size: u64,
    /// How long a primary keeps up its stream without a replica; for ever if `None`.
    pub backlog_lifetime: Option<Duration>,
    /// Whether the journal is kept whole and timed, for an archive. Only its value at opening counts.
    pub is_archived: bool,
    /// The most bytes of journal that wait for the archive.
    pub archive_journal_size: u64,
    /// Whether a transaction's changes should list each write's keyspace event.
    pub notes_writes: bool,
    /// Whether they should also list the keys that were looked up and absent.
    pub notes_misses: bool,
    /// Whether they should also list the hash fields that each event concerns.
    pub notes_fields: bool,
}

impl Default for Options {
    fn default() -> Self {
        let packed = PackedLimit { entries: 128, element_size: 64 };
        Self {
            memory: 256 * MB,
            disk_max: None,
            eviction: None,
            fsync: Fsync::Always,
            starts_warm: true,
            estimates_hit_rates: true,
            packed_hash: packed,
            packed_sorted_set: packed,
            packed_set: packed,
            packed_integer_set_entries: 512,
            packed_list_size: -2,
            stream_block_entries: 100,
            stream_block_size: 4096,
            producer_limits: Default::default(),
            sparse_hyperloglog_size: 3000,
            node_size: 1024,
            string_inline_size: 32 * KB,
            string_chunk_size: 8 * KB,
            dirty_size: None,
            inline_work: 8192,
            backlog_size: 64 << 20,
            backlog_lifetime: None,
            is_archived: false,
            archive_journal_size: 1 << 30,
            notes_writes: false,
            notes_misses: false,
            notes_fields: false,
        }
    }
}

impl Options {
    /// Whether the evictor needs to know when keys were used.
    pub(crate) fn tracks_uses(&self) -> bool {
        let ranking = self.eviction.map(|eviction| eviction.ranking);
        matches!(ranking, Some(Ranking::LastUse | Ranking::LastWrite | Ranking::Frequency))
    }

    /// How many edits at unrelated places in a tree fit in a long command's workspace, if each
    /// rewrites four nodes.
    pub(crate) fn scattered_edits_max(&self) -> usize {
        (self.budget().workspace / self.node_size / 4).max(8)
    }

    /// The bytes that a long command may hold in memory.
    pub fn workspace_len(&self) -> usize {
        self.budget().workspace
    }
}
