//! Runs transactions until they get through. Clients, replication and background jobs all use it.
//!
//! A transaction never waits under the execution lock. It stops with a [`Retry`] and is rolled back,
//! and once the cause has been dealt with it runs again from its start:
//!
//! ```text
//!      ┌──────────────────────────────────────────────────────────┐
//!      ▼                                                          │
//! run_hold ── Load ───▶ dry-run what follows, then read the rows ─┤
//!      │      Wait ───▶ wait for a key lock or for the disk ──────┤
//!      │      Detach ─▶ run off the lock, or keep the lock ───────┘
//!      ▼
//!   commit
//! ```
//!
//! A [`Task`] says what to run. A [`Host`] says how its thread waits.

use std::future::poll_fn;
use std::ops::Range;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use crate::base::error::{Result, Stop};
use crate::base::units::Position;
use crate::engine::loading::Misses;
use crate::engine::lock::Locked;
use crate::engine::session::{Intent, Session};
use crate::engine::store::Store;
use crate::engine::txn::Txn;
use crate::engine::txn::detached::LongCommand;

/// The transactions that one hold of the lock may run.
const TRANSACTIONS_PER_HOLD: usize = 256;

/// A task may run only this many bytes ahead of what is safe in the journal. Effects wait in memory
/// until a reply needs them, and short requests may have large effects.
const JOURNAL_LEAD_MAX: u64 = 2 << 20;

/// What [`Task::prepare`] has found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    /// The current transaction is ready to run.
    Run,
    /// The task has moved on without a transaction, as after a request that was refused.
    Skip,
    /// This hold of the lock ends.
    Stop,
}

/// Why a transaction has to run again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retry {
    Load,
    Wait,
    Detach,
}

/// A task's error type. Some of its values are not failures, but ask the driver for a retry.
pub trait TaskError: From<Stop> {
    fn retry(&self) -> Option<Retry>;
}

impl TaskError for Stop {
    #[inline]
    fn retry(&self) -> Option<Retry> {
        match self {
            Self::Miss => Some(Retry::Load),
            Self::Wait => Some(Retry::Wait),
            Self::Detach => Some(Retry::Detach),
            Self::WrongType | Self::ForeignSlot | Self::Failed(_) => None,
        }
    }
}

/// A run of transactions, of which one is current until it has committed or failed.
pub trait Task {
    type Output;
    type Error: TaskError;

    fn session(&mut self) -> &mut Session;

