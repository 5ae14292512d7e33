//! Everything behind the execution lock, and the one door through which it changes.
//!
//! Each effect is applied, journaled and given an undo step here, for live commands and recovery
//! alike. Applying one reads no clock, setting or random source.

use std::ops::Range;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use thermocline_proto::schema::{Database, EffectRef};

use crate::catalog::Catalog;
use crate::changes::Changes;
use crate::claims::Claims;
use crate::cold::ColdTier;
use crate::disk::{Disk, Limit};
use crate::error::{Failure, Stop};
use crate::feed::{Outgoing, Tap};
use crate::hot::{HotTier, OnDisk, Origin, Ticket};
use crate::journal::{BUFFER_KEPT_MAX, Position};
use crate::options::{Budget, Options};
use crate::row::{Id, Millis, RowKey, Table, Value, read_u64};
use crate::session::{Obstacle, Session};
use crate::uses::RecentUses;

/// Totals since the store was opened, or they were reset.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    /// Row lookups that the hot tier answered.
    pub hot_hits: u64,
    /// Rows read from the cold tier.
    pub hot_misses: u64,
    pub long_commands: u64,
    pub expired: Expired,
    pub lock_held: Duration,
}

/// What was removed because its deadline had passed, or to make room.
#[derive(Clone, Copy, Debug, Default)]
pub struct Expired {
    pub keys: u64,
    pub fields: u64,
    pub evicted_keys: u64,
}

pub(crate) struct State {
    pub hot: HotTier,
    pub catalog: Catalog,
    pub claims: Claims,
    pub options: Arc<Options>,
    pub budget: Budget,
    pub counters: Counters,
    /// Loaded rows whose first lookup is yet to come.
    pub unused_loads: u64,
    pub changes: Changes,
    pub outgoing: Outgoing,
    pub tap: Tap,
    pub last_ticket: Ticket,
    /// Tasks to wake when a claim is released or a cut makes room.
    pub blocked: Vec<Waker>,
    /// No row of the expiry index is due before this.
    pub next_due: Millis,
    /// The position of the latest cut, and that of the latest one to survive a crash.
    pub cut_at: Position,
    pub durable_at: Position,
    /// The latest measurement.
    pub disk: Disk,
    /// The journal is at the end of its files, and the volume has no room for more.
    pub is_journal_full: bool,
    /// An evictor is running, and has not run out of keys.
    pub can_evict: bool,
    pub uses: RecentUses,
    /// The dirty bytes that start a cut. See [`crate::Store::size_cuts`].
    pub cut_size: usize,
    /// What [`ColdTier::pace`] said before the latest cut.
    pub leeway: f64,
    /// Effects of this hold of the lock, which start at `log_start`.
    log: Vec<u8>,
    log_start: Position,
    undo: Vec<Undo>,
    undo_bytes: Vec<u8>,
}

enum Undo {
    Dirtied(Origin),
    Put {
        index: usize,
        position: Position,
        value: Value,
    },
    /// The bytes that were removed are the last `removed` of `undo_bytes`.
    Splice {
        index: usize,
        position: Position,
        inserted: Range<usize>,
        removed: usize,
    },
    Database {
        database: Database,
        rebound_at: Position,
    },
}

/// A point in a transaction to which it can roll back.
#[derive(Clone, Copy)]
pub(crate) struct Savepoint {
    undo: usize,
    log: usize,
    changes: usize,
    outgoing: usize,
    expired: Expired,
}

impl State {
    pub fn new(catalog: Catalog, position: Position, options: Options) -> Self {
        let (budget, mut hot) = (options.budget(), HotTier::default());
        hot.limit = budget.hot;
        Self {
            hot,
            catalog,
            claims: Claims::default(),
            options: Arc::new(options),
            budget,
            counters: Counters::default(),
            unused_loads: 0,
            changes: Changes::default(),
            outgoing: Outgoing::default(),
            tap: Tap::default(),
            last_ticket: Ticket::NONE,
            blocked: Vec::new(),
            next_due: 0,
            cut_at: position,
            durable_at: position,
            disk: Disk::default(),
            is_journal_full: false,
            can_evict: false,
            uses: RecentUses::default(),
            cut_size: budget.dirty,
            leeway: 1.0,
            log: Vec::new(),
            log_start: position,
            undo: Vec::new(),
            undo_bytes: Vec::new(),
        }
    }

