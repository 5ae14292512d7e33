//! Commands about the connection itself.

use thermocline_proto::number::parse_i64;
use thermocline_proto::reply::Protocol;

use super::database;
use super::prelude::*;
use crate::REDIS_VERSION;
use crate::client::Client;
use crate::server::Server;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::control("ping", -1, ping).fast().flags(Flags::WHILE_SUBSCRIBED)
        .doc("[message]", "Replies PONG, or with the message.", ""),
    Command::control("echo", 2, echo).fast()
        .doc("message", "Replies with the message.", ""),
    Command::control("select", 2, select).fast()
        .doc("index", "Chooses the database.", ""),
    Command::local("hello", -1, hello).fast()
        .doc("[protover [AUTH username password] [SETNAME clientname]]", "Chooses the protocol, and describes the server.", ""),
    Command::control("reset", 1, reset).fast().flags(Flags::UNQUEUED).flags(Flags::WHILE_SUBSCRIBED)
        .doc("", "Makes the connection like a new one.", ""),
    Command::local("quit", -1, quit).fast().flags(Flags::UNQUEUED).flags(Flags::WHILE_SUBSCRIBED)
        .doc("", "Closes the connection.", ""),
];

fn ping(context: &mut Context<'_, '_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    match (args.next(), args.next()) {
        (message, None) if !context.client.subscriptions.is_empty() && !out.is_resp3() => {
            out.array(2);
            out.bulk("pong");
            out.bulk(message.unwrap_or_default());
        }
        (None, _) => out.status("PONG"),
        (Some(message), None) => out.bulk(message),
        _ => return Err(Error::Arity),
    }
    Ok(())
}

fn echo(_: &mut Context<'_, '_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    out.bulk(args.bytes()?);
    Ok(())
}

fn select(
    Context { txn, .. }: &mut Context<'_, '_>,
    mut args: Args<'_>,
    out: &mut Output,
) -> Outcome {
    let db = database::number(txn, &mut args)?;
    txn.select(db);
    out.ok();
    Ok(())
}

fn hello(_: &Server, client: &mut Client, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let protocol = match args.next().map(parse_i64) {
        None => out.protocol,
        Some(Some(2)) => Protocol::Resp2,
        Some(Some(3)) => Protocol::Resp3,
        Some(Some(_)) => return Err("NOPROTO unsupported protocol version".into()),
        Some(None) => return Err("ERR Protocol version is not an integer or out of range".into()),
    };
    let (mut user, mut name) = (None, None);
    while let Some(option) = args.next() {
        match (&*Keyword::of(option), args.len()) {
            (b"AUTH", 2..) => user = Some((args.bytes()?, args.bytes()?)),
            (b"SETNAME", 1..) => name = Some(client_name(args.bytes()?)?),
            _ => return Err(Error::quoting("ERR Syntax error in HELLO option '", option, "'")),
        }
    }
    // The one user has no password, and so takes any.
    if user.is_some_and(|(user, _password)| user != b"default") {
        return Err("WRONGPASS invalid username-password pair or user is disabled.".into());
    }
    if let Some(name) = name {
        let name = Some(name.to_vec()).filter(|name| !name.is_empty());
        let old = std::mem::replace(&mut client.name, name);
        client.on_rollback(|context| context.client.name = old);
    }
    out.protocol = protocol;
    out.map(7);
    ["server", "redis", "version", REDIS_VERSION, "proto"].iter().for_each(|text| out.bulk(text));
    out.integer(if out.is_resp3() { 3 } else { 2 });
    out.bulk("id");
    out.integer(client.id());
    ["mode", "standalone", "role", "master", "modules"].iter().for_each(|text| out.bulk(text));
    out.array(0);
    Ok(())
}

fn client_name(name: &[u8]) -> Outcome<&[u8]> {
    if name.iter().all(u8::is_ascii_graphic) {
        return Ok(name);
    }
    Err("ERR Client names cannot contain spaces, newlines or special characters.".into())
}

fn reset(context: &mut Context<'_, '_>, _: Args<'_>, out: &mut Output) -> Outcome {
    context.client.reset(context.server);
    context.txn.select(0);
    out.protocol = Protocol::Resp2;
    out.status("RESET");
    Ok(())
}

fn quit(_: &Server, client: &mut Client, _: Args<'_>, out: &mut Output) -> Outcome {
    client.is_closing = true;
    out.ok();
    Ok(())
}
