//! Waiting for replicas to acknowledge an offset.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use thermocline_proto::reply::ReplyWriter;
use thermocline_storage::Locked;

use super::Replicas;

#[derive(Clone, Copy)]
pub enum Confirmation {
    Applied,
    /// `locally` tells whether this server has synced the writes itself.
    Synced {
        locally: bool,
    },
}

/// What a client of `WAIT` or `WAITAOF` waits for.
pub struct AckWait {
    pub replicas: Arc<Replicas>,
    pub offset: u64,
    pub wanted: u64,
    pub confirmation: Confirmation,
}

impl AckWait {
    fn count(&self) -> u64 {
        self.replicas.count(|progress| match self.confirmation {
            Confirmation::Applied => progress.applied >= Some(self.offset),
            Confirmation::Synced { .. } => progress.synced >= Some(self.offset),
        }) as u64
    }

    pub fn is_met(&self) -> bool {
        self.count() >= self.wanted
    }

    pub fn write_reply(&self, out: &mut impl ReplyWriter) {
        if let Confirmation::Synced { locally } = self.confirmation {
            out.array(2);
            out.integer(u8::from(locally));
        }
        out.integer(self.count());
    }
}

impl Replicas {
    /// Has every replica report once it is past `offset`, rather than at its next heartbeat.
    pub fn ask_for_acks(&self, locked: &mut Locked<'_>, offset: u64) {
        let Some(end) = locked.history().map(|history| history.offset) else { return };
        if self.asked_at.load(Relaxed) < offset && !self.all.lock().is_empty() {
            self.asked_at.store(end, Relaxed);
            locked.send_to_replicas(&[b"REPLCONF", b"GETACK", b"*"]);
        }
    }
}
