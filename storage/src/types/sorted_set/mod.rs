//! Sorted sets.
//!
//! ```text
//! items, in order:                        score (8) | member
//! if sub-keyed, a sub-key for a member:   score (8)
//! ```
//!
//! Scores are stored so that their bytes sort as the numbers do. Every range, by score or by name,
//! becomes a range of ranks first, so counts and offsets cost the same at any depth.

mod data_type;
pub mod geo;

use std::cmp::Ordering;
use std::ops::Range;

use super::names;
use crate::base::error::{Result, Stop};
use crate::base::kind::Kind;
use crate::base::row::{Part, Value, read_u64};
use crate::btree::{Buffer, Builder, Cursor, Direction, Order, Spot, Tree};
use crate::engine::entry::Entry;
use crate::engine::sorter::Sorter;
use crate::engine::txn::Txn;
use crate::engine::txn::view::View;
use crate::hot::OnDisk;

const INDEX: Tree<'_> = Tree::of_key(Kind::SortedSet, Order::Sorted);
pub(super) const SCORE_LEN: usize = 8;
const SIGN: u64 = 1 << 63;

/// Encodes a score as a number whose big-endian bytes sort as scores do. Negative zero becomes
/// zero.
#[inline]
pub fn encode(score: f64) -> u64 {
    debug_assert!(!score.is_nan());
    let bits = (score + 0.0).to_bits();
    if bits & SIGN == 0 { bits | SIGN } else { !bits }
}

#[inline]
fn decode(bytes: &[u8]) -> f64 {
    let bits = read_u64(bytes);
    f64::from_bits(if bits & SIGN == 0 { !bits } else { bits ^ SIGN })
}

