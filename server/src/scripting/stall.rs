//! Keeps the server answering while a slow script holds the execution lock.
//!
//! A script runs on a worker thread, perhaps the only one. A script that turns out slow *stalls*
//! the server: it hands the worker's other tasks to a new thread. Those tasks then wait here, since
//! waiting on the lock would block the new thread too. Past `busy-reply-threshold` they stop
//! waiting, and answer `BUSY`. While there is no stall, a task only has to read one flag.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use thermocline_proto::request::OwnedRequest;
use thermocline_storage::{Locked, Stop, Store};
use tokio::sync::watch;
use tokio::task::block_in_place;

use crate::state::command::{Args, Error, Outcome};
use crate::state::server::Server;

/// How long a script runs before it stalls the server. This is far below the usual
/// `busy-reply-threshold`, because a blocked worker cannot handle signals either.
const STALL_AFTER: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Script,
    Function,
}

impl Kind {
    pub fn busy_error(self) -> &'static str {
        match self {
            Self::Script => {
                "BUSY Redis is busy running a script. You can only call SCRIPT KILL or SHUTDOWN NOSAVE."
            }
            Self::Function => {
                "BUSY Redis is busy running a script. You can only call FUNCTION KILL or SHUTDOWN NOSAVE."
            }
        }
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
    /// The busy script, if there is one. Receivers are also notified when a stall ends.
    busy: watch::Sender<Option<Busy>>,
    is_killed: AtomicBool,
    is_shutting_down: AtomicBool,
}

impl Stall {
    #[inline]
    pub fn is_on(&self) -> bool {
        self.is_on.load(Relaxed)
    }

    /// Waits until there is no stall, so that the task may block on the execution lock.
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

    /// Tells the busy script to end. Later requests wait until it has, rather than being told `BUSY`.
    pub fn kill(&self, kind: Kind) -> Outcome {
        let mut outcome = Err("NOTBUSY No scripts in execution right now.".into());
        self.busy.send_modify(|busy| match busy {
            Some(Busy { kind: running, .. }) if *running != kind => {
                outcome = Err(running.busy_error().into())
            }
            Some(_) => {
                self.is_killed.store(true, Relaxed);
                *busy = None;
                outcome = Ok(());
            }
            None => {}
        });
        outcome
    }

    /// Makes any slow script roll back without a reply. Its stall then lasts until the process ends.
    pub fn shut_down(&self) {
        self.is_shutting_down.store(true, Relaxed);
    }
}

/// Times one run of a script, and declares it stalled and then busy.
pub(super) struct Watchdog<'a> {
    server: &'a Server,
    kind: Kind,
    name: &'a [u8],
    args: &'a Args<'a>,
    /// The time of the first poll, and `busy-reply-threshold` as it was then. Most scripts end
    /// before their first poll.
    clock: Option<(Instant, Duration)>,
    has_stalled: bool,
    is_busy: bool,
}

impl<'a> Watchdog<'a> {
    pub fn new(server: &'a Server, kind: Kind, name: &'a [u8], args: &'a Args<'a>) -> Self {
        Self { server, kind, name, args, clock: None, has_stalled: false, is_busy: false }
    }

    pub fn allows_more(&mut self) -> bool {
        let stall = &self.server.scripting.stall;
        let now = Instant::now();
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
        let kind = self.kind;
        let name = self.name.to_vec();
        tracing::warn!(script = %name.escape_ascii(), "a script has passed busy-reply-threshold");
        let request = [self.args.command.as_bytes()].into_iter().chain(self.args.clone()).collect();
        self.server.scripting.stall.busy.send_replace(Some(Busy { kind, name, request, started }));
        self.is_busy = true;
    }

    /// If the server is shutting down, the error that rolls back the transaction around the script.
    pub fn stop(&self) -> Option<Error> {
        let is_shutting_down = self.server.scripting.stall.is_shutting_down.load(Relaxed);
        if is_shutting_down { Some(Stop::Wait.into()) } else { None }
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

/// Moves this worker's other tasks to a new thread.
///
/// `block_in_place` offers the worker's tasks to another thread, but takes them back on return if
/// no thread has picked them up. So this waits inside `block_in_place` until one of the tasks has
/// run.
fn hand_over_tasks() {
    // A script that a replica got from its primary runs on a thread that has no tasks.
    if tokio::runtime::Handle::try_current().is_err() {
        return;
    }
    let (sender, receiver) = std::sync::mpsc::channel::<()>();
    tokio::spawn(async move { drop(sender) });
    let _ = block_in_place(|| receiver.recv_timeout(10 * STALL_AFTER));
}

/// Moves the task back to a worker thread, since `block_in_place` may leave it on a thread that is
/// no longer a worker. A slow script on such a thread could not hand over the real worker's tasks
/// if that worker blocked on the execution lock.
pub async fn rejoin_workers() {
    tokio::task::yield_now().await;
}
