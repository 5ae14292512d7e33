//! The commands. Each file declares its own in a `COMMANDS` list, above their handlers.

pub mod admin;
pub mod collections;
mod hash;
mod help;
mod keys;
mod list;
mod primary_only;
pub mod scripts;
pub mod session;
mod set;
mod sorted_set;
mod stream;
mod string;
#[cfg(test)]
mod tests;

use crate::state::command::{Categories, Group};

/// Superseded by [`crate::state::command::find_in_stream`].
pub mod relayed {
    pub fn find(name: &[u8]) -> Option<&'static crate::state::command::Command> {
        let mut commands = super::GROUPS.iter().flat_map(|group| group.primary_only);
        commands.find(|command| command.name.as_bytes().eq_ignore_ascii_case(name))
    }
}

/// What nearly every group needs.
mod prelude {
    pub use thermocline_proto::reply::{Aggregate, ReplyWriter};
    pub use thermocline_storage::{LockedTxn, Reads, Txn, View};

    pub use crate::io::output::Output;
    pub use crate::state::command::propagation::Rewrite;
    pub(crate) use crate::state::command::propagation::{digits, propagate_as};
    pub use crate::state::command::{
        Access, Args, Categories, Command, Context, Error, Flags, Keys, Keyword, Outcome,
    };
}

pub static GROUPS: &[Group] = &[
    Group {
        name: "string",
        title: "Strings",
        categories: Categories::STRING,
        primary_only: string::primary_only::COMMANDS,
        commands: &[string::COMMANDS, string::lcs::COMMANDS],
    },
    Group {
        name: "bitmap",
        title: "Bitmaps",
        categories: Categories::BITMAP,
        primary_only: &[],
        commands: &[string::bitmap::COMMANDS, string::bitfield::COMMANDS],
    },
    Group {
        name: "hyperloglog",
        title: "HyperLogLog",
        categories: Categories::HYPERLOGLOG,
        primary_only: string::hyperloglog::PRIMARY_ONLY,
        commands: &[string::hyperloglog::COMMANDS],
    },
    Group {
        name: "hash",
        title: "Hashes",
        categories: Categories::HASH,
        primary_only: hash::primary_only::COMMANDS,
        commands: &[hash::COMMANDS, hash::expiry::COMMANDS],
    },
    Group {
        name: "sorted-set",
        title: "Sorted sets",
        categories: Categories::SORTEDSET,
        primary_only: &[],
        commands: &[
            sorted_set::COMMANDS,
            sorted_set::range::COMMANDS,
            sorted_set::pop::COMMANDS,
            collections::algebra::SORTED_SET_COMMANDS,
        ],
    },
    Group {
        name: "list",
        title: "Lists",
        categories: Categories::LIST,
        primary_only: &[],
        commands: &[list::COMMANDS, list::blocking::COMMANDS],
    },
    Group {
        name: "set",
        title: "Sets",
        categories: Categories::SET,
        primary_only: &[],
        commands: &[set::COMMANDS, collections::algebra::SET_COMMANDS],
    },
    Group {
        name: "geo",
        title: "Geo",
        categories: Categories::GEO,
        primary_only: &[],
        commands: &[sorted_set::geo::COMMANDS, sorted_set::geo::search::COMMANDS],
    },
    Group {
        name: "stream",
        title: "Streams",
        categories: Categories::STREAM,
        primary_only: stream::primary_only::COMMANDS,
        commands: stream::COMMANDS,
    },
    Group {
        name: "generic",
        title: "Keys",
        categories: Categories::KEYSPACE,
        primary_only: keys::dump::PRIMARY_ONLY,
        commands: &[
            keys::COMMANDS,
            keys::expiry::COMMANDS,
            keys::sort::COMMANDS,
            keys::object::COMMANDS,
            keys::dump::COMMANDS,
            keys::migrate::COMMANDS,
        ],
    },
    Group {
        name: "transactions",
        title: "Transactions",
        categories: Categories::TRANSACTION,
        primary_only: &[],
        commands: &[session::transaction::COMMANDS],
    },
    Group {
        name: "pubsub",
        title: "Pub/sub",
        categories: Categories::PUBSUB,
        primary_only: &[],
        commands: &[session::pubsub::COMMANDS],
    },
    Group {
        name: "scripting",
        title: "Scripts and functions",
        categories: Categories::SCRIPTING,
        primary_only: &[],
        commands: &[scripts::eval::COMMANDS, scripts::function::COMMANDS],
    },
    Group {
        name: "connection",
        title: "Connection",
        categories: Categories::CONNECTION,
        primary_only: &[],
        commands: &[
            session::connection::COMMANDS,
            session::client::COMMANDS,
            session::client::others::COMMANDS,
            session::tracking::COMMANDS,
            admin::replication::WAIT_COMMANDS,
        ],
    },
    Group {
        name: "server",
        title: "Server",
        categories: Categories::ADMIN.union(Categories::DANGEROUS),
        primary_only: &[],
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