#[inline]
fn item(score: &[u8], member: &[u8]) -> Buffer {
    let mut item = Buffer::from_slice(score);
    item.extend_from_slice(member);
    item
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ScoreBound {
    Included(f64),
    Excluded(f64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LexBound<'a> {
    Lowest,
    Included(&'a [u8]),
    Excluded(&'a [u8]),
    Highest,
}

pub struct SortedSet {
    entry: Entry,
}

impl SortedSet {
    #[inline]
    pub fn open(view: &mut View<'_>, key: &[u8]) -> Result<Self> {
        Self::of(view.open(key)?)
    }

    #[inline]
    pub fn of(entry: Entry) -> Result<Self> {
        Ok(Self { entry: entry.expect(Kind::SortedSet)? })
    }

    pub fn len(&self) -> u64 {
        Tree::len_of_key(&self.entry)
    }

    pub fn is_empty(&self) -> bool {
        !self.entry.exists()
    }

    /// Loads the sub-keys of `members` in one batch, where using them in turn would miss once each.
    pub fn prefetch<'m>(
        &self,
        view: &mut View<'_>,
        members: impl ExactSizeIterator<Item = &'m [u8]>,
    ) -> Result<()> {
        names::prefetch(view, &self.entry, members)
    }

    /// Loads in batches the nodes that hold `members`, and those where they would belong with the
    /// scores given. It follows [`SortedSet::prefetch`].
    pub fn prefetch_nodes<'m>(
        &self,
        view: &mut View<'_>,
        members: impl ExactSizeIterator<Item = (&'m [u8], Option<f64>)>,
    ) -> Result<()> {
        if !self.entry.is_sub_keyed() {
            return Ok(());
        }
        view.prefetch_searches(1, members, |view, (member, new)| {
            let mut outcome = Ok(());
            for score in [self.score(view, member)?, new].into_iter().flatten() {
                let found = INDEX.find_unranked(
                    view,
                    &self.entry,
                    &item(&encode(score).to_be_bytes(), member),
                );
                outcome = outcome.and(found.map(drop));
            }
            outcome
        })
    }

    pub fn score(&self, view: &mut View<'_>, member: &[u8]) -> Result<Option<f64>> {
        if self.entry.is_sub_keyed() {
            let row = names::sub_key(view, &self.entry, member);
            return Ok(view.get(&row)?.map(|score| decode(&score)));
        }
        Ok(self.locate(view, member)?.and_then(|spot| spot.item().map(decode)))
    }

    /// Like [`SortedSet::score`], for a member that may then get the score `new`. If the member is
    /// cold, the same load also brings the tree node where it would belong with the new score.
    pub fn score_to_replace(
        &self,
        view: &mut View<'_>,
        member: &[u8],
        new: f64,
    ) -> Result<Option<f64>> {
        let old = self.score(view, member);
        if let Err(Stop::Miss) = old {
            INDEX.find_unranked(view, &self.entry, &item(&encode(new).to_be_bytes(), member))?;
        }
        old
    }

    /// The member's rank, lowest score first, and its score.
    pub fn rank(&self, view: &mut View<'_>, member: &[u8]) -> Result<Option<(u64, f64)>> {
        Ok(self.locate(view, member)?.and_then(|spot| Some((spot.rank, decode(spot.item()?)))))
    }

    /// Gives `member`, whose score is `old`, the score `new`.
    pub fn set(
        &mut self,
        txn: &mut Txn<'_>,
        member: &[u8],
        old: Option<f64>,
        new: f64,
    ) -> Result<()> {
        if old == Some(new) {
            return Ok(());
        }
        let score = encode(new).to_be_bytes();
        let new_item = item(&score, member);
        if let Some(old) = old {
            let old_item = item(&encode(old).to_be_bytes(), member);
            INDEX.relocate(txn, &mut self.entry, &old_item, &new_item)?;
        } else {
            let spot = INDEX.find_unranked(txn, &self.entry, &new_item)?;
            INDEX.insert(txn, &mut self.entry, spot, &[&new_item])?;
        }
        if self.entry.is_sub_keyed() {
            return self.put_score(txn, member, &score);
        }
        let limit = txn.options().packed_sorted_set;
        if self.len() > limit.entries as u64 || member.len() > limit.element_size {
            let body = self.entry.body_slice();
            INDEX.unpack(txn, &mut self.entry)?;
            for (score, member) in Tree::packed_items(&body).map(|item| item.split_at(SCORE_LEN)) {
                self.put_score(txn, member, score)?;
            }
        }
        Ok(())
    }

    /// Removes a member, and returns whether it existed.
    pub fn remove(&mut self, txn: &mut Txn<'_>, member: &[u8]) -> Result<bool> {
        let Some(spot) = self.locate(txn, member)? else { return Ok(false) };
        remove_sub_key(txn, &mut self.entry, member)?;
        INDEX.remove(txn, &mut self.entry, spot).map(|()| true)
    }

    /// Removes the members with `ranks`. This may commit in steps, so a command must read or write
    /// nothing afterwards.
    pub fn remove_range(&mut self, txn: &mut Txn<'_>, ranks: Range<u64>) -> Result<()> {
        INDEX.remove_range(txn, &mut self.entry, ranks, |txn, entry, item| {
            remove_sub_key(txn, entry, &item[SCORE_LEN..])
        })
    }

    pub fn ranks_by_score(
        &self,
        view: &mut View<'_>,
        min: ScoreBound,
        max: ScoreBound,
    ) -> Result<Range<u64>> {
        let start = match min {
            ScoreBound::Included(score) => encode(score),
            ScoreBound::Excluded(score) => encode(score) + 1,
        };
        let end = match max {
            ScoreBound::Included(score) => encode(score) + 1,
            ScoreBound::Excluded(score) => encode(score),
        };
        let mut rank = |bound: u64| match bound {
            _ if bound <= encode(f64::NEG_INFINITY) => Ok(0),
            _ if bound > encode(f64::INFINITY) => Ok(self.len()),
            _ => INDEX.find(view, &self.entry, &bound.to_be_bytes()).map(|spot| spot.rank),
        };
        // Run both searches before returning a miss, so that one load serves both.
        let start = rank(start);
        let end = rank(end);
        let start = start?;
        Ok(start..end?.max(start))
    }

    /// The ranks of the members between two names. As in Redis, this is only meaningful if names
    /// ascend with rank, as they do at equal scores.
    pub fn ranks_by_name(
        &self,
        view: &mut View<'_>,
        min: LexBound<'_>,
        max: LexBound<'_>,
    ) -> Result<Range<u64>> {
        let first = INDEX.at(view, &self.entry, 0)?;
        let Some(score) = first.item().map(|item| &item[..SCORE_LEN]) else { return Ok(0..0) };
        let mut rank = |bound: LexBound<'_>, is_end: bool| -> Result<u64> {
            let (name, is_passed) = match bound {
                LexBound::Lowest => return Ok(0),
                LexBound::Highest => return Ok(self.len()),
                LexBound::Included(name) => (name, is_end),
                LexBound::Excluded(name) => (name, !is_end),
            };
            let is_before = |item: &[u8]| match item[SCORE_LEN..].cmp(name) {
                Ordering::Equal => is_passed,
                order => order.is_lt(),
            };
            // If all members have one score, as they should, this one search finds the bound.
            let spot = INDEX.find(view, &self.entry, &item(score, name))?;
            if let Some(item) = spot.item().filter(|item| item.starts_with(score)) {
                return Ok(spot.rank + u64::from(is_before(item)));
            }
            // Otherwise search by rank. Try the next member first, since the spot may only have
            // been the end of a leaf.
            let mut ranks = spot.rank..self.len();
            let mut probe = spot.rank;
            while !ranks.is_empty() {
                match INDEX.at(view, &self.entry, probe)?.item() {
                    Some(item) if !is_before(item) => ranks.end = probe,
                    _ => ranks.start = probe + 1,
                }
                probe = ranks.start.midpoint(ranks.end);
            }
            Ok(ranks.start)
        };
        let start = rank(min, false)?;
        Ok(start..rank(max, true)?.max(start))
    }

    /// Walks the members with `ranks`, which count from the lowest score in either direction and
    /// must lie within the set.
    pub fn members(&self, ranks: Range<u64>, direction: Direction) -> ScoredMembers<'_> {
        ScoredMembers { entry: &self.entry, items: INDEX.cursor(ranks, direction) }
    }

    /// One step of `ZSCAN`. Returns the next cursor, or 0 at the end.
    pub fn scan(
        &self,
        view: &mut View<'_>,
        cursor: u64,
        count: u64,
        mut visit: impl FnMut(&[u8], f64),
    ) -> Result<u64> {
        if !self.entry.is_sub_keyed() {
            for item in Tree::packed_items(self.entry.body()) {
                visit(&item[SCORE_LEN..], decode(item));
            }
            return Ok(0);
        }
        let prefix = self.entry.part_row(Part::SubKey, &[], &[]);
        view.scan_step(&prefix, cursor, count, |row, score| {
            visit(names::name_of(&row[prefix.len()..]), decode(&score));
            Ok(())
        })
    }

    fn locate(&self, view: &mut View<'_>, member: &[u8]) -> Result<Option<Spot>> {
        if !self.entry.is_sub_keyed() {
            let is_member = |item: &[u8]| names::is_same(&item[SCORE_LEN..], member);
            let spot = INDEX.search_packed(view, &self.entry, is_member)?;
            return Ok(spot.item().is_some().then_some(spot));
        }
        let score = view.get(&names::sub_key(view, &self.entry, member))?;
        score.map(|score| INDEX.find_known(view, &self.entry, &item(&score, member))).transpose()
    }

    fn put_score(&mut self, txn: &mut Txn<'_>, member: &[u8], score: &[u8]) -> Result<()> {
        let row = names::sub_key(txn, &self.entry, member);
        self.entry.put_part(txn, &row, score.into())
    }
}

/// Removes a member's sub-key, if it has one.
fn remove_sub_key(txn: &mut Txn<'_>, entry: &mut Entry, member: &[u8]) -> Result<()> {
    if !entry.is_sub_keyed() {
        return Ok(());
    }
    let row = names::sub_key(txn, entry, member);
    entry.put_part(txn, &row, Value::ABSENT)
}

/// A walk through part of a sorted set.
pub struct ScoredMembers<'a> {
    entry: &'a Entry,
    items: Cursor<'static>,
}

