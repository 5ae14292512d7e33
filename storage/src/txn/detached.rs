//! Long commands: how they start, commit and, for bulk removals, commit in steps.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::MutexGuard;

use super::notes::Notes;
use super::workspace::Workspace;
use super::{Access, Txn};
use crate::error::{Failure, Result, Stop};
use crate::feed::{Role, Turn};
use crate::hot::OnDisk;
use crate::lock::{Locked, clock};
use crate::pattern::{KeyPattern, Matcher};
use crate::row::{Chore, Millis, RowKey, Value, read_u64};
use crate::session::{Intent, Lookups, Obstacle, Session};
use crate::store::Store;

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
        if !locked.state.claims.admits_long_command() && !session.is_evictor {
            session.obstacle = Some(Obstacle::LongCommands);
            return Err(Stop::Wait.into());
        }
        if intent == Intent::Write && locked.state.is_backlogged() {
            return Err(locked.state.stop_writer(session).into());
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
        (session.lookups, session.loads) = (Lookups::default(), session.loads.max(1));
        let mut txn = Txn::detached(self, &mut workspace, session, clock());
        let mut result = body(&mut txn).and_then(|value| {
            workspace.prepare(self).map_err(Stop::from)?;
            Ok(value)
        });
        if result.is_err() {
            workspace.abandon(self);
        }

        let mut locked = self.lock();
        // No key may go after the owner has been told that the cap or the policy has changed.
        let is_overruled =
            session.is_evictor && !Arc::ptr_eq(&workspace.options, &locked.state.options);
        if result.is_ok() && (is_overruled || workspace.is_outdated(&locked.state)) {
            (result, session.obstacle) = (Err(Stop::Wait.into()), None);
            MutexGuard::unlocked(&mut locked.state, || workspace.abandon(self));
        }
        let state = &mut *locked.state;
        let start = state.position();
        // After a failure too: the steps so far are sound, and repeating the rest would fail again.
        if let Some(chore) = workspace.removal.take() {
            state.put(&chore, Value::ABSENT, OnDisk::Unknown);
            if result.is_err() {
                // The stream says that the removal is whole.
                state.outgoing.turn(Turn::End);
            }
            state.commit();
        }
        if result.is_ok() {
            workspace.commit(state);
            std::mem::swap(&mut state.changes, &mut workspace.changes);
        }
        if state.position() > start {
            session.observed = state.position();
        }
        state.claims.patterns.release(&workspace.patterns);
        state.claims.end_long_command(workspace.claims.drain());
        locked.wake_blocked();
        result.map(|value| (value, locked))
    }

    /// Hides the keys whose bulk removals a crash interrupted, and returns the work of finishing.
    pub(crate) fn interrupted_removals(&self) -> Result<Vec<impl FnOnce(&Self) + use<>>, Failure> {
        let prefix = Chore::Removal.prefix();
        let resume = |(chore, left): (RowKey, Value)| {
            let key = RowKey::from_parts(&[&chore[prefix.len()..]]);
            let mut locked = self.lock();
            let mut workspace = begin(&mut locked, Intent::Write);
            locked.state.claims.try_claim(&key, Intent::Write);
            locked.state.claims.hide(&key);
            workspace.claims.insert(key.clone());
            workspace.removal = Some(chore);
            let db = locked.state.catalog.number_of(key.owner()).unwrap_or_default();
            let ranks = read_u64(&left)..read_u64(&left[8..]);
            move |store: &Self| {
                let finish = |txn: &mut Txn<'_>| {
                    let entry = txn.open_row(db, key)?;
                    crate::types::remove_range(txn, entry, &left[16..], ranks)
                };
                // The stream got the whole removal with its first step.
                let mut session = Session { is_applying: true, ..Session::default() };
                if let Err(stop) = store.run_in(workspace, &mut session, finish) {
                    tracing::error!("cannot finish an interrupted removal: {stop:?}");
                }
            }
        };
        Ok(self.cold.rows(&prefix, &prefix, usize::MAX)?.into_iter().map(resume).collect())
    }
}

fn begin(locked: &mut Locked<'_>, intent: Intent) -> Workspace {
    locked.state.claims.begin_long_command();
    locked.state.counters.long_commands += 1;
    Workspace::new(&locked.state, intent)
}

