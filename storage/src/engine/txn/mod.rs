//! Transactions: the only way to read or write rows.
//!
//! Three types say what a piece of code may do. Each dereferences to the one before it.
//!
//! | Type | May |
//! |---|---|
//! | [`View`] | Read |
//! | [`Txn`] | Also write keys, on or off the execution lock |
//! | [`LockedTxn`] | Also do what needs the lock: dry runs, changing options, reading statistics |
//!
//! The same code then runs in four ways:
//!
//! - *Shared*, under the execution lock beside other readers. All that is more than a read of hot
//!   rows stops it, and it runs again inline.
//! - *Inline*, under the execution lock. A cold row or too much work stops it, it is rolled back,
//!   and the driver runs it again. So a handler is straight-line code that passes errors up.
//! - *Detached*, off the lock. A writer locks its keys, and its writes are private until it commits.
//!   A reader has a read view instead.
//! - *Alone*, under the lock, reading cold rows in place. This is for the few long transactions that
//!   also change the server.

mod admission;
pub mod batches;
mod change_spool;
pub mod detached;
pub mod events;
pub mod inspection;
mod lending;
pub mod locked;
pub mod page_load;
pub mod propagation;
mod reader;
pub mod scan;
mod shipment;
mod slot_use;
pub mod snapshot;
pub mod spill;
mod spill_batch;
pub mod staging;
#[cfg(test)]
mod tests;
pub mod view;
mod workspace;
mod writes;

use std::ops::{Deref, DerefMut, Range};

use ref_cast::{RefCastCustom, ref_cast_custom};
use thermocline_proto::schema::Database;

use self::view::{Access, Hold, Scratch};
use crate::base::disk::Space;
use crate::base::error::{Result, Stop};
use crate::base::row::{Id, RowKey, Value};
use crate::base::units::{KB, MB, Millis};
use crate::engine::driver::TaskError;
use crate::engine::session::{Intent, Obstacle, Session};
use crate::engine::state::{Expired, State};
use crate::engine::store::Store;
use crate::engine::txn::events::Events;
use crate::engine::txn::locked::LockedTxn;
use crate::engine::txn::propagation::Propagation;
use crate::engine::txn::view::{Reads, View};
use crate::hot::OnDisk;

/// The bytes of effects that an inline command may produce.
const INLINE_EFFECTS_MAX: usize = MB;

/// What code that follows a successful write may rely on.
const HAS_WRITTEN: &str = "a transaction that shares the lock stops at its first write";

/// A transaction that may write.
#[derive(RefCastCustom)]
#[repr(transparent)]
pub struct Txn<'a>(View<'a>);

impl<'a> Deref for Txn<'a> {
    type Target = View<'a>;

    #[inline]
    fn deref(&self) -> &View<'a> {
        &self.0
    }
}

impl<'a> DerefMut for Txn<'a> {
    #[inline]
    fn deref_mut(&mut self) -> &mut View<'a> {
        &mut self.0
    }
}

impl<'a> Reads<'a> for Txn<'a> {
    #[inline]
    fn view(&mut self) -> &mut View<'a> {
        self
    }
}

impl<'a> Txn<'a> {
    #[inline]
    pub(in crate::engine) fn sharing(
        store: &'a Store,
        state: &'a State,
        scratch: &'a mut Scratch,
        session: &'a mut Session,
        now: Millis,
    ) -> Self {
        let work_max = state.options().inline_work;
        Self(View::new(store, Access::Shared(state, scratch), session, now, work_max))
    }

    /// Lets the engine delete what a reader has found expired. No other code can write through a
    /// view.
    #[ref_cast_custom]
    pub(in crate::engine) fn for_expiry(view: &mut <Self as Deref>::Target) -> &mut Self;

