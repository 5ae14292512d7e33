//! The latest commands that were slow, or had a large request or reply.

use std::collections::VecDeque;

use thermocline_proto::request::{OwnedRequest, Request};
use thermocline_storage::clock;

use crate::settings::Settings;
use crate::state::clients::mailbox::Mailbox;
use crate::state::clients::profile::Label;
use crate::state::command::Command;

/// What a command can have too much of. Each has its own log.
#[derive(Clone, Copy)]
pub enum Excess {
    Time,
    Request,
    Reply,
}

impl Excess {
    /// The least that is logged, in nanoseconds or bytes.
    pub(super) fn threshold(self, settings: &Settings) -> u64 {
        let (setting, scale) = match self {
            Self::Time => (settings.slowlog_log_slower_than, 1000),
            Self::Request => (settings.commandlog_request_larger_than, 1),
            Self::Reply => (settings.commandlog_reply_larger_than, 1),
        };
        u64::try_from(setting).map_or(u64::MAX, |amount| amount.saturating_mul(scale))
    }

    pub(super) fn len_max(self, settings: &Settings) -> usize {
        match self {
            Self::Time => settings.slowlog_max_len,
            Self::Request => settings.commandlog_large_request_max_len,
            Self::Reply => settings.commandlog_large_reply_max_len,
        }
    }
}

pub struct LoggedCommand {
    pub unix_seconds: u64,
    /// Microseconds or bytes.
    pub amount: u64,
    /// Abridged, and without secrets.
    pub words: OwnedRequest,
    pub peer: String,
    pub client_name: Vec<u8>,
}

impl LoggedCommand {
    pub(super) fn new(
        (command, request): (&Command, Request<'_>),
        amount: u64,
        by: &Mailbox,
        settings: &Settings,
    ) -> Self {
        let words_max = settings.slowlog_entry_max_argc;
        let kept = if request.len() > words_max { words_max - 1 } else { request.len() };
        let abridged = |word: &[u8]| abridged(word, settings.slowlog_entry_max_string_len);
        let mut words: OwnedRequest = command.redacted(request).take(kept).map(abridged).collect();
        if kept < request.len() {
            words.push(format!("... ({} more arguments)", request.len() - kept).as_bytes());
        }
        Self {
            unix_seconds: clock() / 1000,
            amount,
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
pub struct CommandLog {
    /// With their ids, newest first.
    pub entries: VecDeque<(u64, LoggedCommand)>,
    next_id: u64,
}

impl CommandLog {
    pub(super) fn extend(
        &mut self,
        commands: impl IntoIterator<Item = LoggedCommand>,
        len_max: usize,
    ) {
        for command in commands {
            self.entries.push_front((self.next_id, command));
            self.next_id += 1;
        }
        self.entries.truncate(len_max);
    }
}
