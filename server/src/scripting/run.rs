//! One run of a script or a function.

use std::cell::Cell;

use thermocline_proto::reply::ReplyWriter;
use thermocline_proto::slot::key_slot;
use thermocline_storage::Txn;

use super::calls::Calls;
use super::header::ScriptFlags;
use super::lua::{Failure, Lua, Position, Ref, Result};
use super::sandbox::{Globals, Sandbox};
use super::stall::Kind;
use super::watchdog::Watchdog;
use super::{Host, replies};
use crate::state::admission::ScriptTerms;
use crate::state::clients::output::Output;
use crate::state::cluster::routing::Slots;
use crate::state::command::{Args, Error, Outcome, Scope, propagation};
use crate::state::limits::disk;

/// The keys and arguments that a client passes to a script.
pub struct Invocation<'a> {
    /// All that follows the command's name.
    whole: Args<'a>,
    keys: Args<'a>,
    arguments: Args<'a>,
    is_read_only: bool,
}

impl<'a> Invocation<'a> {
    /// `whole` is the script, `key_count`, the keys and the arguments.
    pub fn new(whole: Args<'a>, key_count: i64) -> Outcome<Self> {
        let key_count =
            usize::try_from(key_count).map_err(|_| "ERR Number of keys can't be negative")?;
        let mut arguments = whole.clone();
        arguments.split(2);
        let keys = arguments.split(key_count);
        let keys = keys.ok_or("ERR Number of keys can't be greater than number of args")?;
        Ok(Self { is_read_only: whole.command.ends_with("_ro"), whole, keys, arguments })
    }

    /// Has the script's declared keys loaded together, so that it need not start again for each.
    pub fn preload(&self, txn: &mut Txn<'_>) -> Outcome {
        match self.keys.peek() {
            Some(key) if self.keys.len() == 1 => Ok(txn.open(key).map(drop)?),
            _ => Ok(txn.prefetch_keys(self.keys.clone())?),
        }
    }
}

/// The script or function to run.
#[derive(Clone, Copy)]
pub struct Callee<'a> {
    pub kind: Kind,
    pub name: &'a [u8],
    pub function: Ref,
    /// `None` for a script without a header.
    pub flags: Option<ScriptFlags>,
}

impl Sandbox {
    /// Runs a script and writes its reply. A script's own error is a reply like any other, so its
    /// earlier writes commit. If this returns an error, the whole script is rolled back.
    pub fn run(
        &mut self,
        scope: &mut Scope<'_, '_>,
        callee: Callee<'_>,
        invocation: Invocation<'_>,
        out: &mut Output,
    ) -> Outcome {
        let terms = admit(scope, callee.flags, &invocation)?;
        scope.atomically(out, |scope, out| {
            let Self { vm, globals, limit } = self;
            let db = scope.txn.db();
            let mark = out.mark();
            let data_time = Cell::default();
            let script = (callee.kind, callee.name, &invocation.whole);
            let mut watchdog = Watchdog::new((scope.server, scope.txn), script, *limit, &data_time);
            let mut calls = Calls::new(scope, terms, &data_time);
            let host = Some(Host::Script(&mut calls));
            let result = vm.run(*limit, host, &mut |heap| watchdog.allows_more(heap), |lua| {
                let result = call(lua, *globals, callee, &invocation)
                    .and_then(|()| replies::write(lua, *limit, out));
                clean_up(lua, *globals, callee.kind)?;
                result
            });
            let stop = calls.stop;
            scope.txn.select(db);
            // The time counts towards the inline limit of an `EXEC` that may run many scripts.
            if let Some(time) = watchdog.inline_time().filter(|_| scope.txn.is_nested()) {
                scope.txn.spend(time.as_micros() as u64)?;
            }
            let Err(failure) = result else { return Ok(()) };
            out.truncate(mark);
            let (text, position) = match failure {
                Failure::Raised(text, position) => (text, position),
                Failure::Syntax(text) => (text, None),
                Failure::OutOfMemory => (Self::OUT_OF_MEMORY.into(), None),
                Failure::Aborted(position) => {
                    return Err(stop.or_else(|| watchdog.stop(scope.txn)).unwrap_or_else(|| {
                        let text = b"ERR Script killed by user with SCRIPT KILL...".into();
                        Error::Reply(add_position(text, callee.name, position).into())
                    }));
                }
            };
            out.error(add_position(text, callee.name, position));
            Ok(())
        })
    }
}

