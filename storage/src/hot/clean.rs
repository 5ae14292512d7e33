//! Rows that equal what the cold tier holds, absent ones included, in LRU order.
//!
//! A row starts on probation and is protected once a second command uses it, so a sweep through
//! the archive displaces other rows on probation and leaves the working set alone.

use lru::LruCache;

use super::Ticket;
use crate::row::{RowHasher, RowKey, Value};

/// A table rehashes all at once when it grows; this many keep that pause short.
const SHARDS: usize = 256;

/// The list node and the table slot.
const ROW_OVERHEAD: usize = 120;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Standing {
    Probation,
    Protected,
}

struct Row {
    value: Value,
    first_user: Ticket,
    /// The segment's `arrivals` when the row last moved to the front.
    promoted_at: u32,
}

/// One LRU order, approximated by evicting from its shards in turn.
struct Segment {
    shards: Box<[LruCache<RowKey, Row, RowHasher>; SHARDS]>,
    next_victim: usize,
    bytes: usize,
    len: usize,
    arrivals: u32,
}

fn weight(key: &RowKey, value: &Value) -> usize {
    ROW_OVERHEAD + key.heap_size() + value.heap_size()
}

impl Default for Segment {
    fn default() -> Self {
        let shard = |_| LruCache::unbounded_with_hasher(RowHasher::default());
        Self {
            shards: Box::new(std::array::from_fn(shard)),
            next_victim: 0,
            bytes: 0,
            len: 0,
            arrivals: 0,
        }
    }
}

impl Segment {
    #[inline]
    fn shard(&mut self, key: &RowKey) -> &mut LruCache<RowKey, Row, RowHasher> {
        &mut self.shards[key.shard() % SHARDS]
    }

    #[inline]
    fn peek(&self, key: &RowKey) -> Option<&Row> {
        self.shards[key.shard() % SHARDS].peek(key)
    }

    /// Moving a row to the front touches three others, so it is skipped while too few rows have
    /// arrived since the last time to bring this one near eviction.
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

    fn insert(&mut self, key: RowKey, value: Value, first_user: Ticket) {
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

    /// The segment must not be empty.
    fn evict(&mut self) {
        loop {
            self.next_victim = (self.next_victim + 1) % SHARDS;
            if let Some((key, row)) = self.shards[self.next_victim].pop_lru() {
                (self.len, self.bytes) = (self.len - 1, self.bytes - weight(&key, &row.value));
                return;
            }
        }
    }
}

#[derive(Default)]
pub(super) struct CleanRows {
    probation: Segment,
    protected: Segment,
}

impl CleanRows {
    pub fn bytes(&self) -> usize {
        self.probation.bytes + self.protected.bytes
    }

    #[inline]
    pub fn get(&mut self, key: &RowKey, user: Ticket) -> Option<Value> {
        if let Some(value) = self.protected.get(key) {
            return Some(value);
        }
        let row = self.probation.shard(key).peek_mut(key)?;
        let value = row.value.clone();
        if row.first_user.is_reused_by(user)
            && let Some((key, row)) = self.probation.remove(key)
        {
            self.protected.insert(key, row.value, row.first_user);
        }
        Some(value)
    }

    #[inline]
    pub fn peek(&self, key: &RowKey) -> Option<&Value> {
        self.protected.peek(key).or_else(|| self.probation.peek(key)).map(|row| &row.value)
    }

    /// The row must not be held already.
    pub fn insert(&mut self, key: RowKey, value: Value, standing: Standing, first_user: Ticket) {
        let segment = match standing {
            Standing::Probation => &mut self.probation,
            Standing::Protected => &mut self.protected,
        };
        segment.insert(key, value, first_user);
    }

    pub fn remove(&mut self, key: &RowKey) -> Option<(Value, Standing, Ticket)> {
        let (row, standing) = match self.protected.remove(key) {
            Some((_, row)) => (row, Standing::Protected),
            None => (self.probation.remove(key)?.1, Standing::Probation),
        };
        Some((row.value, standing, row.first_user))
    }

    /// Evicts up to `most` rows on the way to `limit` bytes, and tells whether it got there.
    pub fn shrink(&mut self, limit: usize, most: usize) -> bool {
        for _ in 0..most {
            if self.bytes() <= limit {
                break;
            }
            // Probation keeps a share, or a new working set could never prove itself.
            if self.probation.bytes > limit / 5 || self.protected.bytes == 0 {
                self.probation.evict();
            } else {
                self.protected.evict();
            }
        }
        self.bytes() <= limit
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sweep_leaves_the_working_set() {
        let key = |number: u64| RowKey::keyspace(number);
        let (mut rows, mut ticket) = (CleanRows::default(), Ticket::NONE);
        let mut read = |rows: &mut CleanRows, number| {
            if rows.peek(&key(number)).is_none() {
                rows.insert(key(number), Value::MARK, Standing::Probation, Ticket::NONE);
            }
            ticket = ticket.next();
            // One command may look at a row twice; that is still one use.
            assert!(rows.get(&key(number), ticket).and(rows.get(&key(number), ticket)).is_some());
            assert!(rows.shrink(4000 * ROW_OVERHEAD, usize::MAX));
        };
        (0..2000).chain(0..2000).chain(10_000..50_000).for_each(|number| read(&mut rows, number));
        assert!((0..2000).all(|number| rows.peek(&key(number)).is_some()));
        assert!(rows.peek(&key(10_000)).is_none());
    }
}
