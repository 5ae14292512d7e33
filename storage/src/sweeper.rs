//! The sweeper: gives back the space of deleted collections and flushed keyspaces.
//!
//! It reads its chores from the cold tier alone, so it meets one only after the cut that holds the
//! deletion, and RocksDB makes its work durable only along with that cut. Ids are never reused, so
//! whatever the hot tier still holds of the dead rows is never asked for, and ages out.

use std::ops::ControlFlow;
use std::time::Duration;

use crate::cold::{Batch, ColdTier};
use crate::entry::Header;
use crate::error::Failure;
use crate::options::MB;
use crate::row::{Chore, Id, RowKey, Value, read_u48};
use crate::store::Store;

/// Range deletes slow every read until they are compacted away, so small garbage gets point deletes.
const SMALL_ROWS_MAX: usize = 16_384;
const SMALL_BYTES_MAX: usize = 4 * MB;

const CHORES_PER_SCAN: usize = 256;
const TICK: Duration = Duration::from_secs(5);

/// Turns collections under construction into garbage.
pub(crate) fn condemn(cold: &ColdTier, ids: impl Iterator<Item = Id>) -> Result<(), Failure> {
    for id in ids {
        let mut batch = cold.batch(0);
        batch.delete(&Chore::Construction.row(id));
        batch.put(&Chore::DeadCollection.row(id), &Value::MARK);
        batch.commit()?;
    }
    Ok(())
}

impl Store {
    pub(crate) fn run_sweeper(&self) {
        let mut needs_flush = false;
        loop {
            match self.sweep() {
                Ok(true) => needs_flush = true,
                // Deletions free nothing while they sit in a memtable.
                Ok(false) if std::mem::take(&mut needs_flush) => _ = self.cold.start_flush(),
                Ok(false) => {}
                Err(_) if self.sweeper.is_closed() => {}
                Err(failure) => tracing::error!("cannot sweep deleted data: {failure}"),
            }
            if !self.sweeper.wait(TICK) {
                return;
            }
        }
    }

    /// Tells whether there was anything to do.
    fn sweep(&self) -> Result<bool, Failure> {
        let mut has_swept = false;
        // Keyspaces come first, as they leave collections behind.
        for chore in [Chore::DeadKeyspace, Chore::DeadCollection] {
            let prefix = chore.prefix();
            let (mut from, mut to_compact) = (prefix.clone(), Vec::new());
            while let rows @ [.., (last, _)] = &self.cold.rows(&prefix, &from, CHORES_PER_SCAN)?[..]
            {
                for (row, _) in rows {
                    if self.sweeper.is_closed() {
                        return Ok(has_swept);
                    }
                    to_compact.extend(self.sweep_one(chore, read_u48(&row[prefix.len()..]))?);
                }
                to_compact.drain(..).for_each(|dead| self.cold.compact(&dead));
                (from, has_swept) = (last.successor(), true);
            }
        }
        Ok(has_swept)
    }

    /// Returns the prefix that it deleted as a range, if it did.
    fn sweep_one(&self, chore: Chore, id: Id) -> Result<Option<RowKey>, Failure> {
        let dead = if chore == Chore::DeadKeyspace {
            self.release_keys(id)?;
            RowKey::keyspace(id)
        } else {
            RowKey::collection(id)
        };
        let (mut batch, mut rows, mut bytes) = (self.cold.batch(0), 0, 0);
        let scan = self.cold.scan(&dead, &dead, |row, value| {
            batch.delete(&row);
            (rows, bytes) = (rows + 1, bytes + row.len() + value.len());
            let is_small = rows <= SMALL_ROWS_MAX && bytes <= SMALL_BYTES_MAX;
            if is_small { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        if scan.is_break() {
            batch = self.cold.batch(0);
            batch.delete_under(&dead);
        }
        batch.delete(&chore.row(id));
        batch.commit()?;
        Ok(scan.is_break().then_some(dead))
    }

    /// Lets go of what a dead keyspace's keys own in other tables.
    fn release_keys(&self, keyspace: Id) -> Result<(), Failure> {
        let prefix = RowKey::keyspace(keyspace);
        let mut batch = self.cold.batch(0);
        let scan = self.cold.scan(&prefix, &prefix, |key, value| {
            release_key(&mut batch, &key, Header::read(value).0);
            if batch.size() > MB
                && let Err(failure) = std::mem::replace(&mut batch, self.cold.batch(0)).commit()
            {
                return ControlFlow::Break(failure);
            }
            if self.sweeper.is_closed() {
                return ControlFlow::Break(Failure::new("the store is closing"));
            }
            ControlFlow::Continue(())
        })?;
        scan.break_value().map_or_else(|| batch.commit(), Err)
    }
}

fn release_key(batch: &mut Batch<'_>, key: &RowKey, header: Header) {
    if let Some(id) = header.id {
        batch.put(&Chore::DeadCollection.row(id), &Value::MARK);
    }
    if let Some(due) = header.due() {
        batch.delete(&RowKey::expiry(due, key));
    }
}
