//! What the archive's two threads tell each other, and the rest of the server. They are in
//! `crate::archive`.

use std::sync::atomic::AtomicBool;
use std::time::Duration;

use chrono::{DateTime, SecondsFormat};
use parking_lot::Mutex;
use thermocline_proto::schema::archive::Head;
use thermocline_storage::{Micros, Moment, Position, fine_clock};

use crate::state::server::Server;

#[derive(Default)]
pub struct Archive {
    pub status: Mutex<Status>,
    /// Asks for the journal to be sent before its interval is over.
    pub is_urgent: AtomicBool,
}

#[derive(Clone, Default)]
pub struct Status {
    /// The current span's head, as the archive has it.
    pub head: Option<Head>,
    /// Counts the spans that do not continue their parents, and so need a new base copy.
    pub breaks: u64,
    /// The newest base copy from which the current span can be restored.
    pub base: Option<Moment>,
    /// The latest moment that can be restored, as far as this process knows.
    pub restorable: Option<Moment>,
    pub is_sending_base: bool,
    /// Why the latest try to send the journal has failed, and likewise a base copy or pruning.
    pub journal_error: Option<String>,
    pub base_error: Option<String>,
    pub errors: u64,
    /// How often the journal was deleted before it was sent.
    pub gaps: u64,
}

impl Status {
    /// Brings [`Status::restorable`] up to date with the head and the base copy.
    pub fn review(&mut self) {
        if let (Some(head), Some(base)) = (&self.head, self.base) {
            self.restorable =
                Some(Moment { position: head.end, time: head.end_time.max(base.time) });
        }
    }

    pub fn has(&self, position: Position) -> bool {
        self.restorable.is_some_and(|moment| moment.position >= position)
    }

    pub fn last_error(&self) -> Option<&str> {
        self.journal_error.as_deref().or(self.base_error.as_deref())
    }

    /// For how long there may have been writes that cannot be restored.
    pub fn lag(&self, server: &Server) -> Duration {
        match self.restorable {
            _ if self.has(server.store.journal().written()) => Duration::ZERO,
            Some(moment) => Duration::from_micros(fine_clock().saturating_sub(moment.time)),
            None => server.started_at.elapsed(),
        }
    }
}

impl Server {
    /// The archive's status, if there is an archive.
    pub fn archive_status(&self) -> Option<Status> {
        self.settings().archive.is_some().then(|| self.archive.status.lock().clone())
    }
}

/// A time as RFC 3339 and the log have it.
pub fn timestamp(time: Micros) -> String {
    let time = DateTime::from_timestamp_micros(time as i64).unwrap_or_default();
    time.to_rfc3339_opts(SecondsFormat::Micros, true)
}
