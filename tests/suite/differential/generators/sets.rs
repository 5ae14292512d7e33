use super::CommandGroup;
use crate::differential::draft::Tide::{Ebb, Flood};
use crate::differential::draft::{Draft, Pool};
use crate::differential::rules::Rule::{AnyOrder, Exact, Pick, Take, Walk};
use crate::differential::rules::{Elements, Listing};

pub const SETS: Pool = Pool::Shared("set");

const MEMBERS: Listing = Listing("SMEMBERS KEY", 1);

pub const GROUP: CommandGroup = CommandGroup {
    name: "sets",
    pool: SETS,
    reads: Some(("set", &[("SMEMBERS KEY", AnyOrder), ("SCARD KEY", Exact)])),
    generators: &[
        (24, "SADD", Exact, |d| set(d).many_in(Flood, Draft::member)),
        (16, "SREM", Exact, |d| set(d).many_in(Ebb, Draft::member)),
        (5, "SMOVE", Exact, |d| set(set(d)).member()),
        (5, "SPOP", Take { listing: MEMBERS, restore: "SADD", remove: "SREM" }, |d| {
            set(d).maybe(50, |d| d.integer(0..=8))
        }),
        (5, "SRANDMEMBER", Pick(MEMBERS), |d| set(d).maybe(75, Draft::pick_count)),
        (5, "SCARD", Exact, set),
        (8, "SISMEMBER", Exact, |d| set(d).member()),
        (4, "SMISMEMBER", Exact, |d| set(d).many_in(Flood, Draft::member)),
        (3, "SMEMBERS", AnyOrder, set),
        (2, "SSCAN", Walk(Elements::Members), |d| set(d).scan_arguments()),
        (2, "SINTER", AnyOrder, |d| d.few(set)),
        (2, "SUNION", AnyOrder, |d| d.few(set)),
        (2, "SDIFF", AnyOrder, |d| d.few(set)),
        (1, "SINTERSTORE", Exact, |d| set(d).few(set)),
        (2, "SUNIONSTORE", Exact, |d| set(d).few(set)),
        (1, "SDIFFSTORE", Exact, |d| set(d).few(set)),
        (2, "SINTERCARD", Exact, |d| {
            d.counted_keys(set);
            d.options(50, &[|d| d.word("LIMIT").integer(0..=20)])
        }),
    ],
};

fn set(d: &mut Draft) -> &mut Draft {
    d.key(SETS)
}
