//! The hot tier: rows held in memory in front of the cold tier.
//!
//! A row is *dirty* (written since the last checkpoint), *frozen* (on its way to the cold tier) or *clean*
//! (equal to the cold tier's), and is looked for in that order. Only clean rows are dropped, so
//! dropping a row never writes, and a row that is not here is current on disk.
//!
//! A disk read may be overtaken by a write. That write stays pinned here at least until the
//! [`Epoch`] advances, so a read is safe to use if its row is still unknown and its epoch current.

mod clean;
mod dirty;
mod doorkeeper;
mod row_map;

use std::ops::Range;
use std::sync::Arc;

pub use clean::Repacking;
use clean::{CleanRows, PASSING_BYTES_MIN, Standing};
use dirty::{DirtyRow, NewKeys};
pub(crate) use dirty::{DirtyRows, OnDisk};

use crate::base::row::{RowKey, Table, Value};
use crate::base::units::Position;

/// The number of checkpoints that have reached the cold tier.
pub(crate) type Epoch = u64;

/// Tells one command from the next, however often it runs or looks at a row.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct CommandId(u32);

impl CommandId {
    /// For looks that are not uses.
    pub const NONE: Self = Self(0);

    pub fn next(self) -> Self {
        Self(self.0.wrapping_add(1).max(1))
    }

    /// Remembers the first user, and tells whether `user` is another.
    #[inline]
    fn is_reused_by(&mut self, user: Self) -> bool {
        if *self == Self::NONE {
            *self = user;
        }
        user != Self::NONE && user != *self
    }
}

/// Where a row was before it became dirty.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    Dirty,
    Clean,
    Elsewhere,
}