/// Refuses a script whose header asks for what the server cannot give now. `flags` are the header's.
fn admit(
    Scope { server, txn, .. }: &Scope<'_, '_>,
    flags: Option<ScriptFlags>,
    &Invocation { ref keys, is_read_only, .. }: &Invocation<'_>,
) -> Outcome<ScriptTerms> {
    let is_in_cluster = server.cluster().is_some();
    if is_in_cluster && flags.is_some_and(ScriptFlags::forbids_cluster) {
        return Err("ERR Can not run script on cluster, 'no-cluster' flag is set.".into());
    }
    let declares_writes = flags.is_some_and(|flags| !flags.forbids_writes());
    if declares_writes && is_read_only {
        return Err("ERR Can not execute a script with write flag using *_ro command.".into());
    }
    if declares_writes && txn.is_read_only() {
        return Err(propagation::READ_ONLY);
    }
    let refusals = server.replication.refusals();
    refusals.check_script(flags.is_some_and(ScriptFlags::allows_stale))?;
    if declares_writes {
        refusals.check_write()?;
    }
    if flags.is_some_and(|flags| !flags.allows_full_disk()) {
        disk::expect_space(server)?;
    }
    Ok(ScriptTerms {
        is_read_only: flags.map_or(is_read_only, ScriptFlags::forbids_writes),
        is_on_replica: txn.is_read_only(),
        is_past_limit_check: flags.is_some(),
        refusals,
        slots: keys
            .peek()
            .filter(|_| is_in_cluster)
            .map_or(Slots::None, |key| Slots::One(key_slot(key))),
        may_cross_slots: flags.is_none_or(ScriptFlags::allows_cross_slot_keys),
    })
}

/// Calls the script, and leaves its result on top.
fn call(
    lua: &mut Lua<'_>,
    globals: Globals,
    callee: Callee<'_>,
    invocation: &Invocation<'_>,
) -> Result<()> {
    lua.push_error_locator();
    let locator = Some(lua.top());
    lua.push_ref(callee.function);
    for words in [&invocation.keys, &invocation.arguments] {
        lua.push_table(words.len())?;
        for (position, word) in (1..).zip(words.clone()) {
            lua.push_bytes(word)?;
            lua.set_element(-2, position)?;
        }
    }
    if callee.kind == Kind::Function {
        return lua.call(2, 1, locator);
    }
    set_keys_and_arguments(lua, globals)?;
    lua.call(0, 1, locator)
}

/// Pops the top two values into `KEYS` and `ARGV`.
fn set_keys_and_arguments(lua: &mut Lua<'_>, globals: Globals) -> Result<()> {
    lua.push_ref(globals.running);
    lua.insert(-3);
    lua.set_field(-3, "ARGV")?;
    lua.set_field(-2, "KEYS")?;
    lua.pop(1);
    Ok(())
}

/// Undoes what a run has changed in the interpreter. It leaves the stack as it is.
fn clean_up(lua: &mut Lua<'_>, globals: Globals, kind: Kind) -> Result<()> {
    lua.lift_memory_limit();
    if kind == Kind::Script {
        // `KEYS` and `ARGV` are cleared to false. With nil, the table of globals would drop their
        // names, and then rehash at every run.
        lua.push_boolean(false);
        lua.push_boolean(false);
        set_keys_and_arguments(lua, globals)?;
    }
    lua.with_host(|lua, host| {
        if matches!(host, Host::Script(calls) if calls.has_tuned_collector) {
            lua.reset_collector();
        }
        Ok(())
    })
}

/// Adds the script's name and the error's position to an error's text, as Redis does.
fn add_position(mut text: Vec<u8>, name: &[u8], position: Option<Position>) -> Vec<u8> {
    if let Some(Position(position)) = position {
        text.extend([b" script: ", name, b", on ", &position, b"."].concat());
    }
    text
}
