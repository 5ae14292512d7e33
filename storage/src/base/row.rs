//! Rows: the unit that is cached, journaled and stored. Every data type is built from them.
//!
//! A row key is a table byte, then its key in that table's column family. Numbers are big-endian,
//! and ids and positions take six bytes.
//!
//! ```text
//! Keys      keyspace | slot and hash of name | name
//! Elements  collection id | part | ...
//! Expiry    deadline (8) | keyspace | name
//! Pending   kind of work | id, or a row key, or a prefix of some
//! Uses      keyspace | slot and hash of name
//! ```
//!
//! Row keys sort as they do on disk, where [`disk_key`] abbreviates the long ones.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::hash::{BuildHasher, BuildHasherDefault, Hash, Hasher};
use std::ops::{Deref, Range};
use std::sync::LazyLock;

use smallvec::SmallVec;
use thermocline_proto::slot::{SLOT_COUNT, key_slot};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::base::disk_key;
use crate::base::units::Millis;
pub use crate::base::value::Slice;
pub(crate) use crate::base::value::Value;

/// Names a keyspace or a large collection. Never used twice.
pub(crate) type Id = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Table {
    Keys,
    Elements,
    Expiry,
    PendingWork,
    /// Written by checkpoints alone, never by a transaction.
    Uses,
}

impl Table {
    pub const ALL: [Self; 5] =
        [Self::Keys, Self::Elements, Self::Expiry, Self::PendingWork, Self::Uses];

    /// Whether the hot tier keeps this table's clean rows. The other tables are only ever scanned,
    /// so caching their rows would gain nothing.
    pub fn is_cached(self) -> bool {
        matches!(self, Self::Keys | Self::Elements)
    }

    pub fn prefix(self) -> RowKey {
        RowKey::from_parts(&[&[self as u8]])
    }
}

/// Background work that must survive a crash.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PendingWork {
    DeadCollection,
    DeadKeyspace,
    /// A collection that a long command is writing to the cold tier; dead if found at start-up.
    Construction,
    /// A bulk removal that is partly done.
    Removal,
    /// A range that is deleted, but still takes space. It is named by its prefix.
    Compaction,
    /// A block of ids that a staged load is filling; dead if found at start-up.
    Staging,
    /// The spilled rows of a transaction that has committed, which are being copied to their places.
    Commit,
    /// Slots that have left a keyspace. See [`Stretch::work_row`].
    DeadSlots,
}

impl PendingWork {
    pub fn prefix(self) -> RowKey {
        RowKey::from_parts(&[&[Table::PendingWork as u8, self as u8]])
    }

    pub fn row(self, id: Id) -> RowKey {
        self.prefix().join(&[&u48(id)])
    }

    /// What follows the prefix in `row`, if that is a row of this kind of work.
    #[inline]
    pub fn subject(self, row: &RowKey) -> Option<&[u8]> {
        row.strip_prefix(&[Table::PendingWork as u8, self as u8])
    }
}

/// The byte after a collection's id, which keeps the rows of its structures apart.
#[derive(Clone, Copy)]
pub(crate) enum Part {
    /// One row for each hash field or sorted-set member.
    SubKey,
    /// A node of a ranked index.
    Node,
    /// A stretch of a long string, or of an external element.
    Chunk,
    /// Leads to an external element.
    Link,
}

impl Part {
    #[inline(always)]
    pub fn row(self, id: Id, first: &[u8], second: &[u8]) -> RowKey {
        RowKey::from_parts(&[&[Table::Elements as u8], &u48(id), &[self as u8], first, second])
    }

    /// Like [`Part::row`] with only a number, but put together in one word. Reading a word that was
    /// written in smaller pieces stalls the processor.
    #[inline(always)]
    pub fn numbered_row(self, id: Id, number: u64) -> RowKey {
        let head = (Table::Elements as u64) << 56 | id << 8 | self as u64;
        let word = (u128::from(head) << 64 | u128::from(number << 16)).to_be_bytes();
        let len = 2 + 2 * U48_LEN;
        let identity = Identity {
            head: id << Identity::TABLE_BITS | Table::Elements as u64,
            tail: &word[1 + U48_LEN..len],
        };
        let mut inline = [0; 40];
        inline[..word.len()].copy_from_slice(&word);
        let row =
            RowKey { hash: identity.hash_word(), bytes: SmallVec::from_buf_and_len(inline, len) };
        debug_assert_eq!(row, self.row(id, &[], &u48(number)));
        row
    }
}

