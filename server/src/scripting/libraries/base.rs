//! Replacements and guards for stock functions that would see through a proxy, catch an abort,
//! load bytecode, overflow or outlast a kill.

use std::ffi::CStr;

use super::{extend, set_natives};
use crate::scripting::Host;
use crate::scripting::lua::{Buffer, Lua, Native, Type};
use crate::scripting::sandbox::{READ_ONLY, push_real_table};

pub fn open(lua: Lua<'_>) {
    set_natives(
        lua,
        &[
            ("load", load),
            ("loadstring", loadstring),
            ("next", next),
            ("pcall", pcall),
            ("unpack", unpack),
            ("xpcall", xpcall),
        ],
    );
    lua.get_field(-1, "next");
    lua.push_native(pairs, 1);
    lua.set_field(-2, "pairs");
    guard(lua, "rawset", write_to_table);
    guard(lua, "setmetatable", write_to_table);
    guard(lua, "rawget", rawget);
    guard(lua, "collectgarbage", collectgarbage);
    extend(lua, "table", |lua| set_natives(lua, &[("insert", insert), ("remove", remove)]));
    extend(lua, "coroutine", |lua| {
        guard(lua, "create", new_coroutine);
        guard(lua, "wrap", new_coroutine);
        guard(lua, "resume", resume);
    });
}

/// Puts `native` in the place of a stock function, to which it can [`Lua::delegate`].
fn guard(lua: Lua<'_>, name: &str, native: Native) {
    lua.get_field(-1, name);
    lua.push_native(native, 1);
    lua.set_field(-2, name);
}

fn refuse_proxy(lua: Lua<'_>) {
    if push_real_table(lua, 1) {
        lua.push_bytes(READ_ONLY);
        lua.raise();
    }
}

fn see_through_proxy(lua: Lua<'_>) {
    if push_real_table(lua, 1) {
        lua.replace(1);
    }
}

fn write_to_table(lua: Lua<'_>) -> i32 {
    refuse_proxy(lua);
    lua.delegate()
}

fn rawget(lua: Lua<'_>) -> i32 {
    see_through_proxy(lua);
    lua.delegate()
}

fn next(lua: Lua<'_>) -> i32 {
    lua.check_table(1);
    see_through_proxy(lua);
    lua.set_top(2);
    if lua.next(1) {
        return 2;
    }
    lua.push_nil();
    1
}

fn pairs(lua: Lua<'_>) -> i32 {
    lua.check_table(1);
    lua.push_copy(Lua::upvalue(1));
    lua.push_copy(1);
    lua.push_nil();
    3
}

fn insert(lua: Lua<'_>) -> i32 {
    lua.check_table(1);
    refuse_proxy(lua);
    let end = lua.length(1).saturating_add(1);
    let position = match lua.top() {
        2 => end,
        3 => lua.check_integer(2) as i32,
        _ => lua.fail("wrong number of arguments to 'insert'"),
    };
    for moved in (position..end).rev() {
        lua.spend(1);
        lua.get_element(1, moved);
        lua.set_element(1, moved + 1);
    }
    lua.set_element(1, position);
    0
}

/// A table of 31 elements can have a length of a billion.
fn remove(lua: Lua<'_>) -> i32 {
    lua.check_table(1);
    let last = lua.length(1);
    let position = lua.integer_or(2, last.into()) as i32;
    if !(1..=last).contains(&position) {
        return 0;
    }
    lua.get_element(1, position);
    for freed in position..last {
        lua.spend(1);
        lua.get_element(1, freed + 1);
        lua.set_element(1, freed);
    }
    lua.push_nil();
    lua.set_element(1, last);
    1
}

fn unpack(lua: Lua<'_>) -> i32 {
    lua.check_table(1);
    let first = lua.integer_or(2, 1) as i32;
    let last = lua.integer_or(3, lua.length(1).into()) as i32;
    let count = (i64::from(last) - i64::from(first) + 1).clamp(0, i32::MAX.into()) as i32;
    if !lua.reserve(count) {
        lua.fail("too many results to unpack");
    }
    for position in first..=last {
        lua.get_element(1, position);
    }
    count
}

/// As in Redis, an error table is caught as its text.
fn pcall(lua: Lua<'_>) -> i32 {
    lua.check_any(1);
    lua.push_boolean(true);
    lua.insert(1);
    if lua.call_catching(lua.top() - 2, 0) {
        return lua.top();
    }
    lua.push_boolean(false);
    let has_text = lua.type_of(2) == Type::Table
        && matches!(lua.get_field(2, "err"), Type::String | Type::Number);
    if !has_text {
        lua.set_top(3);
        lua.push_copy(2);
    }
    2
}

fn xpcall(lua: Lua<'_>) -> i32 {
    /// After an error from the hook, a handler would run with hooks off, and could not be ended.
    fn handle_unless_aborted(lua: Lua<'_>) -> i32 {
        if !lua.is_aborted() {
            lua.push_copy(Lua::upvalue(1));
            lua.insert(1);
            lua.call(1, 1);
        }
        1
    }
    lua.check_any(2);
    lua.set_top(2);
    lua.push_native(handle_unless_aborted, 1);
    lua.insert(1);
    // Making room for the flag first keeps it from needing any above the results.
    lua.push_boolean(true);
    lua.insert(2);
    if !lua.call_catching(0, 1) {
        lua.push_boolean(false);
        lua.replace(2);
    }
    lua.top() - 1
}

/// Each coroutine counts its instructions from zero, so short ones would never reach the hook.
fn new_coroutine(lua: Lua<'_>) -> i32 {
    lua.spend(100);
    lua.delegate()
}

fn resume(lua: Lua<'_>) -> i32 {
    let results = lua.delegate();
    lua.pass_on_abort();
    results
}

fn collectgarbage(lua: Lua<'_>) -> i32 {
    if let Host::Script(calls) = lua.host() {
        calls.has_tuned_collector = true;
    }
    lua.spend(100);
    lua.delegate()
}

fn loadstring(lua: Lua<'_>) -> i32 {
    let name = lua.check_text(if lua.is_nil(2) { 1 } else { 2 });
    compile(lua, lua.check_bytes(1), name)
}

/// Reads all pieces first, so that no script code runs while the parser does.
fn load(lua: Lua<'_>) -> i32 {
    let name = if lua.is_nil(2) { c"=(load)" } else { lua.check_text(2) };
    lua.check_function(1);
    let mut source = Buffer::new(lua);
    let top = lua.top();
    loop {
        lua.spend(1);
        lua.push_copy(1);
        if !lua.call_catching(0, 0) {
            return nil_and_message(lua);
        }
        lua.set_top(top + 1);
        match lua.bytes(-1) {
            Some([]) => break,
            Some(piece) => source.extend(piece),
            None if lua.is_nil(-1) => break,
            None => {
                lua.push_place();
                lua.push_bytes("reader function must return a string");
                lua.concat(2);
                return nil_and_message(lua);
            }
        }
        lua.pop(1);
    }
    compile(lua, source.bytes(), name)
}

fn compile(lua: Lua<'_>, source: &[u8], name: &CStr) -> i32 {
    lua.spend(source.len());
    if lua.compile(source, name) { 1 } else { nil_and_message(lua) }
}

fn nil_and_message(lua: Lua<'_>) -> i32 {
    lua.push_nil();
    lua.insert(-2);
    2
}
