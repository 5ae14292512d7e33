//! The hot tier: rows held in memory in front of the cold tier.
//!
//! A row is *dirty* (written since the last checkpoint), *frozen* (on its way to the cold tier) or *clean*
//! (equal to the cold tier's), and is looked for in that order. Only clean rows are dropped, so
//! dropping a row never writes, and a row that is not here is current on disk.
//!
//! A clean row that is written stays where it is, out of date but hidden by the dirty one, until
//! the checkpoint replaces it. So a rollback has nothing to put back.
//!
//! A row may be written while a disk read of it is under way. The written row stays here at least
//! until the [`Epoch`] advances. So the read's result is safe to use if the tier still lacks the
//! row and the epoch has not changed.

mod clean;
mod coverage;
mod dirty;
mod mark;
mod row_map;

use std::hint::black_box;
use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

pub use self::clean::{CURVE_FACTORS, PerFactor};
use self::clean::{CleanRows, PROBATION_BYTES_MIN, Source};
pub(crate) use self::clean::{Curve, Heat, Listed, row_weight};
use self::dirty::NewKeys;
pub(crate) use self::dirty::{DirtyRow, DirtyRows, OnDisk};
pub(crate) use self::mark::CommandId;
use self::mark::Mark;
use crate::base::row::{Id, Identity, RowKey, Table, Value};
use crate::base::units::Position;
use crate::compression::Dictionaries;

/// The number of checkpoints that have reached the cold tier.
pub(crate) type Epoch = u64;

/// Rows are found and added in batches of this many, so that the processor's cache misses overlap.
pub(crate) const BATCH_LEN: usize = 16;

/// Clean rows may take this much, however little the limit leaves them.
const CLEAN_BYTES_MIN: usize = 2 * PROBATION_BYTES_MIN;

/// About what a row takes in a batch or a memtable, beside its value.
const COPIED_ROW_OVERHEAD: usize = 64;

pub(crate) struct HotTier {
    dirty: DirtyRows,
    dirty_new_keys: NewKeys,
    dirty_bytes: usize,
    frozen: Option<Arc<DirtyRows>>,
    frozen_new_keys: NewKeys,
    frozen_bytes: usize,
    clean: CleanRows,
    epoch: Epoch,
    /// Bytes for all three kinds of row.
    pub limit: usize,
}

impl HotTier {
    pub fn new(limit: usize, dictionaries: Arc<Dictionaries>) -> Self {
        Self {
            dirty: DirtyRows::default(),
            dirty_new_keys: NewKeys::default(),
            dirty_bytes: 0,
            frozen: None,
            frozen_new_keys: NewKeys::default(),
            frozen_bytes: 0,
            clean: CleanRows::new(dictionaries),
            epoch: 0,
            limit,
        }
    }

    pub fn epoch(&self) -> Epoch {
        self.epoch
    }

    pub fn bytes(&self) -> usize {
        self.unsaved_bytes() + self.clean.bytes()
    }

    pub fn dirty_bytes(&self) -> usize {
        self.dirty_bytes
    }

    /// Dirty and frozen rows.
    pub fn unsaved_bytes(&self) -> usize {
        self.dirty_bytes + self.frozen_bytes
    }

    pub fn dirty_len(&self) -> usize {
        self.dirty.len()
    }

    /// See [`row_map::RowMap::growth_bytes`].
    pub fn growth_bytes(&self) -> usize {
        self.dirty.growth_bytes()
    }

    /// About what one copy of the dirty rows will take on its way to the disk.
    pub fn dirty_copy_bytes(&self) -> usize {
        self.dirty_bytes - self.dirty.len() * (dirty::ROW_OVERHEAD - COPIED_ROW_OVERHEAD)
    }

    /// The row's value and the journal position that it depends on; `None` if only the disk knows.
    /// A value that is to be kept needs [`Value::into_owned`].
    #[inline]
    pub fn get(&self, key: &RowKey, user: CommandId) -> Option<(Value, Position)> {
        let (curve, hash) = (&self.clean.curve, key.hash_word());
        if let Some(row) = self.unsaved_row(key) {
            row.note_use(user);
            if curve.wants(hash, user) && key.table().is_cached() {
                curve.note_use(hash, user, (key.identity(), &row.value), Source::Unsaved);
            }
            return Some((row.value.clone(), row.position));
        }
        let Some(held) = self.clean.find(key) else {
            return self.is_covered(key).then_some((Value::ABSENT, 0));
        };
        held.note_use(user);
        if curve.wants(hash, user) {
            curve.note_use(hash, user, (key.identity(), held.stored()), Source::Clean);
        }
        Some((held.value()?, 0))
    }

