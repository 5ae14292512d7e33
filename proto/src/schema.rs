//! The protobuf messages of `schema/`, and a borrowed form of the journal's effects.

use prost::Message;
use prost::encoding::{decode_varint, encoded_len_varint};

include!(concat!(env!("OUT_DIR"), "/thermocline.rs"));

pub mod archive {
    include!(concat!(env!("OUT_DIR"), "/thermocline.archive.rs"));
}

/// An [`Effect`] that borrows its bytes, so that journaling a write allocates nothing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EffectRef<'a> {
    Put { row: &'a [u8], value: &'a [u8] },
    Splice { row: &'a [u8], inserted: &'a [u8], offset: usize, removed: usize },
    Duplicate { row: &'a [u8], source: &'a [u8] },
    Database(Database),
    NextId(u64),
    Stream { bytes: &'a [u8], db: u32 },
    Replication(&'a Replication),
    SpilledStream(SpilledStream),
    Slots(&'a Slots),
    SlotCounts(SlotCounts),
    Time(u64),
    Bypass(Bypass),
}

impl Effect {
    /// `None` for an effect that this build does not know.
    pub fn borrowed(&self) -> Option<EffectRef<'_>> {
        Some(match self.change.as_ref()? {
            effect::Change::Put(put) => EffectRef::Put { row: &put.row, value: &put.value },
            effect::Change::Splice(splice) => EffectRef::Splice {
                row: &splice.row,
                inserted: &splice.inserted,
                offset: splice.offset as usize,
                removed: splice.removed as usize,
            },
            effect::Change::Duplicate(Duplicate { row, source }) => {
                EffectRef::Duplicate { row, source }
            }
            effect::Change::Database(database) => EffectRef::Database(*database),
            effect::Change::NextId(id) => EffectRef::NextId(*id),
            effect::Change::Stream(Stream { bytes, db }) => EffectRef::Stream { bytes, db: *db },
            effect::Change::Replication(replication) => EffectRef::Replication(replication),
            effect::Change::SpilledStream(spilled) => EffectRef::SpilledStream(*spilled),
            effect::Change::Slots(slots) => EffectRef::Slots(slots),
            effect::Change::SlotCounts(counts) => EffectRef::SlotCounts(*counts),
            effect::Change::Time(time) => EffectRef::Time(*time),
            effect::Change::Bypass(bypass) => EffectRef::Bypass(Bypass::try_from(*bypass).ok()?),
        })
    }
}

impl EffectRef<'_> {
    /// Appends the effect to an encoded [`Record`].
    #[inline]
    pub fn append_to(self, record: &mut Vec<u8>) {
        match self {
            Self::Put { row, value } => {
                begin_effect(record, 1, nested_len(row.len()) + nested_len(value.len()));
                put_bytes(record, 1, row);
                put_bytes(record, 2, value);
            }
            Self::Splice { row, inserted, offset, removed } => {
                let numbers_len = number_len(offset as u64) + number_len(removed as u64);
                let len = nested_len(row.len()) + nested_len(inserted.len()) + numbers_len;
                begin_effect(record, 2, len);
                put_bytes(record, 1, row);
                put_bytes(record, 2, inserted);
                put_field(record, 3, VARINT, offset as u64);
                put_field(record, 4, VARINT, removed as u64);
            }
            Self::Duplicate { row, source } => {
                begin_effect(record, 10, nested_len(row.len()) + nested_len(source.len()));
                put_bytes(record, 1, row);
                put_bytes(record, 2, source);
            }
            Self::Database(database) => {
                begin_effect(record, 3, database.encoded_len());
                database.encode_raw(record);
            }
            Self::NextId(id) => {
                put_field(record, 1, DELIMITED, number_len(id) as u64);
                put_field(record, 4, VARINT, id);
            }
            Self::Stream { bytes, db } => {
                begin_effect(record, 5, nested_len(bytes.len()) + number_len(db.into()));
                put_bytes(record, 1, bytes);
                put_field(record, 2, VARINT, db.into());
            }
            Self::Replication(replication) => {
                begin_effect(record, 6, replication.encoded_len());
                replication.encode_raw(record);
            }
            Self::SpilledStream(spilled) => {
                begin_effect(record, 7, spilled.encoded_len());
                spilled.encode_raw(record);
            }
            Self::Slots(slots) => {
                begin_effect(record, 8, slots.encoded_len());
                slots.encode_raw(record);
            }
            Self::SlotCounts(counts) => {
                begin_effect(record, 9, counts.encoded_len());
                counts.encode_raw(record);
            }
            Self::Time(time) => {
                record.extend_from_slice(&[EFFECT_TAG, 1 + size_of::<u64>() as u8, TIME_TAG]);
                record.extend_from_slice(&time.to_le_bytes());
            }
            Self::Bypass(bypass) => {
                record.extend_from_slice(&[EFFECT_TAG, 2, BYPASS_TAG, bypass as u8]);
            }
        }
    }
}

