//! `CLIENT`: looking at connections, and closing, releasing or pausing them.

use std::sync::Arc;
use std::time::Instant;

use thermocline_proto::number::parse_i64;

use super::filter::{Filter, filters, state};
use crate::commands::prelude::*;
use crate::state::clients::mailbox::Mailbox;
use crate::state::clients::pause::Scope;
use crate::state::events::blocking::Timeout;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::control("client|info", 2, info).no_script().always_served().varies()
        .doc("", "Describes this connection.", ""),
    Command::control("client|list", -2, list).flags(Flags::ADMIN).always_served().varies()
        .doc(filters!(), "Describes the connections that pass every filter.", ""),
    Command::control("client|kill", -3, kill).flags(Flags::ADMIN).always_served()
        .doc(concat!("<ip:port | ", filters!(), ">"), "Closes the connections that pass every filter.", ""),
    Command::control("client|unblock", -3, unblock).flags(Flags::ADMIN).always_served()
        .doc("client-id [TIMEOUT | ERROR]", "Ends the wait of a blocked connection.", ""),
    Command::control("client|pause", -3, pause).flags(Flags::ADMIN).always_served()
        .doc("timeout [WRITE | ALL]", "Holds back commands, or only those that may write, for some milliseconds.", ""),
    Command::control("client|unpause", 2, unpause).flags(Flags::ADMIN).always_served()
        .doc("", "Ends a pause.", ""),
];

fn describe(context: &Context<'_, '_>, clients: &[Arc<Mailbox>], out: &mut Output) -> Outcome {
    let line = |of: &Arc<Mailbox>| {
        let is_blocked = context.server.waiters.holds(of.id);
        of.describe(context.server, state(context, of, out), is_blocked) + "\n"
    };
    out.verbatim(clients.iter().map(line).collect::<String>());
    Ok(())
}

fn info(context: &mut Context<'_, '_>, args: Args<'_>, out: &mut Output) -> Outcome {
    context.client.note_activity(args.command, Instant::now());
    describe(context, std::slice::from_ref(&context.client.mailbox), out)
}

fn list(context: &mut Context<'_, '_>, args: Args<'_>, out: &mut Output) -> Outcome {
    context.client.note_activity(args.command, Instant::now());
    let mut ids = args.clone();
    // Redis's form takes any integers, and lists clients in the order given.
    let clients = if ids.eat("ID")
        && !ids.is_empty()
        && !ids.clone().skip(1).any(|it| parse_i64(it).is_none())
    {
        let ids = ids.map(parse_i64).collect::<Option<Vec<_>>>();
        let ids = ids.ok_or("ERR Invalid client ID")?;
        let all = context.server.clients.lock();
        ids.into_iter().filter_map(|id| all.get(&(id as u64)).cloned()).collect()
    } else {
        Filter::parse(context, args, false)?.select(context, out)
    };
    describe(context, &clients, out)
}

fn kill(context: &mut Context<'_, '_>, args: Args<'_>, out: &mut Output) -> Outcome {
    let is_old_form = args.len() == 1;
    let filter = match is_old_form {
        true => Filter::by_address(args.peek().unwrap_or_default()),
        false => Filter::parse(context, args, true)?,
    };
    let victims = filter.select(context, out);
    match victims.len() {
        0 if is_old_form => return Err("ERR No such client".into()),
        _ if is_old_form => out.ok(),
        count => out.integer(count),
    }
    context.client.disconnect_on_commit(victims);
    Ok(())
}

fn unblock(context: &mut Context<'_, '_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    if args.len() > 2 {
        return Err(args.bad_subcommand());
    }
    let id = args.bytes()?;
    let error = match args.keyword().as_deref() {
        None | Some(b"TIMEOUT") => None,
        Some(b"ERROR") => Some("UNBLOCKED client unblocked via CLIENT UNBLOCK"),
        Some(_) => return Err("ERR CLIENT UNBLOCK reason should be TIMEOUT or ERROR".into()),
    };
    let id = crate::state::command::integer(id)? as u64;
    let is_blocked = context.server.waiters.can_release(id);
    if is_blocked {
        context.client.on_commit(move |server, _| server.waiters.release(id, error));
    }
    out.flag(is_blocked);
    Ok(())
}

fn pause(context: &mut Context<'_, '_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    if args.len() > 2 {
        return Err(args.bad_subcommand());
    }
    let timeout = args.bytes()?;
    let scope = match args.keyword().as_deref() {
        None | Some(b"ALL") => Scope::All,
        Some(b"WRITE") => Scope::Writes,
        Some(_) => return Err("ERR CLIENT PAUSE mode must be WRITE or ALL".into()),
    };
    let length = Timeout::millis(timeout)?.duration().unwrap_or_default();
    context.client.on_commit(move |server, _| server.pause.extend(scope, length));
    out.ok();
    Ok(())
}

fn unpause(context: &mut Context<'_, '_>, _: Args<'_>, out: &mut Output) -> Outcome {
    context.client.on_commit(|server, _| {
        server.pause.end();
        server.waiters.release_paused();
    });
    out.ok();
    Ok(())
}
