//! RocksDB's options, and how they follow the budget and the size of the data.

use std::sync::atomic::Ordering::Relaxed;

use rocksdb::{
    BlockBasedIndexType, BlockBasedOptions, Cache, DBCompressionType, MergeOperands, ReadOptions,
};

use super::ColdTier;
use super::pacing::{DEBT_MAX, flushes_max};
use crate::base::budget::Budget;
use crate::base::error::Failure;
use crate::base::row::Table;
use crate::base::units::{KB, MB};
use crate::cold::usage::Usage;

const FILTER_BITS_PER_ROW: u64 = 10;

/// Table files whose blocks shrink to a third are about this many times the size of their indexes.
const BYTES_PER_INDEX_BYTE: u64 = 32;

/// What the block cache gets for data blocks.
const DATA_CACHE_BYTES: usize = 2 * MB;

/// Once the block cache is full, only one read in this many adds blocks to it. So indexes and
/// filters stay cached, and the other reads decompress into memory that the processor has just
/// used.
const CACHING_ONE_IN: u8 = 32;

/// The size of a table file while the data is small.
pub(super) const FILE_BYTES_MIN: u64 = 32 * MB as u64;

/// Beyond this many table files, new ones get larger, so that all can stay open.
const FILES_WANTED: u64 = 1024;

/// How large the data is, in bytes.
#[derive(Clone, Copy, Default)]
pub(super) struct Size {
    tables: u64,
    filters: u64,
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
        self.flushes_max.store(flushes_max(budget), Relaxed);
        self.fit_block_cache(budget, size);
        let (mut old, new) = (self.tuning.lock(), tuning(budget, size));
        if *old != new {
            let pairs: Vec<_> = new.split(';').filter_map(|pair| pair.split_once('=')).collect();
            for family in self.all_families() {
                self.db.set_options_cf(family, &pairs)?;
            }
            *old = new;
        }
        Ok(())
    }

    /// How to write table files that add `rows` rows in all.
    pub fn table_options(&self, rows: u64, budget: Budget) -> Result<rocksdb::Options, Failure> {
        let mut options = family_options(&self.block_cache.lock(), budget)?;
        Ok(options.get_options_from_string(tuning(budget, self.size(rows)))?)
    }

    fn size(&self, more_rows: u64) -> Size {
        let rows: u64 = Table::ALL.map(|table| self.estimate_rows(table)).iter().sum();
        Size { tables: self.live_bytes(), filters: (rows + more_rows) * FILTER_BITS_PER_ROW / 8 }
    }

    /// Sizes the block cache. The hot tier keeps the rows that matter, so the cache needs little
    /// more than the indexes and filters of existing files and of those that a compaction is
    /// writing.
    fn fit_block_cache(&self, budget: Budget, size: Size) {
        let needed = (size.filters + size.tables / BYTES_PER_INDEX_BYTE) as usize;
        let capacity = (needed + needed / 4 + DATA_CACHE_BYTES).min(budget.block_cache);
        let mut cache = self.block_cache.lock();
        cache.set_capacity(capacity);
        self.is_cache_full.store(cache.get_usage() > capacity - capacity / 8, Relaxed);
    }

    pub(super) fn caches_next_read(&self) -> bool {
        !self.is_cache_full.load(Relaxed) || fastrand::u8(..CACHING_ONE_IN) == 0
    }

    pub(super) fn point_reads(&self) -> &ReadOptions {
        if self.caches_next_read() { &self.caching_reads } else { &self.passing_reads }
    }
}

pub(super) fn family_options(
    block_cache: &Cache,
    budget: Budget,
) -> Result<rocksdb::Options, Failure> {
    let mut table = BlockBasedOptions::default();
    table.set_block_cache(block_cache);
    table.set_block_size(2 * KB + KB / 2);
    table.set_bloom_filter(FILTER_BITS_PER_ROW as f64, false);
    // Indexes and filters grow with the data, so they live in the cache, in small pieces.
    table.set_cache_index_and_filter_blocks(true);
    table.set_index_type(BlockBasedIndexType::TwoLevelIndexSearch);
    table.set_pin_top_level_index_and_filter(true);
    // Blocks are small to make point reads cheap, and a dictionary makes up for their poorer
    // compression. The options are a string because the binding cannot set `max_dict_buffer_bytes`,
    // without which a whole file is held in memory. Preallocation is off, since btrfs never gives
    // back the part that a file did not use.
    let mut options = rocksdb::Options::default().get_options_from_string(
        "db_host_id=;allow_fallocate=false;\
         bottommost_compression_opts={enabled=true;max_dict_bytes=8192;max_dict_buffer_bytes=1048576}",
    )?;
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
    // A file that is half tombstones is compacted without waiting for more writes.
    options.add_compact_on_deletion_collector_factory(0, 0, 0.5);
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
    Ok(options.get_options_from_string(tuning(budget, Size::default()))?)
}

/// The options that follow the budget. A compaction needs room for its output before it frees its
/// input, so on a small disk they keep each within the reserve.
pub(super) fn tuning(budget: Budget, size: Size) -> String {
    let (memtable, unit) = (budget.memtables as u64, budget.disk_unit);
    let first_level = (4 * memtable).max(64 * MB as u64).min(3 * unit);
    let file = file_bytes(budget, size.tables);
    let compaction = (25 * file).min(5 * unit);
    let flushes_max = flushes_max(budget);
    // Each compaction of level 0 rewrites the first level, so with small memtables more files
    // gather in level 0 first.
    let flushes_due = (128 * MB as u64 / memtable.max(1)).min(flushes_max / 2).clamp(4, 8);
    // Whole filters answer faster, but a lookup that misses one in the cache must read all of it.
    // So new files get them only while every file's would fit easily, and can be read at start-up.
    let is_partitioned = size.filters > (budget.block_cache / 2).min(32 * MB) as u64;
    // Level 0 and the first level are soon rewritten, so they are usually not compressed. But near
    // the disk limit their raw size would cause needless refusals or evictions.
    let upper = if budget.is_disk_tight { "kLZ4Compression" } else { "kNoCompression" };
    format!(
        "compression_per_level={upper}:{upper}:kLZ4Compression;\
         write_buffer_size={memtable};max_bytes_for_level_base={first_level};\
         target_file_size_base={file};max_compaction_bytes={compaction};\
         level0_file_num_compaction_trigger={flushes_due};\
         level0_slowdown_writes_trigger={flushes_max};level0_stop_writes_trigger={flushes_max};\
         block_based_table_factory={{partition_filters={is_partitioned}}}"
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
}
