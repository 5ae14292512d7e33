//! *Shipments* carry packed keys from one store to another in the form in which they are stored.
//!
//! Most of the cost of a small key's move would be to decompress its row and compress it again. A packed
//! row depends on nothing in its store but its dictionary, so that is sent too, before its first row.
//!
//! ```text
//! shipment  the format's version | may hold deadlines (1) | record ...
//! record    0 (1) | name | stored row;  or  1 (1) | the dictionary's number (1) | the dictionary
//! ```
//!
//! A version, a name, a row and a dictionary each follow their length, a varint.

use std::ops::ControlFlow;

use prost::encoding::{decode_varint, encode_varint};

use crate::base::directory::FORMAT_VERSION;
use crate::base::error::Failure;
use crate::base::header::Header;
use crate::base::row::{RowKey, Table, Value};
use crate::base::units::KB;
use crate::cold::{ColdSnapshot, ColdTier};
use crate::compression::{DICTIONARIES_MAX, Dictionaries, dictionary_of, renumber};

const SHIPMENT_BYTES: usize = 256 * KB;

const KEY: u8 = 0;
const DICTIONARY: u8 = 1;

/// The search for a deadline gives up after this many deleted ones.
const SKIPPED_MAX: u64 = 100_000;

fn put_field(bytes: &mut Vec<u8>, field: &[u8]) {
    encode_varint(field.len() as u64, bytes);
    bytes.extend_from_slice(field);
}

fn take_field<'a>(bytes: &mut &'a [u8]) -> Result<&'a [u8], Failure> {
    let len = decode_varint(bytes).map_err(|_| damaged())?;
    bytes.split_off(..len as usize).ok_or_else(damaged)
}

fn take_byte(bytes: &mut &[u8]) -> Result<u8, Failure> {
    bytes.split_off_first().copied().ok_or_else(damaged)
}

fn damaged() -> Failure {
    Failure::new("a shipment of keys is damaged")
}

pub(super) struct Packer<'a> {
    cold: &'a ColdTier,
    rows: &'a ColdSnapshot,
    may_hold_deadlines: bool,
    has_sent: [bool; DICTIONARIES_MAX],
    /// The latest shipment, the number of its keys, and the rows among those that are not packed.
    pub bytes: Vec<u8>,
    pub keys: u64,
    pub left_out: Vec<(RowKey, Value)>,
}

impl<'a> Packer<'a> {
    pub fn new(cold: &'a ColdTier, rows: &'a ColdSnapshot) -> Self {
        let (index, mut reads) = (Table::Expiry.prefix(), rows.new_reads());
        reads.set_max_skippable_internal_keys(SKIPPED_MAX);
        let search = cold.scan_with(reads, &index, &index, |_, _| ControlFlow::Break(()));
        Self {
            cold,
            rows,
            may_hold_deadlines: !search.is_ok_and(|end| end.is_continue()),
            has_sent: [false; DICTIONARIES_MAX],
            bytes: Vec::new(),
            keys: 0,
            left_out: Vec::new(),
        }
    }

    /// Makes a shipment of the keys from `from` on. Returns the next one's start, unless it has reached `end`.
    pub fn pack(&mut self, from: &RowKey, end: &RowKey) -> Result<Option<RowKey>, Failure> {
        self.bytes.clear();
        put_field(&mut self.bytes, FORMAT_VERSION.as_bytes());
        self.bytes.push(self.may_hold_deadlines.into());
        self.keys = 0;
        let (reads, mut scanned) = (self.rows.new_reads(), 0);
        let stop = self.cold.scan_stored(reads, from, end.disk_key().into(), |key, stored| {
            if scanned >= SHIPMENT_BYTES {
                return Ok(ControlFlow::Break(key));
            }
            scanned += key.len() + stored.len();
            self.add(key, stored).map(ControlFlow::Continue)
        })?;
        Ok(stop.break_value())
    }

    fn add(&mut self, key: RowKey, stored: &[u8]) -> Result<(), Failure> {
        match dictionary_of(stored) {
            None if Header::read(stored).0.id.is_some() => {
                self.left_out.push((key, stored.into()));
                return Ok(());
            }
            Some(number) if !std::mem::replace(&mut self.has_sent[usize::from(number)], true) => {
                let dictionary = self.cold.dictionaries().bytes_of(number);
                self.bytes.extend([DICTIONARY, number]);
                put_field(
                    &mut self.bytes,
                    dictionary.ok_or_else(|| Failure::new("a dictionary is missing"))?,
                );
            }
            _ => {}
        }
        self.bytes.push(KEY);
        put_field(&mut self.bytes, key.key_name());
        put_field(&mut self.bytes, stored);
        self.keys += 1;
        Ok(())
    }
}

/// Takes the shipments of one store.
pub(super) struct Unpacker {
    /// For each of the sender's dictionaries, its number in the receiving store, if that has taken it.
    adopted: [Option<u8>; DICTIONARIES_MAX],
    /// The others, and their numbers there. Their rows are decompressed.
    refused: Box<Dictionaries>,
    refused_numbers: [Option<u8>; DICTIONARIES_MAX],
    /// A compressed row may have a deadline, which only decompressing it would show.
    pub may_hide_deadlines: bool,
}

