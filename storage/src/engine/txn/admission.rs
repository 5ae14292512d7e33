//! How a transaction gains the right to use a key, in each of its modes.
//!
//! Under the execution lock it only checks the [`KeyLocks`]. A detached one starts as a mere reader
//! if it may be one. It then takes no locks, and starts again with them if it turns out to write.

use super::view::{Access, View};
use super::workspace::{Base, Workspace};
use crate::base::error::{Result, Stop};
use crate::base::row::RowKey;
use crate::engine::key_locks::{Conflict, KeyLocks};
use crate::engine::pattern::{EVERY_KEYSPACE, KeyPattern, Matcher};
use crate::engine::session::{Intent, Obstacle, QueuePosition, Session, Ticket};
use crate::engine::store::Store;
use crate::hot::CommandId;

/// Takes a lock by `try_lock`, waiting for younger long commands that have it.
fn acquire(
    store: &Store,
    session: &mut Session,
    workspace: &Workspace,
    try_lock: impl Fn(&mut KeyLocks, Ticket) -> Result<(), Conflict>,
) -> Result<()> {
    let Base::Live(ticket) = workspace.base else { return Ok(()) };
    let mut state = store.state();
    loop {
        // Only the evictor can be running while another command flushes or swaps databases.
        if session.is_evictor && state.catalog().rebound_at != workspace.rebound_at {
            return Err(session.start_again());
        }
        let Err(conflict) = try_lock(state.key_locks_mut(), ticket) else { return Ok(()) };
        if session.is_evictor {
            return Err(session.wait_for(conflict.obstacle));
        }
        if let Obstacle::KeyLock(key) | Obstacle::Claim(key) = &conflict.obstacle {
            state.key_locks_mut().claim(session, key);
        }
        if !conflict.may_keep_locks {
            return Err(session.wait_for(conflict.obstacle));
        }
        store.unblocked.wait(&mut state);
    }
}

#[cold]
fn wait_under_lock(
    locks: &mut KeyLocks,
    session: &mut Session,
    key: &RowKey,
    intent: Intent,
) -> Stop {
    // A dry run waits for nothing, and a blocked client has a reservation instead.
    if session.command != CommandId::NONE && session.queue_position == QueuePosition::MAX {
        locks.claim(session, key);
    }
    session.wait_for(match intent {
        Intent::Read => Obstacle::HiddenKey(key.clone()),
        Intent::Write => Obstacle::KeyLock(key.clone()),
    })
}

