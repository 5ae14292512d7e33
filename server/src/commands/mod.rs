//! The commands. Each file declares its own in a `COMMANDS` list, above their handlers.

pub mod admin;
pub mod collections;
mod hash;
mod help;
mod keys;
mod list;
pub mod relayed;
pub mod scripts;
pub mod session;
mod set;
mod sorted_set;
mod stream;
mod string;

pub use self::collections::ties::{has_unordered_reply, unrepeatable};
pub use self::keys::migrate::is_migration_secret;
pub use self::keys::sort::refuse_sort_patterns;
use crate::state::command::Family;

/// What nearly every family needs.
mod prelude {
    pub use thermocline_proto::reply::{Aggregate, ReplyWriter};
    pub use thermocline_storage::{LockedTxn, Reads, Txn, View};

    pub use crate::io::output::Output;
    pub(crate) use crate::state::command::propagation::{digits, propagate_as};
    pub use crate::state::command::{
        Access, Args, Command, Context, Error, Flags, Keys, Keyword, Outcome,
    };
}

pub static FAMILIES: &[Family] = &[
    Family {
        name: "string",
        title: "Strings",
        commands: &[string::COMMANDS, string::lcs::COMMANDS],
    },
    Family {
        name: "bitmap",
        title: "Bitmaps",
        commands: &[string::bitmap::COMMANDS, string::bitfield::COMMANDS],
    },
    Family {
        name: "hyperloglog",
        title: "HyperLogLog",
        commands: &[string::hyperloglog::COMMANDS],
    },
    Family { name: "hash", title: "Hashes", commands: &[hash::COMMANDS, hash::expiry::COMMANDS] },
    Family {
        name: "sorted-set",
        title: "Sorted sets",
        commands: &[
            sorted_set::COMMANDS,
            sorted_set::range::COMMANDS,
            sorted_set::pop::COMMANDS,
            collections::algebra::SORTED_SET_COMMANDS,
        ],
    },
    Family { name: "list", title: "Lists", commands: &[list::COMMANDS, list::blocking::COMMANDS] },
    Family {
        name: "set",
        title: "Sets",
        commands: &[set::COMMANDS, collections::algebra::SET_COMMANDS],
    },
    Family {
        name: "geo",
        title: "Geo",
        commands: &[sorted_set::geo::COMMANDS, sorted_set::geo::search::COMMANDS],
    },
    Family { name: "stream", title: "Streams", commands: stream::COMMANDS },
    Family {
        name: "generic",
        title: "Keys",
        commands: &[
            keys::COMMANDS,
            keys::expiry::COMMANDS,
            keys::sort::COMMANDS,
            keys::object::COMMANDS,
            keys::dump::COMMANDS,
            keys::migrate::COMMANDS,
        ],
    },
    Family {
        name: "transactions",
        title: "Transactions",
        commands: &[session::transaction::COMMANDS],
    },
    Family { name: "pubsub", title: "Pub/sub", commands: &[session::pubsub::COMMANDS] },
    Family {
        name: "scripting",
        title: "Scripts and functions",
        commands: &[scripts::eval::COMMANDS, scripts::function::COMMANDS],
    },
    Family {
        name: "connection",
        title: "Connection",
        commands: &[
            session::connection::COMMANDS,
            session::client::COMMANDS,
            session::client::others::COMMANDS,
            session::tracking::COMMANDS,
            admin::replication::WAIT_COMMANDS,
        ],
    },
    Family {
        name: "server",
        title: "Server",
        commands: &[
            keys::database::COMMANDS,
            admin::server::COMMANDS,
            admin::save::COMMANDS,
            admin::backup::COMMANDS,
            keys::dump::DEBUG_COMMANDS,
            admin::acl::COMMANDS,
            admin::config::COMMANDS,
            admin::info::COMMANDS,
            keys::object::MEMORY_COMMANDS,
            admin::memory::COMMANDS,
            admin::command::COMMANDS,
            admin::slowlog::COMMANDS,
            admin::latency::COMMANDS,
            admin::replication::COMMANDS,
            admin::cluster::COMMANDS,
        ],
    },
];
