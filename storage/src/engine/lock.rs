//! Exclusive holds of the execution lock. The transactions in them have one order, as in Redis.

use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, RwLockWriteGuard};

use crate::base::disk::Space;
use crate::base::error::Stop;
use crate::base::options::Options;
use crate::base::row::RowKey;
use crate::base::units::{Millis, Position, clock};
use crate::engine::changes::Changes;
use crate::engine::session::{Intent, Obstacle, QueuePosition, Session};
use crate::engine::shared::Glance;
use crate::engine::state::State;
use crate::engine::store::Store;
use crate::engine::txn::locked::LockedTxn;
use crate::journal::BUFFER_KEPT_MAX;
use crate::replication::{History, RoleChange};

/// The clean rows that may be dropped in one hold of the lock. This is enough to keep up with the
/// rows that a hold can load, and few enough not to delay clients.
pub(super) const DROPPED_PER_HOLD: usize = 4096;

/// A hold ends after this much work, in rows or the like, so that others get the lock.
pub(super) const WORK_PER_HOLD: usize = 4096;

/// A condition variable for the execution lock, which `parking_lot` has only for mutexes.
#[derive(Default)]
pub(super) struct Signal {
    /// A waiter takes this before it lets go of the execution lock, so it misses no notification.
    sleeping: Mutex<()>,
    condition: Condvar,
}

impl Signal {
    pub fn wait(&self, state: &mut RwLockWriteGuard<'_, State>) {
        self.wait_for(state, Duration::MAX);
    }

    pub fn wait_for(&self, state: &mut RwLockWriteGuard<'_, State>, patience: Duration) {
        let sleeping = self.sleeping.lock();
        RwLockWriteGuard::unlocked(state, move || {
            let mut sleeping = sleeping;
            self.condition.wait_for(&mut sleeping, patience);
        });
    }

    fn notify_all(&self) {
        let _sleeping = self.sleeping.lock();
        self.condition.notify_all();
    }
}

/// An exclusive hold of the execution lock. Its effects go to the journal when it ends.
pub struct Locked<'a> {
    pub(crate) store: &'a Store,
    pub(crate) state: RwLockWriteGuard<'a, State>,
    since: Instant,
    now: Millis,
    work: usize,
}

impl Store {
    pub fn lock(&self) -> Locked<'_> {
        Locked::new(self, self.state())
    }

    pub fn try_lock_for(&self, patience: Duration) -> Option<Locked<'_>> {
        self.state.try_write_for(patience).map(|state| Locked::new(self, state))
    }

    /// Wakes every task and thread that waits for a key lock or for the disk, so that it checks
    /// again.
    pub(crate) fn wake_blocked(&self, state: &mut State) {
        state.wake_blocked();
        self.unblocked.notify_all();
    }

    /// Makes a change that may end a write stall or a wait for the expirer, and wakes the writers if it does.
    pub(crate) fn ease_stall(&self, state: &mut State, change: impl FnOnce(&mut State)) {
        let was_stalled = state.is_write_stalled();
        let was_rationed = state.has_too_many_deadlines();
        change(state);
        if (was_stalled && !state.is_write_stalled())
            || (was_rationed && !state.has_too_many_deadlines())
        {
            self.wake_blocked(state);
        }
    }

    /// Ready once whatever stopped `session` with [`Stop::Wait`] is out of the way.
    pub fn poll_unblocked(&self, session: &Session, context: &Context<'_>) -> Poll<()> {
        let mut state = self.state();
        let locks = state.key_locks();
        let is_blocked = match &session.obstacle {
            Some(Obstacle::KeyLock(key)) => {
                locks.is_locked(key) || locks.is_reserved_before(key, session.queue_position)
            }
            Some(Obstacle::HiddenKey(key)) => {
                !locks.allows(key, Intent::Read, None)
                    || locks.is_reserved_before(key, session.queue_position)
            }
            Some(Obstacle::Claim(key)) => {
                session.ticket.is_some_and(|ticket| locks.is_claimed_before(key, ticket))
            }
            Some(Obstacle::LongCommand(ticket)) => locks.is_running(*ticket),
            Some(Obstacle::Reservations) => locks.has_reservations(),
            Some(Obstacle::HeldSlots) => state.catalog().holds_slots(),
            Some(Obstacle::LongCommands) => !locks.admits_long_command(),
            Some(Obstacle::WriteStall) => state.is_write_stalled() && !state.is_out_of_space(),
            Some(Obstacle::Eviction) => self.space() == Space::Evicting,
            Some(Obstacle::Expiry) => state.has_too_many_deadlines(),
            None => false,
        };
        if !is_blocked {
            return Poll::Ready(());
        }
        state.add_blocked(context.waker().clone());
        Poll::Pending
    }
}

impl<'a> Locked<'a> {
    pub(super) fn new(store: &'a Store, mut state: RwLockWriteGuard<'a, State>) -> Self {
        // Writers can fill the journal's last segment long before the disk monitor next checks.
        if store.journal.lacks_spare() {
            state.set_journal_full(true);
        }
        Self { store, state, since: Instant::now(), now: clock(), work: 0 }
    }

