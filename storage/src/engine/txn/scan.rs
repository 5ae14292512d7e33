//! Rows in key order: the cold tier's, overlaid with everything newer.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use rocksdb::{PerfContext, PerfMetric, ReadOptions};

use super::view::{Access, Hold};
use crate::base::error::{Failure, Result, Stop};
use crate::base::row::{RowKey, Stretch, Table, U48_MAX, Value, read_u48, u48};
use crate::base::units::{MB, Position};
use crate::cold::{ColdTier, end_of};
use crate::engine::key_locks::Hidden;
use crate::engine::session::Session;
use crate::engine::store::Store;
use crate::engine::txn::view::View;
use crate::hot::HotTier;

pub(crate) const PAGE_ROWS_MAX: usize = 1024;
const PAGE_BYTES_MAX: usize = MB / 2;

/// Dirty rows sorted in one hold of the lock.
pub(super) const SORTED_PER_HOLD: usize = 4096;

/// All rows in one range of keys. A page may be empty although more pages follow.
#[derive(Debug, Default)]
pub(crate) struct Page {
    /// A key's row may be compressed, since a scan often needs only its name. See [`Store::plain`].
    pub rows: BTreeMap<RowKey, Value>,
    /// Where the next page starts, unless this is the last.
    pub resume: Option<RowKey>,
    /// The deleted rows that were passed to fill the page.
    deleted: u64,
}

/// How many tombstones RocksDB's iterators have passed on this thread.
fn tombstones_passed() -> u64 {
    PerfContext::default().metric(PerfMetric::InternalDeleteSkippedCount)
}

impl Page {
    fn read(cold: &ColdTier, prefix: &RowKey, from: &RowKey, most: usize) -> Result<Self, Failure> {
        Self::read_with(ReadOptions::default(), cold, prefix, from, most)
    }

    pub(super) fn read_with(
        options: ReadOptions,
        cold: &ColdTier,
        prefix: &RowKey,
        from: &RowKey,
        most: usize,
    ) -> Result<Self, Failure> {
        Self::read_within(options, cold, (prefix, from), most, PAGE_BYTES_MAX)
    }

    pub(super) fn read_within(
        options: ReadOptions,
        cold: &ColdTier,
        (prefix, from): (&RowKey, &RowKey),
        most: usize,
        bytes_max: usize,
    ) -> Result<Self, Failure> {
        let (mut rows, mut bytes) = (Vec::new(), 0);
        let tombstones_before = tombstones_passed();
        let end = cold.scan_stored(options, from, end_of(prefix), |key, value| {
            if rows.len() >= most || bytes >= bytes_max {
                return Ok(ControlFlow::Break(key));
            }
            bytes += key.len() + value.len();
            rows.push((key, value.into()));
            Ok(ControlFlow::Continue(()))
        })?;
        let deleted = tombstones_passed() - tombstones_before;
        Ok(Self { rows: rows.into_iter().collect(), resume: end.break_value(), deleted })
    }

    /// Leaves the rows from `end` on to the next page.
    pub(super) fn end_at(&mut self, end: &RowKey) {
        self.rows.split_off(end);
        self.resume = Some(end.clone());
    }

    /// Lays `newer` rows over the page, which ends early if there are more than `most`.
    pub(super) fn overlay<'a>(
        &mut self,
        prefix: &RowKey,
        newer: impl Iterator<Item = (&'a RowKey, &'a Value)>,
        most: usize,
    ) {
        for (index, (key, value)) in newer.enumerate() {
            if !key.starts_with(prefix) || self.resume.as_ref().is_some_and(|end| key >= end) {
                return;
            }
            if index >= most {
                return self.end_at(key);
            }
            if value.is_empty() {
                self.rows.remove(key);
                self.deleted += 1;
            } else {
                self.rows.insert(key.clone(), value.clone());
            }
        }
    }

    /// Lays the hot tier's unsaved rows over the page. The tier's new keys must have been sorted,
    /// and its epoch must not have changed since the page was read.
    fn overlay_hot(&mut self, hot: &HotTier, prefix: &RowKey, from: &RowKey, most: usize) {
        self.rows.retain(|key, value| {
            if let Some(newer) = hot.unsaved(key) {
                *value = newer.clone();
            }
            self.deleted += u64::from(value.is_empty());
            !value.is_empty()
        });
        for keys in hot.new_keys(from) {
            self.overlay(prefix, keys.filter_map(|key| Some((key, hot.unsaved(key)?))), most);
        }
    }
}

