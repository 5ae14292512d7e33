//! The commands that get and set the fields of a hash.

use thermocline_proto::number::{LongDouble, parse_i64};
use thermocline_storage::types::Hash;

use super::expiry::propagate_fields;
use crate::commands::collections::random::Picks;
use crate::commands::collections::scan::{self, Scan};
use crate::commands::prelude::*;
use crate::commands::string::counters::{NOT_FINITE, OVERFLOW};

const SETTING: &str = "O(1) for each old field, O(log n) for each new one";

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::write("hset", -4, |txn, args, out| set_all(txn, args).map(|added| out.integer(added)))
        .emits("hset").fast().grows()
        .doc("key field value [field value ...]", "Sets fields.", SETTING),
    Command::write("hmset", -4, |txn, args, out| set_all(txn, args).map(|_| out.ok())).emits("hset").fast().grows()
        .doc("key field value [field value ...]", "Sets fields, and replies OK.", SETTING),
    Command::write("hsetnx", 4, hsetnx).emits("hset").fast().grows()
        .doc("key field value", "Sets a field only if it does not exist.", "O(log n)"),
    Command::read("hget", 3, hget).fast()
        .doc("key field", "Returns a field's value.", "O(1)"),
    Command::read("hmget", -3, hmget).fast()
        .doc("key field [field ...]", "Returns several fields' values.", "O(fields), read together"),
    Command::write("hdel", -3, hdel).emits("hdel").fast()
        .doc("key field [field ...]", "Deletes fields.", "O(log n) for each field"),
    Command::read("hlen", 2, hlen).fast().metadata()
        .doc("key", "Counts the fields.", "O(1)"),
    Command::read("hexists", 3, hexists).fast().metadata()
        .doc("key field", "Tells whether a field exists.", "O(1)"),
    Command::read("hstrlen", 3, hstrlen).fast().metadata()
        .doc("key field", "Returns the length of a field's value.", "O(1)"),
    Command::write("hincrby", 4, hincrby).emits("hincrby").fast().grows().also_reads()
        .doc("key field increment", "Adds to a field's integer.", SETTING),
    Command::write("hincrbyfloat", 4, hincrbyfloat).emits("hincrbyfloat").fast().grows().also_reads()
        .doc("key field increment", "Adds to a field's number.", SETTING),
    Command::read("hgetall", 2, hgetall).flags(Flags::UNORDERED_REPLY).unordered()
        .doc("key", "Returns every field with its value.", "O(n)"),
    Command::read("hkeys", 2, hkeys).flags(Flags::UNORDERED_REPLY).unordered()
        .doc("key", "Returns every field.", "O(n)"),
    Command::read("hvals", 2, hvals).flags(Flags::UNORDERED_REPLY).unordered()
        .doc("key", "Returns every value.", "O(n)"),
    Command::read("hrandfield", -2, hrandfield).flags(Flags::RANDOM).varies()
        .doc("key [count [WITHVALUES]]", "Returns random fields.", "O(log n) for each pick"),
    Command::read("hscan", -3, hscan).varies()
        .doc("key cursor [MATCH pattern] [COUNT count] [NOVALUES]", "Walks the fields, a few at a time.", "O(log n + count)"),
];

/// Returns how many fields are new.
fn set_all(txn: &mut Txn<'_>, mut args: Args<'_>) -> Outcome<u64> {
    let key = args.bytes()?;
    let pairs = args.pairs().ok_or(Error::Arity)?;
    let mut hash = Hash::open(txn, key)?;
    let mut added = 0;
    hash.prefetch_for_setting(txn, pairs.clone().map(|(field, _)| field))?;
    for (field, value) in pairs {
        added += u64::from(hash.set(txn, field, value)?);
        txn.events().name_field(field);
    }
    Ok(added)
}

fn hsetnx(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let mut hash = Hash::open(txn, args.bytes()?)?;
    let field = args.bytes()?;
    let is_new = hash.value_len(txn, field)?.is_none();
    if is_new {
        hash.set(txn, field, args.bytes()?)?;
        txn.events().name_field(field);
    }
    out.flag(is_new);
    Ok(())
}

fn hget(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    out.bulk_or_null(Hash::open(view, args.bytes()?)?.get(view, args.bytes()?)?);
    Ok(())
}

fn hmget(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let hash = Hash::open(view, args.bytes()?)?;
    hash.prefetch(view, args.clone())?;
    out.array(args.len() as u64);
    for field in args {
        out.bulk_or_null(hash.get(view, field)?);
    }
    Ok(())
}

