//! Becoming a replica or a primary, and staying so across a restart.
//!
//! After a restart, a promoted server that went back to its `replicaof` setting would lose all
//! writes since its promotion, and a replica that came back as a primary would accept writes that
//! no other server has. So a change of role is recorded in a file in the data directory, the
//! *note*, together with the setting that it overrides. The note applies for as long as that
//! setting stays the same.

use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context as _, Result, anyhow};
use thermocline_storage::{
    Intent, Locked, LockedTxn, RoleChange, Session, Stop, Store, keyspace, sync_directory,
};

use crate::settings::{Primary, Settings, text_file};
use crate::state::command::Context;
use crate::state::replication::{Configured, Upstream};
use crate::state::server::Server;

const NOTE: &str = "REPLICAOF";

const UNBLOCKED: &str = "UNBLOCKED force unblock from blocking operation, instance state changed \
    (master -> replica?)";

fn note_path(store: &Store) -> PathBuf {
    store.path().join(NOTE)
}

fn remove_note(store: &Store) -> Result<()> {
    let path = note_path(store);
    match fs::remove_file(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        removed => removed.with_context(|| format!("cannot remove {path:?}"))?,
    }
    Ok(sync_directory(store.path())?)
}

fn line(primary: &Option<Primary>) -> String {
    primary.as_ref().map_or("no one".into(), Primary::to_string)
}

/// Writes the note: a line for the current role, and then one for each configured `replicaof` value
/// that the role overrides. If it overrides none, the note is removed.
fn write_note(server: &Server, primary: &Option<Primary>) -> Result<()> {
    let (path, configured) = (note_path(&server.store), server.replication.configured.lock());
    let Configured { at_start, saved } = &*configured;
    let settings =
        [saved].into_iter().chain((at_start.is_some() && at_start != saved).then_some(at_start));
    let overridden: Vec<_> = settings.filter(|setting| *setting != primary).collect();
    if overridden.is_empty() {
        return remove_note(&server.store);
    }
    let text =
        [primary].into_iter().chain(overridden).map(|it| line(it) + "\n").collect::<String>();
    text_file::replace(&path, text.as_bytes(), 0o644)
        .with_context(|| format!("cannot write {path:?}"))
}

fn read_note(store: &Store) -> Result<Vec<Option<Primary>>> {
    let path = note_path(store);
    let text = match fs::read(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        text => text.with_context(|| format!("cannot read {path:?}"))?,
    };
    let lines = text_file::lines(&text).map(|line| &text[line]).filter(|it| !it.is_empty());
    let roles: Result<_, _> = lines.map(Primary::parse_line).collect();
    roles.map_err(|_| anyhow!("{path:?} is damaged: remove it to go by the setting replicaof"))
}

/// Keeps a stopped server from following its primary at the next start, since the primary's full
/// copy would replace the data that was just imported.
pub fn forget_primary(store: &Store, settings: &Settings) -> Result<()> {
    match read_note(store)?.split_first() {
        Some((Some(primary), _)) => {
            remove_note(store)?;
            tracing::warn!("the last 'REPLICAOF {primary}' no longer holds");
        }
        Some((None, overridden)) if overridden.contains(&settings.replicaof) => return Ok(()),
        _ => {}
    }
    if let Some(primary) = &settings.replicaof {
        tracing::warn!("remove 'replicaof {primary}', or that server's data replaces the import");
    }
    Ok(())
}

/// Takes the role that the server starts with, before anything can write.
pub fn assume(server: &Server) -> Result<()> {
    let configured = server.settings().replicaof.clone();
    *server.replication.configured.lock() =
        Configured { at_start: configured.clone(), saved: configured.clone() };
    let primary = match read_note(&server.store)?.split_first() {
        Some((chosen, overridden)) if overridden.contains(&configured) => {
            let (command, setting) = (line(chosen), line(&configured));
            tracing::warn!("the last 'REPLICAOF {command}' overrides 'replicaof {setting}'");
            chosen.clone()
        }
        _ => write_note(server, &configured).map(|()| configured)?,
    };
    switch_unsaved(server, &mut server.store.lock(), primary)
        .map_err(|stop| anyhow!("cannot take the role: {stop:?}"))
}

