//! Union, intersection and difference of sorted sets.

use thermocline_proto::number::{parse_f64, parse_i64};
use thermocline_storage::Entry;
use thermocline_storage::types::Operation::{self, Difference, Intersection, Union};
use thermocline_storage::types::{Algebra, Combine, SortedSetBuilder};

use super::listing::Listing;
use crate::commands::collections::algebra::{
    CARD, COUNTED, INTERSECTING, SUBTRACTING, UNITING, count, limit,
};
use crate::commands::collections::stored::{store_and_send_result, store_result};
use crate::commands::prelude::*;

const TARGET_AND_COUNTED: &[Keys] = &[Keys::at(1, Access::Write), Keys::counted(2, Access::Read)];

const WEIGHTED: &str = "numkeys key [key ...] [WEIGHTS weight [weight ...]] [AGGREGATE <SUM | MIN | MAX | COUNT>] [WITHSCORES]";
const WEIGHTED_STORE: &str = "destination numkeys key [key ...] [WEIGHTS weight [weight ...]] [AGGREGATE <SUM | MIN | MAX | COUNT>]";

/// Marks the weights as floats to send to replicas in decimal. They follow `numkeys` and the keys.
const DECIMAL_WEIGHTS: Rewrite = Rewrite::InDecimal(|request, place| {
    let key_count = request.get(2).and_then(parse_i64).unwrap_or(0).max(0);
    place > key_count as usize
});

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::read("zunion", -3, |view, args, out| list(view, args, out, Union)).keys(COUNTED)
        .doc(WEIGHTED, "Returns the members that are in any of the keys.", UNITING),
    Command::read("zinter", -3, |view, args, out| list(view, args, out, Intersection)).keys(COUNTED)
        .doc(WEIGHTED, "Returns the members that are in all the keys.", INTERSECTING),
    Command::read("zdiff", -3, |view, args, out| list(view, args, out, Difference)).keys(COUNTED)
        .doc("numkeys key [key ...] [WITHSCORES]", "Returns the members that only the first key has.", SUBTRACTING),
    Command::write("zunionstore", -4, |txn, args, out| store(txn, args, out, Union))
        .emits("zunionstore").grows().keys(TARGET_AND_COUNTED).counts_lookups().propagated(DECIMAL_WEIGHTS)
        .doc(WEIGHTED_STORE, "Stores the union of sorted sets.", UNITING),
    Command::write("zinterstore", -4, |txn, args, out| store(txn, args, out, Intersection))
        .emits("zinterstore").grows().keys(TARGET_AND_COUNTED).counts_lookups().propagated(DECIMAL_WEIGHTS)
        .doc(WEIGHTED_STORE, "Stores the intersection of sorted sets.", INTERSECTING),
    Command::write("zdiffstore", -4, |txn, args, out| store(txn, args, out, Difference))
        .emits("zdiffstore").grows().keys(TARGET_AND_COUNTED).counts_lookups()
        .doc("destination numkeys key [key ...]", "Stores the difference of sorted sets.", SUBTRACTING),
    Command::read("zintercard", -3, zintercard).keys(COUNTED)
        .doc(CARD, "Counts the members that are in all the keys.", INTERSECTING),
];

fn zintercard(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let algebra = open(view, &mut args, Intersection)?;
    count(view, out, limit(args, Intersection)?, algebra)
}

/// Reads `numkeys key [key ...]`. As in Redis, a wrong type is reported before a bad option.
fn open<'a>(
    view: &mut View<'_>,
    args: &mut Args<'a>,
    operation: Operation,
) -> Outcome<Algebra<'a>> {
    let key_count = args.integer()?;
    if key_count < 1 {
        let command = args.command;
        return Err(format!("ERR at least 1 input key is needed for '{command}' command").into());
    }
    let keys = args.split(key_count as usize).ok_or(Error::SYNTAX)?;
    Ok(Algebra::open(view, operation, keys, true)?)
}

/// Reads the keys and the options, and tells whether scores were asked for.
fn parse<'a>(
    view: &mut View<'_>,
    mut args: Args<'a>,
    operation: Operation,
    takes_withscores: bool,
) -> Outcome<(Algebra<'a>, bool)> {
    let mut algebra = open(view, &mut args, operation)?;
    let mut with_scores = false;
    while let Some(keyword) = args.keyword() {
        match &*keyword {
            b"WITHSCORES" if takes_withscores => with_scores = true,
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
                    Some(b"COUNT") => Combine::Count,
                    _ => return Err(Error::SYNTAX),
                }
            }
            _ => return Err(Error::SYNTAX),
        }
    }
    Ok((algebra, with_scores))
}

fn gather(view: &mut View<'_>, algebra: Algebra<'_>) -> Outcome<(u64, SortedSetBuilder)> {
    let mut result = SortedSetBuilder::new(view);
    Ok((algebra.run(view, |view, member, score| result.add(view, member, score))?, result))
}

fn list(view: &mut View<'_>, args: Args<'_>, out: &mut Output, operation: Operation) -> Outcome {
    let (algebra, with_scores) = parse(view, args, operation, true)?;
    let listing = Listing::with_scores_if(with_scores);
    let (len, result) = gather(view, algebra)?;
    listing.begin(out, len);
    result.each(view, |member, score| {
        listing.member(out, member, score);
        out.check()
    })
}

fn store(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output, operation: Operation) -> Outcome {
    let key = args.bytes()?;
    let (algebra, _) = parse(txn, args, operation, false)?;
    let is_counting = algebra.combine == Combine::Count;
    let compute =
        |txn: &mut Txn<'_>, target: &mut Entry| Ok(gather(txn, algebra)?.1.store(txn, target)?);
    if is_counting {
        // Valkey and Redis before 8.8 lack `AGGREGATE COUNT`.
        store_and_send_result(txn, key, out, compute)
    } else {
        store_result(txn, key, out, compute)
    }
}
