//! Sorted sets: taking members from either end.

use thermocline_storage::Direction::{self, Backward, Forward};
use thermocline_storage::types::SortedSet;

use super::Listing;
use crate::families::prelude::*;

const POPPING: &str = "O(log n + count)";

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::write("zpopmin", -2, |txn, args, out| zpop(txn, args, out, Forward)).fast().also_reads()
        .doc("key [count]", "Removes and returns the members with the lowest scores.", POPPING),
    Command::write("zpopmax", -2, |txn, args, out| zpop(txn, args, out, Backward)).fast().also_reads()
        .doc("key [count]", "Removes and returns the members with the highest scores.", POPPING),
    Command::write("zmpop", -4, zmpop).keys(&[Keys::counted(1, Access::ReadWrite)])
        .doc("numkeys key [key ...] MIN | MAX [COUNT count]", "Pops from the first sorted set that has members.", POPPING),
];

/// Replies with `count` members, which `set` must have, and removes them. This ends the command.
fn take(
    txn: &mut Txn<'_>,
    out: &mut Output,
    mut set: SortedSet,
    (direction, count): (Direction, u64),
    listing: Listing,
) -> Outcome {
    let ranks = if direction == Forward { 0..count } else { set.len() - count..set.len() };
    txn.expect_work(count)?;
    listing.members(txn, out, set.members(ranks.clone(), direction))?;
    Ok(set.remove_range(txn, ranks)?)
}

fn zpop(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output, direction: Direction) -> Outcome {
    let key = args.bytes()?;
    let (count, listing) = match args.len() {
        0 => (1, Listing::Flat),
        1 => (args.at_least(0, "ERR value is out of range, must be positive")?, Listing::Paired),
        _ => return Err(Error::SYNTAX),
    };
    let set = txn.sorted_set(key)?;
    let count = count.min(set.len());
    listing.begin(out, count);
    take(txn, out, set, (direction, count), listing)
}

fn first_with_members<'k>(
    txn: &mut Txn<'_>,
    keys: impl Iterator<Item = &'k [u8]>,
) -> Outcome<Option<(&'k [u8], SortedSet)>> {
    for key in keys {
        let set = txn.sorted_set(key)?;
        if !set.is_empty() {
            return Ok(Some((key, set)));
        }
    }
    Ok(None)
}

fn zmpop(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let key_count = args.at_least(1, "ERR numkeys should be greater than 0")?;
    let keys = args.split(key_count as usize).ok_or(Error::SYNTAX)?;
    let direction = match &*Keyword::of(args.bytes()?) {
        b"MIN" => Forward,
        b"MAX" => Backward,
        _ => return Err(Error::SYNTAX),
    };
    let has_count = args.eat("COUNT");
    let count = if has_count { args.at_least(1, "ERR count should be greater than 0")? } else { 1 };
    args.end()?;
    let Some((key, set)) = first_with_members(txn, keys)? else {
        out.null_array();
        return Ok(());
    };
    let count = count.min(set.len());
    out.array(2);
    out.bulk(key);
    Listing::Nested.begin(out, count);
    take(txn, out, set, (direction, count), Listing::Nested)
}
