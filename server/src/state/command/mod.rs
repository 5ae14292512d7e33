//! How a command is declared, found and run. The commands themselves are in `families`.

mod args;
mod category;
mod error;
mod keys;
mod nested;
pub mod propagation;
mod queue;
mod renames;
mod table;

use parking_lot::MutexGuard;
use thermocline_proto::request::Request;
use thermocline_storage::{Intent, LockedTxn, Txn, View};

pub use self::args::{Args, Keyword, float, integer, pattern};
pub use self::category::Categories;
pub use self::error::{Error, Outcome};
pub use self::keys::{Access, Keys, Place};
pub use self::nested::Undo;
pub use self::queue::Queue;
pub use self::table::{
    Entry, FAMILIES, Family, all, entries, entry, find, find_declared, install_names, resolve,
};
use crate::io::output::Output;
use crate::state::acl;
use crate::state::client::Client;
use crate::state::events::{notifications, tracking};
use crate::state::introspection::Ledger;
use crate::state::server::Server;

/// What a command that is not only about data may use.
pub struct Context<'a, 't> {
    pub server: &'a Server,
    pub client: &'a mut Client,
    pub txn: &'a mut LockedTxn<'t>,
}

impl<'a> Context<'a, '_> {
    /// The server's totals, with the commands that this client has just run.
    pub fn ledger(&mut self) -> MutexGuard<'a, Ledger> {
        self.client.meter.flush(&self.server.introspection);
        self.server.introspection.ledger.lock()
    }
}

