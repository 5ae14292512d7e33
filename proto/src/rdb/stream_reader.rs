//! Reading a stream. A bracketed part exists from the version of the type that it names.
//!
//! ```text
//! stream     nodes: { base id | listpack } ... | length | last id
//!            | [2: first id | greatest deleted id | entries added] | groups: group ...
//!            | [4: duration | limit | producers: { name | ids: { name | id } ... } ... | 2 counts]
//! group      name | last id | [2: entries read] | pending: { id | time | deliveries } ...
//!            | consumers: { name | time seen | [3: time active] | owned: id ... } ...
//!            | [5: released: id ...]
//! listpack   live entries | deleted entries | names: name ... | 0 | entry ...
//! entry      flags | id less the base id (2) | value ...  or  fields: { name | value } ...
//!            | the number of items so far
//! ```

use std::io::BufRead;

use super::error::Problem;
use super::input::Input;
use super::packed::{Container, Items};
use super::{
    Consumer, Fields, Group, History, MessageCounts, Node, Pending, Piece, ProducerLimits,
    StreamId, codes,
};

const IS_DELETED: i64 = 1;
pub(super) const HAS_SAME_NAMES: i64 = 2;

const MALFORMED: Problem = Problem::Damaged("a stream's node is malformed");

/// The greatest count, since replies hold signed integers.
const COUNT_MAX: u64 = i64::MAX as u64;

fn id_of(ms: u64, seq: u64) -> StreamId {
    StreamId::from(ms) << 64 | StreamId::from(seq)
}

pub(super) fn halves(id: StreamId) -> [u64; 2] {
    [(id >> 64) as u64, id as u64]
}

impl<R: BufRead> Input<R> {
    fn id(&mut self) -> Result<StreamId, Problem> {
        Ok(id_of(self.length()?, self.length()?))
    }

    fn raw_id(&mut self) -> Result<StreamId, Problem> {
        self.array().map(StreamId::from_be_bytes)
    }
}

