//! Lists the rows that are held, and takes rows before any command has asked for them.

use super::index::Found;
use super::segment::{Queue, Segment};
use super::{CleanRows, row_weight};
use crate::base::row::{Identity, RowKey, Value};
use crate::hot::mark::Mark;

/// How much a row has been used lately, as far as the tier knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Heat {
    /// Several commands have used it since it came, or since its last round.
    High,
    /// It has proved itself, and has been used once in this round.
    Middle,
    Low,
}

impl Heat {
    pub const HOTTEST_FIRST: [Self; 3] = [Self::High, Self::Middle, Self::Low];
}

/// A row that a walk has met. Its record is read only if [`Listed::row`] is called.
pub(crate) struct Listed<'a> {
    found: Found,
    segment: &'a Segment,
}

impl<'a> Listed<'a> {
    pub fn heat(&self) -> Heat {
        match (self.found.mark(), self.segment.queue) {
            (Mark::REUSED, _) => Heat::High,
            (Mark::UNUSED, _) | (_, Queue::Probation) => Heat::Low,
            (_, Queue::Protected) => Heat::Middle,
        }
    }

    /// The row's identity, and its value as it is held.
    pub fn row(&self) -> (Identity<'a>, &'a [u8]) {
        let record = self.segment.record(self.found.place().offset);
        (record.identity, self.segment.stored(&record.value))
    }
}

impl CleanRows {
    /// Visits about `most` rows from `cursor` on, and returns the next cursor unless that was all. A
    /// walk starts at 0, and meets every row once that is held throughout.
    pub fn list(&self, cursor: u32, most: usize, mut visit: impl FnMut(Listed<'_>)) -> Option<u32> {
        self.index.walk(cursor, most, |found| {
            visit(Listed { found, segment: self.segments.get(found.place().segment) });
        })
    }

    /// Makes sure that a row stays for a round, and returns its bytes. `None` if it is not held.
    pub fn keep(&self, key: &RowKey) -> Option<usize> {
        let held = self.find(key)?;
        if self.has_been_full && held.segment.queue == Queue::Probation {
            self.index.set_mark(held.found, Mark::REUSED);
        } else if held.found.mark() == Mark::UNUSED {
            self.index.set_mark(held.found, Mark::USED);
        }
        Some(row_weight(key.identity(), held.stored_len()))
    }

    /// Like [`CleanRows::admit`], for a row that is to stay for a round although nothing uses it.
    pub fn preload(&mut self, key: &RowKey, stored: &Value) {
        if self.has_been_full {
            let place = self.put(Queue::Protected, key, stored);
            self.index.insert(key.hash_word(), Mark::USED, place);
        } else if let Ok(plain) = self.dictionaries.plain_value(key.table(), stored.clone()) {
            self.insert(key, &plain, Mark::USED);
        }
        self.curve.note_stored(key.hash_word(), (key.identity(), stored), Mark::USED);
    }
}
