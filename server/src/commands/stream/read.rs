//! Reading what is new in several streams, alone or as one of a group.

use std::ops::Range;
use std::time::Duration;

use thermocline_proto::number::parse_i64;
use thermocline_proto::request::Request;
use thermocline_storage::types::stream::{Consumer, Group, Pending, Stream, StreamId};
use thermocline_storage::{Direction, Kind};

use super::{
    Names, as_consumer, first_of, id, limit_of, open_group, reply_entries, reply_entry,
    reply_entry_with,
};
use crate::commands::prelude::*;
use crate::state::events::blocking::{Block, Timeout};

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::read("xread", -4, xread).keys(&[Keys::found_by(key_indexes, Access::Read)]).blocking()
        .doc("[COUNT count] [BLOCK milliseconds] STREAMS key [key ...] id [id ...]", "Returns the entries after given ids, or waits for some.", "O(log n + entries returned) for each key"),
    Command::write("xreadgroup", -7, xreadgroup)
        .emits_only_by_handler().keys(&[Keys::found_by(key_indexes, Access::Read)]).blocking()
        .doc("GROUP group consumer [COUNT count] [BLOCK milliseconds] [CLAIM min-idle-time] [NOACK] STREAMS key [key ...] id [id ...]", "Gives a consumer new entries, its pending ones or others' idle ones, or waits for some.", "O(log n) for each key and entry"),
];

/// A group or a consumer may itself be called `STREAMS`, so the options have to be skipped.
fn key_indexes(request: Request<'_>) -> Range<usize> {
    let mut index = 1;
    while let Some(word) = request.get(index) {
        index += match &*Keyword::of(word) {
            b"STREAMS" => return index + 1..index + 1 + (request.len() - index - 1) / 2,
            b"GROUP" => 3,
            b"COUNT" | b"BLOCK" | b"CLAIM" => 2,
            _ => 1,
        };
    }
    0..0
}

struct Read<'a> {
    count: u64,
    timeout: Option<Timeout>,
    /// The group and the consumer.
    reader: Option<(&'a [u8], &'a [u8])>,
    needs_ack: bool,
    /// Pending entries that have been idle for this many milliseconds are claimed first.
    idle_min: Option<u64>,
    keys: Args<'a>,
    ids: Args<'a>,
}

impl<'a> Read<'a> {
    fn parse(mut args: Args<'a>, has_group: bool) -> Outcome<Self> {
        let mut count = u64::MAX;
        let mut timeout = None;
        let mut reader = None;
        let mut needs_ack = true;
        let mut idle_min = None;
        let needs_group = |option: &str| {
            let text = "option is only supported by XREADGROUP. You called XREAD instead.";
            if has_group { Ok(()) } else { Err(format!("ERR The {option} {text}")) }
        };
        loop {
            match &*args.keyword().ok_or(Error::SYNTAX)? {
                b"COUNT" => count = limit_of(args.integer()?),
                b"BLOCK" => timeout = Some(Timeout::millis(args.bytes()?)?),
                b"GROUP" => {
                    reader = Some((args.bytes()?, args.bytes()?));
                    needs_group("GROUP")?;
                }
                b"NOACK" => needs_ack = needs_group("NOACK").map(|()| false)?,
                b"CLAIM" => {
                    let text = args.bytes()?;
                    needs_group("CLAIM")?;
                    let time = parse_i64(text)
                        .ok_or("ERR min-idle-time is not an integer or out of range")?;
                    let time = u64::try_from(time);
                    idle_min =
                        Some(time.map_err(|_| "ERR min-idle-time must be a positive integer")?);
                }
                b"STREAMS" if !args.is_empty() => break,
                _ => return Err(Error::SYNTAX),
            }
        }
        let keys = args.split(args.len() / 2).filter(|keys| keys.len() == args.len());
        let keys = keys.ok_or_else(|| {
            let command = args.command;
            let ids = if has_group { "ID or '>'" } else { "ID, '+', or '$'" };
            format!(
                "ERR Unbalanced '{command}' list of streams: for each stream key an {ids} must be \
                 specified."
            )
        })?;
        Ok(Self { count, timeout, reader, needs_ack, idle_min, keys, ids: args })
    }

