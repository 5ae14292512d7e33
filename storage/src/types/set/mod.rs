//! Sets.
//!
//! ```text
//! packed     items, in Redis's order:  tag (1) | member
//! sub-keyed  items, in hash order:     position (6) | member
//! ```
//!
//! A packed set whose tags are all [`IN_NUMERIC_ORDER`] holds integers, and keeps them sorted. Any
//! other keeps the order of insertion. A large set has no row for each member: its tree is sorted by
//! the members' positions, which is enough to find one.

mod build;
mod data_type;

use std::cmp::Ordering;
use std::ops::Range;

use memchr::memchr;
use smallvec::SmallVec;
use thermocline_proto::number::parse_i64;

pub use self::build::SetBuilder;
use super::names;
use crate::base::error::{Result, Stop};
use crate::base::kind::Kind;
use crate::base::options::Options;
use crate::base::row::U48_LEN;
use crate::base::sample::{SHUFFLED_MAX, sample};
use crate::btree::{Cursor, Direction, Order, Spot, Tree, sized_at};
use crate::engine::entry::Entry;
use crate::engine::txn::Txn;
use crate::engine::txn::propagation::CommandBatch;
use crate::engine::txn::view::View;

const PACKED: Tree<'_> = Tree::of_key(Kind::Set, Order::Positional);
const INDEX: Tree<'_> = Tree::of_key(Kind::Set, Order::Sorted);

const IN_NUMERIC_ORDER: u8 = 0;
const APPENDED: u8 = 1;

/// What determines the members that a pop picks: its seed, the size of the set and the count.
type Draw = [u64; 3];

fn picks([seed, len, count]: Draw) -> impl Iterator<Item = u64> {
    sample(fastrand::Rng::with_seed(seed), len, count)
}

pub struct Set {
    entry: Entry,
}

/// Compares integers in their one decimal form, without parsing them.
#[inline]
fn compare_integers(a: &[u8], b: &[u8]) -> Ordering {
    let by_digits = || a.len().cmp(&b.len()).then_with(|| a.iter().cmp(b));
    match (a[0] == b'-', b[0] == b'-') {
        (false, false) => by_digits(),
        (true, true) => by_digits().reverse(),
        (is_a_negative, is_b_negative) => is_b_negative.cmp(&is_a_negative),
    }
}

/// The tag for a new member of a packed set of `len`, or `None` if the set is too large to be
/// packed.
fn packed_tag(options: &Options, len: u64, are_integers: bool, member_len: usize) -> Option<u8> {
    if are_integers && len <= options.packed_integer_set_entries as u64 {
        return Some(IN_NUMERIC_ORDER);
    }
    let limit = options.packed_set;
    (len <= limit.entries as u64 && member_len <= limit.element_size).then_some(APPENDED)
}

impl Set {
    #[inline]
    pub fn open(view: &mut View<'_>, key: &[u8]) -> Result<Self> {
        Self::of(view.open(key)?)
    }

    #[inline]
    pub fn of(entry: Entry) -> Result<Self> {
        Ok(Self { entry: entry.expect(Kind::Set)? })
    }

    pub fn len(&self) -> u64 {
        Tree::len_of_key(&self.entry)
    }

    pub fn is_empty(&self) -> bool {
        !self.entry.exists()
    }

