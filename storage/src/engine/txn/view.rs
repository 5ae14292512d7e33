//! The reading side of a transaction.

use std::sync::Arc;

use thermocline_proto::schema::Database;

use super::batches::Placement;
use super::events::Notes;
use super::workspace::{Base, Workspace};
use crate::base::error::{Result, Stop};
use crate::base::options::Options;
use crate::base::row::{Id, RowKey, Stretch, Table, Value, one_batch};
use crate::base::units::Millis;
use crate::engine::changes::Changes;
use crate::engine::session::{Intent, Lookups, Session};
use crate::engine::slot_table::SlotMap;
use crate::engine::state::{Savepoint, State};
use crate::engine::store::Store;
use crate::hot::{CommandId, HotTier};
use crate::replication::{Outgoing, Role};

/// A command that is still missing rows after this many loads is detached.
const LOADS_MAX: u32 = 12;

/// The rows that one load may fetch ahead of need.
pub(crate) const PREFETCH_MAX: usize = 1024;

/// A transaction that cannot write. Opening a key may still delete it, if it has expired.
pub struct View<'a> {
    pub(crate) store: &'a Store,
    pub(super) access: Access<'a>,
    pub(super) session: &'a mut Session,
    pub(super) now: Millis,
    pub(super) rng: fastrand::Rng,
    pub(super) work_done: usize,
    pub(super) work_max: usize,
    /// The lookups that the hot tier has answered.
    pub(super) hits: u64,
    pub(super) notes: Notes,
    /// How many calls of [`super::Txn::nested`] are running.
    pub(super) depth: u32,
}

/// Where a transaction's rows come from and go to.
pub(super) enum Access<'a> {
    Locked(Hold<'a>),
    Shared(&'a State, &'a mut Scratch),
    Detached(&'a mut Workspace),
}

/// Stands in for the state's lists in a shared hold, for code that asks for their length or clears
/// them. Nothing is ever added.
#[derive(Default)]
pub(in crate::engine) struct Scratch {
    pub changes: Changes,
    pub outgoing: Outgoing,
}

impl Scratch {
    pub fn is_empty(&self) -> bool {
        self.changes.is_empty() && self.outgoing.is_empty()
    }
}

pub(super) struct Hold<'a> {
    pub state: &'a mut State,
    pub start: Savepoint,
    /// Collections and keyspaces from this id up are this transaction's, so they have no cold rows.
    pub first_new_id: Id,
    pub is_alone: bool,
    /// Set by [`LockedTxn::rule_out_waits`].
    pub never_waits: bool,
    /// The transaction has passed the check for a write stall, so any stall now is due to its own
    /// writes.
    pub is_admitted: bool,
    /// The bytes of the rows that [`super::Txn::duplicate`] has kept out of the journal.
    pub duplicated: usize,
    /// The detached transaction for which [`super::Txn::under_lock`] has taken the lock.
    pub outer: Option<&'a Workspace>,
}

impl Hold<'_> {
    pub fn is_new(&self, row: &RowKey) -> bool {
        matches!(row.table(), Table::Keys | Table::Elements) && row.owner() >= self.first_new_id
    }
}

impl<'a> View<'a> {
    #[inline]
    pub(super) fn new(
        store: &'a Store,
        access: Access<'a>,
        session: &'a mut Session,
        now: Millis,
        work_max: usize,
    ) -> Self {
        session.lookups = Lookups::default();
        let rng = fastrand::Rng::with_seed(session.seed);
        let notes = Notes::default();
        Self { store, access, session, now, rng, work_done: 0, work_max, hits: 0, notes, depth: 0 }
    }

    /// The time at which the transaction began. It stands still, so no key expires midway.
    pub fn now(&self) -> Millis {
        self.now
    }

    /// The time with which deadlines are compared. It is zero for commands from a primary, so
    /// nothing has expired for them: the primary ran them at another time, and sends its own
    /// deletions.
    #[inline]
    pub fn expiry_time(&self) -> Millis {
        if self.is_applying() { 0 } else { self.now }
    }

    /// Gives the same numbers in every try of a command.
    pub fn rng(&mut self) -> &mut fastrand::Rng {
        &mut self.rng
    }

