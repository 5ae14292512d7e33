//! The digests of Redis's `DEBUG DIGEST`, which depend on no encoding and no order of storage.
//!
//! They cover whether a key or a field has a deadline, but not when that is, and a stream's entries
//! but not its groups.

use std::fmt::{self, Display};

use sha1::{Digest as _, Sha1};

/// A digest, which displays in hexadecimal. The digest of no data is zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Digest([u8; 20]);

impl Digest {
    pub(super) fn of_pair(first: &[u8], second: &[u8]) -> Self {
        let mut pair = Self::default();
        pair.append(first);
        pair.append(second);
        pair
    }

    /// Mixes in bytes, such that the order of the calls does not matter.
    pub(super) fn include(&mut self, bytes: &[u8]) {
        self.include_hashed(Sha1::new_with_prefix(bytes));
    }

    pub(super) fn include_digest(&mut self, other: Self) {
        self.include(&other.0);
    }

    fn include_hashed(&mut self, hasher: Sha1) {
        for (own, other) in self.0.iter_mut().zip(hasher.finalize()) {
            *own ^= other;
        }
    }

    /// Mixes in bytes, such that the order of the calls matters.
    pub(super) fn append(&mut self, bytes: &[u8]) {
        self.append_hashed(Sha1::new_with_prefix(bytes));
    }

    pub(super) fn append_hashed(&mut self, hasher: Sha1) {
        self.include_hashed(hasher);
        self.0 = Sha1::digest(self.0).into();
    }
}

impl Display for Digest {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(out, "{byte:02x}"))
    }
}
