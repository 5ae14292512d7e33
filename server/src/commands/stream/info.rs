//! `XINFO`.

use thermocline_storage::Direction;
use thermocline_storage::types::stream::{ConsumerNumber, Group, Stream, StreamId};

use super::pending::reply_pending;
use super::{existing_group, existing_stream, first_of, id, limit_of, reply_entries, reply_entry};
use crate::commands::help::help;
use crate::commands::prelude::*;

const KEY: &[Keys] = &[Keys::at(2, Access::Read)];

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::read("xinfo|stream", -3, stream).keys(KEY)
        .doc("key [FULL [COUNT count]]", "Describes a stream, and with FULL its groups and consumers.", "O(log n) for each producer, and with FULL for each item listed"),
    Command::read("xinfo|groups", 3, groups).keys(KEY)
        .doc("key", "Describes a stream's consumer groups.", "O(groups)"),
    Command::read("xinfo|consumers", 4, consumers).keys(KEY).varies()
        .doc("key group", "Describes a group's consumers.", "O(log n) for each consumer"),
    Command::control("xinfo|help", 2, help).always_served()
        .doc("", "Lists the subcommands.", ""),
];

/// The length of each list in `FULL`, unless `COUNT` says otherwise.
const FULL_COUNT: u64 = 10;

fn number_field(out: &mut Output, name: &str, number: impl itoa::Integer) {
    out.bulk(name);
    out.integer(number);
}

fn text_field(out: &mut Output, name: &str, text: impl AsRef<[u8]>) {
    out.bulk(name);
    out.bulk(text);
}

fn stream(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let stream = existing_stream(view, args.bytes()?)?;
    let full_count = match args.len() {
        0 => None,
        1 if args.eat("FULL") => Some(FULL_COUNT),
        3 if args.eat("FULL") && args.eat("COUNT") => match args.integer()? {
            ..0 => Some(FULL_COUNT),
            count => Some(limit_of(count)),
        },
        _ => return Err(args.bad_subcommand()),
    };
    let summary = stream.summary();
    let blocks = stream.block_count(view)?;
    out.map(if full_count.is_some() { 15 } else { 16 });
    number_field(out, "length", summary.len);
    // There is no radix tree here, so report each block as a key and a node under a single root.
    number_field(out, "radix-tree-keys", blocks);
    number_field(out, "radix-tree-nodes", blocks + 1);
    text_field(out, "last-generated-id", id::text(summary.last_id));
    text_field(out, "max-deleted-entry-id", id::text(summary.max_deleted_id));
    number_field(out, "entries-added", summary.entries_added);
    text_field(out, "recorded-first-entry-id", id::text(summary.first_id));
    let idempotence = stream.idempotence(view)?;
    let (producers, messages) = stream.remembered_counts(view)?;
    number_field(out, "idmp-duration", idempotence.limits.seconds);
    number_field(out, "idmp-maxsize", idempotence.limits.messages);
    number_field(out, "pids-tracked", producers);
    number_field(out, "iids-tracked", messages);
    number_field(out, "iids-added", idempotence.counts.added);
    number_field(out, "iids-duplicates", idempotence.counts.duplicates);
    if let Some(count) = full_count {
        out.bulk("entries");
        let ranks = first_of(0..summary.len, count, Direction::Forward);
        reply_entries(view, &stream, ranks, Direction::Forward, out)?;
        out.bulk("groups");
        out.array(stream.group_count(view)?);
        return stream.each_group(view, |view, name, group| {
            full_group(view, &stream, name, &group, count, out)
        });
    }
    number_field(out, "groups", stream.group_count(view)?);
    for (name, end) in [("first-entry", Direction::Forward), ("last-entry", Direction::Backward)] {
        out.bulk(name);
        if summary.len == 0 {
            out.null();
        }
        let ranks = first_of(0..summary.len, 1, end);
        stream.each_entry(view, ranks, end, |entry| reply_entry(out, entry))?;
    }
    Ok(())
}

/// Writes a group's `last-delivered-id`, `entries-read` and `lag`.
fn progress_fields(out: &mut Output, stream: &Stream, group: &Group) {
    text_field(out, "last-delivered-id", id::text(group.progress.last_id));
    let entries_read = group.progress.entries_read.map(u64::cast_signed);
    for (name, count) in
        [("entries-read", entries_read), ("lag", stream.summary().lag(group.progress))]
    {
        out.bulk(name);
        match count {
            Some(count) => out.integer(count),
            None => out.null(),
        }
    }
}

fn full_group(
    view: &mut View<'_>,
    stream: &Stream,
    name: &[u8],
    group: &Group,
    count: u64,
    out: &mut Output,
) -> Outcome {
    let pending_field = |view: &mut View<'_>, owner, len: u64, out: &mut Output| -> Outcome {
        let mut walk = group.pending(owner, StreamId::ZERO..=StreamId::MAX, count);
        let len = len.min(count);
        out.bulk("pending");
        out.array(len);
        for _ in 0..len {
            let Some(pending) = walk.next(view, stream)? else { break };
            if owner.is_none() {
                reply_pending(view, stream, pending, pending.delivery_time(), out)?;
            } else {
                out.array(3);
                id::reply(out, pending.id);
                out.integer(pending.delivered_at);
                out.integer(pending.deliveries);
            }
        }
        out.check()
    };
    out.map(8);
    text_field(out, "name", name);
    progress_fields(out, stream, group);
    let len = stream.pending_count(view, group, None)?;
    number_field(out, "pel-count", len);
    let unowned = stream.pending_count(view, group, Some(ConsumerNumber::NOBODY))?;
    number_field(out, "nacked-count", unowned);
    pending_field(view, None, len, out)?;
    out.bulk("consumers");
    out.array(stream.consumer_count(view, group)?);
    stream.each_consumer(view, group, |view, name, consumer| {
        let len = stream.pending_count(view, group, Some(consumer.number()))?;
        out.map(5);
        text_field(out, "name", name);
        number_field(out, "seen-time", consumer.seen_at);
        number_field(out, "active-time", consumer.active_at.map_or(-1, u64::cast_signed));
        number_field(out, "pel-count", len);
        pending_field(view, Some(consumer.number()), len, out)
    })
}

fn groups(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let stream = existing_stream(view, args.bytes()?)?;
    out.array(stream.group_count(view)?);
    stream.each_group(view, |view, name, group| {
        out.map(6);
        text_field(out, "name", name);
        number_field(out, "consumers", stream.consumer_count(view, &group)?);
        number_field(out, "pending", stream.pending_count(view, &group, None)?);
        progress_fields(out, &stream, &group);
        out.check()
    })
}

fn consumers(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let key = args.bytes()?;
    let stream = existing_stream(view, key)?;
    let group = existing_group(view, &stream, key, args.bytes()?)?;
    let now = view.now();
    let since = |time: u64| now.saturating_sub(time).cast_signed();
    out.array(stream.consumer_count(view, &group)?);
    stream.each_consumer(view, &group, |view, name, consumer| {
        out.map(4);
        text_field(out, "name", name);
        number_field(out, "pending", stream.pending_count(view, &group, Some(consumer.number()))?);
        number_field(out, "idle", since(consumer.seen_at));
        number_field(out, "inactive", consumer.active_at.map_or(-1, since));
        out.check()
    })
}
