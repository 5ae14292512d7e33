//! Union, intersection and difference, of sets and of sorted sets.

use thermocline_proto::number::parse_f64;
use thermocline_proto::number::parse_i64;
use thermocline_storage::types::Operation::{
    Difference, Intersection, Union, {self},
};
use thermocline_storage::types::{Algebra, Combine, SetBuilder, SortedSetBuilder};

use crate::commands::prelude::*;
use crate::commands::sorted_set::Listing;

const UNITING: &str = "O(n log n) for n members in all";
const INTERSECTING: &str = "O(m log n) for each key, where the smallest has m members";
const SUBTRACTING: &str = "O(m log n) for each key, where the first has m members";

const ALL: &[Keys] = &[Keys::from(1, Access::Read)];
const TARGET_AND_ALL: &[Keys] = &[Keys::at(1, Access::Write), Keys::from(2, Access::Read)];
const COUNTED: &[Keys] = &[Keys::counted(1, Access::Read)];
const TARGET_AND_COUNTED: &[Keys] = &[Keys::at(1, Access::Write), Keys::counted(2, Access::Read)];

const KEYS: &str = "key [key ...]";
const STORE: &str = "destination key [key ...]";
const CARD: &str = "numkeys key [key ...] [LIMIT limit]";
const WEIGHTED: &str = "numkeys key [key ...] [WEIGHTS weight [weight ...]] [AGGREGATE <SUM | MIN | MAX>] [WITHSCORES]";
const WEIGHTED_STORE: &str =
    "destination numkeys key [key ...] [WEIGHTS weight [weight ...]] [AGGREGATE <SUM | MIN | MAX>]";

/// The first number is the count of keys, and the weights come after those keys.
const DECIMAL_WEIGHTS: Rewrite = Rewrite::InDecimal(|request, place| {
    let key_count = request.get(2).and_then(parse_i64).unwrap_or(0).max(0);
    place > key_count as usize
});

#[rustfmt::skip]
pub const SET_COMMANDS: &[Command] = &[
    Command::read("sunion", -2, |txn, args, out| list(txn, args, out, Union)).keys(ALL).flags(Flags::UNORDERED_REPLY)
        .doc(KEYS, "Returns the members that are in any of the sets.", UNITING),
    Command::read("sinter", -2, |txn, args, out| list(txn, args, out, Intersection)).keys(ALL).flags(Flags::UNORDERED_REPLY)
        .doc(KEYS, "Returns the members that are in all the sets.", INTERSECTING),
    Command::read("sdiff", -2, |txn, args, out| list(txn, args, out, Difference)).keys(ALL).flags(Flags::UNORDERED_REPLY)
        .doc(KEYS, "Returns the members that only the first set has.", SUBTRACTING),
    Command::write("sunionstore", -3, |txn, args, out| store(txn, args, out, Union)).emits("sunionstore").grows().keys(TARGET_AND_ALL).counts_lookups()
        .doc(STORE, "Stores the union of sets.", UNITING),
    Command::write("sinterstore", -3, |txn, args, out| store(txn, args, out, Intersection)).emits("sinterstore").grows().keys(TARGET_AND_ALL).counts_lookups()
        .doc(STORE, "Stores the intersection of sets.", INTERSECTING),
    Command::write("sdiffstore", -3, |txn, args, out| store(txn, args, out, Difference)).emits("sdiffstore").grows().keys(TARGET_AND_ALL).counts_lookups()
        .doc(STORE, "Stores the difference of sets.", SUBTRACTING),
    Command::read("sintercard", -3, sintercard).keys(COUNTED)
        .doc(CARD, "Counts the members that are in all the sets.", INTERSECTING),
];

#[rustfmt::skip]
pub const SORTED_SET_COMMANDS: &[Command] = &[
    Command::read("zunion", -3, |txn, args, out| list_scored(txn, args, out, Union)).keys(COUNTED)
        .doc(WEIGHTED, "Returns the members that are in any of the keys.", UNITING),
    Command::read("zinter", -3, |txn, args, out| list_scored(txn, args, out, Intersection)).keys(COUNTED)
        .doc(WEIGHTED, "Returns the members that are in all the keys.", INTERSECTING),
    Command::read("zdiff", -3, |txn, args, out| list_scored(txn, args, out, Difference)).keys(COUNTED)
        .doc("numkeys key [key ...] [WITHSCORES]", "Returns the members that only the first key has.", SUBTRACTING),
    Command::write("zunionstore", -4, |txn, args, out| store_scored(txn, args, out, Union)).emits("zunionstore").grows().keys(TARGET_AND_COUNTED).counts_lookups().propagated(DECIMAL_WEIGHTS)
        .doc(WEIGHTED_STORE, "Stores the union of sorted sets.", UNITING),
    Command::write("zinterstore", -4, |txn, args, out| store_scored(txn, args, out, Intersection)).emits("zinterstore").grows().keys(TARGET_AND_COUNTED).counts_lookups().propagated(DECIMAL_WEIGHTS)
        .doc(WEIGHTED_STORE, "Stores the intersection of sorted sets.", INTERSECTING),
    Command::write("zdiffstore", -4, |txn, args, out| store_scored(txn, args, out, Difference)).emits("zdiffstore").grows().keys(TARGET_AND_COUNTED).counts_lookups()
        .doc("destination numkeys key [key ...]", "Stores the difference of sorted sets.", SUBTRACTING),
    Command::read("zintercard", -3, zintercard).keys(COUNTED)
        .doc(CARD, "Counts the members that are in all the keys.", INTERSECTING),
];

