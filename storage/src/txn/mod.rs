//! A transaction: the only way to read or write rows.
//!
//! The same code serves three ways of running:
//!
//! - *Inline*, under the execution lock. A cold row or too much work stops it, it is rolled back,
//!   and the caller runs it again. So callers are straight-line code that passes errors up.
//! - *Alone*, under the lock, reading cold rows in place: for scripts and `EXEC`.
//! - *Detached*, off the lock, with its keys claimed and its writes private until it commits.

mod detached;
mod notes;
mod scan;
mod snapshot;
mod staging;
mod workspace;

use std::ops::Range;

use self::notes::Notes;
pub use self::snapshot::Snapshot;
pub use self::staging::{Staged, Staging};
pub(crate) use self::staging::{condemn_block, remove_drafts};
use self::workspace::Workspace;
use crate::changes::{Cause, Changes};
use crate::disk::Room;
use crate::error::{Result, Stop};
use crate::feed::{Outgoing, Role};
use crate::hot::{OnDisk, Ticket};
use crate::journal::Position;
use crate::options::{MB, Options};
use crate::row::{Id, Millis, RowKey, Table, Value};
use crate::session::{Intent, Lookups, Obstacle, Session};
use crate::state::{Expired, Savepoint, State};
use crate::store::Store;

/// A command that is still missing rows after this many loads is detached.
const LOADS_MAX: u32 = 12;

/// Rows that one load fetches ahead of need.
pub(crate) const PREFETCH_MAX: usize = 1024;

/// Journal bytes that an inline command may produce.
const INLINE_LOG_MAX: usize = MB;

pub struct Txn<'a> {
    pub(crate) store: &'a Store,
    access: Access<'a>,
    session: &'a mut Session,
    now: Millis,
    rng: fastrand::Rng,
    work_done: usize,
    work_max: usize,
    notes: Notes,
}

enum Access<'a> {
    Locked(Hold<'a>),
    Detached(&'a mut Workspace),
}

struct Hold<'a> {
    state: &'a mut State,
    start: Savepoint,
    /// Collections and keyspaces from this id up are this transaction's, so they have no cold rows.
    first_new_id: Id,
    is_alone: bool,
    /// Set by [`Txn::rule_out_waits`].
    never_waits: bool,
}

impl Hold<'_> {
    fn is_new(&self, row: &RowKey) -> bool {
        matches!(row.table(), Table::Keys | Table::Elements) && row.owner() >= self.first_new_id
    }
}

impl<'a> Txn<'a> {
    #[inline]
    pub(crate) fn locked(
        store: &'a Store,
        state: &'a mut State,
        session: &'a mut Session,
        now: Millis,
    ) -> Self {
        session.lookups = Lookups::default();
        let (start, first_new_id) = (state.savepoint(), state.catalog.next_id);
        let (rng, work_max) = (fastrand::Rng::with_seed(session.seed), state.options.inline_work);
        let hold = Hold { state, start, first_new_id, is_alone: false, never_waits: false };
        let access = Access::Locked(hold);
        Self { store, access, session, now, rng, work_done: 0, work_max, notes: Notes::default() }
    }

    /// The time at which the transaction began. It stands still, so no key expires midway.
    pub fn now(&self) -> Millis {
        self.now
    }

    pub fn rng(&mut self) -> &mut fastrand::Rng {
        &mut self.rng
    }

    pub fn db(&self) -> u32 {
        self.session.db
    }

    pub fn database_count(&self) -> u32 {
        self.store.database_count
    }

    /// Selects a database for the session. A rollback does not undo this.
    pub fn select(&mut self, db: u32) {
        assert!(db < self.database_count());
        self.session.db = db;
    }

    #[inline]
    pub fn options(&self) -> &Options {
        match &self.access {
            Access::Locked(hold) => &hold.state.options,
            Access::Detached(workspace) => &workspace.options,
        }
    }

    /// What the transaction has changed so far.
    pub fn changes(&self) -> &Changes {
        match &self.access {
            Access::Locked(hold) => &hold.state.changes,
            Access::Detached(workspace) => &workspace.changes,
        }
    }

    /// See [`Session::is_applying`].
    #[inline]
    pub fn is_applying(&self) -> bool {
        self.session.is_applying
    }

    pub(crate) fn spares_expired(&self) -> bool {
        self.session.spares_expired || self.is_read_only()
    }

    #[inline]
    pub(crate) fn role(&self) -> Role {
        match &self.access {
            Access::Locked(hold) => hold.state.tap.role,
            Access::Detached(workspace) => workspace.role,
        }
    }

