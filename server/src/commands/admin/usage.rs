//! `USAGE`, which gives the figures that `thermocline usage` adds up.

use thermocline_storage::types::footprint;

use crate::commands::collections::scan;
use crate::commands::help::help;
use crate::commands::prelude::*;
use crate::state::command::Scope;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::detachable("usage|keys", 4, keys).flags(Flags::ADMIN)
        .doc("cursor count", "Walks the keys as SCAN does. Gives each one's name, type, bytes on disk, bytes of its own row in memory, and the id of its collection or 0.", "O(count), read in order"),
    Command::detachable("usage|hot", 3, hot).flags(Flags::ADMIN)
        .doc("cursor", "Walks the hot tier. Gives ids of collections, each with bytes that it has in memory.", "O(1)"),
    Command::control("usage|traffic", 2, traffic).flags(Flags::ADMIN)
        .doc("", "Gives the microseconds since its last call, the uses of keys meanwhile, and a sample of those with their bytes and nanoseconds. Sampling ends 10 seconds after the last call.", ""),
    Command::control("usage|help", 2, help).uncategorized().always_served()
        .doc("", "Lists the subcommands.", ""),
];

fn cursor(scope: &Scope<'_, '_>, args: &mut Args<'_>) -> Outcome<u64> {
    if scope.txn.is_nested() { Err(Error::NOT_IN_TRANSACTION) } else { scan::cursor(args) }
}

fn keys(scope: &mut Scope<'_, '_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let cursor = cursor(scope, &mut args)?;
    let count = args.at_least(1, "ERR count should be greater than 0")?;
    scan::page(out, |out| {
        let mut len = 0;
        let next = footprint::of_keys(scope.txn, cursor, count, |key| {
            out.array(5);
            out.bulk(key.name);
            out.bulk(key.kind.name());
            out.integer(key.disk_bytes);
            out.integer(key.hot_bytes);
            out.integer(key.collection.unwrap_or(0));
            len += 1;
        })?;
        Ok((next, len))
    })
}

fn hot(scope: &mut Scope<'_, '_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let cursor = cursor(scope, &mut args)?;
    let (next, sums) = footprint::hot_collections(scope.txn, cursor)?;
    scan::page(out, |out| {
        for (id, bytes) in &sums {
            out.array(2);
            out.integer(*id);
            out.integer(*bytes);
        }
        Ok((next, sums.len() as u64))
    })
}

fn traffic(context: &mut Context<'_, '_>, _: Args<'_>, out: &mut Output) -> Outcome {
    let sample = context.server.stats.key_traffic.take_sample();
    out.array(3);
    out.integer(sample.since.elapsed().as_micros() as u64);
    out.integer(sample.use_count);
    out.array(sample.uses.len() as u64);
    for (name, cost) in &sample.uses {
        out.array(3);
        out.bulk(name);
        out.integer(cost.bytes);
        out.integer(cost.nanos);
    }
    Ok(())
}
