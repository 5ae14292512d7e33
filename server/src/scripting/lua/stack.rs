//! Values on Lua's stack. Indexes are Lua's: 1 is the first argument, and -1 the top.
//!
//! Every `unsafe` block here is one call of the C API, on an open state, under the rules that the
//! parent module gives.

use std::cell::Cell;
use std::ffi::{CStr, c_void};
use std::marker::PhantomData;
use std::ptr::null_mut;

use mlua_sys as ffi;

/// A function that scripts can call. It returns how many results it left on top of the stack.
pub type Native = fn(Lua<'_>) -> i32;

/// The stack of the running function.
#[derive(Clone, Copy)]
pub struct Lua<'l>(*mut ffi::lua_State, PhantomData<&'l ()>);

/// Keeps a value alive until [`Lua::release`].
#[derive(Clone, Copy, Debug)]
pub struct Ref(i32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Type {
    /// An argument that was not passed.
    Absent,
    Nil,
    Boolean,
    /// `cjson.null`, the only userdata that scripts can hold.
    Null,
    Number,
    String,
    Table,
    Function,
    Other,
}

impl<'l> Lua<'l> {
    pub const GLOBALS: i32 = ffi::LUA_GLOBALSINDEX;
    pub const REGISTRY: i32 = ffi::LUA_REGISTRYINDEX;

    /// # Safety
    /// `state` is the running thread of a [`super::Vm`].
    pub(super) unsafe fn new(state: *mut ffi::lua_State) -> Self {
        Self(state, PhantomData)
    }

    pub(super) fn state(self) -> *mut ffi::lua_State {
        self.0
    }

    /// Opens the base, coroutine, table, string and math libraries. None other is linked in.
    pub fn open_stock_libraries(self) {
        for open in [ffi::luaopen_base, ffi::luaopen_table, ffi::luaopen_string, ffi::luaopen_math]
        {
            unsafe { ffi::lua_pushcfunction(self.0, open) };
            self.call(0, 0);
        }
    }

    pub fn top(self) -> i32 {
        unsafe { ffi::lua_gettop(self.0) }
    }

    pub fn set_top(self, top: i32) {
        unsafe { ffi::lua_settop(self.0, top) }
    }

    pub fn pop(self, count: i32) {
        self.set_top(-count - 1);
    }

    /// Moves the top value to `index`, shifting what is there up.
    pub fn insert(self, index: i32) {
        unsafe { ffi::lua_insert(self.0, index) }
    }

    /// Pops the top value into `index`.
    pub fn replace(self, index: i32) {
        unsafe { ffi::lua_replace(self.0, index) }
    }

    /// Makes room for more values than the 20 that a function starts with, up to 8,000.
    #[must_use]
    pub fn reserve(self, count: i32) -> bool {
        unsafe { ffi::lua_checkstack(self.0, count) != 0 }
    }

    pub fn type_of(self, index: i32) -> Type {
        match unsafe { ffi::lua_type(self.0, index) } {
            ffi::LUA_TNONE => Type::Absent,
            ffi::LUA_TNIL => Type::Nil,
            ffi::LUA_TBOOLEAN => Type::Boolean,
            ffi::LUA_TLIGHTUSERDATA => Type::Null,
            ffi::LUA_TNUMBER => Type::Number,
            ffi::LUA_TSTRING => Type::String,
            ffi::LUA_TTABLE => Type::Table,
            ffi::LUA_TFUNCTION => Type::Function,
            _ => Type::Other,
        }
    }

    pub fn type_name(self, index: i32) -> &'static str {
        unsafe { CStr::from_ptr(ffi::luaL_typename(self.0, index)) }.to_str().unwrap_or_default()
    }

    pub fn is_nil(self, index: i32) -> bool {
        matches!(self.type_of(index), Type::Absent | Type::Nil)
    }

    /// Whether the value is a number, or a string that spells one.
    pub fn is_numeric(self, index: i32) -> bool {
        unsafe { ffi::lua_isnumber(self.0, index) != 0 }
    }

    pub fn is_true(self, index: i32) -> bool {
        unsafe { ffi::lua_toboolean(self.0, index) != 0 }
    }

    /// 0 unless the value is numeric.
    pub fn number(self, index: i32) -> f64 {
        unsafe { ffi::lua_tonumber(self.0, index) }
    }

    /// A string's bytes. A number is turned into a string where it is.
    pub fn bytes(self, index: i32) -> Option<&'l [u8]> {
        let mut len = 0;
        let start = unsafe { ffi::lua_tolstring(self.0, index, &mut len) };
        (!start.is_null()).then(|| unsafe { std::slice::from_raw_parts(start.cast(), len) })
    }

    /// Like [`Lua::bytes`], up to the first zero byte.
    pub fn text(self, index: i32) -> Option<&'l CStr> {
        // Lua ends every string with a zero.
        self.bytes(index).map(|bytes| unsafe { CStr::from_ptr(bytes.as_ptr().cast()) })
    }

    /// What `#` gives for a table.
    pub fn length(self, table: i32) -> i32 {
        unsafe { ffi::lua_objlen(self.0, table) as i32 }
    }

    pub fn push_nil(self) {
        unsafe { ffi::lua_pushnil(self.0) }
    }

    pub fn push_null(self) {
        unsafe { ffi::lua_pushlightuserdata(self.0, null_mut()) }
    }

    pub fn push_boolean(self, value: bool) {
        unsafe { ffi::lua_pushboolean(self.0, value.into()) }
    }

    pub fn push_number(self, number: impl Into<f64>) {
        unsafe { ffi::lua_pushnumber(self.0, number.into()) }
    }

    pub fn push_bytes(self, bytes: &(impl AsRef<[u8]> + ?Sized)) {
        let bytes = bytes.as_ref();
        unsafe { ffi::lua_pushlstring(self.0, bytes.as_ptr().cast(), bytes.len()) };
    }

    pub fn push_copy(self, index: i32) {
        unsafe { ffi::lua_pushvalue(self.0, index) }
    }

    /// A new table, with room for `elements` in its array.
    pub fn push_table(self, elements: usize) {
        unsafe { ffi::lua_createtable(self.0, elements.min(1 << 20) as i32, 0) }
    }

    /// Replaces the top `count` strings with their concatenation.
    pub fn concat(self, count: i32) {
        unsafe { ffi::lua_concat(self.0, count) }
    }

    /// Pops `upvalues` values into a new function, which finds them at [`Lua::upvalue`].
    pub fn push_native(self, native: Native, upvalues: i32) {
        unsafe extern "C-unwind" fn enter(state: *mut ffi::lua_State) -> i32 {
            // The first upvalue is the pointer that is pushed below.
            let pointer = unsafe { ffi::lua_touserdata(state, ffi::lua_upvalueindex(1)) };
            let native = unsafe { std::mem::transmute::<*mut c_void, Native>(pointer) };
            native(Lua(state, PhantomData))
        }
        unsafe { ffi::lua_pushlightuserdata(self.0, native as *mut c_void) };
        self.insert(-upvalues - 1);
        unsafe { ffi::lua_pushcclosure(self.0, enter, upvalues + 1) }
    }

    /// The index of the running function's upvalue, counted from 1.
    pub const fn upvalue(number: i32) -> i32 {
        ffi::lua_upvalueindex(number + 1)
    }

    /// Runs the stock function in the first upvalue as if it had been called in place of this one,
    /// so that its errors name the right function and line. It must have no upvalues of its own.
    pub fn delegate(self) -> i32 {
        match unsafe { ffi::lua_tocfunction(self.0, Self::upvalue(1)) } {
            Some(stock) => unsafe { stock(self.0) },
            None => unreachable!("a guard holds the function that it guards"),
        }
    }

    /// Rust data for native functions to keep as an upvalue.
    pub fn push_cell<T: Copy>(self, value: T) {
        const { assert!(align_of::<T>() <= align_of::<f64>()) };
        unsafe { ffi::lua_newuserdata(self.0, size_of::<T>()).cast::<T>().write(value) }
    }

    /// The first upvalue, which [`Lua::push_cell`] made from a `T`.
    pub fn cell<T: Copy>(self) -> &'l Cell<T> {
        assert_eq!(self.length(Self::upvalue(1)) as usize, size_of::<T>());
        unsafe { &*ffi::lua_touserdata(self.0, Self::upvalue(1)).cast() }
    }

    /// Replaces the key on top with its value. This and the following ignore metatables.
    pub fn get(self, table: i32) -> Type {
        unsafe { ffi::lua_rawget_(self.0, table) };
        self.type_of(-1)
    }

    pub fn get_field(self, table: i32, name: &str) -> Type {
        self.push_bytes(name);
        self.get(below_push(table))
    }

    pub fn get_element(self, table: i32, position: i32) -> Type {
        unsafe { ffi::lua_rawgeti_(self.0, table, position) };
        self.type_of(-1)
    }

    /// Pops a key and the value above it into the table.
    pub fn set(self, table: i32) {
        unsafe { ffi::lua_rawset(self.0, table) }
    }

    /// Pops the value.
    pub fn set_field(self, table: i32, name: &str) {
        self.push_bytes(name);
        self.insert(-2);
        self.set(below_push(table));
    }

    /// Pops the value.
    pub fn set_element(self, table: i32, position: i32) {
        unsafe { ffi::lua_rawseti_(self.0, table, position) }
    }

    /// Pops a key, nil at first, and pushes the next key and its value, if there is one.
    pub fn next(self, table: i32) -> bool {
        unsafe { ffi::lua_next(self.0, table) != 0 }
    }

    /// Like [`Lua::get`], but as a script would: a metatable may run script code.
    pub fn index(self, table: i32) {
        unsafe { ffi::lua_gettable_(self.0, table) }
    }

    /// Pushes the value's metatable, if it has one.
    pub fn push_metatable(self, index: i32) -> bool {
        unsafe { ffi::lua_getmetatable(self.0, index) != 0 }
    }

    /// Pops the metatable.
    pub fn set_metatable(self, index: i32) {
        unsafe { ffi::lua_setmetatable(self.0, index) };
    }

    /// Calls the function below its `arguments`.
    pub fn call(self, arguments: i32, results: i32) {
        unsafe { ffi::lua_call(self.0, arguments, results) }
    }

    /// Pops the value.
    pub fn retain(self) -> Ref {
        Ref(unsafe { ffi::luaL_ref(self.0, Self::REGISTRY) })
    }

    pub fn push_ref(self, Ref(slot): Ref) {
        unsafe { ffi::lua_rawgeti_(self.0, Self::REGISTRY, slot) }
    }

    pub fn release(self, Ref(slot): Ref) {
        unsafe { ffi::luaL_unref(self.0, Self::REGISTRY, slot) }
    }

    /// Undoes whatever `collectgarbage` can change.
    pub fn reset_collector(self) {
        for (setting, default) in
            [(ffi::LUA_GCSETPAUSE, 200), (ffi::LUA_GCSETSTEPMUL, 200), (ffi::LUA_GCRESTART, 0)]
        {
            unsafe { ffi::lua_gc(self.0, setting, default) };
        }
    }
}

/// What `index` becomes once one more value is pushed.
fn below_push(index: i32) -> i32 {
    if (Lua::REGISTRY + 1..0).contains(&index) { index - 1 } else { index }
}
