//! What a transaction changed, as clients see it. Watching, waking and notifying start here.

use std::ops::Range;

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
}

#[derive(Clone, Copy)]
pub(crate) enum Cause {
    Written,
    Expired,
    FieldsExpired,
    LastFieldsExpired,
    Replaced,
}

/// In order; a key may appear more than once.
#[derive(Default)]
pub struct Changes {
    entries: Vec<(Cause, u32, Range<usize>)>,
    names: Vec<u8>,
}

impl Changes {
    pub fn iter(&self) -> impl Iterator<Item = Change<'_>> {
        self.entries.iter().map(|(cause, db, name)| {
            let (db, key) = (*db, &self.names[name.clone()]);
            match cause {
                Cause::Written => Change::Written { db, key },
                Cause::Expired => Change::Expired { db, key },
                Cause::FieldsExpired => Change::FieldsExpired { db, key, were_last: false },
                Cause::LastFieldsExpired => Change::FieldsExpired { db, key, were_last: true },
                Cause::Replaced => Change::Replaced { db },
            }
        })
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    #[inline]
    pub(crate) fn push(&mut self, cause: Cause, db: u32, key: &[u8]) {
        let start = self.names.len();
        self.names.extend_from_slice(key);
        self.entries.push((cause, db, start..self.names.len()));
    }

    #[inline]
    pub(crate) fn truncate(&mut self, len: usize) {
        if let Some((.., name)) = self.entries.get(len) {
            self.names.truncate(name.start);
            self.entries.truncate(len);
            self.names.shrink_to(1 << 16);
            self.entries.shrink_to(1 << 12);
        }
    }
}
