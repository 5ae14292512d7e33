//! What a detached transaction reads from, and all that it has done so far.
//!
//! No row that the transaction may read changes under it: a writer has locked its keys, and a reader
//! has a read view. So what was read once stays right. Memory is bounded however much it does, since
//! its rows, its list of changes and its commands for replicas all *spill* to the disk.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use lru::LruCache;
use smallvec::SmallVec;
use thermocline_proto::schema::Database;
use thermocline_proto::slot::SlotSet;

use super::batches::Found;
use super::change_spool::ChangeSpool;
use super::lending::Lent;
use super::reader::Reader;
use super::scan::Page;
use super::slot_use::SlotUse;
use super::staging::Blocks;
use super::writes::{Writes, begin_construction, make_room, weight};
use crate::base::budget::Budget;
use crate::base::error::{Failure, Result};
use crate::base::options::Options;
use crate::base::row::{Id, PendingWork, RowHasher, RowKey, Table, Value};
use crate::base::units::{KB, Position};
use crate::cold::{ColdSnapshot, NEIGHBOURS_MIN, mark_dead};
use crate::engine::changes::Changes;
use crate::engine::session::{Intent, Session, Ticket};
use crate::engine::slot_table::SlotMap;
use crate::engine::state::{Expired, State};
use crate::engine::store::Store;
use crate::hot::{CommandId, OnDisk};
use crate::replication::{Outgoing, OutgoingMark, Role};

/// Bounds the changes that one hold of the lock announces.
const CHANGES_BYTES_MAX: usize = 512 * KB;

/// A command for replicas stays in memory up to this size, however small the budget is.
const LONG_DRAFT_MIN: usize = 64 * KB;

/// Only a name makes a row longer than this. On its way to the disk it is held about so many times.
const LONG_ROW_MIN: usize = 1024 * KB;
const LONG_ROW_COPIES: usize = 8;

/// The data that a detached transaction works on.
pub(super) enum Base {
    /// The live data, of which it locks the keys that it uses.
    Live(Ticket),
    /// The data as it was when the transaction began.
    View(Reader),
    Snapshot(Arc<ColdSnapshot>),
    /// Databases that start out empty, and that nobody else can see.
    Staging(Blocks),
}

/// What the transaction has done to the catalog.
#[derive(Clone, Default)]
struct Databases {
    /// Those that it has flushed or swapped.
    replaced: Vec<Database>,
    /// What it has since added to each one's counts of keys and of expiring keys.
    counts: SmallVec<[(u32, i64, i64); 2]>,
}

/// A point in a detached transaction to which it can roll back.
pub(super) struct Savepoint {
    changes: usize,
    outgoing: OutgoingMark,
    expired: Expired,
    databases: Databases,
    slots: Option<Arc<SlotMap>>,
}

pub(super) struct Workspace {
    pub base: Base,
    pub lent: Option<Lent>,
    pub intent: Intent,
    pub options: Arc<Options>,
    pub budget: usize,
    pub writes: Writes,
    pub changes: Changes,
    pub earlier_changes: ChangeSpool,
    pub outgoing: Outgoing,
    /// Why `outgoing` lacks the end of a command, if it does.
    draft_failure: Option<Failure>,
    /// The replication stream's role and term when the transaction began.
    pub role: Role,
    pub term: u64,
    /// The catalog's [`crate::engine::catalog::Catalog::rebound_at`] when the transaction began.
    pub rebound_at: Position,
    /// See [`super::propagation::Propagation::make_unrepeatable`].
    pub is_unrepeatable: bool,
    /// False for the evictor, since spilling may wait for it.
    pub may_spill: bool,
    pub expired: Expired,
    /// The row of pending work that records a partly committed removal.
    pub removal: Option<RowKey>,
    /// The keyspaces of the databases when the transaction began, as far as it has asked.
    pub keyspaces: Vec<(u32, Id)>,
    databases: Databases,
    /// The slot map when the transaction began, or since it flushed database 0.
    pub slots: Option<Arc<SlotMap>>,
    pub slot_use: SlotUse,
    reads: LruCache<RowKey, Value, RowHasher>,
    read_bytes: usize,
    pub disk_reads: u64,
}

impl Workspace {
    pub fn new(base: Base, state: &State, intent: Intent) -> Self {
        let slots = match &base {
            Base::View(reader) => reader.slots.clone(),
            _ => state.catalog().slots.as_ref().map(|slots| slots.map.clone()),
        };
        Self {
            slots,
            role: state.log_writer().role,
            term: state.log_writer().term,
            rebound_at: state.catalog().rebound_at,
            ..Self::on(base, state.options().clone(), state.budget(), intent)
        }
    }

