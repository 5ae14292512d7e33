//! Turns JSON text into tokens, with `serde_json`. Nothing is held but the current string.

use std::fmt;
use std::io::{self, BufReader};

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};

use super::{DEPTH_MAX, Error, Kind, LEN_MAX, Number, Precision, Token};

/// Passes the tokens of `input` to `visit`. With a `precision`, the numbers with which an array
/// starts are rounded to it.
pub fn parse<E: From<Error>>(
    input: &[u8],
    precision: Option<Precision>,
    mut visit: impl FnMut(Token<'_>) -> Result<(), E>,
) -> Result<(), E> {
    if input.len() as u64 > LEN_MAX {
        return Err(Error::TooLong.into());
    }
    run(serde_json::Deserializer::from_slice(input), precision, &mut visit)
}

/// Like [`parse`], for input that is not in memory. A failure to read counts as a syntax error.
pub(crate) fn read<E: From<Error>>(
    input: &mut dyn io::Read,
    visit: &mut dyn FnMut(Token<'_>) -> Result<(), E>,
) -> Result<(), E> {
    run(serde_json::Deserializer::from_reader(BufReader::new(input)), None, visit)
}

fn run<'de, E: From<Error>>(
    mut input: serde_json::Deserializer<impl serde_json::de::Read<'de>>,
    precision: Option<Precision>,
    visit: &mut dyn FnMut(Token<'_>) -> Result<(), E>,
) -> Result<(), E> {
    let mut failure = None;
    let mut visit = |token: Token<'_>| visit(token).map_err(|error| failure = Some(error)).is_ok();
    let mut parser = Parser {
        visit: &mut visit,
        refusal: None,
        depth: 0,
        precision,
        is_rounding: false,
        is_at_name: false,
    };
    // Its own limit is one level short of ours.
    input.disable_recursion_limit();
    let Err(error) = (&mut parser).deserialize(&mut input).and_then(|()| input.end()) else {
        return Ok(());
    };
    let refusal = parser.refusal.unwrap_or_else(|| Error::Syntax(error.to_string()));
    Err(failure.unwrap_or_else(|| refusal.into()))
}

struct Parser<'v> {
    /// Takes a token, and tells whether to go on.
    visit: &'v mut dyn FnMut(Token<'_>) -> bool,
    refusal: Option<Error>,
    depth: usize,
    precision: Option<Precision>,
    /// Whether the next value is in an array that has had only numbers so far.
    is_rounding: bool,
    is_at_name: bool,
}

impl Parser<'_> {
    /// The errors that are made here only stop `serde_json`. The reason is kept beside them.
    fn emit<E: de::Error>(&mut self, token: Token<'_>) -> Result<(), E> {
        self.is_rounding = false;
        if (self.visit)(token) { Ok(()) } else { Err(E::custom("")) }
    }

    fn refuse<E: de::Error>(&mut self, refusal: Error) -> Result<(), E> {
        self.refusal = Some(refusal);
        Err(E::custom(""))
    }

    fn number<E: de::Error>(&mut self, number: f64, text: &[u8]) -> Result<(), E> {
        let Some(precision) = self.precision.filter(|_| self.is_rounding) else {
            return self.emit(Token::Text(text));
        };
        let Some(rounded) = precision.round(number) else { return self.refuse(Error::OutOfRange) };
        self.emit(Token::Text(&Number::Float(rounded).text()))?;
        self.is_rounding = true;
        Ok(())
    }

    fn begin<E: de::Error>(&mut self, kind: Kind) -> Result<(), E> {
        self.depth += 1;
        if self.depth > DEPTH_MAX {
            self.refuse(Error::TooDeep)
        } else {
            self.emit(Token::Begin(kind))
        }
    }

    fn end<E: de::Error>(&mut self) -> Result<(), E> {
        self.depth -= 1;
        self.emit(Token::End)
    }
}

impl<'de> DeserializeSeed<'de> for &mut Parser<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<(), D::Error> {
        input.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut Parser<'_> {
    type Value = ();

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("a JSON value")
    }

    fn visit_unit<E: de::Error>(self) -> Result<(), E> {
        self.emit(Token::Text(b"null"))
    }

    fn visit_bool<E: de::Error>(self, is_true: bool) -> Result<(), E> {
        self.emit(Token::Text(if is_true { b"true" } else { b"false" }))
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<(), E> {
        self.number(number as f64, itoa::Buffer::new().format(number).as_bytes())
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<(), E> {
        self.number(number as f64, itoa::Buffer::new().format(number).as_bytes())
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<(), E> {
        self.number(number, &Number::Float(number).text())
    }

    fn visit_str<E: de::Error>(self, string: &str) -> Result<(), E> {
        let token = if std::mem::take(&mut self.is_at_name) { Token::Name } else { Token::String };
        self.emit(token(string.as_bytes()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut elements: A) -> Result<(), A::Error> {
        self.begin::<A::Error>(Kind::Array)?;
        self.is_rounding = true;
        while elements.next_element_seed(&mut *self)?.is_some() {}
        self.end()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<(), A::Error> {
        self.begin::<A::Error>(Kind::Object)?;
        self.is_at_name = true;
        while members.next_key_seed(&mut *self)?.is_some() {
            members.next_value_seed(&mut *self)?;
            self.is_at_name = true;
        }
        self.is_at_name = false;
        self.end()
    }
}
