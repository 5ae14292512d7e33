//! The commands between `MULTI` and `EXEC`.

use std::ops::Range;

use thermocline_proto::request::{OwnedRequest, Request};
use thermocline_storage::Intent;

use super::{Command, Error, Outcome, Run};

pub struct Queue {
    /// The arguments of all commands, end to end.
    words: OwnedRequest,
    commands: Vec<(&'static Command, Range<usize>)>,
    bytes: usize,
    bytes_max: usize,
    /// A command was refused while it was being queued, so `EXEC` will run none.
    pub is_doomed: bool,
}

impl Queue {
    pub fn new(bytes_max: usize) -> Self {
        let words = OwnedRequest::default();
        Self { words, commands: Vec::new(), bytes: 0, bytes_max, is_doomed: false }
    }

    pub fn push(&mut self, command: &'static Command, request: Request<'_>) -> Outcome {
        if let Run::Unlocked(_) = command.run {
            return Err(Error::NOT_IN_TRANSACTION);
        }
        if self.is_doomed {
            return Ok(());
        }
        let words: usize = request.iter().map(|word| word.len() + size_of::<Range<usize>>()).sum();
        self.bytes += words + size_of::<(&Command, Range<usize>)>();
        if self.bytes > self.bytes_max {
            let limit = self.bytes_max;
            return Err(format!("ERR transaction exceeds multi-max-size ({limit} bytes)").into());
        }
        let start = self.words.as_request().len();
        for word in request.iter() {
            self.words.push(word);
        }
        self.commands.push((command, start..start + request.len()));
        Ok(())
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn doom(&mut self) {
        *self = Self { is_doomed: true, ..Self::new(self.bytes_max) };
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&'static Command, Request<'_>)> {
        let words = self.words.as_request();
        self.commands.iter().map(move |(command, range)| (*command, words.slice(range.clone())))
    }

    pub fn writes(&self) -> bool {
        self.commands.iter().any(|(command, _)| command.intent() == Intent::Write)
    }
}
