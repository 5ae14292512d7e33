//! The delays that reached `latency-monitor-threshold`, by their cause.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use parking_lot::Mutex;
use thermocline_storage::clock;

const SPIKES_MAX: usize = 160;

#[derive(Default)]
pub struct Events {
    threshold_nanos: AtomicU64,
    pub histories: Mutex<BTreeMap<&'static str, History>>,
}

#[derive(Clone, Default)]
pub struct History {
    /// The worst of each second, oldest first. Never empty.
    pub spikes: VecDeque<Spike>,
    pub millis_max: u64,
}

#[derive(Clone, Copy)]
pub struct Spike {
    pub unix_seconds: u64,
    pub millis: u64,
}

impl Events {
    /// Sets the threshold. With 0, no events are recorded.
    pub(super) fn set_threshold(&self, millis: u64) {
        let nanos = if millis == 0 { u64::MAX } else { millis.saturating_mul(1_000_000) };
        self.threshold_nanos.store(nanos, Relaxed);
    }

    #[inline]
    pub(super) fn threshold_nanos(&self) -> u64 {
        self.threshold_nanos.load(Relaxed)
    }

    /// Awaits `wait`, and records the delay under `event` if it reaches the threshold.
    pub async fn time<T>(&self, event: &'static str, wait: impl Future<Output = T>) -> T {
        let started = (self.threshold_nanos() < u64::MAX).then(Instant::now);
        let result = wait.await;
        if let Some(started) = started {
            self.note(event, started.elapsed().as_nanos() as u64);
        }
        result
    }

    pub(super) fn note(&self, event: &'static str, nanos: u64) {
        if nanos < self.threshold_nanos() {
            return;
        }
        let mut histories = self.histories.lock();
        let (unix_seconds, millis) = (clock() / 1000, nanos / 1_000_000);
        let History { spikes, millis_max } = histories.entry(event).or_default();
        *millis_max = millis.max(*millis_max);
        match spikes.back_mut() {
            Some(last) if last.unix_seconds == unix_seconds => {
                last.millis = last.millis.max(millis)
            }
            _ => spikes.push_back(Spike { unix_seconds, millis }),
        }
        if spikes.len() > SPIKES_MAX {
            spikes.pop_front();
        }
    }
}
