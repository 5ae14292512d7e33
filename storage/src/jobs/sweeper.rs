//! The sweeper: gives back the space of deleted collections, flushed keyspaces and discarded slots, and
//! compacts the deleted rows that are in the way of scans.
//!
//! It reads its pending work from the cold tier alone. So it learns of a deletion only after the
//! checkpoint that holds it, and its own writes cannot become durable before that checkpoint. Ids
//! are never reused, so dead rows that the hot tier still holds are never asked for, and age out.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::base::error::Failure;
use crate::base::header::Header;
use crate::base::row::{Id, PendingWork, RowKey, Stretch, Table, Value, read_u48};
use crate::base::units::MB;
use crate::cold::usage::usage_row;
use crate::cold::{Batch, ColdTier, end_of};
use crate::engine::external::Link;
use crate::engine::store::Store;

/// Range deletes slow every read until they are compacted away, so small garbage gets point deletes.
const SMALL_ROWS_MAX: usize = 16_384;
const SMALL_BYTES_MAX: usize = 4 * MB;

/// An empty range may seem this large, since its size is judged by the blocks around it.
const REMNANT_BYTES_MAX: u64 = MB as u64;

const WORK_ROWS_PER_SCAN: usize = 256;
const TICK: Duration = Duration::from_secs(5);

/// Compactions for scans pause for this many times as long as they took, since steady deletions
/// would keep them going.
const REST_PER_WORK: u32 = 4;

/// Rows that are garbage: those from `start` up to `end`, or without that all under the prefix `start`.
struct Dead {
    start: RowKey,
    end: Option<RowKey>,
}

impl Dead {
    /// The range that a row of [`PendingWork::Compaction`] names.
    fn noted(subject: &[u8], value: &[u8]) -> Self {
        let end = (*value != *Value::MARK).then(|| RowKey::from_parts(&[value]));
        Self { start: RowKey::from_parts(&[subject]), end }
    }

    fn disk_end(&self) -> Vec<u8> {
        self.end.as_ref().map_or_else(|| end_of(&self.start), |end| end.disk_key().into())
    }

    fn scan<B>(
        &self,
        cold: &ColdTier,
        visit: impl FnMut(RowKey, &[u8]) -> ControlFlow<B>,
    ) -> Result<ControlFlow<B>, Failure> {
        cold.scan_between(Default::default(), &self.start, self.disk_end(), visit)
    }
}

pub(crate) struct Sweeper {
    store: Arc<Store>,
    /// The evictor and imports sweep too, on their own threads.
    sweeping: Mutex<()>,
}

impl Sweeper {
    pub fn new(store: Arc<Store>) -> Self {
        Self { store, sweeping: Mutex::new(()) }
    }

    fn is_closed(&self) -> bool {
        self.store.alarms.sweeper.is_closed()
    }

    pub fn run(&self) {
        let mut needs_flush = false;
        let mut rested_at = Instant::now();
        while self.store.damage().is_none() {
            match self.sweep() {
                Ok(true) => needs_flush = true,
                // Deletions free nothing while they sit in a memtable.
                Ok(false) if needs_flush => {
                    needs_flush = matches!(self.store.cold.start_flush(), Ok(false))
                }
                Ok(false) => {}
                Err(_) if self.is_closed() => {}
                Err(failure) => tracing::error!("cannot sweep deleted data: {failure}"),
            }
            let start = Instant::now();
            if start >= rested_at {
                match self.compact_dead_ranges() {
                    Err(failure) if !self.is_closed() => {
                        tracing::error!("cannot compact deleted rows: {failure}")
                    }
                    _ => rested_at = Instant::now() + start.elapsed() * REST_PER_WORK,
                }
            }
            if !self.store.alarms.sweeper.wait(TICK) {
                return;
            }
        }
    }

    /// A snapshot keeps deleted rows, and a compaction needs room for its output. This waits for the
    /// long readers that may keep some.
    fn can_compact(&self) -> bool {
        self.store.outlast_readers();
        let state = self.store.state();
        !self.store.is_pinned(&state) && !state.disk().is_starved()
    }