    pub fn db(&self) -> u32 {
        self.session.db
    }

    /// Selects a database for the session. A rollback does not undo this.
    pub fn select(&mut self, db: u32) {
        assert!(db < self.database_count());
        self.session.db = db;
    }

    pub fn database_count(&self) -> u32 {
        self.store.database_count
    }

    #[inline]
    pub fn options(&self) -> &Options {
        match &self.access {
            Access::Locked(hold) => hold.state.options(),
            Access::Shared(state, _) => state.options(),
            Access::Detached(workspace) => &workspace.options,
        }
    }

    /// See [`Session::is_applying`].
    #[inline]
    pub fn is_applying(&self) -> bool {
        self.session.is_applying
    }

    /// Whether the server is a replica.
    #[inline]
    pub fn is_replica(&self) -> bool {
        self.role() == Role::Replica
    }

    /// Whether only a primary may change the data, even where it has expired.
    #[inline]
    pub fn is_read_only(&self) -> bool {
        self.is_replica() && !self.is_applying()
    }

    /// Whether replicas must be told what the transaction writes.
    #[inline]
    pub fn is_propagating(&self) -> bool {
        self.role() == Role::Primary && !self.is_applying() && !self.is_shared()
    }

    #[inline]
    fn role(&self) -> Role {
        match &self.access {
            Access::Locked(hold) => hold.state.log_writer().role,
            Access::Shared(state, _) => state.log_writer().role,
            Access::Detached(workspace) => workspace.role,
        }
    }

    pub(in crate::engine) fn spares_expired(&self) -> bool {
        self.session.spares_expired || self.is_read_only()
    }

    /// Whether the transaction holds the lock and can still be stopped with [`Stop::Detach`].
    pub fn is_inline(&self) -> bool {
        !self.is_alone() && !self.is_detached()
    }

    /// Whether other readers may be running beside the transaction, under the same lock.
    #[inline]
    pub fn is_shared(&self) -> bool {
        matches!(self.access, Access::Shared(..))
    }

    /// Stops a transaction that shares the lock, so that it runs again in an exclusive hold.
    #[inline]
    pub fn stop_sharing(&mut self) -> Result<()> {
        if self.is_shared() { Err(self.session.start_again()) } else { Ok(()) }
    }

    pub(in crate::engine) fn work_done(&self) -> usize {
        self.work_done
    }

    pub(in crate::engine) fn hits(&self) -> u64 {
        self.hits
    }

    /// Whether the transaction keeps the lock to its end.
    pub fn is_alone(&self) -> bool {
        matches!(&self.access, Access::Locked(hold) if hold.is_alone)
    }

    #[inline]
    pub fn is_detached(&self) -> bool {
        matches!(self.access, Access::Detached(_))
    }

    /// Whether the transaction is detached, and keeps the keys that it uses from changing.
    pub(in crate::engine) fn locks_keys(&self) -> bool {
        matches!(self.access, Access::Detached(Workspace { base: Base::Live(_), .. }))
    }

    /// Whether the running command is one of several in its transaction.
    pub fn is_nested(&self) -> bool {
        self.depth > 0
    }

    /// See [`Session::has_met_cold_tier`].
    #[inline]
    pub(crate) fn has_met_cold_tier(&self) -> bool {
        self.session.has_met_cold_tier()
    }

    /// Whether the command may still stop to have rows loaded.
    pub fn may_load(&self) -> bool {
        self.is_inline() && self.session.loads < LOADS_MAX
    }

    /// Accounts for work, in rows or the like. Touching a row does this by itself.
    #[inline]
    pub fn spend(&mut self, work: u64) -> Result<()> {
        self.expect_work(work)?;
        self.work_done += work as usize;
        Ok(())
    }

    /// Stops with [`Stop::Detach`] now, rather than midway, if `work` more would exceed the inline
    /// limit.
    #[inline]
    pub fn expect_work(&self, work: u64) -> Result<()> {
        if work as usize > self.work_max - self.work_done { Err(Stop::Detach) } else { Ok(()) }
    }

    /// What the execution lock guards, if the transaction has a hold of either kind.
    #[inline]
    pub(super) fn held_state(&self) -> Option<&State> {
        match &self.access {
            Access::Locked(hold) => Some(hold.state),
            Access::Shared(state, _) => Some(state),
            Access::Detached(_) => None,
        }
    }

