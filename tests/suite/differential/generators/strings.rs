use super::CommandGroup;
use crate::differential::draft::Unit::{Milliseconds, Seconds};
use crate::differential::draft::{Draft, Pool, YEAR_2100};
use crate::differential::rules::Rule::Exact;

pub const STRINGS: Pool = Pool::Shared("string");

/// Numbers only, so that increments mostly succeed.
const COUNTERS: Pool = Pool::Private("counter");

/// Short texts only, since LCS takes quadratic time.
const TEXTS: Pool = Pool::Private("text");

/// Few values, so that comparisons often hold.
const LOCKS: Pool = Pool::Private("lock");

pub const GROUP: CommandGroup = CommandGroup {
    name: "strings",
    pool: STRINGS,
    reads: Some(("string", &[("GET KEY", Exact), ("STRLEN KEY", Exact)])),
    generators: &[
        (10, "SET", Exact, |d| d.key(STRINGS).value()),
        (14, "SET", Exact, |d| {
            d.key(STRINGS).value().options(
                45,
                &[|d| d.flag(100, &["NX", "XX"]), |d| d.word("GET"), |d| expiry(d, "KEEPTTL")],
            )
        }),
        (6, "SET", Exact, |d| {
            // Redis replies twice to a `GET` with a digest of the wrong length.
            comparison(d.spared().key(LOCKS).arg_of(&["hello", "12"])).options(
                30,
                &[|d| d.word("GET"), |d| expiry(d, "KEEPTTL"), |d| d.flag(20, &["NX", "XX"])],
            )
        }),
        (2, "SET", Exact, |d| d.key(STRINGS).value().word_of(&["IFEQ", "IFNE", "IFDNE"]).value()),
        (3, "DELEX", Exact, |d| {
            d.either(70, |d| d.key(LOCKS), |d| d.key(STRINGS)).maybe(80, comparison)
        }),
        (3, "DIGEST", Exact, |d| d.key(STRINGS)),
        (4, "MSETEX", Exact, |d| {
            d.counted_keys(|d| d.key(STRINGS).value());
            // Redis keeps a key whose deadline has passed until something comes across it.
            d.flag(30, &["NX", "XX"]).maybe(70, |d| match d.rng.u8(..3) {
                0 => d.word("EX").time_to_live(Seconds),
                1 => d.word("PXAT").integer_or(YEAR_2100 * 1000..=YEAR_2100 * 1000, &[0, -1]),
                _ => d.word("KEEPTTL"),
            })
        }),
        (6, "INCREX", Exact, |d| {
            counter(d).options(
                40,
                &[
                    |d| d.word("BYINT").integer(-50..=50),
                    |d| d.word("LBOUND").integer(-60..=10),
                    |d| d.word("UBOUND").integer(-10..=60),
                    |d| d.word("SATURATE"),
                    |d| expiry(d, "PERSIST").flag(30, &["ENX"]),
                ],
            )
        }),
        (3, "INCREX", Exact, |d| {
            d.key(STRINGS).word("BYFLOAT").float().options(
                40,
                &[
                    |d| d.word("LBOUND").float(),
                    |d| d.word("UBOUND").float(),
                    |d| d.word("SATURATE"),
                ],
            )
        }),
        (3, "SETNX", Exact, |d| d.key(STRINGS).value()),
        (2, "SETEX", Exact, |d| d.key(STRINGS).time_to_live(Seconds).value()),
        (2, "PSETEX", Exact, |d| d.key(STRINGS).time_to_live(Milliseconds).value()),
        (3, "GETSET", Exact, |d| d.key(STRINGS).value()),
        (4, "MSET", Exact, |d| d.few(|d| d.key(STRINGS).value())),
        (3, "MSETNX", Exact, |d| d.few(|d| d.key(STRINGS).value())),
        (14, "GET", Exact, |d| d.key(STRINGS)),
        (5, "MGET", Exact, |d| d.few(|d| d.either(70, |d| d.key(STRINGS), Draft::any_key))),
        (6, "GETDEL", Exact, |d| d.key(STRINGS)),
        (5, "GETEX", Exact, |d| d.key(STRINGS).options(80, &[|d| expiry(d, "PERSIST")])),
        (4, "STRLEN", Exact, |d| d.key(STRINGS)),
        (10, "APPEND", Exact, |d| d.key(STRINGS).value()),
        (8, "GETRANGE", Exact, |d| d.key(STRINGS).index().index()),
        (2, "SUBSTR", Exact, |d| d.key(STRINGS).index().index()),
        (8, "SETRANGE", Exact, |d| {
            let reach = d.key(STRINGS).universe() as i64;
            // The last offset that is allowed would make a string of 512 MB.
            d.integer_or(0..=reach, &[0, -1, 5000, 512 << 20, i64::MAX]).value()
        }),
        (2, "SET", Exact, |d| d.key(COUNTERS).integer(-10..=10)),
        (4, "INCR", Exact, counter),
        (3, "DECR", Exact, counter),
        (4, "INCRBY", Exact, |d| counter(d).integer(-1000..=1000)),
        (3, "DECRBY", Exact, |d| counter(d).integer(-1000..=1000)),
        (5, "INCRBYFLOAT", Exact, |d| d.either(10, counter, |d| d.key(STRINGS)).float()),
        (2, "SET", Exact, |d| {
            let text: String = (0..d.rng.u8(..40)).map(|_| d.rng.char('a'..='d')).collect();
            d.key(TEXTS).arg(text)
        }),
        (4, "LCS", Exact, |d| {
            d.key(TEXTS).key(TEXTS).flag(75, &["LEN", "IDX", "IDX"]).options(
                40,
                &[|d| d.word("MINMATCHLEN").integer(0..=4), |d| d.word("WITHMATCHLEN")],
            )
        }),
    ],
};

fn comparison(d: &mut Draft) -> &mut Draft {
    d.either(
        50,
        |d| d.word_of(&["IFEQ", "IFNE"]).arg_of(&["hello", "12", "012"]),
        |d| d.word_of(&["IFDEQ", "IFDNE"]).arg_of(&["9555e8555c62dcfd", "7ECD2E572C949F74"]),
    )
}

fn counter(d: &mut Draft) -> &mut Draft {
    d.either(60, |d| d.key(COUNTERS), |d| d.key(STRINGS))
}

/// One of the options that set a deadline, or `alternative`.
fn expiry<'a>(d: &'a mut Draft, alternative: &str) -> &'a mut Draft {
    match d.rng.u8(..5) {
        0 => d.word("EX").time_to_live(Seconds),
        1 => d.word("PX").time_to_live(Milliseconds),
        2 => d.word("EXAT").deadline(Seconds),
        3 => d.word("PXAT").deadline(Milliseconds),
        _ => d.word(alternative),
    }
}
