//! What a detached transaction has locked, read and written.
//!
//! The transaction's locked keys cannot change, so a row that the hot tier lacks is current on
//! disk, and what was read once stays right. Rows of collections that it created are invisible to
//! everyone else. When they outgrow the budget they *spill* straight to the cold tier, with a row
//! of pending work that makes them garbage unless the commit deletes it.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use lru::LruCache;

use super::staging::Blocks;
use crate::base::budget::Budget;
use crate::base::error::Failure;
use crate::base::options::Options;
use crate::base::row::{Id, PendingWork, RowHasher, RowKey, Table, Value};
use crate::base::units::KB;
use crate::cold::{ColdSnapshot, NEIGHBOURS_MIN, mark_dead};
use crate::engine::changes::Changes;
use crate::engine::pattern::Matcher;
use crate::engine::session::{Intent, QueuePosition, Session};
use crate::engine::state::{Expired, State};
use crate::engine::store::Store;
use crate::hot::{CommandId, OnDisk};
use crate::replication::{Outgoing, Role};

/// Bounds the pause of a commit, which applies every row under the lock.
const ROWS_MAX: usize = 16 * KB;

fn weight(row: &RowKey, value: &Value) -> usize {
    128 + row.heap_size() + value.heap_size()
}

#[derive(Default)]
pub(super) struct Writes {
    pub rows: BTreeMap<RowKey, Value>,
    bytes: usize,
}

impl Writes {
    fn insert(&mut self, row: &RowKey, value: Value) {
        self.bytes += weight(row, &value);
        if let Some(old) = self.rows.insert(row.clone(), value) {
            self.bytes -= weight(row, &old);
        }
    }

    fn exceeds(&self, budget: usize) -> bool {
        self.bytes > budget || self.rows.len() > ROWS_MAX
    }
}

/// The data that a detached transaction works on.
pub(super) enum Base {
    Live,
    Snapshot(Arc<ColdSnapshot>),
    /// Databases that start out empty, and that nobody else can see.
    Staging(Blocks),
}

pub(super) struct Workspace {
    pub base: Base,
    pub intent: Intent,
    pub options: Arc<Options>,
    pub changes: Changes,
    pub outgoing: Outgoing,
    /// The replication stream's role and term when the transaction began.
    pub role: Role,
    pub term: u64,
    /// See [`super::propagation::Propagation::make_unrepeatable`].
    pub is_unrepeatable: bool,
    pub expired: Expired,
    pub locked_keys: HashSet<RowKey, RowHasher>,
    pub patterns: Vec<Arc<Matcher>>,
    /// The row of pending work that records a partly committed removal.
    pub removal: Option<RowKey>,
    budget: usize,
    pub keyspaces: Vec<(u32, Id)>,
    counts: Vec<(u32, i64, i64)>,
    /// Writes to rows that others can see, and writes to new collections.
    pub shared: Writes,
    pub private: Writes,
    /// The new collections, each with whether it has spilled.
    new_ids: BTreeMap<Id, bool>,
    reads: LruCache<RowKey, Value, RowHasher>,
    read_bytes: usize,
    disk_reads: u64,
}

impl Workspace {
    pub fn new(state: &State, intent: Intent) -> Self {
        let workspace = Self::on(Base::Live, state.options().clone(), state.budget(), intent);
        Self { role: state.log_writer().role, term: state.log_writer().term, ..workspace }
    }

    pub fn on(base: Base, options: Arc<Options>, budget: Budget, intent: Intent) -> Self {
        Self {
            base,
            intent,
            budget: budget.workspace.min(budget.dirty),
            options,
            changes: Changes::default(),
            outgoing: Outgoing::default(),
            role: Role::Standalone,
            term: 0,
            is_unrepeatable: false,
            expired: Expired::default(),
            locked_keys: HashSet::default(),
            patterns: Vec::new(),
            removal: None,
            keyspaces: Vec::new(),
            counts: Vec::new(),
            shared: Writes::default(),
            private: Writes::default(),
            new_ids: BTreeMap::new(),
            reads: LruCache::unbounded_with_hasher(RowHasher::default()),
            read_bytes: 0,
            disk_reads: 0,
        }
    }

    fn is_live(&self) -> bool {
        matches!(self.base, Base::Live)
    }

    /// The keyspace of `db`. It can be cached, since no database is flushed or swapped while a long
    /// command runs.
    pub fn keyspace(&mut self, store: &Store, session: &mut Session, db: u32) -> Id {
        if let Some((_, keyspace)) = self.keyspaces.iter().find(|(known, _)| *known == db) {
            return *keyspace;
        }
        let state = store.state();
        let catalog = state.catalog();
        session.observed = session.observed.max(catalog.rebound_at);
        let keyspace = catalog.databases[db as usize].keyspace;
        self.keyspaces.push((db, keyspace));
        keyspace
    }

