//! The latest commands that took longer than `slowlog-log-slower-than`.

use std::collections::VecDeque;

use thermocline_proto::request::{OwnedRequest, Request};
use thermocline_storage::clock;

use super::Sample;
use crate::settings::Settings;
use crate::state::clients::mailbox::Mailbox;
use crate::state::clients::profile::Label;

pub(super) fn threshold_nanos(settings: &Settings) -> u64 {
    let micros = u64::try_from(settings.slowlog_log_slower_than);
    micros.map_or(u64::MAX, |micros| micros.saturating_mul(1000))
}

pub struct SlowCommand {
    pub unix_seconds: u64,
    pub micros: u64,
    /// Abridged, and without secrets.
    pub words: OwnedRequest,
    pub peer: String,
    pub client_name: Vec<u8>,
}

impl SlowCommand {
    pub(super) fn new(
        run: &Sample,
        request: Request<'_>,
        by: &Mailbox,
        settings: &Settings,
    ) -> Self {
        let words_max = settings.slowlog_entry_max_argc;
        let kept = if request.len() > words_max { words_max - 1 } else { request.len() };
        let abridged = |word: &[u8]| abridged(word, settings.slowlog_entry_max_string_len);
        let mut words: OwnedRequest =
            run.command.redacted(request).take(kept).map(abridged).collect();
        if kept < request.len() {
            words.push(format!("... ({} more arguments)", request.len() - kept).as_bytes());
        }
        Self {
            unix_seconds: clock() / 1000,
            micros: run.nanos / 1000,
            words,
            peer: by.endpoints.peer(),
            client_name: abridged(by.profile.label(Label::Name).as_bytes()),
        }
    }
}

fn abridged(word: &[u8], len_max: usize) -> Vec<u8> {
    match word.split_at_checked(len_max) {
        Some((start, rest @ [_, ..])) => {
            [start, format!("... ({} more bytes)", rest.len()).as_bytes()].concat()
        }
        _ => word.to_vec(),
    }
}

#[derive(Default)]
pub struct SlowLog {
    /// With their ids, newest first.
    pub entries: VecDeque<(u64, SlowCommand)>,
    next_id: u64,
}

impl SlowLog {
    pub(super) fn extend(&mut self, commands: VecDeque<SlowCommand>, len_max: usize) {
        for command in commands {
            self.entries.push_front((self.next_id, command));
            self.next_id += 1;
        }
        self.entries.truncate(len_max);
    }
}
