//! `SLOWLOG`, `COMMANDLOG` and `MONITOR`, which show the commands that clients have run.

use thermocline_proto::number::parse_i64;

use crate::commands::help::help;
use crate::commands::prelude::*;
use crate::state::stats::Excess;

const LOG: &str = "<SLOW | LARGE-REQUEST | LARGE-REPLY>";

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::control("slowlog|get", -2, get_slow).flags(Flags::ADMIN).flags(Flags::SCRIPTABLE).always_served()
        .varies().fans_out("all_nodes", "")
        .doc("[count]", "Returns the latest slow commands: 10 by default, and all for -1.", ""),
    Command::control("slowlog|len", 2, len).flags(Flags::ADMIN).flags(Flags::SCRIPTABLE).always_served()
        .varies().fans_out("all_nodes", "agg_sum")
        .doc("", "Counts the slow commands that are kept.", ""),
    Command::control("slowlog|reset", 2, reset).flags(Flags::ADMIN).flags(Flags::SCRIPTABLE).always_served()
        .fans_out("all_nodes", "all_succeeded")
        .doc("", "Forgets the slow commands.", ""),
    Command::control("slowlog|help", 2, help).uncategorized().always_served()
        .doc("", "Lists the subcommands.", ""),
    Command::control("commandlog|get", 4, get).flags(Flags::ADMIN).flags(Flags::SCRIPTABLE).always_served()
        .varies().fans_out("all_nodes", "")
        .doc("count <SLOW | LARGE-REQUEST | LARGE-REPLY>", "Returns the latest commands of a log, and all for -1.", ""),
    Command::control("commandlog|len", 3, len).flags(Flags::ADMIN).flags(Flags::SCRIPTABLE).always_served()
        .varies().fans_out("all_nodes", "agg_sum")
        .doc(LOG, "Counts the commands that a log keeps.", ""),
    Command::control("commandlog|reset", 3, reset).flags(Flags::ADMIN).flags(Flags::SCRIPTABLE).always_served()
        .fans_out("all_nodes", "all_succeeded")
        .doc(LOG, "Empties a log.", ""),
    Command::control("commandlog|help", 2, help).uncategorized().always_served()
        .doc("", "Lists the subcommands.", ""),
    Command::control("monitor", 1, monitor).flags(Flags::ADMIN).always_served()
        .doc("", "Shows every command from now on, once the journal holds what it wrote.", ""),
];

/// Reads which log is meant. `SLOWLOG` has no such argument.
fn excess(mut args: Args<'_>) -> Outcome<Excess> {
    match args.keyword().as_deref() {
        None | Some(b"SLOW") => Ok(Excess::Time),
        Some(b"LARGE-REQUEST") => Ok(Excess::Request),
        Some(b"LARGE-REPLY") => Ok(Excess::Reply),
        _ => {
            Err("ERR type should be one of the following: slow, large-request, large-reply".into())
        }
    }
}

fn get_slow(context: &mut Context<'_, '_>, args: Args<'_>, out: &mut Output) -> Outcome {
    if args.len() > 1 { Err(args.bad_subcommand()) } else { get(context, args, out) }
}

fn get(context: &mut Context<'_, '_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let count = match args.next().map(parse_i64) {
        None => 10,
        Some(Some(count @ -1..)) => usize::try_from(count).unwrap_or(usize::MAX),
        Some(_) => return Err("ERR count should be greater than or equal to -1".into()),
    };
    context.txn.observe_all();
    let log = context.server.stats.command_log(excess(args)?);
    out.array(log.entries.len().min(count) as u64);
    for (id, logged) in log.entries.iter().take(count) {
        out.array(6);
        for number in [*id, logged.unix_seconds, logged.amount] {
            out.integer(number);
        }
        let words = logged.words.as_request();
        out.array(words.len() as u64);
        for word in words.iter() {
            out.bulk(word);
        }
        out.bulk(&logged.peer);
        out.bulk(&logged.client_name);
    }
    Ok(())
}

fn len(context: &mut Context<'_, '_>, args: Args<'_>, out: &mut Output) -> Outcome {
    out.integer(context.server.stats.command_log(excess(args)?).entries.len());
    Ok(())
}

fn reset(context: &mut Context<'_, '_>, args: Args<'_>, out: &mut Output) -> Outcome {
    let excess = excess(args)?;
    let old = std::mem::take(&mut context.server.stats.command_log(excess).entries);
    context
        .on_rollback(move |context| context.server.stats.command_log(excess).entries.extend(old));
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
