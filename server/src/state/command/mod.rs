//! How a command is declared, found and run. The commands themselves are in `commands`.

mod args;
mod category;
mod declaration;
mod error;
mod flags;
mod group;
mod keys;
mod name;
mod names;
mod nested;
pub mod propagation;
mod queue;
mod renames;
mod secrets;
mod table;

use parking_lot::MutexGuard;
use thermocline_proto::request::Request;
use thermocline_storage::{LockedTxn, Stop, Txn, View};

pub use self::args::{Args, Keyword, float, integer, pattern};
pub use self::category::Categories;
pub use self::declaration::{Channels, Command};
pub use self::error::{Error, Outcome};
pub use self::flags::Flags;
pub use self::group::{DataType, Group};
pub use self::keys::{Access, Keys, Place};
pub use self::name::Name;
pub use self::nested::{Scope, Undo, undo_uncommitted};
pub use self::queue::Queue;
pub use self::secrets::public_name;
pub use self::table::{
    Entry, all, data_type, declare, entries, entry, find, find_in_stream, install_names, resolve,
};
use crate::state::clients::Client;
use crate::state::clients::output::Output;
use crate::state::events::{notifications, tracking};
use crate::state::server::Server;
use crate::state::stats::Ledger;

/// What a handler gets if it needs more than the data: the server, the client and a transaction.
pub struct Context<'a, 't> {
    pub server: &'a Server,
    pub client: &'a mut Client,
    pub txn: &'a mut LockedTxn<'t>,
}

impl<'a> Context<'a, '_> {
    /// The server's totals, with the commands that this client has just run.
    pub fn ledger(&mut self) -> MutexGuard<'a, Ledger> {
        self.client.meter.flush(&self.server.stats);
        self.server.stats.ledger.lock()
    }
}

pub type ReadHandler = fn(&mut View<'_>, Args<'_>, &mut Output) -> Outcome;
pub type WriteHandler = fn(&mut Txn<'_>, Args<'_>, &mut Output) -> Outcome;
pub type ControlHandler = fn(&mut Context<'_, '_>, Args<'_>, &mut Output) -> Outcome;
pub type DetachableHandler = fn(&mut Scope<'_, '_>, Args<'_>, &mut Output) -> Outcome;
pub type UnlockedHandler = fn(&Server, &mut Client, Args<'_>, &mut Output) -> Outcome;

/// A command's handler, and so what the command may do.
#[derive(Clone, Copy)]
pub enum Run {
    /// Touches nothing but its transaction and its reply. Both are taken back if it fails or stops,
    /// so it may be run any number of times, on or off the lock.
    Read(ReadHandler),
    /// Like [`Run::Read`], but it may write.
    Write(WriteHandler),
    /// Runs under the lock. A miss makes it run again, so it must do nothing unrepeatable until its
    /// last read. It registers [`Context::on_rollback`] for what it changes outside its transaction.
    /// Within a detached transaction it takes the lock for itself: see [`Command::needs_all_to_wait`].
    Control(ControlHandler),
    /// Like [`Run::Control`], but it also runs off the lock.
    Detachable(DetachableHandler),
    /// Like [`Run::Control`] but without a transaction, so it can also be served during recovery,
    /// and while a busy script holds the lock.
    Local(UnlockedHandler),
    /// Blocks, without the lock, so it cannot be part of a transaction.
    Unlocked(UnlockedHandler),
}

/// Whether a request can run in a shared hold of the lock.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sharing {
    Reads,
    /// It may find out as it runs that it writes.
    MayRead,
    /// It touches no data, so a hold of either kind will do.
    Indifferent,
    Never,
}

impl Command {
    #[inline]
    pub fn sharing(&self, request: Request<'_>, client: &Client) -> Sharing {
        let only_reads = |queue: &Queue| queue.commands().all(|it| matches!(it.run, Run::Read(_)));
        match self.run {
            Run::Read(_) => Sharing::Reads,
            Run::Write(_) if self.flags.contains(Flags::CACHES) || self.may_only_read(request) => {
                Sharing::MayRead
            }
            Run::Detachable(_) if self.flags.contains(Flags::RUNS_SCRIPT) => Sharing::MayRead,
            Run::Detachable(_)
                if self.runs_queue() && client.queue.as_ref().is_some_and(only_reads) =>
            {
                Sharing::Reads
            }
            Run::Local(_) if !self.flags.contains(Flags::ADMIN) => Sharing::Indifferent,
            _ => Sharing::Never,
        }
    }

    /// Runs the command within a transaction. `request` must have passed [`resolve`].
    #[inline]
    pub fn execute(
        &self,
        server: &Server,
        client: &mut Client,
        txn: &mut Txn<'_>,
        request: Request<'_>,
        out: &mut Output,
    ) -> Outcome {
        debug_assert!(self.takes(request.len()), "the arity of {} was not checked", self.name);
        if txn.is_shared() && self.sharing(request, client) == Sharing::Never {
            txn.stop_sharing()?;
        }
        if !txn.is_applying() {
            self.check_names(server, request)?;
        }
        propagation::begin(self, request, txn)?;
        if self.grows_data() && !txn.is_applying() {
            txn.await_eviction()?;
        }
        let args = Args::new(self, request);
        notifications::begin(self, txn);
        txn.set_no_touch(client.no_touch && !self.flags.contains(Flags::ALWAYS_TOUCHES));
        match self.run {
            Run::Read(handler) => handler(txn, args, out)?,
            Run::Write(handler) => handler(txn, args, out)?,
            Run::Control(_) if txn.is_detached() && self.needs_all_to_wait() => {
                return Err(Stop::Detach.into());
            }
            Run::Control(handler) => {
                txn.under_lock(|txn| handler(&mut Context { server, client, txn }, args, out))?
            }
            Run::Detachable(handler) => handler(&mut Scope { server, client, txn }, args, out)?,
            Run::Local(handler) => handler(server, client, args, out)?,
            Run::Unlocked(_) => return Err(Error::NOT_IN_TRANSACTION),
        }
        propagation::end(self, txn);
        if client.caching.tracks_reads() {
            tracking::note_reads(self, request, txn);
        }
        out.check()
    }

    /// Whether a control command uses keys, or changes what others can see before its transaction
    /// commits. A long transaction with such a command runs alone.
    fn needs_all_to_wait(&self) -> bool {
        self.flags.intersects(Flags::WRITE | Flags::ADMIN | Flags::PUSH_REPLY)
            || !self.keys.is_empty()
    }

    /// Whether a command that may write is likely not to, as with `SORT` without `STORE`.
    #[inline]
    pub fn may_only_read(&self, request: Request<'_>) -> bool {
        let is_only_read = |keys: &Keys| keys.access == Access::Read || keys.of(request).len() == 0;
        self.flags.contains(Flags::RUNS_SCRIPT)
            || (self.keys.len() > 1 && self.keys.iter().all(is_only_read))
    }
}
