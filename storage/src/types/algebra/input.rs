//! One operand of the algebra: a set or a sorted set, read in the same ways.

use foldhash::HashMap;

use crate::base::error::Result;
use crate::base::kind::Kind;
use crate::btree::{Direction, Tree};
use crate::engine::entry::Entry;
use crate::engine::txn::view::View;
use crate::types::{Set, SortedSet};

/// To look up more members than this in a packed collection, a hash table is built from it. For
/// fewer, it is searched once for each.
pub(super) const SEARCHES_MAX: usize = 16;

/// An input's value. The members of a plain set all count as having the score 1.
enum Collection {
    Set(Set),
    Sorted(SortedSet),
}

impl Collection {
    fn of(entry: Entry) -> Result<Self> {
        match entry.kind() {
            Some(Kind::SortedSet) => SortedSet::of(entry).map(Self::Sorted),
            _ => Set::of(entry).map(Self::Set),
        }
    }
}

pub(super) struct Input<'k> {
    pub len: u64,
    pub weight: f64,
    pub is_packed: bool,
    key: &'k [u8],
    /// The open collection, or `None` if it must be opened again for each use.
    held: Option<Collection>,
}

impl<'k> Input<'k> {
    /// Opens an input, and keeps it open if it fits in `memory_left`, which is then reduced. A
    /// command can name too many inputs to keep them all.
    pub fn open(
        view: &mut View<'_>,
        key: &'k [u8],
        may_be_sorted: bool,
        memory_left: &mut usize,
    ) -> Result<Self> {
        let entry = view.open(key)?;
        let entry = if may_be_sorted && entry.kind() == Some(Kind::SortedSet) {
            entry
        } else {
            entry.expect(Kind::Set)?
        };
        let len = Tree::len_of_key(&entry);
        let is_packed = !entry.is_sub_keyed();
        let size = entry.body().len();
        let held = (size <= *memory_left).then(|| Collection::of(entry)).transpose()?;
        *memory_left = memory_left.saturating_sub(size);
        Ok(Self { len, weight: 1.0, is_packed, key, held })
    }

    /// The input, if it is an open set whose members come in hash order.
    pub fn ordered_set(&self) -> Option<&Set> {
        match &self.held {
            Some(Collection::Set(set)) if !self.is_packed => Some(set),
            _ => None,
        }
    }

    fn with<T>(
        &self,
        view: &mut View<'_>,
        read: impl FnOnce(&mut View<'_>, &Collection) -> Result<T>,
    ) -> Result<T> {
        match &self.held {
            Some(collection) => read(view, collection),
            None => {
                let collection = Collection::of(view.open(self.key)?)?;
                read(view, &collection)
            }
        }
    }

    /// Visits members with their scores, for as long as `visit` returns true.
    pub fn each(
        &self,
        view: &mut View<'_>,
        mut visit: impl FnMut(&mut View<'_>, &[u8], f64) -> Result<bool>,
    ) -> Result<()> {
        self.with(view, |view, collection| {
            match collection {
                Collection::Set(set) => {
                    let mut members = set.members(0..self.len);
                    while let Some(member) = members.next(view)?
                        && visit(view, member, 1.0)?
                    {}
                }
                Collection::Sorted(set) => {
                    let mut members = set.members(0..self.len, Direction::Forward);
                    while let Some((member, score)) = members.next(view)?
                        && visit(view, member, score)?
                    {}
                }
            }
            Ok(())
        })
    }

    /// The score of each of the distinct `members`, if it is there.
    pub fn scores<'m>(
        &self,
        view: &mut View<'_>,
        members: impl ExactSizeIterator<Item = &'m [u8]> + Clone,
    ) -> Result<Vec<Option<f64>>> {
        if self.is_packed && members.len() > SEARCHES_MAX {
            view.spend(members.len() as u64 / 4)?;
            let mut scores = vec![None; members.len()];
            let places: HashMap<_, usize> = members.zip(0..).collect();
            self.each(view, |_, member, score| {
                if let Some(place) = places.get(member) {
                    scores[*place] = Some(score);
                }
                Ok(true)
            })?;
            return Ok(scores);
        }
        self.with(view, |view, collection| match collection {
            Collection::Set(set) => {
                set.prefetch(view, members.clone())?;
                members.map(|member| Ok(set.contains(view, member)?.then_some(1.0))).collect()
            }
            Collection::Sorted(set) => {
                set.prefetch(view, members.clone())?;
                members.map(|member| set.score(view, member)).collect()
            }
        })
    }
}
