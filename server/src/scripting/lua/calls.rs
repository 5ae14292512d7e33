//! Calls from Rust into Lua. Each runs in protected mode, so a Lua error comes back as a value.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::null_mut;

use mlua_sys as ffi;

use super::errors::Cause;
use super::heap::UNPROTECTED_MESSAGES;
use super::{Error, Lua, Position, Result, Shared, Type};

/// The longest source that is compiled. A longer one could overflow Lua's lexer, which counts a
/// long string's `=` signs in an `int` and doubles the count.
const SOURCE_LEN_MAX: usize = 512 << 20;

/// Stock functions that load bytecode, make finalizers or overflow the stack.
const UNSOUND_GLOBALS: [&str; 6] =
    ["dofile", "load", "loadfile", "loadstring", "newproxy", "unpack"];

/// A closure that makes C API calls which may raise a Lua error. See [`Lua::protected`].
type Operation<'a> = &'a dyn Fn(*mut ffi::lua_State);

/// Lua's registry holds a closure for each of these two functions, keyed by the static's address.
static RUN_OPERATION: ffi::lua_CFunction = run_operation;
static LOCATE_ERROR: ffi::lua_CFunction = locate_error;

impl Lua<'_> {
    /// Fills the registry of a new interpreter.
    pub(super) fn register_internals(&self) {
        // SAFETY: a new frame has room, these calls only allocate, and the stack ends as it began.
        unsafe {
            for function in [&RUN_OPERATION, &LOCATE_ERROR] {
                ffi::lua_pushlightuserdata(self.state(), registry_key(function));
                ffi::lua_pushcfunction(self.state(), *function);
                ffi::lua_rawset(self.state(), ffi::LUA_REGISTRYINDEX);
            }
            for message in UNPROTECTED_MESSAGES {
                ffi::lua_pushboolean(self.state(), 1);
                ffi::lua_setfield(self.state(), ffi::LUA_REGISTRYINDEX, message.as_ptr());
            }
        }
    }

    fn push_internal(&self, function: &'static ffi::lua_CFunction) {
        self.count_push();
        // SAFETY: there is room, and the registry is a table.
        unsafe {
            ffi::lua_pushlightuserdata(self.state(), registry_key(function));
            ffi::lua_rawget_(self.state(), ffi::LUA_REGISTRYINDEX);
        }
    }

    /// Opens the base, coroutine, table, string and math libraries. No other is linked in.
    pub fn open_stock_libraries(&mut self) -> Result<()> {
        self.push_globals();
        let globals = self.top();
        assert!(!self.push_metatable(globals), "a script could see the unsound functions");
        self.shared().heap.expect_room(1 << 20)?;
        for open in [ffi::luaopen_base, ffi::luaopen_table, ffi::luaopen_string, ffi::luaopen_math]
        {
            self.count_push();
            // SAFETY: there is room, and this only allocates.
            unsafe { ffi::lua_pushcfunction(self.state(), open) };
            self.call(0, 0, None)?;
            for name in UNSOUND_GLOBALS {
                self.push_nil();
                self.set_field(globals, name)?;
            }
        }
        self.pop(1);
        Ok(())
    }

    /// Pushes an error handler for [`Lua::call`], which notes where in a script an error arose.
    pub fn push_error_locator(&self) {
        self.push_internal(&LOCATE_ERROR);
    }

    /// Calls the function that lies below its `arguments` on the stack. `locator` is the index of a
    /// handler from [`Lua::push_error_locator`].
    #[inline]
    pub fn call(&mut self, arguments: i32, results: u8, locator: Option<i32>) -> Result<()> {
        self.expect_slots(results.into());
        let status = self.call_to_status(arguments, results.into(), locator);
        self.status_to_result(status, locator)
    }

    /// Calls a function as a script's `pcall` does: leaves all its results and returns true, or
    /// leaves its error and returns false. Only an abort of the script is returned as `Err`.
    pub fn call_catching(&mut self, arguments: i32, handler: Option<i32>) -> Result<bool> {
        let status = self.call_to_status(arguments, ffi::LUA_MULTRET, handler);
        if status != 0 {
            self.shared().propagating_thread.set(null_mut());
            // Poll here too. At the memory limit, calling the hook may itself fail. If this call
            // caught that error every time, the script could never be killed.
            self.spend(1)?;
        }
        if self.shared().is_aborted.get() {
            return Err(Error::aborted());
        }
        Ok(status == 0)
    }

    #[inline]
    fn call_to_status(&mut self, arguments: i32, results: i32, handler: Option<i32>) -> c_int {
        assert!(arguments >= 0);
        let function = self.slot(-arguments - 1);
        let handler = handler.map_or(0, |handler| self.slot(handler));
        assert!(handler < function);
        self.expect_unpinned(function);
        // SAFETY: all was checked above, and the caller made room for a fixed number of results.
        unsafe { self.pcall(arguments, results, handler) }
    }

    /// # Safety
    /// The stack meets the needs of `lua_pcall`, and Rust has borrowed neither the function nor an
    /// argument.
    #[inline]
    unsafe fn pcall(&self, arguments: i32, results: i32, handler: i32) -> c_int {
        let may_refuse = &self.shared().heap.may_refuse;
        may_refuse.set(true);
        // SAFETY: `lua_pcall` catches every error. The messages that it makes outside its own
        // protection are kept alive (`heap::UNPROTECTED_MESSAGES`), so they need no allocation.
        let status = unsafe { ffi::lua_pcall(self.state(), arguments, results, handler) };
        may_refuse.set(false);
        self.refresh();
        status
    }

    #[inline]
    fn status_to_result(&self, status: c_int, locator: Option<i32>) -> Result<()> {
        let cause = match status {
            0 => return Ok(()),
            ffi::LUA_ERRMEM => Cause::OutOfMemory,
            ffi::LUA_ERRSYNTAX => Cause::Syntax,
            ffi::LUA_ERRRUN if locator.is_some() => {
                Cause::Propagated(self.shared().error_position.take())
            }
            _ => Cause::Value,
        };
        Err(Error::new(cause))
    }

    /// Runs `operation` under the memory limit, in a frame of its own that holds copies of the
    /// `inputs`. If `results` is 1, the top value of that frame is pushed.
    ///
    /// # Safety
    /// `operation` keeps the rules of the C API, and owns nothing that needs dropping. The `inputs`
    /// and the `locator` are positive indexes.
    #[cold]
    pub(super) unsafe fn protected(
        &self,
        inputs: &[i32],
        results: u8,
        locator: Option<i32>,
        operation: Operation<'_>,
    ) -> Result<()> {
        let arguments = inputs.len() as i32 + 1;
        if !self.has_slots(arguments + 1 + i32::from(results)) {
            return Err(Error::message("stack overflow"));
        }
        self.push_internal(&RUN_OPERATION);
        for &input in inputs {
            self.push_copy(input);
        }
        self.count_push();
        // SAFETY: there is room, the call takes only what was pushed here, and `operation` outlives
        // it.
        let status = unsafe {
            ffi::lua_pushlightuserdata(self.state(), (&raw const operation).cast_mut().cast());
            self.pcall(arguments, results.into(), locator.unwrap_or(0))
        };
        self.status_to_result(status, locator)
    }

    /// Pushes the function that `source` compiles to. On an error it pushes the message instead.
    /// It never loads bytecode.
    pub fn compile(&mut self, source: &[u8], name: &CStr) -> Result<()> {
        if source.len() > SOURCE_LEN_MAX {
            self.push_literal("the source is longer than 512 MB");
            return Err(Error::new(Cause::Syntax));
        }
        // Lua loads a source that starts with ESC as bytecode. With a space in front, that byte is
        // an ordinary syntax error.
        let source = if source.starts_with(b"\x1b") { b" \x1b" } else { source };
        // Lua's parser does not protect the chunk's name from the garbage collector. Lua interns
        // strings, so pushing an equal string keeps the name alive.
        self.push_bytes(name.to_bytes())?;
        self.expect_slots(1);
        let may_refuse = &self.shared().heap.may_refuse;
        may_refuse.set(true);
        // SAFETY: this catches every error, and there is room for the one value that it pushes.
        let status = unsafe {
            ffi::luaL_loadbuffer(self.state(), source.as_ptr().cast(), source.len(), name.as_ptr())
        };
        may_refuse.set(false);
        self.refresh();
        self.replace(-2);
        self.status_to_result(status, None)
    }

    /// Pushes the position of the script code that made the call, as in `user_script:1: `.
    pub fn push_caller_position(&self) {
        self.count_push();
        // SAFETY: there is room for the result, and Lua makes its own for the pieces.
        unsafe { ffi::luaL_where(self.state(), 1) }
    }

    /// Whether the value is a function that was compiled from a script.
    pub fn is_script_function(&self, index: i32) -> bool {
        self.type_of(index) == Type::Function
            // SAFETY: the index is valid.
            && unsafe { ffi::lua_iscfunction(self.state(), self.slot(index)) == 0 }
    }

    /// Whether the value is a coroutine, or a native function that holds one or an iterator's offset.
    pub fn has_hidden_state(&mut self, index: i32) -> bool {
        if self.type_of(index) != Type::Function || self.is_script_function(index) {
            return self.type_of(index) == Type::Other;
        }
        let function = self.slot(index);
        self.expect_slots(1);
        let mut number = 1;
        // SAFETY: the index is valid and there is room. Each upvalue is popped before safe code runs.
        unsafe {
            while !ffi::lua_getupvalue(self.state(), function, number).is_null() {
                let kind = ffi::lua_type(self.state(), -1);
                ffi::lua_pop(self.state(), 1);
                if matches!(kind, ffi::LUA_TTHREAD | ffi::LUA_TNUMBER) {
                    return true;
                }
                number += 1;
            }
        }
        false
    }

    /// Pushes the script function's captured variable (upvalue) with this `number`, counted from 1.
    /// Returns false if there is no such variable.
    pub fn push_captured(&self, function: i32, number: i32) -> bool {
        assert!(self.is_script_function(function));
        self.expect_slots(1);
        // SAFETY: the index is valid, there is room, and Lua checks the number.
        let name = unsafe { ffi::lua_getupvalue(self.state(), self.slot(function), number) };
        self.refresh();
        !name.is_null()
    }

    /// Pops a value into a variable that a script's function has captured.
    pub fn set_captured(&mut self, function: i32, number: i32) {
        assert!(self.is_script_function(function));
        self.expect_unpinned(self.top());
        // SAFETY: the index is valid, and Lua checks the number. A script's variable may hold
        // any value.
        unsafe { ffi::lua_setupvalue(self.state(), self.slot(function), number) };
        self.refresh();
    }
}

