//! `SORT` has keys of its own, since Redis leaves the order of many results to chance: that of
//! equal weights, and of text that differs only after a zero byte.

use super::CommandGroup;
use crate::differential::draft::Tide::Flood;
use crate::differential::draft::{Draft, Pool};
use crate::differential::rules::Rule::Exact;

const LISTS: Pool = Pool::Private("sorted-list");
const SETS: Pool = Pool::Private("sorted-set");
const SORTED_SETS: Pool = Pool::Private("sorted-zset");

pub const GROUP: CommandGroup = CommandGroup {
    name: "sorting",
    pool: Pool::Shared("sort-result"),
    reads: None,
    generators: &[
        (3, "RPUSH", Exact, |d| d.key(LISTS).many_in(Flood, element)),
        (2, "LTRIM", Exact, |d| d.key(LISTS).integer(-200..=0).arg("-1")),
        (2, "SADD", Exact, |d| d.key(SETS).many_in(Flood, element)),
        (2, "ZADD", Exact, |d| d.key(SORTED_SETS).many_in(Flood, |d| element(d.integer(0..=9)))),
        (1, "DEL", Exact, source),
        (3, "SET", Exact, |d| weight(named(d, "weight:", ""))),
        (3, "HSET", Exact, |d| weight(named(d, "row:", ":x").arg_of(&["f", "g"]))),
        (8, "SORT", Exact, |d| {
            options(d)
                .maybe(30, |d| d.word("STORE").either(80, target, |d| named(d, "weight:", "")))
        }),
        (4, "SORT_RO", Exact, |d| options(d).maybe(3, |d| target(d.word("STORE")))),
        (1, "OBJECT REFCOUNT", Exact, source),
        (1, "OBJECT FREQ", Exact, source),
    ],
};

fn source(d: &mut Draft) -> &mut Draft {
    let pool = d.pick(&[LISTS, LISTS, SETS, SORTED_SETS]);
    d.key(pool)
}

fn target(d: &mut Draft) -> &mut Draft {
    d.arg_of(&["sorted:1", "sorted:2"])
}

fn element(d: &mut Draft) -> &mut Draft {
    let number = d.rng.i32(-20..40);
    let forms = [number.to_string(), format!("{number}.0"), format!("{number}e-1")];
    let form = d.pick(&[0, 0, 0, 1, 2]);
    d.arg(&forms[form])
}

fn named<'d>(d: &'d mut Draft, prefix: &str, suffix: &str) -> &'d mut Draft {
    let number = d.rng.i32(-20..40);
    d.arg(format!("{prefix}{number}{suffix}"))
}

fn weight(d: &mut Draft) -> &mut Draft {
    d.either(97, |d| d.integer_or(-5..=5, &[i64::MIN, i64::MAX]), Draft::float)
}

const WEIGHTS: &[&str] = &["weight:*", "row:*:x->f", "row:*:x->", "row:*:x", "weight:*->f"];

fn options(d: &mut Draft) -> &mut Draft {
    match d.rng.u8(..10) {
        0..2 => source(d).word("ALPHA"),
        2..4 => source(d),
        // Without its `*`, a pattern would leave a set unsorted.
        4..7 => source(d).spared().word("BY").arg_of(WEIGHTS),
        // Only a whole list keeps equal weights in a known order.
        7 => return d.key(LISTS).word("BY").arg_of(WEIGHTS).word("ALPHA").flag(50, &["DESC"]),
        8 => d.key(LISTS).word("BY").arg_of(&["nosort", "#"]),
        _ => d.key(SORTED_SETS).word("BY").arg("nosort"),
    }
    .options(
        40,
        &[
            |d| d.word_of(&["ASC", "DESC", "DESC"]),
            |d| d.word("LIMIT").integer(-2..=30).integer(-2..=30),
            |d| d.word("GET").arg_of(&["#", "fixed", "*"]),
            |d| d.word("GET").arg_of(WEIGHTS),
        ],
    )
}
