//! How a key is stored, and how much it takes.

use thermocline_storage::types::value;
use thermocline_storage::{Entry, Ranking};

use crate::commands::help::help;
use crate::commands::prelude::*;
use crate::state::command;

const KEY: &[Keys] = &[Keys::at(2, Access::Metadata)];

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::read("object|encoding", 3, |view, args, out| describe(view, args, out, encoding))
        .keys(KEY).counts_no_lookups()
        .doc("key", "Tells whether a value is packed in its key's row, by Redis's names for encodings.", "O(1)"),
    Command::read("object|refcount", 3, |view, args, out| describe(view, args, out, refcount))
        .keys(KEY).counts_no_lookups()
        .doc("key", "Returns 1, since keys never share a value.", "O(1)"),
    Command::read("object|freq", 3, frequency).keys(KEY).counts_no_lookups()
        .doc("key", "Fails, since uses are counted only for eviction.", "O(1)"),
    Command::read("object|idletime", 3, |view, args, out| describe(view, args, out, |_, _| Err(NO_IDLE_TIME)))
        .keys(KEY).counts_no_lookups()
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

/// The error of `OBJECT FREQ`. Redis gives it too, unless it evicts by frequency.
const NO_FREQUENCY: Error = Error::fixed(
    "ERR An LFU maxmemory policy is not selected, access frequency not tracked. Please note that \
     when switching between policies at runtime LRU and LFU data will take some time to adjust.",
);
const HIDDEN_FREQUENCY: Error = Error::fixed("ERR access frequency is kept for eviction alone");
const NO_IDLE_TIME: Error =
    Error::fixed("ERR idle time not tracked: times of use are kept for eviction alone");

const DEFAULT_SAMPLES: u64 = 5;

fn describe(
    view: &mut View<'_>,
    mut args: Args<'_>,
    out: &mut Output,
    reply: fn(Entry, &mut Output) -> Outcome,
) -> Outcome {
    let entry = view.open(args.bytes()?)?;
    if !entry.exists() {
        out.null();
        return Ok(());
    }
    reply(entry, out)
}

fn frequency(view: &mut View<'_>, args: Args<'_>, out: &mut Output) -> Outcome {
    match view.options().eviction.map(|eviction| eviction.ranking) {
        Some(Ranking::Frequency) => describe(view, args, out, |_, _| Err(HIDDEN_FREQUENCY)),
        _ => describe(view, args, out, |_, _| Err(NO_FREQUENCY)),
    }
}

fn refcount(_: Entry, out: &mut Output) -> Outcome {
    out.integer(1);
    Ok(())
}

fn encoding(entry: Entry, out: &mut Output) -> Outcome {
    let kind = entry.kind().ok_or(Error::NO_SUCH_KEY)?;
    out.bulk((command::data_type(kind).encoding)(entry)?);
    Ok(())
}

fn usage(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let key = args.bytes()?;
    let mut samples = DEFAULT_SAMPLES;
    while args.eat("SAMPLES") {
        samples = match args.integer()? {
            ..0 => return Err(Error::SYNTAX),
            0 => u64::MAX,
            count => count as u64,
        };
    }
    args.end()?;
    match view.open(key)? {
        entry if entry.exists() => out.integer(value::estimate_size(view, &entry, samples)?),
        _ => out.null(),
    }
    Ok(())
}
