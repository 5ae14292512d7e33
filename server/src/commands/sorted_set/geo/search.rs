//! Places: searches in a circle, a box or a polygon.

use std::ops::Range;

use thermocline_proto::geohash::Point;
use thermocline_proto::number::{format_f64, parse_f64, parse_i64};
use thermocline_proto::request::Request;
use thermocline_storage::types::geo::{Area, Place, Search, Shape};
use thermocline_storage::types::{SortedSet, SortedSetBuilder};
use thermocline_storage::{CommandBatch, Direction};

use super::{point, position, reply_distance, reply_point, unit};
use crate::commands::collections::ties::{self, Candidate};
use crate::commands::prelude::*;
use crate::state::command::propagation::looks_hexadecimal;

/// A syntax line, with the options that every search has.
macro_rules! syntax {
    ($before:literal, $after:literal) => {
        concat!($before, " [ASC | DESC] [COUNT count [ANY]] ", $after)
    };
}

const COST: &str = "O(log n + members in the area's cells), and a sort of those found";

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::read("geosearch", -7, |view, args, out| search(view, args, out, Form::Search))
        .doc(syntax!("key <<FROMMEMBER member | FROMLONLAT longitude latitude> <BYRADIUS radius unit | BYBOX width height unit> | BYPOLYGON num-vertices longitude latitude [longitude latitude ...]>", "[WITHCOORD] [WITHDIST] [WITHHASH]"),
            "Returns the places in a circle, a box or a polygon.", COST),
    Command::write("geosearchstore", -8, |txn, args, out| search_or_store(txn, args, out, Form::Search))
        .emits("geosearchstore").grows().counts_lookups()
        .keys(&[Keys::at(1, Access::Write), Keys::at(2, Access::Read)])
        .doc(syntax!("destination key <<FROMMEMBER member | FROMLONLAT longitude latitude> <BYRADIUS radius unit | BYBOX width height unit> | BYPOLYGON num-vertices longitude latitude [longitude latitude ...]>", "[STOREDIST]"),
            "Stores the places in a circle, a box or a polygon.", COST),
    Command::write("georadius", -6, |txn, args, out| search_or_store(txn, args, out, Form::AroundPoint))
        .emits("georadiusstore").grows().counts_lookups()
        .keys(&[Keys::at(1, Access::Read), Keys::found_by(|request| target_index(request, 6), Access::Write)])
        .doc(syntax!("key longitude latitude radius unit", "[WITHCOORD] [WITHDIST] [WITHHASH] [STORE key | STOREDIST key]"),
            "Returns or stores the places in a circle.", COST),
    Command::read("georadius_ro", -6, |view, args, out| search(view, args, out, Form::AroundPoint))
        .doc(syntax!("key longitude latitude radius unit", "[WITHCOORD] [WITHDIST] [WITHHASH]"),
            "Returns the places in a circle.", COST),
    Command::write("georadiusbymember", -5, |txn, args, out| search_or_store(txn, args, out, Form::AroundMember))
        .emits("georadiusstore").grows().counts_lookups()
        .keys(&[Keys::at(1, Access::Read), Keys::found_by(|request| target_index(request, 5), Access::Write)])
        .doc(syntax!("key member radius unit", "[WITHCOORD] [WITHDIST] [WITHHASH] [STORE key | STOREDIST key]"),
            "Returns or stores the places around a member.", COST),
    Command::read("georadiusbymember_ro", -5, |view, args, out| search(view, args, out, Form::AroundMember))
        .doc(syntax!("key member radius unit", "[WITHCOORD] [WITHDIST] [WITHHASH]"),
            "Returns the places around a member.", COST),
];

/// The index of the key that is written, which follows the last `STORE` or `STOREDIST` among the
/// options from `index` on.
fn target_index(request: Request<'_>, mut index: usize) -> Range<usize> {
    let mut target = 0..0;
    while let Some(word) = request.get(index) {
        index += 1;
        if matches!(&*Keyword::of(word), b"STORE" | b"STOREDIST") && index < request.len() {
            target = index..index + 1;
            index += 1;
        }
    }
    target
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    /// `GEOSEARCH` and `GEOSEARCHSTORE`, whose options give the center and the shape.
    Search,
    AroundPoint,
    AroundMember,
}

