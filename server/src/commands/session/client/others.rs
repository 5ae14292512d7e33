//! `CLIENT`: looking at connections, and closing, releasing or pausing them.

use std::sync::Arc;
use std::time::Instant;

use thermocline_proto::number::parse_i64;

use crate::commands::prelude::*;
use crate::state::clients::mailbox::Mailbox;
use crate::state::clients::pause::Scope;
use crate::state::clients::profile::ClientState;
use crate::state::events::blocking::Timeout;
use crate::state::replication::Peer;
use crate::state::server::Server;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::control("client|info", 2, info).no_script().always_served()
        .doc("", "Describes this connection.", ""),
    Command::control("client|list", -2, list).flags(Flags::ADMIN).always_served()
        .doc("[TYPE <NORMAL | MASTER | REPLICA | PUBSUB> | ID client-id [client-id ...]]", "Describes connections.", ""),
    Command::control("client|kill", -3, kill).flags(Flags::ADMIN).always_served()
        .doc("<ip:port | [ID client-id] [TYPE <NORMAL | MASTER | REPLICA | PUBSUB>] [USER username] [ADDR ip:port] [LADDR ip:port] [SKIPME <YES | NO>] [MAXAGE seconds]>", "Closes the connections that pass every filter.", ""),
    Command::control("client|unblock", -3, unblock).flags(Flags::ADMIN).always_served()
        .doc("client-id [TIMEOUT | ERROR]", "Ends the wait of a blocked connection.", ""),
    Command::control("client|pause", -3, pause).flags(Flags::ADMIN).always_served()
        .doc("timeout [WRITE | ALL]", "Holds back commands, or only those that may write, for some milliseconds.", ""),
    Command::control("client|unpause", 2, unpause).flags(Flags::ADMIN).always_served()
        .doc("", "Ends a pause.", ""),
];

/// The state of a client. The caller's own is read directly, since its profile is updated only after
/// its current batch of commands.
fn state(context: &Context<'_, '_>, of: &Mailbox, out: &Output) -> ClientState {
    match of.id == context.client.id() {
        true => ClientState::of(context.client, context.txn.db(), out.protocol),
        false => of.profile.state(),
    }
}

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

#[derive(Clone, Copy, PartialEq, Eq)]
enum Class {
    Normal,
    Subscriber,
    Peer(Peer),
}

fn class(name: &[u8]) -> Outcome<Class> {
    match &*Keyword::of(name) {
        b"NORMAL" => Ok(Class::Normal),
        b"PUBSUB" => Ok(Class::Subscriber),
        b"MASTER" => Ok(Class::Peer(Peer::Primary)),
        b"REPLICA" | b"SLAVE" => Ok(Class::Peer(Peer::Replica)),
        _ => Err(Error::quoting("ERR Unknown client type '", name, "'")),
    }
}

/// The conditions of `CLIENT KILL` and `CLIENT LIST`. The default matches every client.
#[derive(Default)]
struct Filter<'a> {
    id: Option<u64>,
    class: Option<Class>,
    user: Option<&'a [u8]>,
    peer: Option<&'a [u8]>,
    local: Option<&'a [u8]>,
    age_min: u64,
    skips_caller: bool,
}

impl<'a> Filter<'a> {
    fn parse(server: &Server, mut args: Args<'a>) -> Outcome<Self> {
        let mut filter = Self { skips_caller: true, ..Self::default() };
        while let Some(option) = args.keyword() {
            match &*option {
                b"ID" => {
                    filter.id = Some(args.at_least(1, "ERR client-id should be greater than 0")?)
                }
                b"TYPE" => filter.class = Some(class(args.bytes()?)?),
                b"USER" => match args.bytes()? {
                    user if server.acl.user(user).is_some() => filter.user = Some(user),
                    user => return Err(Error::quoting("ERR No such user '", user, "'")),
                },
                b"ADDR" => filter.peer = Some(args.bytes()?),
                b"LADDR" => filter.local = Some(args.bytes()?),
                b"MAXAGE" => match parse_i64(args.bytes()?) {
                    Some(seconds @ 1..) => filter.age_min = seconds as u64,
                    Some(_) => return Err("ERR maxage should be greater than 0".into()),
                    None => return Err("ERR maxage is not an integer or out of range".into()),
                },
                b"SKIPME" if args.eat("YES") => filter.skips_caller = true,
                b"SKIPME" if args.eat("NO") => filter.skips_caller = false,
                _ => return Err(Error::SYNTAX),
            }
        }
        Ok(filter)
    }

    fn select(&self, context: &Context<'_, '_>, out: &Output) -> Vec<Arc<Mailbox>> {
        let class_of = |client: &Mailbox| match client.profile.peer() {
            Some(peer) => Class::Peer(peer),
            None if state(context, client, out).is_subscriber() => Class::Subscriber,
            None => Class::Normal,
        };
        let ids = self.id.map_or(0..=u64::MAX, |id| id..=id);
        let clients = context.server.clients.lock();
        let passing = clients.range(ids).map(|(_, client)| client).filter(|client| {
            !(self.skips_caller && client.id == context.client.id())
                && self.class.is_none_or(|class| class == class_of(client))
                && self.user.is_none_or(|user| user == client.account().name)
                && self.peer.is_none_or(|peer| peer == client.endpoints.peer().as_bytes())
                && self.local.is_none_or(|local| local == client.endpoints.local().as_bytes())
                && client.profile.connected_at.elapsed().as_secs() >= self.age_min
        });
        passing.cloned().collect()
    }
}

fn list(context: &mut Context<'_, '_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    context.client.note_activity(args.command, Instant::now());
    let clients = match (args.keyword().as_deref(), args.len()) {
        (None, _) => Filter::default().select(context, out),
        (Some(b"TYPE"), 1) => {
            Filter { class: Some(class(args.bytes()?)?), ..Filter::default() }.select(context, out)
        }
        (Some(b"ID"), 1..) => {
            let ids = args.map(parse_i64).collect::<Option<Vec<_>>>();
            let ids = ids.ok_or("ERR Invalid client ID")?;
            let all = context.server.clients.lock();
            ids.into_iter().filter_map(|id| all.get(&(id as u64)).cloned()).collect()
        }
        _ => return Err(Error::SYNTAX),
    };
    describe(context, &clients, out)
}

fn kill(context: &mut Context<'_, '_>, args: Args<'_>, out: &mut Output) -> Outcome {
    let is_old_form = args.len() == 1;
    let filter = match is_old_form {
        true => Filter { peer: args.peek(), ..Filter::default() },
        false => Filter::parse(context.server, args)?,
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
