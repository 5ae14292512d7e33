//! The commands that name members of a sorted set.

use thermocline_proto::number::format_f64;
use thermocline_storage::Direction::{self, Backward, Forward};
use thermocline_storage::Stop;
use thermocline_storage::types::SortedSet;

use super::listing::Listing;
use crate::commands::collections::random::Picks;
use crate::commands::collections::scan::{self, Scan};
use crate::commands::prelude::*;
use crate::state::command::float;

const EACH: &str = "O(log n) for each member";

/// Marks the scores as floats to send to replicas in decimal: one before each member.
const DECIMAL_SCORES: Rewrite = Rewrite::InDecimal(|_, place| place % 2 == 0);

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::write("zadd", -4, |txn, args, out| zadd(txn, args, out, false))
        .emits("zadd").fast().grows().propagated(DECIMAL_SCORES)
        .doc("key [NX | XX] [GT | LT] [CH] [INCR] score member [score member ...]", "Adds members or changes their scores.", EACH),
    Command::write("zincrby", 4, |txn, args, out| zadd(txn, args, out, true))
        .emits("zincr").fast().grows().also_reads().propagated(DECIMAL_SCORES)
        .doc("key increment member", "Adds to a member's score.", "O(log n)"),
    Command::write("zrem", -3, zrem).emits("zrem").fast()
        .doc("key member [member ...]", "Removes members.", EACH),
    Command::read("zcard", 2, zcard).fast().metadata()
        .doc("key", "Counts the members.", "O(1)"),
    Command::read("zscore", 3, zscore).fast()
        .doc("key member", "Returns a member's score.", "O(1)"),
    Command::read("zmscore", -3, zmscore).fast()
        .doc("key member [member ...]", "Returns several members' scores.", "O(members), read together"),
    Command::read("zrank", -3, |view, args, out| rank(view, args, out, Forward)).fast()
        .doc("key member [WITHSCORE]", "Returns a member's position, lowest score first.", "O(log n)"),
    Command::read("zrevrank", -3, |view, args, out| rank(view, args, out, Backward)).fast()
        .doc("key member [WITHSCORE]", "Returns a member's position, highest score first.", "O(log n)"),
    Command::read("zrandmember", -2, zrandmember).flags(Flags::RANDOM).varies()
        .doc("key [count [WITHSCORES]]", "Returns random members.", "O(log n) for each pick"),
    Command::read("zscan", -3, zscan).varies()
        .doc("key cursor [MATCH pattern] [COUNT count] [NOSCORES]", "Walks the members, a few at a time.", "O(log n + count)"),
];

#[derive(Default)]
struct AddOptions {
    only_new: bool,
    only_old: bool,
    only_greater: bool,
    only_less: bool,
    counts_changed: bool,
    increments: bool,
}

impl AddOptions {
    fn parse(args: &mut Args<'_>, increments: bool) -> Self {
        let mut options = Self { increments, ..Self::default() };
        while let Some(word) = args.peek().filter(|word| word.first() >= Some(&b'A')) {
            *match &*Keyword::of(word) {
                b"NX" => &mut options.only_new,
                b"XX" => &mut options.only_old,
                b"GT" => &mut options.only_greater,
                b"LT" => &mut options.only_less,
                b"CH" => &mut options.counts_changed,
                b"INCR" => &mut options.increments,
                _ => break,
            } = true;
            args.next();
        }
        options
    }

    fn check(&self, pairs: usize) -> Outcome {
        let conditions = [self.only_new, self.only_greater, self.only_less];
        if self.only_new && self.only_old {
            Err("ERR XX and NX options at the same time are not compatible".into())
        } else if conditions.into_iter().filter(|is_set| *is_set).count() > 1 {
            Err("ERR GT, LT, and/or NX options at the same time are not compatible".into())
        } else if self.increments && pairs > 1 {
            Err("ERR INCR option supports a single increment-element pair".into())
        } else {
            Ok(())
        }
    }

    /// The score that a member gets, unless a condition fails.
    fn new_score(&self, old: Option<f64>, given: f64) -> Outcome<Option<f64>> {
        let Some(old) = old else { return Ok((!self.only_old).then_some(given)) };
        if self.only_new {
            return Ok(None);
        }
        let new = if self.increments { old + given } else { given };
        if new.is_nan() {
            return Err("ERR resulting score is not a number (NaN)".into());
        }
        let is_refused = (self.only_greater && new <= old) || (self.only_less && new >= old);
        Ok((!is_refused).then_some(new))
    }
}