#[derive(Clone, Copy)]
enum Center {
    Point(Point),
    /// A member's position, which is unknown if the key is missing.
    Member(Option<Point>),
}

impl Center {
    fn of_member(view: &mut View<'_>, set: &SortedSet, member: &[u8]) -> Outcome<Self> {
        match position(view, set, member)? {
            None if !set.is_empty() => Err("ERR could not decode requested zset member".into()),
            point => Ok(Self::Member(point)),
        }
    }
}

/// A shape, and the meters in the unit that it was given in.
type Extent = (Shape<'static>, f64);

fn length(args: &mut Args<'_>, name: &str) -> Outcome<f64> {
    parse_f64(args.bytes()?).ok_or_else(|| format!("ERR need numeric {name}").into())
}

fn circle(args: &mut Args<'_>) -> Outcome<Extent> {
    let radius = length(args, "radius")?;
    if radius < 0.0 {
        return Err("ERR radius cannot be negative".into());
    }
    unit(args.bytes()?).map(|unit| (Shape::Circle { radius: radius * unit }, unit))
}

fn rectangle(args: &mut Args<'_>) -> Outcome<Extent> {
    let (width, height) = (length(args, "width")?, length(args, "height")?);
    if width < 0.0 || height < 0.0 {
        return Err("ERR height or width cannot be negative".into());
    }
    unit(args.bytes()?)
        .map(|unit| (Shape::Box { width: width * unit, height: height * unit }, unit))
}

fn vertices(args: &mut Args<'_>) -> Outcome<Vec<Point>> {
    let count = parse_i64(args.bytes()?).and_then(|count| i32::try_from(count).ok());
    let count = count.ok_or("ERR invalid number of vertices")?;
    if count < 3 || count as usize > args.len() / 2 {
        return Err("ERR GEOSEARCH BYPOLYGON must have at least 3 vertices".into());
    }
    (0..count).map(|_| point(args)).collect()
}

#[derive(Default)]
struct Query<'a> {
    center: Option<Center>,
    extent: Option<Extent>,
    /// The vertices of a polygon, which takes the place of both the center and the extent.
    polygon: Option<Vec<Point>>,
    order: Option<Direction>,
    count: Option<u64>,
    takes_any: bool,
    with_distance: bool,
    with_hash: bool,
    with_point: bool,
    target: Option<&'a [u8]>,
    stores_distance: bool,
}

