//! The commands about the keys in a slot. Another node's slot has none.

use std::cmp::Reverse;

use thermocline_proto::slot::{SLOT_COUNT, key_slot};
use thermocline_storage::slots;
use thermocline_storage::types::value;

use super::{member, slot_range};
use crate::commands::prelude::*;
use crate::state::command::Scope;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::control("cluster|keyslot", 3, keyslot).served_when_stale()
        .doc("key", "Returns a key's slot.", ""),
    Command::control("cluster|countkeysinslot", 3, count_keys).served_when_stale()
        .doc("slot", "Counts the keys in a slot, exactly.", "O(1)"),
    Command::detachable("cluster|getkeysinslot", 4, get_keys).served_when_stale().varies()
        .doc("slot count", "Lists keys in a slot.", "O(count)"),
    Command::control("cluster|slot-stats", -4, slot_stats).served_when_stale().varies().fans_out("all_shards", "")
        .doc("<SLOTSRANGE start-slot end-slot | ORDERBY metric [LIMIT limit] [ASC | DESC]>", "Gives the key-count of each of the shard's slots.", "O(slots)"),
    Command::detachable("cluster|slot-sizes", 4, slot_sizes).flags(Flags::ADMIN).served_when_stale()
        .doc("start-slot end-slot", "Estimates the bytes in each slot of a range, before compression.", "Up to 64 keys for each slot"),
];

fn keyslot(context: &mut Context<'_, '_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    member(context.server)?;
    out.integer(key_slot(args.bytes()?));
    Ok(())
}

fn as_slot(number: i64) -> Option<u16> {
    u16::try_from(number).ok().filter(|slot| *slot < SLOT_COUNT)
}

fn count_keys(context: &mut Context<'_, '_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    member(context.server)?;
    let slot = as_slot(args.integer()?).ok_or("ERR Invalid slot")?;
    out.integer(slots::counts(context.txn, slot).keys);
    Ok(())
}

fn get_keys(
    Scope { server, txn, .. }: &mut Scope<'_, '_>,
    mut args: Args<'_>,
    out: &mut Output,
) -> Outcome {
    member(server)?;
    let wanted = as_slot(args.integer()?).zip(u64::try_from(args.integer()?).ok());
    let (slot, most) = wanted.ok_or("ERR Invalid slot or number of keys")?;
    out.deferred(Aggregate::Array, |out| {
        let (mut count, most) = (0, most.min(slots::counts(txn, slot).keys));
        slots::each_stored(txn, slot, most, |_, entry| {
            out.bulk(entry.name());
            count += 1;
            Ok(())
        })?;
        Ok(count)
    })
}

fn slot_stats(context: &mut Context<'_, '_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let shard = member(context.server)?.cluster.view().shard.clone();
    let mut counts =
        Vec::from_iter(shard.slots.iter().map(|it| (it, slots::counts(context.txn, it).keys)));
    if args.len() == 3 && args.eat("SLOTSRANGE") {
        let range = slot_range(&mut args)?;
        counts.retain(|(slot, _)| range.contains(slot));
    } else if args.eat("ORDERBY") {
        if !args.eat("KEY-COUNT") {
            return Err("ERR Unrecognized sort metric for ORDERBY.".into());
        }
        let (mut limit, mut is_ascending) = (16, false);
        while let Some(option) = args.keyword() {
            match &*option {
                b"LIMIT" => limit = args.integer()?,
                b"ASC" | b"DESC" => is_ascending = *option == *b"ASC",
                _ => return Err(Error::SYNTAX),
            }
        }
        if !(1..=SLOT_COUNT.into()).contains(&limit) {
            return Err(
                "ERR Limit has to lie in between 1 and 16384 (maximum number of slots).".into()
            );
        }
        counts.sort_by_key(|(_, keys)| Reverse(if is_ascending { !*keys } else { *keys }));
        counts.truncate(limit as usize);
    } else {
        return Err(args.bad_subcommand());
    }
    out.array(counts.len() as u64);
    for (slot, keys) in counts {
        out.array(2);
        out.integer(slot);
        out.map(1);
        out.bulk("key-count");
        out.integer(keys);
    }
    Ok(())
}

fn slot_sizes(
    Scope { server, txn, .. }: &mut Scope<'_, '_>,
    mut args: Args<'_>,
    out: &mut Output,
) -> Outcome {
    member(server)?;
    let range = slot_range(&mut args)?;
    txn.set_no_touch(true);
    out.array(range.len() as u64);
    for slot in range {
        out.integer(value::estimate_slot_size(txn, slot)?);
    }
    Ok(())
}
