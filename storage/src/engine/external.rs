//! *External* elements: hash values, list elements and stream entries that are too large for a row.
//!
//! A row is copied whole into the journal, a checkpoint and RocksDB. So a large element goes into
//! chunks under an id of its own, which can spill as a long string's do, and its collection holds a
//! *stand-in* in its place.
//!
//! ```text
//! stand-in  MAGIC (16) | number (6) | length (6)
//! link      the collection's id, Part::Link, number  →  the element's id (6) | chunk size (6)
//! chunk     the element's id, Part::Chunk, index     →  bytes
//! ```
//!
//! The links let the sweeper and `COPY` find a collection's elements without knowing its type. A
//! link must be written by the transaction that wrote its element, since the sweeper follows those
//! of an abandoned collection too. An element that looks like a stand-in is itself made external.

use std::ops::Deref;
use std::time::Duration;

use parking_lot::{ReentrantMutex, ReentrantMutexGuard};

use crate::base::error::{Result, Stop};
use crate::base::row::{Id, Part, PendingWork, RowKey, Slice, U48_LEN, Value, read_u48, u48};
use crate::base::units::{KB, MB};
use crate::engine::entry::{Entry, copy_by_scanning};
use crate::engine::txn::Txn;
use crate::engine::txn::view::View;
use crate::hot::OnDisk;

/// Random bytes, which no element of format 1 can be expected to start with.
const MAGIC: [u8; 16] = *b"\xf7\x1c\x9e\x42\xd3\x60\xb5\x08\x7a\xe1\x2f\xc4\x93\x5d\xab\x36";
const STAND_IN_LEN: usize = MAGIC.len() + 2 * U48_LEN;

/// The longest element that stays in its row, and the size of a chunk, in string chunks.
const INTERNAL_CHUNKS_MAX: usize = 16;
const STRING_CHUNKS_PER_CHUNK: usize = 8;

/// Chunks that one load fetches.
const READ_AHEAD: u64 = 16;

/// A longer element is not read under the execution lock, if that can be helped.
const INLINE_LEN_MAX: u64 = MB as u64;

static TURN: ReentrantMutex<()> = ReentrantMutex::new(());

/// The holder of the turn may be waiting for another server, so nobody waits for it for longer.
const TURN_PATIENCE: Duration = Duration::from_secs(5);

/// Held while an element or a queued request that is too large for a workspace is in memory, so that
/// long commands take turns with those. A command may hold several.
pub struct MemoryTurn {
    _guard: Option<ReentrantMutexGuard<'static, ()>>,
}

impl MemoryTurn {
    /// Blocks, so the caller must be detached.
    pub fn take() -> Self {
        Self { _guard: TURN.try_lock_for(TURN_PATIENCE) }
    }
}

/// The bytes of an element, external or not.
pub struct Element {
    bytes: Slice,
    _turn: Option<MemoryTurn>,
}

