//! How a row's key is stored in RocksDB, which must never see a long one: it keeps whole keys in
//! memory, in its indexes and as the bounds of its files.
//!
//! A long key is *abbreviated*. A digest goes in after its head, the result is cut to a fixed
//! length, and what was cut off is stored before the row's value.
//!
//! ```text
//! key    head (16) | XXH3 of the whole key (8) | its SHA-256 (24) | the next 209 bytes
//! value  length of the rest of the key (4) | that rest | the row's value
//! ```
//!
//! The head holds every id, position and deadline by which rows are scanned. SHA-256 keeps a client
//! from choosing two names that share a row. XXH3 settles nearly every comparison much faster.

use std::borrow::Cow;
use std::cmp::Ordering;

use ring::digest::{SHA256, digest};
use xxhash_rust::xxh3::xxh3_64;

/// The longest key that is stored as it is.
const PLAIN_LEN_MAX: usize = 256;

/// No plain key has this length, so it identifies the abbreviated ones.
pub(crate) const ABBREVIATED_LEN: usize = PLAIN_LEN_MAX + 1;

const HEAD_LEN: usize = 16;
const CHECKSUM_LEN: usize = 8;
const DIGEST_LEN: usize = 32;

/// The bytes of a long key that its abbreviation keeps.
const KEPT_LEN: usize = ABBREVIATED_LEN - DIGEST_LEN;

/// Whether a key needs abbreviating, or a stored key is abbreviated.
#[inline]
pub(crate) fn is_long(key: &[u8]) -> bool {
    key.len() > PLAIN_LEN_MAX
}

#[inline]
pub(crate) fn stored(key: &[u8]) -> Cow<'_, [u8]> {
    if is_long(key) { abbreviate(key).into() } else { key.into() }
}

#[cold]
fn abbreviate(key: &[u8]) -> Vec<u8> {
    let sha = digest(&SHA256, key);
    let sha = &sha.as_ref()[..DIGEST_LEN - CHECKSUM_LEN];
    [&leading_bytes(key), sha, &key[HEAD_LEN..KEPT_LEN]].concat()
}

/// The start of the stored key. A short one is padded with zeros, which keeps its order.
fn leading_bytes(key: &[u8]) -> [u8; HEAD_LEN + CHECKSUM_LEN] {
    let mut bytes = [0; HEAD_LEN + CHECKSUM_LEN];
    let len = key.len().min(bytes.len());
    bytes[..len].copy_from_slice(&key[..len]);
    if is_long(key) {
        bytes[HEAD_LEN..].copy_from_slice(&xxh3_64(key).to_be_bytes());
    }
    bytes
}

/// The end of `key` that [`stored`] leaves out.
#[inline]
pub(crate) fn rest(key: &[u8]) -> &[u8] {
    if is_long(key) { &key[KEPT_LEN..] } else { &[] }
}

/// The parts of the key that is stored as `stored`, given its [`rest`].
#[inline]
pub(crate) fn parts<'a>(stored: &'a [u8], rest: &'a [u8]) -> [&'a [u8]; 3] {
    if is_long(stored) {
        [&stored[..HEAD_LEN], &stored[HEAD_LEN + DIGEST_LEN..], rest]
    } else {
        [stored, &[], &[]]
    }
}

/// What is stored as the value of the row with `key`.
#[inline]
pub(crate) fn join_value<'a>(key: &[u8], value: &'a [u8]) -> Cow<'a, [u8]> {
    if !is_long(key) {
        return value.into();
    }
    let rest = rest(key);
    [&(rest.len() as u32).to_be_bytes(), rest, value].concat().into()
}

/// Undoes [`join_value`], given the key in either form: returns its [`rest`], and the row's value.
/// Returns `None` if the value is too short for that.
#[inline]
pub(crate) fn split_value<'a>(key: &[u8], value: &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
    if !is_long(key) {
        return Some((&[], value));
    }
    let (len, value) = value.split_first_chunk()?;
    value.split_at_checked(u32::from_be_bytes(*len) as usize)
}

/// Compares two keys as their stored forms compare, with as little hashing as that takes.
#[cold]
pub(crate) fn compare(a: &[u8], b: &[u8]) -> Ordering {
    if a == b {
        return Ordering::Equal;
    }
    a[..a.len().min(HEAD_LEN)]
        .cmp(&b[..b.len().min(HEAD_LEN)])
        .then_with(|| leading_bytes(a).cmp(&leading_bytes(b)))
        .then_with(|| stored(a).cmp(&stored(b)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_of_any_length_come_back_whole_and_compare_as_they_are_stored() {
        let mut rng = fastrand::Rng::with_seed(1);
        let lengths = [0, 15, 16, 17, 24, 25, 255, 256, 257, 258, 3000];
        let mut keys = Vec::new();
        for len in lengths.repeat(12) {
            let mut key = vec![0; len];
            if let Some(byte) = key.get_mut(rng.usize(..=len)) {
                *byte = rng.u8(..);
            }
            keys.push(key);
        }
        for key in &keys {
            let (stored_key, stored_value) = (stored(key), join_value(key, b"value"));
            assert_eq!(stored_key.len(), key.len().min(ABBREVIATED_LEN));
            let (rest, value) = split_value(&stored_key, &stored_value).unwrap();
            assert_eq!((&parts(&stored_key, rest).concat(), value), (key, &b"value"[..]));
            for other in &keys {
                assert_eq!(compare(key, other), stored_key.cmp(&stored(other)));
            }
        }
    }
}
