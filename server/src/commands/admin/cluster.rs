//! The commands that cluster clients send, answered as by a server that is not in a cluster.

use crate::commands::prelude::*;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::control("readonly", 1, |context, _, out| read_from_replica(context, true, out)).fast().in_categories(Categories::CONNECTION).always_served()
        .doc("", "After CLIENT CAPA redirect, has a replica serve reads. Otherwise fails, as in Redis outside a cluster.", ""),
    Command::control("readwrite", 1, |context, _, out| read_from_replica(context, false, out)).fast().in_categories(Categories::CONNECTION).always_served()
        .doc("", "Undoes READONLY.", ""),
];

fn read_from_replica(context: &mut Context<'_, '_>, is_on: bool, out: &mut Output) -> Outcome {
    if !context.client.follows_redirects {
        return Err("ERR This instance has cluster support disabled".into());
    }
    let was_on = std::mem::replace(&mut context.client.reads_from_replica, is_on);
    context.on_rollback(move |context| context.client.reads_from_replica = was_on);
    out.ok();
    Ok(())
}