    fn compact_dead_ranges(&self) -> Result<(), Failure> {
        let Store { cold, dead_ranges, .. } = &*self.store;
        let prefixes = dead_ranges.costly(cold);
        if prefixes.is_empty() || !self.can_compact() || self.store.backup_shortfall().is_some() {
            return Ok(());
        }
        self.store.checkpoint_now();
        cold.flush()?;
        for prefix in prefixes {
            cold.compact(&prefix);
            dead_ranges.forget(&prefix);
        }
        Ok(())
    }

    /// Tells whether there was anything to do.
    pub(crate) fn sweep(&self) -> Result<bool, Failure> {
        let _sweeping = self.sweeping.lock();
        let mut has_swept = false;
        // The order matters, since each kind of work can create work of the later kinds.
        for work in [
            PendingWork::DeadKeyspace,
            PendingWork::DeadSlots,
            PendingWork::DeadCollection,
            PendingWork::Compaction,
        ] {
            let (prefix, mut from) = (work.prefix(), work.prefix());
            while let rows @ [.., (last, _)] =
                &self.store.cold.rows(&prefix, &from, WORK_ROWS_PER_SCAN)?[..]
            {
                // A checkpoint's pending work shows before the rows of its drafts.
                self.store.cold.add_drafts()?;
                self.store.await_pins();
                if work == PendingWork::Compaction {
                    self.store.cold.flush()?;
                }
                for (row, value) in rows {
                    if self.is_closed() {
                        return Ok(has_swept);
                    }
                    let subject = &row[prefix.len()..];
                    match work {
                        PendingWork::Compaction => {
                            self.compact(row, &Dead::noted(subject, value))?
                        }
                        PendingWork::DeadSlots => self.sweep_slots(row)?,
                        _ => self.sweep_one(work, read_u48(subject))?,
                    }
                }
                (from, has_swept) = (last.successor(), true);
            }
        }
        Ok(has_swept)
    }

    fn sweep_one(&self, work: PendingWork, id: Id) -> Result<(), Failure> {
        let is_keyspace = work == PendingWork::DeadKeyspace;
        let prefix = if is_keyspace { RowKey::keyspace(id) } else { RowKey::collection(id) };
        self.delete(&work.row(id), &Dead { start: prefix, end: None })
    }

    fn sweep_slots(&self, work: &RowKey) -> Result<(), Failure> {
        let stretch = Stretch::from_work_row(work);
        let rows = stretch.ok_or_else(|| Failure::new("a record of dead slots is invalid"))?.rows();
        self.delete(work, &Dead { start: rows.start, end: Some(rows.end) })
    }

