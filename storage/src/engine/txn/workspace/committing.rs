//! Ends a detached transaction, or one step of it.

use super::databases::Databases;
use super::{Base, Workspace};
use crate::base::error::Failure;
use crate::base::row::{Id, PendingWork, Value};
use crate::cold::mark_dead;
use crate::engine::state::{Expired, State};
use crate::engine::store::Store;
use crate::hot::OnDisk;
use crate::replication::Role;

impl Workspace {
    /// The collections in the cold tier that are garbage unless the transaction commits.
    fn constructions(&self) -> impl Iterator<Item = Id> {
        self.writes.constructions().chain(self.outgoing.spill_id())
    }

    /// Makes what has spilled durable, as it must be before the journal refers to it.
    pub fn prepare(&mut self, store: &Store) -> Result<(), Failure> {
        self.spill_excess(store)?;
        self.prepare_step(store)
    }

    /// Like [`Workspace::prepare`], but it begins no spill of rows, since a step cannot have one.
    pub fn prepare_step(&mut self, store: &Store) -> Result<(), Failure> {
        if let Some(failure) = self.draft_failure.take() {
            return Err(failure);
        }
        self.spill_outgoing(store)?;
        self.writes.finish_spilling(store)?;
        // A step of a bulk removal stays below this size, so it is never refused for lack of space.
        if self.writes.shared_bytes() > 2 * self.budget {
            store.check_journal_space(self.writes.shared_bytes() as u64)?;
        }
        if self.constructions().next().is_some() {
            store.cold.flush()?;
        }
        // Once committed, a spill has to be applied whether or not the volume has room.
        store.check_journal_space(self.writes.spilled_bytes())
    }

    /// Commits what was prepared, as one transaction. The rows of a spill are yet to be applied.
    pub fn commit(&mut self, state: &mut State) {
        assert!(matches!(self.base, Base::Live(_)), "only live data is changed by a commit");
        self.writes.commit(state);
        let Databases { replaced, counts } = std::mem::take(&mut self.databases);
        for database in replaced {
            state.set_database(database);
        }
        for (db, keys, expiring_keys) in counts {
            state.count(db, keys, expiring_keys);
        }
        self.slot_use.commit(state);
        let Expired { keys, fields, evicted_keys } = std::mem::take(&mut self.expired);
        let expired = state.expired_mut();
        expired.keys += keys;
        expired.fields += fields;
        expired.evicted_keys += evicted_keys;
        if let Some(id) = self.outgoing.spill_id() {
            // The sweeper meets this only after a checkpoint, which first writes the backlog.
            state.put(&PendingWork::Construction.row(id), Value::ABSENT, OnDisk::Unknown);
            state.put(&PendingWork::DeadCollection.row(id), Value::MARK, OnDisk::No);
        }
        let outgoing = std::mem::take(&mut self.outgoing);
        let is_unwanted = self.is_unrepeatable && state.log_writer().role == Role::Standalone;
        if !outgoing.is_empty() && !is_unwanted {
            *state.outgoing_mut() = outgoing;
        }
        state.commit();
    }

    /// Whether rows or changes have spilled, and so take further holds of the lock after the commit.
    pub fn commits_in_steps(&self) -> bool {
        self.writes.spill().is_some() || !self.earlier_changes.is_empty()
    }

    /// Whether the replication term has changed since the transaction began, so that it must run
    /// again. This is never so once a step of a bulk removal has committed: the stream then has the
    /// whole command, and the remaining steps must follow.
    pub fn is_outdated(&self, state: &State) -> bool {
        let fits_any_stream = self.is_unrepeatable && state.log_writer().role != Role::Replica;
        self.term != state.log_writer().term && !fits_any_stream && self.has_first_writes()
    }

    /// Whether there are writes to commit, and no earlier step has committed.
    pub fn has_first_writes(&self) -> bool {
        let has_writes = self.writes.has_shared_rows()
            || !self.outgoing.is_empty()
            || !self.databases.replaced.is_empty();
        has_writes && self.removal.is_none()
    }

    /// Hands whatever has spilled to the sweeper.
    pub fn abandon(&self, store: &Store) {
        if let Err(failure) = mark_dead(&store.cold, self.constructions()) {
            tracing::warn!("an abandoned result stays on disk until the next start: {failure}");
        }
    }
}
