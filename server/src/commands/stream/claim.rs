//! Taking over other consumers' pending entries.

use thermocline_proto::number::parse_i64;
use thermocline_storage::Millis;
use thermocline_storage::types::stream::{ConsumerNumber, Group, Pending, Stream, StreamId};

use super::pending::idle_time;
use super::propagation::propagate_acknowledgement;
use super::{Names, as_consumer, id, open_group, reply_entry};
use crate::commands::prelude::*;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::write("xclaim", -6, xclaim).emits_only_by_handler().fast().varies()
        .doc("key group consumer min-idle-time id [id ...] [IDLE ms] [TIME unix-time-milliseconds] [RETRYCOUNT count] [FORCE] [JUSTID] [LASTID lastid]", "Gives pending entries to a consumer.", "O(log n) for each id"),
    Command::write("xautoclaim", -6, xautoclaim).emits_only_by_handler().fast().varies()
        .doc("key group consumer min-idle-time start [COUNT count] [JUSTID]", "Gives the next idle pending entries to a consumer.", "O(count * log n)"),
];

/// `XAUTOCLAIM` looks at this many pending entries for each that it may claim.
const ATTEMPTS_PER_CLAIM: u64 = 10;

const COUNT_MAX: u64 = i64::MAX as u64 / 16;

struct Claim<'a> {
    names: Names<'a>,
    idle_min: u64,
    delivered_at: Millis,
    deliveries: Option<u64>,
    is_forced: bool,
    is_just_id: bool,
}

#[derive(PartialEq)]
enum Fate {
    Claimed,
    Left,
    /// The entry had been deleted from the stream, so it was dropped from the pending entries.
    Dropped,
}

impl<'a> Claim<'a> {
    fn new(view: &View<'_>, names: Names<'a>, args: &mut Args<'_>) -> Outcome<Self> {
        let idle_min = number(args, "min-idle-time")?.max(0) as u64;
        let delivered_at = view.now();
        Ok(Self {
            names,
            idle_min,
            delivered_at,
            deliveries: None,
            is_forced: false,
            is_just_id: false,
        })
    }

    /// Replies with the entry if it is claimed. `old` is what is pending under `id`.
    fn apply(
        &self,
        txn: &mut Txn<'_>,
        (stream, group, owner): (&mut Stream, &Group, ConsumerNumber),
        id: StreamId,
        old: Option<Pending>,
        out: &mut Output,
    ) -> Outcome<Fate> {
        let Some(entry) = stream.get(txn, id)? else {
            if stream.acknowledge(txn, group, id)? {
                propagate_acknowledgement(txn, self.names.key, self.names.group, id);
            }
            return Ok(Fate::Dropped);
        };
        let old = match old {
            Some(old) if idle_time(txn, old) >= self.idle_min => old,
            None if self.is_forced => Pending { id, owner, delivered_at: 0, deliveries: 1 },
            _ => return Ok(Fate::Left),
        };
        let mut new = Pending { owner, ..old.redelivered(self.delivered_at) };
        if self.is_just_id {
            new.deliveries = old.deliveries;
            id::reply(out, id);
        } else {
            reply_entry(out, entry)?;
        }
        new.deliveries = self.deliveries.unwrap_or(new.deliveries);
        stream.set_pending(txn, group, new)?;
        self.names.propagate_claims(txn, (new.delivered_at, new.deliveries), &[id]);
        Ok(Fate::Claimed)
    }
}

fn number(args: &mut Args<'_>, what: &str) -> Outcome<i64> {
    parse_i64(args.bytes()?).ok_or_else(|| {
        format!("ERR Invalid {what} argument for {}", args.command.to_uppercase()).into()
    })
}