    /// Loads the index nodes for `members` in batches, where using them in turn would miss once each.
    pub fn prefetch<'m>(
        &self,
        view: &mut View<'_>,
        members: impl ExactSizeIterator<Item = &'m [u8]>,
    ) -> Result<()> {
        view.expect_work(members.len() as u64)?;
        if !self.entry.is_sub_keyed() {
            return Ok(());
        }
        view.prefetch_searches(0, members, |view, member| self.contains(view, member).map(drop))
    }

    /// Whether the set is packed as integers. Those have no byte that equals [`APPENDED`].
    pub fn is_in_numeric_order(&self) -> bool {
        !self.entry.is_sub_keyed()
            && memchr(APPENDED, Tree::packed_leaf(self.entry.body())).is_none()
    }

    pub fn contains(&self, view: &mut View<'_>, member: &[u8]) -> Result<bool> {
        Ok(self.locate(view, member)?.is_some())
    }

    /// Adds a member, and returns whether it is new.
    pub fn add(&mut self, txn: &mut Txn<'_>, member: &[u8]) -> Result<bool> {
        if !self.entry.is_sub_keyed() {
            let are_integers = parse_i64(member).is_some() && self.is_in_numeric_order();
            let mut spot = self.search_packed(txn, member)?;
            if spot.item().is_some_and(|item| item[1..] == *member) {
                return Ok(false);
            }
            if let Some(tag) = packed_tag(txn.options(), self.len() + 1, are_integers, member.len())
            {
                if tag == APPENDED {
                    spot = PACKED.at(txn, &self.entry, self.len())?;
                }
                return PACKED.insert(txn, &mut self.entry, spot, &[&[tag], member]).map(|()| true);
            }
            drop(spot);
            let body = INDEX.restart_unpacked(txn, &mut self.entry)?;
            for item in Tree::packed_items(&body) {
                self.add(txn, &item[1..])?;
            }
        }
        let item = names::item(txn, member);
        let spot = INDEX.find_unranked(txn, &self.entry, &item)?;
        if spot.item() == Some(&item) {
            return Ok(false);
        }
        INDEX.insert(txn, &mut self.entry, spot, &[&item]).map(|()| true)
    }

    /// Removes a member, and returns whether it existed.
    pub fn remove(&mut self, txn: &mut Txn<'_>, member: &[u8]) -> Result<bool> {
        let Some(spot) = self.locate(txn, member)? else { return Ok(false) };
        INDEX.remove(txn, &mut self.entry, spot).map(|()| true)
    }

    /// Removes `count` random members, at most all, after `visit` has seen each. This may commit in
    /// steps, so a command must read or write nothing afterwards.
    pub fn pop<E: From<Stop>>(
        &mut self,
        txn: &mut Txn<'_>,
        count: u64,
        mut visit: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let len = self.len();
        if count >= len {
            let mut members = self.members(0..len);
            while let Some(member) = members.next(txn)? {
                visit(member)?;
            }
            txn.replication().draft([&b"DEL"[..], self.entry.name()]);
            return Ok(self.entry.delete(txn).map(drop)?);
        }
        txn.expect_work(4 * count)?;
        txn.replication().drop_draft();
        let draw = [txn.rng().u64(..), len, count];
        let head = [b"SREM", self.entry.name()];
        let mut removals = CommandBatch::new(txn.db(), &head, &[]);
        for rank in picks(draw) {
            let item = INDEX.at(txn, &self.entry, rank)?.into_item();
            removals.push(txn, &[&item[self.member_start()..]]);
            visit(&item[self.member_start()..])?;
        }
        removals.flush(txn);
        Ok(self.remove_picks(txn, draw, 0)?)
    }

    /// Finishes a pop that was interrupted after `done` removals. Replicas have been told its
    /// members, so the same ones are drawn again.
    pub(super) fn resume_pop(&mut self, txn: &mut Txn<'_>, draw: &[u8], done: u64) -> Result<()> {
        let draw = <[[u8; 8]; 3]>::try_from(draw.as_chunks().0);
        let draw = draw.map_err(|_| Stop::inconsistent("a removal lacks its draw"))?;
        self.remove_picks(txn, draw.map(u64::from_be_bytes), done)
    }

    /// Removes the members that `draw` picks, except the first `done`. It goes from low ranks to
    /// high, so each leaf is written once.
    fn remove_picks(&mut self, txn: &mut Txn<'_>, draw: Draw, done: u64) -> Result<()> {
        let mut picks = picks(draw);
        let [.., count] = draw;
        let stored = draw.map(u64::to_be_bytes);
        let mut shuffled: SmallVec<[u64; 16]> = SmallVec::new();
        if count <= SHUFFLED_MAX {
            shuffled.extend(&mut picks);
            shuffled.sort_unstable();
        }
        for (removed, pick) in (0..).zip(shuffled.into_iter().chain(picks)).skip(done as usize) {
            let spot = INDEX.at(txn, &self.entry, pick - removed)?;
            INDEX.remove(txn, &mut self.entry, spot)?;
            txn.removal_step(self.entry.row(), stored.as_flattened(), removed + 1..count)?;
        }
        Ok(())
    }

    /// The members with `ranks`, in an order that only a write changes.
    pub fn members(&self, ranks: Range<u64>) -> Members<'_> {
        Members { set: self, items: INDEX.cursor(ranks, Direction::Forward), item: None }
    }

    /// The ranks of one step of `SSCAN`, and the next cursor.
    pub fn scan_ranks(
        &self,
        view: &mut View<'_>,
        cursor: u64,
        count: u64,
    ) -> Result<(Range<u64>, u64)> {
        names::scan_ranks(view, INDEX, &self.entry, cursor, count)
    }

    /// Where the member starts in an item.
    #[inline]
    fn member_start(&self) -> usize {
        if self.entry.is_sub_keyed() { U48_LEN } else { 1 }
    }

    /// The spot of `member` in a packed set. Among integers, that is also where a new one belongs.
    #[inline]
    fn search_packed(&self, view: &mut View<'_>, member: &[u8]) -> Result<Spot> {
        let leaf = Tree::packed_leaf(self.entry.body());
        if leaf.get(1) != Some(&IN_NUMERIC_ORDER)
            || member.is_empty()
            || !self.is_in_numeric_order()
        {
            let is_member = |item: &[u8]| names::is_same(&item[1..], member);
            return PACKED.search_packed(view, &self.entry, is_member);
        }
        // Neither a length nor a digit equals the tag, so an item can be found from any of its bytes.
        let mut span = 0..leaf.len();
        while !span.is_empty() {
            let before = &leaf[..span.start.midpoint(span.end) + 2];
            let start = before.iter().rposition(|byte| *byte == IN_NUMERIC_ORDER).unwrap_or(1) - 1;
            let item = sized_at(leaf, start);
            match compare_integers(&leaf[item.start + 1..item.end], member) {
                Ordering::Less => span.start = item.end,
                _ => span.end = start,
            }
        }
        PACKED.packed_spot(view, &self.entry, span.start)
    }

    #[inline]
    fn locate(&self, view: &mut View<'_>, member: &[u8]) -> Result<Option<Spot>> {
        if !self.entry.is_sub_keyed() {
            let spot = self.search_packed(view, member)?;
            return Ok(spot.item().is_some_and(|item| item[1..] == *member).then_some(spot));
        }
        let item = names::item(view, member);
        let spot = INDEX.find_unranked(view, &self.entry, &item)?;
        Ok((spot.item() == Some(&item)).then_some(spot))
    }
}

/// A walk through part of a set.
pub struct Members<'a> {
    set: &'a Set,
    items: Cursor<'static>,
    /// Where the latest [`Members::advance`] has stopped in the cursor's leaf.
    item: Option<Range<usize>>,
}

impl Members<'_> {
    /// Moves on to the next [`Members::item`].
    #[inline]
    pub(super) fn advance(&mut self, view: &mut View<'_>) -> Result<()> {
        self.item = self.items.advance(view, &self.set.entry)?;
        Ok(())
    }

    /// Those of a sub-keyed set ascend. See [`names::item`].
    #[inline]
    pub(super) fn item(&self) -> Option<&[u8]> {
        self.item.clone().map(|item| &self.items.leaf()[item])
    }

    #[inline]
    pub fn next(&mut self, view: &mut View<'_>) -> Result<Option<&[u8]>> {
        Ok(self.items.next(view, &self.set.entry)?.map(|item| &item[self.set.member_start()..]))
    }
}
