//! Values on Lua's stack. Indexes are Lua's: 1 is the first argument, and -1 the top.

use std::cell::Cell;
use std::ffi::CStr;
use std::marker::PhantomData;
use std::ptr::null_mut;

use mlua_sys as ffi;

use super::{Budget, Result, Shared};

/// The stack frame of the running native function, which lasts for `'l`.
///
/// Pushing takes `&self`. Removing or overwriting takes `&mut self`, so it cannot happen while a
/// string is borrowed.
pub struct Lua<'l> {
    budget: Budget<'l>,
    /// The number of values in the frame, always equal to `lua_gettop`.
    top: Cell<i32>,
    /// The number of values that the frame has room for.
    capacity: Cell<i32>,
    /// The values up to this index must stay until the frame ends, since Rust has borrowed some of
    /// their strings for `'l`.
    pinned: Cell<i32>,
    /// The indexes of the table and the key of the last [`Lua::next`], while neither has changed.
    pub(super) traversal: Cell<Option<(i32, i32)>>,
    /// Makes `'l` invariant, so that two frames cannot be swapped.
    frame: PhantomData<Cell<&'l ()>>,
}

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
    /// A coroutine, or the state of a native function.
    Other,
}

impl<'l> Lua<'l> {
    /// # Safety
    /// `state` is a thread of a [`super::Vm`] that has just called a C function, which lasts for
    /// `'l`. No allocation may be refused while the result is in use.
    #[inline]
    pub(super) unsafe fn new(state: *mut ffi::lua_State) -> Self {
        // SAFETY: the caller vouches for the thread.
        let shared = unsafe { Shared::of(state) };
        // SAFETY: as above.
        let top = unsafe { ffi::lua_gettop(state) };
        Self {
            budget: Budget { state, shared },
            top: Cell::new(top),
            capacity: Cell::new(top + ffi::LUA_MINSTACK),
            pinned: Cell::new(0),
            traversal: Cell::new(None),
            frame: PhantomData,
        }
    }

