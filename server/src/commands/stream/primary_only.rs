//! Redis 8's commands and options for streams, which only a primary may send.

use thermocline_storage::Stop;
use thermocline_storage::types::stream::{
    ConsumerNumber, Group, Pending, Stream, StreamId, Threshold,
};

use super::{id, open_group};
use crate::commands::prelude::*;
use crate::commands::primary_only::counted;

pub const COMMANDS: &[Command] = &[
    Command::write("xdelex", -5, xdelex).emits("xdel"),
    Command::write("xackdel", -6, xackdel).emits("xdel"),
    Command::write("xnack", -7, xnack).emits_only_by_handler(),
    // These commands record the state of idempotent producers. They do nothing here, since no
    // client of this server can be such a producer.
    Command::write("xcfgset", -2, |_, _, _| Ok(())).emits_only_by_handler(),
    Command::write("xidmprecord", 5, |_, _, _| Ok(())).emits_only_by_handler(),
];

/// How groups bear on the removal of an entry.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum References {
    /// The entry is removed, but stays pending in groups.
    #[default]
    Kept,
    /// The entry is removed, also from the pending entries of groups.
    Deleted,
    /// The entry is removed only once every group has read and acknowledged it.
    Awaited,
}

impl References {
    pub fn of(keyword: &[u8]) -> Option<Self> {
        match keyword {
            b"KEEPREF" => Some(Self::Kept),
            b"DELREF" => Some(Self::Deleted),
            b"ACKED" => Some(Self::Awaited),
            _ => None,
        }
    }

    fn groups(self, view: &mut View<'_>, stream: &Stream) -> Outcome<Vec<Group>> {
        let mut groups = Vec::new();
        if self != Self::Kept && stream.exists() {
            stream.each_group(view, |_, _, group| {
                groups.push(group);
                Ok::<_, Stop>(())
            })?;
        }
        Ok(groups)
    }

    /// Returns whether the entry `id` may be removed. `Deleted` first acknowledges it in every
    /// group; otherwise every group must already have read and acknowledged it.
    fn release(
        self,
        txn: &mut Txn<'_>,
        (stream, groups): (&mut Stream, &[Group]),
        id: StreamId,
    ) -> Outcome<bool> {
        for group in groups {
            if self == Self::Deleted {
                stream.acknowledge(txn, group, id)?;
            } else if group.progress.last_id < id || stream.pending(txn, group, id)?.is_some() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Applies a trim to `threshold` to the groups' references, and tells whether the caller still has
    /// to trim the entries.
    pub fn prepare_trim(
        self,
        txn: &mut Txn<'_>,
        stream: &mut Stream,
        threshold: Threshold,
    ) -> Outcome<bool> {
        let groups = self.groups(txn, stream)?;
        let old = *stream.summary();
        let mut rank = 0;
        if groups.is_empty() {
            return Ok(true);
        }
        let read_by_all = groups.iter().map(|group| group.progress.last_id).min();
        while let Some(id) = stream.id_at(txn, rank)? {
            let passed = if self == Self::Awaited { 0 } else { rank };
            let is_reached = match threshold {
                Threshold::MaxLen(most) => stream.summary().len - passed <= most,
                Threshold::MinId(least) => id >= least,
            };
            if is_reached || (self == Self::Awaited && Some(id) > read_by_all) {
                break;
            }
            if self.release(txn, (stream, &groups), id)? && self == Self::Awaited {
                stream.delete(txn, id)?;
            } else {
                rank += 1;
            }
        }
        // Trimmed entries do not count as deleted.
        stream.set_history(txn, old.last_id, old.max_deleted_id, old.entries_added)?;
        Ok(self == Self::Deleted)
    }
}

fn references_and_ids(mut args: Args<'_>) -> Outcome<(References, Args<'_>)> {
    let mut references = References::Kept;
    let mut ids = None;
    while let Some(keyword) = args.keyword() {
        match &*keyword {
            b"IDS" => ids = Some(counted(&mut args, 1)?),
            other => references = References::of(other).ok_or(Error::SYNTAX)?,
        }
    }
    Ok((references, ids.ok_or(Error::SYNTAX)?))
}

/// Deletes entries. With `acknowledging`, it deletes only those that are pending in that group.
fn delete(
    txn: &mut Txn<'_>,
    (mut stream, acknowledging): (Stream, Option<Group>),
    args: Args<'_>,
) -> Outcome {
    let (references, ids) = references_and_ids(args)?;
    let groups = references.groups(txn, &stream)?;
    for id in ids {
        let id = id::parse(id)?;
        txn.spend(1)?;
        if acknowledging.as_ref().map_or(Ok(true), |group| stream.acknowledge(txn, group, id))?
            && references.release(txn, (&mut stream, &groups), id)?
        {
            stream.delete(txn, id)?;
        }
    }
    Ok(())
}

fn xdelex(txn: &mut Txn<'_>, mut args: Args<'_>, _: &mut Output) -> Outcome {
    let stream = Stream::open(txn, args.bytes()?)?;
    delete(txn, (stream, None), args)
}

fn xackdel(txn: &mut Txn<'_>, mut args: Args<'_>, _: &mut Output) -> Outcome {
    let (stream, group) = open_group(txn, args.bytes()?, args.bytes()?, "")?;
    delete(txn, (stream, Some(group)), args)
}

/// Takes pending entries from their consumers, so that any other may claim them at once.
fn xnack(txn: &mut Txn<'_>, mut args: Args<'_>, _: &mut Output) -> Outcome {
    let (mut stream, group) = open_group(txn, args.bytes()?, args.bytes()?, "")?;
    let recount: fn(u64) -> u64 = match args.keyword().as_deref() {
        Some(b"SILENT") => |count| count.saturating_sub(1),
        Some(b"FAIL") => |count| count,
        Some(b"FATAL") => |_| i64::MAX as u64,
        _ => return Err(Error::SYNTAX),
    };
    let mut ids = None;
    let mut given = None;
    let mut is_forced = false;
    while let Some(keyword) = args.keyword() {
        match &*keyword {
            b"IDS" => ids = Some(counted(&mut args, 1)?),
            b"RETRYCOUNT" => given = Some(args.within(0, i64::MAX)? as u64),
            b"FORCE" => is_forced = true,
            _ => return Err(Error::SYNTAX),
        }
    }
    for id in ids.ok_or(Error::SYNTAX)? {
        let id = id::parse(id)?;
        let count = match stream.pending(txn, &group, id)? {
            Some(pending) => pending.deliveries,
            None if is_forced && stream.get(txn, id)?.is_some() => 0,
            None => continue,
        };
        let owner = ConsumerNumber::NOBODY;
        let deliveries = given.unwrap_or(recount(count));
        stream.set_pending(txn, &group, Pending { id, owner, delivered_at: 0, deliveries })?;
    }
    Ok(())
}
