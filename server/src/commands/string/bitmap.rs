//! Bitmaps, which are strings.

use std::ops::Range;

use thermocline_proto::number::parse_i64;
use thermocline_storage::types::{BitOperation, StringValue, combine_bitmaps};

use super::LEN_MAX;
use super::ranges::clamped_range;
use crate::commands::prelude::*;
use crate::state::command::integer;

const IN_RANGE: &str = "O(1), plus the stored chunks in the range";

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::write("setbit", 4, setbit).emits("setbit").grows().also_reads()
        .doc("key offset value", "Sets or clears a bit, and returns the old one.", "O(1): one chunk"),
    Command::read("getbit", 3, getbit).fast()
        .doc("key offset", "Returns a bit.", "O(1): one chunk"),
    Command::read("bitcount", -2, bitcount)
        .doc("key [start end [BYTE | BIT]]", "Counts the bits that are set.", IN_RANGE),
    Command::read("bitpos", -3, bitpos)
        .doc("key bit [start [end [BYTE | BIT]]]", "Finds the first bit that is set, or clear.", IN_RANGE),
    Command::write("bitop", -4, bitop)
        .emits("set").grows().keys(&[Keys::at(2, Access::Write), Keys::from(3, Access::Read)]).counts_lookups()
        .doc("<AND | OR | XOR | NOT> destination key [key ...]", "Combines strings bit by bit, and stores the result.", "O(keys), plus their stored chunks; NOT writes every chunk"),
];

/// The offset of a bit, given as a number of `unit`s.
#[inline]
pub fn bit_offset(argument: &[u8], unit: u64) -> Outcome<u64> {
    let offset = parse_i64(argument).and_then(|count| u64::try_from(count).ok()?.checked_mul(unit));
    let offset = offset.filter(|offset| offset / 8 < LEN_MAX);
    offset.ok_or("ERR bit offset is not an integer or out of range".into())
}

fn setbit(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let key = args.bytes()?;
    let offset = bit_offset(args.bytes()?, 1)?;
    let bit = match args.bytes()? {
        b"0" => 0,
        b"1" => 1,
        _ => return Err("ERR bit is not an integer or out of range".into()),
    };
    out.flag(StringValue::open(txn, key)?.change_bits(txn, offset..offset + 1, |_| bit)? == 1);
    Ok(())
}

fn getbit(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let key = args.bytes()?;
    let offset = bit_offset(args.bytes()?, 1)?;
    out.flag(StringValue::open(view, key)?.bits(view, offset..offset + 1)? == 1);
    Ok(())
}

/// The bits in a unit of `start` and `end`.
fn unit(keyword: Option<Keyword>) -> Outcome<u64> {
    match keyword.as_deref() {
        None | Some(b"BYTE") => Ok(8),
        Some(b"BIT") => Ok(1),
        _ => Err(Error::SYNTAX),
    }
}

/// The bits from `start` to `end` inclusive, in a string of `len` bytes.
fn bit_range(start: i64, end: i64, unit: u64, len: u64) -> Range<u64> {
    let units = clamped_range(start, end, len * 8 / unit);
    units.start * unit..units.end * unit
}

fn bitcount(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let key = args.bytes()?;
    let (start, end) = match args.len() {
        0 => (0, -1),
        2 | 3 => (args.integer()?, args.integer()?),
        _ => return Err(Error::SYNTAX),
    };
    let unit = unit(args.keyword())?;
    let text = StringValue::open(view, key)?;
    out.integer(text.count_set_bits(view, bit_range(start, end, unit, text.len()))?);
    Ok(())
}

fn bitpos(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let key = args.bytes()?;
    let is_set = match args.integer()? {
        bit @ (0 | 1) => bit == 1,
        _ => return Err("ERR The bit argument must be 1 or 0.".into()),
    };
    if args.len() > 3 {
        return Err(Error::SYNTAX);
    }
    let start = args.next().map_or(Ok(0), integer)?;
    let end = args.next();
    let unit = unit(args.keyword())?;
    let end = end.map(integer).transpose()?;
    let text = StringValue::open(view, key)?;
    if !text.exists() {
        out.integer(-i64::from(is_set));
        return Ok(());
    }
    // Unlike in `BITCOUNT`, if `start` and `end` both lie before the string, they select its first
    // unit even if `start` is the greater.
    let start = if start <= -(text.len() * 8 / unit).cast_signed() { 0 } else { start };
    let mut bits = bit_range(start, end.unwrap_or(-1), unit, text.len());
    // If no `end` is given, the search includes one clear bit past the end of the string.
    bits.end += u64::from(end.is_none() && !bits.is_empty());
    out.integer(text.find_bit(view, bits, is_set)?.map_or(-1, u64::cast_signed));
    Ok(())
}

fn bitop(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let operation = match args.keyword().as_deref() {
        Some(b"AND") => BitOperation::And,
        Some(b"OR") => BitOperation::Or,
        Some(b"XOR") => BitOperation::Xor,
        Some(b"NOT") if args.len() == 2 => BitOperation::Not,
        Some(b"NOT") => return Err("ERR BITOP NOT must be called with a single source key.".into()),
        // These operations are Redis 8's, and only a primary may send them.
        Some(b"DIFF") if txn.is_applying() => BitOperation::Diff,
        Some(b"DIFF1") if txn.is_applying() => BitOperation::Diff1,
        Some(b"ANDOR") if txn.is_applying() => BitOperation::AndOr,
        Some(b"ONE") if txn.is_applying() => BitOperation::One,
        _ => return Err(Error::SYNTAX),
    };
    txn.prefetch_keys(args.clone())?;
    let target = args.bytes()?;
    out.integer(combine_bitmaps(txn, operation, target, args)?);
    Ok(())
}
