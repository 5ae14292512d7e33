//! `EVAL` and the script cache.

use crate::commands::help::help;
use crate::commands::prelude::*;
use crate::scripting::{Cache, Digest, Invocation, Kind, run_script};
use crate::state::command::{Scope, integer};

pub const KEYS: &[Keys] = &[Keys::counted(2, Access::ReadWrite)];
pub const KEYS_READ: &[Keys] = &[Keys::counted(2, Access::Read)];
pub const COST: &str = "That of its commands";

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::detachable("eval", -3, eval)
        .no_script().flags(Flags::MAY_WRITE).keys(KEYS).flags(Flags::RUNS_SCRIPT).served_when_stale()
        .doc("script numkeys [key [key ...]] [arg [arg ...]]", "Runs a Lua script, as one transaction.", COST),
    Command::detachable("eval_ro", -3, eval)
        .no_script().flags(Flags::READONLY).keys(KEYS_READ).flags(Flags::RUNS_SCRIPT).served_when_stale()
        .doc("script numkeys [key [key ...]] [arg [arg ...]]", "Runs a Lua script that may not write.", COST),
    Command::detachable("evalsha", -3, evalsha)
        .no_script().flags(Flags::MAY_WRITE).keys(KEYS).flags(Flags::RUNS_SCRIPT).served_when_stale()
        .doc("sha1 numkeys [key [key ...]] [arg [arg ...]]", "Runs a cached script.", COST),
    Command::detachable("evalsha_ro", -3, evalsha)
        .no_script().flags(Flags::READONLY).keys(KEYS_READ).flags(Flags::RUNS_SCRIPT).served_when_stale()
        .doc("sha1 numkeys [key [key ...]] [arg [arg ...]]", "Runs a cached script that may not write.", COST),
    Command::control("script|load", 3, load).no_script().flags(Flags::IN_STREAM).served_when_stale()
        .fans_out("all_nodes", "all_succeeded")
        .doc("script", "Caches a script until the next flush or restart, and returns its SHA-1.", ""),
    Command::control("script|exists", -3, exists).no_script().fans_out("all_shards", "agg_logical_and")
        .doc("sha1 [sha1 ...]", "Tells which scripts are cached.", ""),
    Command::control("script|flush", -2, flush).no_script().flags(Flags::IN_STREAM).fans_out("all_nodes", "all_succeeded")
        .doc("[ASYNC | SYNC]", "Empties the script cache.", ""),
    Command::local("script|kill", 2, |server, _, _, out| server.scripting.stall.kill(Kind::Script).map(|()| out.ok()))
        .fans_out("all_shards", "one_succeeded")
        .doc("", "Ends the busy script, and takes back its writes.", ""),
    Command::control("script|debug", 3, debug).no_script()
        .doc("NO", "Confirms that scripts are not being debugged. There is no debugger.", ""),
    Command::control("script|help", 2, help).always_served()
        .doc("", "Lists the subcommands.", ""),
];

fn with_cache<T>(context: &Context<'_, '_>, work: impl FnOnce(&mut Cache) -> T) -> T {
    context.server.scripting.with_cache(&context.server.settings(), work)
}

/// Returns the script's text or digest, and the rest of the request.
fn parse(args: Args<'_>) -> Outcome<(&[u8], Invocation<'_>)> {
    let mut first = args.clone();
    let script = first.bytes()?;
    Ok((script, Invocation::new(args, integer(first.bytes()?)?)?))
}

fn eval(scope: &mut Scope<'_, '_>, args: Args<'_>, out: &mut Output) -> Outcome {
    let (source, invocation) = parse(args)?;
    run_script(scope, |cache| cache.remember(source), invocation, out)
}

fn evalsha(scope: &mut Scope<'_, '_>, args: Args<'_>, out: &mut Output) -> Outcome {
    let digest = args.peek().and_then(Digest::parse).ok_or(Cache::NO_SCRIPT)?;
    let (_, invocation) = parse(args)?;
    run_script(scope, |_| Ok(digest), invocation, out)
}

fn load(context: &mut Context<'_, '_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let source = args.bytes()?;
    out.bulk(with_cache(context, |cache| cache.load(source))?.0);
    Ok(())
}

fn exists(context: &mut Context<'_, '_>, args: Args<'_>, out: &mut Output) -> Outcome {
    out.array(args.len() as u64);
    with_cache(context, |cache| {
        // Unlike `EVALSHA`, this is case-sensitive.
        for text in args {
            out.flag(text.try_into().is_ok_and(|it| cache.contains(&Digest(it))));
        }
    });
    Ok(())
}

fn flush(context: &mut Context<'_, '_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let _ = args.eat("SYNC") || args.eat("ASYNC");
    args.end().map_err(|_| "ERR SCRIPT FLUSH only support SYNC|ASYNC option")?;
    let old = with_cache(context, |cache| cache.flush());
    context.on_rollback(|context| with_cache(context, |cache| *cache = old));
    out.ok();
    Ok(())
}

fn debug(_: &mut Context<'_, '_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    match &*Keyword::of(args.bytes()?) {
        b"NO" => out.ok(),
        b"YES" | b"SYNC" => return Err("ERR this server has no Lua debugger".into()),
        _ => return Err("ERR Use SCRIPT DEBUG YES/SYNC/NO".into()),
    }
    Ok(())
}
