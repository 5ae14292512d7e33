//! The time during which any writer waited for the disk to catch up.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

#[derive(Default)]
pub struct WriteStalls(Mutex<Tally>);

#[derive(Default)]
struct Tally {
    waiters: usize,
    since: Option<Instant>,
    count: u64,
    ended: Duration,
}

/// One writer's wait, which ends when this is dropped.
pub struct Stalled<'a>(&'a WriteStalls);

impl WriteStalls {
    pub fn join(&self) -> Stalled<'_> {
        let mut tally = self.0.lock();
        tally.waiters += 1;
        if tally.waiters == 1 {
            tally.since = Some(Instant::now());
            tally.count += 1;
        }
        Stalled(self)
    }

    /// Resets the totals. A stall in progress is counted as if it began now.
    pub fn reset(&self) {
        let mut tally = self.0.lock();
        tally.since = tally.since.map(|_| Instant::now());
        tally.count = u64::from(tally.since.is_some());
        tally.ended = Duration::ZERO;
    }

    /// The number of stalls since the start or the reset, and their length, with the current one.
    pub fn totals(&self) -> (u64, Duration) {
        let tally = self.0.lock();
        (tally.count, tally.ended + tally.since.map_or(Duration::ZERO, |since| since.elapsed()))
    }
}

impl Drop for Stalled<'_> {
    fn drop(&mut self) {
        let tally = &mut *self.0.0.lock();
        tally.waiters -= 1;
        if let Some(since) = tally.since.take_if(|_| tally.waiters == 0) {
            tally.ended += since.elapsed();
        }
    }
}
