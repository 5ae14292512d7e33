//! The latest denials, for `ACL LOG`, and their totals.

use std::collections::VecDeque;

use super::denial::{Occasion, Reason};

/// The longest text in an entry. Anyone can cause entries, so they stay small.
const TEXT_BYTES_MAX: usize = 256;
const CLIENT_INFO_BYTES_MAX: usize = 1024;

/// A repeated denial is counted in its earlier entry, if that is among the newest
/// `GROUPING_ENTRIES` and no older than `GROUPING_MS`.
const GROUPING_ENTRIES: usize = 10;
const GROUPING_MS: u64 = 60_000;

/// The facts that identify a denial. Denials with equal events can share one entry.
#[derive(Clone, PartialEq, Eq)]
pub struct Event {
    pub reason: Reason,
    pub context: &'static str,
    pub object: Box<[u8]>,
    pub username: Box<[u8]>,
}

fn start_of(text: &[u8], bytes_max: usize) -> Box<[u8]> {
    text[..text.len().min(bytes_max)].into()
}

impl Event {
    pub fn new(reason: Reason, occasion: Occasion, object: &[u8], username: &[u8]) -> Self {
        let context = match occasion {
            Occasion::Request => "toplevel",
            Occasion::Queueing | Occasion::Exec => "multi",
            Occasion::Script => "lua",
        };
        let [object, username] = [object, username].map(|text| start_of(text, TEXT_BYTES_MAX));
        Self { reason, context, object, username }
    }
}

pub struct Entry {
    pub event: Event,
    pub id: u64,
    pub count: u64,
    /// Describes the client that was denied last.
    pub client_info: Box<[u8]>,
    pub created_ms: u64,
    pub updated_ms: u64,
}

#[derive(Default)]
pub struct Log {
    /// The newest first.
    pub entries: VecDeque<Entry>,
    /// The count of denials for each [`Reason`].
    totals: [u64; 4],
    next_id: u64,
}

impl Log {
    pub fn record(&mut self, event: Event, client_info: &[u8], now_ms: u64, len_max: usize) {
        self.totals[event.reason as usize] += 1;
        let is_repeated = |entry: &Entry| {
            entry.event == event && entry.updated_ms.abs_diff(now_ms) <= GROUPING_MS
        };
        let earlier = self.entries.iter().take(GROUPING_ENTRIES).position(is_repeated);
        let (id, count, created_ms) = match earlier.and_then(|index| self.entries.remove(index)) {
            Some(earlier) => (earlier.id, earlier.count + 1, earlier.created_ms),
            None => (self.next_id, 1, now_ms),
        };
        self.next_id = self.next_id.max(id + 1);
        let client_info = start_of(client_info, CLIENT_INFO_BYTES_MAX);
        let entry = Entry { event, id, count, client_info, created_ms, updated_ms: now_ms };
        self.entries.push_front(entry);
        self.entries.truncate(len_max);
    }

    /// The counts of denials, with their names in `INFO`.
    pub fn totals(&self) -> impl Iterator<Item = (&'static str, u64)> {
        let names = [
            "acl_access_denied_auth",
            "acl_access_denied_cmd",
            "acl_access_denied_key",
            "acl_access_denied_channel",
        ];
        names.into_iter().zip(self.totals)
    }

    pub fn reset_totals(&mut self) {
        self.totals = [0; 4];
    }

    /// Takes back a denial because its transaction is being retried, and will record it again.
    pub fn retract(&mut self, event: &Event) {
        let total = &mut self.totals[event.reason as usize];
        *total = total.saturating_sub(1);
        if let Some(index) = self.entries.iter().position(|entry| entry.event == *event) {
            self.entries[index].count -= 1;
            if self.entries[index].count == 0 {
                self.entries.remove(index);
            }
        }
    }
}
