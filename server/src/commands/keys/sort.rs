//! `SORT` and `SORT_RO`.
//!
//! StringValue is ordered by its bytes, as Redis does in the C locale.

use std::borrow::Cow;
use std::ops::Range;

use thermocline_proto::number::parse_f64;
use thermocline_proto::request::Request;
use thermocline_storage::types::{Hash, List, Set, SortedSet, StringValue, sortable_score};
use thermocline_storage::{
    CommandBatch, Direction, End, Entry, KeyPattern, Kind, Slice, Sorted, Sorter, Stop,
};

use crate::commands::collections::ties::{
    Candidate, {self},
};
use crate::commands::prelude::*;

const COST: &str = "O(n log n), and a read for each element and pattern";

const CATEGORIES: Categories = Categories::SET
    .union(Categories::SORTEDSET)
    .union(Categories::LIST)
    .union(Categories::DANGEROUS);

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::write("sort", -2, sort).emits("sortstore").grows().keys(&[Keys::at(1, Access::Read), Keys::found_by(target_index, Access::Write)]).counts_lookups()
        .in_categories(CATEGORIES).key_patterns(refuse_patterns)
        .doc("key [BY pattern] [LIMIT offset count] [GET pattern ...] [ASC | DESC] [ALPHA] [STORE destination]", "Sorts a list, set or sorted set.", COST),
    Command::read("sort_ro", -2, sort_ro)
        .in_categories(CATEGORIES).key_patterns(refuse_patterns)
        .doc("key [BY pattern] [LIMIT offset count] [GET pattern ...] [ASC | DESC] [ALPHA]", "SORT without STORE.", COST),
];

/// A weight is held whole in memory, unlike any other use of a long string.
const WEIGHT_LEN_MAX: u64 = 1 << 20;

/// While a long sort runs, every write is checked against each of its patterns.
const GETS_MAX: usize = 1024;

/// Where the last `STORE` has its key.
fn target_index(request: Request<'_>) -> Range<usize> {
    let (mut index, mut found) = (2, 0..0);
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

/// What `BY` or `GET` finds for an element.
#[derive(Clone, Copy)]
enum Pattern<'a> {
    Element,
    Nothing,
    /// The string whose name has the element in place of `*`, or the field after `->` of that hash.
    Key(KeyPattern<'a>, Option<&'a [u8]>),
}

impl<'a> Pattern<'a> {
    fn parse(pattern: &'a [u8]) -> Self {
        // Redis looks for its markers no further than a zero byte.
        let marked = pattern.split(|byte| *byte == 0).next().unwrap_or_default();
        let Some(star) = marked.iter().position(|byte| *byte == b'*') else {
            return if marked == b"#" { Self::Element } else { Self::Nothing };
        };
        let arrow =
            (star..marked.len().saturating_sub(2)).find(|at| marked[*at..].starts_with(b"->"));
        let suffix = &pattern[star + 1..arrow.unwrap_or(pattern.len())];
        let field = arrow.map(|arrow| &pattern[arrow + 2..]);
        Self::Key(KeyPattern { prefix: &pattern[..star], suffix }, field)
    }
}

enum Found<'e> {
    Element(&'e [u8]),
    Field(Slice),
    String(StringValue),
}

impl Found<'_> {
    fn len(&self) -> u64 {
        match self {
            Self::Element(bytes) => bytes.len() as u64,
            Self::Field(bytes) => bytes.len() as u64,
            Self::String(text) => text.len(),
        }
    }

    fn bytes(&self, txn: &mut View<'_>) -> Outcome<Cow<'_, [u8]>> {
        Ok(match self {
            Self::Element(bytes) => (*bytes).into(),
            Self::Field(bytes) => bytes[..].into(),
            Self::String(text) => text.bytes(txn)?,
        })
    }

    fn reply(&self, txn: &mut View<'_>, out: &mut Output) -> Outcome {
        if let Self::String(text) = self {
            out.begin_bulk(text.len());
            text.read(txn, 0..text.len(), |piece| out.raw(piece))?;
            out.end_bulk();
        } else {
            out.bulk(self.bytes(txn)?);
        }
        Ok(())
    }
}

