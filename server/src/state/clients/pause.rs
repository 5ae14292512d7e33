//! `CLIENT PAUSE`, and the pause of a `FAILOVER`. A paused client waits like a blocked one, and then
//! tries its command again.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// How often clients paused by a failover check the pause, which has no set length. This can be
/// rare, since the end of the failover wakes them.
const FAILOVER_RECHECK: Duration = Duration::from_secs(60);

/// Which commands wait.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    Writes,
    All,
}

#[derive(Default)]
pub struct ClientPause {
    /// Lets requests skip the mutex while there is no pause. Set only under the execution lock.
    may_be_on: AtomicBool,
    /// The scope, the start and the length of a pause that is not a failover's.
    current: Mutex<Option<(Scope, Instant, Duration)>>,
    /// Whether a failover pauses clients. It is separate from `current`, so that `CLIENT UNPAUSE`
    /// cannot end a failover's pause, and the end of a failover cannot end a `CLIENT PAUSE`.
    is_failing_over: AtomicBool,
    /// The server is a primary that copies a Redis Cluster. It refuses writes rather than pause them,
    /// but as in a pause no key expires.
    is_read_only: AtomicBool,
}

impl ClientPause {
    /// The scope of the pause and the time that is left of it, if one is on.
    #[inline]
    pub fn remaining(&self) -> Option<(Scope, Duration)> {
        if self.may_be_on.load(Relaxed) { self.look() } else { None }
    }

    #[cold]
    fn look(&self) -> Option<(Scope, Duration)> {
        let current = self.current.lock();
        let of_failover = self.is_failing_over.load(Relaxed);
        let remaining =
            left_of(*current).or(of_failover.then_some((Scope::Writes, FAILOVER_RECHECK)));
        self.may_be_on.store(remaining.is_some(), Relaxed);
        remaining
    }

    pub fn is_failing_over(&self) -> bool {
        self.is_failing_over.load(Relaxed)
    }

    pub fn set_failing_over(&self, is_on: bool) {
        let _current = self.current.lock();
        self.is_failing_over.store(is_on, Relaxed);
        self.may_be_on.store(true, Relaxed);
    }

    #[inline]
    pub fn is_read_only(&self) -> bool {
        self.is_read_only.load(Relaxed)
    }

    pub fn set_read_only(&self, is_on: bool) {
        self.is_read_only.store(is_on, Relaxed);
    }

    /// Begins or extends a pause, under the execution lock. A pause in progress never becomes
    /// shorter or narrower.
    pub fn extend(&self, scope: Scope, length: Duration) {
        let mut current = self.current.lock();
        let (old_scope, left) = left_of(*current).unwrap_or((scope, length));
        *current = Some((scope.max(old_scope), Instant::now(), length.max(left)));
        self.may_be_on.store(true, Relaxed);
    }

    pub fn end(&self) {
        *self.current.lock() = None;
    }
}

fn left_of(pause: Option<(Scope, Instant, Duration)>) -> Option<(Scope, Duration)> {
    let (scope, start, length) = pause?;
    Some((scope, length.checked_sub(start.elapsed())?))
}
