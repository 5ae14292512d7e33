use super::CommandGroup;
use crate::differential::draft::Tide::{Ebb, Flood};
use crate::differential::draft::{Draft, Pool};
use crate::differential::rules::Rule::{AnyOrder, AnyPairOrder, Exact, Pick, Walk};
use crate::differential::rules::{Elements, Listing};

pub const HASHES: Pool = Pool::Shared("hash");

pub const GROUP: CommandGroup = CommandGroup {
    name: "hashes",
    pool: HASHES,
    reads: Some(("hash", &[("HGETALL KEY", AnyPairOrder), ("HLEN KEY", Exact)])),
    generators: &[
        (24, "HSET", Exact, fields_and_values),
        (3, "HMSET", Exact, fields_and_values),
        (5, "HSETNX", Exact, |d| field(d).value()),
        (20, "HDEL", Exact, |d| d.key(HASHES).many_in(Ebb, Draft::member)),
        (8, "HINCRBY", Exact, |d| field(d).integer(-100..=100)),
        (6, "HINCRBYFLOAT", Exact, |d| field(d).float()),
        (12, "HGET", Exact, field),
        (6, "HMGET", Exact, |d| d.key(HASHES).many_in(Flood, Draft::member)),
        (4, "HEXISTS", Exact, field),
        (4, "HSTRLEN", Exact, field),
        (6, "HLEN", Exact, |d| d.key(HASHES)),
        (3, "HGETALL", AnyPairOrder, |d| d.key(HASHES)),
        (2, "HKEYS", AnyOrder, |d| d.key(HASHES)),
        (2, "HVALS", AnyOrder, |d| d.key(HASHES)),
        (5, "HRANDFIELD", Pick(Listing("HGETALL KEY", 2)), |d| {
            d.key(HASHES).maybe(75, |d| d.pick_count().flag(50, &["WITHVALUES"]))
        }),
        (2, "HSCAN", Walk(Elements::Fields), |d| {
            d.key(HASHES).scan_arguments().flag(30, &["NOVALUES"])
        }),
    ],
};

fn field(d: &mut Draft) -> &mut Draft {
    d.key(HASHES).member()
}

fn fields_and_values(d: &mut Draft) -> &mut Draft {
    d.key(HASHES).many_in(Flood, |d| d.member().value())
}
