//! RocksDB's options, and how they follow the budget and the size of the data.

use std::ops::RangeInclusive;
use std::sync::atomic::Ordering::Relaxed;

use rocksdb::{BlockBasedOptions, Cache, DBCompressionType, MergeOperands};

use super::blobs::Collecting;
use super::pacing::{DEBT_MAX, flushes_max};
use super::{ColdTier, LAST_LEVEL};
use crate::base::budget::Budget;
use crate::base::error::Failure;
use crate::base::row::Table;
use crate::base::units::{KB, MB};
use crate::cold::usage::Usage;

/// A filter with fewer bits for each row lets more lookups of absent rows through: 1% at the most
/// bits, and 6% at the fewest.
const FILTER_BITS: RangeInclusive<u64> = 6..=10;

/// The most bytes that are kept in whole filters and indexes. They stay whole until their files
/// are rewritten, also if `maxmemory` is lowered meanwhile.
const WHOLE_BYTES_MAX: u64 = 64 * MB as u64;

/// Table files whose blocks shrink to a half are about this many times the size of their indexes.
const BYTES_PER_INDEX_BYTE: u64 = 64;

const BLOCK_BYTES: u64 = 2560;

/// A full cache is rewritten all the time, at a cost for each block. So there a block holds this many
/// rows, up to a size.
const CACHE_BLOCK_ROWS: u64 = 8;
const CACHE_BLOCK_BYTES_MAX: u64 = 8 * KB as u64;

/// What the block cache gets for the data blocks that [come along](super::caching).
const DATA_CACHE_BYTES: usize = 2 * MB;

/// The size of a table file while the data is small.
pub(super) const FILE_BYTES_MIN: u64 = 32 * MB as u64;

/// Beyond this many table files, new ones get larger, so that all can stay open.
const FILES_WANTED: u64 = 1024;

/// A table is tiered from this many times the size of the memtables.
const TIERED_FROM_MEMTABLES: u64 = 8;

/// The files in a tiered table's level 0 at which they are compacted into the level below. Each slows reads, so
/// only a table of [`LARGE_FROM_MEMTABLES`] times the memtables has the most.
const TIERED_FILES_DUE: RangeInclusive<u64> = 12..=14;
const LARGE_FROM_MEMTABLES: u64 = 48;

/// The ratios of raw to stored bytes at which compressing is wasted. RocksDB reports a lower one for
/// files that it has not looked at yet.
const INCOMPRESSIBLE: RangeInclusive<f64> = 0.9..=1.05;

/// How large all the data is.
#[derive(Clone, Copy, Default)]
struct Size {
    /// The bytes of the table files.
    bytes: u64,
    /// The rows of the tables that have filters.
    rows: u64,
}

/// What the options of one table follow.
#[derive(Clone, Copy, Default)]
struct Shape {
    bytes: u64,
    rows: u64,
    /// LZ4 has gained next to nothing in the last level.
    is_incompressible: bool,
}

/// A table's options as they were last set.
#[derive(Default)]
pub(super) struct Tuning {
    options: String,
    pub collecting: Collecting,
}

/// The form of the filters and indexes of new files.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Lookups {
    filter_bits: u64,
    has_whole_filters: bool,
    has_whole_indexes: bool,
}

impl Lookups {
    /// A whole filter or index answers faster than a partitioned one, but a lookup that misses it in
    /// the cache must read all of it. So they are whole only while every file's would fit. Filters
    /// matter more, since a lookup asks several, so they first give up bits.
    fn of(budget: Budget, size: Size) -> Self {
        let room = (budget.block_cache as u64 / 4 * 3).min(WHOLE_BYTES_MAX);
        let fitting_bits = 8 * room / size.rows.max(1);
        let has_whole_filters = fitting_bits >= *FILTER_BITS.start();
        let most_bits = *FILTER_BITS.end();
        Self {
            filter_bits: if has_whole_filters { fitting_bits.min(most_bits) } else { most_bits },
            has_whole_filters,
            has_whole_indexes: size.lookup_bytes() <= room,
        }
    }
}

