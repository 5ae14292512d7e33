//! Replication's tasks, which speak Redis's protocol. What they share is in `state::replication`.
//!
//! As a primary, the server hands each connection that has sent `PSYNC` to [`feed`]. As a replica,
//! it keeps one link to its primary, in [`follow`]. A replica may have replicas of its own.

mod primary;
mod replica;
pub mod role;

use std::time::Duration;

pub use self::primary::{failover, feed};
pub use self::replica::follow;

/// How often a link looks at its timeouts, which may be changed while it waits.
const TICK: Duration = Duration::from_millis(200);

/// How often a side that has nothing else to say shows that it is alive.
const HEARTBEAT: Duration = Duration::from_secs(1);

/// The length of the mark that ends a copy of unknown length.
const MARK_LEN: usize = 40;
