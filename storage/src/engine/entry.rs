//! An open key, which is the door through which all of its data is written.
//!
//! Key counts, the expiry index, the garbage list, key locks and the list of changes are all kept
//! here, so no type can forget them.

use std::ops::Range;

use thermocline_proto::slot::key_slot;

use crate::base::error::{Result, Stop};
use crate::base::header::Header;
use crate::base::kind::Kind;
use crate::base::row::{Id, Identity, Part, PendingWork, RowKey, Slice, Value, key_row_by_slot};
use crate::base::units::Millis;
use crate::engine::changes::Cause;
use crate::engine::external::Link;
use crate::engine::pattern::KeyPattern;
use crate::engine::session::Intent;
use crate::engine::txn::Txn;
use crate::engine::txn::scan::Pages;
use crate::engine::txn::view::View;
use crate::hot::OnDisk;

/// Opening a key removes about this many of its expired elements. The expirer removes the rest.
const EXPIRED_PER_OPEN: u64 = 2;

/// What the engine needs from a type whose elements have deadlines of their own.
#[derive(Clone, Copy)]
pub(crate) struct ExpiringElements {
    /// The elements that are stored, expired or not.
    pub len: fn(&Entry) -> u64,
    pub count_expired: fn(&mut View<'_>, &Entry) -> Result<u64>,
    /// Names every element in the latest event, before a key whose elements have all expired goes.
    pub name_all: fn(&mut Txn<'_>, &Entry) -> Result<()>,
    /// Removes about so many of the expired elements, and updates [`Entry::expired_elements`].
    pub remove_expired: fn(&mut Txn<'_>, &mut Entry, u64) -> Result<()>,
}

/// Finds a type's [`ExpiringElements`]. The engine may not import the types, so the store is given
/// this function when it opens.
pub(crate) type FindExpiringElements = fn(Kind) -> Option<ExpiringElements>;

/// An open key, present or not. It caches the key's row, so after a write through one `Entry`, any
/// other for the same key is stale and must be opened again.
#[derive(Clone, Debug)]
pub struct Entry {
    row: RowKey,
    db: u32,
    value: Value,
    header: Option<Header>,
    body_start: usize,
    is_recorded: bool,
    /// Where its write is in the list of changes.
    place: Option<usize>,
    /// How many elements have expired but are still stored. At least one other element is alive.
    pub(crate) expired_elements: u64,
}

impl View<'_> {
    /// Opens a key in the selected database. One whose deadline has passed is absent.
    #[inline]
    pub fn open(&mut self, name: &[u8]) -> Result<Entry> {
        self.open_in(self.db(), name)
    }

    #[inline]
    pub fn open_in(&mut self, db: u32, name: &[u8]) -> Result<Entry> {
        let row = self.key_row(db, name);
        self.open_row(db, row)
    }

    /// Opens a key that is only to be written, so that its absence is no keyspace miss.
    pub fn open_target(&mut self, name: &[u8]) -> Result<Entry> {
        self.open_target_in(self.db(), name)
    }

    pub fn open_target_in(&mut self, db: u32, name: &[u8]) -> Result<Entry> {
        let counted = self.count_lookups(false);
        let entry = self.open_in(db, name);
        self.count_lookups(counted);
        entry
    }

    /// Opens for reading the key that is named by `pattern`'s prefix, `middle` and its suffix. The
    /// pattern must have been passed to [`View::lock_matching`]. Unlike [`View::open`], this keeps
    /// nothing in memory for the key.
    ///
    /// `replaced` is a key as it was before the command began to write it, and is found as such.
    pub fn peek(
        &mut self,
        pattern: KeyPattern<'_>,
        middle: &[u8],
        replaced: Option<&Entry>,
    ) -> Result<Entry> {
        let row = self.key_row(self.db(), &[pattern.prefix, middle, pattern.suffix].concat());
        if let Some(entry) = replaced.filter(|entry| entry.row == row) {
            self.note_lookup(entry.db, entry)?;
            return Ok(entry.clone());
        }
        self.admit_slot(self.db(), &row)?;
        if !self.locks_keys() {
            self.admit(&row, Intent::Read)?;
        }
        self.read_entry(self.db(), row, false)
    }

    /// Has the keys loaded together, rather than one miss at a time.
    pub fn prefetch_keys<'k>(
        &mut self,
        names: impl ExactSizeIterator<Item = &'k [u8]>,
    ) -> Result<()> {
        if names.len() < 2 || !self.is_inline() {
            return Ok(());
        }
        self.expect_work(names.len() as u64)?;
        let (keyspace, seed) = (self.keyspace(self.db()), self.store.seed);
        let slots = self.slot_map(self.db()).cloned();
        let hash = |name: &&[u8]| {
            let keyspace = slots.as_ref().map_or(keyspace, |slots| slots.keyspace(key_slot(name)));
            Identity::of_key(keyspace, name).hash_word()
        };
        let keyspace_of = |slot| slots.as_ref().map_or(keyspace, |slots| slots.keyspace(slot));
        self.prefetch_hot(names, hash, |name| key_row_by_slot(seed, keyspace_of, name), false)
    }

    #[inline]
    pub(in crate::engine) fn key_row(&mut self, db: u32, name: &[u8]) -> RowKey {
        let keyspace = self.keyspace(db);
        let keyspace_of = |slot| self.slot_map(db).map_or(keyspace, |slots| slots.keyspace(slot));
        key_row_by_slot(self.store.seed, keyspace_of, name)
    }

    #[inline]
    pub(crate) fn open_row(&mut self, db: u32, row: RowKey) -> Result<Entry> {
        self.admit_slot(db, &row)?;
        self.admit(&row, Intent::Read)?;
        self.read_entry(db, row, true)
    }

    /// Reads a key, hiding whatever has expired. With `removes_expired`, that is also deleted if
    /// the key can be written.
    #[inline]
    fn read_entry(&mut self, db: u32, row: RowKey, removes_expired: bool) -> Result<Entry> {
        let value = self.get(&row)?;
        self.entry_of(db, row, value, removes_expired)
    }

    /// Like [`View::read_entry`], for a row that has been read already.
    #[inline]
    pub(crate) fn entry_of(
        &mut self,
        db: u32,
        row: RowKey,
        value: Option<Value>,
        removes_expired: bool,
    ) -> Result<Entry> {
        let mut entry = Entry::absent(db, row);
        if let Some(value) = value {
            let (header, body_start) = Header::read(&value);
            (entry.value, entry.header, entry.body_start) = (value, Some(header), body_start);
            if header.due().is_some_and(|due| due < self.expiry_time()) {
                let removes_expired = removes_expired && !self.spares_expired();
                if removes_expired {
                    self.stop_sharing()?;
                }
                if removes_expired && header.is_expired(self.now()) && !self.is_detached() {
                    // Wait for any long command on the key: it may have begun before the deadline,
                    // and may yet remove the deadline.
                    self.admit(&entry.row, Intent::Write)?;
                }
                let may_write = removes_expired && self.can_write(&entry.row);
                entry.expire(Txn::for_expiry(self), may_write)?;
                if removes_expired
                    && !entry.exists()
                    && self.is_propagating()
                    && !self.is_detached()
                {
                    // Wait until the expired hash can be deleted, since replicas must get that
                    // deletion before a command that found the hash absent.
                    self.admit(&entry.row, Intent::Write)?;
                }
            }
        }
        self.note_lookup(db, &entry)?;
        self.note_use(&entry, false);
        Ok(entry)
    }
}

/// Copies the rows under `id`, with their external elements, to the new collection `to`. It needs
/// to know no type, and reads the disk in order. But it always reads the disk.
pub(crate) fn copy_by_scanning(txn: &mut Txn<'_>, id: Id, to: Id) -> Result<()> {
    let (source, copy) = (RowKey::collection(id), RowKey::collection(to));
    let mut pages = Pages::under(&source);
    while let Some(rows) = pages.next(txn)? {
        for (row, mut value) in rows {
            if let Some(link) = Link::parse(&row, &value) {
                value = link.copy(txn)?.value();
            }
            txn.put(&copy.join(&[&row[source.len()..]]), value, OnDisk::No)?;
        }
    }
    Ok(())
}

impl Entry {
    #[inline]
    fn absent(db: u32, row: RowKey) -> Self {
        Self {
            row,
            db,
            value: Value::ABSENT,
            header: None,
            body_start: 0,
            is_recorded: false,
            place: None,
            expired_elements: 0,
        }
    }

