use super::CommandGroup;
use super::hashes::HASHES;
use crate::differential::draft::Unit::{self, Milliseconds, Seconds};
use crate::differential::draft::{Draft, YEAR_2100};
use crate::differential::rules::Rule::{Deadline, Duration, Exact};

pub const GROUP: CommandGroup = CommandGroup {
    name: "hash_expiry",
    pool: HASHES,
    reads: None,
    generators: &[
        (3, "HEXPIRE", Exact, |d| condition_and_fields(lifetime(d.key(HASHES), Seconds))),
        (3, "HPEXPIRE", Exact, |d| condition_and_fields(lifetime(d.key(HASHES), Milliseconds))),
        (4, "HEXPIREAT", Exact, |d| condition_and_fields(d.key(HASHES).deadline(Seconds))),
        (4, "HPEXPIREAT", Exact, |d| condition_and_fields(d.key(HASHES).deadline(Milliseconds))),
        (2, "HTTL", Duration(Seconds), key_and_fields),
        (2, "HPTTL", Duration(Milliseconds), key_and_fields),
        (3, "HEXPIRETIME", Deadline(Seconds), key_and_fields),
        (4, "HPEXPIRETIME", Deadline(Milliseconds), key_and_fields),
        (3, "HPERSIST", Exact, key_and_fields),
        (3, "HGETDEL", Exact, key_and_fields),
        (5, "HGETEX", Exact, |d| fields(d.key(HASHES).options(80, &[|d| expiry(d, "PERSIST")]))),
        (8, "HSETEX", Exact, |d| {
            let count = d.pick(&[1, 1, 2, 3, 20]);
            d.key(HASHES).flag(40, &["FNX", "FXX"]).options(70, &[|d| expiry(d, "KEEPTTL")]);
            d.word("FIELDS").integer(count..=count).times(count as usize, |d| d.member().value())
        }),
    ],
};

/// Ends well after the fixed deadlines, and is drawn from as wide a range as Redis allows.
fn lifetime(d: &mut Draft, unit: Unit) -> &mut Draft {
    let scale = unit as i64;
    d.integer_or(YEAR_2100 * scale..=60_000_000_000 * scale, &[0, -1, 1 << 46, i64::MAX, i64::MIN])
}

/// One of the options that set a deadline, or `alternative`.
fn expiry<'a>(d: &'a mut Draft, alternative: &str) -> &'a mut Draft {
    match d.rng.u8(..5) {
        0 => lifetime(d.word("EX"), Seconds),
        1 => lifetime(d.word("PX"), Milliseconds),
        2 => d.word("EXAT").deadline(Seconds),
        3 => d.word("PXAT").deadline(Milliseconds),
        _ => d.word(alternative),
    }
}

fn fields(d: &mut Draft) -> &mut Draft {
    let count = d.pick(&[1, 1, 2, 3, 20]);
    d.word("FIELDS").integer(count..=count).times(count as usize, Draft::member)
}

fn key_and_fields(d: &mut Draft) -> &mut Draft {
    fields(d.key(HASHES))
}

fn condition_and_fields(d: &mut Draft) -> &mut Draft {
    fields(d.flag(50, &["NX", "XX", "GT", "LT"]))
}