/// Updates the note after a `CONFIG REWRITE` has put the current role into the configuration file.
pub fn note_rewrite(server: &Server) {
    let primary = server.settings().replicaof.clone();
    server.replication.configured.lock().saved.clone_from(&primary);
    save(server, &primary);
}

/// Changes the role within a command's transaction.
pub fn change(context: &mut Context<'_, '_>, primary: Option<Primary>) {
    let (server, old) = (context.server, context.server.settings());
    save(server, &primary);
    let has_no_data = begin(server, context.txn, &primary);
    context.on_rollback(move |Context { server, txn, .. }| {
        save(server, &old.replicaof);
        server.change_settings(txn, (*old).clone());
    });
    context.client.on_commit(move |server, _| complete(server, primary, has_no_data));
}

/// Changes the role between transactions.
pub fn switch(
    server: &Server,
    locked: &mut Locked<'_>,
    primary: Option<Primary>,
) -> Result<(), Stop> {
    save(server, &primary);
    switch_unsaved(server, locked, primary)
}

/// Writes the note. A failure is only logged, because a full disk must not stop a failover.
/// A node of a cluster has none, since it asks etcd.
fn save(server: &Server, primary: &Option<Primary>) {
    if server.cluster().is_none()
        && let Err(error) = write_note(server, primary)
    {
        tracing::warn!("the new role may not outlast a restart: {error:#}");
    }
}

fn switch_unsaved(
    server: &Server,
    locked: &mut Locked<'_>,
    primary: Option<Primary>,
) -> Result<(), Stop> {
    let has_no_data = locked.run(&mut Session::default(), Intent::Read, |txn| {
        Ok::<_, Stop>(begin(server, txn, &primary))
    })?;
    complete(server, primary, has_no_data);
    Ok(())
}

/// Makes the part of a role change that belongs to the transaction.
///
/// Returns whether the server has neither keys nor an offset in a stream, and so must wait for its
/// first copy. The copy of an empty primary gives it an offset, which is saved with the data.
fn begin(server: &Server, txn: &mut LockedTxn<'_>, primary: &Option<Primary>) -> bool {
    txn.replication().change_role(if primary.is_some() {
        RoleChange::Follow
    } else {
        RoleChange::Lead
    });
    let mut settings = Settings::clone(&server.settings());
    settings.replicaof.clone_from(primary);
    server.change_settings(txn, settings);
    txn.history().is_none()
        && (0..txn.database_count()).all(|db| keyspace::key_counts(txn, db).keys == 0)
}

/// Ends the links of the old role and starts those of the new. It must run within the same hold of
/// the lock as the commit.
fn complete(server: &Server, primary: Option<Primary>, has_no_data: bool) {
    let (replication, old) = (&server.replication, server.replication.upstream());
    let down_since = old.as_ref().and_then(|old| {
        old.revoke(server);
        old.status().down_since
    });
    match (&primary, old) {
        (Some(primary), old) => {
            tracing::info!("now a replica of {primary}");
            if old.is_none() {
                server.waiters.dismiss_all(UNBLOCKED);
            }
        }
        (None, Some(_)) => {
            tracing::info!("now a primary");
            drop_replicas(server);
        }
        (None, None) => {}
    }
    let upstream = primary.map(|primary| Upstream::new(primary, down_since, has_no_data));
    replication.upstream.send_replace(upstream.map(Arc::new));
    replication.review_refusals(server);
}

/// Disconnects every replica, so that each learns the stream's new id as it reconnects. The caller
/// must hold the execution lock.
pub(super) fn drop_replicas(server: &Server) {
    let dropped = std::mem::take(&mut *server.replication.replicas.all.lock());
    for replica in dropped.values() {
        server.disconnect(&replica.mailbox);
    }
}
