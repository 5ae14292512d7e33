//! Long commands: how they start and commit, and how a commit that is too large comes in steps.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::reader::Reader;
use super::view::Access;
use super::workspace::{Base, Workspace};
use crate::base::error::{Failure, Result, Stop};
use crate::base::row::{PendingWork, RowKey, Value, read_u64};
use crate::base::units::{Millis, clock};
use crate::engine::changes::Changes;
use crate::engine::entry::Entry;
use crate::engine::lock::Locked;
use crate::engine::session::{Intent, Obstacle, QueuePosition, Session};
use crate::engine::state::State;
use crate::engine::store::Store;
use crate::engine::txn::Txn;
use crate::engine::txn::view::View;
use crate::hot::OnDisk;
use crate::replication::{Role, RoleChange};

const POLL: Duration = Duration::from_millis(5);

/// A transaction that runs off the lock, blocking on the disk as needed. It has its key locks or its
/// read view until [`LongCommand::finish`] or [`LongCommand::abandon`].
pub(crate) struct LongCommand<'s> {
    store: &'s Store,
    workspace: Workspace,
    now: Millis,
}

impl<'s> LongCommand<'s> {
    /// With [`Intent::Read`] it gets a read view, unless an earlier try has found that it needs locks.
    pub fn begin(store: &'s Store, session: &mut Session, intent: Intent) -> Result<Self> {
        let mut locked = store.lock();
        let is_read_only = locked.state.log_writer().role == Role::Replica && !session.is_applying;
        let locking = match intent {
            Intent::Write if !is_read_only => Some(Intent::Write),
            // A blocked client must not miss the write that it waits for.
            _ if session.queue_position != QueuePosition::MAX => session.locking.or(Some(intent)),
            _ => session.locking,
        };
        if let Some(intent) = locking {
            admit(&locked, session, intent)?;
            let workspace = begin_locking(&mut locked, session, intent);
            return Ok(Self { store, workspace, now: clock() });
        }
        locked.state.count_long_command();
        drop(locked);
        let reader = Reader::open(store, session, Intent::Read);
        let now = reader.now;
        let workspace = Workspace::new(Base::View(reader), &store.state(), Intent::Read);
        Ok(Self { store, workspace, now })
    }

    /// Runs `body`, and commits if that succeeds. The lock is then returned still held.
    pub fn run<T, E: From<Stop>>(
        &mut self,
        session: &mut Session,
        body: impl FnOnce(&mut Txn<'_>) -> Result<T, E>,
    ) -> Result<(T, Locked<'s>), E> {
        session.loads = session.loads.max(1);
        // A detached transaction counts no hot-tier hits, so no loads are left to deduct from them.
        session.unused_loads = 0;
        let db = session.db;
        let outcome = body(&mut Txn::detached(self.store, &mut self.workspace, session, self.now));
        // Free this memory now, since the workspace is dropped under the lock.
        self.workspace.forget_reads();
        if let Some(reader) = self.workspace.reader() {
            reader.view.give_up();
        }
        let outcome = outcome.and_then(|output| Ok((output, self.commit(session)?)));
        if outcome.is_err() {
            session.db = db;
        }
        outcome
    }

    fn commit(&mut self, session: &mut Session) -> Result<Locked<'s>> {
        let (store, workspace) = (self.store, &mut self.workspace);
        let is_reader = matches!(workspace.base, Base::View(_));
        if is_reader && workspace.has_first_writes() {
            session.locking = Some(Intent::Write);
            return Err(session.detach_again());
        }
        workspace.prepare(store)?;
        if workspace.commits_in_steps() && !is_reader {
            drop(store.removal_gate.lock());
        }
        let mut locked = store.lock();
        if workspace.is_spoiled() {
            return Err(session.keep_sources());
        }
        // An eviction must not commit if the options have changed since it began, because the new
        // cap or policy may already have been acknowledged.
        let is_overruled =
            session.is_evictor && !Arc::ptr_eq(&workspace.options, locked.state.options());
        if is_overruled || !may_commit(&locked, workspace, session) {
            return Err(session.start_again());
        }
        let state = &mut *locked.state;
        state.key_locks_mut().withdraw_claims(session);
        let Base::Live(ticket) = workspace.base else { return Ok(locked) };
        let start = state.position();
        if let Some(work) = workspace.removal.take() {
            state.put(&work, Value::ABSENT, OnDisk::Unknown);
        }
        workspace.commit(state);
        if workspace.commits_in_steps() {
            state.key_locks_mut().hide_all(ticket);
        }
        if state.position() > start {
            session.observed = state.position();
        }
        Ok(locked)
    }