    /// Calls `serve` for each key and id; it returns whether it wrote a reply for that stream. If
    /// it wrote none at all, the output is unchanged and this returns false.
    fn serve_each<'s, T: Reads<'s>>(
        &self,
        txn: &mut T,
        out: &mut Output,
        mut serve: impl FnMut(&mut T, &[u8], &[u8], &mut Output) -> Outcome<bool>,
    ) -> Outcome<bool> {
        txn.view().prefetch_keys(self.keys.clone())?;
        let start = out.mark();
        let mut served = 0;
        for (key, id) in self.keys.clone().zip(self.ids.clone()) {
            served += u64::from(serve(txn, key, id, out)?);
        }
        if served > 0 {
            let kind = if out.is_resp3() { Aggregate::Map } else { Aggregate::Array };
            out.insert(start, &kind.header(out.protocol, served));
        }
        Ok(served > 0)
    }

    /// What to wait for after finding nothing. Without `BLOCK`, this replies instead.
    fn block(&self, out: &mut Output) -> Option<Block> {
        if self.timeout.is_none() {
            out.null_array();
        }
        Some(Block::on(self.keys.clone(), Kind::Stream, self.timeout?))
    }
}

fn begin_stream(out: &mut Output, key: &[u8]) {
    if !out.is_resp3() {
        out.array(2);
    }
    out.bulk(key);
}

fn xread(view: &mut View<'_>, args: Args<'_>, out: &mut Output) -> Outcome {
    let read = Read::parse(args.clone(), false)?;
    let is_served = read.serve_each(view, out, |view, key, after, out| {
        let stream = Stream::open(view, key)?;
        let ranks = match after {
            b"$" => 0..0,
            b"+" => first_of(0..stream.summary().len, 1, Direction::Backward),
            b">" => {
                return Err(
                    "ERR The > ID can be specified only when calling XREADGROUP using the \
                            GROUP <group> <consumer> option."
                        .into(),
                );
            }
            _ => stream.ranks_after(view, id::parse(after)?)?,
        };
        if ranks.is_empty() {
            return Ok(false);
        }
        begin_stream(out, key);
        let ranks = first_of(ranks, read.count, Direction::Forward);
        reply_entries(view, &stream, ranks, Direction::Forward, out).map(|()| true)
    })?;
    if is_served {
        return Ok(());
    }
    let Some(block) = read.block(out) else { return Ok(()) };
    // Resolve `$` before blocking: it means the last id now, not the last when the client wakes.
    let mut ids = Vec::new();
    for (key, after) in read.keys.zip(read.ids) {
        ids.push(match after {
            b"$" => id::text(Stream::open(view, key)?.summary().last_id).as_ref().to_vec(),
            _ => after.to_vec(),
        });
    }
    let options =
        [args.command.as_bytes()].into_iter().chain(args.clone().take(args.len() - ids.len()));
    block.rerun_as(options.chain(ids.iter().map(Vec::as_slice)).collect()).wait(out)
}

