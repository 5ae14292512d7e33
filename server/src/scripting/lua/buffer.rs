//! Growing bytes in Lua's heap, where they count towards the limit and an error cannot leak them.

use mlua_sys as ffi;

use super::Lua;

const INLINE_LEN: usize = 256;

pub struct Buffer<'l> {
    lua: Lua<'l>,
    /// The stack slot that keeps `heap` alive.
    slot: i32,
    heap: Option<&'l mut [std::mem::MaybeUninit<u8>]>,
    inline: [std::mem::MaybeUninit<u8>; INLINE_LEN],
    len: usize,
}

impl<'l> Buffer<'l> {
    /// Pushes a slot, which must stay on the stack for as long as the buffer is used.
    pub fn new(lua: Lua<'l>) -> Self {
        lua.push_nil();
        let inline = [std::mem::MaybeUninit::uninit(); INLINE_LEN];
        Self { lua, slot: lua.top(), heap: None, inline, len: 0 }
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: `extend` has written this much.
        unsafe { self.heap.as_deref().unwrap_or(&self.inline)[..self.len].assume_init_ref() }
    }

    #[inline]
    pub fn push(&mut self, byte: u8) {
        self.extend(&[byte]);
    }

    #[inline]
    pub fn extend(&mut self, bytes: &[u8]) {
        self.reserve(bytes.len());
        let space = self.heap.as_deref_mut().unwrap_or(&mut self.inline);
        space[self.len..][..bytes.len()].write_copy_of_slice(bytes);
        self.len += bytes.len();
    }

    #[inline]
    pub fn reserve(&mut self, more: usize) {
        let capacity = self.heap.as_ref().map_or(INLINE_LEN, |heap| heap.len());
        if more > capacity - self.len {
            self.grow(self.len.saturating_add(more).max(2 * capacity));
        }
    }

    #[cold]
    fn grow(&mut self, capacity: usize) {
        // Lua refuses a size near the top of the range in other words than one beyond the limit.
        let capacity = capacity.min(isize::MAX as usize);
        // SAFETY: Lua returns a block of this size or raises an error, and the slot keeps it.
        let heap = unsafe {
            let start = ffi::lua_newuserdata(self.lua.state(), capacity);
            std::slice::from_raw_parts_mut(start.cast(), capacity)
        };
        heap[..self.len].write_copy_of_slice(self.bytes());
        self.heap = Some(heap);
        self.lua.replace(self.slot);
    }

    /// Pushes the bytes as a string.
    pub fn finish(&self) {
        self.lua.push_bytes(self.bytes());
    }
}
