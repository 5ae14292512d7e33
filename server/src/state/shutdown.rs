//! A shutdown until it is final: the wait for replicas and the save, either of which can end it.
//!
//! As in Redis, a client that sent `SHUTDOWN` gets an error if the server goes on. Otherwise its
//! connection closes with the process, so that a script can start the next server at once.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::timeout;

use crate::state::pause::Scope;
use crate::state::server::Server;

pub const FAILED: &str = "ERR Errors trying to SHUTDOWN. Check logs.";

/// The pause around the save is ended by its outcome, and never by the clock.
const SAVE_PAUSE: Duration = Duration::from_secs(365 * 86_400);

const ASKERS_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Default)]
struct Request {
    /// `SAVE` or `NOSAVE`. With neither, as in Redis, the server saves if it has save points.
    saves: Option<bool>,
    /// A failed save does not keep the server running.
    is_forced: bool,
}

#[derive(Default)]
pub struct Shutdown {
    /// The latest request, until it is given up.
    request: Mutex<Option<Request>>,
    requested: Notify,
    /// Set to false again, which counts as a change, whenever a shutdown is given up.
    is_final: watch::Sender<bool>,
}

/// Held by a client that has asked for a shutdown.
pub struct Ticket(watch::Receiver<bool>);

impl Ticket {
    /// Waits until the shutdown is final or given up, and tells whether it is final.
    pub async fn is_final(&mut self) -> bool {
        if !*self.0.borrow() {
            let _ = self.0.changed().await;
        }
        *self.0.borrow()
    }
}

impl Shutdown {
    fn ask(&self, request: Request) -> Ticket {
        let mut current = self.request.lock();
        *current = Some(request);
        self.requested.notify_one();
        Ticket(self.is_final.subscribe())
    }

    pub async fn requested(&self) {
        while self.request.lock().is_none() {
            self.requested.notified().await;
        }
    }

    fn request(&self) -> Request {
        self.request.lock().unwrap_or_default()
    }

    fn give_up(&self) {
        let mut current = self.request.lock();
        *current = None;
        self.is_final.send_replace(false);
    }

    /// Returns once the clients that asked have left their sockets to the end of the process.
    pub async fn make_final(&self) {
        self.is_final.send_replace(true);
        let _ = timeout(ASKERS_PATIENCE, self.is_final.closed()).await;
    }
}

/// Asks for a shutdown. `has_option` tells which of `SHUTDOWN`'s options, in lower case, it has.
pub fn ask(server: &Server, has_option: impl Fn(&str) -> bool) -> Ticket {
    if has_option("now") {
        server.replication.shutdown_wait.skip();
    }
    let saves = (has_option("save") || has_option("nosave")).then(|| !has_option("nosave"));
    server.shutdown.ask(Request { saves, is_forced: has_option("force") })
}

/// Waits for the replicas and then saves, if that is wanted. Tells whether the server may stop.
pub async fn prepare(server: &Arc<Server>) -> bool {
    // A failover keeps its own pause, but one that a client asked for has to be put back.
    let earlier_pause = server.pause.remaining().filter(|_| !server.replication.failover.is_on());
    let started = Instant::now();
    let may_stop = server.replication.shutdown_wait.wait(server).await && save(server).await;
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

pub fn wants_save(server: &Server) -> bool {
    server.shutdown.request().saves.unwrap_or(!server.settings().save.is_empty())
}

/// Clients wait meanwhile, so that the file lacks no write that was acknowledged.
async fn save(server: &Arc<Server>) -> bool {
    let request = server.shutdown.request();
    if !wants_save(server) {
        return true;
    }
    server.saves.want_at_exit(true);
    server.scripting.stall.passed().await;
    let locked = server.store.lock();
    server.pause.extend(Scope::All, SAVE_PAUSE);
    drop(locked);
    let saves = server.saves.clone();
    let saved = tokio::task::spawn_blocking(move || saves.save_in_turn()).await;
    let Err(error) = saved.unwrap_or_else(|failure| Err(failure.into())) else { return true };
    if request.is_forced {
        tracing::error!("cannot save, but shutting down all the same: {error:#}");
        server.saves.want_at_exit(false);
    } else {
        tracing::error!("cannot save, so the server goes on running: {error:#}");
    }
    request.is_forced
}