    #[inline]
    pub fn budget(&self) -> Budget<'l> {
        self.budget
    }

    #[inline]
    pub(super) fn state(&self) -> *mut ffi::lua_State {
        self.budget.state
    }

    #[inline]
    pub(super) fn shared(&self) -> &'l Shared {
        self.budget.shared
    }

    #[inline]
    pub fn top(&self) -> i32 {
        self.top.get()
    }

    /// The positive form of `index`, if there is a value at it.
    #[inline]
    fn find(&self, index: i32) -> Option<i32> {
        let slot = if index < 0 { self.top() + 1 + index } else { index };
        if (1..=self.top()).contains(&slot) { Some(slot) } else { None }
    }

    /// The positive form of `index`, at which there must be a value.
    #[inline]
    pub(super) fn slot(&self, index: i32) -> i32 {
        self.find(index).unwrap_or_else(|| panic!("no value at index {index} of Lua's stack"))
    }

    /// Like [`Lua::slot`], for a value that must have the `expected` type.
    #[inline]
    pub(super) fn slot_of(&self, index: i32, expected: Type) -> i32 {
        assert_eq!(self.type_of(index), expected);
        self.slot(index)
    }

    /// Makes sure that `count` values can be pushed, without counting them as pushed.
    #[inline]
    pub(super) fn expect_slots(&self, count: i32) {
        assert!(self.has_slots(count), "Lua's stack is full");
    }

    #[inline]
    pub(super) fn has_slots(&self, count: i32) -> bool {
        count <= self.capacity.get() - self.top() || self.grow(count)
    }

    /// Makes room for one value and counts it. The caller must push it.
    #[inline]
    pub(super) fn count_push(&self) {
        self.expect_slots(1);
        self.top.set(self.top() + 1);
    }

    /// Checks that the values from `slot` up may be overwritten or removed.
    #[inline]
    pub(super) fn expect_unpinned(&mut self, slot: i32) {
        assert!(slot > self.pinned.get(), "a value that is lent cannot leave Lua's stack");
        if self.traversal.get().is_some_and(|(_, key)| slot <= key) {
            self.traversal.set(None);
        }
    }

    /// Counts the top `count` values as removed. The caller must remove them.
    #[inline]
    pub(super) fn count_pops(&mut self, count: i32) {
        assert!(count >= 0);
        self.expect_unpinned(self.top() - count + 1);
        self.top.set(self.top() - count);
    }

    /// # Safety
    /// No string that was borrowed for `'l` may be used again.
    pub(super) unsafe fn unpin(&mut self) {
        self.pinned.set(0);
    }

    /// Reads the top again, after a call that may have run any code.
    pub(super) fn refresh(&self) {
        // SAFETY: the thread is running.
        self.top.set(unsafe { ffi::lua_gettop(self.state()) });
        self.capacity.set(self.capacity.get().max(self.top()));
        self.traversal.set(None);
    }

    /// Makes room for more values than the 20 that a function starts with, up to 8,000.
    #[must_use]
    pub fn reserve(&self, count: i32) -> bool {
        let may_refuse = &self.shared().heap.may_refuse;
        may_refuse.set(true);
        let has_grown = self.grow(count);
        may_refuse.set(false);
        has_grown
    }

    fn grow(&self, count: i32) -> bool {
        // SAFETY: the `lua-src` crate's `lua_checkstack` catches a failure of its own allocation,
        // so it cannot raise.
        let has_grown = unsafe { ffi::lua_checkstack(self.state(), count) != 0 };
        if has_grown {
            self.capacity.set(self.capacity.get().max(self.top() + count));
        }
        has_grown
    }

    /// Removes values, or adds nils, until there are `top`.
    #[inline]
    pub fn set_top(&mut self, top: i32) {
        assert!(top >= 0);
        if top > self.top() {
            self.expect_slots(top - self.top());
            self.top.set(top);
        } else {
            self.count_pops(self.top() - top);
        }
        // SAFETY: there is room for the new values, and no removed value is borrowed.
        unsafe { ffi::lua_settop(self.state(), top) }
    }

    #[inline]
    pub fn pop(&mut self, count: i32) {
        self.set_top(self.top() - count);
    }

    /// Moves the top value to `index`, shifting what is there up.
    pub fn insert(&mut self, index: i32) {
        let slot = self.slot(index);
        self.expect_unpinned(slot);
        // SAFETY: the index is valid, and no value that moves is lent.
        unsafe { ffi::lua_insert(self.state(), slot) }
    }

    /// Pops the top value into `index`.
    pub fn replace(&mut self, index: i32) {
        let slot = self.slot(index);
        self.expect_unpinned(slot);
        self.count_pops(1);
        // SAFETY: the index is valid, and neither value is lent.
        unsafe { ffi::lua_replace(self.state(), slot) }
    }

    #[inline]
    pub fn type_of(&self, index: i32) -> Type {
        let Some(slot) = self.find(index) else { return Type::Absent };
        // SAFETY: the index is valid.
        match unsafe { ffi::lua_type(self.state(), slot) } {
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

    pub fn type_name(&self, index: i32) -> &'static str {
        let Some(slot) = self.find(index) else { return "no value" };
        // SAFETY: the index is valid, and the names of types are static.
        let name = unsafe { CStr::from_ptr(ffi::luaL_typename(self.state(), slot)) };
        name.to_str().unwrap_or_default()
    }

    #[inline]
    pub fn is_nil(&self, index: i32) -> bool {
        matches!(self.type_of(index), Type::Absent | Type::Nil)
    }

    /// Whether the value is a number, or a string that spells one.
    pub fn is_numeric(&self, index: i32) -> bool {
        // SAFETY: the index is valid.
        self.find(index).is_some_and(|slot| unsafe { ffi::lua_isnumber(self.state(), slot) != 0 })
    }

    pub fn is_true(&self, index: i32) -> bool {
        // SAFETY: the index is valid.
        self.find(index).is_some_and(|slot| unsafe { ffi::lua_toboolean(self.state(), slot) != 0 })
    }

    /// The value as a number, or 0 if it is not numeric.
    #[inline]
    pub fn number(&self, index: i32) -> f64 {
        // SAFETY: the index is valid.
        self.find(index).map_or(0.0, |slot| unsafe { ffi::lua_tonumber(self.state(), slot) })
    }

    /// A string's bytes. A number is first converted to a string in its stack slot.
    #[inline]
    pub fn bytes(&self, index: i32) -> Option<&[u8]> {
        let slot = self.find(index)?;
        if self.traversal.get().is_some_and(|(_, key)| slot == key)
            && self.type_of(slot) == Type::Number
        {
            self.traversal.set(None);
        }
        // SAFETY: the index is valid, and the value stays there while `self` is borrowed.
        unsafe { self.bytes_unchecked(slot) }
    }

    /// Like [`Lua::bytes`], up to the first zero byte.
    pub fn text(&self, index: i32) -> Option<&[u8]> {
        self.bytes(index)?.split(|byte| *byte == 0).next()
    }

    /// Like [`Lua::bytes`], but lends the string until the frame ends. From now on it is a bug to
    /// remove or overwrite it, or any value below it.
    #[inline]
    pub fn pinned_bytes(&self, index: i32) -> Option<&'l [u8]> {
        let slot = self.find(index)?;
        self.traversal.set(None);
        // SAFETY: the index is valid, and the value is pinned there before it is returned.
        let bytes = unsafe { self.bytes_unchecked(slot) }?;
        self.pinned.set(self.pinned.get().max(slot));
        Some(bytes)
    }

    /// # Safety
    /// `index` is valid, and keeps its value for `'v`.
    #[inline]
    pub(super) unsafe fn bytes_unchecked<'v>(&self, index: i32) -> Option<&'v [u8]> {
        let mut len = 0;
        // SAFETY: converting a number only allocates. Lua never moves or changes a live string.
        unsafe {
            let start = ffi::lua_tolstring(self.state(), index, &mut len);
            if start.is_null() { None } else { Some(std::slice::from_raw_parts(start.cast(), len)) }
        }
    }

    #[inline]
    pub fn push_nil(&self) {
        self.count_push();
        // SAFETY: there is room.
        unsafe { ffi::lua_pushnil(self.state()) }
    }

    pub fn push_null(&self) {
        self.count_push();
        // SAFETY: there is room.
        unsafe { ffi::lua_pushlightuserdata(self.state(), null_mut()) }
    }

    #[inline]
    pub fn push_boolean(&self, value: bool) {
        self.count_push();
        // SAFETY: there is room.
        unsafe { ffi::lua_pushboolean(self.state(), value.into()) }
    }

    #[inline]
    pub fn push_number(&self, number: impl Into<f64>) {
        let number = number.into();
        self.count_push();
        // SAFETY: there is room.
        unsafe { ffi::lua_pushnumber(self.state(), number) }
    }

    #[inline]
    pub fn push_copy(&self, index: i32) {
        let slot = self.slot(index);
        self.count_push();
        // SAFETY: the index is valid, and there is room.
        unsafe { ffi::lua_pushvalue(self.state(), slot) }
    }

    /// Pushes a string constant. There are few of these, so the memory limit is not checked.
    #[inline]
    pub fn push_literal(&self, text: &'static str) {
        self.push_bytes_unlimited(text.as_bytes());
    }

    #[inline]
    pub fn push_bytes(&self, bytes: &[u8]) -> Result<()> {
        if self.shared().heap.surely_fits_string(bytes.len()) {
            self.push_bytes_unlimited(bytes);
            return Ok(());
        }
        // SAFETY: the closure has nothing to drop, and pushes one value.
        unsafe {
            self.protected(&[], 1, None, &|state| {
                ffi::lua_pushlstring_(state, bytes.as_ptr().cast(), bytes.len());
            })
        }
    }

    #[inline]
    pub(super) fn push_bytes_unlimited(&self, bytes: &[u8]) {
        self.count_push();
        // SAFETY: there is room, and this only allocates.
        unsafe { ffi::lua_pushlstring_(self.state(), bytes.as_ptr().cast(), bytes.len()) }
    }
}
