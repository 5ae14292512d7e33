//! Bloom filters. [`Chain`] knows their sizes and hashes, and this module stores their bits.
//!
//! ```text
//! packed   body: chain | the bits
//! chunked  body: chain | chunk size (6)      a row for each chunk in which a bit is set
//! ```
//!
//! An item's probes are spread over its whole filter, so chunks are small, and all those that an
//! item needs are loaded together.

mod data_type;

use std::ops::Range;

use smallvec::SmallVec;
use thermocline_proto::bloom::{Chain, ItemHash};

use super::data_type::packed_len_max;
use crate::base::error::{Result, Stop};
use crate::base::header::Header;
use crate::base::kind::Kind;
use crate::base::row::{Id, Part, RowKey, Value, read_u48, u48};
use crate::base::units::{KB, Millis};
use crate::engine::entry::Entry;
use crate::engine::txn::Txn;
use crate::engine::txn::batches::{Placement, read_each};
use crate::engine::txn::view::{PREFETCH_MAX, View};
use crate::hot::{BATCH_LEN, OnDisk};

/// Chunks that one load fetches for a read of many.
const READ_AHEAD: usize = 256;

/// Most absent items fail one of this many probes, so those are made before the others.
const FIRST_PROBES: usize = 2;

/// A Bloom filter that exists.
pub struct Bloom {
    entry: Entry,
    chain: Chain,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Addition {
    Added,
    /// The item was added before, or is a false positive.
    Present,
    /// The filter has reached its capacity, and does not scale.
    Full,
    /// The filter has reached its capacity, and a further one would be beyond the limits.
    CannotGrow,
}

fn chunk_row(id: Id, index: u64) -> RowKey {
    Part::Chunk.row(id, &u48(index), &[])
}

fn is_clear(bytes: &[u8]) -> bool {
    bytes.iter().fold(0, |seen, byte| seen | byte) == 0
}

impl Bloom {
    /// Returns `None` if the key is absent.
    #[inline]
    pub fn of(entry: Entry) -> Result<Option<Self>> {
        let entry = entry.expect(Kind::Bloom)?;
        if entry.exists() { Self::stored(entry).map(Some) } else { Ok(None) }
    }

    #[inline]
    fn stored(entry: Entry) -> Result<Self> {
        match Chain::decode(entry.body()) {
            Some(chain) => Ok(Self { entry, chain }),
            None => Err(Stop::inconsistent("a Bloom filter's row is too short")),
        }
    }

    /// Makes a key a filter whose bits are all clear.
    pub fn create(txn: &mut Txn<'_>, mut entry: Entry, chain: Chain) -> Result<Self> {
        Builder::new(txn).finish(txn, &mut entry, &chain, None)?;
        Ok(Self { entry, chain })
    }

    pub fn chain(&self) -> &Chain {
        &self.chain
    }

    /// The collection's id and the size of a chunk, unless the filter is packed.
    #[inline]
    fn chunks(&self) -> Option<(Id, u64)> {
        Some((self.entry.id()?, read_u48(self.after_chain())))
    }

    #[inline]
    fn after_chain(&self) -> &[u8] {
        &self.entry.body()[self.chain.encoded_len()..]
    }

    /// How many items one call of [`Bloom::prefetch`] can serve.
    pub fn batch_len(&self) -> usize {
        let probes: usize = self.chain.filters.iter().map(|filter| filter.hashes as usize).sum();
        (PREFETCH_MAX / probes).max(1)
    }

    /// Has the chunks that hold the probes of `items` loaded together, once the command has met a cold
    /// row. Asking for them beforehand would double the cost of a hot filter's probes.
    #[inline]
    pub fn prefetch<'i>(
        &self,
        view: &mut View<'_>,
        items: impl Iterator<Item = &'i [u8]>,
    ) -> Result<()> {
        if view.has_met_cold_tier() { self.load_probes(view, items) } else { Ok(()) }
    }

