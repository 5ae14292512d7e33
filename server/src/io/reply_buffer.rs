//! A client's unsent replies. What outgrows a small buffer goes to an unnamed file, the *spool*, so
//! neither a huge reply nor a client that does not read can take the server's memory.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use crate::io::spool::{Share, Spool};

/// Once the buffer holds more than this, it is sent or spooled before the next command runs.
const LONG_LEN: usize = 96 << 10;

/// A buffer of up to this size is kept once it has been sent.
const KEPT_LEN_MAX: usize = 64 << 10;

/// Within a command, the buffer never grows past this.
pub const BUFFER_LEN_MAX: usize = 1 << 20;

/// A client with this much spooled is not served until it reads.
const SPOOLED_MAX: u64 = 1 << 30;

/// A place in everything that was ever written to a [`ReplyBuffer`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mark(u64);

impl Mark {
    pub const START: Self = Self(0);
}

enum Piece {
    Spooled(Range<u64>),
    Held(Vec<u8>),
    /// Bytes that were read back from this offset of the spool, to be sent. Only the first piece
    /// can be in this state.
    Loaded(Vec<u8>, u64),
}

impl Piece {
    fn len(&self) -> u64 {
        match self {
            Self::Spooled(range) => range.end - range.start,
            Self::Held(bytes) | Self::Loaded(bytes, _) => bytes.len() as u64,
        }
    }

    /// Keeps the first `len` bytes, and returns the rest.
    fn split_off(&mut self, len: u64) -> Self {
        match self {
            Self::Spooled(range) => Self::Spooled(
                range.start + len..std::mem::replace(&mut range.end, range.start + len),
            ),
            Self::Held(bytes) | Self::Loaded(bytes, _) => Self::Held(bytes.split_off(len as usize)),
        }
    }
}

/// Why the current reply is incomplete.
pub enum Fault {
    NeedsSpool,
    Spool(io::Error),
}

/// What a [`ReplyBuffer`] holds, in bytes.
pub struct Usage {
    pub buffered: usize,
    pub capacity: usize,
    pub spooled: usize,
    pub spooled_pieces: usize,
}

pub struct ReplyBuffer {
    /// The unsent bytes are these pieces followed by `buffer`. The first `sent` bytes of the first
    /// piece, or of `buffer` if there is no piece, have been sent already.
    earlier: VecDeque<Piece>,
    buffer: Vec<u8>,
    buffer_start: u64,
    sent: usize,
    directory: PathBuf,
    spool: Option<Spool>,
    may_spool: bool,
    /// If set, replies are read from memory rather than sent, as a script's are. They are never
    /// spooled, and may take at most this many bytes.
    held_max: Option<usize>,
    fault: Option<Fault>,
}

impl ReplyBuffer {
    /// The spool, if one is ever needed, is created in `directory`.
    pub fn new(directory: &Path) -> Self {
        Self {
            earlier: VecDeque::new(),
            buffer: Vec::new(),
            buffer_start: 0,
            sent: 0,
            directory: directory.to_owned(),
            spool: None,
            may_spool: true,
            held_max: None,
            fault: None,
        }
    }

    /// Keeps all replies in memory from now on, and fails one that would pass `len_max` bytes.
    pub fn hold_at_most(&mut self, len_max: usize) {
        self.held_max = Some(len_max);
    }

    #[inline]
    pub fn push(&mut self, bytes: &[u8]) {
        if self.buffer.len() + bytes.len() <= self.buffer.capacity().min(BUFFER_LEN_MAX) {
            self.buffer.extend_from_slice(bytes);
        } else {
            self.grow_and_push(bytes);
        }
    }

    #[cold]
    fn grow_and_push(&mut self, bytes: &[u8]) {
        if self.buffer.len() + bytes.len() > BUFFER_LEN_MAX {
            return self.overflow(bytes);
        }
        // Without some slack, the line end after a large value would copy that value again.
        self.buffer.reserve(bytes.len() + bytes.len() / 16);
        self.buffer.extend_from_slice(bytes);
    }

    #[inline]
    pub fn mark(&self) -> Mark {
        Mark(self.buffer_start + self.buffer.len() as u64)
    }

    #[inline]
    pub fn begin_reply(&mut self, may_spool: bool) -> Mark {
        self.may_spool = may_spool;
        self.mark()
    }

