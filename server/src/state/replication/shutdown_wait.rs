//! A shutdown's wait for replicas, so that a planned stop loses no write to a failover.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::state::pause::Scope;
use crate::state::server::Server;

const POLL: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct ShutdownWait {
    is_waiting: AtomicBool,
    is_skipped: AtomicBool,
}

impl ShutdownWait {
    /// Skips the wait, or ends it early, for `SHUTDOWN NOW`.
    pub fn skip(&self) {
        self.is_skipped.store(true, Relaxed);
    }

    /// Cancels the shutdown, for `SHUTDOWN ABORT`. Tells whether a shutdown was waiting.
    pub fn abort(&self) -> bool {
        self.is_waiting.swap(false, Relaxed)
    }

    /// Holds back writes until the replicas have caught up or `shutdown-timeout` has passed, and
    /// tells whether the shutdown is still wanted. The pause is left on.
    pub async fn wait(&self, server: &Server) -> bool {
        let (patience, started) = (server.settings().shutdown_timeout, Instant::now());
        let (patience, replicas) = (Duration::from_secs(patience), &server.replication.replicas);
        let is_skipped = self.is_skipped.swap(false, Relaxed);
        if patience.is_zero() || is_skipped || replicas.online().count() == 0 {
            return true;
        }
        let end = {
            let Some(mut locked) = server.scripting.stall.lock(&server.store) else { return true };
            // The pause must outlast the wait, and hold until the process has ended.
            server.pause.extend(Scope::Writes, patience + Duration::from_secs(60));
            let end = locked.history().map_or(0, |history| history.offset);
            replicas.ask_for_acks(&mut locked, end);
            end
        };
        self.is_waiting.store(true, Relaxed);
        tracing::info!("waiting for replicas to catch up before shutting down");
        let lags = || replicas.online().any(|it| it.is_modern && it.progress().applied < Some(end));
        while lags() && self.is_waiting.load(Relaxed) && !self.is_skipped.swap(false, Relaxed) {
            if started.elapsed() > patience {
                tracing::warn!("a replica is still behind after shutdown-timeout");
                break;
            }
            tokio::time::sleep(POLL).await;
        }
        if self.is_waiting.swap(false, Relaxed) {
            return true;
        }
        tracing::info!("the shutdown was aborted");
        false
    }
}
