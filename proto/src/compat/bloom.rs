//! The sizes and the hashing of RedisBloom's scaling Bloom filters.
//!
//! A key holds a *chain* of filters. Items go into the last one, and when that has reached its
//! capacity, a larger one with half the error rate is added. The filters' bits count as one array,
//! in which the lowest bit of a byte comes first.
//!
//! ```text
//! chain    filters (4) | options (4) | expansion (4) | filter ...             little-endian
//! filter   bytes (8) | bits (8) | items (8) | error rate (8) | bits per item (8) | hashes (4)
//!          | capacity (8) | 0 (1)
//! header   items (8) | chain                                                  of `BF.SCANDUMP`
//! ```

use std::ops::Range;

use smallvec::SmallVec;

use super::murmur;

/// The most bytes in a chain's filters. Empty stretches are not stored, but an RDB spells them out.
pub const BYTES_MAX: u64 = 64 << 30;

/// The error rate halves with each filter, so no real chain is this long.
pub const FILTERS_MAX: usize = 2048;

/// More than the smallest error rate needs.
const BITS_PER_ITEM_MAX: f64 = 2048.0;

const UNROUNDED_SIZES: u32 = 1;
const WIDE_HASHES: u32 = 4;
const NON_SCALING: u32 = 8;

const CHAIN_HEAD_LEN: usize = 12;
const FILTER_LEN: usize = 53;
const ITEMS_OFFSET: usize = 16;

#[expect(clippy::approx_constant, reason = "RedisBloom has only these digits")]
const LN_2: f64 = 0.693_147_180_559_945;
const LN_2_SQUARED: f64 = 0.480_453_013_918_201;