impl Store {
    /// A row of a [`Page`], decompressed if need be.
    #[inline]
    pub(crate) fn plain(&self, row: &RowKey, stored: Value) -> Result<Value, Failure> {
        self.cold.dictionaries().plain_value(row.table(), stored)
    }

    /// A page as it stood at the returned position. Blocks on the disk, but not under the lock.
    pub(crate) fn scan(
        &self,
        prefix: &RowKey,
        from: &RowKey,
        most: usize,
    ) -> Result<(Page, Position), Failure> {
        let mut _checkpoints_held_off = None;
        loop {
            let epoch = self.look().hot().epoch();
            let mut page = Page::read(&self.cold, prefix, from, most)?;
            let mut locked = self.lock();
            while !locked.state.sort_new_keys(prefix.table(), SORTED_PER_HOLD) {
                locked.yield_to_clients();
            }
            if locked.state.hot().epoch() == epoch {
                page.overlay_hot(locked.state.hot(), prefix, from, most);
                return Ok((page, locked.state.position()));
            }
            drop(locked);
            // A checkpoint overtook the read. Hold off others, or a slow read might be retried
            // forever.
            _checkpoints_held_off = Some(self.hold_checkpoints());
        }
    }
}

/// Walks every row under a prefix outside the table of keys. The transaction may write between two pages.
pub(crate) struct Pages<'p> {
    prefix: &'p RowKey,
    from: Option<RowKey>,
}

impl<'p> Pages<'p> {
    pub fn under(prefix: &'p RowKey) -> Self {
        Self { prefix, from: Some(prefix.clone()) }
    }

    pub fn next(&mut self, view: &mut View<'_>) -> Result<Option<BTreeMap<RowKey, Value>>> {
        let Some(start) = &self.from else { return Ok(None) };
        let page = view.scan(self.prefix, start, PAGE_ROWS_MAX)?;
        self.from = page.resume;
        Ok(Some(page.rows))
    }
}

impl Hold<'_> {
    /// Brings a page of the cold tier up to date. See [`Page::overlay_hot`] for what that takes.
    pub(super) fn complete(
        &self,
        session: &mut Session,
        mut page: Page,
        (prefix, from): (&RowKey, &RowKey),
        most: usize,
    ) -> Result<Page> {
        let obstacle = self.state.key_locks().hidden().find_map(Hidden::obstacle_to_scans);
        if let Some(obstacle) = obstacle.filter(|_| prefix.table() == Table::Keys) {
            return Err(session.wait_for(obstacle));
        }
        page.overlay_hot(self.state.hot(), prefix, from, most);
        session.observe(self.state.position());
        Ok(page)
    }
}

