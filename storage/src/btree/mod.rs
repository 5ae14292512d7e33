//! The counted B+tree, which is every collection's index: a tree of byte strings whose inner nodes
//! count the items below them.
//!
//! Each node is one row, so finding an item, its rank or the nth item takes O(log n) point reads
//! and never meets a tombstone. A key that *is* a tree holds the root in its own row. While such a
//! key has no id, that root is one leaf that never splits: the packed form of a small collection. A tree
//! that grows at its ends may keep the items there in that row too: see [`ends`].

mod build;
mod copy;
mod cursor;
mod edit;
mod ends;
mod node;
mod push;
mod reshape;
#[cfg(test)]
mod tests;

use smallvec::SmallVec;

pub(crate) use self::build::Builder;
pub(crate) use self::cursor::Cursor;
pub use self::cursor::Direction;
use self::ends::Buffers;
pub(crate) use self::node::{Buffer, push_sized, sized_at, sized_items, touch_lines};
use self::node::{Child, Inner, POSITIONAL_CHILD_LEN, ROOT_HEADER_LEN, RootHeader, Target};
pub use self::push::End;
pub(crate) use self::push::Pusher;
use crate::base::error::{Result, Stop};
use crate::base::kind::Kind;
use crate::base::options::Options;
use crate::base::row::{Id, Part, RowKey, Slice, U48_LEN, u48};
use crate::engine::entry::Entry;
use crate::engine::txn::view::View;

const ROOT: u64 = 0;

/// The highest bit of a root's last node number. No tree ever gives out so many.
const FLAG: u64 = 1 << 47;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Order {
    /// Items are in order of their bytes. They are distinct, and go where [`Tree::find`] says.
    Sorted,
    /// Items stay in the order in which the caller has placed them, as in a list.
    Positional,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Tree<'n> {
    home: Home<'n>,
    order: Order,
    /// See [`Tree::buffered`].
    buffers_start: Option<usize>,
    /// The size limit of a leaf, as a multiple of the usual one.
    leaf_scale: u8,
}

/// Where a tree's root is stored: in its key's own row, or in a row of its own under a name.
#[derive(Clone, Copy, Debug)]
enum Home<'n> {
    Key(Kind),
    Named(&'n [u8]),
}

/// A place in a leaf, before an item or at the end. Any change to the tree makes it stale.
pub(crate) struct Spot {
    header: RootHeader,
    /// The inner nodes above, from the root down.
    path: SmallVec<[Step; 4]>,
    node: Visit,
    offset: usize,
    /// The number of items before the spot.
    pub rank: u64,
}

/// A node as a descent finds it.
struct Visit {
    number: u64,
    /// The node's bytes. For an inner node, they include its directory.
    entries: Slice,
    count: u64,
    is_first: bool,
    is_last: bool,
}

/// One inner node on the path from the root to a leaf.
#[derive(Clone, Copy)]
struct Step {
    number: u64,
    /// The byte offset and the item count of the child into which the path descends.
    offset: usize,
    count: u64,
    is_edge: bool,
}

impl Spot {
    /// The item here. At the end of a leaf there is none, even if the tree has more.
    #[inline]
    pub fn item(&self) -> Option<&[u8]> {
        let leaf = &*self.node.entries;
        (self.offset < leaf.len()).then(|| &leaf[sized_at(leaf, self.offset)])
    }

    /// The item here, which must exist, without a copy.
    pub fn into_item(self) -> Slice {
        let item = sized_at(&self.node.entries, self.offset);
        self.node.entries.narrow(item)
    }

    #[inline]
    fn expect(self, item: &[u8]) -> Result<Self> {
        if self.item() == Some(item) {
            Ok(self)
        } else {
            Err(Stop::inconsistent("an index lacks an element"))
        }
    }

    /// Moves from the start of a leaf to `rank`, which lies in it or at its end.
    #[inline]
    fn skip_to(mut self, rank: u64) -> Self {
        let leaf = &*self.node.entries;
        let skipped = rank - self.rank;
        self.offset =
            if skipped == self.node.count { leaf.len() } else { node::skip(leaf, skipped) };
        self.rank = rank;
        self
    }

