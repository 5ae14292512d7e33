//! A hash table of rows in order of insertion. A lookup can be split into steps, so that the
//! processor's cache misses for several keys overlap.

use std::ops::Deref;

use crate::base::row::RowKey;

/// A slot is zero, or the upper half of a key's hash, then its entry's index plus one.
const INDEX_MASK: u64 = u32::MAX as u64;

pub(crate) struct RowMap<V> {
    entries: Vec<(RowKey, V)>,
    /// Probed linearly. A power of two, at most half full, and filled in the order of `entries`.
    slots: Box<[u64]>,
}

impl<V> Default for RowMap<V> {
    fn default() -> Self {
        Self::with_capacity(0)
    }
}

impl<V> Deref for RowMap<V> {
    type Target = [(RowKey, V)];

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.entries
    }
}

impl<V> RowMap<V> {
    pub fn with_capacity(len: usize) -> Self {
        let slots = vec![0; (2 * len).next_power_of_two()].into();
        // Pages that are never touched cost nothing, while outgrowing the vector means copying it.
        Self { entries: Vec::with_capacity(2 * len), slots }
    }

    /// The memory that the map may soon take all at once, as it outgrows its allocations.
    pub fn growth_bytes(&self) -> usize {
        let is_near = |room: usize| usize::from(self.entries.len() > room - room / 4);
        is_near(self.entries.capacity()) * self.entries.capacity() * size_of::<(RowKey, V)>()
            + is_near(self.slots.len() / 2) * 2 * size_of_val(&*self.slots)
    }

    #[inline]
    fn home(&self, hash: u64) -> usize {
        hash as usize & (self.slots.len() - 1)
    }

    /// The place of the first slot for `hash` whose index `is_wanted`, or else of an empty one.
    #[inline]
    fn probe(&self, hash: u64, is_wanted: impl Fn(usize) -> bool) -> (usize, Option<usize>) {
        let mut place = self.home(hash);
        loop {
            let slot = self.slots[place];
            let Some(index) = ((slot & INDEX_MASK) as usize).checked_sub(1) else {
                return (place, None);
            };
            if (slot ^ hash) <= INDEX_MASK && is_wanted(index) {
                return (place, Some(index));
            }
            place = self.home(place as u64 + 1);
        }
    }

    /// Reads the slot where a lookup starts, to bring it into the processor's cache.
    #[inline]
    pub fn touch(&self, hash: u64) -> u64 {
        self.slots[self.home(hash)]
    }

    /// Finds an entry by hash alone, which avoids reading its memory. Rarely, it is another key's.
    #[inline]
    pub fn guess(&self, hash: u64) -> Option<&(RowKey, V)> {
        self.probe(hash, |_| true).1.map(|index| &self.entries[index])
    }

    #[inline]
    pub fn index_of(&self, key: &RowKey) -> Option<usize> {
        self.probe(key.hash_word(), |index| self.entries[index].0 == *key).1
    }

    #[inline]
    pub fn get(&self, key: &RowKey) -> Option<&V> {
        self.index_of(key).map(|index| &self.entries[index].1)
    }

    #[inline]
    pub fn value_mut(&mut self, index: usize) -> &mut V {
        &mut self.entries[index].1
    }

    /// Returns the index. The key must be new.
    #[inline]
    pub fn push(&mut self, key: RowKey, value: V) -> usize {
        let index = self.entries.len();
        self.entries.push((key, value));
        if 2 * self.entries.len() > self.slots.len() {
            assert!(index < INDEX_MASK as usize / 2, "too many rows");
            self.slots = vec![0; 2 * self.slots.len()].into();
            (0..index).for_each(|earlier| self.link(earlier));
        }
        self.link(index);
        index
    }

    #[inline]
    fn link(&mut self, index: usize) {
        let hash = self.entries[index].0.hash_word();
        self.slots[self.probe(hash, |_| false).0] = hash & !INDEX_MASK | (index as u64 + 1);
    }

    /// Removes the newest entry. No other key's probe passes its slot, so the slot is simply
    /// emptied.
    pub fn pop(&mut self) -> Option<(RowKey, V)> {
        let (key, value) = self.entries.pop()?;
        self.slots[self.probe(key.hash_word(), |index| index == self.entries.len()).0] = 0;
        Some((key, value))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_matches_a_vector_as_it_grows_and_shrinks() {
        let (mut rng, mut map, mut model) =
            (fastrand::Rng::with_seed(1), RowMap::default(), Vec::new());
        for _ in 0..20_000 {
            let number = rng.u64(..3000);
            let key = RowKey::keyspace(number);
            let index = model.iter().position(|held| *held == number);
            assert_eq!((map.index_of(&key), map.get(&key)), (index, index.and(Some(&number))));
            if rng.u8(..4) == 0 {
                assert_eq!(map.pop().map(|(_, number)| number), model.pop());
            } else if index.is_none() {
                assert_eq!(map.push(key, number), model.len());
                model.push(number);
            }
        }
        assert!(model.len() > 1000 && map.iter().map(|(_, number)| number).eq(&model));
    }
}