    fn load_probes<'i>(
        &self,
        view: &mut View<'_>,
        items: impl Iterator<Item = &'i [u8]>,
    ) -> Result<()> {
        let Some((id, size)) = self.chunks() else { return Ok(()) };
        let bits = items.map(ItemHash::of).flat_map(|hash| {
            self.chain.newest_first().flat_map(move |(start, filter)| filter.probes(start, hash))
        });
        view.prefetch(bits.map(|bit| chunk_row(id, bit / 8 / size)))
    }

    /// Passes `outcome` on. If it is a miss, the item's other chunks join the load.
    #[inline]
    fn gather_misses<T>(&self, view: &mut View<'_>, item: &[u8], outcome: Result<T>) -> Result<T> {
        if matches!(outcome, Err(Stop::Miss)) {
            self.load_probes(view, std::iter::once(item))?;
        }
        outcome
    }

    #[inline]
    pub fn contains(&self, view: &mut View<'_>, item: &[u8]) -> Result<bool> {
        let outcome = self.probe(view, ItemHash::of(item));
        self.gather_misses(view, item, outcome)
    }

    #[inline]
    fn probe(&self, view: &mut View<'_>, hash: ItemHash) -> Result<bool> {
        view.spend(self.chain.filters.len() as u64)?;
        for (start, filter) in self.chain.newest_first() {
            let mut bits = filter.probes(start, hash);
            if self.are_set(view, bits.by_ref().take(FIRST_PROBES))? && self.are_set(view, bits)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// All chunks are found before any is read, so that the processor's cache misses overlap.
    #[inline]
    fn are_set(&self, view: &mut View<'_>, mut bits: impl Iterator<Item = u64>) -> Result<bool> {
        let is_set = |bytes: &[u8], bit: u64| {
            bytes.get((bit / 8) as usize).is_some_and(|byte| byte & 1 << (bit % 8) != 0)
        };
        let Some((id, size)) = self.chunks() else {
            return Ok(bits.all(|bit| is_set(self.after_chain(), bit)));
        };
        let (rows, bits): (SmallVec<[_; BATCH_LEN]>, SmallVec<[_; BATCH_LEN]>) =
            bits.map(|bit| (chunk_row(id, bit / (8 * size)), bit % (8 * size))).unzip();
        let mut chunks = SmallVec::<[Value; BATCH_LEN]>::new();
        read_each(view, &rows, Placement::Scattered, |_, _, chunk| {
            chunks.push(chunk);
            Ok::<_, Stop>(())
        })?;
        Ok(chunks.iter().zip(bits).fold(true, |all, (chunk, bit)| all & is_set(chunk, bit)))
    }

    #[inline]
    fn byte(&self, view: &mut View<'_>, offset: u64) -> Result<u8> {
        let Some((id, size)) = self.chunks() else {
            return Ok(self.after_chain()[offset as usize]);
        };
        let chunk = view.get(&chunk_row(id, offset / size))?;
        Ok(chunk.map_or(0, |chunk| chunk[(offset % size) as usize]))
    }

    #[inline]
    pub fn add(&mut self, txn: &mut Txn<'_>, item: &[u8]) -> Result<Addition> {
        let outcome = self.add_hashed(txn, ItemHash::of(item));
        self.gather_misses(txn, item, outcome)
    }

    #[inline]
    fn add_hashed(&mut self, txn: &mut Txn<'_>, hash: ItemHash) -> Result<Addition> {
        if self.probe(txn, hash)? {
            return Ok(Addition::Present);
        }
        if self.chain.last().items >= self.chain.last().capacity {
            if !self.chain.is_scaling() {
                return Ok(Addition::Full);
            }
            let Ok(grown) = self.chain.grown() else { return Ok(Addition::CannotGrow) };
            self.grow(txn, grown)?;
        }
        let last = self.chain.last();
        for bit in last.probes(self.chain.bytes() - last.bytes, hash) {
            let byte = self.byte(txn, bit / 8)?;
            if byte & 1 << (bit % 8) == 0 {
                self.write(txn, bit / 8, &[byte | 1 << (bit % 8)])?;
            }
        }
        let (offset, count) = self.chain.count_item();
        self.entry.splice(txn, offset..offset + count.len(), &count)?;
        Ok(Addition::Added)
    }

    #[cold]
    fn grow(&mut self, txn: &mut Txn<'_>, grown: Chain) -> Result<()> {
        if self.entry.is_sub_keyed() {
            self.entry.splice(txn, 0..self.chain.encoded_len(), &grown.encode())?;
        } else {
            let mut builder = Builder::new(txn);
            builder.push(txn, self.after_chain())?;
            let deadline = self.entry.deadline();
            builder.finish(txn, &mut self.entry, &grown, deadline)?;
        }
        self.chain = grown;
        Ok(())
    }

    /// Overwrites bits from the byte at `offset` on. They must lie within the chain.
    #[inline]
    pub fn write(&mut self, txn: &mut Txn<'_>, mut offset: u64, mut bytes: &[u8]) -> Result<()> {
        let Some((id, size)) = self.chunks() else {
            let start = self.chain.encoded_len() + offset as usize;
            return self.entry.splice(txn, start..start + bytes.len(), bytes);
        };
        while !bytes.is_empty() {
            let start = (offset % size) as usize;
            let (piece, rest) = bytes.split_at(bytes.len().min(size as usize - start));
            let range = start..start + piece.len();
            let row = chunk_row(id, offset / size);
            if piece.len() == size as usize {
                let chunk = if is_clear(piece) { Value::ABSENT } else { piece.into() };
                self.entry.put_part(txn, &row, chunk)?;
            } else if txn.get(&row)?.is_some() {
                self.entry.splice_part(txn, &row, range, piece)?;
            } else {
                let mut chunk = vec![0; size as usize];
                chunk[range].copy_from_slice(piece);
                self.entry.put_part(txn, &row, chunk[..].into())?;
            }
            offset += piece.len() as u64;
            bytes = rest;
        }
        Ok(())
    }

    /// Passes the bytes at `range`, which must lie within the chain, to `visit` in pieces.
    pub fn read<E: From<Stop>>(
        &self,
        view: &mut View<'_>,
        range: Range<u64>,
        mut visit: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let Some((id, size)) = self.chunks() else {
            return visit(&self.after_chain()[range.start as usize..range.end as usize]);
        };
        view.expect_work((range.end - range.start) / KB as u64)?;
        let zeros = vec![0; size as usize];
        let indexes = range.start / size..range.end.div_ceil(size);
        for (count, index) in indexes.clone().enumerate() {
            if count % READ_AHEAD == 0 {
                let ahead = (index..indexes.end).take(READ_AHEAD);
                view.prefetch_neighbours(ahead.map(|index| chunk_row(id, index)))?;
            }
            let chunk = view.get(&chunk_row(id, index))?;
            let start = range.start.saturating_sub(index * size);
            let end = size.min(range.end - index * size);
            visit(&chunk.as_deref().unwrap_or(&zeros)[start as usize..end as usize])?;
        }
        Ok(())
    }
}

/// Takes a filter's bytes in order, and stores them packed or in chunks as their number demands.
struct Builder {
    id: Option<Id>,
    chunk_size: usize,
    next_chunk: u64,
    held: Vec<u8>,
}

impl Builder {
    fn new(view: &View<'_>) -> Self {
        Self { id: None, chunk_size: view.options().node_size, next_chunk: 0, held: Vec::new() }
    }

    fn push(&mut self, txn: &mut Txn<'_>, bytes: &[u8]) -> Result<()> {
        txn.spend((bytes.len() / KB) as u64)?;
        self.held.extend_from_slice(bytes);
        if self.id.is_some() || self.held.len() > packed_len_max(txn) {
            self.write_whole_chunks(txn)?;
        }
        Ok(())
    }

    fn write_whole_chunks(&mut self, txn: &mut Txn<'_>) -> Result<()> {
        let id = *self.id.get_or_insert_with(|| txn.allocate_id());
        for chunk in self.held.chunks_exact(self.chunk_size) {
            if !is_clear(chunk) {
                txn.put(&chunk_row(id, self.next_chunk), chunk.into(), OnDisk::No)?;
            }
            self.next_chunk += 1;
        }
        self.held.drain(..self.held.len() - self.held.len() % self.chunk_size);
        Ok(())
    }

    /// Replaces whatever `entry` holds. The bytes that were not pushed are clear.
    fn finish(
        mut self,
        txn: &mut Txn<'_>,
        entry: &mut Entry,
        chain: &Chain,
        deadline: Option<Millis>,
    ) -> Result<()> {
        let mut body = chain.encode();
        if self.id.is_none() && chain.bytes() <= packed_len_max(txn) as u64 {
            self.held.resize(chain.bytes() as usize, 0);
            body.append(&mut self.held);
        } else {
            self.held.resize(self.held.len().next_multiple_of(self.chunk_size), 0);
            self.write_whole_chunks(txn)?;
            body.extend(u48(self.chunk_size as u64));
        }
        entry.replace(txn, Header { id: self.id, ..Header::new(Kind::Bloom, deadline) }, &body)
    }
}
