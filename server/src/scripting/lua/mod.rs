//! A safe interface to Lua 5.1, with a memory limit and a way to end a script. All of scripting's
//! `unsafe` is in this folder, and rests on four invariants:
//!
//! 1. **No error jumps over safe code.** Lua raises errors with `longjmp`, which runs no
//!    destructor. So a native function returns an [`Error`], and only its trampoline raises it.
//!    Each call that [`Lua`] makes into C either cannot raise or runs under `lua_pcall`.
//! 2. **While safe code runs, no allocation fails,** and there are no finalizers. This is why most
//!    calls cannot raise. [`Lua`] checks the limit itself before it allocates: see [`heap`].
//! 3. **A borrowed string stays on the stack,** where the collector leaves it. Whatever removes or
//!    overwrites a value takes `&mut Lua`, and refuses an argument that is lent for the whole call.
//! 4. **Indexes, types and stack space are checked.** Misuse panics, as with a slice.

mod buffer;
mod bytecode;
mod calls;
mod errors;
mod heap;
mod natives;
pub mod numbers;
mod stack;
mod tables;

use std::alloc::{self, Layout};
use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr::{NonNull, null_mut};

use mlua_sys as ffi;

pub use self::buffer::Buffer;
pub use self::errors::{Error, Failure, Position, Result};
use self::heap::Heap;
pub use self::natives::{Guard, Native};
pub use self::stack::{Lua, Type};
pub use self::tables::Ref;
use super::Host;

/// How many Lua instructions, or comparable steps of a native function, run between two polls of
/// [`KeepRunning`].
const STEPS_PER_POLL: c_int = 500;

/// A run that grows the heap by less than this leaves its garbage to the incremental collector.
const GARBAGE_KEPT_MAX: usize = 1 << 20;

/// Lua's collector only works while scripts allocate, so it is given an extra step once in this
/// many runs.
const RUNS_PER_STEP: c_int = 50;

/// A callback that is polled with the heap's size while a script runs, and returns whether it may
/// continue.
pub type KeepRunning<'a> = dyn FnMut(usize) -> bool + 'a;

/// The state that the allocator, the hook and native functions share.
#[derive(Default)]
struct Shared {
    heap: Heap,
    steps_left: Cell<isize>,
    is_aborted: Cell<bool>,
    /// The `Host` of the current run. It is null while a native function has borrowed it.
    host: Cell<*mut c_void>,
    keep_running: Cell<Option<NonNull<KeepRunning<'static>>>>,
    /// Where the latest error was raised.
    error_position: Cell<Option<Position>>,
    /// The Lua thread on which a native function is re-raising a called function's error. That
    /// error's position is already recorded.
    propagating_thread: Cell<*mut ffi::lua_State>,
}

impl Shared {
    /// # Safety
    /// `state` is a thread of a [`Vm`] that outlives `'l`.
    unsafe fn of<'l>(state: *mut ffi::lua_State) -> &'l Self {
        let mut shared = null_mut();
        // SAFETY: the allocator's data is the `Shared` of `Vm::new`.
        unsafe {
            ffi::lua_getallocf(state, &mut shared);
            &*shared.cast()
        }
    }
}

/// One interpreter, with a heap of its own.
pub struct Vm {
    state: NonNull<ffi::lua_State>,
    shared: NonNull<Shared>,
    runs: c_int,
}

// SAFETY: a Lua state has no tie to a thread, the Rust values in it are `Send`, and every use of it
// takes `&mut self`.
unsafe impl Send for Vm {}

impl Vm {
    /// An interpreter without any globals.
    pub fn new() -> Self {
        let shared = NonNull::from(Box::leak(Box::<Shared>::default()));
        // SAFETY: `shared` is what `allocate` expects, and outlives the state.
        let state = unsafe { ffi::lua_newstate(heap::allocate, shared.as_ptr().cast()) };
        let Some(state) = NonNull::new(state) else {
            alloc::handle_alloc_error(Layout::new::<Self>())
        };
        let mut vm = Self { state, shared, runs: 0 };
        vm.shared().heap.main_thread.set(state.as_ptr());
        // SAFETY: the state is open. Coroutines inherit the hook.
        unsafe { set_hook(state.as_ptr(), STEPS_PER_POLL) };
        vm.maintain(|lua| {
            lua.register_internals();
            Ok(())
        });
        vm
    }