    /// Moves along a sorted leaf to the first item that is not less than `target`.
    #[inline]
    fn advance_past_lesser(&mut self, target: &Target<'_>) {
        // Items often start alike, as at equal scores, and then comparing costs more than walking.
        const STRIDE: u64 = 4;
        let leaf = &*self.node.entries;
        for _ in 0..self.node.count / STRIDE {
            let last = (1..STRIDE).fold(self.offset, |offset, _| sized_at(leaf, offset).end);
            let last = sized_at(leaf, last);
            if !target.is_after(leaf, last.clone()) {
                break;
            }
            self.offset = last.end;
            self.rank += STRIDE;
        }
        self.advance_to(|leaf, item| !target.is_after(leaf, item));
    }

    /// Moves along the leaf to the first item for which `is_wanted` holds. The closure gets the
    /// leaf's bytes and the item's range in them.
    #[inline]
    fn advance_to(&mut self, mut is_wanted: impl FnMut(&[u8], std::ops::Range<usize>) -> bool) {
        let leaf = &*self.node.entries;
        let mut offset = self.offset;
        let mut rank = self.rank;
        while offset < leaf.len() {
            let item = sized_at(leaf, offset);
            if is_wanted(leaf, item.clone()) {
                break;
            }
            offset = item.end;
            rank += 1;
        }
        self.offset = offset;
        self.rank = rank;
    }
}

impl<'n> Tree<'n> {
    /// The tree that is a key's whole value. Inserting its first item creates the key, and removing
    /// its last deletes the key.
    pub const fn of_key(kind: Kind, order: Order) -> Self {
        Self { home: Home::Key(kind), order, buffers_start: None, leaf_scale: 1 }
    }

    /// A further tree of a key that has an id. The empty `name` is that of the key's own tree.
    pub const fn named(name: &'n [u8], order: Order) -> Self {
        Self { home: Home::Named(name), order, buffers_start: None, leaf_scale: 1 }
    }

    /// The same tree, with leaves of `scale` times the usual size.
    pub const fn with_leaf_scale(self, scale: u8) -> Self {
        Self { leaf_scale: scale, ..self }
    }

    /// The size beyond which a leaf splits.
    #[inline]
    pub fn leaf_limit(self, options: &Options) -> usize {
        options.node_size * usize::from(self.leaf_scale)
    }

    /// The length of a tree made by [`Tree::of_key`], buffered or not, which takes no read.
    #[inline]
    pub fn len_of_key(entry: &Entry) -> u64 {
        let buffers = Buffers::read(entry.body(), 0);
        buffers.count() + RootHeader::read(&entry.body()[buffers.end()..]).len
    }

    pub fn len(self, view: &mut View<'_>, entry: &Entry) -> Result<u64> {
        Ok(self.start(view, entry)?.header.len + self.buffers(entry).count())
    }

    /// The spot of the first item that is not less than `target`, or where that would go.
    ///
    /// If an item starts with `target`, and no two items ever shared a prefix of that length, then
    /// it is this spot's [`Spot::item`].
    pub fn find(self, view: &mut View<'_>, entry: &Entry, target: &[u8]) -> Result<Spot> {
        self.search(view, entry, target, true)
    }

    /// Like [`Tree::find`], but quicker, since the spot's rank is not counted.
    pub fn find_unranked(self, view: &mut View<'_>, entry: &Entry, target: &[u8]) -> Result<Spot> {
        self.search(view, entry, target, false)
    }

    #[inline(always)]
    fn search(
        self,
        view: &mut View<'_>,
        entry: &Entry,
        target: &[u8],
        counts_rank: bool,
    ) -> Result<Spot> {
        let mut spot = self.start(view, entry)?;
        let is_buffered = self.buffers(entry).divert_search(entry, &mut spot, target);
        let target = Target::new(target);
        for _ in (0..spot.header.height).filter(|_| !is_buffered) {
            let inner = Inner::of(&spot.node.entries, self.order);
            let index = inner.child_for(&target);
            if counts_rank {
                spot.rank += inner.items_before(index, spot.node.count);
            }
            self.descend(view, entry, &mut spot, index)?;
        }
        touch_lines(&spot.node.entries);
        spot.advance_past_lesser(&target);
        Ok(spot)
    }

