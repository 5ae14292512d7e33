//! The hot tier at one size, scaled down to a sample of its rows.
//!
//! It keeps a row's weight and mark, but no value, and decides which rows stay by the tier's own
//! rules. It drops a row at a time where the tier drops a segment.

use std::collections::VecDeque;
use std::ops::RangeInclusive;

use foldhash::HashMap;

use super::{Point, Settled, Source};
use crate::base::units::MB;
use crate::hot::clean::doorkeeper::Doorkeeper;
use crate::hot::clean::segment::Queue;
use crate::hot::clean::shrinking::{is_protected_full, probation_share};
use crate::hot::mark::{CommandId, Mark};

/// The sample is thinned once it has this many rows. Its size is then right to about 2%.
const ROWS_MAX: usize = 3500;

/// The hit rate is that of the latest tallies, each of at least so many lookups in the sample. The most
/// cover about two and a half lookups for each row that the tier holds.
const TALLIES: RangeInclusive<usize> = 4..=16;
const SAMPLED_LOOKUPS_PER_TALLY: f64 = 512.0;

/// Older tallies are left out once the sampling error is this small, since their misses may be those of a
/// tier that was still filling.
const SAMPLING_ERROR_WANTED: f64 = 0.008;

/// The doorkeeper is sized for at most this many bytes. Longer rows count as shorter for it.
const DOORKEEPER_BYTES_MAX: usize = 2 * MB;

/// A new size counts for one part in this many, since the governor's limit swings with checkpoints.
const ROOM_SMOOTHING: f64 = 8.0;

struct Row {
    weight: u32,
    mark: Mark,
    queue: Queue,
}

#[derive(Default)]
struct Order {
    oldest_first: VecDeque<Point>,
    bytes: usize,
}

/// Both figures are for all rows, not just the sample.
#[derive(Clone, Copy, Default)]
struct Tally {
    lookups: f64,
    misses: f64,
}

pub(super) struct Miniature {
    /// Whether its own misses count. Otherwise it only says how far back the real ones do.
    estimates_misses: bool,
    /// The share of all rows that it samples.
    rate: f32,
    /// The bytes of the tier that it stands for, once they are known.
    room: Option<f64>,
    rows: HashMap<Point, Row>,
    orders: [Order; 2],
    has_been_full: bool,
    is_protected_full: bool,
    doorkeeper: Doorkeeper,
    earlier: VecDeque<Tally>,
    current: Tally,
}

impl Miniature {
    pub fn new(estimates_misses: bool) -> Self {
        Self {
            estimates_misses,
            rate: 1.0,
            room: None,
            rows: HashMap::default(),
            orders: Default::default(),
            has_been_full: false,
            is_protected_full: false,
            doorkeeper: Doorkeeper::default(),
            earlier: VecDeque::new(),
            current: Tally::default(),
        }
    }

    pub fn rate(&self) -> f32 {
        self.rate
    }

    pub fn samples(&self, point: Point) -> bool {
        point.is_within(self.rate)
    }

    pub fn holds(&self, point: Point) -> bool {
        self.rows.contains_key(&point)
    }

    /// Tells whether the row is now held, and as well marked as it can be.
    pub fn look_up(
        &mut self,
        point: Point,
        weight: u32,
        user: CommandId,
        source: Source,
        settled: &Settled,
    ) -> bool {
        if let Some(row) = self.reweigh(point, weight) {
            row.mark = row.mark.after_use(user);
            return row.mark == Mark::REUSED;
        }
        if source == Source::Clean && self.estimates_misses {
            self.count_misses(1.0 / f64::from(self.rate));
        }
        let has_returned = self.has_been_full && self.has_seen(point, weight);
        let mark = if has_returned { Mark::REUSED } else { Mark::UNUSED.after_use(user) };
        self.add(point, Row { weight, mark, queue: Queue::Probation }, settled);
        false
    }

    /// `mark` is the real tier's. Whether the row was reused there says nothing about this size.
    pub fn store(&mut self, point: Point, weight: u32, mark: Mark, settled: &Settled) {
        if self.reweigh(point, weight).is_some() {
            self.shrink(settled);
        } else {
            let mark = if mark == Mark::UNUSED { mark } else { Mark::USED };
            self.add(point, Row { weight, mark, queue: Queue::Probation }, settled);
        }
    }

    fn reweigh(&mut self, point: Point, weight: u32) -> Option<&mut Row> {
        let row = self.rows.get_mut(&point)?;
        let order = &mut self.orders[row.queue as usize];
        order.bytes = order.bytes - row.weight as usize + weight as usize;
        row.weight = weight;
        Some(row)
    }

