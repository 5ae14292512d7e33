//! Blocks: the runs of entries that Redis would keep in one listpack node.
//!
//! They have no bearing on how entries are stored. An approximate trim removes whole blocks, so
//! tracking their bounds makes it remove just what Redis's would. A block reaches from its first id
//! to the next block's. The last one is *open*, and lives in the key's body.

use std::ops::Range;

use thermocline_proto::number::parse_i64;
use thermocline_proto::rdb;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::id::{Words, read_words};
use super::{BLOCKS, Stream, StreamId};
use crate::base::error::Result;
use crate::base::options::Options;
use crate::engine::txn::Txn;
use crate::engine::txn::view::View;

pub(super) const BLOCK_WORDS: usize = 7;

/// A listpack's header and end, a count of deleted entries, and the zero after the field names.
const BLOCK_OVERHEAD: u64 = 6 + 1 + 2 + 2;

/// One block. Deleted entries still count in all its fields, as they do in Redis.
#[derive(Clone, Copy)]
pub(super) struct Block {
    first_id: StreamId,
    /// A hash of the first entry's field names. Later entries with the same names need not repeat
    /// them.
    names: u64,
    pub last_id: StreamId,
    entries: u64,
    /// The size of the listpack in bytes, without the item that holds `entries`.
    size: u64,
}

impl Block {
    /// Decodes a block. Zeros, which stand for no block, give `None`.
    pub fn read(bytes: &[u8]) -> Option<Self> {
        let [first_ms, first_seq, names, last_ms, last_seq, entries, size] = read_words(bytes);
        let first_id = StreamId::new(first_ms, first_seq);
        let last_id = StreamId::new(last_ms, last_seq);
        (entries > 0).then_some(Self { first_id, names, last_id, entries, size })
    }

    /// Encodes the block.
    pub fn words(self) -> [u64; BLOCK_WORDS] {
        let Self { first_id, names, last_id, entries, size } = self;
        debug_assert!(entries > 0, "a block without entries would read back as no block");
        [first_id.ms, first_id.seq, names, last_id.ms, last_id.seq, entries, size]
    }

    fn starting_with(id: StreamId, shape: &Shape) -> Self {
        let size = BLOCK_OVERHEAD + shape.names_size;
        Self { first_id: id, names: shape.names, last_id: id, entries: 0, size }
    }

    fn has_room(&self, shape: &Shape, options: &Options) -> bool {
        let is_below = |amount: u64, limit: u64| limit == 0 || amount < limit;
        let size = self.size + integer_size(self.entries as i64) + shape.text_len;
        is_below(size, options.stream_block_size)
            && is_below(self.entries, options.stream_block_entries)
    }

    fn push(&mut self, id: StreamId, shape: &Shape) {
        let (names_size, pieces) = if shape.names == self.names {
            (0, shape.fields + 3)
        } else {
            (shape.names_size, 2 * shape.fields + 4)
        };
        let ms = id.ms.wrapping_sub(self.first_id.ms);
        let seq = id.seq.wrapping_sub(self.first_id.seq);
        let flags = 0;
        let numbers = [flags, ms, seq, pieces].map(|number| integer_size(number as i64));
        self.size += numbers.iter().sum::<u64>() + names_size + shape.values_size;
        self.last_id = id;
        self.entries += 1;
    }
}

/// What an entry would take in a listpack.
#[derive(Default)]
pub(super) struct Shape {
    fields: u64,
    names: u64,
    /// The size of the field names, including the item that counts them.
    names_size: u64,
    values_size: u64,
    text_len: u64,
}

impl Shape {
    pub fn of<'f>(fields: impl Iterator<Item = (&'f [u8], &'f [u8])>) -> Self {
        let mut shape = Self::default();
        for (name, value) in fields {
            shape.fields += 1;
            shape.names = xxh3_64_with_seed(name, shape.names);
            shape.names_size += text_size(name);
            shape.values_size += text_size(value);
            shape.text_len += (name.len() + value.len()) as u64;
        }
        shape.names_size += integer_size(shape.fields as i64);
        shape
    }
}

fn integer_size(number: i64) -> u64 {
    match number {
        0..0x80 => 2,
        -0x1000..0x1000 => 3,
        -0x8000..0x8000 => 4,
        -0x80_0000..0x80_0000 => 5,
        -0x8000_0000..0x8000_0000 => 6,
        _ => 10,
    }
}

