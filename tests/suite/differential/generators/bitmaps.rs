use super::CommandGroup;
use super::strings::STRINGS;
use crate::differential::draft::{Draft, Pool};
use crate::differential::rules::Rule::Exact;

/// A few bits in long strings, so that there are empty stretches to skip.
const SPARSE: Pool = Pool::Private("sparse");

const OPERATIONS: &[&str] = &["AND", "OR", "XOR", "DIFF", "DIFF1", "ANDOR", "ONE"];

pub const GROUP: CommandGroup = CommandGroup {
    name: "bitmaps",
    pool: STRINGS,
    reads: None,
    generators: &[
        (3, "SET", Exact, |d| d.key(STRINGS).value()),
        (1, "SET", Exact, |d| {
            let len = d.key(STRINGS).universe();
            let len = d.rng.usize(..=len);
            d.arg(vec![0xff; len])
        }),
        (2, "DEL", Exact, bitmap),
        (2, "GET", Exact, |d| d.key(STRINGS)),
        (14, "SETBIT", Exact, |d| offset(d.key(STRINGS)).integer(0..=1)),
        (6, "GETBIT", Exact, |d| offset(d.key(STRINGS))),
        (5, "SETBIT", Exact, |d| far_offset(d.key(SPARSE)).integer(0..=1)),
        (1, "GETBIT", Exact, |d| far_offset(d.key(SPARSE))),
        (8, "BITCOUNT", Exact, |d| bitmap(d).maybe(75, |d| unit(bound(bound(d))))),
        (10, "BITPOS", Exact, |d| {
            bitmap(d).integer(0..=1).maybe(80, |d| bound(d).maybe(70, |d| unit(bound(d))))
        }),
        (5, "BITOP", Exact, |d| d.word_of(OPERATIONS).key(STRINGS).few(|d| d.key(STRINGS))),
        (2, "BITOP", Exact, |d| d.word_of(OPERATIONS).key(SPARSE).few(bitmap)),
        (2, "BITOP NOT", Exact, |d| d.key(STRINGS).key(STRINGS).maybe(5, |d| d.key(STRINGS))),
        (12, "BITFIELD", Exact, |d| d.key(STRINGS).maybe(95, |d| d.few(step))),
        (4, "BITFIELD_RO", Exact, |d| {
            d.key(STRINGS).few(|d| d.either(90, |d| field(d.word("GET")), step))
        }),
    ],
};

fn bitmap(d: &mut Draft) -> &mut Draft {
    d.either(75, |d| d.key(STRINGS), |d| d.key(SPARSE))
}

/// An offset that is allowed but enormous would make a string of that size.
fn offset(d: &mut Draft) -> &mut Draft {
    let reach = d.reach() * 8;
    d.integer_or(0..=reach, &[0, -1, 7, 8, 1 << 32, i64::MAX])
}

/// One of so few that bits are cleared again, and that those of two keys meet.
fn far_offset(d: &mut Draft) -> &mut Draft {
    let offset = d.rng.i64(0..12).pow(3) * 1201 + d.rng.i64(0..2);
    d.arg(offset.to_string())
}

fn bound(d: &mut Draft) -> &mut Draft {
    match d.rng.u8(..10) {
        0 => d.integer(-300_000..=300_000),
        1..4 => d.integer(-2000..=2000),
        _ => d.index(),
    }
}

fn unit(d: &mut Draft) -> &mut Draft {
    d.flag(60, &["BIT", "BIT", "BYTE"])
}

fn field(d: &mut Draft) -> &mut Draft {
    if d.is_odd() {
        d.arg_of(&["u64", "i65", "i0", "u", "I8", "i08", "8", "i-1", ""]);
    } else {
        let any = d.rng.u8(1..64);
        let (sign, width) = (d.pick(&["i", "u"]), d.pick(&[1, 4, 8, 8, 63, any, any]));
        d.either(8, |d| d.arg("i64"), |d| d.arg(format!("{sign}{width}")));
    }
    d.either(70, offset, |d| {
        d.arg_of(&["#0", "#0", "#1", "#1", "#2", "#3", "#9", "#9", "#-1", "#"])
    })
}

fn step(d: &mut Draft) -> &mut Draft {
    d.maybe(45, |d| d.word("OVERFLOW").word_of(&["WRAP", "SAT", "SAT", "FAIL", "FAIL"]));
    match d.rng.u8(..3) {
        0 => field(d.word("GET")),
        1 => number(field(d.word("SET"))),
        _ => number(field(d.word("INCRBY"))),
    }
}

/// Of any magnitude, so that fields of every width overflow.
fn number(d: &mut Draft) -> &mut Draft {
    let reach = i64::MAX >> if d.chance(20) { 0 } else { d.rng.u8(..63) };
    d.integer(-reach..=reach)
}