fn hdel(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let mut hash = Hash::open(txn, args.bytes()?)?;
    let mut removed = 0;
    hash.prefetch(txn, args.clone())?;
    for field in args {
        if hash.remove(txn, field)? {
            txn.events().name_field(field);
            removed += 1;
        }
    }
    out.integer(removed);
    Ok(())
}

fn hlen(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    out.integer(Hash::open(view, args.bytes()?)?.len());
    Ok(())
}

fn hexists(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    out.flag(Hash::open(view, args.bytes()?)?.value_len(view, args.bytes()?)?.is_some());
    Ok(())
}

fn hstrlen(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    out.integer(Hash::open(view, args.bytes()?)?.value_len(view, args.bytes()?)?.unwrap_or(0));
    Ok(())
}

fn hincrby(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let (key, field, increment) = (args.bytes()?, args.bytes()?, args.integer()?);
    let mut hash = Hash::open(txn, key)?;
    let old = hash.get(txn, field)?.map_or(Some(0), |value| parse_i64(&value));
    let new =
        old.ok_or("ERR hash value is not an integer")?.checked_add(increment).ok_or(OVERFLOW)?;
    hash.update(txn, field, itoa::Buffer::new().format(new).as_bytes())?;
    txn.events().name_field(field);
    out.integer(new);
    Ok(())
}

fn hincrbyfloat(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let (key, field) = (args.bytes()?, args.bytes()?);
    let increment = LongDouble::parse(args.bytes()?).ok_or(Error::NOT_FLOAT)?;
    if !increment.is_finite() {
        return Err("ERR value is NaN or Infinity".into());
    }
    let mut hash = Hash::open(txn, key)?;
    let old =
        hash.get(txn, field)?.map_or(Some(LongDouble::ZERO), |value| LongDouble::parse(&value));
    let old = old.ok_or("ERR hash value is not a float")?;
    let new = old.checked_add(increment).ok_or(NOT_FINITE)?.to_text();
    hash.update(txn, field, &new)?;
    txn.events().name_field(field);
    propagate_fields(txn, (key, &hash), std::iter::once((field, &new[..])))?;
    out.bulk(new);
    Ok(())
}

fn hgetall(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let hash = Hash::open(view, args.bytes()?)?;
    out.map(hash.len());
    Ok(hash.each(view, hash.all(), |field, value| {
        out.bulk(field);
        out.bulk(value);
    })?)
}

fn hkeys(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let hash = Hash::open(view, args.bytes()?)?;
    out.array(hash.len());
    Ok(hash.each_field(view, hash.all(), |field| out.bulk(field))?)
}

fn hvals(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let hash = Hash::open(view, args.bytes()?)?;
    out.array(hash.len());
    Ok(hash.each(view, hash.all(), |_, value| out.bulk(value))?)
}

fn hrandfield(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let key = args.bytes()?;
    let counted = (!args.is_empty()).then(|| Picks::parse(args, "WITHVALUES")).transpose()?;
    let hash = Hash::open(view, key)?;
    let (picks, with_values) = counted.unwrap_or((Picks(1), false));
    match counted {
        Some(_) if with_values => out.aggregate(Aggregate::Pairs, picks.count(hash.len())?),
        Some(_) => out.array(picks.count(hash.len())?),
        None if hash.is_empty() => out.null(),
        None => {}
    }
    let picker = hash.picker(view)?;
    picks.each(view, out, hash.len(), |view, out, ranks| {
        let span = picker.span(view, ranks)?;
        if with_values {
            hash.each(view, span, |field, value| {
                out.pair();
                out.bulk(field);
                out.bulk(value);
            })?;
        } else {
            hash.each_field(view, span, |field| out.bulk(field))?;
        }
        out.check()
    })
}

fn hscan(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let key = args.bytes()?;
    let cursor = scan::cursor(&mut args)?;
    let hash = Hash::open(view, key)?;
    let scan = Scan::parse_unless(hash.is_empty(), cursor, args, scan::Extra::NoValues)?;
    scan.reply(view, hash.len(), out, |view, found| {
        let (span, next) = hash.scan_span(view, scan.cursor, scan.count)?;
        if scan.omits_values {
            hash.each_field(view, span, |field| found.name(field))?;
        } else {
            hash.each(view, span, |field, value| found.pair(field, value))?;
        }
        Ok(next)
    })
}
