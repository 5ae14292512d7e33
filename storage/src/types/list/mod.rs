//! Lists.
//!
//! ```text
//! items, by position:   element
//! ```
//!
//! A list is its key's own tree, with buffers at both ends, so a leaf is a run of elements. A large one is [`external`].

mod data_type;

use std::ops::{ControlFlow, Range};

use crate::base::error::Result;
use crate::base::kind::Kind;
use crate::btree::{Cursor, Direction, End, Order, Pusher, Tree};
use crate::engine::entry::Entry;
use crate::engine::external::{self, Element, StandIn};
use crate::engine::txn::Txn;
use crate::engine::txn::view::View;

const ITEMS: Tree<'_> = Tree::of_key(Kind::List, Order::Positional).buffered(0);

/// A trim that keeps less than one element in this many copies the kept elements to a new list,
/// instead of removing the others.
const REBUILDING_RATIO: u64 = 8;

pub struct List {
    entry: Entry,
}

impl List {
    #[inline]
    pub fn open(view: &mut View<'_>, key: &[u8]) -> Result<Self> {
        Self::of(view.open(key)?)
    }

    #[inline]
    pub fn of(entry: Entry) -> Result<Self> {
        Ok(Self { entry: entry.expect(Kind::List)? })
    }

    pub(crate) fn into_entry(self) -> Entry {
        self.entry
    }

    pub fn len(&self) -> u64 {
        Tree::len_of_key(&self.entry)
    }

    pub fn is_empty(&self) -> bool {
        !self.entry.exists()
    }

    /// The ranks of the `count` elements nearest to `end`, or of all if there are fewer.
    pub fn ranks_at(&self, end: End, count: u64) -> Range<u64> {
        match end {
            End::Front => 0..count.min(self.len()),
            End::Back => self.len().saturating_sub(count)..self.len(),
        }
    }

    /// The element at `rank`, which must lie within the list.
    pub fn get(&self, view: &mut View<'_>, rank: u64) -> Result<Element> {
        let item = ITEMS.at(view, &self.entry, rank)?.into_item();
        Element::of(view, &self.entry, item)
    }

    /// Replaces the element at `rank`, which must lie within the list.
    pub fn set(&mut self, txn: &mut Txn<'_>, rank: u64, element: &[u8]) -> Result<()> {
        let spot = ITEMS.at(txn, &self.entry, rank)?;
        external::discard(txn, &mut self.entry, spot.item().unwrap_or_default())?;
        self.store(txn, element, |txn, entry, item| ITEMS.replace(txn, entry, spot, &[item]))
    }

    /// Inserts an element before `rank`, or at the end if that is the list's length.
    pub fn insert(&mut self, txn: &mut Txn<'_>, rank: u64, element: &[u8]) -> Result<()> {
        let spot = ITEMS.at(txn, &self.entry, rank)?;
        self.store(txn, element, |txn, entry, item| ITEMS.insert(txn, entry, spot, &[item]))
    }

    #[inline]
    pub fn push(&mut self, txn: &mut Txn<'_>, end: End, element: &[u8]) -> Result<()> {
        self.store(txn, element, |txn, entry, item| ITEMS.push(txn, entry, end, item))
    }

    /// Has `place` put `element` in the tree, or its stand-in if it is large.
    #[inline]
    fn store(
        &mut self,
        txn: &mut Txn<'_>,
        element: &[u8],
        place: impl FnOnce(&mut Txn<'_>, &mut Entry, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let stand_in = external::store(txn, element)?;
        place(txn, &mut self.entry, stand_in.as_ref().map_or(element, StandIn::bytes))?;
        self.end_edit(txn, stand_in)
    }

    /// Records the key as changed now, so that its change is listed before that of another key
    /// which the command has to write first.
    #[inline]
    pub fn begin_writing(&mut self, txn: &mut Txn<'_>) -> Result<()> {
        self.entry.record(txn)
    }

    /// Returns a writer that pushes many elements faster than [`List::push`] does.
    pub fn writer(&mut self, end: End) -> ListWriter<'_> {
        ListWriter { list: self, items: ITEMS.pusher(end) }
    }

