//! A request to shut down. It is not final until the wait for replicas and the save have succeeded.
//!
//! As in Redis, a client that sent `SHUTDOWN` gets an error if the server goes on. Otherwise its
//! connection closes with the process, so that a script can start the next server at once.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::timeout;

use crate::state::server::Server;

pub const FAILED: &str = "ERR Errors trying to SHUTDOWN. Check logs.";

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
    /// Whether the shutdown is final. Giving one up sets it to false again, which wakes the
    /// tickets.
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

    pub fn is_forced(&self) -> bool {
        self.request().is_forced
    }

    /// Withdraws the request, so that the clients that made it get an error.
    pub fn give_up(&self) {
        let mut current = self.request.lock();
        *current = None;
        self.is_final.send_replace(false);
    }

    /// Makes the shutdown final. Returns once each client that sent `SHUTDOWN` has left its socket
    /// open for the process's exit to close.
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

pub fn wants_save(server: &Server) -> bool {
    server.shutdown.request().saves.unwrap_or(!server.settings().save.is_empty())
}
