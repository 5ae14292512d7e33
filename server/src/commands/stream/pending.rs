//! Acknowledging, releasing and listing pending entries.

use thermocline_proto::rdb::Version;
use thermocline_storage::types::stream::{ConsumerNumber, Group, Pending, Stream};

use super::{id, open_group};
use crate::commands::prelude::*;
use crate::state::command::integer;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::write("xack", -4, xack).emits_only_by_handler().fast().counts_lookups()
        .doc("key group id [id ...]", "Acknowledges entries, which are then no longer pending.", "O(log n) for each id"),
    Command::write("xnack", -7, xnack).emits_only_by_handler().fast().replica_needs(|_| Version::Redis88)
        .doc("key group <SILENT | FAIL | FATAL> IDS numids id [id ...] [RETRYCOUNT count] [FORCE]", "Takes pending entries from their consumers, so that any may claim them at once.", "O(log n) for each id"),
    Command::read("xpending", -3, xpending).varies()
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
        stream.prefetch_pending(
            txn,
            &group,
            None,
            args.clone().map_while(|it| id::parse(it).ok()),
        )?;
        for id in args {
            acknowledged += u64::from(stream.acknowledge(txn, &group, id::parse(id)?)?);
        }
    }
    out.integer(acknowledged);
    Ok(())
}

fn xnack(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let (mut stream, group) = open_group(txn, args.bytes()?, args.bytes()?, "")?;
    let recount: fn(u64) -> u64 = match args.keyword().as_deref() {
        Some(b"SILENT") => |count| count.saturating_sub(1),
        Some(b"FAIL") => |count| count,
        Some(b"FATAL") => |_| i64::MAX as u64,
        _ => return Err("ERR mode must be SILENT, FAIL, or FATAL".into()),
    };
    let mut ids = None;
    let mut given = None;
    let mut is_forced = false;
    while let Some(word) = args.next() {
        match (&*Keyword::of(word), args.len()) {
            (b"IDS", 1..) => {
                let listed = args.counted(1, "ERR numids must be a positive integer")?;
                ids = Some(listed.ok_or("ERR number of IDs doesn't match numids")?);
            }
            (b"RETRYCOUNT", 1..) => {
                let count = u64::try_from(args.integer()?);
                given = Some(count.map_err(|_| "ERR Invalid RETRYCOUNT value, must be >= 0")?);
            }
            (b"FORCE", _) => is_forced = true,
            _ => return Err(Error::quoting("ERR Unrecognized XNACK option '", word, "'")),
        }
    }
    let mut released = 0;
    for id in ids.ok_or("ERR syntax error, expected IDS keyword")? {
        let id = id::parse(id)?;
        let count = match stream.pending(txn, &group, id)? {
            Some(pending) => pending.deliveries,
            None if is_forced && stream.get(txn, id)?.is_some() => 0,
            None => continue,
        };
        stream.release(txn, &group, id, given.unwrap_or(recount(count)))?;
        released += 1;
    }
    out.integer(released);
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
