//! Reading a command's arguments, with Redis's errors.

use std::ops::Deref;

use thermocline_proto::number::{parse_f64, parse_i64};
use thermocline_proto::request::Request;

use super::{Command, Error, Outcome};

#[inline]
pub fn integer(argument: &[u8]) -> Outcome<i64> {
    parse_i64(argument).ok_or(Error::NOT_INTEGER)
}

#[inline]
pub fn float(argument: &[u8]) -> Outcome<f64> {
    parse_f64(argument).ok_or(Error::NOT_FLOAT)
}

/// An argument in upper case, to `match` against byte strings. One too long for a keyword is empty.
pub struct Keyword {
    bytes: [u8; 32],
    len: usize,
}

impl Keyword {
    /// Redis compares an option as a C string, so a zero byte ends it.
    #[inline]
    pub fn of(argument: &[u8]) -> Self {
        let end = argument.iter().take(33).position(|byte| *byte == 0);
        let argument = &argument[..end.unwrap_or(argument.len())];
        let mut bytes = [0; 32];
        let len = if argument.len() <= bytes.len() { argument.len() } else { 0 };
        bytes[..len].copy_from_slice(&argument[..len]);
        bytes.make_ascii_uppercase();
        Self { bytes, len }
    }
}

impl Deref for Keyword {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

/// The arguments that are yet to be read. Reading past the end is a syntax error.
#[derive(Clone)]
pub struct Args<'a> {
    /// The command's declared name, for error texts.
    pub command: &'static str,
    request: Request<'a>,
    next: usize,
}

impl<'a> Args<'a> {
    #[inline]
    pub fn new(command: &Command, request: Request<'a>) -> Self {
        let next = if command.name.as_bytes().contains(&b'|') { 2 } else { 1 };
        Self { command: command.name, request, next }
    }

    /// The request's second word, as the client spelled it.
    pub fn subcommand(&self) -> &'a [u8] {
        self.request.get(1).unwrap_or_default()
    }

    /// The command's name in the client's own letter case, which a few errors repeat.
    pub fn name_as_sent(&self) -> &'a [u8] {
        self.request.get(0).unwrap_or_default()
    }

    /// Redis's error for a subcommand whose arguments are wrong in a way that its arity cannot express.
    pub fn bad_subcommand(&self) -> Error {
        let container = self.command.split('|').next().unwrap_or_default().to_uppercase();
        let before = "ERR unknown subcommand or wrong number of arguments for '";
        Error::quoting(before, self.subcommand(), &format!("'. Try {container} HELP."))
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline]
    pub fn peek(&self) -> Option<&'a [u8]> {
        self.request.get(self.next)
    }

    #[inline]
    pub fn bytes(&mut self) -> Outcome<&'a [u8]> {
        self.next().ok_or(Error::SYNTAX)
    }

    #[inline]
    pub fn integer(&mut self) -> Outcome<i64> {
        integer(self.bytes()?)
    }

    /// An integer of at least `min`, or else the error `message`.
    pub fn at_least(&mut self, min: u64, message: &'static str) -> Outcome<u64> {
        let number = parse_i64(self.bytes()?).and_then(|number| u64::try_from(number).ok());
        number.filter(|number| *number >= min).ok_or(message.into())
    }

    /// The count of a pop, if there is one. It must be the last argument.
    pub fn optional_count(mut self) -> Outcome<Option<u64>> {
        match self.len() {
            0 => Ok(None),
            1 => self.at_least(0, "ERR value is out of range, must be positive").map(Some),
            _ => Err(Error::SYNTAX),
        }
    }

    /// An integer within Redis's stated bounds, with the error that names them.
    pub fn within(&mut self, min: i64, max: i64) -> Outcome<i64> {
        match self.integer()? {
            number if (min..=max).contains(&number) => Ok(number),
            _ => {
                Err(format!("ERR value is out of range, value must between {min} and {max}").into())
            }
        }
    }

    #[inline]
    pub fn float(&mut self) -> Outcome<f64> {
        float(self.bytes()?)
    }

    #[inline]
    pub fn keyword(&mut self) -> Option<Keyword> {
        self.next().map(Keyword::of)
    }

    /// Takes the next argument if it is `keyword`, in any letter case.
    #[inline]
    pub fn eat(&mut self, keyword: &str) -> bool {
        let is_next = self
            .peek()
            .is_some_and(|next| Keyword::of(next).eq_ignore_ascii_case(keyword.as_bytes()));
        self.next += usize::from(is_next);
        is_next
    }

    #[inline]
    pub fn end(&self) -> Outcome {
        if self.is_empty() { Ok(()) } else { Err(Error::SYNTAX) }
    }

    /// Takes the next `count` arguments, if there are so many.
    pub fn split(&mut self, count: usize) -> Option<Self> {
        let end = self.next.checked_add(count).filter(|end| *end <= self.request.len())?;
        let next = std::mem::replace(&mut self.next, end);
        Some(Self { command: self.command, request: self.request.slice(..end), next })
    }

    /// Reads a positive count, or fails with `message`. Then takes that many items of `words` words
    /// each, if there are so many.
    pub fn counted(&mut self, words: usize, message: &'static str) -> Outcome<Option<Self>> {
        match self.at_least(1, message)? {
            count if count <= i32::MAX as u64 => Ok(self.split(count as usize * words)),
            _ => Err(message.into()),
        }
    }

    /// The rest, two at a time; `None` if their number is odd.
    #[inline]
    pub fn pairs(self) -> Option<impl ExactSizeIterator<Item = (&'a [u8], &'a [u8])> + Clone> {
        let rest = self.request.slice(self.next..);
        let at = move |index| rest.get(index).unwrap_or_default();
        let pairs = (0..rest.len() / 2).map(move |index| (at(2 * index), at(2 * index + 1)));
        rest.len().is_multiple_of(2).then_some(pairs)
    }
}

impl<'a> Iterator for Args<'a> {
    type Item = &'a [u8];

    #[inline]
    fn next(&mut self) -> Option<&'a [u8]> {
        let argument = self.peek()?;
        self.next += 1;
        Some(argument)
    }

    #[inline]
    fn size_hint(&self) -> (usize, Option<usize>) {
        let len = self.request.len() - self.next;
        (len, Some(len))
    }
}

impl ExactSizeIterator for Args<'_> {}

/// Accepts a glob pattern only if it can be matched in linear time.
pub fn pattern(text: &[u8]) -> Outcome<&[u8]> {
    use thermocline_proto::glob::{TAIL_LEN_MAX, is_too_long};
    if is_too_long(text) {
        return Err(format!(
            "ERR a pattern may have at most {TAIL_LEN_MAX} bytes after its first *"
        )
        .into());
    }
    Ok(text)
}