    pub fn lock_key(&mut self, store: &Store, key: &RowKey, position: QueuePosition) -> bool {
        if !self.is_live() || self.locked_keys.contains(key) {
            return true;
        }
        let mut locked = store.lock();
        let locks = locked.state.key_locks_mut();
        !locks.is_reserved_before(key, position)
            && (self.intent == Intent::Read || locks.patterns.allows_writing(key, &self.patterns))
            && locks.try_lock(key, self.intent)
            && self.locked_keys.insert(key.clone())
    }

    pub fn count(&mut self, db: u32, keys: i64, expiring_keys: i64) {
        match self.counts.iter_mut().find(|(known, ..)| *known == db) {
            Some(count) => *count = (db, count.1 + keys, count.2 + expiring_keys),
            None => self.counts.push((db, keys, expiring_keys)),
        }
    }

    pub fn allocate_id(&mut self, store: &Store) -> Id {
        let id = match &mut self.base {
            Base::Staging(blocks) => blocks.allocate_id(store),
            _ => store.lock().state.allocate_ids(1),
        };
        self.new_ids.insert(id, false);
        id
    }

    /// Whether the row's collection has spilled, or `None` if this transaction did not create it.
    fn has_spilled(&self, row: &RowKey) -> Option<bool> {
        (row.table() == Table::Elements).then(|| self.new_ids.get(&row.owner()).copied()).flatten()
    }

    fn known(&mut self, row: &RowKey) -> Option<Value> {
        let written = match self.has_spilled(row) {
            Some(false) => return Some(self.private.rows.get(row).cloned().unwrap_or_default()),
            Some(true) => self.private.rows.get(row),
            None => self.shared.rows.get(row),
        };
        written.or_else(|| self.reads.get(row)).cloned()
    }

    pub fn get(
        &mut self,
        store: &Store,
        session: &mut Session,
        row: &RowKey,
    ) -> Result<Value, Failure> {
        if let Some(value) = self.known(row) {
            return Ok(value);
        }
        let held = match &self.base {
            Base::Live => store.state().hot().get(row, CommandId::NONE),
            Base::Snapshot(snapshot) => Some((store.cold.get_with(row, snapshot.reads())?, 0)),
            Base::Staging(_) if row.table() == Table::Elements => None,
            Base::Staging(_) => return Ok(Value::ABSENT),
        };
        let value = match held {
            Some((value, position)) => {
                session.observed = session.observed.max(position);
                value.into_owned()
            }
            None => {
                self.disk_reads += 1;
                store.cold.get(row)?
            }
        };
        self.remember(row.clone(), value.clone());
        Ok(value)
    }

    /// Reads `rows` ahead of need. They must belong to locked keys, or they could change before
    /// use.
    pub fn prefetch(
        &mut self,
        store: &Store,
        mut rows: Vec<RowKey>,
        are_neighbours: bool,
    ) -> Result<(), Failure> {
        rows.retain(|row| row.table() == Table::Elements && self.known(row).is_none());
        if rows.len() < 2 {
            return Ok(());
        }
        if self.is_live() {
            let state = store.state();
            rows.retain(|row| !state.hot().contains(row));
        }
        rows.sort_unstable();
        rows.dedup();
        let bytes_max = self.read_budget() / 2;
        let snapshot = match &self.base {
            Base::Snapshot(snapshot) => Some(&**snapshot),
            _ => None,
        };
        let values = if are_neighbours && rows.len() >= NEIGHBOURS_MIN {
            store.cold.get_neighbours(&rows, bytes_max, snapshot)?
        } else {
            store.cold.read_ahead(&rows, bytes_max, snapshot)?
        };
        self.disk_reads += values.len() as u64;
        rows.into_iter().zip(values).for_each(|(row, value)| self.remember(row, value));
        Ok(())
    }

    fn read_budget(&self) -> usize {
        self.budget / 2
    }

    fn remember(&mut self, row: RowKey, value: Value) {
        while self.read_bytes > self.read_budget()
            && let Some((row, value)) = self.reads.pop_lru()
        {
            self.read_bytes -= weight(&row, &value);
        }
        self.read_bytes += weight(&row, &value);
        self.reads.put(row, value);
    }

    fn writes_for(&mut self, row: &RowKey) -> &mut Writes {
        if self.has_spilled(row).is_some() { &mut self.private } else { &mut self.shared }
    }

    pub fn put(&mut self, store: &Store, row: &RowKey, value: Value) -> Result<(), Failure> {
        if let Some((row, old)) = self.reads.pop_entry(row) {
            self.read_bytes -= weight(&row, &old);
        }
        self.writes_for(row).insert(row, value);
        if self.private.exceeds(self.budget) { self.spill(store) } else { Ok(()) }
    }

