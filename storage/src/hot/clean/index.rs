//! Finds a row's record from its key's hash, in about ten bytes for each row.
//!
//! ```text
//! a slot:  tag (22 bits) | mark (3) | segment (21) | offset (18)
//! ```
//!
//! The hash picks a shard and a tag, and the tag picks the *home* in that shard. Slots are probed
//! linearly and kept in the order of their tags. So a search for an absent row ends early even in a
//! crowded shard, and a shard can be resized without reading any record.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::hot::mark::Mark;

/// The index has 2 to this power of shards. A shard is resized all at once, so having many keeps
/// that pause short.
const SHARD_BITS: u32 = 10;

pub(super) const OFFSET_BITS: u32 = 18;
pub(super) const SEGMENT_BITS: u32 = 21;
const MARK_SHIFT: u32 = OFFSET_BITS + SEGMENT_BITS;
const TAG_SHIFT: u32 = MARK_SHIFT + Mark::BITS;
const TAG_BITS: u32 = u64::BITS - TAG_SHIFT;

/// Sorts after every slot in use, since no key has its tag.
const EMPTY: u64 = u64::MAX;

/// Where a record starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Place {
    pub segment: usize,
    pub offset: usize,
}

#[inline]
fn tag_of(hash: u64) -> u64 {
    (hash >> TAG_SHIFT).min((EMPTY >> TAG_SHIFT) - 1)
}

#[inline]
fn slot_of(tag: u64, mark: Mark, place: Place) -> u64 {
    debug_assert!(place.segment >> SEGMENT_BITS == 0 && place.offset >> OFFSET_BITS == 0);
    let place = (place.segment << OFFSET_BITS | place.offset) as u64;
    tag << TAG_SHIFT | u64::from(mark.0) << MARK_SHIFT | place
}

/// A slot that a search has found. It is valid until the index next gains or loses a row.
#[derive(Clone, Copy)]
pub(super) struct Found {
    shard: usize,
    at: usize,
    slot: u64,
}

impl Found {
    #[inline]
    pub fn place(self) -> Place {
        let place = self.slot as usize & ((1 << MARK_SHIFT) - 1);
        Place { segment: place >> OFFSET_BITS, offset: place & ((1 << OFFSET_BITS) - 1) }
    }

    #[inline]
    pub fn mark(self) -> Mark {
        Mark((self.slot >> MARK_SHIFT) as u8 & Mark::REUSED.0)
    }
}

struct Shard {
    /// Probes never wrap around, so there are more slots than homes. The last is always empty.
    slots: Vec<AtomicU64>,
    homes: u32,
    len: u32,
}

impl Shard {
    /// Spare slots after the last home.
    const OVERFLOW: usize = 8;

    /// A shard for `len` slots, which come in order. It starts out from three fifths to three quarters
    /// full, by its `number`, so that the shards do not all need more memory at the same moment.
    fn new(number: usize, len: u32, used: impl Iterator<Item = u64>) -> Self {
        let homes = 2 + len + len / 3 + ((number * (len as usize / 3)) >> SHARD_BITS) as u32;
        let capacity = homes as usize + Self::OVERFLOW;
        let mut shard = Self { slots: Vec::with_capacity(capacity), homes, len };
        for slot in used {
            shard.pad_to(shard.home(slot >> TAG_SHIFT));
            shard.pad_to(shard.slots.len() + 1);
            *shard.slots.last_mut().expect("a slot was just added") = slot.into();
        }
        shard.pad_to(capacity.max(shard.slots.len() + 1));
        shard
    }

    /// Adds empty slots until there are at least `len`.
    fn pad_to(&mut self, len: usize) {
        if len > self.slots.capacity() {
            self.slots.reserve_exact(len + Self::OVERFLOW - self.slots.len());
        }
        self.slots.resize_with(len.max(self.slots.len()), || EMPTY.into());
    }

    #[inline]
    fn home(&self, tag: u64) -> usize {
        ((tag * u64::from(self.homes)) >> TAG_BITS) as usize
    }

    /// The first slot from the home of `tag` on that has no lesser tag.
    #[inline]
    fn seek(&self, tag: u64) -> usize {
        let mut at = self.home(tag);
        while self.slots[at].load(Relaxed) >> TAG_SHIFT < tag {
            at += 1;
        }
        at
    }

    fn insert(&mut self, mut slot: u64) {
        let mut at = self.seek(slot >> TAG_SHIFT);
        while slot != EMPTY {
            slot = std::mem::replace(self.slots[at].get_mut(), slot);
            at += 1;
        }
        self.pad_to(at + 1);
        self.len += 1;
    }

    fn remove(&mut self, mut at: usize) {
        loop {
            let next = *self.slots[at + 1].get_mut();
            if next == EMPTY || self.home(next >> TAG_SHIFT) > at {
                break;
            }
            *self.slots[at].get_mut() = next;
            at += 1;
        }
        *self.slots[at].get_mut() = EMPTY;
        self.len -= 1;
    }

    /// Keeps the shard between about a half and seven eighths full.
    fn resize_if_due(&mut self, number: usize) {
        if self.len > self.homes - self.homes / 8 || 2 * self.len + 8 < self.homes {
            let slots = std::mem::take(&mut self.slots).into_iter().map(AtomicU64::into_inner);
            *self = Self::new(number, self.len, slots.filter(|slot| *slot != EMPTY));
        }
    }

    fn bytes(&self) -> usize {
        self.slots.capacity() * size_of::<u64>()
    }
}

