//! The commands. Each file declares its own in a `COMMANDS` list, above their handlers.

mod acl;
mod admin;
mod algebra;
mod backup;
mod bitfield;
mod bitmap;
mod catalog;
mod client;
mod cluster;
mod config;
mod connection;
mod database;
mod dump;
mod expiry;
mod function;
mod geo;
mod hash;
mod hash_expiry;
mod help;
mod hyperloglog;
pub mod info;
mod keys;
mod latency;
mod lcs;
mod list;
mod list_blocking;
mod memory;
mod migrate;
mod object;
mod ordered;
mod pubsub;
mod random;
pub mod relayed;
mod replication;
mod save;
mod scan;
mod script;
mod set;
mod slowlog;
mod sort;
mod sorted_set;
mod stream;
mod string;
mod ties;
mod tracking;
mod transaction;

pub use self::migrate::is_migration_secret;
pub use self::sort::refuse_sort_patterns;
pub use self::ties::{has_unordered_reply, unrepeatable};
use crate::command::Family;

/// What nearly every family needs.
mod prelude {
    pub use thermocline_proto::reply::{Aggregate, ReplyWriter};
    pub use thermocline_storage::Txn;

    pub use crate::command::{
        Access, Args, Command, Context, Error, Flags, Keys, Keyword, Outcome,
    };
    pub use crate::output::Output;
    pub(crate) use crate::propagation::{digits, propagate_as};
}

pub static FAMILIES: &[Family] = &[
    Family { name: "string", title: "Strings", commands: &[string::COMMANDS, lcs::COMMANDS] },
    Family { name: "bitmap", title: "Bitmaps", commands: &[bitmap::COMMANDS, bitfield::COMMANDS] },
    Family { name: "hyperloglog", title: "HyperLogLog", commands: &[hyperloglog::COMMANDS] },
    Family { name: "hash", title: "Hashes", commands: &[hash::COMMANDS, hash_expiry::COMMANDS] },
    Family {
        name: "sorted-set",
        title: "Sorted sets",
        commands: &[
            sorted_set::COMMANDS,
            sorted_set::range::COMMANDS,
            sorted_set::pop::COMMANDS,
            algebra::SORTED_SET_COMMANDS,
        ],
    },
    Family { name: "list", title: "Lists", commands: &[list::COMMANDS, list_blocking::COMMANDS] },
    Family { name: "set", title: "Sets", commands: &[set::COMMANDS, algebra::SET_COMMANDS] },
    Family { name: "geo", title: "Geo", commands: &[geo::COMMANDS, geo::search::COMMANDS] },
    Family { name: "stream", title: "Streams", commands: stream::COMMANDS },
    Family {
        name: "generic",
        title: "Keys",
        commands: &[
            keys::COMMANDS,
            expiry::COMMANDS,
            sort::COMMANDS,
            object::COMMANDS,
            dump::COMMANDS,
            migrate::COMMANDS,
        ],
    },
    Family { name: "transactions", title: "Transactions", commands: &[transaction::COMMANDS] },
    Family { name: "pubsub", title: "Pub/sub", commands: &[pubsub::COMMANDS] },
    Family {
        name: "scripting",
        title: "Scripts and functions",
        commands: &[script::COMMANDS, function::COMMANDS],
    },
    Family {
        name: "connection",
        title: "Connection",
        commands: &[
            connection::COMMANDS,
            client::COMMANDS,
            client::others::COMMANDS,
            tracking::COMMANDS,
            replication::WAIT_COMMANDS,
        ],
    },
    Family {
        name: "server",
        title: "Server",
        commands: &[
            database::COMMANDS,
            admin::COMMANDS,
            save::COMMANDS,
            backup::COMMANDS,
            dump::DEBUG_COMMANDS,
            acl::COMMANDS,
            config::COMMANDS,
            info::COMMANDS,
            object::MEMORY_COMMANDS,
            memory::COMMANDS,
            catalog::COMMANDS,
            slowlog::COMMANDS,
            latency::COMMANDS,
            replication::COMMANDS,
            cluster::COMMANDS,
        ],
    },
];