impl Size {
    /// What all filters and indexes take at most.
    fn lookup_bytes(self) -> u64 {
        self.rows * FILTER_BITS.end() / 8 + self.bytes / BYTES_PER_INDEX_BYTE
    }
}

/// The files that level 0 gathers, if a table of `bytes` is so large that those should hold many flushes, and be
/// [merged](super::merging) meanwhile. That takes spare disk.
pub(super) fn tiered_files(table: Table, budget: Budget, bytes: u64) -> Option<u64> {
    let memtables = budget.memtables as u64;
    let is_tiered = table.is_cached()
        && bytes >= TIERED_FROM_MEMTABLES * memtables
        && !budget.is_disk_tight
        && flushes_max(budget) >= 3 * TIERED_FILES_DUE.start();
    let is_large = bytes >= LARGE_FROM_MEMTABLES * memtables;
    is_tiered.then_some(*if is_large { TIERED_FILES_DUE.end() } else { TIERED_FILES_DUE.start() })
}

/// The size of a new table file, for `table_bytes` of data. As a power of two it seldom changes.
pub(super) fn file_bytes(budget: Budget, table_bytes: u64) -> u64 {
    let wanted = (table_bytes / FILES_WANTED).min(budget.table_file_max);
    (1 << wanted.max(FILE_BYTES_MIN).ilog2()).min(budget.disk_unit)
}

impl ColdTier {
    /// Adjusts RocksDB's options to the budget and the size of the data. This may write to the
    /// disk.
    pub fn tune(&self, budget: Budget) -> Result<(), Failure> {
        let size = self.size(0);
        self.memtables.set_buffer_size(budget.memtables);
        self.set_pace(budget);
        self.compaction_threads.lock().set_disk_tight(budget.is_disk_tight);
        self.fit_block_cache(budget, size);
        for (table, tuning) in Table::ALL.into_iter().zip(&mut *self.tunings.lock()) {
            let mut options = table_options(table, self.shape(table), budget, size);
            if table.is_cached() {
                options += "; ";
                options += &tuning.collecting.options(self.blobs(table), budget);
            }
            if tuning.options != options {
                let pairs = Vec::from_iter(options.split("; ").filter_map(|it| it.split_once('=')));
                self.db.set_options_cf(self.family(table), &pairs)?;
                tuning.options = options;
            }
        }
        Ok(())
    }

    /// How to write files for `table` that add `rows` keys in all.
    pub fn table_options(
        &self,
        table: Table,
        rows: u64,
        budget: Budget,
    ) -> Result<rocksdb::Options, Failure> {
        let mut options = family_options(&self.block_cache.lock(), budget)?;
        let own = table_options(table, Shape::default(), budget, self.size(rows));
        Ok(options.get_options_from_string(own)?)
    }

    fn shape(&self, table: Table) -> Shape {
        let name = format!("rocksdb.compression-ratio-at-level{LAST_LEVEL}");
        let ratio = self.db.property_value_cf(self.family(table), name.as_str()).ok().flatten();
        let ratio = ratio.and_then(|text| text.parse::<f64>().ok());
        let is_incompressible = ratio.is_some_and(|ratio| INCOMPRESSIBLE.contains(&ratio));
        Shape { bytes: self.table_bytes(table), rows: self.estimate_rows(table), is_incompressible }
    }

    fn size(&self, more_rows: u64) -> Size {
        let filtered = Table::ALL.into_iter().filter(|table| table.is_cached());
        let rows: u64 = filtered.map(|table| self.estimate_rows(table)).sum();
        Size { bytes: self.all_table_bytes(), rows: rows + more_rows }
    }

