//! Searches among places, which are the members of a sorted set scored by geohash.
//!
//! A search reads the cell around its center and those of the eight neighbours that it reaches into.
//! The cells and their order are the ones that Redis takes, since an unsorted reply shows them.

use std::collections::BinaryHeap;

use smallvec::SmallVec;
use thermocline_proto::geohash::{Cell, LEVEL_MAX, Point};

use super::{ScoreBound, SortedSet};
use crate::base::error::Stop;
use crate::base::row::read_u64;
use crate::btree::Direction;
use crate::engine::sorter::Sorter;
use crate::engine::txn::view::{Reads, View};

/// The earth's radius. Like all lengths in this file, it is in meters.
const EARTH_RADIUS: f64 = 6_372_797.560_856;
const HALF_EQUATOR: f64 = 20_037_726.37;

const RADIANS_PER_DEGREE: f64 = std::f64::consts::PI / 180.0;

/// The center's cell and its eight neighbours, as steps east and north.
const NEIGHBOURS: [(i32, i32); 9] =
    [(0, 0), (0, 1), (0, -1), (1, 0), (-1, 0), (1, 1), (-1, 1), (1, -1), (-1, -1)];

/// A search that keeps at most this many places tracks their distances in a heap, so that it need
/// not sort places that are already too far.
const SHORTLIST_MAX: u64 = 4096;

/// The distance along a great circle, by the haversine formula.
#[inline]
pub fn distance(from: Point, to: Point) -> f64 {
    let east = (radians_between(from.longitude, to.longitude) / 2.0).sin();
    let north = radians_between(from.latitude, to.latitude);
    if east == 0.0 {
        return EARTH_RADIUS * north.abs();
    }
    let north = (north / 2.0).sin();
    let haversine = north * north + cosine(from.latitude) * cosine(to.latitude) * east * east;
    // For opposite points on the globe, rounding may push the root above 1, where `asin` fails.
    2.0 * EARTH_RADIUS * haversine.sqrt().min(1.0).asin()
}

#[inline]
fn radians_between(from: f64, to: f64) -> f64 {
    to * RADIANS_PER_DEGREE - from * RADIANS_PER_DEGREE
}

#[inline]
fn cosine(degrees: f64) -> f64 {
    (degrees * RADIANS_PER_DEGREE).cos()
}

#[derive(Clone, Copy, Debug)]
pub enum Shape<'a> {
    Circle {
        radius: f64,
    },
    Box {
        width: f64,
        height: f64,
    },
    /// Its edges are straight lines in degrees, so none crosses the 180th meridian.
    Polygon {
        vertices: &'a [Point],
    },
}

#[derive(Clone, Copy, Debug)]
pub struct Area<'a> {
    pub center: Point,
    pub shape: Shape<'a>,
}

/// Whether a line from `point` to the east crosses an odd number of the polygon's edges.
fn encloses(vertices: &[Point], point: Point) -> bool {
    let previous = vertices.last().into_iter().chain(vertices);
    let crossed = vertices.iter().zip(previous).filter(|(from, to)| {
        let run = (to.longitude - from.longitude) * (point.latitude - from.latitude);
        (from.latitude > point.latitude) != (to.latitude > point.latitude)
            && point.longitude < run / (to.latitude - from.latitude) + from.longitude
    });
    crossed.count() % 2 == 1
}

impl<'a> Area<'a> {
    /// A polygon, whose center lies in the mean direction of its vertices from the earth's center.
    pub fn polygon(vertices: &'a [Point]) -> Self {
        let [mut x, mut y, mut z] = [0.0; 3];
        for Point { longitude, latitude } in vertices {
            x += cosine(*latitude) * cosine(*longitude);
            y += cosine(*latitude) * (longitude * RADIANS_PER_DEGREE).sin();
            z += (latitude * RADIANS_PER_DEGREE).sin();
        }
        let longitude = f64::atan2(y, x) / RADIANS_PER_DEGREE;
        let latitude = f64::atan2(z, f64::hypot(x, y)) / RADIANS_PER_DEGREE;
        Self { center: Point { longitude, latitude }, shape: Shape::Polygon { vertices } }
    }

    /// The work of testing one place.
    fn work(self) -> u64 {
        if let Shape::Polygon { vertices } = self.shape {
            1 + vertices.len() as u64 / 64
        } else {
            1
        }
    }

    /// How far `point` is from the center, if it is inside.
    #[inline]
    fn distance_to(self, point: Point) -> Option<f64> {
        let center = self.center;
        match self.shape {
            Shape::Circle { radius } => Some(distance(center, point)).filter(|far| *far <= radius),
            Shape::Box { width, height } => {
                let abreast = Point { longitude: center.longitude, ..point };
                let is_inside = distance(center, abreast) <= height / 2.0
                    && distance(point, abreast) <= width / 2.0;
                is_inside.then(|| distance(center, point))
            }
            Shape::Polygon { vertices } => {
                encloses(vertices, point).then(|| distance(center, point))
            }
        }
    }