    /// Completes the commit. A long list of changes comes in pieces: `announce` is called with each
    /// but the last as [`Locked::changes`], and the lock is returned with the last.
    pub fn finish(
        mut self,
        mut locked: Locked<'s>,
        announce: impl FnMut(&mut Locked<'_>),
    ) -> Locked<'s> {
        if self.workspace.commits_in_steps() {
            drop(locked);
            // The transaction has committed, so only recovery can complete it after a failure.
            self.take_steps(announce).unwrap_or_else(|failure| failure.fatal());
            locked = self.store.lock();
        }
        let changes = std::mem::take(&mut self.workspace.changes);
        self.show(&mut locked, changes);
        self.release(&mut locked);
        locked
    }

    fn take_steps(&self, mut announce: impl FnMut(&mut Locked<'_>)) -> Result<(), Failure> {
        if let Some(spill) = self.workspace.writes.spill() {
            spill.apply(&self.store.cold, |rows| {
                let mut locked = self.store.lock_for_step();
                for (row, value) in rows {
                    locked.state.put(&row, value, OnDisk::Unknown);
                }
                locked.state.commit();
                Ok(())
            })?;
        }
        for changes in self.workspace.earlier_changes.pieces() {
            let changes = changes?;
            let mut locked = self.store.lock();
            self.show(&mut locked, changes);
            announce(&mut locked);
        }
        Ok(())
    }

    /// Makes `changes` those of the latest transaction.
    fn show(&self, locked: &mut Locked<'_>, mut changes: Changes) {
        if let Base::View(reader) = &self.workspace.base {
            let views = locked.state.read_views();
            changes.mark_outdated(|name| views.may_have_changed(&reader.view, name));
        }
        *locked.state.changes_mut() = changes;
        locked.state.note_changes();
    }

    /// Ends a command that has not committed.
    pub fn abandon(mut self) {
        self.workspace.abandon(self.store);
        let mut locked = self.store.lock();
        // A removal's committed steps are valid, and resuming the rest would fail again.
        if let Some(work) = self.workspace.removal.take() {
            locked.state.put(&work, Value::ABSENT, OnDisk::Unknown);
            // Replicas were sent the whole removal, so they now differ. End their stream.
            locked.state.outgoing_mut().change_role(RoleChange::End);
            locked.state.commit();
        }
        self.release(&mut locked);
    }

    fn release(&self, locked: &mut Locked<'_>) {
        locked.state.count_disk_reads(self.workspace.disk_reads);
        if let Base::Live(ticket) = self.workspace.base {
            locked.state.key_locks_mut().end_long_command(ticket);
        }
        if let Some(reader) = self.workspace.reader() {
            locked.state.read_views_mut().close(&reader.view);
        }
        locked.wake_blocked();
    }

    /// Runs `body` to the end of its commit, for a transaction whose changes need not come in pieces.
    pub fn run_whole<T, E: From<Stop>>(
        mut self,
        session: &mut Session,
        body: impl FnOnce(&mut Txn<'_>) -> Result<T, E>,
    ) -> Result<(T, Locked<'s>), E> {
        match self.run(session, body) {
            Ok((output, locked)) => Ok((output, self.finish(locked, |_| {}))),
            Err(error) => {
                self.abandon();
                Err(error)
            }
        }
    }
}

/// Stops a command that may not begin to lock keys now.
fn admit(locked: &Locked<'_>, session: &mut Session, intent: Intent) -> Result<()> {
    if !locked.state.key_locks().admits_long_command() && !session.is_evictor {
        return Err(session.wait_for(Obstacle::LongCommands));
    }
    if intent == Intent::Read {
        return Ok(());
    }
    // The evictor is exempt, since it would retry at once. It checks for a pause itself.
    if locked.store.pauses(session) && !session.is_evictor {
        return Err(session.start_again());
    }
    locked.state.admit_writer(session)
}

fn begin_locking(locked: &mut Locked<'_>, session: &mut Session, intent: Intent) -> Workspace {
    locked.state.count_long_command();
    let ticket = locked.state.key_locks_mut().begin_long_command(session);
    let mut workspace = Workspace::new(Base::Live(ticket), &locked.state, intent);
    workspace.may_spill = !session.is_evictor;
    workspace.writes.share_budget(locked.state.key_locks().holder_count());
    workspace
}

impl Store {
    /// Tries a transaction once as a long command. On success the lock is returned still held.
    #[cfg(test)]
    pub(crate) fn run_detached<T, E: From<Stop>>(
        &self,
        session: &mut Session,
        intent: Intent,
        body: impl FnOnce(&mut Txn<'_>) -> Result<T, E>,
    ) -> Result<(T, Locked<'_>), E> {
        LongCommand::begin(self, session, intent)?.run_whole(session, body)
    }

    /// Takes the lock for a step of a commit, once no checkpoint is due. That is well before a write
    /// stall, which the steps would otherwise keep causing for all other writers.
    fn lock_for_step(&self) -> Locked<'_> {
        let mut state = self.state();
        while state.needs_checkpoint() || state.is_write_stalled() {
            self.unblocked.wait_for(&mut state, POLL);
        }
        Locked::new(self, state)
    }

    /// Whether writes are paused for `session`. A replica goes on following its primary, and a
    /// blocked client is served as part of the write that woke it, which came before the pause.
    fn pauses(&self, session: &Session) -> bool {
        !session.is_applying && session.queue_position == QueuePosition::MAX && self.is_paused()
    }

    /// Whether a snapshot keeps deleted rows on the disk for an unknown time. Those of long readers do
    /// not count, since there may always be some: see [`Store::outlast_readers`].
    pub(crate) fn is_pinned(&self, state: &State) -> bool {
        self.cold.snapshot_count() > state.read_views().readers_snapshots()
    }

    /// Blocks until every long read that is pinned by now has ended. Until then, compacting what has
    /// been deleted may free nothing.
    pub(crate) fn outlast_readers(&self) {
        let mut state = self.state();
        let pinned = state
            .read_views()
            .of_readers()
            .filter(|it| it.before_checkpoint().or(it.after_checkpoint()).is_some());
        let views = Vec::from_iter(pinned.map(Arc::downgrade));
        let is_open = |view: &Arc<_>| views.iter().any(|it| it.as_ptr() == Arc::as_ptr(view));
        while state.read_views().of_readers().any(is_open) && !self.is_closing() {
            self.unblocked.wait_for(&mut state, POLL);
        }
    }

    /// Blocks until no long reader can need the rows that the cold tier has as garbage by now.
    pub(crate) fn await_pins(&self) {
        while self.state().read_views().are_being_pinned() && !self.is_closing() {
            std::thread::sleep(POLL);
        }
    }

    /// Lets the claims on keys lapse whose commands no longer wait. See [`crate::engine::key_locks`].
    pub(crate) fn review_claims(&self) {
        let mut state = self.state();
        if state.key_locks_mut().review_claims() {
            self.wake_blocked(&mut state);
        }
    }
}

/// Whether a long command may commit, given any pause, handover of slots or change of replication role
/// since it began. If not, it starts again, and the server can then hold it back or refuse it.
fn may_commit(locked: &Locked<'_>, workspace: &Workspace, session: &Session) -> bool {
    let is_held_back =
        workspace.has_first_writes() && !workspace.is_unrepeatable && locked.store.pauses(session);
    let can_start_again = workspace.removal.is_none() && !workspace.is_unrepeatable;
    let has_lost_slots = can_start_again && workspace.slot_use.is_outdated(&locked.state);
    !is_held_back && !has_lost_slots && !workspace.is_outdated(&locked.state)
}

/// A bulk removal that a crash has interrupted. Its key is hidden until it is finished.
pub(crate) struct InterruptedRemoval {
    store: Arc<Store>,
    workspace: Workspace,
    session: Session,
    db: u32,
    key: RowKey,
    /// What [`Txn::removal_step`] saved last.
    left: Value,
}

/// Resumes a removal, given the key and the tree and ranks last passed to [`Txn::removal_step`].
type ResumeRemoval = fn(&mut Txn<'_>, Entry, &[u8], Range<u64>) -> Result<()>;

impl InterruptedRemoval {
    /// Finds the unfinished removals in the cold tier, and locks and hides their keys.
    pub fn resume_all(store: &Arc<Store>) -> Result<Vec<Self>, Failure> {
        let prefix = PendingWork::Removal.prefix();
        let mut removals = Vec::new();
        for (row, left) in store.cold.rows(&prefix, &prefix, usize::MAX)? {
            let key = RowKey::from_parts(&[&row[prefix.len()..]]);
            let mut locked = store.lock();
            // The stream got the whole removal with its first step, so nothing is propagated.
            let mut session = Session::applying();
            let mut workspace = begin_locking(&mut locked, &mut session, Intent::Write);
            if let Base::Live(ticket) = workspace.base {
                let locks = locked.state.key_locks_mut();
                assert!(
                    locks.try_lock(ticket, &key, None).is_ok(),
                    "a key has one removal at a time"
                );
                locks.hide(ticket, &key);
            }
            workspace.removal = Some(row);
            let db = locked.state.catalog().database_of(&key).unwrap_or_default();
            removals.push(Self { store: store.clone(), workspace, session, db, key, left });
        }
        Ok(removals)
    }

    pub fn finish(self, resume: ResumeRemoval) {
        let Self { store, workspace, mut session, db, key, left } = self;
        let finish = |txn: &mut Txn<'_>| {
            let entry = txn.open_row(db, key)?;
            resume(txn, entry, &left[16..], read_u64(&left)..read_u64(&left[8..]))
        };
        let command = LongCommand { store: &store, workspace, now: clock() };
        if let Err(stop) = command.run_whole(&mut session, finish) {
            tracing::error!("cannot finish an interrupted removal: {stop:?}");
        }
    }
}

impl<'a> Txn<'a> {
    pub(super) fn detached(
        store: &'a Store,
        workspace: &'a mut Workspace,
        session: &'a mut Session,
        now: Millis,
    ) -> Self {
        Self(View::new(store, Access::Detached(workspace), session, now, usize::MAX))
    }
}

impl Txn<'_> {
    /// Marks a point at which a removal from `key` has only `ranks` of `tree` left to do.
    ///
    /// A detached transaction that has outgrown its workspace commits here, with a row of pending
    /// work from which recovery can finish the removal. The key stays hidden until the end. So
    /// nothing that the command does after the removal may stop it. Replicas are sent the whole
    /// command with its first step.
    ///
    /// A nested command cannot commit before those after it, so its rows spill instead.
    pub(crate) fn removal_step(
        &mut self,
        key: &RowKey,
        tree: &[u8],
        ranks: Range<u64>,
    ) -> Result<()> {
        let is_due = |it: &Workspace| it.writes.shared_exceed(1) && it.writes.spill().is_none();
        let is_due = matches!(&self.access, Access::Detached(workspace) if is_due(workspace));
        if !is_due || self.is_nested() || ranks.is_empty() {
            return Ok(());
        }
        self.replication().send_draft();
        let View { store, access: Access::Detached(workspace), session, .. } = &mut self.0 else {
            return Ok(());
        };
        let Base::Live(ticket) = workspace.base else { return Ok(()) };
        if workspace.removal.is_none() {
            drop(store.removal_gate.lock());
        }
        let work = PendingWork::Removal.prefix().join(&[key]);
        let left = Value::from_parts(&[&ranks.start.to_be_bytes(), &ranks.end.to_be_bytes(), tree]);
        workspace.writes.put(&work, left);
        workspace.prepare_step(store)?;
        let mut locked = store.lock_for_step();
        if !may_commit(&locked, workspace, session) {
            return Err(session.start_again());
        }
        locked.state.key_locks_mut().hide(ticket, key);
        workspace.commit(&mut locked.state);
        workspace.removal = Some(work);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;
    use crate::testing::TestStore;
    use crate::types::StringValue;

    /// A write stall may have begun while the command waited for its turn to run detached.
    #[test]
    fn a_long_writer_waits_for_room_and_a_long_reader_does_not() {
        let store = TestStore::with(|options| options.dirty_size = Some(1000));
        let _no_checkpoints = store.hold_checkpoints();
        store
            .write(|txn| txn.open(b"k").and_then(|it| StringValue::set(txn, it, &[1; 2000], None)));
        let run =
            |intent| store.run_detached(&mut Session::default(), intent, |_| Ok(())).map(drop);
        assert!(matches!(run(Intent::Write), Err(Stop::Wait)));
        assert!(run(Intent::Read).is_ok());
    }

    #[test]
    fn a_long_write_neither_commits_nor_begins_during_a_pause() {
        let store = TestStore::with(|_| {});
        let is_paused = Arc::new(AtomicBool::new(false));
        let seen_by_store = is_paused.clone();
        store.obey_pauses(move || seen_by_store.load(Relaxed));
        let set = |txn: &mut Txn<'_>| {
            is_paused.store(true, Relaxed);
            txn.open(b"k").and_then(|it| StringValue::set(txn, it, b"v", None)).map(drop)
        };
        let exists = || store.write(|txn| Ok(txn.open(b"k")?.exists()));
        let mut client = Session::default();

        let outcome = store.run_detached(&mut client, Intent::Write, set).map(drop);
        assert!(matches!(outcome, Err(Stop::Wait)) && !exists());
        let outcome = store.run_detached(&mut client, Intent::Write, |_| Ok(())).map(drop);
        assert!(matches!(outcome, Err(Stop::Wait)));

        client.end_command();
        let read = |txn: &mut Txn<'_>| txn.open(b"k").map(drop);
        assert!(store.run_detached(&mut client, Intent::Read, read).is_ok());
        assert!(store.run_detached(&mut Session::applying(), Intent::Write, set).is_ok());
        assert!(exists());
    }

    #[test]
    fn an_eviction_does_not_commit_after_a_change_of_the_options() {
        let store = TestStore::with(|_| {});
        store.write(|txn| txn.open(b"k").and_then(|it| StringValue::set(txn, it, b"v", None)));
        let mut evictor = Session::for_evictor();
        let outcome = store.run_detached(&mut evictor, Intent::Write, |txn| {
            txn.open(b"k")?.delete(txn)?;
            store.write_locked(|txn| {
                txn.set_options(crate::Options::default());
                Ok(())
            });
            Ok(())
        });
        assert!(matches!(outcome.map(drop), Err(Stop::Wait)));
        assert!(store.write(|txn| Ok(txn.open(b"k")?.exists())));
    }
}
