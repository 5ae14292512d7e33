//! `CLIENT PAUSE`. A paused client waits like a blocked one, and then tries its command again.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// Which commands wait.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    Writes,
    All,
}

#[derive(Default)]
pub struct ClientPause {
    /// Only ever set under the execution lock.
    may_be_on: AtomicBool,
    /// The scope, the start and the length.
    current: Mutex<Option<(Scope, Instant, Duration)>>,
}

impl ClientPause {
    /// The scope and the time that is left.
    #[inline]
    pub fn remaining(&self) -> Option<(Scope, Duration)> {
        if self.may_be_on.load(Relaxed) { self.look() } else { None }
    }

    #[cold]
    fn look(&self) -> Option<(Scope, Duration)> {
        let current = self.current.lock();
        let remaining = current
            .and_then(|(scope, start, length)| Some((scope, length.checked_sub(start.elapsed())?)));
        self.may_be_on.store(remaining.is_some(), Relaxed);
        remaining
    }

    /// A pause that is on never becomes shorter or narrower.
    pub fn extend(&self, scope: Scope, length: Duration) {
        let (old_scope, left) = self.remaining().unwrap_or((scope, length));
        let mut current = self.current.lock();
        *current = Some((scope.max(old_scope), Instant::now(), length.max(left)));
        self.may_be_on.store(true, Relaxed);
    }

    pub fn end(&self) {
        *self.current.lock() = None;
    }
}
