//! The keys that one long command has locked, in bounded memory.
//!
//! The first keys are kept as they are. The rest go into a Bloom filter, which may also claim a key
//! that was never added. That only makes a client of such a key wait needlessly.

use std::collections::HashSet;

use crate::base::row::{RowHasher, RowKey};
use crate::base::units::KB;

/// Bounds the time to grow or free the exact keys, which happens under the execution lock.
const EXACT_LEN_MAX: usize = 16 * KB;
const EXACT_KEY_OVERHEAD: usize = 2 * size_of::<RowKey>();

const FILTER_BYTES_MIN: usize = 64 * KB;
const PROBES: u64 = 8;

#[derive(Clone, Default)]
pub(crate) struct KeySet {
    exact: HashSet<RowKey, RowHasher>,
    exact_bytes: usize,
    /// Empty until the exact keys have outgrown their budget.
    filter: Vec<u64>,
}

impl KeySet {
    /// `budget` is the size of the filter, in bytes. Without one, every key is kept as it is.
    pub fn insert(&mut self, key: &RowKey, budget: Option<usize>) {
        let is_full =
            |budget: &usize| self.exact_bytes > budget / 4 || self.exact.len() >= EXACT_LEN_MAX;
        let Some(budget) = budget.filter(is_full) else {
            self.exact_bytes += EXACT_KEY_OVERHEAD + key.heap_size();
            self.exact.insert(key.clone());
            return;
        };
        if self.filter.is_empty() {
            self.filter = vec![0; budget.max(FILTER_BYTES_MIN) / size_of::<u64>()];
        }
        for (word, bit) in probes(key, self.filter.len()) {
            self.filter[word] |= bit;
        }
    }

    pub fn is_empty(&self) -> bool {
        self.exact.is_empty()
    }

    pub fn surely_contains(&self, key: &RowKey) -> bool {
        self.exact.contains(key)
    }

    pub fn may_contain(&self, key: &RowKey) -> bool {
        let is_set = |(word, bit): (usize, u64)| self.filter[word] & bit != 0;
        self.surely_contains(key)
            || (!self.filter.is_empty() && probes(key, self.filter.len()).all(is_set))
    }

    pub fn may_contain_any(&self, is_wanted: impl Fn(&RowKey) -> bool) -> bool {
        !self.filter.is_empty() || self.exact.iter().any(is_wanted)
    }
}

/// The bits that stand for `key` in a filter of `words` words, each as an index and a mask.
fn probes(key: &RowKey, words: usize) -> impl Iterator<Item = (usize, u64)> + use<> {
    let first = key.hash_word();
    let step = first.rotate_left(32) | 1;
    (0..PROBES).map(move |number| {
        let hash = first.wrapping_add(step.wrapping_mul(number));
        (((u128::from(hash) * words as u128) >> u64::BITS) as usize, 1 << (hash % 64))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::row::key_row;

    #[test]
    fn it_forgets_no_key_and_invents_few() {
        let key = |number: u32| key_row(1, 0, &number.to_be_bytes());
        let mut keys = KeySet::default();
        for number in 0..10_000 {
            keys.insert(&key(number), Some(64 * KB));
        }
        assert!(keys.exact.len() < 200);
        assert!((0..10_000).all(|number| keys.may_contain(&key(number))));
        assert!((10_000..30_000).filter(|number| keys.may_contain(&key(*number))).count() < 10);
    }
}
