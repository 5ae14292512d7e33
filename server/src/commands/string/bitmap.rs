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
        .doc("<AND | OR | XOR | NOT | DIFF | DIFF1 | ANDOR | ONE> destination key [key ...]", "Combines strings bit by bit, and stores the result.", "O(keys), plus their stored chunks; NOT writes every chunk"),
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
    let name = args.keyword().ok_or(Error::SYNTAX)?;
    let has_one_source = args.len() == 2;
    let operation = match &*name {
        b"AND" => BitOperation::And,
        b"OR" => BitOperation::Or,
        b"XOR" => BitOperation::Xor,
        b"NOT" if has_one_source => BitOperation::Not,
        b"NOT" => return Err("ERR BITOP NOT must be called with a single source key.".into()),
        b"DIFF" | b"DIFF1" | b"ANDOR" if has_one_source => {
            let after = " must be called with at least two source keys.";
            return Err(Error::quoting("ERR BITOP ", &name, after));
        }
        b"DIFF" => BitOperation::Diff,
        b"DIFF1" => BitOperation::Diff1,
        b"ANDOR" => BitOperation::AndOr,
        b"ONE" => BitOperation::One,
        _ => return Err(Error::SYNTAX),
    };
    txn.prefetch_keys(args.clone())?;
    let target = args.bytes()?;
    out.integer(combine_bitmaps(txn, operation, target, args)?);
    if txn.is_propagating() && !matches!(&*name, b"AND" | b"OR" | b"XOR" | b"NOT") {
        propagate_value(txn, target)?;
    }
    Ok(())
}

/// Sends replicas a string itself, for an operation that Valkey and Redis before 8.2 lack. It goes
/// in pieces, and those in the middle that are all zeros are left out.
fn propagate_value(txn: &mut Txn<'_>, key: &[u8]) -> Outcome {
    const PIECE_LEN: u64 = 64 << 10;
    let text = StringValue::of(txn.open_target(key)?)?;
    propagate_as!(txn, b"DEL", key);
    let mut piece = Vec::new();
    for start in (0..text.len()).step_by(PIECE_LEN as usize) {
        let end = text.len().min(start + PIECE_LEN);
        piece.clear();
        text.read(txn, start..end, |bytes| piece.extend_from_slice(bytes))?;
        if start == 0 {
            txn.replication().drop_draft();
            txn.replication().send(&[b"SET", key, &piece]);
        } else if end == text.len() || piece.iter().any(|byte| *byte != 0) {
            txn.replication().send(&[b"SETRANGE", key, &digits(start), &piece]);
        }
    }
    Ok(())
}
