//! Rows that equal what the cold tier holds, absent ones included, packed into segments.
//!
//! A row starts *on probation*. When its segment is the oldest, the row is dropped unless a second
//! command has used it. So reading much cold data once leaves the working set alone. A row that was
//! reused is compressed and moves to the *protected* queue, where it stays as long as it is used
//! once in every round. Until that queue has filled the tier, one use is enough to get there.
//!
//! Nothing is held compressed while the tier has memory to spare. Once it is full, a row from the
//! disk keeps the form that it had there.
//!
//! A hit only updates the row's [`Mark`], so it needs no exclusive access.

mod curve;
mod doorkeeper;
mod index;
mod listing;
mod segment;
mod segments;
mod shrinking;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

pub(crate) use self::curve::Curve;
pub(super) use self::curve::Source;
pub use self::curve::{CURVE_FACTORS, PerFactor};
use self::doorkeeper::Doorkeeper;
use self::index::{Found, Index, Place};
pub(crate) use self::listing::{Heat, Listed};
use self::segment::{Queue, Segment, Stored, is_large};
use self::segments::Segments;
pub(super) use self::shrinking::PROBATION_BYTES_MIN;
use self::shrinking::Victim;
use crate::base::row::{Identity, RowKey, Value};
use crate::base::units::MB;
use crate::compression::{Compressor, Dictionaries, is_compressed};
use crate::hot::coverage::Coverage;
use crate::hot::mark::{CommandId, Mark};

/// A full tier soon drops or moves a row on probation, so it does not copy a longer one there.
const COPIED_LEN_MAX: usize = 512;

/// Bounds the burst of compressing that earlier loads may pay for.
const LOADED_BYTES_MAX: usize = 32 * MB;

/// About what a row takes, with its slot in the index, if its value is held in `stored_len` bytes.
pub(crate) fn row_weight(identity: Identity<'_>, stored_len: usize) -> usize {
    const OVERHEAD: usize = 14;
    // The allocator rounds up the size of a value that lies beside its segment.
    let rounding = if is_large(stored_len) { stored_len / 8 } else { 0 };
    OVERHEAD + identity.tail.len() + stored_len + rounding
}

pub(super) struct CleanRows {
    index: Index,
    segments: Segments,
    /// The segment that is being emptied.
    victim: Option<Victim>,
    /// Until the tier has been full, no row has been dropped, so the doorkeeper need not be asked.
    has_been_full: bool,
    /// Whether a row that becomes protected takes the place of another.
    is_protected_full: bool,
    doorkeeper: Doorkeeper,
    dictionaries: Arc<Dictionaries>,
    compressor: Compressor,
    /// The bytes that have come from the disk into the full tier, less what compressing long rows has
    /// used up.
    loaded_bytes: usize,
    pub curve: Curve,
    pub coverage: Coverage,
}

/// A row that is held.
pub(super) struct Held<'a> {
    rows: &'a CleanRows,
    key: &'a RowKey,
    found: Found,
    segment: &'a Segment,
    value: Stored,
}

impl Held<'_> {
    /// The value as it is held. It is empty for an absent row.
    pub fn stored(&self) -> &[u8] {
        self.segment.stored(&self.value)
    }

    pub fn stored_len(&self) -> usize {
        self.stored().len()
    }

    /// The mark to give the row if a write puts it back on probation. A protected row counts as
    /// reused.
    pub fn standing(&self) -> Mark {
        if self.segment.queue == Queue::Protected { Mark::REUSED } else { self.found.mark() }
    }

    #[inline]
    pub fn note_use(&self, user: CommandId) {
        let old = self.found.mark();
        let new = old.after_use(user);
        if new != old {
            self.rows.index.set_mark(self.found, new);
            if old == Mark::UNUSED && self.segment.queue == Queue::Protected {
                self.segment.used_rows.fetch_add(1, Relaxed);
            }
        }
    }

    /// `None` if the row came damaged from the disk. Whoever reads it there again gets the error.
    #[inline]
    pub fn value(self) -> Option<Value> {
        let table = self.key.table();
        let stored = self.segment.stored(&self.value);
        if !is_compressed(table, stored) {
            return Some(self.segment.lend(self.value));
        }
        self.rows.dictionaries.plain(table, stored).ok()
    }
}

impl CleanRows {
    pub fn new(dictionaries: Arc<Dictionaries>) -> Self {
        Self {
            index: Index::default(),
            segments: Segments::default(),
            victim: None,
            has_been_full: false,
            is_protected_full: false,
            doorkeeper: Doorkeeper::default(),
            compressor: Compressor::new(dictionaries.clone()),
            dictionaries,
            loaded_bytes: 0,
            curve: Curve::new(),
            coverage: Coverage::default(),
        }
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.segments.bytes() + self.index.bytes() + self.doorkeeper.bytes()
    }

