//! The incremental request parser.
//!
//! ```text
//! buffer: | parsed requests | the partial request              | spare capacity
//!                           ^ partial_start    ^ cursor
//! ```
//!
//! Arguments stay where they were read. Bytes before the cursor are never looked at again, and
//! memory grows with the bytes that arrive, never with a length that is only declared.
//!
//! Like Redis, the parser skips the byte after a header's CR and the two after a bulk unseen.

use std::ops::Range;

use memchr::memchr;

use super::{ProtocolError, Request, Span};
use crate::number::parse_i64;
use crate::words;

const LINE_BYTES_MAX: usize = 64 << 10;
const BULK_BYTES_MAX: usize = 512 << 20;
const REQUEST_BYTES_MAX: usize = 1 << 30;
const ARGUMENTS_MAX: i64 = i32::MAX as i64;
const UNAUTHENTICATED_REQUEST_BYTES_MAX: usize = 4 << 10;
const UNAUTHENTICATED_ARGUMENTS_MAX: i64 = 10;

const READ_BYTES_MIN: usize = 16 << 10;
const READ_BYTES_MAX: usize = 64 << 10;
/// A buffer that has grown past this is shrunk once its requests have run.
const RETAINED_BYTES_MAX: usize = 2 * READ_BYTES_MAX;

/// What the parser expects at the cursor. `left` counts the arguments still to come.
#[derive(Clone, Copy)]
enum State {
    Request,
    BulkHeader { left: usize },
    Bulk { left: usize, length: usize },
    Failed(ProtocolError),
}

/// The bytes read from one connection, and the requests found in them.
pub struct RequestQueue {
    buffer: Vec<u8>,
    /// The arguments of the parsed requests, then those of the partial one.
    spans: Vec<Span>,
    /// For each parsed request, where its arguments end in `spans`.
    request_ends: Vec<usize>,
    partial_start: usize,
    cursor: usize,
    /// How many bytes after the cursor are known not to end the line.
    searched: usize,
    state: State,
    /// The bytes of the partial request that were set aside, and whether its end has arrived since.
    aside: usize,
    is_aside_whole: bool,
    read_bytes: usize,
    read_bytes_max: usize,
    authenticated: bool,
    bulk_bytes_max: usize,
    request_bytes_max: usize,
}

impl Default for RequestQueue {
    fn default() -> Self {
        Self {
            buffer: Vec::new(),
            spans: Vec::new(),
            request_ends: Vec::new(),
            partial_start: 0,
            cursor: 0,
            searched: 0,
            state: State::Request,
            aside: 0,
            is_aside_whole: false,
            read_bytes: READ_BYTES_MIN,
            read_bytes_max: READ_BYTES_MAX,
            authenticated: true,
            bulk_bytes_max: BULK_BYTES_MAX,
            request_bytes_max: REQUEST_BYTES_MAX,
        }
    }
}

impl RequestQueue {
    /// The buffer, with spare capacity to read into. The caller may only append.
    pub fn input(&mut self) -> &mut Vec<u8> {
        let held = self.buffer.len();
        if !self.authenticated {
            self.buffer
                .reserve_exact(UNAUTHENTICATED_REQUEST_BYTES_MAX.saturating_sub(held).max(1));
            return &mut self.buffer;
        }
        let read_bytes = self.read_bytes.min(self.read_bytes_max);
        // Slack of a quarter keeps the tail of a split request from forcing a reallocation.
        if self.buffer.capacity() - held < read_bytes / 4 * 3 {
            let growth = match self.state {
                // Stop doubling at the end of a large bulk. Growth stays proportional to what came
                // before that bulk, so a request of many bulks is not copied once for each.
                State::Bulk { length, .. } => {
                    let missing = (self.cursor + length).saturating_sub(held);
                    held.min((missing + read_bytes).max(self.cursor / 2))
                }
                _ => held,
            };
            self.buffer.reserve_exact(growth.max(read_bytes));
        }
        &mut self.buffer
    }

    /// Parses every complete request in the buffer. Those before an error stay available.
    ///
    /// An unauthenticated client's requests are parsed one at a time, since each may be the `AUTH`
    /// that lifts the limits for the next.
    pub fn parse(&mut self) -> Result<(), ProtocolError> {
        if !self.authenticated {
            return self.parse_unauthenticated();
        }
        if !self.buffer.is_empty() && self.buffer.len() == self.buffer.capacity() {
            self.read_bytes = (self.read_bytes * 2).min(READ_BYTES_MAX);
        }
        while self.parse_request()? {}
        Ok(())
    }

