//! The commands. Each file declares its own in a `COMMANDS` list, above their handlers.
//! Each folder's `mod.rs` gathers those lists in a [`Group`], and [`GROUPS`] lists the groups.

pub mod admin;
mod bloom;
mod cluster;
pub mod collections;
mod hash;
mod help;
mod json;
mod keys;
mod list;
pub mod modules;
pub mod scripts;
pub mod session;
mod set;
mod sorted_set;
mod stream;
mod string;
#[cfg(test)]
mod tests;

use crate::state::command::Group;

/// What nearly every file of commands needs.
mod prelude {
    pub use thermocline_proto::reply::{Aggregate, ReplyWriter};
    pub use thermocline_storage::{LockedTxn, Reads, Txn, View};

    pub use crate::state::clients::output::Output;
    pub use crate::state::command::propagation::Rewrite;
    pub(crate) use crate::state::command::propagation::{digits, propagate_as};
    pub use crate::state::command::{
        Access, Args, Categories, Command, Context, Error, Flags, Keys, Keyword, Outcome,
    };
}

/// Every command group, in the order of the command reference.
pub static GROUPS: &[Group] = &[
    string::GROUP,
    string::BITMAP_GROUP,
    string::HYPERLOGLOG_GROUP,
    hash::GROUP,
    sorted_set::GROUP,
    list::GROUP,
    set::GROUP,
    sorted_set::geo::GROUP,
    stream::GROUP,
    json::GROUP,
    bloom::GROUP,
    keys::GROUP,
    session::TRANSACTIONS_GROUP,
    session::PUBSUB_GROUP,
    scripts::GROUP,
    session::CONNECTION_GROUP,
    admin::GROUP,
    cluster::GROUP,
];

const _: () = assert!(
    Group::cover_every_kind(GROUPS),
    "each `Kind` needs exactly one group in `GROUPS` that declares its `data_type`"
);
