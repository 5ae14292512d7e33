//! Walking canonical text, which must be valid. Any run of bytes without quotes, brackets and commas
//! passes for a number here, so a caller may keep placeholders of its own among the values.

use std::borrow::Cow;
use std::ops::Range;

/// The length of the string that starts `text`, or `None` if it does not end there.
#[inline]
fn try_string_len(text: &[u8]) -> Option<usize> {
    const ONES: u64 = u64::from_le_bytes([1; 8]);
    // The lowest bit that is set marks the first byte that equals `byte`.
    let find = |word: u64, byte: u8| {
        let differences = word ^ (ONES * u64::from(byte));
        differences.wrapping_sub(ONES) & !differences & (ONES << 7)
    };
    // Most strings are too short to repay a call of `memchr`, so they are read a word at a time.
    let mut at = 1;
    loop {
        if let Some(word) = text.get(at..)?.first_chunk() {
            let word = u64::from_le_bytes(*word);
            let found = find(word, b'"') | find(word, b'\\');
            at += found.trailing_zeros() as usize / 8;
            if found == 0 {
                continue;
            }
        }
        match text.get(at)? {
            b'"' => return Some(at + 1),
            b'\\' => at += 2,
            _ => at += 1,
        }
    }
}

/// The length of the array or object that starts `text`, and how deep it is.
#[inline]
fn try_container(text: &[u8]) -> Option<(usize, usize)> {
    let (mut at, mut depth, mut deepest) = (0, 0, 0);
    loop {
        match text.get(at)? {
            b'"' => at += try_string_len(&text[at..])? - 1,
            b'[' | b'{' => {
                depth += 1;
                deepest = deepest.max(depth);
            }
            b']' | b'}' if depth == 1 => return Some((at + 1, deepest)),
            b']' | b'}' => depth -= 1,
            _ => {}
        }
        at += 1;
    }
}

/// The length of the value that starts `text`. It is `None` for a string, an array or an object
/// that is longer than `most`, of which no more than that is read.
#[inline]
pub fn value_len_within(text: &[u8], most: usize) -> Option<usize> {
    let head = &text[..text.len().min(most)];
    match text[0] {
        b'"' => try_string_len(head),
        b'[' | b'{' => try_container(head).map(|(len, _)| len),
        _ => Some(
            text.iter().position(|byte| matches!(byte, b',' | b']' | b'}')).unwrap_or(text.len()),
        ),
    }
}

/// The length of the value that starts `text`.
#[inline]
pub fn value_len(text: &[u8]) -> usize {
    value_len_within(text, usize::MAX).expect("canonical text holds whole values")
}

/// How many arrays and objects lie within each other in a value.
pub fn depth(value: &[u8]) -> usize {
    match value[0] {
        b'[' | b'{' => try_container(value).map_or(0, |(_, depth)| depth),
        _ => 0,
    }
}

/// An element of an array, or a member of an object. Offsets count as those of its container.
#[derive(Clone, Debug)]
pub struct Child {
    /// Where the member's name starts, or the element.
    pub start: usize,
    pub value_start: usize,
}

impl Child {
    /// The child that starts at `start`.
    #[inline]
    pub fn at(text: &[u8], start: usize, has_name: bool) -> Self {
        let name_len = if has_name { value_len(&text[start..]) + 1 } else { 0 };
        Self { start, value_start: start + name_len }
    }

    /// A member's name, escaped but without its quotes. It is empty for an element.
    #[inline]
    pub fn name<'t>(&self, text: &'t [u8]) -> &'t [u8] {
        text.get(self.start + 1..self.value_start.saturating_sub(2)).unwrap_or_default()
    }

    #[inline]
    pub fn value(&self, text: &[u8]) -> Range<usize> {
        self.value_start..self.value_start + value_len(&text[self.value_start..])
    }
}

/// The children of an array or an object. A child's value is not read until the next is asked for.
pub struct Children<'t> {
    text: &'t [u8],
    has_names: bool,
    /// The start of the last child's value, or else the offset of a bracket.
    at: usize,
    is_at_value: bool,
}

impl<'t> Children<'t> {
    /// The children of the container that starts at `start`.
    #[inline]
    pub fn of(text: &'t [u8], start: usize) -> Self {
        Self { text, has_names: text[start] == b'{', at: start, is_at_value: false }
    }

    /// How far the walk has come. At its end, this is the offset of the closing bracket.
    #[inline]
    pub fn offset(&self) -> usize {
        self.at
    }
}

impl Iterator for Children<'_> {
    type Item = Child;

    #[inline]
    fn next(&mut self) -> Option<Child> {
        let is_closing = |at: usize| matches!(self.text[at], b']' | b'}');
        if std::mem::take(&mut self.is_at_value) {
            self.at += value_len(&self.text[self.at..]);
        }
        if is_closing(self.at) {
            return None;
        }
        self.at += 1;
        if is_closing(self.at) {
            return None;
        }
        let child = Child::at(self.text, self.at, self.has_names);
        self.at = child.value_start;
        self.is_at_value = true;
        Some(child)
    }
}

/// The bytes that have an escape of one letter, and those letters.
const ESCAPED: &[u8] = b"\"\\\x08\x0c\n\r\t";
const LETTERS: &[u8] = b"\"\\bfnrt";

/// Spells a string's bytes as they stand between its quotes.
#[inline]
pub fn escape(bytes: &[u8]) -> Cow<'_, [u8]> {
    let needs_escape = |byte: u8| (byte < 0x20) | (byte == b'"') | (byte == b'\\');
    if !bytes.iter().fold(false, |found, byte| found | needs_escape(*byte)) {
        return bytes.into();
    }
    let mut escaped = Vec::with_capacity(bytes.len() + 16);
    for &byte in bytes {
        if !needs_escape(byte) {
            escaped.push(byte);
        } else if let Some(index) = ESCAPED.iter().position(|known| *known == byte) {
            escaped.extend([b'\\', LETTERS[index]]);
        } else {
            escaped.extend(format!("\\u{byte:04x}").bytes());
        }
    }
    escaped.into()
}

/// Undoes [`escape`].
#[inline]
pub fn unescape(mut text: &[u8]) -> Cow<'_, [u8]> {
    let mut bytes = Vec::new();
    while let Some(at) = memchr::memchr(b'\\', text) {
        bytes.extend_from_slice(&text[..at]);
        if let Some(index) = LETTERS.iter().position(|letter| *letter == text[at + 1]) {
            bytes.push(ESCAPED[index]);
            text = &text[at + 2..];
        } else {
            let digit = |offset: usize| char::from(text[at + offset]).to_digit(16).unwrap_or(0);
            bytes.push((digit(4) << 4 | digit(5)) as u8);
            text = &text[at + 6..];
        }
    }
    if bytes.is_empty() {
        return text.into();
    }
    bytes.extend_from_slice(text);
    bytes.into()
}

/// The bytes of the string that starts `text`.
#[inline]
pub fn string(text: &[u8]) -> Cow<'_, [u8]> {
    unescape(&text[1..value_len(text) - 1])
}

/// Appends a string, with its quotes.
#[inline]
pub fn push_string(text: &mut Vec<u8>, bytes: &[u8]) {
    text.push(b'"');
    text.extend_from_slice(&escape(bytes));
    text.push(b'"');
}
