//! The clients that are shown every command.

use std::collections::BTreeMap;
use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use parking_lot::Mutex;
use thermocline_proto::request::Request;
use thermocline_proto::words::quote;
use thermocline_storage::Position;

use crate::state::clients::Client;
use crate::state::clients::mailbox::{LAG_MAX, Letter, Mailbox};
use crate::state::command::{Command, Flags};
use crate::state::limits::client_memory::SharedBytes;
use crate::sys::endpoints::Endpoints;

#[derive(Default)]
pub struct Monitors {
    mailboxes: Mutex<BTreeMap<u64, Arc<Mailbox>>>,
    /// Only ever set under the execution lock.
    has_any: AtomicBool,
}

impl Monitors {
    #[inline]
    pub fn has_any(&self) -> bool {
        self.has_any.load(Relaxed)
    }

    pub fn set(&self, client: &mut Client, is_monitor: bool) {
        if std::mem::replace(&mut client.is_monitor, is_monitor) == is_monitor {
            return;
        }
        let mut mailboxes = self.mailboxes.lock();
        match is_monitor {
            true => mailboxes.insert(client.id(), client.mailbox.clone()),
            false => mailboxes.remove(&client.id()),
        };
        self.has_any.store(!mailboxes.is_empty(), Relaxed);
    }

    /// Shows a transaction's commands, all with the time of its end, once `position` is safe.
    pub fn show(&self, trace: Trace, position: Position) {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let time = format!("+{}.{:06} ", now.as_secs(), now.subsec_micros());
        let lines = trace.0.split_inclusive(|byte| *byte == b'\n');
        let lines: SharedBytes =
            lines.flat_map(|line| [time.as_bytes(), line]).collect::<Vec<_>>().concat().into();
        for mailbox in self.mailboxes.lock().values().filter(|_| !lines.is_empty()) {
            mailbox.post(Letter::Lines(lines.clone()), position);
        }
    }
}

/// The `MONITOR` lines of a transaction that has yet to end. The trace stops growing once it is too
/// large for any mailbox.
#[derive(Default)]
pub struct Trace(Vec<u8>);

impl Trace {
    #[inline]
    pub fn end(&self) -> usize {
        self.0.len()
    }

    pub fn truncate(&mut self, end: usize) {
        self.0.truncate(end);
    }

    /// Adds a command that began when the trace ended at `start`. `sender` is `None` in a script.
    #[cold]
    pub fn add(
        &mut self,
        start: usize,
        (command, request): (&Command, Request<'_>),
        db: u32,
        sender: Option<&Endpoints>,
    ) {
        if command.flags.contains(Flags::ADMIN) || self.end() > LAG_MAX {
            return;
        }
        let (end, text) = (self.end(), &mut self.0);
        // Writing to a vector cannot fail.
        let _ = match sender {
            None => write!(text, "[{db} lua]"),
            Some(Endpoints::Unix { path, .. }) => {
                write!(text, "[{db} unix:{}]", path.as_os_str().as_encoded_bytes().escape_ascii())
            }
            Some(endpoints) => write!(text, "[{db} {}]", endpoints.peer()),
        };
        for word in command.redacted(request) {
            let Some(bytes_left) = LAG_MAX.checked_sub(text.len()) else { break };
            text.push(b' ');
            quote(&word[..word.len().min(bytes_left)], text);
        }
        text.extend_from_slice(b"\r\n");
        // As in Redis, a script comes before its commands, and `EXEC` after its own.
        if !command.runs_queue() {
            text[start..].rotate_left(end - start);
        }
    }
}
