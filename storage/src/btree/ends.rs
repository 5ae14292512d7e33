//! Buffers in a key's row for the items at the two ends of its tree.
//!
//! ```text
//! buffers  0xff | front items (2) | front bytes (2) | back items (2) | back bytes (2) | front | back
//! ```
//!
//! A push or a pop then reads and writes that row alone, and only one in a leaf's worth descends the
//! tree. A buffer is encoded as a leaf is, and a [`Spot`] may lie in it. The nodes hold the items between
//! the two, if there are any. A row has no buffers until they are first needed.

use std::ops::Range;

use super::node::{Buffer, push_sized, sized_at, sized_items};
use super::{End, Home, Spot, Tree, Visit};
use crate::base::error::Result;
use crate::engine::entry::Entry;
use crate::engine::txn::Txn;
use crate::engine::txn::view::View;

/// No root starts with this, since it would be its height.
pub(super) const MARK: u8 = 0xff;
const SIZES_LEN: usize = 4;
const HEADER_LEN: usize = 1 + 2 * SIZES_LEN;

/// The node numbers by which a [`Spot`] names the buffers.
const FRONT: u64 = u64::MAX - 1;
const BACK: u64 = u64::MAX;

/// A leaf with fewer items is not worth moving to a buffer.
const REFILL_LEN_MIN: u64 = 4;

/// Where one buffer lies in its key's body.
#[derive(Default)]
struct Extent {
    count: u64,
    bytes: Range<usize>,
}

/// Both buffers, as a key's body has them now.
#[derive(Default)]
pub(super) struct Buffers {
    front: Extent,
    back: Extent,
}

impl Buffers {
    /// Decodes the buffers at the offset `start` of `body`, which may have none.
    #[inline]
    pub fn read(body: &[u8], start: usize) -> Self {
        let Some([MARK, sizes @ ..]) =
            body.get(start..).and_then(<[u8]>::first_chunk::<HEADER_LEN>)
        else {
            return Self::default();
        };
        let size = |at: usize| usize::from(u16::from_be_bytes([sizes[2 * at], sizes[2 * at + 1]]));
        let front = start + HEADER_LEN..start + HEADER_LEN + size(1);
        let back = front.end..front.end + size(3);
        let [front, back] =
            [(0, front), (2, back)].map(|(at, bytes)| Extent { count: size(at) as u64, bytes });
        Self { front, back }
    }

    #[inline]
    fn at(&self, end: End) -> &Extent {
        if end == End::Front { &self.front } else { &self.back }
    }

    #[inline]
    pub fn count(&self) -> u64 {
        self.front.count + self.back.count
    }

    /// The offset in the body that follows the buffers, or 0 if there are none.
    #[inline]
    pub fn end(&self) -> usize {
        self.back.bytes.end
    }

    fn leaves<'b>(&self, body: &'b [u8]) -> [&'b [u8]; 2] {
        [&self.front, &self.back].map(|extent| &body[extent.bytes.clone()])
    }

    /// Turns `root`, the start of a descent to `rank`, into the start of the buffer that holds that rank.
    /// Tells whether one does. If not, the descent begins after the front buffer.
    #[inline]
    pub fn divert(&self, entry: &Entry, root: &mut Spot, rank: u64) -> bool {
        let back_rank = self.front.count + root.header.len;
        let (end, number, first) = if rank < self.front.count {
            (End::Front, FRONT, 0)
        } else if rank >= back_rank && self.back.count > 0 {
            (End::Back, BACK, back_rank)
        } else {
            root.rank = self.front.count;
            return false;
        };
        let Extent { count, bytes } = self.at(end);
        let entries = entry.body_slice().narrow(bytes.clone());
        root.node = Visit { number, entries, count: *count, is_first: false, is_last: false };
        root.rank = first;
        true
    }

    /// Like [`Buffers::divert`], for a search in a sorted tree. That has only a back buffer.
    #[inline]
    pub fn divert_search(&self, entry: &Entry, root: &mut Spot, target: &[u8]) -> bool {
        debug_assert_eq!(self.front.count, 0);
        let [_, back] = self.leaves(entry.body());
        let is_reached = !back.is_empty() && {
            let first = &back[sized_at(back, 0)];
            first[..first.len().min(target.len())] <= *target
        };
        is_reached && self.divert(entry, root, root.header.len)
    }
}

impl Spot {
    /// The end whose buffer the spot is in, if any.
    #[inline]
    pub(super) fn buffer(&self) -> Option<End> {
        match self.node.number {
            FRONT => Some(End::Front),
            BACK => Some(End::Back),
            _ => None,
        }
    }
}

/// The most bytes in one buffer.
#[inline]
pub(super) fn limit(txn: &Txn<'_>) -> usize {
    txn.options().node_size.min(u16::MAX.into())
}

