//! Commands for keys of any type, their deadlines, and databases.

use thermocline_tests::Reply;

use super::CommandGroup;
use super::strings::STRINGS;
use crate::differential::dataset::DATABASES;
use crate::differential::draft::Draft;
use crate::differential::draft::Unit::{Milliseconds, Seconds};
use crate::differential::rules::Rule::{AnyOrder, Custom, Deadline, Duration, Exact, Pick, Walk};
use crate::differential::rules::{Elements, Listing};

pub const GROUP: CommandGroup = CommandGroup {
    name: "keys",
    pool: STRINGS,
    reads: None,
    generators: &[
        (4, "DEL", Exact, |d| d.few(Draft::any_key)),
        (2, "UNLINK", Exact, |d| d.few(Draft::any_key)),
        (5, "EXISTS", Exact, |d| d.few(Draft::any_key)),
        (2, "TOUCH", Exact, |d| d.few(Draft::any_key)),
        (4, "TYPE", Exact, Draft::any_key),
        (3, "RENAME", Exact, |d| d.any_key().similar_key()),
        (3, "RENAMENX", Exact, |d| d.any_key().similar_key()),
        (6, "COPY", Exact, |d| {
            d.any_key().similar_key();
            d.options(50, &[|d| d.word("REPLACE"), |d| database(d.word("DB"))])
        }),
        (3, "MOVE", Exact, |d| database(d.any_key())),
        (3, "DUMP", Custom(|_, redis, ours| redis.is_null() == ours.is_null()), Draft::any_key),
        (5, "RESTORE", Exact, restore),
        (2, "KEYS", AnyOrder, Draft::glob),
        (2, "SCAN", Walk(Elements::Keys), |d| {
            let types = &["string", "hash", "zset", "set", "list", "stream", "ZSET", "nothing"];
            d.scan_arguments().maybe(40, |d| d.word("TYPE").arg_of(types))
        }),
        (2, "RANDOMKEY", Pick(Listing("KEYS *", 1)), |d| d),
        (4, "EXPIRE", Exact, |d| condition(d.any_key().time_to_live(Seconds))),
        (4, "PEXPIRE", Exact, |d| condition(d.any_key().time_to_live(Milliseconds))),
        (4, "EXPIREAT", Exact, |d| condition(d.any_key().deadline(Seconds))),
        (4, "PEXPIREAT", Exact, |d| condition(d.any_key().deadline(Milliseconds))),
        (3, "PERSIST", Exact, Draft::any_key),
        (3, "TTL", Duration(Seconds), Draft::any_key),
        (3, "PTTL", Duration(Milliseconds), Draft::any_key),
        (3, "EXPIRETIME", Deadline(Seconds), Draft::any_key),
        (4, "PEXPIRETIME", Deadline(Milliseconds), Draft::any_key),
        (3, "DBSIZE", Exact, |d| d),
        (3, "SELECT", Exact, |d| d.either(65, |d| d.arg("0"), database)),
        (1, "SWAPDB", Exact, |d| database(database(d))),
        (1, "FLUSHDB", Exact, |d| d.flag(50, &["SYNC", "ASYNC"])),
        (1, "FLUSHALL", Exact, |d| d.flag(50, &["SYNC", "ASYNC"])),
        (1, "PING", Exact, |d| d.maybe(50, Draft::value)),
        (1, "ECHO", Exact, Draft::value),
        (1, "INFO KEYSPACE", Custom(|_, redis, ours| key_counts(redis) == key_counts(ours)), |d| d),
    ],
};

fn database(d: &mut Draft) -> &mut Draft {
    if d.is_odd() {
        d.arg_of(&["16", "-1", "x", "", "01", "4294967296", "9223372036854775808"])
    } else {
        d.arg_of(&DATABASES)
    }
}

/// What Redis 8.8 dumps for a string, a list and a set.
const PAYLOADS: [&[u8]; 3] = [
    b"\x00\x05hello\x0e\x00\x11)\x07\t6\x074{",
    b"\x12\x01\x02\x0c\x0c\x00\x00\x00\x02\x00\x81a\x02\x01\x01\xff\x0e\x00\xe6\xcd\xf3\\\xff$\xbe\xf4",
    b"\x0b\x0c\x02\x00\x00\x00\x02\x00\x00\x00\x01\x00\x03\x00\x0e\x00\x1bA\x99B\x04\xb0\xd5\xd3",
];

fn restore(d: &mut Draft) -> &mut Draft {
    let (payload, is_absolute) = (d.pick(&PAYLOADS), d.chance(40));
    let (skipped, is_odd) = (usize::from(d.is_odd()), d.is_odd());
    // Without its ABSTTL, a time in the past would be one that is about to pass.
    d.any_key().spared().arg_of(match (is_odd, is_absolute) {
        (true, _) => &["-1", "x", ""],
        (_, true) => &["0", "1", "4102444800000"],
        _ => &["0", "0", "100000000"],
    });
    d.arg(&payload[skipped..]).flag(if is_absolute { 100 } else { 0 }, &["ABSTTL"]);
    d.flag(60, &["REPLACE"]).options(
        15,
        &[|d| d.word("IDLETIME").integer(-1..=9), |d| d.word("FREQ").integer(-9..=300)],
    )
}

fn condition(d: &mut Draft) -> &mut Draft {
    d.flag(50, &["NX", "XX", "GT", "LT"]).maybe(5, |d| d.word("XX"))
}

/// Each database's `dbN:keys=…,expires=…`. What follows on its line is an estimate.
fn key_counts(info: &Reply) -> Option<Vec<Vec<&str>>> {
    let lines = info.text().ok()?.lines().filter(|line| line.contains(":keys="));
    Some(lines.map(|line| line.split(',').take(2).collect()).collect())
}
