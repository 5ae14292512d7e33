//! Loops over many bytes, each compiled for several sets of vector instructions. The best one that the
//! processor has is chosen at run time.

use multiversion::multiversion;

#[multiversion(targets("x86_64+avx512f+avx512vpopcntdq+popcnt", "x86_64+avx2+popcnt"))]
pub fn count_ones(bytes: &[u8]) -> u64 {
    let (words, rest) = bytes.as_chunks();
    let mut count = 0;
    for word in words {
        count += u64::from(u64::from_ne_bytes(*word).count_ones());
    }
    count + rest.iter().map(|byte| u64::from(byte.count_ones())).sum::<u64>()
}

/// Raises each of `registers` to the number at its place in `packed`, which has six bits for each, the
/// lowest first.
#[multiversion(targets("x86_64+avx2"))]
pub(super) fn raise_to_packed(registers: &mut [u8], packed: &[u8]) {
    for (four, &[a, b, c]) in registers.as_chunks_mut::<4>().0.iter_mut().zip(packed.as_chunks().0)
    {
        let values = [a, a >> 6 | b << 2, b >> 4 | c << 4, c >> 2];
        for (register, value) in four.iter_mut().zip(values) {
            *register = (value & 0x3f).max(*register);
        }
    }
}

/// The inverse of [`raise_to_packed`].
#[multiversion(targets("x86_64+avx2"))]
pub(super) fn pack(registers: &[u8], packed: &mut [u8]) {
    for (three, &[a, b, c, d]) in packed.as_chunks_mut().0.iter_mut().zip(registers.as_chunks().0) {
        *three = [a | b << 6, b >> 2 | c << 4, c >> 4 | d << 2];
    }
}