    /// A number that changes with the server's role, its primary, or a break in its stream.
    pub fn term(&self) -> u64 {
        match &self.access {
            Access::Locked(hold) => hold.state.tap.term,
            Access::Detached(workspace) => workspace.term,
        }
    }

    #[inline]
    pub(crate) fn outgoing(&mut self) -> &mut Outgoing {
        match &mut self.access {
            Access::Locked(hold) => &mut hold.state.outgoing,
            Access::Detached(workspace) => &mut workspace.outgoing,
        }
    }

    /// Whether the transaction holds the lock and can still be told to [`Stop::Detach`].
    pub fn is_inline(&self) -> bool {
        matches!(&self.access, Access::Locked(hold) if !hold.is_alone)
    }

    /// Whether the transaction is a script or an `EXEC`.
    pub fn is_alone(&self) -> bool {
        matches!(&self.access, Access::Locked(hold) if hold.is_alone)
    }

    pub(crate) fn is_detached(&self) -> bool {
        matches!(self.access, Access::Detached(_))
    }

    /// Accounts for work, in rows or the like. Touching a row does this by itself.
    #[inline]
    pub fn spend(&mut self, work: u64) -> Result<()> {
        self.expect_work(work)?;
        self.work_done += work as usize;
        Ok(())
    }

    pub(crate) fn work_done(&self) -> usize {
        self.work_done
    }

    /// Leaves the lock at once, rather than midway, if `work` would not fit under it.
    #[inline]
    pub fn expect_work(&self, work: u64) -> Result<()> {
        if work as usize > self.work_max - self.work_done { Err(Stop::Detach) } else { Ok(()) }
    }

    /// From here on keeps the lock to the end: no [`Stop::Miss`] or [`Stop::Detach`] follows.
    pub fn run_alone(&mut self) {
        self.hold().is_alone = true;
        self.work_max = usize::MAX;
    }

    /// Whether [`Txn::rule_out_waits`] would have to wait now. Only under the lock.
    pub fn may_have_to_wait(&mut self) -> bool {
        let is_evicting = self.store.room() == Room::Evicting;
        let Hold { state, never_waits, .. } = self.hold();
        let is_stalled = state.is_backlogged() && !state.is_out_of_room();
        !*never_waits && (is_evicting || is_stalled || !state.claims.is_empty())
    }

    /// Waits for all that could stop the transaction later, so that no [`Stop::Wait`] follows. This
    /// is for work that a rollback cannot undo. Only under the lock.
    pub fn rule_out_waits(&mut self) -> Result<()> {
        // Nobody can claim a key while this transaction holds the lock.
        self.exclusive()?;
        self.await_eviction()?;
        if !self.state().is_out_of_room() {
            self.expect_room()?;
        }
        self.hold().never_waits = true;
        Ok(())
    }

    pub(crate) fn never_waits(&self) -> bool {
        matches!(&self.access, Access::Locked(hold) if hold.never_waits)
    }

    /// Stops if writers must wait, for a command that only finds out as it runs that it is one.
    pub fn expect_room(&mut self) -> Result<()> {
        match &self.access {
            Access::Locked(hold) if hold.never_waits && !hold.state.is_out_of_room() => Ok(()),
            Access::Locked(Hold { state, .. }) if state.is_backlogged() => {
                Err(state.stop_writer(self.session))
            }
            _ => Ok(()),
        }
    }

    /// Fails unless the volume can take what a script or an `EXEC` has written. Only under the lock.
    pub fn check_journal_room(&mut self) -> Result<()> {
        let Hold { state, start, .. } = self.hold();
        let bytes = state.logged_since(*start) as u64;
        Ok(self.store.check_journal_room(bytes)?)
    }

    /// Makes the reply wait for every write so far.
    pub fn observe_all(&mut self) {
        self.observe(|_| ());
    }

    /// The end of the writes that the session has made or seen.
    pub fn observed(&self) -> Position {
        self.session.observed
    }

    /// The lookups since the last call, or since the transaction began.
    pub fn take_lookups(&mut self) -> Lookups {
        std::mem::take(&mut self.session.lookups)
    }

    /// See [`Session::no_touch`].
    #[inline]
    pub fn set_no_touch(&mut self, no_touch: bool) {
        self.session.no_touch = no_touch;
    }

    /// Whether the command may still stop to have rows loaded. See [`Txn::rehearse`].
    pub fn may_load(&self) -> bool {
        self.is_inline() && self.session.loads < LOADS_MAX
    }

    /// Whether rows have been loaded for the command, and more can be.
    pub(crate) fn has_missed(&self) -> bool {
        self.may_load() && self.session.loads > 0
    }