    pub fn budget_within(budget: Budget) -> usize {
        budget.workspace.min(budget.dirty)
    }

    pub fn on(base: Base, options: Arc<Options>, budget: Budget, intent: Intent) -> Self {
        let budget = Self::budget_within(budget);
        Self {
            may_spill: matches!(base, Base::Live(_)),
            base,
            lent: None,
            intent,
            options,
            budget,
            writes: Writes::new(budget),
            changes: Changes::default(),
            earlier_changes: ChangeSpool::default(),
            outgoing: Outgoing::default(),
            draft_failure: None,
            role: Role::Standalone,
            term: 0,
            rebound_at: 0,
            is_unrepeatable: false,
            expired: Expired::default(),
            removal: None,
            keyspaces: Vec::new(),
            databases: Databases::default(),
            slots: None,
            slot_use: SlotUse::default(),
            reads: LruCache::unbounded_with_hasher(RowHasher::default()),
            read_bytes: 0,
            disk_reads: 0,
        }
    }

    /// The keyspace of `db`. It can be cached, since nobody else flushes or swaps a database while
    /// the transaction holds locks.
    pub fn keyspace(&mut self, store: &Store, session: &mut Session, db: u32) -> Id {
        if let Some(database) = self.databases.replaced.iter().find(|it| it.number == db) {
            return database.keyspace;
        }
        if let Some((_, keyspace)) = self.keyspaces.iter().find(|(known, _)| *known == db) {
            return *keyspace;
        }
        session.observe(self.rebound_at);
        let keyspace = match &self.base {
            Base::View(reader) => reader.databases[db as usize].keyspace,
            _ => store.look().catalog().databases[db as usize].keyspace,
        };
        self.keyspaces.push((db, keyspace));
        keyspace
    }

    /// A database as the transaction sees it, with its own changes. `live` finds it in the catalog.
    pub fn database(&self, db: u32, live: impl FnOnce() -> Database) -> Database {
        let replaced = self.databases.replaced.iter().find(|it| it.number == db);
        let mut database = match (replaced, &self.base) {
            (Some(database), _) => *database,
            (None, Base::View(reader)) => reader.databases[db as usize],
            (None, _) => live(),
        };
        if let Some((_, keys, expiring_keys)) = self.databases.counts.iter().find(|it| it.0 == db) {
            database.keys = database.keys.saturating_add_signed(*keys);
            database.expiring_keys = database.expiring_keys.saturating_add_signed(*expiring_keys);
        }
        database
    }

    /// The transaction must hold every key.
    pub fn set_database(&mut self, database: Database) {
        let Databases { replaced, counts } = &mut self.databases;
        counts.retain(|(db, ..)| *db != database.number);
        replaced.retain(|known| known.number != database.number);
        replaced.push(database);
        if let Some(slots) = self.slots.as_mut().filter(|_| database.number == 0) {
            *slots = Arc::new(slots.rebound(&SlotSet::all(), database.keyspace));
        }
    }

    pub fn count(&mut self, db: u32, key: &RowKey, keys: i64, expiring_keys: i64) {
        if db == 0 && self.slots.is_some() {
            self.slot_use.count(key, keys, expiring_keys);
        }
        match self.databases.counts.iter_mut().find(|(known, ..)| *known == db) {
            Some(count) => *count = (db, count.1 + keys, count.2 + expiring_keys),
            None => self.databases.counts.push((db, keys, expiring_keys)),
        }
    }

    pub fn allocate_id(&mut self, store: &Store) -> Id {
        let id = match &mut self.base {
            Base::Staging(blocks) => blocks.allocate_id(store),
            _ => store.lock().state.allocate_ids(1),
        };
        self.writes.note_new_id(id);
        id
    }

    /// The read view, if the transaction has one.
    pub fn reader(&self) -> Option<&Reader> {
        match &self.base {
            Base::View(reader) => Some(reader),
            _ => self.lent.as_ref().map(|lent| &lent.reader),
        }
    }

    /// The read view in which to find `row`. Private rows may have spilled since any view began.
    fn reader_of(&self, row: &RowKey) -> Option<&Reader> {
        self.reader().filter(|_| !self.writes.is_private(row))
    }

