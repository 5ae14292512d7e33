//! Walks a range of ranks, a leaf at a time.

use std::ops::Range;

use smallvec::SmallVec;

use super::node::{Inner, offsets, sized_at};
use super::{Spot, Tree};
use crate::base::error::Result;
use crate::base::row::Slice;
use crate::engine::entry::Entry;
use crate::engine::txn::view::View;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Forward,
    Backward,
}

/// A walk through a range of ranks. The tree must not change meanwhile.
pub(crate) struct Cursor<'n> {
    tree: Tree<'n>,
    /// The ranks that are yet to come.
    ranks: Range<u64>,
    direction: Direction,
    leaf: Slice,
    /// Going forward, the offset of the next item.
    offset: usize,
    /// Going backward, the offsets of the leaf's items that are yet to come.
    earlier: SmallVec<[usize; 16]>,
    prefetched: Option<u64>,
}

impl<'n> Tree<'n> {
    /// Returns a cursor over `ranks`, which must lie within the tree.
    pub fn cursor(self, ranks: Range<u64>, direction: Direction) -> Cursor<'n> {
        let leaf = Slice::default();
        let earlier = SmallVec::new();
        Cursor { tree: self, ranks, direction, leaf, offset: 0, earlier, prefetched: None }
    }

    /// Like [`Tree::leaf_at`], but has the leaf loaded together with its siblings that hold any of
    /// `ranks`. `prefetched` remembers the parent for which that was last done.
    pub(super) fn leaf_within(
        self,
        view: &mut View<'_>,
        entry: &Entry,
        rank: u64,
        ranks: &Range<u64>,
        prefetched: &mut Option<u64>,
    ) -> Result<Spot> {
        self.leaf_at(view, entry, rank, |view, spot, leaf| {
            let parent = Inner::of(&spot.node.entries, self.order);
            if (spot.rank <= ranks.start && ranks.end <= spot.rank + parent.count(leaf))
                || prefetched.replace(spot.node.number) == Some(spot.node.number)
            {
                return Ok(());
            }
            let mut first = leaf;
            let mut start = spot.rank;
            let mut last = leaf;
            let mut end = spot.rank + parent.count(leaf);
            while first > 0 && start > ranks.start {
                start -= parent.count(first - 1);
                first -= 1;
            }
            while last + 1 < parent.len && end < ranks.end {
                end += parent.count(last + 1);
                last += 1;
            }
            view.prefetch((first..=last).map(|at| self.node_row(entry, parent.child(at).number)))
        })
    }
}

impl Cursor<'_> {
    #[inline]
    pub fn next(&mut self, view: &mut View<'_>, entry: &Entry) -> Result<Option<&[u8]>> {
        Ok(self.advance(view, entry)?.map(|item| &self.leaf[item]))
    }

    /// The leaf of the latest item.
    #[inline]
    pub fn leaf(&self) -> &[u8] {
        &self.leaf
    }

    /// Like [`Cursor::next`], but returns the item's place in [`Cursor::leaf`].
    #[inline]
    pub fn advance(&mut self, view: &mut View<'_>, entry: &Entry) -> Result<Option<Range<usize>>> {
        if self.ranks.is_empty() {
            return Ok(None);
        }
        let item = match self.direction {
            Direction::Forward => {
                if self.offset == self.leaf.len() {
                    self.enter_leaf(view, entry, self.ranks.start)?;
                }
                let item = sized_at(&self.leaf, self.offset);
                self.offset = item.end;
                self.ranks.start += 1;
                item
            }
            Direction::Backward => {
                if self.earlier.is_empty() {
                    self.enter_leaf(view, entry, self.ranks.end - 1)?;
                }
                self.ranks.end -= 1;
                sized_at(&self.leaf, self.earlier.pop().unwrap_or_default())
            }
        };
        Ok(Some(item))
    }

    fn enter_leaf(&mut self, view: &mut View<'_>, entry: &Entry, rank: u64) -> Result<()> {
        let start = self.tree.leaf_within(view, entry, rank, &self.ranks, &mut self.prefetched)?;
        let first = start.rank.max(self.ranks.start);
        let spot = start.skip_to(first);
        // Four items count as one unit of work, which is the cost of touching a row.
        view.spend(spot.node.count.min(self.ranks.end - self.ranks.start) / 4)?;
        self.leaf = spot.node.entries;
        self.offset = spot.offset;
        if self.direction == Direction::Backward {
            let wanted = offsets(&self.leaf[spot.offset..], 0).take((rank + 1 - first) as usize);
            self.earlier.extend(wanted.map(|offset| spot.offset + offset));
        }
        Ok(())
    }
}
