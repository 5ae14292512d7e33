//! Estimates the hit rate that the hot tier would have at other sizes: the *hit-rate curve*.
//!
//! As in SHARDS (FAST 2015), the rows whose hashes lie below a bound are a sample of a fixed size,
//! in which every reuse of a row shows. But the tier is no plain LRU, so the distance to a reuse does
//! not tell alone whether it would hit. The sample therefore runs through a [`Miniature`] of the tier
//! for each size.
//!
//! Only misses are taken from the sample, and they are set against all lookups. Misses are spread
//! over many rows, whereas the hits would depend on whether a few very hot rows were sampled.

mod miniature;
#[cfg(test)]
mod tests;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU16, AtomicU64};

use parking_lot::Mutex;

use self::miniature::Miniature;
use super::row_weight;
use super::segment::SEGMENT_BYTES;
use crate::base::row::{Identity, Table};
use crate::compression::{Compressor, SHORT_ROW_LEN_MAX, is_eligible};
use crate::hot::mark::{CommandId, Mark};

/// The sizes for which there is an estimate, in multiples of `maxmemory`.
pub const CURVE_FACTORS: [f64; 8] = [0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, 8.0];

/// The index of the present size, whose misses are counted rather than estimated.
const PRESENT: usize = 1;

/// A figure for each of [`CURVE_FACTORS`].
pub type PerFactor<T> = [T; CURVE_FACTORS.len()];

/// What a full tier holds no rows in: the unused parts of its open segments and of the one that it is
/// emptying, and the index's spare slots.
const SLACK: usize = 2 * SEGMENT_BYTES;

/// The number of hashes, by which a [`Point`] is scaled.
const HASHES: f32 = u64::MAX as f32;

/// Where a row's hash lies, from 0 to 1. A sample is the rows up to some point, and a float tells
/// those apart equally well however small that is.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Point(u32);

impl Point {
    #[inline]
    fn of(hash: u64) -> Self {
        Self((hash as f32 / HASHES).to_bits())
    }

    fn is_within(self, rate: f32) -> bool {
        f32::from_bits(self.0) <= rate
    }

    /// A hash that does not depend on the point's magnitude.
    #[inline]
    fn spread(self) -> u64 {
        let product = u64::from(self.0).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        product ^ product >> 32
    }
}

/// Fingerprints of the sampled rows for which another use would change nothing. They spare a hot row
/// the lock and the miniatures.
///
/// A slot has two, since rows that share a place for one would keep displacing each other. Only a holder
/// of the models' lock changes them.
struct Settled(Box<[[AtomicU16; 2]]>);

impl Settled {
    const SLOT_BITS: u32 = 14;

    fn new() -> Self {
        Self((0..1 << Self::SLOT_BITS).map(|_| Default::default()).collect())
    }

    #[inline]
    fn slot_and_fingerprint(&self, point: Point) -> (&[AtomicU16; 2], u16) {
        let hash = point.spread();
        (&self.0[(hash >> (u64::BITS - Self::SLOT_BITS)) as usize], hash as u16 | 1)
    }

    #[inline]
    fn contains(&self, point: Point) -> bool {
        let ([newer, older], fingerprint) = self.slot_and_fingerprint(point);
        (newer.load(Relaxed) == fingerprint) | (older.load(Relaxed) == fingerprint)
    }

    fn insert(&self, point: Point) {
        let ([newer, older], fingerprint) = self.slot_and_fingerprint(point);
        if let displaced @ 1.. = newer.swap(fingerprint, Relaxed) {
            older.store(displaced, Relaxed);
        }
    }

    fn remove(&self, point: Point) {
        let (slot, fingerprint) = self.slot_and_fingerprint(point);
        for place in slot.iter().filter(|place| place.load(Relaxed) == fingerprint) {
            place.store(0, Relaxed);
        }
    }

    fn clear(&self) {
        for place in self.0.as_flattened() {
            place.store(0, Relaxed);
        }
    }
}

