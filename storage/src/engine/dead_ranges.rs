//! Notes where clients' scans pass over deleted rows, so that the sweeper can compact them away.
//!
//! A deleted row costs every scan that crosses it until it is compacted, which RocksDB may put off
//! for long. A range is compacted once scans have lost about as much time in it as that takes.

use parking_lot::Mutex;

use crate::base::row::{RowKey, U48_LEN};
use crate::base::units::MB;
use crate::cold::ColdTier;

/// A page counts only if it has passed this many deleted rows for each live one, plus one.
const DELETED_PER_LIVE_MIN: u64 = 4;

/// Passing a deleted row takes about as long as compacting this many bytes.
const BYTES_PER_DELETED_ROW: u64 = 64;

/// What the checkpoint and the flush before a compaction cost, in the same bytes.
const FIXED_COST: u64 = MB as u64;

/// The ranges that are remembered. A new one replaces the one that has cost least.
const RANGES_MAX: usize = 64;

/// A row key starts with its table, and its keyspace or collection.
const OWNER_LEN: usize = 1 + U48_LEN;

#[derive(Default)]
pub(crate) struct DeadRanges(Mutex<Vec<DeadRange>>);

/// At most one for each keyspace or collection.
#[derive(Clone)]
struct DeadRange {
    prefix: RowKey,
    /// The deleted rows that scans have passed there, in all.
    passed: u64,
}

/// The longest prefix of two row keys that ends within their positions.
fn shared_prefix(a: &RowKey, b: &RowKey) -> RowKey {
    let pairs = a.iter().zip(b.iter()).take(OWNER_LEN + U48_LEN);
    RowKey::from_parts(&[&a[..pairs.take_while(|(a, b)| a == b).count()]])
}

impl DeadRanges {
    /// Notes a page from `start` to `end`. Returns whether a compaction may now be worthwhile.
    pub fn note(&self, start: &RowKey, end: &RowKey, live: u64, deleted: u64) -> bool {
        if deleted < DELETED_PER_LIVE_MIN * (live + 1) {
            return false;
        }
        let mut range = DeadRange { prefix: shared_prefix(start, end), passed: deleted };
        let mut ranges = self.0.lock();
        let owner = range.prefix.get(..OWNER_LEN);
        if let Some(index) = ranges.iter().position(|it| it.prefix.get(..OWNER_LEN) == owner) {
            let known = ranges.swap_remove(index);
            range.prefix = shared_prefix(&range.prefix, &known.prefix);
            range.passed += known.passed;
        } else if ranges.len() == RANGES_MAX {
            ranges.sort_unstable_by_key(|range| range.passed);
            ranges.swap_remove(0);
        }
        let is_costly = range.passed * BYTES_PER_DELETED_ROW >= FIXED_COST;
        ranges.push(range);
        is_costly
    }

    /// The prefixes of the ranges that are worth compacting.
    pub fn costly(&self, cold: &ColdTier) -> Vec<RowKey> {
        let ranges = self.0.lock().clone();
        let is_costly = |range: &DeadRange| {
            let lost = range.passed * BYTES_PER_DELETED_ROW;
            lost >= FIXED_COST && lost >= cold.bytes_under(&range.prefix)
        };
        ranges.into_iter().filter(is_costly).map(|range| range.prefix).collect()
    }

    /// Forgets what has been noted under `prefix`, now that it is compacted.
    pub fn forget(&self, prefix: &RowKey) {
        self.0.lock().retain(|range| !range.prefix.starts_with(prefix));
    }
}
