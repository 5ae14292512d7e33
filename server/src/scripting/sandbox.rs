//! What a script can see, and that it can change none of it.
//!
//! Stock Lua has no read-only tables. Scripts get *proxies* instead: empty tables whose metatable
//! reads from the real one and refuses writes. The registry maps each proxy to its real table, for
//! the few functions that bypass metatables. No script ever holds a real table.

use super::libraries::{self, registration, set_natives};
use super::lua::{Failure, Lua, Ref, Type, Vm};
use crate::command::Outcome;

pub const READ_ONLY: &str = "Attempt to modify a readonly table";

/// The stock globals that scripts keep. The others reach files or other scripts' environments, or
/// make finalizers.
const STOCK_GLOBALS: &str = "_VERSION assert collectgarbage coroutine error gcinfo getmetatable \
    ipairs math rawequal rawget rawset select setmetatable string table tonumber tostring type";

/// An interpreter that is ready for scripts.
pub struct Sandbox {
    pub vm: Vm,
    pub parts: Parts,
    /// The bytes that its heap may take.
    pub limit: usize,
}

#[derive(Clone, Copy)]
pub struct Parts {
    /// The real table of globals.
    pub globals: Ref,
    /// The globals of a function library while it loads.
    pub library_globals: Ref,
    pub error_handler: Ref,
}

impl Default for Sandbox {
    fn default() -> Self {
        let mut vm = Vm::new();
        let parts = vm.protected(usize::MAX, |lua| Ok::<_, Failure>(furnish(lua)));
        let parts = parts.unwrap_or_else(|failure| unreachable!("no sandbox: {failure:?}"));
        Self { vm, parts, limit: 0 }
    }
}

impl Sandbox {
    pub const OUT_OF_MEMORY: &str = "ERR not enough memory within lua-memory-limit";

    /// Code that is never evicted, with `more` bytes besides, must leave half the limit for running.
    pub fn expect_room_to_keep(&mut self, more: usize) -> Outcome {
        let is_full = |vm: &Vm| vm.used() + more > self.limit / 2;
        if is_full(&self.vm) {
            self.vm.unprotected().collect();
        }
        if is_full(&self.vm) {
            return Err(
                "ERR loaded scripts and functions may take only half of lua-memory-limit".into()
            );
        }
        Ok(())
    }
}

fn furnish(lua: Lua<'_>) -> Parts {
    lua.open_stock_libraries();
    lua.push_table(0);
    for name in STOCK_GLOBALS.split_whitespace() {
        lua.get_field(Lua::GLOBALS, name);
        lua.set_field(-2, name);
    }
    libraries::open(lua);
    protect_fields(lua);
    alias_redis(lua);
    protect_string_metatable(lua);
    refuse_missing_fields(lua);
    lua.push_copy(-1);
    let globals = lua.retain();

    lua.push_copy(-1);
    protect(lua);
    lua.push_table(0);
    set_natives(lua, &[("__index", missing_global)]);
    show_as_metatable(lua);
    lua.push_copy(-1);
    lua.replace(Lua::GLOBALS);
    lua.set_field(-2, "_G");

    lua.push_table(0);
    lua.push_table(0);
    registration::open(lua);
    refuse_missing_fields(lua);
    protect(lua);
    lua.set_field(-2, "redis");
    alias_redis(lua);
    refuse_missing_fields(lua);
    let library_globals = lua.retain();

    lua.push_native(|lua| lua.locate_error(), 0);
    Parts { globals, library_globals, error_handler: lua.retain() }
}

/// Adds Valkey's name for `redis` to the globals on top, so that its libraries load.
fn alias_redis(lua: Lua<'_>) {
    lua.get_field(-1, "redis");
    lua.set_field(-2, "server");
}

/// Makes `globals` what all code sees, whenever it was compiled.
pub fn show_globals(lua: Lua<'_>, globals: Ref) {
    lua.push_metatable(Lua::GLOBALS);
    lua.push_ref(globals);
    lua.set_field(-2, "__index");
    lua.pop(1);
}

/// Pushes the real table, if the value at the positive `index` is a proxy.
pub fn push_real_table(lua: Lua<'_>, index: i32) -> bool {
    if !lua.push_metatable(index) {
        return false;
    }
    lua.pop(1);
    lua.push_copy(index);
    let is_proxy = lua.get(Lua::REGISTRY) == Type::Table;
    if !is_proxy {
        lua.pop(1);
    }
    is_proxy
}

/// Replaces the table on top with a proxy.
fn protect(lua: Lua<'_>) {
    let (real, proxy) = (lua.top(), lua.top() + 1);
    lua.push_table(0);
    lua.push_table(0);
    lua.push_copy(real);
    lua.set_field(-2, "__index");
    set_natives(lua, &[("__newindex", |lua| lua.fail(READ_ONLY))]);
    lua.push_boolean(false);
    lua.set_field(-2, "__metatable");
    lua.set_metatable(proxy);
    lua.push_copy(proxy);
    lua.push_copy(real);
    lua.set(Lua::REGISTRY);
    lua.replace(real);
}

/// Protects every table in the table on top. None of them holds a further one.
fn protect_fields(lua: Lua<'_>) {
    let table = lua.top();
    lua.push_nil();
    while lua.next(table) {
        if lua.type_of(-1) == Type::Table {
            protect(lua);
            lua.push_copy(-2);
            lua.insert(-2);
            lua.set(table);
        } else {
            lua.pop(1);
        }
    }
}

/// Pops a table, whose proxy `getmetatable` then gives for the value below it.
fn show_as_metatable(lua: Lua<'_>) {
    protect(lua);
    lua.push_metatable(-2);
    lua.insert(-2);
    lua.set_field(-2, "__metatable");
    lua.pop(1);
}

/// The globals are on top.
fn protect_string_metatable(lua: Lua<'_>) {
    lua.push_bytes("");
    lua.push_table(0);
    lua.get_field(-3, "string");
    lua.set_field(-2, "__index");
    show_as_metatable(lua);
    lua.pop(1);
}

fn refuse_missing_fields(lua: Lua<'_>) {
    lua.push_table(0);
    set_natives(lua, &[("__index", missing_global)]);
    lua.set_metatable(-2);
}

fn missing_global(lua: Lua<'_>) -> i32 {
    let Some(name) = lua.text(2) else {
        lua.fail("Second argument to luaProtectedTableError must be a string or number")
    };
    lua.push_place();
    lua.push_bytes("Script attempted to access nonexistent global variable '");
    lua.push_bytes(name.to_bytes());
    lua.push_bytes("'");
    lua.concat(4);
    lua.raise()
}
