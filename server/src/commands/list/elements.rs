//! The commands that find, read and change elements anywhere in a list.

use std::ops::{ControlFlow, Range};

use thermocline_storage::Direction;
use thermocline_storage::End::{Back, Front};
use thermocline_storage::types::List;

use crate::commands::collections::ordered::ranks;
use crate::commands::prelude::*;
use crate::state::command::integer;

const SEARCHING: &str = "O(elements passed)";

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::read("llen", 2, llen).fast().metadata()
        .doc("key", "Counts the elements.", "O(1)"),
    Command::read("lindex", 3, lindex)
        .doc("key index", "Returns the element at an index.", "O(log n)"),
    Command::read("lrange", 4, lrange)
        .doc("key start stop", "Returns the elements between two indexes.", "O(log n + elements)"),
    Command::read("lpos", -3, lpos)
        .doc("key element [RANK rank] [COUNT count] [MAXLEN len]", "Returns the indexes at which an element occurs.", SEARCHING),
    Command::write("lset", 4, lset).emits("lset").grows()
        .doc("key index element", "Replaces the element at an index.", "O(log n)"),
    Command::write("linsert", 5, linsert).emits("linsert").grows()
        .doc("key <BEFORE | AFTER> pivot element", "Inserts an element beside another.", SEARCHING),
    Command::write("lrem", 4, lrem).emits("lrem")
        .doc("key count element", "Removes copies of an element.", "O(elements passed); O(n) to remove thousands"),
    Command::write("ltrim", 4, ltrim).emits("ltrim")
        .doc("key start stop", "Keeps only the elements between two indexes.", "O(log n + the fewer of removed and kept)"),
];

/// The rank that an index names, if any. A negative one counts from the end.
fn rank(index: i64, len: u64) -> Option<u64> {
    let rank = if index < 0 { len.checked_add_signed(index)? } else { index as u64 };
    (rank < len).then_some(rank)
}

pub(super) fn reply_with(
    view: &mut View<'_>,
    list: &List,
    ranks: Range<u64>,
    direction: Direction,
    out: &mut Output,
) -> Outcome {
    out.array(ranks.end - ranks.start);
    let mut elements = list.elements(ranks, direction);
    while let Some(element) = elements.next(view)? {
        out.bulk(element);
        out.check()?;
    }
    Ok(())
}

fn llen(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    out.integer(List::open(view, args.bytes()?)?.len());
    Ok(())
}

fn lindex(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let list = List::open(view, args.bytes()?)?;
    let rank = if list.is_empty() { None } else { rank(args.integer()?, list.len()) };
    out.bulk_or_null(rank.map(|rank| list.get(view, rank)).transpose()?);
    Ok(())
}

fn lrange(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let (key, start, stop) = (args.bytes()?, args.integer()?, args.integer()?);
    let list = List::open(view, key)?;
    reply_with(view, &list, ranks(start, stop, list.len()), Direction::Forward, out)
}

fn lpos(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let (key, wanted) = (args.bytes()?, args.bytes()?);
    let mut nth = 1;
    let mut count = None;
    let mut reach = 0;
    while let Some(option) = args.keyword() {
        match &*option {
            b"RANK" => nth = args.within(-i64::MAX, i64::MAX)?,
            b"COUNT" => count = Some(args.at_least(0, "ERR COUNT can't be negative")?),
            b"MAXLEN" => reach = args.at_least(0, "ERR MAXLEN can't be negative")?,
            _ => return Err(Error::SYNTAX),
        }
        if nth == 0 {
            return Err("ERR RANK can't be zero: use 1 to start from the first match, 2 from the \
                        second ... or use negative to start from the end of the list"
                .into());
        }
    }
    let list = List::open(view, key)?;
    let from = if nth < 0 { Back } else { Front };
    let mut reply = |out: &mut Output| {
        let mut seen = 0;
        let mut found = 0;
        let most = unless_zero(count.unwrap_or(1));
        list.find(view, wanted, from, unless_zero(reach), |rank| {
            seen += 1;
            if seen >= nth.unsigned_abs() {
                out.integer(rank);
                found += 1;
            }
            if found < most { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        Ok(found)
    };
    if count.is_some() {
        out.deferred(Aggregate::Array, reply)?;
    } else if reply(out)? == 0 {
        out.null();
    }
    Ok(())
}

/// Zero stands for no limit.
fn unless_zero(limit: u64) -> u64 {
    if limit == 0 { u64::MAX } else { limit }
}

fn lset(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let mut list = List::open(txn, args.bytes()?)?;
    let index = args.bytes()?;
    if list.is_empty() {
        return Err(Error::NO_SUCH_KEY);
    }
    let rank = rank(integer(index)?, list.len()).ok_or("ERR index out of range")?;
    list.set(txn, rank, args.bytes()?)?;
    out.ok();
    Ok(())
}

fn linsert(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let key = args.bytes()?;
    let offset = match args.keyword().as_deref() {
        Some(b"BEFORE") => 0,
        Some(b"AFTER") => 1,
        _ => return Err(Error::SYNTAX),
    };
    let mut list = List::open(txn, key)?;
    let mut pivot = None;
    list.find(txn, args.bytes()?, Front, u64::MAX, |rank| {
        pivot = Some(rank);
        ControlFlow::Break(())
    })?;
    if let Some(rank) = pivot {
        list.insert(txn, rank + offset, args.bytes()?)?;
    }
    out.integer(if pivot.is_some() || list.is_empty() { list.len() as i64 } else { -1 });
    Ok(())
}

fn lrem(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let key = args.bytes()?;
    let count = args.within(-i64::MAX, i64::MAX)?;
    let from = if count < 0 { Back } else { Front };
    let most = unless_zero(count.unsigned_abs());
    out.integer(List::open(txn, key)?.remove(txn, args.bytes()?, from, most)?);
    Ok(())
}

fn ltrim(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let (key, start, stop) = (args.bytes()?, args.integer()?, args.integer()?);
    let mut list = List::open(txn, key)?;
    list.trim(txn, ranks(start, stop, list.len()))?;
    out.ok();
    Ok(())
}
