//! Saves and restores the local variables of a function library.
//!
//! A function that has to wait for a key or for the disk is rolled back and started again, and its second run must
//! not see what the first did to its library. Globals are read-only, so all that a function can
//! change is reachable from the variables that it has captured.

use super::lua::{Lua, Ref, Result, Type};
use super::sandbox::push_real_table;

/// The most values that are ever copied. Copying more would slow each function call too much.
pub const VALUES_MAX: usize = 4096;

// The slots of the stack frame in which both `save` and `restore` work.
/// A table that maps each table and function to a copy of its contents.
const COPIES: i32 = 1;
/// A list that is being worked through: of objects when saving, and of keys when restoring.
const PENDING: i32 = 2;
const OBJECT: i32 = 3;
const COPY: i32 = 4;

/// Copies every value that `function` can change. Returns `None` if there are more than `values_max`,
/// or if one is a coroutine or an iterator, which cannot be copied. The stack must be empty.
pub fn save(lua: &mut Lua<'_>, function: Ref, values_max: usize) -> Result<Option<Ref>> {
    if !copy(lua, function, values_max)?.is_possible {
        return Ok(None);
    }
    lua.set_top(COPIES);
    lua.retain().map(Some)
}

/// Whether all that `function` can reach of its library stays as it is now. `may_assign` says whether
/// any of the library's code assigns to a captured variable. The stack must be empty.
pub fn are_constant(lua: &mut Lua<'_>, function: Ref, may_assign: bool) -> Result<bool> {
    let walk = copy(lua, function, VALUES_MAX)?;
    let captures_nothing = walk.values == 1;
    Ok(walk.is_possible && !walk.has_table && (captures_nothing || !may_assign))
}

/// Leaves the copies at [`COPIES`].
fn copy(lua: &mut Lua<'_>, function: Ref, values_max: usize) -> Result<Walk> {
    lua.push_table(0)?;
    lua.push_table(0)?;
    let mut walk = Walk { found: 0, values: 0, values_max, has_table: false, is_possible: true };
    lua.push_ref(function);
    walk.visit(lua, lua.top())?;
    let mut copied = 0;
    while copied < walk.found && walk.is_possible {
        copied += 1;
        lua.set_top(PENDING);
        lua.get_element(PENDING, copied);
        lua.push_copy(OBJECT);
        lua.get(COPIES);
        if lua.type_of(OBJECT) == Type::Table {
            walk.has_table = true;
            walk.copy_table(lua)?;
        } else {
            walk.copy_captures(lua)?;
        }
    }
    Ok(walk)
}

struct Walk {
    /// The length of the list at [`PENDING`].
    found: i32,
    values: usize,
    values_max: usize,
    has_table: bool,
    is_possible: bool,
}

impl Walk {
    /// Lists the value at the positive `index` for copying, if it can change and is not listed yet.
    fn visit(&mut self, lua: &mut Lua<'_>, index: i32) -> Result<()> {
        self.values += 1;
        let top = lua.top();
        let can_change = match lua.type_of(index) {
            Type::Table => !push_real_table(lua, index),
            Type::Function => lua.is_script_function(index),
            _ => false,
        };
        if self.values > self.values_max || lua.has_hidden_state(index) {
            self.is_possible = false;
        }
        lua.push_copy(index);
        if can_change && lua.get(COPIES) == Type::Nil {
            lua.push_copy(index);
            lua.push_table(0)?;
            lua.set(COPIES)?;
            self.found += 1;
            lua.push_copy(index);
            lua.set_element(PENDING, self.found)?;
        }
        lua.set_top(top);
        Ok(())
    }

    /// Copies the table at [`OBJECT`]. The copy gets the original's metatable, so that weak
    /// references stay weak.
    fn copy_table(&mut self, lua: &mut Lua<'_>) -> Result<()> {
        if lua.push_metatable(OBJECT) {
            self.visit(lua, lua.top())?;
            lua.set_metatable(COPY);
        }
        lua.push_nil();
        while self.is_possible && lua.next(OBJECT)? {
            self.visit(lua, lua.top() - 1)?;
            self.visit(lua, lua.top())?;
            copy_pair(lua, COPY)?;
        }
        Ok(())
    }

    fn copy_captures(&mut self, lua: &mut Lua<'_>) -> Result<()> {
        let mut number = 1;
        while lua.push_captured(OBJECT, number) {
            self.visit(lua, lua.top())?;
            lua.set_element(COPY, number)?;
            number += 1;
        }
        Ok(())
    }
}

/// Puts back what [`save`] copied. The stack must be empty.
pub fn restore(lua: &mut Lua<'_>, copies: Ref) -> Result<()> {
    lua.push_ref(copies);
    lua.push_table(0)?;
    lua.push_nil();
    while lua.next(COPIES)? {
        if lua.type_of(OBJECT) == Type::Table {
            restore_table(lua)?;
        } else {
            let mut number = 1;
            while lua.push_captured(OBJECT, number) {
                lua.pop(1);
                lua.get_element(COPY, number);
                lua.set_captured(OBJECT, number);
                number += 1;
            }
        }
        lua.set_top(OBJECT);
    }
    Ok(())
}

fn restore_table(lua: &mut Lua<'_>) -> Result<()> {
    // The keys are listed first, since a traversal cannot go on from a key that was removed.
    let mut count = 0;
    lua.push_nil();
    while lua.next(OBJECT)? {
        lua.pop(1);
        lua.push_copy(-1);
        count += 1;
        lua.set_element(PENDING, count)?;
    }
    for position in 1..=count {
        lua.get_element(PENDING, position);
        lua.push_nil();
        lua.set(OBJECT)?;
    }
    lua.push_nil();
    while lua.next(COPY)? {
        copy_pair(lua, OBJECT)?;
    }
    if !lua.push_metatable(COPY) {
        lua.push_nil();
    }
    lua.set_metatable(OBJECT);
    Ok(())
}

/// Stores the key and the value on top in `table`, and leaves the key.
fn copy_pair(lua: &mut Lua<'_>, table: i32) -> Result<()> {
    lua.push_copy(-2);
    lua.insert(-2);
    lua.set(table)
}
