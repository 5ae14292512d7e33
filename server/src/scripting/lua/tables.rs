//! Tables, metatables, the globals and the registry. Only [`Lua::index`] consults a metatable.

use std::cell::Cell;

use mlua_sys as ffi;

use super::heap::ARRAY_SLOT_SIZE;
use super::{Error, Lua, Result, Type};

const REGISTRY: i32 = ffi::LUA_REGISTRYINDEX;

/// The size of an empty table.
const TABLE_SIZE: usize = 64;

/// A value that is kept alive until [`Lua::release`].
#[derive(Clone, Copy, Debug)]
pub struct Ref(i32);

impl Lua<'_> {
    #[inline]
    fn table(&self, index: i32) -> i32 {
        self.slot_of(index, Type::Table)
    }

    /// Pushes a new table, with room for `elements` in its array part.
    pub fn push_table(&self, elements: usize) -> Result<()> {
        let elements = elements.min(1 << 20);
        self.shared().heap.expect_room(TABLE_SIZE + elements * ARRAY_SLOT_SIZE)?;
        self.count_push();
        // SAFETY: there is room, and this only allocates.
        unsafe { ffi::lua_createtable(self.state(), elements as i32, 0) };
        Ok(())
    }

    /// What `#` gives for a table.
    #[inline]
    pub fn length(&self, table: i32) -> i32 {
        // SAFETY: `Lua::table` checks that the value is a table.
        unsafe { ffi::lua_objlen(self.state(), self.table(table)) as i32 }
    }

    /// Replaces the key on top with its value.
    #[inline]
    pub fn get(&mut self, table: i32) -> Type {
        let table = self.table(table);
        self.expect_unpinned(self.top());
        // SAFETY: `table` was checked to be a table, and the key is not borrowed.
        unsafe { ffi::lua_rawget_(self.state(), table) };
        self.type_of(-1)
    }

    /// Pushes the field's value.
    pub fn get_field(&mut self, table: i32, name: &'static str) -> Type {
        let table = self.slot(table);
        self.push_literal(name);
        self.get(table)
    }

    /// Pushes the element's value.
    #[inline]
    pub fn get_element(&self, table: i32, position: i32) {
        let table = self.table(table);
        self.count_push();
        // SAFETY: `table` was checked to be a table, and there is room on the stack.
        unsafe { ffi::lua_rawgeti_(self.state(), table, position) };
    }

    /// Like [`Lua::get`], but as a script would: a metatable may run script code.
    pub fn index(&mut self, table: i32) -> Result<()> {
        let table = self.table(table);
        let key = self.top();
        if !self.push_metatable(table) {
            self.get(table);
            return Ok(());
        }
        self.pop(1);
        self.push_error_locator();
        // SAFETY: the closure has nothing to drop, and leaves the value on top.
        unsafe {
            self.protected(&[table, key], 1, Some(key + 1), &|state| ffi::lua_gettable_(state, 1))?;
        }
        self.replace(key);
        self.pop(1);
        Ok(())
    }

    /// Pops a key and the value above it into the table.
    pub fn set(&mut self, table: i32) -> Result<()> {
        let table = self.table(table);
        let is_valid_key = match self.type_of(-2) {
            Type::Absent | Type::Nil => false,
            Type::Number => !self.number(-2).is_nan(),
            _ => true,
        };
        self.set_checked(table, is_valid_key)
    }

    /// Pops the value into the field.
    pub fn set_field(&mut self, table: i32, name: &'static str) -> Result<()> {
        let table = self.table(table);
        assert!(table < self.top());
        self.push_literal(name);
        self.insert(-2);
        self.set_checked(table, true)
    }

    /// Like [`Lua::set`], for a positive index that is known to hold a table.
    #[inline]
    fn set_checked(&mut self, table: i32, is_valid_key: bool) -> Result<()> {
        self.traversal.set(None);
        if is_valid_key && self.shared().heap.surely_fits_resize() {
            self.count_pops(2);
            // SAFETY: `table` is a table, the key is valid and the table cannot overflow.
            unsafe { ffi::lua_rawset(self.state(), table) };
            return Ok(());
        }
        let inputs = [table, self.slot(-2), self.slot(-1)];
        // SAFETY: the closure has nothing to drop, and its first input is a table.
        unsafe { self.protected(&inputs, 0, None, &|state| ffi::lua_rawset(state, 1))? };
        self.pop(2);
        Ok(())
    }

    /// Pops the value into the element.
    #[inline]
    pub fn set_element(&mut self, table: i32, position: i32) -> Result<()> {
        let table = self.table(table);
        self.traversal.set(None);
        if self.shared().heap.surely_fits_resize() {
            self.count_pops(1);
            // SAFETY: `table` was checked to be a table, and it cannot overflow.
            unsafe { ffi::lua_rawseti_(self.state(), table, position) };
            return Ok(());
        }
        // SAFETY: the closure has nothing to drop, and its first input is a table.
        unsafe {
            let set = |state| ffi::lua_rawseti_(state, 1, position);
            self.protected(&[table, self.top()], 0, None, &set)?;
        }
        self.pop(1);
        Ok(())
    }

    /// Pops a key, nil at first, and pushes the next key and its value, if there is one.
    #[inline]
    pub fn next(&mut self, table: i32) -> Result<bool> {
        let table = self.slot(table);
        let key = self.top();
        if self.traversal.get() != Some((table, key)) {
            self.check_traversal(table)?;
        }
        self.expect_slots(1);
        self.count_pops(1);
        // SAFETY: `table` is a table, and there is room. `lua_next` raises only for a key that is
        // neither nil nor in the table. Either the key was just checked, or the previous call
        // returned it and nothing has changed since.
        let has_next = unsafe { ffi::lua_next(self.state(), table) != 0 };
        if has_next {
            self.count_push();
            self.count_push();
            self.traversal.set(Some((table, key)));
        }
        Ok(has_next)
    }

    fn check_traversal(&mut self, table: i32) -> Result<()> {
        assert!(self.table(table) < self.top());
        if !self.is_nil(-1) {
            self.push_copy(-1);
            if self.get(table) == Type::Nil {
                return Err(Error::message("invalid key to 'next'"));
            }
            self.pop(1);
        }
        Ok(())
    }

    /// Pushes the value's metatable, if it has one.
    #[inline]
    pub fn push_metatable(&self, index: i32) -> bool {
        let slot = self.slot(index);
        self.expect_slots(1);
        // SAFETY: the index is valid, and there is room.
        let has_metatable = unsafe { ffi::lua_getmetatable(self.state(), slot) != 0 };
        if has_metatable {
            self.count_push();
        }
        has_metatable
    }

    /// Pops a table's new metatable, or nil for none.
    pub fn set_metatable(&mut self, table: i32) {
        let table = self.table(table);
        assert!(matches!(self.type_of(-1), Type::Table | Type::Nil));
        self.count_pops(1);
        // SAFETY: both types were checked. A table, unlike a userdata, cannot have a finalizer.
        unsafe { ffi::lua_setmetatable(self.state(), table) };
    }

    pub fn push_globals(&self) {
        self.count_push();
        // SAFETY: there is room.
        unsafe { ffi::lua_pushvalue(self.state(), ffi::LUA_GLOBALSINDEX) }
    }

    /// Pops the table of globals for all code that is compiled from now on.
    pub fn set_globals(&mut self) {
        self.table(-1);
        self.count_pops(1);
        // SAFETY: the top value was just checked to be a table.
        unsafe { ffi::lua_replace(self.state(), ffi::LUA_GLOBALSINDEX) }
    }

    /// Pops a value, and attaches it to the table for good, out of any script's reach.
    pub fn attach(&mut self, table: i32) -> Result<()> {
        let inputs = [self.table(table), self.top()];
        // SAFETY: the closure has nothing to drop. The registry's key is the table itself, so it
        // clashes with no other entry.
        unsafe { self.protected(&inputs, 0, None, &|state| ffi::lua_rawset(state, REGISTRY))? };
        self.pop(1);
        Ok(())
    }

    /// Pushes what [`Lua::attach`] gave the table, or else nil.
    pub fn push_attached(&self, table: i32) {
        self.push_copy(self.table(table));
        // SAFETY: the registry is a table. Only the copy that was just pushed is overwritten.
        unsafe { ffi::lua_rawget_(self.state(), REGISTRY) };
    }

    /// Pops a value, and keeps it alive.
    pub fn retain(&mut self) -> Result<Ref> {
        let reference = Cell::new(ffi::LUA_REFNIL);
        // SAFETY: the closure has nothing to drop, and pops its one input.
        unsafe {
            let retain = |state| reference.set(ffi::luaL_ref(state, REGISTRY));
            self.protected(&[self.slot(-1)], 0, None, &retain)?;
        }
        self.pop(1);
        Ok(Ref(reference.get()))
    }

    pub fn push_ref(&self, Ref(reference): Ref) {
        self.count_push();
        // SAFETY: there is room. A stale reference only gives another retained value, or a number.
        unsafe { ffi::lua_rawgeti_(self.state(), REGISTRY, reference) }
    }

    pub fn release(&mut self, Ref(reference): Ref) -> Result<()> {
        // SAFETY: the closure has nothing to drop, so a Lua error may jump out of it.
        unsafe {
            self.protected(&[], 0, None, &|state| ffi::luaL_unref(state, REGISTRY, reference))
        }
    }
}
