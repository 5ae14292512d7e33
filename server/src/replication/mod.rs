//! Replication's connections, in Redis's protocol.
//!
//! As a primary, the server hands a connection that asks for the stream to [`feed`]. As a replica,
//! it keeps one link to its primary, in [`follow`]. A replica may have replicas of its own.

mod acks;
mod copy;
pub mod failover;
mod farewell;
mod feeding;
mod following;
mod handshake;
mod intake;
mod receiving;
mod refusals;
mod replicas;
pub mod role;
mod upstream;
mod vetting;

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use thermocline_storage::ReplicationId;
use tokio::sync::watch;

pub use self::acks::{AckWait, Confirmation};
pub use self::farewell::Farewell;
pub use self::feeding::{Order, feed};
pub use self::following::follow;
pub use self::refusals::{Refusals, admit};
pub use self::replicas::{Replicas, Wishes};
pub use self::upstream::{Phase, Status, Upstream};
use crate::settings::Primary;

/// How often a link looks at its timeouts, which may be changed while it waits.
const TICK: Duration = Duration::from_millis(200);

/// How often a side that has nothing else to say shows that it is alive.
const HEARTBEAT: Duration = Duration::from_secs(1);

/// The length of the mark that ends a copy of unknown length.
const MARK_LEN: usize = 40;

/// What a connection is to replication.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Peer {
    Primary,
    Replica,
}

#[derive(Default)]
pub struct Links {
    pub replicas: Arc<Replicas>,
    /// Present on a replica. Replaced only under the execution lock.
    upstream: watch::Sender<Option<Arc<Upstream>>>,
    configured: Mutex<role::Configured>,
    refusals: refusals::Current,
    /// Names the data while it has no stream.
    first_id: OnceLock<ReplicationId>,
    pub failover: failover::Failover,
    pub farewell: Farewell,
    pub totals: Totals,
}

impl Links {
    pub fn upstream(&self) -> Option<Arc<Upstream>> {
        self.upstream.borrow().clone()
    }

    /// As in Redis, a stream begins under another id, so nobody can resume from this one.
    pub fn id_without_stream(&self) -> ReplicationId {
        *self.first_id.get_or_init(ReplicationId::random)
    }

    /// Within a transaction the setting may be ahead of the link, which changes at the commit.
    pub fn status_of(&self, primary: &Primary) -> Status {
        self.upstream()
            .filter(|it| it.primary == *primary)
            .map(|it| it.status())
            .unwrap_or_default()
    }
}

#[derive(Default)]
pub struct Totals {
    bytes_received: AtomicU64,
    bytes_sent: AtomicU64,
    copies: AtomicU64,
    resumptions: AtomicU64,
    resumptions_refused: AtomicU64,
}

impl Totals {
    /// Under their names in `INFO`.
    pub fn named(&self) -> [(&'static str, &AtomicU64); 5] {
        [
            ("total_net_repl_input_bytes", &self.bytes_received),
            ("total_net_repl_output_bytes", &self.bytes_sent),
            ("sync_full", &self.copies),
            ("sync_partial_ok", &self.resumptions),
            ("sync_partial_err", &self.resumptions_refused),
        ]
    }

    pub fn reset(&self) {
        self.named().iter().for_each(|(_, total)| total.store(0, Relaxed));
    }
}