    /// See [`super::lending`].
    pub fn is_spoiled(&self) -> bool {
        self.lent.as_ref().is_some_and(|lent| lent.is_spoiled.load(Relaxed))
    }

    /// The row's value, unless only the base has it.
    fn known(&mut self, store: &Store, row: &RowKey) -> Result<Option<Value>, Failure> {
        if let Some(value) = self.writes.in_memory(row).or_else(|| self.reads.get(row).cloned()) {
            return Ok(Some(value));
        }
        let spilled = self.writes.on_disk(store, row)?;
        if let Some(value) = &spilled {
            self.remember(row.clone(), value.clone());
        }
        Ok(spilled)
    }

    pub fn get(&mut self, store: &Store, session: &mut Session, row: &RowKey) -> Result<Value> {
        if let Some(value) = self.known(store, row)? {
            return Ok(value);
        }
        if self.is_spoiled() {
            return Err(session.keep_sources());
        }
        let (value, is_from_disk) = match (self.reader_of(row), &self.base) {
            (Some(reader), _) => reader.get(store, session, row)?,
            (None, Base::Live(_) | Base::View(_)) => {
                // The row's key is locked, so a row that the hot tier lacks is current on disk.
                let held = store.look().hot().get(row, CommandId::NONE);
                match held {
                    Some((value, position)) => {
                        session.observe(position);
                        (value, false)
                    }
                    None => (store.cold.get(row)?, true),
                }
            }
            (None, Base::Snapshot(snapshot)) => (store.cold.get_with(row, snapshot.reads())?, true),
            (None, Base::Staging(_)) if row.table() == Table::Elements => {
                (store.cold.get(row)?, true)
            }
            (None, Base::Staging(_)) => return Ok(Value::ABSENT),
        };
        self.disk_reads += u64::from(is_from_disk);
        // Finding a hot element again costs less than keeping a copy of it.
        if !is_from_disk && row.table() == Table::Elements {
            return Ok(value);
        }
        let value = value.into_owned();
        self.remember(row.clone(), value.clone());
        Ok(value)
    }

    /// Finds those of a few elements of one key whose hot rows are what [`Workspace::get`] would
    /// return, in one look at the hot tier.
    pub fn find_hot(
        &self,
        store: &Store,
        session: &mut Session,
        rows: &[RowKey],
        found: &mut Found,
    ) {
        if !matches!(self.base, Base::Live(_) | Base::View(_))
            || self.writes.spill().is_some()
            || self.is_spoiled()
        {
            return;
        }
        let position = store.look().hot().get_all(rows, CommandId::NONE, found);
        match self.reader_of(&rows[0]) {
            Some(reader) => reader.forget_changed(rows, found),
            None => session.observe(position),
        }
        for (row, found) in rows.iter().zip(found) {
            if let Some(own) = self.writes.in_memory(row) {
                *found = Some(own);
            }
        }
    }

    /// Reads rows ahead of need. They must belong to one open key, or they could change before use.
    pub fn prefetch(
        &mut self,
        store: &Store,
        wanted: impl Iterator<Item = RowKey>,
        are_neighbours: bool,
    ) -> Result<(), Failure> {
        let mut wanted = Vec::from_iter(wanted);
        let is_pinned = self.reader().is_some_and(|it| it.view.after_checkpoint().is_some());
        if matches!(self.base, Base::Live(_) | Base::View(_)) && !is_pinned {
            wanted =
                store.look().hot().likely_cold(wanted.into_iter(), RowKey::hash_word).collect();
        }
        let mut rows = Vec::with_capacity(wanted.len());
        for row in wanted {
            if row.table() == Table::Elements && self.known(store, &row)?.is_none() {
                rows.push(row);
            }
        }
        if rows.len() < 2 {
            return Ok(());
        }
        rows.sort_unstable();
        rows.dedup();
        let bytes_max = self.read_budget() / 2;
        let read = |rows: &[RowKey], snapshot: Option<&ColdSnapshot>| {
            if are_neighbours && rows.len() >= NEIGHBOURS_MIN {
                store.cold.get_neighbours(rows, bytes_max, snapshot)
            } else {
                store.cold.read_ahead(rows, bytes_max, snapshot)
            }
        };
        let values = match (self.reader_of(&rows[0]), &self.base) {
            (Some(reader), _) => reader.read_ahead(store, &mut rows, read)?,
            (None, Base::Live(_) | Base::View(_)) => {
                let state = store.look();
                rows.retain(|row| !state.hot().contains(row));
                drop(state);
                read(&rows, None)?
            }
            (None, Base::Snapshot(snapshot)) => read(&rows, Some(&**snapshot))?,
            (None, Base::Staging(_)) => read(&rows, None)?,
        };
        self.disk_reads += values.len() as u64;
        rows.into_iter().zip(values).for_each(|(row, value)| self.remember(row, value));
        Ok(())
    }

