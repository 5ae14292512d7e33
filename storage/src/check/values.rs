//! Verifies one key's value against the rows under its id.
//!
//! Each row that the value's structures lead to is *claimed* once. If as many are claimed as are
//! stored, no row is left over, so an index that finds all its sub-keys also lists them all.

use std::cell::Cell;
use std::collections::HashSet;

use thermocline_proto::number::parse_i64;

use super::bytes::Fields;
use super::tree::{walk, walk_named};
use super::{Data, count_rows, each_row, quoted, require, stream};
use crate::entry::{Header, Kind};
use crate::error::Failure;
use crate::progress::Progress;
use crate::row::{Id, Millis, RowKey, U48_LEN, Value};
use crate::tree::Order;
use crate::types::{Part, names, sortable_score};

/// The rows under a key's id.
pub(super) struct Parts<'a> {
    data: Data<'a>,
    progress: &'a Progress,
    id: Option<Id>,
    unclaimed: Cell<u64>,
}

impl Parts<'_> {
    pub fn peek(&self, part: Part, first: &[u8], second: &[u8]) -> Result<Option<Value>, Failure> {
        let Some(id) = self.id else { return Ok(None) };
        Ok(self.data.cold.get(&part.row(id, first, second))?.present())
    }

    pub fn claim(&self, part: Part, first: &[u8], second: &[u8]) -> Result<Option<Value>, Failure> {
        let value = self.peek(part, first, second)?;
        if value.is_some() {
            self.count_claim()?;
        }
        Ok(value)
    }

    /// Also ends a walk through nodes that refer to each other.
    fn count_claim(&self) -> Result<(), Failure> {
        require!(self.unclaimed.get() > 0, "a row is referred to twice");
        self.unclaimed.update(|count| count - 1);
        self.progress.advance(1);
        Ok(())
    }

    fn claim_sub_key(&self, name: &[u8]) -> Result<Value, Failure> {
        let value = self.claim(Part::Map, &names::position(self.data.seed, name), name)?;
        value.ok_or_else(|| Failure::new(format_args!("{} has no sub-key", quoted(name))))
    }

    /// The name in an item that starts with its position.
    fn name_in<'i>(&self, item: &'i [u8]) -> Result<&'i [u8], Failure> {
        let mut item = Fields(item);
        let (position, name) = (item.bytes(U48_LEN)?, item.0);
        let is_in_place = position == names::position(self.data.seed, name);
        require!(is_in_place, "{} is at the wrong position", quoted(name));
        Ok(name)
    }
}

/// `removal` is the tree from which a bulk removal is partly done, if there is one.
pub(super) fn verify(
    data: Data<'_>,
    progress: &Progress,
    header: Header,
    body: &[u8],
    removal: Option<&[u8]>,
) -> Result<(), Failure> {
    let stored = header.id.map_or(Ok(0), |id| count_rows(data.cold, &RowKey::collection(id)))?;
    let parts = &Parts { data, progress, id: header.id, unclaimed: stored.into() };
    let may_have_one = header.kind == Kind::Hash;
    require!(may_have_one || header.element_deadline.is_none(), "only hash fields can expire");
    match (header.kind, header.id) {
        (Kind::String, None) => {}
        (Kind::String, Some(id)) => chunks(parts, id, body)?,
        (Kind::Hash, None) => packed_hash(parts, header, body)?,
        (Kind::Hash, Some(_)) => sub_keyed_hash(parts, header, body)?,
        (Kind::SortedSet, _) => sorted_set(parts, body)?,
        (Kind::List, _) => _ = walk(parts, &[], body, Order::Positional, &mut |_| Ok(()))?,
        (Kind::Set, None) => packed_set(parts, body)?,
        (Kind::Set, Some(_)) => {
            walk(parts, &[], body, Order::Sorted, &mut |item| parts.name_in(item).map(drop))?;
        }
        (Kind::Stream, None) => return Err(Failure::new("a stream lacks its collection id")),
        (Kind::Stream, Some(_)) => stream::verify(parts, body, removal)?,
    }
    let left = parts.unclaimed.get();
    require!(left == 0, "{left} of its sub-keys or nodes are in no index");
    Ok(())
}