impl Tree<'_> {
    /// The same tree, with buffers at the offset `start` of its key's body once the key has an id. A
    /// key's own tree has them at 0, before its root. Nothing follows those of a named one.
    pub const fn buffered(self, start: usize) -> Self {
        assert!(start == 0 || matches!(self.home, Home::Named(_)));
        Self { buffers_start: Some(start), ..self }
    }

    #[inline]
    pub(super) fn buffers(self, entry: &Entry) -> Buffers {
        self.buffers_start.map_or_else(Buffers::default, |start| Buffers::read(entry.body(), start))
    }

    /// The items that lie in the key's row, and not in nodes.
    pub fn buffered_items(self, entry: &Entry) -> impl Iterator<Item = &[u8]> {
        self.buffers(entry).leaves(entry.body()).into_iter().flat_map(sized_items)
    }

    /// The ranks of the other items.
    pub fn ranks_in_nodes(self, view: &mut View<'_>, entry: &Entry) -> Result<Range<u64>> {
        let first = self.buffers(entry).front.count;
        Ok(first..first + self.start(view, entry)?.header.len)
    }

    /// Adds an item at `end` of a buffered tree. In a sorted one it must be the greatest.
    #[inline]
    pub fn push(self, txn: &mut Txn<'_>, entry: &mut Entry, end: End, item: &[u8]) -> Result<()> {
        let mut encoded = Buffer::new();
        push_sized(&mut encoded, &[item]);
        if !entry.is_sub_keyed() || encoded.len() > limit(txn) / 2 {
            return self.insert_at_end(txn, entry, end, &encoded, 1);
        }
        let mut len = self.buffers(entry).at(end).bytes.len();
        if len + encoded.len() > limit(txn) {
            self.flush(txn, entry, end)?;
            len = 0;
        }
        let offset = if end == End::Front { 0 } else { len };
        self.edit_buffer(txn, entry, end, offset..offset, &encoded, 1)
    }

    /// The spot of the item at `end` of a buffered tree, which is about to be removed. An empty buffer
    /// first takes the leaf next to it, for the pops that are likely to follow.
    #[inline]
    pub fn spot_to_pop(self, txn: &mut Txn<'_>, entry: &mut Entry, end: End) -> Result<Spot> {
        let rank = if end == End::Front { 0 } else { self.len(txn, entry)?.saturating_sub(1) };
        let leaf = self.leaf_at(txn, entry, rank, |_, _, _| Ok(()))?;
        let Visit { entries, count, .. } = &leaf.node;
        if leaf.path.is_empty() || *count < REFILL_LEN_MIN || entries.len() > limit(txn) {
            return Ok(leaf.skip_to(rank));
        }
        let (items, count) = (entries.clone(), *count);
        self.remove_from_leaf(txn, entry, leaf, items.len(), count)?;
        self.edit_buffer(txn, entry, end, 0..0, &items, count as i64)?;
        self.at(txn, entry, rank)
    }

    fn insert_at_end(
        self,
        txn: &mut Txn<'_>,
        entry: &mut Entry,
        end: End,
        encoded: &[u8],
        count: u64,
    ) -> Result<()> {
        let spot = self.spot_at_end(txn, entry, end)?;
        self.insert_run(txn, entry, spot, encoded, count)
    }

    /// Empties the buffer at `end`. Every item keeps its rank.
    #[cold]
    pub(super) fn flush(self, txn: &mut Txn<'_>, entry: &mut Entry, end: End) -> Result<()> {
        let buffers = self.buffers(entry);
        let Extent { count, bytes } = buffers.at(end);
        let items = entry.body()[bytes.clone()].to_vec();
        self.edit_buffer(txn, entry, end, 0..items.len(), &[], -(*count as i64))?;
        self.insert_at_end(txn, entry, end, &items, *count)
    }

    /// Replaces `range` of the buffer at `end`, which gains `added` items and must stay within its limit.
    #[inline]
    pub(super) fn edit_buffer(
        self,
        txn: &mut Txn<'_>,
        entry: &mut Entry,
        end: End,
        range: Range<usize>,
        inserted: &[u8],
        added: i64,
    ) -> Result<()> {
        let start = self.buffers_start.expect("the tree is buffered");
        if entry.body().get(start) != Some(&MARK) {
            let mut header = [0; HEADER_LEN];
            header[0] = MARK;
            entry.splice(txn, start..start, &header)?;
        }
        let buffers = self.buffers(entry);
        let Extent { count, bytes } = buffers.at(end);
        let len = bytes.len() - range.len() + inserted.len();
        let sizes = [count.wrapping_add_signed(added) as usize, len]
            .map(|size| u16::try_from(size).expect("a buffer is within its limit").to_be_bytes());
        let at = start + 1 + if end == End::Front { 0 } else { SIZES_LEN };
        entry.splice(txn, at..at + SIZES_LEN, sizes.as_flattened())?;
        entry.splice(txn, bytes.start + range.start..bytes.start + range.end, inserted)
    }
}
