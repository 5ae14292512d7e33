//! The settings that bound one connection: request sizes, unsent replies, idle time and the names
//! that it subscribes to or watches.
//!
//! No connection has a timer of its own, since every request would have to reset it. One clock
//! counts seconds for all connections, and wakes them to check their idle time while `timeout` is
//! set.

pub mod client_memory;
pub mod disk;
pub mod governor;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use thermocline_proto::request::RequestQueue;

use crate::settings::Settings;
use crate::state::command::Outcome;
use crate::state::server::Server;
use crate::state::stats::sample_buffers;

/// A client's subscriptions may take this fraction of `maxmemory`, and so may its watches. Together
/// they stay below what all clients may hold.
const NAMES_MEMORY_SHARE: u64 = 16;

/// What a name takes besides its bytes: its slots in two tables, and its own table of clients.
const NAME_OVERHEAD: usize = 512;

/// The memory that a subscription or a watch takes. The client and the server each keep its name.
pub fn name_weight(name: &[u8]) -> usize {
    NAME_OVERHEAD + 2 * name.len()
}

/// Fails if `weight` is more than one client's subscriptions or watches may take. `what` names them.
pub fn expect_room_for_names(server: &Server, what: &str, weight: usize) -> Outcome {
    let limit = server.settings().maxmemory / NAMES_MEMORY_SHARE;
    if weight as u64 > limit {
        let share = format!("1/{NAMES_MEMORY_SHARE} of maxmemory ({limit} bytes)");
        return Err(format!("ERR a client's {what} may take only {share}").into());
    }
    Ok(())
}

/// Seconds since start-up.
#[derive(Default)]
pub struct Clock(AtomicU64);

/// Advances the [`Clock`], and wakes the connections that have to look at it.
pub async fn keep_time(server: Arc<Server>) {
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        server.clock.0.fetch_add(1, Relaxed);
        sample_buffers(&server);
        // Clients that began to wait before memory became tight have yet to free their buffers.
        if server.settings().timeout > 0 || client_memory::is_tight() {
            for mailbox in server.clients.lock().values() {
                mailbox.wake();
            }
        }
    }
}

/// One connection's view of its limits.
pub struct Limits<'s> {
    server: &'s Server,
    /// A copy, so that requests share no lock to read it.
    settings: Arc<Settings>,
    settings_version: u64,
    active_at: u64,
    over_soft_limit_since: Option<u64>,
}

impl<'s> Limits<'s> {
    pub fn new(server: &'s Server) -> Self {
        Self {
            server,
            settings_version: server.settings_version(),
            settings: server.settings(),
            active_at: server.clock.0.load(Relaxed),
            over_soft_limit_since: None,
        }
    }

    #[inline]
    fn settings(&mut self) -> &Settings {
        let version = self.server.settings_version();
        if self.settings_version != version {
            self.settings_version = version;
            self.settings = self.server.settings();
        }
        &self.settings
    }

    #[inline]
    fn now(&self) -> u64 {
        self.server.clock.0.load(Relaxed)
    }

    #[inline]
    pub fn apply_to(&mut self, requests: &mut RequestQueue) {
        let settings = self.settings();
        requests.set_limits(settings.proto_max_bulk_len, settings.request_bytes_max());
    }

    /// Restarts the client's idle time, after a read or a write.
    #[inline]
    pub fn note_activity(&mut self) {
        self.active_at = self.now();
    }

    #[inline]
    pub fn is_idle_too_long(&mut self) -> bool {
        let timeout = self.settings().timeout;
        timeout > 0 && self.now() - self.active_at > timeout
    }

    /// Whether the unsent replies break `client-output-buffer-limit`. As in Redis, this is asked
    /// whenever the output grows.
    #[inline]
    pub fn is_too_far_behind(&mut self, unsent: u64, is_subscriber: bool) -> bool {
        let limits = &self.settings().output_limits;
        let limit = if is_subscriber { limits.pubsub } else { limits.normal };
        let reaches = |bytes| bytes > 0 && unsent >= bytes;
        let now = self.now();
        if reaches(limit.soft) {
            self.over_soft_limit_since.get_or_insert(now);
        } else {
            self.over_soft_limit_since = None;
        }
        reaches(limit.hard)
            || self.over_soft_limit_since.is_some_and(|since| now - since > limit.soft_seconds)
    }
}
