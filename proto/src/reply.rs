//! Replies, in RESP2 and RESP3. A command states the richest type; RESP2 gets Redis's fallback.

use crate::number::format_f64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Protocol {
    #[default]
    Resp2,
    Resp3,
}

/// A reply that is followed by its elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Aggregate {
    Array,
    Set,
    Push,
    /// Counted in pairs.
    Map,
    /// Counted in pairs, each begun by [`ReplyWriter::pair`]: nested in RESP3, flat in RESP2.
    Pairs,
}

impl Aggregate {
    /// The line that announces `len` elements.
    pub fn header(self, protocol: Protocol, len: u64) -> Line {
        match (protocol, self) {
            (Protocol::Resp2, Self::Map | Self::Pairs) => Line::new(b'*', len * 2),
            (Protocol::Resp2, _) | (_, Self::Array | Self::Pairs) => Line::new(b'*', len),
            (_, Self::Set) => Line::new(b'~', len),
            (_, Self::Push) => Line::new(b'>', len),
            (_, Self::Map) => Line::new(b'%', len),
        }
    }
}

/// A type marker, a number and the line end.
pub struct Line {
    bytes: [u8; 24],
    len: usize,
}

impl Line {
    /// The line that announces a bulk string of `len` bytes.
    #[inline]
    pub fn bulk_header(len: u64) -> Self {
        Self::new(b'$', len)
    }

    #[inline]
    fn new(marker: u8, number: impl itoa::Integer) -> Self {
        let mut digits = itoa::Buffer::new();
        let digits = digits.format(number).as_bytes();
        let mut bytes = [marker; 24];
        let end = 1 + digits.len();
        bytes[1..end].copy_from_slice(digits);
        bytes[end..end + 2].copy_from_slice(b"\r\n");
        Self { bytes, len: end + 2 }
    }
}

impl std::ops::Deref for Line {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

/// Encodes replies into whatever receives the bytes.
pub trait ReplyWriter {
    fn protocol(&self) -> Protocol;

    fn raw(&mut self, bytes: &[u8]);

    fn is_resp3(&self) -> bool {
        self.protocol() == Protocol::Resp3
    }

    fn ok(&mut self) {
        self.raw(b"+OK\r\n");
    }

    fn status(&mut self, text: impl AsRef<[u8]>) {
        text_line(self, b"+", text.as_ref());
    }

    /// `text` begins with its code, such as `ERR`.
    fn error(&mut self, text: impl AsRef<[u8]>) {
        self.note_error(text.as_ref());
        text_line(self, b"-", text.as_ref());
    }

    /// Lets a writer count errors. It is called before each one is written.
    fn note_error(&mut self, _text: &[u8]) {}

    fn integer(&mut self, number: impl itoa::Integer) {
        self.raw(&Line::new(b':', number));
    }

    /// The integer 1 or 0, in both protocols.
    fn flag(&mut self, is_set: bool) {
        self.raw(if is_set { b":1\r\n" } else { b":0\r\n" });
    }

    #[inline]
    fn bulk(&mut self, bytes: impl AsRef<[u8]>) {
        let bytes = bytes.as_ref();
        self.begin_bulk(bytes.len() as u64);
        self.raw(bytes);
        self.end_bulk();
    }

    /// Starts a bulk string whose `len` bytes follow through [`ReplyWriter::raw`].
    #[inline(always)]
    fn begin_bulk(&mut self, len: u64) {
        // Short strings are the most common, and pieces of fixed size are copied without a call.
        if len >= 100 {
            return self.raw(&Line::new(b'$', len));
        }
        let tens = b'0' + len as u8 / 10;
        let ones = b'0' + len as u8 % 10;
        if len < 10 {
            self.raw(&[b'$', ones, b'\r', b'\n']);
        } else {
            self.raw(&[b'$', tens, ones, b'\r']);
            self.raw(b"\n");
        }
    }

    #[inline]
    fn end_bulk(&mut self) {
        self.raw(b"\r\n");
    }

    /// A number as a bulk string.
    #[inline]
    fn bulk_integer(&mut self, number: impl itoa::Integer) {
        self.bulk(itoa::Buffer::new().format(number));
    }