    /// Like two calls of [`Tree::find_unranked`], run in step so that their processor cache misses
    /// overlap.
    fn find_two(
        self,
        view: &mut View<'_>,
        entry: &Entry,
        targets: [&[u8]; 2],
    ) -> Result<[Spot; 2]> {
        let targets = targets.map(Target::new);
        let mut spots = [self.start(view, entry)?, self.start(view, entry)?];
        for height in (1..=spots[0].header.height).rev() {
            let parents = spots.each_ref().map(|spot| Inner::of(&spot.node.entries, self.order));
            let indexes = [0, 1].map(|side| parents[side].child_for(&targets[side]));
            if height == 1
                && let Some(hot) = view.hot()
            {
                let leaf = |side: usize| parents[side].child(indexes[side]).number;
                let hashes = [0, 1].map(|side| self.node_row(entry, leaf(side)).hash_word());
                for leaf in hot.guess_all::<2>(&hashes).into_iter().flatten() {
                    touch_lines(leaf);
                }
            }
            // Try both descents before returning a miss, so that one load serves both.
            let first = self.descend(view, entry, &mut spots[0], indexes[0]);
            first.and(self.descend(view, entry, &mut spots[1], indexes[1]))?;
        }
        for (spot, target) in spots.iter_mut().zip(targets) {
            spot.advance_past_lesser(&target);
        }
        Ok(spots)
    }

    /// Like [`Tree::find`], for an item that another structure says is there.
    pub fn find_known(self, view: &mut View<'_>, entry: &Entry, item: &[u8]) -> Result<Spot> {
        self.find(view, entry, item)?.expect(item)
    }

    /// The spot of the item with `rank`, or the end of the tree if that is its length.
    pub fn at(self, view: &mut View<'_>, entry: &Entry, rank: u64) -> Result<Spot> {
        Ok(self.leaf_at(view, entry, rank, |_, _, _| Ok(()))?.skip_to(rank))
    }