/// Learns how far plain rows would shrink in a full tier, by compressing one now and then.
#[derive(Default)]
struct Shrinkage {
    /// The next row to compress, unless it is empty.
    specimen: Vec<u8>,
    /// Sums over the specimens, in which older ones count less.
    plain_bytes: f64,
    stored_bytes: f64,
}

impl Shrinkage {
    const FADING: f64 = 63.0 / 64.0;

    /// What a row would take in a full tier.
    fn weigh(&mut self, identity: Identity<'_>, stored: &[u8]) -> u32 {
        let mut len = stored.len();
        if len <= SHORT_ROW_LEN_MAX && is_eligible(identity.table(), stored) {
            if self.specimen.is_empty() {
                self.specimen.extend_from_slice(stored);
            }
            if self.plain_bytes > 0.0 {
                len = (len as f64 * self.stored_bytes / self.plain_bytes).round() as usize;
            }
        }
        row_weight(identity, len).try_into().unwrap_or(u32::MAX)
    }

    fn learn(&mut self, compressor: &mut Compressor) {
        if !self.specimen.is_empty() {
            let stored_len = compressor.stored_form(Table::Keys, &self.specimen).len();
            self.stored_bytes = self.stored_bytes * Self::FADING + stored_len as f64;
            self.plain_bytes = self.plain_bytes * Self::FADING + self.specimen.len() as f64;
            self.specimen.clear();
        }
    }
}

/// How a row was found in the real tier.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::hot) enum Source {
    Clean,
    /// It is dirty or frozen, and so would be in a tier of any size.
    Unsaved,
}

struct Models {
    miniatures: PerFactor<Miniature>,
    shrinkage: Shrinkage,
    /// The store's count of lookups when the miniatures were last told of it.
    lookups: u64,
    is_off: bool,
}

pub(crate) struct Curve {
    /// No miniature samples a row with a higher hash.
    hash_max: AtomicU64,
    settled: Settled,
    models: Mutex<Models>,
}

impl Curve {
    pub(super) fn new() -> Self {
        let models = Mutex::new(Models::new(0));
        Self { hash_max: u64::MAX.into(), settled: Settled::new(), models }
    }

    /// Whether a use of the row with this hash must go to [`Curve::note_use`]. Few must.
    #[inline]
    pub(in crate::hot) fn wants(&self, hash: u64, user: CommandId) -> bool {
        hash <= self.hash_max.load(Relaxed)
            && user != CommandId::NONE
            && !self.settled.contains(Point::of(hash))
    }

