//! Deleting entries with regard to the groups that refer to them.
//!
//! Replicas are sent `XACK` and `XDEL`, since Valkey and Redis before 8.2 lack these commands.

use thermocline_storage::types::stream::{Group, Stream, StreamId, Verdict};
use thermocline_storage::{Result, Stop};

use super::id;
use super::propagation::propagate_acknowledgement;
use crate::commands::prelude::*;

const COST: &str = "O(log n) for each id, and with DELREF or ACKED for each group too";

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::write("xdelex", -5, xdelex).emits_only_by_handler().fast()
        .doc("key [KEEPREF | DELREF | ACKED] IDS numids id [id ...]", "Deletes entries, perhaps also from groups, or only if all have acknowledged them.", COST),
    Command::write("xackdel", -6, xackdel).emits_only_by_handler().fast().counts_lookups()
        .doc("key group [KEEPREF | DELREF | ACKED] IDS numids id [id ...]", "Acknowledges entries, and deletes them as XDELEX does.", COST),
];

// The codes that a reply gives for each id.
const NOT_FOUND: i64 = -1;
const DELETED: i64 = 1;
const STILL_NEEDED: i64 = 2;

/// How groups bear on the removal of an entry.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum References {
    /// The entry is removed, but stays pending in groups.
    #[default]
    Kept,
    /// The entry is removed, also from the pending entries of groups.
    Deleted,
    /// The entry is removed only once every group has read and acknowledged it.
    Awaited,
}

impl References {
    /// Reads the option `keyword` into `choice`, and tells whether it is one and the first.
    pub fn read(choice: &mut Option<Self>, keyword: &[u8]) -> bool {
        *choice = Some(match keyword {
            _ if choice.is_some() => return false,
            b"KEEPREF" => Self::Kept,
            b"DELREF" => Self::Deleted,
            b"ACKED" => Self::Awaited,
            _ => return false,
        });
        true
    }
}

/// A stream's groups with their names, by what a removal does about them.
#[derive(Default)]
pub struct Groups {
    awaited: Vec<(Vec<u8>, Group)>,
    released: Vec<(Vec<u8>, Group)>,
}

impl Groups {
    pub fn of(view: &mut View<'_>, stream: &Stream, references: References) -> Outcome<Self> {
        let mut groups = Self::default();
        let list = match references {
            References::Awaited if stream.exists() => &mut groups.awaited,
            References::Deleted if stream.exists() => &mut groups.released,
            _ => return Ok(groups),
        };
        stream.each_group(view, |_, name, group| {
            list.push((name.to_vec(), group));
            Ok::<_, Stop>(())
        })?;
        Ok(groups)
    }

    pub fn judge(&self, view: &mut View<'_>, stream: &Stream, id: StreamId) -> Result<Verdict> {
        if self.awaited.iter().any(|(_, group)| group.progress.last_id < id) {
            return Ok(Verdict::KeepRest);
        }
        for (_, group) in &self.awaited {
            if stream.pending(view, group, id)?.is_some() {
                return Ok(Verdict::Keep);
            }
        }
        Ok(Verdict::Remove)
    }

    /// Acknowledges the stream's entries up to `last`, which are about to be trimmed. As in Redis,
    /// those that were deleted earlier stay pending.
    pub fn release_up_to(
        &self,
        txn: &mut Txn<'_>,
        (key, stream): (&[u8], &mut Stream),
        last: StreamId,
    ) -> Outcome {
        for (name, group) in &self.released {
            let mut walk = group.pending(None, stream.summary().first_id..=last, 1);
            while let Some(pending) = walk.next(txn, stream)? {
                if stream.get(txn, pending.id)?.is_some() {
                    acknowledge(txn, (key, stream), (name, group), pending.id)?;
                }
            }
        }
        Ok(())
    }
}

/// Returns whether the entry was pending.
fn acknowledge(
    txn: &mut Txn<'_>,
    (key, stream): (&[u8], &mut Stream),
    (name, group): (&[u8], &Group),
    id: StreamId,
) -> Outcome<bool> {
    let was_pending = stream.acknowledge(txn, group, id)?;
    if was_pending {
        propagate_acknowledgement(txn, key, name, id);
    }
    Ok(was_pending)
}

fn references_and_ids(mut args: Args<'_>) -> Outcome<(References, Args<'_>)> {
    let mut references = None;
    let mut ids = None;
    while let Some(keyword) = args.keyword() {
        if *keyword == *b"IDS" && !args.is_empty() {
            let count = args.at_least(1, "ERR Number of IDs must be a positive integer")?;
            let mismatch = "ERR The `numids` parameter must match the number of arguments";
            ids = Some(args.split(count as usize).ok_or(mismatch)?);
        } else if !References::read(&mut references, &keyword) {
            return Err(Error::SYNTAX);
        }
    }
    Ok((references.unwrap_or_default(), ids.ok_or("ERR IDS option is required")?))
}

/// Deletes entries. With a `group_name`, it deletes only those that it acknowledges in that group.
fn delete(
    txn: &mut Txn<'_>,
    key: &[u8],
    group_name: Option<&[u8]>,
    args: Args<'_>,
    out: &mut Output,
) -> Outcome {
    let mut stream = Stream::open(txn, key)?;
    let (references, ids) = references_and_ids(args)?;
    let group = group_name.map(|name| stream.group(txn, name)).transpose()?;
    out.array(ids.len() as u64);
    if !stream.exists() || matches!(group, Some(None)) {
        ids.for_each(|_| out.integer(NOT_FOUND));
        return Ok(());
    }
    let own = group_name.zip(group.flatten());
    let groups = Groups::of(txn, &stream, references)?;
    txn.replication().drop_draft();
    txn.spend(ids.len() as u64)?;
    let mut fates = Vec::new();
    for id in ids {
        let id = id::parse(id)?;
        let code = match &own {
            Some((name, group)) if !acknowledge(txn, (key, &mut stream), (name, group), id)? => {
                NOT_FOUND
            }
            _ if groups.judge(txn, &stream, id)? != Verdict::Remove => STILL_NEEDED,
            _ => DELETED,
        };
        for (name, group) in groups.released.iter().filter(|_| code == DELETED) {
            acknowledge(txn, (key, &mut stream), (name, group), id)?;
        }
        fates.push((id, code));
    }
    // Acknowledging is no event, and watchers do not see it. Deleting is, so the key is opened anew.
    txn.events().set("xdel");
    let mut stream = Stream::of(txn.open_target(key)?)?;
    for (id, code) in fates {
        let is_deleted = code == DELETED && stream.delete(txn, id)?;
        if is_deleted {
            txn.replication().send(&[b"XDEL", key, id::text(id).as_ref()]);
        }
        let is_missing = code == DELETED && !is_deleted && own.is_none();
        out.integer(if is_missing { NOT_FOUND } else { code });
    }
    Ok(())
}

fn xdelex(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    delete(txn, args.bytes()?, None, args, out)
}

fn xackdel(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    delete(txn, args.bytes()?, Some(args.bytes()?), args, out)
}
