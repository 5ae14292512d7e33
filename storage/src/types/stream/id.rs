//! Entry ids, and the fixed-size records that hold them.

use crate::base::row::read_u64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct StreamId {
    pub ms: u64,
    pub seq: u64,
}

pub(super) const ID_LEN: usize = 16;

impl StreamId {
    /// No entry has this id.
    pub const ZERO: Self = Self::new(0, 0);
    pub const MAX: Self = Self::new(u64::MAX, u64::MAX);

    pub const fn new(ms: u64, seq: u64) -> Self {
        Self { ms, seq }
    }

    pub fn next(self) -> Option<Self> {
        self.number().checked_add(1).map(Self::of_number)
    }

    pub fn previous(self) -> Option<Self> {
        self.number().checked_sub(1).map(Self::of_number)
    }

    /// Encodes the id, such that the bytes sort as ids do.
    pub(super) fn bytes(self) -> [u8; ID_LEN] {
        self.number().to_be_bytes()
    }

    pub(super) fn read(bytes: &[u8]) -> Self {
        let [ms, seq] = read_words(bytes);
        Self { ms, seq }
    }

    pub(super) fn number(self) -> u128 {
        u128::from(self.ms) << 64 | u128::from(self.seq)
    }

    pub(super) fn of_number(number: u128) -> Self {
        Self::new((number >> 64) as u64, number as u64)
    }
}

/// A record of `N` big-endian words.
pub(super) struct Words<const N: usize>([[u8; 8]; N]);

impl<const N: usize> Words<N> {
    #[inline]
    pub fn of(words: [u64; N]) -> Self {
        Self(words.map(u64::to_be_bytes))
    }
}

impl<const N: usize> AsRef<[u8]> for Words<N> {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self.0.as_flattened()
    }
}

#[inline]
pub(super) fn read_words<const N: usize>(bytes: &[u8]) -> [u64; N] {
    std::array::from_fn(|index| read_u64(&bytes[8 * index..]))
}

/// A word for a number that may be unknown.
pub(super) fn optional_word(number: Option<u64>) -> u64 {
    number.unwrap_or(u64::MAX)
}

pub(super) fn read_optional(word: u64) -> Option<u64> {
    (word != u64::MAX).then_some(word)
}
