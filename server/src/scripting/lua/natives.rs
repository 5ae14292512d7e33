//! Calls from Lua into Rust. Lua calls a *trampoline*, a C function that runs the safe Rust
//! function and raises the error that it returns. No other Rust code raises a Lua error.

use std::any::TypeId;
use std::cell::Cell;
use std::ffi::{c_int, c_void};

use mlua_sys as ffi;

use super::errors::Cause;
use super::heap::IMPOSSIBLE_SIZE;
use super::{Error, Lua, Result, Shared, Type};

/// A function that scripts can call. It returns how many results it left on top of the stack.
pub type Native = fn(&mut Lua<'_>) -> Result<i32>;

/// Checks or replaces the arguments of a stock function. The stock function then runs in the
/// guard's stack frame, so its errors name the right function and line.
pub type Guard = fn(&mut Lua<'_>) -> Result<()>;

/// An upper bound on the bytes that a closure takes, or a [`State`] without its value.
const CLOSURE_SIZE_MAX: usize = 128;

/// Rust data in a Lua userdata. Every userdata is one of these, so its type can always be read.
#[repr(C)]
struct State<T> {
    type_id: TypeId,
    value: Cell<T>,
}

impl<'l> Lua<'l> {
    /// Pops `upvalues` values into a new function, and pushes that.
    pub fn push_native(&mut self, native: Native, upvalues: u8) -> Result<()> {
        // SAFETY: `call_native` expects a `Native`.
        unsafe { self.push_closure(call_native, native as *mut c_void, upvalues) }
    }

    /// Replaces the stock function on top with one that runs `guard` first.
    pub fn push_guarded(&mut self, guard: Guard) -> Result<()> {
        self.expect_slots(1);
        let function = self.slot(-1);
        // SAFETY: the index is valid, and there is room in case the function has an upvalue.
        let is_plain = unsafe {
            ffi::lua_iscfunction(self.state(), function) != 0
                && ffi::lua_getupvalue(self.state(), function, 1).is_null()
        };
        self.refresh();
        assert!(is_plain, "only a C function without upvalues can run in its guard's frame");
        // SAFETY: `call_guarded` expects a `Guard` and a C function without upvalues, which was
        // checked above.
        unsafe { self.push_closure(call_guarded, guard as *mut c_void, 1) }
    }

    /// Wraps the script's error handler, which is on top of the stack, so that an abort skips it.
    /// After an error from the hook, Lua runs the handler with hooks off, so it could not be
    /// killed.
    pub fn push_error_handler(&mut self) -> Result<()> {
        // SAFETY: `call_handler` ignores the pointer.
        unsafe { self.push_closure(call_handler, std::ptr::null_mut(), 1) }
    }

    /// # Safety
    /// `trampoline` must expect `pointer` as its first upvalue, followed by the popped values.
    unsafe fn push_closure(
        &mut self,
        trampoline: ffi::lua_CFunction,
        pointer: *mut c_void,
        upvalues: u8,
    ) -> Result<()> {
        assert!(upvalues <= 4);
        let upvalues = i32::from(upvalues) + 1;
        self.shared().heap.expect_room(CLOSURE_SIZE_MAX)?;
        self.count_push();
        // SAFETY: there is room.
        unsafe { ffi::lua_pushlightuserdata(self.state(), pointer) };
        self.insert(-upvalues);
        self.count_pops(upvalues);
        self.count_push();
        // SAFETY: the upvalues are on the stack and not lent, and this only allocates.
        unsafe { ffi::lua_pushcclosure(self.state(), trampoline, upvalues) };
        Ok(())
    }

    /// Pushes an upvalue of the running function, counted from 1.
    pub fn push_upvalue(&self, number: u8) {
        self.count_push();
        // SAFETY: there is room, and an upvalue that does not exist reads as nil.
        unsafe { ffi::lua_pushvalue(self.state(), upvalue_index(number)) }
    }

    /// Overwrites an upvalue that holds a number.
    pub fn set_upvalue(&mut self, number: u8, value: f64) {
        // SAFETY: an upvalue that does not exist has no type.
        let found = unsafe { ffi::lua_type(self.state(), upvalue_index(number)) };
        assert_eq!(found, ffi::LUA_TNUMBER);
        self.expect_slots(1);
        // SAFETY: there is room, and the upvalue exists. Nothing can be borrowed from a number.
        unsafe {
            ffi::lua_pushnumber(self.state(), value);
            ffi::lua_replace(self.state(), upvalue_index(number));
        }
    }

    /// Pushes Rust data for native functions to keep as their first upvalue.
    pub fn push_state<T: Copy + Send + 'static>(&self, value: T) -> Result<()> {
        const { assert!(align_of::<State<T>>() <= align_of::<f64>()) };
        self.shared().heap.expect_room(CLOSURE_SIZE_MAX + size_of::<T>())?;
        self.count_push();
        let state = State { type_id: TypeId::of::<T>(), value: Cell::new(value) };
        // SAFETY: there is room, this only allocates, and the block has the size and alignment.
        unsafe {
            ffi::lua_newuserdata(self.state(), size_of::<State<T>>())
                .cast::<State<T>>()
                .write(state);
        }
        Ok(())
    }

    /// The running function's first upvalue, which [`Lua::push_state`] must have made from a `T`.
    pub fn native_state<T: 'static>(&self) -> &'l Cell<T> {
        // SAFETY: every userdata is a `State`, and its type is checked before its value is read. The
        // running function keeps it alive, since only an upvalue that is a number can be replaced.
        unsafe {
            assert_eq!(ffi::lua_type(self.state(), upvalue_index(1)), ffi::LUA_TUSERDATA);
            let state = ffi::lua_touserdata(self.state(), upvalue_index(1));
            assert_eq!(*state.cast::<TypeId>(), TypeId::of::<T>());
            &(*state.cast::<State<T>>()).value
        }
    }

    /// Puts what [`raise`] needs on top of the stack, and drops the error.
    #[cold]
    fn prepare_to_raise(mut self, Error(cause): Error) -> Raise {
        // SAFETY: the native function has returned, and an error borrows nothing.
        unsafe { self.unpin() };
        let pushed = match *cause {
            Cause::Value | Cause::Syntax if self.type_of(-1) != Type::Absent => Ok(Raise::Value),
            Cause::Propagated(position) if self.type_of(-1) != Type::Absent => {
                self.shared().error_position.set(position);
                self.shared().propagating_thread.set(self.state());
                Ok(Raise::Value)
            }
            Cause::Message(text) => {
                self.set_top(0);
                self.push_caller_position();
                self.push_bytes(&text).map(|()| Raise::Concatenation)
            }
            Cause::Argument(argument, text) => {
                self.set_top(0);
                self.push_bytes(text.as_bytes()).map(|()| Raise::Argument(argument))
            }
            Cause::OutOfMemory => Ok(Raise::OutOfMemory),
            _ => {
                self.set_top(0);
                self.push_nil();
                Ok(Raise::Value)
            }
        };
        pushed.unwrap_or(Raise::OutOfMemory)
    }
}

/// The stack index of a native function's upvalue. It skips Lua's first upvalue, which belongs to
/// the trampoline.
fn upvalue_index(number: u8) -> i32 {
    assert!(number > 0);
    ffi::lua_upvalueindex(i32::from(number) + 1)
}

/// An error whose parts are all on Lua's stack, so that it needs no dropping.
#[derive(Clone, Copy)]
enum Raise {
    Value,
    /// The top two strings make the message.
    Concatenation,
    Argument(i32),
    OutOfMemory,
}

/// Runs safe code in the current Lua frame. If the code fails, its error is raised only after all
/// its Rust values have been dropped.
///
/// # Safety
/// The caller is a C function that Lua has just called, and it has nothing to drop.
#[inline]
unsafe fn run_safe_code<T: Copy>(
    state: *mut ffi::lua_State,
    code: impl FnOnce(&mut Lua<'_>) -> Result<T> + Copy,
) -> T {
    // SAFETY: the caller vouches for the frame, and the next lines stop the allocator from refusing
    // allocations.
    let mut lua = unsafe { Lua::new(state) };
    let may_refuse = &lua.shared().heap.may_refuse;
    may_refuse.set(false);
    let outcome = code(&mut lua).map_err(|error| lua.prepare_to_raise(error));
    may_refuse.set(true);
    match outcome {
        Ok(value) => value,
        // SAFETY: only `Copy` values are left in this frame.
        Err(error) => unsafe { raise(state, error) },
    }
}

/// # Safety
/// The stack is as [`Lua::prepare_to_raise`] left it, and no Rust frame between here and Lua has
/// anything to drop.
#[cold]
unsafe fn raise(state: *mut ffi::lua_State, error: Raise) -> ! {
    // SAFETY: the caller vouches for the stack and the frames.
    unsafe {
        match error {
            Raise::Value => {}
            Raise::Concatenation => ffi::lua_concat(state, 2),
            Raise::Argument(argument) => {
                ffi::luaL_argerror(state, argument, ffi::lua_tostring(state, -1));
            }
            // Lua gives an error its out-of-memory status only if an allocation is refused, so this
            // requests an impossible one.
            Raise::OutOfMemory => {
                ffi::lua_settop(state, 0);
                ffi::lua_newuserdata(state, IMPOSSIBLE_SIZE);
            }
        }
        ffi::lua_error(state)
    }
}

unsafe extern "C-unwind" fn call_native(state: *mut ffi::lua_State) -> c_int {
    // SAFETY: `push_native` made the first upvalue from a `Native`.
    let native = unsafe {
        let pointer = ffi::lua_touserdata(state, ffi::lua_upvalueindex(1));
        std::mem::transmute::<*mut c_void, Native>(pointer)
    };
    let code = |lua: &mut Lua<'_>| {
        let results = native(lua)?;
        assert!((0..=lua.top()).contains(&results));
        Ok(results)
    };
    // SAFETY: Lua has called this function, which has nothing to drop.
    unsafe { run_safe_code(state, code) }
}

unsafe extern "C-unwind" fn call_guarded(state: *mut ffi::lua_State) -> c_int {
    // SAFETY: `push_guarded` made the first upvalue from a `Guard`.
    let guard = unsafe {
        let pointer = ffi::lua_touserdata(state, ffi::lua_upvalueindex(1));
        std::mem::transmute::<*mut c_void, Guard>(pointer)
    };
    let code = |lua: &mut Lua<'_>| {
        guard(lua)?;
        lua.expect_slots(ffi::LUA_MINSTACK);
        Ok(std::ptr::from_ref(lua.shared()))
    };
    // SAFETY: Lua has called this function, which has nothing to drop. The second upvalue is a C
    // function without upvalues, and it gets the stack space that Lua would give it.
    unsafe {
        let shared = &*run_safe_code(state, code);
        let stock = ffi::lua_tocfunction(state, upvalue_index(1));
        let results = stock.map_or(0, |stock| stock(state));
        // `coroutine.resume` catches errors, but must not catch an abort.
        if shared.is_aborted.get() {
            ffi::lua_settop(state, 0);
            ffi::lua_pushnil(state);
            ffi::lua_error(state);
        }
        results
    }
}

unsafe extern "C-unwind" fn call_handler(state: *mut ffi::lua_State) -> c_int {
    // SAFETY: Lua has called this function with room on the stack, and it has nothing to drop.
    unsafe {
        ffi::lua_settop(state, 1);
        if !Shared::of(state).is_aborted.get() {
            ffi::lua_pushvalue(state, upvalue_index(1));
            ffi::lua_insert(state, 1);
            ffi::lua_call(state, 1, 1);
        }
    }
    1
}