    /// The south-western and north-eastern corners of a rectangle around the area, and how far the
    /// area reaches from its center.
    fn bounds(self) -> ([Point; 2], f64) {
        let Point { longitude, latitude } = self.center;
        let (across, up, reach) = match self.shape {
            Shape::Circle { radius } => (radius, radius, radius),
            Shape::Box { width, height } => (width / 2.0, height / 2.0, width.hypot(height) / 2.0),
            Shape::Polygon { vertices } => {
                let [low, high] = [f64::min, f64::max].map(|pick| {
                    let corner = vertices.iter().copied().reduce(|a, b| Point {
                        longitude: pick(a.longitude, b.longitude),
                        latitude: pick(a.latitude, b.latitude),
                    });
                    corner.unwrap_or(self.center)
                });
                let others = [
                    Point { latitude: high.latitude, ..low },
                    Point { latitude: low.latitude, ..high },
                ];
                let distances =
                    [low, high].into_iter().chain(others).map(|it| distance(self.center, it));
                return ([low, high], distances.fold(0.0, f64::max));
            }
        };
        let rise = up / EARTH_RADIUS / RADIANS_PER_DEGREE;
        // The area spans the most degrees on its side that is nearer a pole.
        let run = across / EARTH_RADIUS / cosine(latitude.abs() + rise) / RADIANS_PER_DEGREE;
        let corner = |sign: f64| Point {
            longitude: longitude + sign * run,
            latitude: latitude + sign * rise,
        };
        ([corner(-1.0), corner(1.0)], reach)
    }

    fn cells(self) -> SmallVec<[Cell; 9]> {
        let ([low, high], reach) = self.bounds();
        let (west, east) = (low.longitude, high.longitude);
        let (south, north) = (low.latitude, high.latitude);
        let is_polygon = matches!(self.shape, Shape::Polygon { .. });
        // The center of a polygon near a pole may lie beyond the map.
        let center = if is_polygon { self.center.within_the_grid() } else { self.center };

        let mut level = level_for(reach, center.latitude);
        let middle = Cell::around(center, level);
        let falls_short = middle.shifted(0, 1).latitudes().end < north
            || middle.shifted(0, -1).latitudes().start > south
            || middle.shifted(1, 0).longitudes().end < east
            || middle.shifted(-1, 0).longitudes().start > west;
        level -= u32::from(falls_short && level > 1);
        // A polygon that goes the long way round the globe spans more cells than its reach suggests.
        while is_polygon && level > 1 && !Cell::around(center, level).adjoins_both(low, high) {
            level -= 1;
        }

        let middle = Cell::around(center, level);
        let (longitudes, latitudes) = (middle.longitudes(), middle.latitudes());
        let mut cells = SmallVec::new();
        for (eastward, northward) in NEIGHBOURS {
            let is_out_of_reach = (eastward < 0 && longitudes.start < west)
                || (eastward > 0 && longitudes.end > east)
                || (northward < 0 && latitudes.start < south)
                || (northward > 0 && latitudes.end > north);
            let cell = middle.shifted(eastward, northward);
            if (level == 1 || !is_out_of_reach) && !cells.contains(&cell) {
                cells.push(cell);
            }
        }
        cells
    }
}

/// Rules out most places that are farther than some distance from a center, without trigonometry.
struct Sieve {
    center: Point,
    /// The haversine of that distance, with a margin for rounding.
    haversine_max: f64,
    /// The least that the product of the two latitudes' cosines can be within it.
    cosines_min: f64,
}

impl Sieve {
    fn new(area: Area<'_>) -> Self {
        let reach = match area.shape {
            Shape::Circle { radius } => radius,
            // A place in a box is reached along a meridian, and then across.
            Shape::Box { width, height } => (width + height) / 2.0,
            Shape::Polygon { .. } => f64::INFINITY,
        };
        let angle = reach / EARTH_RADIUS * 1.001 + 1e-9;
        let latitude = area.center.latitude;
        let farthest = (latitude.abs() + angle / RADIANS_PER_DEGREE).min(90.0);
        Self {
            center: area.center,
            haversine_max: (angle / 2.0).powi(2),
            cosines_min: cosine(latitude) * cosine(farthest),
        }
    }

    #[inline]
    fn rules_out(&self, point: Point) -> bool {
        let sine_min = |from, to| {
            let half = radians_between(from, to).abs() / 2.0;
            (half - half.powi(3) / 6.0).max(0.0)
        };
        let north = sine_min(self.center.latitude, point.latitude);
        let east = sine_min(self.center.longitude, point.longitude);
        north * north + self.cosines_min * east * east > self.haversine_max
    }
}

/// The geohash level whose cells are about twice as wide as `reach`. It depends on `latitude`,
/// since cells get narrow towards the poles.
fn level_for(reach: f64, latitude: f64) -> u32 {
    if reach == 0.0 {
        return LEVEL_MAX;
    }
    let doublings =
        (0..31).take_while(|times| reach * f64::from(1 << times) < HALF_EQUATOR).count();
    let coarser = 1 + u32::from(latitude.abs() > 66.0) + u32::from(latitude.abs() > 80.0);
    (doublings as u32).saturating_sub(coarser).clamp(1, LEVEL_MAX)
}

