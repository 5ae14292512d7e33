//! What a transaction adds to the stream. It is part of the transaction, so a rollback takes it back.

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek};
use std::path::Path;

use thermocline_proto::request::{self, encode};
use thermocline_proto::schema::SpilledStream;

use super::RoleChange;
use super::spilled::{CHUNK_LEN, chunk_row, read_chunk};
use crate::base::error::Failure;
use crate::base::row::Id;
use crate::cold::ColdTier;
use crate::journal::BUFFER_KEPT_MAX;

/// How far an [`Outgoing`] has come.
#[derive(Clone, Copy, Default)]
pub(crate) struct OutgoingMark {
    len: u64,
    commands: u32,
    db: u32,
    role_changes: usize,
}

#[derive(Default)]
pub(crate) struct Outgoing {
    /// The first bytes, if they are in the cold tier. They are whole chunks.
    pub(super) spilled: Option<SpilledStream>,
    /// The commands, with a `SELECT` wherever the database changes; or else the bytes that are passed
    /// on unchanged from this server's primary.
    pub(super) bytes: Vec<u8>,
    /// How many commands there are, not counting those that are passed on.
    pub(super) commands: u32,
    /// The database of the first command, and the one that all the bytes leave selected.
    pub(super) first_db: u32,
    pub(super) db: u32,
    pub(super) role_changes: Vec<RoleChange>,
    /// The running command, encoded, which joins the others if it writes. It is encoded before it
    /// runs, since a bulk removal commits before its command ends.
    draft: Vec<u8>,
    /// Takes the place of a `draft` that is too large for memory.
    long_draft: Option<File>,
}

pub(super) fn encode_select(db: u32, bytes: &mut Vec<u8>) {
    encode([b"SELECT", db.to_string().as_bytes()].into_iter(), bytes);
}

impl Outgoing {
    #[inline]
    fn spilled_len(&self) -> u64 {
        self.spilled.map_or(0, |spilled| spilled.len)
    }

    #[inline]
    pub(super) fn size(&self) -> u64 {
        self.spilled_len() + self.bytes.len() as u64
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.size() == 0 && self.role_changes.is_empty()
    }

    #[inline]
    pub fn mark(&self) -> OutgoingMark {
        let Self { commands, db, .. } = *self;
        OutgoingMark { len: self.size(), commands, db, role_changes: self.role_changes.len() }
    }

    /// Rolls back to `mark`, which must not lie in what has spilled.
    pub fn truncate(&mut self, mark: OutgoingMark) {
        self.bytes.truncate((mark.len - self.spilled_len()) as usize);
        self.commands = mark.commands;
        self.db = mark.db;
        self.role_changes.truncate(mark.role_changes);
        self.drop_draft();
        self.draft.shrink_to(BUFFER_KEPT_MAX);
    }

    /// Empties it for the next transaction.
    pub fn clear(&mut self) {
        self.spilled = None;
        self.truncate(OutgoingMark::default());
        self.bytes.shrink_to(BUFFER_KEPT_MAX);
    }

    pub fn change_role(&mut self, change: RoleChange) {
        self.role_changes.push(change);
    }

    fn begin_command(&mut self, db: u32) {
        if self.commands == 0 {
            self.first_db = db;
        } else if db != self.db {
            encode_select(db, &mut self.bytes);
        }
        self.commands = self.commands.saturating_add(1);
        self.db = db;
    }

    pub fn push_command<'w>(&mut self, db: u32, words: impl Iterator<Item = &'w [u8]> + Clone) {
        self.begin_command(db);
        encode(words, &mut self.bytes);
    }

    pub fn relay(&mut self, bytes: &[u8], db: u32) {
        self.bytes.extend_from_slice(bytes);
        self.db = db;
    }

    #[inline]
    pub fn set_draft<'w>(&mut self, words: impl Iterator<Item = &'w [u8]> + Clone) {
        self.drop_draft();
        encode(words, &mut self.draft);
    }

    /// Like [`Outgoing::set_draft`], in an unnamed file in `directory`. Such a draft is sent by
    /// [`Outgoing::begin_long_draft`].
    #[cold]
    pub fn set_long_draft<'w>(
        &mut self,
        words: impl Iterator<Item = &'w [u8]> + Clone,
        directory: &Path,
    ) -> io::Result<()> {
        self.drop_draft();
        let mut writer = BufWriter::new(tempfile::tempfile_in(directory)?);
        request::write(words, &mut writer)?;
        let mut file = writer.into_inner()?;
        file.rewind()?;
        self.long_draft = Some(file);
        Ok(())
    }

    /// Begins to send a long draft, if there is one. [`Outgoing::send_piece`] must read all of it.
    pub fn begin_long_draft(&mut self, db: u32) -> Option<File> {
        self.long_draft.take().inspect(|_| self.begin_command(db))
    }

    /// Sends the next bytes of a long draft, and tells whether there were any.
    pub fn send_piece(&mut self, draft: &File) -> io::Result<bool> {
        Ok(draft.take(CHUNK_LEN as u64).read_to_end(&mut self.bytes)? > 0)
    }

    #[inline]
    pub fn drop_draft(&mut self) {
        self.draft.clear();
        self.long_draft = None;
    }

    pub fn send_draft(&mut self, db: u32) {
        if self.draft.is_empty() {
            return;
        }
        self.begin_command(db);
        if self.bytes.is_empty() {
            std::mem::swap(&mut self.bytes, &mut self.draft);
        }
        self.bytes.append(&mut self.draft);
    }

    /// The collection to which bytes have spilled, if any.
    pub fn spill_id(&self) -> Option<Id> {
        self.spilled.map(|spilled| spilled.id)
    }

    /// Whether the bytes in memory exceed `budget`, and fill a chunk.
    #[inline]
    pub fn should_spill(&self, budget: usize) -> bool {
        self.bytes.len() > budget.max(CHUNK_LEN)
    }

    /// Moves all whole chunks to the cold tier, or none. `new_id` makes their collection, the first time.
    pub fn spill(
        &mut self,
        cold: &ColdTier,
        new_id: impl FnOnce() -> Result<Id, Failure>,
    ) -> Result<(), Failure> {
        let spilled = match &mut self.spilled {
            Some(spilled) => spilled,
            none => none.insert(SpilledStream { id: new_id()?, len: 0 }),
        };
        let (chunks, rest) = self.bytes.as_chunks::<CHUNK_LEN>();
        let mut len = spilled.len;
        for chunk in chunks {
            let mut batch = cold.batch(CHUNK_LEN);
            batch.put(&chunk_row(spilled.id, len), chunk);
            batch.commit()?;
            len += CHUNK_LEN as u64;
        }
        spilled.len = len;
        self.bytes = rest.to_vec();
        Ok(())
    }

    /// Makes [`Outgoing::truncate`] possible for a `mark` that lies in what has spilled.
    pub fn read_back(&mut self, cold: &ColdTier, mark: OutgoingMark) -> Result<(), Failure> {
        if let Some(spilled) = self.spilled.as_mut().filter(|spilled| spilled.len > mark.len) {
            spilled.len = mark.len - mark.len % CHUNK_LEN as u64;
            self.bytes = read_chunk(cold, spilled.id, spilled.len)?.to_vec();
        }
        Ok(())
    }
}
