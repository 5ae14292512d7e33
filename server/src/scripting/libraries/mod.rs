//! The functions that scripts can call, where they are not stock Lua's.

mod base;
mod bit;
mod cjson;
mod cmsgpack;
mod math;
mod pattern;
pub mod redis;
pub mod registration;
mod string;
mod structs;

use super::lua::{Lua, Native};

/// Nested data is walked by recursion, so this bounds the use of the thread's stack.
pub const NESTING_MAX: i32 = 1000;

/// Completes the globals on top, which hold the stock libraries.
pub fn open(lua: Lua<'_>) {
    base::open(lua);
    extend(lua, "string", string::open);
    extend(lua, "math", math::open);
    add(lua, "os", |lua| set_natives(lua, &[("clock", clock)]));
    add(lua, "bit", bit::open);
    add(lua, "cjson", cjson::open);
    add(lua, "cmsgpack", cmsgpack::open);
    add(lua, "struct", structs::open);
    add(lua, "redis", redis::open);
}

fn add(lua: Lua<'_>, name: &str, fill: fn(Lua<'_>)) {
    lua.push_table(0);
    fill(lua);
    lua.set_field(-2, name);
}

fn extend(lua: Lua<'_>, name: &str, fill: fn(Lua<'_>)) {
    lua.get_field(-1, name);
    fill(lua);
    lua.pop(1);
}

/// Adds functions to the table on top.
pub fn set_natives(lua: Lua<'_>, natives: &[(&str, Native)]) {
    for &(name, native) in natives {
        lua.push_native(native, 0);
        lua.set_field(-2, name);
    }
}

/// Adds functions to the table on top, which share `state` through [`Lua::cell`].
fn set_natives_sharing(lua: Lua<'_>, state: impl Copy, natives: &[(&str, Native)]) {
    lua.push_cell(state);
    for &(name, native) in natives {
        lua.push_copy(-1);
        lua.push_native(native, 1);
        lua.set_field(-3, name);
    }
    lua.pop(1);
}

fn set_strings(lua: Lua<'_>, strings: &[(&str, &str)]) {
    for (name, value) in strings {
        lua.push_bytes(value);
        lua.set_field(-2, name);
    }
}

/// The processor time of the script's thread. The process's would count compactions too.
fn clock(lua: Lua<'_>) -> i32 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime);
    lua.push_number(time.tv_sec as f64 + time.tv_nsec as f64 / 1e9);
    1
}
