//! Remembers which rows were read from the disk lately, in two bytes each.
//!
//! If the working set is larger than the probation queue, its rows are dropped before their second
//! use. So being read from the disk again soon counts as a second use.

const FREE: u16 = 0;

/// The table has a slot for so many bytes of the tier.
const BYTES_PER_SLOT: usize = 256;

pub(super) struct Doorkeeper {
    fingerprints: Vec<u16>,
    /// The next slot to be freed for its age, in [`BYTES_PER_SLOT`] parts of a slot.
    hand: usize,
    coin: fastrand::Rng,
}

impl Default for Doorkeeper {
    fn default() -> Self {
        Self { fingerprints: Vec::new(), hand: 0, coin: fastrand::Rng::with_seed(1) }
    }
}

impl Doorkeeper {
    #[inline]
    pub fn bytes(&self) -> usize {
        size_of_val(&self.fingerprints[..])
    }

    #[inline]
    fn place_of(&self, hash: u64) -> usize {
        ((u128::from(hash) * self.fingerprints.len() as u128) >> 64) as usize
    }

    /// Brings a row's slot into the processor's cache.
    #[inline]
    pub fn touch(&self, hash: u64) -> u64 {
        self.fingerprints.get(self.place_of(hash)).map_or(0, |slot| (*slot).into())
    }

    /// Tells whether the row with `hash` was read lately, or else notes it. Its value has `len`
    /// bytes, and the tier holds `held` bytes.
    pub fn has_seen(&mut self, hash: u64, len: usize, held: usize) -> bool {
        // Resizing forgets every key, so the table is kept while the tier makes way for writes.
        let (wanted, slots) = (held / BYTES_PER_SLOT + 1, self.fingerprints.len());
        if !(wanted - wanted / 8..=wanted * 3).contains(&slots) {
            self.fingerprints = vec![FREE; wanted];
        }
        self.age(len * self.fingerprints.len() / wanted);
        let place = self.place_of(hash);
        let slot = &mut self.fingerprints[place];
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

    /// Frees slots in turn, once round for as many bytes as the tier holds. Long rows are too few to
    /// displace each other here, and would otherwise be remembered for ever.
    fn age(&mut self, len: usize) {
        let first = self.hand / BYTES_PER_SLOT;
        self.hand += len;
        let end = (self.hand / BYTES_PER_SLOT).min(self.fingerprints.len());
        self.fingerprints[first.min(end)..end].fill(FREE);
        if end == self.fingerprints.len() {
            self.hand = 0;
        }
    }

    pub fn forget(&mut self) {
        self.fingerprints = Vec::new();
    }
}
