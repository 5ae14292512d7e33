//! Expires keys and hash fields that nobody reads, by walking the index of deadlines.
//!
//! The index only says where to look. Opening the key under the lock decides, and deletes it with
//! ordinary effects, so counts, watchers and recovery all agree.

use std::time::Duration;

use crate::base::error::{Failure, Result, Stop};
use crate::base::row::{RowKey, Table, expiring_key};
use crate::base::units::{Millis, clock};
use crate::engine::driver::{LookAhead, Next, OwnThread, Retry, Task, TaskError};
use crate::engine::lock::Locked;
use crate::engine::session::{Intent, Session};
use crate::engine::state::State;
use crate::engine::store::Store;
use crate::engine::txn::Txn;
use crate::replication::Role;

/// The rows of the index that are read at a time.
const PAGE_LEN: usize = 256;

/// The expirer is behind if a page is this much overdue. New deadlines are then rationed.
const LAG_MAX: Millis = 500;

/// A hash with more expired fields than this loses them in steps, off the lock.
const INLINE_FIELDS_MAX: u64 = 16;
const STEP_FIELDS_MAX: usize = 512;

/// After this many steps on one hash, the other keys come first.
const STEPS_MAX: usize = 64;

/// Lets the clients that waited for a step's key lock write before the next step.
const STEP_PAUSE: Duration = Duration::from_millis(1);