fn chunks(parts: &Parts<'_>, id: Id, body: &[u8]) -> Result<(), Failure> {
    let mut body = Fields(body);
    let (len, size) = (body.u48()?, body.u48()?);
    body.end()?;
    require!(size > 0, "its chunks have no size");
    let prefix = Part::Chunk.row(id, &[], &[]);
    each_row(parts.data.cold, &prefix, |row, chunk| {
        let mut key = Fields(&row[prefix.len()..]);
        let (index, chunk_len) = (key.u48()?, chunk.len() as u64);
        key.end()?;
        require!(chunk_len <= size, "chunk {index} is longer than {size} bytes");
        let end = index.saturating_mul(size).saturating_add(chunk_len);
        require!(end <= len, "chunk {index} reaches beyond its {len} bytes");
        parts.count_claim()
    })
}

/// The deadline in a field's content, which must be no earlier than the header says.
fn field_deadline(header: Header, field: &[u8], content: &[u8]) -> Result<Option<Millis>, Failure> {
    let mut content = Fields(content);
    let deadline = match content.byte()? {
        0 => return Ok(None),
        1 => content.u48()?,
        tag => return Err(Failure::new(format_args!("{} has the tag {tag}", quoted(field)))),
    };
    let is_announced = header.element_deadline.is_some_and(|first| first <= deadline);
    require!(is_announced, "{} expires before the key says that any field does", quoted(field));
    Ok(Some(deadline))
}

/// The names in a packed value, which fits in memory.
#[derive(Default)]
struct Distinct(HashSet<Vec<u8>>);

impl Distinct {
    fn add(&mut self, name: &[u8]) -> Result<(), Failure> {
        require!(self.0.insert(name.to_vec()), "{} occurs twice", quoted(name));
        Ok(())
    }
}

fn packed_hash(parts: &Parts<'_>, header: Header, body: &[u8]) -> Result<(), Failure> {
    let mut fields = Distinct::default();
    walk(parts, &[], body, Order::Positional, &mut |item| {
        let mut item = Fields(item);
        let field = item.sized()?;
        field_deadline(header, field, item.0)?;
        fields.add(field)
    })
    .map(drop)
}

fn sub_keyed_hash(parts: &Parts<'_>, header: Header, body: &[u8]) -> Result<(), Failure> {
    let mut expiring = 0;
    walk(parts, &[], body, Order::Sorted, &mut |item| {
        let field = parts.name_in(item)?;
        let deadline = field_deadline(header, field, &parts.claim_sub_key(field)?)?;
        expiring += u64::from(deadline.is_some());
        Ok(())
    })?;
    let listed = walk_named(parts, b"d", &mut |item| {
        let mut item = Fields(item);
        let (deadline, field) = (item.u48()?, parts.name_in(item.0)?);
        let content = parts.peek(Part::Map, item.0, &[])?;
        let stored = content.map_or(Ok(None), |content| field_deadline(header, field, &content))?;
        require!(stored == Some(deadline), "{} is listed with a wrong deadline", quoted(field));
        Ok(())
    })?;
    require!(listed == expiring, "{expiring} fields have a deadline, but {listed} are listed");
    Ok(())
}

fn sorted_set(parts: &Parts<'_>, body: &[u8]) -> Result<(), Failure> {
    let numbers = sortable_score(f64::NEG_INFINITY)..=sortable_score(f64::INFINITY);
    let mut members = Distinct::default();
    walk(parts, &[], body, Order::Sorted, &mut |item| {
        let mut item = Fields(item);
        let (score, member) = (item.word()?, item.0);
        require!(numbers.contains(&score), "the score of {} is not a number", quoted(member));
        if parts.id.is_none() {
            return members.add(member);
        }
        let agrees = *parts.claim_sub_key(member)? == score.to_be_bytes();
        require!(agrees, "the sub-key of {} has another score than the index", quoted(member));
        Ok(())
    })
    .map(drop)
}

fn packed_set(parts: &Parts<'_>, body: &[u8]) -> Result<(), Failure> {
    let (mut members, mut last_number) = (Distinct::default(), None);
    walk(parts, &[], body, Order::Positional, &mut |item| {
        let mut item = Fields(item);
        let (tag, member) = (item.byte()?, item.0);
        require!(tag <= 1, "{} has the tag {tag}", quoted(member));
        if tag == 0 {
            let number = parse_i64(member);
            require!(number > last_number, "{} is not in numeric order", quoted(member));
            last_number = number;
        }
        members.add(member)
    })
    .map(drop)
}