impl Deref for Element {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

impl AsRef<[u8]> for Element {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl From<Slice> for Element {
    #[inline]
    fn from(bytes: Slice) -> Self {
        Self { bytes, _turn: None }
    }
}

impl Element {
    /// The element for which the collection of `entry` holds `stored`.
    #[inline]
    pub(crate) fn of(view: &mut View<'_>, entry: &Entry, stored: Slice) -> Result<Self> {
        match StandIn::parse(&stored) {
            Some(stand_in) => stand_in.load(view, entry),
            None => Ok(stored.into()),
        }
    }
}

/// Reads the element that `stored` stands in for, if it is a stand-in.
#[inline]
pub(crate) fn load(view: &mut View<'_>, entry: &Entry, stored: &[u8]) -> Result<Option<Element>> {
    StandIn::parse(stored).map(|stand_in| stand_in.load(view, entry)).transpose()
}

/// Leaves the element that `stored` stands in for to the sweeper, if it is a stand-in.
#[inline]
pub(crate) fn discard(txn: &mut Txn<'_>, entry: &mut Entry, stored: &[u8]) -> Result<()> {
    StandIn::parse(stored).map_or(Ok(()), |stand_in| stand_in.discard(txn, entry))
}

/// Makes `element` external if it has to be. [`StandIn::link`] must then follow.
#[inline]
pub(crate) fn store(txn: &mut Txn<'_>, element: &[u8]) -> Result<Option<StandIn>> {
    if !is_needed(txn, element) {
        return Ok(None);
    }
    let mut writer = Writer::new(txn);
    writer.write(txn, element)?;
    writer.finish(txn).map(Some)
}

#[inline]
pub(crate) fn is_needed(view: &View<'_>, element: &[u8]) -> bool {
    is_too_long(view, element.len()) || StandIn::parse(element).is_some()
}

/// Whether an element of `len` bytes is too long for its row.
#[inline]
pub(crate) fn is_too_long(view: &View<'_>, len: usize) -> bool {
    len > INTERNAL_CHUNKS_MAX * view.options().string_chunk_size
}

/// Writes an element that comes in pieces.
pub(crate) struct Writer {
    link: Link,
    len: u64,
    chunks: u64,
    chunk: Vec<u8>,
}

impl Writer {
    #[cold]
    pub fn new(txn: &mut Txn<'_>) -> Self {
        let chunk_size = STRING_CHUNKS_PER_CHUNK * txn.options().string_chunk_size;
        let link = Link { id: txn.allocate_id(), chunk_size: chunk_size as u64 };
        Self { link, len: 0, chunks: 0, chunk: Vec::with_capacity(chunk_size) }
    }

    pub fn write(&mut self, txn: &mut Txn<'_>, mut bytes: &[u8]) -> Result<()> {
        self.len += bytes.len() as u64;
        while !bytes.is_empty() {
            if self.chunk.len() as u64 == self.link.chunk_size {
                self.end_chunk(txn)?;
            }
            let room = self.link.chunk_size as usize - self.chunk.len();
            let (piece, rest) = bytes.split_at(bytes.len().min(room));
            self.chunk.extend_from_slice(piece);
            bytes = rest;
        }
        Ok(())
    }

    fn end_chunk(&mut self, txn: &mut Txn<'_>) -> Result<()> {
        txn.put(&self.link.chunk_row(self.chunks), self.chunk[..].into(), OnDisk::No)?;
        self.chunks += 1;
        self.chunk.clear();
        Ok(())
    }

    pub fn finish(mut self, txn: &mut Txn<'_>) -> Result<StandIn> {
        self.end_chunk(txn)?;
        // An id is never used twice, so it serves as the number, also in copies of the collection.
        let mut bytes = [0; STAND_IN_LEN];
        let numbers = [u48(self.link.id), u48(self.len)];
        bytes[..MAGIC.len()].copy_from_slice(&MAGIC);
        bytes[MAGIC.len()..].copy_from_slice(numbers.as_flattened());
        Ok(StandIn(bytes))
    }
}

/// What a collection holds in place of an external element.
#[derive(Clone, Copy)]
pub(crate) struct StandIn([u8; STAND_IN_LEN]);

impl StandIn {
    #[inline]
    pub fn parse(stored: &[u8]) -> Option<Self> {
        stored.try_into().ok().map(Self).filter(|it| it.0.starts_with(&MAGIC))
    }