/// Keys sort by cluster slot (14 bits) and then by this many bits of hash: their `SCAN` position.
pub(crate) const HASH_BITS: u32 = 34;

#[inline]
pub(crate) fn key_row(seed: u64, keyspace: Id, name: &[u8]) -> RowKey {
    key_row_by_slot(seed, |_| keyspace, name)
}

/// Like [`key_row`], where the keyspace depends on the key's slot.
#[inline(always)]
pub(crate) fn key_row_by_slot(seed: u64, keyspace: impl FnOnce(u16) -> Id, name: &[u8]) -> RowKey {
    let slot = key_slot(name);
    let position = u64::from(slot) << HASH_BITS | xxh3_64_with_seed(name, seed) >> (64 - HASH_BITS);
    RowKey::from_parts(&[&[Table::Keys as u8], &u48(keyspace(slot)), &u48(position), name])
}

/// Consecutive slots of one keyspace, whose keys' rows follow each other on disk.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Stretch {
    pub keyspace: Id,
    pub slots: Range<u16>,
}

impl Stretch {
    pub fn whole(keyspace: Id) -> Self {
        Self { keyspace, slots: 0..SLOT_COUNT }
    }

    pub fn prefix(&self) -> RowKey {
        RowKey::keyspace(self.keyspace)
    }

    pub fn positions(&self) -> Range<u64> {
        u64::from(self.slots.start) << HASH_BITS..u64::from(self.slots.end) << HASH_BITS
    }

    /// Where the keys from `position` on begin.
    pub fn row_at(&self, position: u64) -> RowKey {
        if position > U48_MAX {
            return RowKey::keyspace(self.keyspace + 1);
        }
        self.prefix().join(&[&u48(position)])
    }

    pub fn rows(&self) -> Range<RowKey> {
        self.row_at(self.positions().start)..self.row_at(self.positions().end)
    }

    /// The row of pending work that makes the stretch garbage: its keyspace, its first slot (2) and
    /// the slot after its last (2).
    pub fn work_row(&self) -> RowKey {
        let [start, end] = [self.slots.start, self.slots.end].map(u16::to_be_bytes);
        PendingWork::DeadSlots.row(self.keyspace).join(&[&start, &end])
    }

    /// The inverse of [`Stretch::work_row`].
    pub fn from_work_row(row: &RowKey) -> Option<Self> {
        let (keyspace, slots) = row.get(2..)?.split_at_checked(U48_LEN)?;
        let ([start, end], []) = slots.as_chunks() else { return None };
        let slots = u16::from_be_bytes(*start)..u16::from_be_bytes(*end);
        (!slots.is_empty() && slots.end <= SLOT_COUNT)
            .then(|| Self { keyspace: read_u48(keyspace), slots })
    }
}

/// The row of the key that a row of the expiry index lists.
pub(crate) fn expiring_key(seed: u64, index_row: &RowKey) -> RowKey {
    debug_assert_eq!(index_row.table(), Table::Expiry);
    let (keyspace, name) = index_row.in_table()[size_of::<Millis>()..].split_at(U48_LEN);
    key_row(seed, read_u48(keyspace), name)
}

pub(crate) const U48_LEN: usize = 6;
pub(crate) const U48_MAX: u64 = (1 << 48) - 1;

#[inline]
pub(crate) const fn u48(number: u64) -> [u8; U48_LEN] {
    let [_, _, rest @ ..] = number.to_be_bytes();
    rest
}

#[inline]
pub(crate) fn read_u48(bytes: &[u8]) -> u64 {
    let mut padded = [0; 8];
    padded[2..].copy_from_slice(&bytes[..U48_LEN]);
    u64::from_be_bytes(padded)
}

#[inline]
pub(crate) fn read_u64(bytes: &[u8]) -> u64 {
    let mut word = [0; 8];
    word.copy_from_slice(&bytes[..8]);
    u64::from_be_bytes(word)
}