#[derive(Default)]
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

    /// The row's value and the journal position that it depends on; `None` if only the disk knows.
    #[inline]
    pub fn get(&mut self, key: &RowKey, user: CommandId) -> Option<(Value, Position)> {
        if let Some(index) = self.dirty.index_of(key) {
            let row = self.dirty.value_mut(index);
            if row.first_user.is_reused_by(user) {
                row.standing = Standing::Protected;
            }
            return Some((row.value.clone(), row.position));
        }
        if let Some(row) = self.frozen_row(key) {
            return Some((row.value.clone(), row.position));
        }
        self.clean.get(key, user).map(|value| (value, 0))
    }

    /// Like [`HotTier::get`], but leaves the LRU order alone.
    #[inline]
    pub fn peek(&self, key: &RowKey) -> Option<(&Value, Position)> {
        self.unsaved(key).or_else(|| self.clean.peek(key).map(|value| (value, 0)))
    }

    /// Finds up to `N` rows with their cache misses overlapped. Rarely a value is another row's.
    #[inline]
    pub fn guess_all<const N: usize>(&self, keys: &[RowKey]) -> [&[u8]; N] {
        let (mut guesses, mut values) = ([None; N], [&[][..]; N]);
        let mut sum = keys.iter().fold(0, |sum, key| sum ^ self.dirty.touch(key));
        for (guess, key) in guesses.iter_mut().zip(keys) {
            *guess = self.dirty.guess(key);
            sum ^= guess.map_or(0, |(key, row)| key.hash_word() ^ row.position);
        }
        std::hint::black_box(sum);
        for ((value, guess), key) in values.iter_mut().zip(guesses).zip(keys) {
            let row = guess.map(|(_, row)| row).or_else(|| self.frozen_row(key));
            let found = row.map(|row| &row.value).or_else(|| self.clean.peek(key));
            *value = found.map_or(&[], |value| value);
        }
        values
    }

    /// The row, if the cold tier's may be out of date.
    #[inline]
    pub fn unsaved(&self, key: &RowKey) -> Option<(&Value, Position)> {
        self.dirty.get(key).or_else(|| self.frozen_row(key)).map(|row| (&row.value, row.position))
    }

    #[inline]
    fn frozen_row(&self, key: &RowKey) -> Option<&DirtyRow> {
        self.frozen.as_ref()?.get(key)
    }

    /// Keeps what a disk read found, unless a write may have overtaken it.
    pub fn fill(&mut self, key: RowKey, value: Value, read_at: Epoch) {
        if read_at == self.epoch && self.peek(&key).is_none() {
            self.clean.admit(key, value, self.clean_limit());
        }
    }

    /// Pins a row for writing and returns its index. If the row is not held, `on_disk` describes
    /// it and its value starts out absent.
    #[inline]
    pub fn make_dirty(&mut self, key: &RowKey, on_disk: OnDisk) -> (usize, Origin) {
        if let Some(index) = self.dirty.index_of(key) {
            return (index, Origin::Dirty);
        }
        // A frozen row may be clean as well, while its checkpoint is being released.
        let clean = if key.table().is_cached() { self.clean.remove(key) } else { None };
        let origin = if clean.is_some() { Origin::Clean } else { Origin::Elsewhere };
        let frozen = self.frozen_row(key);
        let position = frozen.map_or(0, |row| row.position);
        let held = clean.or(frozen.map(|row| (row.value.clone(), row.standing, row.first_user)));
        let on_disk = match &held {
            Some((value, ..)) if value.is_empty() => OnDisk::No,
            Some(_) => OnDisk::Yes,
            None => on_disk,
        };
        let (value, standing, first_user) =
            held.unwrap_or((Value::ABSENT, Standing::Probation, CommandId::NONE));
        self.dirty_bytes += dirty::weight(key, &value);
        let row = DirtyRow {
            disk_len: value.len() as u32,
            value,
            position,
            on_disk,
            standing,
            first_user,
        };
        (self.dirty.push(key.clone(), row), origin)
    }

    /// Undoes the latest [`HotTier::make_dirty`] that added a row, once its value is restored.
    pub fn unmake_dirty(&mut self, origin: Origin) {
        let Some((key, row)) = self.dirty.pop() else { return };
        self.dirty_bytes -= dirty::weight(&key, &row.value);
        self.dirty_new_keys.forget_from(self.dirty.len());
        if origin == Origin::Clean {
            self.clean.insert(key, row.value, row.standing, row.first_user);
        }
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

    /// Keeps some of the frozen rows, now on disk, as clean ones.
    pub fn thaw(&mut self, indexes: Range<usize>) {
        let Some(frozen) = &self.frozen else { return };
        for (key, row) in &frozen[indexes] {
            self.frozen_bytes -= dirty::weight(key, &row.value);
            let is_useful = !row.value.is_empty() || row.standing == Standing::Protected;
            if is_useful && key.table().is_cached() && self.dirty.get(key).is_none() {
                self.clean.insert(key.clone(), row.value.clone(), row.standing, row.first_user);
            }
        }
    }

    /// Ends a checkpoint whose rows are all thawed. The caller frees the result, off the lock.
    pub fn end_checkpoint(&mut self) -> impl Sized + use<> {
        assert_eq!(self.frozen_bytes, 0, "every frozen row has been thawed");
        (self.frozen.take(), std::mem::take(&mut self.frozen_new_keys))
    }

    /// Drops up to `most` rows, and tells whether the tier is now as small as it should be.
    #[inline]
    pub fn shrink(&mut self, most: usize) -> bool {
        self.clean.shrink(self.clean_limit(), most)
    }

    #[inline]
    fn clean_limit(&self) -> usize {
        self.limit.saturating_sub(self.unsaved_bytes()).max(PASSING_BYTES_MIN)
    }

    /// Drops up to `most` rows, and tells whether no clean row is left.
    pub fn drop_clean(&mut self, most: usize) -> bool {
        self.clean.shrink(0, most)
    }

    /// Moves about `bytes` of clean rows to new allocations, and tells whether those were the last.
    pub fn repack(&mut self, progress: &mut Repacking, bytes: usize) -> bool {
        self.clean.repack(progress, bytes)
    }

    /// Does up to `most` rows' work to get [`HotTier::new_keys`] ready, and tells whether it is.
    pub fn sort_new_keys(&mut self, table: Table, most: usize) -> bool {
        self.frozen.as_ref().is_none_or(|rows| self.frozen_new_keys.catch_up(rows, table, most))
            && self.dirty_new_keys.catch_up(&self.dirty, table, most)
    }

    /// Two sorted runs, starting at `from`, with every row that exists here but not on disk.
    pub fn new_keys(&self, from: &RowKey) -> [impl Iterator<Item = &RowKey>; 2] {
        [&self.dirty_new_keys, &self.frozen_new_keys].map(|rows| rows.sorted.range(from..))
    }
}
