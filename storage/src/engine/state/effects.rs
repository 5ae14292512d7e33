//! The one door through which data changes.
//!
//! Each effect is applied, encoded for the journal and given an undo step here, for live commands
//! and for recovery alike. Applying one reads no clock, setting or random source.

use std::ops::Range;

use thermocline_proto::schema::{Bypass, Database, EffectRef, SlotCounts};
use thermocline_proto::slot::SlotSet;

use crate::base::error::Failure;
use crate::base::header::Header;
use crate::base::row::{Id, PendingWork, RowKey, Table, U48_MAX, Value};
use crate::base::units::{Position, fine_clock};
use crate::cold::ColdTier;
use crate::engine::slot_table::{KeyCounts, SlotTable};
use crate::engine::state::{Expired, State};
use crate::hot::{CommandId, OnDisk};
use crate::journal::{BUFFER_KEPT_MAX, Journal};
use crate::replication::{OutgoingMark, ReplicationLog, RoleChange};

pub(super) enum Undo {
    Dirtied,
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
    Slots {
        table: Option<Box<SlotTable>>,
        rebound_at: Position,
    },
    SlotCounts {
        slot: u16,
        counts: KeyCounts,
    },
}

/// A point in a transaction to which it can roll back.
#[derive(Clone, Copy)]
pub(crate) struct Savepoint {
    undo: usize,
    unqueued: usize,
    changes: usize,
    outgoing: OutgoingMark,
    expired: Expired,
}

impl State {
    /// The end of the journal, with the effects of this hold of the lock.
    #[inline]
    pub fn position(&self) -> Position {
        self.unqueued_start + self.unqueued.len() as u64
    }

    /// The bytes of effects that the journal has yet to be handed.
    #[inline]
    pub fn unqueued_len(&self) -> usize {
        self.unqueued.len()
    }

    /// Whether no effect can still be rolled back.
    pub(super) fn is_between_transactions(&self) -> bool {
        self.undo.is_empty() && self.outgoing.is_empty()
    }

    /// An empty `value` deletes the row.
    #[inline]
    pub fn put(&mut self, row: &RowKey, value: Value, on_disk: OnDisk) {
        self.preserve(row, on_disk);
        self.put_unpreserved(row, value, on_disk, None);
    }

    /// Like [`State::put`], under an id that the transaction has allocated. No read view can come to
    /// know that id, so none needs a before-image. If `value` is that of the row `source`, the
    /// journal gets only the name of that.
    #[inline]
    pub fn put_new(&mut self, row: &RowKey, value: Value, source: Option<&RowKey>) {
        self.put_unpreserved(row, value, OnDisk::No, source);
    }

    #[inline]
    fn put_unpreserved(
        &mut self,
        row: &RowKey,
        value: Value,
        on_disk: OnDisk,
        source: Option<&RowKey>,
    ) {
        debug_assert!(row.table() != Table::Uses, "only checkpoints write the record of uses");
        debug_assert!(
            row.table() != Table::Keys || value.is_empty() || Header::parse(&value).is_some(),
            "a key's row starts with a header"
        );
        if row.table() == Table::Expiry && !value.is_empty() {
            self.note_due(row.due());
        } else if row.table() == Table::PendingWork {
            self.note_work(row);
        }
        let index = self.hot.dirty_index(row).unwrap_or_else(|| self.make_dirty(row, on_disk));
        let value = value.into_owned();
        match source {
            Some(source) => EffectRef::Duplicate { row, source }.append_to(&mut self.unqueued),
            None => EffectRef::Put { row, value: &value }.append_to(&mut self.unqueued),
        }
        let position = self.position();
        let (position, value) = self.hot.edit(index, position, |old| std::mem::replace(old, value));
        self.undo.push(Undo::Put { index, position, value });
    }

