//! Rows that equal what the cold tier holds, absent ones included, in LRU order.
//!
//! A row starts on probation and is protected once a second command uses it, so a sweep through
//! the archive displaces other rows on probation and leaves the working set alone.
//!
//! Once the tier is full, a row from the disk is only *passing*: it stays for a moment, in a segment
//! small enough for the processor's cache. It is protected if it is used or read again soon.

use lru::LruCache;

use super::CommandId;
use super::doorkeeper::Doorkeeper;
use crate::base::row::{RowHasher, RowKey, Value};

/// A table rehashes all at once when it grows; this many keep that pause short.
const SHARDS: usize = 256;

/// Few, so that they stay in the processor's cache.
const PASSING_SHARDS: usize = 8;

/// A longer value has pages of its own, so moving it frees none.
const REPACKED_LEN_MAX: usize = 16 << 10;

/// The list node and the table slot.
const ROW_OVERHEAD: usize = 120;

/// Even a starved tier must hold what a command loaded until that command runs again.
pub(super) const PASSING_BYTES_MIN: usize = 1 << 20;
const PASSING_BYTES_MAX: usize = 8 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Standing {
    Probation,
    Protected,
}

struct Row {
    value: Value,
    first_user: CommandId,
    /// The segment's `arrivals` when the row last moved to the front.
    promoted_at: u32,
}

/// One LRU order, approximated by dropping rows from its shards in turn.
struct Segment {
    shards: Box<[LruCache<RowKey, Row, RowHasher>]>,
    next_victim: usize,
    bytes: usize,
    len: usize,
    arrivals: u32,
}

fn weight(key: &RowKey, value: &Value) -> usize {
    ROW_OVERHEAD + key.heap_size() + value.heap_size()
}

impl Segment {
    /// `shards` is a power of two.
    fn new(shards: usize) -> Self {
        let shard = |_| LruCache::unbounded_with_hasher(RowHasher::default());
        let shards = (0..shards).map(shard).collect();
        Self { shards, next_victim: 0, bytes: 0, len: 0, arrivals: 0 }
    }

    #[inline]
    fn wrap(&self, shard: usize) -> usize {
        shard & (self.shards.len() - 1)
    }

    #[inline]
    fn shard(&mut self, key: &RowKey) -> &mut LruCache<RowKey, Row, RowHasher> {
        &mut self.shards[self.wrap(key.shard())]
    }

    #[inline]
    fn peek(&self, key: &RowKey) -> Option<&Row> {
        self.shards[self.wrap(key.shard())].peek(key)
    }

    /// Moving a row to the front touches three others, so it is skipped while too few rows have
    /// arrived since the last time to bring this one near the end.
    #[inline]
    fn get(&mut self, key: &RowKey) -> Option<Value> {
        let (arrivals, grace) = (self.arrivals, self.len / 16);
        let shard = self.shard(key);
        let row = shard.peek_mut(key)?;
        let value = row.value.clone();
        if arrivals.wrapping_sub(row.promoted_at) as usize > grace {
            row.promoted_at = arrivals;
            shard.promote(key);
        }
        Some(value)
    }

    fn insert(&mut self, key: RowKey, value: Value, first_user: CommandId) {
        self.bytes += weight(&key, &value);
        (self.len, self.arrivals) = (self.len + 1, self.arrivals.wrapping_add(1));
        let row = Row { value, first_user, promoted_at: self.arrivals };
        let replaced = self.shard(&key).put(key, row);
        debug_assert!(replaced.is_none());
    }

    fn remove(&mut self, key: &RowKey) -> Option<(RowKey, Row)> {
        let (key, row) = self.shard(key).pop_entry(key)?;
        (self.len, self.bytes) = (self.len - 1, self.bytes - weight(&key, &row.value));
        Some((key, row))
    }

