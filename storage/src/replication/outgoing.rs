//! What a transaction adds to the stream. It is part of the transaction, so a rollback takes it back.

use thermocline_proto::request::encode;

use super::RoleChange;
use crate::journal::BUFFER_KEPT_MAX;

pub(super) enum Step {
    /// One command, for `db`.
    Command {
        db: u32,
    },
    /// Bytes that are passed on unchanged from this server's primary. They leave `db` selected.
    Relay {
        db: u32,
    },
    RoleChange(Box<RoleChange>),
}

#[derive(Default)]
pub(crate) struct Outgoing {
    /// The steps in order, each with the offset in `bytes` at which its bytes end.
    pub(super) steps: Vec<(Step, usize)>,
    pub(super) bytes: Vec<u8>,
    /// The running command, encoded, which becomes a step if it writes. It is encoded before it
    /// runs, since a bulk removal commits before its command ends.
    draft: Vec<u8>,
}

impl Outgoing {
    #[inline]
    pub fn len(&self) -> usize {
        self.steps.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.steps.is_empty()
    }

    pub fn truncate(&mut self, len: usize) {
        self.steps.truncate(len);
        self.bytes.truncate(self.steps.last().map_or(0, |(_, end)| *end));
        self.bytes.shrink_to(BUFFER_KEPT_MAX);
        self.steps.shrink_to(1 << 12);
        self.draft.clear();
        self.draft.shrink_to(BUFFER_KEPT_MAX);
    }

    pub fn change_role(&mut self, change: RoleChange) {
        self.end_step(Step::RoleChange(change.into()));
    }

    pub fn push_command<'w>(&mut self, db: u32, words: impl Iterator<Item = &'w [u8]> + Clone) {
        encode(words, &mut self.bytes);
        self.end_step(Step::Command { db });
    }

    pub fn relay(&mut self, bytes: &[u8], db: u32) {
        self.bytes.extend_from_slice(bytes);
        self.end_step(Step::Relay { db });
    }

    #[inline]
    pub fn set_draft<'w>(&mut self, words: impl Iterator<Item = &'w [u8]> + Clone) {
        self.draft.clear();
        encode(words, &mut self.draft);
    }

    #[inline]
    pub fn drop_draft(&mut self) {
        self.draft.clear();
    }

    pub fn send_draft(&mut self, db: u32) {
        if self.draft.is_empty() {
            return;
        }
        if self.bytes.is_empty() {
            std::mem::swap(&mut self.bytes, &mut self.draft);
        }
        self.bytes.append(&mut self.draft);
        self.end_step(Step::Command { db });
    }

    fn end_step(&mut self, step: Step) {
        self.steps.push((step, self.bytes.len()));
    }
}