/// Why a chain cannot be held.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flaw {
    Invalid,
    /// It has 32-bit hashes, or sizes that are rounded to a power of two.
    Outdated,
    TooLarge,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Filter {
    pub capacity: u64,
    pub error_rate: f64,
    pub bits_per_item: f64,
    pub hashes: u32,
    pub bytes: u64,
    pub items: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Chain {
    pub(crate) options: u32,
    /// By how much each filter's capacity exceeds that of the one before.
    pub expansion: u32,
    /// The oldest first. There is at least one.
    pub filters: SmallVec<[Filter; 4]>,
}

/// The two hashes of an item, from which all its probes follow.
#[derive(Clone, Copy)]
pub struct ItemHash {
    first: u64,
    step: u64,
}

impl ItemHash {
    #[inline]
    pub fn of(item: &[u8]) -> Self {
        let first = murmur::hash_64a(item, murmur::MULTIPLIER);
        Self { first, step: murmur::hash_64a(item, first) }
    }
}

fn hashes_for(bits_per_item: f64) -> u32 {
    (LN_2 * bits_per_item).ceil() as u32
}

impl Filter {
    fn new(capacity: u64, error_rate: f64) -> Self {
        let bits_per_item = -(error_rate.ln() / LN_2_SQUARED);
        let bits = ((capacity as f64 * bits_per_item) as u64).max(1);
        let hashes = hashes_for(bits_per_item);
        Self { capacity, error_rate, bits_per_item, hashes, bytes: bits.div_ceil(64) * 8, items: 0 }
    }

    fn is_valid(&self) -> bool {
        self.error_rate > 0.0
            && self.error_rate < 1.0
            && self.bits_per_item > 0.0
            && self.bits_per_item <= BITS_PER_ITEM_MAX
            && self.hashes == hashes_for(self.bits_per_item)
            && self.bytes > 0
            && self.capacity > 0
    }

    /// The bits that stand for an item, in a filter whose bytes begin at `start` of its chain's.
    #[inline]
    pub fn probes(&self, start: u64, hash: ItemHash) -> impl Iterator<Item = u64> + use<> {
        let bits = self.bytes * 8;
        (0..u64::from(self.hashes)).map(move |probe| {
            start * 8 + hash.first.wrapping_add(probe.wrapping_mul(hash.step)) % bits
        })
    }
}

impl Chain {
    pub fn new(
        capacity: u64,
        error_rate: f64,
        expansion: u32,
        is_scaling: bool,
    ) -> Result<Self, Flaw> {
        let options = UNROUNDED_SIZES | WIDE_HASHES | if is_scaling { 0 } else { NON_SCALING };
        let mut chain = Self { options, expansion, filters: SmallVec::new() };
        // The halved rates of all filters add up to the one that was asked for.
        let first_rate = if is_scaling { error_rate / 2.0 } else { error_rate };
        chain.filters.push(Filter::new(capacity, first_rate));
        chain.validate().map(|()| chain)
    }

    pub fn is_scaling(&self) -> bool {
        self.options & NON_SCALING == 0
    }

    /// The chain with one more filter.
    pub fn grown(&self) -> Result<Self, Flaw> {
        let last = self.last();
        let capacity = last.capacity.saturating_mul(self.expansion.into());
        let mut chain = self.clone();
        chain.filters.push(Filter::new(capacity, last.error_rate / 2.0));
        chain.validate().map(|()| chain)
    }

    #[inline]
    pub fn last(&self) -> &Filter {
        &self.filters[self.filters.len() - 1]
    }

    pub fn items(&self) -> u64 {
        self.sum(|filter| filter.items)
    }

    pub fn capacity(&self) -> u64 {
        self.sum(|filter| filter.capacity)
    }

    #[inline]
    pub fn bytes(&self) -> u64 {
        self.sum(|filter| filter.bytes)
    }

    #[inline]
    fn sum(&self, figure: impl Fn(&Filter) -> u64) -> u64 {
        self.filters.iter().map(figure).fold(0, u64::saturating_add)
    }

    /// Each filter with the offset of its bytes, the newest first.
    #[inline]
    pub fn newest_first(&self) -> impl Iterator<Item = (u64, &Filter)> {
        let mut start = self.bytes();
        self.filters.iter().rev().map(move |filter| {
            start -= filter.bytes;
            (start, filter)
        })
    }

    /// The bytes from `offset` to the end of the filter in which that lies.
    pub fn rest_of_filter(&self, offset: u64) -> Option<Range<u64>> {
        let (start, filter) = self.newest_first().find(|(start, _)| *start <= offset)?;
        Some(offset..start + filter.bytes).filter(|rest| !rest.is_empty())
    }

    pub(crate) fn validate_options(options: u32) -> Result<(), Flaw> {
        match options & !NON_SCALING {
            current if current == UNROUNDED_SIZES | WIDE_HASHES => Ok(()),
            0..8 => Err(Flaw::Outdated),
            _ => Err(Flaw::Invalid),
        }
    }

    pub fn validate(&self) -> Result<(), Flaw> {
        Self::validate_options(self.options)?;
        let has_filters = (1..=FILTERS_MAX).contains(&self.filters.len());
        // Replies give these sums as signed numbers.
        let is_countable = self.items().max(self.capacity()) < 1 << 62;
        if !has_filters || !self.filters.iter().all(Filter::is_valid) {
            Err(Flaw::Invalid)
        } else if self.bytes() > BYTES_MAX || !is_countable {
            Err(Flaw::TooLarge)
        } else {
            Ok(())
        }
    }

    #[inline]
    pub fn encoded_len(&self) -> usize {
        CHAIN_HEAD_LEN + self.filters.len() * FILTER_LEN
    }

    /// Counts an item in the last filter. Returns where the encoding changes, and to what.
    #[inline]
    pub fn count_item(&mut self) -> (usize, [u8; 8]) {
        let last = self.filters.len() - 1;
        self.filters[last].items += 1;
        (self.encoded_len() - FILTER_LEN + ITEMS_OFFSET, self.filters[last].items.to_le_bytes())
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::with_capacity(self.encoded_len());
        for number in [self.filters.len() as u32, self.options, self.expansion] {
            out.extend(number.to_le_bytes());
        }
        for filter in &self.filters {
            for number in [filter.bytes, filter.bytes * 8, filter.items] {
                out.extend(number.to_le_bytes());
            }
            out.extend(filter.error_rate.to_le_bytes());
            out.extend(filter.bits_per_item.to_le_bytes());
            out.extend(filter.hashes.to_le_bytes());
            out.extend(filter.capacity.to_le_bytes());
            out.push(0);
        }
        out
    }

    /// Reads the chain at the start of `bytes`, which is yet to be validated.
    #[inline]
    pub fn decode(mut bytes: &[u8]) -> Option<Self> {
        let bytes = &mut bytes;
        let count = u32::from_le_bytes(take(bytes)?);
        let options = u32::from_le_bytes(take(bytes)?);
        let expansion = u32::from_le_bytes(take(bytes)?);
        let mut filters = SmallVec::new();
        for _ in 0..count.min(FILTERS_MAX as u32 + 1) {
            let len = u64::from_le_bytes(take(bytes)?);
            let _bits: [u8; 8] = take(bytes)?;
            filters.push(Filter {
                bytes: len,
                items: u64::from_le_bytes(take(bytes)?),
                error_rate: f64::from_le_bytes(take(bytes)?),
                bits_per_item: f64::from_le_bytes(take(bytes)?),
                hashes: u32::from_le_bytes(take(bytes)?),
                capacity: u64::from_le_bytes(take(bytes)?),
            });
            let _rounded_size: [u8; 1] = take(bytes)?;
        }
        Some(Self { options, expansion, filters })
    }

    pub fn header(&self) -> Vec<u8> {
        [&self.items().to_le_bytes()[..], &self.encode()].concat()
    }

    pub fn from_header(header: &[u8]) -> Result<Self, Flaw> {
        let chain = header.get(8..).and_then(Self::decode).ok_or(Flaw::Invalid)?;
        chain.validate()?;
        // This checks the header's length, and the fields that follow from others.
        if chain.header() == header { Ok(chain) } else { Err(Flaw::Invalid) }
    }
}

#[inline]
fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let (taken, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(*taken)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_is_read_back_and_a_damaged_one_is_refused_or_valid() {
        let chain = Chain::new(100, 0.01, 2, true).unwrap().grown().unwrap();
        assert_eq!(Chain::from_header(&chain.header()), Ok(chain.clone()));
        let mut rng = fastrand::Rng::with_seed(1);
        let mut refused = 0;
        for _ in 0..5000 {
            let mut header = chain.header();
            let at = rng.usize(..header.len());
            header[at] = rng.u8(..);
            match Chain::from_header(&header) {
                Ok(read) => assert!(read.bytes() <= BYTES_MAX && read.last().hashes < 2000),
                Err(_) => refused += 1,
            }
        }
        assert!(refused > 2000, "{refused}");
    }

    #[test]
    fn a_chain_stops_growing_at_its_limits() {
        assert_eq!(Chain::new(1 << 30, 1e-300, 2, true), Err(Flaw::TooLarge));
        let mut chain = Chain::new(1, 0.01, 1, true).unwrap();
        while let Ok(grown) = chain.grown() {
            chain = grown;
        }
        assert!((1000..1100).contains(&chain.filters.len()));
    }
}