    /// The key whose row holds `value`, whatever its deadlines.
    pub(crate) fn stored(db: u32, row: RowKey, value: Value) -> Self {
        let (header, body_start) = Header::read(&value);
        Self { value, header: Some(header), body_start, ..Self::absent(db, row) }
    }

    pub fn name(&self) -> &[u8] {
        self.row.key_name()
    }

    pub fn exists(&self) -> bool {
        self.header.is_some()
    }

    pub fn kind(&self) -> Option<Kind> {
        self.header.map(|header| header.kind)
    }

    pub fn deadline(&self) -> Option<Millis> {
        self.header?.deadline
    }

    /// No element expires before this time. It is only a lower bound: none need expire exactly
    /// then.
    #[inline]
    pub fn element_deadline(&self) -> Option<Millis> {
        self.header?.element_deadline
    }

    /// Whether the value has rows of its own, rather than being packed in the key's.
    #[inline]
    pub fn is_sub_keyed(&self) -> bool {
        self.id().is_some()
    }

    /// Tells whether the key existed.
    pub fn delete(&mut self, txn: &mut Txn<'_>) -> Result<bool> {
        if !self.exists() {
            return Ok(false);
        }
        self.discard_parts(txn)?;
        self.write(txn, None, &[])?;
        Ok(true)
    }