    /// Moves a shard's oldest row to its front, in a new allocation, and returns its weight. A whole
    /// turn keeps the order.
    fn rotate(&mut self, shard: usize) -> usize {
        let Some((old_key, row)) = self.shards[shard].pop_lru() else { return 0 };
        let is_long = row.value.len() > REPACKED_LEN_MAX;
        let value = if is_long { row.value.clone() } else { Value::from(&*row.value) };
        let key = old_key.clone();
        let moved = weight(&key, &value);
        self.bytes = self.bytes + moved - weight(&old_key, &row.value);
        self.shards[shard].put(key, Row { value, ..row });
        moved
    }

    /// The segment must not be empty.
    fn drop_oldest(&mut self) {
        loop {
            self.next_victim = self.wrap(self.next_victim + 1);
            if let Some((key, row)) = self.shards[self.next_victim].pop_lru() {
                (self.len, self.bytes) = (self.len - 1, self.bytes - weight(&key, &row.value));
                return;
            }
        }
    }
}

pub(super) struct CleanRows {
    passing: Segment,
    probation: Segment,
    protected: Segment,
    doorkeeper: Doorkeeper,
}

impl Default for CleanRows {
    fn default() -> Self {
        let [passing, probation, protected] = [PASSING_SHARDS, SHARDS, SHARDS].map(Segment::new);
        Self { passing, probation, protected, doorkeeper: Doorkeeper::default() }
    }
}

/// How far a repacking has come.
#[derive(Default)]
pub struct Repacking {
    /// Counts through the shards on probation, then the protected ones.
    shard: usize,
    rows_moved: usize,
}

#[inline]
fn passing_bytes_max(limit: usize) -> usize {
    (limit / 64).clamp(PASSING_BYTES_MIN, PASSING_BYTES_MAX)
}

impl CleanRows {
    pub fn bytes(&self) -> usize {
        self.passing.bytes + self.probation.bytes + self.protected.bytes
    }

    #[inline]
    pub fn get(&mut self, key: &RowKey, user: CommandId) -> Option<Value> {
        if let Some(value) = self.protected.get(key) {
            return Some(value);
        }
        for segment in [&mut self.passing, &mut self.probation] {
            let Some(row) = segment.shard(key).peek_mut(key) else { continue };
            let value = row.value.clone();
            if row.first_user.is_reused_by(user)
                && let Some((key, row)) = segment.remove(key)
            {
                self.protected.insert(key, row.value, row.first_user);
            }
            return Some(value);
        }
        None
    }

    #[inline]
    pub fn peek(&self, key: &RowKey) -> Option<&Value> {
        let row = self.protected.peek(key).or_else(|| self.passing.peek(key));
        row.or_else(|| self.probation.peek(key)).map(|row| &row.value)
    }

    /// Adds a row from the disk, which must not be held already.
    pub fn admit(&mut self, key: RowKey, value: Value, limit: usize) {
        let kept = self.probation.bytes + self.protected.bytes;
        let segment = if kept + passing_bytes_max(limit) < limit - limit / 8 {
            &mut self.probation
        } else if self.doorkeeper.has_seen(&key, self.probation.len + self.protected.len) {
            &mut self.protected
        } else {
            &mut self.passing
        };
        segment.insert(key, value, CommandId::NONE);
    }

    /// The row must not be held already.
    pub fn insert(&mut self, key: RowKey, value: Value, standing: Standing, first_user: CommandId) {
        let segment = match standing {
            Standing::Probation => &mut self.probation,
            Standing::Protected => &mut self.protected,
        };
        segment.insert(key, value, first_user);
    }

    pub fn remove(&mut self, key: &RowKey) -> Option<(Value, Standing, CommandId)> {
        let (row, standing) = match self.protected.remove(key) {
            Some((_, row)) => (row, Standing::Protected),
            None => {
                let found = self.passing.remove(key).or_else(|| self.probation.remove(key));
                (found?.1, Standing::Probation)
            }
        };
        Some((row.value, standing, row.first_user))
    }

