//! Requests: the argument lists that clients send, and their parser.

mod queue;
#[cfg(test)]
mod tests;

use std::ops::{Range, RangeBounds};
use std::{fmt, io};

pub use queue::RequestQueue;

use crate::reply::{Protocol, ReplyWriter};

/// Why a connection's input cannot be read any further. Displays as Redis's text after `ERR `.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ProtocolError {
    #[error("Protocol error: too big inline request")]
    InlineTooLong,
    #[error("Protocol error: unbalanced quotes in request")]
    UnbalancedQuotes,
    #[error("Protocol error: too big mbulk count string")]
    CountLineTooLong,
    #[error("Protocol error: invalid multibulk length")]
    InvalidCount,
    #[error("Protocol error: unauthenticated multibulk length")]
    UnauthenticatedCount,
    #[error("Protocol error: too big bulk count string")]
    LengthLineTooLong,
    #[error("Protocol error: expected '$', got '{}'", within_line(*.0))]
    ExpectedBulk(u8),
    #[error("Protocol error: invalid bulk length")]
    InvalidLength,
    #[error("Protocol error: unauthenticated bulk length")]
    UnauthenticatedLength,
    #[error("Protocol error: too big request")]
    RequestTooBig,
}

/// A line break would end the error reply early.
fn within_line(byte: u8) -> char {
    if matches!(byte, b'\r' | b'\n') { ' ' } else { char::from(byte) }
}

/// A header with ten digits, and the line end after a word.
const FRAMING_MAX: usize = 15;

/// Appends a request as clients and primaries send it.
pub fn encode<'w>(words: impl Iterator<Item = &'w [u8]> + Clone, bytes: &mut Vec<u8>) {
    let (count, len) = words.clone().fold((0, 0), |(count, len), it| (count + 1, len + it.len()));
    // Growing after a huge word would copy it.
    bytes.reserve(len + FRAMING_MAX * (count + 1));
    let mut writer = (Protocol::Resp2, std::mem::take(bytes));
    writer.array(count as u64);
    for word in words {
        writer.bulk(word);
    }
    *bytes = writer.1;
}

/// Like [`encode`], for a request that is too large to copy in memory.
pub fn write<'w>(
    words: impl Iterator<Item = &'w [u8]> + Clone,
    file: &mut dyn io::Write,
) -> io::Result<()> {
    write!(file, "*{}\r\n", words.clone().count())?;
    for word in words {
        write!(file, "${}\r\n", word.len())?;
        file.write_all(word)?;
        file.write_all(b"\r\n")?;
    }
    Ok(())
}

/// Where one argument lies in a buffer.
type Span = Range<usize>;

/// A borrowed list of arguments. In a whole request, the first is the command's name.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    bytes: &'a [u8],
    spans: &'a [Span],
}

impl<'a> Request<'a> {
    #[inline]
    pub fn len(&self) -> usize {
        self.spans.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.spans.is_empty()
    }

    #[inline]
    pub fn get(&self, index: usize) -> Option<&'a [u8]> {
        self.spans.get(index).map(|span| &self.bytes[span.clone()])
    }

    #[inline]
    pub fn iter(
        &self,
    ) -> impl ExactSizeIterator<Item = &'a [u8]> + DoubleEndedIterator + Clone + use<'a> {
        let bytes = self.bytes;
        self.spans.iter().map(move |span| &bytes[span.clone()])
    }

    /// Some of the arguments. Panics if the range is out of bounds, as slicing does.
    #[inline]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Request<'a> {
        let bounds = (range.start_bound().cloned(), range.end_bound().cloned());
        Request { bytes: self.bytes, spans: &self.spans[bounds] }
    }

    /// The bytes that [`encode`] makes of it.
    pub fn encoded_len(&self) -> usize {
        let header = |number: usize| number.checked_ilog10().unwrap_or(0) as usize + 4;
        header(self.len())
            + self.iter().map(|word| header(word.len()) + word.len() + 2).sum::<usize>()
    }

    /// No less than [`Request::encoded_len`], and found in constant time.
    #[inline]
    pub fn encoded_len_bound(&self) -> usize {
        let ends = self.spans.first().zip(self.spans.last());
        let words = ends.map_or(0, |(first, last)| last.end.saturating_sub(first.start));
        words + FRAMING_MAX * (self.len() + 1)
    }

    pub fn to_owned(&self) -> OwnedRequest {
        let mut owned = OwnedRequest {
            bytes: Vec::with_capacity(self.spans.iter().map(Span::len).sum()),
            spans: Vec::with_capacity(self.len()),
        };
        for argument in self.iter() {
            owned.push(argument);
        }
        owned
    }
}

impl fmt::Debug for Request<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_list().entries(self.iter().map(String::from_utf8_lossy)).finish()
    }
}

/// A list of arguments that outlives the connection's buffer.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct OwnedRequest {
    bytes: Vec<u8>,
    spans: Vec<Span>,
}

impl OwnedRequest {
    pub fn clear(&mut self) {
        self.bytes.clear();
        self.spans.clear();
    }

    pub fn push(&mut self, argument: &[u8]) {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(argument);
        self.spans.push(start..self.bytes.len());
    }

    #[inline]
    pub fn as_request(&self) -> Request<'_> {
        Request { bytes: &self.bytes, spans: &self.spans }
    }

    /// The heap memory that this holds.
    pub fn size_bytes(&self) -> usize {
        self.bytes.capacity() + self.spans.capacity() * size_of::<Span>()
    }
}

impl<A: AsRef<[u8]>> FromIterator<A> for OwnedRequest {
    fn from_iter<I: IntoIterator<Item = A>>(arguments: I) -> Self {
        let mut request = Self::default();
        for argument in arguments {
            request.push(argument.as_ref());
        }
        request
    }
}
