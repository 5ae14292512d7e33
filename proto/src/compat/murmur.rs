//! MurmurHash64A, by which HyperLogLogs and Bloom filters place their elements.

pub(super) const MULTIPLIER: u64 = 0xc6a4_a793_5bd1_e995;

#[inline]
pub(super) fn hash_64a(bytes: &[u8], seed: u64) -> u64 {
    let spread = |word: u64| word.wrapping_mul(MULTIPLIER);
    let fold = |word: u64| word ^ word >> 47;
    let (words, rest) = bytes.as_chunks();
    let mut hash = words.iter().fold(seed ^ spread(bytes.len() as u64), |hash, word| {
        spread(hash ^ spread(fold(spread(u64::from_le_bytes(*word)))))
    });
    if !rest.is_empty() {
        hash = spread(hash ^ rest.iter().rev().fold(0, |word, byte| word << 8 | u64::from(*byte)));
    }
    fold(spread(fold(hash)))
}
