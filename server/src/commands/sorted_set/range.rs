//! Sorted sets: ranges by rank, by score and by name.

use std::ops::Range;

use thermocline_proto::number::parse_f64_bound;
use thermocline_storage::Direction::{self, Backward, Forward};
use thermocline_storage::types::{LexBound, ScoreBound, SortedSet, SortedSetBuilder};

use super::listing::Listing;
use crate::commands::collections::ordered;
use crate::commands::collections::stored::store_result;
use crate::commands::prelude::*;
use crate::state::command::integer;

const LISTING: &str = "O(log n + members returned), at any offset";
const REMOVING: &str = "O(log n + members removed)";

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::read("zrange", -4, |view, args, out| list(view, args, out, None))
        .doc("key start stop [BYSCORE | BYLEX] [REV] [LIMIT offset count] [WITHSCORES]", "Returns a range of members.", LISTING),
    Command::read("zrevrange", -4, |view, args, out| list(view, args, out, Some((By::Rank, Backward))))
        .doc("key start stop [WITHSCORES]", "Returns members by position, highest score first.", LISTING),
    Command::read("zrangebyscore", -4, |view, args, out| list(view, args, out, Some((By::Score, Forward))))
        .doc("key min max [WITHSCORES] [LIMIT offset count]", "Returns the members between two scores.", LISTING),
    Command::read("zrevrangebyscore", -4, |view, args, out| list(view, args, out, Some((By::Score, Backward))))
        .doc("key max min [WITHSCORES] [LIMIT offset count]", "Returns the members between two scores, highest first.", LISTING),
    Command::read("zrangebylex", -4, |view, args, out| list(view, args, out, Some((By::Name, Forward))))
        .doc("key min max [LIMIT offset count]", "Returns the members between two names.", LISTING),
    Command::read("zrevrangebylex", -4, |view, args, out| list(view, args, out, Some((By::Name, Backward))))
        .doc("key max min [LIMIT offset count]", "Returns the members between two names, last first.", LISTING),
    Command::write("zrangestore", -5, zrangestore)
        .emits("zrangestore").grows().keys(&[Keys::at(1, Access::Write), Keys::at(2, Access::Read)]).counts_lookups()
        .doc("destination key start stop [BYSCORE | BYLEX] [REV] [LIMIT offset count]", "Stores a range of members.", "O(log n + m log m) for m members stored"),
    Command::read("zcount", 4, |view, args, out| count(view, args, out, By::Score)).fast()
        .doc("key min max", "Counts the members between two scores.", "O(log n)"),
    Command::read("zlexcount", 4, |view, args, out| count(view, args, out, By::Name)).fast()
        .doc("key min max", "Counts the members between two names.", "O(log n)"),
    Command::write("zremrangebyrank", 4, |txn, args, out| remove(txn, args, out, By::Rank)).emits("zremrangebyrank")
        .doc("key start stop", "Removes members by position.", REMOVING),
    Command::write("zremrangebyscore", 4, |txn, args, out| remove(txn, args, out, By::Score)).emits("zremrangebyscore")
        .doc("key min max", "Removes the members between two scores.", REMOVING),
    Command::write("zremrangebylex", 4, |txn, args, out| remove(txn, args, out, By::Name)).emits("zremrangebylex")
        .doc("key min max", "Removes the members between two names.", REMOVING),
];

#[derive(Clone, Copy, PartialEq, Eq)]
enum By {
    Rank,
    Score,
    Name,
}

#[derive(Clone, Copy)]
enum Bounds<'a> {
    /// The first and the last rank, both included. A negative one counts from the far end.
    Ranks(i64, i64),
    Scores(ScoreBound, ScoreBound),
    Names(LexBound<'a>, LexBound<'a>),
}

impl<'a> Bounds<'a> {
    fn parse(by: By, low: &'a [u8], high: &'a [u8]) -> Outcome<Self> {
        Ok(match by {
            By::Rank => Self::Ranks(integer(low)?, integer(high)?),
            By::Score => Self::Scores(score_bound(low)?, score_bound(high)?),
            By::Name => Self::Names(name_bound(low)?, name_bound(high)?),
        })
    }

