//! What a transaction can do only in an exclusive hold of the execution lock.

use std::ops::{Deref, DerefMut};

use ref_cast::{RefCastCustom, ref_cast_custom};

use super::admission::wait_for_long_commands;
use super::view::{Access, Hold};
use crate::base::disk::Space;
use crate::base::error::Result;
use crate::base::options::Options;
use crate::base::units::{Millis, Position};
use crate::engine::session::{Intent, Obstacle, Session};
use crate::engine::state::State;
use crate::engine::store::{Stats, Store};
use crate::engine::txn::Txn;
use crate::engine::txn::view::View;
use crate::hot::CommandId;
use crate::replication::History;

/// A transaction under the execution lock.
#[derive(RefCastCustom)]
#[repr(transparent)]
pub struct LockedTxn<'a>(Txn<'a>);

impl<'a> Deref for LockedTxn<'a> {
    type Target = Txn<'a>;

    #[inline]
    fn deref(&self) -> &Txn<'a> {
        &self.0
    }
}

impl<'a> DerefMut for LockedTxn<'a> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Txn<'a> {
        &mut self.0
    }
}

impl Txn<'_> {
    /// Runs `body` under the execution lock, for what needs the lock but no key. A detached
    /// transaction takes the lock just for `body`, which must not write, and sees its writes only in
    /// the counts of keys. One that may be sharing the lock must call [`View::stop_sharing`] first.
    #[inline]
    pub fn under_lock<T>(&mut self, body: impl FnOnce(&mut LockedTxn<'_>) -> T) -> T {
        if let Some(txn) = self.locked() {
            return body(txn);
        }
        assert!(!self.is_shared(), "a reader would wait for its own share of the lock");
        let View { store, access, session, now, .. } = &mut self.0;
        let mut locked = store.lock();
        locked.state.changes_mut().clear();
        let start = locked.state.savepoint();
        let mut txn = LockedTxn::begin(store, &mut locked.state, session, *now, Intent::Read);
        txn.run_alone();
        if let Access::Detached(workspace) = access {
            txn.hold().outer = Some(workspace);
        }
        let output = body(&mut txn);
        assert!(locked.state.logged_since(start) == 0, "a detached transaction writes elsewhere");
        output
    }
}

impl<'a> LockedTxn<'a> {
    /// With [`Intent::Write`], the caller has checked for a write stall.
    #[inline]
    pub(in crate::engine) fn begin(
        store: &'a Store,
        state: &'a mut State,
        session: &'a mut Session,
        now: Millis,
        intent: Intent,
    ) -> Self {
        let work_max = state.options().inline_work;
        let start = state.savepoint();
        let first_new_id = state.catalog().next_id;
        let access = Access::Locked(Hold {
            state,
            start,
            first_new_id,
            is_alone: false,
            never_waits: false,
            is_admitted: intent == Intent::Write,
            duplicated: 0,
            outer: None,
        });
        Self(Txn(View::new(store, access, session, now, work_max)))
    }

    /// Only [`Txn::locked`] may call this, after checking that the transaction holds the lock.
    #[ref_cast_custom]
    pub(super) fn of(txn: &mut <Self as Deref>::Target) -> &mut Self;

    #[inline]
    fn hold(&mut self) -> &mut Hold<'a> {
        match &mut self.access {
            Access::Locked(hold) => hold,
            _ => unreachable!("both constructors make sure of the lock"),
        }
    }

    pub(crate) fn state(&mut self) -> &mut State {
        self.hold().state
    }

    /// Keeps the lock from here to the end: no [`Stop::Miss`] or [`Stop::Detach`] follows.
    pub fn run_alone(&mut self) {
        self.hold().is_alone = true;
        self.work_max = usize::MAX;
    }

    /// Whether [`LockedTxn::rule_out_waits`] would have to wait now.
    pub fn may_have_to_wait(&mut self) -> bool {
        let is_evicting = self.store.space() == Space::Evicting;
        let Hold { state, never_waits, is_admitted, .. } = self.hold();
        let is_stalled = !*is_admitted && state.is_write_stalled() && !state.is_out_of_space();
        let has_obstacles = !state.key_locks().is_empty() || state.catalog().holds_slots();
        !*never_waits && (is_evicting || is_stalled || has_obstacles)
    }

    /// Waits for all that could stop the transaction later, so that no [`Stop::Wait`] follows. This
    /// is for work that a rollback cannot undo.
    pub fn rule_out_waits(&mut self) -> Result<()> {
        // Nobody can lock a key while this transaction holds the execution lock.
        let View { access: Access::Locked(hold), session, .. } = &mut self.0.0 else {
            unreachable!("both constructors make sure of the lock")
        };
        if hold.state.catalog().holds_slots() && !session.is_applying {
            return Err(session.wait_for(Obstacle::HeldSlots));
        }
        wait_for_long_commands(hold.state.key_locks_mut(), session)?;
        self.await_eviction()?;
        if !self.state().is_out_of_space() {
            self.admit_writer()?;
        }
        self.hold().never_waits = true;
        Ok(())
    }

    /// Runs `body`, and undoes its changes if it fails.
    pub fn with_savepoint<T, E>(
        &mut self,
        body: impl FnOnce(&mut Self) -> Result<T, E>,
    ) -> Result<T, E> {
        let savepoint = self.state().savepoint();
        let outcome = body(self);
        if outcome.is_err() {
            self.state().roll_back(savepoint);
        }
        outcome
    }

    /// Runs `body` and undoes it, only to learn which rows it misses. One load can then fetch the
    /// rows of many commands.
    pub fn dry_run(&mut self, body: impl FnOnce(&mut Self)) {
        let savepoint = self.state().savepoint();
        let hits = self.hits;
        let Session { db, observed, .. } = *self.session;
        let rng = self.rng.clone();
        let command = std::mem::replace(&mut self.session.command, CommandId::NONE);

        body(self);

        self.session.command = command;
        self.session.db = db;
        self.session.observed = observed;
        self.rng = rng;
        self.state().roll_back(savepoint);
        self.hits = hits;
    }

    /// Fails unless the volume can take what the transaction has written.
    pub fn check_journal_space(&mut self) -> Result<()> {
        let Hold { state, start, .. } = self.hold();
        let bytes = state.logged_since(*start) as u64;
        Ok(self.store.check_journal_space(bytes)?)
    }

    /// See [`Session::observed`].
    pub fn observed(&self) -> Position {
        self.session.observed
    }

    /// Where the replication stream stood at the last commit, if there is one.
    pub fn history(&mut self) -> Option<&History> {
        self.state().log_writer().history.as_ref()
    }

    pub fn stats(&mut self) -> Stats {
        self.store.stats(self.state())
    }

    /// Replaces the store's options. A rollback does not undo this.
    pub fn set_options(&mut self, options: Options) {
        self.store.set_options(self.state(), options);
    }

    /// Resets the statistics. A rollback does not undo this.
    pub fn reset_counters(&mut self) {
        self.state().reset_counters();
    }
}