/// What tells a row from every other, in fewer bytes than its key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Identity<'a> {
    /// The id of the row's keyspace or collection, with the table's number in the low bits.
    pub head: u64,
    /// The rest of the key. A key's position is left out, since it follows from the name.
    pub tail: &'a [u8],
}

impl<'a> Identity<'a> {
    const TABLE_BITS: u32 = 3;

    /// The identity of a row key. `key` may also be a mere prefix, whose identity need not be
    /// unique.
    #[inline(always)]
    fn of(key: &'a [u8]) -> Self {
        let Some(([table, owner @ ..], rest)) = key.split_first_chunk::<{ 1 + U48_LEN }>() else {
            return Self { head: 0, tail: key };
        };
        let is_key = *table == Table::Keys as u8;
        let tail = if is_key { rest.get(U48_LEN..).unwrap_or(rest) } else { rest };
        Self { head: read_u48(owner) << Self::TABLE_BITS | u64::from(*table), tail }
    }

    /// That of a key's row, without the work of finding its position.
    #[inline]
    pub fn of_key(keyspace: Id, name: &'a [u8]) -> Self {
        Self { head: keyspace << Self::TABLE_BITS | Table::Keys as u64, tail: name }
    }

    pub fn table(self) -> Table {
        Table::ALL[self.head as usize % (1 << Self::TABLE_BITS)]
    }

    /// The keyspace of a key, or the collection of an element.
    #[inline]
    pub fn owner(self) -> Id {
        self.head >> Self::TABLE_BITS
    }

    #[inline(always)]
    pub fn hash_word(self) -> u64 {
        let mut hasher = HASHER.build_hasher();
        hasher.write_u64(self.head);
        hasher.write(self.tail);
        hasher.finish()
    }
}

/// A row's key with its precomputed hash, since one lookup may search three in-memory tables.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct RowKey {
    hash: u64,
    bytes: SmallVec<[u8; 40]>,
}

pub(crate) type RowHasher = BuildHasherDefault<CarriedHash>;

static HASHER: LazyLock<foldhash::quality::RandomState> = LazyLock::new(Default::default);

impl RowKey {
    /// The first byte must be a [`Table`].
    #[inline(always)]
    pub fn from_parts(parts: &[&[u8]]) -> Self {
        Self::build(&[], parts)
    }

    #[inline]
    pub fn join(&self, parts: &[&[u8]]) -> Self {
        Self::build(&self.bytes, parts)
    }

    /// Inlined, so that parts of a fixed size are copied without a call.
    #[inline(always)]
    fn build(head: &[u8], parts: &[&[u8]]) -> Self {
        let len = head.len() + parts.iter().map(|part| part.len()).sum::<usize>();
        let inline = [0; 40];
        let mut bytes = if len <= inline.len() {
            SmallVec::from_buf_and_len(inline, len)
        } else {
            SmallVec::from_elem(0, len)
        };
        concatenate(&mut bytes, head, parts);
        Self { hash: Identity::of(&bytes).hash_word(), bytes }
    }

    /// The prefix of every key in a keyspace.
    pub fn keyspace(keyspace: Id) -> Self {
        Self::from_parts(&[&[Table::Keys as u8], &u48(keyspace)])
    }

    /// The prefix of every row of a collection.
    pub fn collection(id: Id) -> Self {
        Self::from_parts(&[&[Table::Elements as u8], &u48(id)])
    }

    /// The row that makes the expirer look at `key` at `due`.
    pub fn expiry(due: Millis, key: &Self) -> Self {
        let table = [Table::Expiry as u8];
        Self::from_parts(&[&table, &due.to_be_bytes(), &u48(key.owner()), key.key_name()])
    }

    #[inline]
    pub fn table(&self) -> Table {
        Table::ALL[usize::from(self.bytes[0])]
    }

    /// The key without its table.
    #[inline]
    pub fn in_table(&self) -> &[u8] {
        &self.bytes[1..]
    }

