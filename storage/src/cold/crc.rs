//! The CRC-32C of RocksDB's blob files and its `MANIFEST`.
//!
//! RocksDB uses the processor's CRC instruction only if it was compiled for a processor that is sure
//! to have it, which no portable build is. Its fallback takes longer than all the rest of reading a
//! large value. So the build script puts [`thermocline_extend_crc`] in that function's place.

/// The form in which RocksDB stores the CRC of `bytes`.
pub(super) fn masked_checksum(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

/// # Safety
/// Unless `len` is zero, `bytes` must point to that many bytes.
#[unsafe(no_mangle)]
unsafe extern "C" fn thermocline_extend_crc(crc: u32, bytes: *const u8, len: usize) -> u32 {
    if len == 0 {
        return crc;
    }
    // SAFETY: the caller vouches for the bytes.
    crc32c::crc32c_append(crc, unsafe { std::slice::from_raw_parts(bytes, len) })
}