    /// The number of rows missed so far, which [`Stop::Miss`] would have loaded.
    pub fn miss_count(&self) -> usize {
        self.session.miss_count()
    }

    /// Runs `body`, and undoes its changes if it fails. Only under the lock.
    pub fn nested<T, E>(&mut self, body: impl FnOnce(&mut Self) -> Result<T, E>) -> Result<T, E> {
        let savepoint = self.hold().state.savepoint();
        body(self).inspect_err(|_| self.hold().state.roll_back(savepoint))
    }

    /// Runs `body` and undoes it, only to learn which rows it misses, so that one load can fetch
    /// the rows of many commands. Only under the lock.
    pub fn rehearse(&mut self, body: impl FnOnce(&mut Self)) {
        let state = &self.hold().state;
        let (savepoint, hits) = (state.savepoint(), state.counters.hot_hits);
        let before = (self.session.db, self.session.observed, self.rng.clone());
        let ticket = std::mem::replace(&mut self.session.ticket, Ticket::NONE);
        body(self);
        self.session.ticket = ticket;
        (self.session.db, self.session.observed, self.rng) = before;
        let state = &mut self.hold().state;
        state.roll_back(savepoint);
        state.counters.hot_hits = hits;
    }

    fn hold(&mut self) -> &mut Hold<'a> {
        match &mut self.access {
            Access::Locked(hold) => hold,
            Access::Detached(_) => unreachable!("this operation needs the execution lock"),
        }
    }

    /// Only under the lock.
    pub(crate) fn state(&mut self) -> &mut State {
        self.hold().state
    }

    /// Calls `read` under the lock. The reply then waits for every write so far.
    pub(crate) fn observe<T>(&mut self, read: impl FnOnce(&State) -> T) -> T {
        let observe = |state: &State| (read(state), state.position());
        let (result, position) = match &self.access {
            Access::Locked(hold) => observe(hold.state),
            Access::Detached(_) => observe(&self.store.lock().state),
        };
        self.session.observed = position;
        result
    }

    /// The state, for changing whole databases, once no long command is using any.
    pub(crate) fn exclusive(&mut self) -> Result<&mut State> {
        if self.hold().state.claims.has_reservations() {
            return Err(self.wait_for(Obstacle::Reservations));
        }
        if !self.hold().state.claims.drain() {
            return Err(self.wait_for(Obstacle::LongCommands));
        }
        Ok(self.hold().state)
    }

    pub(crate) fn wait_for(&mut self, obstacle: Obstacle) -> Stop {
        self.session.obstacle = Some(obstacle);
        Stop::Wait
    }

    #[inline]
    pub(crate) fn keyspace(&mut self, db: u32) -> Id {
        match &mut self.access {
            Access::Locked(Hold { state, .. }) => {
                self.session.observed = self.session.observed.max(state.catalog.rebound_at);
                state.catalog.databases[db as usize].keyspace
            }
            Access::Detached(workspace) => workspace.keyspace(self.store, self.session, db),
        }
    }

    /// Checks that nobody is in the way of using `key`. A detached transaction claims it.
    #[inline]
    pub(crate) fn admit(&mut self, key: &RowKey, intent: Intent) -> Result<()> {
        let is_admitted = match &mut self.access {
            Access::Locked(Hold { state, .. }) => {
                !state.claims.is_reserved_before(key, self.session.rank)
                    && state.claims.allows(key, intent)
            }
            Access::Detached(workspace) => {
                assert!(intent == Intent::Read || workspace.intent == Intent::Write);
                workspace.claim(self.store, key, self.session.rank)
            }
        };
        if is_admitted { Ok(()) } else { Err(self.wait_for(Obstacle::Claim(key.clone()))) }
    }

    /// Whether an admitted key can be written without waiting.
    pub(crate) fn can_write(&self, key: &RowKey) -> bool {
        match &self.access {
            _ if self.is_read_only() => false,
            Access::Locked(hold) => {
                !hold.state.claims.is_claimed(key) && !hold.state.is_journal_full
            }
            Access::Detached(workspace) => workspace.intent == Intent::Write,
        }
    }

    #[inline]
    pub(crate) fn record(&mut self, cause: Cause, db: u32, key: &[u8]) {
        self.changes_mut().push(cause, db, key);
    }

    pub(crate) fn expired(&mut self) -> &mut Expired {
        match &mut self.access {
            Access::Locked(hold) => &mut hold.state.counters.expired,
            Access::Detached(workspace) => &mut workspace.expired,
        }
    }

    pub(crate) fn count(&mut self, db: u32, keys: i64, expiring_keys: i64) {
        match &mut self.access {
            Access::Locked(hold) => hold.state.count(db, keys, expiring_keys),
            Access::Detached(workspace) => workspace.count(db, keys, expiring_keys),
        }
    }

    pub(crate) fn allocate_id(&mut self) -> Id {
        match &mut self.access {
            Access::Locked(hold) => hold.state.allocate_id(),
            Access::Detached(workspace) => workspace.allocate_id(self.store),
        }
    }

    #[inline]
    pub(crate) fn get(&mut self, row: &RowKey) -> Result<Option<Value>> {
        self.spend(1)?;
        let hold = match &mut self.access {
            Access::Locked(hold) => hold,
            Access::Detached(workspace) => {
                return Ok(workspace.get(self.store, self.session, row)?.present());
            }
        };
        let found = match self.session.no_touch {
            false => hold.state.hot.get(row, self.session.ticket),
            true => hold.state.hot.peek(row).map(|(value, position)| (value.clone(), position)),
        };
        if let Some((value, position)) = found {
            hold.state.counters.hot_hits += 1;
            self.session.observed = self.session.observed.max(position);
            Ok(value.present())
        } else if hold.is_new(row) {
            Ok(None)
        } else if hold.is_alone {
            self.session.loads = self.session.loads.max(1);
            Ok(hold.state.load(&self.store.cold, row)?.present())
        } else {
            self.session.misses.push(row.clone(), hold.state.hot.epoch());
            Err(self.stop_for_misses())
        }
    }

    #[cold]
    fn stop_for_misses(&mut self) -> Stop {
        if self.may_load() {
            return Stop::Miss;
        }
        self.session.misses.wanted.clear();
        Stop::Detach
    }

    /// Has `rows` loaded together, rather than one miss at a time.
    pub(crate) fn prefetch(&mut self, rows: impl Iterator<Item = RowKey>) -> Result<()> {
        let hold = match &mut self.access {
            Access::Locked(hold) if hold.is_alone => return Ok(()),
            Access::Locked(hold) => hold,
            Access::Detached(workspace) => {
                return Ok(workspace.prefetch(self.store, rows.take(PREFETCH_MAX).collect())?);
            }
        };
        let (hot, before) = (&hold.state.hot, self.session.miss_count());
        let cold = rows.take(self.work_max - self.work_done).filter(|row| hot.peek(row).is_none());
        for row in cold.filter(|row| !hold.is_new(row)).take(PREFETCH_MAX) {
            self.session.misses.push(row, hot.epoch());
        }
        if self.session.miss_count() > before { Err(self.stop_for_misses()) } else { Ok(()) }
    }

    /// Writes a row without reading it. `on_disk` is what the caller knows of the old one.
    #[inline]
    pub(crate) fn put(&mut self, row: &RowKey, value: Value, on_disk: OnDisk) -> Result<()> {
        self.spend_on_write(value.len())?;
        match &mut self.access {
            Access::Locked(hold) => {
                let on_disk = if hold.is_new(row) { OnDisk::No } else { on_disk };
                hold.state.put(row, value, on_disk);
                Ok(())
            }
            Access::Detached(workspace) => Ok(workspace.put(self.store, row, value)?),
        }
    }

    pub(crate) fn delete(&mut self, row: &RowKey) -> Result<()> {
        self.put(row, Value::ABSENT, OnDisk::Unknown)
    }

    /// Replaces part of a row, and returns the new value. The journal gets only that part.
    #[inline]
    pub(crate) fn splice(
        &mut self,
        row: &RowKey,
        range: Range<usize>,
        inserted: &[u8],
    ) -> Result<Value> {
        self.spend_on_write(inserted.len())?;
        match &mut self.access {
            Access::Locked(hold) => {
                if let Some(value) = hold.state.splice(row, range.clone(), inserted) {
                    return Ok(value.clone());
                }
            }
            Access::Detached(workspace) => {
                if let Some(value) = workspace.splice(row, range.clone(), inserted) {
                    return Ok(value);
                }
            }
        }
        let mut value = self.get(row)?.unwrap_or_default();
        value.splice(range, inserted);
        self.put(row, value.clone(), OnDisk::Unknown)?;
        Ok(value)
    }

    #[inline]
    fn spend_on_write(&mut self, len: usize) -> Result<()> {
        match &self.access {
            Access::Locked(Hold { state, start, is_alone: false, .. })
                if state.logged_since(*start) + len > INLINE_LOG_MAX =>
            {
                Err(Stop::Detach)
            }
            _ => self.spend(1),
        }
    }
}
