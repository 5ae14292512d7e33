//! Replication's tasks, which speak Redis's protocol. What they share is in `state::replication`.
//!
//! As a primary, the server hands each connection that has sent `PSYNC` to [`serve_replica`]. As a
//! replica, it keeps one link to its primary, in [`follow`]. A replica may have replicas of its own.

pub mod peer;
mod primary;
pub mod replica;
pub mod role;
pub mod working_set;

use std::time::Duration;

pub use self::primary::{failover, serve_replica, wait_for_replicas};
pub use self::replica::follow;

/// How often a link checks its timeouts. It polls because `CONFIG SET` may change them.
pub const TICK: Duration = Duration::from_millis(200);

/// The longest that either side of a link stays silent.
pub const HEARTBEAT: Duration = Duration::from_secs(1);

/// A copy whose length is not known in advance ends with a random mark of this many bytes.
const MARK_LEN: usize = 40;
