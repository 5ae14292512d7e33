//! Idempotent producers, whose `XADD` adds a message only once however often it is sent.
//!
//! Replicas are sent a plain `XADD` and then `XIDMPRECORD`. A Redis replica that forgets messages a
//! moment later than this server would otherwise take a new entry for a duplicate.

use thermocline_proto::rdb::{ProducerLimits, Version};
use thermocline_storage::types::stream::{Message, Stream, StreamId};
use xxhash_rust::xxh3::Xxh3Default;

use super::{existing_stream, id};
use crate::commands::prelude::*;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::write("xcfgset", -2, xcfgset).emits_only_by_handler().fast().replica_needs(|_| Version::Redis88)
        .doc("key [IDMP-DURATION seconds] [IDMP-MAXSIZE count]", "Sets how long, and how many, messages of each idempotent producer are remembered.", "O(messages forgotten)"),
    Command::write("xidmprecord", 5, xidmprecord).emits_only_by_handler().fast().grows().replica_needs(|_| Version::Redis88)
        .doc("key producer message id", "Remembers an entry as an idempotent producer's message.", "O(log n)"),
];

/// What `IDMP` or `IDMPAUTO` says of an entry.
#[derive(Clone, Copy)]
pub struct Origin<'a> {
    producer: &'a [u8],
    /// `None` if the message is to be known by its content.
    name: Option<&'a [u8]>,
}

impl<'a> Origin<'a> {
    /// Reads the option `word` with its arguments into `origin`, and returns false if it is not one.
    pub fn read(origin: &mut Option<Self>, word: &[u8], args: &mut Args<'a>) -> Outcome<bool> {
        let option = match (&*Keyword::of(word), args.len()) {
            (b"IDMP", 2..) => "IDMP",
            (b"IDMPAUTO", 1..) => "IDMPAUTO",
            _ => return Ok(false),
        };
        if origin.is_some() {
            return Err("ERR syntax error, IDMP/IDMPAUTO specified multiple times".into());
        }
        let mut filled = |what: &str| {
            let refusal = || format!("ERR syntax error, {option} requires a non-empty {what} ID");
            args.next().filter(|name| !name.is_empty()).ok_or_else(refusal)
        };
        let producer = filled("producer")?;
        let name = (option == "IDMP").then(|| filled("idempotent")).transpose()?;
        *origin = Some(Self { producer, name });
        Ok(true)
    }

    /// The message that has `fields`. If it was given no name, that is kept in `digest`.
    pub fn message<'f>(
        self,
        fields: impl Iterator<Item = (&'f [u8], &'f [u8])>,
        digest: &'a mut [u8; 16],
    ) -> Message<'a> {
        if self.name.is_none() {
            *digest = content_digest(fields);
        }
        Message { producer: self.producer, name: self.name.unwrap_or(digest) }
    }
}

/// The name that `IDMPAUTO` gives a message, whatever the order of its fields. It is the one that
/// Redis gives, so that duplicates are still known after a change of primaries.
fn content_digest<'f>(fields: impl Iterator<Item = (&'f [u8], &'f [u8])>) -> [u8; 16] {
    let mut sums = [0u64; 2];
    let mut mixed = 0u128;
    for (name, value) in fields {
        let mut hasher = Xxh3Default::new();
        for part in [name, &(name.len() as u64).to_le_bytes(), value] {
            hasher.update(part);
        }
        let hash = hasher.digest128();
        sums = [sums[0].wrapping_add(hash as u64), sums[1].wrapping_add((hash >> 64) as u64)];
        mixed ^= hash;
    }
    let low = sums[0] ^ ((mixed >> 64) as u64).rotate_left(1);
    let high = sums[1] ^ (mixed as u64).rotate_left(1);
    (u128::from(high) << 64 | u128::from(low)).to_le_bytes()
}

/// Tells whether an `XADD` without an id repeats a message. If so, this counts it and replies.
pub fn is_duplicate(
    txn: &mut Txn<'_>,
    stream: &mut Stream,
    message: Message<'_>,
    out: &mut Output,
) -> Outcome<bool> {
    let Some(earlier) = stream.recorded(txn, message)? else {
        // A Redis primary sends no id only with a duplicate, which may be forgotten here by now.
        return Ok(txn.is_applying());
    };
    txn.events().set("");
    txn.replication().drop_draft();
    stream.count_duplicate(txn)?;
    id::reply(out, earlier);
    Ok(true)
}

pub fn record(
    txn: &mut Txn<'_>,
    (key, stream): (&[u8], &mut Stream),
    message: Message<'_>,
    id: StreamId,
) -> Outcome {
    propagate_as!(txn, b"XIDMPRECORD", key, message.producer, message.name, id::text(id).as_ref());
    Ok(stream.record(txn, message, id)?)
}

fn xidmprecord(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let key = args.bytes()?;
    let message = Message { producer: args.bytes()?, name: args.bytes()? };
    let id = id::parse(args.bytes()?)?;
    if message.producer.is_empty() {
        return Err("ERR producer ID must be non-empty".into());
    } else if message.name.is_empty() {
        return Err("ERR idempotent ID must be non-empty".into());
    }
    let mut stream = existing_stream(txn, key)?;
    if stream.get(txn, id)?.is_none() {
        return Err("ERR No such message in stream".into());
    }
    // A primary may have forgotten a message that this server's clock still keeps.
    match stream.recorded(txn, message)? {
        Some(earlier) if earlier == id => {}
        Some(_) if !txn.is_applying() => {
            return Err(
                "ERR IID already exists for this producer with a different stream ID".into()
            );
        }
        _ => record(txn, (key, &mut stream), message, id)?,
    }
    out.ok();
    Ok(())
}

fn xcfgset(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let key = args.bytes()?;
    let mut stream = existing_stream(txn, key)?;
    if args.is_empty() {
        return Err("ERR At least one parameter must be specified".into());
    }
    let mut seconds = None;
    let mut messages = None;
    while let Some(keyword) = args.keyword() {
        let (given, name, most, unit) = match (&*keyword, args.len()) {
            (b"IDMP-DURATION", 1..) => {
                (&mut seconds, "IDMP-DURATION", ProducerLimits::MAX.seconds, "seconds")
            }
            (b"IDMP-MAXSIZE", 1..) => {
                (&mut messages, "IDMP-MAXSIZE", ProducerLimits::MAX.messages, "entries")
            }
            _ => return Err(Error::SYNTAX),
        };
        if given.is_some() {
            return Err(format!("ERR {name} specified multiple times").into());
        }
        let number = u64::try_from(args.integer()?).ok().filter(|it| (1..=most).contains(it));
        *given =
            Some(number.ok_or_else(|| format!("ERR {name} must be between 1 and {most} {unit}"))?);
    }
    let old = stream.idempotence(txn)?.limits;
    let limits = ProducerLimits {
        seconds: seconds.unwrap_or(old.seconds),
        messages: messages.unwrap_or(old.messages),
    };
    out.ok();
    Ok(stream.set_producer_limits(txn, limits)?)
}
