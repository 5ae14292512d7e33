//! Streams. Unlike other collections, a stream may be empty, and it always has an id.
//!
//! Every number is a big-endian word of 8 bytes, and an entry id is two. Groups and consumers get
//! numbers that are never used twice in one stream.
//!
//! ```text
//! body        first id | greatest deleted id | last number | open block | length | added | last id
//!             and then any buffers, of which the back one has the latest entries
//!
//! trees       Entries    id | { length (varint) | field name or value } ...
//!             Blocks     first id | hash of field names | last id | entries | size
//!             Groups     name
//!             Messages   length (varint) | producer | 0 (1) | id | message's name
//!             Producers  id of its latest message | producer
//! per group   Pending    id | consumer number | delivery time | deliveries
//!             Consumers  name
//!             Owned      consumer number | id
//!             Idle       whether it has an owner | delivery time | id
//!
//! sub-keys    'g' | name                    number | last delivered id | entries read | [1, with `Idle`]
//!             'c' | group number | name     number | time last seen | time last active
//!             'n' | consumer number         0 (1) | name
//!             'p'                           seconds | messages | added | duplicates
//!             'm' | length (varint) | producer | message's name      id
//! ```

mod block;
mod data_type;
mod group;
mod id;
mod idle;
mod index;
mod item;
mod load;
mod pending;
mod prefetch;
mod producers;
mod save;
mod summary;
#[cfg(test)]
mod tests;
mod trim;
mod verify;

use std::ops::{Range, RangeInclusive};

use self::block::{BLOCK_WORDS, Block, Shape};
pub use self::group::{Consumer, ConsumerNumber, Group};
pub use self::id::StreamId;
use self::id::{ID_LEN, Words, read_words};
use self::index::{BLOCKS, ENTRIES, GROUPS, Index};
pub use self::pending::{Pending, PendingWalk};
pub use self::producers::{Idempotence, Message};
pub use self::summary::{Progress, StreamSummary};
pub use self::trim::{Precision, Threshold, TrimPlan, Verdict};
use crate::base::error::{Result, Stop};
use crate::base::header::Header;
use crate::base::kind::Kind;
use crate::btree::{Direction, End, Spot, Tree, sized_at};
use crate::engine::entry::Entry;
use crate::engine::external::Element;
use crate::engine::txn::Txn;
use crate::engine::txn::view::View;

/// Where the open block lies in the body, in words.
const OPEN_BLOCK: Range<usize> = 5..5 + BLOCK_WORDS;
const BODY_WORDS: usize = OPEN_BLOCK.end + 4;

pub struct Stream {
    entry: Entry,
    summary: StreamSummary,
    open_block: Option<Block>,
    last_number: u64,
}

/// An entry, as stored.
pub struct StreamEntry<B>(B);

impl<B: AsRef<[u8]>> StreamEntry<B> {
    pub fn id(&self) -> StreamId {
        StreamId::read(self.0.as_ref())
    }

    /// Each field's name, then its value.
    pub fn texts(&self) -> impl Iterator<Item = &[u8]> + Clone {
        let item = self.0.as_ref();
        let mut offset = ID_LEN;
        std::iter::from_fn(move || {
            let text = (offset < item.len()).then(|| sized_at(item, offset))?;
            offset = text.end;
            Some(&item[text])
        })
    }
}

impl Stream {
    #[inline]
    pub fn open(view: &mut View<'_>, key: &[u8]) -> Result<Self> {
        Self::of(view.open(key)?)
    }

    #[inline]
    pub fn of(entry: Entry) -> Result<Self> {
        let entry = entry.expect(Kind::Stream)?;
        let body = if entry.exists() { entry.body() } else { &[0; 8 * BODY_WORDS] };
        let [first_ms, first_seq, deleted_ms, deleted_seq, last_number] = read_words(body);
        let [len, entries_added, last_ms, last_seq] = read_words(&body[8 * OPEN_BLOCK.end..]);
        let summary = StreamSummary {
            len,
            first_id: StreamId::new(first_ms, first_seq),
            last_id: StreamId::new(last_ms, last_seq),
            max_deleted_id: StreamId::new(deleted_ms, deleted_seq),
            entries_added,
        };
        let open_block = Block::read(&body[8 * OPEN_BLOCK.start..]);
        Ok(Self { entry, summary, open_block, last_number })
    }

    pub fn exists(&self) -> bool {
        self.entry.exists()
    }

    pub fn summary(&self) -> &StreamSummary {
        &self.summary
    }

    /// Creates the key, unless it exists.
    pub fn create(&mut self, txn: &mut Txn<'_>) -> Result<()> {
        if self.exists() {
            return Ok(());
        }
        let header = Header { id: Some(txn.allocate_id()), ..Header::new(Kind::Stream, None) };
        self.entry.replace(txn, header, self.body().as_ref())?;
        self.adopt_producer_limits(txn)
    }

    /// Records the key as changed now, for a command whose first writes, to a group, would not.
    pub fn begin_writing(&mut self, txn: &mut Txn<'_>) -> Result<()> {
        self.entry.record(txn)
    }