pub type ReadHandler = fn(&mut View<'_>, Args<'_>, &mut Output) -> Outcome;
pub type WriteHandler = fn(&mut Txn<'_>, Args<'_>, &mut Output) -> Outcome;
pub type ControlHandler = fn(&mut Context<'_, '_>, Args<'_>, &mut Output) -> Outcome;
pub type DetachableHandler =
    fn(&Server, &mut Client, &mut View<'_>, Args<'_>, &mut Output) -> Outcome;
pub type UnlockedHandler = fn(&Server, &mut Client, Args<'_>, &mut Output) -> Outcome;

#[derive(Clone, Copy)]
pub enum Run {
    /// Touches nothing but its transaction and its reply. Both are taken back if it fails or stops,
    /// so it may be run any number of times, on or off the lock.
    Read(ReadHandler),
    /// The same, and it may write.
    Write(WriteHandler),
    /// Runs under the lock, and must do nothing that cannot be repeated before it last could stop.
    /// What it changes outside its transaction, it takes back with [`Context::on_rollback`].
    Control(ControlHandler),
    /// Like [`Run::Control`], but it only reads, and may ask to run again off the lock.
    Detachable(DetachableHandler),
    /// Like [`Run::Control`] but without a transaction, so it can also be served during recovery,
    /// and while a busy script holds the lock.
    Local(UnlockedHandler),
    /// Blocks, without the lock, so it cannot be part of a transaction.
    Unlocked(UnlockedHandler),
}

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Flags: u32 {
        const READONLY = 1;
        const WRITE = 1 << 1;
        /// May make the data larger.
        const GROWS = 1 << 2;
        const FAST = 1 << 3;
        const ADMIN = 1 << 4;
        /// Which rows it needs depends on chance.
        const RANDOM = 1 << 5;
        /// A read that may store what it has worked out.
        const CACHES = 1 << 20;
        /// Runs at once after `MULTI`, rather than being queued.
        const UNQUEUED = 1 << 16;
        /// Allowed to a RESP2 client that has subscriptions.
        const WHILE_SUBSCRIBED = 1 << 17;
        const NO_SCRIPT = 1 << 24;
        /// Runs other commands, which may write.
        const MAY_WRITE = 1 << 25;
        /// Refused to read-only scripts, as a write is.
        const PUBLISHES = 1 << 26;
        /// Allowed to every client, even before it authenticates.
        const NO_AUTH = 1 << 27;
        /// Needs no lock, but as in Redis is refused while a script is busy.
        const NOT_WHILE_BUSY = 1 << 28;
    }
}

/// A command's one declaration. Dispatch, arity checks and the docs all derive from it.
#[derive(Clone, Copy)]
pub struct Command {
    /// In lower case; `config|get` for a subcommand.
    pub name: &'static str,
    /// As in Redis: the number of words with the name, or minus the least number.
    pub arity: i32,
    pub run: Run,
    pub flags: Flags,
    pub keys: &'static [Keys],
    /// The arguments, as in `key [NX | XX] score member [score member ...]`.
    pub syntax: &'static str,
    pub summary: &'static str,
    /// The cost on cold data.
    pub cost: &'static str,
    /// Its place in [`all`].
    pub index: u16,
    /// Whether the keys that it reads are hits or misses. Worked out by [`all`].
    pub has_misses: bool,
}

impl Command {
    const fn new(name: &'static str, arity: i32, run: Run, flags: Flags) -> Self {
        Self {
            name,
            arity,
            run,
            flags,
            keys: &[],
            syntax: "",
            summary: "",
            cost: "",
            index: 0,
            has_misses: false,
        }
    }

    /// Reads the key that is its first argument, unless [`Command::keys`] says otherwise.
    pub const fn read(name: &'static str, arity: i32, handler: ReadHandler) -> Self {
        Self::new(name, arity, Run::Read(handler), Flags::READONLY)
            .keys(const { &[Keys::at(1, Access::Read)] })
    }

    /// Writes the key that is its first argument, unless [`Command::keys`] says otherwise.
    pub const fn write(name: &'static str, arity: i32, handler: WriteHandler) -> Self {
        Self::new(name, arity, Run::Write(handler), Flags::WRITE)
            .keys(const { &[Keys::at(1, Access::Write)] })
    }

    /// Like [`Command::read`] to clients, but it may store what it has worked out.
    pub const fn caching_read(name: &'static str, arity: i32, handler: WriteHandler) -> Self {
        Self::new(name, arity, Run::Write(handler), Flags::READONLY.union(Flags::CACHES))
    }

    pub const fn control(name: &'static str, arity: i32, handler: ControlHandler) -> Self {
        Self::new(name, arity, Run::Control(handler), Flags::empty())
    }

    pub const fn detachable(name: &'static str, arity: i32, handler: DetachableHandler) -> Self {
        Self::new(name, arity, Run::Detachable(handler), Flags::empty())
    }

    pub const fn local(name: &'static str, arity: i32, handler: UnlockedHandler) -> Self {
        Self::new(name, arity, Run::Local(handler), Flags::NO_SCRIPT)
    }

    /// Like [`Command::control`] to its clients, but also served during recovery.
    pub const fn storeless(name: &'static str, arity: i32, handler: UnlockedHandler) -> Self {
        Self::new(name, arity, Run::Local(handler), Flags::NOT_WHILE_BUSY)
    }

    pub const fn unlocked(name: &'static str, arity: i32, handler: UnlockedHandler) -> Self {
        Self::new(name, arity, Run::Unlocked(handler), Flags::ADMIN)
    }

    pub const fn flags(self, flags: Flags) -> Self {
        Self { flags: self.flags.union(flags), ..self }
    }

    pub const fn fast(self) -> Self {
        self.flags(Flags::FAST)
    }

    pub const fn no_script(self) -> Self {
        self.flags(Flags::NO_SCRIPT)
    }

    pub const fn grows(self) -> Self {
        self.flags(Flags::GROWS)
    }

    pub const fn keys(self, keys: &'static [Keys]) -> Self {
        Self { keys, ..self }
    }

    /// For a command that changes its first key and also reveals what that held.
    pub const fn also_reads(self) -> Self {
        self.keys(const { &[Keys::at(1, Access::ReadWrite)] })
    }

    /// For a command that reveals only [`Access::Metadata`] of its first key.
    pub const fn metadata(self) -> Self {
        self.keys(const { &[Keys::at(1, Access::Metadata)] })
    }

    pub const fn doc(
        self,
        syntax: &'static str,
        summary: &'static str,
        cost: &'static str,
    ) -> Self {
        Self { syntax, summary, cost, ..self }
    }

    /// The name without its subcommand.
    pub fn container(&self) -> &'static str {
        self.name.split('|').next().unwrap_or_default()
    }

    /// Searches the table, so it is not for the path of every request.
    pub fn family(&self) -> &'static str {
        let is_own = |family: &&Family| family.commands().any(|other| other.name == self.name);
        FAMILIES.iter().find(is_own).map_or("", |family| family.name)
    }

    /// Whether the declared arity allows a request of so many words.
    #[inline]
    pub fn takes(&self, words: usize) -> bool {
        let declared = self.arity.unsigned_abs() as usize;
        words == declared || (self.arity < 0 && words > declared)
    }

    /// As in Redis, the slow log has the commands of a transaction rather than its `EXEC`.
    pub fn is_in_slowlog(&self) -> bool {
        self.name != "exec"
    }

    /// The request's words, as others may see them.
    pub fn redacted<'r>(&self, request: Request<'r>) -> impl Iterator<Item = &'r [u8]> {
        request.iter().enumerate().map(move |(index, word)| match index {
            0 => acl::public_name(self.container(), word),
            _ if acl::is_secret(self, request, index) => b"(redacted)",
            _ => word,
        })
    }

    #[inline]
    pub fn is_data(&self) -> bool {
        matches!(self.run, Run::Read(_) | Run::Write(_))
    }

    #[inline]
    pub fn is_write(&self) -> bool {
        self.flags.contains(Flags::WRITE)
    }

    #[inline]
    pub fn grows_data(&self) -> bool {
        self.flags.contains(Flags::GROWS)
    }

    pub fn is_scriptable(&self) -> bool {
        !self.flags.intersects(Flags::NO_SCRIPT | Flags::UNQUEUED)
            && (!self.flags.contains(Flags::ADMIN) || self.container() == "slowlog")
    }

    pub fn may_propagate(&self) -> bool {
        self.intent() == Intent::Write
            || self.flags.contains(Flags::PUBLISHES)
            || self.name == "exec"
    }

    #[inline]
    pub fn intent(&self) -> Intent {
        if self.flags.intersects(Flags::WRITE | Flags::CACHES | Flags::MAY_WRITE) {
            Intent::Write
        } else {
            Intent::Read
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
        propagation::begin(self, request, txn)?;
        if self.grows_data() && !txn.is_applying() {
            txn.await_eviction()?;
        }
        let args = Args::new(self, request);
        notifications::begin(self, txn);
        txn.set_no_touch(client.no_touch && self.name != "touch");
        match self.run {
            Run::Read(handler) => handler(txn, args, out)?,
            Run::Write(handler) => handler(txn, args, out)?,
            Run::Control(handler) => {
                let txn = txn.locked().expect("a control command is never detached");
                handler(&mut Context { server, client, txn }, args, out)?
            }
            Run::Detachable(handler) => handler(server, client, txn, args, out)?,
            Run::Local(handler) => handler(server, client, args, out)?,
            Run::Unlocked(_) => return Err(Error::NOT_IN_TRANSACTION),
        }
        propagation::end(self, txn);
        if client.caching.tracks_reads() {
            tracking::note_reads(self, request, txn);
        }
        out.check()
    }
}