/// The effects of an encoded [`Record`] up to an [`EffectRef::Time`]: whole transactions.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Timed<'a> {
    pub effects: &'a [u8],
    pub time: u64,
    pub bypass: Option<Bypass>,
}

impl<'a> Timed<'a> {
    /// Takes effects off the front of `record` without decoding them. It takes none and returns
    /// `None` if `record` ends, even within an effect, before there is a time.
    pub fn split_off(record: &mut &'a [u8]) -> Option<Self> {
        let mut rest = *record;
        let mut bypass = None;
        loop {
            rest = rest.strip_prefix(&[EFFECT_TAG])?;
            let len = decode_varint(&mut rest).ok()?;
            match rest.split_off(..len as usize)? {
                [TIME_TAG, time @ ..] => {
                    let time = u64::from_le_bytes(time.try_into().ok()?);
                    let effects = record.split_off(..record.len() - rest.len())?;
                    return Some(Self { effects, time, bypass });
                }
                [BYPASS_TAG, kind] => bypass = Bypass::try_from(i32::from(*kind)).ok(),
                _ => {}
            }
        }
    }
}

const EFFECT_TAG: u8 = 1 << 3 | DELIMITED;
const TIME_TAG: u8 = 14 << 3 | FIXED_64;
const BYPASS_TAG: u8 = 15 << 3 | VARINT;

const VARINT: u8 = 0;
const FIXED_64: u8 = 1;
const DELIMITED: u8 = 2;

fn number_len(number: u64) -> usize {
    1 + encoded_len_varint(number)
}

fn nested_len(len: usize) -> usize {
    number_len(len as u64) + len
}

#[inline(always)]
fn begin_effect(record: &mut Vec<u8>, change_field: u8, change_len: usize) {
    put_field(record, 1, DELIMITED, nested_len(change_len) as u64);
    put_field(record, change_field, DELIMITED, change_len as u64);
}

#[inline(always)]
fn put_bytes(record: &mut Vec<u8>, field: u8, bytes: &[u8]) {
    put_field(record, field, DELIMITED, bytes.len() as u64);
    record.extend_from_slice(bytes);
}

#[inline(always)]
fn put_field(record: &mut Vec<u8>, field: u8, wire_type: u8, number: u64) {
    let tag = field << 3 | wire_type;
    if number < 0x80 {
        record.extend_from_slice(&[tag, number as u8]);
    } else if number < 0x4000 {
        record.extend_from_slice(&[tag, number as u8 | 0x80, (number >> 7) as u8]);
    } else {
        record.push(tag);
        prost::encoding::encode_varint(number, record);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn borrowed_effects_decode_by_the_schema() {
        let long = [7; 20_000];
        let effects = [
            EffectRef::Put { row: b"row", value: b"" },
            EffectRef::Put { row: &long[..127], value: &long },
            EffectRef::Splice { row: b"row", inserted: b"", offset: 0, removed: 128 },
            EffectRef::Splice { row: b"row", inserted: &long, offset: 1 << 29, removed: 0 },
            EffectRef::Duplicate { row: b"row", source: &long },
            EffectRef::Database(Database::default()),
            EffectRef::Database(Database { number: 3, keyspace: 9, keys: 999, expiring_keys: 1 }),
            EffectRef::NextId(1 << 40),
            EffectRef::Slots(&Slots { keys: vec![0, 300], ..Slots::default() }),
            EffectRef::SlotCounts(SlotCounts { slot: 16383, keys: 2, expiring_keys: 1 }),
            EffectRef::SpilledStream(SpilledStream { id: 70_000, len: 1 << 33 }),
            EffectRef::Stream { bytes: &long, db: 200 },
            EffectRef::Replication(&Replication { history: Some(History::default()) }),
            EffectRef::Bypass(Bypass::Recovery),
            EffectRef::Bypass(Bypass::StagedLoad),
            EffectRef::Time(1 << 50),
        ];
        let mut bytes = Vec::new();
        effects.iter().for_each(|effect| effect.append_to(&mut bytes));
        let record = Record::decode(&bytes[..]).unwrap();
        let decoded: Vec<_> = record.effects.iter().filter_map(Effect::borrowed).collect();
        assert_eq!(decoded, effects);

        let timed = Timed { effects: &bytes, time: 1 << 50, bypass: Some(Bypass::StagedLoad) };
        let more = [&bytes[..], &bytes[..bytes.len() - 1]].concat();
        let mut rest = &more[..];
        assert_eq!(Timed::split_off(&mut rest), Some(timed));
        assert_eq!((Timed::split_off(&mut rest), rest.len()), (None, bytes.len() - 1));
    }
}
