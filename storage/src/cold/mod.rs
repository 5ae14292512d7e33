//! The cold tier: RocksDB, with a column family for each table.
//!
//! Nothing uses RocksDB's own log. The families flush atomically, so after a crash the tier is as
//! some batch left it, and the catalog in that state says where the journal takes over.

mod batch;
mod blobs;
#[expect(unsafe_code, reason = "the binding lacks some of RocksDB's counters")]
mod caching;
mod compaction_threads;
#[expect(unsafe_code, reason = "RocksDB calls a function here")]
mod crc;
mod culprit;
mod dictionaries;
#[expect(unsafe_code, reason = "the binding cannot add a file and keep its name")]
mod drafts;
#[expect(unsafe_code, reason = "the binding has no call that verifies checksums")]
pub(crate) mod files;
pub(crate) mod format_1;
mod manifest;
#[expect(unsafe_code, reason = "the binding has no call that compacts chosen files")]
mod merging;
mod pacing;
#[expect(unsafe_code, reason = "RocksDB calls a function here")]
mod page_cache;
mod reads;
pub(crate) mod sifting;
mod snapshot;
mod tables;
mod tuning;
pub(crate) mod usage;

use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::thread::sleep;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use prost::Message;
use rocksdb::{
    BottommostLevelCompaction, CStrLike, Cache, ColumnFamily, ColumnFamilyDescriptor,
    CompactOptions, DB, ErrorKind, FlushOptions, LiveFile, ReadOptions, ReadTier, WriteBatch,
    WriteBufferManager, WriteOptions, properties,
};
use thermocline_proto::schema;

pub(crate) use self::batch::{BATCH_ROW_OVERHEAD, Batch, mark_dead};
pub(crate) use self::blobs::BLOB_LEN_MIN;
use self::caching::Caching;
use self::compaction_threads::CompactionThreads;
use self::dictionaries::StoredDictionaries;
use self::drafts::DraftState;
pub(crate) use self::drafts::Drafts;
pub(crate) use self::reads::NEIGHBOURS_MIN;
pub(crate) use self::snapshot::ColdSnapshot;
pub(crate) use self::tables::Tables;
use self::tuning::{Tuning, family_options};
use crate::base::budget::Budget;
use crate::base::descriptors::open_tables_max;
use crate::base::error::Failure;
use crate::base::row::{RowKey, Table};
use crate::base::units::MB;
use crate::base::watermark::Watermark;

/// The `MANIFEST` is written anew at this size, or at a few times that of its live records.
const MANIFEST_BYTES_MAX: usize = MB;

/// The block cache cannot grow past about ten times the capacity that it was created with. From
/// 64 MB up it is split into shards, which are too small for a filter while the data is small.
const BLOCK_CACHE_CREATED_MIN: usize = 63 * MB;

/// RocksDB's default.
const LAST_LEVEL: u64 = 6;

const FAMILY_NAMES: [&str; Table::ALL.len()] = ["keys", "elements", "expiry", "chores", "uses"];
const CATALOG_KEY: &[u8] = b"catalog";
const FLUSH_KEY: &[u8] = b"flush";

pub(crate) struct ColdTier {
    db: DB,
    dictionaries: StoredDictionaries,
    drafts: DraftState,
    block_cache: Mutex<Cache>,
    memtables: WriteBufferManager,
    caching: Caching,
    /// The latest write or flush was refused for lack of space.
    is_out_of_space: AtomicBool,
    /// The damage that a compaction has met. RocksDB takes no write after that.
    damage: OnceLock<String>,
    passing_reads: ReadOptions,
    memory_reads: ReadOptions,
    flushing: Mutex<()>,
    compaction_threads: Mutex<CompactionThreads>,
    flushed: Watermark,
    tunings: Mutex<[Tuning; Table::ALL.len()]>,
    /// For each table, the length of the longest row that was loaded lately.
    longest_loaded: [AtomicUsize; Table::ALL.len()],
    /// The latest [`pacing::flushes_max`].
    flushes_max: AtomicU64,
    /// See [`ColdTier::set_pace`].
    upper_units: AtomicU64,
    /// Bytes deleted from each table since it was last compacted whole.
    freed: [AtomicU64; Table::ALL.len()],
    /// How long to search for the blob file that has caused an error.
    blob_search_max: Duration,
}