    /// Like [`HotTier::get`] for a batch of rows, whose values go to `found`. Returns the latest
    /// position that any depends on.
    pub fn get_all(
        &self,
        keys: &[RowKey],
        user: CommandId,
        found: &mut [Option<Value>],
    ) -> Position {
        let hashes = || keys.iter().map(RowKey::hash_word);
        black_box(
            hashes().fold(0, |sum, hash| sum ^ self.dirty.touch(hash) ^ self.clean.touch(hash)),
        );
        black_box(hashes().fold(0, |sum, hash| {
            sum ^ match self.dirty.guess(hash) {
                Some((key, row)) => key.hash_word() ^ row.position,
                None => self.clean.touch_record(hash),
            }
        }));
        // Sharing a dirty value changes a count that lies just before its bytes.
        let dirty = hashes().filter_map(|hash| self.dirty.guess(hash));
        black_box(dirty.fold(0, |sum, (_, row)| sum ^ row.value.first().unwrap_or(&0)));
        let mut latest = 0;
        for (key, found) in keys.iter().zip(found) {
            *found = self.get(key, user).map(|(value, position)| {
                latest = position.max(latest);
                value
            });
        }
        latest
    }

    /// Draws into the processor's cache what it takes to make new rows dirty.
    #[inline]
    pub fn expect_writes<'k>(&self, keys: impl Iterator<Item = &'k RowKey>) {
        black_box(keys.fold(0, |sum, key| sum ^ self.dirty.touch(key.hash_word())));
    }

    /// Whether the row's value is known without the disk.
    #[inline]
    pub fn contains(&self, key: &RowKey) -> bool {
        self.is_covered(key) || self.unsaved_row(key).is_some() || self.clean.find(key).is_some()
    }

    /// Whether the row is absent unless it is held. See [`coverage`].
    #[inline]
    pub fn is_covered(&self, key: &RowKey) -> bool {
        self.clean.coverage.includes(key.identity())
    }

    /// Notes that the cold tier may have rows of `table` that never were here, under ids below `end`.
    pub fn note_cold_rows(&mut self, table: Table, end: Id) {
        self.clean.coverage.exclude_below(table, end);
    }

    /// Finds up to `N` rows by their keys' hashes, and draws the start of each into the processor's
    /// cache, with the misses overlapped. A value may be compressed, and rarely it is another row's.
    #[inline]
    pub fn guess_all<const N: usize>(&self, hashes: &[u64]) -> [Option<&[u8]>; N] {
        let mut unsaved = [None; N];
        let mut sum = hashes.iter().fold(0, |sum, hash| sum ^ self.dirty.touch(*hash));
        for (guess, &hash) in unsaved.iter_mut().zip(hashes) {
            *guess = self.dirty.guess(hash).or_else(|| self.frozen.as_ref()?.guess(hash));
            sum ^= match guess {
                Some((key, row)) => key.hash_word() ^ row.position,
                None => self.clean.touch(hash),
            };
        }
        for (_, &hash) in unsaved.iter().zip(hashes).filter(|(guess, _)| guess.is_none()) {
            sum ^= self.clean.touch_record(hash);
        }
        let mut values = [None; N];
        for ((value, guess), &hash) in values.iter_mut().zip(unsaved).zip(hashes) {
            *value = match guess {
                Some((_, row)) => Some(&*row.value),
                None => self.clean.guess(hash),
            };
        }
        for value in values.iter().flatten().filter(|value| !value.is_empty()) {
            // A fixed number of reads leaves no branch to mispredict between the misses.
            let lines = (0..5).map(|line| value[(line * 64).min(value.len() - 1)]);
            sum ^= u64::from(lines.fold(0, |sum, byte| sum ^ byte));
        }
        black_box(sum);
        values
    }

    /// Those of `items` whose rows are cold, and it draws the others into the processor's cache. It
    /// goes by the `hash` of each row's key, so it rarely leaves a cold one out.
    #[inline]
    pub fn likely_cold<T>(
        &self,
        mut items: impl Iterator<Item = T>,
        hash: impl Fn(&T) -> u64,
    ) -> impl Iterator<Item = T> {
        let batches = std::iter::from_fn(move || {
            let mut batch = SmallVec::<[T; BATCH_LEN]>::from_iter(items.by_ref().take(BATCH_LEN));
            let hashes = SmallVec::<[u64; BATCH_LEN]>::from_iter(batch.iter().map(&hash));
            let mut guesses = self.guess_all::<BATCH_LEN>(&hashes).into_iter();
            batch.retain(|_| guesses.next().flatten().is_none());
            (!hashes.is_empty()).then_some(batch)
        });
        batches.flatten()
    }

    /// The row's value if it is dirty or frozen, in which case the cold tier's may be out of date.
    #[inline]
    pub fn unsaved(&self, key: &RowKey) -> Option<&Value> {
        self.unsaved_row(key).map(|row| &row.value)
    }

    #[inline]
    fn unsaved_row(&self, key: &RowKey) -> Option<&DirtyRow> {
        self.dirty.get(key).or_else(|| self.frozen_row(key))
    }

    #[inline]
    fn frozen_row(&self, key: &RowKey) -> Option<&DirtyRow> {
        self.frozen.as_ref()?.get(key)
    }

    /// Adds rows that were read from the disk at epoch `read_at`, compressed or not, except any that
    /// may have been written since. Returns how many were added.
    pub fn fill(&mut self, rows: &[(RowKey, Value)], read_at: Epoch) -> u64 {
        if read_at != self.epoch {
            return 0;
        }
        let mut added = 0;
        for batch in rows.chunks(BATCH_LEN) {
            // The values were read on another core, so they miss this one's cache too.
            black_box(batch.iter().fold(0, |sum, (key, value)| {
                sum ^ self.clean.touch_for_admitting(key) ^ u64::from(*value.first().unwrap_or(&0))
            }));
            for (key, value) in batch {
                debug_assert!(key.table().is_cached(), "no checkpoint would replace this row");
                if !self.contains(key) {
                    self.clean.admit(key, value);
                    added += 1;
                }
            }
        }
        added
    }

    /// Makes sure that a row stays for a round, and returns its bytes. `None` if it is not held.
    pub fn keep(&self, key: &RowKey) -> Option<usize> {
        let unsaved = || Some(row_weight(key.identity(), self.unsaved(key)?.len()));
        self.clean.keep(key).or_else(unsaved)
    }

    /// Like [`HotTier::fill`], for a row that is to stay for a round although nothing uses it. The
    /// caller must check the epoch. Returns the row's bytes.
    pub fn preload(&mut self, key: &RowKey, stored: &Value) -> usize {
        debug_assert!(key.table().is_cached(), "no checkpoint would replace this row");
        self.keep(key).unwrap_or_else(|| {
            self.clean.preload(key, stored);
            row_weight(key.identity(), stored.len())
        })
    }

    /// The bytes that a row takes here, if any.
    pub fn bytes_of(&self, key: &RowKey) -> usize {
        let clean = self.clean.find(key).map(|held| row_weight(key.identity(), held.stored_len()));
        clean.unwrap_or(0) + self.unsaved(key).map_or(0, |value| dirty::weight(key, value))
    }

    /// Visits about `most` clean rows from `cursor` on, and returns the next cursor unless that was
    /// all. A walk starts at 0.
    pub fn list(&self, cursor: u32, most: usize, visit: impl FnMut(Listed<'_>)) -> Option<u32> {
        self.clean.list(cursor, most, visit)
    }

    /// The dirty rows with their bytes, from the one at `index` on.
    pub fn list_dirty(&self, index: usize) -> impl Iterator<Item = (Identity<'_>, usize)> {
        let rows = self.dirty.iter().skip(index);
        rows.map(|(key, row)| (key.identity(), dirty::weight(key, &row.value)))
    }

    pub fn curve(&self) -> &Curve {
        &self.clean.curve
    }

    /// Gives the curve the bytes that clean rows would have at each of its sizes, and the store's
    /// count of lookups.
    pub fn update_curve(&mut self, limits: PerFactor<usize>, lookups: u64) {
        self.clean.update_curve(limits.map(|limit| limit.max(CLEAN_BYTES_MIN)), lookups);
    }

    /// Pins a row that is not dirty for writing, and returns its index. Its value starts out absent.
    /// `on_disk` describes the row if it is not held.
    #[inline]
    pub fn make_dirty(&mut self, key: &RowKey, on_disk: OnDisk) -> usize {
        let known = |position, len, mark| {
            DirtyRow::new(position, if len == 0 { OnDisk::No } else { OnDisk::Yes }, len, mark)
        };
        let row = if let Some(frozen) = self.frozen_row(key) {
            known(frozen.position, frozen.value.len(), frozen.mark())
        } else if key.table().is_cached()
            && on_disk != OnDisk::No
            && let Some(held) = self.clean.find(key)
        {
            known(0, held.stored_len(), held.standing())
        } else {
            let on_disk = if self.is_covered(key) { OnDisk::No } else { on_disk };
            DirtyRow::new(0, on_disk, 0, Mark::UNUSED)
        };
        self.dirty_bytes += dirty::weight(key, &row.value);
        self.dirty.push(key.clone(), row)
    }

    /// Undoes the latest [`HotTier::make_dirty`].
    pub fn unmake_dirty(&mut self) {
        let (key, row) = self.dirty.pop().expect("the transaction has made a row dirty");
        self.dirty_bytes -= dirty::weight(&key, &row.value);
        self.dirty_new_keys.forget_from(self.dirty.len());
    }

    pub fn dirty_index(&self, key: &RowKey) -> Option<usize> {
        self.dirty.index_of(key)
    }

    pub fn dirty_value(&self, index: usize) -> &Value {
        &self.dirty[index].1.value
    }

    /// Changes a dirty row, and returns its former position with the result of `change`.
    #[inline]
    pub fn edit<T>(
        &mut self,
        index: usize,
        position: Position,
        change: impl FnOnce(&mut Value) -> T,
    ) -> (Position, T) {
        let row = self.dirty.value_mut(index);
        self.dirty_bytes -= row.value.heap_size();
        let result = change(&mut row.value);
        self.dirty_bytes += row.value.heap_size();
        (std::mem::replace(&mut row.position, position), result)
    }

    /// Starts a checkpoint. `next` is the empty map for later writes, allocated off the lock.
    pub fn freeze(&mut self, next: DirtyRows) -> Arc<DirtyRows> {
        assert!(self.frozen.is_none(), "one checkpoint runs at a time");
        self.frozen_bytes = std::mem::take(&mut self.dirty_bytes);
        self.frozen_new_keys = std::mem::take(&mut self.dirty_new_keys);
        self.frozen.insert(Arc::new(std::mem::replace(&mut self.dirty, next))).clone()
    }

    /// Notes that the frozen rows have reached the cold tier.
    pub fn advance_epoch(&mut self) {
        self.epoch += 1;
    }

    /// Keeps some of the frozen rows, now on disk, as clean ones. Garbage is not kept.
    pub fn thaw(&mut self, indexes: Range<usize>, is_garbage: impl Fn(&RowKey) -> bool) {
        let Some(frozen) = &self.frozen else { return };
        for batch in frozen[indexes].chunks(BATCH_LEN) {
            let kept = batch.iter().filter(|(key, _)| key.table().is_cached() && !is_garbage(key));
            let kept = SmallVec::<[_; BATCH_LEN]>::from_iter(kept);
            let cached = || kept.iter();
            black_box(cached().fold(0, |sum, (key, _)| sum ^ self.clean.touch(key.hash_word())));
            black_box(cached().fold(0, |sum, (key, row)| {
                sum ^ self.clean.touch_record(key.hash_word())
                    ^ u64::from(*row.value.first().unwrap_or(&0))
            }));
            for (key, row) in cached() {
                self.clean.replace(key, &row.value, row.mark());
            }
        }
    }

    /// Ends a checkpoint whose rows are all thawed. The caller frees the result, off the lock.
    pub fn end_checkpoint(&mut self) -> impl Sized + use<> {
        self.frozen_bytes = 0;
        (self.frozen.take(), std::mem::take(&mut self.frozen_new_keys))
    }

    /// Does about `work` rows' work, and tells whether the tier is now as small as it should be.
    #[inline]
    pub fn shrink(&mut self, work: usize) -> bool {
        let limit = self.limit.saturating_sub(self.unsaved_bytes());
        self.clean.shrink(limit.max(CLEAN_BYTES_MIN), work)
    }

    /// Does about `work` rows' work, and tells whether no clean row is left.
    pub fn drop_clean(&mut self, work: usize) -> bool {
        let is_empty = self.clean.shrink(0, work);
        if is_empty {
            self.clean.curve.drop_rows();
        }
        is_empty
    }

    /// Does up to `most` rows' work to get [`HotTier::new_keys`] ready, and tells whether it is.
    pub fn sort_new_keys(&mut self, table: Table, most: usize) -> bool {
        self.frozen.as_ref().is_none_or(|rows| self.frozen_new_keys.catch_up(rows, table, most))
            && self.dirty_new_keys.catch_up(&self.dirty, table, most)
    }

    /// The rows from `from` on that may exist here but not on disk, as two sorted sequences: the
    /// dirty and the frozen.
    pub fn new_keys(&self, from: &RowKey) -> [impl Iterator<Item = &RowKey>; 2] {
        [&self.dirty_new_keys, &self.frozen_new_keys].map(|rows| rows.sorted.range(from..))
    }
}
