//! What a command writes to: its client's reply buffer, and what the reply means to the server.

use std::ops::{Deref, DerefMut};
use std::path::Path;

use thermocline_proto::reply::{Aggregate, Protocol, ReplyWriter};
use thermocline_storage::Stop;

use crate::io::reply_buffer::{Fault, Mark, ReplyBuffer};
use crate::state::command::{Error, Outcome};
use crate::state::events::blocking::Block;
use crate::state::stats::ErrorCounts;

/// A connection sends its replies through the methods of the [`ReplyBuffer`] that this derefs to.
pub struct Output {
    pub protocol: Protocol,
    /// What the current command is blocked on. The reply that it wrote is used only if it may not wait.
    pub block: Option<Box<Block>>,
    /// The error replies that have been written, but not yet added to the server's statistics.
    pub errors: ErrorCounts,
    last_error: Option<Mark>,
    buffer: ReplyBuffer,
}

impl Deref for Output {
    type Target = ReplyBuffer;

    #[inline]
    fn deref(&self) -> &ReplyBuffer {
        &self.buffer
    }
}

impl DerefMut for Output {
    #[inline]
    fn deref_mut(&mut self) -> &mut ReplyBuffer {
        &mut self.buffer
    }
}

impl ReplyWriter for Output {
    #[inline]
    fn protocol(&self) -> Protocol {
        self.protocol
    }

    #[inline]
    fn raw(&mut self, bytes: &[u8]) {
        self.buffer.push(bytes);
    }

    fn note_error(&mut self, text: &[u8]) {
        self.errors.count(text);
        self.last_error = Some(self.mark());
    }
}

impl Output {
    /// The spool, if one is ever needed, is created in `directory`.
    pub fn new(directory: &Path) -> Self {
        Self {
            protocol: Protocol::default(),
            block: None,
            errors: ErrorCounts::default(),
            last_error: None,
            buffer: ReplyBuffer::new(directory),
        }
    }

    /// For the replies that a script gets. Each begins with [`Output::restart`].
    pub fn in_memory() -> Self {
        Self::new(Path::new(""))
    }

    /// Drops the last reply, and keeps the next wholly in memory, up to `len_max` bytes, so that it
    /// can be read from `unsent`.
    pub fn restart(&mut self, len_max: usize) {
        self.truncate(Mark::START);
        self.buffer.hold_at_most(len_max);
    }

    /// Whether the latest reply, which began at `mark`, is an error.
    #[inline]
    pub fn is_error_at(&self, mark: Mark) -> bool {
        self.last_error == Some(mark)
    }

    /// Fails if the buffer could not store all of the reply. It is called after every command. A
    /// command that may produce output for a long time should also call it as it goes.
    #[inline]
    pub fn check(&self) -> Outcome {
        match self.buffer.fault() {
            None => Ok(()),
            Some(Fault::NeedsSpool) => Err(Stop::Detach.into()),
            Some(Fault::Spool(error)) => Err(format!("ERR the reply is too large: {error}").into()),
        }
    }

    /// Removes the output since `mark`, none of which may have been sent, and clears `block`.
    pub fn truncate(&mut self, mark: Mark) {
        self.block = None;
        self.last_error = None;
        self.buffer.discard_since(mark);
    }

    /// Writes an aggregate whose length is only known once `elements` has written them.
    pub fn deferred(
        &mut self,
        kind: Aggregate,
        elements: impl FnOnce(&mut Self) -> Result<u64, Error>,
    ) -> Outcome {
        let mark = self.mark();
        let len = elements(self)?;
        self.insert(mark, &kind.header(self.protocol, len));
        Ok(())
    }

    /// Puts `bytes` before everything since `mark`.
    pub fn insert(&mut self, mark: Mark, bytes: &[u8]) {
        self.last_error = None;
        self.buffer.insert_at(mark, bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::io::reply_buffer::BUFFER_LEN_MAX;

    #[test]
    fn a_huge_reply_under_the_lock_asks_to_leave_it() {
        let mut output = Output::new(Path::new("unused"));
        let mark = output.begin_reply(false);
        output.bulk(vec![0; BUFFER_LEN_MAX]);
        assert!(matches!(output.check(), Err(Error::Stop(Stop::Detach))));
        output.truncate(mark);
        assert!(output.check().is_ok() && output.unsent().unwrap().is_empty());
    }
}
