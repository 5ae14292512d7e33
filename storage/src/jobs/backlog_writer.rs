//! Writes the replication stream to the backlog, and ends a stream that no replica follows.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::engine::store::Store;
use crate::replication::RoleChange;

const TICK: Duration = Duration::from_secs(1);

pub(crate) struct BacklogWriter {
    store: Arc<Store>,
    /// When the stream was last seen to be needed, as by a replica.
    wanted_at: Instant,
}

impl BacklogWriter {
    pub fn new(store: Arc<Store>) -> Self {
        Self { store, wanted_at: Instant::now() }
    }

    pub fn run(mut self) {
        while self.store.replication.writer.wait(TICK) {
            self.store.replication.write();
            if self.store.replication.lifetime_without_replicas().is_none() {
                self.wanted_at = Instant::now();
            } else if self.is_abandoned() {
                let mut locked = self.store.lock();
                // A replica may have come meanwhile.
                if self.is_abandoned() {
                    locked.change_role(RoleChange::End);
                    tracing::info!("dropped the backlog, which no replica has come back for");
                }
            }
        }
    }

    fn is_abandoned(&self) -> bool {
        let lifetime = self.store.replication.lifetime_without_replicas();
        lifetime.is_some_and(|lifetime| self.wanted_at.elapsed() > lifetime + TICK)
    }
}