    /// The key as its column family stores it. The row's value then needs [`disk_key::join_value`].
    #[inline]
    pub fn disk_key(&self) -> Cow<'_, [u8]> {
        disk_key::stored(self.in_table())
    }

    /// The inverse of [`RowKey::disk_key`], given the key's [`disk_key::rest`].
    #[inline]
    pub fn from_disk(table: Table, stored: &[u8], rest: &[u8]) -> Self {
        Self::build(&[table as u8], &disk_key::parts(stored, rest))
    }

    /// The keyspace of a key, or the collection of an element.
    pub fn owner(&self) -> Id {
        read_u48(self.in_table())
    }

    /// What follows the [`Part`] in a row of a collection.
    #[inline]
    pub fn in_part(&self) -> &[u8] {
        &self.bytes[2 + U48_LEN..]
    }

    /// The same row of another collection.
    #[inline]
    pub fn moved_to(&self, id: Id) -> Self {
        debug_assert_eq!(self.table(), Table::Elements);
        Self::from_parts(&[&[Table::Elements as u8], &u48(id), &self.bytes[1 + U48_LEN..]])
    }

    /// The name in a row of [`Table::Keys`].
    pub fn key_name(&self) -> &[u8] {
        debug_assert_eq!(self.table(), Table::Keys);
        &self.bytes[1 + 2 * U48_LEN..]
    }

    /// The position in a row of [`Table::Keys`].
    #[inline]
    pub fn position(&self) -> u64 {
        debug_assert_eq!(self.table(), Table::Keys);
        read_u48(&self.bytes[1 + U48_LEN..])
    }

    /// The cluster slot of a row of [`Table::Keys`].
    #[inline]
    pub fn slot(&self) -> u16 {
        (self.position() >> HASH_BITS) as u16
    }

    /// The deadline in a row of [`Table::Expiry`].
    pub fn due(&self) -> Millis {
        debug_assert_eq!(self.table(), Table::Expiry);
        read_u64(self.in_table())
    }

    /// The first row key after this one, which must be short.
    pub fn successor(&self) -> Self {
        self.join(&[&[0]])
    }

    pub fn hash_word(&self) -> u64 {
        self.hash
    }

    #[inline]
    pub fn identity(&self) -> Identity<'_> {
        Identity::of(&self.bytes)
    }

    pub fn heap_size(&self) -> usize {
        if self.bytes.spilled() { self.bytes.capacity() } else { 0 }
    }
}

/// Rows that are gathered to be read together have keys of about this many bytes at most.
pub(crate) const BATCH_KEY_BYTES_MAX: usize = 256 << 10;

/// The first of `rows`, up to [`BATCH_KEY_BYTES_MAX`].
pub(crate) fn one_batch(rows: impl Iterator<Item = RowKey>) -> impl Iterator<Item = RowKey> {
    rows.scan(0, |bytes, row| {
        let fits = *bytes < BATCH_KEY_BYTES_MAX;
        *bytes += row.len();
        fits.then_some(row)
    })
}

#[inline(always)]
fn concatenate(target: &mut [u8], head: &[u8], parts: &[&[u8]]) {
    target[..head.len()].copy_from_slice(head);
    let mut start = head.len();
    for part in parts {
        target[start..start + part.len()].copy_from_slice(part);
        start += part.len();
    }
}

impl Clone for RowKey {
    // The derived one would copy byte by byte.
    fn clone(&self) -> Self {
        Self { hash: self.hash, bytes: SmallVec::from_slice(&self.bytes) }
    }
}

impl Deref for RowKey {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Hash for RowKey {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.hash);
    }
}

impl Ord for RowKey {
    fn cmp(&self, other: &Self) -> Ordering {
        let (own, others) = (self.in_table(), other.in_table());
        if disk_key::is_long(own) || disk_key::is_long(others) {
            return self.bytes[0].cmp(&other.bytes[0]).then_with(|| disk_key::compare(own, others));
        }
        self.bytes[..].cmp(&other.bytes[..])
    }
}

impl PartialOrd for RowKey {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

#[derive(Default)]
pub(crate) struct CarriedHash(u64);

impl Hasher for CarriedHash {
    fn write(&mut self, _: &[u8]) {
        unreachable!("a row key hashes as one word");
    }

    fn write_u64(&mut self, hash: u64) {
        self.0 = hash;
    }

    fn finish(&self) -> u64 {
        self.0
    }
}
