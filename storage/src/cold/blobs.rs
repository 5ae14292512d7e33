//! Keeps large rows in blob files, so that compactions move only references to them.
//!
//! A replaced row then stays in its file as garbage. To *collect* that, RocksDB moves the live rows
//! out of the oldest files. Left to itself it would do so in every compaction, garbage or not. So
//! collecting is switched on only while it is worth its writes.

use std::ffi::CStr;

use super::ColdTier;
use super::tuning::FILE_BYTES_MIN;
use crate::base::budget::Budget;
use crate::base::row::Table;
use crate::base::units::KB;

/// A tree's nodes are shorter than this, and so is any row that zstd has compressed.
pub(crate) const BLOB_LEN_MIN: usize = 3 * KB;

/// The share of a table that may be garbage under steady writes. Freeing a byte then rewrites one
/// or two.
const GARBAGE_MAX: f64 = 1.0 / 3.0;
const GARBAGE_MAX_WHEN_TIGHT: f64 = 1.0 / 8.0;

/// Rewriting a byte of small rows takes about as long as moving this many bytes of blobs.
const TABLE_BYTE_COST: u64 = 8;

/// Every flush makes a file, however little it holds. Beyond this many, small ones are merged.
const SMALL_FILES_MAX: u64 = 1024;

/// A table's blob files.
#[derive(Clone, Copy, Default)]
pub(super) struct Blobs {
    files: u64,
    bytes: u64,
    garbage: u64,
    /// The share of the table that is garbage, counting its table files too, since collecting
    /// rewrites those that refer to the oldest blobs.
    garbage_share: f64,
    table_bytes: u64,
}

impl Blobs {
    pub fn live_bytes(self) -> u64 {
        self.bytes.saturating_sub(self.garbage)
    }
}

/// Why a table's blobs are being collected, if they are.
#[derive(Clone, Copy, Default)]
pub(super) struct Collecting {
    /// Until the share of garbage is down to this.
    down_to: Option<f64>,
    merges_small_files: bool,
}

impl Collecting {
    /// Starts if the share of garbage is over `most`.
    pub fn demand(&mut self, blobs: Blobs, most: f64) {
        if blobs.garbage_share > most {
            self.down_to = Some(self.down_to.unwrap_or(1.0).min(most * 0.75));
        }
    }

    /// Decides anew whether to collect, and returns the options for that.
    pub fn options(&mut self, blobs: Blobs, budget: Budget) -> String {
        self.demand(blobs, if budget.is_disk_tight { GARBAGE_MAX_WHEN_TIGHT } else { GARBAGE_MAX });
        self.down_to.take_if(|goal| blobs.garbage_share <= *goal);
        let file = FILE_BYTES_MIN.max(budget.memtables as u64).min(budget.disk_unit);
        let mean_file = blobs.bytes / blobs.files.max(1);
        let slack = if self.merges_small_files { 2 } else { 1 };
        self.merges_small_files =
            blobs.files > SMALL_FILES_MAX / slack && mean_file < file / 16 * slack;
        // The evictor needs each deletion to free its space at once, so a cache has no blob files.
        // Collecting moves any that it has back into table files.
        let is_enabled = !budget.is_cache;
        let is_collecting =
            self.down_to.is_some() || self.merges_small_files || (!is_enabled && blobs.files > 0);

        // Each step takes the oldest quarter of the files. But it also rewrites the table files, so it
        // takes more if those cost more than its blobs. It takes no more than the disk has room for,
        // and at least one. As a power of two the share seldom changes.
        let affordable = blobs.live_bytes() / (TABLE_BYTE_COST * blobs.table_bytes).max(1);
        let fitting = (16 * budget.disk_unit / mean_file.max(file / 2)).max(1);
        let steps = blobs.files.div_ceil(fitting).max(affordable.clamp(1, 4)).next_power_of_two();
        let steps = if is_collecting { steps.min(1 << blobs.files.max(1).ilog2()) } else { 1 };
        let cutoff = 1.0 / steps as f64;
        // Decompressing a large row takes longer than reading it, so that has to wait until space
        // is short.
        let compression = if budget.is_disk_tight { "kLZ4Compression" } else { "kNoCompression" };
        format!(
            "enable_blob_files={is_enabled}; min_blob_size={BLOB_LEN_MIN}; blob_file_size={file}; \
             blob_compression_type={compression}; enable_blob_garbage_collection={is_collecting}; \
             blob_garbage_collection_age_cutoff={cutoff}; blob_garbage_collection_force_threshold=0"
        )
    }
}

