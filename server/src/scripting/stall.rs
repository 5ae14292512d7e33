//! Keeps the server answering while a slow script holds the execution lock.
//!
//! A script runs on a worker, perhaps the only one. One that turns out slow *stalls* the server: it
//! hands the worker's other tasks to a new thread, and those tasks wait here instead of on the lock,
//! where they would block that thread too. Past `busy-reply-threshold` they stop waiting, and answer
//! `BUSY`. Until a stall, all this costs a task one load of a flag.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use thermocline_proto::request::OwnedRequest;
use thermocline_storage::{Locked, Stop, Store};
use tokio::sync::watch;
use tokio::task::block_in_place;

use crate::command::{Args, Error, Outcome};
use crate::server::Server;

/// Signals too are handled by a worker, so a script stalls the server well before it is busy.
const STALL_AFTER: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Script,
    Function,
}

impl Kind {
    pub fn busy_error(self) -> Error {
        let command = if self == Self::Script { "SCRIPT" } else { "FUNCTION" };
        let choices = format_args!("{command} KILL or SHUTDOWN NOSAVE");
        format!("BUSY Redis is busy running a script. You can only call {choices}.").into()
    }
}

/// A script that has passed `busy-reply-threshold`.
pub struct Busy {
    pub kind: Kind,
    pub name: Vec<u8>,
    pub request: OwnedRequest,
    pub started: Instant,
}

#[derive(Default)]
pub struct Stall {
    is_on: AtomicBool,
    /// Notified whenever a stall ends, too.
    busy: watch::Sender<Option<Busy>>,
    is_killed: AtomicBool,
    is_shutting_down: AtomicBool,
}

impl Stall {
    #[inline]
    pub fn is_on(&self) -> bool {
        self.is_on.load(Relaxed)
    }

    /// Waits until a task may block on the execution lock.
    pub async fn passed(&self) {
        if self.is_on() {
            let _ = self.busy.subscribe().wait_for(|_| !self.is_on()).await;
        }
    }

    /// Waits until the stall has passed, or else until its script is busy.
    pub async fn passed_or_busy(&self) -> Option<Kind> {
        let mut changes = self.busy.subscribe();
        let busy = changes.wait_for(|busy| busy.is_some() || !self.is_on()).await.ok()?;
        busy.as_ref().map(|busy| busy.kind)
    }

    pub fn with_busy<T>(&self, read: impl FnOnce(Option<&Busy>) -> T) -> T {
        read(self.busy.borrow().as_ref())
    }

    /// The execution lock, unless there is a stall or one begins during the wait.
    #[inline]
    pub fn lock<'s>(&self, store: &'s Store) -> Option<Locked<'s>> {
        while !self.is_on() {
            if let Some(locked) = store.try_lock_for(STALL_AFTER / 4) {
                return Some(locked);
            }
        }
        None
    }

    /// Ends the stall that began in this hold of the lock, and tells whether there was one.
    #[inline]
    pub fn end(&self, _: &Locked<'_>) -> bool {
        let is_on = self.is_on();
        if is_on {
            self.busy
                .send_modify(|_| self.is_on.store(self.is_shutting_down.load(Relaxed), Relaxed));
        }
        is_on
    }

    /// Ends the busy script. Whoever comes next waits for that, rather than being told `BUSY`.
    pub fn kill(&self, kind: Kind) -> Outcome {
        let mut outcome = Err("NOTBUSY No scripts in execution right now.".into());
        self.busy.send_modify(|busy| match busy {
            Some(Busy { kind: running, .. }) if *running != kind => {
                outcome = Err(running.busy_error())
            }
            Some(_) => {
                self.is_killed.store(true, Relaxed);
                (*busy, outcome) = (None, Ok(()));
            }
            None => {}
        });
        outcome
    }

    /// From now on a slow script is taken back unanswered, and its stall never ends.
    pub fn shut_down(&self) {
        self.is_shutting_down.store(true, Relaxed);
    }
}

/// Watches the time of one run.
pub(super) struct Watchdog<'a> {
    server: &'a Server,
    kind: Kind,
    name: &'a [u8],
    args: &'a Args<'a>,
    /// The time of the first poll, which most scripts never reach, and the threshold then.
    clock: Option<(Instant, Duration)>,
    has_stalled: bool,
    is_busy: bool,
}

impl<'a> Watchdog<'a> {
    pub fn new(server: &'a Server, kind: Kind, name: &'a [u8], args: &'a Args<'a>) -> Self {
        Self { server, kind, name, args, clock: None, has_stalled: false, is_busy: false }
    }

    pub fn allows_more(&mut self) -> bool {
        let (stall, now) = (&self.server.scripting.stall, Instant::now());
        let (started, threshold) =
            *self.clock.get_or_insert_with(|| match self.server.settings().busy_reply_threshold {
                0 => (now, Duration::MAX),
                milliseconds => (now, Duration::from_millis(milliseconds)),
            });
        if !self.has_stalled {
            if now - started < STALL_AFTER.min(threshold) {
                return true;
            }
            self.has_stalled = true;
            stall.is_on.store(true, Relaxed);
            hand_over_tasks();
        }
        if !self.is_busy && now - started >= threshold {
            self.become_busy(started);
        }
        !stall.is_killed.load(Relaxed) && !stall.is_shutting_down.load(Relaxed)
    }

    fn become_busy(&mut self, started: Instant) {
        let (kind, name) = (self.kind, self.name.to_vec());
        tracing::warn!(script = %name.escape_ascii(), "a script has passed busy-reply-threshold");
        let request = [self.args.command.as_bytes()].into_iter().chain(self.args.clone()).collect();
        self.server.scripting.stall.busy.send_replace(Some(Busy { kind, name, request, started }));
        self.is_busy = true;
    }

    /// What ends the whole transaction around the script, if the server is shutting down.
    pub fn stop(&self) -> Option<Error> {
        self.server.scripting.stall.is_shutting_down.load(Relaxed).then_some(Stop::Wait.into())
    }
}

impl Drop for Watchdog<'_> {
    fn drop(&mut self) {
        if self.is_busy {
            let stall = &self.server.scripting.stall;
            stall.busy.send_replace(None);
            stall.is_killed.store(false, Relaxed);
        }
    }
}

/// `block_in_place` offers the worker's tasks to another thread, and takes them back on return only
/// if none has come for them. So it is made to wait until one of them has run.
fn hand_over_tasks() {
    // A primary's script runs on a thread that has no tasks.
    if tokio::runtime::Handle::try_current().is_err() {
        return;
    }
    let (sender, receiver) = std::sync::mpsc::channel::<()>();
    tokio::spawn(async move { drop(sender) });
    let _ = block_in_place(|| receiver.recv_timeout(10 * STALL_AFTER));
}

/// Follows `block_in_place`, which may leave a task on a thread that is no longer a worker. A script
/// there would have no tasks to hand over, should the real worker block on the lock.
pub async fn rejoin_workers() {
    tokio::task::yield_now().await;
}
