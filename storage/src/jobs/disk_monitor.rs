//! Measures the disk several times a second, and logs when writes are refused or resume. Its
//! tick also serves to review the claims on keys.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::base::disk::{Disk, Limit};
use crate::engine::store::Store;

const TICK: Duration = Duration::from_millis(100);

pub(crate) struct DiskMonitor {
    store: Arc<Store>,
    /// The limit that the log last said was reached.
    reported: Option<Limit>,
}

impl DiskMonitor {
    pub fn new(store: Arc<Store>) -> Self {
        Self { store, reported: None }
    }

    pub fn run(mut self) {
        let mut pause = TICK;
        while self.store.alarms.disk_monitor.wait(pause) {
            self.store.review_claims();
            let start = Instant::now();
            pause = match self.store.measure_disk() {
                // With many files, measuring takes no more than a twentieth of the time.
                Ok(()) => TICK.max(start.elapsed().min(TICK) * 20),
                Err(failure) => {
                    tracing::warn!("cannot fit the data to the disk: {failure}");
                    50 * TICK
                }
            };
            let limit = self.store.space().limit_reached();
            if limit != self.reported {
                self.reported = limit;
                self.report();
                self.store.alarms.compactor.ring();
            }
        }
    }

    fn report(&self) {
        let Disk { data: data_bytes, free: free_bytes, .. } = self.store.disk();
        let cause = match self.reported {
            None => return tracing::info!(data_bytes, free_bytes, "the disk has room again"),
            Some(Limit::Cap) => "the data has reached maxdisk",
            Some(Limit::Volume) => "the disk is full, or a quota on it is used up",
        };
        tracing::warn!(data_bytes, free_bytes, "{cause}: growing writes are refused");
    }
}
