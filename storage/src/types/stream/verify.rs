//! Verifies a stream: its entries, blocks, groups, consumers, pending entries and producers.
//!
//! A bulk removal first unlists what it removes, and then purges it from one tree after another. So
//! while one is unfinished, the trees may hold more than the stream says.

use xxhash_rust::xxh3::xxh3_128;

use crate::base::error::Failure;
use crate::base::row::{Part, Value, u48};
use crate::types::stream::StreamId;
use crate::types::verify::fields::Fields;
use crate::types::verify::tree::{split_buffers, walk_named};
use crate::types::verify::{Parts, quoted, require};

const ENTRIES: u8 = 0;
const BLOCKS: u8 = 1;
const GROUPS: u8 = 2;
const PENDING: u8 = 3;
const CONSUMERS: u8 = 4;
const OWNED: u8 = 5;
const IDLE: u8 = 6;
const MESSAGES: u8 = 7;
const PRODUCERS: u8 = 8;

fn tree_name(tree: u8, group: u64) -> Vec<u8> {
    [&[tree][..], &u48(group)].concat()
}

fn id(fields: &mut Fields<'_>) -> Result<StreamId, Failure> {
    Ok(StreamId::new(fields.word()?, fields.word()?))
}

/// The first id of a block, unless it is all zeros.
fn block_start(fields: &mut Fields<'_>) -> Result<Option<StreamId>, Failure> {
    let first = id(fields)?;
    let _names = fields.word()?;
    let last = id(fields)?;
    let entries = fields.word()?;
    let _size = fields.word()?;
    require!(entries > 0 || last == StreamId::ZERO, "a block has no entries");
    Ok((entries > 0).then_some(first))
}

/// Verifies a stream. `removal` names the tree that is being purged, if there is one.
pub(super) fn verify(
    parts: &Parts<'_>,
    body: &[u8],
    removal: Option<&[u8]>,
) -> Result<(), Failure> {
    let purged = removal.map(Fields).map(|mut name| Ok::<_, Failure>((name.byte()?, name.u48()?)));
    let purged = purged.transpose()?;
    let is_trimming = matches!(purged, Some((ENTRIES | BLOCKS, _)));
    let body = &mut Fields(body);
    let first_id = id(body)?;
    let _greatest_deleted = id(body)?;
    let last_number = body.word()?;
    let open_block = block_start(body)?;
    let len = body.word()?;
    let _added = body.word()?;
    let last_id = id(body)?;
    let ([front, latest], rest) = split_buffers(body.0)?;
    require!(front.is_empty(), "a stream has a front buffer");
    Fields(rest).end()?;

    let mut found = 0;
    let mut first = None;
    let mut previous = StreamId::ZERO;
    let mut visit = |item: &[u8]| {
        let item = &mut Fields(item);
        let id = id(item)?;
        require!(std::mem::replace(&mut previous, id) < id, "two entries have one id");
        require!(id <= last_id, "an entry comes after the last id");
        let is_external = parts.visit_external(item.0)?;
        while !is_external && !item.is_empty() {
            let _name = item.sized()?;
            let _value = item.sized()?;
        }
        if !(is_trimming && (len == 0 || id < first_id)) {
            found += 1;
            first = first.or(Some(id));
        }
        Ok(())
    };
    walk_named(parts, &tree_name(ENTRIES, 0), &mut visit)?;
    latest.into_iter().try_for_each(visit)?;
    require!(found == len, "its length is {len}, but it holds {found} entries");
    require!(first.unwrap_or_default() == first_id, "its first id is not its first entry's");

    let mut earliest_block = None;
    walk_named(parts, &tree_name(BLOCKS, 0), &mut |item| {
        let item = &mut Fields(item);
        let start = block_start(item)?;
        require!(is_trimming || start < open_block, "a sealed block comes after the open one");
        earliest_block = earliest_block.or(start);
        item.end()
    })?;
    let is_covered = earliest_block.or(open_block).is_some_and(|start| start <= first_id);
    require!(len == 0 || is_covered, "its first entry is in no block");

    let is_forgetting = matches!(purged, Some((MESSAGES | PRODUCERS, _)));
    producers(parts, is_forgetting)?;

    let mut purged_group =
        purged.filter(|_| !is_trimming && !is_forgetting).map(|(_, group)| group);
    walk_named(parts, &tree_name(GROUPS, 0), &mut |name| {
        let row = listed(parts.visit(Part::SubKey, b"g", name)?, name)?;
        let row = &mut Fields(&row);
        let number = numbered(row, last_number)?;
        let _delivered = id(row)?;
        let _read = row.word()?;
        let tracks_idle = !row.is_empty() && row.word()? == 1;
        row.end()?;
        let loses_consumer = purged_group.take_if(|group| *group == number).is_some();
        consumers(parts, number, last_number)
            .and_then(|()| pending(parts, number, loses_consumer, tracks_idle))
            .map_err(|failure| Failure::new(format_args!("group {}: {failure}", quoted(name))))
    })?;
    if let Some(destroyed) = purged_group {
        consumers(parts, destroyed, last_number)?;
        for tree in [PENDING, OWNED, IDLE] {
            walk_named(parts, &tree_name(tree, destroyed), &mut |_| Ok(()))?;
        }
    }
    Ok(())
}

