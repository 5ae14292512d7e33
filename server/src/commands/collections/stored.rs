//! Storing a set or a sorted set that is computed from other keys, while their writers go on.

use thermocline_proto::number::format_f64;
use thermocline_storage::types::{Set, SortedSet};
use thermocline_storage::{CommandBatch, Direction, Entry, Kind};

use crate::commands::prelude::*;

/// About what a member takes in a command, beside its name.
const MEMBER_OVERHEAD: u64 = 24;

/// Has `compute` store its result in `target`, and replies with the number that it returns. The
/// sources must be open already.
pub fn store_result(
    txn: &mut Txn<'_>,
    target: &[u8],
    out: &mut Output,
    compute: impl FnOnce(&mut Txn<'_>, &mut Entry) -> Outcome<u64>,
) -> Outcome {
    let mut entry = txn.open_target(target)?;
    txn.lend_sources(&entry);
    out.integer(compute(txn, &mut entry)?);
    if txn.is_propagating() && !txn.take_back_sources() {
        // Replicas' sources will have changed before they could compute the result.
        let room = txn.options().backlog_size;
        send_result(txn, target, entry, room)?;
    }
    Ok(())
}

/// Like [`store_result`], for a command that replicas may lack. They are always sent its result.
pub fn store_and_send_result(
    txn: &mut Txn<'_>,
    target: &[u8],
    out: &mut Output,
    compute: impl FnOnce(&mut Txn<'_>, &mut Entry) -> Outcome<u64>,
) -> Outcome {
    let mut entry = txn.open_target(target)?;
    out.integer(compute(txn, &mut entry)?);
    if txn.is_propagating() { send_result(txn, target, entry, u64::MAX) } else { Ok(()) }
}

/// Sends replicas the result. If that takes more than `room` bytes, the command starts again.
fn send_result(txn: &mut Txn<'_>, target: &[u8], result: Entry, mut room: u64) -> Outcome {
    let is_scored = result.kind() == Some(Kind::SortedSet);
    let head = [if is_scored { &b"ZADD"[..] } else { b"SADD" }, target];
    let mut commands = CommandBatch::replacing(txn, &head);
    let mut send = |txn: &mut Txn<'_>, words: &[&[u8]]| {
        let size = MEMBER_OVERHEAD + words.iter().map(|word| word.len() as u64).sum::<u64>();
        // A result that overflows the backlog could cost every replica a full copy.
        room = room.checked_sub(size).ok_or_else(|| txn.start_again_with_sources())?;
        commands.push(txn, words);
        Outcome::Ok(())
    };
    if is_scored {
        let set = SortedSet::of(result)?;
        let mut members = set.members(0..set.len(), Direction::Forward);
        while let Some((member, score)) = members.next(txn)? {
            send(txn, &[&format_f64(score), member])?;
        }
    } else {
        let set = Set::of(result)?;
        let mut members = set.members(0..set.len());
        while let Some(member) = members.next(txn)? {
            send(txn, &[member])?;
        }
    }
    commands.flush(txn);
    Ok(())
}
