//! Reads rows from the cold tier: one, a batch, or all under a prefix.

use std::cmp::Ordering;
use std::ops::ControlFlow;
use std::sync::atomic::Ordering::Relaxed;

use rocksdb::{DBPinnableSlice, ReadOptions};

use super::{ColdSnapshot, ColdTier, end_of};
use crate::base::disk_key;
use crate::base::error::Failure;
use crate::base::row::{RowKey, Table, Value};
use crate::compression::is_compressed;

/// The rows of one read from RocksDB.
const BATCH_LEN_MAX: usize = 32;

/// The fewest neighbouring rows for which an iterator beats point lookups. It must seek in every
/// level, whereas filters let a lookup skip most. It also pays only while it passes few other rows.
pub(crate) const NEIGHBOURS_MIN: usize = 12;
const OTHER_ROWS_PER_KEY: usize = 8;

fn split_value<'a>(key: &[u8], stored: &'a [u8]) -> Result<(&'a [u8], &'a [u8]), Failure> {
    disk_key::split_value(key, stored)
        .ok_or_else(|| Failure::new("a row lacks the rest of its key"))
}

impl ColdTier {
    pub fn get(&self, key: &RowKey) -> Result<Value, Failure> {
        self.get_with(key, &self.passing_reads)
    }

    /// The row as it is stored, or `None` if the answer would take a read from the disk.
    pub fn get_from_memory(&self, key: &RowKey) -> Option<Value> {
        self.get_stored(key, &self.memory_reads).ok()
    }

    pub fn get_with(&self, key: &RowKey, options: &ReadOptions) -> Result<Value, Failure> {
        self.dictionaries().plain_value(key.table(), self.get_stored(key, options)?)
    }

    fn get_stored(&self, key: &RowKey, options: &ReadOptions) -> Result<Value, Failure> {
        let family = self.family(key.table());
        let found = self.db.get_pinned_cf_opt(family, key.disk_key(), options);
        if self.caching.wants_repeat() {
            let _ = self.db.get_pinned_cf(family, key.disk_key());
        }
        self.stored_value(key, found)
    }

    fn stored_value(
        &self,
        key: &RowKey,
        found: Result<Option<DBPinnableSlice<'_>>, rocksdb::Error>,
    ) -> Result<Value, Failure> {
        match found.map_err(|error| self.explain(error))? {
            Some(stored) => Ok(split_value(key.in_table(), &stored)?.1.into()),
            None => Ok(Value::ABSENT),
        }
    }

    /// How many rows of `table` are likely to fit in `bytes`, judging by those loaded lately.
    pub fn rows_within(&self, table: Table, bytes: usize) -> usize {
        (bytes / self.longest_loaded[table as usize].load(Relaxed).max(1)).max(1)
    }

    /// Reads sorted, distinct `keys` in batches, for the hot tier: rows stay compressed. Gives up on
    /// the rest after about `bytes_max`.
    pub fn get_many(&self, keys: &[RowKey], bytes_max: usize) -> Result<Vec<Value>, Failure> {
        let values = self.get_in_batches(keys, bytes_max, BATCH_LEN_MAX, &self.passing_reads)?;
        let mut longest = [0; Table::ALL.len()];
        for (key, value) in keys.iter().zip(&values) {
            longest[key.table() as usize] = value.len().max(longest[key.table() as usize]);
        }
        for (lately, now) in self.longest_loaded.iter().zip(longest).filter(|(_, now)| *now > 0) {
            lately.store(now.max(lately.load(Relaxed) / 16 * 15), Relaxed);
        }
        Ok(values)
    }

    /// Like [`ColdTier::get_many`], for plain rows that may never be needed. The first batch has one.
    pub fn read_ahead(
        &self,
        keys: &[RowKey],
        bytes_max: usize,
        snapshot: Option<&ColdSnapshot>,
    ) -> Result<Vec<Value>, Failure> {
        let options = snapshot.map_or(&self.passing_reads, ColdSnapshot::reads);
        let rows = keys.iter().zip(self.get_in_batches(keys, bytes_max, 1, options)?);
        rows.map(|(key, stored)| self.dictionaries().plain_value(key.table(), stored)).collect()
    }