    /// Deletes the rows of keys or of a collection, and then `work`, their row of pending work.
    fn delete(&self, work: &RowKey, dead: &Dead) -> Result<(), Failure> {
        let is_collection = dead.start.table() == Table::Elements;
        if !is_collection {
            self.release_keys(dead)?;
        }
        let (mut batch, mut rows, mut bytes) = (self.store.cold.batch(0), 0, 0);
        let mut has_links = false;
        let scan = dead.scan(&self.store.cold, |row, value| {
            has_links |= Link::parse(&row, value).is_some();
            batch.delete(&row);
            batch.note_freed(&row, value.len());
            (rows, bytes) = (rows + 1, bytes + row.len() + value.len());
            let is_small = rows <= SMALL_ROWS_MAX && bytes <= SMALL_BYTES_MAX;
            if is_small { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        if is_collection && (has_links || scan.is_break()) {
            self.release_external_elements(dead.start.owner())?;
        }
        if scan.is_break() {
            batch = self.store.cold.batch(0);
            batch.delete_between(&dead.start, &dead.disk_end());
            let compaction = PendingWork::Compaction.prefix().join(&[&dead.start]);
            batch.put(&compaction, dead.end.as_deref().unwrap_or(&Value::MARK));
        }
        batch.delete(work);
        batch.commit()
    }

    /// Compacts the deleted range `dead`, which RocksDB would not do by itself. The row of pending
    /// work, `work`, is deleted only once the space is back.
    fn compact(&self, work: &RowKey, dead: &Dead) -> Result<(), Failure> {
        if !self.can_compact() {
            return Ok(());
        }
        let (cold, end) = (&self.store.cold, dead.disk_end());
        cold.compact_between(&dead.start, &end);
        // RocksDB does not say whether a compaction has failed, or was cut short by closing.
        if self.is_closed() || cold.bytes_between(&dead.start, &end) > REMNANT_BYTES_MAX {
            return Ok(());
        }
        let mut batch = cold.batch(0);
        batch.delete(work);
        batch.commit()
    }

    /// Deletes the expiry and usage rows of dead keys, and marks their collections dead.
    fn release_keys(&self, keys: &Dead) -> Result<(), Failure> {
        let has_uses = self.store.state().options().tracks_uses();
        self.release_each(keys, |batch, key, value| {
            release_key(batch, key, Header::read(value).0);
            if has_uses {
                batch.delete(&usage_row(key));
            }
        })
    }

    /// Marks the external elements of a dead collection dead.
    fn release_external_elements(&self, id: Id) -> Result<(), Failure> {
        self.release_each(&Dead { start: Link::prefix(id), end: None }, |batch, row, value| {
            if let Some(link) = Link::parse(row, value) {
                batch.put(&PendingWork::DeadCollection.row(link.id), &Value::MARK);
                // This round may have passed the element's id.
                self.store.alarms.sweeper.ring();
            }
        })
    }

    /// Commits what `release` adds to a batch for each of `rows`.
    fn release_each(
        &self,
        rows: &Dead,
        release: impl Fn(&mut Batch<'_>, &RowKey, &[u8]),
    ) -> Result<(), Failure> {
        let mut batch = self.store.cold.batch(0);
        let scan = rows.scan(&self.store.cold, |row, value| {
            release(&mut batch, &row, value);
            if batch.size() > MB
                && let Err(failure) =
                    std::mem::replace(&mut batch, self.store.cold.batch(0)).commit()
            {
                return ControlFlow::Break(failure);
            }
            if self.is_closed() {
                return ControlFlow::Break(Failure::new("the store is closing"));
            }
            ControlFlow::Continue(())
        })?;
        scan.break_value().map_or_else(|| batch.commit(), Err)
    }
}

fn release_key(batch: &mut Batch<'_>, key: &RowKey, header: Header) {
    if let Some(id) = header.id {
        batch.put(&PendingWork::DeadCollection.row(id), &Value::MARK);
    }
    if let Some(due) = header.due() {
        batch.delete(&RowKey::expiry(due, key));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cold::mark_dead;
    use crate::testing::TestStore;
    use crate::types::StringValue;

    #[test]
    fn space_comes_back_although_the_store_closed_before_the_compaction() {
        let (store, mut noise) = (TestStore::with(|_| {}), vec![0; 2 * SMALL_BYTES_MAX]);
        store.alarms.sweeper.close();
        fastrand::Rng::with_seed(1).fill(&mut noise);
        let id = store.write(|txn| {
            let entry = txn.open(b"large")?;
            Ok(StringValue::set(txn, entry, &noise, None)?.entry().id().unwrap())
        });
        store.write(|txn| txn.open(b"large")?.delete(txn));
        store.checkpoint_now();
        store.sweeper.sweep_one(PendingWork::DeadCollection, id).unwrap();
        assert!(store.cold.disk_bytes() > SMALL_BYTES_MAX as u64);

        let (store, start) = (store.reopen(), Instant::now());
        while store.cold.disk_bytes() > MB as u64 {
            assert!(start.elapsed().as_secs() < 30, "the space never came back");
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    /// A crash can leave an abandoned collection on disk, but lose the record that its id was
    /// allocated.
    #[test]
    fn an_id_that_awaits_the_sweeper_is_not_given_out_again() {
        let store = TestStore::with(|_| {});
        store.alarms.sweeper.close();
        let id = store.lock().state.catalog().next_id;
        mark_dead(&store.cold, [id].into_iter()).unwrap();
        assert!(store.reopen().write(|txn| Ok(txn.allocate_id())) > id);
    }
}