pub(super) struct Index {
    shards: Box<[Shard; 1 << SHARD_BITS]>,
    len: usize,
    /// What the shards have grown by since they were empty.
    bytes: usize,
}

impl Default for Index {
    fn default() -> Self {
        let shards =
            Box::new(std::array::from_fn(|number| Shard::new(number, 0, std::iter::empty())));
        Self { shards, len: 0, bytes: 0 }
    }
}

#[inline]
fn shard_of(hash: u64) -> usize {
    hash as usize & ((1 << SHARD_BITS) - 1)
}

impl Index {
    #[cfg(test)]
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Reads the memory where a search starts, so that several cache misses can overlap.
    #[inline]
    pub fn touch(&self, hash: u64) -> u64 {
        let shard = &self.shards[shard_of(hash)];
        let home = shard.home(tag_of(hash));
        shard.slots[home].load(Relaxed) ^ shard.slots[home + Shard::OVERFLOW / 2].load(Relaxed)
    }

    /// The first slot for `hash` for whose place `read` returns `Some`, with that result.
    #[inline]
    pub fn find<T>(&self, hash: u64, read: impl Fn(Place) -> Option<T>) -> Option<(Found, T)> {
        let tag = tag_of(hash);
        let shard = &self.shards[shard_of(hash)];
        let mut at = shard.seek(tag);
        loop {
            let found = Found { shard: shard_of(hash), at, slot: shard.slots[at].load(Relaxed) };
            if found.slot >> TAG_SHIFT != tag {
                return None;
            }
            if let Some(wanted) = read(found.place()) {
                return Some((found, wanted));
            }
            at += 1;
        }
    }

    /// Visits about `most` slots from `cursor` on, and returns the next cursor unless that was all. A
    /// cursor is a shard's number and a tag, so it stays valid however the index changes.
    pub fn walk(&self, cursor: u32, most: usize, mut visit: impl FnMut(Found)) -> Option<u32> {
        const _: () = assert!(SHARD_BITS + TAG_BITS == u32::BITS);
        let mut tag = u64::from(cursor & ((1 << TAG_BITS) - 1));
        let mut left = most;
        for (number, shard) in self.shards.iter().enumerate().skip((cursor >> TAG_BITS) as usize) {
            for at in shard.seek(tag)..shard.slots.len() {
                let slot = shard.slots[at].load(Relaxed);
                if slot == EMPTY {
                    continue;
                }
                if left == 0 && slot >> TAG_SHIFT != tag {
                    return Some((number as u32) << TAG_BITS | (slot >> TAG_SHIFT) as u32);
                }
                tag = slot >> TAG_SHIFT;
                left = left.saturating_sub(1);
                visit(Found { shard: number, at, slot });
            }
            tag = 0;
        }
        None
    }

    /// Concurrent readers may race to set a mark. One of their marks is then lost, which does no
    /// harm.
    #[inline]
    pub fn set_mark(&self, found: Found, mark: Mark) {
        let slot = slot_of(found.slot >> TAG_SHIFT, mark, found.place());
        self.shards[found.shard].slots[found.at].store(slot, Relaxed);
    }

    pub fn update(&mut self, found: Found, mark: Mark, place: Place) {
        let slot = self.shards[found.shard].slots[found.at].get_mut();
        debug_assert_eq!(*slot, found.slot, "the index has changed since the search");
        *slot = slot_of(found.slot >> TAG_SHIFT, mark, place);
    }

    pub fn insert(&mut self, hash: u64, mark: Mark, place: Place) {
        self.len += 1;
        self.change(shard_of(hash), |shard| shard.insert(slot_of(tag_of(hash), mark, place)));
    }

    pub fn remove(&mut self, found: Found) {
        self.len -= 1;
        self.change(found.shard, |shard| shard.remove(found.at));
    }

    #[inline]
    fn change(&mut self, number: usize, change: impl FnOnce(&mut Shard)) {
        let shard = &mut self.shards[number];
        let before = shard.bytes();
        change(shard);
        shard.resize_if_due(number);
        self.bytes = self.bytes + shard.bytes() - before;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_matches_a_list_as_it_grows_and_shrinks() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut index = Index::default();
        let mut held = Vec::new();
        let find = |index: &Index, (hash, place): (u64, Place)| {
            index.find(hash, |seen| (seen == place).then_some(())).map(|(found, ())| found)
        };
        for step in 0..40_000 {
            if rng.usize(..40_000) > step || held.is_empty() {
                // One shard, with some tags that are equal and some that crowd its end.
                let tags = [rng.u64(..), rng.u64(..), rng.u64(..50) << 58, !rng.u64(..1 << 46)];
                let hash = rng.choice(tags).unwrap() & !((1 << SHARD_BITS) - 1);
                let place = Place { segment: step, offset: step % 1000 };
                index.insert(hash, Mark::UNUSED, place);
                held.push((hash, place));
            } else {
                let row = held.swap_remove(rng.usize(..held.len()));
                index.remove(find(&index, row).unwrap());
                assert!(find(&index, row).is_none());
            }
            assert_eq!(index.len(), held.len());
            if step == 20_000 {
                let (mut walked, mut cursor) = (Vec::new(), Some(0));
                while let Some(from) = cursor {
                    cursor = index.walk(from, 7, |found| walked.push(found.place().segment));
                }
                let mut expected = Vec::from_iter(held.iter().map(|(_, place)| place.segment));
                walked.sort_unstable();
                expected.sort_unstable();
                assert_eq!(walked, expected);
            }
        }
        assert!(held.iter().all(|row| find(&index, *row).is_some()));
    }
}
