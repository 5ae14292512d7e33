//! Merges the small files of level 0 among themselves.
//!
//! Each compaction out of level 0 rewrites the whole level below, so it should bring as many bytes
//! as possible. But every file that waits in level 0 is one more place to look for each read.
//! Merging lets several times as many bytes wait in as many files.

use std::ffi::CString;
use std::ops::Range;
use std::ptr::{null, null_mut};

use librocksdb_sys::rocksdb_compact_files_cf;
use rocksdb::{AsColumnFamilyRef, AsRawPtr, LiveFile, properties};

use super::ColdTier;
use super::files::take_error;
use super::tuning::{TIERED_FILES_DUE, is_tiered};
use crate::base::budget::Budget;
use crate::base::error::Failure;
use crate::base::row::Table;

/// The files that become one. With half as many as level 0 may hold, it gathers the most flushes.
const MERGED_FILES: usize = TIERED_FILES_DUE as usize / 2;

/// With this many files, level 0 is about to be compacted into the level below.
const CROWDED_FILES: usize = TIERED_FILES_DUE as usize - 3;

/// Rewriting a row takes as long as rewriting this many more bytes.
const ROW_COST: u64 = 200;

/// A file that is merged beyond the first time tends to be merged about this often.
const MERGES_PER_FILE: u64 = 4;

/// A file's filter is built in memory, from a hash of each row.
const HASH_LEN: u64 = 8;

/// The size of some table files.
#[derive(Clone, Copy, Default)]
struct Size {
    bytes: u64,
    rows: u64,
}

impl Size {
    fn of(file: &LiveFile) -> Self {
        Self { bytes: file.size as u64, rows: file.num_entries }
    }

    fn sum(files: &[Self]) -> Self {
        let add = |a: Self, b: &Self| Self { bytes: a.bytes + b.bytes, rows: a.rows + b.rows };
        files.iter().fold(Self::default(), add)
    }

    fn cost(self) -> u64 {
        self.bytes + ROW_COST * self.rows
    }
}

/// The files of level 0 to merge, if any. They are listed from the newest, and lie over `below`.
fn choose(files: &[Size], below: Size, budget: Budget) -> Option<Range<usize>> {
    if Size::sum(files).bytes > 8 * budget.disk_unit {
        return None;
    }
    let bytes_max = (MERGED_FILES * (budget.memtables + budget.dirty_max)) as u64;
    let newest = files.get(..MERGED_FILES)?;
    let bytes = Size::sum(newest).bytes;
    if bytes <= bytes_max && newest.iter().all(|file| file.bytes <= bytes / 3) {
        return Some(0..MERGED_FILES);
    }
    // Each place that a merge frees in a crowded level 0 puts off its share of rewriting all below.
    let ends = |start: usize| (start + 2..=files.len()).map(move |end| start..end);
    let runs = (0..files.len()).filter(|_| files.len() >= CROWDED_FILES).flat_map(ends);
    let sized = runs.map(|run| (Size::sum(&files[run.clone()]), run));
    let rows_max = budget.memtables as u64 / HASH_LEN;
    let allowed = sized.filter(|(size, _)| size.bytes <= bytes_max && size.rows <= rows_max);
    let priced = allowed.map(|(size, run)| (size.cost() / (run.len() as u64 - 1), run));
    let (cost, run) = priced.min_by_key(|(cost, _)| *cost)?;
    (MERGES_PER_FILE * cost < below.cost() / TIERED_FILES_DUE).then_some(run)
}

impl ColdTier {
    /// Merges some neighbouring files of a table's level 0, if that pays. Blocks, and tells whether
    /// it has merged any.
    pub fn merge_files(&self, table: Table, budget: Budget) -> Result<bool, Failure> {
        if self.property(table, properties::num_files_at_level(0)) < MERGED_FILES as u64
            || !is_tiered(table, budget, self.table_bytes(table))
        {
            return Ok(false);
        }
        // RocksDB lists level 0 from its newest file to its oldest.
        let (files, below): (Vec<_>, _) =
            self.files_of(table).into_iter().partition(|file| file.level == 0);
        let [sizes, below] = [&files, &below].map(|it| Vec::from_iter(it.iter().map(Size::of)));
        let Some(run) = choose(&sizes, Size::sum(&below), budget) else { return Ok(false) };
        let names = files[run].iter().map(|file| CString::new(file.name.as_str()));
        let names = names.collect::<Result<Vec<_>, _>>().map_err(Failure::new)?;
        match self.compact_within_level_0(table, &names) {
            None => Ok(true),
            // Another compaction has taken one of the files.
            Some(error) if is_conflict(&error) => Ok(false),
            Some(error) => Err(self.explain(error)),
        }
    }

