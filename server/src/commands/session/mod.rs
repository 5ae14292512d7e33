//! Commands about a client's session: its connection, transaction and subscriptions.

pub mod client;
pub mod connection;
pub mod pubsub;
pub mod tracking;
pub mod transaction;

use super::admin;
use crate::state::command::{Categories, Group};

pub const TRANSACTIONS_GROUP: Group = Group {
    name: "transactions",
    title: "Transactions",
    categories: Categories::TRANSACTION,
    commands: &[transaction::COMMANDS],
    primary_only: &[],
    data_type: None,
};

pub const PUBSUB_GROUP: Group = Group {
    name: "pubsub",
    title: "Pub/sub",
    categories: Categories::PUBSUB,
    commands: &[pubsub::COMMANDS],
    primary_only: &[],
    data_type: None,
};

pub const CONNECTION_GROUP: Group = Group {
    name: "connection",
    title: "Connection",
    categories: Categories::CONNECTION,
    commands: &[
        connection::COMMANDS,
        client::COMMANDS,
        client::others::COMMANDS,
        tracking::COMMANDS,
        admin::replication::WAIT_COMMANDS,
    ],
    primary_only: &[],
    data_type: None,
};
