//! Finds the keys with the highest sums in bounded memory, by the Space-Saving algorithm.
//!
//! Once there are too many keys, the lower half is forgotten. A key that comes later may be one of
//! those, so it is ranked as if it had the highest of their sums. That head start is left out of what
//! is reported, so a sum is never too high.

use foldhash::HashMap;

const KEYS_MAX: usize = 4096;
const NAME_BYTES_MAX: usize = 1 << 20;

#[derive(Clone, Copy)]
struct Sum {
    certain: u64,
    head_start: u64,
}

impl Sum {
    fn at_most(self) -> u64 {
        self.certain + self.head_start
    }
}

#[derive(Default)]
pub struct TopKeys {
    sums: HashMap<Box<[u8]>, Sum>,
    name_bytes: usize,
    /// No forgotten key had a higher sum.
    floor: u64,
}

impl TopKeys {
    pub fn add(&mut self, name: &[u8], amount: u64) {
        if let Some(sum) = self.sums.get_mut(name) {
            sum.certain += amount;
            return;
        }
        if self.sums.len() >= KEYS_MAX || self.name_bytes >= NAME_BYTES_MAX {
            self.forget_lower_half();
        }
        self.name_bytes += name.len();
        self.sums.insert(name.into(), Sum { certain: amount, head_start: self.floor });
    }

    fn forget_lower_half(&mut self) {
        let mut sums = Vec::from_iter(self.sums.drain());
        let middle = sums.len() / 2;
        let (_, (_, median), _) = sums.select_nth_unstable_by_key(middle, |(_, sum)| sum.at_most());
        self.floor = median.at_most();
        self.sums.extend(sums.drain(middle + 1..));
        self.name_bytes = self.sums.keys().map(|name| name.len()).sum();
    }

    /// Up to `count` keys with their sums, highest first.
    pub fn highest(&self, count: usize) -> Vec<(&[u8], u64)> {
        let mut sums = Vec::from_iter(self.sums.iter().map(|(name, sum)| (&**name, sum.certain)));
        sums.sort_unstable_by_key(|(name, sum)| (std::cmp::Reverse(*sum), *name));
        sums.truncate(count);
        sums
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_that_gets_hot_late_is_found_among_a_flood_of_others() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut top = TopKeys::default();
        for turn in 0..100_000 {
            top.add(&rng.u32(..30_000).to_be_bytes(), 3);
            if turn >= 50_000 && turn % 500 == 0 {
                top.add(b"late", 3);
            }
        }
        assert_eq!(top.highest(1), [(&b"late"[..], 300)]);
        assert!(top.sums.len() <= KEYS_MAX);
    }
}
