//! What the server knows about its own work and its clients.
//!
//! A command costs one reading of the clock and one [`Sample`] in its client's own [`Meter`]. What
//! others can see, the [`Ledger`] and the client's `Profile`, is brought up to date once for each
//! hold of the execution lock, and so before any reply leaves.

mod command_log;
mod errors;
mod events;
mod key_traffic;
mod ledger;
mod meter;
mod monitors;
mod stalls;
mod top_keys;
mod traffic;

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use thermocline_proto::request::Request;
use thermocline_storage::AverageTtls;

use self::command_log::LoggedCommand;
pub use self::command_log::{CommandLog, Excess};
pub use self::errors::ErrorCounts;
pub use self::events::{Events, History};
pub use self::key_traffic::{Charge, Cost, KeyTraffic, Tracking, TrackingOptions};
pub use self::ledger::{Calls, Ledger, Tier, TierLatency};
pub use self::meter::{Meter, Sample};
pub use self::monitors::{Monitors, Trace};
pub use self::stalls::WriteStalls;
pub use self::top_keys::TopKeys;
pub use self::traffic::{SAMPLING_TICK, Traffic, sample_buffers, take_reading};
use crate::settings::Settings;
use crate::state::clients::mailbox::Mailbox;
use crate::state::clients::profile::Census;
use crate::state::command;
use crate::state::server::Server;

pub const TTL_SAMPLING_TICK: Duration = Duration::from_secs(1);

/// Sampling TTLs has to sort the hot tier's new rows, so the sampler then sleeps this many times as
/// long as the sampling took.
const TTL_SAMPLING_REST: u32 = 100;
const TTL_SAMPLING_REST_MAX: Duration = Duration::from_secs(30);

pub struct ServerStats {
    /// Differs at every start, which is how Sentinel notices a restart.
    pub run_id: String,
    pub ledger: Mutex<Ledger>,
    pub traffic: Traffic,
    pub census: Census,
    /// Indexed by [`Excess`].
    command_logs: [Mutex<CommandLog>; 3],
    pub events: Events,
    pub monitors: Monitors,
    pub key_traffic: KeyTraffic,
    pub write_stalls: WriteStalls,
    pub average_ttls: AverageTtls,
    /// The store's count of checkpoints at the last `CONFIG RESETSTAT`.
    pub checkpoints_at_reset: AtomicU64,
    /// The bytes that were allocated before any client had connected.
    pub allocated_at_start: usize,
    /// The lower of the thresholds of the slow log and the latency events. Faster commands skip both.
    notable_nanos: AtomicU64,
    /// The lower of the thresholds for a large request and a large reply.
    notable_bytes: AtomicU64,
}

impl ServerStats {
    pub fn new(settings: &Settings) -> Self {
        let stats = Self {
            run_id: (0..40).map(|_| fastrand::digit(16)).collect(),
            ledger: Mutex::default(),
            traffic: Traffic::default(),
            census: Census::default(),
            command_logs: Default::default(),
            events: Events::default(),
            monitors: Monitors::default(),
            key_traffic: KeyTraffic::default(),
            write_stalls: WriteStalls::default(),
            average_ttls: AverageTtls::default(),
            checkpoints_at_reset: AtomicU64::default(),
            allocated_at_start: crate::sys::memory::allocated_bytes(),
            notable_nanos: AtomicU64::default(),
            notable_bytes: AtomicU64::default(),
        };
        stats.configure(settings);
        stats
    }

    pub fn configure(&self, settings: &Settings) {
        self.events.set_threshold(settings.latency_monitor_threshold);
        let notable = Excess::Time.threshold(settings).min(self.events.threshold_nanos());
        self.notable_nanos.store(notable, Relaxed);
        let notable = Excess::Request.threshold(settings).min(Excess::Reply.threshold(settings));
        self.notable_bytes.store(notable, Relaxed);
    }

    pub fn command_log(&self, excess: Excess) -> MutexGuard<'_, CommandLog> {
        self.command_logs[excess as usize].lock()
    }

    pub fn checkpoints_since_reset(&self, store: &thermocline_storage::Stats) -> u64 {
        store.checkpoints.saturating_sub(self.checkpoints_at_reset.load(Relaxed))
    }

    #[inline]
    fn is_notable(&self, nanos: u64) -> bool {
        nanos >= self.notable_nanos.load(Relaxed)
    }
}

/// Logs a client's request if it, or its reply of `reply_len` bytes, is large.
#[inline]
pub fn note_sizes(server: &Server, client: &Mailbox, request: Request<'_>, reply_len: u64) {
    let bound = reply_len.max(request.encoded_len_bound() as u64);
    if bound >= server.stats.notable_bytes.load(Relaxed) {
        log_sizes(server, client, request, reply_len);
    }
}

#[cold]
fn log_sizes(server: &Server, client: &Mailbox, request: Request<'_>, reply_len: u64) {
    let Ok(command) = command::resolve(request) else { return };
    let settings = server.settings();
    for (excess, len) in
        [(Excess::Request, request.encoded_len() as u64), (Excess::Reply, reply_len)]
    {
        if len >= excess.threshold(&settings) {
            let logged = LoggedCommand::new((command, request), len, client, &settings);
            server.stats.command_log(excess).extend([logged], excess.len_max(&settings));
        }
    }
}

pub fn sample_ttls(server: &Server) {
    let started = Instant::now();
    if let Err(failure) = server.stats.average_ttls.refresh(&server.store) {
        tracing::debug!("cannot sample times to live: {failure}");
    }
    std::thread::sleep((started.elapsed() * TTL_SAMPLING_REST).min(TTL_SAMPLING_REST_MAX));
}
