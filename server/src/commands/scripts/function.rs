//! `FCALL` and function libraries.

use thermocline_proto::number::parse_i64;
use thermocline_proto::{glob, rdb};
use thermocline_storage::libraries;

use super::eval::{COST, KEYS, KEYS_READ};
use crate::commands::help::help;
use crate::commands::prelude::*;
use crate::scripting::{Collision, Functions, Invocation, Kind, run_function, with_libraries};
use crate::state::clients::Client;
use crate::state::command::Scope;
use crate::state::server::Server;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::detachable("fcall", -3, fcall)
        .no_script().flags(Flags::MAY_WRITE).keys(KEYS).flags(Flags::RUNS_SCRIPT).served_when_stale()
        .doc("function numkeys [key [key ...]] [arg [arg ...]]", "Runs a function, as one transaction.", COST),
    Command::detachable("fcall_ro", -3, fcall)
        .no_script().flags(Flags::READONLY).keys(KEYS_READ).flags(Flags::RUNS_SCRIPT).served_when_stale()
        .doc("function numkeys [key [key ...]] [arg [arg ...]]", "Runs a function that has the flag no-writes.", COST),
    Command::control("function|load", -3, load).no_script().flags(Flags::WRITE).grows()
        .replica_needs(|_| rdb::Version::FOR_LIBRARIES).fans_out("all_shards", "all_succeeded")
        .doc("[REPLACE] function-code", "Saves a library, and returns its name.", ""),
    Command::control("function|delete", 3, delete).no_script().flags(Flags::WRITE).fans_out("all_shards", "all_succeeded")
        .doc("library-name", "Deletes a library.", ""),
    Command::control("function|flush", -2, flush).no_script().flags(Flags::WRITE).fans_out("all_shards", "all_succeeded")
        .doc("[ASYNC | SYNC]", "Deletes all libraries.", "O(libraries)"),
    Command::control("function|list", -2, list).no_script().unordered()
        .doc("[LIBRARYNAME library-name-pattern] [WITHCODE]", "Describes the libraries and their functions.", ""),
    Command::control("function|dump", 2, dump).no_script()
        .doc("", "Returns all libraries, in Redis's serialized form.", ""),
    Command::control("function|restore", -3, restore).no_script().flags(Flags::WRITE).grows()
        .replica_needs(|_| rdb::Version::FOR_LIBRARIES).fans_out("all_shards", "all_succeeded")
        .doc("serialized-value [FLUSH | APPEND | REPLACE]", "Saves the libraries of a dump, all or none.", ""),
    Command::local("function|stats", 2, stats).varies().fans_out("all_shards", "special")
        .doc("", "Describes the busy function, and counts libraries and functions.", ""),
    Command::local("function|kill", 2, |server, _, _, out| server.scripting.stall.kill(Kind::Function).map(|()| out.ok()))
        .fans_out("all_shards", "one_succeeded")
        .doc("", "Ends the busy function, and takes back its writes.", ""),
    Command::control("function|help", 2, help).always_served()
        .doc("", "Lists the subcommands.", ""),
];