    pub fn len_since(&self, mark: Mark) -> u64 {
        self.mark().0 - mark.0
    }

    pub fn is_for_script(&self) -> bool {
        self.held_max.is_some()
    }

    #[inline]
    pub fn fault(&self) -> Option<&Fault> {
        self.fault.as_ref()
    }

    /// Takes back everything since `mark`, none of which may have been sent.
    pub fn discard_since(&mut self, mark: Mark) {
        debug_assert!(self.len_since(mark) <= self.unsent_len(), "sent bytes cannot be discarded");
        self.fault = None;
        if mark.0 < self.buffer_start {
            self.split_earlier(mark);
            self.buffer_start = mark.0;
        }
        self.buffer.truncate((mark.0 - self.buffer_start) as usize);
    }

    /// Puts `bytes` before everything since `mark`.
    pub fn insert_at(&mut self, mark: Mark, bytes: &[u8]) {
        if let Some(offset) = mark.0.checked_sub(self.buffer_start) {
            self.buffer.splice(offset as usize..offset as usize, bytes.iter().copied());
            return;
        }
        let later = self.split_earlier(mark);
        self.earlier.push_back(Piece::Held(bytes.to_vec()));
        self.earlier.extend(later);
        self.buffer_start += bytes.len() as u64;
    }

    /// Removes and returns the pieces from `mark` on.
    fn split_earlier(&mut self, mark: Mark) -> VecDeque<Piece> {
        let (mut later, mut excess) = (VecDeque::new(), self.buffer_start - mark.0);
        while let Some(piece) = self.earlier.pop_back_if(|piece| piece.len() <= excess) {
            excess -= piece.len();
            later.push_front(piece);
        }
        if let Some(piece) = self.earlier.back_mut().filter(|_| excess > 0) {
            later.push_front(piece.split_off(piece.len() - excess));
        }
        later
    }

    #[cold]
    fn overflow(&mut self, bytes: &[u8]) {
        if self.fault.is_some() {
            return;
        }
        if let Some(held_max) = self.held_max {
            if self.buffer.len() + bytes.len() <= held_max {
                self.buffer.extend_from_slice(bytes);
            } else {
                self.fault = Some(Fault::Spool(io::Error::other("it exceeds lua-memory-limit")));
            }
        } else if !self.may_spool {
            self.fault = Some(Fault::NeedsSpool);
        } else if let Err(error) = self.spool_buffer(bytes, Share::Half) {
            self.fault = Some(Fault::Spool(error));
        }
    }

    /// Moves the buffer, followed by `more`, to the spool.
    fn spool_buffer(&mut self, more: &[u8], share: Share) -> io::Result<()> {
        let sent = if self.earlier.is_empty() { self.sent } else { 0 };
        let unsent = &self.buffer[sent..];
        let spool = match &mut self.spool {
            Some(spool) => spool,
            none => none.insert(Spool::create(&self.directory)?),
        };
        let (start, len) = (spool.len(), (unsent.len() + more.len()) as u64);
        spool.append(&[unsent, more], share)?;
        match self.earlier.back_mut() {
            Some(Piece::Spooled(last)) if last.end == start => last.end += len,
            _ => self.earlier.push_back(Piece::Spooled(start..start + len)),
        }
        self.buffer_start += (self.buffer.len() + more.len()) as u64;
        self.sent -= sent;
        self.buffer.clear();
        Ok(())
    }

    /// Whether replies should be sent or spooled before the next command runs.
    #[inline]
    pub fn is_long(&self) -> bool {
        self.buffer.len() > LONG_LEN || self.is_spool_full()
    }

    #[inline]
    fn is_spool_full(&self) -> bool {
        self.spool.as_ref().is_some_and(|spool| spool.size() > SPOOLED_MAX)
    }

    /// Spools replies that the client is not reading, and tells whether that was possible.
    pub fn spool_unsent(&mut self) -> bool {
        !self.is_spool_full() && self.spool_buffer(&[], Share::Eighth).is_ok()
    }

