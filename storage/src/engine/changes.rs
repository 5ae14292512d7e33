//! What a transaction did, as clients see it. Watching, waking, notifying and tracking start here.
//!
//! The list is part of the transaction, so a rollback takes it back. Changes are always listed;
//! the other [`Cause`]s only for a command that asks.

use std::ops::Range;

use crate::base::kind::Kind;

/// Reads and misses are listed until the list takes this many bytes, since nothing else bounds them.
const READS_SIZE_MAX: usize = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change<'a> {
    /// The key was created, changed or deleted.
    Written { db: u32, key: &'a [u8] },
    /// The key's deadline had passed, and it was deleted.
    Expired { db: u32, key: &'a [u8] },
    /// Fields of a hash had expired, and were removed. If they were its last, so was the key.
    FieldsExpired { db: u32, key: &'a [u8], were_last: bool },
    /// The database was flushed or swapped.
    Replaced { db: u32 },
    /// Clients that are blocked on the key should try again, though its watchers see no change.
    Signalled { db: u32, key: &'a [u8] },
}

/// The name of a keyspace event, or empty for none.
pub type Event = &'static str;

/// All that was written through one [`crate::Entry`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Write {
    /// See [`crate::Events`].
    pub event: Event,
    /// What the key held, if it existed.
    pub before: Option<Kind>,
    pub after: Option<Kind>,
}

/// Why a key is listed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Written(Write),
    Expired,
    Evicted,
    FieldsExpired {
        were_last: bool,
    },
    Replaced,
    /// A write that watchers do not see, such as one to a consumer group, or an additional keyspace
    /// event for an earlier write.
    Noted(Write),
    /// See [`Change::Signalled`].
    Signalled,
    /// Not a key, but a hash field that the write or the expiry before it concerns.
    Field,
    /// The key was looked up, and absent.
    Missed,
    /// A long command has published a message, which takes the key's place. Storage does not read it.
    Message,
    /// The client may cache what it was told of the key.
    Read,
    /// The client was told of the key as a read view showed it, and it may have changed since.
    Outdated,
    /// The client may also cache other keys, which there was no room to list.
    ReadOthers,
}

/// A transaction's changes, in order. A key may appear more than once.
#[derive(Default)]
pub struct Changes {
    /// How many earlier changes the transaction has, which are not in memory.
    first: usize,
    entries: Vec<Listed>,
    names: Vec<u8>,
    has_messages: bool,
}

type Listed = (Cause, u32, Range<usize>);

impl Changes {
    /// An empty piece of a list, after `first` earlier changes.
    pub(crate) fn starting_at(first: usize) -> Self {
        Self { first, ..Self::default() }
    }

    /// The places in the list that this piece of it holds. A long list is announced in pieces.
    pub fn places(&self) -> Range<usize> {
        self.first..self.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = Change<'_>> {
        self.causes(0..self.len()).filter_map(|(cause, db, key)| match cause {
            Cause::Written(_) | Cause::Evicted => Some(Change::Written { db, key }),
            Cause::Expired => Some(Change::Expired { db, key }),
            Cause::FieldsExpired { were_last } => {
                Some(Change::FieldsExpired { db, key, were_last })
            }
            Cause::Replaced => Some(Change::Replaced { db }),
            Cause::Signalled => Some(Change::Signalled { db, key }),
            Cause::Noted(_) | Cause::Field | Cause::Missed | Cause::Message => None,
            Cause::Read | Cause::Outdated | Cause::ReadOthers => None,
        })
    }

    /// Everything that this piece has of a stretch of the list, with its database and key.
    pub fn causes(&self, stretch: Range<usize>) -> impl Iterator<Item = (Cause, u32, &[u8])> {
        let [start, end] = [stretch.start, stretch.end].map(|at| at.saturating_sub(self.first));
        let entries = self.entries[start..end].iter();
        entries.map(|(cause, db, name)| (*cause, *db, &self.names[name.clone()]))
    }

    pub fn len(&self) -> usize {
        self.first + self.entries.len()
    }

    /// False if there is surely no [`Cause::Message`].
    #[inline]
    pub fn may_have_messages(&self) -> bool {
        self.has_messages
    }

    /// The memory that it takes.
    pub(crate) fn size(&self) -> usize {
        self.entries.len() * size_of::<Listed>() + self.names.len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Returns the place in the list.
    #[inline]
    pub(crate) fn push(&mut self, cause: Cause, db: u32, key: &[u8]) -> usize {
        let start = self.names.len();
        self.has_messages |= matches!(cause, Cause::Message);
        self.names.extend_from_slice(key);
        self.entries.push((cause, db, start..self.names.len()));
        self.len() - 1
    }

    /// Like [`Changes::push`] for a read, a miss or an expired field. Tells whether there was room.
    pub(crate) fn push_read(&mut self, cause: Cause, db: u32, key: &[u8]) -> bool {
        let has_room = self.size() + key.len() <= READS_SIZE_MAX;
        if has_room {
            self.push(cause, db, key);
        }
        has_room
    }

    /// Lists a signal, unless that would repeat the last thing listed.
    pub(crate) fn push_signal(&mut self, db: u32, key: &[u8]) {
        let last = self.causes(self.len().saturating_sub(1)..self.len()).next();
        if last != Some((Cause::Signalled, db, key)) {
            self.push(Cause::Signalled, db, key);
        }
    }

    pub(crate) fn push_other_reads(&mut self) {
        if !matches!(self.entries.last(), Some((Cause::ReadOthers, ..))) {
            self.push(Cause::ReadOthers, 0, &[]);
        }
    }

    /// Lists a further event on the key of the write at `place`.
    pub(crate) fn push_further_event(&mut self, place: usize, event: Event) {
        if let Some((Cause::Written(write) | Cause::Noted(write), db, name)) =
            self.entries.get(place.wrapping_sub(self.first)).cloned()
        {
            let (start, sequel) = (self.names.len(), Write { event, before: write.after, ..write });
            self.names.extend_from_within(name);
            self.entries.push((Cause::Noted(sequel), db, start..self.names.len()));
        }
    }

    /// Updates what the write at `place` leaves in its key.
    #[inline]
    pub(crate) fn set_outcome(&mut self, place: usize, kind: Option<Kind>) {
        if let Some((Cause::Written(write) | Cause::Noted(write), ..)) =
            self.entries.get_mut(place.wrapping_sub(self.first))
        {
            write.after = kind;
        }
    }

    /// Turns each read of a key for which `has_changed` holds into [`Cause::Outdated`].
    pub(crate) fn mark_outdated(&mut self, has_changed: impl Fn(&[u8]) -> bool) {
        for (cause, _, name) in &mut self.entries {
            if *cause == Cause::Read && has_changed(&self.names[name.clone()]) {
                *cause = Cause::Outdated;
            }
        }
    }

    #[inline]
    pub(crate) fn clear(&mut self) {
        self.first = 0;
        self.has_messages = false;
        self.truncate(0);
    }

    /// `len` must not lie in an earlier piece.
    #[inline]
    pub(crate) fn truncate(&mut self, len: usize) {
        let len = len - self.first;
        if let Some((.., name)) = self.entries.get(len) {
            self.names.truncate(name.start);
            self.entries.truncate(len);
            self.names.shrink_to(1 << 16);
            self.entries.shrink_to(1 << 12);
        }
    }
}