    /// The hot tier, if the transaction holds the lock.
    #[inline]
    pub(crate) fn hot(&self) -> Option<&HotTier> {
        self.held_state().map(State::hot)
    }

    /// Calls `read` under the lock. The reply then waits for every write so far.
    pub(crate) fn observe<T>(&mut self, read: impl FnOnce(&State) -> T) -> T {
        let observe = |state: &State| (read(state), state.position());
        let (result, position) = match self.held_state() {
            Some(state) => observe(state),
            None => observe(&self.store.look()),
        };
        self.session.observed = position;
        result
    }

    /// Makes the reply wait for every write so far.
    pub fn observe_all(&mut self) {
        self.observe(|_| ());
    }

    /// A database as the transaction sees it.
    pub(in crate::engine) fn database(&mut self, db: u32) -> Database {
        match &self.access {
            Access::Detached(workspace) => workspace.database(db, || {
                let locked = self.store.lock();
                self.session.observe(locked.state.position());
                locked.state.catalog().served(db)
            }),
            Access::Locked(Hold { state, outer: Some(workspace), .. }) => {
                self.session.observe(state.position());
                workspace.database(db, || state.catalog().served(db))
            }
            _ => self.observe(|state| state.catalog().served(db)),
        }
    }

    /// The slot map of a database, if it has one.
    #[inline]
    pub(in crate::engine) fn slot_map(&self, db: u32) -> Option<&Arc<SlotMap>> {
        let map = match &self.access {
            Access::Detached(workspace) => workspace.slots.as_ref(),
            _ => self.held_state()?.catalog().slots.as_ref().map(|slots| &slots.map),
        };
        map.filter(|_| db == 0)
    }

    /// Where the served keys of a database lie, in the order of their positions.
    pub(crate) fn stretches(&mut self, db: u32) -> Vec<Stretch> {
        let whole = Stretch::whole(self.keyspace(db));
        self.slot_map(db).map_or_else(|| vec![whole], |slots| slots.stretches(&slots.served))
    }

    /// The keyspace that a database stands for. Its keys lie there unless it has a slot map.
    #[inline]
    pub(in crate::engine) fn keyspace(&mut self, db: u32) -> Id {
        let catalog = match &mut self.access {
            Access::Locked(hold) => hold.state.catalog(),
            Access::Shared(state, _) => state.catalog(),
            Access::Detached(workspace) => return workspace.keyspace(self.store, self.session, db),
        };
        self.session.observe(catalog.rebound_at);
        catalog.databases[db as usize].keyspace
    }

    /// Whether an admitted key can be written without waiting.
    pub(crate) fn can_write(&self, key: &RowKey) -> bool {
        match &self.access {
            _ if self.is_read_only() => false,
            Access::Locked(Hold { state, .. }) => {
                !state.key_locks().is_locked(key) && !state.is_journal_full()
            }
            Access::Shared(..) => false,
            Access::Detached(workspace) => workspace.intent == Intent::Write,
        }
    }

    #[inline]
    pub(crate) fn get(&mut self, row: &RowKey) -> Result<Option<Value>> {
        self.spend(1)?;
        let hot = match &mut self.access {
            Access::Locked(hold) => hold.state.hot(),
            Access::Shared(state, _) => state.hot(),
            Access::Detached(workspace) => {
                return Ok(workspace.get(self.store, self.session, row)?.present());
            }
        };
        let user = if self.session.no_touch { CommandId::NONE } else { self.session.command };
        let Some((value, position)) = hot.get(row, user) else { return self.get_cold(row) };
        self.hits += 1;
        self.session.observe(position);
        Ok(value.present())
    }

    /// Deals with a row that a transaction under the lock has not found in the hot tier.
    fn get_cold(&mut self, row: &RowKey) -> Result<Option<Value>> {
        let Access::Locked(hold) = &mut self.access else { return Err(Stop::Miss) };
        if hold.is_alone {
            self.session.loads = self.session.loads.max(1);
            Ok(hold.state.load(&self.store.cold, row)?.present())
        } else {
            self.session.misses.push(row.clone(), hold.state.hot().epoch());
            Err(self.stop_for_misses())
        }
    }

