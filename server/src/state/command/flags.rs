//! The yes-or-no facts about a command. Code that treats some commands differently tests one of
//! these, never a name.

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Flags: u32 {
        // What it does to the data.

        const READONLY = 1;
        const WRITE = 1 << 1;
        /// It may make the data larger, so it is refused when disk space runs out.
        const GROWS = 1 << 2;
        /// It is a read that may write to cache its result.
        const CACHES = 1 << 3;
        /// It runs other commands, which may write.
        const MAY_WRITE = 1 << 4;
        /// It publishes a message, which goes to replicas and is refused to read-only scripts.
        const PUBLISHES = 1 << 5;
        /// Which rows it needs depends on chance, so a dry run cannot predict them.
        const RANDOM = 1 << 6;
        /// The keys that it reads count as keyspace hits or misses. Its target keys do not.
        const COUNTS_LOOKUPS = 1 << 7;
        /// It counts as a use of its keys even under `CLIENT NO-TOUCH`.
        const ALWAYS_TOUCHES = 1 << 8;

        // Who may run it, and when.

        /// It administers the server. Scripts may not call it, and `MONITOR` does not show it.
        const ADMIN = 1 << 9;
        /// Every client may run it, even before it authenticates.
        const NO_AUTH = 1 << 10;
        const NO_SCRIPT = 1 << 11;
        /// Scripts may call it although it is [`Flags::ADMIN`].
        const SCRIPTABLE = 1 << 12;
        /// It runs at once after `MULTI`, rather than being queued.
        const UNQUEUED = 1 << 13;
        /// A RESP2 client may run it while it has subscriptions.
        const WHILE_SUBSCRIBED = 1 << 14;
        /// It needs no lock, but as in Redis it is refused while a script is busy.
        const NOT_WHILE_BUSY = 1 << 15;
        /// A replica serves it even when its data is stale or missing. This is Redis's `stale`.
        const WHILE_STALE = 1 << 16;
        /// It is served while the server loads its data.
        const WHILE_LOADING = 1 << 17;
        /// It writes no key, but a primary's stream or an append-only file may hold it.
        const IN_STREAM = 1 << 18;
        /// Only a primary's stream or an append-only file may hold it. The table sets this flag.
        const PRIMARY_ONLY = 1 << 19;

        // How it runs.

        const FAST = 1 << 20;
        /// It may block its client.
        const BLOCKING = 1 << 21;
        /// It runs the client's queue, as `EXEC` does, so the rules for the queued commands apply.
        const RUNS_QUEUE = 1 << 22;
        /// It runs a script or a function.
        const RUNS_SCRIPT = 1 << 23;
        /// It selects the database whose number is its first argument.
        const SELECTS_DB = 1 << 24;
        /// It connects to another server. It takes a migration slot, and is never run from a stream.
        const CONNECTS_OUT = 1 << 25;
        /// Its reply is a push, which `CLIENT REPLY OFF` does not silence.
        const PUSH_REPLY = 1 << 26;
        /// The order of its reply depends on the layout of the data, which differs from Redis's.
        const UNORDERED_REPLY = 1 << 27;
        /// Its arguments, from the third word on, are another request, which may hold a password.
        const QUOTES_REQUEST = 1 << 28;
    }
}
