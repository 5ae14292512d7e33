//! Finds where a power cut tore RocksDB's `MANIFEST`, and adds to a copy of it.
//!
//! RocksDB accepts a file that ends early, but not one that grew before all its sectors were
//! written. The file is a run of records, none of which crosses a multiple of 32 KB:
//!
//! ```text
//! masked CRC-32C of the last two fields (4) | length (2) | type (1) | payload      little-endian
//! ```

use std::io::{self, Read};
use std::ops::Range;

use super::crc::masked_checksum;

const BLOCK: usize = 32 << 10;
const HEADER_LEN: usize = 7;
const SECTOR: usize = 512;

/// The offset of the first bad record, if it has a sector that was never written. A record that is
/// bad in any other way is damaged rather than torn, and gives `None`.
pub(super) fn find_tear(mut file: impl Read) -> io::Result<Option<u64>> {
    let mut block = Vec::with_capacity(BLOCK);
    let mut block_start = 0;
    while file.by_ref().take(BLOCK as u64).read_to_end(&mut block)? > 0 {
        if let Some(record) = first_bad_record(&block) {
            let is_torn = record.end <= block.len() && has_blank_sector(&block, record.clone());
            return Ok(is_torn.then_some(block_start + record.start as u64));
        }
        block_start += BLOCK as u64;
        block.clear();
    }
    Ok(None)
}

/// The bytes that add a short `payload` to a file of `len` bytes.
pub(super) fn record_at(len: u64, payload: &[u8]) -> Vec<u8> {
    const WHOLE: u8 = 1;
    let left = BLOCK - len as usize % BLOCK;
    let padding = vec![0; if left < HEADER_LEN + payload.len() { left } else { 0 }];
    let covered = [&[WHOLE], payload].concat();
    let payload_len = (payload.len() as u16).to_le_bytes();
    [&padding[..], &masked_checksum(&covered), &payload_len, &covered].concat()
}

/// The range of the first bad record, as its header gives it. It may reach beyond the block.
fn first_bad_record(block: &[u8]) -> Option<Range<usize>> {
    let mut start = 0;
    while let Some(header) = block[start..].first_chunk::<HEADER_LEN>() {
        let end = start + HEADER_LEN + usize::from(u16::from_le_bytes([header[4], header[5]]));
        if block.get(start + 6..end).is_none_or(|covered| masked_checksum(covered) != header[..4]) {
            return Some(start..end);
        }
        start = end;
    }
    None
}

fn has_blank_sector(block: &[u8], record: Range<usize>) -> bool {
    let is_blank = |at: usize| {
        let sector_end = (at + 1).next_multiple_of(SECTOR).min(block.len());
        block[at..sector_end].iter().all(|byte| *byte == 0)
    };
    let sectors = (record.start.next_multiple_of(SECTOR)..record.end).step_by(SECTOR);
    sectors.chain([record.start]).any(is_blank)
}