fn registry_key(function: &'static ffi::lua_CFunction) -> *mut c_void {
    std::ptr::from_ref(function).cast_mut().cast()
}

unsafe extern "C-unwind" fn run_operation(state: *mut ffi::lua_State) -> c_int {
    // SAFETY: only `Lua::protected` can reach this function, and its last argument is the operation.
    unsafe {
        let operation = *ffi::lua_touserdata(state, -1).cast::<Operation<'_>>();
        ffi::lua_pop(state, 1);
        operation(state);
        // An operation has one result at most, and `lua_pcall` drops it if it is not wanted.
        ffi::lua_gettop(state).min(1)
    }
}

/// An error handler that notes the error's position, and returns the error as it is.
unsafe extern "C-unwind" fn locate_error(state: *mut ffi::lua_State) -> c_int {
    // SAFETY: Lua passes the running thread. None of these calls can raise, and the strings that
    // describe a frame live as long as its function.
    unsafe {
        let shared = Shared::of(state);
        if shared.propagating_thread.replace(null_mut()) != state {
            let mut frame: ffi::lua_Debug = std::mem::zeroed();
            let mut position = None;
            // Level 1 raised the error. If that is a native function, its caller is reported.
            for level in 1..=2 {
                if ffi::lua_getstack(state, level, &mut frame) != 0
                    && ffi::lua_getinfo(state, c"Sl".as_ptr(), &mut frame) != 0
                    && (level == 2 || CStr::from_ptr(frame.what) != c"C")
                {
                    let source = CStr::from_ptr(frame.source).to_bytes();
                    let line = format!(":{}", frame.currentline);
                    position = Some(Position([source, line.as_bytes()].concat()));
                    break;
                }
            }
            shared.error_position.set(position);
        }
        ffi::lua_settop(state, 1);
    }
    1
}
