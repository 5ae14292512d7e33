//! Errors as Rust values, and the checks of a native function's arguments.

use std::ffi::CStr;
use std::fmt::Display;

use super::{Lua, Type, numbers};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error that a native function returns. The function's trampoline then raises it in Lua.
#[derive(Debug)]
pub struct Error(pub(super) Box<Cause>);

#[derive(Debug)]
pub(super) enum Cause {
    /// The error is the value on top of the stack.
    Value,
    /// Like `Value`, but passed on from a called function, with the position where it was raised.
    Propagated(Option<Position>),
    /// The text gets the calling script's position in front, as in `user_script:1: `.
    Message(Vec<u8>),
    Argument(i32, String),
    /// The compiler's message is on top of the stack.
    Syntax,
    OutOfMemory,
    Aborted,
}

impl Error {
    #[cold]
    pub(super) fn new(cause: Cause) -> Self {
        Self(Box::new(cause))
    }

    /// Raises the value that is on top of the stack when the native function returns.
    pub fn top_value() -> Self {
        Self::new(Cause::Value)
    }

    /// Raises `text`, after the position of the script code that made the call.
    #[cold]
    pub fn message(text: impl Into<Vec<u8>>) -> Self {
        Self::new(Cause::Message(text.into()))
    }

    /// Raises `bad argument #1 to 'name' (text)`.
    #[cold]
    pub fn argument(argument: i32, text: impl Display) -> Self {
        Self::new(Cause::Argument(argument, text.to_string()))
    }

    pub(super) fn out_of_memory() -> Self {
        Self::new(Cause::OutOfMemory)
    }

    pub(super) fn aborted() -> Self {
        Self::new(Cause::Aborted)
    }
}

/// Why a run did not finish.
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
    /// Like [`Lua::reserve`], but fails with Lua's usual message.
    pub fn check_stack(&self, count: i32, purpose: &str) -> Result<()> {
        if self.reserve(count + 2) {
            return Ok(());
        }
        Err(Error::message(format!("stack overflow ({purpose})")))
    }

    pub fn check_any(&self, argument: i32) -> Result<()> {
        if argument > self.top() {
            return Err(Error::argument(argument, "value expected"));
        }
        Ok(())
    }

    #[inline]
    pub fn check_table(&self, argument: i32) -> Result<()> {
        if self.type_of(argument) != Type::Table {
            return Err(self.wrong_type(argument, "table"));
        }
        Ok(())
    }

    pub fn check_function(&self, argument: i32) -> Result<()> {
        if self.type_of(argument) != Type::Function {
            return Err(self.wrong_type(argument, "function"));
        }
        Ok(())
    }

    #[inline]
    pub fn check_number(&self, argument: i32) -> Result<f64> {
        let number = self.number(argument);
        if number == 0.0 && !self.is_numeric(argument) {
            return Err(self.wrong_type(argument, "number"));
        }
        Ok(number)
    }

    #[inline]
    pub fn check_integer(&self, argument: i32) -> Result<i64> {
        self.check_number(argument).map(numbers::truncate)
    }

    #[inline]
    pub fn integer_or(&self, argument: i32, default: i64) -> Result<i64> {
        if self.is_nil(argument) { Ok(default) } else { self.check_integer(argument) }
    }

    /// Borrows a string argument until the native function returns. See [`Lua::pinned_bytes`].
    #[inline]
    pub fn check_bytes(&self, argument: i32) -> Result<&'l [u8]> {
        self.pinned_bytes(argument).ok_or_else(|| self.wrong_type(argument, "string"))
    }

    /// Like [`Lua::check_bytes`], up to the first zero byte.
    pub fn check_text(&self, argument: i32) -> Result<&'l CStr> {
        let bytes = self.check_bytes(argument)?;
        // SAFETY: Lua ends every string with a zero.
        Ok(unsafe { CStr::from_ptr(bytes.as_ptr().cast()) })
    }

    #[cold]
    fn wrong_type(&self, argument: i32, expected: &str) -> Error {
        let found = self.type_name(argument);
        Error::argument(argument, format_args!("{expected} expected, got {found}"))
    }

    /// Describes the error that ended a run. This runs no script code, even if the error value has
    /// a metatable.
    pub(super) fn describe(&mut self, Error(cause): Error) -> Failure {
        self.lift_memory_limit();
        let is_aborted = self.shared().is_aborted.get();
        match *cause {
            Cause::Propagated(position) if is_aborted => Failure::Aborted(position),
            _ if is_aborted => Failure::Aborted(None),
            Cause::Aborted => Failure::Aborted(None),
            Cause::OutOfMemory => Failure::OutOfMemory,
            Cause::Syntax => Failure::Syntax(self.text(-1).unwrap_or_default().to_vec()),
            Cause::Value => Failure::Raised(self.error_text(), None),
            Cause::Propagated(position) => Failure::Raised(self.error_text(), position),
            Cause::Message(text) => Failure::Raised([&b"ERR "[..], &text].concat(), None),
            Cause::Argument(_, text) => Failure::Raised(format!("ERR {text}").into(), None),
        }
    }

    /// The text of the error reply for the value on top.
    fn error_text(&mut self) -> Vec<u8> {
        let text = match self.type_of(-1) {
            Type::Table => {
                self.get_field(-1, "err");
                return self.text(-1).unwrap_or(b"ERR unknown error").to_vec();
            }
            Type::Boolean if self.is_true(-1) => b"true",
            Type::Boolean => &b"false"[..],
            _ => self.text(-1).unwrap_or(self.type_name(-1).as_bytes()),
        };
        [b"ERR ", text].concat()
    }
}
