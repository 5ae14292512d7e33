//! The improved estimator of Otmar Ertl, "New cardinality estimation algorithms for HyperLogLog
//! sketches". The order of the operations is Redis's, so that both round alike.

use std::f64::consts::LN_2;

use super::{INDEX_BITS, REGISTERS};

/// The value of a register whose element's hash has no bit set beyond the index.
const SATURATED: usize = (u64::BITS - INDEX_BITS) as usize + 1;

/// How many registers hold each value.
pub struct Histogram([u32; 64]);

impl Default for Histogram {
    fn default() -> Self {
        Self([0; 64])
    }
}

impl Histogram {
    pub fn of(registers: &[u8; REGISTERS]) -> Self {
        // Neighbours often have the same value. With a table each, no increment waits for the last.
        let mut tables = [[0_u32; 256]; 8];
        let mut histogram = Self::default();
        for block in registers.as_chunks::<64>().0 {
            if *block == [0; 64] {
                histogram.add(0, block.len());
                continue;
            }
            for neighbours in block.as_chunks::<8>().0 {
                for (table, value) in tables.iter_mut().zip(neighbours) {
                    table[usize::from(*value)] += 1;
                }
            }
        }
        for table in &tables {
            histogram.0.iter_mut().zip(table).for_each(|(all, some)| *all += some);
        }
        histogram
    }

    #[inline]
    pub fn add(&mut self, value: u8, registers: usize) {
        self.0[usize::from(value & 0x3f)] += registers as u32;
    }

    /// Estimates the count. Forged registers can give an estimate that no `i64` holds, which Redis
    /// reports as the lowest.
    pub fn estimate(&self) -> i64 {
        let m = REGISTERS as f64;
        let counts = self.0.map(f64::from);
        let top = m * tau((m - counts[SATURATED]) / m);
        let sum = counts[1..SATURATED].iter().rev().fold(top, |sum, count| (sum + count) * 0.5);
        let estimate = (0.5 / LN_2 * m * m / (sum + m * sigma(counts[0] / m))).round();
        if estimate < i64::MAX as f64 { estimate as i64 } else { i64::MIN }
    }
}

/// The correction for the share `x` of registers that are zero.
fn sigma(x: f64) -> f64 {
    if x == 1.0 {
        return f64::INFINITY;
    }
    let powers =
        std::iter::successors(Some((x * x, 1.0)), |(x, weight)| Some((x * x, weight * 2.0)));
    converge(x, powers.map(|(power, weight)| power * weight))
}

/// The correction for the share `x` of registers that are not saturated.
fn tau(x: f64) -> f64 {
    if x == 0.0 || x == 1.0 {
        return 0.0;
    }
    let roots =
        std::iter::successors(Some((x.sqrt(), 0.5)), |(x, weight)| Some((x.sqrt(), weight * 0.5)));
    converge(1.0 - x, roots.map(|(root, weight)| -(1.0 - root).powi(2) * weight)) / 3.0
}

/// Adds terms until one makes no difference.
fn converge(mut sum: f64, terms: impl Iterator<Item = f64>) -> f64 {
    for term in terms {
        if sum + term == sum {
            break;
        }
        sum += term;
    }
    sum
}
