use super::CommandGroup;
use super::strings::STRINGS;
use crate::differential::draft::{Draft, Pool};
use crate::differential::rules::Rule::Exact;

/// Never damaged: a `PFADD` that meets damage midway keeps its earlier elements only in Redis.
const SKETCHES: Pool = Pool::Private("sketch");

pub const GROUP: CommandGroup = CommandGroup {
    name: "hyperloglog",
    pool: STRINGS,
    reads: None,
    generators: &[
        (10, "PFADD", Exact, |d| d.key(SKETCHES).maybe(95, |d| d.few(Draft::value))),
        (4, "PFADD", Exact, |d| {
            let universe = d.key(SKETCHES).universe();
            let count = d.rng.usize(..universe);
            d.times(count, |d| d.integer(0..=universe as i64 * 20))
        }),
        (7, "PFCOUNT", Exact, |d| d.key(SKETCHES)),
        (3, "PFCOUNT", Exact, |d| d.key(SKETCHES).few(source)),
        (2, "PFMERGE", Exact, |d| d.key(SKETCHES).maybe(90, |d| d.few(source))),
        (4, "GET", Exact, |d| d.key(SKETCHES)),
        (4, "DEL", Exact, |d| d.few(|d| d.key(SKETCHES))),
        (2, "PFADD", Exact, |d| d.key(STRINGS).member()),
        (2, "PFCOUNT", Exact, |d| d.key(STRINGS)),
        (1, "PFMERGE", Exact, |d| d.key(STRINGS).few(|d| d.key(STRINGS))),
        (1, "DEL", Exact, |d| d.key(STRINGS)),
        (1, "SETBIT", Exact, |d| d.key(STRINGS).integer_or(0..=200, &[0]).integer(0..=1)),
    ],
};

fn source(d: &mut Draft) -> &mut Draft {
    d.either(90, |d| d.key(SKETCHES), |d| d.key(STRINGS))
}