    /// Like [`ColdTier::read_ahead`], for keys of one table with few other rows between them. One walk
    /// is several times cheaper than a lookup for each.
    pub fn get_neighbours(
        &self,
        keys: &[RowKey],
        bytes_max: usize,
        snapshot: Option<&ColdSnapshot>,
    ) -> Result<Vec<Value>, Failure> {
        let (Some(first), Some(last)) = (keys.first(), keys.last()) else { return Ok(Vec::new()) };
        let mut values = Vec::with_capacity(keys.len());
        let mut bytes = 0;
        let mut options = snapshot.map_or_else(ReadOptions::default, ColdSnapshot::new_reads);
        options.fill_cache(false);
        options.set_iterate_upper_bound([&*last.disk_key(), &[0]].concat());
        // A mass deletion may have left any number of tombstones, or of rows that are yet to go.
        options.set_max_skippable_internal_keys(OTHER_ROWS_PER_KEY as u64 * 16);
        let mut steps_left = OTHER_ROWS_PER_KEY * keys.len();
        let mut rows = self.db.raw_iterator_cf_opt(self.family(first.table()), options);
        rows.seek(first.disk_key());
        self.cache_indexes_at(first);
        while let Some((key, stored)) = rows.item()
            && let Some(wanted) = keys.get(values.len())
            && steps_left > 0
        {
            match key.cmp(&wanted.disk_key()) {
                Ordering::Less => steps_left -= 1,
                Ordering::Equal => {
                    let stored = split_value(key, stored)?.1;
                    values.push(self.dictionaries().plain(wanted.table(), stored)?);
                    bytes += stored.len();
                    if bytes > bytes_max {
                        return Ok(values);
                    }
                }
                Ordering::Greater => {
                    values.push(Value::ABSENT);
                    continue;
                }
            }
            rows.next();
        }
        // Point lookups read any keys that the iterator did not reach, and report any error that
        // stopped it.
        let rest = &keys[values.len()..];
        values.extend(self.read_ahead(rest, bytes_max - bytes, snapshot)?);
        Ok(values)
    }

    /// A whole batch is in memory at once, so batches grow only while the rows read so far suggest
    /// that the next will fit in `bytes_max`.
    fn get_in_batches(
        &self,
        keys: &[RowKey],
        bytes_max: usize,
        mut batch_len: usize,
        options: &ReadOptions,
    ) -> Result<Vec<Value>, Failure> {
        debug_assert!(keys.is_sorted_by(|a, b| a < b), "RocksDB is told that the keys are sorted");
        if let [key] = keys {
            return Ok(vec![self.get_stored(key, options)?]);
        }
        let (mut values, mut bytes, mut longest) = (Vec::with_capacity(keys.len()), 0, 1);
        for mut rest in keys.chunk_by(|a, b| a.table() == b.table()) {
            while let Some(batch @ [first, ..]) = rest.split_off(..batch_len.min(rest.len())) {
                let family = self.family(first.table());
                let disk_keys = Vec::from_iter(batch.iter().map(RowKey::disk_key));
                let found = self.db.batched_multi_get_cf_opt(family, &disk_keys, true, options);
                if self.caching.wants_repeat() {
                    self.db.batched_multi_get_cf(family, &disk_keys, true);
                }
                for (key, found) in batch.iter().zip(found) {
                    let value = self.stored_value(key, found)?;
                    (bytes, longest) = (bytes + value.len(), longest.max(value.len()));
                    values.push(value);
                    if bytes > bytes_max {
                        return Ok(values);
                    }
                }
                batch_len =
                    ((bytes_max - bytes) / longest).min(2 * batch_len).clamp(1, BATCH_LEN_MAX);
            }
        }
        Ok(values)
    }

    /// Visits the rows under `prefix` from `from` on, as they are when the scan starts.
    pub fn scan<B>(
        &self,
        prefix: &RowKey,
        from: &RowKey,
        visit: impl FnMut(RowKey, &[u8]) -> ControlFlow<B>,
    ) -> Result<ControlFlow<B>, Failure> {
        self.scan_with(ReadOptions::default(), prefix, from, visit)
    }

