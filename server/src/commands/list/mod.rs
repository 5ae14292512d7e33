//! Lists.

pub mod blocking;

use std::ops::{ControlFlow, Range};

use smallvec::SmallVec;
use thermocline_storage::Direction;
use thermocline_storage::End::{
    Back, Front, {self},
};
use thermocline_storage::types::List;

use super::collections::ordered::{multi_pop, ranks};
use super::prelude::*;
use crate::state::command::integer;

const PUSHING: &str = "O(log n + elements)";
const POPPING: &str = "O(log n + count)";
const SEARCHING: &str = "O(elements passed)";

pub(super) const MOVED_KEYS: &[Keys] =
    &[Keys::at(1, Access::ReadWrite), Keys::at(2, Access::Write)];

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::write("lpush", -3, |txn, args, out| push(txn, args, out, Front, true)).emits("lpush").fast().grows()
        .doc("key element [element ...]", "Adds elements at the head.", PUSHING),
    Command::write("rpush", -3, |txn, args, out| push(txn, args, out, Back, true)).emits("rpush").fast().grows()
        .doc("key element [element ...]", "Adds elements at the tail.", PUSHING),
    Command::write("lpushx", -3, |txn, args, out| push(txn, args, out, Front, false)).emits("lpush").fast().grows()
        .doc("key element [element ...]", "Adds elements at the head of a list that exists.", PUSHING),
    Command::write("rpushx", -3, |txn, args, out| push(txn, args, out, Back, false)).emits("rpush").fast().grows()
        .doc("key element [element ...]", "Adds elements at the tail of a list that exists.", PUSHING),
    Command::write("lpop", -2, |txn, args, out| pop(txn, args, out, Front)).emits("lpop").fast().also_reads()
        .doc("key [count]", "Takes elements from the head.", POPPING),
    Command::write("rpop", -2, |txn, args, out| pop(txn, args, out, Back)).emits("rpop").fast().also_reads()
        .doc("key [count]", "Takes elements from the tail.", POPPING),
    Command::write("lmpop", -4, lmpop).emits_only_by_handler().keys(&[Keys::counted(1, Access::ReadWrite)])
        .doc("numkeys key [key ...] <LEFT | RIGHT> [COUNT count]", "Takes elements from the first list that has any.", "O(keys + log n + count)"),
    Command::write("lmove", 5, lmove).emits_only_by_handler().grows().keys(MOVED_KEYS)
        .doc("source destination <LEFT | RIGHT> <LEFT | RIGHT>", "Moves an element from an end of one list to an end of another.", "O(log n)"),
    Command::write("rpoplpush", 3, rpoplpush).emits_only_by_handler().grows().keys(MOVED_KEYS)
        .doc("source destination", "Moves one list's tail to another's head.", "O(log n)"),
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

pub(super) fn end(args: &mut Args<'_>) -> Outcome<End> {
    match args.keyword().as_deref() {
        Some(b"LEFT") => Ok(Front),
        Some(b"RIGHT") => Ok(Back),
        _ => Err(Error::SYNTAX),
    }
}

fn popping(end: End) -> &'static str {
    if end == Front { "lpop" } else { "rpop" }
}

/// The rank that an index names, if any. A negative one counts from the end.
fn rank(index: i64, len: u64) -> Option<u64> {
    let rank = if index < 0 { len.checked_add_signed(index)? } else { index as u64 };
    (rank < len).then_some(rank)
}

fn reply_with(
    txn: &mut View<'_>,
    list: &List,
    ranks: Range<u64>,
    direction: Direction,
    out: &mut Output,
) -> Outcome {
    out.array(ranks.end - ranks.start);
    let mut elements = list.elements(ranks, direction);
    while let Some(element) = elements.next(txn)? {
        out.bulk(element);
        out.check()?;
    }
    Ok(())
}

#[inline]
fn push(
    txn: &mut Txn<'_>,
    mut args: Args<'_>,
    out: &mut Output,
    end: End,
    may_create: bool,
) -> Outcome {
    let mut list = List::open(txn, args.bytes()?)?;
    if may_create || !list.is_empty() {
        if args.len() == 1 {
            list.push(txn, end, args.bytes()?)?;
        } else {
            let mut writer = list.writer(end);
            args.try_for_each(|element| writer.push(txn, element))?;
            writer.finish(txn)?;
        }
    }
    out.integer(list.len());
    Ok(())
}

#[inline]
fn pop(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output, end: End) -> Outcome {
    let key = args.bytes()?;
    let count = match args.len() {
        0 => None,
        1 => Some(args.at_least(0, "ERR value is out of range, must be positive")?),
        _ => return Err(Error::Arity),
    };
    let mut list = List::open(txn, key)?;
    match count {
        None if list.is_empty() => out.null(),
        None => _ = list.pop(txn, end, |element| out.bulk(element))?,
        Some(_) if list.is_empty() => out.null_array(),
        Some(count) => pop_many(txn, &mut list, end, count, out)?,
    }
    Ok(())
}

fn pop_many(txn: &mut Txn<'_>, list: &mut List, end: End, count: u64, out: &mut Output) -> Outcome {
    txn.events().set(popping(end));
    let ranks = list.ranks_at(end, count);
    reply_with(txn, list, ranks.clone(), end.inward(), out)?;
    Ok(list.remove_range(txn, ranks)?)
}

