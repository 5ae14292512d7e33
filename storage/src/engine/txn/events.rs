//! How a transaction adds to its list of [`Changes`], and counts the keys that it uses.

use super::view::Access;
use crate::base::error::Result;
use crate::base::kind::Kind;
use crate::base::options::Ranking;
use crate::engine::changes::{Cause, Changes, Event, Write};
use crate::engine::entry::Entry;
use crate::engine::session::Lookups;
use crate::engine::txn::Txn;
use crate::engine::txn::view::View;

/// What the current command wants listed.
#[derive(Default)]
pub(super) struct Notes {
    event: Event,
    /// Quiet writes and further events are listed too, since keyspace events are on.
    lists_all: bool,
    counts_lookups: bool,
    /// See [`View::inspect`].
    pub is_inspecting: bool,
    /// Where the command's latest write is in the list.
    latest: Option<usize>,
    /// Whether the command has written a key, other than to remove what had expired.
    pub has_written: bool,
}

/// Names the keyspace events of a transaction's writes.
pub struct Events<'t, 'a>(&'t mut View<'a>);

impl<'t, 'a> Events<'t, 'a> {
    #[inline]
    pub(super) fn of(txn: &'t mut Txn<'a>) -> Self {
        Self(txn)
    }

    /// Starts a command with keyspace events on: all its writes are listed, under the name `event`.
    pub fn begin(self, event: Event) {
        self.0.notes = Notes { event, lists_all: true, ..Notes::default() };
    }

    /// Lists the keys that are first written from here on as `event`.
    #[inline]
    pub fn set(self, event: Event) {
        self.0.notes.event = event;
    }

    /// Lists a further event on the key that the command last began to write, if there is one.
    #[inline]
    pub fn add(self, event: Event) {
        if let Some(place) = self.0.notes.latest.filter(|_| self.0.notes.lists_all) {
            self.0.changes_mut().push_further_event(place, event);
        }
    }

    /// Names a hash field in the latest event. It must follow the write to that field.
    #[inline]
    pub fn name_field(self, field: &[u8]) {
        if self.0.options().notes_fields {
            self.0.changes_mut().push(Cause::Field, 0, field);
        }
    }

    /// Like [`Events::name_field`] for an expired field. No request bounds their number, so this
    /// tells whether more may be named.
    pub(crate) fn name_expired_field(self, field: &[u8]) -> bool {
        self.0.options().notes_fields && self.0.changes_mut().push_read(Cause::Field, 0, field)
    }

    /// Has the clients that are blocked on a key of the selected database try again.
    pub(crate) fn signal(self, key: &[u8]) {
        let db = self.0.db();
        self.0.changes_mut().push_signal(db, key);
    }

    /// Lists a key of the selected database as one that the client may cache.
    pub fn note_read(self, key: &[u8]) {
        let db = self.0.db();
        let changes = self.0.changes_mut();
        if !changes.push_read(Cause::Read, db, key) {
            changes.push_other_reads();
        }
    }

    /// Lists a message, to be published in its order among the keyspace events.
    pub fn note_message(self, message: &[u8]) {
        self.record(Cause::Message, 0, message);
    }

    #[inline]
    pub(crate) fn record(self, cause: Cause, db: u32, key: &[u8]) {
        self.0.changes_mut().push(cause, db, key);
    }

    /// Lists the first write through `entry`, and returns its place. Watchers do not see a quiet one.
    #[inline]
    pub(in crate::engine) fn record_write(
        self,
        db: u32,
        entry: &Entry,
        is_quiet: bool,
    ) -> Option<usize> {
        let view = self.0;
        view.notes.has_written = true;
        if is_quiet && !view.notes.lists_all {
            return None;
        }
        let write = Write { event: view.notes.event, before: entry.kind(), after: entry.kind() };
        let cause = if is_quiet { Cause::Noted(write) } else { Cause::Written(write) };
        view.notes.latest = Some(view.changes_mut().push(cause, db, entry.name()));
        view.notes.latest
    }

    /// Updates what the write at `place` leaves in its key.
    #[inline]
    pub(in crate::engine) fn set_outcome(self, place: usize, kind: Option<Kind>) {
        self.0.changes_mut().set_outcome(place, kind);
    }
}

impl View<'_> {
    /// How many changes the transaction has listed so far.
    pub fn change_count(&mut self) -> usize {
        self.changes_mut().len()
    }

    /// Says whether the keys that are opened from here on count as keyspace hits and misses. Returns
    /// whether they did so far.
    #[inline]
    pub fn count_lookups(&mut self, counts: bool) -> bool {
        std::mem::replace(&mut self.notes.counts_lookups, counts)
    }

    /// The lookups since the last call, or since the transaction began.
    pub fn take_lookups(&mut self) -> Lookups {
        std::mem::take(&mut self.session.lookups)
    }

    /// See [`Session::no_touch`].
    #[inline]
    pub fn set_no_touch(&mut self, no_touch: bool) {
        self.session.no_touch = no_touch;
    }

    #[inline]
    pub(in crate::engine) fn note_lookup(&mut self, db: u32, entry: &Entry) -> Result<()> {
        if !self.notes.counts_lookups {
            return Ok(());
        }
        self.session.lookups.hits += u64::from(entry.exists());
        self.session.lookups.misses += u64::from(!entry.exists());
        if !entry.exists() && self.notes.lists_all && self.options().notes_misses {
            self.stop_sharing()?;
            self.changes_mut().push_read(Cause::Missed, db, entry.name());
        }
        Ok(())
    }

    /// Tells the evictor that a key was opened, or is about to be written.
    #[inline]
    pub(in crate::engine) fn note_use(&mut self, entry: &Entry, is_write: bool) {
        let is_use = match self.options().eviction.map(|eviction| eviction.ranking) {
            None | Some(Ranking::Deadline | Ranking::Chance) => false,
            Some(Ranking::LastWrite) => is_write,
            // A key that exists was counted when it was opened.
            Some(_) if is_write => !entry.exists(),
            Some(_) => entry.exists() && !self.session.no_touch && !self.notes.is_inspecting,
        };
        if !is_use {
            return;
        }
        match self.held_state() {
            Some(state) => state.note_use(entry.row(), self.now, is_write),
            None => self.store.look().note_use(entry.row(), self.now, is_write),
        }
    }

    #[inline]
    fn changes_mut(&mut self) -> &mut Changes {
        match &mut self.access {
            Access::Locked(hold) => hold.state.changes_mut(),
            Access::Shared(_, scratch) => &mut scratch.changes,
            Access::Detached(workspace) => &mut workspace.changes,
        }
    }
}
