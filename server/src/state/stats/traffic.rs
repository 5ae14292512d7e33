//! Connections and bytes, and the figures that have to be sampled: rates and the peak of memory.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::state::server::Server;
use crate::sys::memory;

pub const SAMPLING_TICK: Duration = Duration::from_millis(100);

/// Rates are averaged over this many ticks, as in Redis.
const TICKS_AVERAGED: usize = 16;

/// The largest buffers count as recent for this many seconds, as in Redis.
const PEAK_SECONDS: usize = 8;

#[derive(Default)]
pub struct Traffic {
    pub connections_received: AtomicU64,
    pub connections_rejected: AtomicU64,
    /// Connections that were closed for being too far behind their replies.
    pub connections_lagging: AtomicU64,
    /// Connections that were closed to free memory.
    pub connections_evicted: AtomicU64,
    pub bytes_received: AtomicU64,
    pub bytes_sent: AtomicU64,
    pub reads: AtomicU64,
    pub writes: AtomicU64,
    allocated_peak: AtomicUsize,
    /// The largest input and output buffer of any client in each of the last seconds, oldest first.
    buffer_peaks: Mutex<VecDeque<[usize; 2]>>,
    /// The totals of commands, bytes received and bytes sent, oldest first.
    readings: Mutex<VecDeque<(Instant, [u64; 3])>>,
}

/// Samples the totals from which rates are computed, and the peak of memory.
pub fn take_reading(server: &Server) {
    let traffic = &server.stats.traffic;
    traffic.allocated();
    let mut readings = traffic.readings.lock();
    let commands = server.stats.ledger.lock().commands_processed;
    let totals = [commands, traffic.bytes_received.load(Relaxed), traffic.bytes_sent.load(Relaxed)];
    readings.push_back((Instant::now(), totals));
    if readings.len() > TICKS_AVERAGED + 1 {
        readings.pop_front();
    }
}

/// Records the largest buffers of any client. It must be called once a second.
pub fn sample_buffers(server: &Server) {
    let mut peak = [0; 2];
    for mailbox in server.clients.lock().values() {
        let (input, output) = mailbox.profile.buffer_sizes();
        peak = [peak[0].max(input), peak[1].max(output)];
    }
    let mut peaks = server.stats.traffic.buffer_peaks.lock();
    peaks.push_back(peak);
    if peaks.len() > PEAK_SECONDS {
        peaks.pop_front();
    }
}

impl Traffic {
    #[inline]
    pub fn count_read(&self, bytes: usize) {
        self.reads.fetch_add(1, Relaxed);
        self.bytes_received.fetch_add(bytes as u64, Relaxed);
    }

    #[inline]
    pub fn count_write(&self, bytes: usize) {
        self.writes.fetch_add(1, Relaxed);
        self.bytes_sent.fetch_add(bytes as u64, Relaxed);
    }

    /// The largest input and output buffer that a client had in the last seconds.
    pub fn recent_buffer_peaks(&self) -> [usize; 2] {
        let peaks = self.buffer_peaks.lock();
        std::array::from_fn(|index| peaks.iter().map(|peak| peak[index]).max().unwrap_or(0))
    }

    /// The bytes that are allocated now, and the most that were ever seen to be.
    pub fn allocated(&self) -> (usize, usize) {
        let now = memory::allocated_bytes();
        (now, self.allocated_peak.fetch_max(now, Relaxed).max(now))
    }

    /// Commands, bytes received and bytes sent in a second.
    pub fn rates(&self) -> [f64; 3] {
        let readings = self.readings.lock();
        match (readings.front(), readings.back()) {
            (Some((start, old)), Some((end, new))) if start < end => std::array::from_fn(|index| {
                new[index].saturating_sub(old[index]) as f64 / (*end - *start).as_secs_f64()
            }),
            _ => [0.0; 3],
        }
    }

    pub fn reset(&self) {
        let mut readings = self.readings.lock();
        readings.clear();
        let totals = [
            &self.connections_received,
            &self.connections_rejected,
            &self.connections_lagging,
            &self.connections_evicted,
            &self.bytes_received,
            &self.bytes_sent,
            &self.reads,
            &self.writes,
        ];
        for total in totals {
            total.store(0, Relaxed);
        }
        self.allocated_peak.store(0, Relaxed);
    }
}
