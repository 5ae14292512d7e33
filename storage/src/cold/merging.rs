//! Merges the small files of level 0 among themselves.
//!
//! Each compaction out of level 0 rewrites the whole level below, so it should bring as many bytes
//! as possible. But every file that waits in level 0 is one more place to look for each read.
//! Merging lets several times as many bytes wait in as many files.

use std::ffi::CString;
use std::ptr::{null, null_mut};

use librocksdb_sys::rocksdb_compact_files_cf;
use rocksdb::{AsColumnFamilyRef, AsRawPtr, properties};

use super::ColdTier;
use super::files::take_error;
use super::tuning::tiered_files;
use crate::base::budget::Budget;
use crate::base::error::Failure;
use crate::base::row::Table;

impl ColdTier {
    /// Merges the newest files of a table's level 0, if enough of them are small. Blocks, and tells
    /// whether it has merged any.
    pub fn merge_newest_files(&self, table: Table, budget: Budget) -> Result<bool, Failure> {
        let Some(due) = tiered_files(table, budget, self.table_bytes(table)) else {
            return Ok(false);
        };
        // If half as many become one, level 0 gathers the most flushes.
        let count = due as usize / 2;
        if self.property(table, properties::num_files_at_level(0)) < count as u64 {
            return Ok(false);
        }
        // RocksDB lists level 0 from its newest file to its oldest.
        let mut files = self.files_of(table);
        files.retain(|file| file.level == 0);
        let Some(newest) = files.get(..count) else { return Ok(false) };
        let bytes: usize = newest.iter().map(|file| file.size).sum();
        let are_alike = newest.iter().all(|file| file.size <= bytes / 3);
        let flush_max = budget.memtables + budget.dirty_max;
        let waiting: u64 = files.iter().map(|file| file.size as u64).sum();
        if !are_alike || bytes > count * flush_max || waiting > 8 * budget.disk_unit {
            return Ok(false);
        }
        let names = newest.iter().map(|file| CString::new(file.name.as_str()));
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
        for round in 1..=12 {
            write(100 - round, round);
            merges += u32::from(cold.merge_newest_files(Table::Keys, budget).unwrap());
        }
        assert_eq!(merges, 2);
        assert!(cold.property(Table::Keys, properties::num_files_at_level(0)) <= 2);
        let rounds = [0, 90, 98, 99].map(|number| cold.get(&row(number)).unwrap()[1]);
        assert_eq!(rounds, [12, 9, 1, 0]);

        let name = CString::new(cold.files_of(Table::Keys)[0].name.as_str()).unwrap();
        cold.compact_table(Table::Keys);
        let error = cold.compact_within_level_0(Table::Keys, &[name]).unwrap();
        assert!(is_conflict(&error), "{error}");
    }
}
