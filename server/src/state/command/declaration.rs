//! A command's declaration, and the builder methods that write one.
//!
//! Everything that the server knows about a command is here. Leaving a fact out gives the cautious
//! behaviour: the command is refused while stale or loading, and a server command is `@dangerous`.

use thermocline_proto::rdb::Version;
use thermocline_proto::request::Request;
use thermocline_storage::Intent;

use super::propagation::Rewrite;
use super::{
    Access, Args, Categories, ControlHandler, DetachableHandler, Flags, Keys, Outcome, ReadHandler,
    Run, UnlockedHandler, WriteHandler,
};
use crate::state::events::channels::Topic;

/// Tells whether the word at an index of a request must be hidden. The command's name is at 0.
pub type SecretTest = fn(Request<'_>, usize) -> bool;

/// The arguments that are channels, which the user must have access to.
#[derive(Clone, Copy)]
pub enum Channels {
    First(Topic),
    All(Topic),
}

/// A command's one declaration. Dispatch, access control, replication and the docs derive from it.
#[derive(Clone, Copy)]
pub struct Command {
    /// In lower case; `config|get` for a subcommand.
    pub name: &'static str,
    /// As in Redis: the number of words, including the name. A negative arity is a minimum.
    pub arity: i32,
    pub run: Run,
    pub flags: Flags,
    pub keys: &'static [Keys],
    pub channels: Option<Channels>,
    /// The keyspace event of its writes until its handler names another, or empty for none.
    pub event: &'static str,
    /// How it is sent to replicas, unless its handler uses `propagate_as!`.
    pub rewrite: Rewrite,
    /// Gives the RDB version of the first Redis that can run a request, if not every Redis can. A
    /// replica that may be older gets a full copy instead, since it would skip the command. A
    /// long request comes with only its first arguments, and only the ends of those.
    pub needed_version: Option<fn(Request<'_>) -> Version>,
    /// The ACL categories that do not follow from its flags. The table fills in its group's.
    pub subjects: Option<Categories>,
    /// Finds the passwords and user names among its arguments, including those of a mistyped request.
    pub is_secret: Option<SecretTest>,
    /// Fails if a request uses a pattern to read keys that it does not name, as `SORT` can. It is
    /// called only for a user who may not read every key.
    pub refuse_key_patterns: Option<fn(Args<'_>) -> Outcome>,
    /// The first and last argument by which a cluster's client picks a node, if `keys` does not say.
    pub routing: Option<(isize, isize)>,
    /// Fails if a node of a cluster cannot serve the request, wherever its keys are.
    pub refuse_in_cluster: Option<fn(Args<'_>) -> Outcome>,
    /// The nodes to which a cluster's client sends it, and how it joins their replies, in the words of
    /// Redis's command tips. Each is empty where the client's default is right.
    pub policies: (&'static str, &'static str),
    /// The command tip that says how its reply may vary although the data is the same.
    pub variation: Option<&'static str>,
    /// Answers in place of `run` while the store is being recovered.
    pub during_recovery: Option<UnlockedHandler>,
    /// Tells whether a request is served even while a script is busy. Only for [`Run::Unlocked`].
    pub overrides_busy_script: Option<fn(Request<'_>) -> bool>,
    /// The arguments, as in `key [NX | XX] score member [score member ...]`.
    pub syntax: &'static str,
    pub summary: &'static str,
    /// The cost on cold data.
    pub cost: &'static str,
    /// The name of its group. The table fills it in.
    pub group: &'static str,
    /// Its place in [`super::all`]. The table fills it in.
    pub index: u16,
}

/// A writing command that has yet to say which keyspace event it causes.
pub struct NeedsEvent(Command);

impl NeedsEvent {
    /// Names the event, as Redis does, for each key that the command writes.
    pub const fn emits(self, event: &'static str) -> Command {
        Command { event, ..self.0 }
    }

    /// Declares that there is no event, except those that the handler names with `Txn::events`.
    pub const fn emits_only_by_handler(self) -> Command {
        self.0
    }
}

impl Command {
    const fn new(name: &'static str, arity: i32, run: Run, flags: Flags) -> Self {
        Self {
            name,
            arity,
            run,
            flags,
            keys: &[],
            channels: None,
            event: "",
            rewrite: Rewrite::None,
            needed_version: None,
            subjects: None,
            is_secret: None,
            refuse_key_patterns: None,
            routing: None,
            refuse_in_cluster: None,
            policies: ("", ""),
            variation: None,
            during_recovery: None,
            overrides_busy_script: None,
            syntax: "",
            summary: "",
            cost: "",
            group: "",
            index: 0,
        }
    }

    /// Reads the key that is its first argument, unless [`Command::keys`] says otherwise.
    pub const fn read(name: &'static str, arity: i32, handler: ReadHandler) -> Self {
        Self::new(name, arity, Run::Read(handler), Flags::READONLY)
            .counts_lookups()
            .keys(const { &[Keys::at(1, Access::Read)] })
    }

    /// Writes the key that is its first argument, unless [`Command::keys`] says otherwise.
    pub const fn write(name: &'static str, arity: i32, handler: WriteHandler) -> NeedsEvent {
        let command = Self::new(name, arity, Run::Write(handler), Flags::WRITE);
        NeedsEvent(command.keys(const { &[Keys::at(1, Access::Write)] }))
    }

    /// Declares a command that clients see as a read, but that may write to cache its result.
    pub const fn caching_read(name: &'static str, arity: i32, handler: WriteHandler) -> Self {
        Self::new(name, arity, Run::Write(handler), Flags::READONLY.union(Flags::CACHES))
            .counts_lookups()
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

    /// Declares a command that needs no transaction, and so can be served during recovery. To
    /// clients it behaves like [`Command::control`].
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

    pub const fn blocking(self) -> Self {
        self.flags(Flags::BLOCKING)
    }

    /// Has a stale replica serve the command, but not a server that is loading.
    pub const fn served_when_stale(self) -> Self {
        self.flags(Flags::WHILE_STALE)
    }

    /// Has the command served both by a stale replica and by a server that is loading.
    pub const fn always_served(self) -> Self {
        self.flags(Flags::WHILE_STALE.union(Flags::WHILE_LOADING))
    }

    /// Makes a write command count the keys that it reads as keyspace hits or misses, as reads do.
    pub const fn counts_lookups(self) -> Self {
        self.flags(Flags::COUNTS_LOOKUPS)
    }

    /// Makes a read command count no keyspace hits or misses, since it only inspects a key.
    pub const fn counts_no_lookups(self) -> Self {
        Self { flags: self.flags.difference(Flags::COUNTS_LOOKUPS), ..self }
    }

    /// Gives the command these ACL categories in place of its group's.
    pub const fn in_categories(self, categories: Categories) -> Self {
        Self { subjects: Some(categories), ..self }
    }

    /// Takes the command out of its group's ACL categories, which for the server's commands are
    /// `@admin` and `@dangerous`.
    pub const fn uncategorized(self) -> Self {
        self.in_categories(Categories::empty())
    }

    /// Declares that the command publishes to the channel that is its first argument.
    pub const fn publishes(self, topic: Topic) -> Self {
        Self { channels: Some(Channels::First(topic)), ..self.flags(Flags::PUBLISHES) }
    }

    /// Declares that the command subscribes to each of its arguments.
    pub const fn subscribes(self, topic: Topic) -> Self {
        Self { channels: Some(Channels::All(topic)), ..self.changes_subscriptions() }
    }

    pub const fn changes_subscriptions(self) -> Self {
        self.no_script().flags(Flags::WHILE_SUBSCRIBED.union(Flags::PUSH_REPLY))
    }

    /// Sets [`Command::is_secret`].
    pub const fn secrets(self, is_secret: SecretTest) -> Self {
        Self { is_secret: Some(is_secret), ..self }
    }

    /// Sets [`Command::refuse_key_patterns`].
    pub const fn key_patterns(self, refuse: fn(Args<'_>) -> Outcome) -> Self {
        Self { refuse_key_patterns: Some(refuse), ..self }
    }

    /// Sets [`Command::routing`].
    pub const fn routed_by(self, first: isize, last: isize) -> Self {
        Self { routing: Some((first, last)), ..self }
    }

    /// Sets [`Command::policies`].
    pub const fn fans_out(self, request: &'static str, response: &'static str) -> Self {
        Self { policies: (request, response), ..self }
    }

    /// Its reply is random or depends on the time, so clients must not cache it.
    pub const fn varies(self) -> Self {
        Self { variation: Some("nondeterministic_output"), ..self }
    }

    pub const fn unordered(self) -> Self {
        Self { variation: Some("nondeterministic_output_order"), ..self }
    }

    /// Sets [`Command::refuse_in_cluster`].
    pub const fn in_cluster(self, refuse: fn(Args<'_>) -> Outcome) -> Self {
        Self { refuse_in_cluster: Some(refuse), ..self }
    }

    /// Sets [`Command::rewrite`].
    pub const fn propagated(self, rewrite: Rewrite) -> Self {
        Self { rewrite, ..self }
    }

    /// Sets [`Command::needed_version`].
    pub const fn replica_needs(self, version: fn(Request<'_>) -> Version) -> Self {
        Self { needed_version: Some(version), ..self }
    }

    /// Sets [`Command::during_recovery`].
    pub const fn recovery_handler(self, handler: UnlockedHandler) -> Self {
        Self { during_recovery: Some(handler), ..self }
    }

    /// Sets [`Command::overrides_busy_script`].
    pub const fn served_when_busy_if(self, test: fn(Request<'_>) -> bool) -> Self {
        Self { overrides_busy_script: Some(test), ..self }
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

    /// Sets what `HELP`, `COMMAND DOCS` and the command reference say.
    pub const fn doc(
        self,
        syntax: &'static str,
        summary: &'static str,
        cost: &'static str,
    ) -> Self {
        Self { syntax, summary, cost, ..self }
    }
}

impl Command {
    /// The name without its subcommand.
    pub fn container(&self) -> &'static str {
        self.name.split('|').next().unwrap_or_default()
    }

    /// Whether the declared arity allows a request of so many words.
    #[inline]
    pub fn takes(&self, words: usize) -> bool {
        let declared = self.arity.unsigned_abs() as usize;
        words == declared || (self.arity < 0 && words > declared)
    }

    /// As in Redis, the slow log has the commands of a transaction rather than its `EXEC`.
    pub fn is_in_slowlog(&self) -> bool {
        !self.runs_queue()
    }

    /// Whether it is `EXEC`.
    #[inline]
    pub fn runs_queue(&self) -> bool {
        self.flags.contains(Flags::RUNS_QUEUE)
    }

    /// Whether it touches nothing but its transaction and its reply.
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
            && (!self.flags.contains(Flags::ADMIN) || self.flags.contains(Flags::SCRIPTABLE))
    }

    /// Whether the command may run from a primary's stream or an append-only file. Neither may be
    /// used to administer this server, or to make it connect to another.
    pub fn is_allowed_in_stream(&self) -> bool {
        let concerns_data = self.is_data()
            || self.intent() == Intent::Write
            || self.flags.intersects(Flags::PUBLISHES | Flags::IN_STREAM);
        concerns_data && !self.flags.contains(Flags::CONNECTS_OUT)
    }

    /// Whether it reads or writes the data, or runs commands that may.
    #[inline]
    pub fn uses_data(&self) -> bool {
        let flags = Flags::READONLY | Flags::WRITE | Flags::RUNS_QUEUE | Flags::RUNS_SCRIPT;
        self.flags.intersects(flags) || !self.keys.is_empty()
    }

    pub fn may_propagate(&self) -> bool {
        self.intent() == Intent::Write
            || self.flags.intersects(Flags::PUBLISHES | Flags::RUNS_QUEUE)
    }

    #[inline]
    pub fn intent(&self) -> Intent {
        if self.flags.intersects(Flags::WRITE | Flags::CACHES | Flags::MAY_WRITE) {
            Intent::Write
        } else {
            Intent::Read
        }
    }
}