impl ScoredMembers<'_> {
    #[inline]
    pub fn next(&mut self, view: &mut View<'_>) -> Result<Option<(&[u8], f64)>> {
        Ok(self.items.next(view, self.entry)?.map(|item| (&item[SCORE_LEN..], decode(item))))
    }
}

/// Gathers distinct members in any order and any number, to store them or to list them by score.
pub struct SortedSetBuilder {
    /// Keys are index items. A value that is not empty marks a score of negative zero.
    items: Sorter,
    member_len_max: usize,
}

impl SortedSetBuilder {
    pub fn new(view: &View<'_>) -> Self {
        Self { items: Sorter::new(view), member_len_max: 0 }
    }

    #[inline]
    pub fn add(&mut self, view: &mut View<'_>, member: &[u8], score: f64) -> Result<()> {
        self.member_len_max = self.member_len_max.max(member.len());
        let mark: &[u8] = if score.to_bits() == SIGN { b"-" } else { b"" };
        self.items.push(view, &[&encode(score).to_be_bytes(), member], mark)
    }

    /// Visits the members, lowest score first.
    pub fn each<E: From<Stop>>(
        self,
        view: &View<'_>,
        mut visit: impl FnMut(&[u8], f64) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut items = self.items.finish(view)?;
        while let Some((item, mark)) = items.next_record()? {
            visit(&item[SCORE_LEN..], if mark.is_empty() { decode(item) } else { -0.0 })?;
        }
        Ok(())
    }