impl<'a> Query<'a> {
    /// Reads an option that any search has, and tells whether `keyword` is one.
    fn read_option(&mut self, keyword: &[u8], args: &mut Args<'a>) -> Outcome<bool> {
        match keyword {
            b"WITHDIST" => self.with_distance = true,
            b"WITHHASH" => self.with_hash = true,
            b"WITHCOORD" => self.with_point = true,
            b"ANY" => self.takes_any = true,
            b"ASC" => self.order = Some(Direction::Forward),
            b"DESC" => self.order = Some(Direction::Backward),
            b"COUNT" => match args.integer()? {
                count @ 1.. => self.count = Some(count as u64),
                _ => return Err("ERR COUNT must be > 0".into()),
            },
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// Reads an option that gives the center or the shape. It may be repeated, but `FROMMEMBER`
    /// excludes `FROMLONLAT`, `BYRADIUS` excludes `BYBOX`, and `BYPOLYGON` excludes all four.
    fn read_area(
        &mut self,
        view: &mut View<'_>,
        set: &SortedSet,
        keyword: &[u8],
        args: &mut Args<'a>,
    ) -> Outcome {
        match (keyword, args.len(), self.center, self.extent) {
            (b"BYPOLYGON", 2.., None, None) => self.polygon = Some(vertices(args)?),
            _ if self.polygon.is_some() => return Err(Error::SYNTAX),
            (b"FROMMEMBER", 1.., None | Some(Center::Member(_)), _) => {
                self.center = Some(Center::of_member(view, set, args.bytes()?)?);
            }
            (b"FROMLONLAT", 2.., None | Some(Center::Point(_)), _) => {
                self.center = Some(Center::Point(point(args)?));
            }
            (b"BYRADIUS", 2.., _, None | Some((Shape::Circle { .. }, _))) => {
                self.extent = Some(circle(args)?);
            }
            (b"BYBOX", 3.., _, None | Some((Shape::Box { .. }, _))) => {
                self.extent = Some(rectangle(args)?);
            }
            _ => return Err(Error::SYNTAX),
        }
        Ok(())
    }

    fn details(&self) -> u64 {
        [self.with_distance, self.with_hash, self.with_point].into_iter().map(u64::from).sum()
    }

    fn check(&self, form: Form, args: &Args<'_>) -> Outcome {
        let lacking = |choice: &str| {
            let before = format!("ERR exactly one of {choice} can be specified for ");
            Err(Error::quoting(&before, args.name_as_sent(), ""))
        };
        let needs_area = form == Form::Search && self.polygon.is_none();
        if self.target.is_some() && self.details() > 0 {
            let what =
                if form == Form::Search { "GEOSEARCHSTORE" } else { "STORE option in GEORADIUS" };
            Err(format!(
                "ERR {what} is not compatible with WITHDIST, WITHHASH and WITHCOORD options"
            )
            .into())
        } else if needs_area && self.center.is_none() {
            lacking("FROMMEMBER or FROMLONLAT")
        } else if needs_area && self.extent.is_none() {
            lacking("BYRADIUS and BYBOX")
        } else if self.takes_any && self.count.is_none() {
            Err("ERR the ANY argument requires COUNT argument".into())
        } else {
            Ok(())
        }
    }

    /// Visits what is found, with distances in the query's unit, and returns how many there are.
    fn run<'v, T: Reads<'v>>(
        &self,
        txn: &mut T,
        set: &SortedSet,
        mut visit: impl FnMut(&mut T, Place<'_>) -> Outcome,
    ) -> Outcome<u64> {
        let (area, unit) = match (&self.polygon, self.center, self.extent) {
            (Some(vertices), ..) => (Area::polygon(vertices), 1.0),
            (
                _,
                Some(Center::Point(center) | Center::Member(Some(center))),
                Some((shape, unit)),
            ) => (Area { center, shape }, unit),
            _ => return Ok(0),
        };
        let order = match (self.count, self.takes_any) {
            (Some(_), false) => self.order.or(Some(Direction::Forward)),
            // A stored result needs no sorting, since the target orders it by score.
            _ => self.order.filter(|_| self.target.is_none()),
        };
        let kept_max = self.count.unwrap_or(u64::MAX);
        let found_max = if self.takes_any { kept_max } else { u64::MAX };
        let search = Search { area, found_max, order, kept_max };
        let visit = |txn: &mut T, place: Place<'_>| {
            visit(txn, Place { distance: place.distance / unit, ..place })
        };
        if txn.view().is_applying()
            && self.target.is_some()
            && depends_on_ties(txn.view(), set, search)?
        {
            return run_as_redis(txn, set, search, visit);
        }
        search.run(txn, set, visit)
    }

    fn reply(&self, place: Place<'_>, out: &mut Output) -> Outcome {
        if self.details() > 0 {
            out.array(1 + self.details());
        }
        out.bulk(place.member);
        if self.with_distance {
            reply_distance(place.distance, out);
        }
        if self.with_hash {
            out.integer(place.score as i64);
        }
        if self.with_point {
            reply_point(Point::of_score(place.score), out);
        }
        out.check()
    }
}

/// Whether the last place that `search` keeps is as far away as the first that it leaves out.
fn depends_on_ties(view: &mut View<'_>, set: &SortedSet, search: Search<'_>) -> Outcome<bool> {
    if search.order.is_none() || search.kept_max >= search.found_max.min(set.len()) {
        return Ok(false);
    }
    let mut previous = None;
    let mut is_tied = false;
    let found = Search { kept_max: search.kept_max + 1, ..search }.run(view, set, |_, place| {
        is_tied = previous == Some(place.distance);
        previous = Some(place.distance);
        Outcome::Ok(())
    })?;
    Ok(is_tied && found > search.kept_max)
}

/// Visits the places that Redis would keep when `COUNT` has to choose among ties, in the order in
/// which they are found.
fn run_as_redis<'v, T: Reads<'v>>(
    txn: &mut T,
    set: &SortedSet,
    search: Search<'_>,
    mut visit: impl FnMut(&mut T, Place<'_>) -> Outcome,
) -> Outcome<u64> {
    let all = Search { order: None, kept_max: u64::MAX, ..search };
    let found = all.run(txn, set, |_, _| Outcome::Ok(()))?;
    let mut candidates = ties::candidates(txn.view(), found)?;
    all.run(txn, set, |_, place| {
        // The bits of a distance, which is never negative, sort as the number does.
        let bits = place.distance.to_bits();
        let weight = if search.order == Some(Direction::Backward) { !bits } else { bits };
        candidates.push(Candidate { weight, index: candidates.len() as u64 });
        Outcome::Ok(())
    })?;
    ties::sort_partly(&mut candidates, 0..search.kept_max as usize);
    candidates.truncate(search.kept_max as usize);
    candidates.sort_unstable_by_key(|candidate| candidate.index);
    let mut kept = candidates.iter().peekable();
    let mut index = 0;
    all.run(txn, set, |txn, place| {
        if kept.next_if(|candidate| candidate.index == index).is_some() {
            visit(txn, place)?;
        }
        index += 1;
        Outcome::Ok(())
    })?;
    Ok(search.kept_max)
}

/// Parses the request and opens its key. The two go together because Redis's errors depend on what
/// the key holds.
fn parse<'a>(
    view: &mut View<'_>,
    mut args: Args<'a>,
    form: Form,
    may_store: bool,
) -> Outcome<(Query<'a>, SortedSet)> {
    let mut query = Query::default();
    if form == Form::Search && may_store {
        query.target = args.next();
    }
    let set = SortedSet::open(view, args.bytes()?)?;
    (query.center, query.extent) = match form {
        Form::Search => (None, None),
        Form::AroundPoint => (Some(Center::Point(point(&mut args)?)), Some(circle(&mut args)?)),
        // For a missing key, Redis does not check the member, the radius or the unit.
        Form::AroundMember if set.is_empty() => {
            args.split(3);
            (None, None)
        }
        Form::AroundMember => {
            (Some(Center::of_member(view, &set, args.bytes()?)?), Some(circle(&mut args)?))
        }
    };
    while let Some(keyword) = args.keyword() {
        match (&*keyword, form) {
            _ if query.read_option(&keyword, &mut args)? => {}
            (b"STOREDIST", Form::Search) if may_store => query.stores_distance = true,
            (_, Form::Search) => query.read_area(view, &set, &keyword, &mut args)?,
            (word @ (b"STORE" | b"STOREDIST"), _) if may_store => {
                query.target = Some(args.bytes()?);
                query.stores_distance = word == b"STOREDIST";
            }
            _ => return Err(Error::SYNTAX),
        }
    }
    query.check(form, &args)?;
    Ok((query, set))
}

fn reply(view: &mut View<'_>, query: &Query<'_>, set: &SortedSet, out: &mut Output) -> Outcome {
    out.deferred(Aggregate::Array, |out| query.run(view, set, |_, place| query.reply(place, out)))
}

fn search(view: &mut View<'_>, args: Args<'_>, out: &mut Output, form: Form) -> Outcome {
    let (query, set) = parse(view, args, form, false)?;
    reply(view, &query, &set, out)
}

fn search_or_store(
    txn: &mut Txn<'_>,
    mut words: Args<'_>,
    out: &mut Output,
    form: Form,
) -> Outcome {
    let (query, set) = parse(txn, words.clone(), form, true)?;
    let Some(target) = query.target else { return reply(txn, &query, &set, out) };
    let head = [b"ZADD", target];
    let mut target = txn.open_target(target)?;
    let mut result = SortedSetBuilder::new(txn);
    // Ties, `ANY` and the last digits of a distance may come out differently on a replica. Redis
    // has no polygons.
    let is_repeatable = query.polygon.is_none()
        && query.count.is_none()
        && !query.stores_distance
        && !words.any(looks_hexadecimal);
    let mut copy =
        (!is_repeatable && txn.is_propagating()).then(|| CommandBatch::replacing(txn, &head));
    query.run(txn, &set, |txn, place| {
        let score = if query.stores_distance { place.distance } else { place.score };
        if let Some(copy) = &mut copy {
            copy.push(txn, &[&format_f64(score), place.member]);
        }
        Ok(result.add(txn, place.member, score)?)
    })?;
    if let Some(copy) = &mut copy {
        copy.flush(txn);
    }
    out.integer(result.store(txn, &mut target)?);
    Ok(())
}