enum Source {
    List(List),
    Set(Set),
    SortedSet(SortedSet),
}

impl Source {
    fn of(entry: Entry) -> Result<Self, Stop> {
        match entry.kind() {
            Some(Kind::Set) => Set::of(entry).map(Self::Set),
            Some(Kind::SortedSet) => SortedSet::of(entry).map(Self::SortedSet),
            _ => List::of(entry).map(Self::List),
        }
    }

    fn len(&self) -> u64 {
        match self {
            Self::List(list) => list.len(),
            Self::Set(set) => set.len(),
            Self::SortedSet(set) => set.len(),
        }
    }

    /// `places` count in `direction`, which means nothing to a set.
    fn each<'v, T: Reads<'v>>(
        &self,
        txn: &mut T,
        places: Range<u64>,
        direction: Direction,
        mut visit: impl FnMut(&mut T, &[u8]) -> Outcome,
    ) -> Outcome {
        let ranks = match direction {
            Direction::Forward => places.clone(),
            Direction::Backward => self.len() - places.end..self.len() - places.start,
        };
        match self {
            Self::List(list) => {
                let mut elements = list.elements(ranks, direction);
                while let Some(element) = elements.next(txn.view())? {
                    visit(txn, element)?;
                }
            }
            Self::Set(set) => {
                let mut members = set.members(places);
                while let Some(member) = members.next(txn.view())? {
                    visit(txn, member)?;
                }
            }
            Self::SortedSet(set) => {
                let mut members = set.members(ranks, direction);
                while let Some((member, _)) = members.next(txn.view())? {
                    visit(txn, member)?;
                }
            }
        }
        Ok(())
    }
}

struct Sort<'a> {
    by: Pattern<'a>,
    /// False once any `BY` has had no `*`.
    is_sorted: bool,
    is_alphabetical: bool,
    direction: Direction,
    limit: (i64, i64),
    gets: Vec<Pattern<'a>>,
    target_key: Option<&'a [u8]>,
    /// The target as it was. A pattern may name it while the result is taking its place.
    old_target: Option<Entry>,
}

