//! Commands about the connection itself.

use thermocline_proto::number::parse_i64;
use thermocline_proto::reply::Protocol;
use thermocline_proto::request::Request;

use super::client::client_name;
use crate::REDIS_VERSION;
use crate::commands::keys::database;
use crate::commands::prelude::*;
use crate::state::acl;
use crate::state::clients::Client;
use crate::state::clients::profile::Label;
use crate::state::server::Server;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::control("ping", -1, ping).fast().flags(Flags::WHILE_SUBSCRIBED).fans_out("all_shards", "all_succeeded")
        .doc("[message]", "Replies PONG, or with the message.", ""),
    Command::storeless("echo", 2, echo).fast().always_served()
        .doc("message", "Replies with the message.", ""),
    Command::control("select", 2, select).fast().flags(Flags::SELECTS_DB).flags(Flags::IN_STREAM).always_served()
        .in_cluster(|mut args| if args.integer()? == 0 { Ok(()) } else { Err("ERR SELECT is not allowed in cluster mode".into()) })
        .doc("index", "Chooses the database.", ""),
    Command::local("auth", -2, auth).fast().flags(Flags::NO_AUTH).secrets(|_, index| index >= 1).always_served()
        .doc("[username] password", "Logs in, as the default user if none is named.", ""),
    Command::local("hello", -1, hello).fast().flags(Flags::NO_AUTH).secrets(is_hello_secret).always_served()
        .doc("[protover [AUTH username password] [SETNAME clientname]]", "Chooses the protocol, and describes the server.", ""),
    Command::control("reset", 1, reset)
        .fast().flags(Flags::NO_AUTH).flags(Flags::UNQUEUED).flags(Flags::WHILE_SUBSCRIBED).always_served()
        .doc("", "Makes the connection like a new one.", ""),
    Command::local("quit", -1, quit)
        .fast().flags(Flags::NO_AUTH).flags(Flags::UNQUEUED).flags(Flags::WHILE_SUBSCRIBED).always_served()
        .doc("", "Closes the connection.", ""),
];

/// In `HELLO`, any option other than the two keywords and the client's name may be a password.
fn is_hello_secret(request: Request<'_>, index: usize) -> bool {
    if index < 2 {
        return false;
    }
    let is = |at, word: &[u8]| request.get(at).is_some_and(|it| it.eq_ignore_ascii_case(word));
    let is_harmless = is(index, b"AUTH") || is(index, b"SETNAME") || is(index - 1, b"SETNAME");
    is(index - 2, b"AUTH") || is(index - 1, b"AUTH") || !is_harmless
}

fn ping(context: &mut Context<'_, '_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    // As with Redis after a failed save, this makes Sentinel promote a replica.
    let Server { store, replication, .. } = context.server;
    if store.damage().is_some()
        && replication.upstream().is_none()
        && !replication.replicas.list().is_empty()
    {
        return Err("MISCONF The data is damaged, so writes are refused".into());
    }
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

fn echo(_: &Server, _: &mut Client, mut args: Args<'_>, out: &mut Output) -> Outcome {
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

fn auth(server: &Server, client: &mut Client, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let credentials = match args.len() {
        1 if server.acl.default_user().needs_no_password() => {
            return Err("ERR AUTH <password> called without any password configured for the \
                default user. Are you sure your configuration is correct?"
                .into());
        }
        1 => (acl::DEFAULT, args.bytes()?),
        2 => (args.bytes()?, args.bytes()?),
        _ => return Err(Error::SYNTAX),
    };
    acl::authenticate(server, client, &args, credentials)?;
    out.ok();
    Ok(())
}

fn hello(server: &Server, client: &mut Client, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let protocol = match args.next().map(parse_i64) {
        None => out.protocol,
        Some(Some(2)) => Protocol::Resp2,
        Some(Some(3)) => Protocol::Resp3,
        Some(Some(_)) => return Err("NOPROTO unsupported protocol version".into()),
        Some(None) => return Err("ERR Protocol version is not an integer or out of range".into()),
    };
    let mut user = None;
    let mut name = None;
    while let Some(option) = args.next() {
        match (&*Keyword::of(option), args.len()) {
            (b"AUTH", 2..) => user = Some((args.bytes()?, args.bytes()?)),
            (b"SETNAME", 1..) => name = Some(client_name(args.bytes()?)?),
            _ => return Err(Error::quoting("ERR Syntax error in HELLO option '", option, "'")),
        }
    }
    if let Some(credentials) = user {
        acl::authenticate(server, client, &args, credentials)?;
    }
    if server.acl.must_authenticate(&client.account) {
        return Err(
            "NOAUTH HELLO must be called with the client already authenticated, otherwise \
            the HELLO <proto> AUTH <user> <pass> option can be used to authenticate the client and \
            select the RESP protocol version at the same time"
                .into(),
        );
    }
    if let Some(name) = name {
        client.set_label(Label::Name, name);
    }
    out.protocol = protocol;
    out.map(7);
    for text in ["server", "redis", "version", REDIS_VERSION, "proto"] {
        out.bulk(text);
    }
    out.integer(if out.is_resp3() { 3 } else { 2 });
    out.bulk("id");
    out.integer(client.id());
    let role = if server.settings().replicaof.is_some() { "replica" } else { "master" };
    for text in ["mode", server.settings().mode(), "role", role, "modules"] {
        out.bulk(text);
    }
    crate::commands::modules::list(out);
    Ok(())
}

fn reset(context: &mut Context<'_, '_>, _: Args<'_>, out: &mut Output) -> Outcome {
    context.client.reset(context.server);
    context.client.log_in(context.server.acl.first_account());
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
