//! Takes the bulk of a large checkpoint to the cold tier as whole table files. That spares its rows two
//! copies in memory: the batch and the memtable.
//!
//! RocksDB's C interface adds files to one column family at a time. So the *drafts* are synced first, and
//! the checkpoint's batch names them. Once that is flushed they are added, and a further batch deletes
//! their names. A start that finds names adds those drafts, perhaps for the second time. That undoes no
//! write, since one that has followed the checkpoint is durable only with the deletion.

use std::ffi::CString;
use std::fs;
use std::ops::{ControlFlow, RangeInclusive};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::null_mut;

use librocksdb_sys as ffi;
use parking_lot::{Mutex, RwLock, RwLockReadGuard, RwLockWriteGuard};
use rocksdb::{
    AsColumnFamilyRef, AsRawPtr, ColumnFamily, DBCompressionType, ReadOptions, SstFileWriter,
};
use tempfile::TempPath;

use super::files::take_error;
use super::{Batch, ColdTier, FAMILY_NAMES, durable_reads};
use crate::base::budget::Budget;
use crate::base::directory::sync_directory;
use crate::base::disk_key::join_value;
use crate::base::error::Failure;
use crate::base::row::RowKey;

/// The row that names the drafts which may be yet to be added, with a space after each.
const DRAFTS_KEY: &[u8] = b"drafts";

const SUFFIX: &str = ".draft";

pub(super) struct DraftState {
    /// Held exclusively from the first draft of a checkpoint up to its batch, and shared by copies
    /// of the tier, which would lack the drafts.
    writing: RwLock<()>,
    adding: Mutex<()>,
    /// The files that can be deleted once no durable row names them.
    spent: Mutex<Vec<String>>,
}

impl DraftState {
    /// For the tier in `folder`, where a crash may have left drafts.
    pub fn new(folder: &Path) -> Result<Self, Failure> {
        let entries = fs::read_dir(folder).map_err(Failure::at(folder))?.flatten();
        let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
        let spent = Mutex::new(names.filter(|name| name.ends_with(SUFFIX)).collect());
        Ok(Self { writing: RwLock::new(()), adding: Mutex::new(()), spent })
    }
}

/// The drafts of one checkpoint. They are deleted unless they are committed.
pub(crate) struct Drafts<'a> {
    tier: &'a ColdTier,
    budget: Budget,
    files: Vec<(String, TempPath)>,
    _writing: RwLockWriteGuard<'a, ()>,
}

/// A table file that is being written. Keys must ascend.
pub(crate) struct Draft<'a>(SstFileWriter<'a>);

impl Draft<'_> {
    /// An empty value deletes the row.
    pub fn put(&mut self, key: &RowKey, value: &[u8]) -> Result<(), Failure> {
        if value.is_empty() {
            Ok(self.0.delete(key.disk_key())?)
        } else {
            Ok(self.0.put(key.disk_key(), join_value(key.in_table(), value))?)
        }
    }
}

impl Drafts<'_> {
    /// Writes the draft of one table, with the rows that `fill` puts. They must reach over `keys`.
    pub fn write(
        &mut self,
        keys: RangeInclusive<&RowKey>,
        fill: impl FnOnce(&mut Draft<'_>) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let (tier, table) = (self.tier, keys.start().table());
        let mut options = tier.table_options(table, 0, self.budget)?;
        // A file that lies over other rows is soon rewritten. Any other goes to the last level.
        if tier.may_have_rows(keys) {
            options.set_bottommost_compression_type(DBCompressionType::None);
        }
        // No draft that was ever added has this number, since a flushed batch has followed each.
        let number = tier.db.latest_sequence_number();
        let name = format!("{}-{number}{SUFFIX}", FAMILY_NAMES[table as usize]);
        let path = tier.db.path().join(&name);
        let path = TempPath::try_from_path(&path).map_err(Failure::at(&path))?;
        let mut draft = Draft(SstFileWriter::create(&options));
        draft.0.open(&path)?;
        fill(&mut draft)?;
        draft.0.finish()?;
        self.files.push((name, path));
        Ok(())
    }

    /// Commits the rest of the checkpoint. [`ColdTier::add_drafts`] must succeed before the next.
    pub fn commit(mut self, mut batch: Batch<'_>) -> Result<(), Failure> {
        sync_directory(self.tier.db.path())?;
        let names = String::from_iter(self.files.iter().flat_map(|(name, _)| [name, " "]));
        batch.rows.put(DRAFTS_KEY, names);
        batch.commit()?;
        self.files.iter_mut().for_each(|(_, path)| path.disable_cleanup(true));
        Ok(())
    }
}

