//! The digests of Redis's `DEBUG DIGEST`, which depend on no encoding and no order of storage.
//!
//! They cover whether a key or a field has a deadline, but not when that is, and a stream's entries
//! but not its groups.

use std::fmt::{self, Display};

use sha1::{Digest as _, Sha1};
use thermocline_proto::number::format_f64_short;

use crate::entry::{Entry, Kind};
use crate::error::{Result, Stop};
use crate::options::KB;
use crate::row::RowKey;
use crate::session::Intent;
use crate::tree::Direction;
use crate::txn::Txn;
use crate::types::stream::Stream;
use crate::types::{Hash, List, Set, SortedSet, Text};

/// Displays in hexadecimal. That of nothing is zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Digest([u8; 20]);

impl Digest {
    fn of_pair(first: &[u8], second: &[u8]) -> Self {
        let mut pair = Self::default();
        pair.append(first);
        pair.append(second);
        pair
    }

    /// Takes in bytes whose order among others does not matter.
    fn include(&mut self, bytes: &[u8]) {
        self.include_hashed(Sha1::new_with_prefix(bytes));
    }

    fn include_hashed(&mut self, hasher: Sha1) {
        self.0.iter_mut().zip(hasher.finalize()).for_each(|(own, other)| *own ^= other);
    }

    /// Takes in bytes whose order matters.
    fn append(&mut self, bytes: &[u8]) {
        self.append_hashed(Sha1::new_with_prefix(bytes));
    }

    fn append_hashed(&mut self, hasher: Sha1) {
        self.include_hashed(hasher);
        self.0 = Sha1::digest(self.0).into();
    }
}

impl Display for Digest {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(out, "{byte:02x}"))
    }
}

impl Txn<'_> {
    /// Of every key that has not expired. The transaction runs alone from here on.
    pub fn digest(&mut self) -> Result<Digest> {
        let mut all = Digest::default();
        self.run_alone();
        self.set_no_touch(true);
        for db in 0..self.database_count() {
            if self.key_counts(db).keys == 0 {
                continue;
            }
            let (prefix, mut is_first) = (RowKey::keyspace(self.keyspace(db)), true);
            self.scan_all(&prefix, |txn, row, value| {
                txn.admit(&row, Intent::Read)?;
                let entry = txn.entry_of(db, row, Some(value), false)?;
                if entry.exists() {
                    if std::mem::take(&mut is_first) {
                        all.append(&db.to_be_bytes());
                    }
                    let mut key = Digest::default();
                    key.append(entry.name());
                    all.include(&entry.extend_digest(txn, key)?.0);
                }
                Ok::<_, Stop>(())
            })?;
        }
        Ok(all)
    }
}

/// Redis's number for a type.
fn type_number(kind: Kind) -> u32 {
    match kind {
        Kind::String => 0,
        Kind::List => 1,
        Kind::Set => 2,
        Kind::SortedSet => 3,
        Kind::Hash => 4,
        Kind::Stream => 6,
    }
}

impl Entry {
    pub fn digest(&self, txn: &mut Txn<'_>) -> Result<Digest> {
        self.extend_digest(txn, Digest::default())
    }

    fn extend_digest(&self, txn: &mut Txn<'_>, mut digest: Digest) -> Result<Digest> {
        let (Some(kind), entry) = (self.kind(), self.clone()) else { return Ok(digest) };
        digest.append(&type_number(kind).to_be_bytes());
        match kind {
            Kind::String => {
                let mut hasher = Sha1::new();
                Text::of(entry)?.each_piece(txn, |piece| {
                    hasher.update(piece);
                    Ok::<_, Stop>(())
                })?;
                digest.append_hashed(hasher);
            }
            Kind::List => {
                let list = List::of(entry)?;
                let mut elements = list.elements(0..list.len(), Direction::Forward);
                while let Some(element) = elements.next(txn)? {
                    txn.spend(1 + (element.len() / KB) as u64)?;
                    digest.append(element);
                }
            }
            Kind::Set => {
                let set = Set::of(entry)?;
                let mut members = set.members(0..set.len());
                while let Some(member) = members.next(txn)? {
                    txn.spend(1 + (member.len() / KB) as u64)?;
                    digest.include(member);
                }
            }
            Kind::SortedSet => {
                let set = SortedSet::of(entry)?;
                let mut members = set.members(0..set.len(), Direction::Forward);
                while let Some((member, score)) = members.next(txn)? {
                    txn.spend(1 + (member.len() / KB) as u64)?;
                    digest.include(&Digest::of_pair(member, &format_f64_short(score)).0);
                }
            }
            Kind::Hash => {
                let hash = Hash::of(entry)?;
                txn.spend(hash.len())?;
                hash.each_with_deadline(txn, hash.all(), |field, value, deadline| {
                    let mut pair = Digest::of_pair(field, value);
                    deadline.inspect(|_| pair.include(b"!!hexpire!!"));
                    digest.include(&pair.0);
                    Ok::<_, Stop>(())
                })?;
            }
            Kind::Stream => {
                let stream = Stream::of(entry)?;
                txn.spend(stream.summary().len)?;
                stream.each_entry(txn, 0..stream.summary().len, Direction::Forward, |entry| {
                    digest.append(format!("{}.{}", entry.id().ms, entry.id().seq).as_bytes());
                    entry.texts().for_each(|text| digest.append(text));
                    Ok::<_, Stop>(())
                })?;
            }
        }
        self.deadline().inspect(|_| digest.include(b"!!expire!!"));
        Ok(digest)
    }
}
