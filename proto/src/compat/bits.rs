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

/// Sets `counts[value]` to the number of `bytes` that have that value. None may be 64 or more.
#[multiversion(targets("x86_64+avx2"))]
pub(super) fn count_values(bytes: &[u8], counts: &mut [u32; 64]) {
    let mut left = bytes.len() as u32;
    let greatest = bytes.iter().copied().fold(0, u8::max);
    // There are few distinct values, and a pass of comparisons for each beats one pass of increments.
    for value in bytes.iter().copied().fold(greatest, u8::min)..greatest {
        let (blocks, rest) = bytes.as_chunks::<64>();
        let mut count = rest.iter().filter(|byte| **byte == value).count() as u32;
        for stretch in blocks.chunks(u8::MAX.into()) {
            let mut lanes = [0u8; 64];
            for block in stretch {
                for (lane, byte) in lanes.iter_mut().zip(block) {
                    *lane += u8::from(*byte == value);
                }
            }
            count += lanes.iter().map(|lane| u32::from(*lane)).sum::<u32>();
        }
        counts[usize::from(value)] = count;
        left -= count;
    }
    counts[usize::from(greatest)] = left;
}