impl ColdTier {
    /// `None` if a checkpoint had better do without: each draft takes a flush, and is one more file in
    /// level 0.
    pub fn drafts(&self, budget: Budget) -> Option<Drafts<'_>> {
        if budget.is_disk_tight || self.flushes_left() < 2 {
            return None;
        }
        let _writing = self.drafts.writing.try_write()?;
        Some(Drafts { tier: self, budget, files: Vec::new(), _writing })
    }

    /// Whether there is a row among `keys`, or a tombstone.
    fn may_have_rows(&self, keys: RangeInclusive<&RowKey>) -> bool {
        let mut options = ReadOptions::default();
        options.set_max_skippable_internal_keys(1);
        let end = [&*keys.end().disk_key(), &[0]].concat();
        let search =
            self.scan_stored(options, keys.start(), end, |_, _| Ok(ControlFlow::Break(())));
        !search.is_ok_and(|end| end.is_continue())
    }

    fn draft_names(&self, options: &ReadOptions) -> Result<Vec<String>, Failure> {
        let names = self.db.get_opt(DRAFTS_KEY, options)?.unwrap_or_default();
        Ok(String::from_utf8_lossy(&names).split_terminator(' ').map(String::from).collect())
    }

    /// Whether the tier may lack some rows of its latest checkpoint.
    pub(super) fn awaits_drafts(&self) -> Result<bool, Failure> {
        Ok(!self.draft_names(&self.passing_reads)?.is_empty())
    }

    /// Completes the latest checkpoint that was committed, if it has drafts. Its rows are then durable.
    pub fn add_drafts(&self) -> Result<(), Failure> {
        let _adding = self.drafts.adding.lock();
        let names = self.draft_names(&self.passing_reads)?;
        if names.is_empty() {
            return Ok(());
        }
        self.flush()?;
        // Each is tried, so that a salvage gets those that are intact.
        names.iter().map(|name| self.add_draft(name)).fold(Ok(()), Result::and)?;
        let mut batch = self.batch(0);
        batch.rows.delete(DRAFTS_KEY);
        batch.commit()?;
        self.drafts.spent.lock().extend(names);
        Ok(())
    }

    fn add_draft(&self, name: &str) -> Result<(), Failure> {
        let path = self.db.path().join(name);
        let family = name.split_once('-').and_then(|(family, _)| self.db.cf_handle(family));
        let family = family.ok_or_else(|| Failure::at(&path)("no table has such drafts"))?;
        self.note_write(self.add_file(family, &path))
    }

    /// Adds the table file at `path`, which stays as a second link to it.
    pub(super) fn add_file(&self, family: &ColumnFamily, path: &Path) -> Result<(), Failure> {
        let c_path = CString::new(path.as_os_str().as_bytes()).map_err(Failure::at(path))?;
        loop {
            let mut error = null_mut();
            // SAFETY: the database and its family are open, and the path and the options outlive the call.
            let error = unsafe {
                let options = ffi::rocksdb_ingestexternalfileoptions_create();
                ffi::rocksdb_ingestexternalfileoptions_set_link_files(options, 1);
                ffi::rocksdb_ingest_external_file_cf(
                    self.db.as_raw_ptr(),
                    family.inner(),
                    &c_path.as_ptr(),
                    1,
                    options,
                    &raw mut error,
                );
                ffi::rocksdb_ingestexternalfileoptions_destroy(options);
                take_error(error)
            };
            match error {
                None => return Ok(()),
                // RocksDB flushes any rows that are in the file's way, and its wait may end early.
                Some(error) if error.starts_with("Operation failed. Try again") => self.flush()?,
                Some(error) => return Err(Failure::at(path)(error)),
            }
        }
    }

    /// Leaves the tier without drafts to add, until the result is dropped.
    pub(super) fn hold_drafts(&self) -> Result<RwLockReadGuard<'_, ()>, Failure> {
        let guard = self.drafts.writing.read();
        self.add_drafts().map(|()| guard)
    }

    /// Whether a copy of the tier is being made, which rules drafts out.
    pub fn is_being_copied(&self) -> bool {
        self.drafts.writing.is_locked() && !self.drafts.writing.is_locked_exclusive()
    }

    /// Whether a flush would let some drafts be deleted.
    pub fn has_spent_drafts(&self) -> bool {
        !self.drafts.spent.lock().is_empty()
    }

    pub(super) fn remove_spent_drafts(&self) -> Result<(), Failure> {
        let mut spent = self.drafts.spent.lock();
        if !spent.is_empty() {
            let named = self.draft_names(&durable_reads())?;
            for name in spent.extract_if(.., |name| !named.contains(name)) {
                // What stays is found again by the next start.
                let _ = fs::remove_file(self.db.path().join(name));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::options::Options;
    use crate::base::row::{Part, key_row};

    fn open(folder: &Path) -> ColdTier {
        ColdTier::open_without_compactions(folder, Options::default().budget()).unwrap()
    }

    fn rows() -> [RowKey; 2] {
        [key_row(1, 1, b"key"), Part::Chunk.numbered_row(2, 0)]
    }

    fn drafted<'a>(cold: &'a ColdTier, value: &[u8]) -> Drafts<'a> {
        let mut drafts = cold.drafts(Options::default().budget()).unwrap();
        for row in &rows() {
            drafts.write(row..=row, |draft| draft.put(row, value)).unwrap();
        }
        drafts
    }

    fn values(cold: &ColdTier) -> [Vec<u8>; 2] {
        rows().map(|row| cold.get(&row).unwrap().to_vec())
    }

    fn draft_count(folder: &Path) -> usize {
        DraftState::new(folder).unwrap().spent.lock().len()
    }

    /// The tier that a kill would leave now. Closing it would flush.
    fn after_kill(cold: &ColdTier) -> (ColdTier, tempfile::TempDir) {
        let shadow = crate::cold::files::create_shadow(cold.db.path()).unwrap();
        let left = open(shadow.path());
        left.add_drafts().unwrap();
        (left, shadow)
    }

    #[test]
    fn a_crash_at_any_step_leaves_all_of_a_checkpoint_or_none() {
        let folder = tempfile::tempdir().unwrap();
        let cold = open(folder.path());
        drafted(&cold, b"\0old").commit(cold.batch(0)).unwrap();
        cold.add_drafts().unwrap();
        let assert_left = |value: &[u8]| assert_eq!(values(&after_kill(&cold).0), [value; 2]);

        drafted(&cold, b"").commit(cold.batch(0)).unwrap();
        assert_left(b"\0old");
        cold.flush().unwrap();
        assert_left(b"");
        cold.add_draft(&cold.draft_names(&cold.passing_reads).unwrap()[0]).unwrap();
        assert_left(b"");
        cold.add_drafts().unwrap();
        assert_left(b"");

        let mut later = cold.batch(0);
        rows().iter().for_each(|row| later.put(row, b"\0new"));
        later.commit().and_then(|()| cold.flush()).unwrap();
        assert_left(b"\0new");
        assert_eq!(draft_count(folder.path()), 0);
    }

    #[test]
    fn a_copy_has_the_rows_of_drafts_and_a_missing_draft_is_named() {
        let (folder, copies) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let cold = open(folder.path());
        drop(drafted(&cold, b"\0abandoned"));
        assert_eq!(draft_count(folder.path()), 0);

        drafted(&cold, b"\0row").commit(cold.batch(0)).unwrap();
        cold.copy_to(&copies.path().join("copy")).unwrap();
        let copy = open(&copies.path().join("copy"));
        assert!(!copy.awaits_drafts().unwrap());
        assert_eq!(values(&copy), [b"\0row"; 2]);

        drafted(&cold, b"\0lost").commit(cold.batch(0)).unwrap();
        let name = &cold.draft_names(&cold.passing_reads).unwrap()[1];
        fs::remove_file(folder.path().join(name)).unwrap();
        assert!(cold.add_drafts().unwrap_err().to_string().contains(name));
    }
}