impl<'a> Txn<'a> {
    pub(super) fn detached(
        store: &'a Store,
        workspace: &'a mut Workspace,
        session: &'a mut Session,
        now: Millis,
    ) -> Self {
        let (access, rng) = (Access::Detached(workspace), fastrand::Rng::with_seed(session.seed));
        let (work_max, notes) = (usize::MAX, Notes::default());
        Self { store, access, session, now, rng, work_done: 0, work_max, notes }
    }

    /// For a long command that acts outside the store, and so must not run again because a stream
    /// has begun or ended meanwhile. It propagates just in case. This must come before any write.
    pub fn make_unrepeatable(&mut self) {
        if let Access::Detached(workspace) = &mut self.access
            && workspace.role != Role::Following
        {
            (workspace.role, workspace.is_unrepeatable) = (Role::Leading, true);
        }
    }

    /// Keeps the matching keys of the selected database still, for [`Txn::peek`]. It must come before
    /// any key is opened. Under the lock there is nothing to do.
    pub fn claim_matching(&mut self, pattern: KeyPattern<'_>) -> Result<()> {
        let keyspace = self.keyspace(self.db());
        let Access::Detached(workspace) = &mut self.access else { return Ok(()) };
        debug_assert!(workspace.claims.is_empty());
        if workspace.patterns.iter().any(|own| own.is(keyspace, pattern)) {
            return Ok(());
        }
        let matcher = Matcher::new(keyspace, pattern);
        let outcome = self.store.lock().state.claims.try_claim_matching(&matcher);
        let outcome = outcome.map(|()| workspace.patterns.push(matcher));
        outcome.map_err(|key| self.wait_for(Obstacle::Claim(key)))
    }

    /// Marks a point at which a removal from `key` has only `ranks` of `tree` left to do.
    ///
    /// A detached transaction that has outgrown its workspace commits here, along with a chore from
    /// which recovery would finish, and the key stays hidden until the end. So the removal must be
    /// the last thing that its command does which could stop. Replicas are told of the whole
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
        self.send_draft();
        let Access::Detached(workspace) = &mut self.access else { return Ok(()) };
        if workspace.removal.is_none() {
            drop(self.store.removal_gate.lock());
        }
        let chore = Chore::Removal.prefix().join(&[key]);
        let left = Value::from_parts(&[&ranks.start.to_be_bytes(), &ranks.end.to_be_bytes(), tree]);
        workspace.put(self.store, &chore, left)?;
        workspace.prepare(self.store)?;
        let mut locked = self.store.lock();
        locked.wait_for_room();
        if workspace.is_outdated(&locked.state) {
            self.session.obstacle = None;
            return Err(Stop::Wait);
        }
        locked.state.claims.hide(key);
        workspace.commit(&mut locked.state);
        workspace.removal = Some(chore);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::TestStore;
    use crate::types::Text;

    /// Room may have run out while the command waited for its slot.
    #[test]
    fn a_long_writer_waits_for_room_and_a_long_reader_does_not() {
        let store = TestStore::with(|options| options.dirty_size = Some(1000));
        let _no_cuts = store.cut_turn.lock();
        store.write(|txn| txn.open(b"k").and_then(|it| Text::set(txn, it, &[1; 2000], None)));
        let run =
            |intent| store.run_detached(&mut Session::default(), intent, |_| Ok(())).map(drop);
        assert!(matches!(run(Intent::Write), Err(Stop::Wait)));
        assert!(run(Intent::Read).is_ok());
    }

    #[test]
    fn an_eviction_does_not_commit_after_a_change_of_the_options() {
        let store = TestStore::with(|_| {});
        store.write(|txn| txn.open(b"k").and_then(|it| Text::set(txn, it, b"v", None)));
        let mut evictor = Session { is_evictor: true, ..Session::default() };
        let outcome = store.run_detached(&mut evictor, Intent::Write, |txn| {
            txn.open(b"k")?.delete(txn)?;
            store.write(|txn| {
                txn.set_options(crate::Options::default());
                Ok(())
            });
            Ok(())
        });
        assert!(matches!(outcome.map(drop), Err(Stop::Wait)));
        assert!(store.write(|txn| Ok(txn.open(b"k")?.exists())));
    }
}