    pub fn scan_with<B>(
        &self,
        options: ReadOptions,
        prefix: &RowKey,
        from: &RowKey,
        visit: impl FnMut(RowKey, &[u8]) -> ControlFlow<B>,
    ) -> Result<ControlFlow<B>, Failure> {
        self.scan_between(options, from, end_of(prefix), visit)
    }

    /// Visits the rows from `from` up to the disk key `end`.
    pub fn scan_between<B>(
        &self,
        options: ReadOptions,
        from: &RowKey,
        end: Vec<u8>,
        mut visit: impl FnMut(RowKey, &[u8]) -> ControlFlow<B>,
    ) -> Result<ControlFlow<B>, Failure> {
        self.scan_stored(options, from, end, |key, stored| {
            if !is_compressed(from.table(), stored) {
                return Ok(visit(key, stored));
            }
            Ok(visit(key, &self.dictionaries().plain(from.table(), stored)?))
        })
    }

    /// Like [`ColdTier::scan_between`], but rows stay compressed.
    pub fn scan_stored<B>(
        &self,
        mut options: ReadOptions,
        from: &RowKey,
        end: Vec<u8>,
        mut visit: impl FnMut(RowKey, &[u8]) -> Result<ControlFlow<B>, Failure>,
    ) -> Result<ControlFlow<B>, Failure> {
        options.fill_cache(false);
        options.set_iterate_upper_bound(end);
        let mut rows = self.db.raw_iterator_cf_opt(self.family(from.table()), options);
        rows.seek(from.disk_key());
        self.cache_indexes_at(from);
        while let Some((key, stored)) = rows.item() {
            let (rest, value) = split_value(key, stored)?;
            if let stop @ ControlFlow::Break(_) =
                visit(RowKey::from_disk(from.table(), key, rest), value)?
            {
                return Ok(stop);
            }
            rows.next();
        }
        rows.status().map_err(|error| self.explain(error))?;
        Ok(ControlFlow::Continue(()))
    }

    /// Repeats a seek to `key` for the block cache, if that has missed an index.
    fn cache_indexes_at(&self, key: &RowKey) {
        if !self.caching.wants_repeat() {
            return;
        }
        let mut options = ReadOptions::default();
        // An empty range opens the files and passes no row, so no tombstone counts against the scan.
        options.set_iterate_upper_bound(key.disk_key());
        self.db.raw_iterator_cf_opt(self.family(key.table()), options).seek(key.disk_key());
    }

    /// Up to `most` rows under `prefix`, from `from` on.
    pub fn rows(
        &self,
        prefix: &RowKey,
        from: &RowKey,
        most: usize,
    ) -> Result<Vec<(RowKey, Value)>, Failure> {
        let mut rows = Vec::new();
        let _ = self.scan(prefix, from, |key, value| {
            rows.push((key, value.into()));
            if rows.len() < most { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        Ok(rows)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::row::Part;

    #[test]
    fn neighbours_are_read_right_among_any_gaps_and_tombstones() {
        let directory = tempfile::tempdir().unwrap();
        let cold = ColdTier::open(directory.path(), crate::Options::default().budget()).unwrap();
        let row = |number: u32| Part::SubKey.row(7, &number.to_be_bytes(), &[]);
        let is_stored =
            |number: u32| !number.is_multiple_of(5) && matches!(number, ..1000 | 2000..3000);
        let value = |number: u32| if is_stored(number) { vec![number as u8; 9] } else { vec![] };
        let mut batch = cold.batch(0);
        for number in 0..3000 {
            batch.put(&row(number), &value(number));
        }
        batch.commit().unwrap();
        for (numbers, step) in
            [(0..40, 1), (0..900, 3), (0..900, 40), (980..2020, 1), (2990..3020, 1)]
        {
            let keys = Vec::from_iter(numbers.clone().step_by(step).map(row));
            let values = cold.get_neighbours(&keys, usize::MAX, None).unwrap();
            let expected = Vec::from_iter(numbers.step_by(step).map(value));
            assert_eq!(Vec::from_iter(values.iter().map(|value| value.to_vec())), expected);
        }
        let keys = Vec::from_iter((1..100).map(row));
        assert_eq!(cold.get_neighbours(&keys, 20, None).unwrap().len(), 3);
    }
}
