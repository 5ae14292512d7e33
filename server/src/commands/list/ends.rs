//! The commands that push and pop at the ends of a list.

use smallvec::SmallVec;
use thermocline_storage::End::{self, Back, Front};
use thermocline_storage::types::List;

use super::elements::reply_with;
use crate::commands::collections::ordered::multi_pop;
use crate::commands::prelude::*;

const PUSHING: &str = "O(log n + elements)";
const POPPING: &str = "O(log n + count)";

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
];

pub(super) fn end(args: &mut Args<'_>) -> Outcome<End> {
    match args.keyword().as_deref() {
        Some(b"LEFT") => Ok(Front),
        Some(b"RIGHT") => Ok(Back),
        _ => Err(Error::SYNTAX),
    }
}

/// The keyspace event of a pop.
pub(super) fn popping(end: End) -> &'static str {
    if end == Front { "lpop" } else { "rpop" }
}

/// The keyspace event of a push.
pub(super) fn pushing(end: End) -> &'static str {
    if end == Front { "lpush" } else { "rpush" }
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
/// The caller must then pop. Replicas get a plain pop from that key, since older servers lack `LMPOP`.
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
    txn.events().set(pushing(to));
    if source_key == target_key {
        let element = copy(&source.get(txn, source.ranks_at(from, 1).start)?);
        // Push before popping. Otherwise rotating a list of one element would delete its key.
        source.push(txn, to, &element)?;
        source.pop(txn, from, |element| out.bulk(element))?;
        txn.events().add(popping(from));
        return Ok(true);
    }
    let mut target = List::open(txn, target_key)?;
    // Redis publishes the push's event before the pop's.
    target.begin_writing(txn)?;
    txn.events().set(popping(from));
    let element = source.pop(txn, from, copy)?.unwrap_or_default();
    target.push(txn, to, &element)?;
    out.bulk(element);
    Ok(true)
}

/// Copies an element, since holding the stored bytes would force a copy of their whole row when it
/// changes.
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
