//! Acknowledging and listing pending entries.

use thermocline_storage::types::stream::{ConsumerNumber, Group, Pending, Stream};

use super::{id, open_group};
use crate::commands::prelude::*;
use crate::state::command::integer;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::write("xack", -4, xack).emits_only_by_handler().fast().counts_lookups()
        .doc("key group id [id ...]", "Acknowledges entries, which are then no longer pending.", "O(log n) for each id"),
    Command::read("xpending", -3, xpending)
        .doc("key group [[IDLE min-idle-time] start end count [consumer]]", "Sums up or lists a group's pending entries.", "O(log n) for each consumer, or for each entry looked at"),
];

/// The milliseconds since delivery, or 0 if the clock was set back. An entry without an owner has
/// been idle for ever, which a reply gives as -1.
pub fn idle_time(view: &View<'_>, pending: Pending) -> u64 {
    match pending.owner {
        ConsumerNumber::NOBODY => u64::MAX,
        _ => view.now().saturating_sub(pending.delivered_at),
    }
}

fn xack(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let mut stream = Stream::open(txn, args.bytes()?)?;
    let mut acknowledged = 0;
    if let Some(group) = stream.group(txn, args.bytes()?)? {
        for id in args {
            acknowledged += u64::from(stream.acknowledge(txn, &group, id::parse(id)?)?);
        }
    }
    out.integer(acknowledged);
    Ok(())
}

fn xpending(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let (key, name) = (args.bytes()?, args.bytes()?);
    if args.is_empty() {
        let (stream, group) = open_group(view, key, name, "")?;
        return reply_summary(view, &stream, &group, out);
    }
    if !(3..=6).contains(&args.len()) {
        return Err(Error::SYNTAX);
    }
    let idle_min = if args.eat("IDLE") { args.integer()?.max(0) as u64 } else { 0 };
    let (first, last, count) = (args.bytes()?, args.bytes()?, args.bytes()?);
    let count = integer(count)?.max(0) as u64;
    let ids = id::range(first, last)?;
    let (stream, group) = open_group(view, key, name, "")?;
    let consumer = args.next().map(|name| stream.consumer(view, &group, name)).transpose()?;
    if let Some(None) = consumer {
        out.array(0);
        return Ok(());
    }
    let mut walk = group.pending(consumer.flatten().map(|it| it.number()), ids, count);
    out.deferred(Aggregate::Array, |out| {
        let mut len = 0;
        while len < count
            && let Some(pending) = walk.next(view, &stream)?
        {
            let idle = idle_time(view, pending);
            if idle >= idle_min {
                len += 1;
                reply_pending(view, &stream, pending, idle, out)?;
            }
        }
        Ok(len)
    })
}

pub fn reply_pending(
    view: &mut View<'_>,
    stream: &Stream,
    pending: Pending,
    time: u64,
    out: &mut Output,
) -> Outcome {
    out.array(4);
    id::reply(out, pending.id);
    out.bulk(stream.consumer_name(view, pending.owner)?);
    out.integer(time.cast_signed());
    out.integer(pending.deliveries);
    out.check()
}

fn reply_summary(view: &mut View<'_>, stream: &Stream, group: &Group, out: &mut Output) -> Outcome {
    out.array(4);
    out.integer(stream.pending_count(view, group, None)?);
    let Some(span) = stream.pending_span(view, group)? else {
        out.null();
        out.null();
        out.null_array();
        return Ok(());
    };
    for end in span {
        id::reply(out, end);
    }
    out.deferred(Aggregate::Array, |out| {
        let mut len = 0;
        stream.each_consumer(view, group, |view, name, consumer| {
            let count = stream.pending_count(view, group, Some(consumer.number()))?;
            if count > 0 {
                len += 1;
                out.array(2);
                out.bulk(name);
                out.bulk_integer(count);
            }
            out.check()
        })?;
        Ok(len)
    })
}