    /// Frees all memory but about `kept_max` bytes of replies, if the disk has space for the rest.
    pub fn shed(&mut self, kept_max: usize) {
        if let Some(Piece::Loaded(bytes, start)) = self.earlier.front() {
            let sent = std::mem::take(&mut self.sent) as u64;
            self.earlier[0] = Piece::Spooled(start + sent..start + bytes.len() as u64);
        }
        if self.buffer.len() > kept_max && !self.is_spool_full() {
            let _ = self.spool_buffer(&[], Share::Eighth);
        }
        self.buffer.shrink_to_fit();
    }

    #[inline]
    pub fn memory(&self) -> usize {
        let loaded = match self.earlier.front() {
            Some(Piece::Loaded(bytes, _)) => bytes.len(),
            _ => 0,
        };
        self.buffer.capacity() + loaded
    }

    pub fn unsent_len(&self) -> u64 {
        let earlier: u64 = self.earlier.iter().map(Piece::len).sum();
        earlier + self.buffer.len() as u64 - self.sent as u64
    }

    #[inline]
    pub fn usage(&self) -> Usage {
        let (unsent, spooled_pieces) = (self.unsent_len() as usize, self.earlier.len());
        let buffered = unsent.min(self.buffer.len());
        let capacity = self.buffer.capacity();
        Usage { buffered, capacity, spooled: unsent - buffered, spooled_pieces }
    }

    /// Takes all that was written to an output which neither spools nor sends.
    pub fn take_buffer(&mut self) -> Vec<u8> {
        debug_assert!(self.earlier.is_empty() && self.sent == 0);
        std::mem::take(&mut self.buffer)
    }

    /// The next bytes to send; empty once all are sent.
    pub fn unsent(&mut self) -> io::Result<&[u8]> {
        while self.earlier.pop_front_if(|piece| piece.len() == 0).is_some() {}
        if let (Some(Piece::Spooled(range)), Some(spool)) =
            (self.earlier.front_mut(), &mut self.spool)
        {
            let mut bytes = vec![0; (range.end - range.start).min(LONG_LEN as u64) as usize];
            let start = range.start;
            spool.release(start);
            spool.read(&mut bytes, start)?;
            range.start += bytes.len() as u64;
            self.earlier.push_front(Piece::Loaded(bytes, start));
        }
        Ok(match self.earlier.front() {
            Some(Piece::Held(bytes) | Piece::Loaded(bytes, _)) => &bytes[self.sent..],
            _ => {
                self.spool = None;
                &self.buffer[self.sent..]
            }
        })
    }

    /// Notes that `len` bytes of [`ReplyBuffer::unsent`] were sent.
    pub fn advance(&mut self, len: usize) {
        self.sent += len;
        if self.earlier.pop_front_if(|piece| piece.len() == self.sent as u64).is_some() {
            self.sent = 0;
        } else if self.earlier.is_empty() && self.sent == self.buffer.len() {
            self.buffer_start += std::mem::take(&mut self.sent) as u64;
            self.buffer.clear();
            if self.buffer.capacity() > KEPT_LEN_MAX {
                self.buffer = Vec::new();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spooling_never_changes_what_is_sent() {
        let directory = tempfile::tempdir().unwrap();
        let (mut output, mut rng) =
            (ReplyBuffer::new(directory.path()), fastrand::Rng::with_seed(3));
        let (mut expected, mut received) = (Vec::new(), Vec::new());
        let mut send = |output: &mut ReplyBuffer, most: usize| {
            let bytes = output.unsent().unwrap();
            let len = bytes.len().min(most);
            received.extend_from_slice(&bytes[..len]);
            output.advance(len);
            len
        };
        for _ in 0..120 {
            let (mark, start) = (output.begin_reply(true), expected.len());
            for _ in 0..rng.usize(..4) {
                let bytes = vec![rng.u8(..); *rng.choice(&[1, 900, 70_000, 1_100_000]).unwrap()];
                output.push(&bytes);
                expected.extend_from_slice(&bytes);
            }
            match rng.u8(..5) {
                0 => {
                    output.discard_since(mark);
                    expected.truncate(start);
                }
                1 => {
                    output.insert_at(mark, b"head");
                    expected.splice(start..start, *b"head");
                }
                2 => assert!(output.spool_unsent()),
                3 => output.shed(1000),
                _ => {}
            }
            for _ in 0..rng.usize(..25) {
                send(&mut output, rng.usize(1..200_000));
            }
        }
        while send(&mut output, usize::MAX) > 0 {}
        assert!(received == expected);
    }
}
