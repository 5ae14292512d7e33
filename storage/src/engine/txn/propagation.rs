//! How a transaction tells replicas what it has done. A rollback takes that back too.
//!
//! The running command is kept as a *draft*, which joins the stream only if the command writes. Its
//! handler may replace the draft, or drop it and send the command's results instead.

use thermocline_proto::request::OwnedRequest;

use super::view::Access;
use crate::base::error::Result;
use crate::base::units::KB;
use crate::engine::txn::Txn;
use crate::engine::txn::view::View;
use crate::replication::{Outgoing, Role, RoleChange};

/// A batch becomes a command once it has this many words or bytes.
const BATCH_WORDS_MAX: usize = 1024;
const BATCH_SIZE_MAX: usize = 256 * KB;

pub struct Propagation<'t, 'a>(&'t mut View<'a>);

impl<'t, 'a> Propagation<'t, 'a> {
    #[inline]
    pub(super) fn of(txn: &'t mut Txn<'a>) -> Self {
        Self(txn)
    }

    #[inline]
    fn outgoing(self) -> &'t mut Outgoing {
        match &mut self.0.access {
            Access::Locked(hold) => hold.state.outgoing_mut(),
            Access::Shared(_, scratch) => &mut scratch.outgoing,
            Access::Detached(workspace) => &mut workspace.outgoing,
        }
    }

    /// A number that changes with the server's role, with its primary, and at a break in its stream.
    pub fn term(self) -> u64 {
        match &self.0.access {
            Access::Locked(hold) => hold.state.log_writer().term,
            Access::Shared(state, _) => state.log_writer().term,
            Access::Detached(workspace) => workspace.term,
        }
    }

    /// Takes effect at the commit, after the transaction's commands have entered the stream.
    pub fn change_role(self, change: RoleChange) {
        self.outgoing().change_role(change);
    }

    /// Has replicas run a command in the selected database, before the running command's draft.
    pub fn send(self, words: &[&[u8]]) {
        let db = self.0.db();
        self.send_in(db, words);
    }

    pub fn send_in(self, db: u32, words: &[&[u8]]) {
        if self.0.is_propagating() {
            self.outgoing().push_command(db, words.iter().copied());
        }
    }

    /// Starts a command, which replicas repeat as `words` if it writes.
    #[inline]
    pub fn begin_command<'w>(self, words: impl IntoIterator<Item = &'w [u8], IntoIter: Clone>) {
        self.0.notes.has_written = false;
        self.draft(words);
    }

    /// Ends a command. Its draft is sent if it has written a key, or else if `is_always_sent`.
    #[inline]
    pub fn end_command(self, is_always_sent: bool) {
        if self.0.notes.has_written || is_always_sent {
            self.send_draft();
        } else {
            self.drop_draft();
        }
    }

    /// Says how replicas are to repeat the running command, in place of any earlier draft.
    #[inline]
    pub fn draft<'w>(self, words: impl IntoIterator<Item = &'w [u8], IntoIter: Clone>) {
        if !self.0.is_propagating() {
            return;
        }
        match &mut self.0.access {
            Access::Detached(workspace) => workspace.draft(self.0.store, words.into_iter()),
            _ => self.outgoing().set_draft(words.into_iter()),
        }
    }

    /// Discards the draft, for a command that sends replicas its results instead of itself.
    #[inline]
    pub fn drop_draft(self) {
        self.outgoing().drop_draft();
    }

    /// Sends the draft now, for the selected database.
    pub fn send_draft(self) {
        let db = self.0.db();
        match &mut self.0.access {
            Access::Detached(workspace) => workspace.send_draft(self.0.store, db),
            _ => self.outgoing().send_draft(db),
        }
    }

    /// Passes on to this server's replicas the bytes of the primary's stream that this transaction
    /// applies. After those bytes, the stream has the session's database selected. Call this before
    /// anything that could commit a step of a bulk removal.
    pub fn relay(self, bytes: &[u8]) -> Result<()> {
        let db = self.0.db();
        match &mut self.0.access {
            Access::Locked(hold) => hold.state.outgoing_mut().relay(bytes, db),
            Access::Shared(..) => return self.0.stop_sharing(),
            Access::Detached(workspace) => {
                for piece in bytes.chunks(BATCH_SIZE_MAX) {
                    workspace.outgoing.relay(piece, db);
                    workspace.spill_excess(self.0.store)?;
                }
            }
        }
        Ok(())
    }

    /// Keeps a long command from running again because a replication stream began or ended
    /// meanwhile. This is for commands with effects outside the store. Their writes are always
    /// recorded for replicas, in case a stream begins. Call this before any write.
    pub fn make_unrepeatable(self) {
        if let Access::Detached(workspace) = &mut self.0.access
            && workspace.role != Role::Replica
        {
            workspace.role = Role::Primary;
            workspace.is_unrepeatable = true;
        }
    }
}

/// Propagates any number of items, as commands of a bounded size that begin and end alike.
pub struct CommandBatch<'w> {
    db: u32,
    head: &'w [&'w [u8]],
    tail: &'w [&'w [u8]],
    words: OwnedRequest,
    size: usize,
}

impl<'w> CommandBatch<'w> {
    pub fn new(db: u32, head: &'w [&'w [u8]], tail: &'w [&'w [u8]]) -> Self {
        Self { db, head, tail, words: Default::default(), size: 0 }
    }

    /// Propagates the running command's result instead of the command. `head` is the command that
    /// adds to its key, which is first deleted.
    pub fn replacing(txn: &mut Txn<'_>, head: &'w [&'w [u8]; 2]) -> Self {
        let db = txn.db();
        txn.replication().drop_draft();
        txn.replication().send_in(db, &[b"DEL", head[1]]);
        Self::new(db, head, &[])
    }

    /// The words of one item stay in one command.
    #[inline]
    pub fn push(&mut self, txn: &mut Txn<'_>, item: &[&[u8]]) {
        if !txn.is_propagating() {
            return;
        }
        for word in item {
            self.words.push(word);
            self.size += word.len();
        }
        if self.size >= BATCH_SIZE_MAX || self.words.as_request().len() >= BATCH_WORDS_MAX {
            self.flush(txn);
        }
    }

    /// Sends what is left, after the last item.
    #[inline]
    pub fn flush(&mut self, txn: &mut Txn<'_>) {
        if self.words.as_request().is_empty() {
            return;
        }
        let head = self.head.iter().copied();
        let words = head.chain(self.words.as_request().iter()).chain(self.tail.iter().copied());
        txn.replication().outgoing().push_command(self.db, words);
        self.words.clear();
        self.size = 0;
        if let View { store, access: Access::Detached(workspace), .. } = &mut txn.0 {
            // The commit tries again, and reports any failure.
            let _ = workspace.spill_outgoing(store);
        }
    }
}
