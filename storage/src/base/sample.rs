//! Exactly uniform samples of ranks, without repeats.

use fastrand::Rng;
use foldhash::HashMap;

/// A sample up to this size comes in random order, which takes memory for each pick. A larger one
/// comes in ascending order.
pub(crate) const SHUFFLED_MAX: u64 = 1 << 16;

/// Picks `count` distinct ranks below `len`. A clone of the iterator gives the same ranks.
pub fn sample(mut rng: Rng, len: u64, count: u64) -> impl Iterator<Item = u64> + Clone {
    let (mut moved, mut passed) = (HashMap::<u64, u64>::default(), 0);
    (0..count).map(move |index| {
        if count <= SHUFFLED_MAX {
            // A Fisher-Yates shuffle that stores only the places it has disturbed.
            let displaced = moved.remove(&index).unwrap_or(index);
            return match rng.u64(index..len) {
                other if other == index => displaced,
                other if index + 1 == count => moved.remove(&other).unwrap_or(other),
                other => moved.insert(other, displaced).unwrap_or(other),
            };
        }
        // Each rank is taken with the chance: picks still wanted over ranks still left.
        while rng.u64(..len - passed) >= count - index {
            passed += 1;
        }
        passed += 1;
        passed - 1
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether counts that should be equal pass a chi-squared test at about one in a million.
    fn are_even(counts: &[u64]) -> bool {
        let mean = counts.iter().sum::<u64>() as f64 / counts.len() as f64;
        let statistic: f64 = counts.iter().map(|count| (*count as f64 - mean).powi(2) / mean).sum();
        statistic < counts.len() as f64 + 2.0 * (14.0 * counts.len() as f64).sqrt() + 28.0
    }

    #[test]
    fn every_ordered_sample_is_equally_likely() {
        let (mut rng, mut counts) = (Rng::with_seed(1), HashMap::<Vec<u64>, u64>::default());
        for _ in 0..30_000 {
            *counts.entry(sample(rng.fork(), 5, 3).collect()).or_default() += 1;
        }
        assert!(counts.keys().all(|it| it[0] != it[1] && it[1] != it[2] && it[0] != it[2]));
        assert_eq!(counts.len(), 5 * 4 * 3);
        assert!(are_even(&counts.into_values().collect::<Vec<_>>()));
    }

    #[test]
    fn a_huge_sample_ascends_and_is_spread_evenly() {
        for len in [SHUFFLED_MAX + 64, 16 * SHUFFLED_MAX] {
            let picks: Vec<_> = sample(Rng::with_seed(len), len, SHUFFLED_MAX + 1).collect();
            assert!(picks.is_sorted_by(|a, b| a < b));
            let mut counts = [0; 64];
            picks.iter().for_each(|rank| counts[(rank * 64 / len) as usize] += 1);
            assert!(are_even(&counts), "{counts:?}");
        }
    }
}
