//! Ids come from `Draft::clock`, since `*` would differ between the servers. For the same reason a
//! least idle time is either none or far longer than any run.

use thermocline_tests::Reply;

use super::CommandGroup;
use crate::differential::draft::{Command, Draft, Pool};
use crate::differential::rules::Rule::{self, Custom, Exact};

const STREAMS: Pool = Pool::Shared("stream");

/// One huge id makes a stream useless, so only these get them, and they are deleted often.
const EXTREME: Pool = Pool::Private("extreme");

/// These end so far in the future that `*` gives both servers the same id, and no message expires.
const PRODUCED: Pool = Pool::Private("produced");
const FUTURE_ID: &str = "99999999999999-0";

const TIMED: Rule = Custom(agree_but_for_time);

/// Times are compared in these units.
const EPOCH_MS: i64 = 100_000_000;

pub const GROUP: CommandGroup = CommandGroup {
    name: "streams",
    pool: STREAMS,
    reads: Some(("stream", &[("XINFO STREAM KEY FULL COUNT 0", TIMED)])),
    generators: &[
        (90, "XADD", Exact, |d| {
            d.key(STREAMS).flag(5, &["NOMKSTREAM"]).maybe(2, trim);
            new_id(d);
            fields(d)
        }),
        (2, "XTRIM", Exact, |d| trim(d.key(STREAMS))),
        (6, "XDEL", Exact, |d| d.key(STREAMS).few(id)),
        (3, "XDELEX", Exact, |d| counted_ids(references(d.key(STREAMS), 70), id)),
        (4, "XACKDEL", Exact, |d| counted_ids(references(group(d.key(STREAMS)), 70), id)),
        (3, "XNACK", Exact, |d| release(group(d.key(STREAMS)), id)),
        (2, "XLEN", Exact, |d| d.key(STREAMS)),
        (4, "XRANGE", Exact, |d| count(bound(bound(d.key(STREAMS), "-"), "+"))),
        (4, "XREVRANGE", Exact, |d| count(bound(bound(d.key(STREAMS), "+"), "-"))),
        (1, "XSETID", Exact, |d| {
            id(d.key(STREAMS)).options(
                40,
                &[
                    |d| d.word("ENTRIESADDED").integer_or(0..=900, &[0, -1, 1 << 40]),
                    |d| id(d.word("MAXDELETEDID")),
                ],
            )
        }),
        (5, "XREAD", Exact, |d| {
            read(d.maybe(2, |d| d.word("NOACK")), |d| d.either(70, id, |d| d.arg_of(&["$", "+"])))
        }),
        (14, "XREADGROUP", Exact, |d| {
            consumer(group(d.word("GROUP"))).flag(15, &["NOACK"]);
            read(d, |d| d.either(75, |d| d.arg(">"), start))
        }),
        (10, "XGROUP CREATE", Exact, |d| {
            group(d.key(STREAMS)).either(70, start, |d| d.arg("$"));
            d.options(30, &[|d| d.word("MKSTREAM"), entries_read])
        }),
        (1, "XGROUP SETID", Exact, |d| {
            group(d.key(STREAMS)).either(70, start, |d| d.arg("$")).options(40, &[entries_read])
        }),
        (1, "XGROUP DESTROY", Exact, |d| group(d.key(STREAMS))),
        (1, "XGROUP CREATECONSUMER", Exact, member),
        (2, "XGROUP DELCONSUMER", Exact, member),
        (8, "XACK", Exact, |d| group(d.key(STREAMS)).few(|d| d.few(id))),
        (6, "XPENDING", TIMED, |d| {
            group(d.key(STREAMS)).maybe(70, |d| {
                d.maybe(30, |d| idle_min(d.word("IDLE")));
                bound(bound(d, "-"), "+").integer(0..=40).maybe(40, consumer)
            })
        }),
        (8, "XCLAIM", Exact, |d| {
            idle_min(member(d)).few(|d| d.few(full_id)).options(
                20,
                &[
                    |d| d.word("IDLE").arg_of(&["0", "-5", "2000000005", "x"]),
                    |d| d.word("TIME").arg_of(&["0", "-5", "1000", "9223372036854775807", "x"]),
                    |d| d.word("RETRYCOUNT").integer_or(0..=9, &[-1, -2, 1 << 40]),
                    |d| d.word("FORCE"),
                    |d| d.word("JUSTID"),
                    |d| id(d.word("LASTID")),
                ],
            )
        }),
        (4, "XAUTOCLAIM", Exact, |d| {
            bound(idle_min(member(d)), "-").options(
                50,
                &[|d| d.word("COUNT").integer_or(1..=12, &[0, -1, 1 << 59]), |d| d.word("JUSTID")],
            )
        }),
        (5, "XINFO STREAM", TIMED, |d| d.key(STREAMS).maybe(40, |d| count(d.word("FULL")))),
        (8, "XINFO GROUPS", Exact, |d| d.key(STREAMS)),
        (2, "XINFO CONSUMERS", TIMED, |d| group(d.key(STREAMS))),
        // Short streams are where the counts of what a group has read are most delicate.
        (8, "XADD", Exact, |d| fields(extreme_id(d.key(EXTREME)))),
        (2, "DEL", Exact, |d| d.key(EXTREME)),
        (3, "XDEL", Exact, |d| d.key(EXTREME).few(extreme_id)),
        (1, "XTRIM", Exact, |d| extreme_id(d.key(EXTREME).word("MINID").flag(30, &["~"]))),
        (2, "XSETID", Exact, |d| {
            extreme_id(d.key(EXTREME)).maybe(30, |d| extreme_id(d.word("MAXDELETEDID")))
        }),
        (2, "XRANGE", Exact, |d| d.key(EXTREME).times(2, extreme_id)),
        (6, "XGROUP CREATE", Exact, |d| extreme_id(d.key(EXTREME).arg("g")).word("MKSTREAM")),
        (6, "XREADGROUP GROUP g c COUNT 1 STREAMS", Exact, |d| {
            d.key(EXTREME).either(80, |d| d.arg(">"), extreme_id)
        }),
        // Among so few ids, a claim often finds its entry.
        (4, "XCLAIM", Exact, |d| {
            d.key(EXTREME).spared().arg("g").arg_of(&["c", "d"]).arg("0").times(4, extreme_id);
            d.flag(60, &["FORCE"]).flag(30, &["JUSTID"])
        }),
        (4, "XACK", Exact, |d| d.key(EXTREME).arg("g").times(4, extreme_id)),
        (4, "XINFO STREAM", TIMED, |d| d.key(EXTREME).word("FULL")),
        (2, "XACKDEL", Exact, |d| counted_ids(references(d.key(EXTREME).arg("g"), 70), extreme_id)),
        (4, "XNACK", Exact, |d| release(d.key(EXTREME).arg("g"), extreme_id)),
        // Only released entries are claimed here. Among those with one time, Redis has its own order.
        (4, "XREADGROUP GROUP g d", TIMED, |d| {
            count(d.spared()).word("CLAIM").arg_of(&["1000000000", "1000000000", "-1", "x"]);
            d.flag(15, &["NOACK"]).word("STREAMS").key(EXTREME).arg_of(&[">", ">", ">", "0"])
        }),
        (2, "XADD", Exact, |d| fields(d.spared().key(PRODUCED).arg(FUTURE_ID))),
        (10, "XADD", Exact, |d| {
            d.spared().key(PRODUCED).word("NOMKSTREAM").maybe(20, |d| d.word("MAXLEN").arg("20"));
            let producer = d.pick(&["p", "p", "p", "q\0", ""]);
            let name = d.rng.u8(..8).to_string();
            d.either(
                60,
                |d| d.word("IDMP").arg(producer).arg(&name),
                |d| d.word("IDMPAUTO").arg(producer),
            );
            d.arg_of(&["*", "*", "*", "*", "*", "5"])
                .few(|d| d.arg_of(&["a", "b"]).arg_of(&["1", ""]))
        }),
        (1, "XIDMPRECORD", Exact, |d| {
            d.spared()
                .key(PRODUCED)
                .arg("r")
                .arg_of(&["a", "b", ""])
                .arg_of(&[FUTURE_ID, FUTURE_ID, "1", "x"])
        }),
        (1, "XCFGSET", Exact, |d| {
            d.key(PRODUCED).options(
                60,
                &[
                    |d| d.word("IDMP-DURATION").integer_or(200..=201, &[0, 86_400, 86_401]),
                    |d| d.word("IDMP-MAXSIZE").integer_or(3..=5, &[0, 10_000, 10_001]),
                ],
            )
        }),
        (2, "XINFO STREAM", TIMED, |d| d.key(PRODUCED)),
    ],
};

