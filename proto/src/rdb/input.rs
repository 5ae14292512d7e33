//! Reading lengths and strings. A buffer grows only by bytes that have arrived.

use std::io::{self, BufRead};

use super::error::Problem;
use super::lzf::Inflater;
use super::{CHECKSUM, Checksum};

/// The longest piece in which a string is passed on.
pub(super) const PIECE_LEN_MAX: usize = 64 << 10;

/// The longest string that is read whole. Redis keeps its packed nodes below this.
const WHOLE_LEN_MAX: u64 = 1 << 30;

pub(super) struct Input<R> {
    source: R,
    /// How much of the source's buffer has been read, and its length. It is consumed in one go,
    /// since the checksum is much faster over long stretches.
    used: usize,
    buffered: usize,
    consumed: u64,
    checksum: Option<Checksum>,
}

/// A string whose bytes are yet to be read.
enum Unread {
    Plain { len: u64 },
    Integer(i32),
    Compressed(Inflater),
}

impl<R: BufRead> Input<R> {
    pub fn new(source: R) -> Self {
        Self { source, used: 0, buffered: 0, consumed: 0, checksum: None }
    }

    pub fn with_checksum(source: R) -> Self {
        Self { checksum: Some(Checksum::new(CHECKSUM)), ..Self::new(source) }
    }

    pub fn offset(&self) -> u64 {
        self.consumed + self.used as u64
    }

    /// Adds the bytes that have been read to the checksum, and removes them from the source.
    pub fn consume(&mut self) -> Result<(), Problem> {
        if let Some(checksum) = self.checksum.as_mut().filter(|_| self.used > 0) {
            checksum.update(&self.source.fill_buf()?[..self.used]);
        }
        self.source.consume(self.used);
        self.consumed = self.offset();
        self.used = 0;
        self.buffered = 0;
        Ok(())
    }

    /// The checksum of all that has been read.
    pub fn end_checksum(&mut self) -> Result<u64, Problem> {
        self.consume()?;
        Ok(self.checksum.take().map_or(0, |checksum| checksum.finalize()))
    }

    #[cold]
    fn refill(&mut self) -> Result<(), Problem> {
        self.consume()?;
        self.buffered = loop {
            match self.source.fill_buf() {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                buffer => break buffer?.len(),
            }
        };
        if self.buffered == 0 { Err(Problem::CutOff) } else { Ok(()) }
    }

    /// Reads at least one byte, and at most `most`.
    #[inline]
    pub fn some(&mut self, most: u64) -> Result<&[u8], Problem> {
        if self.used == self.buffered {
            self.refill()?;
        }
        let start = self.used;
        self.used += most.min((self.buffered - start) as u64) as usize;
        Ok(&self.source.fill_buf()?[start..self.used])
    }

    #[inline]
    pub fn byte(&mut self) -> Result<u8, Problem> {
        Ok(self.some(1)?[0])
    }

