//! Finds out from a function's bytecode whether it ever assigns to a captured variable.
//!
//! The layout is that of Lua 5.1's `ldump.c`, in this machine's byte order. It is only ever read
//! here, and never loaded.

use std::ffi::{c_int, c_void};

use mlua_sys as ffi;

use super::Lua;

const HEADER_LEN: usize = 12;
const INT_LEN: usize = size_of::<c_int>();

/// An instruction has 32 bits, of which the lowest six are its operation (`lopcodes.h`).
const OPERATION_MASK: u32 = 0x3f;
const SET_UPVALUE: u32 = 8;

impl Lua<'_> {
    /// Whether the script function on top, or any function that it defines, may assign to a variable
    /// of an enclosing function.
    pub fn may_assign_captured(&self) -> bool {
        unsafe extern "C-unwind" fn write(
            _: *mut ffi::lua_State,
            bytes: *const c_void,
            len: usize,
            dump: *mut c_void,
        ) -> c_int {
            if len > 0 {
                // SAFETY: Lua passes `len` bytes, and the vector that `lua_dump` is given below.
                unsafe {
                    let bytes = std::slice::from_raw_parts(bytes.cast::<u8>(), len);
                    (*dump.cast::<Vec<u8>>()).extend_from_slice(bytes);
                }
            }
            0
        }

        assert!(self.is_script_function(self.top()));
        let mut dump = Vec::<u8>::new();
        // SAFETY: a script function is on top, and dumping it neither allocates in Lua nor raises.
        unsafe { ffi::lua_dump(self.state(), write, (&raw mut dump).cast(), 0) };
        let mut dump = Dump(&dump);
        dump.take(HEADER_LEN).and_then(|_| dump.skip_function_without_assignment()).is_none()
    }
}

struct Dump<'a>(&'a [u8]);

impl<'a> Dump<'a> {
    fn take(&mut self, len: usize) -> Option<&'a [u8]> {
        self.0.split_off(..len)
    }

    fn count(&mut self) -> Option<usize> {
        usize::try_from(c_int::from_ne_bytes(self.take(INT_LEN)?.try_into().ok()?)).ok()
    }

    fn string(&mut self) -> Option<&'a [u8]> {
        let len = usize::from_ne_bytes(self.take(size_of::<usize>())?.try_into().ok()?);
        self.take(len)
    }

    /// Returns `None` at the first assignment to a captured variable.
    fn skip_function_without_assignment(&mut self) -> Option<()> {
        // The source's name, the first and last line, and four sizes of one byte.
        self.string()?;
        self.take(2 * INT_LEN + 4)?;
        let instructions = self.count()?;
        let code = self.take(instructions * size_of::<u32>())?.as_chunks().0;
        if code.iter().any(|it| u32::from_ne_bytes(*it) & OPERATION_MASK == SET_UPVALUE) {
            return None;
        }
        for _ in 0..self.count()? {
            match c_int::from(self.take(1)?[0]) {
                ffi::LUA_TBOOLEAN => self.take(1)?,
                ffi::LUA_TNUMBER => self.take(size_of::<f64>())?,
                ffi::LUA_TSTRING => self.string()?,
                _ => &[],
            };
        }
        for _ in 0..self.count()? {
            self.skip_function_without_assignment()?;
        }
        // Each instruction's line, the local variables with their scopes, and the captured ones.
        let lines = self.count()?;
        self.take(lines * INT_LEN)?;
        for _ in 0..self.count()? {
            self.string()?;
            self.take(2 * INT_LEN)?;
        }
        for _ in 0..self.count()? {
            self.string()?;
        }
        Some(())
    }
}