    /// Removes the element at `end`, if there is one, and returns what `read` makes of it.
    #[inline]
    pub fn pop<T>(
        &mut self,
        txn: &mut Txn<'_>,
        end: End,
        read: impl FnOnce(&[u8]) -> T,
    ) -> Result<Option<T>> {
        let spot = ITEMS.spot_to_pop(txn, &mut self.entry, end)?;
        let Some(item) = spot.item() else { return Ok(None) };
        let result = read(external::load(txn, &self.entry, item)?.as_deref().unwrap_or(item));
        external::discard(txn, &mut self.entry, item)?;
        ITEMS.remove(txn, &mut self.entry, spot).map(|()| Some(result))
    }

    pub fn elements(&self, ranks: Range<u64>, direction: Direction) -> Elements<'_> {
        Elements { entry: &self.entry, items: ITEMS.cursor(ranks, direction), external: None }
    }

    /// Visits the rank of each copy of `wanted` among the `reach` elements nearest to `from`.
    pub fn find(
        &self,
        view: &mut View<'_>,
        wanted: &[u8],
        from: End,
        reach: u64,
        mut visit: impl FnMut(u64) -> ControlFlow<()>,
    ) -> Result<()> {
        let len = self.len();
        let reach = reach.min(self.len());
        let mut passed = 0;
        while passed < reach {
            // A cursor loads ahead over its whole range. So search in stretches that start short
            // and grow, and an early match reads little.
            let stop = if self.entry.is_sub_keyed() { reach.min(passed * 4 + 16) } else { reach };
            let ranks = if from == End::Front { passed..stop } else { len - stop..len - passed };
            let mut items = ITEMS.cursor(ranks, from.inward());
            while let Some(item) = items.next(view, &self.entry)? {
                let rank = if from == End::Front { passed } else { len - 1 - passed };
                let is_wanted = match StandIn::parse(item) {
                    None => item == wanted,
                    Some(stand_in) if stand_in.len() != wanted.len() as u64 => false,
                    Some(stand_in) => *stand_in.load(view, &self.entry)? == *wanted,
                };
                if is_wanted && visit(rank).is_break() {
                    return Ok(());
                }
                passed += 1;
            }
        }
        Ok(())
    }

    /// Removes the `most` copies of `unwanted` that are nearest to `from`, and counts them.
    pub fn remove(
        &mut self,
        txn: &mut Txn<'_>,
        unwanted: &[u8],
        from: End,
        most: u64,
    ) -> Result<u64> {
        let in_place_max = txn.options().scattered_edits_max();
        let mut ranks = Vec::new();
        let mut count = 0;
        let mut farthest = 0;
        self.find(txn, unwanted, from, u64::MAX, |rank| {
            count += 1;
            farthest = rank;
            if ranks.len() < in_place_max {
                ranks.push(rank);
            }
            if count < most { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        if count > ranks.len() as u64 {
            let span = ranks[0].min(farthest)..=ranks[0].max(farthest);
            let survives = |rank, element: &[u8]| !span.contains(&rank) || element != unwanted;
            return self.rebuild(txn, 0..self.len(), survives).map(|()| count);
        }
        ranks.sort_unstable();
        for rank in ranks.into_iter().rev() {
            let spot = ITEMS.at(txn, &self.entry, rank)?;
            external::discard(txn, &mut self.entry, spot.item().unwrap_or_default())?;
            ITEMS.remove(txn, &mut self.entry, spot)?;
        }
        Ok(count)
    }

    /// Keeps only the elements with `kept` ranks. This may commit in steps, so a command must read
    /// or write nothing afterwards.
    pub fn trim(&mut self, txn: &mut Txn<'_>, kept: Range<u64>) -> Result<()> {
        if self.is_empty() || kept.is_empty() {
            return self.entry.delete(txn).map(drop);
        }
        if self.entry.is_sub_keyed() && (kept.end - kept.start) * REBUILDING_RATIO < self.len() {
            return self.rebuild(txn, kept, |_, _| true);
        }
        // As in Redis, a trim that removes nothing still aborts a `WATCH`.
        self.entry.record(txn)?;
        self.remove_range(txn, kept.end..self.len() + kept.start)
    }

    /// Removes the elements with `ranks`. This may commit in steps, so a command must read or write
    /// nothing afterwards.
    pub fn remove_range(&mut self, txn: &mut Txn<'_>, ranks: Range<u64>) -> Result<()> {
        ITEMS.remove_range(txn, &mut self.entry, ranks, external::discard)
    }

    /// Replaces the list with the elements in `ranks` for which `survives` holds. They go into a
    /// new collection, which can outgrow memory before it commits.
    fn rebuild(
        &mut self,
        txn: &mut Txn<'_>,
        ranks: Range<u64>,
        survives: impl Fn(u64, &[u8]) -> bool,
    ) -> Result<()> {
        // The old list stays readable after its deletion, since its rows are swept only after the
        // commit.
        let old = Self { entry: self.entry.clone() };
        self.entry.delete(txn)?;
        let mut rank = ranks.start;
        let mut elements = old.elements(ranks, Direction::Forward);
        let mut writer = self.writer(End::Back);
        while let Some(element) = elements.next(txn)? {
            if survives(rank, element) {
                writer.push(txn, element)?;
            }
            rank += 1;
        }
        writer.finish(txn)?;
        self.entry.set_deadline(txn, old.entry.deadline())
    }

    /// Whether the list is packed, but has grown too large to stay so.
    #[inline]
    fn is_overpacked(&self, view: &View<'_>) -> bool {
        // A checkpoint rewrites a changed row whole, so a list that is packed beyond one node's size
        // would make each push cost more than it does in a large list.
        let size_max = view.options().node_size;
        let len_max =
            u64::try_from(view.options().packed_list_size).map_or(u64::MAX, |len| len.max(1));
        !self.entry.is_sub_keyed() && (self.len() > len_max || self.entry.body().len() > size_max)
    }

    /// Unpacks the list if it has to be, and links the external element that it has got, if any.
    #[inline]
    fn end_edit(&mut self, txn: &mut Txn<'_>, added: Option<StandIn>) -> Result<()> {
        if self.is_overpacked(txn) || (added.is_some() && !self.entry.is_sub_keyed()) {
            ITEMS.unpack(txn, &mut self.entry)?;
        }
        added.map_or(Ok(()), |stand_in| stand_in.link_to(txn, &self.entry))
    }
}

/// Pushes elements a leaf at a time.
#[must_use = "the last elements are only stored by `finish`"]
pub struct ListWriter<'a> {
    list: &'a mut List,
    items: Pusher<'static>,
}

impl ListWriter<'_> {
    #[inline]
    pub fn push(&mut self, txn: &mut Txn<'_>, element: &[u8]) -> Result<()> {
        let stand_in = external::store(txn, element)?;
        let item = stand_in.as_ref().map_or(element, StandIn::bytes);
        self.items.push(txn, &mut self.list.entry, item)?;
        if stand_in.is_some() || self.list.is_overpacked(txn) {
            self.flush(txn, stand_in)?;
        }
        Ok(())
    }

    #[inline]
    pub fn finish(mut self, txn: &mut Txn<'_>) -> Result<()> {
        self.flush(txn, None)
    }

    #[inline]
    fn flush(&mut self, txn: &mut Txn<'_>, added: Option<StandIn>) -> Result<()> {
        self.items.flush(txn, &mut self.list.entry)?;
        self.list.end_edit(txn, added)
    }
}

/// A walk through part of a list.
pub struct Elements<'a> {
    entry: &'a Entry,
    items: Cursor<'static>,
    /// The latest element, if it is external.
    external: Option<Element>,
}

impl Elements<'_> {
    #[inline]
    pub fn next(&mut self, view: &mut View<'_>) -> Result<Option<&[u8]>> {
        self.external = None;
        let Some(item) = self.items.next(view, self.entry)? else { return Ok(None) };
        self.external = external::load(view, self.entry, item)?;
        Ok(Some(self.external.as_deref().unwrap_or(item)))
    }
}
