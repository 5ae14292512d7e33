//! Times one run of a script, and decides what becomes of it if it is slow.
//!
//! | The script runs | After a few milliseconds | After `busy-reply-threshold` |
//! |---|---|---|
//! | Inline | It starts again, detached | |
//! | Detached | | It can be killed. If Lua's own code has taken that long, it also stalls the server |
//! | Alone | It stalls the server | It can be killed |

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;
use thermocline_storage::{Stop, Txn};

use super::stall::{Busy, Kind, STALL_AFTER};
use crate::state::command::{Args, Error};
use crate::state::server::Server;

/// How long a script may keep other clients from the execution lock before it is detached.
const INLINE_TIME_MAX: Duration = Duration::from_millis(10);

/// Every detached script may take this fraction of Lua's memory. One at a time may take the rest.
pub(super) const OWN_MEMORY_SHARE: usize = 16;

/// A script that has waited this long for its turn at the rest starts again. The script whose turn it
/// is may be waiting for its keys.
const MEMORY_WAIT_MAX: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    Inline,
    Detached,
    Alone,
}

/// Why the watchdog has ended a script that nobody killed.
#[derive(Clone, Copy)]
enum Verdict {
    Detach,
    StartAgain,
}

pub(super) struct Watchdog<'a> {
    server: &'a Server,
    mode: Mode,
    kind: Kind,
    name: &'a [u8],
    args: &'a Args<'a>,
    memory_limit: usize,
    /// The time that a detached script has spent on data, or waiting.
    excused: &'a Cell<Duration>,
    /// The time of the first poll, and `busy-reply-threshold` as it was then. Most scripts end
    /// before their first poll.
    clock: Option<(Instant, Duration)>,
    has_stalled: bool,
    /// Present once the script can be killed.
    is_killed: Option<Arc<AtomicBool>>,
    memory_turn: Option<MutexGuard<'a, ()>>,
    verdict: Option<Verdict>,
}

impl<'a> Watchdog<'a> {
    pub fn new(
        (server, txn): (&'a Server, &Txn<'_>),
        (kind, name, args): (Kind, &'a [u8], &'a Args<'a>),
        memory_limit: usize,
        excused: &'a Cell<Duration>,
    ) -> Self {
        let mode = match (txn.is_inline(), txn.is_detached()) {
            (true, _) => Mode::Inline,
            (_, true) => Mode::Detached,
            _ => Mode::Alone,
        };
        Self {
            server,
            mode,
            kind,
            name,
            args,
            memory_limit,
            excused,
            clock: None,
            has_stalled: false,
            is_killed: None,
            memory_turn: None,
            verdict: None,
        }
    }

    /// Whether the script, whose heap takes `heap_bytes`, may go on.
    pub fn allows_more(&mut self, heap_bytes: usize) -> bool {
        let stall = &self.server.scripting.stall;
        let now = Instant::now();
        let (started, threshold) =
            *self.clock.get_or_insert_with(|| match self.server.settings().busy_reply_threshold {
                0 => (now, Duration::MAX),
                milliseconds => (now, Duration::from_millis(milliseconds)),
            });
        let elapsed = now - started;
        match self.mode {
            Mode::Inline if elapsed < INLINE_TIME_MAX => return true,
            Mode::Inline => self.verdict = Some(Verdict::Detach),
            Mode::Alone if elapsed < STALL_AFTER.min(threshold) => return true,
            Mode::Alone if !self.has_stalled => {
                self.has_stalled = true;
                stall.begin_under_lock();
            }
            Mode::Alone => {}
            Mode::Detached => self.take_memory_turn(heap_bytes),
        }
        if self.verdict.is_some() {
            return false;
        }
        if self.is_killed.is_none() && elapsed >= threshold {
            self.become_busy(started);
        }
        let Some(is_killed) = &self.is_killed else { return !stall.is_shutting_down() };
        if !self.has_stalled && elapsed.saturating_sub(self.excused.get()) >= threshold {
            self.has_stalled = true;
            stall.begin_for(is_killed);
            // Clients that wait for the script's keys are to be told `BUSY` too.
            self.server.store.lock().wake_blocked();
        }
        !is_killed.load(Relaxed) && !stall.is_shutting_down()
    }

    fn take_memory_turn(&mut self, heap_bytes: usize) {
        if self.memory_turn.is_some() || heap_bytes <= self.memory_limit / OWN_MEMORY_SHARE {
            return;
        }
        let asked = Instant::now();
        self.memory_turn = self.server.scripting.memory_turn.try_lock_for(MEMORY_WAIT_MAX);
        self.excused.set(self.excused.get() + asked.elapsed());
        if self.memory_turn.is_none() {
            self.verdict = Some(Verdict::StartAgain);
        }
    }

    fn become_busy(&mut self, started: Instant) {
        let name = self.name.to_vec();
        tracing::warn!(script = %name.escape_ascii(), "a script has passed busy-reply-threshold");
        let request = [self.args.command.as_bytes()].into_iter().chain(self.args.clone()).collect();
        self.server.scripting.stall.add(Busy {
            kind: self.kind,
            name,
            request,
            started,
            is_killed: self.is_killed.insert(Arc::default()).clone(),
            stalls: self.has_stalled,
        });
    }

    /// How long the script has kept the lock, if it ran inline and for long enough to be timed.
    pub fn inline_time(&self) -> Option<Duration> {
        self.clock.filter(|_| self.mode == Mode::Inline).map(|(started, _)| started.elapsed())
    }

    /// The error that rolls back the transaction around a script that was ended, unless it was killed.
    pub fn stop(&self, txn: &mut Txn<'_>) -> Option<Error> {
        let stall = &self.server.scripting.stall;
        match self.verdict {
            Some(Verdict::Detach) => Some(Stop::Detach.into()),
            Some(Verdict::StartAgain) => Some(txn.start_again().into()),
            None if stall.is_shutting_down() => {
                stall.begin_for_good();
                Some(txn.start_again().into())
            }
            None => None,
        }
    }
}

impl Drop for Watchdog<'_> {
    fn drop(&mut self) {
        if let Some(is_killed) = &self.is_killed {
            self.server.scripting.stall.remove(is_killed);
        }
    }
}
