//! One operand of the algebra: a set or a sorted set, read in the same ways.

use foldhash::HashMap;

use crate::base::error::Result;
use crate::base::kind::Kind;
use crate::btree::{Direction, Tree};
use crate::engine::entry::Entry;
use crate::engine::txn::view::View;
use crate::types::{Set, SortedSet};

/// For more members than this, a packed collection is hashed rather than searched for each.
const SEARCHES_MAX: usize = 16;

/// A set's members all have the score 1.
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
    /// Absent if the key is to be opened again for each use.
    held: Option<Collection>,
}

impl<'k> Input<'k> {
    /// `room` is the bytes that inputs may still hold on to, since there can be very many.
    pub fn open(
        txn: &mut View<'_>,
        key: &'k [u8],
        may_be_sorted: bool,
        room: &mut usize,
    ) -> Result<Self> {
        let entry = txn.open(key)?;
        let entry = if may_be_sorted && entry.kind() == Some(Kind::SortedSet) {
            entry
        } else {
            entry.expect(Kind::Set)?
        };
        let (len, is_packed) = (Tree::len_of_key(&entry), !entry.is_sub_keyed());
        let size = entry.body().len();
        let held = (size <= *room).then(|| Collection::of(entry)).transpose()?;
        *room = room.saturating_sub(size);
        Ok(Self { len, weight: 1.0, is_packed, key, held })
    }

    fn with<T>(
        &self,
        txn: &mut View<'_>,
        read: impl FnOnce(&mut View<'_>, &Collection) -> Result<T>,
    ) -> Result<T> {
        match &self.held {
            Some(collection) => read(txn, collection),
            None => {
                let collection = Collection::of(txn.open(self.key)?)?;
                read(txn, &collection)
            }
        }
    }

    /// Visits members with their scores, for as long as `visit` returns true.
    pub fn each(
        &self,
        txn: &mut View<'_>,
        mut visit: impl FnMut(&mut View<'_>, &[u8], f64) -> Result<bool>,
    ) -> Result<()> {
        self.with(txn, |txn, collection| {
            match collection {
                Collection::Set(set) => {
                    let mut members = set.members(0..self.len);
                    while let Some(member) = members.next(txn)?
                        && visit(txn, member, 1.0)?
                    {}
                }
                Collection::Sorted(set) => {
                    let mut members = set.members(0..self.len, Direction::Forward);
                    while let Some((member, score)) = members.next(txn)?
                        && visit(txn, member, score)?
                    {}
                }
            }
            Ok(())
        })
    }

    /// The score of each of the distinct `members`, if it is there.
    pub fn scores<'m>(
        &self,
        txn: &mut View<'_>,
        members: impl ExactSizeIterator<Item = &'m [u8]> + Clone,
    ) -> Result<Vec<Option<f64>>> {
        if self.is_packed && members.len() > SEARCHES_MAX {
            txn.spend(members.len() as u64 / 4)?;
            let mut scores = vec![None; members.len()];
            let places: HashMap<_, usize> = members.zip(0..).collect();
            self.each(txn, |_, member, score| {
                places.get(member).inspect(|place| scores[**place] = Some(score));
                Ok(true)
            })?;
            return Ok(scores);
        }
        self.with(txn, |txn, collection| match collection {
            Collection::Set(set) => {
                set.prefetch(txn, members.clone())?;
                members.map(|member| Ok(set.contains(txn, member)?.then_some(1.0))).collect()
            }
            Collection::Sorted(set) => {
                set.prefetch(txn, members.clone())?;
                members.map(|member| set.score(txn, member)).collect()
            }
        })
    }
}