impl ColdTier {
    pub fn open(path: &Path, budget: Budget) -> Result<Self, Failure> {
        Self::open_with(path, budget, |_| {})
    }

    /// Opens a tier in which a compaction would meet damage, and stop all writes.
    pub fn open_without_compactions(path: &Path, budget: Budget) -> Result<Self, Failure> {
        Self::open_with(path, budget, |options| options.set_disable_auto_compactions(true))
    }

    fn open_with(
        path: &Path,
        budget: Budget,
        tune: impl FnOnce(&mut rocksdb::Options),
    ) -> Result<Self, Failure> {
        let mut block_cache =
            Cache::new_hyper_clock_cache(budget.block_cache.max(BLOCK_CACHE_CREATED_MIN), 0);
        block_cache.set_capacity(budget.block_cache);
        let memtables = WriteBufferManager::new_write_buffer_manager(budget.memtables, false);
        let mut options = family_options(&block_cache, budget)?;
        options.create_if_missing(true);
        options.create_missing_column_families(true);
        options.set_atomic_flush(true);
        options.set_write_buffer_manager(&memtables);
        // One thread writes at a time, and sorted batches insert faster when it is alone.
        options.set_allow_concurrent_memtable_write(false);
        let cores = std::thread::available_parallelism().map_or(2, usize::from);
        // One job flushes. Of two that compact, the second runs only while the first is behind.
        let jobs = cores.clamp(3, 8) as i32;
        options.set_max_background_jobs(jobs);
        options.set_max_open_files(open_tables_max() as i32);
        options.set_bytes_per_sync(MB as u64);
        options.set_max_manifest_file_size(MANIFEST_BYTES_MAX);
        options.set_log_level(rocksdb::LogLevel::Warn);
        options.set_keep_log_file_num(2);
        options.set_max_log_file_size(MB);
        options.set_stats_dump_period_sec(0);
        tune(&mut options);
        files::inspect(path, &options)?;
        let db = DB::open_cf_descriptors(&options, path, families(&options))
            .map_err(Failure::at(path))?;
        let mut memory_reads = ReadOptions::default();
        memory_reads.set_read_tier(ReadTier::BlockCache);
        let mut passing_reads = ReadOptions::default();
        passing_reads.fill_cache(false);
        let tier = Self {
            db,
            dictionaries: StoredDictionaries::default(),
            drafts: DraftState::new(path)?,
            block_cache: Mutex::new(block_cache),
            memtables,
            caching: Caching::default(),
            is_out_of_space: false.into(),
            damage: OnceLock::new(),
            passing_reads,
            memory_reads,
            flushing: Mutex::new(()),
            compaction_threads: Mutex::new(CompactionThreads::new(jobs)?),
            flushed: Watermark::open(&path.join(files::WATERMARK))?,
            tunings: Mutex::default(),
            longest_loaded: Default::default(),
            flushes_max: Default::default(),
            upper_units: Default::default(),
            freed: Default::default(),
            blob_search_max: culprit::BLOB_SEARCH_MAX,
        };
        tier.load_dictionaries()?;
        tier.tune(budget)?;
        Ok(tier)
    }

    fn family_named(&self, name: &str) -> &ColumnFamily {
        self.db.cf_handle(name).expect("every family is opened with the tier")
    }

    fn family(&self, table: Table) -> &ColumnFamily {
        self.family_named(FAMILY_NAMES[table as usize])
    }

    fn all_families(&self) -> impl Iterator<Item = &ColumnFamily> {
        all_family_names().map(|name| self.family_named(name))
    }

    /// Reads one row from each table file, for up to a second. RocksDB loads a file's filter and
    /// index on first use, which would otherwise delay the first clients.
    pub fn warm_up(&self) -> Result<(), Failure> {
        let start = Instant::now();
        let files = self.db.live_files()?.into_iter().take(open_tables_max());
        for file in files.take_while(|_| start.elapsed() < Duration::from_secs(1)) {
            let family = self.family_named(&file.column_family_name);
            // A damaged file is reported to whoever needs its rows.
            let _ = self.db.batched_multi_get_cf(family, &file.start_key, true);
        }
        Ok(())
    }

    pub fn catalog(&self) -> Result<Option<schema::Catalog>, Failure> {
        self.catalog_with(&self.passing_reads)
    }

