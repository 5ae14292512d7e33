//! The `redis` table of a library while it loads.

use std::sync::Arc;

use super::redis::open_common;
use super::set_natives;
use crate::scripting::Host;
use crate::scripting::functions::{Function, Registrations};
use crate::scripting::header::{BAD_NAME, ScriptFlags, is_valid_name};
use crate::scripting::lua::{Lua, Result, Type};
use crate::scripting::replies::error_table;
use crate::scripting::sandbox::Sandbox;
use crate::state::command::Keyword;

pub fn open(lua: &mut Lua<'_>) -> Result<()> {
    open_common(lua)?;
    set_natives(lua, &[("register_function", register_function)])
}

/// The stack slots in which the arguments end up, however they were given.
const NAME: i32 = 1;
const CALLBACK: i32 = 2;
const DESCRIPTION: i32 = 3;

const UNKNOWN_ARGUMENT: &str = "ERR unknown argument given to redis.register_function";

fn register_function(lua: &mut Lua<'_>) -> Result<i32> {
    lua.with_host(|lua, host| match host {
        Host::Library(registered) => register(lua, registered).map(|()| 0),
        Host::Script(_) => Err(error_table(
            lua,
            "ERR redis.register_function can only be called on FUNCTION LOAD command",
        )),
    })
}

fn register(lua: &mut Lua<'_>, registered: &mut Registrations) -> Result<()> {
    let flags = match lua.top() {
        1 => read_named(lua),
        2 if lua.bytes(NAME).is_none() => {
            Err("ERR first argument to redis.register_function must be a string")
        }
        2 if lua.type_of(CALLBACK) != Type::Function => {
            Err("ERR second argument to redis.register_function must be a function")
        }
        2 => Ok(ScriptFlags::default()),
        _ => Err("ERR wrong number of arguments to redis.register_function"),
    };
    let flags = flags.map_err(|text| error_table(lua, text))?;
    let name = lua.check_bytes(NAME)?;
    let description = lua.pinned_bytes(DESCRIPTION);
    registered.size +=
        3 * name.len() + description.map_or(0, <[u8]>::len) + 2 * size_of::<Function>();
    if registered.size > lua.memory_left() {
        return Err(error_table(lua, Sandbox::OUT_OF_MEMORY));
    } else if !is_valid_name(name) {
        return Err(error_table(lua, BAD_NAME));
    } else if registered.functions.contains_key(&name.to_ascii_lowercase()) {
        return Err(error_table(lua, "ERR Function already exists in the library"));
    }
    lua.push_copy(CALLBACK);
    let callback = lua.retain()?;
    let function = Function::new(name.into(), description.map(Vec::from), flags, callback);
    registered.functions.insert(name.to_ascii_lowercase(), Arc::new(function));
    Ok(())
}

/// Moves named arguments to their slots, and returns the flags.
#[rustfmt::skip]
fn read_named(lua: &mut Lua<'_>) -> Result<ScriptFlags, &'static str> {
    if lua.type_of(1) != Type::Table {
        return Err("ERR calling redis.register_function with a single argument is only applicable to Lua table (representing named arguments).");
    }
    let table = DESCRIPTION + 1;
    let mut flags = ScriptFlags::default();
    for _ in NAME..=DESCRIPTION {
        lua.push_nil();
        lua.insert(1);
    }
    lua.push_nil();
    while lua.next(table).map_err(|_| UNKNOWN_ARGUMENT)? {
        let key = lua.text(-2).ok_or("ERR named argument key given to redis.register_function is not a string")?;
        let key = Keyword::of(key);
        match (&*key, lua.type_of(-1)) {
            (b"FUNCTION_NAME", Type::String | Type::Number) => lua.replace(NAME),
            (b"FUNCTION_NAME", _) => return Err("ERR function_name argument given to redis.register_function must be a string"),
            (b"DESCRIPTION", Type::String | Type::Number) => lua.replace(DESCRIPTION),
            (b"DESCRIPTION", _) => return Err("ERR description argument given to redis.register_function must be a string"),
            (b"CALLBACK", Type::Function) => lua.replace(CALLBACK),
            (b"CALLBACK", _) => return Err("ERR callback argument given to redis.register_function must be a function"),
            (b"FLAGS", Type::Table) => flags = pop_flags(lua).ok_or("ERR unknown flag given")?,
            (b"FLAGS", _) => return Err("ERR flags argument to redis.register_function must be a table representing function flags"),
            _ => return Err(UNKNOWN_ARGUMENT),
        }
    }
    if lua.is_nil(NAME) {
        Err("ERR redis.register_function must get a function name argument")
    } else if lua.is_nil(CALLBACK) {
        Err("ERR redis.register_function must get a callback argument")
    } else {
        Ok(flags)
    }
}

fn pop_flags(lua: &mut Lua<'_>) -> Option<ScriptFlags> {
    let mut flags = ScriptFlags::default();
    for position in 1.. {
        lua.get_element(-1, position);
        if lua.is_nil(-1) {
            break;
        }
        let name = lua.text(-1)?;
        flags = flags.with(|known| known.eq_ignore_ascii_case(name))?;
        lua.pop(1);
    }
    lua.pop(2);
    Some(flags)
}
