//! What the server knows of its replicas and its primary. The tasks that talk to them are in
//! `crate::replication`.

mod acks;
pub mod failover;
mod psync;
mod records;
mod refusals;
mod replicas;
mod shutdown_wait;
mod upstream;

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use thermocline_storage::ReplicationId;
use tokio::sync::watch;

pub use self::acks::{AckWait, Confirmation};
pub use self::psync::AcceptedPsync;
pub use self::records::{Record, Records};
pub use self::refusals::Refusals;
pub use self::replicas::{ReplconfOptions, Replica, Replicas, Stage};
pub use self::shutdown_wait::ShutdownWait;
pub use self::upstream::{Phase, Status, Upstream};
use crate::settings::Primary;

/// A connection's role in replication.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Peer {
    Primary,
    Replica,
}

#[derive(Default)]
pub struct Replication {
    pub replicas: Arc<Replicas>,
    /// Present on a replica. Replaced only under the execution lock.
    pub upstream: watch::Sender<Option<Arc<Upstream>>>,
    pub configured: Mutex<Configured>,
    refusals: refusals::Current,
    /// See [`Replication::id_without_stream`].
    first_id: OnceLock<ReplicationId>,
    pub failover: failover::Failover,
    pub shutdown_wait: ShutdownWait,
    pub totals: Totals,
}

impl Replication {
    pub fn upstream(&self) -> Option<Arc<Upstream>> {
        self.upstream.borrow().clone()
    }

    /// The id that `INFO` shows until there is a replication stream. As in Redis, the stream begins
    /// under another id, so nobody can resume from this one.
    pub fn id_without_stream(&self) -> ReplicationId {
        *self.first_id.get_or_init(ReplicationId::random)
    }

    /// The status of the link to `primary`. It is the default within the transaction that names a
    /// new primary, because the link changes only at the commit.
    pub fn status_of(&self, primary: &Primary) -> Status {
        self.upstream()
            .filter(|it| it.primary == *primary)
            .map(|it| it.status())
            .unwrap_or_default()
    }
}

/// The values of the `replicaof` setting that the next start may see if nobody edits the
/// configuration. Seeing one of them, it keeps the role that a command chose.
#[derive(Default)]
pub struct Configured {
    /// The value at start-up. It may come from the command line, and so outlast a `CONFIG REWRITE`.
    pub at_start: Option<Primary>,
    /// The value at start-up, or the one that the latest `CONFIG REWRITE` has saved.
    pub saved: Option<Primary>,
}

#[derive(Default)]
pub struct Totals {
    pub bytes_received: AtomicU64,
    pub bytes_sent: AtomicU64,
    copies: AtomicU64,
    resumptions: AtomicU64,
    resumptions_refused: AtomicU64,
}

impl Totals {
    /// Each total, with its name in `INFO`.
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
        for (_, total) in self.named() {
            total.store(0, Relaxed);
        }
    }
}