    /// The catalog that a crash would leave.
    pub fn durable_catalog(&self) -> Result<Option<schema::Catalog>, Failure> {
        self.catalog_with(&durable_reads())
    }

    fn catalog_with(&self, options: &ReadOptions) -> Result<Option<schema::Catalog>, Failure> {
        let bytes = self.db.get_pinned_opt(CATALOG_KEY, options)?;
        let catalog = bytes.map(|bytes| schema::Catalog::decode(&*bytes)).transpose();
        catalog.map_err(Failure::at(self.db.path()))
    }

    /// Makes every batch so far durable.
    ///
    /// RocksDB's own wait may end early while an earlier flush is running: it pairs the families
    /// with each other's memtable numbers. So a token is written last, and must be seen on disk.
    pub fn flush(&self) -> Result<(), Failure> {
        let _guard = self.flushing.lock();
        let (token, mut batch) = (self.db.latest_sequence_number().to_be_bytes(), self.batch(0));
        batch.rows.put(FLUSH_KEY, token);
        batch.commit()?;
        while self.db.get_opt(FLUSH_KEY, &durable_reads())?.is_none_or(|seen| seen != token) {
            if !self.try_flush(true)? {
                sleep(Duration::from_millis(5));
            }
        }
        self.note_flushed()
    }

    /// Creates `path`, with every batch so far. Table files are linked if they can be.
    pub fn copy_to(&self, path: &Path) -> Result<(), Failure> {
        let _no_drafts = self.hold_drafts()?;
        self.flush()?;
        Ok(rocksdb::checkpoint::Checkpoint::new(&self.db)?.create_checkpoint(path)?)
    }

    /// Starts a flush without waiting for it, and tells whether it started. It does not start if
    /// one more level-0 file would stop writes, since RocksDB would then block.
    pub fn start_flush(&self) -> Result<bool, Failure> {
        if self.flushes_left() == 0 { Ok(false) } else { self.try_flush(false) }
    }

    fn try_flush(&self, waits: bool) -> Result<bool, Failure> {
        let mut options = FlushOptions::default();
        options.set_wait(waits);
        match self.db.flush_cfs_opt(&Vec::from_iter(self.all_families()), &options) {
            Err(error) if error.kind() == ErrorKind::TryAgain => Ok(false),
            outcome => self.note_write(outcome.map_err(|error| self.explain(error))).map(|()| true),
        }
    }

    /// Records whether a write or flush failed for lack of space. Once a flush has, RocksDB refuses
    /// every write until another flush succeeds.
    fn note_write(&self, outcome: Result<(), Failure>) -> Result<(), Failure> {
        self.is_out_of_space.store(outcome.as_ref().is_err_and(Failure::is_out_of_space), Relaxed);
        outcome.inspect_err(|failure| {
            if failure.is_damage() {
                self.note_damage(failure);
            }
        })
    }

    pub fn note_damage(&self, failure: &Failure) {
        if self.damage.set(failure.to_string()).is_ok() {
            tracing::error!(
                "the data is damaged, so writes are refused while reads go on. Promote a replica, \
                 or stop the server and use `thermocline restore` or `thermocline salvage`: {failure}"
            );
        }
    }

    pub fn damage(&self) -> Option<&str> {
        self.damage.get().map(String::as_str)
    }

    /// Whether a flush or a compaction has ever failed.
    pub fn has_had_background_errors(&self) -> bool {
        self.db.property_int_value(properties::BACKGROUND_ERRORS).is_ok_and(|count| count > Some(0))
    }

    /// Brings [`ColdTier::is_out_of_space`] and [`ColdTier::damage`] up to date with an empty write.
    /// A flush or compaction that nobody waits for fails unseen, and RocksDB takes some seconds to
    /// notice that there is space again.
    pub fn probe(&self) {
        let mut options = WriteOptions::default();
        options.disable_wal(true);
        options.set_no_slowdown(true);
        let outcome = self.db.write_opt(WriteBatch::default(), &options);
        let _ = self.note_write(outcome.map_err(|error| self.explain(error)));
    }

    pub fn is_out_of_space(&self) -> bool {
        self.is_out_of_space.load(Relaxed)
    }