fn xreadgroup(txn: &mut Txn<'_>, args: Args<'_>, out: &mut Output) -> Outcome {
    let read = Read::parse(args, true)?;
    let (group, consumer) = read.reader.ok_or("ERR Missing GROUP option for XREADGROUP")?;
    // The earliest time at which a pending entry that is left could be claimed.
    let mut next_claim = None;
    let is_served = read.serve_each(txn, out, |txn, key, after, out| {
        let mut opened = open_group(txn, key, group, " in XREADGROUP with GROUP option")?;
        let history_start = history_start(after)?;
        let first = history_start.or(opened.1.progress.last_id.next());
        opened.0.prefetch_pending(txn, &opened.1, Some(consumer), first.into_iter())?;
        let start = out.mark();
        let names = Names { key, group, consumer };
        as_consumer(txn, &mut opened, names, |txn, stream, group, consumer| {
            if let Some(from) = history_start {
                begin_stream(out, key);
                return reply_history(txn, stream, group, (consumer, names), from, read.count, out)
                    .map(|()| false);
            }
            let mut idle = Vec::new();
            if let Some(idle_min) = read.idle_min {
                let next;
                (idle, next) =
                    stream.longest_idle(txn, group, txn.now().checked_sub(idle_min), read.count)?;
                let due = next.map(|delivered_at| delivered_at.saturating_add(idle_min));
                next_claim = next_claim.into_iter().chain(due).min();
            }
            let unread = stream.ranks_after(txn, group.progress.last_id)?;
            let ranks = first_of(unread, read.count - idle.len() as u64, Direction::Forward);
            if idle.is_empty() && ranks.is_empty() {
                return Ok(false);
            }
            begin_stream(out, key);
            out.array(idle.len() as u64 + ranks.end - ranks.start);
            for old in &idle {
                claim(txn, (stream, group), (consumer, names), *old, out)?;
            }
            let owner = read.needs_ack.then(|| consumer.number());
            let is_listed = read.needs_ack && txn.is_propagating();
            // With `CLAIM`, a new entry too has an idle time and a count of earlier deliveries.
            let numbers: &[u64] = if read.idle_min.is_some() { &[0, 0] } else { &[] };
            let mut ids = Vec::new();
            stream.deliver(txn, group, owner, ranks, |entry| {
                if is_listed {
                    ids.push(entry.id());
                }
                reply_entry_with(out, entry, numbers)
            })?;
            names.propagate_claims(txn, (txn.now(), 1), &ids);
            Ok(read.needs_ack || !idle.is_empty())
        })?;
        Ok(out.mark() > start)
    })?;
    if is_served {
        return Ok(());
    }
    let Some(block) = read.block(out) else { return Ok(()) };
    let delay = next_claim.map(|due| Duration::from_millis(due.saturating_sub(txn.now())));
    block.needs_keys().retried_after(delay).wait(out)
}

/// Gives an idle entry to `consumer`, and replies with it.
fn claim(
    txn: &mut Txn<'_>,
    (stream, group): (&mut Stream, &Group),
    (consumer, names): (&Consumer, Names<'_>),
    old: Pending,
    out: &mut Output,
) -> Outcome {
    let entry = stream.get(txn, old.id)?.expect("only an entry that exists is found idle");
    reply_entry_with(out, entry, &[txn.now() - old.delivery_time(), old.deliveries])?;
    let new = Pending { owner: consumer.number(), ..old.redelivered(txn.now()) };
    stream.set_pending(txn, group, new)?;
    names.propagate_claims(txn, (new.delivered_at, new.deliveries), &[new.id]);
    Ok(())
}

/// The id from which an argument asks for pending entries, or `None` if it asks for new entries. As
/// in Redis, the greatest possible id asks for new entries too.
fn history_start(after: &[u8]) -> Outcome<Option<StreamId>> {
    match after {
        b">" => Ok(None),
        [symbol @ (b'$' | b'+')] => Err(format!(
            "ERR The {0} ID is meaningless in the context of XREADGROUP: you want to read the \
             history of this consumer by specifying a proper ID, or use the > ID to get new \
             messages. The {0} ID would just return an empty result set.",
            char::from(*symbol)
        )
        .into()),
        _ => Ok(id::parse(after)?.next()),
    }
}

/// Delivers a consumer's pending entries again. One that is gone has an id and no fields.
fn reply_history(
    txn: &mut Txn<'_>,
    stream: &mut Stream,
    group: &Group,
    (consumer, names): (&Consumer, Names<'_>),
    from: StreamId,
    count: u64,
    out: &mut Output,
) -> Outcome {
    let mut walk = group.pending(Some(consumer.number()), from..=StreamId::MAX, count);
    out.deferred(Aggregate::Array, |out| {
        let mut len = 0;
        while len < count
            && let Some(pending) = walk.next(txn, stream)?
        {
            len += 1;
            if let Some(entry) = stream.get(txn, pending.id)? {
                reply_entry(out, entry)?;
                let new = pending.redelivered(txn.now());
                stream.set_pending(txn, group, new)?;
                names.propagate_claims(txn, (new.delivered_at, new.deliveries), &[new.id]);
            } else {
                out.array(2);
                id::reply(out, pending.id);
                out.null_array();
            }
        }
        Ok(len)
    })
}
