//! The commands that cluster clients send, answered as by a server that is not in a cluster.

use crate::commands::prelude::*;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::control("readonly", 1, no_cluster).fast().in_categories(Categories::CONNECTION).always_served()
        .doc("", "Fails, as in Redis outside a cluster.", ""),
    Command::control("readwrite", 1, no_cluster).fast().in_categories(Categories::CONNECTION).always_served()
        .doc("", "Fails, as in Redis outside a cluster.", ""),
];

fn no_cluster(_: &mut Context<'_, '_>, _: Args<'_>, _: &mut Output) -> Outcome {
    Err("ERR This instance has cluster support disabled".into())
}