fn now(d: &Draft) -> u64 {
    d.clock / 8
}

fn new_id(d: &mut Draft) -> &mut Draft {
    d.clock += 1;
    match d.rng.u8(..20) {
        0 => id(d),
        1 => d.arg(format!("{}-{}", now(d), d.clock)),
        _ => d.arg(format!("{}-*", now(d))),
    }
}

fn recent_time(d: &mut Draft) -> u64 {
    let reach = d.reach() as u64;
    now(d).saturating_sub(d.rng.u64(..=reach))
}

/// Never a plain number, which a missing argument could turn into an idle time.
fn full_id(d: &mut Draft) -> &mut Draft {
    if d.is_odd() {
        return d
            .arg_of(&["-", "+", "$", ">", "", "x", "1-", "-1-1", "1-x", "1-*", "0-0", "(", "(-"]);
    }
    let (ms, seq) = (recent_time(d), d.pick(&[0, 0, 0, 1, 1, 2]));
    d.arg(format!("{ms}-{seq}"))
}

fn id(d: &mut Draft) -> &mut Draft {
    let ms = recent_time(d);
    d.either(80, full_id, |d| d.arg(ms.to_string()))
}

fn start(d: &mut Draft) -> &mut Draft {
    d.either(40, |d| d.arg("0"), id)
}

fn bound<'d>(d: &'d mut Draft, open: &str) -> &'d mut Draft {
    let ms = recent_time(d);
    match d.rng.u8(..10) {
        0 => d.arg(format!("({ms}")),
        1 => d.arg(format!("({ms}-0")),
        2..5 => full_id(d),
        _ => d.arg(open),
    }
}