impl Default for Unpacker {
    fn default() -> Self {
        let none = [None; DICTIONARIES_MAX];
        Self {
            adopted: none,
            refused: Box::default(),
            refused_numbers: none,
            may_hide_deadlines: false,
        }
    }
}

impl Unpacker {
    /// Visits each key's name, with its row as `cold` can store it.
    pub fn unpack<E: From<Failure>>(
        &mut self,
        cold: &ColdTier,
        mut bytes: &[u8],
        mut visit: impl FnMut(&[u8], &[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        if take_field(&mut bytes)? != FORMAT_VERSION.as_bytes() {
            return Err(Failure::new("the keys come in another version's format").into());
        }
        self.may_hide_deadlines |= take_byte(&mut bytes)? != 0;
        let mut row = Vec::new();
        while !bytes.is_empty() {
            if take_byte(&mut bytes)? == DICTIONARY {
                let number = take_byte(&mut bytes)?;
                self.take_dictionary(cold, number, take_field(&mut bytes)?)?;
                continue;
            }
            let name = take_field(&mut bytes)?;
            row.clear();
            row.extend_from_slice(take_field(&mut bytes)?);
            self.convert(&mut row)?;
            visit(name, &row)?;
        }
        Ok(())
    }

    fn take_dictionary(
        &mut self,
        cold: &ColdTier,
        number: u8,
        bytes: &[u8],
    ) -> Result<(), Failure> {
        let adopted = self.adopted.get_mut(usize::from(number)).ok_or_else(damaged)?;
        *adopted = cold.adopt_dictionary(bytes)?;
        if adopted.is_none() {
            let own = self.refused.next_number().ok_or_else(damaged)?;
            self.refused.add(own, bytes);
            self.refused_numbers[usize::from(number)] = Some(own);
        }
        Ok(())
    }

    fn convert(&self, row: &mut Vec<u8>) -> Result<(), Failure> {
        if let Some(number) = dictionary_of(row).map(usize::from) {
            if let Some(own) = self.adopted[number] {
                renumber(row, own);
                return Ok(());
            }
            renumber(row, self.refused_numbers[number].ok_or_else(damaged)?);
            *row = self.refused.plain(Table::Keys, row)?.to_vec();
        }
        Header::parse(row).filter(|(header, _)| header.id.is_none()).map(drop).ok_or_else(damaged)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::error::Stop;
    use crate::compression::tests::document;
    use crate::engine::keyspace;
    use crate::engine::txn::snapshot::{Cargo, Snapshot};
    use crate::engine::txn::staging::Staging;
    use crate::testing::TestStore;
    use crate::types::StringValue;

    const KEYS: u64 = 8000;

    #[test]
    fn keys_arrive_with_their_deadlines_whether_or_not_their_dictionary_is_adopted() {
        for (has_deadlines, own_dictionaries) in [(false, 0), (true, 1), (true, 64)] {
            let (source, target) = (TestStore::with(|_| {}), TestStore::with(|_| {}));
            let deadline =
                |number: u64| (has_deadlines && number.is_multiple_of(4)).then_some(1 << 45);
            for number in 0..KEYS {
                source.write(|txn| {
                    let entry = txn.open(&number.to_be_bytes())?;
                    StringValue::set(txn, entry, &document(number), deadline(number)).map(drop)
                });
            }
            for number in 0..own_dictionaries {
                target.cold.adopt_dictionary(&document(number)).unwrap();
            }
            let ((snapshot, ()), mut staging) =
                (Snapshot::take(&source, |_| ()).unwrap(), Staging::new(&target));
            let shipped = snapshot.ship(|_, cargo| match cargo {
                Cargo::Shipment { bytes, .. } => {
                    assert!(Staging::new(&target).add_shipment(&bytes[..bytes.len() - 1]).is_err());
                    staging.add_shipment(bytes)
                }
                Cargo::Key(_) => panic!("every key is packed"),
            });
            shipped.unwrap();
            let sent = source
                .cold
                .dictionaries()
                .bytes_of(source.cold.dictionaries().latest_number().unwrap());
            let has_it = (0..128).any(|number| target.cold.dictionaries().bytes_of(number) == sent);
            assert_eq!(has_it, own_dictionaries < 64);
            drop(staging.finish().unwrap().commit(&target, |_| Ok::<_, Stop>(())).unwrap());

            let target = target.reopen();
            for number in 0..KEYS {
                target.write(|txn| {
                    let entry = txn.open(&number.to_be_bytes())?;
                    assert_eq!(entry.deadline(), deadline(number));
                    assert_eq!(*StringValue::of(entry)?.bytes(txn)?, *document(number));
                    Ok::<_, Stop>(())
                });
            }
            let (index, expiring) = (Table::Expiry.prefix(), u64::from(has_deadlines) * KEYS / 4);
            let counts = target.write_locked(|txn| Ok::<_, Stop>(keyspace::key_counts(txn, 0)));
            assert_eq!((counts.keys, counts.expiring_keys), (KEYS, expiring));
            assert_eq!(target.cold.rows(&index, &index, 9999).unwrap().len() as u64, expiring);
        }
    }
}