    #[cfg(test)]
    pub fn len(&self) -> usize {
        self.index.len()
    }

    #[inline]
    pub fn find<'a>(&'a self, key: &'a RowKey) -> Option<Held<'a>> {
        let identity = key.identity();
        let (found, (segment, value)) = self.index.find(key.hash_word(), |place| {
            let segment = self.segments.get(place.segment);
            let record = segment.record(place.offset);
            (record.identity == identity).then_some((segment, record.value))
        })?;
        Some(Held { rows: self, key, found, segment, value })
    }

    /// Reads the index slot where a lookup starts, to bring it into the processor's cache.
    #[inline]
    pub fn touch(&self, hash: u64) -> u64 {
        self.index.touch(hash)
    }

    /// Like [`CleanRows::touch`], for all that [`CleanRows::admit`] will look up.
    #[inline]
    pub fn touch_for_admitting(&self, key: &RowKey) -> u64 {
        self.touch(key.hash_word()) ^ self.doorkeeper.touch(key.hash_word())
    }

    /// Reads the start of what is nearly always the record of the key with `hash`.
    #[inline]
    pub fn touch_record(&self, hash: u64) -> u64 {
        let first_byte =
            |place: Place| Some(self.segments.get(place.segment).bytes()[place.offset].into());
        self.index.find(hash, first_byte).map_or(0, |(_, byte)| byte)
    }

    /// Finds a value by its key's hash alone. It may be compressed, and rarely it is another row's.
    #[inline]
    pub fn guess(&self, hash: u64) -> Option<&[u8]> {
        let (_, place) = self.index.find(hash, Some)?;
        let segment = self.segments.get(place.segment);
        Some(segment.stored(&segment.record(place.offset).value))
    }

    /// Adds a row as the disk has stored it. It must not be held already.
    pub fn admit(&mut self, key: &RowKey, stored: &Value) {
        if self.has_been_full {
            self.loaded_bytes = (self.loaded_bytes + stored.len()).min(LOADED_BYTES_MAX);
            let has_returned =
                self.doorkeeper.has_seen(key.hash_word(), stored.len(), self.segments.bytes());
            self.insert(key, stored, if has_returned { Mark::REUSED } else { Mark::UNUSED });
        } else if let Ok(plain) = self.dictionaries.plain_value(key.table(), stored.clone()) {
            self.insert(key, &plain, Mark::UNUSED);
        }
    }

    fn insert(&mut self, key: &RowKey, value: &Value, mark: Mark) {
        debug_assert!(self.find(key).is_none());
        let place = self.put(Queue::Probation, key, value);
        self.index.insert(key.hash_word(), mark, place);
    }

    fn put(&mut self, queue: Queue, key: &RowKey, value: &Value) -> Place {
        let is_soon_gone =
            queue == Queue::Probation && self.has_been_full && self.is_protected_full;
        if is_large(value.len()) || (is_soon_gone && value.len() > COPIED_LEN_MAX) {
            self.segments.append_beside(queue, key.identity(), value)
        } else {
            self.segments.append(queue, key.identity(), value)
        }
    }

    /// Gives the curve the bytes that clean rows would have at each of its sizes, and the store's
    /// count of lookups.
    pub fn update_curve(&mut self, limits: PerFactor<usize>, lookups: u64) {
        // A nearly empty tier's share of garbage says little about a full one's.
        let bytes = self.bytes().max(limits[0]).max(1) as f64;
        let wasted = (self.segments.garbage() + self.doorkeeper.bytes()) as f64 / bytes;
        let rooms = limits.map(|limit| (limit as f64 * (1.0 - wasted.min(1.0 / 3.0))) as usize);
        let compressor = self.dictionaries.latest_number().map(|_| &mut self.compressor);
        self.curve.update(rooms, lookups, compressor);
    }

    /// Takes the value that a checkpoint has written, in place of any older one.
    pub fn replace(&mut self, key: &RowKey, value: &Value, mark: Mark) {
        self.curve.note_stored(key.hash_word(), (key.identity(), value), mark);
        let held = self.find(key).map(|held| (held.found, held.value));
        // Few deleted keys are asked for again, so their absence is cached only if they were
        // reused.
        let is_worth_holding =
            !value.is_empty() || (mark == Mark::REUSED && !self.coverage.includes(key.identity()));
        let Some((found, old)) = held else {
            if is_worth_holding {
                self.insert(key, value, mark);
            }
            return;
        };
        let old_place = found.place();
        if self.segments.change(old_place.segment, |segment| segment.overwrite(&old, value)) {
            return self.index.update(found, mark, old_place);
        }
        self.segments.retire(old_place);
        if is_worth_holding {
            let place = self.put(Queue::Probation, key, value);
            self.index.update(found, mark, place);
        } else {
            self.index.remove(found);
        }
    }
}