    /// Returns RocksDB's error, if there is one.
    fn compact_within_level_0(&self, table: Table, names: &[CString]) -> Option<String> {
        let names = Vec::from_iter(names.iter().map(|name| name.as_ptr()));
        let mut error = null_mut();
        // SAFETY: the database and its family are open, the names are C strings that outlive the
        // call, and the options and every result but the error may be null.
        unsafe {
            rocksdb_compact_files_cf(
                self.db.as_raw_ptr(),
                self.family(table).inner(),
                null(),
                names.as_ptr(),
                names.len(),
                0,
                0,
                null_mut(),
                null_mut(),
                null_mut(),
                &raw mut error,
            );
            take_error(error)
        }
    }
}

/// Goes by the status code, with which the C interface starts its message. The only argument that
/// can be invalid is a file that has moved or gone.
fn is_conflict(error: &str) -> bool {
    error.starts_with("Operation aborted") || error.starts_with("Invalid argument")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::options::Options;
    use crate::base::row::key_row;

    #[test]
    fn a_crowded_level_is_merged_further_only_if_much_lies_below() {
        let budget = Options { memory: 128 << 20, ..Options::default() }.budget();
        let size = |megabytes: u64| Size { bytes: megabytes << 20, rows: megabytes << 10 };
        let choice = |files: &[u64], below| {
            choose(&Vec::from_iter(files.iter().copied().map(size)), size(below), budget)
        };
        assert_eq!(choice(&[10, 10, 10, 10, 10, 10, 10, 70], 100), Some(0..7));
        assert_eq!(choice(&[70; 10], 9000), None);
        let crowded = [70, 70, 70, 70, 50, 50, 50, 50, 50, 70, 70];
        assert_eq!([9000, 900].map(|below| choice(&crowded, below)), [Some(4..9), None]);
        assert_eq!(choice(&[1, 1, 1, 90, 90, 90, 90, 90, 90, 90, 90], 500), Some(0..3));
        assert_eq!(choice(&[150; 11], 90_000), None);
    }

    #[test]
    fn small_files_of_a_large_table_are_merged_and_the_latest_rows_win() {
        let directory = tempfile::tempdir().unwrap();
        let budget = Budget { memtables: 256 << 10, ..Options::default().budget() };
        let cold = ColdTier::open(directory.path(), budget).unwrap();
        let row = |number: u64| key_row(1, 1, &number.to_be_bytes());
        let write = |count: u64, seed: u64| {
            let mut batch = cold.batch(0);
            let mut value = [0; 1000];
            for number in 0..count {
                fastrand::Rng::with_seed(number).fill(&mut value);
                value[..2].copy_from_slice(&[0, seed as u8]);
                batch.put(&row(number), &value);
            }
            batch.commit().and_then(|()| cold.flush()).unwrap();
        };
        write(4000, 0);
        cold.compact_table(Table::Keys);
        cold.tune(budget).unwrap();
        let mut merges = 0;
        for round in 1..=2 * MERGED_FILES as u64 {
            write(100 - round, round);
            merges += u32::from(cold.merge_files(Table::Keys, budget).unwrap());
        }
        assert_eq!(merges, 2);
        assert!(cold.property(Table::Keys, properties::num_files_at_level(0)) <= 2);
        let rounds = [0, 90, 98, 99].map(|number| cold.get(&row(number)).unwrap()[1]);
        assert_eq!(rounds, [14, 9, 1, 0]);

        let name = CString::new(cold.files_of(Table::Keys)[0].name.as_str()).unwrap();
        cold.compact_table(Table::Keys);
        let error = cold.compact_within_level_0(Table::Keys, &[name]).unwrap();
        assert!(is_conflict(&error), "{error}");
    }
}
