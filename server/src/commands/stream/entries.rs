//! Adding, listing and removing entries.

use thermocline_storage::Direction;
use thermocline_storage::types::stream::{Precision, Stream, StreamId, Threshold};

use super::id::{self, Sequence};
use super::primary_only::References;
use super::propagation::redis_7_if_any;
use super::{first_of, reply_entries};
use crate::commands::prelude::*;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::write("xadd", -5, xadd).emits("xadd").fast().grows()
        .doc("key [NOMKSTREAM] [<MAXLEN | MINID> [= | ~] threshold [LIMIT count]] <* | id> field value [field value ...]", "Appends an entry, and optionally trims the stream.", "O(log n + entries trimmed)"),
    Command::read("xlen", 2, xlen).fast().metadata()
        .doc("key", "Counts the entries.", "O(1)"),
    Command::read("xrange", -4, xrange)
        .doc("key start end [COUNT count]", "Returns the entries in a range of ids.", "O(log n + entries returned)"),
    Command::read("xrevrange", -4, xrevrange)
        .doc("key end start [COUNT count]", "Returns the entries in a range of ids, newest first.", "O(log n + entries returned)"),
    Command::write("xdel", -3, xdel).emits("xdel").fast()
        .doc("key id [id ...]", "Deletes entries.", "O(log n) for each id"),
    Command::write("xtrim", -4, xtrim).emits("xtrim")
        .doc("key <MAXLEN | MINID> [= | ~] threshold [LIMIT count]", "Removes the oldest entries.", "O(log n + entries trimmed)"),
    Command::write("xsetid", -3, xsetid).emits("xsetid").fast().grows()
        .replica_needs(|request| redis_7_if_any(request, &["ENTRIESADDED", "MAXDELETEDID"]))
        .doc("key last-id [ENTRIESADDED entries-added] [MAXDELETEDID max-deleted-id]", "Sets what a stream knows of its history.", "O(log n)"),
];

/// The most bytes in all of an entry's names and values.
const ENTRY_SIZE_MAX: usize = 1 << 30;

const NOT_NEWER: Error = Error::fixed(
    "ERR The ID specified in XADD is equal or smaller than the target stream top item",
);

/// The options that `XADD` and `XTRIM` share.
#[derive(Default)]
struct Trim {
    threshold: Option<Threshold>,
    is_approximate: bool,
    limit: Option<u64>,
    references: References,
}

