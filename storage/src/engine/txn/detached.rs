//! Long commands: how they start, commit and, for bulk removals, commit in steps.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::MutexGuard;

use super::view::Access;
use super::workspace::Workspace;
use crate::base::error::{Failure, Result, Stop};
use crate::base::row::{PendingWork, RowKey, Value, read_u64};
use crate::base::units::{Millis, clock};
use crate::engine::entry::Entry;
use crate::engine::lock::Locked;
use crate::engine::pattern::{KeyPattern, Matcher};
use crate::engine::session::{Intent, Obstacle, QueuePosition, Session};
use crate::engine::store::Store;
use crate::engine::txn::Txn;
use crate::engine::txn::view::View;
use crate::hot::OnDisk;
use crate::replication::RoleChange;

impl Store {
    /// Runs a transaction off the lock, blocking on the disk as needed. On success the lock is
    /// returned still held from the commit, with [`Locked::changes`] set.
    pub fn run_detached<T, E: From<Stop>>(
        &self,
        session: &mut Session,
        intent: Intent,
        body: impl FnOnce(&mut Txn<'_>) -> Result<T, E>,
    ) -> Result<(T, Locked<'_>), E> {
        let mut locked = self.lock();
        if !locked.state.key_locks().admits_long_command() && !session.is_evictor {
            return Err(session.wait_for(Obstacle::LongCommands).into());
        }
        if intent == Intent::Write {
            // The evictor is exempt, since it would retry at once. It checks for a pause itself.
            if self.pauses(session) && !session.is_evictor {
                return Err(session.start_again().into());
            }
            locked.state.admit_writer(session)?;
        }
        let workspace = begin(&mut locked, intent);
        drop(locked);
        self.run_in(workspace, session, body)
    }

    fn run_in<T, E: From<Stop>>(
        &self,
        mut workspace: Workspace,
        session: &mut Session,
        body: impl FnOnce(&mut Txn<'_>) -> Result<T, E>,
    ) -> Result<(T, Locked<'_>), E> {
        session.loads = session.loads.max(1);
        // A detached transaction counts no hot-tier hits, so no loads are left to deduct from them.
        session.unused_loads = 0;
        let mut txn = Txn::detached(self, &mut workspace, session, clock());
        let mut result = body(&mut txn).and_then(|value| {
            workspace.prepare(self).map_err(Stop::from)?;
            Ok(value)
        });
        if result.is_err() {
            workspace.abandon(self);
        }

        let mut locked = self.lock();
        // An eviction must not commit if the options have changed since it began, because the new
        // cap or policy may already have been acknowledged.
        let is_overruled =
            session.is_evictor && !Arc::ptr_eq(&workspace.options, locked.state.options());
        if result.is_ok() && (is_overruled || !may_commit(&locked, &workspace, session)) {
            result = Err(session.start_again().into());
            MutexGuard::unlocked(&mut locked.state, || workspace.abandon(self));
        }
        let state = &mut *locked.state;
        let start = state.position();
        // The removal's pending work is deleted even after a failure: the committed steps are
        // valid, and resuming the rest would fail again.
        if let Some(work) = workspace.removal.take() {
            state.put(&work, Value::ABSENT, OnDisk::Unknown);
            if result.is_err() {
                // Replicas were sent the whole removal, so they now differ. End their stream.
                state.outgoing_mut().change_role(RoleChange::End);
            }
            state.commit();
        }
        if result.is_ok() {
            workspace.commit(state);
            std::mem::swap(state.changes_mut(), &mut workspace.changes);
        }
        if state.position() > start {
            session.observed = state.position();
        }
        state.key_locks_mut().patterns.release(&workspace.patterns);
        state.key_locks_mut().end_long_command(workspace.locked_keys.drain());
        locked.wake_blocked();
        result.map(|value| (value, locked))
    }

    /// Whether writes are paused for `session`. A replica goes on following its primary, and a
    /// blocked client is served as part of the write that woke it, which came before the pause.
    fn pauses(&self, session: &Session) -> bool {
        !session.is_applying && session.queue_position == QueuePosition::MAX && self.is_paused()
    }
}

/// Whether a long command may commit, given any pause or change of replication role since it began.
/// If not, it starts again, and the server can then hold it back or refuse it.
fn may_commit(locked: &Locked<'_>, workspace: &Workspace, session: &Session) -> bool {
    let is_held_back =
        workspace.has_first_writes() && !workspace.is_unrepeatable && locked.store.pauses(session);
    !is_held_back && !workspace.is_outdated(&locked.state)
}

/// A bulk removal that a crash has interrupted. Its key is hidden until it is finished.
pub(crate) struct InterruptedRemoval {
    store: Arc<Store>,
    workspace: Workspace,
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
            let mut workspace = begin(&mut locked, Intent::Write);
            let locks = locked.state.key_locks_mut();
            assert!(locks.try_lock(&key, Intent::Write), "a key has one removal at a time");
            locks.hide(&key);
            workspace.locked_keys.insert(key.clone());
            workspace.removal = Some(row);
            let db = locked.state.catalog().number_of(key.owner()).unwrap_or_default();
            removals.push(Self { store: store.clone(), workspace, db, key, left });
        }
        Ok(removals)
    }

