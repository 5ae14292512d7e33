//! What a stream knows of its own history, and what follows from that for a group's progress.

use super::StreamId;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StreamSummary {
    pub len: u64,
    /// The id of the oldest entry, or zero if the stream is empty.
    pub first_id: StreamId,
    /// The id that every new id must exceed. The entry that had it may have been deleted.
    pub last_id: StreamId,
    /// The greatest id that was deleted singly, rather than trimmed.
    pub max_deleted_id: StreamId,
    pub entries_added: u64,
}

/// How far a group has read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    pub last_id: StreamId,
    /// How many entries were ever added up to `last_id`, if that is known.
    pub entries_read: Option<u64>,
}

/// Adds one to a count. Replies hold signed integers, so counts stop at `i64::MAX`.
pub(super) fn incremented(count: u64) -> u64 {
    (count + 1).min(i64::MAX as u64)
}

impl StreamSummary {
    /// How many entries a group has yet to read, or `None` if deletions make that unknown.
    pub fn lag(&self, progress: Progress) -> Option<i64> {
        if self.len == 0 {
            return Some(0);
        }
        if progress.last_id < self.first_id && self.max_deleted_id < self.first_id {
            return Some(self.len as i64);
        }
        let counted = progress.entries_read.filter(|_| !self.has_gap_from(progress.last_id));
        let read = counted.or_else(|| self.added_up_to(progress.last_id))?;
        Some(self.entries_added as i64 - read as i64)
    }

    /// A group's progress once it has read the next entry, which has `id`.
    pub(super) fn advanced(&self, progress: Progress, id: StreamId) -> Progress {
        let is_unbroken = progress.last_id >= self.first_id && !self.has_gap_from(progress.last_id);
        let counted = progress.entries_read.filter(|_| is_unbroken).map(incremented);
        Progress { last_id: id, entries_read: counted.or_else(|| self.added_up_to(id)) }
    }

    /// Estimates a group's `entries_read` as Redis does, for an RDB that is too old to record it.
    pub(super) fn estimate_read(&self, last_id: StreamId) -> Option<u64> {
        if self.entries_added == 0 || (self.len == 0 && last_id <= self.last_id) {
            return Some(self.entries_added);
        }
        self.added_up_to(last_id)
    }

    fn has_gap_from(&self, id: StreamId) -> bool {
        self.max_deleted_id != StreamId::ZERO && id <= self.max_deleted_id
    }

    /// How many entries were ever added up to `id`. As in Redis, the answer is known only for an id
    /// at either end of the stream. The stream must not be empty.
    fn added_up_to(&self, id: StreamId) -> Option<u64> {
        if id != StreamId::ZERO && id < self.max_deleted_id {
            None
        } else if id == self.last_id {
            Some(self.entries_added)
        } else if id <= self.first_id && self.max_deleted_id < self.first_id {
            Some(self.entries_added.saturating_sub(self.len) + u64::from(id == self.first_id))
        } else {
            None
        }
    }
}