    /// Returns the new value, or does nothing and returns `None` if the row is cold.
    #[inline]
    pub fn splice(&mut self, row: &RowKey, range: Range<usize>, inserted: &[u8]) -> Option<&Value> {
        self.preserve(row, OnDisk::Unknown);
        let index = match self.hot.dirty_index(row) {
            Some(index) => index,
            None => {
                let (value, position) = self.hot.get(row, CommandId::NONE)?;
                let index = self.make_dirty(row, OnDisk::Unknown);
                // The splice below makes the row's own copy of a lent value.
                self.hot.edit(index, position, |absent| *absent = value);
                index
            }
        };
        // `replay` checks this bound too, for the splices that it reads from the journal.
        debug_assert!(range.end <= self.hot.dirty_value(index).len());
        let offset = range.start;
        let removed = range.len();
        EffectRef::Splice { row, inserted, offset, removed }.append_to(&mut self.unqueued);
        let (position, ()) = self.hot.edit(index, self.position(), |value| {
            self.undo_bytes.extend_from_slice(&value[range.clone()]);
            value.splice(range, inserted);
        });
        let inserted = offset..offset + inserted.len();
        self.undo.push(Undo::Splice { index, position, inserted, removed });
        Some(self.hot.dirty_value(index))
    }

    /// Rows that go straight to the cold tier have a mark of pending work, which their commit deletes.
    /// `work` may be such a mark.
    fn note_work(&mut self, work: &RowKey) {
        if PendingWork::Staging.subject(work).is_some() {
            self.hot.note_cold_rows(Table::Keys, self.catalog.next_id);
            self.note_cold_elements();
        } else if PendingWork::Construction.subject(work).is_some() {
            self.note_cold_elements();
        }
    }

    /// Notes that any collection so far may have rows that have gone straight to the cold tier.
    pub fn note_cold_elements(&mut self) {
        self.hot.note_cold_rows(Table::Elements, self.catalog.next_id);
        self.first_new_id = self.catalog.next_id;
    }

    /// Keeps a row that is about to change for the long readers, if there are any.
    #[inline]
    fn preserve(&mut self, row: &RowKey, on_disk: OnDisk) {
        if !self.read_views.is_empty() {
            self.read_views.preserve(&self.hot, row, on_disk);
        }
    }

    #[inline]
    fn make_dirty(&mut self, row: &RowKey, on_disk: OnDisk) -> usize {
        self.undo.push(Undo::Dirtied);
        self.hot.make_dirty(row, on_disk)
    }

    pub fn set_database(&mut self, new: Database) {
        debug_assert!(new.expiring_keys <= new.keys, "only a key can have a deadline");
        EffectRef::Database(new).append_to(&mut self.unqueued);
        let rebound_at = self.catalog.rebound_at;
        let database = self.catalog.set(new);
        self.undo.push(Undo::Database { database, rebound_at });
        if database.keyspace != new.keyspace {
            self.catalog.rebound_at = self.position();
            if let Some(slots) = self.catalog.slots_of(new.number) {
                let emptied =
                    slots.rebound(&SlotSet::all(), new.keyspace, |_| KeyCounts::default());
                self.replace_slots(Some(emptied));
            }
        }
    }

    /// Replaces or removes the slot table. Database 0's own counts are left to the caller.
    pub fn set_slots(&mut self, table: Option<SlotTable>) {
        let stored = table.as_ref().map(SlotTable::stored).unwrap_or_default();
        EffectRef::Slots(&stored).append_to(&mut self.unqueued);
        self.replace_slots(table);
    }

    fn replace_slots(&mut self, table: Option<SlotTable>) {
        let table = std::mem::replace(&mut self.catalog.slots, table).map(Box::new);
        self.undo.push(Undo::Slots { table, rebound_at: self.catalog.rebound_at });
        self.catalog.rebound_at = self.position();
    }

    /// Says who may use the slots, between two transactions. This is no effect, since it is not saved.
    pub fn set_slot_access(&mut self, served: SlotSet, held: SlotSet) {
        let Some(slots) = &mut self.catalog.slots else { return };
        let has_gained = !served.is_subset(&slots.map.served);
        *slots = slots.with_access(served, held);
        if has_gained {
            // The expirer may have passed the deadlines of the slots that were not served.
            self.note_due(0);
        }
    }

