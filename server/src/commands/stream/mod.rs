//! Streams. This file holds what their commands share.

mod claim;
mod entries;
mod group;
mod id;
mod info;
mod pending;
mod producers;
mod propagation;
mod read;
mod references;
mod trim;

use std::ops::Range;

use thermocline_storage::types::stream::{Consumer, Group, Stream, StreamEntry};
use thermocline_storage::{Direction, Kind};

use self::propagation::Names;
use super::prelude::*;
use crate::settings::keyspace_events::Classes;
use crate::state::command::{self, DataType};

pub const GROUP: command::Group = command::Group {
    name: "stream",
    title: "Streams",
    categories: Categories::STREAM,
    commands: &[
        entries::COMMANDS,
        trim::COMMANDS,
        read::COMMANDS,
        group::COMMANDS,
        pending::COMMANDS,
        claim::COMMANDS,
        references::COMMANDS,
        producers::COMMANDS,
        info::COMMANDS,
    ],
    primary_only: &[],
    data_type: Some(DataType {
        kind: Kind::Stream,
        event_class: Classes::STREAM,
        encoding: |_| Ok("stream"),
    }),
};

/// The limit that a `COUNT` sets, where 0 means none.
fn limit_of(count: i64) -> u64 {
    if count > 0 { count as u64 } else { u64::MAX }
}

/// The first `count` of `ranks` that a walk in `direction` meets.
fn first_of(ranks: Range<u64>, count: u64, direction: Direction) -> Range<u64> {
    let count = count.min(ranks.end - ranks.start);
    match direction {
        Direction::Forward => ranks.start..ranks.start + count,
        Direction::Backward => ranks.end - count..ranks.end,
    }
}

fn reply_entry(out: &mut Output, entry: StreamEntry<impl AsRef<[u8]>>) -> Outcome {
    reply_entry_with(out, entry, &[])
}

/// Replies with an entry's id and fields, followed by `numbers`.
fn reply_entry_with(
    out: &mut Output,
    entry: StreamEntry<impl AsRef<[u8]>>,
    numbers: &[u64],
) -> Outcome {
    out.array(2 + numbers.len() as u64);
    id::reply(out, entry.id());
    out.array(entry.texts().count() as u64);
    for text in entry.texts() {
        out.bulk(text);
    }
    for number in numbers {
        out.integer(*number);
    }
    out.check()
}

fn reply_entries(
    view: &mut View<'_>,
    stream: &Stream,
    ranks: Range<u64>,
    direction: Direction,
    out: &mut Output,
) -> Outcome {
    out.array(ranks.end - ranks.start);
    stream.each_entry(view, ranks, direction, |entry| reply_entry(out, entry))
}

fn existing_stream(view: &mut View<'_>, key: &[u8]) -> Outcome<Stream> {
    Some(Stream::open(view, key)?).filter(Stream::exists).ok_or(Error::NO_SUCH_KEY)
}

/// Opens a stream and one of its groups. If either is missing, the error ends with `context`.
fn open_group(
    view: &mut View<'_>,
    key: &[u8],
    name: &[u8],
    context: &str,
) -> Outcome<(Stream, Group)> {
    let stream = Stream::open(view, key)?;
    let group = stream.group(view, name)?.ok_or_else(|| {
        let texts = ["NOGROUP No such key '", "' or consumer group '", &format!("'{context}")];
        Error::quoting_both(texts, key, name)
    })?;
    Ok((stream, group))
}

/// Finds a group for a subcommand of `XGROUP` or `XINFO`. These report a missing key separately, so
/// this error speaks only of the group.
fn existing_group(view: &mut View<'_>, stream: &Stream, key: &[u8], name: &[u8]) -> Outcome<Group> {
    let texts = ["NOGROUP No such consumer group '", "' for key name '", "'"];
    stream.group(view, name)?.ok_or_else(|| Error::quoting_both(texts, name, key))
}

/// Runs `serve` for a consumer, which is created if it is missing. `serve` returns whether the
/// consumer got any entries, and must itself send replicas the changes to pending entries.
fn as_consumer(
    txn: &mut Txn<'_>,
    (stream, group): &mut (Stream, Group),
    names: Names<'_>,
    serve: impl FnOnce(&mut Txn<'_>, &mut Stream, &mut Group, &Consumer) -> Outcome<bool>,
) -> Outcome {
    txn.replication().drop_draft();
    let progress = group.progress;
    let mut consumer = match stream.consumer(txn, group, names.consumer)? {
        Some(consumer) => consumer,
        None => {
            let consumer = stream.create_consumer(txn, group, names.consumer)?;
            names.propagate_creation(txn);
            txn.events().add("xgroup-createconsumer");
            consumer
        }
    };
    let before = (consumer.seen_at, consumer.active_at);
    consumer.seen_at = txn.now();
    if serve(txn, stream, group, &consumer)? {
        consumer.active_at = Some(txn.now());
    }
    if group.progress != progress {
        names.propagate_progress(txn, stream, group.progress);
    }
    if (consumer.seen_at, consumer.active_at) != before {
        stream.save_consumer(txn, &consumer)?;
    }
    Ok(())
}
