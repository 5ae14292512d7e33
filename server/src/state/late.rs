//! A field that is set after its owner has been shared between threads.

use std::ops::Deref;
use std::sync::OnceLock;

/// Using it before it is set blocks the thread until then.
pub struct Late<T>(OnceLock<T>);

impl<T> Late<T> {
    pub fn new() -> Self {
        Self(OnceLock::new())
    }

    pub fn set(&self, value: T) {
        assert!(self.0.set(value).is_ok(), "a late value is set once");
    }
}

impl<T> Deref for Late<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.0.wait()
    }
}
