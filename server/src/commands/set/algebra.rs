//! Union, intersection and difference of sets.

use thermocline_storage::types::Operation::{self, Difference, Intersection, Union};
use thermocline_storage::types::{Algebra, SetBuilder};

use crate::commands::collections::algebra::{
    CARD, COUNTED, INTERSECTING, SUBTRACTING, UNITING, count, limit,
};
use crate::commands::collections::stored::store_result;
use crate::commands::prelude::*;

const ALL: &[Keys] = &[Keys::from(1, Access::Read)];
const TARGET_AND_ALL: &[Keys] = &[Keys::at(1, Access::Write), Keys::from(2, Access::Read)];

const KEYS: &str = "key [key ...]";
const STORE: &str = "destination key [key ...]";

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::read("sunion", -2, |view, args, out| list(view, args, out, Union)).keys(ALL).flags(Flags::UNORDERED_REPLY)
        .unordered()
        .doc(KEYS, "Returns the members that are in any of the sets.", UNITING),
    Command::read("sinter", -2, |view, args, out| list(view, args, out, Intersection))
        .keys(ALL).flags(Flags::UNORDERED_REPLY).unordered()
        .doc(KEYS, "Returns the members that are in all the sets.", INTERSECTING),
    Command::read("sdiff", -2, |view, args, out| list(view, args, out, Difference))
        .keys(ALL).flags(Flags::UNORDERED_REPLY).unordered()
        .doc(KEYS, "Returns the members that only the first set has.", SUBTRACTING),
    Command::write("sunionstore", -3, |txn, args, out| store(txn, args, out, Union))
        .emits("sunionstore").grows().keys(TARGET_AND_ALL).counts_lookups()
        .doc(STORE, "Stores the union of sets.", UNITING),
    Command::write("sinterstore", -3, |txn, args, out| store(txn, args, out, Intersection))
        .emits("sinterstore").grows().keys(TARGET_AND_ALL).counts_lookups()
        .doc(STORE, "Stores the intersection of sets.", INTERSECTING),
    Command::write("sdiffstore", -3, |txn, args, out| store(txn, args, out, Difference))
        .emits("sdiffstore").grows().keys(TARGET_AND_ALL).counts_lookups()
        .doc(STORE, "Stores the difference of sets.", SUBTRACTING),
    Command::read("sunioncard", -3, |view, args, out| card(view, args, out, Union)).keys(COUNTED)
        .doc("numkeys key [key ...] [APPROX] [LIMIT limit]", "Counts the members that are in any of the sets, exactly even with APPROX.", UNITING),
    Command::read("sintercard", -3, |view, args, out| card(view, args, out, Intersection)).keys(COUNTED)
        .doc(CARD, "Counts the members that are in all the sets.", INTERSECTING),
    Command::read("sdiffcard", -3, |view, args, out| card(view, args, out, Difference)).keys(COUNTED)
        .doc(CARD, "Counts the members that only the first set has.", SUBTRACTING),
];

fn list(view: &mut View<'_>, keys: Args<'_>, out: &mut Output, operation: Operation) -> Outcome {
    let algebra = Algebra::open(view, operation, keys, false)?;
    out.deferred(Aggregate::Set, |out| {
        Ok(algebra.run(view, |_, member, _| {
            out.bulk(member);
            Ok(())
        })?)
    })
}

fn store(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output, operation: Operation) -> Outcome {
    let target = args.bytes()?;
    let algebra = Algebra::open(txn, operation, args, false)?;
    store_result(txn, target, out, |txn, target| {
        let mut result = SetBuilder::default();
        algebra.run(txn, |txn, member, _| result.add(txn, member))?;
        Ok(result.store(txn, target)?)
    })
}

fn card(
    view: &mut View<'_>,
    mut args: Args<'_>,
    out: &mut Output,
    operation: Operation,
) -> Outcome {
    let key_count = args.at_least(1, "ERR numkeys should be greater than 0")?;
    let keys = args
        .split(key_count as usize)
        .ok_or("ERR Number of keys can't be greater than number of args")?;
    let limit = limit(args, operation)?;
    let algebra = Algebra::open(view, operation, keys, false)?;
    count(view, out, limit, algebra)
}
