//! When two replies count as the same. Errors are always compared exactly.

use std::collections::{BTreeSet, HashSet};

use anyhow::{Result, ensure};
use thermocline_tests::{Client, Reply};

use super::draft::{Command, FIXED_DATES, Unit, YEAR_2100};
use crate::support::scan_page;

/// How far apart in time the two servers may run one command.
const SKEW_SECONDS: u64 = 30;

#[derive(Clone, Copy)]
pub enum Rule {
    Exact,
    /// Exact but for the sign of a zero score, which Redis keeps only in large sorted sets.
    Scores,
    AnyOrder,
    AnyPairOrder,
    /// Positive integers, at any depth, are spans of time that depend on the clock.
    Duration(Unit),
    /// Positive integers are Unix times: exact if set as such, else as for `Duration`.
    Deadline(Unit),
    /// `NAME [key [count [WITH…]]]` picks at random from what the listing returns.
    Pick(Listing),
    /// `NAME key [count]` also removes its picks. Redis is then made to have picked the same, with
    /// the commands `restore` and `remove`.
    Take {
        listing: Listing,
        restore: &'static str,
        remove: &'static str,
    },
    /// A cursor is followed to its end on each server, and the elements compared as sets.
    Walk(Elements),
    /// For anything else. It gets the command, Redis's reply and ours.
    Custom(fn(&Command, &Reply, &Reply) -> bool),
}

