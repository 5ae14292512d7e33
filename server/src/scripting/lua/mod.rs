//! Lua 5.1 behind Rust types, with a memory limit and a way to end a script. All of scripting's
//! `unsafe` is in this folder.
//!
//! Lua reports errors by `longjmp`, which runs no destructor and is unaffected by
//! `panic = "abort"`. Code that holds a [`Lua`] therefore keeps the rules of Lua's C API, which
//! debug builds assert, and two more:
//!
//! - While it calls a method of [`Lua`], its frames own nothing that needs dropping. Growing text
//!   goes into a [`Buffer`], and anything else belongs to the caller of [`Vm::protected`].
//! - It uses a string's bytes only while that string is on the stack.

mod buffer;
mod errors;
pub mod numbers;
mod stack;

use std::alloc::{self, Layout};
use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr::{NonNull, null_mut};

use mlua_sys as ffi;

pub use self::buffer::Buffer;
pub use self::errors::{Failure, Position};
pub use self::stack::{Lua, Native, Ref, Type};
use super::Host;

/// Instructions, or like steps of a native function, between two polls.
const STEPS_PER_POLL: c_int = 500;

/// A run that grows the heap by less than this leaves its garbage to the incremental collector.
const GARBAGE_KEPT_MAX: usize = 1 << 20;

/// The collector only works while scripts allocate, so it is given an extra step this often.
const RUNS_PER_STEP: c_int = 50;

/// Asked now and then whether the script may go on.
pub type Pulse<'a> = dyn FnMut() -> bool + 'a;

/// What the allocator, the hook and native functions share.
struct Shared {
    main_thread: Cell<*mut ffi::lua_State>,
    used: Cell<usize>,
    /// Only protected code is limited: elsewhere a failed allocation would end the process.
    limit: Cell<usize>,
    /// The heap's size after the last full collection.
    live: Cell<usize>,
    steps_left: Cell<isize>,
    is_aborted: Cell<bool>,
    /// Both are set for the length of [`Vm::run`].
    host: Cell<*mut c_void>,
    pulse: Cell<Option<NonNull<Pulse<'static>>>>,
}

impl Shared {
    /// Lua 5.1 does not collect when an allocation fails, so garbage must go well before that.
    fn needs_collection(&self) -> bool {
        let (limit, live) = (self.limit.get(), self.live.get());
        self.used.get().saturating_sub(live) > (limit.saturating_sub(live) / 2).max(limit / 32)
    }
}

/// One interpreter, with a heap of its own.
pub struct Vm {
    state: NonNull<ffi::lua_State>,
    shared: NonNull<Shared>,
    runs: c_int,
}

// SAFETY: a Lua state has no tie to a thread, and every use of this one takes `&mut self`.
unsafe impl Send for Vm {}

impl Vm {
    /// An interpreter without any globals.
    pub fn new() -> Self {
        let shared = NonNull::from(Box::leak(Box::new(Shared {
            main_thread: Cell::new(null_mut()),
            used: Cell::new(0),
            limit: Cell::new(usize::MAX),
            live: Cell::new(0),
            steps_left: Cell::new(0),
            is_aborted: Cell::new(false),
            host: Cell::new(null_mut()),
            pulse: Cell::new(None),
        })));
        // SAFETY: `shared` is what `allocate` expects, and outlives the state.
        let state = unsafe { ffi::lua_newstate(allocate, shared.as_ptr().cast()) };
        let Some(state) = NonNull::new(state) else {
            alloc::handle_alloc_error(Layout::new::<Self>())
        };
        let vm = Self { state, shared, runs: 0 };
        vm.shared().main_thread.set(state.as_ptr());
        // SAFETY: the state is open. Coroutines inherit the hook.
        unsafe { set_hook(state.as_ptr(), STEPS_PER_POLL) };
        vm
    }

    fn shared(&self) -> &Shared {
        // SAFETY: it is freed only by `drop`.
        unsafe { self.shared.as_ref() }
    }

    /// The bytes of the heap, garbage included.
    pub fn used(&self) -> usize {
        self.shared().used.get()
    }

