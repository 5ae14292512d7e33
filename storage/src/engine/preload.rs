//! Reads rows into the hot tier before any command asks for them.
//!
//! As with a load, a row is used only if the tier lacks it and no checkpoint has landed since the read
//! began. That does not cover rows that are written straight to the cold tier, so the caller must not
//! name one of a collection that may be under construction.

use std::collections::HashSet;
use std::ops::ControlFlow;

use crate::base::error::Failure;
use crate::base::row::{Id, RowHasher, RowKey, Value};
use crate::base::units::KB;
use crate::engine::external::Link;
use crate::engine::loading::Misses;
use crate::engine::lock::DROPPED_PER_HOLD;
use crate::engine::store::Store;
use crate::hot::Epoch;

/// The rows that are worth passing to [`Preload::rows`] at once: enough for eight threads, since an
/// SSD needs many reads in flight.
pub(crate) const PRELOAD_BATCH_LEN: usize = 8 * ROWS_PER_THREAD;
const ROWS_PER_THREAD: usize = 256;

const ADDED_PER_HOLD: usize = 256;
const PAGE_BYTES_MAX: usize = 256 * KB;

/// One job of preloading. It blocks on the disk, and takes the execution lock only briefly.
pub(crate) struct Preload<'s> {
    store: &'s Store,
    /// What its rows take in a full tier, those that were there already included.
    bytes: usize,
    pub rows: u64,
}

impl<'s> Preload<'s> {
    pub fn new(store: &'s Store) -> Self {
        Self { store, bytes: 0, rows: 0 }
    }

    /// The bytes that the job may still add. With more, its last rows would displace its first.
    pub fn room(&self) -> usize {
        let state = self.store.look();
        let limit = state.hot().limit.saturating_sub(state.hot().unsaved_bytes());
        (limit - limit / 16).saturating_sub(self.bytes)
    }

    /// Brings in those of `wanted` that exist and can be read, until there is no room.
    pub fn rows(&mut self, mut wanted: Vec<RowKey>) {
        wanted.sort_unstable();
        let state = self.store.look();
        wanted.retain(|row| state.hot().keep(row).map(|bytes| self.count(bytes)).is_none());
        drop(state);
        let mut is_overtaken = false;
        while !wanted.is_empty() && self.room() > 0 {
            // Checkpoints could overtake every read. The second is quick, since its blocks are cached.
            let _checkpoints_held_off = is_overtaken.then(|| self.store.hold_checkpoints());
            let epoch = self.store.look().hot().epoch();
            let mut misses = Misses::default();
            for row in &wanted {
                misses.push(row.clone(), epoch);
            }
            misses.load_in_parallel(self.store, ROWS_PER_THREAD);
            if misses.loaded.is_empty() {
                return;
            }
            let added = self.add(&misses.loaded, epoch);
            is_overtaken = added < misses.loaded.len();
            let done: HashSet<_, RowHasher> =
                misses.loaded[..added].iter().map(|(row, _)| row).collect();
            wanted.retain(|row| !done.contains(row));
        }
    }

    /// Brings in the rows of a collection with its external elements, until only `room_min` is left.
    /// Tells whether those were all.
    pub fn collection(&mut self, id: Id, room_min: usize) -> Result<bool, Failure> {
        let prefix = RowKey::collection(id);
        let mut from = Some(prefix.clone());
        let mut is_overtaken = false;
        while let Some(start) = &from {
            if self.room() <= room_min || self.store.is_closing() {
                return Ok(false);
            }
            let checkpoints_held_off = is_overtaken.then(|| self.store.hold_checkpoints());
            let epoch = self.store.look().hot().epoch();
            let (mut page, mut page_bytes) = (Vec::new(), 0);
            let end = self.store.cold.scan(&prefix, start, |row, value| {
                if page.len() == ADDED_PER_HOLD || page_bytes >= PAGE_BYTES_MAX {
                    return ControlFlow::Break(row);
                }
                page_bytes += row.len() + value.len();
                page.push((row, Value::from(value)));
                ControlFlow::Continue(())
            })?;
            is_overtaken = self.add(&page, epoch) < page.len();
            drop(checkpoints_held_off);
            if is_overtaken {
                continue;
            }
            for link in page.iter().filter_map(|(row, value)| Link::parse(row, value)) {
                if !self.collection(link.id, room_min)? {
                    return Ok(false);
                }
            }
            from = end.break_value();
        }
        Ok(true)
    }

    /// Adds rows that were read at `epoch`. Returns how many were dealt with before that changed.
    fn add(&mut self, rows: &[(RowKey, Value)], epoch: Epoch) -> usize {
        let mut locked = self.store.lock();
        for (index, some) in rows.chunks(ADDED_PER_HOLD).enumerate() {
            if locked.state.hot().epoch() != epoch {
                return index * ADDED_PER_HOLD;
            }
            for (row, stored) in some.iter().filter(|(_, stored)| !stored.is_empty()) {
                self.count(locked.state.preload(row, stored));
            }
            // A tier that gets far too large drops rows whatever their use.
            while !locked.state.shrink_hot(DROPPED_PER_HOLD) {
                locked.yield_to_clients();
            }
            locked.yield_to_clients();
        }
        rows.len()
    }

    fn count(&mut self, bytes: usize) {
        self.bytes += bytes;
        self.rows += 1;
    }
}
