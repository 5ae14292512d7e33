//! A growing byte string that counts towards the memory limit.

use smallvec::SmallVec;

use super::heap::Heap;
use super::{Lua, Result};

pub struct Buffer<'l> {
    heap: &'l Heap,
    bytes: SmallVec<[u8; 256]>,
    /// The bytes that are counted in `heap` for this buffer.
    charged: usize,
}

impl<'l> Buffer<'l> {
    pub fn new(lua: &Lua<'l>) -> Self {
        Self { heap: &lua.shared().heap, bytes: SmallVec::new(), charged: 0 }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    #[inline]
    pub fn push(&mut self, byte: u8) -> Result<()> {
        self.extend(&[byte])
    }

    #[inline]
    pub fn extend(&mut self, bytes: &[u8]) -> Result<()> {
        self.reserve(bytes.len())?;
        let len = self.bytes.len();
        // SAFETY: there is room for the copy, which initializes the bytes up to the new length.
        // `SmallVec::extend_from_slice` would also move the tail, and check the capacity again.
        unsafe {
            self.bytes.as_mut_ptr().add(len).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            self.bytes.set_len(len + bytes.len());
        }
        Ok(())
    }

    #[inline]
    pub fn reserve(&mut self, more: usize) -> Result<()> {
        if more > self.bytes.capacity() - self.bytes.len() { self.grow(more) } else { Ok(()) }
    }

    #[cold]
    fn grow(&mut self, more: usize) -> Result<()> {
        let capacity = self.bytes.len().saturating_add(more).max(2 * self.bytes.capacity());
        self.heap.charge(capacity - self.charged)?;
        self.charged = capacity;
        self.bytes.grow(capacity);
        Ok(())
    }
}

impl Drop for Buffer<'_> {
    fn drop(&mut self) {
        self.heap.refund(self.charged);
    }
}
