//! Compresses the journal's pieces as far as the machine can spare the time.
//!
//! Compressing a write takes about half as long as serving it. So beyond a small share of the
//! processors, pieces are sent as they are, unless the location is too slow for that.

use std::time::{Duration, Instant};

const ZSTD_LEVEL: i32 = -1;

/// Compressing may take one part in this many of all the processors' time.
const SHARE_ONE_IN: f64 = 50.0;

/// The unused share that may be saved up is that of so many seconds.
const SAVED_SECONDS_MAX: f64 = 10.0;

pub struct Compression {
    /// The seconds of compressing that each second earns.
    rate: f64,
    /// The seconds that are earned and not yet spent.
    saved: f64,
    at: Instant,
    /// The time spent waiting for the location since the latest round began.
    waited: Duration,
    round_began: Instant,
    is_location_slow: bool,
}

impl Compression {
    pub fn new(cores: usize, now: Instant) -> Self {
        let rate = cores as f64 / SHARE_ONE_IN;
        let (saved, waited) = (rate * SAVED_SECONDS_MAX, Duration::ZERO);
        Self { rate, saved, at: now, waited, round_began: now, is_location_slow: false }
    }

    /// Comes before each round of sending. A location that took most of the last one is slow, and stays
    /// so until it would keep up with pieces that are several times as large.
    pub fn begin_round(&mut self, now: Instant) {
        let round = now - std::mem::replace(&mut self.round_began, now);
        let patience = if self.is_location_slow { round / 8 } else { round / 2 };
        self.is_location_slow = std::mem::take(&mut self.waited) > patience;
    }

    pub fn note_wait(&mut self, time: Duration) {
        self.waited += time;
    }

    /// Either way the result is a zstd frame.
    pub fn compress(&mut self, bytes: &[u8]) -> std::io::Result<Vec<u8>> {
        let started = Instant::now();
        if !self.is_worthwhile(started) {
            return zstd::bulk::compress(bytes, *zstd::compression_level_range().start());
        }
        let compressed = zstd::bulk::compress(bytes, ZSTD_LEVEL);
        self.spend(started.elapsed());
        compressed
    }

    fn is_worthwhile(&mut self, now: Instant) -> bool {
        let earned = self.rate * (now - std::mem::replace(&mut self.at, now)).as_secs_f64();
        self.saved = (self.saved + earned).min(self.rate * SAVED_SECONDS_MAX);
        self.saved > 0.0 || self.is_location_slow
    }

    fn spend(&mut self, time: Duration) {
        if !self.is_location_slow {
            self.saved -= time.as_secs_f64();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of pieces that are compressed in 100 rounds of a second. Each takes 4 ms to compress.
    fn compressed_share(cores: usize, pieces: u32, wait_per_piece: Duration) -> f64 {
        let start = Instant::now();
        let (mut compression, mut compressed) = (Compression::new(cores, start), 0);
        for second in 1..=100 {
            let now = start + Duration::from_secs(second);
            compression.begin_round(now);
            for _ in 0..pieces {
                let is_compressed = compression.is_worthwhile(now);
                compression.spend(Duration::from_millis(4) * u32::from(is_compressed));
                compression.note_wait(wait_per_piece / if is_compressed { 3 } else { 1 });
                compressed += u32::from(is_compressed);
            }
        }
        f64::from(compressed) / f64::from(100 * pieces)
    }

    #[test]
    fn only_a_flood_to_a_fast_location_is_left_uncompressed() {
        let [fast, slow] = [1, 12].map(Duration::from_millis);
        assert_eq!(compressed_share(2, 8, fast), 1.0);
        assert_eq!(compressed_share(32, 80, fast), 1.0);
        assert!((0.12..0.15).contains(&compressed_share(2, 80, fast)));
        assert!(compressed_share(2, 80, slow) > 0.95);
    }

    #[test]
    fn a_piece_that_is_left_uncompressed_is_still_a_frame() {
        let mut rng = fastrand::Rng::with_seed(1);
        let bytes = Vec::from_iter((0..500_000).map(|_| rng.u8(..4)));
        let piece = Compression::new(0, Instant::now()).compress(&bytes).unwrap();
        assert!(piece.len() > bytes.len() * 9 / 10);
        assert_eq!(zstd::bulk::decompress(&piece, bytes.len()).unwrap(), bytes);
    }
}