    fn shared(&self) -> &Shared {
        // SAFETY: the `Shared` is freed only when the `Vm` is dropped.
        unsafe { self.shared.as_ref() }
    }

    fn budget(&mut self) -> Budget<'_> {
        Budget { state: self.state.as_ptr(), shared: self.shared() }
    }

    /// The bytes of the heap, garbage included.
    pub fn used(&self) -> usize {
        self.shared().heap.used()
    }

    /// Frees all garbage.
    pub fn collect(&mut self) {
        self.budget().collect();
    }

    /// Does the server's own work, which runs no script. It has no memory limit, so it cannot fail.
    pub fn maintain<T>(&mut self, body: impl FnOnce(&mut Lua<'_>) -> Result<T>) -> T {
        let result = self.enter(usize::MAX, None, &mut |_| true, body);
        result.unwrap_or_else(|failure| unreachable!("maintaining Lua failed: {failure:?}"))
    }

    /// Runs `body` with the heap held to `limit` bytes, and then collects garbage as needed.
    pub fn run<T>(
        &mut self,
        limit: usize,
        host: Option<Host<'_, '_, '_>>,
        keep_running: &mut KeepRunning<'_>,
        body: impl FnOnce(&mut Lua<'_>) -> Result<T>,
    ) -> Result<T, Failure> {
        self.shared().heap.limit.set(limit);
        if self.shared().heap.needs_collection() {
            self.collect();
        }
        let before = self.used();
        let result = self.enter(limit, host, keep_running, body);
        if self.used() > before + before.max(GARBAGE_KEPT_MAX) {
            self.collect();
        }
        self.runs = (self.runs + 1) % RUNS_PER_STEP;
        if self.runs == 0 {
            // SAFETY: no allocation fails and there are no finalizers, so this cannot raise. The
            // step collects as much as a kilobyte of allocation per run would have.
            unsafe { ffi::lua_gc(self.state.as_ptr(), ffi::LUA_GCSTEP, RUNS_PER_STEP) };
        }
        result
    }

    /// Gives `body` an empty stack frame.
    fn enter<T>(
        &mut self,
        limit: usize,
        mut host: Option<Host<'_, '_, '_>>,
        keep_running: &mut KeepRunning<'_>,
        body: impl FnOnce(&mut Lua<'_>) -> Result<T>,
    ) -> Result<T, Failure> {
        unsafe extern "C-unwind" fn trampoline(state: *mut ffi::lua_State) -> c_int {
            // SAFETY: the one argument is the pointer that `lua_cpcall` is given below.
            unsafe {
                let body = ffi::lua_touserdata(state, 1).cast::<&mut dyn FnMut(&mut Lua<'_>)>();
                ffi::lua_settop(state, 0);
                (*body)(&mut Lua::new(state));
            }
            0
        }

        // SAFETY: only the lifetime changes. The pointer is read only during the call below.
        let keep_running = unsafe {
            std::mem::transmute::<NonNull<KeepRunning<'_>>, NonNull<KeepRunning<'static>>>(
                keep_running.into(),
            )
        };
        let shared = self.shared();
        shared.keep_running.set(Some(keep_running));
        shared.host.set(host.as_mut().map_or(null_mut(), |host| std::ptr::from_mut(host).cast()));
        shared.heap.limit.set(limit);

        let mut body = Some(body);
        let mut result = None;
        let mut run_once: &mut dyn FnMut(&mut Lua<'_>) = &mut |lua| {
            result = body.take().map(|body| body(lua).map_err(|error| lua.describe(error)));
        };
        // SAFETY: the state is open, and `run_once` outlives the call.
        unsafe { ffi::lua_cpcall(self.state.as_ptr(), trampoline, (&raw mut run_once).cast()) };

        shared.heap.limit.set(usize::MAX);
        shared.host.set(null_mut());
        shared.keep_running.set(None);
        shared.is_aborted.set(false);
        result.unwrap_or_else(|| unreachable!("no error jumps over safe code"))
    }
}

impl Drop for Vm {
    fn drop(&mut self) {
        // SAFETY: neither the state nor the `Shared` is used again. There are no finalizers, so no
        // script runs here.
        unsafe {
            ffi::lua_close(self.state.as_ptr());
            drop(Box::from_raw(self.shared.as_ptr()));
        }
    }
}

/// The running script's allowance of time and memory, for code that does not touch the stack.
#[derive(Clone, Copy)]
pub struct Budget<'l> {
    /// The running thread.
    state: *mut ffi::lua_State,
    shared: &'l Shared,
}

impl Budget<'_> {
    /// Accounts for work in a native function, where the hook cannot fire. Fails if the script has
    /// been told to end.
    #[inline]
    pub fn spend(self, steps: usize) -> Result<()> {
        let steps_left = &self.shared.steps_left;
        steps_left.set(steps_left.get().saturating_sub_unsigned(steps));
        if steps_left.get() < 0 {
            steps_left.set(STEPS_PER_POLL as isize);
            if !self.poll() {
                return Err(Error::aborted());
            }
        }
        Ok(())
    }

    /// Collects garbage if that is due, and returns whether the script may continue.
    fn poll(self) -> bool {
        if self.shared.heap.needs_collection() {
            self.collect();
        }
        let Some(mut keep_running) = self.shared.keep_running.get() else { return true };
        // SAFETY: `Vm::enter` lends the callback for the whole run. The callback cannot reach the
        // `Vm`, which is borrowed, so it is never called from within itself.
        let may_continue = unsafe { keep_running.as_mut() }(self.shared.heap.used());
        if !may_continue {
            self.shared.is_aborted.set(true);
        }
        may_continue
    }

    fn collect(self) {
        // SAFETY: no allocation fails and there are no finalizers, so this cannot raise.
        unsafe { ffi::lua_gc(self.state, ffi::LUA_GCCOLLECT, 0) };
        self.shared.heap.note_collection();
    }
}

impl Lua<'_> {
    /// Lends the current run's [`Host`] to `work`. The host cannot be borrowed again meanwhile.
    #[inline]
    pub fn with_host<T>(
        &mut self,
        work: impl FnOnce(&mut Self, &mut Host<'_, '_, '_>) -> Result<T>,
    ) -> Result<T> {
        let shared = self.shared();
        let pointer = shared.host.replace(null_mut());
        // SAFETY: `Vm::enter` lends the host for the whole run, and the only pointer to it was just
        // taken. `work` must accept any lifetimes, so it can neither keep the host nor put a
        // shorter borrow into it.
        let host = unsafe { pointer.cast::<Host<'_, '_, '_>>().as_mut() };
        let result = work(self, host.ok_or_else(|| Error::message("no script is running"))?);
        shared.host.set(pointer);
        result
    }

    /// See [`Budget::spend`].
    #[inline]
    pub fn spend(&self, steps: usize) -> Result<()> {
        self.budget().spend(steps)
    }

    /// The bytes that the heap may still grow by.
    pub fn memory_left(&self) -> usize {
        self.shared().heap.left()
    }

    /// Removes the memory limit for the rest of the run, so that cleaning up cannot fail.
    pub fn lift_memory_limit(&self) {
        self.shared().heap.limit.set(usize::MAX);
    }

    /// Returns an error that ends the script: neither `pcall` nor a coroutine can catch it.
    pub fn abort(&self) -> Error {
        self.shared().is_aborted.set(true);
        Error::aborted()
    }

    /// Undoes whatever `collectgarbage` can change.
    pub fn reset_collector(&self) {
        for (setting, default) in
            [(ffi::LUA_GCSETPAUSE, 200), (ffi::LUA_GCSETSTEPMUL, 200), (ffi::LUA_GCRESTART, 0)]
        {
            // SAFETY: these only set fields of an open state.
            unsafe { ffi::lua_gc(self.state(), setting, default) };
        }
    }
}

/// # Safety
/// `state` is a thread of a [`Vm`].
unsafe fn set_hook(state: *mut ffi::lua_State, instructions: c_int) {
    unsafe extern "C-unwind" fn hook(state: *mut ffi::lua_State, _: *mut ffi::lua_Debug) {
        // SAFETY: Lua passes the running thread, with room on its stack. This function has nothing
        // to drop when it raises an error.
        unsafe {
            set_hook(state, STEPS_PER_POLL);
            let shared = Shared::of(state);
            shared.heap.may_refuse.set(false);
            let may_continue = Budget { state, shared }.poll();
            shared.heap.may_refuse.set(true);
            if !may_continue {
                ffi::lua_pushnil(state);
                ffi::lua_error(state);
            }
        }
    }
    // SAFETY: this only sets fields of an open state, which Lua allows at any moment.
    unsafe { ffi::lua_sethook(state, Some(hook), ffi::LUA_MASKCOUNT, instructions) };
}