/// Like [`with_libraries`], for `work` that changes them.
fn edit<T>(
    Context { server, txn, .. }: &mut Context<'_, '_>,
    work: impl FnOnce(&mut LockedTxn<'_>, &mut Functions) -> Outcome<T>,
) -> Outcome<T> {
    libraries::admit_editor(txn)?;
    with_libraries(server, txn, work)
}

fn fcall(scope: &mut Scope<'_, '_>, args: Args<'_>, out: &mut Output) -> Outcome {
    let mut first = args.clone();
    let name = first.bytes()?;
    let invocation = match parse_i64(first.bytes()?) {
        Some(key_count) => Invocation::new(args, key_count),
        None => Err("ERR Bad number of keys provided".into()),
    };
    run_function(scope, name, invocation, out)
}

fn load(context: &mut Context<'_, '_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let mut collision = Collision::Refuse;
    while args.len() > 1 {
        if !args.eat("REPLACE") {
            return Err(Error::quoting("ERR Unknown option given: ", args.bytes()?, ""));
        }
        collision = Collision::Replace;
    }
    let source = args.bytes()?;
    out.bulk(edit(context, |txn, functions| functions.load(txn, source, collision))?);
    Ok(())
}

fn delete(context: &mut Context<'_, '_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    edit(context, |txn, functions| functions.delete(txn, args.bytes()?))?;
    out.ok();
    Ok(())
}

fn flush(
    Context { server, txn, .. }: &mut Context<'_, '_>,
    mut args: Args<'_>,
    out: &mut Output,
) -> Outcome {
    if args.len() > 1 {
        return Err(args.bad_subcommand());
    }
    let _ = args.eat("SYNC") || args.eat("ASYNC");
    args.end().map_err(|_| "ERR FUNCTION FLUSH only supports SYNC|ASYNC option")?;
    libraries::admit_editor(txn)?;
    libraries::lock_interpreter(txn)?;
    server.scripting.with_functions(&server.settings(), |functions| functions.flush(txn))?;
    out.ok();
    Ok(())
}

fn list(context: &mut Context<'_, '_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let mut with_code = false;
    let mut pattern = None;
    while let Some(option) = args.next() {
        match &*Keyword::of(option) {
            b"WITHCODE" if !with_code => with_code = true,
            b"LIBRARYNAME" if pattern.is_none() => {
                let text = args.next().ok_or("ERR library name argument was not given")?;
                pattern = Some(crate::state::command::pattern(text)?);
            }
            _ => return Err(Error::quoting("ERR Unknown argument ", option, "")),
        }
    }
    with_libraries(context.server, context.txn, |_, functions| {
        let is_wanted =
            |name: &[u8]| pattern.is_none_or(|it| glob::matches_ignoring_case(it, name));
        let libraries: Vec<_> = functions.libraries().filter(|it| is_wanted(&it.name)).collect();
        out.array(libraries.len() as u64);
        for library in libraries {
            out.map(3 + u64::from(with_code));
            out.bulk("library_name");
            out.bulk(&library.name);
            for text in ["engine", "LUA", "functions"] {
                out.bulk(text);
            }
            out.array(library.registered.functions.len() as u64);
            for function in library.registered.functions.values() {
                out.map(3);
                out.bulk("name");
                out.bulk(&function.name);
                out.bulk("description");
                out.bulk_or_null(function.description.as_ref());
                out.bulk("flags");
                out.aggregate(Aggregate::Set, function.flags.names().count() as u64);
                for name in function.flags.names() {
                    out.status(name);
                }
            }
            if with_code {
                out.bulk("library_code");
                out.bulk(&library.source);
            }
        }
        Ok(())
    })
}

fn dump(context: &mut Context<'_, '_>, _: Args<'_>, out: &mut Output) -> Outcome {
    with_libraries(context.server, context.txn, |_, functions| {
        out.bulk(rdb::dump_libraries(functions.libraries().map(|library| &*library.source)));
        Ok(())
    })
}

fn restore(context: &mut Context<'_, '_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let payload = args.bytes()?;
    let collision = match args.keyword().as_deref() {
        _ if !args.is_empty() => return Err(args.bad_subcommand()),
        None | Some(b"APPEND") => Collision::Refuse,
        Some(b"REPLACE") => Collision::Replace,
        Some(b"FLUSH") => Collision::Flush,
        Some(_) => {
            let choices = "either FLUSH, APPEND or REPLACE";
            return Err(
                format!("ERR Wrong restore policy given, value should be {choices}.").into()
            );
        }
    };
    let refuse = |error| Error::from(format!("ERR {error}"));
    let sources =
        rdb::read_libraries(payload).map_err(refuse)?.map(|source| source.map_err(refuse));
    edit(context, |txn, functions| {
        functions.restore(txn, sources, collision)?;
        // Replicas get a fresh dump of all libraries, since they may refuse the RDB version of the
        // client's payload.
        let all = functions.libraries().map(|library| &*library.source);
        propagate_as!(txn, b"FUNCTION", b"RESTORE", rdb::dump_libraries(all), b"FLUSH");
        Ok(())
    })?;
    out.ok();
    Ok(())
}

fn stats(server: &Server, _: &mut Client, _: Args<'_>, out: &mut Output) -> Outcome {
    out.map(2);
    out.bulk("running_script");
    server.scripting.stall.with_busy(|busy| {
        match busy {
            None => out.null(),
            Some(busy) if busy.kind == Kind::Script => return Err(busy.kind.busy_error()),
            Some(busy) => {
                out.map(3);
                out.bulk("name");
                out.bulk(&busy.name);
                out.bulk("command");
                out.array(busy.request.as_request().len() as u64);
                for word in busy.request.as_request().iter() {
                    out.bulk(word);
                }
                out.bulk("duration_ms");
                out.integer(busy.started.elapsed().as_millis() as u64);
            }
        }
        Ok(())
    })?;
    let figures = server.scripting.figures();
    out.bulk("engines");
    out.map(1);
    out.bulk("LUA");
    out.map(2);
    out.bulk("libraries_count");
    out.integer(figures.libraries);
    out.bulk("functions_count");
    out.integer(figures.functions);
    Ok(())
}
