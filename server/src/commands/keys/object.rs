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
        .keys(KEY).counts_no_lookups().varies()
        .doc("key", "Tells whether a value is packed in its key's row, by Redis's names for encodings.", "O(1)"),
    Command::read("object|refcount", 3, |view, args, out| describe(view, args, out, refcount))
        .keys(KEY).counts_no_lookups().varies()
        .doc("key", "Returns 1, since keys never share a value.", "O(1)"),
    Command::read("object|freq", 3, |view, args, out| describe(view, args, out, frequency))
        .keys(KEY).counts_no_lookups().varies()
        .doc("key", "Returns how often a key is used, on Redis's logarithmic scale. It needs an `lfu` policy.", "O(1)"),
    Command::read("object|idletime", 3, |view, args, out| describe(view, args, out, idle_time))
        .keys(KEY).counts_no_lookups().varies()
        .doc("key", "Returns the seconds since a key was used. It needs an `lru` or `lrm` policy.", "O(1)"),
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
const IDLE_TIME_UNDER_LFU: Error = Error::fixed(
    "ERR An LFU maxmemory policy is selected, idle time not tracked. Please note that when \
     switching between policies at runtime LRU and LFU data will take some time to adjust.",
);
const NO_IDLE_TIME: Error = Error::fixed(
    "ERR An LRU maxmemory policy is not selected, idle time not tracked. volatile-lru tracks it \
     for all keys, and evicts only those with a time to live, once the disk is full.",
);

const DEFAULT_SAMPLES: u64 = 5;

fn describe(
    view: &mut View<'_>,
    mut args: Args<'_>,
    out: &mut Output,
    reply: fn(&mut View<'_>, Entry, &mut Output) -> Outcome,
) -> Outcome {
    let entry = view.inspect(args.bytes()?)?;
    if !entry.exists() {
        out.null();
        return Ok(());
    }
    reply(view, entry, out)
}

fn ranks_by_frequency(view: &View<'_>) -> bool {
    view.options().eviction.is_some_and(|eviction| eviction.ranking == Ranking::Frequency)
}

fn frequency(view: &mut View<'_>, entry: Entry, out: &mut Output) -> Outcome {
    if !ranks_by_frequency(view) {
        return Err(NO_FREQUENCY);
    }
    out.integer(logarithmic_counter(view.use_of(&entry)?.ok_or(NO_FREQUENCY)?.count));
    Ok(())
}

/// What Redis's counter would be after `uses`, at its default `lfu-log-factor`. It starts at 5 as the
/// key is created, and each further step takes ten more uses than the one before. As the last use
/// fades, the counter sinks to 0.
fn logarithmic_counter(uses: f64) -> u8 {
    const START: f64 = 5.0;
    let later_uses = uses.round() - 1.0;
    if later_uses < 0.0 {
        return (START + uses.log2()) as u8;
    }
    // The inverse of `later_uses = 5 * steps * steps - 4 * steps`.
    let steps = (4.0 + (16.0 + 20.0 * later_uses).sqrt()) / 10.0;
    (START + steps) as u8
}

fn idle_time(view: &mut View<'_>, entry: Entry, out: &mut Output) -> Outcome {
    if ranks_by_frequency(view) {
        return Err(IDLE_TIME_UNDER_LFU);
    }
    out.integer(view.use_of(&entry)?.ok_or(NO_IDLE_TIME)?.idle / 1000);
    Ok(())
}

fn refcount(_: &mut View<'_>, _: Entry, out: &mut Output) -> Outcome {
    out.integer(1);
    Ok(())
}

fn encoding(_: &mut View<'_>, entry: Entry, out: &mut Output) -> Outcome {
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
    match view.inspect(key)? {
        entry if entry.exists() => out.integer(value::estimate_size(view, &entry, samples)?),
        _ => out.null(),
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_counter_follows_redis_s_scale() {
        let uses = [0.0, 0.2, 1.0, 1.99, 12.0, 13.0, 1000.0, 100_000.0, 1e6];
        assert_eq!(uses.map(logarithmic_counter), [0, 2, 5, 6, 6, 7, 19, 146, 255]);
    }
}
