//! Raising and catching errors, checking arguments, and compiling.
//!
//! Every `unsafe` block here calls the C API on an open state, under the rules that the parent
//! module gives.

use std::ffi::CStr;
use std::fmt::Display;
use std::io::Write;

use mlua_sys as ffi;

use super::{Lua, Type};

/// The lexer counts a long string's `=` signs in an `int`, and doubles the count.
const SOURCE_LEN_MAX: usize = 512 << 20;

/// Why protected code did not finish.
#[derive(Debug)]
pub enum Failure {
    /// The text of an error reply, starting with its code.
    Raised(Vec<u8>, Option<Position>),
    Syntax(Vec<u8>),
    OutOfMemory,
    Aborted(Option<Position>),
}

/// Where an error was raised, as in `@user_script:1`.
#[derive(Debug)]
pub struct Position(pub Vec<u8>);

impl<'l> Lua<'l> {
    /// Raises the top value.
    pub fn raise(self) -> ! {
        unsafe { ffi::lua_error(self.state()) }
    }

    /// Pushes the caller's place, as in `user_script:1: `.
    pub fn push_place(self) {
        unsafe { ffi::luaL_where(self.state(), 1) }
    }

    /// Raises a short message, after the caller's place.
    pub fn fail(self, message: impl Display + Copy) -> ! {
        let mut space = [0; 256];
        let message = format_into(&mut space, message);
        // The stack may be full.
        self.set_top(0);
        self.push_place();
        self.push_bytes(message.to_bytes());
        self.concat(2);
        self.raise()
    }

    /// Raises `bad argument #1 to 'name' (message)`.
    pub fn fail_argument(self, argument: i32, message: impl Display + Copy) -> ! {
        let mut space = [0; 256];
        let message = format_into(&mut space, message);
        self.set_top(0);
        unsafe { ffi::luaL_argerror(self.state(), argument, message.as_ptr()) };
        unreachable!("luaL_argerror does not return")
    }

    /// Like [`Lua::reserve`], or else an error. It leaves room to raise another.
    pub fn check_stack(self, count: i32, purpose: &str) {
        if !self.reserve(count + 2) {
            self.fail(format_args!("stack overflow ({purpose})"));
        }
    }

    pub fn check_any(self, argument: i32) {
        unsafe { ffi::luaL_checkany(self.state(), argument) }
    }

    pub fn check_table(self, argument: i32) {
        unsafe { ffi::luaL_checktype(self.state(), argument, ffi::LUA_TTABLE) }
    }

    pub fn check_function(self, argument: i32) {
        unsafe { ffi::luaL_checktype(self.state(), argument, ffi::LUA_TFUNCTION) }
    }

    pub fn check_number(self, argument: i32) -> f64 {
        unsafe { ffi::luaL_checknumber(self.state(), argument) }
    }

    pub fn check_integer(self, argument: i32) -> i64 {
        super::numbers::truncate(self.check_number(argument))
    }

    pub fn integer_or(self, argument: i32, default: i64) -> i64 {
        if self.is_nil(argument) { default } else { self.check_integer(argument) }
    }

