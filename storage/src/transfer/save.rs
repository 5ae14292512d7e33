//! A key as an RDB's value. Fields that have expired are left out.

use std::io::Write;

use thermocline_proto::rdb::{ValueWriter, Version};

use super::Transfer;
use crate::entry::{Entry, Kind};
use crate::error::Result;
use crate::tree::Direction;
use crate::txn::Txn;
use crate::types::stream::Stream;
use crate::types::{Hash, List, Set, SortedSet, Text};

impl Entry {
    /// The oldest version that holds all of the value. Only a stream, or a hash with an
    /// [`Entry::element_deadline`], takes a read or can need more than [`Version::OLDEST`].
    pub fn rdb_version(&self, txn: &mut Txn<'_>) -> Result<Version> {
        match self.kind() {
            Some(Kind::Stream) => Stream::of(self.clone())?.rdb_version(txn),
            Some(Kind::Hash) if self.element_deadline().is_some() => {
                let earliest = Hash::of(self.clone())?.earliest_deadline(txn)?;
                Ok(earliest.map_or(Version::OLDEST, |_| Version::Redis74))
            }
            _ => Ok(Version::OLDEST),
        }
    }

    /// Writes nothing if the key is absent.
    pub fn save(&self, txn: &mut Txn<'_>, out: ValueWriter<'_, impl Write>) -> Transfer {
        match self.kind() {
            None => {}
            Some(Kind::String) => {
                let text = Text::of(self.clone())?;
                let mut out = out.text(text.len())?;
                text.each_piece(txn, |piece| -> Transfer { Ok(out.push(piece)?) })?;
            }
            Some(Kind::List) => {
                let list = List::of(self.clone())?;
                let mut out = out.list(list.len())?;
                let mut elements = list.elements(0..list.len(), Direction::Forward);
                while let Some(element) = elements.next(txn)? {
                    out.push(element)?;
                }
            }
            Some(Kind::Set) => {
                let set = Set::of(self.clone())?;
                let (mut out, mut members) = (out.set(set.len())?, set.members(0..set.len()));
                while let Some(member) = members.next(txn)? {
                    out.push(member)?;
                }
            }
            Some(Kind::SortedSet) => {
                let set = SortedSet::of(self.clone())?;
                let mut out = out.sorted_set(set.len())?;
                let mut members = set.members(0..set.len(), Direction::Backward);
                while let Some((member, score)) = members.next(txn)? {
                    out.push_scored(member, score)?;
                }
            }
            Some(Kind::Hash) => {
                let hash = Hash::of(self.clone())?;
                let mut out = out.hash(hash.len(), hash.earliest_deadline(txn)?)?;
                hash.each_with_deadline(txn, hash.all(), |field, value, deadline| -> Transfer {
                    Ok(out.push(field, value, deadline)?)
                })?;
            }
            Some(Kind::Stream) => Stream::of(self.clone())?.write_rdb(txn, out)?,
        }
        Ok(())
    }
}
