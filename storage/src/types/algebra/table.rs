//! A hash table of members in order of arrival, in which inputs that fit in memory are merged.

use std::hash::BuildHasher;
use std::ops::Range;

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use hashbrown::hash_table::Entry;

/// What is known of a member from the inputs so far.
#[derive(Clone, Copy, Default)]
pub(super) struct Tally {
    pub score: Option<f64>,
    pub occurrences: u32,
    /// The index of the last input that has the member.
    pub last_index: u32,
}

pub(super) struct Table {
    hasher: RandomState,
    indexes: HashTable<u32>,
    /// Where each member is in `bytes`.
    members: Vec<(Range<u32>, Tally)>,
    bytes: Vec<u8>,
}

/// About what a member takes beside its name.
pub(super) const MEMBER_OVERHEAD: usize = size_of::<(Range<u32>, Tally)>() + 8;

fn name_at<'b>(bytes: &'b [u8], span: &Range<u32>) -> &'b [u8] {
    &bytes[span.start as usize..span.end as usize]
}

impl Table {
    pub fn with_capacity(len: usize) -> Self {
        Self {
            hasher: RandomState::default(),
            indexes: HashTable::with_capacity(len),
            members: Vec::with_capacity(len),
            bytes: Vec::with_capacity(16 * len),
        }
    }

    /// The bytes of all the members' names.
    pub fn name_bytes(&self) -> usize {
        self.bytes.len()
    }

    #[inline]
    pub fn find(&mut self, member: &[u8]) -> Option<&mut Tally> {
        let is_it = |index: &u32| name_at(&self.bytes, &self.members[*index as usize].0) == member;
        let index = *self.indexes.find(self.hasher.hash_one(member), is_it)?;
        Some(&mut self.members[index as usize].1)
    }

    #[inline]
    pub fn find_or_add(&mut self, member: &[u8]) -> &mut Tally {
        let Self { hasher, indexes, members, bytes } = self;
        let name = |index: &u32| name_at(bytes, &members[*index as usize].0);
        let rehash = |index: &u32| hasher.hash_one(name(index));
        let index = match indexes.entry(hasher.hash_one(member), |it| name(it) == member, rehash) {
            Entry::Occupied(known) => *known.get() as usize,
            Entry::Vacant(place) => {
                place.insert(members.len() as u32);
                let start = bytes.len() as u32;
                bytes.extend_from_slice(member);
                members.push((start..bytes.len() as u32, Tally::default()));
                members.len() - 1
            }
        };
        &mut members[index].1
    }

    /// Puts the members in order of value, if all are integers. None can be found afterwards.
    pub fn sort_if_integers(&mut self) {
        let value = |(span, _): &(_, Tally)| {
            thermocline_proto::number::parse_i64(name_at(&self.bytes, span))
        };
        if self.members.iter().all(|member| value(member).is_some()) {
            self.members.sort_by_cached_key(value);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&[u8], Tally)> {
        self.members.iter().map(|(span, tally)| (name_at(&self.bytes, span), *tally))
    }
}