impl<'a> Sort<'a> {
    fn parse(mut args: Args<'a>, may_read_any_key: bool) -> Outcome<Self> {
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
                b"STORE" if args.command == "sort" => sort.target_key = Some(args.bytes()?),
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
        txn: &mut View<'_>,
        pattern: Pattern<'_>,
        element: &'e [u8],
    ) -> Outcome<Option<Found<'e>>> {
        let (keys, field) = match pattern {
            Pattern::Element => return Ok(Some(Found::Element(element))),
            Pattern::Nothing => return Ok(txn.spend(1).map(|()| None)?),
            Pattern::Key(keys, field) => (keys, field),
        };
        let mut entry = txn.peek(keys, element)?;
        if let Some(old) = self.old_target.as_ref().filter(|old| old.name() == entry.name()) {
            entry = old.clone();
        }
        Ok(match (entry.kind(), field) {
            (Some(Kind::String), None) => Some(Found::String(StringValue::of(entry)?)),
            (Some(Kind::Hash), Some(field)) => Hash::of(entry)?.get(txn, field)?.map(Found::Field),
            _ => None,
        })
    }

    /// Writes the bytes that `element`, the `index`th of the source, sorts by.
    fn write_key(
        &self,
        txn: &mut View<'_>,
        (index, element): (u64, &[u8]),
        key: &mut Vec<u8>,
    ) -> Outcome {
        let weight = self.look_up(txn, self.by, element)?;
        if matches!(&weight, Some(found @ Found::String(_)) if found.len() > WEIGHT_LEN_MAX) {
            return Err("ERR BY cannot sort by a string of more than 1 MB".into());
        }
        let weight = weight.as_ref().map(|weight| weight.bytes(txn)).transpose()?;
        key.clear();
        if self.is_alphabetical {
            key.push(u8::from(weight.is_some()));
            push_terminated(key, &weight.unwrap_or_default());
        } else {
            let score = weight.map_or(Some(0.0), |weight| parse_f64(&weight));
            let score = score.ok_or("ERR One or more scores can't be converted into double")?;
            key.extend(sortable_score(score).to_be_bytes());
            push_terminated(key, element);
        }
        if self.direction == Direction::Backward {
            key.iter_mut().for_each(|byte| *byte = !*byte);
        }
        // Equal weights keep the source's order, in either direction.
        if self.is_alphabetical {
            key.extend(index.to_be_bytes());
        }
        Ok(())
    }

    /// Visits what each `GET` finds for each element of the result.
    fn each<'v, T: Reads<'v>>(
        &self,
        txn: &mut T,
        source: &Source,
        mut visit: impl FnMut(&mut T, Option<Found<'_>>) -> Outcome,
    ) -> Outcome {
        let places = self.places(source.len());
        let mut visit = |txn: &mut T, element: &[u8]| {
            self.gets.iter().try_for_each(|get| {
                let found = self.look_up(txn.view(), *get, element)?;
                txn.view().spend(1 + found.as_ref().map_or(0, Found::len) / 1024)?;
                visit(txn, found)
            })
        };
        if !self.is_sorted {
            return source.each(txn, places, self.direction, visit);
        }
        if txn.view().is_applying() && self.depends_on_ties(txn.view(), source)? {
            for index in self.choose_as_redis(txn.view(), source)? {
                source.each(txn, index..index + 1, Direction::Forward, &mut visit)?;
            }
            return Ok(());
        }
        let mut sorted = self.sorted(txn.view(), source)?;
        for place in 0..places.end {
            if let Some((_, element)) = sorted.next_record()?.filter(|_| place >= places.start) {
                visit(txn, element)?;
            }
        }
        Ok(())
    }

    /// All the elements, each under its key.
    fn sorted(&self, txn: &mut View<'_>, source: &Source) -> Outcome<Sorted> {
        txn.expect_work(source.len())?;
        let (mut sorter, mut key) = (Sorter::new(txn), Vec::new());
        source.each(txn, 0..source.len(), Direction::Forward, |txn, element| {
            self.write_key(txn, (sorter.len(), element), &mut key)?;
            Ok(sorter.push(txn, &[&key], element)?)
        })?;
        Ok(sorter.finish(txn)?)
    }

    /// Whether different elements with one weight compete for a place in the result. Only `ALPHA`
    /// with `BY` leaves that open: otherwise the elements themselves settle it.
    fn depends_on_ties(&self, txn: &mut View<'_>, source: &Source) -> Outcome<bool> {
        let places = self.places(source.len());
        if !self.is_alphabetical || !matches!(self.by, Pattern::Key(..)) || places.is_empty() {
            return Ok(false);
        }
        let mut sorted = self.sorted(txn, source)?;
        let (mut run_weight, mut run_element) = (Vec::new(), Vec::new());
        let (mut place, mut is_run_mixed) = (0, false);
        while let Some((key, element)) = sorted.next_record()? {
            let (weight, _) = weight_and_index(key);
            if weight == run_weight {
                is_run_mixed |= element != run_element;
            } else if place < places.end {
                weight.clone_into(&mut run_weight);
                element.clone_into(&mut run_element);
                is_run_mixed = false;
            } else {
                break;
            }
            if is_run_mixed && place >= places.start {
                return Ok(true);
            }
            place += 1;
        }
        Ok(false)
    }

    /// The indexes in the source of the elements that Redis keeps, in its order.
    fn choose_as_redis(&self, txn: &mut View<'_>, source: &Source) -> Outcome<Vec<u64>> {
        let places = self.places(source.len());
        if !matches!(source, Source::List(_)) {
            return Err(Error::unrepeatable("the order of equal weights in a hash table"));
        }
        // Redis leaves a whole sort to `qsort`, which is stable in glibc but not in musl or BSD.
        if places == (0..source.len()) {
            return Err(Error::unrepeatable("the order that a C library gives equal weights"));
        }
        let mut candidates = ties::candidates(txn, source.len())?;
        let (mut sorted, mut run_weight, mut run) = (self.sorted(txn, source)?, Vec::new(), 0);
        while let Some((key, _)) = sorted.next_record()? {
            let (weight, index) = weight_and_index(key);
            if weight != run_weight {
                weight.clone_into(&mut run_weight);
                run += 1;
            }
            candidates.push(Candidate { weight: run, index });
        }
        candidates.sort_unstable_by_key(|candidate| candidate.index);
        let places = places.start as usize..places.end as usize;
        ties::sort_partly(&mut candidates, places.clone());
        Ok(candidates[places].iter().map(|candidate| candidate.index).collect())
    }
}