pub(super) fn read<E: From<Problem>>(
    input: &mut Input<impl BufRead>,
    code: u8,
    buffer: &mut Vec<u8>,
    visit: &mut impl FnMut(Piece<'_>) -> Result<(), E>,
) -> Result<(), E> {
    let mut history =
        History { len: 0, first_id: 0, last_id: 0, max_deleted_id: 0, entries_added: 0 };
    for _ in 0..input.length()? {
        let base = input.string(buffer)?.try_into().map_err(|_| MALFORMED)?;
        read_node(StreamId::from_be_bytes(base), input.string(buffer)?, &mut history, visit)?;
    }
    let len = input.length()?;
    let last_id = input.id()?;
    if len != history.len || last_id < history.last_id {
        return Err(Problem::Damaged("a stream's length or last id contradicts its entries").into());
    }
    history.last_id = last_id;
    history.entries_added = len;
    if code >= codes::STREAM_2 {
        let _first_id = input.id()?;
        history.max_deleted_id = input.id()?;
        history.entries_added = input.length()?.min(COUNT_MAX);
    }
    visit(Piece::History(history))?;
    (0..input.length()?).try_for_each(|_| read_group(input, code, buffer, visit))?;
    if code >= codes::STREAM_4 {
        read_producers(input, buffer, visit)?;
    }
    Ok(())
}

/// `seen` has the length, the first id and the last id of the entries so far.
fn read_node<E: From<Problem>>(
    base: StreamId,
    listpack: &[u8],
    seen: &mut History,
    visit: &mut impl FnMut(Piece<'_>) -> Result<(), E>,
) -> Result<(), E> {
    let mut items = Items::of(Container::Listpack, listpack)?;
    let count = |items: &mut Items<'_>| u32::try_from(items.integer()?).map_err(|_| MALFORMED);
    let live = u64::from(count(&mut items)?);
    let deleted = u64::from(count(&mut items)?);
    let name_count = count(&mut items)? as usize;
    let names = items.run(name_count)?;
    if items.integer()? != 0 {
        return Err(MALFORMED.into());
    }
    let len_before = seen.len;
    let [base_ms, base_seq] = halves(base);
    let floor = seen.last_id;
    let mut last_id = base;
    for _ in 0..live + deleted {
        let flags = items.integer()?;
        let ms = base_ms.wrapping_add_signed(items.integer()?);
        let id = id_of(ms, base_seq.wrapping_add_signed(items.integer()?));
        let (fields, item_count) = if flags & HAS_SAME_NAMES != 0 {
            (Fields { names: Some(names), own: items.run(name_count)? }, name_count + 3)
        } else {
            let text_count = 2 * count(&mut items)? as usize;
            (Fields { names: None, own: items.run(text_count)? }, text_count + 4)
        };
        if items.integer()? != item_count as i64 {
            return Err(MALFORMED.into());
        }
        last_id = last_id.max(id);
        if flags & IS_DELETED == 0 {
            if id <= seen.last_id || id < base || base <= floor {
                return Err(Problem::Damaged("a stream's entries are out of order").into());
            }
            seen.first_id = if seen.len == 0 { id } else { seen.first_id };
            seen.len += 1;
            seen.last_id = id;
            visit(Piece::Entry { id, fields })?;
        }
    }
    if seen.len - len_before != live || items.next()?.is_some() {
        return Err(MALFORMED.into());
    }
    let entries = live + deleted;
    let size = listpack.len() as u64;
    let node = Node { base_id: base, names, last_id, entries, size };
    if live > 0 { visit(Piece::Node(node)) } else { Ok(()) }
}

fn read_group<E: From<Problem>>(
    input: &mut Input<impl BufRead>,
    code: u8,
    buffer: &mut Vec<u8>,
    visit: &mut impl FnMut(Piece<'_>) -> Result<(), E>,
) -> Result<(), E> {
    let name = input.string(buffer)?;
    let last_id = input.id()?;
    let is_estimated = code < codes::STREAM_2;
    let entries_read = if is_estimated { None } else { Some(input.length()?) };
    let entries_read = entries_read.filter(|count| *count <= COUNT_MAX);
    visit(Piece::Group { group: Group { name, last_id, entries_read }, is_estimated })?;
    for _ in 0..input.length()? {
        let id = input.raw_id()?;
        let delivered_at = input.time()?.unwrap_or(0);
        let deliveries = input.length()?.min(COUNT_MAX);
        visit(Piece::Pending(Pending { id, delivered_at, deliveries }))?;
    }
    for _ in 0..input.length()? {
        let name = input.string(buffer)?;
        let seen_at = input.time()?.unwrap_or(0);
        let active_at = if code >= codes::STREAM_3 { input.time()? } else { Some(seen_at) };
        visit(Piece::Consumer(Consumer { name, seen_at, active_at }))?;
        (0..input.length()?).try_for_each(|_| visit(Piece::Owned(input.raw_id()?)))?;
    }
    if code >= codes::STREAM_5 {
        (0..input.length()?).try_for_each(|_| visit(Piece::Released(input.raw_id()?)))?;
    }
    Ok(())
}

fn read_producers<E: From<Problem>>(
    input: &mut Input<impl BufRead>,
    buffer: &mut Vec<u8>,
    visit: &mut impl FnMut(Piece<'_>) -> Result<(), E>,
) -> Result<(), E> {
    let limits = ProducerLimits { seconds: input.length()?, messages: input.length()? };
    let most = ProducerLimits::MAX;
    if !(1..=most.seconds).contains(&limits.seconds)
        || !(1..=most.messages).contains(&limits.messages)
    {
        return Err(Problem::Damaged("a stream's limits for producers are out of range").into());
    }
    visit(Piece::ProducerLimits(limits))?;
    for _ in 0..input.length()? {
        let producer = input.owned_string()?;
        for _ in 0..input.length()? {
            let name = input.string(buffer)?;
            visit(Piece::Message { producer: &producer, name, id: input.id()? })?;
        }
    }
    let added = input.length()?.min(COUNT_MAX);
    let duplicates = input.length()?.min(COUNT_MAX);
    visit(Piece::MessageCounts(MessageCounts { added, duplicates }))
}