    /// Replaces whatever `target` holds, and returns the number of members. `target` may be a key
    /// that the members were read from.
    pub fn store(self, txn: &mut Txn<'_>, target: &mut Entry) -> Result<u64> {
        let len = self.build(txn, target, false)?;
        len.ok_or_else(|| Stop::inconsistent("a member repeats"))
    }

    /// Like [`SortedSetBuilder::store`], but `None` if a member was added twice. The transaction
    /// must then fail.
    pub(crate) fn try_store(self, txn: &mut Txn<'_>, target: &mut Entry) -> Result<Option<u64>> {
        self.build(txn, target, true)
    }

    fn build(self, txn: &mut Txn<'_>, target: &mut Entry, may_repeat: bool) -> Result<Option<u64>> {
        let len = self.items.len();
        let limit = txn.options().packed_sorted_set;
        let is_large = len > limit.entries as u64 || self.member_len_max > limit.element_size;
        let id = is_large.then(|| txn.allocate_id());
        let mut index = Builder::new(id);
        let mut sub_keys = Sorter::new(txn);
        let mut items = self.items.finish(txn)?;
        while let Some((item, _)) = items.next_record()? {
            index.push(txn, &[item])?;
            if is_large || may_repeat {
                let (score, member) = item.split_at(SCORE_LEN);
                let sub_key = names::item(txn, member);
                sub_keys.push(txn, &[&sub_key], score)?;
            }
        }
        drop(items);
        // Rows that are written in order cost the cold tier the least.
        let mut rows = sub_keys.finish(txn)?;
        let mut repeats = names::Repeats::default();
        while let Some((name, score)) = rows.next_record()? {
            if repeats.is_repeat(name) {
                return Ok(None);
            }
            if let Some(id) = id {
                txn.put(&Part::SubKey.row(id, name, &[]), score.into(), OnDisk::No)?;
            }
        }
        index.store(txn, target, Kind::SortedSet).map(|()| Some(len))
    }
}
