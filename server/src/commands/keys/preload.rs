//! `PRELOAD`, which brings whole keys into memory ahead of need.

use thermocline_storage::types::footprint;

use crate::commands::prelude::*;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    // It can displace what other clients use, so it is `@dangerous`.
    Command::read("preload", 2, preload).metadata().counts_no_lookups().no_script()
        .in_categories(super::DANGEROUS_KEYSPACE)
        .doc("key", "Reads all of a key into the hot tier, and tells whether it exists.", "O(n), read in order"),
];

fn preload(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    if view.is_nested() {
        return Err(Error::NOT_IN_TRANSACTION);
    }
    let entry = view.open(args.bytes()?)?;
    if entry.exists() && !footprint::preload(view, &entry)? {
        return Err("ERR the key does not fit in the hot tier: raise maxmemory".into());
    }
    out.flag(entry.exists());
    Ok(())
}