    /// Runs a transaction, which commits if `body` succeeds and leaves no trace otherwise.
    #[inline]
    pub fn run<T, E: From<Stop>>(
        &mut self,
        session: &mut Session,
        intent: Intent,
        body: impl FnOnce(&mut LockedTxn<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        let state = &mut *self.state;
        state.await_expirer(session)?;
        if intent == Intent::Write {
            state.admit_writer(session)?;
        }
        session.begin_try();
        state.changes_mut().clear();
        let start = state.savepoint();
        let start_position = state.position();

        let mut txn = LockedTxn::begin(self.store, state, session, self.now, intent);
        let result = body(&mut txn);
        self.work += txn.work_done();
        let hits = txn.hits();

        if result.is_ok() {
            state.count_hits(session.true_hits(hits));
            state.commit();
            state.note_changes();
            if !session.claims.is_empty() {
                state.key_locks_mut().withdraw_claims(session);
                self.store.wake_blocked(state);
            }
        } else {
            state.roll_back(start);
            session.misses.is_for_write = intent == Intent::Write;
        }
        let end = state.position();
        // The session may have seen writes of its own that were rolled back.
        session.observed = if end > start_position { end } else { session.observed.min(end) };
        result
    }

    /// Runs `body` only to add the rows that it misses to the session's. See [`LockedTxn::dry_run`].
    pub fn dry_run(&mut self, session: &mut Session, body: impl FnOnce(&mut LockedTxn<'_>)) {
        let mut txn =
            LockedTxn::begin(self.store, &mut self.state, session, self.now, Intent::Read);
        txn.dry_run(body);
        self.work += txn.work_done();
    }

    /// Whether this hold has done enough work that others should get the lock.
    #[inline]
    pub fn is_overdue(&self) -> bool {
        self.work > WORK_PER_HOLD || self.state.unqueued_len() > BUFFER_KEPT_MAX
    }

    #[inline]
    pub fn options(&self) -> &Options {
        self.state.options()
    }

    /// What the latest transaction changed.
    #[inline]
    pub fn changes(&self) -> &Changes {
        self.state.changes()
    }

    /// Hands all that is committed to the journal, so that other clients may wait for it before this
    /// hold ends. Returns the journal's end.
    #[inline]
    pub fn queue_log(&mut self) -> Position {
        self.store.spend_ration(self.state.unqueued_len() as i64);
        self.state.queue_effects(&self.store.journal, &self.store.replication);
        self.state.position()
    }

    /// Where the replication stream stands, if there is one.
    #[inline]
    pub fn history(&self) -> Option<&History> {
        self.state.log_writer().history.as_ref()
    }

    /// See [`Propagation::term`].
    pub fn term(&self) -> u64 {
        self.state.log_writer().term
    }

    pub fn change_role(&mut self, change: RoleChange) {
        self.state.change_role(change);
        self.queue_log();
    }

    /// Adds a command that concerns no data, such as `PING`, to the stream of a primary.
    pub fn send_to_replicas(&mut self, words: &[&[u8]]) {
        self.state.send_to_replicas(words);
    }

    /// Reserves a key for the blocked client at `position`. Until [`Locked::release`], sessions
    /// later in the queue must wait to use the key, or to flush or swap any database.
    pub fn reserve(&mut self, db: u32, name: &[u8], position: QueuePosition) {
        let key = self.key_row(db, name);
        self.state.key_locks_mut().reserve(key, position);
    }

    pub fn release(&mut self, db: u32, name: &[u8]) {
        let key = self.key_row(db, name);
        self.state.key_locks_mut().release(&key);
        self.wake_blocked();
    }

    fn key_row(&self, db: u32, name: &[u8]) -> RowKey {
        self.glance().key_row(db, name)
    }

    #[inline]
    pub fn glance(&self) -> Glance<'_> {
        Glance { store: self.store, state: &self.state }
    }

    /// Adds the rows that were loaded for `session` to the hot tier. None is dropped before this hold
    /// of the lock ends.
    #[inline]
    pub(super) fn fill(&mut self, session: &mut Session) {
        if let Some(misses) = session.loaded.take() {
            session.unused_loads += self.state.fill(&misses.loaded, misses.epoch);
            session.page = misses.page.or(session.page.take());
        }
    }

    /// Has every task that waits for a key lock or for the disk check again.
    pub fn wake_blocked(&mut self) {
        self.store.wake_blocked(&mut self.state);
    }

    /// Lets go of the lock for as long as there is a write stall.
    pub(crate) fn wait_out_write_stall(&mut self) {
        if !self.state.is_write_stalled() {
            return;
        }
        // Ending a stall takes a checkpoint, and so the journal must have this hold's effects.
        self.end_hold();
        while self.state.is_write_stalled() {
            self.store.unblocked.wait(&mut self.state);
        }
        self.restart_clocks();
    }

    /// Lets a waiting thread have the lock next, for background work that comes in slices.
    pub(crate) fn yield_to_clients(&mut self) {
        self.end_hold();
        RwLockWriteGuard::bump(&mut self.state);
        self.restart_clocks();
    }

    fn restart_clocks(&mut self) {
        self.since = Instant::now();
        self.now = clock();
    }

    fn end_hold(&mut self) {
        self.queue_log();
        self.state.shrink_hot(DROPPED_PER_HOLD);
        if self.state.needs_checkpoint() {
            self.store.alarms.checkpointer.ring();
        }
        self.state.count_hold(self.since.elapsed());
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        self.end_hold();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::txn::Txn;
    use crate::testing::TestStore;
    use crate::types::StringValue;

    #[test]
    fn a_hold_is_overdue_after_a_few_large_writes() {
        let store = TestStore::with(|_| {});
        let set = |txn: &mut Txn<'_>| {
            let entry = txn.open(b"k")?;
            StringValue::set(txn, entry, &[1; 30_000], None).map(drop)
        };
        store.write(set);
        let mut locked = store.lock();
        let mut session = Session::default();
        for _ in 0..50 {
            locked.run(&mut session, Intent::Write, |txn| set(txn)).unwrap();
        }
        assert!(locked.is_overdue());
    }
}
