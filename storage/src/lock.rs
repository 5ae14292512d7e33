//! The execution lock, and transactions under it.

use std::task::{Context, Poll};
use std::time::{Duration, Instant, SystemTime};

use parking_lot::MutexGuard;

use crate::changes::Changes;
use crate::disk::Room;
use crate::entry::key_row;
use crate::error::Stop;
use crate::hot::Ticket;
use crate::journal::{BUFFER_KEPT_MAX, Position};
use crate::options::{MB, Options};
use crate::row::{Millis, RowKey};
use crate::session::{Intent, Misses, Obstacle, Rank, Session};
use crate::state::State;
use crate::store::Store;
use crate::txn::Txn;

/// Enough for any load that a hold of the lock brings, without becoming a pause itself.
pub(crate) const EVICTIONS_PER_HOLD: usize = 4096;

const WORK_PER_HOLD: usize = 4096;

/// What one load may bring in. A command that needs more comes back for it.
const LOAD_BYTES_MAX: usize = MB;

pub fn clock() -> Millis {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as Millis
}

/// A hold of the execution lock. Transactions under it have one order, as in Redis.
pub struct Locked<'a> {
    pub(crate) store: &'a Store,
    pub(crate) state: MutexGuard<'a, State>,
    since: Instant,
    now: Millis,
    /// Rows and the like that transactions have touched.
    work: usize,
}

impl Store {
    pub fn lock(&self) -> Locked<'_> {
        self.hold(self.state.lock())
    }

    pub fn try_lock_for(&self, patience: Duration) -> Option<Locked<'_>> {
        self.state.try_lock_for(patience).map(|state| self.hold(state))
    }

    pub(crate) fn hold<'a>(&'a self, mut state: MutexGuard<'a, State>) -> Locked<'a> {
        // Writers can use up the last segment long before the gauger looks again.
        state.is_journal_full |= self.journal.lacks_spare();
        Locked { store: self, state, since: Instant::now(), now: clock(), work: 0 }
    }

    /// Has every task and thread that waits for a claim or for room look again.
    pub(crate) fn wake_blocked(&self, state: &mut State) {
        state.blocked.drain(..).for_each(std::task::Waker::wake);
        self.room_made.notify_all();
    }

    /// Loads a writer's one miss if that needs no disk, and tells whether it did. A writer's row is
    /// often new, which the filters know; for any other, asking twice would be a waste.
    pub fn load_from_memory(&self, misses: &mut Misses) -> bool {
        if let ([row], true) = (&misses.wanted[..], misses.is_for_write)
            && let Some(value) = self.cold.get_from_memory(row)
        {
            misses.loaded.extend(misses.wanted.pop().map(|row| (row, value)));
        }
        misses.wanted.is_empty()
    }

    /// Loads misses from the disk, blocking. [`Locked::fill`] takes the result.
    ///
    /// A row that cannot be read stays cold. The command that needs it is detached after a few
    /// loads and meets the error then, while its neighbours in a pipeline are spared.
    pub fn load(&self, misses: &mut Misses) {
        let mut rows = std::mem::take(&mut misses.wanted);
        let first = rows.first().cloned();
        rows.sort_unstable();
        rows.dedup();
        let values = self.cold.get_many(&rows, LOAD_BYTES_MAX).unwrap_or_default();
        // The first row is the stopped command's own, so with it each load makes progress.
        if let Some(first) = first.filter(|first| rows[values.len()..].contains(first))
            && let Ok(value) = self.cold.get(&first)
        {
            misses.loaded.push((first, value));
        }
        misses.loaded.extend(rows.into_iter().zip(values));
    }

    /// Ready once whatever stopped `session` with [`Stop::Wait`] is out of the way.
    pub fn poll_unblocked(&self, session: &Session, context: &Context<'_>) -> Poll<()> {
        let mut state = self.state.lock();
        let is_blocked = match &session.obstacle {
            Some(Obstacle::Claim(key)) => {
                state.claims.is_claimed(key) || state.claims.is_reserved_before(key, session.rank)
            }
            Some(Obstacle::Reservations) => state.claims.has_reservations(),
            Some(Obstacle::LongCommands) => !state.claims.admits_long_command(),
            Some(Obstacle::Backlog) => state.is_backlogged() && !state.is_out_of_room(),
            Some(Obstacle::Eviction) => self.room() == Room::Evicting,
            None => false,
        };
        if !is_blocked {
            return Poll::Ready(());
        }
        state.blocked.push(context.waker().clone());
        Poll::Pending
    }
}