/// A command that lists a collection, with `KEY` for its key, and the leaves per element.
#[derive(Clone, Copy)]
pub struct Listing(pub &'static str, pub usize);

#[derive(Clone, Copy, PartialEq)]
pub enum Elements {
    Keys,
    Members,
    Fields,
    ScoredMembers,
}

impl Command {
    /// What Redis must run just before this command, for `agrees` to judge a random pick.
    pub fn listing(&self) -> Option<Vec<Vec<u8>>> {
        let (Rule::Pick(listing) | Rule::Take { listing, .. }) = self.rule else { return None };
        let key = self.args.get(1).map_or(&[][..], Vec::as_slice);
        Some(Self::on_key(listing.0, key, Rule::Exact).args)
    }

    pub fn agrees(&self, listed: Option<&Reply>, expected: &Reply, actual: &Reply) -> bool {
        // Even a pick is right if Redis made the same one.
        if expected == actual {
            return true;
        }
        if expected.is_error() || actual.is_error() {
            return false;
        }
        match self.rule {
            Rule::Exact | Rule::Walk(_) => false,
            Rule::Scores => expected.map_leaves(&unsign_zero) == actual.map_leaves(&unsign_zero),
            Rule::AnyOrder => sorted(expected, 1) == sorted(actual, 1),
            Rule::AnyPairOrder => sorted(expected, 2) == sorted(actual, 2),
            Rule::Duration(unit) => are_near(expected, actual, unit, |_| false),
            Rule::Deadline(unit) => are_near(expected, actual, unit, |time| {
                (YEAR_2100..=YEAR_2100 + FIXED_DATES).contains(&(time / unit as i64))
            }),
            Rule::Pick(Listing(_, width)) | Rule::Take { listing: Listing(_, width), .. } => {
                shape(expected) == shape(actual)
                    && listed.is_some_and(|listed| self.picked_from(listed, width, actual))
            }
            Rule::Custom(agree) => agree(self, expected, actual),
        }
    }

    fn picked_from(&self, listed: &Reply, listed_width: usize, picks: &Reply) -> bool {
        let width = if self.args.len() == 4 { 2 } else { 1 };
        let may_repeat = self.args.get(2).is_some_and(|count| count.starts_with(b"-"));
        let (listed, picks) = (listed.map_leaves(&unsign_zero), picks.map_leaves(&unsign_zero));
        let (listed, picks) = (listed.leaves(), picks.leaves());
        let mut left: HashSet<_> = listed.chunks(listed_width).map(|it| &it[..width]).collect();
        picks.chunks(width).all(|it| if may_repeat { left.contains(it) } else { left.remove(it) })
    }

    /// The commands that turn Redis's random removal into ours.
    pub fn mirror(&self, expected: &Reply, actual: &Reply) -> Result<Vec<Vec<Vec<u8>>>> {
        let Rule::Take { restore, remove, .. } = self.rule else { return Ok(Vec::new()) };
        if expected == actual {
            return Ok(Vec::new());
        }
        let command = |name: &str, picks: &Reply| {
            let picks = picks.leaves().into_iter().map(|pick| Ok(pick.bytes()?.to_vec()));
            [Ok(name.into()), Ok(self.args[1].clone())].into_iter().chain(picks).collect()
        };
        [command(restore, expected), command(remove, actual)].into_iter().collect()
    }

    /// Follows the cursor to its end. Returns the distinct elements in order, or the error.
    pub fn walk(&self, elements: Elements, client: &mut Client) -> Result<Reply> {
        let cursor_position = if elements == Elements::Keys { 1 } else { 2 };
        let width = match elements {
            Elements::Keys | Elements::Members => 1,
            Elements::Fields if self.has("NOVALUES") => 1,
            Elements::Fields | Elements::ScoredMembers => 2,
        };
        let (mut args, mut found) = (self.args.clone(), BTreeSet::new());
        for pages in 0.. {
            ensure!(pages < 100_000, "the cursor never came back to 0");
            let reply = client.call(&args)?;
            if reply.is_error() {
                return Ok(reply);
            }
            let (cursor, page) = scan_page(&reply)?;
            for mut element in page.chunks(width).map(<[Reply]>::to_vec) {
                // Redis prints more digits here for a large sorted set than for a small one.
                if let (Elements::ScoredMembers, [_, Reply::Bulk(score)]) =
                    (elements, &mut *element)
                {
                    *score = (str::from_utf8(score)?.parse::<f64>()? + 0.0).to_string().into();
                }
                found.insert(Reply::Array(element));
            }
            if cursor == 0 {
                break;
            }
            args[cursor_position] = cursor.to_string().into();
        }
        Ok(Reply::Array(found.into_iter().collect()))
    }
}

fn unsign_zero(leaf: &Reply) -> Reply {
    match leaf {
        Reply::Bulk(text) if text == b"-0" => Reply::bulk("0"),
        Reply::Double(text) if text == b"-0" => Reply::Double(b"0".into()),
        _ => leaf.clone(),
    }
}

/// The reply with its runs of `width` elements in order.
fn sorted(reply: &Reply, width: usize) -> Reply {
    let sort = |items: &[Reply]| {
        let mut runs: Vec<_> = items.chunks(width).collect();
        runs.sort_unstable();
        runs.concat()
    };
    match reply {
        Reply::Array(items) => Reply::Array(sort(items)),
        Reply::Set(items) => Reply::Set(sort(items)),
        Reply::Map(pairs) => {
            let mut pairs = pairs.clone();
            pairs.sort_unstable();
            Reply::Map(pairs)
        }
        _ => reply.clone(),
    }
}

/// The reply's types and lengths, without its content.
fn shape(reply: &Reply) -> Reply {
    reply.map_leaves(&|leaf| match leaf {
        Reply::Bulk(_) => Reply::Bulk(Vec::new()),
        Reply::Double(_) => Reply::Double(Vec::new()),
        Reply::Integer(_) => Reply::Integer(0),
        _ => leaf.clone(),
    })
}

fn are_near(expected: &Reply, actual: &Reply, unit: Unit, is_exact: impl Fn(i64) -> bool) -> bool {
    let mut leaves = expected.leaves().into_iter().zip(actual.leaves());
    shape(expected) == shape(actual)
        && leaves.all(|leaves| match leaves {
            (&Reply::Integer(expected @ 1..), &Reply::Integer(actual)) if !is_exact(expected) => {
                expected.abs_diff(actual) <= SKEW_SECONDS * unit as u64
            }
            (expected, actual) => expected == actual,
        })
}

#[test]
fn rules_reject_what_differs() {
    let array = |text: &str| Reply::Array(text.split(' ').map(Reply::bulk).collect());
    let listed = array("a 1 b 2 c 3");
    let agree = |rule, line: &str, expected: &Reply, actual: &Reply| {
        let command = Command::new(&line.split(' ').collect::<Vec<_>>(), rule);
        command.agrees(Some(&listed), expected, actual)
    };
    let pick = Rule::Pick(Listing("HGETALL KEY", 2));
    for (rule, line, expected, right, wrong) in [
        (Rule::Scores, "ZRANGE", "a 0 b 1", "a -0 b 1", "b 1 a 0"),
        (Rule::AnyOrder, "HVALS", "1 1 2", "2 1 1", "1 2 2"),
        (Rule::AnyPairOrder, "HGETALL", "a 1 b 2", "b 2 a 1", "a 2 b 1"),
        (pick, "HRANDFIELD h 2", "a b", "c a", "c c"),
        (pick, "HRANDFIELD h 2", "a b", "c a", "c"),
        (pick, "HRANDFIELD h -2", "a b", "c c", "c 3"),
        (pick, "HRANDFIELD h 1 WITHVALUES", "a 1", "b 2", "b 3"),
    ] {
        assert!(agree(rule, line, &array(expected), &array(right)), "{line} => {right}");
        assert!(!agree(rule, line, &array(expected), &array(wrong)), "{line} => {wrong}");
    }
    let deadline = Rule::Deadline(Unit::Seconds);
    for (expected, actual, agrees) in
        [(900, 901, true), (900, 1000, false), (-1, -2, false), (YEAR_2100, YEAR_2100 + 1, false)]
    {
        let (expected, actual) = (Reply::Integer(expected), Reply::Integer(actual));
        assert_eq!(agree(deadline, "EXPIRETIME", &expected, &actual), agrees, "{actual}");
    }
}