    /// Has `rows` loaded together, rather than one miss at a time.
    pub(crate) fn prefetch(&mut self, rows: impl Iterator<Item = RowKey>) -> Result<()> {
        self.prefetch_rows(rows, Placement::Scattered)
    }

    /// Like [`View::prefetch`], for rows that ascend with no others between them.
    pub(crate) fn prefetch_neighbours(&mut self, rows: impl Iterator<Item = RowKey>) -> Result<()> {
        self.prefetch_rows(rows, Placement::Neighbours)
    }

    pub(super) fn prefetch_rows(
        &mut self,
        rows: impl Iterator<Item = RowKey>,
        placement: Placement,
    ) -> Result<()> {
        let are_neighbours = placement == Placement::Neighbours;
        let Access::Detached(workspace) = &mut self.access else {
            return self.prefetch_hot(rows, RowKey::hash_word, |row| row, are_neighbours);
        };
        Ok(workspace.prefetch(self.store, one_batch(rows).take(PREFETCH_MAX), are_neighbours)?)
    }

    /// Prefetches under the lock: the rows of `items` into the processor's cache, or else from the
    /// disk. The first try goes by their keys' `hash`, and so needs no `row` for an item that is hot.
    #[inline]
    pub(in crate::engine) fn prefetch_hot<T>(
        &mut self,
        items: impl Iterator<Item = T>,
        hash: impl Fn(&T) -> u64,
        row: impl Fn(T) -> RowKey,
        are_neighbours: bool,
    ) -> Result<()> {
        let items = items.take(self.work_max - self.work_done);
        let hold = match &self.access {
            Access::Locked(hold) if !hold.is_alone => hold,
            Access::Shared(state, _) => {
                let hot = state.hot();
                let is_all_hot =
                    hot.likely_cold(items, hash).all(|item| hot.is_covered(&row(item)));
                return if is_all_hot { Ok(()) } else { Err(Stop::Miss) };
            }
            _ => return Ok(()),
        };
        let hot = hold.state.hot();
        let before = self.session.miss_count();
        let is_first_try = self.session.loads == 0;
        let mut miss = |cold: &mut dyn Iterator<Item = RowKey>| {
            for row in one_batch(cold.filter(|row| !hot.is_covered(row))).take(PREFETCH_MAX) {
                self.session.misses.push(row, hot.epoch());
            }
        };
        if is_first_try {
            miss(&mut hot.likely_cold(items, hash).map(row));
        } else {
            miss(&mut items.map(row).filter(|row| !hot.contains(row)));
        }
        if are_neighbours {
            self.session.misses.note_neighbours(before);
        }
        if self.session.miss_count() > before { Err(self.stop_for_misses()) } else { Ok(()) }
    }

    /// Runs `search` for all `targets` to collect their misses, so that one load fetches a tree
    /// level for them all. That costs an extra search for each, so this does nothing until the
    /// command has had more than `usual_loads`, the loads that it needs when the tree is hot.
    pub(crate) fn prefetch_searches<T>(
        &mut self,
        usual_loads: u32,
        targets: impl ExactSizeIterator<Item = T>,
        mut search: impl FnMut(&mut Self, T) -> Result<()>,
    ) -> Result<()> {
        if targets.len() < 2 || !self.may_load() || self.session.loads <= usual_loads {
            return Ok(());
        }
        let mut outcome = Ok(());
        for target in targets {
            match search(self, target) {
                Ok(()) => {}
                Err(Stop::Miss) => outcome = Err(Stop::Miss),
                Err(stop) => return outcome.and(Err(stop)),
            }
        }
        outcome
    }

    #[cold]
    fn stop_for_misses(&mut self) -> Stop {
        if self.may_load() {
            return Stop::Miss;
        }
        self.session.misses.clear();
        Stop::Detach
    }
}

/// Any transaction, for code that only reads but hands the transaction on to a visitor that may
/// write.
pub trait Reads<'a> {
    fn view(&mut self) -> &mut View<'a>;
}

impl<'a> Reads<'a> for View<'a> {
    #[inline]
    fn view(&mut self) -> &mut Self {
        self
    }
}
