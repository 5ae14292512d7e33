//! The commands that add, remove and list the members of one set.

use std::ops::Range;

use thermocline_storage::types::Set;

use crate::commands::collections::random::Picks;
use crate::commands::collections::scan::{self, Scan};
use crate::commands::prelude::*;

const EACH: &str = "O(log n) for each member";

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::write("sadd", -3, |txn, args, out| change(txn, args, out, Set::add)).emits("sadd").fast().grows()
        .doc("key member [member ...]", "Adds members.", EACH),
    Command::write("srem", -3, |txn, args, out| change(txn, args, out, Set::remove)).emits("srem").fast()
        .doc("key member [member ...]", "Removes members.", EACH),
    Command::write("smove", 4, smove)
        .emits_only_by_handler().fast().keys(&[Keys::at(1, Access::ReadWrite), Keys::at(2, Access::Write)])
        .doc("source destination member", "Moves a member to another set.", "O(log n)"),
    Command::write("spop", -2, spop).emits("spop").fast().flags(Flags::RANDOM).also_reads().varies()
        .doc("key [count]", "Removes and returns random members.", EACH),
    Command::read("srandmember", -2, srandmember).flags(Flags::RANDOM).varies()
        .doc("key [count]", "Returns random members.", "O(log n) for each pick"),
    Command::read("scard", 2, scard).fast().metadata()
        .doc("key", "Counts the members.", "O(1)"),
    Command::read("sismember", 3, sismember).fast().metadata()
        .doc("key member", "Tells whether a member is in the set.", "O(log n)"),
    Command::read("smismember", -3, smismember).fast()
        .doc("key member [member ...]", "Tells which members are in the set.", EACH),
    Command::read("smembers", 2, smembers).flags(Flags::UNORDERED_REPLY).unordered()
        .doc("key", "Returns every member.", "O(n)"),
    Command::read("sscan", -3, sscan).varies()
        .doc("key cursor [MATCH pattern] [COUNT count]", "Walks the members, a few at a time.", "O(log n + count)"),
];

fn list(view: &mut View<'_>, out: &mut Output, set: &Set, ranks: Range<u64>) -> Outcome {
    let mut members = set.members(ranks);
    while let Some(member) = members.next(view)? {
        out.bulk(member);
        out.check()?;
    }
    Ok(())
}

/// Replies with the number of members for which `edit` did something.
fn change(
    txn: &mut Txn<'_>,
    mut args: Args<'_>,
    out: &mut Output,
    edit: impl Fn(&mut Set, &mut Txn<'_>, &[u8]) -> thermocline_storage::Result<bool>,
) -> Outcome {
    let mut set = Set::open(txn, args.bytes()?)?;
    let mut changed = 0;
    set.prefetch(txn, args.clone())?;
    for member in args {
        changed += u64::from(edit(&mut set, txn, member)?);
    }
    out.integer(changed);
    Ok(())
}

fn smove(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let (from, to, member) = (args.bytes()?, args.bytes()?, args.bytes()?);
    let mut source = Set::open(txn, from)?;
    if source.is_empty() || from == to {
        out.flag(source.contains(txn, member)?);
        return Ok(());
    }
    let mut target = Set::open(txn, to)?;
    txn.events().set("srem");
    let is_moved = source.remove(txn, member)?;
    if is_moved {
        txn.events().set("sadd");
        target.add(txn, member)?;
    }
    out.flag(is_moved);
    Ok(())
}

fn spop(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let (key, count) = (args.bytes()?, args.optional_count()?);
    let mut set = Set::open(txn, key)?;
    match count {
        Some(count) => out.aggregate(Aggregate::Set, count.min(set.len())),
        None if set.is_empty() => out.null(),
        None => {}
    }
    set.pop(txn, count.unwrap_or(1), |member| {
        out.bulk(member);
        out.check()
    })
}

fn srandmember(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let key = args.bytes()?;
    let picks = match args.len() {
        0 => None,
        1 => Some(Picks(args.within(-i64::MAX, i64::MAX)?)),
        _ => return Err(Error::SYNTAX),
    };
    let set = Set::open(view, key)?;
    match picks {
        Some(picks) => out.array(picks.count(set.len())?),
        None if set.is_empty() => out.null(),
        None => {}
    }
    picks
        .unwrap_or(Picks(1))
        .each(view, out, set.len(), |view, out, ranks| list(view, out, &set, ranks))
}

fn scard(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    out.integer(Set::open(view, args.bytes()?)?.len());
    Ok(())
}

fn sismember(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    out.flag(Set::open(view, args.bytes()?)?.contains(view, args.bytes()?)?);
    Ok(())
}

fn smismember(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let set = Set::open(view, args.bytes()?)?;
    set.prefetch(view, args.clone())?;
    out.array(args.len() as u64);
    for member in args {
        out.flag(set.contains(view, member)?);
    }
    Ok(())
}

fn smembers(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let set = Set::open(view, args.bytes()?)?;
    view.expect_work(set.len() / 4)?;
    out.aggregate(Aggregate::Set, set.len());
    list(view, out, &set, 0..set.len())
}

fn sscan(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let key = args.bytes()?;
    let cursor = scan::cursor(&mut args)?;
    let set = Set::open(view, key)?;
    let scan = Scan::parse_unless(set.is_empty(), cursor, args, scan::Extra::None)?;
    scan.reply(view, set.len(), out, |view, found| {
        let (ranks, next) = set.scan_ranks(view, scan.cursor, scan.count)?;
        let mut members = set.members(ranks);
        while let Some(member) = members.next(view)? {
            found.name(member);
        }
        Ok(next)
    })
}