    pub fn finish(self, resume: ResumeRemoval) {
        let Self { store, workspace, db, key, left } = self;
        let finish = |txn: &mut Txn<'_>| {
            let entry = txn.open_row(db, key)?;
            resume(txn, entry, &left[16..], read_u64(&left)..read_u64(&left[8..]))
        };
        // The stream got the whole removal with its first step, so nothing is propagated.
        if let Err(stop) = store.run_in(workspace, &mut Session::applying(), finish) {
            tracing::error!("cannot finish an interrupted removal: {stop:?}");
        }
    }
}

fn begin(locked: &mut Locked<'_>, intent: Intent) -> Workspace {
    locked.state.begin_long_command();
    Workspace::new(&locked.state, intent)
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

impl View<'_> {
    /// Keeps others from writing the matching keys of the selected database, for [`View::peek`].
    /// Call it before opening any key. Under the execution lock it does nothing.
    pub fn lock_matching(&mut self, pattern: KeyPattern<'_>) -> Result<()> {
        let keyspace = self.keyspace(self.db());
        let Access::Detached(workspace) = &mut self.access else { return Ok(()) };
        assert!(workspace.locked_keys.is_empty(), "a pattern is locked before any key");
        if workspace.patterns.iter().any(|own| own.is(keyspace, pattern)) {
            return Ok(());
        }
        let matcher = Matcher::new(keyspace, pattern);
        let outcome = self.store.lock().state.key_locks_mut().try_lock_matching(&matcher);
        let outcome = outcome.map(|()| workspace.patterns.push(matcher));
        outcome.map_err(|key| self.session.wait_for(Obstacle::KeyLock(key)))
    }
}

impl Txn<'_> {
    /// Marks a point at which a removal from `key` has only `ranks` of `tree` left to do.
    ///
    /// A detached transaction that has outgrown its workspace commits here, with a row of pending
    /// work from which recovery can finish the removal. The key stays hidden until the end. So
    /// nothing that the command does after the removal may stop it. Replicas are sent the whole
    /// command with its first step.
    pub(crate) fn removal_step(
        &mut self,
        key: &RowKey,
        tree: &[u8],
        ranks: Range<u64>,
    ) -> Result<()> {
        if !matches!(&self.access, Access::Detached(it) if it.is_full()) || ranks.is_empty() {
            return Ok(());
        }
        self.replication().send_draft();
        let View { store, access: Access::Detached(workspace), session, .. } = &mut self.0 else {
            return Ok(());
        };
        if workspace.removal.is_none() {
            drop(store.removal_gate.lock());
        }
        let work = PendingWork::Removal.prefix().join(&[key]);
        let left = Value::from_parts(&[&ranks.start.to_be_bytes(), &ranks.end.to_be_bytes(), tree]);
        workspace.put(store, &work, left)?;
        workspace.prepare(store)?;
        let mut locked = store.lock();
        locked.wait_out_write_stall();
        if !may_commit(&locked, workspace, session) {
            return Err(session.start_again());
        }
        locked.state.key_locks_mut().hide(key);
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
