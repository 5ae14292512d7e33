//! Repeatable orders and distributions of ids.

/// A shuffle of `0..count` that needs no table.
#[derive(Clone, Copy)]
pub struct Shuffle {
    count: u64,
    bits: u32,
}

impl Shuffle {
    pub const fn new(count: u64) -> Self {
        Self { count, bits: count.next_power_of_two().trailing_zeros() }
    }

    /// Starts over after `count` positions.
    pub fn at(self, position: u64) -> u64 {
        // Each step permutes the numbers of `bits` bits, so walking on must lead back into range.
        let mut id = position % self.count;
        loop {
            for odd in [0x9e37_79b9_7f4a_7c15_u64, 0xbf58_476d_1ce4_e5b9, 0x94d0_49bb_1331_11eb] {
                id = (id + 1).wrapping_mul(odd) & ((1 << self.bits) - 1);
                id ^= id >> (self.bits / 2 + 1);
            }
            if id < self.count {
                return id;
            }
        }
    }
}

/// The `turn`th of a sequence over `0..count` that is evenly spread however early it stops.
pub fn spread(turn: u64, count: u64) -> u64 {
    let golden_fraction = (turn + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((u128::from(golden_fraction) * u128::from(count)) >> 64) as u64
}

/// Ranks in `0..count` with Zipf's skew, by the approximation of Gray and others that YCSB uses.
pub struct Zipf {
    count: f64,
    skew: f64,
    total: f64,
    first_two: f64,
    eta: f64,
}

impl Zipf {
    pub fn new(count: u64, skew: f64) -> Self {
        let weight = |ranks: u64| (1..=ranks).map(|rank| (rank as f64).powf(-skew)).sum::<f64>();
        let (total, first_two, count) = (weight(count), weight(2), count as f64);
        let eta = (1.0 - (2.0 / count).powf(1.0 - skew)) / (1.0 - first_two / total);
        Self { count, skew, total, first_two, eta }
    }

    pub fn sample(&self, random: &mut fastrand::Rng) -> u64 {
        let uniform = random.f64();
        if uniform * self.total < self.first_two {
            return u64::from(uniform * self.total >= 1.0);
        }
        let fraction = (self.eta * (uniform - 1.0) + 1.0).powf(1.0 / (1.0 - self.skew));
        (self.count * fraction).min(self.count - 1.0) as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shuffle_visits_each_id_once() {
        for count in [1, 2, 3, 1000, 1024, 1025] {
            let mut ids: Vec<_> = (0..count).map(|at| Shuffle::new(count).at(at)).collect();
            assert!(count < 1000 || !ids.is_sorted());
            ids.sort();
            assert_eq!(ids, Vec::from_iter(0..count));
        }
    }

    #[test]
    fn zipf_gives_the_top_ranks_their_share() {
        let weight = |ranks: u32| (1..=ranks).map(|it| f64::from(it).powf(-0.99)).sum::<f64>();
        let (zipf, mut random) = (Zipf::new(100_000, 0.99), fastrand::Rng::with_seed(1));
        for top in [1, 100, 10_000] {
            let hits = (0..50_000).filter(|_| zipf.sample(&mut random) < top.into()).count();
            assert!((hits as f64 / 50_000.0 - weight(top) / weight(100_000)).abs() < 0.02);
        }
    }
}
