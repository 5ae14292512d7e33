//! Reads every row that is still certain from a cold tier with damaged files.
//!
//! A scan merges all table files, so it fails throughout the range of a bad block: a *hole*. Other
//! files may have sound rows there. Their keys are found in a second database that lacks the damaged
//! files. Each is then looked up in the whole tier, where the lookup fails if the bad block may hold
//! a newer value or a deletion. So no outdated value comes back.

use std::fs::File;
use std::io::Write;
use std::ops::Range;

use prost::encoding::encode_varint;
use rocksdb::{DB, LiveFile, ReadOptions};
use tempfile::TempDir;

use super::files::{create_shadow, current_manifest};
use super::{ColdTier, FAMILY_NAMES, end_of, families, manifest};
use crate::base::disk_key::split_value;
use crate::base::error::Failure;
use crate::base::row::{RowKey, Table};

/// Is given a row with its value, or with the reason why that is not known.
pub(crate) type Visit<'v> = dyn FnMut(RowKey, Result<&[u8], Failure>) -> Result<(), Failure> + 'v;

/// A range of keys, as they are on disk, that no scan can pass.
pub(crate) struct Hole {
    keys: Range<Vec<u8>>,
    pub cause: Failure,
}

/// Reads one table of a tier that is flushed, and that nobody writes to.
pub(crate) struct Sifter<'a> {
    tier: &'a ColdTier,
    table: Table,
    damaged: Vec<LiveFile>,
    /// The tier without the damaged files, once there are any.
    rest: Option<(DB, TempDir)>,
}

impl<'a> Sifter<'a> {
    pub fn new(tier: &'a ColdTier, table: Table) -> Self {
        Self { tier, table, damaged: Vec::new(), rest: None }
    }

    /// Visits the rows under `prefix` that can be found. Others may have been in the holes.
    pub fn scan(&mut self, prefix: &RowKey, visit: &mut Visit<'_>) -> Result<Vec<Hole>, Failure> {
        self.scan_between(prefix, end_of(prefix), visit)
    }

    /// Like [`Sifter::scan`], for the rows from `start` up to the disk key `end`.
    pub fn scan_between(
        &mut self,
        start: &RowKey,
        end: Vec<u8>,
        visit: &mut Visit<'_>,
    ) -> Result<Vec<Hole>, Failure> {
        let (tier, table) = (self.tier, self.table);
        let mut walk = Walk { db: &tier.db, table, keys: start.in_table().into()..end };
        let mut holes = Vec::new();
        while let Some(error) =
            walk.run(true, &mut |row, stored| match tier.dictionaries().plain(table, stored) {
                Ok(value) => visit(row, Ok(&value)),
                Err(failure) => visit(row, Err(failure)),
            })?
        {
            let cause = blame(tier, error)?;
            let start = walk.keys.start.clone();
            walk.skip_hole();
            let hole = Hole { keys: start..walk.keys.start.clone(), cause };
            self.leave_out(&hole.cause)?;
            self.search(hole.keys.clone(), visit)?;
            holes.push(hole);
        }
        Ok(holes)
    }

    /// Visits the rows that sound files have among `keys`.
    fn search(&mut self, mut keys: Range<Vec<u8>>, visit: &mut Visit<'_>) -> Result<(), Failure> {
        let tier = self.tier;
        while let Some((db, _)) = &self.rest {
            let mut walk = Walk { db, table: self.table, keys };
            let stop = walk.run(true, &mut |row, _| match tier.get(&row) {
                Ok(value) if value.is_empty() => Ok(()),
                Ok(value) => visit(row, Ok(&value)),
                Err(failure) => visit(row, Err(failure)),
            })?;
            let Some(error) = stop else { break };
            let cause = blame(tier, error)?;
            if self.newly_damaged(&cause).is_none() {
                walk.skip_hole();
            }
            keys = walk.keys;
            self.leave_out(&cause)?;
        }
        Ok(())
    }

    fn newly_damaged(&self, cause: &Failure) -> Option<LiveFile> {
        let text = cause.to_string();
        let file = self.tier.files_of(self.table).into_iter().find(|it| text.contains(&it.name))?;
        self.damaged.iter().all(|known| known.name != file.name).then_some(file)
    }