#[derive(Clone, Copy, Debug)]
pub struct Search<'a> {
    pub area: Area<'a>,
    /// The search ends once it has found this many.
    pub found_max: u64,
    /// How to sort by distance, if at all. Places at equal distances stay in the order of finding.
    pub order: Option<Direction>,
    /// How many to keep, after sorting.
    pub kept_max: u64,
}

pub struct Place<'a> {
    pub member: &'a [u8],
    pub score: f64,
    pub distance: f64,
}

impl Search<'_> {
    /// Visits the places that the search keeps, and returns their number.
    pub fn run<'v, T: Reads<'v>, E: From<Stop>>(
        self,
        txn: &mut T,
        set: &SortedSet,
        mut visit: impl FnMut(&mut T, Place<'_>) -> Result<(), E>,
    ) -> Result<u64, E> {
        let Some(order) = self.order else {
            return self.find(txn, set, self.found_max.min(self.kept_max), visit);
        };
        // The bits of a distance, which is never negative, sort as the number does.
        let flip = if order == Direction::Forward { 0 } else { u64::MAX };
        let (mut sorter, mut shortlist) = (Sorter::new(txn.view()), BinaryHeap::new());
        self.find(txn, set, self.found_max, |txn, place| {
            let sort_key = place.distance.to_bits() ^ flip;
            if self.kept_max <= SHORTLIST_MAX {
                shortlist.push(sort_key);
                let is_over = shortlist.len() as u64 > self.kept_max;
                if is_over && shortlist.pop() == Some(sort_key) {
                    return Ok(());
                }
            }
            let key = [sort_key, sorter.len(), place.score.to_bits()].map(u64::to_be_bytes);
            sorter.push(txn.view(), &[key.as_flattened()], place.member)
        })?;
        let (mut sorted, mut kept) = (sorter.finish(txn.view())?, 0);
        while kept < self.kept_max
            && let Some((key, member)) = sorted.next_record()?
        {
            let [distance, score] =
                [read_u64(key) ^ flip, read_u64(&key[16..])].map(f64::from_bits);
            visit(txn, Place { member, score, distance })?;
            kept += 1;
        }
        Ok(kept)
    }

    /// Visits up to `most` places in the area, and returns their number.
    fn find<'v, T: Reads<'v>, E: From<Stop>>(
        self,
        txn: &mut T,
        set: &SortedSet,
        most: u64,
        mut visit: impl FnMut(&mut T, Place<'_>) -> Result<(), E>,
    ) -> Result<u64, E> {
        let mut found = 0;
        let sieve = Sieve::new(self.area);
        let cells = self.area.cells();
        let ranks_of = |view: &mut View<'_>, cell: &Cell| {
            let scores = cell.scores();
            let (min, max) = (ScoreBound::Included(scores.start), ScoreBound::Excluded(scores.end));
            set.ranks_by_score(view, min, max)
        };
        if most == u64::MAX {
            txn.view().prefetch_searches(0, cells.iter(), |view, cell| {
                set.members(ranks_of(view, cell)?, Direction::Forward).next(view).map(drop)
            })?;
        }
        for cell in &cells {
            let mut members = set.members(ranks_of(txn.view(), cell)?, Direction::Forward);
            while let Some((member, score)) = members.next(txn.view())? {
                txn.view().spend(self.area.work())?;
                let point = Some(Point::of_score(score)).filter(|point| !sieve.rules_out(*point));
                let Some(distance) = point.and_then(|point| self.area.distance_to(point)) else {
                    continue;
                };
                visit(txn, Place { member, score, distance })?;
                found += 1;
                if found == most {
                    return Ok(found);
                }
            }
        }
        Ok(found)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sieve_keeps_every_place_on_the_edge_and_few_well_beyond_it() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut ruled_out = 0;
        for _ in 0..20_000 {
            let scale = 0.1f64.powi(rng.i32(0..8));
            let mut within = |most: f64| (2.0 * rng.f64() - 1.0) * most;
            let center = Point { longitude: within(180.0), latitude: within(85.0) };
            let place = Point {
                longitude: (center.longitude + within(360.0 * scale) + 180.0).rem_euclid(360.0)
                    - 180.0,
                latitude: (center.latitude + within(170.0 * scale)).clamp(-85.0, 85.0),
            };
            let rules_out = |shape| Sieve::new(Area { center, shape }).rules_out(place);
            let (radius, abreast) =
                (distance(center, place), Point { longitude: center.longitude, ..place });
            let (width, height) = (2.0 * distance(place, abreast), 2.0 * distance(center, abreast));
            assert!(
                !rules_out(Shape::Circle { radius }) && !rules_out(Shape::Box { width, height })
            );
            ruled_out += usize::from(rules_out(Shape::Circle { radius: radius * 0.9 }));
        }
        assert!(ruled_out > 14_000, "{ruled_out}");
    }
}
