//! Replies as they were on the wire: two are equal only if a client could not tell them apart.

use std::fmt;
use std::io::{self, BufRead, ErrorKind};

use anyhow::{Context, Result, bail, ensure};

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Reply {
    Simple(Vec<u8>),
    Error(Vec<u8>),
    Integer(i64),
    Bulk(Vec<u8>),
    NullBulk,
    Array(Vec<Reply>),
    NullArray,
    /// RESP3's only null. The variants from here on are RESP3's too.
    Null,
    Boolean(bool),
    /// Kept as text, since its digits are part of the behaviour.
    Double(Vec<u8>),
    BigNumber(Vec<u8>),
    BulkError(Vec<u8>),
    /// Includes the format prefix, such as `txt:`.
    Verbatim(Vec<u8>),
    Map(Vec<(Reply, Reply)>),
    Set(Vec<Reply>),
    Push(Vec<Reply>),
}

impl Reply {
    pub fn ok() -> Self {
        Self::simple("OK")
    }

    pub fn simple(text: impl AsRef<[u8]>) -> Self {
        Self::Simple(text.as_ref().to_vec())
    }

    pub fn error(text: impl AsRef<[u8]>) -> Self {
        Self::Error(text.as_ref().to_vec())
    }

    pub fn bulk(bytes: impl AsRef<[u8]>) -> Self {
        Self::Bulk(bytes.as_ref().to_vec())
    }

    pub fn is_null(&self) -> bool {
        matches!(self, Self::NullBulk | Self::NullArray | Self::Null)
    }

    pub fn is_error(&self) -> bool {
        matches!(self, Self::Error(_) | Self::BulkError(_))
    }

    /// The content of any kind of string, or the digits of a double.
    pub fn bytes(&self) -> Result<&[u8]> {
        match self {
            Self::Simple(bytes) | Self::Bulk(bytes) | Self::Double(bytes) => Ok(bytes),
            Self::Verbatim(bytes) => bytes.get(4..).context("a verbatim string lacks its format"),
            _ => bail!("expected a string, got {self}"),
        }
    }

    pub fn text(&self) -> Result<&str> {
        Ok(str::from_utf8(self.bytes()?)?)
    }

    /// An integer, or a string that spells one.
    pub fn integer(&self) -> Result<i64> {
        match self {
            Self::Integer(number) => Ok(*number),
            _ => self.text()?.parse().with_context(|| format!("expected an integer, got {self}")),
        }
    }

    /// The elements of an array, a set or a push.
    pub fn items(&self) -> Result<&[Reply]> {
        match self {
            Self::Array(items) | Self::Set(items) | Self::Push(items) => Ok(items),
            _ => bail!("expected an array, got {self}"),
        }
    }

    /// The pairs of a map, of an array of two-element arrays, or of a flat array.
    pub fn pairs(&self) -> Result<Vec<(&Reply, &Reply)>> {
        if let Self::Map(pairs) = self {
            return Ok(pairs.iter().map(|(key, value)| (key, value)).collect());
        }
        let items = self.items()?;
        let pairs: Result<Vec<_>> = match items.first() {
            Some(Self::Array(_)) => items.iter().map(Self::items).collect(),
            _ => Ok(items.chunks(2).collect()),
        };
        let pairs = pairs?.into_iter().map(|pair| match pair {
            [key, value] => Ok((key, value)),
            _ => bail!("expected pairs, got {self}"),
        });
        pairs.collect()
    }

    /// Everything that is not an aggregate, at any depth, in order.
    pub fn leaves(&self) -> Vec<&Reply> {
        match self {
            Self::Array(items) | Self::Set(items) | Self::Push(items) => {
                items.iter().flat_map(Self::leaves).collect()
            }
            Self::Map(pairs) => {
                pairs.iter().flat_map(|(key, value)| [key, value]).flat_map(Self::leaves).collect()
            }
            _ => vec![self],
        }
    }

    /// A reply of the same shape, with each leaf replaced.
    pub fn map_leaves(&self, change: &impl Fn(&Reply) -> Reply) -> Reply {
        let map = |items: &[Reply]| items.iter().map(|item| item.map_leaves(change)).collect();
        match self {
            Self::Array(items) => Self::Array(map(items)),
            Self::Set(items) => Self::Set(map(items)),
            Self::Push(items) => Self::Push(map(items)),
            Self::Map(pairs) => Self::Map(
                pairs.iter().map(|(k, v)| (k.map_leaves(change), v.map_leaves(change))).collect(),
            ),
            _ => change(self),
        }
    }