    /// Does nothing and returns `None` unless the row is among the writes.
    pub fn splice(&mut self, row: &RowKey, range: Range<usize>, inserted: &[u8]) -> Option<Value> {
        let writes = self.writes_for(row);
        let value = writes.rows.get_mut(row)?;
        writes.bytes -= value.heap_size();
        value.splice(range, inserted);
        writes.bytes += value.heap_size();
        Some(value.clone())
    }

    pub fn is_full(&self) -> bool {
        self.shared.exceeds(self.budget)
    }

    pub fn spill(&mut self, store: &Store) -> Result<(), Failure> {
        store.check_space(self.private.bytes as u64)?;
        store.cold.pace();
        let mut batch = store.cold.batch(self.private.bytes);
        for (row, value) in std::mem::take(&mut self.private).rows {
            if self.new_ids.insert(row.owner(), true) == Some(false) && self.is_live() {
                batch.put(&PendingWork::Construction.row(row.owner()), &Value::MARK);
            }
            batch.put(&row, &value);
        }
        batch.commit()
    }

    /// Only in a staged load.
    pub fn blocks(&mut self) -> &mut Blocks {
        let Base::Staging(blocks) = &mut self.base else { unreachable!("nothing is staged") };
        blocks
    }

    /// Ends the transaction of one staged key, and returns the key's row if it has one. Counts and
    /// the expiry index are later derived from that row. The key's other rows wait for the next
    /// spill.
    pub fn take_staged_key(&mut self) -> Option<(RowKey, Value)> {
        let mut key = None;
        while let Some((row, value)) = self.shared.rows.pop_first() {
            match row.table() {
                Table::Keys => key = value.present().map(|value| (row, value)),
                Table::Expiry | Table::Uses => {}
                Table::Elements | Table::PendingWork => self.private.insert(&row, value),
            }
        }
        self.shared.bytes = 0;
        self.new_ids.clear();
        self.counts.clear();
        self.changes.truncate(0);
        key
    }

    fn spilled_ids(&self) -> impl Iterator<Item = Id> {
        self.new_ids.iter().filter(|(_, has_spilled)| **has_spilled).map(|(id, _)| *id)
    }

    /// Makes spilled rows durable, as they must be before the journal refers to them.
    pub fn prepare(&mut self, store: &Store) -> Result<(), Failure> {
        // A step of a bulk removal stays below this size, so it is never refused for lack of space.
        if self.shared.bytes > 2 * self.budget {
            store.check_journal_space(self.shared.bytes as u64)?;
        }
        if self.spilled_ids().next().is_none() {
            return Ok(());
        }
        self.spill(store)?;
        store.cold.flush()
    }

    /// Applies what was prepared, as one transaction.
    pub fn commit(&mut self, state: &mut State) {
        assert!(self.is_live(), "only live data is changed by a commit");
        for id in self.spilled_ids() {
            state.put(&PendingWork::Construction.row(id), Value::ABSENT, OnDisk::Unknown);
        }
        self.new_ids.clear();
        for (row, value) in std::mem::take(&mut self.private).rows {
            state.put(&row, value, OnDisk::No);
        }
        for (row, value) in std::mem::take(&mut self.shared).rows {
            state.put(&row, value, OnDisk::Unknown);
        }
        for (db, keys, expiring_keys) in self.counts.drain(..) {
            state.count(db, keys, expiring_keys);
        }
        let Expired { keys, fields, evicted_keys } = std::mem::take(&mut self.expired);
        let expired = state.expired_mut();
        expired.keys += keys;
        expired.fields += fields;
        expired.evicted_keys += evicted_keys;
        state.count_disk_reads(std::mem::take(&mut self.disk_reads));
        let is_unwanted = self.is_unrepeatable && state.log_writer().role == Role::Standalone;
        if !self.outgoing.is_empty() && !is_unwanted {
            *state.outgoing_mut() = std::mem::take(&mut self.outgoing);
        }
        state.commit();
    }

    /// Whether the replication term has changed since the transaction began, so that it must run
    /// again. This is never so once a step of a bulk removal has committed: the stream then has the
    /// whole command, and the remaining steps must follow.
    pub fn is_outdated(&self, state: &State) -> bool {
        let fits_any_stream = self.is_unrepeatable && state.log_writer().role != Role::Replica;
        self.term != state.log_writer().term && !fits_any_stream && self.has_first_writes()
    }

    /// Whether there are writes to commit, and no earlier step has committed.
    pub fn has_first_writes(&self) -> bool {
        (!self.shared.rows.is_empty() || !self.outgoing.is_empty()) && self.removal.is_none()
    }

    /// Hands whatever has spilled to the sweeper.
    pub fn abandon(&self, store: &Store) {
        if let Err(failure) = mark_dead(&store.cold, self.spilled_ids()) {
            tracing::warn!("an abandoned result stays on disk until the next start: {failure}");
        }
    }
}
