//! One run of a script or a function.

use thermocline_proto::reply::ReplyWriter;
use thermocline_storage::{Stop, Txn};

use super::calls::Calls;
use super::header::ScriptFlags;
use super::lua::{Failure, Lua, Position, Ref};
use super::sandbox::{Parts, Sandbox};
use super::stall::{Kind, Watchdog};
use super::{Host, replies};
use crate::command::{Args, Context, Error, Outcome};
use crate::output::Output;
use crate::{disk, propagation};

/// What a client asks a script to work on.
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

    /// Has the declared keys loaded off the lock, while the command can still stop for that.
    pub fn preload(&self, txn: &mut Txn<'_>) -> Outcome {
        let loaded = txn.nested(|txn| match self.keys.peek() {
            Some(key) if self.keys.len() == 1 => txn.open(key).map(drop),
            _ => txn.prefetch_keys(self.keys.clone()),
        });
        match loaded {
            Err(Stop::Detach) => Ok(()),
            loaded => Ok(loaded?),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Callee<'a> {
    pub kind: Kind,
    pub name: &'a [u8],
    pub function: Ref,
    /// `None` for a script without a header.
    pub flags: Option<ScriptFlags>,
}

impl Sandbox {
    /// A script's own error is a reply like any other, so what it wrote before commits. An error
    /// from here takes back the whole script.
    pub fn run(
        &mut self,
        context: &mut Context<'_, '_>,
        callee: Callee<'_>,
        invocation: Invocation<'_>,
        out: &mut Output,
    ) -> Outcome {
        let forbids_writes = callee.flags.map(ScriptFlags::forbids_writes);
        if invocation.is_read_only && forbids_writes == Some(false) {
            return Err("ERR Can not execute a script with write flag using *_ro command.".into());
        }
        if forbids_writes == Some(false) && context.txn.is_read_only() {
            return Err(propagation::READ_ONLY);
        }
        let is_read_only = forbids_writes.unwrap_or(invocation.is_read_only);
        context.server.links.refusals().check_script(callee.flags)?;
        if callee.flags.is_some_and(|flags| !flags.allows_full_disk()) {
            disk::expect_room(context.server)?;
        }
        context.txn.run_alone();
        context.atomically(out, |context, out| {
            let Self { vm, parts, limit } = self;
            let (db, mark) = (context.txn.db(), out.mark());
            let mut watchdog =
                Watchdog::new(context.server, callee.kind, callee.name, &invocation.whole);
            let mut calls = Calls::new(context, is_read_only);
            calls.is_past_limit_check = callee.flags.is_some();
            let result =
                vm.run(*limit, Host::Script(&mut calls), &mut || watchdog.allows_more(), |lua| {
                    call(lua, *parts, callee, &invocation)?;
                    replies::write(lua, *limit, out);
                    Ok(())
                });
            tidy(vm.unprotected(), *parts, callee.kind, calls.has_tuned_collector);
            let stop = calls.stop;
            context.txn.select(db);
            let Err(failure) = result else { return Ok(()) };
            out.truncate(mark);
            let (text, position) = match failure {
                Failure::Raised(text, position) => (text, position),
                Failure::Syntax(text) => (text, None),
                Failure::OutOfMemory => (Self::OUT_OF_MEMORY.into(), None),
                Failure::Aborted(position) => {
                    return Err(stop.or_else(|| watchdog.stop()).unwrap_or_else(|| {
                        let text = b"ERR Script killed by user with SCRIPT KILL...".into();
                        Error::Reply(locate(text, callee.name, position).into())
                    }));
                }
            };
            out.error(locate(text, callee.name, position));
            Ok(())
        })
    }
}

/// Leaves the result on top.
fn call(
    lua: Lua<'_>,
    parts: Parts,
    callee: Callee<'_>,
    invocation: &Invocation<'_>,
) -> Result<(), Failure> {
    lua.push_ref(parts.error_handler);
    lua.push_ref(callee.function);
    for words in [&invocation.keys, &invocation.arguments] {
        lua.push_table(words.len());
        for (position, word) in (1..).zip(words.clone()) {
            lua.push_bytes(word);
            lua.set_element(-2, position);
        }
    }
    if callee.kind == Kind::Function {
        return lua.try_call(2, 1);
    }
    set_keys_and_arguments(lua, parts);
    lua.try_call(0, 1)
}

/// Pops both.
fn set_keys_and_arguments(lua: Lua<'_>, parts: Parts) {
    lua.push_ref(parts.globals);
    lua.insert(-3);
    lua.set_field(-3, "ARGV");
    lua.set_field(-2, "KEYS");
    lua.pop(1);
}

fn tidy(lua: Lua<'_>, parts: Parts, kind: Kind, has_tuned_collector: bool) {
    if kind == Kind::Script {
        // Not nil, which would let the table forget their names, and rehash at every run.
        lua.push_boolean(false);
        lua.push_boolean(false);
        set_keys_and_arguments(lua, parts);
    }
    if has_tuned_collector {
        lua.reset_collector();
    }
}

fn locate(mut text: Vec<u8>, name: &[u8], position: Option<Position>) -> Vec<u8> {
    if let Some(Position(position)) = position {
        text.extend([b" script: ", name, b", on ", &position, b"."].concat());
    }
    text
}
