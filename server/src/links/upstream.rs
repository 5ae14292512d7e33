//! What a replica knows of its primary.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use parking_lot::Mutex;

use crate::mailbox::Mailbox;
use crate::server::Server;
use crate::settings::Primary;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Phase {
    #[default]
    Idle,
    Connecting,
    Handshake,
    Copying,
    Connected,
}

impl Phase {
    /// As in the reply to `ROLE`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Idle => "connect",
            Self::Connecting => "connecting",
            Self::Handshake => "handshake",
            Self::Copying => "sync",
            Self::Connected => "connected",
        }
    }
}

#[derive(Clone, Copy, Default)]
pub struct Status {
    pub phase: Phase,
    pub heard_at: Option<Instant>,
    /// When the link was last up.
    pub down_since: Option<Instant>,
    pub copied_bytes: u64,
    /// Unknown for a copy that ends with a mark.
    pub copy_len: Option<u64>,
    /// The link's thread has nothing to do but wait for the primary.
    pub(super) starved_since: Option<Instant>,
}

/// One order to follow a primary, over however many connections. The next order has its own, so
/// that a link which is still ending cannot report for its successor.
pub struct Upstream {
    pub primary: Primary,
    pub(super) status: Mutex<Status>,
    /// The connection, while it is up.
    pub(super) mailbox: Mutex<Option<Arc<Mailbox>>>,
    /// Set and heeded under the execution lock.
    is_revoked: AtomicBool,
}

impl Upstream {
    pub(super) fn new(primary: Primary, down_since: Option<Instant>) -> Self {
        let status = Status { down_since, ..Status::default() }.into();
        Self { primary, status, mailbox: Mutex::default(), is_revoked: AtomicBool::new(false) }
    }

    pub fn status(&self) -> Status {
        *self.status.lock()
    }

    pub(super) fn enter(&self, server: &Server, phase: Phase) {
        let mut status = self.status.lock();
        let heard_at = Some(Instant::now());
        let down_since =
            if status.phase == Phase::Connected { heard_at } else { status.down_since };
        *status = Status { phase, heard_at, down_since, ..Status::default() };
        drop(status);
        server.links.review_refusals(server);
    }

    /// From now on nothing that this primary has sent takes effect.
    pub(super) fn revoke(&self, server: &Server) {
        self.is_revoked.store(true, Relaxed);
        if let Some(mailbox) = self.mailbox.lock().take() {
            server.disconnect(&mailbox);
        }
        self.enter(server, Phase::Idle);
    }

    pub(super) fn is_revoked(&self) -> bool {
        self.is_revoked.load(Relaxed)
    }
}