fn zadd(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output, increments: bool) -> Outcome {
    let key = args.bytes()?;
    let options = AddOptions::parse(&mut args, increments);
    let pairs = args.pairs().filter(|pairs| pairs.len() > 0).ok_or(Error::SYNTAX)?;
    options.check(pairs.len())?;
    if options.increments {
        txn.events().set("zincr");
    }
    // As in Redis, a bad score is reported before a wrong type. If the type is right, the loop below
    // finds the bad score, and its earlier writes are rolled back.
    let mut set = SortedSet::open(txn, key).or_else(|stop| {
        if let Stop::WrongType = stop {
            pairs.clone().try_for_each(|(score, _)| float(score).map(drop))?;
        }
        Err(Error::from(stop))
    })?;
    set.prefetch(txn, pairs.clone().map(|(_, member)| member))?;
    set.prefetch_nodes(txn, pairs.clone().map(|(score, member)| (member, float(score).ok())))?;
    let mut counted = 0;
    let mut last = None;
    for (score, member) in pairs {
        let given = float(score)?;
        let old = match options.increments {
            true => set.score(txn, member)?,
            false => set.score_to_replace(txn, member, given)?,
        };
        last = options.new_score(old, given)?;
        if let Some(new) = last {
            set.set(txn, member, old, new)?;
            counted += u64::from(old.is_none() || (options.counts_changed && old != last));
        }
    }
    if options.increments {
        score_or_null(out, last)
    } else {
        out.integer(counted)
    }
    Ok(())
}

fn score_or_null(out: &mut Output, score: Option<f64>) {
    match score {
        Some(score) => out.double(score),
        None => out.null(),
    }
}

fn zrem(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let mut set = SortedSet::open(txn, args.bytes()?)?;
    let mut removed = 0;
    set.prefetch(txn, args.clone())?;
    set.prefetch_nodes(txn, args.clone().map(|member| (member, None)))?;
    for member in args {
        removed += u64::from(set.remove(txn, member)?);
    }
    out.integer(removed);
    Ok(())
}

fn zcard(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    out.integer(SortedSet::open(view, args.bytes()?)?.len());
    Ok(())
}

fn zscore(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    score_or_null(out, SortedSet::open(view, args.bytes()?)?.score(view, args.bytes()?)?);
    Ok(())
}

fn zmscore(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let set = SortedSet::open(view, args.bytes()?)?;
    set.prefetch(view, args.clone())?;
    out.array(args.len() as u64);
    for member in args {
        score_or_null(out, set.score(view, member)?);
    }
    Ok(())
}

fn rank(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output, from: Direction) -> Outcome {
    if args.len() > 3 {
        return Err(Error::Arity);
    }
    let key = args.bytes()?;
    let member = args.bytes()?;
    let with_score = args.eat("WITHSCORE");
    args.end()?;
    let set = SortedSet::open(view, key)?;
    let position = |rank| if from == Forward { rank } else { set.len() - 1 - rank };
    match (set.rank(view, member)?, with_score) {
        (Some((rank, score)), true) => {
            out.array(2);
            out.integer(position(rank));
            out.double(score);
        }
        (Some((rank, _)), false) => out.integer(position(rank)),
        (None, true) => out.null_array(),
        (None, false) => out.null(),
    }
    Ok(())
}

fn zrandmember(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let key = args.bytes()?;
    let counted = (!args.is_empty()).then(|| Picks::parse(args, "WITHSCORES")).transpose()?;
    let set = SortedSet::open(view, key)?;
    let (picks, with_scores) = counted.unwrap_or((Picks(1), false));
    let listing = Listing::with_scores_if(with_scores);
    if counted.is_some() {
        listing.begin(out, picks.count(set.len())?);
    } else if set.is_empty() {
        out.null();
    }
    picks.each(view, out, set.len(), |view, out, ranks| {
        listing.members(view, out, set.members(ranks, Forward))
    })
}

fn zscan(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let key = args.bytes()?;
    let cursor = scan::cursor(&mut args)?;
    let set = SortedSet::open(view, key)?;
    let scan = Scan::parse_unless(set.is_empty(), cursor, args, scan::Extra::NoScores)?;
    scan.reply(view, set.len(), out, |view, found| {
        let offer = |member: &[u8], score| match scan.omits_values {
            true => found.name(member),
            false => found.pair(member, &format_f64(score)),
        };
        Ok(set.scan(view, scan.cursor, scan.count, offer)?)
    })
}