    /// This transaction, if it has an exclusive hold of the execution lock.
    #[inline]
    pub fn locked(&mut self) -> Option<&mut LockedTxn<'a>> {
        matches!(self.access, Access::Locked(_)).then(|| LockedTxn::of(self))
    }

    /// Runs `body` as one of several commands, and undoes its changes if it fails. An error that asks
    /// for a retry must be passed up.
    #[inline]
    pub fn nested<T, E: TaskError>(
        &mut self,
        body: impl FnOnce(&mut Self) -> Result<T, E>,
    ) -> Result<T, E> {
        let counted = |txn: &mut Self| {
            txn.depth += 1;
            let outcome = body(txn);
            txn.depth -= 1;
            outcome
        };
        let workspace = match &mut self.access {
            Access::Locked(_) => return LockedTxn::of(self).with_savepoint(|txn| counted(txn)),
            Access::Shared(..) => return counted(self),
            Access::Detached(workspace) => workspace,
        };
        let savepoint = workspace.begin_nested();
        let outcome = counted(self);
        if let View { store, access: Access::Detached(workspace), .. } = &mut self.0 {
            match &outcome {
                Ok(_) => workspace.keep_nested(store).map_err(Stop::from)?,
                // The whole workspace is about to be abandoned.
                Err(error) if error.retry().is_some() => {}
                Err(_) => workspace.roll_back(store, savepoint).map_err(Stop::from)?,
            }
        }
        outcome
    }

    /// What the transaction tells watchers of keys.
    #[inline]
    pub fn events(&mut self) -> Events<'_, 'a> {
        Events::of(self)
    }

    /// What the transaction tells replicas.
    #[inline]
    pub fn replication(&mut self) -> Propagation<'_, 'a> {
        Propagation::of(self)
    }

    /// Stops during a write stall, for a command that only finds out as it runs that it writes.
    ///
    /// A transaction waits only the first time. A stall that its own writes have caused would end with
    /// its rollback, and come back with every retry.
    pub fn admit_writer(&mut self) -> Result<()> {
        let View { access, session, .. } = &mut self.0;
        match access {
            Access::Locked(hold) => {
                if !(hold.is_admitted || hold.never_waits) || hold.state.is_out_of_space() {
                    hold.state.admit_writer(session)?;
                }
                hold.is_admitted = true;
                Ok(())
            }
            Access::Shared(..) => Err(session.start_again()),
            Access::Detached(_) => Ok(()),
        }
    }

    /// Stops while the evictor is freeing space, for a command that may make the data larger.
    #[inline]
    pub fn await_eviction(&mut self) -> Result<()> {
        let never_waits = || match &self.access {
            Access::Locked(hold) => hold.never_waits,
            Access::Shared(..) => false,
            // Starting again for each spent ration, it might never end. Its spills wait instead.
            Access::Detached(workspace) => workspace.has_first_writes(),
        };
        if self.store.space() == Space::Evicting && !never_waits() {
            return Err(self.session.wait_for(Obstacle::Eviction));
        }
        Ok(())
    }

    /// Whether this is a long command whose writes to existing rows have outgrown its workspace.
    pub(crate) fn is_workspace_full(&self) -> bool {
        matches!(&self.access, Access::Detached(workspace) if workspace.writes.shared_exceed(1))
    }

    pub(crate) fn expired(&mut self) -> &mut Expired {
        match &mut self.access {
            Access::Locked(hold) => hold.state.expired_mut(),
            Access::Shared(..) => unreachable!("{HAS_WRITTEN}"),
            Access::Detached(workspace) => &mut workspace.expired,
        }
    }

    /// Adds to the counts of keys in `key`'s database and slot.
    pub(in crate::engine) fn count(
        &mut self,
        db: u32,
        key: &RowKey,
        keys: i64,
        expiring_keys: i64,
    ) {
        match &mut self.access {
            Access::Locked(hold) => {
                hold.state.count(db, keys, expiring_keys);
                hold.state.count_in_slot(db, key.slot(), keys, expiring_keys);
            }
            Access::Shared(..) => unreachable!("{HAS_WRITTEN}"),
            Access::Detached(workspace) => workspace.count(db, key, keys, expiring_keys),
        }
    }

    /// Notes that a key which the expiry index did not list has entered it.
    pub(in crate::engine) fn note_new_deadline(&mut self) {
        self.session.new_deadlines += 1;
    }

    /// Changes what a database stands for. The transaction must hold every key.
    pub(in crate::engine) fn set_database(&mut self, database: Database) {
        match &mut self.access {
            Access::Locked(hold) => hold.state.set_database(database),
            Access::Shared(..) => unreachable!("{HAS_WRITTEN}"),
            Access::Detached(workspace) => workspace.set_database(database),
        }
    }

    pub(crate) fn allocate_id(&mut self) -> Id {
        let View { store, access, .. } = &mut self.0;
        match access {
            Access::Locked(hold) => hold.state.allocate_ids(1),
            // The first write under this id will stop the transaction.
            Access::Shared(state, _) => state.catalog().next_id,
            Access::Detached(workspace) => workspace.allocate_id(store),
        }
    }

    /// Writes a row without reading it. `on_disk` is what the caller knows of the old one.
    #[inline]
    pub(crate) fn put(&mut self, row: &RowKey, value: Value, on_disk: OnDisk) -> Result<()> {
        self.spend_on_write(row.len() + value.len())?;
        let View { store, access, .. } = &mut self.0;
        match access {
            Access::Locked(hold) => {
                if hold.is_new(row) {
                    hold.state.put_new(row, value, None);
                } else {
                    hold.state.put(row, value, on_disk);
                }
                Ok(())
            }
            Access::Shared(..) => self.stop_sharing(),
            Access::Detached(workspace) if workspace.intent == Intent::Read => {
                self.expect_to_write()
            }
            Access::Detached(workspace) => Ok(workspace.put(store, row, value)?),
        }
    }

    /// Gives the new collection `to` a copy of the row `source`, which has `value`.
    pub(crate) fn duplicate(&mut self, source: &RowKey, value: Value, to: Id) -> Result<()> {
        let row = source.moved_to(to);
        match &mut self.access {
            // Space on the disk is judged by what is journaled, so only a routine amount may go without.
            Access::Locked(hold)
                if hold.is_new(&row)
                    && hold.duplicated + value.len() <= INLINE_EFFECTS_MAX
                    && !hold.state.budget().is_disk_tight =>
            {
                let len = value.len();
                hold.duplicated += len;
                hold.state.put_new(&row, value, Some(source));
                self.spend(1 + (len / KB) as u64)
            }
            _ => self.put(&row, value, OnDisk::No),
        }
    }

    pub(crate) fn delete(&mut self, row: &RowKey) -> Result<()> {
        self.put(row, Value::ABSENT, OnDisk::Unknown)
    }

    /// Replaces part of a row, and returns the new value. The journal gets only that part.
    #[inline]
    pub(crate) fn splice(
        &mut self,
        row: &RowKey,
        range: Range<usize>,
        inserted: &[u8],
    ) -> Result<Value> {
        self.spend_on_write(inserted.len())?;
        let spliced = match &mut self.access {
            Access::Locked(hold) => hold.state.splice(row, range.clone(), inserted).cloned(),
            Access::Shared(..) => None,
            Access::Detached(workspace) => workspace.writes.splice(row, range.clone(), inserted),
        };
        if let Some(value) = spliced {
            return Ok(value);
        }
        let mut value = self.get(row)?.unwrap_or_default();
        value.splice(range, inserted);
        self.put(row, value.clone(), OnDisk::Unknown)?;
        Ok(value)
    }

    #[inline]
    fn spend_on_write(&mut self, len: usize) -> Result<()> {
        self.expect_to_journal(len)?;
        self.spend(1)
    }

    /// Stops with [`Stop::Detach`] now, rather than midway, if `len` more bytes of effects would be
    /// too many for an inline command.
    #[inline]
    pub(crate) fn expect_to_journal(&self, len: usize) -> Result<()> {
        match &self.access {
            Access::Locked(Hold { state, start, duplicated, is_alone: false, .. })
                if state.logged_since(*start) + duplicated + len > INLINE_EFFECTS_MAX =>
            {
                Err(Stop::Detach)
            }
            _ => Ok(()),
        }
    }
}