fn text_size(text: &[u8]) -> u64 {
    if let Some(number) = parse_i64(text) {
        return integer_size(number);
    }
    let size = match text.len() as u64 {
        len @ ..64 => 1 + len,
        len @ ..4096 => 2 + len,
        len => 5 + len,
    };
    // A listpack item ends with its own size, at seven bits to a byte.
    size + u64::from(size.ilog2() / 7 + 1)
}

impl Stream {
    pub fn block_count(&self, view: &mut View<'_>) -> Result<u64> {
        if self.open_block.is_none() { Ok(0) } else { Ok(BLOCKS.len(view, &self.entry)? + 1) }
    }

    /// The ranks of a block's entries. Only the first block can have none.
    pub fn block_ranks(&self, view: &mut View<'_>, index: u64) -> Result<Range<u64>> {
        Ok(self.block_start(view, index)?..self.block_start(view, index + 1)?)
    }

    pub(super) fn block_start(&self, view: &mut View<'_>, index: u64) -> Result<u64> {
        if index == 0 {
            return Ok(0);
        }
        match self.block(view, index)? {
            Some(block) => self.rank_of(view, block.first_id),
            None => Ok(self.summary.len),
        }
    }

    pub(super) fn block(&self, view: &mut View<'_>, index: u64) -> Result<Option<Block>> {
        let sealed = BLOCKS.len(view, &self.entry)?;
        if index >= sealed {
            return Ok(self.open_block.filter(|_| index == sealed));
        }
        Ok(BLOCKS.at(view, &self.entry, index)?.item().and_then(Block::read))
    }

    /// The index of the block whose range of ids includes `id`, or 0 if all blocks start later.
    pub(super) fn block_index(&self, view: &mut View<'_>, id: StreamId) -> Result<u64> {
        match id.next() {
            Some(next) if self.open_block.is_some_and(|open| id < open.first_id) => {
                Ok(BLOCKS.find(view, &self.entry, &next.bytes())?.rank.saturating_sub(1))
            }
            _ => BLOCKS.len(view, &self.entry),
        }
    }

    pub(super) fn add_to_block(
        &mut self,
        txn: &mut Txn<'_>,
        id: StreamId,
        shape: &Shape,
    ) -> Result<()> {
        // Discard an open block that starts at or after `id`, which can happen if the stream was
        // emptied and its last id then lowered.
        let mut block = match self.open_block.filter(|open| open.first_id < id) {
            Some(open) if open.has_room(shape, txn.options()) => open,
            Some(full) => {
                self.seal(txn, full)?;
                Block::starting_with(id, shape)
            }
            None => Block::starting_with(id, shape),
        };
        block.push(id, shape);
        self.open_block = Some(block);
        Ok(())
    }

    /// Makes a node of an RDB the last block.
    pub(super) fn add_node(&mut self, txn: &mut Txn<'_>, node: rdb::Node<'_>) -> Result<()> {
        let block = Block {
            first_id: StreamId::of_number(node.base_id),
            names: node.names.fold(0, |hash, name| xxh3_64_with_seed(&name, hash)),
            last_id: StreamId::of_number(node.last_id),
            entries: node.entries,
            size: node.size - integer_size(node.entries as i64),
        };
        self.open_block.replace(block).map_or(Ok(()), |full| self.seal(txn, full))
    }

    /// Moves a full block from the key's body into the tree of blocks.
    fn seal(&mut self, txn: &mut Txn<'_>, block: Block) -> Result<()> {
        let item = Words::of(block.words());
        debug_assert!(Block::read(item.as_ref()).is_some_and(|read| read.words() == block.words()));
        let spot = BLOCKS.find(txn, &self.entry, item.as_ref())?;
        BLOCKS.insert(txn, &mut self.entry, spot, &[item.as_ref()])
    }

    /// Removes the block that held `id`, if deleting that entry has left it empty.
    pub(super) fn release_block(&mut self, txn: &mut Txn<'_>, id: StreamId) -> Result<()> {
        let index = self.block_index(txn, id)?;
        if !self.block_ranks(txn, index)?.is_empty() {
            return Ok(());
        }
        let sealed = BLOCKS.len(txn, &self.entry)?;
        let Some(last_sealed) = sealed.checked_sub(1) else {
            self.open_block = None;
            return Ok(());
        };
        let spot = BLOCKS.at(txn, &self.entry, index.min(last_sealed))?;
        if index == sealed {
            self.open_block = spot.item().and_then(Block::read);
        }
        BLOCKS.remove(txn, &mut self.entry, spot)
    }
}
