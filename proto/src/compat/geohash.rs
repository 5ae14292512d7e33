//! Places on the Earth as Redis stores them: as scores of a sorted set.
//!
//! At each *level* the map is a grid of 2^level by 2^level cells. A cell's *hash* interleaves the
//! bits of its column and its row, the column's first, and a place's score is the hash of its cell at
//! level 26. So the places in any cell have consecutive scores.
//!
//! The order of the floating-point operations is Redis's, so that both give the same digits.

use std::ops::Range;

pub const LEVEL_MAX: u32 = 26;

const LONGITUDE_MAX: f64 = 180.0;

/// Where the Mercator map ends.
const LATITUDE_MAX: f64 = 85.051_128_78;

/// In degrees.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Point {
    pub longitude: f64,
    pub latitude: f64,
}

impl Point {
    pub fn is_on_the_map(self) -> bool {
        self.longitude.abs() <= LONGITUDE_MAX && self.latitude.abs() <= LATITUDE_MAX
    }

    /// The nearest point that lies in a cell of the grid.
    pub fn within_the_grid(self) -> Self {
        let inside = |degrees: f64, max: f64| degrees.clamp(-max, max - 1e-9);
        Self {
            longitude: inside(self.longitude, LONGITUDE_MAX),
            latitude: inside(self.latitude, LATITUDE_MAX),
        }
    }

    pub fn score(self) -> f64 {
        Cell::around(self, LEVEL_MAX).hash() as f64
    }

    /// The middle of a score's cell. Any score gives some place, as it does in Redis on x86-64.
    #[inline]
    pub fn of_score(score: f64) -> Self {
        let hash = match score {
            ..0.0 => score as i64 as u64,
            _ if score < u64::MAX as f64 => score as u64,
            _ => 0,
        };
        let cell = Cell { column: even_bits(hash >> 1), row: even_bits(hash), level: LEVEL_MAX };
        let middle = |span: Range<f64>, max: f64| ((span.start + span.end) / 2.0).clamp(-max, max);
        Self {
            longitude: middle(cell.longitudes(), LONGITUDE_MAX),
            latitude: middle(cell.latitudes(), LATITUDE_MAX),
        }
    }

    /// The standard geohash, whose grid reaches the poles. Its last digit is always zero.
    pub fn to_text(self) -> [u8; 11] {
        const DIGITS: &[u8; 32] = b"0123456789bcdefghjkmnpqrstuvwxyz";
        let row = index(self.latitude, 90.0, LEVEL_MAX);
        let hash = Cell { row, ..Cell::around(self, LEVEL_MAX) }.hash() >> 2 << 5;
        std::array::from_fn(|digit| DIGITS[(hash >> (50 - 5 * digit)) as usize % 32])
    }
}

/// A place on the map's northern or eastern edge lies in a cell just beyond the grid.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cell {
    column: u32,
    row: u32,
    level: u32,
}

impl Cell {
    pub fn around(point: Point, level: u32) -> Self {
        let column = index(point.longitude, LONGITUDE_MAX, level);
        Self { column, row: index(point.latitude, LATITUDE_MAX, level), level }
    }

    /// Whether both points lie in this cell or its eight neighbours, without wrapping around.
    pub fn adjoins_both(self, first: Point, second: Point) -> bool {
        [first, second].into_iter().all(|point| {
            let other = Self::around(point, self.level);
            self.column.abs_diff(other.column) <= 1 && self.row.abs_diff(other.row) <= 1
        })
    }

    /// The cell so many steps away. The grid wraps around in both directions.
    pub fn shifted(self, east: i32, north: i32) -> Self {
        let shift = |index: u32, steps: i32| match steps {
            0 => index,
            _ => index.wrapping_add_signed(steps) % (1 << self.level),
        };
        Self { column: shift(self.column, east), row: shift(self.row, north), ..self }
    }

    #[inline]
    pub fn longitudes(self) -> Range<f64> {
        span(self.column, LONGITUDE_MAX, self.level)
    }

    #[inline]
    pub fn latitudes(self) -> Range<f64> {
        span(self.row, LATITUDE_MAX, self.level)
    }

    pub fn scores(self) -> Range<f64> {
        let score = |hash: u64| (hash << (2 * (LEVEL_MAX - self.level))) as f64;
        score(self.hash())..score(self.hash() + 1)
    }

    fn hash(self) -> u64 {
        spread(self.column) << 1 | spread(self.row)
    }
}

/// Which of the level's equal parts of `-max..max` holds `degrees`.
fn index(degrees: f64, max: f64, level: u32) -> u32 {
    ((degrees + max) / (2.0 * max) * f64::from(1 << level)) as u32
}

#[inline]
fn span(index: u32, max: f64, level: u32) -> Range<f64> {
    let edge = |index: u32| f64::from(index) / f64::from(1 << level) * (2.0 * max) - max;
    edge(index)..edge(index.wrapping_add(1))
}

/// The low half of every group of 2, 4, 8, 16, 32 and 64 bits.
const HALVES: [u64; 6] =
    [u64::MAX / 3, u64::MAX / 5, u64::MAX / 17, u64::MAX / 257, u64::MAX / 65537, u32::MAX as u64];

/// Moves bit n to bit 2n.
fn spread(bits: u32) -> u64 {
    (0..5).rev().fold(bits.into(), |bits, step| (bits | bits << (1 << step)) & HALVES[step])
}

/// Moves bit 2n to bit n, and drops the others.
#[inline]
fn even_bits(bits: u64) -> u32 {
    (0..5).fold(bits & HALVES[0], |bits, step| (bits | bits >> (1 << step)) & HALVES[step + 1])
        as u32
}
