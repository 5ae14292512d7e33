//! Redis Cluster's mapping of keys to slots.

use crc::{CRC_16_XMODEM, Crc, Table};
use memchr::memchr;

pub use super::slot_set::{InvalidSlots, SlotSet};

pub const SLOT_COUNT: u16 = 16384;

static CRC: Crc<u16, Table<16>> = Crc::<u16, Table<16>>::new(&CRC_16_XMODEM);

/// The slot of a key. If the key's first `{...}` is not empty, only its content counts.
#[inline]
pub fn key_slot(key: &[u8]) -> u16 {
    // Whole blocks go many times faster than single bytes, and leading zeros leave this CRC alone.
    let hashed = hash_tag(key).unwrap_or(key);
    let (head, blocks) = hashed.split_at(hashed.len() % 16);
    let mut first = [0; 16];
    first[16 - head.len()..].copy_from_slice(head);
    let mut digest = CRC.digest();
    digest.update(&first);
    if !blocks.is_empty() {
        digest.update(blocks);
    }
    digest.finalize() % SLOT_COUNT
}

pub fn hash_tag(key: &[u8]) -> Option<&[u8]> {
    let rest = &key[memchr(b'{', key)? + 1..];
    Some(&rest[..memchr(b'}', rest)?]).filter(|tag| !tag.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gives_the_slots_of_redis_cluster() {
        for (key, slot) in [
            ("", 0),
            ("123456789", 0x31c3),
            ("foo", 12182),
            ("bar", 5061),
            ("foo{bar}{zap}", 5061),
            ("}{bar}", 5061),
            ("foo{}{bar}", 8363),
            ("foo{{bar}}zap", 4015),
            ("{bar", 4015),
        ] {
            assert_eq!(key_slot(key.as_bytes()), slot, "{key}");
        }
    }
}
