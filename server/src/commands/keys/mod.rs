//! Commands on keys of any type.

pub mod database;
pub mod dump;
pub mod expiry;
mod generic;
mod migrate;
pub mod object;
mod preload;
mod sort;

use crate::state::command::{Categories, Group};

pub const GROUP: Group = Group {
    name: "generic",
    title: "Keys",
    categories: Categories::KEYSPACE,
    commands: &[
        generic::COMMANDS,
        expiry::COMMANDS,
        sort::COMMANDS,
        object::COMMANDS,
        preload::COMMANDS,
        dump::COMMANDS,
        migrate::COMMANDS,
    ],
    primary_only: dump::PRIMARY_ONLY,
    data_type: None,
};

/// The ACL categories of a command that can stall the server or wipe out many keys.
const DANGEROUS_KEYSPACE: Categories = Categories::KEYSPACE.union(Categories::DANGEROUS);
