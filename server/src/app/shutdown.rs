//! Shutting down: waiting for replicas, saving, closing the store and ending the process.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::runtime::Runtime;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::App;
use super::signals::Signals;
use crate::state::clients::pause::Scope;
use crate::state::server::Server;
use crate::state::shutdown::{ask, wants_save};
use crate::sys::process::exit_now;
use crate::{archive, cluster, dump_files, replication};

/// How long clients are paused for the final save: in effect for ever, since only the save's
/// outcome may end the pause.
const SAVE_PAUSE: Duration = Duration::from_secs(365 * 86_400);

/// Returns once a signal or `SHUTDOWN` has asked for a shutdown that can no longer be cancelled.
pub async fn wait_until_final(server: &Arc<Server>, signals: &mut Signals) {
    loop {
        tokio::select! {
            options = signals.next(server) => {
                // A signal implies `FORCE`, so a failed save does not cancel the shutdown. The data
                // is safe without a dump, and a service manager cannot be refused.
                ask(server, |name| name == "force" || options.contains(&name));
            }
            () = server.shutdown.requested() => {}
        }
        tokio::select! {
            // A second signal does not wait for replicas.
            _ = signals.next(server) => {
                server.saves.want_at_exit(wants_save(server));
                return;
            }
            may_stop = prepare(server) => if may_stop { return },
        }
    }
}

/// Waits for the replicas and then saves, if that is wanted. Tells whether the server may stop.
async fn prepare(server: &Arc<Server>) -> bool {
    cluster::failover::step_aside(server).await;
    // If the shutdown is cancelled, a client's earlier `CLIENT PAUSE` must be restored. A
    // failover's pause is kept separately, and needs no restoring.
    let earlier_pause = server.pause.remaining().filter(|_| !server.replication.failover.is_on());
    let started = Instant::now();
    let may_stop = replication::wait_for_replicas(server).await && save(server).await;
    if !may_stop {
        server.saves.want_at_exit(false);
        server.scripting.stall.passed().await;
        let _locked = server.store.lock();
        server.pause.end();
        if let Some((scope, length)) = earlier_pause {
            server.pause.extend(scope, length.saturating_sub(started.elapsed()));
        }
        server.waiters.release_paused();
        server.shutdown.give_up();
    }
    may_stop
}

/// Saves if that is wanted, and tells whether the server may stop. Clients are paused meanwhile,
/// so that the file lacks no write that was acknowledged.
async fn save(server: &Arc<Server>) -> bool {
    let is_forced = server.shutdown.is_forced();
    if !wants_save(server) {
        return true;
    }
    server.saves.want_at_exit(true);
    server.scripting.stall.passed().await;
    let locked = server.store.lock();
    server.pause.extend(Scope::All, SAVE_PAUSE);
    drop(locked);
    let subject = server.clone();
    let saved = tokio::task::spawn_blocking(move || dump_files::save_in_turn(&subject)).await;
    let Err(error) = saved.unwrap_or_else(|failure| Err(failure.into())) else { return true };
    if is_forced {
        tracing::error!("cannot save, but shutting down all the same: {error:#}");
        server.saves.want_at_exit(false);
    } else {
        tracing::error!("cannot save, so the server goes on running: {error:#}");
    }
    is_forced
}

/// Stops serving, closes the store and ends the process.
pub fn shut_down(app: App) -> ! {
    let App { ticks, server, listening, runtime, service, .. } = app;
    tracing::info!("shutting down");
    service.announce_stopping();
    ticks.stop();
    server.scripting.stall.shut_down();
    stop_listening(&runtime, listening);
    runtime.block_on(server.shutdown.make_final());
    // A long command is not waited for: it was not answered, and is on disk whole or not at all.
    runtime.shutdown_timeout(Duration::from_secs(1));
    let saved = dump_files::save_at_exit(&server);
    if let Err(error) = &saved {
        tracing::error!("{error:#}");
    }
    archive::finish(&server);
    let closed = server.store.close();
    match &closed {
        Ok(()) => tracing::info!("all data is saved"),
        Err(failure) => tracing::error!("the next start has to replay the journal: {failure}"),
    }
    drop(service);
    // A client that sees its socket close may start the next server at once, and at exit the system
    // may close sockets before it frees the directory's lock.
    if let Err(failure) = server.store.release_directory() {
        tracing::debug!("cannot release the data directory: {failure}");
    }
    exit_now((saved.is_err() || closed.is_err()).into())
}

/// Ends the process as a crash would, which recovery and an import are built to survive.
pub fn exit_while_loading(app: App) -> ! {
    tracing::info!("shutting down without saving: loading begins again at the next start");
    stop_listening(&app.runtime, app.listening);
    drop(app.service);
    exit_now(0)
}

/// Frees the ports, and removes the Unix socket.
fn stop_listening(runtime: &Runtime, mut listening: JoinSet<()>) {
    // If every worker is stuck, this times out, and the ports are freed when the process exits.
    let _ = runtime.block_on(async { timeout(Duration::from_secs(2), listening.shutdown()).await });
}
