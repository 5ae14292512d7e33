//! Sorted sets: taking members from either end.

use thermocline_storage::Direction::{self, Backward, Forward};
use thermocline_storage::Kind;
use thermocline_storage::types::SortedSet;

use super::listing::Listing;
use crate::commands::collections::ordered::multi_pop;
use crate::commands::prelude::*;
use crate::state::events::blocking::{Block, Timeout};

const POPPING: &str = "O(log n + count)";
const BEFORE_TIMEOUT: &[Keys] = &[Keys::span(1, -2, 1, Access::ReadWrite)];

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::write("zpopmin", -2, |txn, args, out| zpop(txn, args, out, Forward)).emits("zpopmin").fast().also_reads()
        .doc("key [count]", "Removes and returns the members with the lowest scores.", POPPING),
    Command::write("zpopmax", -2, |txn, args, out| zpop(txn, args, out, Backward)).emits("zpopmax").fast().also_reads()
        .doc("key [count]", "Removes and returns the members with the highest scores.", POPPING),
    Command::write("zmpop", -4, zmpop).emits_only_by_handler().keys(&[Keys::counted(1, Access::ReadWrite)])
        .doc("numkeys key [key ...] <MIN | MAX> [COUNT count]", "Pops from the first sorted set that has members.", POPPING),
    Command::write("bzpopmin", -3, |txn, args, out| bzpop(txn, args, out, Forward))
        .emits("zpopmin").fast().keys(BEFORE_TIMEOUT).blocking()
        .doc("key [key ...] timeout", "Pops the member with the lowest score, or waits for one.", "O(log n)"),
    Command::write("bzpopmax", -3, |txn, args, out| bzpop(txn, args, out, Backward))
        .emits("zpopmax").fast().keys(BEFORE_TIMEOUT).blocking()
        .doc("key [key ...] timeout", "Pops the member with the highest score, or waits for one.", "O(log n)"),
    Command::write("bzmpop", -5, bzmpop).emits_only_by_handler().keys(&[Keys::counted(2, Access::ReadWrite)]).blocking()
        .doc("timeout numkeys key [key ...] <MIN | MAX> [COUNT count]", "Pops from the first sorted set that has members, or waits for one.", POPPING),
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
    txn.events().set(if direction == Forward { "zpopmin" } else { "zpopmax" });
    listing.members(txn, out, set.members(ranks.clone(), direction))?;
    Ok(set.remove_range(txn, ranks)?)
}

fn zpop(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output, direction: Direction) -> Outcome {
    let (key, count) = (args.bytes()?, args.optional_count()?);
    let (set, listing) =
        (SortedSet::open(txn, key)?, count.map_or(Listing::Flat, |_| Listing::Paired));
    let count = count.unwrap_or(1).min(set.len());
    listing.begin(out, count);
    take(txn, out, set, (direction, count), listing)
}

fn first_with_members<'k>(
    view: &mut View<'_>,
    keys: Args<'k>,
) -> Outcome<Option<(&'k [u8], SortedSet)>> {
    view.prefetch_keys(keys.clone())?;
    for key in keys {
        let set = SortedSet::open(view, key)?;
        if !set.is_empty() {
            return Ok(Some((key, set)));
        }
    }
    Ok(None)
}

fn end(args: &mut Args<'_>) -> Outcome<Direction> {
    match args.keyword().as_deref() {
        Some(b"MIN") => Ok(Forward),
        Some(b"MAX") => Ok(Backward),
        _ => Err(Error::SYNTAX),
    }
}

/// Sends replicas a plain pop from the key that was served, since older servers lack `ZMPOP`.
fn propagate_pop(txn: &mut Txn<'_>, key: &[u8], direction: Direction, count: u64) {
    let name = if direction == Forward { b"ZPOPMIN" } else { b"ZPOPMAX" };
    propagate_as!(txn, name, key, digits(count));
}

/// Tells whether there was anything to pop. If not, nothing is replied.
fn take_from_first(
    txn: &mut Txn<'_>,
    out: &mut Output,
    (keys, direction, count): (Args<'_>, Direction, u64),
) -> Outcome<bool> {
    let Some((key, set)) = first_with_members(txn, keys)? else { return Ok(false) };
    let count = count.min(set.len());
    propagate_pop(txn, key, direction, count);
    out.array(2);
    out.bulk(key);
    Listing::Nested.begin(out, count);
    take(txn, out, set, (direction, count), Listing::Nested).map(|()| true)
}

fn zmpop(txn: &mut Txn<'_>, args: Args<'_>, out: &mut Output) -> Outcome {
    if !take_from_first(txn, out, multi_pop(args, end)?)? {
        out.null_array();
    }
    Ok(())
}

fn bzmpop(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let timeout = args.bytes()?;
    let pop = multi_pop(args, end)?;
    let timeout = Timeout::seconds(timeout)?;
    let keys = pop.0.clone();
    if take_from_first(txn, out, pop)? {
        return Ok(());
    }
    Block::on(keys, Kind::SortedSet, timeout).wait(out)
}

fn bzpop(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output, direction: Direction) -> Outcome {
    let keys = args.split(args.len() - 1).ok_or(Error::Arity)?;
    let timeout = Timeout::seconds(args.bytes()?)?;
    let Some((key, set)) = first_with_members(txn, keys.clone())? else {
        return Block::on(keys, Kind::SortedSet, timeout).wait(out);
    };
    propagate_pop(txn, key, direction, 1);
    out.array(3);
    out.bulk(key);
    take(txn, out, set, (direction, 1), Listing::Flat)
}
