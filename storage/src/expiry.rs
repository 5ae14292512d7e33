//! Expires keys and hash fields that nobody reads, by walking the index of deadlines.
//!
//! The index only says where to look. Opening the key under the lock decides, and deletes it with
//! ordinary effects, so counts, watchers and recovery all agree.

use std::time::Duration;

use crate::entry::key_row;
use crate::error::{Failure, Result, Stop};
use crate::feed::Role;
use crate::lock::{Locked, clock};
use crate::row::{Millis, RowKey, Table, U48_LEN, read_u48, read_u64};
use crate::session::{Intent, Misses, Session};
use crate::store::Store;
use crate::txn::Txn;

/// Keys expired in one hold of the lock.
const BATCH_LEN: usize = 256;

/// A hash with more expired fields than this loses them in steps, off the lock.
const INLINE_FIELDS_MAX: u64 = 16;
const STEP_FIELDS_MAX: usize = 512;

/// After this many steps on one hash, other keys get their turn.
const STEPS_MAX: usize = 64;

/// Lets the clients that waited for a step's claim write before the next.
const STEP_PAUSE: Duration = Duration::from_millis(1);

enum Progress {
    Done,
    /// More of its fields have expired.
    Partial,
    Postponed,
}

fn due_of(index_row: &RowKey) -> Millis {
    read_u64(index_row.disk_key())
}

impl Store {
    /// Expires all that is due, blocking on the disk but not under the lock. `committed` sees the
    /// lock after each transaction. Only one thread may call this.
    pub fn expire_due(&self, mut committed: impl FnMut(&mut Locked<'_>)) -> Result<(), Failure> {
        let now = clock();
        let mut state = self.state.lock();
        if state.next_due >= now || state.tap.role == Role::Following {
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

    /// Returns the earliest deadline that is left. A key that cannot be read holds up no other.
    fn walk_expiry_index(
        &self,
        start: Millis,
        now: Millis,
        committed: &mut impl FnMut(&mut Locked<'_>),
    ) -> Result<Millis, Failure> {
        let index = Table::Expiry.prefix();
        let (mut from, mut next_due) = (Some(index.join(&[&start.to_be_bytes()])), Millis::MAX);
        let mut outcome = Ok(());
        while let Some(start) = from {
            let (page, _) = self.scan(&index, &start, BATCH_LEN)?;
            let (due, later): (Vec<_>, Vec<_>) =
                page.rows.into_keys().partition(|row| due_of(row) < now);
            next_due = next_due.min(self.expire_batch(&due, committed, &mut outcome));
            from = page.resume;
            if let Some(row) = later.first().or(from.as_ref()).filter(|row| due_of(row) >= now) {
                return outcome.map(|()| next_due.min(due_of(row)));
            }
        }
        outcome.map(|()| next_due)
    }

    /// Returns the earliest deadline that it had to leave.
    fn expire_batch(
        &self,
        index_rows: &[RowKey],
        committed: &mut impl FnMut(&mut Locked<'_>),
        outcome: &mut Result<(), Failure>,
    ) -> Millis {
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
                if locked.is_overdue() {
                    return true;
                }
                let result = locked.run(&mut session, Intent::Read, |txn| expire(txn, row, key));
                match result {
                    Ok(Progress::Done) => committed(&mut locked),
                    Err(Stop::Miss) => return true,
                    Err(Stop::Detach) => too_long.push((*row, key.clone())),
                    Ok(_) | Err(_) => left = left.min(due_of(row)),
                }
                false
            });
            drop(locked);
            misses = Misses::default();
            if session.miss_count() > 0 {
                misses = session.take_misses();
                self.load(&mut misses);
                // The first key's row cannot be read. Off the lock, that is an error and no miss.
                if misses.loaded.is_empty() && !waiting.is_empty() {
                    too_long.push(waiting.remove(0));
                }
            }
            for (row, key) in too_long {
                match self.expire_in_steps(row, &key, committed) {
                    Ok(true) => {}
                    Ok(false) => left = left.min(due_of(row)),
                    Err(failure) => *outcome = Err(failure),
                }
            }
        }
        left
    }

    /// Tells whether the index row is dealt with.
    fn expire_in_steps(
        &self,
        index_row: &RowKey,
        key: &RowKey,
        committed: &mut impl FnMut(&mut Locked<'_>),
    ) -> Result<bool, Failure> {
        for _ in 0..STEPS_MAX {
            let step = |txn: &mut Txn<'_>| expire(txn, index_row, key);
            let (progress, mut locked) =
                match self.run_detached(&mut Session::default(), Intent::Write, step) {
                    Ok(outcome) => outcome,
                    Err(Stop::Failed(failure)) => return Err(failure),
                    Err(_) => break,
                };
            committed(&mut locked);
            match progress {
                Progress::Done => return Ok(true),
                Progress::Partial => locked.wait_for_room(),
                Progress::Postponed => break,
            }
            drop(locked);
            std::thread::sleep(STEP_PAUSE);
        }
        Ok(false)
    }
}

fn expire(txn: &mut Txn<'_>, index_row: &RowKey, key: &RowKey) -> Result<Progress> {
    let Some(db) = txn.observe(|state| state.catalog.number_of(key.owner())) else {
        // The keyspace is staged, or was flushed and the sweeper has yet to get here.
        return Ok(Progress::Done);
    };
    // The clock may have gone back, or a long command may be using the key.
    if due_of(index_row) >= txn.now() || !txn.can_write(key) {
        return Ok(Progress::Postponed);
    }
    let mut entry = txn.open_row(db, key.clone())?;
    if entry.expired_elements > INLINE_FIELDS_MAX && txn.is_inline() {
        return Err(Stop::Detach);
    }
    if entry.expired_elements > 0 {
        let most = txn.options().scattered_edits_max().min(STEP_FIELDS_MAX);
        entry.remove_expired(txn, INLINE_FIELDS_MAX.max(most as u64))?;
    }
    Ok(if entry.expired_elements > 0 { Progress::Partial } else { Progress::Done })
}
