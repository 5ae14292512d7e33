//! The commands by which a client says where its requests may be served.

use super::{DISABLED, member};
use crate::commands::prelude::*;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::control("readonly", 1, |context, _, out| read_from_replica(context, true, out)).fast().in_categories(Categories::CONNECTION).always_served()
        .doc("", "In a cluster, or after CLIENT CAPA redirect, has a replica serve reads.", ""),
    Command::control("readwrite", 1, |context, _, out| read_from_replica(context, false, out)).fast().in_categories(Categories::CONNECTION).always_served()
        .doc("", "Undoes READONLY.", ""),
    Command::control("asking", 1, |context, _, out| member(context.server).map(|_| out.ok())).fast().in_categories(Categories::CONNECTION)
        .doc("", "Has no effect, since slots move whole and no node answers ASK.", ""),
];

fn read_from_replica(context: &mut Context<'_, '_>, is_on: bool, out: &mut Output) -> Outcome {
    if !context.client.follows_redirects && !context.server.settings().cluster_enabled {
        return Err(DISABLED);
    }
    let was_on = std::mem::replace(&mut context.client.reads_from_replica, is_on);
    context.on_rollback(move |context| context.client.reads_from_replica = was_on);
    out.ok();
    Ok(())
}
