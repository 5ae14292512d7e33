//! Commands about the server as a whole.

pub mod acl;
pub mod backup;
pub mod command;
pub mod config;
pub mod hot_keys;
pub mod info;
pub mod latency;
pub mod memory;
pub mod replication;
pub mod save;
pub mod server;
pub mod slowlog;
pub mod usage;

use super::keys;
use crate::state::command::{Categories, Group};

/// A command here is `@admin` and `@dangerous` unless it declares other categories.
pub const GROUP: Group = Group {
    name: "server",
    title: "Server",
    categories: Categories::ADMIN.union(Categories::DANGEROUS),
    commands: &[
        keys::database::COMMANDS,
        server::COMMANDS,
        save::COMMANDS,
        backup::COMMANDS,
        keys::dump::DEBUG_COMMANDS,
        acl::COMMANDS,
        config::COMMANDS,
        info::COMMANDS,
        keys::object::MEMORY_COMMANDS,
        memory::COMMANDS,
        command::COMMANDS,
        slowlog::COMMANDS,
        latency::COMMANDS,
        hot_keys::COMMANDS,
        usage::COMMANDS,
        replication::COMMANDS,
    ],
    primary_only: &[],
    data_type: None,
};
