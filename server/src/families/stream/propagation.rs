//! What replicas are told of reads and claims in a group, which depend on the clock: their effects.

use thermocline_storage::types::stream::{Progress, StreamId};
use thermocline_storage::{Batch, Millis};

use super::id;
use crate::families::prelude::*;

/// A consumer, by the names of its key, its group and itself.
#[derive(Clone, Copy)]
pub struct Names<'a> {
    pub key: &'a [u8],
    pub group: &'a [u8],
    pub consumer: &'a [u8],
}

impl Names<'_> {
    pub fn propagate_creation(self, txn: &mut Txn<'_>) {
        txn.propagate(
            txn.db(),
            &[b"XGROUP", b"CREATECONSUMER", self.key, self.group, self.consumer],
        );
    }

    pub fn propagate_progress(self, txn: &mut Txn<'_>, progress: Progress) {
        if txn.is_propagating() {
            let (id, read) = (id::text(progress.last_id), progress.entries_read.map(digits));
            let (Self { key, group, .. }, read) = (self, read.as_deref().unwrap_or(b"-1"));
            txn.propagate(
                txn.db(),
                &[b"XGROUP", b"SETID", key, group, id.as_ref(), b"ENTRIESREAD", read],
            );
        }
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
            let mut claims = Batch::new(txn.db(), &head, &tail);
            ids.iter().for_each(|id| claims.push(txn, &[id::text(*id).as_ref()]));
            claims.flush(txn);
        }
    }

    pub fn propagate_release(self, txn: &mut Txn<'_>, id: StreamId) {
        txn.propagate(txn.db(), &[b"XACK", self.key, self.group, id::text(id).as_ref()]);
    }
}
