use super::CommandGroup;
use crate::differential::draft::{Draft, Pool, Tide};
use crate::differential::rules::Rule::{Exact, Scores};

/// No two places are the same: among equally distant ones, Redis's `COUNT` picks in no stated order.
const PLACES: Pool = Pool::Private("places");

/// Stored distances are no geohashes, so these are never searched.
const RESULTS: Pool = Pool::Private("found");

const SORTED_SETS: Pool = super::sorted_sets::GROUP.pool;

/// Where places gather: in a city, at the origin, on the date line and near both poles.
const HUBS: [(f64, f64); 6] =
    [(13.4, 52.5), (13.4, 52.5), (0.0, 0.0), (180.0, -17.0), (-40.0, 83.0), (100.0, -70.0)];

pub const GROUP: CommandGroup = CommandGroup {
    name: "geo",
    pool: SORTED_SETS,
    reads: None,
    generators: &[
        (12, "GEOADD", Exact, |d| {
            d.key(PLACES).options(25, &[|d| d.flag(100, &["NX", "XX"]), |d| d.word("CH")]);
            d.many_in(Tide::Flood, |d| point(d).member())
        }),
        (1, "DEL", Exact, |d| d.key(PLACES)),
        (2, "GEOADD", Exact, |d| point(d.key(SORTED_SETS)).member()),
        (2, "ZADD", Exact, |d| d.key(SORTED_SETS).float().member()),
        (4, "GEOPOS", Exact, |d| any_set(d).maybe(95, |d| d.few(Draft::member))),
        (4, "GEOHASH", Exact, |d| any_set(d).maybe(95, |d| d.few(Draft::member))),
        (5, "GEODIST", Exact, |d| any_set(d).member().member().maybe(70, unit)),
        (12, "GEOSEARCH", Exact, |d| details(limits(area(d.key(PLACES))))),
        (1, "GEOSEARCH", Exact, |d| details(area(d.key(SORTED_SETS)))),
        (4, "GEOSEARCHSTORE", Exact, |d| {
            limits(area(d.key(RESULTS).key(PLACES))).flag(50, &["STOREDIST"]).maybe(5, details)
        }),
        (1, "GEOSEARCHSTORE", Exact, |d| area(d.key(SORTED_SETS).key(SORTED_SETS))),
        (4, "GEORADIUS", Exact, |d| radius_options(radius(point(d.key(PLACES))), 40)),
        (2, "GEORADIUS_RO", Exact, |d| radius_options(radius(point(d.key(PLACES))), 5)),
        (4, "GEORADIUSBYMEMBER", Exact, |d| radius_options(radius(d.key(PLACES).member()), 40)),
        (2, "GEORADIUSBYMEMBER_RO", Exact, |d| radius_options(radius(d.key(PLACES).member()), 5)),
        (4, "ZRANGE", Scores, |d| d.key(RESULTS).arg("0").arg("-1").word("WITHSCORES")),
    ],
};

fn any_set(d: &mut Draft) -> &mut Draft {
    d.either(60, |d| d.key(PLACES), |d| d.key(SORTED_SETS))
}

fn point(d: &mut Draft) -> &mut Draft {
    let ((longitude, latitude), spread) = (d.pick(&HUBS), d.pick(&[0.2, 0.2, 3.0, 40.0, 180.0]));
    // What falls off the map comes back on its other side.
    let mut near = |hub: f64, max: f64| {
        let degrees = hub + (d.rng.f64() * 2.0 - 1.0) * spread;
        ((degrees + max).rem_euclid(2.0 * max) - max).to_string()
    };
    let (longitude, latitude) = (near(longitude, 180.0), near(latitude, 85.05));
    match d.is_odd() && d.chance(30) {
        true if d.chance(50) => d.arg_of(&["180", "-180", "180.01", "inf", "x"]).arg(latitude),
        true => d.arg(longitude).arg_of(&["85.05112878", "-85.05112878", "-86", "1e20", "nan"]),
        false => d.arg(longitude).arg(latitude),
    }
}

fn unit(d: &mut Draft) -> &mut Draft {
    if d.is_odd() { d.word("YD") } else { d.word_of(&["KM", "KM", "KM", "MI", "M", "FT"]) }
}

fn length(d: &mut Draft) -> &mut Draft {
    if d.is_odd() {
        return d.arg_of(&["0", "-0", "-1", "inf", "1e300", "1e-300", "x"]);
    }
    let length = 10_f64.powf(d.rng.f64() * 4.5);
    d.arg(format!("{length:.2}"))
}

fn radius(d: &mut Draft) -> &mut Draft {
    unit(length(d))
}

fn area(d: &mut Draft) -> &mut Draft {
    d.options(
        98,
        &[
            |d| d.either(35, |d| d.word("FROMMEMBER").member(), |d| point(d.word("FROMLONLAT"))),
            |d| d.either(50, |d| radius(d.word("BYRADIUS")), |d| radius(length(d.word("BYBOX")))),
        ],
    )
}

fn limits(d: &mut Draft) -> &mut Draft {
    d.options(
        50,
        &[
            |d| d.flag(100, &["ASC", "DESC"]),
            |d| d.maybe(95, |d| d.word("COUNT").integer(1..=20)).flag(30, &["ANY"]),
        ],
    )
}

fn details(d: &mut Draft) -> &mut Draft {
    d.options(40, &[|d| d.word("WITHDIST"), |d| d.word("WITHHASH"), |d| d.word("WITHCOORD")])
}

fn radius_options(d: &mut Draft, storing_percent: u32) -> &mut Draft {
    limits(d).either(
        storing_percent,
        |d| d.few(|d| d.word_of(&["STORE", "STOREDIST"]).key(RESULTS)).maybe(5, details),
        details,
    )
}
