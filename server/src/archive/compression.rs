//! Compresses the journal's pieces as far as the machine can spare the time.
//!
//! Compressing a write takes about half as long as serving it. So beyond a small share of the
//! processors, pieces are sent as they are, unless the location is too slow for that.

use std::time::{Duration, Instant};

use super::layout::PIECE_LEN;
use super::objects::CHECKSUM_LEN;

const ZSTD_LEVEL: i32 = -1;

/// Compressing may take one part in this many of all the processors' time.
const SHARE_ONE_IN: f64 = 64.0;

/// The unused share that may be saved up is that of so many seconds.
const SAVED_SECONDS_MAX: f64 = 4.0;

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

    /// Takes the bytes of a piece, and returns its object. That is shorter only if it is compressed.
    pub fn compress(&mut self, bytes: &mut Vec<u8>) -> std::io::Result<Vec<u8>> {
        let started = Instant::now();
        if self.is_worthwhile(started) {
            let compressed = zstd::bulk::compress(bytes, ZSTD_LEVEL)?;
            self.spend(started.elapsed());
            if compressed.len() < bytes.len() {
                bytes.clear();
                return Ok(compressed);
            }
        }
        Ok(std::mem::replace(bytes, Vec::with_capacity(PIECE_LEN + CHECKSUM_LEN)))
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

/// The inverse of [`Compression::compress`], for a piece of `len` bytes.
pub fn decompress(object: Vec<u8>, len: u64) -> std::io::Result<Vec<u8>> {
    if object.len() as u64 == len { Ok(object) } else { zstd::bulk::decompress(&object, PIECE_LEN) }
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
        assert_eq!(compressed_share(2, 7, fast), 1.0);
        assert_eq!(compressed_share(32, 80, fast), 1.0);
        assert!((0.09..0.12).contains(&compressed_share(2, 80, fast)));
        assert!(compressed_share(2, 80, slow) > 0.95);
    }

    #[test]
    fn a_piece_comes_back_whether_or_not_it_was_compressed() {
        let mut rng = fastrand::Rng::with_seed(1);
        for (cores, values, shrinks) in [(2, 0..=1, true), (0, 0..=1, false), (2, 0..=255, false)] {
            let piece = Vec::from_iter((0..500_000).map(|_| rng.u8(values.clone())));
            let mut taken = piece.clone();
            let object = Compression::new(cores, Instant::now()).compress(&mut taken).unwrap();
            assert_eq!((taken.len(), object.len() < piece.len()), (0, shrinks));
            assert_eq!(decompress(object, piece.len() as u64).unwrap(), piece);
        }
    }
}
