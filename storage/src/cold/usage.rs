//! Records when keys were used, for the evictor, if the eviction policy ranks keys by use.
//!
//! Memory holds just the uses since the last checkpoint. The checkpoint merges them into a table of
//! their own, so a read never rewrites a value. Uses are only hints: the journal leaves them out,
//! and keys that share a position share a row.
//!
//! ```text
//! keyspace | position  →  time of last use (8) | heat (8)
//! ```

use foldhash::HashMap;

use crate::base::row::{RowKey, Table, U48_LEN, read_u64};
use crate::base::units::Millis;
use crate::cold::Batch;

/// A use counts half as much after this long.
const HALF_LIFE_MS: f64 = 3_600_000.0;

/// A key's keyspace and position.
type Place = [u8; 2 * U48_LEN];

fn place_of(key: &RowKey) -> Place {
    std::array::from_fn(|index| key.in_table()[index])
}

fn row_at(place: &Place) -> RowKey {
    RowKey::from_parts(&[&[Table::Uses as u8], place])
}

/// The row that holds the usage of `key`.
pub(crate) fn usage_row(key: &RowKey) -> RowKey {
    row_at(&place_of(key))
}

/// The default is that of a key whose uses are unknown, which is colder than any other.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Usage {
    pub last: Millis,
    /// The binary logarithm of a weighted count of uses, in which a use weighs twice as much as one
    /// a half-life earlier. So heats compare as decayed counts would, but need no rewriting as time
    /// passes.
    pub heat: f64,
}

impl Usage {
    fn of(last: Millis, count: u32) -> Self {
        Self { last, heat: last as f64 / HALF_LIFE_MS + f64::from(count).log2() }
    }

    pub fn read(bytes: &[u8]) -> Self {
        Self { last: read_u64(bytes), heat: f64::from_bits(read_u64(&bytes[8..])) }
    }

    /// The uses as they count at `now`.
    pub fn count_at(self, now: Millis) -> f64 {
        (self.heat - now as f64 / HALF_LIFE_MS).exp2()
    }

    fn bytes(self) -> Vec<u8> {
        [self.last.to_be_bytes(), self.heat.to_be_bytes()].concat()
    }

    pub fn and(self, other: Self) -> Self {
        let (high, low) = (self.heat.max(other.heat), self.heat.min(other.heat));
        Self { last: self.last.max(other.last), heat: high + (1.0 + (low - high).exp2()).log2() }
    }

    /// The cold tier's merge operator.
    pub fn merge<'a>(rows: impl Iterator<Item = &'a [u8]>) -> Vec<u8> {
        rows.map(Self::read).fold(Self::default(), Self::and).bytes()
    }
}

/// The last time and the number of each key's uses since the last checkpoint.
#[derive(Default)]
pub(crate) struct RecentUses(HashMap<Place, (Millis, u32)>);

impl RecentUses {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn note(&mut self, key: &RowKey, now: Millis) {
        let (last, count) = self.0.entry(place_of(key)).or_default();
        (*last, *count) = (now, count.saturating_add(1));
    }

    pub fn contains(&self, key: &RowKey) -> bool {
        self.0.contains_key(&place_of(key))
    }

    pub fn get(&self, key: &RowKey) -> Option<Usage> {
        self.0.get(&place_of(key)).map(|(last, count)| Usage::of(*last, *count))
    }

    /// Leaves out a key that was deleted.
    pub fn forget(&mut self, key: &RowKey) {
        self.0.remove(&place_of(key));
    }

    pub fn write(&self, batch: &mut Batch<'_>) {
        let mut uses: Vec<_> = self.0.iter().collect();
        uses.sort_unstable_by_key(|(place, _)| *place);
        for (place, (last, count)) in uses {
            batch.merge(&row_at(place), &Usage::of(*last, *count).bytes());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn heat_adds_up_and_halves_with_each_half_life() {
        let (then, now) = (1_800_000_000_000, 1_800_000_000_000 + HALF_LIFE_MS as u64);
        let rows = [Usage::of(then, 6).bytes(), Usage::of(now, 5).bytes()];
        let merged = Usage::read(&Usage::merge(rows.iter().map(Vec::as_slice)));
        assert_eq!(merged.last, now);
        assert!((merged.heat - Usage::of(now, 8).heat).abs() < 1e-6);
        assert!((merged.count_at(now + HALF_LIFE_MS as u64) - 4.0).abs() < 1e-6);
    }
}
