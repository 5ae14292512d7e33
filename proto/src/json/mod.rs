//! JSON as RedisJSON reads and writes it, and its paths.
//!
//! A value is kept as *canonical text*: the compact form in which `JSON.GET` returns it. It has no
//! spaces and no repeated names, and each string and number has only one spelling. So a path can
//! walk it without decoding anything, and an edit is a splice.

mod cbor;
mod encoder;
mod layout;
mod number;
mod parser;
pub mod path;
#[cfg(test)]
mod tests;
pub mod text;

use std::ops::Deref;

pub(crate) use self::cbor::read as read_cbor;
pub use self::encoder::Encoder;
pub use self::layout::{Layout, Spacing};
pub use self::number::{Number, Precision};
pub use self::parser::parse;
pub(crate) use self::parser::read;

/// The most bytes of canonical text in a document.
pub const LEN_MAX: u64 = 512 << 20;

/// The most arrays and objects that may lie within each other.
pub const DEPTH_MAX: usize = 128;

/// Why a value, a path or an edit is refused.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Syntax(String),
    #[error("invalid path at position {position}: {problem}")]
    Path { position: usize, problem: &'static str },
    #[error("the path is too complex for this document")]
    TooComplex,
    #[error("recursion limit exceeded: a document may be at most {DEPTH_MAX} deep")]
    TooDeep,
    #[error("a document may be at most 512 MB long")]
    TooLong,
    #[error("a number is out of range for the FPHA type")]
    OutOfRange,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Null,
    Boolean,
    Number,
    String,
    Array,
    Object,
}

impl Kind {
    /// The kind of the value whose text starts with `first`.
    #[inline]
    pub fn of(first: u8) -> Self {
        match first {
            b'n' => Self::Null,
            b't' | b'f' => Self::Boolean,
            b'"' => Self::String,
            b'[' => Self::Array,
            b'{' => Self::Object,
            _ => Self::Number,
        }
    }

    #[inline]
    pub fn is_container(self) -> bool {
        matches!(self, Self::Array | Self::Object)
    }

    /// The text of a string, an array or an object that is empty.
    pub fn delimiters(self) -> &'static [u8; 2] {
        match self {
            Self::Array => b"[]",
            Self::Object => b"{}",
            _ => b"\"\"",
        }
    }
}

/// One step through a value, in the order of its text.
#[derive(Clone, Copy, Debug)]
pub enum Token<'a> {
    /// A whole value, in canonical text.
    Text(&'a [u8]),
    /// A string, without quotes or escapes.
    String(&'a [u8]),
    /// The name of the member whose value comes next, without quotes or escapes.
    Name(&'a [u8]),
    Begin(Kind),
    End,
}

/// The canonical text of one whole value, in memory.
#[derive(Clone, Debug)]
pub struct Value(Vec<u8>);

impl Value {
    pub fn parse(input: &[u8], precision: Option<Precision>) -> Result<Self, Error> {
        let mut encoder = Encoder::with_capacity(input.len());
        parse(input, precision, |token| {
            encoder.push(token);
            Ok::<_, Error>(())
        })?;
        Ok(Self(encoder.finish()))
    }

    /// An array or an object without children.
    pub fn empty(kind: Kind) -> Self {
        Self(kind.delimiters().to_vec())
    }

    pub fn kind(&self) -> Kind {
        Kind::of(self.0[0])
    }
}

impl From<Number> for Value {
    fn from(number: Number) -> Self {
        Self(number.text().to_vec())
    }
}

impl From<bool> for Value {
    fn from(is_true: bool) -> Self {
        Self(is_true.to_string().into_bytes())
    }
}

impl Deref for Value {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.0
    }
}
