//! `CLIENT`: what a connection says of itself, and how it wants to be served.

mod filter;
pub mod others;

use crate::commands::help::help;
use crate::commands::prelude::*;
use crate::state::clients::profile::Label;
use crate::state::clients::{Client, Replies};
use crate::state::server::Server;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::storeless("client|id", 2, id).no_script().always_served()
        .doc("", "Returns the connection's id.", ""),
    Command::storeless("client|setname", 3, setname).no_script().always_served().fans_out("all_nodes", "all_succeeded")
        .doc("connection-name", "Names the connection.", ""),
    Command::storeless("client|getname", 2, getname).no_script().always_served()
        .doc("", "Returns the connection's name.", ""),
    Command::storeless("client|setinfo", 4, setinfo).no_script().always_served().fans_out("all_nodes", "all_succeeded")
        .doc("<LIB-NAME libname | LIB-VER libver>", "Names the client library, for CLIENT LIST.", ""),
    Command::local("client|capa", -3, capa).always_served()
        .doc("capability [capability ...]", "With redirect, has a replica answer data commands with its primary's address.", ""),
    Command::control("client|reply", 3, reply).no_script().always_served()
        .doc("<ON | OFF | SKIP>", "Turns replies on or off, or drops the next one.", ""),
    Command::control("client|no-evict", 3, |context, args, out| switch(context, args, out, |client| &mut client.no_evict))
        .flags(Flags::ADMIN).always_served()
        .doc("<ON | OFF>", "Spares the connection when clients are disconnected to free memory.", ""),
    Command::control("client|no-touch", 3, |context, args, out| switch(context, args, out, |client| &mut client.no_touch))
        .no_script().always_served()
        .doc("<ON | OFF>", "Keeps the connection's reads, except TOUCH, from making rows stay in memory longer.", ""),
    Command::control("client|help", 2, help).always_served()
        .doc("", "Lists the subcommands.", ""),
];

fn id(_: &Server, client: &mut Client, _: Args<'_>, out: &mut Output) -> Outcome {
    out.integer(client.id());
    Ok(())
}

/// The longest client name or library label. It is small because `CLIENT LIST` copies every
/// client's labels.
const LABEL_BYTES_MAX: usize = 4096;

fn short_label(text: &[u8]) -> Outcome<&[u8]> {
    if text.len() > LABEL_BYTES_MAX {
        return Err(format!(
            "ERR a client's name or library may take at most {LABEL_BYTES_MAX} bytes"
        )
        .into());
    }
    Ok(text)
}

/// Accepts a label only if it has no space or line end, at which clients split `CLIENT LIST`.
fn label_text(text: &[u8]) -> Option<&str> {
    str::from_utf8(text).ok().filter(|_| text.iter().all(u8::is_ascii_graphic))
}

pub fn client_name(name: &[u8]) -> Outcome<&str> {
    label_text(short_label(name)?)
        .ok_or("ERR Client names cannot contain spaces, newlines or special characters.".into())
}

fn setname(_: &Server, client: &mut Client, mut args: Args<'_>, out: &mut Output) -> Outcome {
    client.set_label(Label::Name, client_name(args.bytes()?)?);
    out.ok();
    Ok(())
}

fn getname(_: &Server, client: &mut Client, _: Args<'_>, out: &mut Output) -> Outcome {
    let name = client.mailbox.profile.label(Label::Name);
    out.bulk_or_null(Some(name).filter(|name| !name.is_empty()));
    Ok(())
}

fn setinfo(_: &Server, client: &mut Client, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let option = args.bytes()?;
    let label = match &*Keyword::of(option) {
        b"LIB-NAME" => Label::LibraryName,
        b"LIB-VER" => Label::LibraryVersion,
        _ => return Err(Error::quoting("ERR Unrecognized option '", option, "'")),
    };
    let text = label_text(short_label(args.bytes()?)?).ok_or_else(|| {
        Error::quoting("ERR ", option, " cannot contain spaces, newlines or special characters.")
    })?;
    client.set_label(label, text);
    out.ok();
    Ok(())
}

/// As in Valkey, a capability that is not known is ignored, since it asks nothing of this server.
fn capa(_: &Server, client: &mut Client, mut args: Args<'_>, out: &mut Output) -> Outcome {
    if args.any(|word| *Keyword::of(word) == *b"REDIRECT") && !client.follows_redirects {
        client.follows_redirects = true;
        client.on_rollback(|context| context.client.follows_redirects = false);
    }
    out.ok();
    Ok(())
}

fn reply(context: &mut Context<'_, '_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let client = &mut *context.client;
    let wanted = match &*Keyword::of(args.bytes()?) {
        b"ON" => Replies::On,
        b"SKIP" if client.replies != Replies::Off => Replies::SkipTwo,
        b"OFF" | b"SKIP" => Replies::Off,
        _ => return Err(Error::SYNTAX),
    };
    // The reply to `EXEC` has announced its length, so no part of it can be left out.
    if client.is_nested() && wanted != client.replies {
        return Err(Error::NOT_IN_TRANSACTION);
    }
    client.replies = wanted;
    out.ok();
    Ok(())
}

fn switch(
    context: &mut Context<'_, '_>,
    mut args: Args<'_>,
    out: &mut Output,
    field: fn(&mut Client) -> &mut bool,
) -> Outcome {
    let is_on = match &*Keyword::of(args.bytes()?) {
        b"ON" => true,
        b"OFF" => false,
        _ => return Err(Error::SYNTAX),
    };
    let was_on = std::mem::replace(field(context.client), is_on);
    context.on_rollback(move |context| *field(context.client) = was_on);
    out.ok();
    Ok(())
}