    /// Adds an entry, whose `id` must be greater than the last id.
    pub fn append<'f>(
        &mut self,
        txn: &mut Txn<'_>,
        id: StreamId,
        fields: impl ExactSizeIterator<Item = (&'f [u8], &'f [u8])> + Clone,
    ) -> Result<()> {
        assert!(id > self.summary.last_id);
        txn.spend(fields.len() as u64 / 16)?;
        self.create(txn)?;
        self.add_to_block(txn, id, &Shape::of(fields.clone()))?;
        let collection = self.entry.id().expect("a stream always has an id");
        let item = item::store(txn, collection, id, fields.flat_map(<[_; 2]>::from))?;
        ENTRIES.push(txn, &mut self.entry, End::Back, &item)?;
        let summary = &mut self.summary;
        if summary.len == 0 {
            summary.first_id = id;
        }
        summary.len += 1;
        summary.last_id = id;
        summary.entries_added = summary::incremented(summary.entries_added);
        self.save(txn)
    }

    /// Deletes an entry, and returns whether it existed.
    pub fn delete(&mut self, txn: &mut Txn<'_>, id: StreamId) -> Result<bool> {
        let Some(spot) = self.locate(txn, id)? else { return Ok(false) };
        item::discard(txn, &mut self.entry, spot.item().unwrap_or_default())?;
        ENTRIES.remove(txn, &mut self.entry, spot)?;
        self.summary.len -= 1;
        self.summary.max_deleted_id = self.summary.max_deleted_id.max(id);
        if id == self.summary.first_id {
            self.summary.first_id = self.id_at(txn, 0)?.unwrap_or_default();
        }
        self.release_block(txn, id)?;
        self.save(txn).map(|()| true)
    }

    /// Sets what `XSETID` sets. The stream must exist, and no entry's id may be greater than
    /// `last_id`.
    pub fn set_history(
        &mut self,
        txn: &mut Txn<'_>,
        last_id: StreamId,
        max_deleted_id: StreamId,
        entries_added: u64,
    ) -> Result<()> {
        self.entry.keep_quiet(txn)?;
        self.summary = StreamSummary { last_id, max_deleted_id, entries_added, ..self.summary };
        self.save(txn)
    }

    pub fn get(&self, view: &mut View<'_>, id: StreamId) -> Result<Option<StreamEntry<Element>>> {
        let Some(item) = self.locate(view, id)?.map(Spot::into_item) else { return Ok(None) };
        let external = item::load(view, &self.entry, &item)?;
        Ok(Some(StreamEntry(external.unwrap_or_else(|| item.into()))))
    }

    pub fn id_at(&self, view: &mut View<'_>, rank: u64) -> Result<Option<StreamId>> {
        if rank >= self.summary.len {
            return Ok(None);
        }
        Ok(ENTRIES.at(view, &self.entry, rank)?.item().map(StreamId::read))
    }

    pub fn ranks(&self, view: &mut View<'_>, ids: RangeInclusive<StreamId>) -> Result<Range<u64>> {
        let start = self.rank_of(view, *ids.start())?;
        Ok(start..self.ranks_after(view, *ids.end())?.start.max(start))
    }

    pub fn ranks_after(&self, view: &mut View<'_>, id: StreamId) -> Result<Range<u64>> {
        let len = self.summary.len;
        Ok(id.next().map_or(Ok(len), |next| self.rank_of(view, next))?..len)
    }

    /// Visits the entries with `ranks`, which count from the oldest in either direction and must
    /// lie within the stream.
    pub fn each_entry<E: From<Stop>>(
        &self,
        view: &mut View<'_>,
        ranks: Range<u64>,
        direction: Direction,
        mut visit: impl FnMut(StreamEntry<&[u8]>) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut cursor = ENTRIES.cursor(ranks, direction);
        while let Some(item) = cursor.next(view, &self.entry)? {
            visit(StreamEntry(item::load(view, &self.entry, item)?.as_deref().unwrap_or(item)))?;
        }
        Ok(())
    }

    /// The number of entries before `id`.
    fn rank_of(&self, view: &mut View<'_>, id: StreamId) -> Result<u64> {
        let StreamSummary { len, first_id, last_id, .. } = self.summary;
        if len == 0 || id <= first_id {
            Ok(0)
        } else if id > last_id {
            Ok(len)
        } else {
            Ok(ENTRIES.find(view, &self.entry, &id.bytes())?.rank)
        }
    }

    fn locate(&self, view: &mut View<'_>, id: StreamId) -> Result<Option<Spot>> {
        if !self.exists() || !(self.summary.first_id..=self.summary.last_id).contains(&id) {
            return Ok(None);
        }
        find_id(ENTRIES, view, &self.entry, id).map(Result::ok)
    }

    fn body(&self) -> Words<BODY_WORDS> {
        let StreamSummary { len, first_id, last_id, max_deleted_id: deleted, entries_added } =
            self.summary;
        let mut words = [0; BODY_WORDS];
        let rarely_changed = [first_id.ms, first_id.seq, deleted.ms, deleted.seq, self.last_number];
        words[..OPEN_BLOCK.start].copy_from_slice(&rarely_changed);
        words[OPEN_BLOCK].copy_from_slice(&self.open_block.map(Block::words).unwrap_or_default());
        words[OPEN_BLOCK.end..].copy_from_slice(&[len, entries_added, last_id.ms, last_id.seq]);
        Words::of(words)
    }

    /// Writes the words of the body from the first changed one on, which keeps the journal short.
    fn save(&mut self, txn: &mut Txn<'_>) -> Result<()> {
        let body = self.body();
        let old = self.entry.body().as_chunks::<8>().0;
        let new = body.as_ref();
        match old.iter().zip(new.as_chunks().0).position(|(old, new)| old != new) {
            Some(word) => self.entry.splice(txn, 8 * word..new.len(), &new[8 * word..]),
            None => Ok(()),
        }
    }
}

/// In a tree whose items start with an id: the spot of the item with `id`, or where it would go.
fn find_id(
    tree: Tree<'_>,
    view: &mut View<'_>,
    entry: &Entry,
    id: StreamId,
) -> Result<Result<Spot, Spot>> {
    let spot = tree.find(view, entry, &id.bytes())?;
    Ok(if spot.item().map(StreamId::read) == Some(id) { Ok(spot) } else { Err(spot) })
}
