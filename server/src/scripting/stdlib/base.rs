//! Replacements and guards for stock functions that would bypass a proxy, catch an abort, load
//! bytecode, overflow or run on after a kill.

use std::ffi::CStr;

use super::{extend_module, set_natives};
use crate::scripting::Host;
use crate::scripting::lua::{Buffer, Error, Guard, Lua, Result, Type};
use crate::scripting::sandbox::{READ_ONLY, push_real_table};

pub fn open(lua: &mut Lua<'_>) -> Result<()> {
    set_natives(
        lua,
        &[
            ("load", load),
            ("loadstring", loadstring),
            ("pcall", pcall),
            ("unpack", unpack),
            ("xpcall", xpcall),
        ],
    )?;
    guard(lua, "next", use_real_table)?;
    lua.get_field(-1, "next");
    lua.push_native(pairs, 1)?;
    lua.set_field(-2, "pairs")?;
    guard(lua, "rawset", refuse_proxy)?;
    guard(lua, "setmetatable", refuse_proxy)?;
    guard(lua, "rawget", use_real_table)?;
    guard(lua, "collectgarbage", note_collector_use)?;
    extend_module(lua, "table", |lua| set_natives(lua, &[("insert", insert), ("remove", remove)]))?;
    extend_module(lua, "coroutine", |lua| {
        guard(lua, "create", charge_for_coroutine)?;
        guard(lua, "wrap", charge_for_coroutine)?;
        // An empty guard is enough: every guarded function re-raises an abort that it caught.
        guard(lua, "resume", |_| Ok(()))
    })
}

/// Has `guard` run before a stock function of the table on top.
fn guard(lua: &mut Lua<'_>, name: &'static str, guard: Guard) -> Result<()> {
    lua.get_field(-1, name);
    lua.push_guarded(guard)?;
    lua.set_field(-2, name)
}

fn refuse_proxy(lua: &mut Lua<'_>) -> Result<()> {
    if push_real_table(lua, 1) {
        lua.push_literal(READ_ONLY);
        return Err(Error::top_value());
    }
    Ok(())
}

fn use_real_table(lua: &mut Lua<'_>) -> Result<()> {
    if push_real_table(lua, 1) {
        lua.replace(1);
    }
    Ok(())
}

/// Counts a coroutine as 100 steps of work. Each coroutine counts its instructions from zero, so a
/// script made of short ones would otherwise never reach the hook.
fn charge_for_coroutine(lua: &mut Lua<'_>) -> Result<()> {
    lua.spend(100)
}

fn note_collector_use(lua: &mut Lua<'_>) -> Result<()> {
    lua.with_host(|lua, host| {
        if let Host::Script(calls) = host {
            calls.has_tuned_collector = true;
        }
        lua.spend(100)
    })
}

fn pairs(lua: &mut Lua<'_>) -> Result<i32> {
    lua.check_table(1)?;
    lua.push_upvalue(1);
    lua.push_copy(1);
    lua.push_nil();
    Ok(3)
}

fn insert(lua: &mut Lua<'_>) -> Result<i32> {
    lua.check_table(1)?;
    refuse_proxy(lua)?;
    let end = lua.length(1).saturating_add(1);
    let position = match lua.top() {
        2 => end,
        3 => lua.check_integer(2)? as i32,
        _ => return Err(Error::message("wrong number of arguments to 'insert'")),
    };
    for moved in (position..end).rev() {
        lua.spend(1)?;
        lua.get_element(1, moved);
        lua.set_element(1, moved + 1)?;
    }
    lua.set_element(1, position)?;
    Ok(0)
}

/// `table.remove`. Unlike the stock function it can be killed, which matters because a sparse table
/// of 31 elements can have a length of a billion.
fn remove(lua: &mut Lua<'_>) -> Result<i32> {
    lua.check_table(1)?;
    let last = lua.length(1);
    let position = lua.integer_or(2, last.into())? as i32;
    if !(1..=last).contains(&position) {
        return Ok(0);
    }
    lua.get_element(1, position);
    for freed in position..last {
        lua.spend(1)?;
        lua.get_element(1, freed + 1);
        lua.set_element(1, freed)?;
    }
    lua.push_nil();
    lua.set_element(1, last)?;
    Ok(1)
}

fn unpack(lua: &mut Lua<'_>) -> Result<i32> {
    lua.check_table(1)?;
    let first = lua.integer_or(2, 1)? as i32;
    let last = lua.integer_or(3, lua.length(1).into())? as i32;
    let count = (i64::from(last) - i64::from(first) + 1).clamp(0, i32::MAX.into()) as i32;
    if !lua.reserve(count) {
        return Err(Error::message("too many results to unpack"));
    }
    for position in first..=last {
        lua.get_element(1, position);
    }
    Ok(count)
}

/// `pcall`. As in Redis, if the error is a table with an `err` field, it returns that field.
fn pcall(lua: &mut Lua<'_>) -> Result<i32> {
    lua.check_any(1)?;
    lua.push_boolean(true);
    lua.insert(1);
    if lua.call_catching(lua.top() - 2, None)? {
        return Ok(lua.top());
    }
    lua.push_boolean(false);
    let has_text = lua.type_of(2) == Type::Table
        && matches!(lua.get_field(2, "err"), Type::String | Type::Number);
    if !has_text {
        lua.set_top(3);
        lua.push_copy(2);
    }
    Ok(2)
}

fn xpcall(lua: &mut Lua<'_>) -> Result<i32> {
    lua.check_any(2)?;
    lua.set_top(2);
    lua.push_error_handler()?;
    lua.insert(1);
    // The status goes in first, since the results may fill the stack.
    lua.push_boolean(true);
    lua.insert(2);
    if !lua.call_catching(0, Some(1))? {
        lua.push_boolean(false);
        lua.replace(2);
    }
    Ok(lua.top() - 1)
}

fn loadstring(lua: &mut Lua<'_>) -> Result<i32> {
    let name = lua.check_text(if lua.is_nil(2) { 1 } else { 2 })?;
    let source = lua.check_bytes(1)?;
    compile(lua, source, name)
}

/// `load`. It reads all pieces of the source first, so that no script code runs during parsing.
fn load(lua: &mut Lua<'_>) -> Result<i32> {
    let name = if lua.is_nil(2) { c"=(load)" } else { lua.check_text(2)? };
    lua.check_function(1)?;
    let mut source = Buffer::new(lua);
    let top = lua.top();
    loop {
        lua.spend(1)?;
        lua.push_copy(1);
        if !lua.call_catching(0, None)? {
            return Ok(nil_and_message(lua));
        }
        lua.set_top(top + 1);
        match lua.bytes(-1) {
            Some([]) => break,
            Some(piece) => source.extend(piece)?,
            None if lua.is_nil(-1) => break,
            None => {
                lua.push_caller_position();
                let position = lua.bytes(-1).unwrap_or_default();
                lua.push_bytes(&[position, b"reader function must return a string"].concat())?;
                return Ok(nil_and_message(lua));
            }
        }
        lua.pop(1);
    }
    compile(lua, source.bytes(), name)
}

fn compile(lua: &mut Lua<'_>, source: &[u8], name: &CStr) -> Result<i32> {
    lua.spend(source.len())?;
    match lua.compile(source, name) {
        Ok(()) => Ok(1),
        Err(_) => Ok(nil_and_message(lua)),
    }
}

/// Returns nil and the message on top, as `load` does for an error.
fn nil_and_message(lua: &mut Lua<'_>) -> i32 {
    lua.push_nil();
    lua.insert(-2);
    2
}