    /// Parses only the request that was restored, so that its memory can be freed before the next one
    /// runs. An `EXEC` would read a second copy back.
    pub fn parse_restored(&mut self) -> Result<(), ProtocolError> {
        while self.is_empty() && self.parse_request()? {}
        Ok(())
    }

    /// Sets the longest argument and the longest request.
    #[inline]
    pub fn set_limits(&mut self, bulk_bytes: usize, request_bytes: usize) {
        self.bulk_bytes_max = bulk_bytes;
        self.request_bytes_max = request_bytes;
    }

    /// Sets how much [`RequestQueue::input`] makes room for at once.
    #[inline]
    pub fn set_read_max(&mut self, bytes: usize) {
        self.read_bytes_max = bytes;
    }

    /// Hands `keep` the partial request as far as it is parsed, and then frees that. There must be
    /// no parsed requests. Parsing goes on, but only to find the request's end.
    pub fn set_aside<E>(&mut self, keep: impl FnOnce(&[u8]) -> Result<(), E>) -> Result<(), E> {
        debug_assert!(self.is_empty());
        let mut len = self.cursor;
        let mut state = self.state;
        if let State::Bulk { length, .. } = &mut state {
            let arrived = (self.buffer.len() - len).min(*length);
            len += arrived;
            *length -= arrived;
        }
        if len > 0 && self.authenticated {
            keep(&self.buffer[..len])?;
            self.buffer.drain(..len);
            self.state = state;
            self.partial_start = 0;
            self.cursor = 0;
            self.aside += len;
            self.spans = Vec::new();
            shrink(&mut self.buffer);
        }
        Ok(())
    }

    /// The first argument of the partial request, once that has arrived.
    pub fn partial_name(&self) -> Option<&[u8]> {
        self.spans.get(self.parsed_spans()).map(|span| &self.buffer[span.clone()])
    }

    /// Discards much of a long partial request, for a reader that only skims. Its first `count`
    /// arguments stay, each with at least its first and its last `count` bytes.
    pub fn abridge(&mut self, count: usize) {
        let kept_spans = self.parsed_spans() + count;
        if self.spans.len() > kept_spans {
            self.spans.truncate(kept_spans);
            let kept_end = self.spans.last().map_or(0, |span| span.end);
            self.buffer.drain(kept_end..self.cursor);
            self.cursor = kept_end;
        }
        if let State::Bulk { length, .. } = &mut self.state {
            let end = length.saturating_sub(count).min(self.buffer.len() - self.cursor);
            if end > count {
                self.buffer.drain(self.cursor + count..self.cursor + end);
                *length -= end - count;
            }
        }
    }

    /// Whether parsing has reached the end of a request that was set aside.
    #[inline]
    pub fn needs_restoring(&self) -> bool {
        self.is_aside_whole
    }

    /// Has `read` fill in all that was set aside, so that the request can be parsed again.
    pub fn restore<E>(&mut self, read: impl FnOnce(&mut [u8]) -> Result<(), E>) -> Result<(), E> {
        let mut whole = vec![0; self.aside + self.buffer.len()];
        let (start, rest) = whole.split_at_mut(self.aside);
        read(start)?;
        rest.copy_from_slice(&self.buffer);
        self.buffer = whole;
        self.aside = 0;
        self.is_aside_whole = false;
        self.state = State::Request;
        self.spans = Vec::new();
        self.advance_to(0);
        Ok(())
    }

    fn parse_unauthenticated(&mut self) -> Result<(), ProtocolError> {
        while self.is_empty() && self.parse_request()? {}
        let partial_bytes = self.buffer.len() - self.partial_start;
        if self.is_empty() && partial_bytes >= UNAUTHENTICATED_REQUEST_BYTES_MAX {
            return Err(ProtocolError::UnauthenticatedLength);
        }
        Ok(())
    }

    /// The number of parsed requests. None of them is empty.
    #[inline]
    pub fn len(&self) -> usize {
        self.request_ends.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.request_ends.is_empty()
    }

