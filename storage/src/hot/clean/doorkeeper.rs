//! Remembers which rows were read from the disk lately, in two bytes each.
//!
//! If the working set is larger than the probation queue, its rows are dropped before their second
//! use. So being read from the disk again soon counts as a second use.

use crate::base::row::RowKey;

const FREE: u16 = 0;

pub(super) struct Doorkeeper {
    fingerprints: Vec<u16>,
    coin: fastrand::Rng,
}

impl Default for Doorkeeper {
    fn default() -> Self {
        Self { fingerprints: Vec::new(), coin: fastrand::Rng::with_seed(1) }
    }
}

impl Doorkeeper {
    #[inline]
    pub fn bytes(&self) -> usize {
        size_of_val(&self.fingerprints[..])
    }

    /// Tells whether `key` was read lately, or else notes it. The tier holds `rows` rows, and about
    /// half as many keys are remembered.
    pub fn has_seen(&mut self, key: &RowKey, rows: usize) -> bool {
        // Resizing forgets every key, so the table is kept through small changes in the tier's
        // size.
        if !(rows / 4 + 1..=rows).contains(&self.fingerprints.len()) {
            self.fingerprints = vec![FREE; rows / 2 + 1];
        }
        let hash = key.hash_word();
        let len = self.fingerprints.len() as u128;
        let slot = &mut self.fingerprints[((u128::from(hash) * len) >> 64) as usize];
        let fingerprint = hash as u16 | 1;
        if *slot == fingerprint {
            *slot = FREE;
            return true;
        }
        // A coin decides collisions. If the newer key always won, two keys that are read in turn
        // would keep replacing each other, and neither would ever be recognized.
        if *slot == FREE || self.coin.bool() {
            *slot = fingerprint;
        }
        false
    }

    pub fn forget(&mut self) {
        self.fingerprints = Vec::new();
    }
}