    fn ranks(self, view: &mut View<'_>, set: &SortedSet) -> Outcome<Range<u64>> {
        Ok(match self {
            Self::Ranks(start, stop) => ordered::ranks(start, stop, set.len()),
            Self::Scores(min, max) => set.ranks_by_score(view, min, max)?,
            Self::Names(min, max) => {
                if view.is_applying() && depends_on_layout(view, set, [min, max])? {
                    return Err(Error::unrepeatable("names that their scores put out of order"));
                }
                set.ranks_by_name(view, min, max)?
            }
        })
    }
}

/// Whether unequal scores have put the names out of order around a bound. If so, where a search for
/// that bound ends depends on which members it looks at.
fn depends_on_layout(
    view: &mut View<'_>,
    set: &SortedSet,
    [min, max]: [LexBound<'_>; 2],
) -> Outcome<bool> {
    let Some((_, score)) = set.members(0..set.len(), Forward).next(view)? else { return Ok(false) };
    let score = ScoreBound::Included(score);
    if set.ranks_by_score(view, score, score)?.end == set.len() {
        return Ok(false);
    }
    let is_past = |name: &[u8], bound, is_max: bool| match bound {
        LexBound::Lowest => true,
        LexBound::Highest => false,
        LexBound::Included(limit) => name > limit || (name == limit && !is_max),
        LexBound::Excluded(limit) => name > limit || (name == limit && is_max),
    };
    view.expect_work(set.len())?;
    let mut members = set.members(0..set.len(), Forward);
    let mut passed = 0;
    while let Some((name, _)) = members.next(view)? {
        let passes = u8::from(is_past(name, min, false)) + u8::from(is_past(name, max, true));
        if passes < passed {
            return Ok(true);
        }
        passed = passes;
    }
    Ok(false)
}

fn score_bound(text: &[u8]) -> Outcome<ScoreBound> {
    let bound = match text {
        [b'(', score @ ..] => parse_f64_bound(score).map(ScoreBound::Excluded),
        score => parse_f64_bound(score).map(ScoreBound::Included),
    };
    bound.ok_or("ERR min or max is not a float".into())
}

fn name_bound(text: &[u8]) -> Outcome<LexBound<'_>> {
    match text {
        [b'-'] | [b'-', 0, ..] => Ok(LexBound::Lowest),
        [b'+'] | [b'+', 0, ..] => Ok(LexBound::Highest),
        [b'[', name @ ..] => Ok(LexBound::Included(name)),
        [b'(', name @ ..] => Ok(LexBound::Excluded(name)),
        _ => Err("ERR min or max not valid string range item".into()),
    }
}

/// The arguments of `ZRANGE` and the other range commands, after the key.
struct Query<'a> {
    bounds: Bounds<'a>,
    direction: Direction,
    offset: i64,
    /// The most members to return. A negative number means no limit.
    limit: i64,
    with_scores: bool,
}

impl<'a> Query<'a> {
    /// `fixed` is the order of a command such as `ZREVRANGEBYSCORE`. Without it, the options decide.
    fn parse(
        mut args: Args<'a>,
        fixed: Option<(By, Direction)>,
        takes_withscores: bool,
    ) -> Outcome<Self> {
        let (mut low, mut high) = (args.bytes()?, args.bytes()?);
        let (mut by, mut direction) = fixed.unzip();
        let mut offset = 0;
        let mut limit = -1;
        let mut with_scores = false;
        while let Some(keyword) = args.keyword() {
            match &*keyword {
                b"WITHSCORES" if takes_withscores => with_scores = true,
                b"LIMIT" if args.len() >= 2 => (offset, limit) = (args.integer()?, args.integer()?),
                b"REV" if direction.is_none() => direction = Some(Backward),
                b"BYSCORE" if by.is_none() => by = Some(By::Score),
                b"BYLEX" if by.is_none() => by = Some(By::Name),
                _ => return Err(Error::SYNTAX),
            }
        }
        let by = by.unwrap_or(By::Rank);
        let direction = direction.unwrap_or(Forward);
        match by {
            By::Rank if limit != -1 => {
                return Err(
                    "ERR syntax error, LIMIT is only supported in combination with either \
                            BYSCORE or BYLEX"
                        .into(),
                );
            }
            By::Name if with_scores => {
                return Err(
                    "ERR syntax error, WITHSCORES not supported in combination with BYLEX".into()
                );
            }
            By::Rank => offset = 0,
            _ if direction == Backward => (low, high) = (high, low),
            _ => {}
        }
        Ok(Self { bounds: Bounds::parse(by, low, high)?, direction, offset, limit, with_scores })
    }

