//! How a key is stored, and how much it takes.

use thermocline_proto::number::parse_i64;
use thermocline_storage::types::{Set, StringValue, value};
use thermocline_storage::{Entry, Kind, Ranking};

use crate::commands::help::help;
use crate::commands::prelude::*;

const KEY: &[Keys] = &[Keys::at(2, Access::Metadata)];

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::read("object|encoding", 3, |txn, args, out| describe(txn, args, out, encoding)).keys(KEY).counts_no_lookups()
        .doc("key", "Tells whether a value is packed in its key's row, by Redis's names for encodings.", "O(1)"),
    Command::read("object|refcount", 3, |txn, args, out| describe(txn, args, out, refcount)).keys(KEY).counts_no_lookups()
        .doc("key", "Returns 1, since keys never share a value.", "O(1)"),
    Command::read("object|freq", 3, frequency).keys(KEY).counts_no_lookups()
        .doc("key", "Fails, since uses are counted only for eviction.", "O(1)"),
    Command::read("object|idletime", 3, |txn, args, out| describe(txn, args, out, |_, _| Err(NO_IDLE_TIME))).keys(KEY).counts_no_lookups()
        .doc("key", "Fails, since the time of a key's last use is kept only for eviction.", "O(1)"),
    Command::control("object|help", 2, help).always_served()
        .doc("", "Lists the subcommands.", ""),
];

#[rustfmt::skip]
pub const MEMORY_COMMANDS: &[Command] = &[
    Command::read("memory|usage", -3, usage).keys(KEY).counts_no_lookups().uncategorized()
        .doc("key [SAMPLES count]", "Estimates a key's bytes before compression, on whichever tier it is.", "O(log n) for each sample"),
    Command::control("memory|help", 2, help).uncategorized().always_served()
        .doc("", "Lists the subcommands.", ""),
];

/// What Redis says too, unless it evicts by frequency.
const NO_FREQUENCY: Error = Error::fixed(
    "ERR An LFU maxmemory policy is not selected, access frequency not tracked. Please note that \
     when switching between policies at runtime LRU and LFU data will take some time to adjust.",
);
const HIDDEN_FREQUENCY: Error = Error::fixed("ERR access frequency is kept for eviction alone");
const NO_IDLE_TIME: Error =
    Error::fixed("ERR idle time not tracked: times of use are kept for eviction alone");

const EMBEDDED_STRING_LEN_MAX: usize = 44;
const DEFAULT_SAMPLES: u64 = 5;

fn describe(
    txn: &mut View<'_>,
    mut args: Args<'_>,
    out: &mut Output,
    reply: fn(Entry, &mut Output) -> Outcome,
) -> Outcome {
    let entry = txn.open(args.bytes()?)?;
    if !entry.exists() {
        out.null();
        return Ok(());
    }
    reply(entry, out)
}

fn frequency(txn: &mut View<'_>, args: Args<'_>, out: &mut Output) -> Outcome {
    match txn.options().eviction.map(|eviction| eviction.ranking) {
        Some(Ranking::Frequency) => describe(txn, args, out, |_, _| Err(HIDDEN_FREQUENCY)),
        _ => describe(txn, args, out, |_, _| Err(NO_FREQUENCY)),
    }
}

fn refcount(_: Entry, out: &mut Output) -> Outcome {
    out.integer(1);
    Ok(())
}

fn encoding(entry: Entry, out: &mut Output) -> Outcome {
    let (kind, is_packed) = (entry.kind().ok_or(Error::NO_SUCH_KEY)?, !entry.is_sub_keyed());
    out.bulk(match kind {
        Kind::String => match StringValue::of(entry)?.inline_bytes() {
            Some(bytes) if parse_i64(bytes).is_some() => "int",
            Some(bytes) if bytes.len() <= EMBEDDED_STRING_LEN_MAX => "embstr",
            _ => "raw",
        },
        Kind::Stream => "stream",
        Kind::Hash if is_packed && entry.element_deadline().is_some() => "listpackex",
        Kind::Set if is_packed && Set::of(entry)?.is_in_numeric_order() => "intset",
        _ if is_packed => "listpack",
        Kind::Hash | Kind::Set => "hashtable",
        Kind::SortedSet => "skiplist",
        Kind::List => "quicklist",
    });
    Ok(())
}

fn usage(txn: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let (key, mut samples) = (args.bytes()?, DEFAULT_SAMPLES);
    while args.eat("SAMPLES") {
        samples = match args.integer()? {
            ..0 => return Err(Error::SYNTAX),
            0 => u64::MAX,
            count => count as u64,
        };
    }
    args.end()?;
    match txn.open(key)? {
        entry if entry.exists() => out.integer(value::estimate_size(txn, &entry, samples)?),
        _ => out.null(),
    }
    Ok(())
}