    /// Opens the second database anew if `cause` names a table file that it still has.
    fn leave_out(&mut self, cause: &Failure) -> Result<(), Failure> {
        let Some(file) = self.newly_damaged(cause) else { return Ok(()) };
        self.damaged.push(file);
        self.rest = None;
        let folder = create_shadow(self.tier.db.path())?;
        let path = current_manifest(folder.path())?;
        let append = || {
            let mut list = File::options().append(true).open(&path)?;
            for file in &self.damaged {
                let len = list.metadata()?.len();
                list.write_all(&manifest::record_at(len, &removal_of(self.table, file)))?;
            }
            std::io::Result::Ok(())
        };
        append().map_err(Failure::at(&path))?;
        let mut options = rocksdb::Options::default();
        options.set_paranoid_checks(false);
        options.set_max_open_files(64);
        let db = DB::open_cf_descriptors_read_only(&options, &folder, families(&options), false)?;
        self.rest = Some((db, folder));
        Ok(())
    }

    /// Visits what seem to be the keys in a hole, by reading it without checksums. They may be wrong.
    pub fn guess_keys(&self, hole: &Hole, mut visit: impl FnMut(RowKey)) {
        let mut walk = Walk { db: &self.tier.db, table: self.table, keys: hole.keys.clone() };
        let _ = walk.run(false, &mut |row, _| {
            visit(row);
            Ok(())
        });
    }
}

/// Names the file that caused `error`. It fails instead if the machine is at fault, not the data.
fn blame(tier: &ColdTier, error: rocksdb::Error) -> Result<Failure, Failure> {
    let cause = tier.explain(error);
    if cause.is_environmental() { Err(cause) } else { Ok(cause) }
}

/// The entry of RocksDB's `MANIFEST` that removes a table file.
fn removal_of(table: Table, file: &LiveFile) -> Vec<u8> {
    const COLUMN_FAMILY: u64 = 200;
    const DELETED_FILE: u64 = 6;
    // RocksDB numbers the families in the order of their creation, after the default one.
    let family = table as u64 + 1;
    let number = file.name.trim_matches(|it: char| !it.is_ascii_digit()).parse().unwrap_or(0);
    let mut entry = Vec::new();
    for word in [COLUMN_FAMILY, family, DELETED_FILE, file.level as u64, number] {
        encode_varint(word, &mut entry);
    }
    entry
}

struct Walk<'a> {
    db: &'a DB,
    table: Table,
    /// The keys that are left.
    keys: Range<Vec<u8>>,
}

/// Is given a row, and its value as it is stored.
type VisitStored<'v> = dyn FnMut(RowKey, &[u8]) -> Result<(), Failure> + 'v;

impl<'a> Walk<'a> {
    fn rows_from(&self, key: &[u8], verifies: bool) -> rocksdb::DBRawIterator<'a> {
        let mut options = ReadOptions::default();
        options.fill_cache(false);
        options.set_verify_checksums(verifies);
        options.set_iterate_upper_bound(self.keys.end.clone());
        let family = self.db.cf_handle(FAMILY_NAMES[self.table as usize]);
        let family = family.expect("every family is opened with the database");
        let mut rows = self.db.raw_iterator_cf_opt(family, options);
        rows.seek(key);
        rows
    }

    /// Visits rows up to the end, or up to an error of RocksDB's, which is returned.
    fn run(
        &mut self,
        verifies: bool,
        visit: &mut VisitStored<'_>,
    ) -> Result<Option<rocksdb::Error>, Failure> {
        if self.keys.is_empty() {
            return Ok(None);
        }
        let mut rows = self.rows_from(&self.keys.start, verifies);
        while let Some((key, stored)) = rows.item() {
            if let Some((rest, value)) = split_value(key, stored) {
                visit(RowKey::from_disk(self.table, key, rest), value)?;
            }
            self.keys.start = [key, &[0]].concat();
            rows.next();
        }
        Ok(rows.status().err())
    }

    /// Moves on to the first key from which a scan works again. It takes keys' leading bytes for
    /// numbers, probes in growing steps, and then bisects the last step.
    fn skip_hole(&mut self) {
        let key_of = |number: u128| {
            let bytes = number.to_be_bytes();
            bytes[..bytes.len() - number.trailing_zeros() as usize / 8].to_vec()
        };
        let works = |number| {
            let key = key_of(number);
            key >= self.keys.end || self.rows_from(&key, true).status().is_ok()
        };
        let mut leading = self.keys.start.clone();
        leading.resize(size_of::<u128>(), 0);
        let mut bad = u128::from_be_bytes(leading.as_chunks().0[0]);
        let mut step = 1;
        while !works(bad.saturating_add(step)) {
            bad += step;
            step += step / 4 + 1;
        }
        let mut good = bad.saturating_add(step);
        while good - bad > 1 {
            let middle = bad.midpoint(good);
            if works(middle) { good = middle } else { bad = middle }
        }
        self.keys.start = key_of(good).min(self.keys.end.clone());
    }
}
