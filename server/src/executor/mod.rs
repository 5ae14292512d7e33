//! Runs one client's requests, in order, on the connection's own task.
//!
//! Storage's [`driver`] does the running and retrying. It is given a `Pipeline` for the requests,
//! a `Turn` for a blocked command, and a `Worker` that says how a connection's task waits.

mod accounts;
mod admitting;
mod lockless;
mod mail;
mod memory;
mod pipeline;
mod sharing;
mod stray_http;
mod waiting;
mod warming;
mod worker;

use thermocline_proto::request::RequestQueue;
use thermocline_storage::Session;
use thermocline_storage::driver::{self, LookAhead};
use tokio::sync::SemaphorePermit;

use self::accounts::Stopwatch;
use self::pipeline::Pipeline;
use self::waiting::Wait;
pub use self::warming::note_rest;
use crate::state::clients::Client;
use crate::state::clients::output::Output;
use crate::state::limits::client_memory::Holding;
use crate::state::server::Server;

pub struct Executor<'s> {
    pub server: &'s Server,
    pub client: Client,
    pub session: Session,
    pub requests: RequestQueue,
    pub output: Output,
    /// The client has fallen too far behind its pushes, and must be dropped without a reply.
    pub is_lagging: bool,
    /// The client's share of the memory for requests read back from a spool, held while one runs.
    pub restored: Option<SemaphorePermit<'static>>,
    pub wait: Wait,
    holding: Holding,
    /// The index of the request that runs next.
    next: usize,
    /// `CLIENT REPLY` has turned off the reply to the request before `next`.
    is_muted: bool,
    stopwatch: Stopwatch,
    look_ahead: LookAhead,
    /// How many more commands that may write are not even tried in a shared hold.
    sharing_pause: u8,
}

impl<'s> Executor<'s> {
    pub fn new(server: &'s Server, client: Client) -> Self {
        server.clients.lock().insert(client.id(), client.mailbox.clone());
        Self {
            server,
            holding: Holding::new(client.mailbox.clone()),
            restored: None,
            client,
            session: Session::default(),
            requests: RequestQueue::default(),
            output: Output::new(&server.data_path),
            is_lagging: false,
            wait: Wait::default(),
            next: 0,
            is_muted: false,
            stopwatch: Stopwatch::default(),
            look_ahead: LookAhead::default(),
            sharing_pause: 0,
        }
    }

    #[inline]
    pub fn has_work(&self) -> bool {
        self.next < self.requests.len() && !self.client.is_closing
    }

    /// Forgets the requests that have run.
    pub fn clear(&mut self) {
        self.requests.clear();
        self.next = 0;
        self.look_ahead = LookAhead::default();
    }

    /// Ends the client's wait, watches and subscriptions.
    pub fn withdraw(&mut self) {
        self.wait.abandon(self.server);
        self.client.reset(self.server);
        self.publish();
    }

    /// Lets a lone new request wait for other connections' requests, so that their rows are
    /// prefetched together. See [`warming`].
    #[inline]
    pub async fn gather(&mut self) {
        warming::gather(&self.requests, self.session.db).await;
    }

    /// Runs requests until none is left, one blocks or the replies should be sent.
    pub async fn run(&mut self) {
        while self.can_go_on() {
            // Most mail is collected here, off the lock, where spooling it holds up no other
            // client.
            self.collect_mail();
            Pipeline::new(self).step().await;
            if !self.server.store.journal().is_safe(driver::journal_due(&self.session)) {
                break;
            }
        }
    }

    #[inline]
    fn can_go_on(&self) -> bool {
        self.has_work() && !self.output.is_long() && !self.wait.is_on()
    }
}

impl Drop for Executor<'_> {
    fn drop(&mut self) {
        self.withdraw();
        self.server.clients.lock().remove(&self.client.id());
    }
}
