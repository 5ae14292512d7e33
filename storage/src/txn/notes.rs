//! How a transaction adds to its list of [`Changes`].

use super::{Access, Txn};
use crate::changes::{Cause, Changes, Write};
use crate::entry::Entry;
use crate::error::Result;
use crate::options::Ranking;

/// What the current command wants listed.
#[derive(Default)]
pub(super) struct Notes {
    act: &'static str,
    are_wanted: bool,
    has_misses: bool,
    /// The place of the command's latest write.
    latest: Option<usize>,
    /// Whether the command has written a key, other than to remove what had expired.
    has_written: bool,
}

impl Txn<'_> {
    /// Starts a command whose writes are all to be listed, as `act`.
    pub fn begin_notes(&mut self, act: &'static str) {
        self.notes = Notes { act, are_wanted: true, ..Notes::default() };
    }

    /// Whether a key was written since the last call, other than to remove what had expired.
    #[inline]
    pub fn take_has_written(&mut self) -> bool {
        std::mem::take(&mut self.notes.has_written)
    }

    /// Lists the keys that are first written from here on as written by `act`.
    #[inline]
    pub fn act_as(&mut self, act: &'static str) {
        self.notes.act = act;
    }

    /// Lists a further act on the key that the command last began to write, if there is one.
    #[inline]
    pub fn also(&mut self, act: &'static str) {
        if let Some(place) = self.notes.latest.filter(|_| self.notes.are_wanted) {
            self.changes_mut().push_sequel(place, act);
        }
    }

    /// Says whether the keys that are opened from here on are hits or misses.
    #[inline]
    pub fn note_misses(&mut self, has_misses: bool) {
        self.notes.has_misses = has_misses;
    }

    /// Opens a key that is only to be written, so that its absence is no miss.
    pub fn open_target(&mut self, db: u32, name: &[u8]) -> Result<Entry> {
        let has_misses = std::mem::take(&mut self.notes.has_misses);
        let entry = self.open_in(db, name);
        self.notes.has_misses = has_misses;
        entry
    }

    /// Lists a key of the selected database as one that the client may cache.
    pub fn note_read(&mut self, key: &[u8]) {
        let (db, changes) = (self.db(), self.changes_mut());
        if !changes.push_read(Cause::Read, db, key) {
            changes.push_other_reads();
        }
    }

    #[inline]
    pub(crate) fn note_lookup(&mut self, db: u32, entry: &Entry) {
        if !self.notes.has_misses {
            return;
        }
        self.session.lookups.hits += u64::from(entry.exists());
        self.session.lookups.misses += u64::from(!entry.exists());
        if !entry.exists() && self.notes.are_wanted && self.options().notes_misses {
            self.changes_mut().push_read(Cause::Missed, db, entry.name());
        }
    }

    /// Lists the first write through `entry`, and returns its place. A quiet one is only a note.
    #[inline]
    pub(crate) fn record_write(&mut self, db: u32, entry: &Entry, is_quiet: bool) -> Option<usize> {
        self.notes.has_written = true;
        if is_quiet && !self.notes.are_wanted {
            return None;
        }
        let write = Write { act: self.notes.act, before: entry.kind(), after: entry.kind() };
        let cause = if is_quiet { Cause::Noted(write) } else { Cause::Written(write) };
        self.notes.latest = Some(self.changes_mut().push(cause, db, entry.name()));
        self.notes.latest
    }

    /// Tells the evictor that a key was opened, or is about to be written.
    #[inline]
    pub(crate) fn note_use(&mut self, entry: &Entry, is_write: bool) {
        let is_use = match self.options().eviction.map(|eviction| eviction.ranking) {
            None | Some(Ranking::Deadline | Ranking::Chance) => false,
            Some(Ranking::LastWrite) => is_write,
            // A key that exists has counted as it was opened.
            Some(_) if is_write => !entry.exists(),
            Some(_) => entry.exists() && !self.session.no_touch,
        };
        match &mut self.access {
            _ if !is_use => {}
            Access::Locked(hold) => hold.state.note_use(entry.row(), self.now, is_write),
            Access::Detached(_) => {
                self.store.state.lock().note_use(entry.row(), self.now, is_write)
            }
        }
    }

    #[inline]
    pub(crate) fn changes_mut(&mut self) -> &mut Changes {
        match &mut self.access {
            Access::Locked(hold) => &mut hold.state.changes,
            Access::Detached(workspace) => &mut workspace.changes,
        }
    }
}