    /// Notes a lookup that has found its row. One that misses gets here too, after the load.
    #[cold]
    pub(in crate::hot) fn note_use(
        &self,
        hash: u64,
        user: CommandId,
        (identity, stored): (Identity<'_>, &[u8]),
        source: Source,
    ) {
        let point = Point::of(hash);
        let models = &mut *self.models.lock();
        let weight = models.shrinkage.weigh(identity, stored);
        let mut is_settled = true;
        for miniature in models.miniatures.iter_mut().filter(|it| it.samples(point)) {
            is_settled &= miniature.look_up(point, weight, user, source, &self.settled);
        }
        if is_settled {
            self.settled.insert(point);
        }
        self.follow_rates(models);
    }

    /// Notes a row that has entered the tier, or has changed, other than by a lookup.
    #[inline]
    pub(super) fn note_stored(&self, hash: u64, row: (Identity<'_>, &[u8]), mark: Mark) {
        if hash <= self.hash_max.load(Relaxed) {
            self.store(Point::of(hash), row, mark);
        }
    }

    #[cold]
    fn store(&self, point: Point, (identity, stored): (Identity<'_>, &[u8]), mark: Mark) {
        let models = &mut *self.models.lock();
        let weight = models.shrinkage.weigh(identity, stored);
        for miniature in models.miniatures.iter_mut().filter(|it| it.samples(point)) {
            if !stored.is_empty() || miniature.holds(point) {
                miniature.store(point, weight, mark, &self.settled);
            }
        }
        self.follow_rates(models);
    }

    fn follow_rates(&self, models: &Models) {
        let rate = models.miniatures.iter().map(Miniature::rate).fold(0.0, f32::max);
        let hash_max = if models.is_off { 0 } else { (rate * HASHES) as u64 };
        // Every lookup reads this, so a needless write would cost the other cores a cache miss.
        if self.hash_max.load(Relaxed) != hash_max {
            self.hash_max.store(hash_max, Relaxed);
        }
    }

    /// Counts rows that have been read from the disk into the real tier.
    pub fn note_loads(&self, rows: u64) {
        self.models.lock().miniatures[PRESENT].count_misses(rows as f64);
    }

    /// Counts reads from the disk that add nothing to the tier, and so recur at any size.
    pub fn note_passing_reads(&self, rows: u64) {
        for miniature in &mut self.models.lock().miniatures {
            miniature.count_misses(rows as f64);
        }
    }

    /// Gives each miniature its bytes for rows, and the store's count of lookups so far. A compressor
    /// is passed if there is a dictionary.
    pub(super) fn update(
        &self,
        rooms: PerFactor<usize>,
        lookups: u64,
        compressor: Option<&mut Compressor>,
    ) {
        let models = &mut *self.models.lock();
        if models.is_off {
            *models = Models::new(lookups);
            self.settled.clear();
        }
        if let Some(compressor) = compressor {
            models.shrinkage.learn(compressor);
        }
        models.count_lookups(lookups);
        for (miniature, room) in models.miniatures.iter_mut().zip(rooms) {
            miniature.resize(room.saturating_sub(SLACK), &self.settled);
        }
        self.follow_rates(models);
    }

    /// Samples nothing until the next [`Curve::update`], which starts afresh.
    pub fn turn_off(&self) {
        let models = &mut *self.models.lock();
        models.is_off = true;
        self.follow_rates(models);
    }

    /// Notes that the store's count of lookups starts again from zero, having reached `lookups`.
    pub fn restart_count(&self, lookups: u64) {
        let models = &mut *self.models.lock();
        models.count_lookups(lookups);
        models.lookups = 0;
    }

    /// Empties the miniatures, as the real tier is being emptied.
    pub fn drop_rows(&self) {
        for miniature in &mut self.models.lock().miniatures {
            miniature.drop_rows();
        }
        self.settled.clear();
    }

    /// The recent hit rates, from 0 to 1, given the store's count of lookups. `None` before the first,
    /// and while the curve is off.
    pub fn hit_rates(&self, lookups: u64) -> Option<PerFactor<f64>> {
        let models = self.models.lock();
        if models.is_off {
            return None;
        }
        let uncounted = lookups.saturating_sub(models.lookups);
        let mut rates = PerFactor::<f64>::default();
        for (rate, miniature) in rates.iter_mut().zip(&models.miniatures) {
            *rate = miniature.hit_rate(uncounted)?;
        }
        // Each estimate has a sampling error of its own, but more memory is never worse.
        for index in (0..PRESENT).rev() {
            rates[index] = rates[index].min(rates[index + 1]);
        }
        for index in PRESENT + 1..rates.len() {
            rates[index] = rates[index].max(rates[index - 1]);
        }
        Some(rates)
    }
}

impl Models {
    fn new(lookups: u64) -> Self {
        let miniatures = std::array::from_fn(|index| Miniature::new(index != PRESENT));
        Self { miniatures, shrinkage: Shrinkage::default(), lookups, is_off: false }
    }

    fn count_lookups(&mut self, lookups: u64) {
        let new = lookups.saturating_sub(self.lookups);
        self.lookups = lookups;
        for miniature in &mut self.miniatures {
            miniature.count_lookups(new);
        }
    }
}