fn list(txn: &mut View<'_>, keys: Args<'_>, out: &mut Output, operation: Operation) -> Outcome {
    let algebra = Algebra::open(txn, operation, keys, false)?;
    out.deferred(Aggregate::Set, |out| {
        Ok(algebra.run(txn, |_, member, _| {
            out.bulk(member);
            Ok(())
        })?)
    })
}

fn store(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output, operation: Operation) -> Outcome {
    let (target, algebra) = (args.bytes()?, Algebra::open(txn, operation, args, false)?);
    let (mut target, mut result) = (txn.open_target(target)?, SetBuilder::new(txn));
    algebra.run(txn, |txn, member, _| result.add(txn, member))?;
    out.integer(result.store(txn, &mut target)?);
    Ok(())
}

/// Reads any number of `LIMIT limit`, of which the last counts.
fn limit(mut args: Args<'_>) -> Outcome<u64> {
    let mut limit = 0;
    while args.len() >= 2 && args.eat("LIMIT") {
        limit = args.at_least(0, "ERR LIMIT can't be negative")?;
    }
    args.end().map(|()| if limit == 0 { u64::MAX } else { limit })
}

fn count(txn: &mut View<'_>, out: &mut Output, limit: u64, mut algebra: Algebra<'_>) -> Outcome {
    algebra.limit = limit;
    out.integer(algebra.run(txn, |_, _, _| Ok(()))?);
    Ok(())
}

fn sintercard(txn: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let key_count = args.at_least(1, "ERR numkeys should be greater than 0")?;
    let keys = args
        .split(key_count as usize)
        .ok_or("ERR Number of keys can't be greater than number of args")?;
    let (limit, algebra) = (limit(args)?, Algebra::open(txn, Intersection, keys, false)?);
    count(txn, out, limit, algebra)
}

fn zintercard(txn: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let algebra = open_scored(txn, &mut args, Intersection)?;
    count(txn, out, limit(args)?, algebra)
}

/// Reads `numkeys key [key ...]`. As in Redis, a wrong type outranks a bad option.
fn open_scored<'a>(
    txn: &mut View<'_>,
    args: &mut Args<'a>,
    operation: Operation,
) -> Outcome<Algebra<'a>> {
    let key_count = args.integer()?;
    if key_count < 1 {
        let command = args.command;
        return Err(format!("ERR at least 1 input key is needed for '{command}' command").into());
    }
    let keys = args.split(key_count as usize).ok_or(Error::SYNTAX)?;
    Ok(Algebra::open(txn, operation, keys, true)?)
}

/// Reads the keys and the options, and tells whether scores were asked for.
fn parse_scored<'a>(
    txn: &mut View<'_>,
    mut args: Args<'a>,
    operation: Operation,
) -> Outcome<(Algebra<'a>, bool)> {
    let (mut algebra, mut with_scores) = (open_scored(txn, &mut args, operation)?, false);
    while let Some(keyword) = args.keyword() {
        match &*keyword {
            b"WITHSCORES" if !args.command.ends_with("store") => with_scores = true,
            _ if operation == Difference => return Err(Error::SYNTAX),
            b"WEIGHTS" => {
                let given = args.split(algebra.weights().len()).ok_or(Error::SYNTAX)?;
                for (weight, given) in algebra.weights().zip(given) {
                    *weight = parse_f64(given).ok_or("ERR weight value is not a float")?;
                }
            }
            b"AGGREGATE" => {
                algebra.combine = match args.keyword().as_deref() {
                    Some(b"SUM") => Combine::Sum,
                    Some(b"MIN") => Combine::Min,
                    Some(b"MAX") => Combine::Max,
                    // Only newer servers offer this to their clients.
                    Some(b"COUNT") if txn.is_applying() => Combine::Count,
                    _ => return Err(Error::SYNTAX),
                }
            }
            _ => return Err(Error::SYNTAX),
        }
    }
    Ok((algebra, with_scores))
}

fn gather(txn: &mut View<'_>, algebra: Algebra<'_>) -> Outcome<(u64, SortedSetBuilder)> {
    let mut result = SortedSetBuilder::new(txn);
    Ok((algebra.run(txn, |txn, member, score| result.add(txn, member, score))?, result))
}

fn list_scored(
    txn: &mut View<'_>,
    args: Args<'_>,
    out: &mut Output,
    operation: Operation,
) -> Outcome {
    let (algebra, with_scores) = parse_scored(txn, args, operation)?;
    let (listing, (len, result)) = (Listing::with_scores_if(with_scores), gather(txn, algebra)?);
    listing.begin(out, len);
    result.each(txn, |member, score| {
        listing.member(out, member, score);
        out.check()
    })
}

fn store_scored(
    txn: &mut Txn<'_>,
    mut args: Args<'_>,
    out: &mut Output,
    operation: Operation,
) -> Outcome {
    let (target, (algebra, _)) = (args.bytes()?, parse_scored(txn, args, operation)?);
    let mut target = txn.open_target(target)?;
    out.integer(gather(txn, algebra)?.1.store(txn, &mut target)?);
    Ok(())
}