fn xclaim(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let names = Names { key: args.bytes()?, group: args.bytes()?, consumer: args.bytes()? };
    let mut opened = open_group(txn, names.key, names.group, "")?;
    let mut claim = Claim::new(txn, names, &mut args)?;
    txn.spend(args.len() as u64)?;
    let ids: Vec<_> = args.clone().map_while(|word| id::parse(word).ok()).collect();
    args.split(ids.len());
    let now = txn.now();
    let mut last_id = StreamId::ZERO;
    // Clients' clocks differ, so a delivery time in the future counts as now. A time that a primary
    // sends is used unchanged.
    let latest = if txn.is_applying() { Millis::MAX } else { now };
    let past = |time: i64| u64::try_from(time).map_or(now, |time| time.min(latest));
    while let Some(word) = args.next() {
        match (&*Keyword::of(word), args.len()) {
            (b"FORCE", _) => claim.is_forced = true,
            (b"JUSTID", _) => claim.is_just_id = true,
            (b"IDLE", 1..) => {
                let idle = number(&mut args, "IDLE option")?;
                claim.delivered_at = past((now as i64).saturating_sub(idle));
            }
            (b"TIME", 1..) => claim.delivered_at = past(number(&mut args, "TIME option")?),
            (b"RETRYCOUNT", 1..) => {
                claim.deliveries = number(&mut args, "RETRYCOUNT option")?.try_into().ok();
            }
            (b"LASTID", 1..) => last_id = id::parse(args.bytes()?)?,
            _ => return Err(Error::quoting("ERR Unrecognized XCLAIM option '", word, "'")),
        }
    }
    opened.0.prefetch_pending(txn, &opened.1, Some(names.consumer), ids.iter().copied())?;
    as_consumer(txn, &mut opened, names, |txn, stream, group, consumer| {
        if last_id > group.progress.last_id {
            group.progress.last_id = last_id;
            stream.save_group(txn, group)?;
        }
        let mut claimed = 0;
        out.deferred(Aggregate::Array, |out| {
            for id in ids {
                let old = stream.pending(txn, group, id)?;
                let fate = claim.apply(txn, (stream, group, consumer.number()), id, old, out)?;
                claimed += u64::from(fate == Fate::Claimed);
            }
            Ok(claimed)
        })?;
        Ok(claimed > 0)
    })
}

fn xautoclaim(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    const BAD_COUNT: &str = "ERR COUNT must be > 0";
    let names = Names { key: args.bytes()?, group: args.bytes()?, consumer: args.bytes()? };
    let mut claim = Claim::new(txn, names, &mut args)?;
    let start = id::start(args.bytes()?)?;
    let mut count = 100;
    while let Some(keyword) = args.keyword() {
        match &*keyword {
            b"COUNT" => count = args.at_least(1, BAD_COUNT)?,
            b"JUSTID" => claim.is_just_id = true,
            _ => return Err(Error::SYNTAX),
        }
        if count > COUNT_MAX {
            return Err(BAD_COUNT.into());
        }
    }
    let mut opened = open_group(txn, names.key, names.group, "")?;
    opened.0.prefetch_pending(txn, &opened.1, Some(names.consumer), [start].into_iter())?;
    as_consumer(txn, &mut opened, names, |txn, stream, group, consumer| {
        out.array(3);
        let mark = out.mark();
        let mut walk = group.pending(None, start..=StreamId::MAX, count + 1);
        let mut attempts = count * ATTEMPTS_PER_CLAIM;
        let mut claimed = 0;
        let mut dropped = Vec::new();
        let cursor = loop {
            let Some(old) = walk.next(txn, stream)? else { break StreamId::ZERO };
            if attempts == 0 || claimed + dropped.len() as u64 == count {
                break old.id;
            }
            attempts -= 1;
            match claim.apply(txn, (stream, group, consumer.number()), old.id, Some(old), out)? {
                Fate::Claimed => claimed += 1,
                Fate::Dropped => dropped.push(old.id),
                Fate::Left => {}
            }
        };
        let cursor = format!("{}-{}", cursor.ms, cursor.seq);
        out.insert(mark, format!("${}\r\n{cursor}\r\n*{claimed}\r\n", cursor.len()).as_bytes());
        out.array(dropped.len() as u64);
        for id in dropped {
            id::reply(out, id);
        }
        Ok(claimed > 0)
    })
}