fn listed(row: Option<Value>, name: &[u8]) -> Result<Value, Failure> {
    row.ok_or_else(|| Failure::new(format_args!("{} is listed, but has no row", quoted(name))))
}

/// The number of a group or a consumer.
fn numbered(row: &mut Fields<'_>, last_number: u64) -> Result<u64, Failure> {
    let number = row.word()?;
    require!((1..=last_number).contains(&number), "the number {number} was never given out");
    Ok(number)
}

fn consumer_prefix(group: u64) -> Vec<u8> {
    [&b"c"[..], &group.to_be_bytes()].concat()
}

fn consumers(parts: &Parts<'_>, group: u64, last_number: u64) -> Result<(), Failure> {
    walk_named(parts, &tree_name(CONSUMERS, group), &mut |name| {
        let row = listed(parts.visit(Part::SubKey, &consumer_prefix(group), name)?, name)?;
        let row = &mut Fields(&row);
        let number = numbered(row, last_number)?;
        let _seen = row.word()?;
        let _active = row.word()?;
        let named = listed(parts.visit(Part::SubKey, b"n", &number.to_be_bytes())?, name)?;
        require!(named[1..] == *name, "the number of {} is another consumer's", quoted(name));
        row.end()
    })
    .map(drop)
}

/// Verifies the messages of idempotent producers, and that each producer is listed under its latest.
fn producers(parts: &Parts<'_>, is_forgetting: bool) -> Result<(), Failure> {
    if let Some(row) = parts.visit(Part::SubKey, b"p", &[])? {
        require!(row.len() == 32, "its limits for producers are malformed");
    }
    let mut difference = 0u128;
    let mut previous: Option<(Vec<u8>, u128)> = None;
    walk_named(parts, &tree_name(MESSAGES, 0), &mut |item| {
        let rest = &mut Fields(item);
        let producer = rest.sized()?;
        let prefix = [b"m", &item[..item.len() - rest.0.len()]].concat();
        require!(rest.byte()? == 0, "a producer's message is malformed");
        let id = rest.bytes(16)?;
        let row = listed(parts.visit(Part::SubKey, &prefix, rest.0)?, rest.0)?;
        require!(*row == *id, "the message {} has two ids", quoted(rest.0));
        if let Some((_, earlier)) = previous.take().filter(|(name, _)| name == producer) {
            difference = difference.wrapping_sub(earlier);
        }
        let hash = xxh3_128(&[id, producer].concat());
        difference = difference.wrapping_add(hash);
        previous = Some((producer.to_vec(), hash));
        Ok(())
    })?;
    walk_named(parts, &tree_name(PRODUCERS, 0), &mut |item| {
        difference = difference.wrapping_sub(xxh3_128(item));
        Ok(())
    })?;
    require!(difference == 0 || is_forgetting, "its producers differ from those of its messages");
    Ok(())
}

/// Verifies a group's `Pending`, `Owned` and `Idle` trees. They hold the same entries in different
/// orders, so they are compared by sums of hashes.
fn pending(
    parts: &Parts<'_>,
    group: u64,
    loses_consumer: bool,
    tracks_idle: bool,
) -> Result<(), Failure> {
    let hash =
        |id: StreamId, owner| xxh3_128([id.ms, id.seq, owner].map(u64::to_be_bytes).as_flattened());
    let mut difference = 0u128;
    let mut idle_difference = 0u128;
    let mut previous = None;
    walk_named(parts, &tree_name(PENDING, group), &mut |item| {
        let item = &mut Fields(item);
        let id = id(item)?;
        let owner = item.word()?;
        let time = item.word()?;
        let _deliveries = item.word()?;
        require!(previous.replace(id) < Some(id), "an entry is pending twice");
        difference = difference.wrapping_add(hash(id, owner));
        if tracks_idle {
            let words = [u64::from(owner != 0), time, id.ms, id.seq].map(u64::to_be_bytes);
            idle_difference = idle_difference.wrapping_add(xxh3_128(words.as_flattened()));
        }
        item.end()
    })?;
    walk_named(parts, &tree_name(IDLE, group), &mut |item| {
        idle_difference = idle_difference.wrapping_sub(xxh3_128(item));
        Ok(())
    })?;
    require!(idle_difference == 0, "its idle entries differ from those that are pending");
    // Consumer number 0 marks a pending entry that has no owner.
    let mut known_owner = 0;
    walk_named(parts, &tree_name(OWNED, group), &mut |item| {
        let item = &mut Fields(item);
        let owner = item.word()?;
        let id = id(item)?;
        if std::mem::replace(&mut known_owner, owner) != owner && !loses_consumer {
            require!(is_consumer(parts, group, owner)?, "a pending entry has an unknown owner");
        }
        difference = difference.wrapping_sub(hash(id, owner));
        item.end()
    })?;
    require!(difference == 0, "its pending entries differ from those that its consumers own");
    Ok(())
}

fn is_consumer(parts: &Parts<'_>, group: u64, number: u64) -> Result<bool, Failure> {
    let number = number.to_be_bytes();
    let Some(name) = parts.peek(Part::SubKey, b"n", &number)? else { return Ok(false) };
    let row = parts.peek(Part::SubKey, &consumer_prefix(group), &name[1..])?;
    Ok(row.is_some_and(|row| row.starts_with(&number)))
}