    fn bulk_or_null(&mut self, bytes: Option<impl AsRef<[u8]>>) {
        match bytes {
            Some(bytes) => self.bulk(bytes),
            None => self.null(),
        }
    }

    /// Text for people to read.
    fn verbatim(&mut self, text: impl AsRef<[u8]>) {
        self.verbatim_as(*b"txt", text);
    }

    fn verbatim_as(&mut self, format: [u8; 3], text: impl AsRef<[u8]>) {
        if !self.is_resp3() {
            return self.bulk(text);
        }
        self.raw(&Line::new(b'=', text.as_ref().len() + 4));
        self.raw(&format);
        self.raw(b":");
        self.raw(text.as_ref());
        self.end_bulk();
    }

    #[inline]
    fn double(&mut self, number: f64) {
        // Most scores are whole, and this spares them a copy.
        if (1.0..1e15).contains(&number) && number as i64 as f64 == number {
            return match self.protocol() {
                Protocol::Resp2 => self.bulk_integer(number as i64),
                Protocol::Resp3 => self.raw(&Line::new(b',', number as i64)),
            };
        }
        self.double_text(&format_f64(number));
    }

    /// A double that has been formatted already.
    fn double_text(&mut self, text: &[u8]) {
        if self.is_resp3() { text_line(self, b",", text) } else { self.bulk(text) }
    }

    fn boolean(&mut self, value: bool) {
        match (self.is_resp3(), value) {
            (true, true) => self.raw(b"#t\r\n"),
            (true, false) => self.raw(b"#f\r\n"),
            (false, _) => self.flag(value),
        }
    }

    fn big_number(&mut self, digits: &[u8]) {
        if self.is_resp3() {
            return text_line(self, b"(", digits);
        }
        self.begin_bulk(digits.len() as u64);
        text_line(self, b"", digits);
    }

    fn null(&mut self) {
        self.raw(if self.is_resp3() { b"_\r\n" } else { b"$-1\r\n" });
    }

    fn null_array(&mut self) {
        self.raw(if self.is_resp3() { b"_\r\n" } else { b"*-1\r\n" });
    }

    fn aggregate(&mut self, kind: Aggregate, len: u64) {
        self.raw(&kind.header(self.protocol(), len));
    }

    fn array(&mut self, len: u64) {
        self.aggregate(Aggregate::Array, len);
    }

    fn map(&mut self, pairs: u64) {
        self.aggregate(Aggregate::Map, pairs);
    }

    /// Begins one element of [`Aggregate::Pairs`].
    fn pair(&mut self) {
        if self.is_resp3() {
            self.raw(b"*2\r\n");
        }
    }
}

impl ReplyWriter for (Protocol, Vec<u8>) {
    fn protocol(&self) -> Protocol {
        self.0
    }

    fn raw(&mut self, bytes: &[u8]) {
        self.1.extend_from_slice(bytes);
    }
}

/// Line breaks become spaces, so that a client's own text cannot forge a reply.
fn text_line(writer: &mut (impl ReplyWriter + ?Sized), marker: &[u8], text: &[u8]) {
    writer.raw(marker);
    for (index, piece) in text.split(|byte| matches!(byte, b'\r' | b'\n')).enumerate() {
        if index > 0 {
            writer.raw(b" ");
        }
        writer.raw(piece);
    }
    writer.raw(b"\r\n");
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scored_member(protocol: Protocol) -> Vec<u8> {
        let mut out = (protocol, Vec::new());
        out.aggregate(Aggregate::Pairs, 1);
        out.pair();
        out.bulk("a");
        out.double(1.5);
        out.1
    }

    #[test]
    fn pairs_nest_only_in_resp3() {
        assert_eq!(scored_member(Protocol::Resp2), b"*2\r\n$1\r\na\r\n$3\r\n1.5\r\n");
        assert_eq!(scored_member(Protocol::Resp3), b"*1\r\n*2\r\n$1\r\na\r\n,1.5\r\n");
    }

    #[test]
    fn an_error_stays_on_one_line() {
        let mut out = (Protocol::Resp2, Vec::new());
        out.error("ERR a\r\n+OK");
        out.integer(i64::MIN);
        assert_eq!(out.1, b"-ERR a  +OK\r\n:-9223372036854775808\r\n");
    }
}
