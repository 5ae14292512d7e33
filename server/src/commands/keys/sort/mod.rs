//! `SORT` and `SORT_RO`.
//!
//! Text is ordered by its bytes, as Redis does in the C locale.

mod order;
mod source;

use std::ops::Range;

use thermocline_proto::request::Request;
use thermocline_proto::slot::{hash_tag, key_slot};
use thermocline_storage::types::{Hash, List, StringValue};
use thermocline_storage::{CommandBatch, Direction, End, Entry, Kind};

use self::source::{Found, Pattern, Source};
use crate::commands::prelude::*;

const COST: &str = "O(n log n), and a read for each element and pattern";

const CATEGORIES: Categories = Categories::SET
    .union(Categories::SORTEDSET)
    .union(Categories::LIST)
    .union(Categories::DANGEROUS);

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::write("sort", -2, sort)
        .emits("sortstore").grows().keys(&[Keys::at(1, Access::Read), Keys::found_by(target_index, Access::Write)]).counts_lookups()
        .in_categories(CATEGORIES).key_patterns(|args| refuse_patterns(args, Form::MayStore))
        .in_cluster(refuse_other_slots)
        .doc("key [BY pattern] [LIMIT offset count] [GET pattern ...] [ASC | DESC] [ALPHA] [STORE destination]", "Sorts a list, set or sorted set.", COST),
    Command::read("sort_ro", -2, sort_ro)
        .in_categories(CATEGORIES).key_patterns(|args| refuse_patterns(args, Form::ReadOnly))
        .in_cluster(refuse_other_slots)
        .doc("key [BY pattern] [LIMIT offset count] [GET pattern ...] [ASC | DESC] [ALPHA]", "SORT without STORE.", COST),
];

/// The most `GET` patterns. While a long sort runs, every write is checked against each of them.
const GETS_MAX: usize = 1024;

/// The index in the request of the key that follows the last `STORE`.
fn target_index(request: Request<'_>) -> Range<usize> {
    let mut index = 2;
    let mut found = 0..0;
    while let Some(word) = request.get(index) {
        index += match &*Keyword::of(word) {
            b"LIMIT" => 3,
            b"BY" | b"GET" => 2,
            b"STORE" => {
                found = index + 1..index + 2;
                2
            }
            _ => 1,
        };
    }
    found
}

/// Whether the command is `SORT` or `SORT_RO`.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    MayStore,
    ReadOnly,
}

struct Sort<'a> {
    by: Pattern<'a>,
    /// Whether to sort at all. A `BY` pattern without a `*` turns sorting off.
    is_sorted: bool,
    is_alphabetical: bool,
    direction: Direction,
    limit: (i64, i64),
    gets: Vec<Pattern<'a>>,
    target_key: Option<&'a [u8]>,
    /// The `STORE` key as it was before the command. A pattern may read that key while the result
    /// is replacing it.
    old_target: Option<Entry>,
}

impl<'a> Sort<'a> {
    fn parse(mut args: Args<'a>, form: Form, may_read_any_key: bool) -> Outcome<Self> {
        let mut sort = Self {
            by: Pattern::Element,
            is_sorted: true,
            is_alphabetical: false,
            direction: Direction::Forward,
            limit: (0, -1),
            gets: Vec::new(),
            target_key: None,
            old_target: None,
        };
        let denied = |option| {
            format!("ERR {option} option of SORT denied due to insufficient ACL permissions.")
        };
        while let Some(option) = args.keyword() {
            match &*option {
                b"ASC" => sort.direction = Direction::Forward,
                b"DESC" => sort.direction = Direction::Backward,
                b"ALPHA" => sort.is_alphabetical = true,
                b"LIMIT" if args.len() >= 2 => sort.limit = (args.integer()?, args.integer()?),
                b"STORE" if form == Form::MayStore => sort.target_key = Some(args.bytes()?),
                b"GET" if !may_read_any_key && !args.is_empty() => return Err(denied("GET").into()),
                b"GET" if sort.gets.len() == GETS_MAX => {
                    return Err(format!("ERR at most {GETS_MAX} GET patterns are allowed").into());
                }
                b"GET" => sort.gets.push(Pattern::parse(args.bytes()?)),
                b"BY" => match Pattern::parse(args.bytes()?) {
                    Pattern::Key(..) if !may_read_any_key => return Err(denied("BY").into()),
                    by @ Pattern::Key(..) => sort.by = by,
                    _ => sort.is_sorted = false,
                },
                _ => return Err(Error::SYNTAX),
            }
        }
        if sort.gets.is_empty() {
            sort.gets.push(Pattern::Element);
        }
        Ok(sort)
    }

    /// The places in the sorted order that `LIMIT` leaves.
    fn places(&self, len: u64) -> Range<u64> {
        let start = len.min(self.limit.0.max(0) as u64);
        start..u64::try_from(self.limit.1).map_or(len, |count| len.min(start + count))
    }