    /// For the server's own work, which neither raises an error nor runs a script.
    pub fn unprotected(&mut self) -> Lua<'_> {
        // SAFETY: the state is open for as long as it is borrowed.
        unsafe { Lua::new(self.state.as_ptr()) }
    }

    /// Runs `body` with the heap held to `limit` bytes, and catches its errors.
    pub fn protected<T: Copy>(
        &mut self,
        limit: usize,
        mut body: impl FnMut(Lua<'_>) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        unsafe extern "C-unwind" fn enter(state: *mut ffi::lua_State) -> c_int {
            // SAFETY: the one argument is the pointer that `lua_cpcall` is given below.
            unsafe {
                let body = ffi::lua_touserdata(state, 1).cast::<&mut dyn FnMut(Lua<'_>)>();
                ffi::lua_settop(state, 0);
                (*body)(Lua::new(state));
            }
            0
        }

        self.shared().limit.set(limit);
        if self.shared().needs_collection() {
            self.unprotected().collect();
        }
        let (before, mut result) = (self.used(), None);
        let mut body: &mut dyn FnMut(Lua<'_>) = &mut |lua| result = Some(body(lua));
        // SAFETY: `body` outlives the call.
        let status = unsafe { ffi::lua_cpcall(self.state.as_ptr(), enter, (&raw mut body).cast()) };
        self.shared().limit.set(usize::MAX);
        let result = result.unwrap_or_else(|| Err(self.unprotected().take_failure(status, None)));
        if self.used() > before + before.max(GARBAGE_KEPT_MAX) {
            self.unprotected().collect();
        }
        self.runs = (self.runs + 1) % RUNS_PER_STEP;
        if self.runs == 0 {
            // SAFETY: as in `Lua::collect`. The step is worth a kilobyte of allocation for each run.
            unsafe { ffi::lua_gc(self.state.as_ptr(), ffi::LUA_GCSTEP, RUNS_PER_STEP) };
        }
        result
    }

    /// Like [`Vm::protected`], for a `body` that runs a script.
    pub fn run<T: Copy>(
        &mut self,
        limit: usize,
        mut host: Host<'_, '_, '_>,
        pulse: &mut Pulse<'_>,
        body: impl FnMut(Lua<'_>) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        // SAFETY: only the lifetime changes, and the pointer is withdrawn before that ends.
        let pulse = unsafe {
            std::mem::transmute::<NonNull<Pulse<'_>>, NonNull<Pulse<'static>>>(pulse.into())
        };
        self.shared().pulse.set(Some(pulse));
        self.shared().host.set((&raw mut host).cast());
        let result = self.protected(limit, body);
        self.shared().pulse.set(None);
        self.shared().host.set(null_mut());
        self.shared().is_aborted.set(false);
        result
    }
}

impl Drop for Vm {
    fn drop(&mut self) {
        // SAFETY: neither is used again. No script runs here, since none can set a finalizer.
        unsafe {
            ffi::lua_close(self.state.as_ptr());
            drop(Box::from_raw(self.shared.as_ptr()));
        }
    }
}

impl<'l> Lua<'l> {
    fn shared(self) -> &'l Shared {
        let mut shared = null_mut();
        // SAFETY: the allocator's data is the `Shared` of `Vm::new`.
        unsafe {
            ffi::lua_getallocf(self.state(), &mut shared);
            &*shared.cast()
        }
    }

    /// What the running script works for. It must not be kept across a call of script code.
    pub fn host(self) -> &'l mut Host<'l, 'l, 'l> {
        // SAFETY: `Vm::run` lends it for longer than any native function runs.
        let host = unsafe { self.shared().host.get().cast::<Host<'l, 'l, 'l>>().as_mut() };
        host.unwrap_or_else(|| self.fail("no script is running"))
    }

    /// The bytes that the heap may still grow by.
    pub fn memory_left(self) -> usize {
        let shared = self.shared();
        shared.limit.get().saturating_sub(shared.used.get())
    }

    /// Accounts for work in a native function, where the hook cannot fire.
    #[inline]
    pub fn spend(self, steps: usize) {
        let steps_left = &self.shared().steps_left;
        steps_left.set(steps_left.get().saturating_sub_unsigned(steps));
        if steps_left.get() < 0 {
            steps_left.set(STEPS_PER_POLL as isize);
            self.poll();
        }
    }

    fn poll(self) {
        let shared = self.shared();
        if shared.needs_collection() {
            self.collect();
        }
        // SAFETY: `Vm::run` lends it, and it does not call back into Lua.
        if shared.pulse.get().is_some_and(|mut pulse| !unsafe { pulse.as_mut() }()) {
            self.abort();
        }
    }

    /// Raises an error that ends the script: whatever catches errors calls [`Lua::pass_on_abort`].
    pub fn abort(self) -> ! {
        self.shared().is_aborted.set(true);
        self.push_nil();
        self.raise()
    }

    pub fn is_aborted(self) -> bool {
        self.shared().is_aborted.get()
    }

    pub fn pass_on_abort(self) {
        if self.is_aborted() {
            self.set_top(0);
            self.abort();
        }
    }

    /// Frees all garbage.
    pub fn collect(self) {
        let shared = self.shared();
        // Shrinking the table of strings allocates.
        let limit = shared.limit.replace(usize::MAX);
        // SAFETY: there are no finalizers, so this runs no script and raises no error.
        unsafe { ffi::lua_gc(self.state(), ffi::LUA_GCCOLLECT, 0) };
        shared.limit.set(limit);
        shared.live.set(shared.used.get());
    }
}

unsafe fn set_hook(state: *mut ffi::lua_State, instructions: c_int) {
    unsafe extern "C-unwind" fn hook(state: *mut ffi::lua_State, _: *mut ffi::lua_Debug) {
        // SAFETY: Lua passes the running thread.
        unsafe {
            set_hook(state, STEPS_PER_POLL);
            Lua::new(state).poll();
        }
    }
    // SAFETY: this only sets fields of an open state, which Lua allows at any moment.
    unsafe { ffi::lua_sethook(state, Some(hook), ffi::LUA_MASKCOUNT, instructions) };
}

unsafe extern "C" fn allocate(
    shared: *mut c_void,
    block: *mut c_void,
    old_size: usize,
    new_size: usize,
) -> *mut c_void {
    // SAFETY: Lua passes the `Shared` of `Vm::new`, and a block of ours with its exact size.
    unsafe {
        let shared = &*shared.cast::<Shared>();
        let layout = |size| Layout::from_size_align_unchecked(size, align_of::<f64>());
        let used = (shared.used.get() - old_size).saturating_add(new_size);
        if new_size > old_size {
            if shared.needs_collection() {
                // Collecting is not allowed here, but it is at the next instruction.
                set_hook(shared.main_thread.get(), 1);
            }
            if used > shared.limit.get().min(isize::MAX as usize / 2) {
                return null_mut();
            }
        }
        let resized = match (old_size, new_size) {
            (0, 0) => null_mut(),
            (0, _) => alloc::alloc(layout(new_size)),
            (_, 0) => {
                alloc::dealloc(block.cast(), layout(old_size));
                null_mut()
            }
            _ => alloc::realloc(block.cast(), layout(old_size), new_size),
        };
        if new_size == 0 || !resized.is_null() {
            shared.used.set(used);
        }
        resized.cast()
    }
}
