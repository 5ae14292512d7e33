use super::CommandGroup;
use crate::differential::draft::Tide::Flood;
use crate::differential::draft::{Draft, Pool};
use crate::differential::rules::Rule::Exact;

pub const LISTS: Pool = Pool::Shared("list");

pub const GROUP: CommandGroup = CommandGroup {
    name: "lists",
    pool: LISTS,
    reads: Some(("list", &[("LRANGE KEY 0 -1", Exact), ("LLEN KEY", Exact)])),
    generators: &[
        (12, "LPUSH", Exact, elements),
        (12, "RPUSH", Exact, elements),
        (2, "LPUSHX", Exact, elements),
        (2, "RPUSHX", Exact, elements),
        (8, "LPOP", Exact, |d| list(d).maybe(50, count)),
        (8, "RPOP", Exact, |d| list(d).maybe(50, count)),
        (4, "LMPOP", Exact, multi_pop),
        (6, "LMOVE", Exact, |d| end(end(list(list(d))))),
        (3, "RPOPLPUSH", Exact, |d| list(list(d))),
        (1, "BLPOP", Exact, |d| timeout(d.few(list))),
        (1, "BRPOP", Exact, |d| timeout(d.few(list))),
        (1, "BLMPOP", Exact, |d| multi_pop(timeout(d))),
        (1, "BLMOVE", Exact, |d| timeout(end(end(list(list(d)))))),
        (1, "BRPOPLPUSH", Exact, |d| timeout(list(list(d)))),
        (4, "LLEN", Exact, list),
        (8, "LINDEX", Exact, |d| list(d).index()),
        (8, "LRANGE", Exact, |d| list(d).index_range()),
        (8, "LPOS", Exact, |d| {
            element(list(d)).options(
                45,
                &[
                    |d| d.word("RANK").integer(-3..=3),
                    |d| d.word("COUNT").integer(0..=4),
                    |d| count(d.word("MAXLEN")),
                ],
            )
        }),
        (6, "LSET", Exact, |d| {
            // Redis cuts the index to 32 bits, and so overwrites an element that was not named.
            let reach = list(d).reach();
            element(d.integer_or(-reach..=reach, &[i32::MIN.into(), i32::MAX.into()]))
        }),
        (6, "LINSERT", Exact, |d| element(element(list(d).word_of(&["BEFORE", "AFTER"])))),
        (8, "LREM", Exact, |d| element(list(d).either(70, |d| d.integer(-2..=2), Draft::index))),
        (4, "LTRIM", Exact, |d| {
            let reach = list(d).reach();
            d.either(25, Draft::index_range, |d| d.integer(0..=reach).integer(-reach - 1..=-1))
        }),
    ],
};

fn list(d: &mut Draft) -> &mut Draft {
    d.key(LISTS)
}

fn end(d: &mut Draft) -> &mut Draft {
    d.word_of(&["LEFT", "RIGHT"])
}

/// Short, since nothing will come. No key's name is a number, so damage cannot make it longer.
fn timeout(d: &mut Draft) -> &mut Draft {
    if d.is_odd() { d.arg_of(&["-1", "x", "", "inf", "1e300"]) } else { d.arg("0.001") }
}

fn count(d: &mut Draft) -> &mut Draft {
    let reach = d.reach();
    d.integer(0..=reach)
}

/// A few elements are common, so that searches and removals find many.
fn element(d: &mut Draft) -> &mut Draft {
    d.either(25, |d| d.arg_of(&["a", "1"]), |d| d.either(85, Draft::member, Draft::value))
}

fn elements(d: &mut Draft) -> &mut Draft {
    list(d).many_in(Flood, element)
}

fn multi_pop(d: &mut Draft) -> &mut Draft {
    d.counted_keys(list);
    end(d).options(50, &[|d| count(d.word("COUNT"))])
}