    fn look_up<'e>(
        &self,
        view: &mut View<'_>,
        pattern: Pattern<'_>,
        element: &'e [u8],
    ) -> Outcome<Option<Found<'e>>> {
        let (keys, field) = match pattern {
            Pattern::Element => return Ok(Some(Found::Element(element))),
            Pattern::Nothing => return Ok(view.spend(1).map(|()| None)?),
            Pattern::Key(keys, field) => (keys, field),
        };
        let entry = view.peek(keys, element, self.old_target.as_ref())?;
        Ok(match (entry.kind(), field) {
            (Some(Kind::String), None) => Some(Found::String(StringValue::of(entry)?)),
            (Some(Kind::Hash), Some(field)) => Hash::of(entry)?.get(view, field)?.map(Found::Field),
            _ => None,
        })
    }
}

/// Fails if `BY` or `GET` would read keys that the request does not name.
fn refuse_patterns(mut args: Args<'_>, form: Form) -> Outcome {
    args.bytes()?;
    Sort::parse(args, form, false).map(drop)
}

/// Fails unless the hash tags of the patterns keep their keys in the source's slot.
fn refuse_other_slots(mut args: Args<'_>) -> Outcome {
    let slot = key_slot(args.bytes()?);
    let Ok(sort) = Sort::parse(args, Form::MayStore, true) else { return Ok(()) };
    for (option, pattern) in
        [("BY", &sort.by)].into_iter().chain(sort.gets.iter().map(|it| ("GET", it)))
    {
        if matches!(pattern, Pattern::Key(keys, _) if hash_tag(keys.prefix).map(key_slot) != Some(slot))
        {
            let reason = "when keys formed by the pattern may be in different slots";
            return Err(
                format!("ERR {option} option of SORT denied in Cluster mode {reason}.").into()
            );
        }
    }
    Ok(())
}

/// Parses the request, and opens its source.
fn begin<'a>(
    view: &mut View<'_>,
    mut args: Args<'a>,
    form: Form,
    out: &Output,
) -> Outcome<(Sort<'a>, Source)> {
    let key = args.bytes()?;
    let mut sort = Sort::parse(args, form, true)?;
    for pattern in sort.gets.iter().chain(sort.is_sorted.then_some(&sort.by)) {
        if let Pattern::Key(keys, _) = pattern {
            view.lock_matching(*keys)?;
        }
    }
    let source = Source::of(view.open(key)?)?;
    // A set has no order of its own. So, as in Redis, it is sorted alphabetically even if `BY`
    // turned sorting off, when the result is stored or a script asks.
    let must_repeat = sort.target_key.is_some() || out.is_for_script();
    if !sort.is_sorted && matches!(source, Source::Set(_)) && must_repeat {
        sort.is_sorted = true;
        sort.is_alphabetical = true;
        sort.by = Pattern::Element;
    }
    Ok((sort, source))
}

fn reply(view: &mut View<'_>, sort: &Sort<'_>, source: &Source, out: &mut Output) -> Outcome {
    let places = sort.places(source.len());
    out.array((places.end - places.start) * sort.gets.len() as u64);
    sort.each(view, source, |view, found| {
        match found {
            Some(found) => found.reply(view, out)?,
            None => out.null(),
        }
        out.check()
    })
}

fn sort_ro(view: &mut View<'_>, args: Args<'_>, out: &mut Output) -> Outcome {
    let (sort, source) = begin(view, args, Form::ReadOnly, out)?;
    reply(view, &sort, &source, out)
}

fn sort(txn: &mut Txn<'_>, args: Args<'_>, out: &mut Output) -> Outcome {
    let (mut sort, source) = begin(txn, args, Form::MayStore, out)?;
    let Some(target_key) = sort.target_key else { return reply(txn, &sort, &source, out) };
    let mut target = txn.open_target(target_key)?;
    txn.lend_sources(&target);
    sort.old_target = Some(target.clone());
    target.delete(txn)?;
    // Replicas get the result rather than the `SORT`, since their order could differ with the
    // locale, ties, the clock, or what counts as a number.
    let head = [b"RPUSH", target_key];
    let mut result = CommandBatch::replacing(txn, &head);
    let mut list = List::of(target)?;
    let mut writer = list.writer(End::Back);
    sort.each(txn, &source, |txn, found| {
        let bytes = found.as_ref().map(|found| found.bytes(txn)).transpose()?;
        let bytes = bytes.unwrap_or_default();
        result.push(txn, &[&bytes]);
        Ok(writer.push(txn, &bytes)?)
    })?;
    result.flush(txn);
    writer.finish(txn)?;
    out.integer(list.len());
    Ok(())
}