    /// The chosen ranks, counted from the lowest score.
    fn ranks(&self, view: &mut View<'_>, set: &SortedSet) -> Outcome<Range<u64>> {
        let mut all = self.bounds.ranks(view, set)?;
        if let (Bounds::Ranks(..), Backward) = (self.bounds, self.direction) {
            all = set.len() - all.end..set.len() - all.start;
        }
        // Cast to unsigned, a negative offset skips every member, and a negative limit takes them
        // all.
        let skipped = (self.offset as u64).min(all.end - all.start);
        let taken = (self.limit as u64).min(all.end - all.start - skipped);
        Ok(match self.direction {
            Forward => all.start + skipped..all.start + skipped + taken,
            Backward => all.end - skipped - taken..all.end - skipped,
        })
    }
}

fn list(
    view: &mut View<'_>,
    mut args: Args<'_>,
    out: &mut Output,
    fixed: Option<(By, Direction)>,
) -> Outcome {
    let key = args.bytes()?;
    let query = Query::parse(args, fixed, true)?;
    let set = SortedSet::open(view, key)?;
    let ranks = query.ranks(view, &set)?;
    let listing = Listing::with_scores_if(query.with_scores);
    view.expect_work((ranks.end - ranks.start) / 4)?;
    listing.begin(out, ranks.end - ranks.start);
    listing.members(view, out, set.members(ranks, query.direction))
}

/// The first and last of `ranks`. Replicas get these in place of the client's bounds, since a range
/// of names among unequal scores depends on the layout, and Valkey reads some bounds differently.
fn inclusive(ranks: &Range<u64>) -> Option<(u64, u64)> {
    ranks.clone().next_back().map(|last| (ranks.start, last))
}

fn zrangestore(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let target = args.bytes()?;
    let key = args.bytes()?;
    let query = Query::parse(args, None, false)?;
    let set = SortedSet::open(txn, key)?;
    let ranks = query.ranks(txn, &set)?;
    txn.expect_work(ranks.end - ranks.start)?;
    match inclusive(&ranks) {
        Some((first, last)) => {
            propagate_as!(txn, b"ZRANGESTORE", target, key, digits(first), digits(last))
        }
        None => propagate_as!(txn, b"DEL", target),
    }
    store_result(txn, target, out, |txn, target| {
        let mut members = set.members(ranks, Forward);
        let mut result = SortedSetBuilder::new(txn);
        while let Some((member, score)) = members.next(txn)? {
            result.add(txn, member, score)?;
        }
        Ok(result.store(txn, target)?)
    })
}

/// Reads `key min max`, and replies with the number of members between them.
fn reply_count(
    view: &mut View<'_>,
    mut args: Args<'_>,
    out: &mut Output,
    by: By,
) -> Outcome<(SortedSet, Range<u64>)> {
    let key = args.bytes()?;
    let bounds = Bounds::parse(by, args.bytes()?, args.bytes()?)?;
    let set = SortedSet::open(view, key)?;
    let ranks = bounds.ranks(view, &set)?;
    out.integer(ranks.end - ranks.start);
    Ok((set, ranks))
}

fn count(view: &mut View<'_>, args: Args<'_>, out: &mut Output, by: By) -> Outcome {
    reply_count(view, args, out, by).map(drop)
}

fn remove(txn: &mut Txn<'_>, args: Args<'_>, out: &mut Output, by: By) -> Outcome {
    let key = args.peek().unwrap_or_default();
    let (mut set, ranks) = reply_count(txn, args, out, by)?;
    out.check()?;
    if let Some((first, last)) = inclusive(&ranks) {
        propagate_as!(txn, b"ZREMRANGEBYRANK", key, digits(first), digits(last));
    }
    Ok(set.remove_range(txn, ranks)?)
}