    fn set_slot_counts(&mut self, slot: u16, new: KeyCounts) {
        let Some(slots) = &mut self.catalog.slots else { return };
        let KeyCounts { keys, expiring_keys } = new;
        let effect = SlotCounts { slot: slot.into(), keys, expiring_keys };
        EffectRef::SlotCounts(effect).append_to(&mut self.unqueued);
        self.undo.push(Undo::SlotCounts { slot, counts: slots.set_counts(slot, new) });
    }

    /// Adds to the counts of a slot of `db`, if that has a slot table.
    #[inline]
    pub fn count_in_slot(&mut self, db: u32, slot: u16, keys: i64, expiring_keys: i64) {
        if let Some(slots) = self.catalog.slots_of(db) {
            self.set_slot_counts(slot, slots.counts(slot).plus(keys, expiring_keys));
        }
    }

    /// Adds to a database's counts.
    pub fn count(&mut self, db: u32, keys: i64, expiring_keys: i64) {
        let mut database = self.catalog.databases[db as usize];
        debug_assert!(
            database.keys.checked_add_signed(keys).is_some(),
            "an absent key was deleted"
        );
        database.keys = database.keys.saturating_add_signed(keys);
        database.expiring_keys = database.expiring_keys.saturating_add_signed(expiring_keys);
        self.set_database(database);
    }

    /// Returns the first of `count` new ids. A rollback leaves a gap in the ids, which is harmless.
    pub fn allocate_ids(&mut self, count: u64) -> Id {
        let first = self.catalog.next_id;
        self.catalog.next_id += count;
        assert!(self.catalog.next_id <= U48_MAX, "ids are stored in six bytes");
        EffectRef::NextId(self.catalog.next_id).append_to(&mut self.unqueued);
        first
    }

    #[inline]
    pub fn savepoint(&self) -> Savepoint {
        Savepoint {
            undo: self.undo.len(),
            unqueued: self.unqueued.len(),
            changes: self.changes.len(),
            outgoing: self.outgoing.mark(),
            expired: self.counters.expired,
        }
    }

    /// The bytes of the effects since `savepoint`.
    #[inline]
    pub fn logged_since(&self, savepoint: Savepoint) -> usize {
        self.unqueued.len() - savepoint.unqueued
    }

    pub fn roll_back(&mut self, to: Savepoint) {
        assert!(to.unqueued <= self.unqueued.len(), "the journal already has these effects");
        for undo in self.undo.drain(to.undo..).rev() {
            match undo {
                Undo::Dirtied => self.hot.unmake_dirty(),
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
                Undo::Slots { table, rebound_at } => {
                    self.catalog.slots = table.map(|table| *table);
                    self.catalog.rebound_at = rebound_at;
                }
                Undo::SlotCounts { slot, counts } => {
                    if let Some(slots) = &mut self.catalog.slots {
                        slots.set_counts(slot, counts);
                    }
                }
            }
        }
        self.unqueued.truncate(to.unqueued);
        self.changes.truncate(to.changes);
        self.outgoing.truncate(to.outgoing);
        self.counters.expired = to.expired;
    }

    /// Ends a transaction: nothing before this can be rolled back.
    #[inline]
    pub fn commit(&mut self) {
        if !self.outgoing.is_empty() {
            self.log_writer.send(&mut self.outgoing, &mut self.unqueued);
        }
        self.undo.clear();
        self.undo_bytes.clear();
    }

    /// Changes the server's role between two transactions.
    pub fn change_role(&mut self, change: RoleChange) {
        self.log_writer.change_role(change, &mut self.unqueued);
    }

    /// Adds a command that concerns no data to the replication stream, if this is its primary.
    pub fn send_to_replicas(&mut self, words: &[&[u8]]) {
        if !self.is_journal_full() {
            self.log_writer.send_alone(words, &mut self.unqueued);
        }
    }

    /// Journals effects that are in the cold tier already, between two transactions.
    pub fn journal_spilled(&mut self, effects: &[u8]) {
        self.unqueued.extend_from_slice(effects);
    }