    pub fn check_bytes(self, argument: i32) -> &'l [u8] {
        let mut len = 0;
        let start = unsafe { ffi::luaL_checklstring(self.state(), argument, &mut len) };
        unsafe { std::slice::from_raw_parts(start.cast(), len) }
    }

    /// A string up to its first zero byte.
    pub fn check_text(self, argument: i32) -> &'l CStr {
        unsafe { CStr::from_ptr(ffi::luaL_checkstring(self.state(), argument)) }
    }

    /// Pushes the function that `source` compiles to, or else a message. Never loads bytecode.
    pub fn compile(self, source: &[u8], name: &CStr) -> bool {
        self.compile_to_status(source, name) == 0
    }

    /// Pushes the function that `source` compiles to.
    pub fn try_compile(self, source: &[u8], name: &CStr) -> Result<(), Failure> {
        match self.compile_to_status(source, name) {
            0 => Ok(()),
            status => Err(self.take_failure(status, None)),
        }
    }

    fn compile_to_status(self, source: &[u8], name: &CStr) -> i32 {
        if source.len() > SOURCE_LEN_MAX {
            self.push_bytes("the source is longer than 512 MB");
            return ffi::LUA_ERRSYNTAX;
        }
        // After a space, bytecode's first byte is a syntax error like any other.
        let source = if source.starts_with(b"\x1b") { b" \x1b" } else { source };
        // The parser does not keep the name from the collector. Equal strings are one object, so
        // this does.
        self.push_bytes(name.to_bytes());
        let (start, len) = (source.as_ptr().cast(), source.len());
        let status = unsafe { ffi::luaL_loadbuffer(self.state(), start, len, name.as_ptr()) };
        self.replace(-2);
        status
    }

    /// Calls for a script, leaving all results or else the error. `handler` is an index, or 0.
    pub fn call_catching(self, arguments: i32, handler: i32) -> bool {
        let status = unsafe { ffi::lua_pcall(self.state(), arguments, ffi::LUA_MULTRET, handler) };
        self.pass_on_abort();
        status == 0
    }

    /// Calls for the server, leaving one result. `handler` is the index of [`Lua::locate_error`].
    pub fn try_call(self, arguments: i32, handler: i32) -> Result<(), Failure> {
        let status = unsafe { ffi::lua_pcall(self.state(), arguments, 1, handler) };
        if status == 0 {
            return Ok(());
        }
        let is_located = status == ffi::LUA_ERRRUN;
        if is_located {
            self.get_element(-1, 2);
            self.get_element(-2, 1);
        }
        Err(self.take_failure(status, is_located.then(|| self.bytes(-2)).flatten()))
    }

    /// An error handler, which pairs the error with the position of the script code that raised it.
    pub fn locate_error(self) -> i32 {
        let mut frame: ffi::lua_Debug = unsafe { std::mem::zeroed() };
        let mut describe = |level| unsafe {
            let exists = ffi::lua_getstack(self.state(), level, &mut frame) != 0
                && ffi::lua_getinfo(self.state(), c"Sl".as_ptr(), &mut frame) != 0;
            exists.then(|| (CStr::from_ptr(frame.what), frame.source, frame.currentline))
        };
        let raiser = describe(1).filter(|(what, ..)| *what != c"C").or_else(|| describe(2));
        self.push_table(2);
        self.push_copy(1);
        self.set_element(-2, 1);
        if let Some((_, source, line)) = raiser {
            unsafe { ffi::lua_pushfstring(self.state(), c"%s:%d".as_ptr(), source, line) };
            self.set_element(-2, 2);
        }
        1
    }

    /// Pops an error. No script code runs, whatever metatable the error has.
    pub(super) fn take_failure(self, status: i32, position: Option<&[u8]>) -> Failure {
        let top = self.top();
        let (code, text): (&[u8], _) = match self.type_of(-1) {
            Type::Table => {
                self.get_field(-1, "err");
                (b"", self.text(-1).unwrap_or(c"ERR unknown error").to_bytes())
            }
            Type::Boolean if self.is_true(-1) => (b"ERR ", &b"true"[..]),
            Type::Boolean => (b"ERR ", &b"false"[..]),
            _ => (b"ERR ", self.text(-1).map_or(self.type_name(-1).as_bytes(), CStr::to_bytes)),
        };
        // Nothing from here on can raise an error.
        let position = position.map(|position| Position(position.to_vec()));
        let failure = match status {
            _ if self.is_aborted() => Failure::Aborted(position),
            ffi::LUA_ERRMEM => Failure::OutOfMemory,
            ffi::LUA_ERRSYNTAX => Failure::Syntax(text.to_vec()),
            _ => Failure::Raised([code, text].concat(), position),
        };
        self.set_top(top - 1);
        failure
    }
}

/// What does not fit is cut off.
fn format_into(space: &mut [u8; 256], message: impl Display) -> &CStr {
    let _ = write!(&mut space[..255], "{message}");
    CStr::from_bytes_until_nul(space).unwrap_or_default()
}