#[rustfmt::skip]
fn extreme_id(d: &mut Draft) -> &mut Draft {
    if d.chance(75) {
        let ms = d.rng.u8(..7);
        return d.arg(ms.to_string());
    }
    d.arg_of(&[
        "0-*", "0-1", "3-*", "3-18446744073709551615", "4-1", "(3", "(0-0", " 5-+1", "5--0", "5--1",
        "06-01", "5- -2", "9223372036854775808-*", "18446744073709551615-*", "18446744073709551616",
        "18446744073709551615-18446744073709551615", "(18446744073709551615-18446744073709551615",
    ])
}

fn fields(d: &mut Draft) -> &mut Draft {
    d.either(75, |d| d.arg("job").value(), |d| d.few(|d| d.arg_of(&["job", "at", "", "0"]).value()))
}

fn trim(d: &mut Draft) -> &mut Draft {
    references(d, 50);
    let (is_by_length, is_approximate) = (d.chance(50), d.chance(60));
    d.word(if is_by_length { "MAXLEN" } else { "MINID" });
    if is_approximate {
        d.arg("~")
    } else {
        d.flag(30, &["="])
    };
    let (reach, limited) = (d.universe() as i64, if is_approximate { 40 } else { 3 });
    let time = now(d).saturating_sub(d.rng.u64(..=reach as u64));
    if is_by_length {
        d.integer_or(0..=reach, &[0, -1])
    } else {
        d.arg(format!("{time}-1"))
    };
    d.maybe(limited, |d| {
        let most = d.pick(&[12, 250]);
        d.word("LIMIT").integer_or(0..=most, &[0, -1])
    })
}

fn references(d: &mut Draft, percent: u32) -> &mut Draft {
    d.flag(percent, &["KEEPREF", "DELREF", "ACKED", "ACKED"])
}

fn counted_ids(d: &mut Draft, id: fn(&mut Draft) -> &mut Draft) -> &mut Draft {
    let count = d.pick(&[1, 2, 3, 8]);
    d.word("IDS").integer(count..=count).times(count as usize, id)
}

fn release(d: &mut Draft, id: fn(&mut Draft) -> &mut Draft) -> &mut Draft {
    counted_ids(d.word_of(&["SILENT", "FAIL", "FATAL"]), id).options(
        30,
        &[|d| d.word("RETRYCOUNT").integer_or(0..=9, &[-1, 1 << 40]), |d| d.word("FORCE")],
    )
}

fn count(d: &mut Draft) -> &mut Draft {
    let most = d.pick(&[3, 10, 80]);
    d.maybe(70, |d| d.word("COUNT").integer(0..=most))
}

/// Nothing would end a wait, so the only timeout that is not refused is the shortest.
fn read(d: &mut Draft, after: fn(&mut Draft) -> &mut Draft) -> &mut Draft {
    let streams = d.pick(&[1, 1, 1, 2, 3]);
    count(d).maybe(2, |d| d.word("BLOCK").arg_of(&["1", "-1", "0.5", "9223372036854775807"]));
    d.word("STREAMS").times(streams, |d| d.key(STREAMS)).times(streams, after)
}

fn group(d: &mut Draft) -> &mut Draft {
    d.arg_of(&["g", "g", "g", "g", "", "g\0\r\n", "STREAMS"])
}

fn consumer(d: &mut Draft) -> &mut Draft {
    d.arg_of(&[
        "al",
        "al",
        "bo",
        "bo",
        "",
        "al\0",
        "\u{ff}",
        "a-consumer-with-a-name-of-some-length",
    ])
}

fn member(d: &mut Draft) -> &mut Draft {
    consumer(group(d.key(STREAMS)))
}

fn entries_read(d: &mut Draft) -> &mut Draft {
    d.word("ENTRIESREAD").integer(-1..=200)
}

fn idle_min(d: &mut Draft) -> &mut Draft {
    d.arg_of(&["0", "0", "0", "0", "-1", "1000000000", "1000000000", "x"])
}

fn agree_but_for_time(command: &Command, expected: &Reply, actual: &Reply) -> bool {
    let timeless = |reply: &Reply| {
        let leaves = reply.leaves();
        let before = std::iter::once(None).chain(leaves.iter().map(|leaf| leaf.bytes().ok()));
        let leaves = leaves.iter().zip(before).map(|(leaf, before)| match (*leaf, before) {
            // This describes Redis's radix tree.
            (Reply::Integer(_), Some(b"radix-tree-nodes")) => Reply::Null,
            (&Reply::Integer(time), Some(name))
                if time > EPOCH_MS
                    || matches!(name, b"idle" | b"inactive")
                    || command.has("XPENDING") =>
            {
                Reply::Integer(time.div_euclid(EPOCH_MS))
            }
            (leaf, _) => leaf.clone(),
        });
        (leaves.collect::<Vec<_>>(), reply.map_leaves(&|_| Reply::Null))
    };
    timeless(expected) == timeless(actual)
}
