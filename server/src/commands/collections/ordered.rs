//! What lists and sorted sets share: indexes, and the arguments of their pops.

use std::ops::Range;

use crate::commands::prelude::*;

/// The ranks from index `start` to index `stop`, as far as they exist. A negative index counts
/// from the end.
pub fn ranks(start: i64, stop: i64, len: u64) -> Range<u64> {
    let absolute = |index: i64| if index < 0 { index + len as i64 } else { index };
    let clamped = |rank: i64| rank.clamp(0, len as i64) as u64;
    let start = clamped(absolute(start));
    start..clamped(absolute(stop).saturating_add(1)).max(start)
}

/// Reads `numkeys key [key ...] end [COUNT count]`.
pub fn multi_pop<'a, End>(
    mut args: Args<'a>,
    end: impl FnOnce(&mut Args<'a>) -> Outcome<End>,
) -> Outcome<(Args<'a>, End, u64)> {
    let key_count = args.at_least(1, "ERR numkeys should be greater than 0")?;
    let keys = args.split(key_count as usize).ok_or(Error::SYNTAX)?;
    let end = end(&mut args)?;
    let has_count = args.eat("COUNT");
    let count = if has_count { args.at_least(1, "ERR count should be greater than 0")? } else { 1 };
    args.end().map(|()| (keys, end, count))
}