    /// Sizes the block cache. The hot tier keeps the rows that matter, so the cache needs little
    /// more than the indexes and filters of existing files and of those that a compaction is
    /// writing.
    fn fit_block_cache(&self, budget: Budget, size: Size) {
        let needed = size.lookup_bytes() as usize;
        let capacity = (needed + needed / 4 + DATA_CACHE_BYTES).min(budget.block_cache);
        let mut cache = self.block_cache.lock();
        cache.set_capacity(capacity);
        self.caching.is_cache_full.store(cache.get_usage() > capacity - capacity / 8, Relaxed);
    }
}

pub(super) fn family_options(
    block_cache: &Cache,
    budget: Budget,
) -> Result<rocksdb::Options, Failure> {
    let mut table = BlockBasedOptions::default();
    table.set_block_cache(block_cache);
    // Indexes and filters grow with the data, so they live in the cache.
    table.set_cache_index_and_filter_blocks(true);
    table.set_pin_top_level_index_and_filter(true);
    // Preallocation is off, since btrfs never gives back the part that a file did not use. A
    // deleted file's blocks leave the cache at once, or it would seem full to the reads that follow.
    let mut options = rocksdb::Options::default()
        .get_options_from_string("db_host_id=;allow_fallocate=false;uncache_aggressiveness=300")?;
    options.set_bottommost_compression_type(DBCompressionType::Lz4);
    options.set_block_based_table_factory(&table);
    options.set_soft_pending_compaction_bytes_limit(DEBT_MAX as usize);
    options.set_hard_pending_compaction_bytes_limit(DEBT_MAX as usize);
    // Every new key is first looked for, and a filter spares the walk through the memtable.
    options.set_memtable_whole_key_filtering(true);
    options.set_memtable_prefix_bloom_ratio(0.02);
    // Each column family allocates an arena block at once, so blocks must be small compared with
    // the smallest memtable budget.
    options.set_arena_block_size(32 * KB);
    options.set_max_write_buffer_number(3);
    options.set_compaction_readahead_size(256 * KB);
    options.set_writable_file_max_buffer_size(256 * KB as u64);
    options.set_merge_operator_associative(
        "usage",
        |_: &[u8], old: Option<&[u8]>, new: &MergeOperands| {
            Some(Usage::merge(old.into_iter().chain(new)))
        },
    );
    // Most keys start with a hash, so the keys in an index block are evenly spread, which lets
    // RocksDB search them by interpolation.
    let mut options = options.get_options_from_string(
        "block_based_table_factory={index_block_search_type=kAuto;uniform_cv_threshold=1.0}",
    )?;
    Ok(options.get_options_from_string(table_options(
        Table::Elements,
        Shape::default(),
        budget,
        Size::default(),
    ))?)
}