    /// About the bytes that table files hold under `prefix`, deleted rows included.
    pub fn bytes_under(&self, prefix: &RowKey) -> u64 {
        self.bytes_between(prefix, &end_of(prefix))
    }

    /// Like [`ColdTier::bytes_under`], for the rows from `start` up to the disk key `end`.
    pub fn bytes_between(&self, start: &RowKey, end: &[u8]) -> u64 {
        let key = start.disk_key();
        let range = rocksdb::Range::new(&key, end);
        self.db.get_approximate_sizes_cf(self.family(start.table()), &[range]).iter().sum()
    }

    /// About the rows of a table.
    pub fn estimate_rows(&self, table: Table) -> u64 {
        self.property(table, properties::ESTIMATE_NUM_KEYS)
    }

    /// Gives back the space of rows under `prefix` whose deletion is flushed.
    pub fn compact(&self, prefix: &RowKey) {
        self.with_long_compaction(|| self.compact_between(prefix, &end_of(prefix)));
    }

    /// Like [`ColdTier::compact`], for the rows from `start` up to `end` or the end of their table.
    pub fn compact_stretch(&self, start: &RowKey, end: Option<&RowKey>) {
        let end = end.map_or_else(|| end_of(&start.table().prefix()).into(), RowKey::disk_key);
        self.compact_between(start, &end);
    }

    /// Like [`ColdTier::compact`], for the rows from `start` up to the disk key `end`.
    pub fn compact_between(&self, start: &RowKey, end: &[u8]) {
        let mut options = CompactOptions::default();
        options.set_exclusive_manual_compaction(false);
        options.set_bottommost_level_compaction(BottommostLevelCompaction::ForceOptimized);
        let family = self.family(start.table());
        self.db.compact_range_cf_opt(family, Some(start.disk_key()), Some(end), &options);
    }

    /// The share of a table that compacting it might give back: the files that lie over others, the
    /// bytes known to be deleted, or the rows that tombstones cover, whichever is most. A file that
    /// is not compressed counts twice.
    pub fn waste(&self, table: Table) -> f64 {
        let all = self.table_bytes(table);
        // RocksDB's estimate includes the live rows in blob files.
        let live = self.property(table, properties::ESTIMATE_LIVE_DATA_SIZE);
        let mut upper = (all + self.blobs(table).live_bytes()).saturating_sub(live);
        let last_uncompressed = self.property(table, properties::BASE_LEVEL).min(LAST_LEVEL - 1);
        let files = self.files_of(table);
        for file in files.iter().filter(|file| file.level as u64 <= last_uncompressed) {
            upper += file.size as u64;
        }
        share(upper.max(self.freed_bytes(table)), all).max(tombstone_share(&files))
    }

    /// The share of a table that is known to be deleted, by bytes or by rows, unless all of that is
    /// too little to matter.
    pub fn deleted_share(&self, table: Table) -> f64 {
        let all = self.table_bytes(table) + self.blobs(table).live_bytes();
        if all < MB as u64 {
            return 0.0;
        }
        share(self.freed_bytes(table), all).max(tombstone_share(&self.files_of(table)))
    }

    fn files_of(&self, table: Table) -> Vec<LiveFile> {
        let mut files = self.db.live_files().unwrap_or_default();
        files.retain(|file| file.column_family_name == FAMILY_NAMES[table as usize]);
        files
    }

    pub fn freed_bytes(&self, table: Table) -> u64 {
        self.freed[table as usize].load(Relaxed)
    }

    /// Notes that a compaction of part of a table has given back about `bytes` that were freed.
    pub fn note_reclaimed(&self, table: Table, bytes: u64) {
        self.freed[table as usize].update(Relaxed, Relaxed, |freed| freed.saturating_sub(bytes));
    }

    /// Deletes a table, if it has any files.
    pub fn clear(&self, table: Table) -> Result<(), Failure> {
        if self.table_bytes(table) > 0 {
            let mut batch = self.batch(0);
            batch.delete_under(&table.prefix());
            batch.commit()?;
            self.flush()?;
            self.compact_table(table);
        }
        Ok(())
    }

    pub fn compact_table(&self, table: Table) {
        self.freed[table as usize].store(0, Relaxed);
        self.compact(&table.prefix());
    }

    fn property(&self, table: Table, name: impl CStrLike) -> u64 {
        self.db.property_int_value_cf(self.family(table), name).ok().flatten().unwrap_or(0)
    }