impl View<'_> {
    /// About `most` rows under `prefix`, from `from` on. This always reads the disk, so an inline
    /// transaction is detached first.
    pub(crate) fn scan(&mut self, prefix: &RowKey, from: &RowKey, most: usize) -> Result<Page> {
        let most = most.clamp(1, PAGE_ROWS_MAX);
        let page = match &mut self.access {
            Access::Locked(hold) if !hold.is_alone => return Err(Stop::Detach),
            Access::Shared(..) => return Err(Stop::Detach),
            Access::Locked(hold) => {
                hold.state.sort_new_keys(prefix.table(), usize::MAX);
                let page = Page::read(&self.store.cold, prefix, from, most)?;
                hold.complete(self.session, page, (prefix, from), most)?
            }
            Access::Detached(workspace) => {
                workspace.scan(self.store, self.session, (prefix, from), most)?
            }
        };
        self.note_deleted(&page, prefix, from);
        Ok(page)
    }

    /// Has the sweeper compact a range in which scans keep passing deleted rows.
    pub(super) fn note_deleted(&self, page: &Page, prefix: &RowKey, from: &RowKey) {
        let end = page.resume.as_ref().unwrap_or(prefix);
        if self.store.dead_ranges.note(from, end, page.rows.len() as u64, page.deleted) {
            self.store.alarms.sweeper.ring();
        }
    }

    /// Visits every row under `prefix`.
    pub(crate) fn scan_all<E: From<Stop>>(
        &mut self,
        prefix: &RowKey,
        mut visit: impl FnMut(&mut Self, RowKey, Value) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut pages = Pages::under(prefix);
        while let Some(rows) = pages.next(self)? {
            for (row, value) in rows {
                visit(self, row, value)?;
            }
        }
        Ok(())
    }

    /// Visits the row of every key in `stretches`.
    pub(crate) fn scan_stretches<E: From<Stop>>(
        &mut self,
        stretches: &[Stretch],
        visit: impl FnMut(&mut Self, RowKey, Value) -> Result<(), E>,
    ) -> Result<(), E> {
        self.scan_names(stretches, |_| true, visit)
    }

    /// Like [`View::scan_stretches`], for the keys whose name `is_wanted`.
    pub(crate) fn scan_names<E: From<Stop>>(
        &mut self,
        stretches: &[Stretch],
        is_wanted: impl Fn(&[u8]) -> bool,
        mut visit: impl FnMut(&mut Self, RowKey, Value) -> Result<(), E>,
    ) -> Result<(), E> {
        for stretch in stretches {
            let (prefix, rows) = (stretch.prefix(), stretch.rows());
            let mut from = Some(rows.start);
            while let Some(start) = from.filter(|start| *start < rows.end) {
                let mut page = self.scan(&prefix, &start, PAGE_ROWS_MAX)?;
                page.rows.split_off(&rows.end);
                for (row, stored) in page.rows {
                    if is_wanted(row.key_name()) {
                        let value = self.store.plain(&row, stored).map_err(Stop::from)?;
                        visit(self, row, value)?;
                    }
                }
                from = page.resume;
            }
        }
        Ok(())
    }

    /// One step of the `SCAN` family over rows whose keys continue `prefix` with a position. Visits
    /// about `count` rows, as a [`Page`] holds them, and returns the next cursor, or 0 at the end.
    pub(crate) fn scan_step(
        &mut self,
        prefix: &RowKey,
        cursor: u64,
        count: u64,
        mut visit: impl FnMut(&RowKey, Value) -> Result<()>,
    ) -> Result<u64> {
        let mut from = (cursor <= U48_MAX).then(|| prefix.join(&[&u48(cursor)]));
        let (mut left, mut last_position) = (count.max(1), 0);
        while let Some(start) = from {
            // Deleted rows take room in a page too, so small pages would crawl through them.
            let page = self.load_page(prefix, &start, (left as usize).saturating_add(1).max(16))?;
            for (row, stored) in page.rows {
                let position = read_u48(&row[prefix.len()..]);
                // A cursor cannot point between two rows that share a position.
                if left == 0 && position != last_position {
                    return Ok(position);
                }
                visit(&row, stored)?;
                (left, last_position) = (left.saturating_sub(1), position);
            }
            from = page.resume;
        }
        Ok(0)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::*;
    use crate::testing::TestStore;

    #[test]
    fn deleted_rows_that_scans_keep_passing_are_compacted_away() {
        let (store, prefix) = (TestStore::with(|_| {}), RowKey::collection(1 << 40));
        // Neither a flush nor a compaction may come for another reason.
        store.alarms.checkpointer.close();
        store.alarms.compactor.close();
        let mut batch = store.cold.batch(0);
        for number in 0..5000 {
            batch.delete(&prefix.join(&[&u48(number)]));
        }
        batch.commit().unwrap();
        let deleted = || store.write(|txn| txn.scan(&prefix, &prefix, 1)).deleted;
        assert_eq!(deleted(), 5000);
        let start = Instant::now();
        while deleted() > 0 {
            assert!(start.elapsed().as_secs() < 20, "the tombstones stay");
        }
    }

    #[test]
    fn a_scan_that_is_slower_than_the_checkpoints_still_ends() {
        let (store, prefix) = (TestStore::with(|_| {}), RowKey::keyspace(0));
        // A flush would end the test by dropping the tombstones.
        store.alarms.checkpointer.close();
        let mut tombstones = store.cold.batch(0);
        (0..200_000u32)
            .for_each(|number| tombstones.delete(&prefix.join(&[&number.to_be_bytes()])));
        tombstones.commit().unwrap();
        std::thread::scope(|threads| {
            let scan = threads.spawn(|| store.scan(&prefix, &prefix, 1).unwrap());
            let start = Instant::now();
            while !scan.is_finished() {
                assert!(start.elapsed().as_secs() < 20, "the scan is starved");
                store.write(|txn| Ok(txn.allocate_id()));
                store.checkpoint_now();
            }
        });
    }
}