impl Trim {
    /// Reads the trim option `word` with its arguments, and returns false if it is not one.
    fn read(&mut self, view: &View<'_>, word: &[u8], args: &mut Args<'_>) -> Outcome<bool> {
        if view.is_applying()
            && let Some(references) = References::of(&Keyword::of(word))
        {
            self.references = references;
            return Ok(true);
        }
        let count = |args: &mut Args<'_>, negative: &'static str| {
            u64::try_from(args.integer()?).map_err(|_| Error::from(negative))
        };
        match &*Keyword::of(word) {
            _ if args.peek().is_none() => return Ok(false),
            b"LIMIT" => self.limit = Some(count(args, "ERR The LIMIT argument must be >= 0.")?),
            b"MAXLEN" | b"MINID" if self.threshold.is_some() => {
                return Err("ERR syntax error, MAXLEN and MINID options at the same time are not \
                            compatible"
                    .into());
            }
            keyword @ (b"MAXLEN" | b"MINID") => {
                self.is_approximate = args.len() > 1 && !args.eat("=") && args.eat("~");
                self.threshold = Some(if keyword == b"MINID" {
                    Threshold::MinId(id::parse(args.bytes()?)?)
                } else {
                    Threshold::MaxLen(count(args, "ERR The MAXLEN argument must be >= 0.")?)
                });
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn precision(&self, view: &View<'_>) -> Outcome<Precision> {
        let limit = match (self.limit, view.options().stream_block_entries) {
            (Some(1..), _) if self.threshold.is_none() => {
                return Err(
                    "ERR syntax error, LIMIT cannot be used without specifying a trimming \
                            strategy"
                        .into(),
                );
            }
            // A Redis primary rewrites an approximate trim as an exact one, but leaves its `LIMIT`
            // in.
            (Some(_), _) if !self.is_approximate && view.is_applying() => {
                return Ok(Precision::Exact);
            }
            (Some(_), _) if !self.is_approximate => {
                return Err(
                    "ERR syntax error, LIMIT cannot be used without the special ~ option".into()
                );
            }
            (None, _) if !self.is_approximate => return Ok(Precision::Exact),
            (Some(0), _) => u64::MAX,
            (Some(limit), _) => limit,
            (None, 0) => 10_000,
            (None, block_entries) => block_entries.saturating_mul(100).min(1_000_000),
        };
        Ok(Precision::Blocks { limit })
    }
}

fn xadd(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let key = args.bytes()?;
    let mut trim = Trim::default();
    let mut creates = true;
    let mut is_idempotent = false;
    let wanted = loop {
        match args.next() {
            None | Some(b"*") => break None,
            Some(word) if *Keyword::of(word) == *b"NOMKSTREAM" => creates = false,
            Some(word) if trim.read(txn, word, &mut args)? => {}
            Some(word) if txn.is_applying() && Keyword::of(word).starts_with(b"IDMP") => {
                args.split(if *Keyword::of(word) == *b"IDMPAUTO" { 1 } else { 2 });
                is_idempotent = true;
            }
            Some(word) => break Some(id::parts(word)?),
        }
    };
    // A Redis primary fills in the id of each entry that it adds. So an idempotent `XADD` that
    // arrives without an id was a duplicate, and added nothing.
    if is_idempotent && wanted.is_none() {
        return Ok(());
    }
    let precision = trim.precision(txn)?;
    let fields = args.clone().pairs().filter(|pairs| pairs.len() > 0).ok_or(Error::Arity)?;
    if let Some((0, Sequence::Omitted | Sequence::Given(0))) = wanted {
        return Err("ERR The ID specified in XADD must be greater than 0-0".into());
    }
    let mut stream = Stream::open(txn, key)?;
    if !creates && !stream.exists() {
        out.null();
        return Ok(());
    }
    let exhausted = "ERR The stream has exhausted the last possible ID, unable to add more items";
    let least = stream.summary().last_id.next().ok_or(exhausted)?;
    let id = match wanted {
        None => least.max(StreamId::new(txn.now(), 0)),
        Some((ms, Sequence::Next)) if ms == least.ms => least,
        Some((ms, Sequence::Next | Sequence::Omitted)) => StreamId::new(ms, 0),
        Some((ms, Sequence::Given(seq))) => StreamId::new(ms, seq),
    };
    if id < least {
        return Err(NOT_NEWER);
    }
    if args.clone().map(<[u8]>::len).sum::<usize>() > ENTRY_SIZE_MAX {
        return Err("ERR Elements are too large to be stored".into());
    }
    id::reply(out, id);
    stream.append(txn, id, fields)?;
    propagate_as!(txn, b"XADD", key, id::text(id).as_ref(); args.clone());
    let trimming = |txn: &mut Txn<'_>, kept| {
        propagate_as!(txn, b"XADD", key, b"MAXLEN", digits(kept), id::text(id).as_ref(); args);
    };
    if let Some(threshold) = trim.threshold
        && trim.references.prepare_trim(txn, &mut stream, threshold)?
        && stream.trim_with(txn, threshold, precision, trimming)? > 0
    {
        txn.events().add("xtrim");
    }
    Ok(())
}

fn xtrim(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let key = args.bytes()?;
    let mut trim = Trim::default();
    while let Some(word) = args.next() {
        if !trim.read(txn, word, &mut args)? {
            return Err(Error::SYNTAX);
        }
    }
    if trim.threshold.is_none() && trim.limit.unwrap_or(0) == 0 {
        return Err("ERR syntax error, XTRIM must be called with a trimming strategy".into());
    }
    let precision = trim.precision(txn)?;
    let threshold = trim.threshold.ok_or(Error::SYNTAX)?;
    // Servers divide a stream into blocks differently, so replicas are told the exact length to
    // keep.
    let trimming =
        |txn: &mut Txn<'_>, kept| propagate_as!(txn, b"XTRIM", key, b"MAXLEN", digits(kept));
    let mut stream = Stream::open(txn, key)?;
    if trim.references.prepare_trim(txn, &mut stream, threshold)? {
        out.integer(stream.trim_with(txn, threshold, precision, trimming)?);
    }
    Ok(())
}

fn xlen(view: &mut View<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    out.integer(Stream::open(view, args.bytes()?)?.summary().len);
    Ok(())
}

fn range(
    view: &mut View<'_>,
    mut args: Args<'_>,
    out: &mut Output,
    direction: Direction,
) -> Outcome {
    let (key, from, to) = (args.bytes()?, args.bytes()?, args.bytes()?);
    let ids =
        if direction == Direction::Forward { id::range(from, to) } else { id::range(to, from) };
    let ids = ids?;
    let mut count = u64::MAX;
    while args.eat("COUNT") {
        count = args.integer()?.max(0) as u64;
    }
    args.end()?;
    let stream = Stream::open(view, key)?;
    if count == 0 && stream.exists() {
        out.null_array();
        return Ok(());
    }
    let ranks = first_of(stream.ranks(view, ids)?, count, direction);
    reply_entries(view, &stream, ranks, direction, out)
}

fn xrange(view: &mut View<'_>, args: Args<'_>, out: &mut Output) -> Outcome {
    range(view, args, out, Direction::Forward)
}

fn xrevrange(view: &mut View<'_>, args: Args<'_>, out: &mut Output) -> Outcome {
    range(view, args, out, Direction::Backward)
}

fn xdel(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let mut stream = Stream::open(txn, args.bytes()?)?;
    let mut deleted = 0;
    if stream.exists() {
        for id in args {
            txn.spend(1)?;
            deleted += u64::from(stream.delete(txn, id::parse(id)?)?);
        }
    }
    out.integer(deleted);
    Ok(())
}

fn xsetid(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let too_small = |than: &str| format!("ERR The ID specified in XSETID is smaller than {than}");
    let key = args.bytes()?;
    let last_id = id::parse(args.bytes()?)?;
    let mut added = None;
    let mut max_deleted_id = StreamId::ZERO;
    while let Some(keyword) = args.keyword() {
        match &*keyword {
            b"ENTRIESADDED" => {
                let count = u64::try_from(args.integer()?);
                added = Some(count.map_err(|_| "ERR entries_added must be positive")?);
            }
            b"MAXDELETEDID" => max_deleted_id = id::parse(args.bytes()?)?,
            _ => return Err(Error::SYNTAX),
        }
        if last_id < max_deleted_id {
            return Err(too_small("the provided max_deleted_entry_id").into());
        }
    }
    let mut stream = Stream::open(txn, key)?;
    let old = *stream.summary();
    if !stream.exists() {
        return Err(Error::NO_SUCH_KEY);
    } else if last_id < old.max_deleted_id {
        return Err(too_small("current max_deleted_entry_id").into());
    } else if !stream.ranks_after(txn, last_id)?.is_empty() {
        return Err(too_small("the target stream top item").into());
    } else if added.is_some_and(|added| added < old.len) {
        return Err("ERR The entries_added specified in XSETID is smaller than the target stream \
                    length"
            .into());
    }
    if max_deleted_id == StreamId::ZERO {
        max_deleted_id = old.max_deleted_id;
    }
    stream.set_history(txn, last_id, max_deleted_id, added.unwrap_or(old.entries_added))?;
    out.ok();
    Ok(())
}