    fn has_seen(&mut self, point: Point, weight: u32) -> bool {
        let held = self.orders.iter().map(|order| order.bytes).sum::<usize>();
        let divisor = held.div_ceil(DOORKEEPER_BYTES_MAX).max(1);
        self.doorkeeper.has_seen(point.spread(), weight as usize / divisor, held / divisor)
    }

    fn add(&mut self, point: Point, row: Row, settled: &Settled) {
        let order = &mut self.orders[row.queue as usize];
        order.oldest_first.push_back(point);
        order.bytes += row.weight as usize;
        self.rows.insert(point, row);
        self.shrink(settled);
        while self.rows.len() >= ROWS_MAX {
            self.thin();
        }
    }

    /// The bytes of the real queue that this one stands for.
    fn bytes_in(&self, queue: Queue) -> usize {
        (self.orders[queue as usize].bytes as f64 / f64::from(self.rate)) as usize
    }

    fn bytes(&self) -> usize {
        self.bytes_in(Queue::Probation) + self.bytes_in(Queue::Protected)
    }

    fn shrink(&mut self, settled: &Settled) {
        let Some(limit) = self.room.map(|room| room as usize) else { return };
        while self.bytes() > limit {
            self.has_been_full = true;
            let on_probation = self.bytes_in(Queue::Probation);
            self.is_protected_full = is_protected_full(on_probation, limit, self.is_protected_full);
            let takes_protected =
                on_probation <= probation_share(limit) && self.bytes_in(Queue::Protected) > 0;
            let queue = if takes_protected { Queue::Protected } else { Queue::Probation };
            settled.remove(self.keep_or_drop_oldest(queue));
        }
    }

    fn keep_or_drop_oldest(&mut self, queue: Queue) -> Point {
        let order = &mut self.orders[queue as usize];
        let point = order.oldest_first.pop_front().expect("a queue with bytes has rows");
        let row = self.rows.get_mut(&point).expect("a queued row is held");
        order.bytes -= row.weight as usize;
        if row.mark.is_kept(queue == Queue::Probation && self.is_protected_full) {
            row.mark = Mark::UNUSED;
            row.queue = Queue::Protected;
            let protected = &mut self.orders[Queue::Protected as usize];
            protected.oldest_first.push_back(point);
            protected.bytes += row.weight as usize;
        } else {
            self.rows.remove(&point);
        }
        point
    }

    /// Samples fewer rows from now on, and forgets the others.
    fn thin(&mut self) {
        self.rate *= 7.0 / 8.0;
        for Order { oldest_first, bytes } in &mut self.orders {
            oldest_first.retain(|point| {
                let stays = point.is_within(self.rate);
                if !stays && let Some(row) = self.rows.remove(point) {
                    *bytes -= row.weight as usize;
                }
                stays
            });
        }
    }

    pub fn resize(&mut self, room: usize, settled: &Settled) {
        let old = self.room.unwrap_or(room as f64);
        let room = old + (room as f64 - old) / ROOM_SMOOTHING;
        self.room = Some(room);
        self.shrink(settled);
        // Too few rows fill it once rows have grown, or the tier has shrunk. Each row that joins the
        // sample misses once without cause, so few join at a time.
        let is_full = self.bytes() as f64 > room * 63.0 / 64.0;
        if is_full && self.rows.len() < ROWS_MAX / 2 && self.rate < 1.0 {
            self.rate = (self.rate * 17.0 / 16.0).min(1.0);
            settled.clear();
        }
    }

    pub fn drop_rows(&mut self) {
        *self = Self {
            rate: self.rate,
            room: self.room,
            earlier: std::mem::take(&mut self.earlier),
            current: self.current,
            ..Self::new(self.estimates_misses)
        };
    }

    pub fn count_misses(&mut self, misses: f64) {
        self.current.misses += misses;
    }

    /// The misses among these lookups must have been counted.
    pub fn count_lookups(&mut self, lookups: u64) {
        self.current.lookups += lookups as f64;
        if self.current.lookups * f64::from(self.rate) >= SAMPLED_LOOKUPS_PER_TALLY {
            if self.earlier.len() == *TALLIES.end() {
                self.earlier.pop_front();
            }
            self.earlier.push_back(std::mem::take(&mut self.current));
        }
    }

    /// `uncounted` is the lookups since [`Miniature::count_lookups`].
    pub fn hit_rate(&self, uncounted: u64) -> Option<f64> {
        let Tally { mut lookups, mut misses } = self.current;
        lookups += uncounted as f64;
        for (taken, tally) in self.earlier.iter().rev().enumerate() {
            let error = (misses / f64::from(self.rate)).sqrt() / lookups;
            if taken >= *TALLIES.start() && error <= SAMPLING_ERROR_WANTED {
                break;
            }
            lookups += tally.lookups;
            misses += tally.misses;
        }
        (lookups > 0.0).then(|| (1.0 - misses / lookups).max(0.0))
    }
}