    /// About `most` rows under `prefix`, from `from` on.
    pub fn scan(
        &self,
        store: &Store,
        session: &mut Session,
        (prefix, from): (&RowKey, &RowKey),
        most: usize,
    ) -> Result<Page> {
        let mut page = match (self.reader_of(prefix), &self.base) {
            (Some(reader), _) => reader.scan(store, session, (prefix, from), most)?,
            (None, Base::Snapshot(snapshot)) => {
                Page::read_with(snapshot.new_reads(), &store.cold, prefix, from, most)?
            }
            (None, _) => {
                let (page, position) = store.scan(prefix, from, most)?;
                session.observe(position);
                page
            }
        };
        self.writes.overlay(store, &mut page, (prefix, from), most)?;
        Ok(page)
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

    pub fn forget_reads(&mut self) {
        self.reads.clear();
        self.read_bytes = 0;
    }

    pub fn put(&mut self, store: &Store, row: &RowKey, value: Value) -> Result<(), Failure> {
        if let Some((row, old)) = self.reads.pop_entry(row) {
            self.read_bytes -= weight(&row, &old);
        }
        if row.len() + value.len() > LONG_ROW_MIN {
            store.make_way_for(LONG_ROW_COPIES * (row.len() + value.len()));
        }
        self.writes.put(row, value.into_owned());
        self.spill_excess(store)
    }

    /// Spills the rows and the commands for replicas, if they have outgrown their share of memory.
    pub fn spill_excess(&mut self, store: &Store) -> Result<(), Failure> {
        if self.writes.private_exceed() {
            self.writes.spill_private(store, matches!(self.base, Base::Staging(_)))?;
        }
        // A bulk removal commits a step at half this size, and then never spills.
        if self.may_spill && self.removal.is_none() && self.writes.shared_exceed(2) {
            self.writes.spill_shared(store)?;
        }
        self.spill_outgoing(store)
    }

    pub fn spill_outgoing(&mut self, store: &Store) -> Result<(), Failure> {
        if self.may_spill && self.outgoing.should_spill(self.budget) {
            make_room(store, self.budget)?;
            self.outgoing.spill(&store.cold, || begin_construction(store))?;
        }
        Ok(())
    }

    /// See [`super::propagation::Propagation::draft`]. A long draft goes to the disk if that has room.
    pub fn draft<'w>(&mut self, store: &Store, words: impl Iterator<Item = &'w [u8]> + Clone) {
        let len: usize = words.clone().map(<[u8]>::len).sum();
        let is_long = self.may_spill && len > self.budget.max(LONG_DRAFT_MIN);
        if !is_long
            || store.check_journal_space(len as u64).is_err()
            || self.outgoing.set_long_draft(words.clone(), store.path()).is_err()
        {
            self.outgoing.set_draft(words);
        }
    }

    /// A failure is kept for the commit to report.
    pub fn send_draft(&mut self, store: &Store, db: u32) {
        if let Err(failure) = self.send_long_draft(store, db) {
            self.draft_failure = Some(failure);
        }
        self.outgoing.send_draft(db);
    }

    fn send_long_draft(&mut self, store: &Store, db: u32) -> Result<(), Failure> {
        let Some(draft) = self.outgoing.begin_long_draft(db) else { return Ok(()) };
        while self.outgoing.send_piece(&draft).map_err(Failure::at(store.path()))? {
            self.spill_outgoing(store)?;
        }
        Ok(())
    }

    pub fn begin_nested(&mut self) -> Savepoint {
        self.writes.begin_layer();
        self.slot_use.begin_nested();
        Savepoint {
            changes: self.changes.len(),
            outgoing: self.outgoing.mark(),
            expired: self.expired,
            databases: self.databases.clone(),
            slots: self.slots.clone(),
        }
    }

    /// Keeps what the innermost nested command has done.
    pub fn keep_nested(&mut self, store: &Store) -> Result<(), Failure> {
        self.writes.keep_layer();
        self.slot_use.keep_nested();
        // Changes spill only between commands, since a running one may still amend its own.
        if self.changes.size() > CHANGES_BYTES_MAX.min(self.budget) {
            self.earlier_changes.take_from(&mut self.changes, store.path())?;
        }
        self.spill_excess(store)
    }