/// Finds the first of `keys` that has elements, and begins a reply of two parts with its name.
/// Replicas are told of the pop that must follow as one from that key, which older servers know too.
pub(super) fn first_filled(
    txn: &mut Txn<'_>,
    keys: Args<'_>,
    (end, count): (End, u64),
    out: &mut Output,
) -> Outcome<Option<List>> {
    txn.prefetch_keys(keys.clone())?;
    for key in keys {
        let list = List::open(txn, key)?;
        if !list.is_empty() {
            out.array(2);
            out.bulk(key);
            let name = if end == Front { b"LPOP" } else { b"RPOP" };
            match count.min(list.len()) {
                1 => propagate_as!(txn, name, key),
                count => propagate_as!(txn, name, key, digits(count)),
            }
            return Ok(Some(list));
        }
    }
    Ok(None)
}

/// The arguments of `LMPOP`.
pub(super) struct MultiPop<'a> {
    pub keys: Args<'a>,
    end: End,
    count: u64,
}

impl<'a> MultiPop<'a> {
    pub fn parse(args: Args<'a>) -> Outcome<Self> {
        multi_pop(args, end).map(|(keys, end, count)| Self { keys, end, count })
    }

    /// Tells whether there was anything to pop. If not, nothing is replied.
    pub fn run(&self, txn: &mut Txn<'_>, out: &mut Output) -> Outcome<bool> {
        let Some(mut list) = first_filled(txn, self.keys.clone(), (self.end, self.count), out)?
        else {
            return Ok(false);
        };
        pop_many(txn, &mut list, self.end, self.count, out).map(|()| true)
    }
}

fn lmpop(txn: &mut Txn<'_>, args: Args<'_>, out: &mut Output) -> Outcome {
    if !MultiPop::parse(args)?.run(txn, out)? {
        out.null_array();
    }
    Ok(())
}

/// Tells whether there was an element to move. If not, nothing is replied.
pub(super) fn move_element(
    txn: &mut Txn<'_>,
    (source_key, from): (&[u8], End),
    (target_key, to): (&[u8], End),
    out: &mut Output,
) -> Outcome<bool> {
    let mut source = List::open(txn, source_key)?;
    if source.is_empty() {
        return Ok(false);
    }
    txn.events().set(if to == Front { "lpush" } else { "rpush" });
    if source_key == target_key {
        let element = copy(&source.get(txn, source.ranks_at(from, 1).start)?);
        // Pushing comes first, or rotating the only element would delete the key on the way.
        source.push(txn, to, &element)?;
        source.pop(txn, from, |element| out.bulk(element))?;
        txn.events().add(popping(from));
        return Ok(true);
    }
    let mut target = List::open(txn, target_key)?;
    // Redis tells of the push first.
    target.begin_writing(txn)?;
    txn.events().set(popping(from));
    let element = source.pop(txn, from, copy)?.unwrap_or_default();
    target.push(txn, to, &element)?;
    out.bulk(element);
    Ok(true)
}

/// Holding on to the stored bytes instead would have their whole row copied when it changes.
fn copy(element: &[u8]) -> SmallVec<[u8; 256]> {
    SmallVec::from_slice(element)
}

fn lmove(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let (source, target) = (args.bytes()?, args.bytes()?);
    if !move_element(txn, (source, end(&mut args)?), (target, end(&mut args)?), out)? {
        out.null();
    }
    Ok(())
}

fn rpoplpush(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    if !move_element(txn, (args.bytes()?, Back), (args.bytes()?, Front), out)? {
        out.null();
    }
    Ok(())
}

fn llen(txn: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    out.integer(List::open(txn, args.bytes()?)?.len());
    Ok(())
}

fn lindex(txn: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let list = List::open(txn, args.bytes()?)?;
    let rank = if list.is_empty() { None } else { rank(args.integer()?, list.len()) };
    out.bulk_or_null(rank.map(|rank| list.get(txn, rank)).transpose()?);
    Ok(())
}

fn lrange(txn: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let (key, start, stop) = (args.bytes()?, args.integer()?, args.integer()?);
    let list = List::open(txn, key)?;
    reply_with(txn, &list, ranks(start, stop, list.len()), Direction::Forward, out)
}

fn lpos(txn: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let (key, wanted) = (args.bytes()?, args.bytes()?);
    let (mut nth, mut count, mut reach) = (1, None, 0);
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
    let (list, from) = (List::open(txn, key)?, if nth < 0 { Back } else { Front });
    let mut reply = |out: &mut Output| {
        let (mut seen, mut found, most) = (0, 0, unless_zero(count.unwrap_or(1)));
        list.find(txn, wanted, from, unless_zero(reach), |rank| {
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
    let (mut list, index) = (List::open(txn, args.bytes()?)?, args.bytes()?);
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
    let (mut list, mut pivot) = (List::open(txn, key)?, None);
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
    let (key, count) = (args.bytes()?, args.within(-i64::MAX, i64::MAX)?);
    let (from, most) = (if count < 0 { Back } else { Front }, unless_zero(count.unsigned_abs()));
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
