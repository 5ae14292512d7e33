//! Entry ids as text.

use std::ops::RangeInclusive;

use thermocline_proto::number::parse_i64;
use thermocline_storage::types::stream::StreamId;

use crate::commands::prelude::*;

const INVALID: Error = Error::fixed("ERR Invalid stream ID specified as stream command argument");

const ARGUMENT_LEN_MAX: usize = 127;

/// The longest id as text: two numbers of twenty digits, and the dash.
const TEXT_LEN_MAX: usize = 41;

/// What follows the time in an id.
pub enum Sequence {
    Omitted,
    /// A `*`, which asks for the next free sequence number.
    Next,
    Given(u64),
}

pub fn parts(argument: &[u8]) -> Outcome<(u64, Sequence)> {
    if argument.len() > ARGUMENT_LEN_MAX {
        return Err(INVALID);
    }
    let text = argument.split(|byte| *byte == 0).next().unwrap_or_default();
    let mut halves = text.splitn(2, |byte| *byte == b'-');
    let ms = halves.next().and_then(number).ok_or(INVALID)?;
    match halves.next() {
        None => Ok((ms, Sequence::Omitted)),
        Some(b"*") => Ok((ms, Sequence::Next)),
        Some(seq) => Ok((ms, Sequence::Given(number(seq).ok_or(INVALID)?))),
    }
}

/// Parses one number of an id. Like Redis, it falls back on the lenient rules of C's `strtoull` for
/// text that is not a plain integer.
fn number(text: &[u8]) -> Option<u64> {
    if let Some(number) = parse_i64(text) {
        return number.try_into().ok();
    }
    let spaces = text.iter().take_while(|byte| matches!(byte, b' ' | b'\t'..=b'\r')).count();
    let text = str::from_utf8(&text[spaces..]).ok()?;
    match text.strip_prefix('-') {
        Some(digits) if !digits.starts_with('+') => digits.parse().ok().map(u64::wrapping_neg),
        _ => text.parse().ok(),
    }
}

fn with_default(argument: &[u8], omitted_seq: u64) -> Outcome<StreamId> {
    match parts(argument)? {
        (ms, Sequence::Omitted) => Ok(StreamId::new(ms, omitted_seq)),
        (ms, Sequence::Given(seq)) => Ok(StreamId::new(ms, seq)),
        (_, Sequence::Next) => Err(INVALID),
    }
}

pub fn parse(argument: &[u8]) -> Outcome<StreamId> {
    with_default(argument, 0)
}

/// Parses an id, or `-` or `+` for the least or the greatest.
pub fn or_extreme(argument: &[u8], omitted_seq: u64) -> Outcome<StreamId> {
    match argument {
        b"-" => Ok(StreamId::ZERO),
        b"+" => Ok(StreamId::MAX),
        _ => with_default(argument, omitted_seq),
    }
}

/// The first id of a range.
pub fn start(argument: &[u8]) -> Outcome<StreamId> {
    let Some(excluded) = argument.strip_prefix(b"(") else { return or_extreme(argument, 0) };
    parse(excluded)?.next().ok_or("ERR invalid start ID for the interval".into())
}

pub fn range(first: &[u8], last: &[u8]) -> Outcome<RangeInclusive<StreamId>> {
    let first = start(first)?;
    let Some(excluded) = last.strip_prefix(b"(") else {
        return Ok(first..=or_extreme(last, u64::MAX)?);
    };
    let last = with_default(excluded, u64::MAX)?.previous();
    Ok(first..=last.ok_or("ERR invalid end ID for the interval")?)
}

pub struct Text {
    bytes: [u8; TEXT_LEN_MAX],
    len: usize,
}

#[inline]
pub fn text(id: StreamId) -> Text {
    let mut text = Text { bytes: [0; TEXT_LEN_MAX], len: 0 };
    for part in [itoa::Buffer::new().format(id.ms), "-", itoa::Buffer::new().format(id.seq)] {
        text.bytes[text.len..][..part.len()].copy_from_slice(part.as_bytes());
        text.len += part.len();
    }
    text
}

impl AsRef<[u8]> for Text {
    fn as_ref(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

#[inline]
pub fn reply(out: &mut Output, id: StreamId) {
    out.bulk(text(id));
}