    #[inline]
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], Problem> {
        let mut bytes = [0; N];
        let mut filled = 0;
        while filled < N {
            let piece = self.some((N - filled) as u64)?;
            bytes[filled..][..piece.len()].copy_from_slice(piece);
            filled += piece.len();
        }
        Ok(bytes)
    }

    /// Appends the next `len` bytes.
    #[inline]
    pub fn append(&mut self, mut len: u64, bytes: &mut Vec<u8>) -> Result<(), Problem> {
        while len > 0 {
            let piece = self.some(len)?;
            bytes.extend_from_slice(piece);
            len -= piece.len() as u64;
        }
        Ok(())
    }

    /// Unix milliseconds, or `None` for the -1 that stands for no time.
    pub fn time(&mut self) -> Result<Option<u64>, Problem> {
        let time = i64::from_le_bytes(self.array()?);
        Ok((time != -1).then_some(time.max(0) as u64))
    }

    #[inline]
    pub fn length(&mut self) -> Result<u64, Problem> {
        let marker = self.byte()?;
        self.length_after(marker)
    }

    pub fn skip_lengths(&mut self, count: usize) -> Result<(), Problem> {
        (0..count).try_for_each(|_| self.length().map(drop))
    }

    #[inline]
    fn length_after(&mut self, marker: u8) -> Result<u64, Problem> {
        Ok(match marker {
            ..0x40 => marker.into(),
            0x40..0x80 => u16::from_be_bytes([marker & 0x3f, self.byte()?]).into(),
            0x80 => u32::from_be_bytes(self.array()?).into(),
            0x81 => u64::from_be_bytes(self.array()?),
            _ => return Err(Problem::Damaged("a length is malformed")),
        })
    }

    #[inline]
    fn unread(&mut self) -> Result<Unread, Problem> {
        Ok(match self.byte()? {
            0xc0 => Unread::Integer(i8::from_le_bytes(self.array()?).into()),
            0xc1 => Unread::Integer(i16::from_le_bytes(self.array()?).into()),
            0xc2 => Unread::Integer(i32::from_le_bytes(self.array()?)),
            0xc3 => Unread::Compressed(Inflater::new(self.length()?, self.length()?)),
            marker => Unread::Plain { len: self.length_after(marker)? },
        })
    }

    /// Reads a whole string into `buffer`.
    #[inline]
    pub fn string<'b>(&mut self, buffer: &'b mut Vec<u8>) -> Result<&'b [u8], Problem> {
        buffer.clear();
        match self.unread()? {
            Unread::Plain { len } | Unread::Compressed(Inflater { left: len, .. })
                if len > WHOLE_LEN_MAX =>
            {
                return Err(Problem::Damaged("a name or an element is over 1 GB long"));
            }
            Unread::Plain { len } => self.append(len, buffer)?,
            Unread::Integer(number) => buffer.extend(itoa::Buffer::new().format(number).bytes()),
            Unread::Compressed(mut inflater) => _ = inflater.fill(self, buffer, usize::MAX)?,
        }
        Ok(buffer)
    }

    pub fn owned_string(&mut self) -> Result<Vec<u8>, Problem> {
        let mut bytes = Vec::new();
        self.string(&mut bytes)?;
        Ok(bytes)
    }

    /// Passes a string of any length to `visit` in pieces, each with whether it is the last.
    pub fn pieces<E: From<Problem>>(
        &mut self,
        buffer: &mut Vec<u8>,
        mut visit: impl FnMut(&[u8], bool) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut pieces = self.string_reader(buffer)?;
        while !pieces.is_last {
            pieces.advance()?;
            visit(&pieces.buffer[pieces.start..], pieces.is_last)?;
        }
        Ok(())
    }

    /// Starts reading a string of any length, a piece at a time.
    #[inline]
    pub fn string_reader<'a>(
        &'a mut self,
        buffer: &'a mut Vec<u8>,
    ) -> Result<Pieces<'a, R>, Problem> {
        buffer.clear();
        let rest = self.unread()?;
        Ok(Pieces { input: self, buffer, rest, start: 0, is_last: false, problem: None })
    }
}

/// A string that is being read.
pub(super) struct Pieces<'a, R> {
    input: &'a mut Input<R>,
    /// The current piece is from `start` on.
    buffer: &'a mut Vec<u8>,
    start: usize,
    is_last: bool,
    rest: Unread,
    /// Why a call of [`io::Read::read`] has failed.
    problem: Option<Problem>,
}

impl<R: BufRead> Pieces<'_, R> {
    #[inline]
    fn advance(&mut self) -> Result<(), Problem> {
        let kept =
            if matches!(self.rest, Unread::Compressed(_)) { Inflater::WINDOW_LEN } else { 0 };
        self.buffer.drain(..self.buffer.len().saturating_sub(kept));
        self.start = self.buffer.len();
        self.is_last = match &mut self.rest {
            Unread::Integer(number) => {
                self.buffer.extend(itoa::Buffer::new().format(*number).bytes());
                true
            }
            Unread::Plain { len } => {
                self.input.append(PIECE_LEN_MAX.min(*len as usize) as u64, self.buffer)?;
                *len -= self.buffer.len() as u64;
                *len == 0
            }
            Unread::Compressed(inflater) => {
                inflater.fill(self.input, self.buffer, self.start + PIECE_LEN_MAX)?
            }
        };
        Ok(())
    }

    /// Gives the reason for which reading has failed, if it has.
    pub fn finish(self) -> Result<(), Problem> {
        self.problem.map_or(Ok(()), Err)
    }
}

impl<R: BufRead> io::Read for Pieces<'_, R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        while self.start == self.buffer.len() && !self.is_last && self.problem.is_none() {
            self.problem = self.advance().err();
        }
        if self.problem.is_some() {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let len = (&self.buffer[self.start..]).read(out)?;
        self.start += len;
        Ok(len)
    }
}
