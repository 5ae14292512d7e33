//! The geo commands that add or look up places by name. A place is a member of a sorted set.

mod search;

use thermocline_proto::geohash::Point;
use thermocline_storage::types::{SortedSet, geo};

use crate::commands::prelude::*;
use crate::state::command::Group;

const EACH: &str = "O(members), read together";

pub const GROUP: Group = Group {
    name: "geo",
    title: "Geo",
    categories: Categories::GEO,
    commands: &[COMMANDS, search::COMMANDS],
    primary_only: &[],
    data_type: None,
};

/// Marks the coordinates as floats to send to replicas in decimal: two before each member.
const DECIMAL_COORDINATES: Rewrite = Rewrite::InDecimal(|_, place| place % 3 < 2);

#[rustfmt::skip]
const COMMANDS: &[Command] = &[
    Command::write("geoadd", -5, geoadd).emits("zadd").grows().propagated(DECIMAL_COORDINATES)
        .doc("key [NX | XX] [CH] longitude latitude member [longitude latitude member ...]", "Adds places, or moves them.", "O(log n) for each member"),
    Command::read("geopos", -2, geopos)
        .doc("key [member ...]", "Returns the longitude and latitude of places.", EACH),
    Command::read("geohash", -2, geohash)
        .doc("key [member ...]", "Returns the geohashes of places.", EACH),
    Command::read("geodist", -4, geodist)
        .doc("key member member [M | KM | FT | MI]", "Returns the distance between two places.", "O(1)"),
];

fn point(args: &mut Args<'_>) -> Outcome<Point> {
    let (longitude, latitude) = (args.float()?, args.float()?);
    let point = Some(Point { longitude, latitude }).filter(|point| point.is_on_the_map());
    point.ok_or_else(|| {
        format!("ERR invalid longitude,latitude pair {longitude:.6},{latitude:.6}").into()
    })
}

/// Parses a unit of distance, and returns its length in meters.
fn unit(argument: &[u8]) -> Outcome<f64> {
    match &*Keyword::of(argument) {
        b"M" => Ok(1.0),
        b"KM" => Ok(1000.0),
        b"FT" => Ok(0.3048),
        b"MI" => Ok(1609.34),
        _ => Err("ERR unsupported unit provided. please use M, KM, FT, MI".into()),
    }
}

fn position(view: &mut View<'_>, set: &SortedSet, member: &[u8]) -> Outcome<Option<Point>> {
    Ok(set.score(view, member)?.map(Point::of_score))
}

fn reply_point(point: Point, out: &mut Output) {
    out.array(2);
    out.double(point.longitude);
    out.double(point.latitude);
}

/// Replies with a distance to four decimals, as text in both protocols.
fn reply_distance(distance: f64, out: &mut Output) {
    let scaled = (distance * 10_000.0).round_ties_even() as u64;
    let (mut whole, mut decimals) = (itoa::Buffer::new(), itoa::Buffer::new());
    let parts =
        [whole.format(scaled / 10_000), ".", &decimals.format(10_000 + scaled % 10_000)[1..]];
    out.begin_bulk(parts.iter().map(|part| part.len() as u64).sum());
    for part in parts {
        out.raw(part.as_bytes());
    }
    out.end_bulk();
}

fn geoadd(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let key = args.bytes()?;
    let mut only_new = false;
    let mut only_old = false;
    let mut counts_moved = false;
    while let Some(word) = args.peek() {
        match &*Keyword::of(word) {
            b"NX" => only_new = true,
            b"XX" => only_old = true,
            b"CH" => counts_moved = true,
            _ => break,
        }
        args.next();
    }
    if args.is_empty() || !args.len().is_multiple_of(3) || (only_new && only_old) {
        return Err(Error::SYNTAX);
    }
    txn.expect_work(args.len() as u64)?;
    let places = (0..args.len() / 3).map(|_| Ok((point(&mut args)?.score(), args.bytes()?)));
    let places = places.collect::<Outcome<Vec<_>>>()?;
    let mut set = SortedSet::open(txn, key)?;
    let mut counted = 0;
    set.prefetch(txn, places.iter().map(|(_, member)| *member))?;
    for (score, member) in places {
        let old = set.score(txn, member)?;
        if (only_new && old.is_some()) || (only_old && old.is_none()) {
            continue;
        }
        set.set(txn, member, old, score)?;
        counted += u64::from(old.is_none_or(|old| counts_moved && old != score));
    }
    out.integer(counted);
    Ok(())
}

/// Replies with an element for each member.
fn reply_each(
    view: &mut View<'_>,
    mut args: Args<'_>,
    out: &mut Output,
    reply: fn(Option<Point>, &mut Output),
) -> Outcome {
    let set = SortedSet::open(view, args.bytes()?)?;
    set.prefetch(view, args.clone())?;
    out.array(args.len() as u64);
    args.try_for_each(|member| position(view, &set, member).map(|point| reply(point, out)))
}

fn geopos(view: &mut View<'_>, args: Args<'_>, out: &mut Output) -> Outcome {
    reply_each(view, args, out, |point, out| match point {
        Some(point) => reply_point(point, out),
        None => out.null_array(),
    })
}

fn geohash(view: &mut View<'_>, args: Args<'_>, out: &mut Output) -> Outcome {
    reply_each(view, args, out, |point, out| out.bulk_or_null(point.map(Point::to_text)))
}

fn geodist(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let key = args.bytes()?;
    let members = [args.bytes()?, args.bytes()?];
    let given = args.next();
    args.end()?;
    let unit = given.map_or(Ok(1.0), unit)?;
    let set = SortedSet::open(view, key)?;
    set.prefetch(view, members.into_iter())?;
    match position(view, &set, members[0])?.zip(position(view, &set, members[1])?) {
        Some((from, to)) => reply_distance(geo::distance(from, to) / unit, out),
        None => out.null(),
    }
    Ok(())
}