    pub fn note_bypass(&mut self, bypass: Bypass) {
        EffectRef::Bypass(bypass).append_to(&mut self.unqueued);
    }

    /// Hands the committed effects to the journal, and the stream's new bytes to its log.
    #[inline]
    pub fn queue_effects(&mut self, journal: &Journal, replication: &ReplicationLog) {
        debug_assert!(self.is_between_transactions(), "a frame holds only whole transactions");
        if !self.unqueued.is_empty() {
            // This time lies after every request that these effects stem from, and before any reply.
            if journal.is_archived() {
                EffectRef::Time(fine_clock()).append_to(&mut self.unqueued);
            }
            journal.append(&self.unqueued);
            self.unqueued_start = self.position();
            self.unqueued.clear();
            self.unqueued.shrink_to(BUFFER_KEPT_MAX);
            self.undo_bytes.shrink_to(BUFFER_KEPT_MAX);
            self.undo.shrink_to(BUFFER_KEPT_MAX / size_of::<Undo>());
        }
        replication.publish(&mut self.log_writer, self.unqueued_start);
    }

    /// Applies the effects of one journal record, which ends at `end`. The bytes of the replication
    /// stream among them go to `replication`, if there is one.
    pub fn replay<'a>(
        &mut self,
        cold: &ColdTier,
        replication: Option<&ReplicationLog>,
        effects: impl Iterator<Item = EffectRef<'a>>,
        end: Position,
    ) -> Result<(), Failure> {
        assert!(end >= self.unqueued_start, "records are replayed in order");
        for effect in effects {
            match effect {
                EffectRef::Put { row, value } => {
                    self.put(&RowKey::from_parts(&[row]), value.into(), OnDisk::Unknown);
                }
                EffectRef::Splice { row, inserted, offset, removed } => {
                    let row = RowKey::from_parts(&[row]);
                    self.recall(cold, &row, offset + removed)?;
                    self.splice(&row, offset..offset + removed, inserted);
                }
                EffectRef::Duplicate { row, source } => {
                    let value = self.recall(cold, &RowKey::from_parts(&[source]), 1)?;
                    self.put(&RowKey::from_parts(&[row]), value, OnDisk::Unknown);
                }
                EffectRef::Database(database) => self.set_database(database),
                EffectRef::Slots(stored) => self.set_slots(SlotTable::from_stored(stored)),
                EffectRef::SlotCounts(SlotCounts { slot, keys, expiring_keys }) => {
                    self.set_slot_counts(slot as u16, KeyCounts { keys, expiring_keys });
                }
                EffectRef::NextId(id) => self.skip_ids_below(id),
                EffectRef::Stream { bytes, db } => self.log_writer.replay(bytes, db),
                EffectRef::SpilledStream(spilled) => self.log_writer.push_spilled(spilled),
                EffectRef::Replication(stored) => self.log_writer.restore(stored),
                EffectRef::Time(_) | EffectRef::Bypass(_) => {}
            }
            self.commit();
            self.unqueued.clear();
        }
        self.unqueued_start = end;
        // A replayed effect is safe already, so no reply needs to wait for it.
        self.catalog.rebound_at = 0;
        match replication {
            Some(replication) => replication.rebuild(&mut self.log_writer, end),
            None => self.log_writer.discard_bytes(),
        }
        Ok(())
    }

    /// Brings a row that a replayed effect builds on into the hot tier. It must have `len_min` bytes.
    fn recall(&mut self, cold: &ColdTier, row: &RowKey, len_min: usize) -> Result<Value, Failure> {
        let value = match self.hot.get(row, CommandId::NONE) {
            Some((value, _)) => value,
            None => self.load(cold, row)?,
        };
        if value.len() < len_min {
            return Err(Failure::new("the journal does not continue the cold tier"));
        }
        Ok(value)
    }

    /// Makes new ids start at `id` or above, for recovery that finds ids given out before the
    /// crash.
    pub fn skip_ids_below(&mut self, id: Id) {
        self.catalog.next_id = self.catalog.next_id.max(id);
    }
}
