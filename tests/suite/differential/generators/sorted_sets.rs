use super::CommandGroup;
use super::sets::SETS;
use crate::differential::draft::Tide::{Ebb, Flood};
use crate::differential::draft::{Draft, Pool};
use crate::differential::rules::Rule::{Exact, Pick, Scores, Walk};
use crate::differential::rules::{Elements, Listing};

pub const BOARDS: Pool = Pool::Shared("zset");

/// Every score is 0 here. With mixed scores, Redis leaves ranges by name undefined.
const NAMES: Pool = Pool::Private("lex");

const EVERYTHING: &str = "ZRANGE KEY 0 -1 WITHSCORES";

const BRIEFLY: &str = "0.001";

pub const GROUP: CommandGroup = CommandGroup {
    name: "sorted-sets",
    pool: BOARDS,
    reads: Some(("zset", &[(EVERYTHING, Scores), ("ZCARD KEY", Exact)])),
    generators: &[
        (30, "ZADD", Exact, |d| board(d).many_in(Flood, |d| d.float().member())),
        (14, "ZADD", Exact, |d| add_options(board(d)).many_in(Flood, |d| d.float().member())),
        (6, "ZADD", Scores, |d| {
            add_options(board(d)).word("INCR").float().member().maybe(5, |d| d.float().member())
        }),
        (12, "ZINCRBY", Scores, |d| board(d).float().member()),
        (16, "ZREM", Exact, |d| board(d).many_in(Ebb, Draft::member)),
        (3, "ZREMRANGEBYRANK", Exact, |d| board(d).index_range()),
        (3, "ZREMRANGEBYSCORE", Exact, |d| scores(board(d), Order::Up)),
        (3, "ZPOPMIN", Scores, |d| board(d).maybe(60, |d| d.integer(0..=10))),
        (3, "ZPOPMAX", Scores, |d| board(d).maybe(60, |d| d.integer(0..=10))),
        (3, "ZMPOP", Scores, multi_pop),
        (1, "BZPOPMIN", Scores, |d| d.few(board).arg(BRIEFLY)),
        (1, "BZPOPMAX", Scores, |d| d.few(board).arg(BRIEFLY)),
        (1, "BZMPOP", Scores, |d| multi_pop(d.arg(BRIEFLY))),
        (5, "ZCARD", Exact, board),
        (6, "ZSCORE", Scores, |d| board(d).member()),
        (4, "ZMSCORE", Scores, |d| board(d).many_in(Flood, Draft::member)),
        (8, "ZRANK", Scores, |d| board(d).member().flag(40, &["WITHSCORE"])),
        (8, "ZREVRANK", Scores, |d| board(d).member().flag(40, &["WITHSCORE"])),
        (8, "ZCOUNT", Exact, |d| scores(board(d), Order::Up)),
        (16, "ZRANGE", Scores, |d| with_scores(any_range(d))),
        (4, "ZREVRANGE", Scores, |d| with_scores(board(d).index_range())),
        (4, "ZRANGEBYSCORE", Scores, |d| score_options(scores(board(d), Order::Up))),
        (4, "ZREVRANGEBYSCORE", Scores, |d| score_options(scores(board(d), Order::Down))),
        (3, "ZRANGESTORE", Exact, |d| any_range(board(d)).maybe(3, with_scores)),
        (4, "ZRANDMEMBER", Pick(Listing(EVERYTHING, 2)), |d| {
            board(d).maybe(75, |d| with_scores(d.pick_count()))
        }),
        (2, "ZSCAN", Walk(Elements::ScoredMembers), |d| board(d).scan_arguments()),
        (2, "ZUNION", Scores, |d| with_scores(weighted_inputs(d))),
        (3, "ZINTER", Scores, |d| with_scores(weighted_inputs(d))),
        (2, "ZDIFF", Scores, |d| with_scores(inputs(d))),
        (2, "ZUNIONSTORE", Exact, |d| weighted_inputs(board(d)).maybe(3, with_scores)),
        (1, "ZINTERSTORE", Exact, |d| weighted_inputs(board(d)).maybe(3, with_scores)),
        (1, "ZDIFFSTORE", Exact, |d| inputs(board(d)).maybe(3, with_scores)),
        (2, "ZINTERCARD", Exact, |d| inputs(d).options(50, &[|d| d.word("LIMIT").integer(0..=20)])),
        (8, "ZADD", Exact, |d| d.key(NAMES).many_in(Flood, |d| d.arg("0").member())),
        (3, "ZREM", Exact, |d| d.key(NAMES).many_in(Ebb, Draft::member)),
        (2, "ZREMRANGEBYLEX", Exact, |d| names(d.key(NAMES), Order::Up)),
        (4, "ZLEXCOUNT", Exact, |d| names(d.key(NAMES), Order::Up)),
        (3, "ZRANGEBYLEX", Exact, |d| names(d.key(NAMES), Order::Up).options(50, &[limit])),
        (3, "ZREVRANGEBYLEX", Exact, |d| names(d.key(NAMES), Order::Down).options(50, &[limit])),
    ],
};

