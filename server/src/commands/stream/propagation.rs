//! What replicas are told of reads and claims in a group, which depend on the clock: their effects.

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

    /// Redis lets no group claim more reads than a stream has had entries. `XSETID` can leave it with
    /// more, and then the stream's count is raised for the moment.
    pub fn propagate_progress(self, txn: &mut Txn<'_>, stream: &Stream, progress: Progress) {
        if !txn.is_propagating() {
            return;
        }
        let (Self { key, group, .. }, summary) = (self, stream.summary());
        let set_added = |txn: &mut Txn<'_>, count| {
            let (last_id, count) = (id::text(summary.last_id), digits(count));
            txn.replication().send(&[b"XSETID", key, last_id.as_ref(), b"ENTRIESADDED", &count]);
        };
        let excess = progress.entries_read.filter(|read| *read > summary.entries_added);
        excess.inspect(|read| set_added(txn, *read));
        draft_progress(txn, [b"SETID", key, group], progress, None);
        txn.replication().send_draft();
        excess.inspect(|_| set_added(txn, summary.entries_added));
    }

    /// The consumer now has `ids`, all with one time and count of deliveries.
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
            ids.iter().for_each(|id| claims.push(txn, &[id::text(*id).as_ref()]));
            claims.flush(txn);
        }
    }

    pub fn propagate_release(self, txn: &mut Txn<'_>, id: StreamId) {
        txn.replication().send(&[b"XACK", self.key, self.group, id::text(id).as_ref()]);
    }
}

/// Drafts a subcommand of `XGROUP` with what came of its arguments, which Valkey reads differently.
pub fn draft_progress(
    txn: &mut Txn<'_>,
    words: [&[u8]; 3],
    progress: Progress,
    option: Option<&[u8]>,
) {
    let ([subcommand, key, group], read) = (words, progress.entries_read.map(digits));
    let (id, read) = (id::text(progress.last_id), read.as_deref().unwrap_or(b"-1"));
    propagate_as!(txn, b"XGROUP", subcommand, key, group, id.as_ref(), b"ENTRIESREAD", read; option.iter());
}
