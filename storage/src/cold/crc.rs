//! The CRC-32C of RocksDB's blob files and its `MANIFEST`.
//!
//! RocksDB uses the processor's CRC instruction only if it was compiled for a processor that is sure
//! to have it, which no portable build is. Its fallback takes longer than all the rest of reading a
//! large value. So the build script puts [`thermocline_extend_crc`] in that function's place.

use crc_fast::{CrcAlgorithm, Digest};

/// The form in which RocksDB stores the CRC of `bytes`.
pub(super) fn masked_checksum(bytes: &[u8]) -> [u8; 4] {
    crc_fast::crc32_iscsi(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

/// # Safety
/// Unless `len` is zero, `bytes` must point to that many bytes.
#[unsafe(no_mangle)]
unsafe extern "C" fn thermocline_extend_crc(crc: u32, bytes: *const u8, len: usize) -> u32 {
    if len == 0 {
        return crc;
    }
    // A finished CRC-32C is its state, inverted.
    let mut digest = Digest::new_with_init_state(CrcAlgorithm::Crc32Iscsi, u64::from(!crc));
    // SAFETY: the caller vouches for the bytes.
    digest.update(unsafe { std::slice::from_raw_parts(bytes, len) });
    digest.finalize() as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn extending_in_two_steps_gives_the_standard_check_value() {
        // SAFETY: the pointer and the length are a slice's.
        let extend =
            |crc, bytes: &[u8]| unsafe { thermocline_extend_crc(crc, bytes.as_ptr(), bytes.len()) };
        for cut in 0..=9 {
            let (first, second) = b"123456789".split_at(cut);
            assert_eq!(extend(extend(0, first), second), 0xe306_9283);
        }
    }
}
