//! The flags by which `SHUTDOWN` controls a shutdown's wait for replicas.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

#[derive(Default)]
pub struct ShutdownWait {
    is_waiting: AtomicBool,
    is_skipped: AtomicBool,
}

impl ShutdownWait {
    /// Skips the wait, or ends it early, for `SHUTDOWN NOW`.
    pub fn skip(&self) {
        self.is_skipped.store(true, Relaxed);
    }

    /// Ends the wait, and tells whether it was still on. `SHUTDOWN ABORT` cancels a shutdown this way.
    pub fn end(&self) -> bool {
        self.is_waiting.swap(false, Relaxed)
    }

    /// Returns whether the wait is to be skipped, and clears the flag.
    pub fn take_skip(&self) -> bool {
        self.is_skipped.swap(false, Relaxed)
    }

    pub fn begin(&self) {
        self.is_waiting.store(true, Relaxed);
    }

    pub fn is_on(&self) -> bool {
        self.is_waiting.load(Relaxed)
    }
}
