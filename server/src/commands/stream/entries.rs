//! Adding, listing and removing entries.

use thermocline_storage::Direction;
use thermocline_storage::types::stream::{Stream, StreamId};

use super::id::{self, Sequence};
use super::producers::{self, Origin};
use super::propagation::redis_7_if_any;
use super::trim::Trim;
use super::{first_of, reply_entries};
use crate::commands::prelude::*;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::write("xadd", -5, xadd).emits("xadd").fast().grows().varies()
        .doc("key [NOMKSTREAM] [KEEPREF | DELREF | ACKED] [IDMPAUTO producer | IDMP producer message] [<MAXLEN | MINID> [= | ~] threshold [LIMIT count]] <* | id> field value [field value ...]", "Appends an entry, and optionally trims the stream.", "O(log n + entries trimmed)"),
    Command::read("xlen", 2, xlen).fast().metadata()
        .doc("key", "Counts the entries.", "O(1)"),
    Command::read("xrange", -4, xrange)
        .doc("key start end [COUNT count]", "Returns the entries in a range of ids.", "O(log n + entries returned)"),
    Command::read("xrevrange", -4, xrevrange)
        .doc("key end start [COUNT count]", "Returns the entries in a range of ids, newest first.", "O(log n + entries returned)"),
    Command::write("xdel", -3, xdel).emits("xdel").fast()
        .doc("key id [id ...]", "Deletes entries.", "O(log n) for each id"),
    Command::write("xsetid", -3, xsetid).emits("xsetid").fast().grows()
        .replica_needs(|request| redis_7_if_any(request, &["ENTRIESADDED", "MAXDELETEDID"]))
        .doc("key last-id [ENTRIESADDED entries-added] [MAXDELETEDID max-deleted-id]", "Sets what a stream knows of its history.", "O(log n)"),
];

/// The most bytes in all of an entry's names and values.
const ENTRY_SIZE_MAX: usize = 1 << 30;

const NOT_NEWER: Error = Error::fixed(
    "ERR The ID specified in XADD is equal or smaller than the target stream top item",
);

fn xadd(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let key = args.bytes()?;
    let mut trim = Trim::default();
    let mut creates = true;
    let mut origin = None;
    let wanted = loop {
        match args.next() {
            None | Some(b"*") => break None,
            Some(word) if *Keyword::of(word) == *b"NOMKSTREAM" => creates = false,
            Some(word) if trim.read(word, &mut args)? => {}
            Some(word) if Origin::read(&mut origin, word, &mut args)? => {}
            Some(word) => break Some(id::parts(word)?),
        }
    };
    // A Redis primary fills in the id of each entry that it adds.
    if origin.is_some() && wanted.is_some() && !txn.is_applying() {
        return Err(
            "ERR syntax error, IDMP/IDMPAUTO can be used only with auto-generated IDs".into()
        );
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
    let mut digest = [0; 16];
    let message = origin.map(|origin| origin.message(fields.clone(), &mut digest));
    if let Some(message) = message.filter(|_| wanted.is_none())
        && producers::is_duplicate(txn, &mut stream, message, out)?
    {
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
    if let Some(message) = message {
        txn.replication().send_draft();
        producers::record(txn, (key, &mut stream), message, id)?;
    }
    let trimming = |txn: &mut Txn<'_>, kept| {
        propagate_as!(txn, b"XADD", key, b"MAXLEN", digits(kept), id::text(id).as_ref(); args);
    };
    let removed = if message.is_none() && trim.keeps_references() {
        trim.run_plainly(txn, &mut stream, precision, trimming)?
    } else {
        txn.replication().send_draft();
        trim.run(txn, (key, &mut stream), precision)?
    };
    if removed > 0 {
        txn.events().add("xtrim");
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
