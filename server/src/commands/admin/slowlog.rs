//! `SLOWLOG` and `MONITOR`, which show the commands that clients have run.

use thermocline_proto::number::parse_i64;

use crate::commands::help::help;
use crate::commands::prelude::*;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::control("slowlog|get", -2, get).flags(Flags::ADMIN).flags(Flags::SCRIPTABLE).always_served()
        .doc("[count]", "Returns the latest slow commands: 10 by default, and all for -1.", ""),
    Command::control("slowlog|len", 2, len).flags(Flags::ADMIN).flags(Flags::SCRIPTABLE).always_served()
        .doc("", "Counts the slow commands that are kept.", ""),
    Command::control("slowlog|reset", 2, reset).flags(Flags::ADMIN).flags(Flags::SCRIPTABLE).always_served()
        .doc("", "Forgets the slow commands.", ""),
    Command::control("slowlog|help", 2, help).uncategorized().always_served()
        .doc("", "Lists the subcommands.", ""),
    Command::control("monitor", 1, monitor).flags(Flags::ADMIN).always_served()
        .doc("", "Shows every command from now on, once the journal holds what it wrote.", ""),
];

fn get(context: &mut Context<'_, '_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let count = match args.next().map(parse_i64) {
        _ if !args.is_empty() => return Err(args.bad_subcommand()),
        None => 10,
        Some(Some(count @ -1..)) => usize::try_from(count).unwrap_or(usize::MAX),
        Some(_) => return Err("ERR count should be greater than or equal to -1".into()),
    };
    context.txn.observe_all();
    let slowlog = context.server.stats.slowlog.lock();
    out.array(slowlog.entries.len().min(count) as u64);
    for (id, slow) in slowlog.entries.iter().take(count) {
        out.array(6);
        for number in [*id, slow.unix_seconds, slow.micros] {
            out.integer(number);
        }
        let words = slow.words.as_request();
        out.array(words.len() as u64);
        for word in words.iter() {
            out.bulk(word);
        }
        out.bulk(&slow.peer);
        out.bulk(&slow.client_name);
    }
    Ok(())
}

fn len(context: &mut Context<'_, '_>, _: Args<'_>, out: &mut Output) -> Outcome {
    out.integer(context.server.stats.slowlog.lock().entries.len());
    Ok(())
}

fn reset(context: &mut Context<'_, '_>, _: Args<'_>, out: &mut Output) -> Outcome {
    let old = std::mem::take(&mut context.server.stats.slowlog.lock().entries);
    context.on_rollback(|context| context.server.stats.slowlog.lock().entries.extend(old));
    out.ok();
    Ok(())
}

fn monitor(context: &mut Context<'_, '_>, _: Args<'_>, out: &mut Output) -> Outcome {
    if context.client.is_nested() {
        return Err("ERR MONITOR isn't allowed for DENY BLOCKING client".into());
    }
    // As in Redis, a second `MONITOR` gets no reply.
    if !context.client.is_monitor {
        context.server.stats.monitors.set(context.client, true);
        out.ok();
    }
    Ok(())
}