impl ColdTier {
    pub(super) fn blobs(&self, table: Table) -> Blobs {
        let read = |name: &CStr| self.property(table, name);
        let files = read(c"rocksdb.num-blob-files");
        if files == 0 {
            return Blobs::default();
        }
        let bytes = read(c"rocksdb.live-blob-file-size");
        let garbage = read(c"rocksdb.live-blob-file-garbage-size");
        let table_bytes = self.table_bytes(table);
        let garbage_share = garbage as f64 / (bytes + table_bytes).max(1) as f64;
        Blobs { files, bytes, garbage, garbage_share, table_bytes }
    }

    /// The bytes of all blob files, garbage included.
    pub fn blob_bytes(&self) -> u64 {
        Table::ALL.map(|table| self.blobs(table).bytes).iter().sum()
    }

    pub fn blob_garbage(&self) -> u64 {
        Table::ALL.map(|table| self.blobs(table).garbage).iter().sum()
    }

    /// Has a table's blobs collected in the background, if more than the share `most` of the table
    /// is their garbage.
    pub fn collect_blobs(&self, table: Table, most: f64) {
        self.tunings.lock()[table as usize].collecting.demand(self.blobs(table), most);
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use super::*;
    use crate::base::options::Options;
    use crate::base::row::key_row;

    const ROWS: u64 = 800;

    fn value(number: u64, round: u64) -> Vec<u8> {
        let mut value = vec![0; BLOB_LEN_MIN];
        fastrand::Rng::with_seed(number + ROWS * round).fill(&mut value[1..]);
        value
    }

    fn write(cold: &ColdTier, numbers: impl Iterator<Item = u64>, round: u64) {
        let mut batch = cold.batch(0);
        for number in numbers {
            batch.put(&key_row(1, 1, &number.to_be_bytes()), &value(number, round));
        }
        batch.commit().and_then(|()| cold.flush()).unwrap();
    }

    fn tune_until(cold: &ColdTier, budget: Budget, is_done: impl Fn() -> bool) {
        let start = Instant::now();
        while !is_done() {
            assert!(start.elapsed().as_secs() < 60, "{} bytes of blobs stay", cold.blob_bytes());
            cold.tune(budget).unwrap();
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    #[test]
    fn garbage_is_collected_and_a_cache_gives_up_its_blob_files() {
        let directory = tempfile::tempdir().unwrap();
        let budget = Options::default().budget();
        let cold = ColdTier::open(directory.path(), budget).unwrap();
        for first in (0..ROWS).step_by(100) {
            write(&cold, first..first + 100, 0);
        }
        write(&cold, (0..ROWS).step_by(2), 1);
        cold.compact_table(Table::Keys);
        let live = ROWS * BLOB_LEN_MIN as u64;
        assert!(cold.blob_bytes() >= live + live / 2);

        cold.collect_blobs(Table::Keys, 1.0 / 8.0);
        tune_until(&cold, budget, || cold.blob_bytes() < live + live / 7);
        tune_until(&cold, Budget { is_cache: true, ..budget }, || cold.blob_bytes() == 0);
        for number in 0..ROWS {
            let row = cold.get(&key_row(1, 1, &number.to_be_bytes())).unwrap();
            assert!(*row == value(number, (number + 1) % 2), "row {number}");
        }
    }
}
