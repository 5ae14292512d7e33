//! Turns the CBOR in which Redis 8.8 saves a document into tokens.
//!
//! An array whose numbers are all of one type is a *typed array*: a tag of RFC 8746, and then the
//! numbers as little-endian bytes.

use std::io;

use ciborium_ll::{Decoder, Header, simple};
use half::{bf16, f16};

use super::{DEPTH_MAX, Error, Kind, LEN_MAX, Number, Precision, Token};

/// The tag of a typed array of bfloat16, which has no standard one.
const BRAIN_FLOATS: u64 = 0x10000;

fn malformed() -> Error {
    Error::Syntax("the CBOR is malformed".into())
}

/// A failure to read counts as a syntax error.
pub(crate) fn read<E: From<Error>>(
    input: &mut dyn io::Read,
    visit: &mut dyn FnMut(Token<'_>) -> Result<(), E>,
) -> Result<(), E> {
    Reader { input, visit, string: Vec::new() }.value(0)?;
    if matches!(input.read(&mut [0]), Ok(0)) { Ok(()) } else { Err(malformed().into()) }
}

struct Reader<'a, E> {
    input: &'a mut dyn io::Read,
    visit: &'a mut dyn FnMut(Token<'_>) -> Result<(), E>,
    string: Vec<u8>,
}

impl<E: From<Error>> Reader<'_, E> {
    fn header(&mut self) -> Result<Header, Error> {
        Decoder::from(&mut *self.input).pull().map_err(|_| malformed())
    }

    fn read_string(&mut self, len: usize) -> Result<(), Error> {
        if len as u64 > LEN_MAX {
            return Err(Error::TooLong);
        }
        self.string.clear();
        let mut bytes = io::Read::take(&mut *self.input, len as u64);
        let is_whole = io::Read::read_to_end(&mut bytes, &mut self.string).ok() == Some(len);
        if is_whole && str::from_utf8(&self.string).is_ok() { Ok(()) } else { Err(malformed()) }
    }

    fn integer(&mut self, integer: i128) -> Result<(), E> {
        if integer < i64::MIN.into() {
            return Err(malformed().into());
        }
        (self.visit)(Token::Text(itoa::Buffer::new().format(integer).as_bytes()))
    }

    fn float(&mut self, float: f64, precision: Precision) -> Result<(), E> {
        match precision.round(float) {
            Some(float) => (self.visit)(Token::Text(&Number::Float(float).text())),
            None => (self.visit)(Token::Text(b"null")),
        }
    }

    fn value(&mut self, depth: usize) -> Result<(), E> {
        match self.header()? {
            Header::Positive(number) => self.integer(number.into()),
            Header::Negative(complement) => self.integer(!i128::from(complement)),
            Header::Float(number) => self.float(number, Precision::Float64),
            Header::Simple(simple::FALSE) => (self.visit)(Token::Text(b"false")),
            Header::Simple(simple::TRUE) => (self.visit)(Token::Text(b"true")),
            Header::Simple(simple::NULL) => (self.visit)(Token::Text(b"null")),
            Header::Text(Some(len)) => {
                self.read_string(len)?;
                (self.visit)(Token::String(&self.string))
            }
            Header::Array(_) | Header::Map(_) | Header::Tag(_) if depth == DEPTH_MAX => {
                Err(Error::TooDeep.into())
            }
            Header::Array(Some(len)) => {
                (self.visit)(Token::Begin(Kind::Array))?;
                for _ in 0..len {
                    self.value(depth + 1)?;
                }
                (self.visit)(Token::End)
            }
            Header::Map(Some(len)) => {
                (self.visit)(Token::Begin(Kind::Object))?;
                for _ in 0..len {
                    let Header::Text(Some(len)) = self.header()? else {
                        return Err(malformed().into());
                    };
                    self.read_string(len)?;
                    (self.visit)(Token::Name(&self.string))?;
                    self.value(depth + 1)?;
                }
                (self.visit)(Token::End)
            }
            Header::Tag(tag) => self.typed_array(tag),
            _ => Err(malformed().into()),
        }
    }

    fn typed_array(&mut self, tag: u64) -> Result<(), E> {
        let width = match tag {
            64 | 72 => 1,
            69 | 77 | 84 | BRAIN_FLOATS => 2,
            70 | 78 | 85 => 4,
            71 | 79 | 86 => 8,
            _ => return Err(malformed().into()),
        };
        let count = match self.header()? {
            Header::Bytes(Some(len)) if len.is_multiple_of(width) => len / width,
            _ => return Err(malformed().into()),
        };
        (self.visit)(Token::Begin(Kind::Array))?;
        for _ in 0..count {
            let mut bytes = [0; 8];
            self.input.read_exact(&mut bytes[..width]).map_err(|_| malformed())?;
            let bits = u64::from_le_bytes(bytes);
            let unused = 64 - 8 * width;
            match tag {
                64..72 => self.integer(bits.into()),
                72..80 => self.integer(((bits << unused) as i64 >> unused).into()),
                84 => self.float(f16::from_bits(bits as u16).into(), Precision::Float16),
                85 => self.float(f32::from_bits(bits as u32).into(), Precision::Float32),
                86 => self.float(f64::from_bits(bits), Precision::Float64),
                _ => self.float(bf16::from_bits(bits as u16).into(), Precision::BrainFloat16),
            }?;
        }
        (self.visit)(Token::End)
    }
}