    /// Sets or removes the deadline of a key that exists.
    pub fn set_deadline(&mut self, txn: &mut Txn<'_>, deadline: Option<Millis>) -> Result<()> {
        self.edit_header(txn, |header| header.deadline = deadline)
    }

    /// Moves the value and its deadline to another key, replacing that. Takes constant time.
    pub fn move_to(mut self, txn: &mut Txn<'_>, target: &mut Self) -> Result<()> {
        let (header, body) = (self.header, self.body_slice());
        self.write(txn, None, &[])?;
        target.discard_parts(txn)?;
        target.write(txn, header, &body)
    }

    /// Copies the value and its deadline to another key, replacing that. `copy_parts` copies the rows
    /// under the value's id, if it has one, to a new id.
    pub(crate) fn copy_to(
        &self,
        txn: &mut Txn<'_>,
        target: &mut Self,
        copy_parts: impl FnOnce(&mut Txn<'_>, Id, Id) -> Result<()>,
    ) -> Result<()> {
        let mut header = self.header;
        if let Some(Header { id: Some(id), .. }) = &mut header {
            let original = std::mem::replace(id, txn.allocate_id());
            copy_parts(txn, original, *id)?;
        }
        target.discard_parts(txn)?;
        target.write(txn, header, self.body())
    }

    /// The bytes of the key's own row.
    pub(crate) fn row_size(&self) -> u64 {
        (self.row.len() + self.value.len()) as u64
    }

    /// Deals with a key that is due: it has expired, or some of its elements may have.
    #[cold]
    fn expire(&mut self, txn: &mut Txn<'_>, may_write: bool) -> Result<()> {
        let cause = if self.header.is_some_and(|header| header.is_expired(txn.now())) {
            Cause::Expired
        } else {
            let elements = self.expiring_elements(txn)?;
            self.expired_elements = (elements.count_expired)(txn, self)?;
            if self.expired_elements < (elements.len)(self) {
                return if may_write { self.remove_expired(txn, EXPIRED_PER_OPEN) } else { Ok(()) };
            }
            Cause::FieldsExpired { were_last: true }
        };
        if may_write {
            match cause {
                Cause::Expired => txn.expired().keys += 1,
                _ => txn.expired().fields += self.expired_elements,
            }
            txn.events().record(cause, self.db, self.name());
            if cause != Cause::Expired && txn.options().notes_fields {
                (self.expiring_elements(txn)?.name_all)(txn, self)?;
            }
            self.propagate(txn, b"DEL", None);
            self.unrecorded(|entry| entry.delete(txn).map(drop))
        } else {
            *self = Self::absent(self.db, self.row.clone());
            Ok(())
        }
    }

    /// Removes about `most` of the expired elements. The key must be writable.
    pub(crate) fn remove_expired(&mut self, txn: &mut Txn<'_>, most: u64) -> Result<()> {
        if self.expired_elements > 0 {
            txn.events().record(Cause::FieldsExpired { were_last: false }, self.db, self.name());
        }
        let before = self.expired_elements;
        let remove = self.expiring_elements(txn)?.remove_expired;
        self.unrecorded(|entry| remove(txn, entry, most))?;
        txn.expired().fields += before - self.expired_elements;
        Ok(())
    }

    fn expiring_elements(&self, view: &View<'_>) -> Result<ExpiringElements> {
        let elements = self.kind().and_then(view.store.expiring_elements);
        elements.ok_or_else(|| Stop::inconsistent("a key of this type has no expiring elements"))
    }

    /// Sends replicas a removal of expired data, which repeating the running command would not
    /// cause.
    pub(crate) fn propagate(&self, txn: &mut Txn<'_>, command: &[u8], element: Option<&[u8]>) {
        match element {
            Some(element) => txn.replication().send_in(self.db, &[command, self.name(), element]),
            None => txn.replication().send_in(self.db, &[command, self.name()]),
        }
    }

    /// Makes writes that are not to be listed as [`Cause::Written`].
    pub(crate) fn unrecorded(&mut self, write: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let was_recorded = std::mem::replace(&mut self.is_recorded, true);
        write(self).map(|()| self.is_recorded = was_recorded)
    }

    /// Returns the entry if its key is absent or of `kind`, and otherwise fails with `WrongType`.
    #[inline]
    pub(crate) fn expect(self, kind: Kind) -> Result<Self> {
        if self.kind().is_none_or(|own| own == kind) { Ok(self) } else { Err(Stop::WrongType) }
    }

    pub(crate) fn row(&self) -> &RowKey {
        &self.row
    }

    pub(crate) fn header(&self) -> Option<Header> {
        self.header
    }

    #[inline]
    pub(crate) fn id(&self) -> Option<Id> {
        self.header?.id
    }

    /// Empty if the key is absent.
    #[inline]
    pub(crate) fn body(&self) -> &[u8] {
        &self.value[self.body_start..]
    }

    #[inline]
    pub(crate) fn body_slice(&self) -> Slice {
        Slice::new(self.value.clone(), self.body_start..self.value.len())
    }

    /// Gives the key a new value, whatever it held.
    #[inline]
    pub(crate) fn replace(&mut self, txn: &mut Txn<'_>, header: Header, body: &[u8]) -> Result<()> {
        self.discard_parts(txn)?;
        self.write(txn, Some(header), body)
    }

    /// Replaces part of the body of a key that exists.
    #[inline]
    pub(crate) fn splice(
        &mut self,
        txn: &mut Txn<'_>,
        range: Range<usize>,
        inserted: &[u8],
    ) -> Result<()> {
        assert!(self.exists(), "only a key that exists has a body");
        self.splice_row(txn, self.body_start + range.start..self.body_start + range.end, inserted)
    }

    /// Lets the value have rows of its own, unless it can already.
    pub(crate) fn ensure_id(&mut self, txn: &mut Txn<'_>) -> Result<()> {
        if self.is_sub_keyed() {
            return Ok(());
        }
        let id = txn.allocate_id();
        self.edit_header(txn, |header| header.id = Some(id))
    }

    pub(crate) fn edit_header(
        &mut self,
        txn: &mut Txn<'_>,
        edit: impl FnOnce(&mut Header),
    ) -> Result<()> {
        let Some(mut header) = self.header else { return Ok(()) };
        edit(&mut header);
        let bytes = header.bytes();
        self.splice_row(txn, 0..self.body_start, &bytes)?;
        self.body_start = bytes.len();
        self.account(txn, Some(header))
    }

    /// The key of one of the value's own rows.
    #[inline(always)]
    pub(crate) fn part_row(&self, part: Part, first: &[u8], second: &[u8]) -> RowKey {
        part.row(self.own_id(), first, second)
    }

    /// The id of a value that has rows of its own.
    #[inline(always)]
    pub(crate) fn own_id(&self) -> Id {
        self.id().expect("only a value with an id has rows of its own")
    }

    /// Writes one of the value's own rows; an empty `value` deletes it.
    #[inline]
    pub(crate) fn put_part(&mut self, txn: &mut Txn<'_>, row: &RowKey, value: Value) -> Result<()> {
        self.record(txn)?;
        txn.put(row, value, OnDisk::Unknown)
    }

    /// Like [`Entry::put_part`], for a row that is known not to exist.
    pub(crate) fn create_part(
        &mut self,
        txn: &mut Txn<'_>,
        row: &RowKey,
        value: Value,
    ) -> Result<()> {
        self.record(txn)?;
        txn.put(row, value, OnDisk::No)
    }

    #[inline]
    pub(crate) fn splice_part(
        &mut self,
        txn: &mut Txn<'_>,
        row: &RowKey,
        range: Range<usize>,
        inserted: &[u8],
    ) -> Result<Value> {
        self.record(txn)?;
        txn.splice(row, range, inserted)
    }

    /// Hides the following writes through this entry from clients that watch the key.
    #[inline]
    pub(crate) fn keep_quiet(&mut self, txn: &mut Txn<'_>) -> Result<()> {
        self.begin_writing(txn, true)
    }

    /// Checks the key's locks and lists it among the changes, once. Every write must call this
    /// first.
    #[inline]
    pub(crate) fn record(&mut self, txn: &mut Txn<'_>) -> Result<()> {
        self.begin_writing(txn, false)
    }

    #[inline]
    fn begin_writing(&mut self, txn: &mut Txn<'_>, is_quiet: bool) -> Result<()> {
        if !self.is_recorded {
            txn.admit(&self.row, Intent::Write)?;
            txn.note_use(self, true);
            self.place = txn.events().record_write(self.db, self, is_quiet);
            self.is_recorded = true;
        }
        Ok(())
    }

    #[inline]
    fn splice_row(
        &mut self,
        txn: &mut Txn<'_>,
        range: Range<usize>,
        inserted: &[u8],
    ) -> Result<()> {
        self.record(txn)?;
        // Letting go of the old value lets the row change in place.
        self.value = Value::ABSENT;
        self.value = txn.splice(&self.row, range, inserted)?;
        Ok(())
    }

    #[inline]
    fn write(&mut self, txn: &mut Txn<'_>, header: Option<Header>, body: &[u8]) -> Result<()> {
        assert!(header.is_some() || body.is_empty(), "a body needs a header");
        self.record(txn)?;
        let bytes = header.map(Header::bytes).unwrap_or_default();
        (self.value, self.body_start) = (Value::from_parts(&[&bytes, body]), bytes.len());
        self.expired_elements = 0;
        txn.put(&self.row, self.value.clone(), OnDisk::Unknown)?;
        self.account(txn, header)
    }

    /// Leaves the value's own rows to the sweeper.
    #[inline]
    fn discard_parts(&self, txn: &mut Txn<'_>) -> Result<()> {
        let Some(id) = self.id() else { return Ok(()) };
        txn.put(&PendingWork::DeadCollection.row(id), Value::MARK, OnDisk::No)
    }

    /// Brings the counts, the expiry index and the list of changes in line with a new header.
    #[inline]
    fn account(&mut self, txn: &mut Txn<'_>, new: Option<Header>) -> Result<()> {
        let old = std::mem::replace(&mut self.header, new);
        if let Some(place) = self.place {
            txn.events().set_outcome(place, self.kind());
        }
        let counts = |header: Option<Header>| {
            let is_expiring = header.is_some_and(|header| header.deadline.is_some());
            (i64::from(header.is_some()), i64::from(is_expiring))
        };
        let (before, after) = (counts(old), counts(new));
        if before != after {
            txn.count(self.db, &self.row, after.0 - before.0, after.1 - before.1);
        }
        let (old_due, new_due) = (old.and_then(Header::due), new.and_then(Header::due));
        if old_due != new_due {
            match old_due {
                Some(due) => txn.delete(&RowKey::expiry(due, &self.row))?,
                None => txn.note_new_deadline(),
            }
            if let Some(due) = new_due {
                txn.put(&RowKey::expiry(due, &self.row), Value::MARK, OnDisk::No)?;
            }
        }
        Ok(())
    }
}
