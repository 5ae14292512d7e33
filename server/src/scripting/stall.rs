//! Keeps the server answering while a slow script *stalls* it.
//!
//! A script that runs alone holds the execution lock, on a worker thread that may be the only one. If
//! it turns out slow, it hands the worker's other tasks to a new thread. Those tasks then wait here,
//! since waiting on the lock would block the new thread too. Past `busy-reply-threshold` they stop
//! waiting, and answer `BUSY`. So they do for a detached script that seems to be in an endless loop,
//! as clients of Redis expect. While there is no stall, a task only has to read one flag.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use thermocline_proto::request::OwnedRequest;
use thermocline_storage::{Locked, Shared, Store};
use tokio::sync::watch;
use tokio::task::block_in_place;

use crate::state::command::Outcome;

/// How long a script runs alone before it stalls the server. This is far below the usual
/// `busy-reply-threshold`, because a blocked worker cannot handle signals either.
pub(super) const STALL_AFTER: Duration = Duration::from_millis(100);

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
    /// The script polls this flag. Its address also identifies the script.
    pub(super) is_killed: Arc<AtomicBool>,
    /// Other clients are told `BUSY`.
    pub(super) stalls: bool,
}

#[derive(Default)]
struct Slow {
    /// A slow script has the execution lock, or had it in the current hold.
    has_lock: bool,
    /// From the oldest.
    busy: Vec<Busy>,
}

impl Slow {
    fn stalling(&self) -> Option<&Busy> {
        self.busy.iter().find(|busy| busy.stalls)
    }

    /// The script that `SCRIPT KILL` and `FUNCTION STATS` mean.
    fn foremost(&self) -> Option<&Busy> {
        self.stalling().or(self.busy.first())
    }
}

#[derive(Default)]
pub struct Stall {
    is_on: AtomicBool,
    slow: watch::Sender<Slow>,
    is_shutting_down: AtomicBool,
}

impl Stall {
    #[inline]
    pub fn is_on(&self) -> bool {
        self.is_on.load(Relaxed)
    }

    /// Whether clients are told `BUSY`.
    pub fn is_busy(&self) -> bool {
        self.slow.borrow().stalling().is_some()
    }

    /// Waits until there is no stall, so that the task may block on the execution lock.
    pub async fn passed(&self) {
        if self.is_on() {
            let _ = self.slow.subscribe().wait_for(|_| !self.is_on()).await;
        }
    }

    /// Waits until the stall has passed, or else until its script is busy.
    pub async fn passed_or_busy(&self) -> Option<Kind> {
        let mut changes = self.slow.subscribe();
        let slow =
            changes.wait_for(|slow| slow.stalling().is_some() || !self.is_on()).await.ok()?;
        slow.stalling().map(|busy| busy.kind)
    }

    pub fn with_busy<T>(&self, read: impl FnOnce(Option<&Busy>) -> T) -> T {
        read(self.slow.borrow().foremost())
    }

    fn change(&self, change: impl FnOnce(&mut Slow)) {
        self.slow.send_modify(|slow| {
            change(slow);
            self.is_on.store(slow.has_lock || slow.stalling().is_some(), Relaxed);
        });
    }

    /// Begins a stall that lasts until [`Stall::end`], for a script that holds the execution lock.
    pub(super) fn begin_under_lock(&self) {
        self.change(|slow| slow.has_lock = true);
        hand_over_tasks();
    }

    /// Begins a stall that lasts until the process ends, which must be shutting down.
    pub(super) fn begin_for_good(&self) {
        self.change(|slow| slow.has_lock = true);
    }

    /// Begins a stall that lasts for as long as a busy script does.
    pub(super) fn begin_for(&self, script: &Arc<AtomicBool>) {
        self.change(|slow| {
            for busy in &mut slow.busy {
                busy.stalls |= Arc::ptr_eq(&busy.is_killed, script);
            }
        });
    }

    pub(super) fn add(&self, busy: Busy) {
        self.change(|slow| slow.busy.push(busy));
    }

    pub(super) fn remove(&self, script: &Arc<AtomicBool>) {
        self.change(|slow| slow.busy.retain(|busy| !Arc::ptr_eq(&busy.is_killed, script)));
    }

    /// The execution lock, unless there is a stall or one begins during the wait.
    #[inline]
    pub fn lock<'s>(&self, store: &'s Store) -> Option<Locked<'s>> {
        self.unless_on(|patience| store.try_lock_for(patience))
    }

    /// Like [`Stall::lock`], for a shared hold.
    #[inline]
    pub fn share<'s>(&self, store: &'s Store) -> Option<Shared<'s>> {
        self.unless_on(|patience| store.try_share_for(patience))
    }

    #[inline]
    fn unless_on<Hold>(&self, try_for: impl Fn(Duration) -> Option<Hold>) -> Option<Hold> {
        while !self.is_on() {
            if let Some(hold) = try_for(STALL_AFTER / 4) {
                return Some(hold);
            }
        }
        None
    }

    /// Ends the stall that began in this hold of the lock, and tells whether there was one.
    #[inline]
    pub fn end(&self, _: &Locked<'_>) -> bool {
        let has_stalled = self.is_on() && self.slow.borrow().has_lock;
        if has_stalled {
            self.change(|slow| slow.has_lock = self.is_shutting_down());
        }
        has_stalled
    }

    /// Tells the busy script to end. Later requests are no longer told `BUSY` because of it.
    pub fn kill(&self, kind: Kind) -> Outcome {
        let is_killed = self.with_busy(|busy| match busy {
            None => Err("NOTBUSY No scripts in execution right now."),
            Some(busy) if busy.kind != kind => Err(busy.kind.busy_error()),
            Some(busy) => Ok(busy.is_killed.clone()),
        })?;
        is_killed.store(true, Relaxed);
        self.remove(&is_killed);
        Ok(())
    }

    pub(super) fn is_shutting_down(&self) -> bool {
        self.is_shutting_down.load(Relaxed)
    }

    /// Makes any slow script roll back without a reply. Its stall then lasts until the process ends.
    pub fn shut_down(&self) {
        self.is_shutting_down.store(true, Relaxed);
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