    /// A parsed request. Panics unless `index < self.len()`.
    #[inline]
    pub fn get(&self, index: usize) -> Request<'_> {
        let first = index.checked_sub(1).map_or(0, |previous| self.request_ends[previous]);
        Request { bytes: &self.buffer, spans: &self.spans[first..self.request_ends[index]] }
    }

    /// The bytes of parsed requests as they arrived, with any empty ones before each. Inline requests
    /// are decoded in place, so this is only for a peer that sends none.
    pub fn bytes_of(&self, requests: Range<usize>) -> &[u8] {
        &self.buffer[self.end_of(requests.start)..self.end_of(requests.end)]
    }

    /// Where the first `count` requests end, if the last of them ends with a bulk.
    fn end_of(&self, count: usize) -> usize {
        let last = count.checked_sub(1).map(|index| &self.spans[self.request_ends[index] - 1]);
        last.map_or(0, |span| (span.end + 2).min(self.partial_start))
    }

    /// Forgets the first `count` requests, whose bytes are those of [`RequestQueue::bytes_of`].
    pub fn forget(&mut self, count: usize) {
        let Some(last) = count.checked_sub(1) else { return };
        let consumed = self.end_of(count);
        let spans = self.request_ends[last];
        self.request_ends.drain(..count);
        for end in &mut self.request_ends {
            *end -= spans;
        }
        self.partial_start -= consumed;
        self.drop_front(consumed, spans);
    }

    /// Forgets the parsed requests, keeps a partial one, and gives back oversized buffers.
    pub fn clear(&mut self) {
        let consumed = std::mem::take(&mut self.partial_start);
        if consumed == 0 {
            return;
        }
        let spans = self.parsed_spans();
        self.request_ends.clear();
        self.drop_front(consumed, spans);
    }

    fn drop_front(&mut self, consumed: usize, spans: usize) {
        self.buffer.drain(..consumed);
        self.cursor -= consumed;
        self.spans.drain(..spans);
        for span in &mut self.spans {
            *span = span.start - consumed..span.end - consumed;
        }
        shrink(&mut self.buffer);
        shrink(&mut self.spans);
        shrink(&mut self.request_ends);
    }

    /// Frees what the buffers have to spare. One that is mostly full stays, so growth stays linear.
    pub fn shrink(&mut self) {
        fn fit<T>(items: &mut Vec<T>) {
            if items.len() < items.capacity() / 4 {
                items.shrink_to_fit();
            }
        }
        fit(&mut self.buffer);
        fit(&mut self.spans);
        fit(&mut self.request_ends);
    }

    /// Until a client is authenticated, it may send only 10 arguments, and 4 KB in a request.
    #[inline]
    pub fn set_authenticated(&mut self, authenticated: bool) {
        self.authenticated = authenticated;
    }

    /// The bytes that were read and not yet cleared.
    pub fn buffered_bytes(&self) -> usize {
        self.buffer.len()
    }

    /// The bytes that are allocated for input, and for the table of its arguments.
    #[inline]
    pub fn capacities(&self) -> (usize, usize) {
        (self.buffer.capacity(), self.spans.capacity() * size_of::<Span>())
    }

    fn parsed_spans(&self) -> usize {
        self.request_ends.last().copied().unwrap_or(0)
    }

    /// Continues the partial request. Returns whether it is now complete.
    fn parse_request(&mut self) -> Result<bool, ProtocolError> {
        loop {
            self.state = match self.state {
                State::Request => match self.buffer.get(self.cursor) {
                    None => return Ok(false),
                    Some(b'*') => match self.parse_count()? {
                        Some(left) => State::BulkHeader { left },
                        None => return Ok(false),
                    },
                    Some(_) => return self.parse_inline(),
                },
                State::BulkHeader { left: 0 } if self.aside > 0 => {
                    self.is_aside_whole = true;
                    return Ok(false);
                }
                State::BulkHeader { left: 0 } => {
                    self.finish_request();
                    return Ok(true);
                }
                State::BulkHeader { left } => match self.parse_length()? {
                    Some(length) => State::Bulk { left, length },
                    None => return Ok(false),
                },
                State::Bulk { left, length } => {
                    let end = self.cursor + length;
                    if self.buffer.len() < end + 2 {
                        return Ok(false);
                    }
                    self.spans.push(self.cursor..end);
                    self.cursor = end + 2;
                    State::BulkHeader { left: left - 1 }
                }
                State::Failed(error) => return Err(error),
            };
        }
    }

    fn finish_request(&mut self) {
        if self.spans.len() > self.parsed_spans() {
            self.request_ends.push(self.spans.len());
        }
        self.partial_start = self.cursor;
        self.state = State::Request;
    }

    fn parse_inline(&mut self) -> Result<bool, ProtocolError> {
        let Some(end) = self.find_line_end(b'\n', ProtocolError::InlineTooLong)? else {
            return Ok(false);
        };
        let start = self.cursor;
        let words_max =
            if self.authenticated { ARGUMENTS_MAX } else { UNAUTHENTICATED_ARGUMENTS_MAX };
        let mut count = 0;
        let split = words::split_in_place(&mut self.buffer[start..end], |word| {
            count += 1;
            if count <= words_max {
                self.spans.push(start + word.start..start + word.end);
            }
        });
        if split.is_err() || count > words_max {
            let error = split
                .map_or(ProtocolError::UnbalancedQuotes, |()| ProtocolError::UnauthenticatedCount);
            // The line is half decoded, so reading it again could find a different request.
            self.state = State::Failed(error);
            return Err(error);
        }
        self.advance_to(end + 1);
        self.finish_request();
        Ok(true)
    }

    /// Consumes `*count`. A negative count is an empty request.
    #[inline]
    fn parse_count(&mut self) -> Result<Option<usize>, ProtocolError> {
        let Some((count, next)) = self.peek_header(ProtocolError::CountLineTooLong)? else {
            return Ok(None);
        };
        let count =
            count.filter(|&count| count <= ARGUMENTS_MAX).ok_or(ProtocolError::InvalidCount)?;
        if !self.authenticated && count > UNAUTHENTICATED_ARGUMENTS_MAX {
            return Err(ProtocolError::UnauthenticatedCount);
        }
        self.advance_to(next);
        Ok(Some(count.max(0) as usize))
    }

    /// Consumes `$length`.
    #[inline]
    fn parse_length(&mut self) -> Result<Option<usize>, ProtocolError> {
        let Some((length, next)) = self.peek_header(ProtocolError::LengthLineTooLong)? else {
            return Ok(None);
        };
        let marker = self.buffer[self.cursor];
        if marker != b'$' {
            return Err(ProtocolError::ExpectedBulk(marker));
        }
        let length = length
            .and_then(|length| usize::try_from(length).ok())
            .filter(|&length| length <= self.bulk_bytes_max)
            .ok_or(ProtocolError::InvalidLength)?;
        if !self.authenticated
            && next + length + 2 - self.partial_start > UNAUTHENTICATED_REQUEST_BYTES_MAX
        {
            return Err(ProtocolError::UnauthenticatedLength);
        }
        if self.aside + next + length - self.partial_start > self.request_bytes_max {
            return Err(ProtocolError::RequestTooBig);
        }
        self.advance_to(next);
        Ok(Some(length))
    }

    /// Once the header line at the cursor is complete: its number, if valid, and where it ends.
    #[inline(always)]
    fn peek_header(
        &mut self,
        too_long: ProtocolError,
    ) -> Result<Option<(Option<i64>, usize)>, ProtocolError> {
        let digit = |byte: u8| i64::from(byte - b'0');
        // Nearly every header has one or two digits.
        match self.buffer[self.cursor..] {
            [b'$' | b'*', ones @ b'0'..=b'9', b'\r', _, ..] => {
                return Ok(Some((Some(digit(ones)), self.cursor + 4)));
            }
            [b'$' | b'*', tens @ b'1'..=b'9', ones @ b'0'..=b'9', b'\r', _, ..] => {
                return Ok(Some((Some(digit(tens) * 10 + digit(ones)), self.cursor + 5)));
            }
            _ => {}
        }
        let end = self.find_line_end(b'\r', too_long)?.filter(|end| end + 2 <= self.buffer.len());
        Ok(end.map(|end| (self.buffer.get(self.cursor + 1..end).and_then(parse_i64), end + 2)))
    }

    fn find_line_end(
        &mut self,
        terminator: u8,
        too_long: ProtocolError,
    ) -> Result<Option<usize>, ProtocolError> {
        let unsearched = &self.buffer[self.cursor + self.searched..];
        let found = memchr(terminator, unsearched);
        self.searched += found.unwrap_or(unsearched.len());
        if self.searched > LINE_BYTES_MAX {
            return Err(too_long);
        }
        Ok(found.map(|_| self.cursor + self.searched))
    }

    fn advance_to(&mut self, position: usize) {
        self.cursor = position;
        self.searched = 0;
    }
}

fn shrink<T>(items: &mut Vec<T>) {
    if items.capacity() * size_of::<T>() > RETAINED_BYTES_MAX {
        items.shrink_to(items.len() + READ_BYTES_MAX / size_of::<T>());
    }
}
