//! The names of an archive's objects. Numbers in them have 16 hexadecimal digits.
//!
//! ```text
//! SPAN/head
//! SPAN/base-POSITION-TIME
//! SPAN/journal/START-END
//! files/ORIGIN/NAME-SIZE-MODIFIED-CHECKSUM.OFFSET
//! ```

use std::ops::Range;

use thermocline_proto::schema::archive::File;
use thermocline_storage::{Micros, Position};

/// The most bytes of a file or of the journal in one object.
pub const PIECE_LEN: usize = 2 << 20;

pub type SpanId = u64;

pub fn hex(number: u64) -> String {
    format!("{number:016x}")
}

pub fn parse_hex(text: &str) -> Option<u64> {
    u64::from_str_radix(text, 16).ok().filter(|_| text.len() == 16)
}

fn parse_pair(text: &str) -> Option<(u64, u64)> {
    let (first, second) = text.split_once('-')?;
    parse_hex(first).zip(parse_hex(second))
}

pub const HEAD: &str = "head";

pub fn head(span: SpanId) -> String {
    format!("{}/{HEAD}", hex(span))
}

/// A base copy. Its object holds a `Manifest`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Base {
    pub span: SpanId,
    pub position: Position,
    pub time: Micros,
}

impl Base {
    pub fn parse(span: SpanId, name: &str) -> Option<Self> {
        let (position, time) = parse_pair(name.strip_prefix("base-")?)?;
        Some(Self { span, position, time })
    }

    pub fn object(self) -> String {
        format!("{}/base-{}-{}", hex(self.span), hex(self.position), hex(self.time))
    }
}

pub fn journal(span: SpanId) -> String {
    format!("{}/journal", hex(span))
}

pub fn journal_piece(span: SpanId, positions: &Range<Position>) -> String {
    format!("{}/{}-{}", journal(span), hex(positions.start), hex(positions.end))
}

pub fn parse_journal_piece(name: &str) -> Option<Range<Position>> {
    parse_pair(name).map(|(start, end)| start..end)
}

pub fn files(origin: u64) -> String {
    format!("files/{}", hex(origin))
}

/// What the names of a file's pieces begin with.
pub fn file_id(File { name, size, modified, end_checksum }: &File) -> String {
    format!("{name}-{}-{}-{end_checksum:08x}", hex(*size), hex(*modified))
}

/// The inverse of [`file_id`] and [`file_pieces`].
pub fn file_id_of_piece(name: &str) -> Option<&str> {
    name.rsplit_once('.').filter(|(_, offset)| parse_hex(offset).is_some()).map(|(id, _)| id)
}

/// The object of each piece of a file, with the bytes that it holds.
pub fn file_pieces(origin: u64, file: &File) -> impl Iterator<Item = (String, Range<u64>)> + use<> {
    let (start, size) = (format!("{}/{}", files(origin), file_id(file)), file.size);
    let piece = move |at| (format!("{start}.{}", hex(at)), at..size.min(at + PIECE_LEN as u64));
    (0..size).step_by(PIECE_LEN).map(piece)
}
