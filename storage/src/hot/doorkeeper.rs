//! Remembers which rows were read from the disk lately, in two bytes each.
//!
//! Most rows of a large archive are not read again before they would be evicted. Keeping each would
//! cost several cache misses, and displace a row that is worth more.

use crate::base::row::RowKey;

#[derive(Default)]
pub(super) struct Doorkeeper {
    fingerprints: Vec<u16>,
}

impl Doorkeeper {
    /// Tells whether `key` is among about the last `window` keys, or else notes it.
    pub fn has_seen(&mut self, key: &RowKey, window: usize) -> bool {
        // The tier's size wavers, and a new table forgets everything.
        if !(window / 2 + 1..=window * 2).contains(&self.fingerprints.len()) {
            self.fingerprints = vec![0; window.max(1)];
        }
        let (hash, len) = (key.hash_word(), self.fingerprints.len() as u128);
        let slot = &mut self.fingerprints[((u128::from(hash) * len) >> 64) as usize];
        let fingerprint = hash as u16 | 1;
        std::mem::replace(slot, fingerprint) == fingerprint
    }
}
