//! Expires keys that nobody reads, by walking the index of deadlines.
//!
//! The index only says where to look. Opening the key under the lock decides, and deletes it with
//! ordinary effects, so counts, watchers and recovery all agree.

use crate::entry::key_row;
use crate::error::{Failure, Result, Stop};
use crate::lock::{Locked, clock};
use crate::row::{Millis, RowKey, Table, U48_LEN, read_u48, read_u64};
use crate::session::{Intent, Misses, Session};
use crate::store::Store;
use crate::txn::Txn;

/// Keys expired in one hold of the lock.
const BATCH_LEN: usize = 256;

fn due_of(index_row: &RowKey) -> Millis {
    read_u64(index_row.disk_key())
}

impl Store {
    /// Expires all that is due, blocking on the disk but not under the lock. `committed` sees the
    /// lock after each transaction. Only one thread may call this.
    pub fn expire_due(&self, mut committed: impl FnMut(&mut Locked<'_>)) -> Result<(), Failure> {
        let now = clock();
        let mut state = self.state.lock();
        if state.next_due >= now {
            return Ok(());
        }
        // Writes during the walk lower it again.
        let start = std::mem::replace(&mut state.next_due, Millis::MAX);
        drop(state);
        let next_due = self.walk_expiry_index(start, now, &mut committed);
        let mut state = self.state.lock();
        state.next_due = state.next_due.min(*next_due.as_ref().unwrap_or(&start));
        next_due.map(drop)
    }

    /// Returns the earliest deadline that is left.
    fn walk_expiry_index(
        &self,
        start: Millis,
        now: Millis,
        committed: &mut impl FnMut(&mut Locked<'_>),
    ) -> Result<Millis, Failure> {
        let index = Table::Expiry.prefix();
        let (mut from, mut next_due) = (Some(index.join(&[&start.to_be_bytes()])), Millis::MAX);
        while let Some(start) = from {
            let (page, _) = self.scan(&index, &start, BATCH_LEN)?;
            let (due, later): (Vec<_>, Vec<_>) =
                page.rows.into_keys().partition(|row| due_of(row) < now);
            next_due = next_due.min(self.expire_batch(&due, committed)?);
            from = page.resume;
            if let Some(row) = later.first().or(from.as_ref()).filter(|row| due_of(row) >= now) {
                return Ok(next_due.min(due_of(row)));
            }
        }
        Ok(next_due)
    }

    /// Returns the earliest deadline that it had to leave.
    fn expire_batch(
        &self,
        index_rows: &[RowKey],
        committed: &mut impl FnMut(&mut Locked<'_>),
    ) -> Result<Millis, Failure> {
        let key_of = |row: &RowKey| {
            let (keyspace, name) = row.disk_key()[8..].split_at(U48_LEN);
            key_row(self.seed, read_u48(keyspace), name)
        };
        let mut waiting: Vec<_> = index_rows.iter().map(|row| (row, key_of(row))).collect();
        let (mut left, mut misses, mut session) =
            (Millis::MAX, Misses::default(), Session::default());
        while !waiting.is_empty() {
            let mut locked = self.lock();
            locked.wait_for_room();
            locked.fill(misses);
            let mut too_long = Vec::new();
            waiting.retain(|(row, key)| {
                let result = locked.run(&mut session, Intent::Read, |txn| expire(txn, row, key));
                match result {
                    Ok(true) => committed(&mut locked),
                    Err(Stop::Miss) => return true,
                    Err(Stop::Detach) => too_long.push((*row, key.clone())),
                    Ok(false) | Err(_) => left = left.min(due_of(row)),
                }
                false
            });
            drop(locked);
            for (row, key) in too_long {
                match self.run_detached(&mut session, Intent::Write, |txn| expire(txn, row, &key)) {
                    Ok((_, mut locked)) => committed(&mut locked),
                    Err(Stop::Failed(failure)) => return Err(failure),
                    Err(_) => left = left.min(due_of(row)),
                }
            }
            misses = session.take_misses();
            self.load(&mut misses);
        }
        Ok(left)
    }
}

/// Tells whether the index row is dealt with.
fn expire(txn: &mut Txn<'_>, index_row: &RowKey, key: &RowKey) -> Result<bool> {
    let Some(db) = txn.observe(|state| state.catalog.number_of(key.owner())) else {
        // The keyspace was flushed, and the sweeper has yet to get here.
        txn.delete(index_row)?;
        return Ok(true);
    };
    // The clock may have gone back, or a long command may be using the key.
    if due_of(index_row) >= txn.now() || !txn.can_write(key) {
        return Ok(false);
    }
    txn.open_row(db, key.clone())?;
    Ok(true)
}
