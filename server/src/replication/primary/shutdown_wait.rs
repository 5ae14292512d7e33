//! A shutdown's wait for replicas, so that a planned stop loses no write to a failover.

use std::time::{Duration, Instant};

use crate::state::clients::pause::Scope;
use crate::state::server::Server;

const POLL: Duration = Duration::from_millis(10);

/// Holds back writes until the replicas have caught up or `shutdown-timeout` has passed, and
/// tells whether the shutdown is still wanted. The pause is left on.
pub async fn wait_for_replicas(server: &Server) -> bool {
    let wait = &server.replication.shutdown_wait;
    let replicas = &server.replication.replicas;
    let patience = Duration::from_secs(server.settings().shutdown_timeout);
    let started = Instant::now();
    let is_skipped = wait.take_skip();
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
    wait.begin();
    tracing::info!("waiting for replicas to catch up before shutting down");
    let lags = || replicas.online().any(|it| it.is_modern && it.progress().applied < Some(end));
    while lags() && wait.is_on() && !wait.take_skip() {
        if started.elapsed() > patience {
            tracing::warn!("a replica is still behind after shutdown-timeout");
            break;
        }
        tokio::time::sleep(POLL).await;
    }
    if wait.end() {
        return true;
    }
    tracing::info!("the shutdown was aborted");
    false
}
