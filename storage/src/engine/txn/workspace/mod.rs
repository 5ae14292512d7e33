//! What a detached transaction reads from, and all that it has done so far.
//!
//! No row that the transaction may read changes under it: a writer has locked its keys, and a reader
//! has a read view. So what was read once stays right. Memory is bounded however much it does, since
//! its rows, its list of changes and its commands for replicas all *spill* to the disk.

mod committing;
mod databases;
mod reading;

use std::sync::Arc;

use lru::LruCache;

use self::databases::Databases;
use super::change_spool::ChangeSpool;
use super::lending::Lent;
use super::reader::Reader;
use super::slot_use::SlotUse;
use super::staging::Blocks;
use super::writes::{Writes, begin_construction, make_room, weight};
use crate::base::budget::Budget;
use crate::base::error::Failure;
use crate::base::options::Options;
use crate::base::row::{Id, RowHasher, RowKey, Value};
use crate::base::units::{KB, Position};
use crate::cold::ColdSnapshot;
use crate::engine::changes::Changes;
use crate::engine::session::{Intent, Ticket};
use crate::engine::slot_table::SlotMap;
use crate::engine::state::{Expired, State};
use crate::engine::store::Store;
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

    pub fn allocate_id(&mut self, store: &Store) -> Id {
        let id = match &mut self.base {
            Base::Staging(blocks) => blocks.allocate_id(store),
            _ => store.lock().state.allocate_ids(1),
        };
        self.writes.note_new_id(id);
        id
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
}