    /// The bytes of the table files and blob files.
    pub fn disk_bytes(&self) -> u64 {
        let bytes = |table| {
            self.property(table, properties::TOTAL_SST_FILES_SIZE)
                + self.property(table, c"rocksdb.total-blob-file-size")
        };
        Table::ALL.map(bytes).iter().sum()
    }

    /// Like [`ColdTier::disk_bytes`], without obsolete files that only a running read still needs.
    pub fn live_bytes(&self) -> u64 {
        self.all_table_bytes() + self.blob_bytes()
    }

    /// The bytes of one table's files, without its blob files.
    fn table_bytes(&self, table: Table) -> u64 {
        self.property(table, properties::LIVE_SST_FILES_SIZE)
    }

    fn all_table_bytes(&self) -> u64 {
        Table::ALL.map(|table| self.table_bytes(table)).iter().sum()
    }

    pub fn memtable_bytes(&self) -> usize {
        self.memtables.get_usage()
    }

    /// The memtables that no flush has taken yet.
    pub fn unflushed_bytes(&self) -> usize {
        let bytes = |table| self.property(table, properties::CUR_SIZE_ACTIVE_MEM_TABLE) as usize;
        Table::ALL.map(bytes).iter().sum()
    }

    pub fn block_cache_bytes(&self) -> usize {
        self.block_cache.lock().get_usage()
    }

    /// Abandons compactions. Nothing can be written afterwards.
    pub fn stop(&self) {
        self.db.cancel_all_background_work(true);
    }
}

fn share(part: u64, whole: u64) -> f64 {
    part as f64 / whole.max(1) as f64
}

fn tombstone_share(files: &[LiveFile]) -> f64 {
    let rows = files.iter().map(|file| file.num_entries).sum();
    share(files.iter().map(|file| file.num_deletions).sum(), rows)
}

/// The default family holds the catalog.
fn all_family_names() -> impl Iterator<Item = &'static str> {
    FAMILY_NAMES.into_iter().chain([rocksdb::DEFAULT_COLUMN_FAMILY_NAME])
}

fn families(options: &rocksdb::Options) -> impl Iterator<Item = ColumnFamilyDescriptor> {
    all_family_names().enumerate().map(|(number, name)| {
        let mut options = options.clone();
        // Only these tables have many point reads. A memtable's filter takes memory even while it is empty.
        if !Table::ALL.get(number).is_some_and(|table| table.is_cached()) {
            options.set_memtable_prefix_bloom_ratio(0.0);
        }
        // These are read from their start, where tombstones gather. So a file that is half tombstones
        // is compacted at once. In a large table, that could rewrite all of it after each flush.
        if [Table::Expiry, Table::PendingWork].iter().any(|table| *table as usize == number) {
            options.add_compact_on_deletion_collector_factory(0, 0, 0.5);
        }
        ColumnFamilyDescriptor::new(name, options)
    })
}

fn durable_reads() -> ReadOptions {
    let mut options = ReadOptions::default();
    options.set_read_tier(ReadTier::Persisted);
    options
}

/// The first disk key after every one under `prefix`.
pub(crate) fn end_of(prefix: &RowKey) -> Vec<u8> {
    let key = prefix.disk_key();
    match key.iter().rposition(|byte| *byte != u8::MAX) {
        Some(last) => [&key[..last], &[key[last] + 1]].concat(),
        // A whole table: no key starts with this byte, as ids and deadlines never grow so large.
        None => vec![u8::MAX],
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::row::Value;

    #[test]
    fn a_flush_that_overlaps_another_waits_for_its_own_rows() {
        let (directory, mut rng) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1));
        let cold = ColdTier::open(directory.path(), crate::Options::default().budget()).unwrap();
        let mut write = |name: u8| {
            let row = Table::ALL[rng.usize(..3)].prefix().join(&[&[name]]);
            let mut batch = cold.batch(0);
            batch.put(&row, &Value::MARK);
            batch.commit().map(|()| row).unwrap()
        };
        for round in 0..30 {
            write(2 * round);
            cold.start_flush().unwrap();
            let row = write(2 * round + 1);
            cold.flush().unwrap();
            assert!(!cold.get_with(&row, &durable_reads()).unwrap().is_empty(), "round {round}");
        }
    }
}
