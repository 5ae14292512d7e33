//! `CONFIG`.

use thermocline_proto::request::Request;

use crate::commands::help::help;
use crate::commands::prelude::*;
use crate::io::tls;
use crate::replication;
use crate::settings::{self, refusal};
use crate::state::acl;
use crate::sys::descriptors;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::control("config|get", -3, get).flags(Flags::ADMIN).always_served()
        .doc("parameter [parameter ...]", "Returns the settings that match patterns.", ""),
    Command::control("config|set", -4, set).flags(Flags::ADMIN).secrets(is_secret).always_served()
        .fans_out("all_nodes", "all_succeeded")
        .doc("parameter value [parameter value ...]", "Changes settings, all or none.", ""),
    // It runs under the lock, since Sentinel sends it within a transaction.
    Command::control("config|rewrite", 2, rewrite).flags(Flags::ADMIN).served_when_stale()
        .fans_out("all_nodes", "all_succeeded")
        .doc("", "Saves the current settings to the file that the server started with.", ""),
    Command::control("config|help", 2, help).uncategorized().always_served()
        .doc("", "Lists the subcommands.", ""),
];

/// Hides the value of a secret setting. Where a setting's name belongs, an unknown word is hidden
/// too, since it may be part of a password.
fn is_secret(request: Request<'_>, index: usize) -> bool {
    if index < 3 {
        return false;
    }
    let name = request.get(index - index % 2).unwrap_or_default();
    !settings::is_known(name) || request.get(index - 1).is_some_and(settings::is_secret)
}

fn get(context: &mut Context<'_, '_>, args: Args<'_>, out: &mut Output) -> Outcome {
    let found = context.server.settings().matching(&args.collect::<Vec<_>>());
    out.map(found.len() as u64);
    for (name, value) in found {
        out.bulk(name);
        out.bulk(value);
    }
    Ok(())
}

fn set(context: &mut Context<'_, '_>, args: Args<'_>, out: &mut Output) -> Outcome {
    let pairs: Vec<_> = args.pairs().ok_or(Error::SYNTAX)?.collect();
    let old = context.server.settings();
    let new = old.with_changes(&pairs)?;

    if new.maxclients > old.maxclients && new.maxclients > descriptors::clients_max() {
        let reason = format!(
            "The operating system is not able to handle the specified number of clients, try with {}",
            descriptors::clients_max()
        );
        return Err(refusal("maxclients", &reason).into());
    }
    // Setting a TLS option reloads the files even if its value is unchanged, which is how a
    // certificate is renewed.
    let mut names = pairs.iter().map(|(name, _)| String::from_utf8_lossy(name).to_lowercase());
    if let Some(name) = names.find(|name| name.starts_with("tls-")) {
        let config = tls::load(&new).map_err(|error| {
            // The cause goes only to the log, since it may reveal what is on the server's disk.
            tracing::warn!("cannot update TLS: {error:#}");
            refusal(&name, "Unable to update TLS configuration. Check server logs.")
        })?;
        let old_config = context.server.tls.replace(config);
        context.on_rollback(move |context| drop(context.server.tls.replace(old_config)));
    }

    if new.requirepass != old.requirepass {
        acl::set_default_password(context, &new.requirepass);
    }
    new.warn_of_unused(&old);
    context.server.change_settings(context.txn, new);
    context.on_rollback(move |context| context.server.change_settings(context.txn, (*old).clone()));
    out.ok();
    Ok(())
}

fn rewrite(context: &mut Context<'_, '_>, _: Args<'_>, out: &mut Output) -> Outcome {
    let mut settings = (*context.server.settings()).clone();
    // A node of a cluster has its role from etcd.
    settings.replicaof.take_if(|_| settings.cluster_enabled);
    let file = settings.file.as_ref().ok_or("ERR The server is running without a config file")?;
    let users = context.server.acl.users();
    settings.rewrite(file, |saved| acl::rewrite::user_edits(saved, &users)).map_err(|error| {
        tracing::warn!("CONFIG REWRITE failed: {error:#}");
        format!("ERR Rewriting config file: {error:#}")
    })?;
    replication::role::note_rewrite(context.server);
    out.ok();
    Ok(())
}
