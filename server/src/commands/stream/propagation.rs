//! Replicating a group's reads and claims. They depend on the clock, so replicas are sent their
//! results rather than the commands.

use thermocline_proto::rdb::Version;
use thermocline_proto::request::Request;
use thermocline_storage::types::stream::{Progress, Stream, StreamId};
use thermocline_storage::{CommandBatch, Millis};

use super::id;
use crate::commands::prelude::*;

/// A consumer, by the names of its key, its group and itself.
#[derive(Clone, Copy)]
pub struct Names<'a> {
    pub key: &'a [u8],
    pub group: &'a [u8],
    pub consumer: &'a [u8],
}

impl Names<'_> {
    pub fn propagate_creation(self, txn: &mut Txn<'_>) {
        txn.replication().send(&[
            b"XGROUP",
            b"CREATECONSUMER",
            self.key,
            self.group,
            self.consumer,
        ]);
    }

    /// Sends replicas the group's position. Redis refuses a group that has read more entries than
    /// were ever added, which `XSETID` can cause. In that case the stream's count of added entries
    /// is raised before the command, and restored after it.
    pub fn propagate_progress(self, txn: &mut Txn<'_>, stream: &Stream, progress: Progress) {
        if !txn.is_propagating() {
            return;
        }
        let Self { key, group, .. } = self;
        let summary = stream.summary();
        let set_added = |txn: &mut Txn<'_>, count| {
            let last_id = id::text(summary.last_id);
            let count = digits(count);
            txn.replication().send(&[b"XSETID", key, last_id.as_ref(), b"ENTRIESADDED", &count]);
        };
        let excess = progress.entries_read.filter(|read| *read > summary.entries_added);
        if let Some(read) = excess {
            set_added(txn, read);
        }
        draft_progress(txn, [b"SETID", key, group], progress, None);
        txn.replication().send_draft();
        if excess.is_some() {
            set_added(txn, summary.entries_added);
        }
    }

    /// Tells replicas that the consumer now has `ids`, all with the same time and count of deliveries.
    pub fn propagate_claims(
        self,
        txn: &mut Txn<'_>,
        (time, count): (Millis, u64),
        ids: &[StreamId],
    ) {
        if txn.is_propagating() {
            let (time, count) = (digits(time), digits(count));
            let head = [b"XCLAIM", self.key, self.group, self.consumer, b"0"];
            let tail = [&b"TIME"[..], &time, b"RETRYCOUNT", &count, b"FORCE", b"JUSTID"];
            let mut claims = CommandBatch::new(txn.db(), &head, &tail);
            for id in ids {
                claims.push(txn, &[id::text(*id).as_ref()]);
            }
            claims.flush(txn);
        }
    }
}

pub fn propagate_acknowledgement(txn: &mut Txn<'_>, key: &[u8], group: &[u8], id: StreamId) {
    txn.replication().send(&[b"XACK", key, group, id::text(id).as_ref()]);
}

/// Drafts a subcommand of `XGROUP` with its resolved position, since Valkey reads the original
/// arguments differently.
pub fn draft_progress(
    txn: &mut Txn<'_>,
    words: [&[u8]; 3],
    progress: Progress,
    option: Option<&[u8]>,
) {
    let [subcommand, key, group] = words;
    let read = progress.entries_read.map(digits);
    let id = id::text(progress.last_id);
    let read = read.as_deref().unwrap_or(b"-1");
    propagate_as!(txn, b"XGROUP", subcommand, key, group, id.as_ref(), b"ENTRIESREAD", read; option.iter());
}

/// The RDB version that a replica must support to run `request`: Redis 7's if the request has any
/// of `options`, and otherwise the oldest.
pub fn redis_7_if_any(request: Request<'_>, options: &[&str]) -> Version {
    let is_new = |word: &[u8]| options.iter().any(|it| word.eq_ignore_ascii_case(it.as_bytes()));
    if request.iter().any(is_new) { Version::Redis7 } else { Version::OLDEST }
}