    /// Takes back what the innermost nested command has done.
    pub fn roll_back(&mut self, store: &Store, to: Savepoint) -> Result<(), Failure> {
        if self.writes.drop_layer(store)? {
            self.forget_reads();
        }
        self.earlier_changes.truncate(&mut self.changes, to.changes);
        self.expired = to.expired;
        self.databases = to.databases;
        self.slots = to.slots;
        self.slot_use.roll_back();
        self.outgoing.read_back(&store.cold, to.outgoing)?;
        self.outgoing.truncate(to.outgoing);
        Ok(())
    }

    /// Only in a staged load.
    pub fn blocks(&mut self) -> &mut Blocks {
        let Base::Staging(blocks) = &mut self.base else { unreachable!("nothing is staged") };
        blocks
    }

    /// Ends the transaction of one staged key, and returns the key's row if it has one. Counts and
    /// the expiry index are later derived from that row.
    pub fn take_staged_key(&mut self) -> Option<(RowKey, Value)> {
        self.databases.counts.clear();
        self.changes.clear();
        self.writes.take_staged_key()
    }

    /// The collections in the cold tier that are garbage unless the transaction commits.
    fn constructions(&self) -> impl Iterator<Item = Id> {
        self.writes.constructions().chain(self.outgoing.spill_id())
    }

    /// Makes what has spilled durable, as it must be before the journal refers to it.
    pub fn prepare(&mut self, store: &Store) -> Result<(), Failure> {
        self.spill_excess(store)?;
        self.prepare_step(store)
    }

    /// Like [`Workspace::prepare`], but it begins no spill of rows, since a step cannot have one.
    pub fn prepare_step(&mut self, store: &Store) -> Result<(), Failure> {
        if let Some(failure) = self.draft_failure.take() {
            return Err(failure);
        }
        self.spill_outgoing(store)?;
        self.writes.finish_spilling(store)?;
        // A step of a bulk removal stays below this size, so it is never refused for lack of space.
        if self.writes.shared_bytes() > 2 * self.budget {
            store.check_journal_space(self.writes.shared_bytes() as u64)?;
        }
        if self.constructions().next().is_some() {
            store.cold.flush()?;
        }
        // Once committed, a spill has to be applied whether or not the volume has room.
        store.check_journal_space(self.writes.spilled_bytes())
    }

    /// Commits what was prepared, as one transaction. The rows of a spill are yet to be applied.
    pub fn commit(&mut self, state: &mut State) {
        assert!(matches!(self.base, Base::Live(_)), "only live data is changed by a commit");
        self.writes.commit(state);
        let Databases { replaced, counts } = std::mem::take(&mut self.databases);
        for database in replaced {
            state.set_database(database);
        }
        for (db, keys, expiring_keys) in counts {
            state.count(db, keys, expiring_keys);
        }
        self.slot_use.commit(state);
        let Expired { keys, fields, evicted_keys } = std::mem::take(&mut self.expired);
        let expired = state.expired_mut();
        expired.keys += keys;
        expired.fields += fields;
        expired.evicted_keys += evicted_keys;
        if let Some(id) = self.outgoing.spill_id() {
            // The sweeper meets this only after a checkpoint, which first writes the backlog.
            state.put(&PendingWork::Construction.row(id), Value::ABSENT, OnDisk::Unknown);
            state.put(&PendingWork::DeadCollection.row(id), Value::MARK, OnDisk::No);
        }
        let outgoing = std::mem::take(&mut self.outgoing);
        let is_unwanted = self.is_unrepeatable && state.log_writer().role == Role::Standalone;
        if !outgoing.is_empty() && !is_unwanted {
            *state.outgoing_mut() = outgoing;
        }
        state.commit();
    }

    /// Whether rows or changes have spilled, and so take further holds of the lock after the commit.
    pub fn commits_in_steps(&self) -> bool {
        self.writes.spill().is_some() || !self.earlier_changes.is_empty()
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
        let has_writes = self.writes.has_shared_rows()
            || !self.outgoing.is_empty()
            || !self.databases.replaced.is_empty();
        has_writes && self.removal.is_none()
    }

    /// Hands whatever has spilled to the sweeper.
    pub fn abandon(&self, store: &Store) {
        if let Err(failure) = mark_dead(&store.cold, self.constructions()) {
            tracing::warn!("an abandoned result stays on disk until the next start: {failure}");
        }
    }
}
