//! The sandbox: the globals that a script can see, all of which are read-only.
//!
//! Stock Lua has no read-only tables. Scripts get *proxies* instead: empty tables whose metatable
//! reads from the real one and refuses writes. Each proxy also has its real table attached, for
//! the few functions that bypass metatables. No script ever holds a real table.

use super::lua::{Error, Lua, Ref, Result, Type, Vm};
use super::stdlib::{self, registration, set_natives};
use crate::state::command::Outcome;

pub const READ_ONLY: &str = "Attempt to modify a readonly table";

/// The stock globals that scripts keep. The others reach files or other scripts' environments, or
/// make finalizers.
const STOCK_GLOBALS: &str = "_VERSION assert collectgarbage coroutine error gcinfo getmetatable \
    ipairs math next rawequal rawget rawset select setmetatable string table tonumber tostring type";

/// An interpreter that is ready for scripts.
pub struct Sandbox {
    pub vm: Vm,
    pub globals: Globals,
    /// The bytes that its heap may take.
    pub limit: usize,
}

/// The real tables that can stand behind the proxy `_G`.
#[derive(Clone, Copy)]
pub struct Globals {
    /// What a script or a function sees while it runs.
    pub running: Ref,
    /// What a function library sees while it loads.
    pub loading: Ref,
}

impl Default for Sandbox {
    fn default() -> Self {
        let mut vm = Vm::new();
        let globals = vm.maintain(create_globals);
        Self { vm, globals, limit: 0 }
    }
}

impl Sandbox {
    pub const OUT_OF_MEMORY: &str = "ERR not enough memory within lua-memory-limit";

    /// Fails unless the heap and `more` bytes fit in half the limit. Code that is never evicted must
    /// leave the other half for running.
    pub fn expect_room_to_keep(&mut self, more: usize) -> Outcome {
        let is_full = |vm: &Vm| vm.used() + more > self.limit / 2;
        if is_full(&self.vm) {
            self.vm.collect();
        }
        if is_full(&self.vm) {
            return Err(
                "ERR loaded scripts and functions may take only half of lua-memory-limit".into()
            );
        }
        Ok(())
    }
}

fn create_globals(lua: &mut Lua<'_>) -> Result<Globals> {
    lua.open_stock_libraries()?;
    lua.push_globals();
    lua.push_table(0)?;
    for name in STOCK_GLOBALS.split_whitespace() {
        lua.get_field(-2, name);
        lua.set_field(-2, name)?;
    }
    stdlib::open(lua)?;
    protect_fields(lua)?;
    alias_redis(lua)?;
    protect_string_metatable(lua)?;
    refuse_missing_fields(lua)?;
    lua.push_copy(-1);
    let running = lua.retain()?;

    lua.push_copy(-1);
    protect(lua)?;
    lua.push_table(0)?;
    set_natives(lua, &[("__index", missing_global)])?;
    show_as_metatable(lua)?;
    lua.push_copy(-1);
    lua.set_globals();
    lua.set_field(-2, "_G")?;

    lua.push_table(0)?;
    lua.push_table(0)?;
    registration::open(lua)?;
    refuse_missing_fields(lua)?;
    protect(lua)?;
    lua.set_field(-2, "redis")?;
    alias_redis(lua)?;
    refuse_missing_fields(lua)?;
    Ok(Globals { running, loading: lua.retain()? })
}

/// Adds Valkey's name for `redis` to the globals on top, so that its libraries load.
fn alias_redis(lua: &mut Lua<'_>) -> Result<()> {
    lua.get_field(-1, "redis");
    lua.set_field(-2, "server")
}

/// Makes `globals` what all code sees, whenever it was compiled.
pub fn show_globals(lua: &mut Lua<'_>, globals: Ref) -> Result<()> {
    lua.push_globals();
    lua.push_metatable(-1);
    lua.push_ref(globals);
    lua.set_field(-2, "__index")?;
    lua.pop(2);
    Ok(())
}

/// Pushes the real table, if the value at the positive `index` is a proxy.
pub fn push_real_table(lua: &mut Lua<'_>, index: i32) -> bool {
    if lua.type_of(index) != Type::Table || !lua.push_metatable(index) {
        return false;
    }
    lua.pop(1);
    lua.push_attached(index);
    let is_proxy = lua.type_of(-1) == Type::Table;
    if !is_proxy {
        lua.pop(1);
    }
    is_proxy
}

/// Replaces the table on top with a proxy.
fn protect(lua: &mut Lua<'_>) -> Result<()> {
    let real = lua.top();
    let proxy = real + 1;
    lua.push_table(0)?;
    lua.push_table(0)?;
    lua.push_copy(real);
    lua.set_field(-2, "__index")?;
    set_natives(lua, &[("__newindex", |_| Err(Error::message(READ_ONLY)))])?;
    lua.push_boolean(false);
    lua.set_field(-2, "__metatable")?;
    lua.set_metatable(proxy);
    lua.push_copy(real);
    lua.attach(proxy)?;
    lua.replace(real);
    Ok(())
}

/// Protects every table in the table on top. None of them holds a further table.
fn protect_fields(lua: &mut Lua<'_>) -> Result<()> {
    let table = lua.top();
    lua.push_nil();
    while lua.next(table)? {
        if lua.type_of(-1) == Type::Table {
            protect(lua)?;
            lua.push_copy(-2);
            lua.insert(-2);
            lua.set(table)?;
        } else {
            lua.pop(1);
        }
    }
    Ok(())
}

/// Pops a table, and makes a proxy of it the result of `getmetatable` for the value below it.
fn show_as_metatable(lua: &mut Lua<'_>) -> Result<()> {
    protect(lua)?;
    lua.push_metatable(-2);
    lua.insert(-2);
    lua.set_field(-2, "__metatable")?;
    lua.pop(1);
    Ok(())
}

/// Hides the metatable that all strings share. The globals must be on top.
fn protect_string_metatable(lua: &mut Lua<'_>) -> Result<()> {
    lua.push_literal("");
    lua.push_table(0)?;
    lua.get_field(-3, "string");
    lua.set_field(-2, "__index")?;
    show_as_metatable(lua)?;
    lua.pop(1);
    Ok(())
}

/// Makes it an error to read a missing field of the table on top.
fn refuse_missing_fields(lua: &mut Lua<'_>) -> Result<()> {
    lua.push_table(0)?;
    set_natives(lua, &[("__index", missing_global)])?;
    lua.set_metatable(-2);
    Ok(())
}

fn missing_global(lua: &mut Lua<'_>) -> Result<i32> {
    let Some(name) = lua.text(2) else {
        let text = "Second argument to luaProtectedTableError must be a string or number";
        return Err(Error::message(text));
    };
    let before = b"Script attempted to access nonexistent global variable '";
    Err(Error::message([before, name, b"'"].concat()))
}