    /// Gets the current transaction ready, before each try under the lock. `index` is the number of
    /// transactions that have run or been skipped in this hold.
    fn prepare(&mut self, locked: &mut Locked<'_>, index: usize) -> Next;

    /// The current transaction: its session, whether it may write, and its body.
    #[expect(clippy::type_complexity, reason = "an alias cannot name an `impl` type")]
    fn transaction(
        &mut self,
    ) -> (&mut Session, Intent, impl FnOnce(&mut Txn<'_>) -> Result<Self::Output, Self::Error>);

    /// Whether the current transaction often only reads, although it may write. If it is long, it
    /// first tries to do without key locks.
    fn may_only_read(&self) -> bool {
        false
    }

    /// Announces [`Locked::changes`] if they are an early piece of a long list. The last piece comes
    /// with [`Task::committed`].
    fn announce(&mut self, _: &mut Locked<'_>) {}

    /// Moves on from a transaction that has committed in this hold of the lock.
    fn committed(&mut self, locked: &mut Locked<'_>, output: Self::Output);

    /// Moves on from a transaction that was rolled back and will not run again.
    fn failed(&mut self, error: Self::Error);

    /// Takes back what a try has done outside the store, since the transaction will run again.
    fn rolled_back(&mut self) {}

    /// Dry-runs the coming transactions after a miss, so that one load serves them too.
    fn look_ahead(&mut self, _: &mut Locked<'_>) {}
}

/// The ways in which a task's thread waits.
pub trait Host {
    /// Arranges for [`Misses::load`] to run, on any thread, and returns the loaded rows.
    fn load(&self, store: &Store, misses: Misses) -> impl Future<Output = Misses>;

    /// Returns at the latest once [`Store::poll_unblocked`] is ready.
    fn wait(&self, store: &Store, session: &Session) -> impl Future<Output = ()> {
        poll_fn(|context| store.poll_unblocked(session, context))
    }

    /// Calls `work`, which may block for long.
    fn run_long<T>(&self, work: impl FnOnce() -> T) -> impl Future<Output = T>;
}

/// Runs transactions until the task has no more, others need the lock, or one has to be retried. In
/// that case [`resolve`] must follow, once the lock has been let go.
#[inline]
pub fn run_hold(locked: &mut Locked<'_>, task: &mut impl Task) -> Option<Retry> {
    locked.fill(task.session());
    for index in 0..TRANSACTIONS_PER_HOLD {
        if locked.is_overdue() {
            break;
        }
        match task.prepare(locked, index) {
            Next::Run => {}
            Next::Skip => {
                task.session().end_command();
                continue;
            }
            Next::Stop => break,
        }
        if std::mem::take(&mut task.session().skips_inline_try) {
            return Some(Retry::Detach);
        }
        let (session, intent, body) = task.transaction();
        let is_alone = session.runs_alone;
        let outcome = locked.run(session, intent, |txn| {
            if is_alone {
                txn.run_alone();
            }
            body(txn)
        });
        let retry = match outcome {
            Ok(output) => commit(locked, task, output),
            Err(error) => fail_or_retry(task, error),
        };
        if retry == Some(Retry::Load) {
            task.look_ahead(locked);
        }
        if retry.is_some() {
            return retry;
        }
    }
    None
}

/// Deals with what has stopped the current transaction.
pub async fn resolve(store: &Store, task: &mut impl Task, host: &impl Host, mut retry: Retry) {
    if retry == Retry::Detach {
        let Some(next) = host.run_long(|| run_detached(store, task)).await else { return };
        assert_ne!(next, Retry::Load, "a detached transaction reads its own rows");
        retry = next;
    }
    let session = task.session();
    match retry {
        Retry::Load => {
            let mut misses = session.take_misses();
            if !misses.load_from_memory(store) {
                misses = host.load(store, misses).await;
            }
            session.misses.follows_absent_rows = misses.has_found_nothing();
            session.loaded = Some(misses);
        }
        Retry::Wait => host.wait(store, session).await,
        // A detached transaction asks for this if it cannot run beside others.
        Retry::Detach => session.runs_alone = true,
    }
}

/// The position up to which the journal must be safe before a task takes the lock again.
#[inline]
pub fn journal_due(session: &Session) -> Position {
    session.observed().saturating_sub(JOURNAL_LEAD_MAX)
}

fn run_detached(store: &Store, task: &mut impl Task) -> Option<Retry> {
    let may_only_read = task.may_only_read();
    let (session, intent, body) = task.transaction();
    let intent = if may_only_read { Intent::Read } else { intent };
    let mut command = match LongCommand::begin(store, session, intent) {
        Ok(command) => command,
        Err(stop) => {
            drop(body);
            return fail_or_retry(task, stop.into());
        }
    };
    match command.run(session, body) {
        Ok((output, locked)) => {
            let mut locked = command.finish(locked, |locked| task.announce(locked));
            commit(&mut locked, task, output)
        }
        Err(error) => {
            // The task takes back its own changes while the command's locks still guard them.
            let retry = fail_or_retry(task, error);
            command.abandon();
            retry
        }
    }
}

#[inline]
fn commit<T: Task>(locked: &mut Locked<'_>, task: &mut T, output: T::Output) -> Option<Retry> {
    task.committed(locked, output);
    task.session().end_command();
    None
}

fn fail_or_retry<T: Task>(task: &mut T, error: T::Error) -> Option<Retry> {
    let retry = error.retry();
    if retry.is_some() {
        task.rolled_back();
    } else {
        task.failed(error);
        task.session().end_command();
    }
    retry
}

/// Bounds the dry runs of a pipeline. A command finds its rows one level of a tree at a time, and
/// beyond a few levels dry runs stop paying.
#[derive(Default)]
pub struct LookAhead {
    end: usize,
    rounds: u32,
    /// A bit for each transaction whose dry run has missed nothing, counting back from `end`.
    settled: u128,
}

impl LookAhead {
    const ROUNDS_MAX: u32 = 6;

    /// Which of `len` transactions to dry-run after a miss in `current`, at most `most` of them.
    pub fn range(&mut self, current: usize, len: usize, most: usize) -> Range<usize> {
        if current >= self.end {
            *self = Self { end: len.min(current + most), ..Self::default() };
        }
        self.rounds += 1;
        if self.rounds > Self::ROUNDS_MAX { 0..0 } else { current + 1..self.end }
    }

    /// Notes that the dry runs stopped at `last`, so that a miss beyond it starts afresh.
    pub fn end_after(&mut self, last: usize) {
        self.end = last + 1;
        self.settled = 0;
    }

    /// Calls `dry_run` for the transaction at `index`, unless an earlier round has found all its rows.
    /// Tells whether later ones may have a dry run, as `dry_run` does.
    pub fn visit(
        &mut self,
        index: usize,
        session: &mut Session,
        dry_run: impl FnOnce(&mut Session) -> bool,
    ) -> bool {
        let bit = 1_u128.unbounded_shl((self.end - 1 - index) as u32);
        if self.settled & bit != 0 {
            return true;
        }
        let misses = session.miss_count();
        let may_go_on = dry_run(session);
        if may_go_on && session.miss_count() == misses {
            self.settled |= bit;
        }
        may_go_on
    }
}

/// The host for a thread that has nothing else to do, and so simply blocks.
pub struct OwnThread {
    /// A load of more rows than this is shared among further threads.
    pub rows_per_thread: usize,
}

impl OwnThread {
    /// Reads all rows by itself.
    pub const ALONE: Self = Self { rows_per_thread: usize::MAX };

    /// Runs the task for one hold of the lock, and then resolves whatever stopped it.
    pub fn step(&self, store: &Store, task: &mut impl Task) {
        let retry = run_hold(&mut store.lock(), task);
        if let Some(retry) = retry {
            block_on(resolve(store, task, self, retry));
        }
    }
}

impl Host for OwnThread {
    async fn load(&self, store: &Store, mut misses: Misses) -> Misses {
        misses.load_in_parallel(store, self.rows_per_thread);
        misses
    }

    async fn run_long<T>(&self, work: impl FnOnce() -> T) -> T {
        work()
    }
}

/// Parks this thread until `future` is ready.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    struct Unpark(std::thread::Thread);

    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }

    let waker = Waker::from(Arc::new(Unpark(std::thread::current())));
    let mut future = pin!(future);
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return output;
        }
        std::thread::park();
    }
}

/// Runs one writing transaction on this thread until it commits or fails. `committed` is called in
/// the same hold of the lock as the commit.
pub(crate) fn run_to_end<T>(
    store: &Store,
    session: Session,
    body: impl FnMut(&mut Txn<'_>) -> Result<T>,
    committed: impl FnMut(&mut Locked<'_>),
) -> Result<T> {
    let mut task = Single { session, body, committed, outcome: None };
    loop {
        OwnThread::ALONE.step(store, &mut task);
        if let Some(outcome) = task.outcome.take() {
            return outcome;
        }
    }
}

struct Single<T, Body, Committed> {
    session: Session,
    body: Body,
    committed: Committed,
    outcome: Option<Result<T>>,
}

impl<T, Body, Committed> Task for Single<T, Body, Committed>
where
    Body: FnMut(&mut Txn<'_>) -> Result<T>,
    Committed: FnMut(&mut Locked<'_>),
{
    type Output = T;
    type Error = Stop;

    fn session(&mut self) -> &mut Session {
        &mut self.session
    }

    fn prepare(&mut self, _: &mut Locked<'_>, _: usize) -> Next {
        if self.outcome.is_none() { Next::Run } else { Next::Stop }
    }

    fn transaction(&mut self) -> (&mut Session, Intent, impl FnOnce(&mut Txn<'_>) -> Result<T>) {
        (&mut self.session, Intent::Write, &mut self.body)
    }

    fn committed(&mut self, locked: &mut Locked<'_>, output: T) {
        (self.committed)(locked);
        self.outcome = Some(Ok(output));
    }

    fn failed(&mut self, error: Stop) {
        self.outcome = Some(Err(error));
    }
}