    pub fn repack(&mut self, progress: &mut Repacking, mut bytes: usize) -> bool {
        while bytes > 0 && progress.shard < 2 * SHARDS {
            let (shard, is_protected) = (progress.shard % SHARDS, progress.shard >= SHARDS);
            let segment = if is_protected { &mut self.protected } else { &mut self.probation };
            if progress.rows_moved < segment.shards[shard].len() {
                bytes = bytes.saturating_sub(segment.rotate(shard));
                progress.rows_moved += 1;
            } else {
                *progress = Repacking { shard: progress.shard + 1, rows_moved: 0 };
            }
        }
        progress.shard == 2 * SHARDS
    }

    /// Drops up to `most` rows on the way to `limit` bytes, and tells whether it got there.
    #[inline]
    pub fn shrink(&mut self, limit: usize, most: usize) -> bool {
        let passing_max = passing_bytes_max(limit).min(limit);
        for _ in 0..most {
            if self.passing.bytes > passing_max {
                self.passing.drop_oldest();
            } else if self.bytes() <= limit {
                return true;
            // Probation keeps a share, for rows that were written.
            } else if self.probation.bytes > limit / 16 || self.protected.bytes == 0 {
                self.probation.drop_oldest();
            } else {
                self.protected.drop_oldest();
            }
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repacking_moves_every_row_and_keeps_the_order() {
        let mut rows = CleanRows::default();
        for number in 0..3000_u64 {
            let standing = [Standing::Probation, Standing::Protected][number as usize % 2];
            let value = Value::from(&number.to_be_bytes().repeat(9)[..]);
            rows.insert(RowKey::keyspace(number), value, standing, CommandId::NONE);
        }
        let listed = |rows: &CleanRows| -> Vec<_> {
            let shards = rows.probation.shards.iter().chain(&rows.protected.shards);
            shards.flatten().map(|(key, row)| (key.clone(), row.value.clone())).collect()
        };
        let (before, bytes, mut progress) = (listed(&rows), rows.bytes(), Repacking::default());
        while !rows.repack(&mut progress, 1000) {}
        assert_eq!((listed(&rows).len(), rows.bytes()), (3000, bytes));
        for (old, new) in before.iter().zip(listed(&rows)) {
            assert_eq!((&old.0, &*old.1), (&new.0, &*new.1));
            assert_ne!(old.1.as_ptr(), new.1.as_ptr());
        }
    }

    #[test]
    fn a_sweep_leaves_the_working_set() {
        const LIMIT: usize = 40_000 * ROW_OVERHEAD;
        let key = |number: u64| RowKey::keyspace(number);
        let (mut rows, mut ticket) = (CleanRows::default(), CommandId::NONE);
        let mut read = |rows: &mut CleanRows, number| {
            if rows.peek(&key(number)).is_none() {
                rows.admit(key(number), Value::MARK, LIMIT);
            }
            ticket = ticket.next();
            // One command may look at a row twice; that is still one use.
            assert!(rows.get(&key(number), ticket).and(rows.get(&key(number), ticket)).is_some());
            assert!(rows.shrink(LIMIT, usize::MAX));
        };
        let held = |rows: &CleanRows, numbers: std::ops::Range<u64>| {
            numbers.filter(|number| rows.peek(&key(*number)).is_some()).count()
        };
        (0..2000).chain(0..2000).chain(100_000..300_000).for_each(|it| read(&mut rows, it));
        assert_eq!((held(&rows, 0..2000), held(&rows, 200_000..210_000) / 100), (2000, 0));

        // A new working set gets in, although it is too large to be used twice while passing.
        (0..8).for_each(|_| (10_000..25_000).for_each(|it| read(&mut rows, it)));
        assert!(held(&rows, 10_000..25_000) > 14_000);
        assert_eq!(held(&rows, 0..2000), 2000);
    }
}
