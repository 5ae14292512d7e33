//! The prefixes that clients in broadcast mode follow.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Included, Unbounded};

/// The ids of each prefix's clients.
#[derive(Default)]
pub struct Prefixes(BTreeMap<Box<[u8]>, BTreeSet<u64>>);

impl Prefixes {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn add(&mut self, prefix: &[u8], id: u64) {
        self.0.entry(prefix.into()).or_default().insert(id);
    }

    pub fn remove(&mut self, prefix: &[u8], id: u64) {
        if self.0.get_mut(prefix).is_some_and(|ids| ids.remove(&id) && ids.is_empty()) {
            self.0.remove(prefix);
        }
    }

    pub fn followers(&self, prefix: &[u8]) -> impl Iterator<Item = u64> {
        self.0.get(prefix).into_iter().flatten().copied()
    }

    /// The prefixes that `key` starts with, longest first, without looking at all the others.
    pub fn of<'k>(&self, key: &'k [u8]) -> impl Iterator<Item = &'k [u8]> {
        // Every matching prefix that is yet to be found is a prefix of `rest`.
        let mut rest = Some(key);
        std::iter::from_fn(move || {
            loop {
                let (nearest, _) =
                    self.0.range::<[u8], _>((Unbounded, Included(rest?))).next_back()?;
                let shared = nearest.iter().zip(key).take_while(|(a, b)| a == b).count();
                if shared == nearest.len() {
                    rest = key[..shared].split_last().map(|(_, shorter)| shorter);
                    return Some(&key[..shared]);
                }
                rest = Some(&key[..shared]);
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Prefixes;

    #[test]
    fn finds_exactly_the_prefixes_of_a_key() {
        let known = ["", "a", "aab", "ab", "abab", "abb", "b", "bba", "c"].map(str::as_bytes);
        let mut prefixes = Prefixes::default();
        known.iter().for_each(|prefix| prefixes.add(prefix, 1));
        for key in ["", "a", "aa", "aabb", "aba", "ababa", "abc", "ac", "bb", "bbb", "d", "0"] {
            let expected = known.into_iter().rev().filter(|it| key.as_bytes().starts_with(it));
            assert!(prefixes.of(key.as_bytes()).eq(expected), "{key}");
        }
    }
}
