//! Lets writers go on with the sources of a long command that stores a result, as `ZUNIONSTORE` does.
//!
//! Once it has opened its keys, the command *lends* all but its target, and reads them through a
//! read view. A write to one of them *overtakes* it: the command then counts as having come before
//! that write, although it commits later. Nobody can tell, unless they look at the target in between.
//! Such a look *spoils* the command, which starts again and this time keeps its locks.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::Txn;
use super::reader::Reader;
use super::view::{Access, View};
use super::workspace::Base;
use crate::base::error::Stop;
use crate::engine::entry::Entry;
use crate::engine::session::Intent;
use crate::engine::store::Store;

/// The command's own side of a loan.
pub(super) struct Lent {
    pub reader: Reader,
    pub is_spoiled: Arc<AtomicBool>,
}

/// Whether the evictor has work to do. A lender's read view would make it pause.
fn is_eviction_due(store: &Store) -> bool {
    let disk = store.disk();
    disk.is_cache && disk.data > disk.eviction_start()
}

impl Txn<'_> {
    /// Says that the running command opens no more keys, and writes none but `target`.
    ///
    /// Replicas get an overtaken command after the writes that overtook it, so it would have another
    /// result there. If there are any, the caller must send them the result instead, either always or
    /// if [`Txn::take_back_sources`] says so.
    pub fn lend_sources(&mut self, target: &Entry) {
        let may_lend = !self.is_nested() && !self.is_applying() && !self.session.keeps_sources;
        let View { store, access: Access::Detached(workspace), session, .. } = &mut self.0 else {
            return;
        };
        // Opening a source may have removed what had expired in it.
        if let Base::Live(ticket) = workspace.base
            && may_lend
            && !workspace.has_first_writes()
            && !is_eviction_due(store)
        {
            let reader = Reader::open(store, session, Intent::Write);
            let mut locked = store.lock();
            let is_spoiled = locked.state.key_locks_mut().lend(ticket, target.row());
            locked.wake_blocked();
            workspace.lent = Some(Lent { reader, is_spoiled });
        }
    }

    /// Locks the lent keys again, unless the command has been overtaken. Tells whether it has them.
    pub fn take_back_sources(&mut self) -> bool {
        match &self.access {
            Access::Detached(workspace) if workspace.lent.is_some() => {
                let Base::Live(ticket) = workspace.base else { return true };
                self.store.state().key_locks_mut().take_back(ticket)
            }
            _ => true,
        }
    }

    /// Stops an overtaken command so that it starts again, and then keeps its locks.
    pub fn start_again_with_sources(&mut self) -> Stop {
        self.session.keep_sources()
    }
}