    /// The end of the journal.
    #[inline]
    pub fn position(&self) -> Position {
        self.log_start + self.log.len() as u64
    }

    /// The bytes of effects that the journal has yet to be handed.
    #[inline]
    pub fn unqueued_len(&self) -> usize {
        self.log.len()
    }

    /// An empty `value` deletes the row.
    #[inline]
    pub fn put(&mut self, row: &RowKey, value: Value, on_disk: OnDisk) {
        if row.table() == Table::Expiry && !value.is_empty() {
            self.next_due = self.next_due.min(read_u64(row.disk_key()));
        }
        let index = self.make_dirty(row, on_disk);
        EffectRef::Put { row, value: &value }.append_to(&mut self.log);
        let position = self.position();
        let (position, value) = self.hot.edit(index, position, |old| std::mem::replace(old, value));
        self.undo.push(Undo::Put { index, position, value });
    }

    /// Returns the new value, or does nothing and returns `None` if the row is cold.
    #[inline]
    pub fn splice(&mut self, row: &RowKey, range: Range<usize>, inserted: &[u8]) -> Option<&Value> {
        let index = match self.hot.dirty_index(row) {
            Some(index) => index,
            None => {
                self.hot.peek(row)?;
                self.make_dirty(row, OnDisk::Unknown)
            }
        };
        let (offset, removed) = (range.start, range.len());
        EffectRef::Splice { row, inserted, offset, removed }.append_to(&mut self.log);
        let (position, ()) = self.hot.edit(index, self.position(), |value| {
            self.undo_bytes.extend_from_slice(&value[range.clone()]);
            value.splice(range, inserted);
        });
        let inserted = offset..offset + inserted.len();
        self.undo.push(Undo::Splice { index, position, inserted, removed });
        Some(self.hot.dirty_value(index))
    }

    #[inline]
    fn make_dirty(&mut self, row: &RowKey, on_disk: OnDisk) -> usize {
        let (index, origin) = self.hot.make_dirty(row, on_disk);
        if origin != Origin::Dirty {
            self.undo.push(Undo::Dirtied(origin));
        }
        index
    }

    pub fn set_database(&mut self, new: Database) {
        EffectRef::Database(new).append_to(&mut self.log);
        let (database, rebound_at) = (self.catalog.set(new), self.catalog.rebound_at);
        if database.keyspace != new.keyspace {
            self.catalog.rebound_at = self.position();
        }
        self.undo.push(Undo::Database { database, rebound_at });
    }

    /// Adds to a database's counts.
    pub fn count(&mut self, db: u32, keys: i64, expiring_keys: i64) {
        let mut database = self.catalog.databases[db as usize];
        database.keys = database.keys.saturating_add_signed(keys);
        database.expiring_keys = database.expiring_keys.saturating_add_signed(expiring_keys);
        self.set_database(database);
    }

    /// A rollback leaves a gap in the ids, which is harmless.
    pub fn allocate_id(&mut self) -> Id {
        self.catalog.next_id += 1;
        EffectRef::NextId(self.catalog.next_id).append_to(&mut self.log);
        self.catalog.next_id - 1
    }

    /// Reads a cold row into the hot tier without letting go of the lock.
    pub fn load(&mut self, cold: &ColdTier, row: &RowKey) -> Result<Value, Failure> {
        let value = cold.get(row)?;
        self.counters.hot_misses += 1;
        self.hot.shrink(usize::MAX);
        self.hot.fill(row.clone(), value.clone(), self.hot.epoch());
        Ok(value)
    }

