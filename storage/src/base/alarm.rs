//! Wakes a background thread before its next tick.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

#[derive(Default)]
pub(crate) struct Alarm {
    /// Read without the mutex, since every hold of the execution lock may ring.
    is_ringing: AtomicBool,
    is_closed: Mutex<bool>,
    bell: Condvar,
}

impl Alarm {
    pub fn ring(&self) {
        if !self.is_ringing.load(Relaxed) && !self.is_ringing.swap(true, SeqCst) {
            let _waiter_is_asleep_or_yet_to_look = self.is_closed.lock();
            self.bell.notify_one();
        }
    }

    pub fn close(&self) {
        *self.is_closed.lock() = true;
        self.bell.notify_one();
    }

    pub fn is_closed(&self) -> bool {
        *self.is_closed.lock()
    }

    /// Sleeps until a ring or for `tick`. Returns false once the thread should end.
    pub fn wait(&self, tick: Duration) -> bool {
        let mut is_closed = self.is_closed.lock();
        if !*is_closed && !self.is_ringing.load(SeqCst) {
            self.bell.wait_for(&mut is_closed, tick);
        }
        self.is_ringing.store(false, SeqCst);
        !*is_closed
    }
}
