//! The commands that treat a string as a number.

use thermocline_proto::number::{LongDouble, parse_i64};
use thermocline_storage::types::StringValue;

use crate::commands::prelude::*;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::write("incr", 2, |txn, mut args, out| add(txn, args.bytes()?, 1, out))
        .emits("incrby").fast().grows().also_reads()
        .doc("key", "Adds one to an integer.", "O(1)"),
    Command::write("decr", 2, |txn, mut args, out| add(txn, args.bytes()?, -1, out))
        .emits("incrby").fast().grows().also_reads()
        .doc("key", "Subtracts one from an integer.", "O(1)"),
    Command::write("incrby", 3, incrby).emits("incrby").fast().grows().also_reads()
        .doc("key increment", "Adds to an integer.", "O(1)"),
    Command::write("decrby", 3, decrby).emits("incrby").fast().grows().also_reads()
        .doc("key decrement", "Subtracts from an integer.", "O(1)"),
    Command::write("incrbyfloat", 3, incrbyfloat).emits("incrbyfloat").fast().grows().also_reads()
        .doc("key increment", "Adds to a number.", "O(1)"),
];

/// No text longer than this is a number.
const NUMBER_LEN_MAX: u64 = 5 << 10;

pub const OVERFLOW: Error = Error::fixed("ERR increment or decrement would overflow");
pub const NOT_FINITE: Error = Error::fixed("ERR increment would produce NaN or Infinity");

/// The number that a string holds: `zero` if the key is missing, `None` if it is no number.
#[inline]
pub(super) fn number<T>(
    view: &mut View<'_>,
    text: &StringValue,
    zero: T,
    parse: fn(&[u8]) -> Option<T>,
) -> Outcome<Option<T>> {
    Ok(match text.len() {
        _ if !text.exists() => Some(zero),
        ..=NUMBER_LEN_MAX => parse(&text.bytes(view)?),
        _ => None,
    })
}

#[inline]
fn overwrite(txn: &mut Txn<'_>, text: StringValue, bytes: &[u8]) -> Outcome {
    let entry = text.into_entry();
    let deadline = entry.deadline();
    StringValue::set(txn, entry, bytes, deadline)?;
    Ok(())
}

fn add(txn: &mut Txn<'_>, key: &[u8], increment: i64, out: &mut Output) -> Outcome {
    let text = StringValue::open(txn, key)?;
    let old = number(txn, &text, 0, parse_i64)?.ok_or(Error::NOT_INTEGER)?;
    let new = old.checked_add(increment).ok_or(OVERFLOW)?;
    out.integer(new);
    overwrite(txn, text, itoa::Buffer::new().format(new).as_bytes())
}

fn incrby(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    add(txn, args.bytes()?, args.integer()?, out)
}

fn decrby(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let (key, decrement) = (args.bytes()?, args.integer()?);
    add(txn, key, decrement.checked_neg().ok_or("ERR decrement would overflow")?, out)
}

fn incrbyfloat(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let key = args.bytes()?;
    let text = StringValue::open(txn, key)?;
    let old = number(txn, &text, LongDouble::ZERO, LongDouble::parse)?.ok_or(Error::NOT_FLOAT)?;
    let increment = LongDouble::parse(args.bytes()?).ok_or(Error::NOT_FLOAT)?;
    let new = old.checked_add(increment).ok_or(NOT_FINITE)?.to_text();
    out.bulk(&new);
    propagate_as!(txn, b"SET", key, new, b"KEEPTTL");
    overwrite(txn, text, &new)
}