impl View<'_> {
    /// Stops unless the slot of `key` is open to clients. A long writer must find it so again when it
    /// commits.
    #[inline]
    pub(in crate::engine) fn admit_slot(&mut self, db: u32, key: &RowKey) -> Result<()> {
        let Some(slots) = self.slot_map(db).filter(|_| !self.is_applying()) else { return Ok(()) };
        if !slots.is_open(key.slot()) {
            return Err(self.stop_for_slot(slots.held.contains(key.slot())));
        }
        if let Access::Detached(workspace) = &mut self.access {
            workspace.slot_use.note_opened(key.slot());
        }
        Ok(())
    }

    /// Like [`View::admit_slot`], for a flush. The slots that are being handed over must not change.
    pub(in crate::engine) fn admit_all_slots(&mut self, db: u32) -> Result<()> {
        let Some(slots) = self.slot_map(db).filter(|_| !self.is_applying()) else { return Ok(()) };
        if !slots.held.is_empty() {
            return Err(self.stop_for_slot(true));
        }
        if let Access::Detached(workspace) = &mut self.access {
            workspace.slot_use.has_flushed = true;
        }
        Ok(())
    }

    #[cold]
    fn stop_for_slot(&mut self, is_held: bool) -> Stop {
        if is_held {
            return self.session.wait_for(Obstacle::HeldSlots);
        }
        // The slot may have gone since a long command was admitted. Its next try is admitted anew.
        if self.is_detached() && !std::mem::replace(&mut self.session.has_lost_slot, true) {
            return self.session.start_again();
        }
        Stop::ForeignSlot
    }

    /// Stops if another transaction is in the way of using `key`. A long writer locks it.
    #[inline]
    pub(crate) fn admit(&mut self, key: &RowKey, intent: Intent) -> Result<()> {
        let hold = match &mut self.access {
            Access::Locked(hold) => hold,
            Access::Shared(state, _)
                if intent == Intent::Read && state.key_locks().ignores(key) =>
            {
                return Ok(());
            }
            Access::Shared(..) => return self.stop_sharing(),
            Access::Detached(_) => return self.admit_detached(key, intent),
        };
        let locks = hold.state.key_locks_mut();
        if locks.is_reserved_before(key, self.session.queue_position)
            || !locks.allows(key, intent, self.session.ticket)
        {
            return Err(wait_under_lock(locks, self.session, key, intent));
        }
        locks.note_use(key, intent);
        Ok(())
    }

    fn admit_detached(&mut self, key: &RowKey, intent: Intent) -> Result<()> {
        if intent == Intent::Write {
            self.expect_to_write()?;
        }
        let Access::Detached(workspace) = &self.access else { return Ok(()) };
        if let Base::View(reader) = &workspace.base {
            return reader.admit(self.store, self.session, key);
        }
        // The key was locked when it was opened.
        if intent == Intent::Write {
            return Ok(());
        }
        // A lock that is not exact may have to be taken again, which can fail.
        let budget = Some(workspace.budget).filter(|_| !workspace.is_unrepeatable);
        let position = self.session.queue_position;
        acquire(self.store, self.session, workspace, |locks, ticket| {
            if locks.is_reserved_before(key, position) {
                let obstacle = Obstacle::HiddenKey(key.clone());
                return Err(Conflict { obstacle, may_keep_locks: false });
            }
            locks.try_lock(ticket, key, budget)
        })
    }

    /// Whether the transaction takes key locks, or another's could stop it.
    #[inline]
    pub fn may_meet_locks(&self) -> bool {
        self.held_state().is_none_or(|state| !state.key_locks().is_empty())
    }

    /// Orders the transaction with the writers of a key, as if it had opened the key.
    pub fn depend_on(&mut self, db: u32, name: &[u8]) -> Result<()> {
        let key = self.key_row(db, name);
        self.admit(&key, Intent::Read)
    }

    /// Says that the transaction writes, which spares it a try as a long reader.
    #[inline]
    pub fn expect_to_write(&mut self) -> Result<()> {
        self.session.locking = Some(Intent::Write);
        self.stop_sharing()?;
        match &self.access {
            Access::Detached(workspace) if workspace.intent == Intent::Read => {
                Err(self.session.detach_again())
            }
            _ => Ok(()),
        }
    }

    /// Says that what the transaction reads must still hold when it commits. So if it is detached, it
    /// needs locks rather than a read view.
    pub fn expect_to_lock(&mut self) -> Result<()> {
        if let Access::Detached(Workspace { base: Base::View(_), .. }) = self.access {
            self.session.locking.get_or_insert(Intent::Read);
            return Err(self.session.detach_again());
        }
        Ok(())
    }

    /// Stops the transaction so that it runs again at once.
    pub fn start_again(&mut self) -> Stop {
        self.session.start_again()
    }

    /// Keeps others from writing the matching keys of the selected database, present or not. This is
    /// for [`View::peek`], and for listing or counting keys. Only a long writer takes a lock.
    pub fn lock_matching(&mut self, pattern: KeyPattern<'_>) -> Result<()> {
        self.lock_pattern(|view| {
            let has_slots = view.slot_map(view.db()).is_some();
            Matcher::new(if has_slots { EVERY_KEYSPACE } else { view.keyspace(view.db()) }, pattern)
        })
    }

    pub(in crate::engine) fn lock_pattern(
        &mut self,
        matcher: impl FnOnce(&mut Self) -> Matcher,
    ) -> Result<()> {
        if !self.may_meet_locks() {
            return Ok(());
        }
        let matcher = matcher(self);
        match &mut self.access {
            Access::Locked(hold) => {
                let locks = hold.state.key_locks_mut();
                let targets = locks.overdue_targets().filter(|key| matcher.matches(key));
                for target in Vec::from_iter(targets.cloned()) {
                    locks.note_use(&target, Intent::Read);
                }
                Ok(())
            }
            Access::Shared(..) => self.stop_sharing(),
            Access::Detached(Workspace { base: Base::View(reader), .. }) => {
                reader.admit_matching(self.store, self.session, |key| matcher.matches(key))
            }
            Access::Detached(workspace) => {
                acquire(self.store, self.session, workspace, |locks, ticket| {
                    locks.try_lock_matching(ticket, &matcher)
                })
            }
        }
    }

    /// Stops until no other transaction is using any key, for changing whole databases.
    pub(in crate::engine) fn lock_all(&mut self) -> Result<()> {
        self.expect_to_write()?;
        match &mut self.access {
            Access::Detached(workspace) => {
                acquire(self.store, self.session, workspace, KeyLocks::try_lock_all)
            }
            Access::Shared(..) => self.stop_sharing(),
            Access::Locked(hold) => {
                wait_for_long_commands(hold.state.key_locks_mut(), self.session)
            }
        }
    }
}

/// Stops a transaction under the execution lock while any key is locked or reserved.
pub(super) fn wait_for_long_commands(locks: &mut KeyLocks, session: &mut Session) -> Result<()> {
    if locks.has_reservations() {
        return Err(session.wait_for(Obstacle::Reservations));
    }
    if !locks.drain() {
        return Err(session.wait_for(Obstacle::LongCommands));
    }
    Ok(())
}
