//! The allocator, which holds an interpreter to its memory limit.
//!
//! It refuses an allocation only while Lua's own code runs under `lua_pcall`. Stock Lua 5.1 does not
//! survive a refusal in two places:
//!
//! - It makes some error messages where nothing can catch a second error, and then calls `exit`.
//!   [`UNPROTECTED_MESSAGES`] are therefore kept alive, so making them allocates nothing.
//! - It resizes a table's array part and then its hash part. If the second step fails, the longer
//!   array hides keys that are still in the old hash part. That step is therefore never refused.

use std::alloc::{self, Layout};
use std::cell::Cell;
use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

use mlua_sys as ffi;

use super::{Error, Result, Shared, set_hook};

/// The strings that `lua_resume` and `lua_pcall` make outside their own protection (`ldo.c`).
pub const UNPROTECTED_MESSAGES: [&CStr; 3] =
    [c"cannot resume non-suspended coroutine", c"C stack overflow", c"error in error handling"];

/// The size of Lua's `TValue`, which is one slot of a table's array part.
pub const ARRAY_SLOT_SIZE: usize = 16;

/// The size of Lua's `Node` on a 64-bit machine, which is one slot of a table's hash part.
const HASH_SLOT_SIZE: usize = 40;

const _: () = assert!(size_of::<usize>() == 8);

/// A request for this many bytes is always refused.
pub const IMPOSSIBLE_SIZE: usize = isize::MAX as usize / 2;

/// In a heap below this size, no table is near the 2^26 slots at which Lua raises `table overflow`.
const UNCHECKED_SIZE_MAX: usize = 256 << 20;

#[derive(Default)]
pub struct Heap {
    pub main_thread: Cell<*mut ffi::lua_State>,
    pub limit: Cell<usize>,
    /// Whether an allocation may fail. It is false whenever safe code runs.
    pub may_refuse: Cell<bool>,
    used: Cell<usize>,
    /// The heap's size after the last full collection.
    live: Cell<usize>,
    /// Whether the latest allocation may have been the growth of a table's array part.
    has_grown_array: Cell<bool>,
}

impl Heap {
    pub fn used(&self) -> usize {
        self.used.get()
    }

    pub fn left(&self) -> usize {
        self.limit.get().min(IMPOSSIBLE_SIZE).saturating_sub(self.used())
    }

    /// Fails unless `size` more bytes fit under the limit.
    #[inline]
    pub fn expect_room(&self, size: usize) -> Result<()> {
        if size > self.left() { Err(Error::out_of_memory()) } else { Ok(()) }
    }

    /// Whether a new string surely fits under the limit, even if Lua's table of interned strings
    /// has to double for it.
    #[inline]
    pub fn surely_fits_string(&self, len: usize) -> bool {
        self.used() + len < self.limit.get() / 2
    }

    /// Whether resizing any table surely fits under the limit. A table's new array and hash parts
    /// take at most 2.5 times the space of the old ones.
    #[inline]
    pub fn surely_fits_resize(&self) -> bool {
        self.used() < UNCHECKED_SIZE_MAX.min(self.limit.get() / 4)
    }

    /// Counts memory outside Lua's heap towards the limit.
    pub fn charge(&self, size: usize) -> Result<()> {
        self.expect_room(size)?;
        self.used.set(self.used() + size);
        Ok(())
    }

    /// Undoes [`Heap::charge`].
    pub fn refund(&self, size: usize) {
        self.used.set(self.used() - size);
    }

    /// Whether a full collection is due. Lua 5.1 does not collect when an allocation fails, so
    /// garbage must be freed well before the heap reaches its limit.
    pub fn needs_collection(&self) -> bool {
        let limit = self.limit.get();
        let live = self.live.get();
        self.used().saturating_sub(live) > (limit.saturating_sub(live) / 2).max(limit / 32)
    }

    pub fn note_collection(&self) {
        self.live.set(self.used());
    }

    /// Decides whether a block may grow.
    fn permits(&self, old_size: usize, new_size: usize) -> bool {
        let follows_array = self.has_grown_array.replace(false);
        if new_size - old_size <= self.left() || !self.may_refuse.get() {
            self.has_grown_array.set(is_table_part(new_size, ARRAY_SLOT_SIZE));
            return true;
        }
        // Allow the second step of a table resize (see the module's comment). A hash part that
        // gives keys to the array part does not grow, and the old hash part is freed next. So the
        // heap exceeds the limit only briefly, and by less than its own size.
        follows_array
            && old_size == 0
            && is_table_part(new_size, HASH_SLOT_SIZE)
            && new_size < self.used()
    }
}

/// Whether `size` could be that of a resized table's array or hash part, whose number of slots is
/// always a power of two.
fn is_table_part(size: usize, slot_size: usize) -> bool {
    size.is_multiple_of(slot_size) && (size / slot_size).is_power_of_two()
}

/// # Safety
/// Only Lua may call this, with the `Shared` of its `Vm` as the allocator's data.
pub unsafe extern "C" fn allocate(
    shared: *mut c_void,
    block: *mut c_void,
    old_size: usize,
    new_size: usize,
) -> *mut c_void {
    // SAFETY: the `Shared` outlives the state.
    let heap = unsafe { &(*shared.cast::<Shared>()).heap };
    if new_size > old_size {
        if !heap.main_thread.get().is_null() && heap.needs_collection() {
            // SAFETY: the thread is open. Lua cannot collect inside its allocator, so the hook is
            // set to fire at the next instruction and collect there.
            unsafe { set_hook(heap.main_thread.get(), 1) };
        }
        if !heap.permits(old_size, new_size) {
            return null_mut();
        }
    }
    heap.used.set(heap.used() - old_size + new_size);
    // SAFETY: Lua passes a block of ours with its exact size. A new size is either within the limit
    // or that of a copy of something in memory, so it is a valid size for a layout.
    unsafe {
        let layout = |size| Layout::from_size_align_unchecked(size, align_of::<f64>());
        let resized = match (old_size, new_size) {
            (0, 0) => return null_mut(),
            (_, 0) => {
                alloc::dealloc(block.cast(), layout(old_size));
                return null_mut();
            }
            (0, _) => alloc::alloc(layout(new_size)),
            _ => alloc::realloc(block.cast(), layout(old_size), new_size),
        };
        if resized.is_null() {
            alloc::handle_alloc_error(layout(new_size));
        }
        resized.cast()
    }
}