    /// The start of the leaf that holds `rank`. `before_leaf` sees the descent at the leaf's parent,
    /// with the index of the leaf in it.
    #[inline]
    fn leaf_at(
        self,
        view: &mut View<'_>,
        entry: &Entry,
        rank: u64,
        mut before_leaf: impl FnMut(&mut View<'_>, &Spot, usize) -> Result<()>,
    ) -> Result<Spot> {
        let mut spot = self.start(view, entry)?;
        let buffers = self.buffers(entry);
        assert!(rank <= spot.header.len + buffers.count());
        if buffers.divert(entry, &mut spot, rank) {
            return Ok(spot);
        }
        for height in (1..=spot.header.height).rev() {
            let inner = Inner::of(&spot.node.entries, self.order);
            let (index, skipped) = inner.child_holding(rank - spot.rank, spot.node.count);
            spot.rank += skipped;
            if height == 1 {
                before_leaf(view, &spot, index)?;
            }
            self.descend(view, entry, &mut spot, index)?;
        }
        Ok(spot)
    }

    /// In a packed tree, the spot of the first item that `matches`, or else the end.
    #[inline]
    pub fn search_packed(
        self,
        view: &mut View<'_>,
        entry: &Entry,
        mut matches: impl FnMut(&[u8]) -> bool,
    ) -> Result<Spot> {
        let mut spot = self.start(view, entry)?;
        debug_assert_eq!(spot.header.height, 0);
        spot.advance_to(|leaf, item| matches(&leaf[item]));
        view.spend(1 + spot.rank / 64)?;
        Ok(spot)
    }

    /// In a packed tree, the spot at `offset` of [`Tree::packed_leaf`]. Its rank is not counted.
    #[inline]
    pub fn packed_spot(self, view: &mut View<'_>, entry: &Entry, offset: usize) -> Result<Spot> {
        view.spend(1)?;
        Ok(Spot { offset, ..self.start(view, entry)? })
    }

    /// A bit that a type may keep with a key's own tree, if that has no buffers. It starts out clear.
    /// `body` may be any bytes.
    #[inline]
    pub fn is_flagged(body: &[u8]) -> bool {
        body.first_chunk::<ROOT_HEADER_LEN>()
            .is_some_and(|header| RootHeader::read(header).last_number & FLAG != 0)
    }

    /// The items of a packed tree as [`push_sized`] has written them, given its key's body.
    #[inline]
    pub fn packed_leaf(body: &[u8]) -> &[u8] {
        body.get(ROOT_HEADER_LEN..).unwrap_or_default()
    }

    /// The items of a packed tree, given its key's body.
    pub fn packed_items(body: &[u8]) -> impl Iterator<Item = &[u8]> {
        sized_items(Self::packed_leaf(body))
    }

    /// The row of the first or last child of a positional root, for prefetching. `body` was found
    /// by a guess, so it may belong to another key and must not be trusted.
    #[inline]
    pub fn guess_edge_row(id: Id, body: &[u8], end: End) -> Option<RowKey> {
        let (header, children) = body.split_first_chunk::<ROOT_HEADER_LEN>()?;
        let child: &[u8; POSITIONAL_CHILD_LEN] =
            if end == End::Front { children.first_chunk()? } else { children.last_chunk()? };
        (1..ends::MARK)
            .contains(&RootHeader::read(header).height)
            .then(|| Part::Node.row(id, &[], &child[..U48_LEN]))
    }

    /// The root, with its header; empty if the tree is.
    #[inline]
    fn root(self, view: &mut View<'_>, entry: &Entry) -> Result<Slice> {
        Ok(match self.home {
            Home::Key(_) => entry.body_slice().skip(self.buffers(entry).end()),
            Home::Named(_) => view.get(&self.node_row(entry, ROOT))?.unwrap_or_default().into(),
        })
    }

    #[inline]
    fn start(self, view: &mut View<'_>, entry: &Entry) -> Result<Spot> {
        let root = self.root(view, entry)?;
        let header = RootHeader::read(&root);
        let header_len = ROOT_HEADER_LEN.min(root.len());
        let entries = root.skip(header_len);
        let node =
            Visit { number: ROOT, entries, count: header.len, is_first: true, is_last: true };
        Ok(Spot { header, path: SmallVec::new(), node, offset: 0, rank: 0 })
    }

    #[inline]
    fn descend(
        self,
        view: &mut View<'_>,
        entry: &Entry,
        spot: &mut Spot,
        index: usize,
    ) -> Result<()> {
        let parent = &spot.node;
        let inner = Inner::of(&parent.entries, self.order);
        let offset = inner.offset(index);
        let Child { number, count, .. } = Child::at(inner.entries, offset).0;
        let is_edge = parent.is_first || parent.is_last;
        spot.path.push(Step { number: parent.number, offset, count, is_edge });
        debug_assert!(count > 0 && number != ROOT, "a child holds items, and is not the root");
        spot.node = Visit {
            number,
            entries: self.node(view, entry, number)?,
            count,
            is_first: parent.is_first && index == 0,
            is_last: parent.is_last && index + 1 == inner.len,
        };
        Ok(())
    }

    /// A node at `height`, without its directory.
    fn entries_of(self, node: Slice, height: u8) -> Slice {
        let len = if height == 0 { node.len() } else { Inner::of(&node, self.order).entries.len() };
        node.narrow(0..len)
    }

    #[inline]
    fn node(self, view: &mut View<'_>, entry: &Entry, number: u64) -> Result<Slice> {
        if number == ROOT {
            return Ok(self.root(view, entry)?.skip(ROOT_HEADER_LEN));
        }
        let node = view.get(&self.node_row(entry, number))?;
        node.map(Slice::from).ok_or_else(|| Stop::inconsistent("an index lacks a node"))
    }

    #[inline]
    fn node_row(self, entry: &Entry, number: u64) -> RowKey {
        match self.home {
            Home::Key(_) => Part::Node.numbered_row(entry.own_id(), number),
            Home::Named(name) => entry.part_row(Part::Node, name, &u48(number)),
        }
    }

    #[inline]
    fn name(self) -> &'n [u8] {
        match self.home {
            Home::Key(_) => &[],
            Home::Named(name) => name,
        }
    }
}