/// The parts of a key that [`Sort::write_key`] has written for `ALPHA`.
fn weight_and_index(key: &[u8]) -> (&[u8], u64) {
    let (weight, index) = key.split_last_chunk().expect("the key ends with an index");
    (weight, u64::from_be_bytes(*index))
}

/// Appends `text` so that order is kept and no result is a prefix of another. Inverting the bytes
/// then reverses the order.
fn push_terminated(key: &mut Vec<u8>, text: &[u8]) {
    for piece in text.split(|byte| *byte == 0) {
        key.extend_from_slice(piece);
        key.extend([0, 1]);
    }
    key.pop();
    key.push(0);
}

/// For a user with limits on keys: `BY` and `GET` reach keys that the request does not name.
fn refuse_patterns(mut args: Args<'_>) -> Outcome {
    args.bytes()?;
    Sort::parse(args, false).map(drop)
}

/// Parses the request, and opens its source.
fn begin<'a>(txn: &mut View<'_>, mut args: Args<'a>) -> Outcome<(Sort<'a>, Source)> {
    let (key, mut sort) = (args.bytes()?, Sort::parse(args, true)?);
    for pattern in sort.gets.iter().chain(sort.is_sorted.then_some(&sort.by)) {
        if let Pattern::Key(keys, _) = pattern {
            txn.lock_matching(*keys)?;
        }
    }
    let source = Source::of(txn.open(key)?)?;
    // A set has no order of its own, so as in Redis it gets one where the result outlives the reply.
    let must_repeat = sort.target_key.is_some() || txn.is_alone();
    if !sort.is_sorted && matches!(source, Source::Set(_)) && must_repeat {
        (sort.is_sorted, sort.is_alphabetical, sort.by) = (true, true, Pattern::Element);
    }
    Ok((sort, source))
}

fn reply(txn: &mut View<'_>, sort: &Sort<'_>, source: &Source, out: &mut Output) -> Outcome {
    let places = sort.places(source.len());
    out.array((places.end - places.start) * sort.gets.len() as u64);
    sort.each(txn, source, |txn, found| {
        match found {
            Some(found) => found.reply(txn, out)?,
            None => out.null(),
        }
        out.check()
    })
}

fn sort_ro(txn: &mut View<'_>, args: Args<'_>, out: &mut Output) -> Outcome {
    let (sort, source) = begin(txn, args)?;
    reply(txn, &sort, &source, out)
}

fn sort(txn: &mut Txn<'_>, args: Args<'_>, out: &mut Output) -> Outcome {
    let (mut sort, source) = begin(txn, args)?;
    let Some(target_key) = sort.target_key else { return reply(txn, &sort, &source, out) };
    let mut target = txn.open_target(target_key)?;
    sort.old_target = Some(target.clone());
    target.delete(txn)?;
    // Elsewhere the order may depend on a locale, on ties, on the clock, or on what counts as a number.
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
