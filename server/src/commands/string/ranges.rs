//! The commands that read and write part of a string.

use std::ops::Range;

use thermocline_storage::types::StringValue;

use super::LEN_MAX;
use crate::commands::prelude::*;

const PART: &str = "O(1), plus the chunks touched";

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::read("strlen", 2, strlen).fast().metadata()
        .doc("key", "Returns a string's length.", "O(1)"),
    Command::write("append", 3, append).emits("append").fast().grows()
        .doc("key value", "Adds to the end of a string.", PART),
    Command::write("setrange", 4, setrange).emits("setrange").grows()
        .doc("key offset value", "Overwrites part of a string.", PART),
    Command::read("getrange", 4, getrange)
        .doc("key start end", "Returns part of a string.", PART),
    Command::read("substr", 4, getrange)
        .doc("key start end", "The old name of GETRANGE.", PART),
];

#[inline]
pub(super) fn reply_range(
    view: &mut View<'_>,
    text: &StringValue,
    range: Range<u64>,
    out: &mut Output,
) -> Outcome {
    out.begin_bulk(range.end - range.start);
    text.read(view, range, |piece| out.raw(piece))?;
    out.end_bulk();
    Ok(())
}

fn strlen(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    out.integer(StringValue::open(view, args.bytes()?)?.len());
    Ok(())
}

fn write(txn: &mut Txn<'_>, text: &mut StringValue, offset: u64, bytes: &[u8]) -> Outcome {
    if offset + bytes.len() as u64 > LEN_MAX {
        return Err("ERR string exceeds maximum allowed size (proto-max-bulk-len)".into());
    }
    Ok(text.write(txn, offset, bytes)?)
}

fn append(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let mut text = StringValue::open(txn, args.bytes()?)?;
    let end = text.len();
    write(txn, &mut text, end, args.bytes()?)?;
    out.integer(text.len());
    Ok(())
}

fn setrange(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let (key, offset, bytes) = (args.bytes()?, args.integer()?, args.bytes()?);
    let offset = u64::try_from(offset).map_err(|_| "ERR offset is out of range")?;
    let mut text = StringValue::open(txn, key)?;
    if !bytes.is_empty() {
        write(txn, &mut text, offset, bytes)?;
    }
    out.integer(text.len());
    Ok(())
}

/// The part of `len` units from `start` to `end` inclusive, which count from the end if negative.
/// Unlike in a list, an `end` before the beginning means the first unit.
pub(super) fn clamped_range(start: i64, end: i64, len: u64) -> Range<u64> {
    if start < 0 && end < 0 && start > end {
        return 0..0;
    }
    let resolve = |index: i64| u64::try_from(index).unwrap_or(len.saturating_add_signed(index));
    let end = (resolve(end) + 1).min(len);
    resolve(start).min(end)..end
}

fn getrange(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let (key, start, end) = (args.bytes()?, args.integer()?, args.integer()?);
    let text = StringValue::open(view, key)?;
    reply_range(view, &text, clamped_range(start, end, text.len()), out)
}