/// The options of a table that follow the budget and the size of the data. A compaction
/// needs room for its output before it frees its input, so on a small disk they keep each within the
/// reserve. A space follows each semicolon that is not within an option.
fn table_options(table: Table, shape: Shape, budget: Budget, size: Size) -> String {
    let Shape { bytes, rows, is_incompressible } = shape;
    let (memtable, unit) = (budget.memtables as u64, budget.disk_unit);
    let file = file_bytes(budget, size.bytes);
    let compaction = (25 * file).min(5 * unit);
    let flushes_max = flushes_max(budget);
    // Each compaction of level 0 rewrites the first level, so with small memtables more files
    // gather in level 0 first. A tiered table gathers so much there that it needs no level in
    // between until it is very large.
    let (first_level, files_due) = if let Some(due) = tiered_files(table, budget, bytes) {
        let whole = (bytes + bytes / 2).next_power_of_two();
        (whole.min(192 * memtable).min(8 * unit), due)
    } else if budget.is_full_cache() && table == Table::Uses {
        // Its flushes are tiny, and would rewrite the whole table unless it had levels to match.
        ((bytes / 16).next_power_of_two().max(64 * KB as u64).min(4 * unit), 7)
    } else if budget.is_full_cache() {
        // Each of the evictor's compactions empties level 0, and few others should come between them.
        ((8 * memtable).max(64 * MB as u64).min(7 * unit), 8)
    } else {
        let files_due = (128 * MB as u64 / memtable.max(1)).min(flushes_max / 2).clamp(4, 8);
        ((8 * memtable).max(64 * MB as u64).min(3 * unit), files_due)
    };
    // The evictor's compactions keep the last level but one near a fifth of the last, so in a full
    // cache few others rewrite the last.
    let multiplier = if budget.is_full_cache() { 5 } else { 10 };
    // Level 0 and the first level are soon rewritten, so they are usually not compressed. But near
    // the disk limit their raw size would cause needless refusals or evictions.
    let compression = |is_on| if is_on { "kLZ4Compression" } else { "kNoCompression" };
    // A full cache is rewritten all the time, so only its last level keeps trying in vain, and hastily.
    let is_futile = budget.is_full_cache() && is_incompressible;
    let upper = compression(budget.is_disk_tight && !is_futile);
    let middle = compression(!is_futile);
    let acceleration = if is_futile { 24 } else { 1 };
    // A block is kept compressed only if it shrinks to this many bytes in 1,024. Most rows of keys
    // are tiny or compressed already, and a small gain is not worth slowing every read.
    let shrunk = if table == Table::Keys && !budget.is_disk_tight { 720 } else { 896 };
    let block = if budget.is_full_cache() {
        let wanted = (CACHE_BLOCK_ROWS * bytes / rows.max(1)).next_power_of_two();
        wanted.clamp(BLOCK_BYTES, CACHE_BLOCK_BYTES_MAX)
    } else {
        BLOCK_BYTES
    };
    let lookups = Lookups::of(budget, size);
    let index = if lookups.has_whole_indexes { "kBinarySearch" } else { "kTwoLevelIndexSearch" };
    // The other tables are scanned, and hardly ever asked for one row.
    let (filter, is_partitioned) = if table.is_cached() {
        (format!("bloomfilter:{}", lookups.filter_bits), !lookups.has_whole_filters)
    } else {
        ("nullptr".to_owned(), false)
    };
    format!(
        "compression_per_level={upper}:{upper}:{middle}; \
         compression_opts={{level=-{acceleration};max_compressed_bytes_per_kb={shrunk}}}; \
         write_buffer_size={memtable}; max_bytes_for_level_base={first_level}; \
         max_bytes_for_level_multiplier={multiplier}; \
         target_file_size_base={file}; max_compaction_bytes={compaction}; \
         level0_file_num_compaction_trigger={files_due}; \
         level0_slowdown_writes_trigger={flushes_max}; level0_stop_writes_trigger={flushes_max}; \
         block_based_table_factory={{block_size={block};index_type={index};\
         filter_policy={filter};partition_filters={is_partitioned}}}"
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::options::Options;

    #[test]
    fn table_files_grow_with_the_data_as_far_as_memory_allows() {
        let megabytes = |memory: usize, gigabytes: u64| {
            let budget = Options { memory: memory * MB, ..Options::default() }.budget();
            file_bytes(budget, gigabytes << 30) >> 20
        };
        assert_eq!([0, 32, 128, 1024].map(|data| megabytes(4096, data)), [32, 32, 128, 1024]);
        assert_eq!([128, 1024].map(|memory| megabytes(memory, 1024)), [32, 256]);
    }

    #[test]
    fn filters_give_up_bits_before_they_are_partitioned() {
        let budget = Options { memory: 128 * MB, ..Options::default() }.budget();
        let lookups = [1, 20, 30, 50].map(|millions| {
            let rows = millions * 1_000_000;
            let it = Lookups::of(budget, Size { bytes: 100 * rows, rows });
            (it.filter_bits, it.has_whole_filters, it.has_whole_indexes)
        });
        let expected = [(10, true, true), (10, true, false), (7, true, false), (10, false, false)];
        assert_eq!(lookups, expected);
    }
}
