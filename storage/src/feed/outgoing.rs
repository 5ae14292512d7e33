//! What a transaction adds to the stream. It is part of the transaction, so a rollback takes it back.

use thermocline_proto::request::{OwnedRequest, encode};

use super::{History, Role, Turn};
use crate::journal::BUFFER_KEPT_MAX;
use crate::row::Millis;
use crate::txn::Txn;

/// A batch becomes a command once it has this many words or bytes.
const BATCH_WORDS_MAX: usize = 1024;
const BATCH_SIZE_MAX: usize = 256 << 10;

pub(super) enum Step {
    /// One command, for `db`.
    Command {
        db: u32,
    },
    /// A primary's bytes, after which `db` is selected.
    Relay {
        db: u32,
    },
    Turn(Box<Turn>),
}

#[derive(Default)]
pub(crate) struct Outgoing {
    /// Each with where its bytes end.
    pub(super) steps: Vec<(Step, usize)>,
    pub(super) bytes: Vec<u8>,
    /// The running command, which joins the others if it writes. It is kept from its start, since a
    /// bulk removal commits before its command ends.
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

    pub fn turn(&mut self, turn: Turn) {
        self.end_step(Step::Turn(turn.into()));
    }

    fn end_step(&mut self, step: Step) {
        self.steps.push((step, self.bytes.len()));
    }
}

impl Txn<'_> {
    /// Whether what the transaction writes must be told to replicas.
    #[inline]
    pub fn is_propagating(&self) -> bool {
        self.role() == Role::Leading && !self.is_applying()
    }

    /// Whether the server is a replica.
    #[inline]
    pub fn is_following(&self) -> bool {
        self.role() == Role::Following
    }

    /// Whether the data is a primary's to change, even where it has expired.
    #[inline]
    pub fn is_read_only(&self) -> bool {
        self.is_following() && !self.is_applying()
    }

    /// What deadlines are compared with. Nothing has expired for a primary's commands: it ran them
    /// at another time, and says itself what to remove.
    #[inline]
    pub fn expiry_time(&self) -> Millis {
        if self.is_applying() { 0 } else { self.now() }
    }

    /// As of the last commit. Only under the lock.
    pub fn history(&mut self) -> Option<&History> {
        self.state().tap.history.as_ref()
    }

    /// Takes effect at the commit, after the transaction's commands have entered the stream.
    pub fn turn(&mut self, turn: Turn) {
        self.outgoing().turn(turn);
    }

    /// Has replicas run a command in `db`. It comes before the running command's draft.
    pub fn propagate(&mut self, db: u32, words: &[&[u8]]) {
        if self.is_propagating() {
            let outgoing = self.outgoing();
            encode(words.iter().copied(), &mut outgoing.bytes);
            outgoing.end_step(Step::Command { db });
        }
    }

    /// Says how replicas are to repeat the running command, in place of any earlier draft.
    #[inline]
    pub fn draft<'w>(&mut self, words: impl IntoIterator<Item = &'w [u8], IntoIter: Clone>) {
        if self.is_propagating() {
            let draft = &mut self.outgoing().draft;
            draft.clear();
            encode(words.into_iter(), draft);
        }
    }

    /// For a command that propagates its effects instead.
    #[inline]
    pub fn drop_draft(&mut self) {
        self.outgoing().draft.clear();
    }

    /// Propagates the draft, for the selected database.
    pub fn send_draft(&mut self) {
        let (db, outgoing) = (self.db(), self.outgoing());
        if outgoing.draft.is_empty() {
            return;
        }
        if outgoing.bytes.is_empty() {
            std::mem::swap(&mut outgoing.bytes, &mut outgoing.draft);
        }
        outgoing.bytes.append(&mut outgoing.draft);
        outgoing.end_step(Step::Command { db });
    }

    /// Passes on the bytes of a primary's stream that this transaction applies, and that leave `db`
    /// selected. This must come before anything that could commit a step.
    pub fn relay(&mut self, bytes: &[u8], db: u32) {
        let outgoing = self.outgoing();
        outgoing.bytes.extend_from_slice(bytes);
        outgoing.end_step(Step::Relay { db });
    }
}

/// Propagates any number of items, as commands of a bounded size that begin and end alike.
pub struct Batch<'w> {
    db: u32,
    head: &'w [&'w [u8]],
    tail: &'w [&'w [u8]],
    words: OwnedRequest,
    size: usize,
}

impl<'w> Batch<'w> {
    pub fn new(db: u32, head: &'w [&'w [u8]], tail: &'w [&'w [u8]]) -> Self {
        Self { db, head, tail, words: Default::default(), size: 0 }
    }

    /// Propagates the running command's result instead of the command: `head` is how to add to its
    /// key, which is first deleted.
    pub fn replacing(txn: &mut Txn<'_>, head: &'w [&'w [u8]; 2]) -> Self {
        txn.drop_draft();
        txn.propagate(txn.db(), &[b"DEL", head[1]]);
        Self::new(txn.db(), head, &[])
    }

    /// The words of one item stay in one command.
    #[inline]
    pub fn push(&mut self, txn: &mut Txn<'_>, item: &[&[u8]]) {
        if !txn.is_propagating() {
            return;
        }
        for word in item {
            self.words.push(word);
            self.size += word.len();
        }
        if self.size >= BATCH_SIZE_MAX || self.words.as_request().len() >= BATCH_WORDS_MAX {
            self.flush(txn);
        }
    }

    /// Must follow the last item.
    #[inline]
    pub fn flush(&mut self, txn: &mut Txn<'_>) {
        if self.words.as_request().is_empty() {
            return;
        }
        let (head, tail) = (self.head.iter().copied(), self.tail.iter().copied());
        let outgoing = txn.outgoing();
        encode(head.chain(self.words.as_request().iter()).chain(tail), &mut outgoing.bytes);
        outgoing.end_step(Step::Command { db: self.db });
        self.words.clear();
        self.size = 0;
    }
}