    /// Reads one reply, refusing anything that is not strictly RESP. Only a failure of the
    /// connection is an `io::Error`.
    pub fn read(input: &mut impl BufRead) -> Result<Self> {
        let mut line = Vec::new();
        input.read_until(b'\n', &mut line)?;
        if !line.ends_with(b"\n") {
            return Err(io::Error::from(ErrorKind::UnexpectedEof).into());
        }
        let Some([kind, rest @ ..]) = line.strip_suffix(b"\r\n") else {
            bail!("malformed reply line {}", Quoted(&line));
        };
        Ok(match (kind, rest) {
            (b'+', _) => Self::simple(rest),
            (b'-', _) => Self::error(rest),
            (b':', _) => Self::Integer(str::from_utf8(rest)?.parse()?),
            (b'$', b"-1") => Self::NullBulk,
            (b'$', _) => Self::Bulk(read_bulk(input, rest)?),
            (b'*', b"-1") => Self::NullArray,
            (b'*', _) => Self::Array(read_items(input, rest)?),
            (b'_', b"") => Self::Null,
            (b'#', b"t" | b"f") => Self::Boolean(rest == b"t"),
            (b',', _) => Self::Double(rest.to_vec()),
            (b'(', _) => Self::BigNumber(rest.to_vec()),
            (b'!', _) => Self::BulkError(read_bulk(input, rest)?),
            (b'=', _) => Self::Verbatim(read_bulk(input, rest)?),
            (b'%', _) => Self::Map(
                (0..length(rest)?)
                    .map(|_| Ok((Self::read(input)?, Self::read(input)?)))
                    .collect::<Result<_>>()?,
            ),
            (b'~', _) => Self::Set(read_items(input, rest)?),
            (b'>', _) => Self::Push(read_items(input, rest)?),
            _ => bail!("malformed reply line {}", Quoted(&line)),
        })
    }
}

fn length(digits: &[u8]) -> Result<usize> {
    str::from_utf8(digits)?.parse().with_context(|| format!("bad length {}", Quoted(digits)))
}

fn read_bulk(input: &mut impl BufRead, digits: &[u8]) -> Result<Vec<u8>> {
    let length = length(digits)?;
    let mut bytes = vec![0; length + 2];
    input.read_exact(&mut bytes)?;
    ensure!(bytes.ends_with(b"\r\n"), "a bulk string does not end where its length says");
    bytes.truncate(length);
    Ok(bytes)
}

fn read_items(input: &mut impl BufRead, digits: &[u8]) -> Result<Vec<Reply>> {
    (0..length(digits)?).map(|_| Reply::read(input)).collect()
}

/// Bytes in double quotes, escaped so that `redis-cli` reads them back.
pub struct Quoted<'a>(pub &'a [u8]);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{}\"", self.0.escape_ascii())
    }
}

/// The notation of transcripts. Types that they lack carry their name.
impl fmt::Display for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Simple(text) => write!(f, "+{}", String::from_utf8_lossy(text)),
            Self::Error(text) => write!(f, "-{}", String::from_utf8_lossy(text)),
            Self::Integer(number) => write!(f, "{number}"),
            Self::Bulk(bytes) => Quoted(bytes).fmt(f),
            Self::NullBulk => f.write_str("nil"),
            Self::Array(items) => write!(f, "{items:?}"),
            Self::NullArray => f.write_str("nil-array"),
            Self::Null => f.write_str("null"),
            Self::Boolean(value) => write!(f, "{value}"),
            Self::Double(digits) => write!(f, "double({})", digits.escape_ascii()),
            Self::BigNumber(digits) => write!(f, "big({})", digits.escape_ascii()),
            Self::BulkError(text) => write!(f, "error({})", Quoted(text)),
            Self::Verbatim(text) => write!(f, "verbatim({})", Quoted(text)),
            Self::Map(pairs) => write!(f, "map{pairs:?}"),
            Self::Set(items) => write!(f, "set{items:?}"),
            Self::Push(items) => write!(f, "push{items:?}"),
        }
    }
}

impl fmt::Debug for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
