//! `SHUTDOWN`, `TIME` and the other server commands that need no file of their own.

use std::time::SystemTime;

use thermocline_proto::request::Request;

use crate::commands::prelude::*;
use crate::state::clients::Client;
use crate::state::server::Server;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::storeless("time", 1, time).fast().uncategorized().always_served().varies()
        .doc("", "Returns the Unix time, in seconds and microseconds.", ""),
    Command::control("lolwut", -1, lolwut).fast().flags(Flags::READONLY).uncategorized()
        .doc("[VERSION version]", "Draws a thermocline, and tells the version.", ""),
    Command::unlocked("shutdown", -1, shutdown).served_when_busy_if(has_nosave).always_served()
        .doc("[NOSAVE | SAVE] [NOW] [FORCE] [ABORT]", "Stops the server. No option loses data, and SAVE also writes an RDB.", "O(dirty rows)"),
    Command::control("module|list", 2, module_list).flags(Flags::ADMIN).unordered()
        .doc("", "Lists the modules of Redis whose types are built in.", ""),
    Command::control("module|help", 2, crate::commands::help::help).uncategorized().always_served()
        .doc("", "Lists the subcommands.", ""),
    Command::unlocked("debug|evict", 2, debug_evict).served_when_stale()
        .doc("", "Moves everything to the cold tier, and empties the hot one.", "O(hot rows)"),
    Command::control("debug|help", 2, crate::commands::help::help).flags(Flags::ADMIN).always_served()
        .doc("", "Lists the subcommands.", ""),
];

/// Only `SHUTDOWN NOSAVE` stops a server whose script is busy, since the script may have written.
fn has_nosave(request: Request<'_>) -> bool {
    request.iter().skip(1).any(|word| word.eq_ignore_ascii_case(b"NOSAVE"))
}

fn time(_: &Server, _: &mut Client, _: Args<'_>, out: &mut Output) -> Outcome {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    out.array(2);
    out.bulk_integer(now.as_secs());
    out.bulk_integer(now.subsec_micros());
    Ok(())
}

fn lolwut(_: &mut Context<'_, '_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    if args.len() > 1 && args.eat("VERSION") {
        args.integer()?;
    }
    let sea = ["~ ", ". ", "--", "##", "##"].map(|water| water.repeat(24)).join("\n");
    let ours = crate::VERSION;
    let theirs = crate::REDIS_VERSION;
    out.verbatim(format!("{sea}\nThermocline {ours}, for Redis ver. {theirs}\n"));
    Ok(())
}

fn shutdown(server: &Server, client: &mut Client, args: Args<'_>, out: &mut Output) -> Outcome {
    let options: Vec<_> = args.map(Keyword::of).collect();
    let has = |wanted: &[u8]| options.iter().any(|option| **option == *wanted);
    if !options.is_empty() && options.iter().all(|option| **option == *b"ABORT") {
        if !server.replication.shutdown_wait.end() {
            return Err("ERR No shutdown in progress.".into());
        }
        out.ok();
        return Ok(());
    }
    let is_known = |option: &Keyword| matches!(&**option, b"NOSAVE" | b"SAVE" | b"NOW" | b"FORCE");
    if !options.iter().all(is_known) || (has(b"SAVE") && has(b"NOSAVE")) {
        return Err(Error::SYNTAX);
    }
    let has_option = |name: &str| has(name.to_uppercase().as_bytes());
    client.shutdown = Some(crate::state::shutdown::ask(server, has_option));
    client.is_closing = true;
    Ok(())
}

fn module_list(_: &mut Context<'_, '_>, _: Args<'_>, out: &mut Output) -> Outcome {
    crate::commands::modules::list(out);
    Ok(())
}

fn debug_evict(server: &Server, _: &mut Client, _: Args<'_>, out: &mut Output) -> Outcome {
    server.store.empty_hot_tier();
    out.ok();
    Ok(())
}
