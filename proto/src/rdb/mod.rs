//! Redis's RDB format, and the payloads of its `DUMP` commands.
//!
//! ```text
//! payload   body | RDB version (2, little-endian) | CRC-64 of all that (8, little-endian)
//! ```

mod libraries;
mod strings;

use crc::{CRC_64_REDIS, Crc, Table};

pub use self::libraries::{LibrariesError, dump_libraries, read_libraries};

/// That of Redis 7.4, which every later one reads.
const VERSION: u16 = 12;

/// That of Redis 8.8.
const VERSION_READ_MAX: u16 = 14;

static CHECKSUM: Crc<u64, Table<16>> = Crc::<u64, Table<16>>::new(&CRC_64_REDIS);

fn seal_payload(mut body: Vec<u8>) -> Vec<u8> {
    body.extend(VERSION.to_le_bytes());
    body.extend(CHECKSUM.checksum(&body).to_le_bytes());
    body
}

/// The body, if the version is known and the checksum is right.
fn open_payload(payload: &[u8]) -> Option<&[u8]> {
    let (checked, checksum) = payload.split_last_chunk()?;
    let (body, version) = checked.split_last_chunk()?;
    let is_known = u16::from_le_bytes(*version) <= VERSION_READ_MAX;
    (is_known && CHECKSUM.checksum(checked) == u64::from_le_bytes(*checksum)).then_some(body)
}