/// Expires all that is due, blocking, or stops early if a pause begins. `committed` is called after
/// each transaction, in the same hold of the lock. Only one thread may call this.
pub fn expire_due(store: &Store, committed: impl FnMut(&mut Locked<'_>)) -> Result<(), Failure> {
    let now = clock();
    let mut state = store.state();
    if state.log_writer().role == Role::Replica || store.is_paused() {
        return Ok(());
    }
    let Some(start) = state.take_due(now) else { return Ok(()) };
    drop(state);
    let mut expirer = Expirer {
        session: Session::default(),
        committed,
        due: Vec::new(),
        current: 0,
        steps: 0,
        look_ahead: LookAhead::default(),
        earliest_left: Millis::MAX,
        failure: None,
        has_met_pause: false,
        is_behind: false,
        removed: 0,
    };
    let outcome = expirer.walk(store, start, now);
    let mut state = store.state();
    state.note_due(if outcome.is_ok() { expirer.earliest_left } else { start });
    store.ease_stall(&mut state, State::stop_rationing_deadlines);
    outcome
}

/// A key, and the deadline under which the index lists it.
struct Due {
    key: RowKey,
    deadline: Millis,
}

struct Expirer<Committed> {
    session: Session,
    committed: Committed,
    /// The due keys of one page of the index.
    due: Vec<Due>,
    current: usize,
    /// The steps in which the current key has lost fields.
    steps: usize,
    look_ahead: LookAhead,
    /// The earliest deadline that stays in the index.
    earliest_left: Millis,
    /// A key that cannot be read holds up no other, so its failure is kept for the end.
    failure: Option<Failure>,
    has_met_pause: bool,
    is_behind: bool,
    /// The keys and fields that are gone, and have yet to allow new deadlines.
    removed: u64,
}

enum Step {
    /// With the number of fields that the key has lost, if it stays.
    Done(u64),
    /// More of the key's fields have expired than that.
    Partial(u64),
    Postponed,
}

impl<Committed: FnMut(&mut Locked<'_>)> Expirer<Committed> {
    fn walk(&mut self, store: &Store, start: Millis, now: Millis) -> Result<(), Failure> {
        let index = Table::Expiry.prefix();
        let mut from = Some(index.join(&[&start.to_be_bytes()]));
        while let Some(start) = from {
            let (page, _) = store.scan(&index, &start, PAGE_LEN)?;
            let due = page.rows.keys().take_while(|row| row.due() < now);
            let due =
                due.map(|row| Due { key: expiring_key(store.seed, row), deadline: row.due() });
            self.expire_page(store, due.collect());
            if self.has_met_pause {
                self.earliest_left = self.earliest_left.min(self.due[self.current].deadline);
                break;
            }
            let next = page.rows.keys().nth(self.due.len()).or(page.resume.as_ref());
            if let Some(later) = next.map(RowKey::due).filter(|deadline| *deadline >= now) {
                self.earliest_left = self.earliest_left.min(later);
                break;
            }
            from = page.resume;
        }
        self.failure.take().map_or(Ok(()), Err)
    }

    fn expire_page(&mut self, store: &Store, due: Vec<Due>) {
        self.due = due;
        self.current = 0;
        self.look_ahead = LookAhead::default();
        if let Some(last) = self.due.last() {
            self.is_behind = last.deadline + LAG_MAX < clock();
        }
        while self.current < self.due.len() && !self.has_met_pause {
            OwnThread::ALONE.step(store, self);
            self.pace_clients(store);
            if self.steps > 0 {
                std::thread::sleep(STEP_PAUSE);
            }
        }
    }

    fn pace_clients(&mut self, store: &Store) {
        let removed = std::mem::take(&mut self.removed);
        if removed == 0 {
            return;
        }
        store.ease_stall(&mut store.state(), |state| {
            if self.is_behind {
                state.ration_deadlines(removed);
            } else {
                state.stop_rationing_deadlines();
            }
        });
    }

    fn move_on(&mut self, is_done: bool) {
        if !is_done {
            self.earliest_left = self.earliest_left.min(self.due[self.current].deadline);
        }
        self.current += 1;
        self.steps = 0;
    }
}

/// A [`Stop`] for which the driver never waits. A key that is in use is left for the next walk.
struct Impatient(Stop);

impl From<Stop> for Impatient {
    fn from(stop: Stop) -> Self {
        Self(stop)
    }
}

impl TaskError for Impatient {
    fn retry(&self) -> Option<Retry> {
        self.0.retry().filter(|retry| *retry != Retry::Wait)
    }
}

impl<Committed: FnMut(&mut Locked<'_>)> Task for Expirer<Committed> {
    type Output = Step;
    type Error = Impatient;

    fn session(&mut self) -> &mut Session {
        &mut self.session
    }

    fn prepare(&mut self, locked: &mut Locked<'_>, _: usize) -> Next {
        if self.current == self.due.len() {
            return Next::Stop;
        }
        locked.wait_out_write_stall();
        self.has_met_pause = locked.store.is_paused();
        if self.has_met_pause { Next::Stop } else { Next::Run }
    }

    fn transaction(
        &mut self,
    ) -> (&mut Session, Intent, impl FnOnce(&mut Txn<'_>) -> Result<Step, Impatient>) {
        let due = &self.due[self.current];
        (&mut self.session, Intent::Write, |txn| Ok(expire(txn, due)?))
    }

    fn committed(&mut self, locked: &mut Locked<'_>, step: Step) {
        (self.committed)(locked);
        if let Step::Done(fields) | Step::Partial(fields) = step {
            self.removed += fields.max(1);
        }
        match step {
            Step::Done(_) => self.move_on(true),
            Step::Partial(_) if self.steps + 1 < STEPS_MAX => self.steps += 1,
            Step::Partial(_) | Step::Postponed => self.move_on(false),
        }
    }

    fn failed(&mut self, Impatient(stop): Impatient) {
        if let Stop::Failed(failure) = stop {
            self.failure = Some(failure);
        }
        self.move_on(false);
    }

    fn look_ahead(&mut self, locked: &mut Locked<'_>) {
        for due in &self.due[self.look_ahead.range(self.current, self.due.len(), PAGE_LEN)] {
            locked.dry_run(&mut self.session, |txn| drop(expire(txn, due)));
            if locked.is_overdue() {
                break;
            }
        }
    }
}

fn expire(txn: &mut Txn<'_>, Due { key, deadline }: &Due) -> Result<Step> {
    let Some(db) = txn.observe(|state| state.catalog().served_database_of(key)) else {
        // The key is staged, its slot is not served, or it is garbage that the sweeper has yet to reach.
        return Ok(Step::Done(0));
    };
    // The clock may have gone back, or a long command may be using the key.
    if *deadline >= txn.now() || !txn.can_write(key) {
        return Ok(Step::Postponed);
    }
    let mut entry = txn.open_row(db, key.clone())?;
    if entry.expired_elements > INLINE_FIELDS_MAX && txn.is_inline() {
        return Err(Stop::Detach);
    }
    let expired = entry.expired_elements;
    if expired > 0 {
        let most = txn.options().scattered_edits_max().min(STEP_FIELDS_MAX);
        entry.remove_expired(txn, INLINE_FIELDS_MAX.max(most as u64))?;
    }
    let removed = expired - entry.expired_elements;
    Ok(if removed < expired { Step::Partial(removed) } else { Step::Done(removed) })
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::AtomicBool;
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;
    use crate::engine::keyspace::key_counts;
    use crate::testing::TestStore;
    use crate::types::StringValue;

    #[test]
    fn a_client_cannot_set_deadlines_faster_than_a_late_expirer_removes_keys() {
        const BACKLOG: u64 = 50_000;
        let store = TestStore::with(|_| {});
        let set = |txn: &mut Txn<'_>, number: u64, deadline| {
            let entry = txn.open(&number.to_be_bytes())?;
            StringValue::set(txn, entry, b"v", Some(deadline)).map(drop)
        };
        for first in (0..BACKLOG).step_by(1000) {
            store.write(|txn| (first..first + 1000).try_for_each(|number| set(txn, number, 1)));
        }
        let mut client = Session::default();
        let (mut removed, mut added) = (0, 0);
        // The client tries to set three deadlines for each key that goes, on a key that is hot.
        expire_due(&store, |locked| {
            removed += 1;
            for _ in 0..3 {
                if locked.state.has_too_many_deadlines() {
                    break;
                }
                let outcome = locked.run(&mut client, Intent::Write, |txn| {
                    txn.run_alone();
                    txn.open(&BACKLOG.to_be_bytes())?.delete(txn)?;
                    set(txn, BACKLOG, Millis::MAX / 2)
                });
                added += u64::from(outcome.is_ok());
            }
        })
        .unwrap();
        assert_eq!(removed, BACKLOG);
        assert!((BACKLOG..BACKLOG * 3 / 2).contains(&added), "{added} deadlines were set");
        assert!(!store.state().has_too_many_deadlines());
    }

    #[test]
    fn a_pause_stops_the_walk_and_the_next_one_finishes_it() {
        let store = TestStore::with(|_| {});
        let is_paused = Arc::new(AtomicBool::new(false));
        let seen_by_store = is_paused.clone();
        store.obey_pauses(move || seen_by_store.load(Relaxed));
        for number in 0..2 * PAGE_LEN {
            store.write(|txn| {
                let entry = txn.open(&number.to_be_bytes())?;
                StringValue::set(txn, entry, b"v", Some(txn.now() + 1)).map(drop)
            });
        }
        std::thread::sleep(Duration::from_millis(5));
        let keys = || store.write(|txn| Ok(key_counts(txn, 0).keys)) as usize;

        expire_due(&store, |_| is_paused.store(true, Relaxed)).unwrap();
        assert_eq!(keys(), 2 * PAGE_LEN - 1);
        is_paused.store(false, Relaxed);
        expire_due(&store, |_| {}).unwrap();
        assert_eq!(keys(), 0);
    }
}