impl Locked<'_> {
    /// Runs a transaction, which commits if `body` succeeds and leaves no trace otherwise.
    #[inline]
    pub fn run<T, E: From<Stop>>(
        &mut self,
        session: &mut Session,
        intent: Intent,
        body: impl FnOnce(&mut Txn<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        if intent == Intent::Write && self.state.is_backlogged() {
            return Err(self.state.stop_writer(session).into());
        }
        if session.ticket == Ticket::NONE {
            self.state.last_ticket = self.state.last_ticket.next();
            session.ticket = self.state.last_ticket;
        }
        self.state.changes.truncate(0);
        let (start, start_position) = (self.state.savepoint(), self.state.position());
        let hits = self.state.counters.hot_hits;
        let mut txn = Txn::locked(self.store, &mut self.state, session, self.now);
        let result = body(&mut txn);
        self.work += txn.work_done();
        // Only a command's last try counts, and finding a row that was loaded for it is no hit.
        // The command may also have reset the counters.
        let found = self.state.counters.hot_hits.saturating_sub(hits);
        self.state.counters.hot_hits -= found;
        if result.is_ok() {
            let loaded = found.min(self.state.unused_loads);
            self.state.unused_loads -= loaded;
            self.state.counters.hot_hits += found - loaded;
            self.state.commit();
        } else {
            self.state.roll_back(start);
            session.misses.is_for_write = intent == Intent::Write;
        }
        let end = self.state.position();
        // The session may have seen writes of its own that were rolled back.
        session.observed = if end > start_position { end } else { session.observed.min(end) };
        result
    }

    /// Runs `body` only to add the rows that it misses to the session's. See [`Txn::rehearse`].
    pub fn rehearse(&mut self, session: &mut Session, body: impl FnOnce(&mut Txn<'_>)) {
        let mut txn = Txn::locked(self.store, &mut self.state, session, self.now);
        txn.rehearse(body);
        self.work += txn.work_done();
    }

    /// Whether this hold has done enough work that others should get a turn.
    #[inline]
    pub fn is_overdue(&self) -> bool {
        self.work > WORK_PER_HOLD || self.state.unqueued_len() > BUFFER_KEPT_MAX
    }

    #[inline]
    pub fn options(&self) -> &Options {
        &self.state.options
    }

    /// What the latest transaction changed.
    pub fn changes(&self) -> &Changes {
        &self.state.changes
    }

    /// Hands all that is committed to the journal, so that other clients may wait for it before this
    /// hold ends. Returns the journal's end.
    pub fn queue_log(&mut self) -> Position {
        self.state.drain_log(|records| self.store.journal.append(records));
        let position = self.state.position();
        self.store.feed.publish(&mut self.state.tap, position);
        position
    }

    /// Until [`Locked::release`], sessions after `rank` wait to use the key or change any database.
    pub fn reserve(&mut self, db: u32, name: &[u8], rank: Rank) {
        let key = self.key_row(db, name);
        self.state.claims.reserve(key, rank);
    }

    pub fn release(&mut self, db: u32, name: &[u8]) {
        let key = self.key_row(db, name);
        self.state.claims.release(&key);
        self.wake_blocked();
    }

    fn key_row(&self, db: u32, name: &[u8]) -> RowKey {
        key_row(self.store.seed, self.state.catalog.databases[db as usize].keyspace, name)
    }

    /// Adds loaded rows to the hot tier. None is evicted before this hold of the lock ends.
    pub fn fill(&mut self, misses: Misses) {
        self.state.counters.hot_misses += misses.loaded.len() as u64;
        self.state.unused_loads += misses.loaded.len() as u64;
        for (row, value) in misses.loaded {
            self.state.hot.fill(row, value, misses.epoch);
        }
    }

    pub(crate) fn wake_blocked(&mut self) {
        self.store.wake_blocked(&mut self.state);
    }

    /// Blocks, without the lock, until writers may go on.
    pub(crate) fn wait_for_room(&mut self) {
        while self.state.is_backlogged() {
            self.store.room_made.wait(&mut self.state);
        }
        (self.since, self.now) = (Instant::now(), clock());
    }

    /// Lets a waiting thread have the lock next, for background work that comes in slices.
    pub(crate) fn yield_to_clients(&mut self) {
        self.end_hold();
        MutexGuard::bump(&mut self.state);
        (self.since, self.now) = (Instant::now(), clock());
    }

    fn end_hold(&mut self) {
        self.queue_log();
        let state = &mut *self.state;
        state.hot.shrink(EVICTIONS_PER_HOLD);
        if state.needs_cut() {
            self.store.cutter.ring();
        }
        state.counters.lock_held += self.since.elapsed();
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
    use crate::testing::TestStore;
    use crate::types::Text;

    #[test]
    fn a_hold_is_overdue_after_a_few_large_writes() {
        let store = TestStore::with(|_| {});
        let set = |txn: &mut Txn<'_>| {
            txn.open(b"k").and_then(|entry| Text::set(txn, entry, &[1; 30_000], None)).map(drop)
        };
        store.write(set);
        let (mut locked, mut session) = (store.lock(), Session::default());
        (0..50).for_each(|_| locked.run(&mut session, Intent::Write, set).unwrap());
        assert!(locked.is_overdue());
    }
}
