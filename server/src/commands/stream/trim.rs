//! Removing the oldest entries, for `XTRIM` and `XADD`.
//!
//! Servers divide a stream into blocks differently, and older ones lack `DELREF` and `ACKED`. So
//! replicas are told the exact length to keep, and the entries to acknowledge or delete.

use thermocline_storage::CommandBatch;
use thermocline_storage::types::stream::{Precision, Stream, StreamId, Threshold};

use super::id;
use super::references::{Groups, References};
use crate::commands::prelude::*;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::write("xtrim", -4, xtrim).emits("xtrim").varies()
        .doc("key <MAXLEN | MINID> [= | ~] threshold [LIMIT count] [KEEPREF | DELREF | ACKED]", "Removes the oldest entries.", "O(log n + entries trimmed); with ACKED, O(log n) for each group and entry looked at"),
];

#[derive(Default)]
pub struct Trim {
    threshold: Option<Threshold>,
    is_approximate: bool,
    limit: Option<u64>,
    references: Option<References>,
}

impl Trim {
    /// Reads the trim option `word` with its arguments, and returns false if it is not one.
    pub fn read(&mut self, word: &[u8], args: &mut Args<'_>) -> Outcome<bool> {
        let count = |args: &mut Args<'_>, negative: &'static str| {
            u64::try_from(args.integer()?).map_err(|_| Error::from(negative))
        };
        match &*Keyword::of(word) {
            keyword if References::read(&mut self.references, keyword) => {}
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

    pub fn precision(&self, view: &View<'_>) -> Outcome<Precision> {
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

    pub fn keeps_references(&self) -> bool {
        matches!(self.references, None | Some(References::Kept))
    }

    /// Trims without regard to groups. See [`Stream::trim_with`].
    pub fn run_plainly(
        &self,
        txn: &mut Txn<'_>,
        stream: &mut Stream,
        precision: Precision,
        before: impl FnOnce(&mut Txn<'_>, u64),
    ) -> Outcome<u64> {
        let Some(threshold) = self.threshold else { return Ok(0) };
        Ok(stream.trim_with(txn, threshold, precision, before)?)
    }

    /// Returns how many entries were removed. This may commit in steps, so a command must read or
    /// write nothing afterwards.
    pub fn run(
        &self,
        txn: &mut Txn<'_>,
        (key, stream): (&[u8], &mut Stream),
        precision: Precision,
    ) -> Outcome<u64> {
        txn.replication().drop_draft();
        let trimming =
            |txn: &mut Txn<'_>, kept| propagate_as!(txn, b"XTRIM", key, b"MAXLEN", digits(kept));
        let threshold = match self.threshold {
            _ if self.keeps_references() => {
                return self.run_plainly(txn, stream, precision, trimming);
            }
            Some(Threshold::MaxLen(most)) if stream.summary().len <= most => return Ok(0),
            Some(threshold) => threshold,
            None => return Ok(0),
        };
        // As in Redis, `~` then only bounds the work, and the trim may end within a block.
        let limit = if let Precision::Blocks { limit } = precision { limit } else { u64::MAX };
        let groups = Groups::of(txn, stream, self.references.unwrap_or_default())?;
        let plan =
            stream.plan_trim(txn, threshold, limit, |view, id| groups.judge(view, stream, id))?;
        let removes_entries = plan.oldest > 0 || !plan.scattered.is_empty();
        if removes_entries {
            stream.begin_writing(txn)?;
        }
        if plan.passes_empty_block {
            stream.release_empty_block(txn)?;
        }
        if !removes_entries {
            return Ok(0);
        }
        if let Some(last) =
            plan.oldest.checked_sub(1).map(|rank| stream.id_at(txn, rank)).transpose()?.flatten()
        {
            groups.release_up_to(txn, (key, stream), last)?;
        }
        delete_scattered(txn, (key, stream), &plan.scattered)?;
        // Where the two agree, the client's threshold leaves the blocks as Redis would.
        let first_kept = stream.id_at(txn, plan.oldest)?;
        let threshold = match threshold {
            Threshold::MinId(least) if first_kept.is_none_or(|id| id >= least) => threshold,
            _ => Threshold::MaxLen(stream.summary().len - plan.oldest),
        };
        Ok(plan.scattered.len() as u64
            + stream.trim_with(txn, threshold, Precision::Exact, trimming)?)
    }
}

/// Deletes entries from the middle of a stream. Since they are trimmed, they do not count towards
/// its greatest deleted id.
fn delete_scattered(
    txn: &mut Txn<'_>,
    (key, stream): (&[u8], &mut Stream),
    ids: &[StreamId],
) -> Outcome {
    let old = *stream.summary();
    let head = [b"XDEL", key];
    let mut deletions = CommandBatch::new(txn.db(), &head, &[]);
    for id in ids {
        stream.delete(txn, *id)?;
        deletions.push(txn, &[id::text(*id).as_ref()]);
    }
    deletions.flush(txn);
    if stream.summary().max_deleted_id != old.max_deleted_id {
        stream.set_history(txn, old.last_id, old.max_deleted_id, old.entries_added)?;
        // `XSETID` ignores `0-0`, so in its place replicas get the next id.
        let deleted = id::text(old.max_deleted_id.max(StreamId::new(0, 1)));
        let last = id::text(old.last_id);
        txn.replication().send(&[b"XSETID", key, last.as_ref(), b"MAXDELETEDID", deleted.as_ref()]);
    }
    Ok(())
}

fn xtrim(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let key = args.bytes()?;
    let mut trim = Trim::default();
    while let Some(word) = args.next() {
        if !trim.read(word, &mut args)? {
            return Err(Error::SYNTAX);
        }
    }
    if trim.threshold.is_none() && trim.limit.unwrap_or(0) == 0 {
        return Err("ERR syntax error, XTRIM must be called with a trimming strategy".into());
    }
    let precision = trim.precision(txn)?;
    let mut stream = Stream::open(txn, key)?;
    out.integer(trim.run(txn, (key, &mut stream), precision)?);
    Ok(())
}
