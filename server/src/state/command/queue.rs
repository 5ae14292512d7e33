//! The commands between `MULTI` and `EXEC`. All but the latest of many wait on the disk.

use std::ops::Range;
use std::path::Path;

use thermocline_proto::request::{self, OwnedRequest, Request, encode};
use thermocline_storage::Intent;

use super::{Command, Error, Outcome, Run};
use crate::io::request_spool::{BATCH_BYTES, RequestSpool};
use crate::state::cluster::routing::Slots;

#[derive(Default)]
pub struct Queue {
    /// The earlier requests, and each command that is among them.
    pub spooled: RequestSpool,
    spooled_commands: Vec<&'static Command>,
    /// The arguments of the later requests, end to end.
    words: OwnedRequest,
    commands: Vec<(&'static Command, Range<usize>)>,
    len: usize,
    /// The memory that all the requests would take, and that the later ones do.
    bytes: usize,
    held_bytes: usize,
    bytes_max: usize,
    /// A command was refused while it was being queued, so `EXEC` will run none.
    pub is_doomed: bool,
    /// On a node of a cluster, the slots that the requests use.
    pub slots: Slots,
}

impl Queue {
    pub fn new(bytes_max: usize) -> Self {
        Self { bytes_max, ..Self::default() }
    }

    /// A spool, if one is needed, is created in `directory`.
    pub fn push(
        &mut self,
        command: &'static Command,
        request: Request<'_>,
        directory: &Path,
    ) -> Outcome {
        if let Run::Unlocked(_) = command.run {
            return Err(Error::NOT_IN_TRANSACTION);
        }
        if self.is_doomed {
            return Ok(());
        }
        let words: usize = request.iter().map(|word| word.len() + size_of::<Range<usize>>()).sum();
        let bytes = words + size_of::<(&Command, Range<usize>)>();
        self.bytes += bytes;
        if self.bytes > self.bytes_max {
            let limit = self.bytes_max;
            return Err(format!("ERR transaction exceeds multi-max-size ({limit} bytes)").into());
        }
        self.len += 1;
        // Without room on the disk the requests stay in memory, and the next megabyte tries again.
        let fills_batch = self.held_bytes % BATCH_BYTES + bytes >= BATCH_BYTES;
        if fills_batch && self.spool_with(command, request, directory).is_ok() {
            return Ok(());
        }
        self.held_bytes += bytes;
        let start = self.words.as_request().len();
        for word in request.iter() {
            self.words.push(word);
        }
        self.commands.push((command, start..start + request.len()));
        Ok(())
    }

    /// Moves the requests in memory to the spool, and one more after them.
    #[cold]
    fn spool_with(
        &mut self,
        command: &'static Command,
        request: Request<'_>,
        directory: &Path,
    ) -> std::io::Result<()> {
        let mut bytes = Vec::new();
        for (_, held) in self.held() {
            encode(held.iter(), &mut bytes);
        }
        self.spooled.append(directory, |file| {
            file.write_all(&bytes)?;
            request::write(request.iter(), file)
        })?;
        for command in self.commands.drain(..).map(|(command, _)| command).chain([command]) {
            if !self.spooled_commands.iter().any(|known| known.index == command.index) {
                self.spooled_commands.push(command);
            }
        }
        self.words.clear();
        self.held_bytes = 0;
        Ok(())
    }

    #[expect(clippy::len_without_is_empty, reason = "an empty queue runs like any other")]
    pub fn len(&self) -> usize {
        self.len
    }

    /// The size that counts towards `multi-max-size`.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn memory(&self) -> usize {
        self.held_bytes
    }

    pub fn doom(&mut self) {
        *self = Self { is_doomed: true, ..Self::new(self.bytes_max) };
    }

    /// The requests that are in memory. They follow those that are spooled.
    pub fn held(&self) -> impl Iterator<Item = (&'static Command, Request<'_>)> {
        let words = self.words.as_request();
        self.commands.iter().map(move |(command, range)| (*command, words.slice(range.clone())))
    }

    /// Every command that the queue holds, at least once.
    pub fn commands(&self) -> impl Iterator<Item = &'static Command> {
        let held = self.commands.iter().map(|(command, _)| *command);
        self.spooled_commands.iter().copied().chain(held)
    }

    pub fn writes(&self) -> bool {
        self.commands().any(|command| command.intent() == Intent::Write)
    }
}