#[derive(Clone, Copy, PartialEq)]
enum Order {
    Up,
    Down,
}

fn board(d: &mut Draft) -> &mut Draft {
    d.key(BOARDS)
}

fn with_scores(d: &mut Draft) -> &mut Draft {
    d.flag(50, &["WITHSCORES"])
}

fn multi_pop(d: &mut Draft) -> &mut Draft {
    d.counted_keys(board);
    d.word_of(&["MIN", "MAX"]).options(60, &[|d| d.word("COUNT").integer(1..=10)])
}

fn add_options(d: &mut Draft) -> &mut Draft {
    d.options(
        40,
        &[|d| d.word_of(&["NX", "XX", "XX"]), |d| d.word_of(&["GT", "LT"]), |d| d.word("CH")],
    )
}

fn limit(d: &mut Draft) -> &mut Draft {
    let reach = d.reach() / 3;
    d.word("LIMIT").integer(0..=reach).integer(-1..=12)
}

fn score_options(d: &mut Draft) -> &mut Draft {
    d.options(55, &[limit, |d| d.word("WITHSCORES")])
}

/// Two bounds, lowest first, in the given order. Now and then they are the wrong way round.
fn bounds(d: &mut Draft, mut bounds: [Vec<u8>; 2], order: Order) -> &mut Draft {
    if (order == Order::Down) != d.chance(5) {
        bounds.reverse();
    }
    d.arg(&bounds[0]).arg(&bounds[1])
}

fn scores(d: &mut Draft, order: Order) -> &mut Draft {
    let mut scores = [("-inf", d.float_text()), ("+inf", d.float_text())]
        .map(|(end, score)| if d.chance(12) { end.into() } else { score });
    let value = |text: &String| text.parse::<f64>().unwrap_or_default();
    scores.sort_by(|a, b| value(a).total_cmp(&value(b)));
    let scores = scores.map(|score| [d.pick(&["", "", "("]), &score].concat().into());
    bounds(d, scores, order)
}

fn names(d: &mut Draft, order: Order) -> &mut Draft {
    let mut names = [d.member_name(), d.member_name()];
    names.sort();
    let [low, high] = names;
    let names = [("-", low), ("+", high)].map(|(end, name)| match d.rng.u8(..8) {
        _ if d.is_odd() => d.pick(&["-", "+", "", "m1", "[", "(", "+x", "-x"]).into(),
        0 => end.into(),
        // The start of a name lies between members.
        1 => [b"[", &name[..name.len() / 2]].concat(),
        _ => [d.pick(&[b"[", b"("]), &name[..]].concat(),
    });
    bounds(d, names, order)
}

/// A key and a range of it, as ZRANGE takes them.
fn any_range(d: &mut Draft) -> &mut Draft {
    let order = d.pick(&[Order::Up, Order::Down]);
    match d.rng.u8(..5) {
        0 | 1 => board(d).index_range().maybe(3, limit),
        2 | 3 => scores(board(d), order).word("BYSCORE").options(50, &[limit]),
        _ => names(d.key(NAMES), order).word("BYLEX").options(50, &[limit]),
    };
    if order == Order::Down { d.word("REV") } else { d }
}

fn input(d: &mut Draft) -> &mut Draft {
    d.either(85, board, |d| d.key(SETS))
}

fn inputs(d: &mut Draft) -> &mut Draft {
    d.counted_keys(input);
    d
}

fn weighted_inputs(d: &mut Draft) -> &mut Draft {
    let count = d.counted_keys(input);
    d.maybe(40, |d| d.word("WEIGHTS").times(count, Draft::float))
        .options(50, &[|d| d.word("AGGREGATE").word_of(&["SUM", "MIN", "MAX", "COUNT"])])
}
