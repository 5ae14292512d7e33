//! Finds where a power cut tore RocksDB's `MANIFEST`.
//!
//! RocksDB accepts a file that ends early, but not one that grew before all its sectors were
//! written. The file is a run of records, none of which crosses a multiple of 32 KB:
//!
//! ```text
//! masked CRC-32C of the last two fields (4) | length (2) | type (1) | payload      little-endian
//! ```

use crc::{CRC_32_ISCSI, Crc};

const BLOCK: usize = 32 << 10;
const HEADER_LEN: usize = 7;
const SECTOR: usize = 512;

static CRC: Crc<u32> = Crc::<u32>::new(&CRC_32_ISCSI);

fn masked_checksum(bytes: &[u8]) -> [u8; 4] {
    CRC.checksum(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

/// The offset of the first bad record, if some of it was never written. Any other fault is damage.
pub(super) fn find_tear(file: &[u8]) -> Option<usize> {
    let mut start = 0;
    loop {
        if BLOCK - start % BLOCK < HEADER_LEN {
            start = start.next_multiple_of(BLOCK);
        }
        let header: &[u8; HEADER_LEN] = file.get(start..)?.first_chunk()?;
        let end = start + HEADER_LEN + usize::from(u16::from_le_bytes([header[4], header[5]]));
        if masked_checksum(file.get(start + 6..end)?) != header[..4] {
            let is_blank = |at: usize| {
                let sector_end = (at + 1).next_multiple_of(SECTOR).min(file.len());
                file[at..sector_end].iter().all(|byte| *byte == 0)
            };
            let sectors = (start.next_multiple_of(SECTOR)..end).step_by(SECTOR);
            return sectors.chain([start]).any(is_blank).then_some(start);
        }
        start = end;
    }
}