    /// The stand-in that `stored` ends with, if it seems to end with one.
    pub fn ending(stored: &[u8]) -> Option<Self> {
        Self::parse(stored.last_chunk::<STAND_IN_LEN>()?)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn number(&self) -> &[u8] {
        &self.0[MAGIC.len()..][..U48_LEN]
    }

    /// The length of the element.
    pub fn len(self) -> u64 {
        read_u48(&self.0[MAGIC.len() + U48_LEN..])
    }

    /// Hands an element that this transaction has written to the collection `id`.
    pub fn link(self, txn: &mut Txn<'_>, id: Id) -> Result<()> {
        let chunk_size = (STRING_CHUNKS_PER_CHUNK * txn.options().string_chunk_size) as u64;
        let link = Link { id: read_u48(self.number()), chunk_size };
        txn.put(&Part::Link.row(id, self.number(), &[]), link.value(), OnDisk::No)
    }

    /// Like [`StandIn::link`], for an open key that has an id.
    pub fn link_to(self, txn: &mut Txn<'_>, entry: &Entry) -> Result<()> {
        self.link(txn, entry.id().expect("only a value with an id has rows of its own"))
    }

    fn follow(self, view: &mut View<'_>, entry: &Entry) -> Result<(RowKey, Link)> {
        let lost = || Stop::inconsistent("an element lacks its link");
        let row = Part::Link.row(entry.id().ok_or_else(lost)?, self.number(), &[]);
        let link = view.get(&row)?.and_then(|value| Link::parse(&row, &value));
        Ok((row, link.ok_or_else(lost)?))
    }

    /// Gives the collection `to` a copy of the element, under the same stand-in.
    #[cold]
    pub fn copy(self, txn: &mut Txn<'_>, entry: &Entry, to: Id) -> Result<()> {
        let (_, link) = self.follow(txn, entry)?;
        let link = link.copy(txn)?;
        txn.put(&Part::Link.row(to, self.number(), &[]), link.value(), OnDisk::No)
    }

    #[cold]
    fn discard(self, txn: &mut Txn<'_>, entry: &mut Entry) -> Result<()> {
        let (row, link) = self.follow(txn, entry)?;
        entry.put_part(txn, &row, Value::ABSENT)?;
        txn.put(&PendingWork::DeadCollection.row(link.id), Value::MARK, OnDisk::No)
    }

    #[cold]
    pub fn load(self, view: &mut View<'_>, entry: &Entry) -> Result<Element> {
        if self.len() > INLINE_LEN_MAX && view.is_inline() {
            return Err(Stop::Detach);
        }
        view.spend(self.len() / KB as u64)?;
        let (_, link) = self.follow(view, entry)?;
        let len = self.len() as usize;
        let needs_turn = view.is_detached() && len > view.options().workspace_len() / 2;
        let turn = needs_turn.then(MemoryTurn::take);
        let mut bytes = Value::with_capacity(len);
        let count = self.len().div_ceil(link.chunk_size);
        for index in 0..count {
            if index % READ_AHEAD == 0 {
                let ahead = index..count.min(index + READ_AHEAD);
                view.prefetch(ahead.map(|index| link.chunk_row(index)))?;
            }
            let chunk = view.get(&link.chunk_row(index))?;
            bytes.append(&chunk.ok_or_else(|| Stop::inconsistent("an element lacks a chunk"))?);
        }
        Ok(Element { bytes: bytes.into(), _turn: turn })
    }
}

/// Where an external element lies.
#[derive(Clone, Copy)]
pub(crate) struct Link {
    pub id: Id,
    pub chunk_size: u64,
}

impl Link {
    /// The prefix of the links of the collection `id`.
    pub fn prefix(id: Id) -> RowKey {
        Part::Link.row(id, &[], &[])
    }

    /// Whether a row of a collection is that of a link.
    #[inline]
    pub fn is_row(row: &RowKey) -> bool {
        row.in_table().get(U48_LEN) == Some(&(Part::Link as u8))
    }

    /// The link that a row of a collection holds, if it is one.
    pub fn parse(row: &RowKey, value: &[u8]) -> Option<Self> {
        if !Self::is_row(row) || value.len() != 2 * U48_LEN {
            return None;
        }
        Some(Self { id: read_u48(value), chunk_size: read_u48(&value[U48_LEN..]).max(1) })
    }

    /// Copies the element, and returns the link to the copy.
    pub fn copy(self, txn: &mut Txn<'_>) -> Result<Self> {
        let id = txn.allocate_id();
        copy_by_scanning(txn, self.id, id).map(|()| Self { id, ..self })
    }

    pub fn value(self) -> Value {
        Value::from_parts(&[&u48(self.id), &u48(self.chunk_size)])
    }

    pub fn chunk_row(self, index: u64) -> RowKey {
        Part::Chunk.row(self.id, &u48(index), &[])
    }
}
