//! What a replica knows of its primary.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::settings::Primary;
use crate::state::clients::mailbox::Mailbox;
use crate::state::server::Server;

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

#[derive(Clone, Default)]
pub struct Status {
    pub phase: Phase,
    /// The server has no data to serve until a copy has arrived.
    pub awaits_first_copy: bool,
    /// Why the link is down, in one line that shows none of the data and no password.
    pub last_error: Option<Arc<str>>,
    /// Connections that were tried since the link was last up, and in all.
    pub attempts: u64,
    pub attempts_total: u64,
    /// How much of the stream has been handed to the applier.
    pub read_offset: u64,
    /// When the link came up or went down, or else when this primary was chosen.
    pub changed_at: Option<Instant>,
    /// The link's total downtime before `changed_at`.
    earlier_downtime: Duration,
    pub heard_at: Option<Instant>,
    /// When the link was last up.
    pub down_since: Option<Instant>,
    pub copied_bytes: u64,
    /// Unknown for a copy that ends with a mark.
    pub copy_len: Option<u64>,
    /// Since when the link's thread has been idle, waiting for the primary.
    pub starved_since: Option<Instant>,
}

impl Status {
    pub fn downtime(&self) -> Duration {
        let down_at = self.changed_at.filter(|_| self.phase != Phase::Connected);
        self.earlier_downtime + down_at.map_or(Duration::ZERO, |at| at.elapsed())
    }

    fn enter(&mut self, phase: Phase) {
        let now = Some(Instant::now());
        if phase == Phase::Connected {
            self.earlier_downtime = self.downtime();
            self.changed_at = now;
            self.last_error = None;
        } else if self.phase == Phase::Connected {
            self.changed_at = now;
            self.down_since = now;
            self.attempts = 0;
        }
        if phase == Phase::Connecting {
            self.attempts += 1;
            self.attempts_total += 1;
        }
        self.phase = phase;
        self.heard_at = now;
        self.read_offset = 0;
        self.copied_bytes = 0;
        self.copy_len = None;
        self.starved_since = None;
    }
}

/// The state of following the primary that one `REPLICAOF` named, across reconnections. Each role
/// change makes a new `Upstream`, so that a link which is still ending cannot overwrite its
/// successor's status.
pub struct Upstream {
    pub primary: Primary,
    pub status: Mutex<Status>,
    /// The connection, while it is up.
    pub mailbox: Mutex<Option<Arc<Mailbox>>>,
    /// Set and read under the execution lock.
    is_revoked: AtomicBool,
}

impl Upstream {
    pub fn new(primary: Primary, down_since: Option<Instant>, awaits_first_copy: bool) -> Self {
        let changed_at = Some(Instant::now());
        let status =
            Status { awaits_first_copy, changed_at, down_since, ..Status::default() }.into();
        Self { primary, status, mailbox: Mutex::default(), is_revoked: AtomicBool::new(false) }
    }

    pub fn status(&self) -> Status {
        self.status.lock().clone()
    }

    pub fn enter(&self, server: &Server, phase: Phase) {
        self.status.lock().enter(phase);
        server.replication.review_refusals(server);
    }

    /// Closes the link, and keeps whatever this primary has already sent from taking effect.
    pub fn revoke(&self, server: &Server) {
        self.is_revoked.store(true, Relaxed);
        if let Some(mailbox) = self.mailbox.lock().take() {
            server.disconnect(&mailbox);
        }
        self.enter(server, Phase::Idle);
    }

    pub fn is_revoked(&self) -> bool {
        self.is_revoked.load(Relaxed)
    }
}
