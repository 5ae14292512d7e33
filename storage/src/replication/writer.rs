//! The log writer turns each commit into bytes of the replication stream, and journals them. It
//! runs under the execution lock.

use thermocline_proto::request::encode;
use thermocline_proto::schema::{self, EffectRef, SpilledStream};

use super::outgoing::{Outgoing, encode_select};
use super::spilled::Stretch;
use super::{History, ReplicationId, Role, RoleChange};

#[derive(Default)]
pub(crate) struct LogWriter {
    pub history: Option<History>,
    pub(super) is_replica: bool,
    pub role: Role,
    /// Grows with each change of role or stream. A long command that began under another term
    /// starts again, since the commands that it gathered no longer fit the stream.
    pub term: u64,
    /// Whether this process made up the stream's id. It must not extend an inherited id: after a
    /// power cut, replicas may hold more of that stream than the journal kept, and a server on a
    /// copy of the directory may be adding to it too.
    pub(super) owns_id: bool,
    /// Whether a `SELECT` was sent since the last role change. Until then, a new replica may not
    /// know the database.
    has_selected: bool,
    /// The stream's bytes from the current hold of the lock. They end at the history's offset.
    pub(super) stretch: Stretch,
    /// Whether anything has changed since the last [`super::ReplicationLog::publish`].
    pub(super) has_news: bool,
}

impl LogWriter {
    /// Restores the history from a catalog or the journal.
    pub fn restore(&mut self, stored: &schema::Replication) {
        let history = History::from_stored(stored);
        if history.as_ref().map(|it| it.lineage) != self.history.as_ref().map(|it| it.lineage) {
            self.stretch.clear();
        }
        self.history = history;
        self.update_role();
    }

    /// Appends bytes of the stream that were read back from the journal.
    pub fn replay(&mut self, bytes: &[u8], db: u32) {
        if let Some(history) = &mut self.history {
            self.stretch.bytes.extend_from_slice(bytes);
            history.offset += bytes.len() as u64;
            history.db = db;
            self.has_news = true;
        }
    }

    /// Appends bytes of the stream that lie in the cold tier.
    pub fn push_spilled(&mut self, spilled: SpilledStream) {
        if let Some(history) = &mut self.history {
            self.stretch.push_spilled(spilled);
            history.offset += spilled.len;
            self.has_news = true;
        }
    }

    pub fn discard_bytes(&mut self) {
        self.stretch.clear();
    }

    pub fn stored(&self) -> schema::Replication {
        let history = self.history.as_ref().map(History::stored);
        schema::Replication { history }
    }

    /// Adds a committing transaction's commands to the stream, and journals those bytes with the
    /// transaction's effects in `log`.
    pub fn send(&mut self, outgoing: &mut Outgoing, log: &mut Vec<u8>) {
        let commands = outgoing.commands;
        if commands > 0 {
            self.own_id(log);
        }
        if let Some(history) = self.history.as_ref().filter(|_| outgoing.size() > 0) {
            let mut start = self.stretch.bytes.len();
            if commands > 1 {
                encode([&b"MULTI"[..]].into_iter(), &mut self.stretch.bytes);
            }
            if commands > 0 && (outgoing.first_db != history.db || !self.has_selected) {
                encode_select(outgoing.first_db, &mut self.stretch.bytes);
                self.has_selected = true;
            }
            if let Some(spilled) = outgoing.spilled {
                self.journal(start, outgoing.db, log);
                EffectRef::SpilledStream(spilled).append_to(log);
                self.push_spilled(spilled);
                start = self.stretch.bytes.len();
            }
            self.stretch.bytes.extend_from_slice(&outgoing.bytes);
            if commands > 1 {
                encode([&b"EXEC"[..]].into_iter(), &mut self.stretch.bytes);
            }
            self.journal(start, outgoing.db, log);
        }
        for change in outgoing.role_changes.drain(..) {
            self.change_role(change, log);
        }
        outgoing.clear();
    }

    /// Adds a command between two transactions, if this server is the stream's primary.
    pub fn send_alone(&mut self, words: &[&[u8]], log: &mut Vec<u8>) {
        if self.role == Role::Primary {
            self.own_id(log);
            let start = self.stretch.bytes.len();
            let db = self.history.as_ref().map_or(0, |history| history.db);
            encode(words.iter().copied(), &mut self.stretch.bytes);
            self.journal(start, db, log);
        }
    }

    /// Journals the stream's bytes from `start` on, and advances the offset past them.
    fn journal(&mut self, start: usize, db: u32, log: &mut Vec<u8>) {
        if let Some(history) = &mut self.history {
            let bytes = &self.stretch.bytes[start..];
            EffectRef::Stream { bytes, db }.append_to(log);
            history.offset += bytes.len() as u64;
            history.db = db;
            self.has_news = true;
        }
    }

    /// Takes a new id, unless this process made up the current one. A primary does so only when it
    /// first uses its stream, so until then it can still resume as a replica under the old id.
    fn own_id(&mut self, log: &mut Vec<u8>) {
        if !self.owns_id {
            self.change_role(RoleChange::Serve, log);
        }
    }

    pub fn change_role(&mut self, change: RoleChange, log: &mut Vec<u8>) {
        let before = self.stored();
        match change {
            RoleChange::Follow => {
                self.is_replica = true;
                self.owns_id = false;
                self.term += 1;
            }
            RoleChange::Lead if std::mem::take(&mut self.is_replica) && self.history.is_some() => {
                self.fork()
            }
            RoleChange::Serve if !self.is_replica && !self.owns_id => self.fork(),
            RoleChange::Lead | RoleChange::Serve => {}
            RoleChange::Rename(id) => {
                if let Some(history) = self.history.as_mut().filter(|_| self.is_replica) {
                    history.rename(id);
                }
            }
            RoleChange::Adopt { id, offset, db } => {
                self.restart(Some(History::new(id, offset, db)))
            }
            RoleChange::End => self.restart(None),
        }
        self.has_selected = false;
        let after = self.stored();
        if after != before {
            EffectRef::Replication(&after).append_to(log);
        }
        self.update_role();
    }

    /// Continues the stream under a new random id, or starts one.
    fn fork(&mut self) {
        let id = ReplicationId::random();
        self.history.get_or_insert_with(|| History::new(id, 0, 0)).rename(id);
        self.owns_id = true;
    }

    fn restart(&mut self, history: Option<History>) {
        self.history = history;
        self.owns_id = false;
        self.stretch.clear();
        self.term += 1;
    }

    fn update_role(&mut self) {
        let role = match (self.is_replica, &self.history) {
            (true, _) => Role::Replica,
            (false, Some(_)) => Role::Primary,
            (false, None) => Role::Standalone,
        };
        self.term += u64::from(role != self.role);
        self.role = role;
        self.has_news = true;
    }
}