    /// Applies the effects of one journal record, which ends at `end`.
    pub fn replay<'a>(
        &mut self,
        cold: &ColdTier,
        effects: impl Iterator<Item = EffectRef<'a>>,
        end: Position,
    ) -> Result<(), Failure> {
        for effect in effects {
            match effect {
                EffectRef::Put { row, value } => {
                    self.put(&RowKey::from_parts(&[row]), value.into(), OnDisk::Unknown);
                }
                EffectRef::Splice { row, inserted, offset, removed } => {
                    let row = RowKey::from_parts(&[row]);
                    let len = match self.hot.peek(&row) {
                        Some((value, _)) => value.len(),
                        None => self.load(cold, &row)?.len(),
                    };
                    if offset + removed > len {
                        return Err(Failure::new("the journal does not continue the cold tier"));
                    }
                    self.splice(&row, offset..offset + removed, inserted);
                }
                EffectRef::Database(database) => self.set_database(database),
                EffectRef::NextId(id) => self.catalog.next_id = self.catalog.next_id.max(id),
                EffectRef::Stream { bytes, db } => self.tap.replay(bytes, db),
                EffectRef::Replication(stored) => self.tap.restore(stored),
            }
            self.commit();
            self.log.clear();
        }
        self.log_start = end;
        Ok(())
    }

    #[inline]
    pub fn savepoint(&self) -> Savepoint {
        Savepoint {
            undo: self.undo.len(),
            log: self.log.len(),
            changes: self.changes.len(),
            outgoing: self.outgoing.len(),
            expired: self.counters.expired,
        }
    }

    /// The journal bytes written since `savepoint`.
    #[inline]
    pub fn logged_since(&self, savepoint: Savepoint) -> usize {
        self.log.len() - savepoint.log
    }

    pub fn roll_back(&mut self, to: Savepoint) {
        for undo in self.undo.drain(to.undo..).rev() {
            match undo {
                Undo::Dirtied(origin) => self.hot.unmake_dirty(origin),
                Undo::Put { index, position, value } => {
                    self.hot.edit(index, position, |new| *new = value);
                }
                Undo::Splice { index, position, inserted, removed } => {
                    let kept = self.undo_bytes.len() - removed;
                    let removed = &self.undo_bytes[kept..];
                    self.hot.edit(index, position, |value| value.splice(inserted, removed));
                    self.undo_bytes.truncate(kept);
                }
                Undo::Database { database, rebound_at } => {
                    self.catalog.set(database);
                    self.catalog.rebound_at = rebound_at;
                }
            }
        }
        self.log.truncate(to.log);
        self.changes.truncate(to.changes);
        self.outgoing.truncate(to.outgoing);
        self.counters.expired = to.expired;
    }

    /// Ends a transaction: nothing before this can be rolled back.
    #[inline]
    pub fn commit(&mut self) {
        if !self.outgoing.is_empty() {
            self.tap.send(&mut self.outgoing, &mut self.log);
        }
        self.undo.clear();
        self.undo_bytes.clear();
    }

    /// For changes to the stream between transactions.
    pub fn tap_and_log(&mut self) -> (&mut Tap, &mut Vec<u8>) {
        (&mut self.tap, &mut self.log)
    }

    /// Hands the committed effects to `journal`.
    #[inline]
    pub fn drain_log(&mut self, journal: impl FnOnce(&[u8])) {
        if self.log.is_empty() {
            return;
        }
        journal(&self.log);
        self.log_start = self.position();
        self.log.clear();
        self.log.shrink_to(BUFFER_KEPT_MAX);
        self.undo_bytes.shrink_to(BUFFER_KEPT_MAX);
        self.undo.shrink_to(BUFFER_KEPT_MAX / size_of::<Undo>());
    }

    pub fn needs_cut(&self) -> bool {
        self.hot.dirty_bytes() >= self.cut_size
            || self.position() - self.cut_at >= self.budget.journal
            || self.uses.len() >= self.uses_per_cut()
    }

    /// About as many as the smallest dirty rows.
    fn uses_per_cut(&self) -> usize {
        (self.budget.dirty / 128).max(1024)
    }

    /// Reads never wait for a cut, so while that is late they go unnoted.
    pub fn note_use(&mut self, key: &RowKey, now: Millis, is_write: bool) {
        if is_write || self.uses.len() < 2 * self.uses_per_cut() {
            self.uses.note(key, now);
        }
    }

    /// Whether writers must wait for the cold tier to catch up.
    #[inline]
    pub fn is_backlogged(&self) -> bool {
        self.hot.dirty_bytes() > self.cut_size + self.cut_size.min(self.budget.dirty) / 2
            || self.position() - self.durable_at > 3 * self.budget.journal
            || self.is_journal_full
    }

    pub fn is_out_of_room(&self) -> bool {
        self.disk.is_starved() || self.is_journal_full
    }

    /// Stops a writer that has met a backlog. It waits, unless there is no room to catch up in.
    #[cold]
    pub fn stop_writer(&self, session: &mut Session) -> Stop {
        if self.is_out_of_room() {
            return Failure::from(Limit::Volume).into();
        }
        session.obstacle = Some(Obstacle::Backlog);
        Stop::Wait
    }
}
