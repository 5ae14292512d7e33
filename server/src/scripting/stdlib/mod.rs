//! The standard library of scripts: the functions that they can call, where not stock Lua's.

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

use super::lua::{Lua, Native, Result};

/// The deepest nesting that is allowed. Nested data is walked by recursion, so this bounds the use
/// of the thread's stack.
pub const NESTING_MAX: i32 = 1000;

/// Adds fields to the table on top.
type Fill = fn(&mut Lua<'_>) -> Result<()>;

/// Completes the table of globals on top, which already holds the stock modules.
pub fn open(lua: &mut Lua<'_>) -> Result<()> {
    base::open(lua)?;
    extend_module(lua, "string", string::open)?;
    extend_module(lua, "math", math::open)?;
    add_module(lua, "os", |lua| set_natives(lua, &[("clock", clock)]))?;
    add_module(lua, "bit", bit::open)?;
    add_module(lua, "cjson", cjson::open)?;
    add_module(lua, "cmsgpack", cmsgpack::open)?;
    add_module(lua, "struct", structs::open)?;
    add_module(lua, "redis", redis::open)
}

fn add_module(lua: &mut Lua<'_>, name: &'static str, fill: Fill) -> Result<()> {
    lua.push_table(0)?;
    fill(lua)?;
    lua.set_field(-2, name)
}

fn extend_module(lua: &mut Lua<'_>, name: &'static str, fill: Fill) -> Result<()> {
    lua.get_field(-1, name);
    fill(lua)?;
    lua.pop(1);
    Ok(())
}

/// Adds functions to the table on top.
pub fn set_natives(lua: &mut Lua<'_>, natives: &[(&'static str, Native)]) -> Result<()> {
    for &(name, native) in natives {
        lua.push_native(native, 0)?;
        lua.set_field(-2, name)?;
    }
    Ok(())
}

/// Adds functions to the table on top, which share `state` through [`Lua::native_state`].
fn set_natives_sharing(
    lua: &mut Lua<'_>,
    state: impl Copy + Send + 'static,
    natives: &[(&'static str, Native)],
) -> Result<()> {
    lua.push_state(state)?;
    for &(name, native) in natives {
        lua.push_copy(-1);
        lua.push_native(native, 1)?;
        lua.set_field(-3, name)?;
    }
    lua.pop(1);
    Ok(())
}

fn set_strings(lua: &mut Lua<'_>, strings: &[(&'static str, &'static str)]) -> Result<()> {
    for &(name, value) in strings {
        lua.push_literal(value);
        lua.set_field(-2, name)?;
    }
    Ok(())
}

/// `os.clock`: the processor time of the script's thread. The whole process's time would include
/// RocksDB's compactions.
fn clock(lua: &mut Lua<'_>) -> Result<i32> {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime);
    lua.push_number(time.tv_sec as f64 + time.tv_nsec as f64 / 1e9);
    Ok(1)
}
