//! Integers of any width and at any offset in a string.

use std::ops::Range;

use thermocline_proto::number::parse_i64;
use thermocline_proto::request::Request;
use thermocline_storage::types::StringValue;

use super::bitmap::bit_offset;
use crate::commands::prelude::*;

const SYNTAX: &str = "key [GET encoding offset | SET encoding offset value | \
    INCRBY encoding offset increment | OVERFLOW <WRAP | SAT | FAIL> ...]";
const COST: &str = "O(fields), read together";

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::write("bitfield", -2, bitfield).emits_only_by_handler().grows().keys(&[Keys::varying(access_of_bitfield)])
        .doc(SYNTAX, "Reads, sets and adds to integers within a string.", COST),
    Command::read("bitfield_ro", -2, bitfield_ro).fast()
        .doc("key [GET encoding offset ...]", "Reads integers within a string.", COST),
];

#[derive(Clone, Copy)]
enum Overflow {
    Wrap,
    Saturate,
    Fail,
}

#[derive(Clone, Copy)]
struct Field {
    is_signed: bool,
    width: u64,
    offset: u64,
}

impl Field {
    fn parse(encoding: &[u8], offset: &[u8]) -> Outcome<Self> {
        let (is_signed, width) = match encoding.split_first().map(|(s, n)| (s, parse_i64(n))) {
            Some((b'i', Some(width @ 1..=64))) => (true, width as u64),
            Some((b'u', Some(width @ 1..=63))) => (false, width as u64),
            _ => {
                return Err("ERR Invalid bitfield type. Use something like i16 u8. \
                    Note that u64 is not supported but i64 is."
                    .into());
            }
        };
        let offset = match offset {
            [b'#', index @ ..] => bit_offset(index, width)?,
            _ => bit_offset(offset, 1)?,
        };
        Ok(Self { is_signed, width, offset })
    }

    fn bits(self) -> Range<u64> {
        self.offset..self.offset + self.width
    }

    /// The number that the low bits of `bits` stand for.
    fn decode(self, bits: u64) -> i64 {
        let spare = 64 - self.width;
        let top = bits << spare;
        if self.is_signed { top.cast_signed() >> spare } else { (top >> spare).cast_signed() }
    }

    fn max(self) -> i128 {
        (1 << (self.width - u64::from(self.is_signed))) - 1
    }

    fn fit(self, number: i128, overflow: Overflow) -> Option<i64> {
        let nearest = number.clamp(if self.is_signed { -self.max() - 1 } else { 0 }, self.max());
        match overflow {
            Overflow::Wrap => Some(self.decode(number as u64)),
            Overflow::Saturate => Some(nearest as i64),
            Overflow::Fail => (nearest == number).then_some(nearest as i64),
        }
    }

    /// What `SET` takes `value` to be. Redis's 64-bit range check wraps around, so it finds some
    /// negative values too large: all of them for an unsigned field, the lowest for a signed one.
    fn widen(self, value: i64) -> i128 {
        let lowest = match (self.is_signed, self.width) {
            (false, _) => 0,
            (true, 64) => i64::MIN,
            (true, _) => self.max() as i64 - i64::MAX,
        };
        if value < lowest { value.cast_unsigned().into() } else { value.into() }
    }
}

#[derive(Clone, Copy)]
enum Write {
    Set(i64, Overflow),
    Add(i64, Overflow),
}

impl Write {
    /// Writes the field, and returns the number to reply with, or `None` if `OVERFLOW FAIL` stopped
    /// it.
    fn apply(
        self,
        txn: &mut Txn<'_>,
        text: &mut StringValue,
        field: Field,
    ) -> Outcome<Option<i64>> {
        let mut new = None;
        let old = text.change_bits(txn, field.bits(), |old| {
            new = match self {
                Self::Set(value, overflow) => field.fit(field.widen(value), overflow),
                Self::Add(increment, overflow) => {
                    field.fit(i128::from(field.decode(old)) + i128::from(increment), overflow)
                }
            };
            new.map_or(old, i64::cast_unsigned)
        })?;
        Ok(if let Self::Set(..) = self { new.and(Some(field.decode(old))) } else { new })
    }
}

fn parse(mut args: Args<'_>) -> Outcome<Vec<(Field, Option<Write>)>> {
    let mut steps = Vec::with_capacity(args.len() / 3);
    let mut overflow = Overflow::Wrap;
    while let Some(keyword) = args.keyword() {
        let has_value = args.len() >= 3;
        let mut field = || Field::parse(args.bytes()?, args.bytes()?);
        match &*keyword {
            b"GET" => steps.push((field()?, None)),
            b"SET" if has_value => {
                steps.push((field()?, Some(Write::Set(args.integer()?, overflow))))
            }
            b"INCRBY" if has_value => {
                steps.push((field()?, Some(Write::Add(args.integer()?, overflow))));
            }
            b"OVERFLOW" => {
                overflow = match &*Keyword::of(args.bytes()?) {
                    b"WRAP" => Overflow::Wrap,
                    b"SAT" => Overflow::Saturate,
                    b"FAIL" => Overflow::Fail,
                    _ => return Err("ERR Invalid OVERFLOW type specified".into()),
                }
            }
            _ => return Err(Error::SYNTAX),
        }
    }
    Ok(steps)
}

fn access_of_bitfield(request: Request<'_>) -> Access {
    let mut index = 2;
    while let Some(word) = request.get(index) {
        index += match (&*Keyword::of(word), request.len() - index) {
            (b"GET", 3..) => 3,
            (b"OVERFLOW", 2..) => 2,
            _ => return Access::ReadWrite,
        };
    }
    Access::Read
}

fn bitfield(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let key = args.bytes()?;
    let steps = parse(args)?;
    if steps.iter().all(|(_, write)| write.is_none()) {
        return read_fields(txn, key, &steps, out);
    }
    let mut string = open(txn, key, &steps)?;
    let mut has_stored = false;
    out.array(steps.len() as u64);
    for (field, write) in steps {
        let reply = match write {
            Some(write) => write.apply(txn, &mut string, field)?,
            None => Some(field.decode(string.bits(txn, field.bits())?)),
        };
        has_stored |= write.and(reply).is_some();
        match reply {
            Some(number) => out.integer(number),
            None => out.null(),
        }
    }
    if has_stored {
        txn.events().add("setbit");
    }
    Ok(())
}

fn bitfield_ro(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let key = args.bytes()?;
    let steps = parse(args)?;
    if steps.iter().any(|(_, write)| write.is_some()) {
        return Err("ERR BITFIELD_RO only supports the GET subcommand".into());
    }
    read_fields(view, key, &steps, out)
}

fn read_fields(
    view: &mut View<'_>,
    key: &[u8],
    steps: &[(Field, Option<Write>)],
    out: &mut Output,
) -> Outcome {
    view.count_lookups(true);
    let string = open(view, key, steps)?;
    out.array(steps.len() as u64);
    for (field, _) in steps {
        out.integer(field.decode(string.bits(view, field.bits())?));
    }
    Ok(())
}

/// Opens the string, and loads the chunks that all the steps need in one batch.
fn open(view: &mut View<'_>, key: &[u8], steps: &[(Field, Option<Write>)]) -> Outcome<StringValue> {
    let string = StringValue::open(view, key)?;
    view.spend(steps.len() as u64)?;
    string.prefetch_chunks(view, steps.iter().map(|(field, _)| field.offset / 8))?;
    Ok(string)
}
