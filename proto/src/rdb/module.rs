//! The values of Redis's modules.
//!
//! ```text
//! value   id, as a length | { tag, as a length | item } ... | 0
//! id      the type's name (9 characters of 6 bits) | the encoding's version (10 bits)
//! ```

use std::io::{self, BufRead, Write};

use super::error::{Error, Halt, Problem};
use super::input::Input;
use super::output::Output;
use super::{Kind, Piece};
use crate::bloom::{self, Chain, Filter, Flaw};
use crate::json;

const END: u64 = 0;
const SIGNED: u64 = 1;
const UNSIGNED: u64 = 2;
const FLOAT: u64 = 3;
const DOUBLE: u64 = 4;
const STRING: u64 = 5;

/// `MBbloom--`, version 4.
pub(super) const BLOOM_ID: u64 = 0x3016_e5a2_89be_f804;

/// `ReJSON-RL`. Version 3 holds JSON text, and all releases since 2.0 read it. Version 4 holds CBOR.
pub(super) const JSON_TEXT_ID: u64 = 0x45e2_5238_df91_2c03;
const JSON_CBOR_ID: u64 = 0x45e2_5238_df91_2c04;

const VERSION_MASK: u64 = (1 << 10) - 1;

const MALFORMED: Problem = Problem::Damaged("a module's data is malformed");

pub(super) fn name_of(id: u64) -> String {
    const ALPHABET: &[u8; 64] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_";
    (0..9).map(|index| char::from(ALPHABET[(id >> (58 - 6 * index)) as usize & 63])).collect()
}

/// The version of the encoding that an id names, and the kind of value.
pub(super) fn identify(id: u64) -> Result<(u8, Kind), Problem> {
    const KNOWN: &[(u64, Kind)] =
        &[(BLOOM_ID, Kind::Bloom), (JSON_TEXT_ID, Kind::Json), (JSON_CBOR_ID, Kind::Json)];
    if let Some((_, kind)) = KNOWN.iter().find(|(known, _)| *known == id) {
        return Ok(((id & VERSION_MASK) as u8, *kind));
    }
    let mut what = format!("the module type {}", name_of(id));
    if KNOWN.iter().any(|(known, _)| known | VERSION_MASK == id | VERSION_MASK) {
        what = format!("version {} of {what}", id & VERSION_MASK);
    }
    Err(Problem::Unsupported(what))
}

/// Skips what a module has saved, and tells whether that is empty: nothing but counts of zero, as
/// Redis Stack saves while it has no search index.
pub(super) fn skip_items(input: &mut Input<impl BufRead>) -> Result<bool, Problem> {
    let mut is_empty = true;
    loop {
        match input.length()? {
            END => return Ok(is_empty),
            SIGNED | UNSIGNED => {
                is_empty &= input.length()? == 0;
                continue;
            }
            FLOAT => _ = input.array::<4>()?,
            DOUBLE => _ = input.array::<8>()?,
            STRING => input.pieces(&mut Vec::new(), |_, _| Ok::<_, Problem>(()))?,
            _ => return Err(MALFORMED),
        }
        is_empty = false;
    }
}

fn expect_tag(input: &mut Input<impl BufRead>, tag: u64) -> Result<(), Problem> {
    if input.length()? == tag { Ok(()) } else { Err(MALFORMED) }
}

fn unsigned<T: TryFrom<u64>>(input: &mut Input<impl BufRead>) -> Result<T, Problem> {
    expect_tag(input, UNSIGNED)?;
    T::try_from(input.length()?).map_err(|_| MALFORMED)
}

fn double(input: &mut Input<impl BufRead>) -> Result<f64, Problem> {
    expect_tag(input, DOUBLE)?;
    Ok(f64::from_le_bytes(input.array()?))
}

impl From<Flaw> for Problem {
    fn from(flaw: Flaw) -> Self {
        match flaw {
            Flaw::Invalid => Self::Damaged("a Bloom filter's figures contradict each other"),
            Flaw::Outdated => Self::Unsupported("a Bloom filter of an early RedisBloom".into()),
            Flaw::TooLarge => Self::Unsupported("a Bloom filter of over 64 GB".into()),
        }
    }
}

pub(super) fn read_bloom<E: From<Problem>>(
    input: &mut Input<impl BufRead>,
    buffer: &mut Vec<u8>,
    visit: &mut impl FnMut(Piece<'_>) -> Result<(), E>,
) -> Result<(), E> {
    let _items: u64 = unsigned(input)?;
    let count: usize = unsigned(input)?;
    let options = unsigned(input)?;
    let mut chain = Chain { options, expansion: unsigned(input)?, filters: Default::default() };
    Chain::validate_options(options).map_err(Problem::from)?;
    for _ in 0..count.min(bloom::FILTERS_MAX + 1) {
        let capacity = unsigned(input)?;
        let error_rate = double(input)?;
        let hashes = unsigned(input)?;
        let bits_per_item = double(input)?;
        let bits: u64 = unsigned(input)?;
        let rounded_size: u64 = unsigned(input)?;
        expect_tag(input, STRING)?;
        let mut bytes = 0;
        input.pieces(buffer, |piece, _| {
            bytes += piece.len() as u64;
            visit(Piece::Bits(piece))
        })?;
        if bits != bytes * 8 || rounded_size != 0 {
            return Err(Problem::from(Flaw::Invalid).into());
        }
        let items = unsigned(input)?;
        chain.filters.push(Filter { capacity, error_rate, bits_per_item, hashes, bytes, items });
    }
    chain.validate().map_err(Problem::from)?;
    expect_tag(input, END)?;
    visit(Piece::Chain(&chain))
}

impl From<json::Error> for Problem {
    fn from(error: json::Error) -> Self {
        match error {
            json::Error::TooDeep => Self::Unsupported("a JSON document over 128 deep".into()),
            json::Error::TooLong => Self::Unsupported("a JSON document of over 512 MB".into()),
            _ => Self::Damaged("a JSON document is malformed"),
        }
    }
}

impl<E> From<json::Error> for Halt<E> {
    fn from(error: json::Error) -> Self {
        Self::Input(error.into())
    }
}

impl From<json::Error> for Error {
    fn from(error: json::Error) -> Self {
        Self::new(error.into(), None, None)
    }
}

pub(super) fn read_json<E>(
    input: &mut Input<impl BufRead>,
    version: u8,
    buffer: &mut Vec<u8>,
    visit: &mut impl FnMut(Piece<'_>) -> Result<(), Halt<E>>,
) -> Result<(), Halt<E>> {
    expect_tag(input, STRING)?;
    let mut string = input.string_reader(buffer)?;
    let is_cbor = u64::from(version) == JSON_CBOR_ID & VERSION_MASK;
    let read = if is_cbor { json::read_cbor } else { json::read };
    let outcome = read(&mut string, &mut |token| visit(Piece::Json(token)));
    string.finish()?;
    outcome?;
    Ok(expect_tag(input, END)?)
}

/// Writes the items of a module's value.
pub struct ModuleWriter<'w, W>(pub(super) &'w mut Output<W>);

impl<W: Write> ModuleWriter<'_, W> {
    fn unsigned(&mut self, number: u64) {
        self.0.length(UNSIGNED);
        self.0.length(number);
    }

    fn double(&mut self, number: f64) {
        self.0.length(DOUBLE);
        self.0.buffer.extend(number.to_le_bytes());
    }

    fn begin_string(&mut self, len: u64) {
        self.0.length(STRING);
        self.0.length(len);
    }

    /// Adds to the string that has been begun.
    pub fn push(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.0.bytes(bytes)
    }

    pub(super) fn json<E>(
        mut self,
        len: u64,
        push_text: impl FnOnce(&mut Self) -> Result<(), E>,
    ) -> Result<(), E> {
        self.begin_string(len);
        push_text(&mut self)?;
        self.0.length(END);
        Ok(())
    }

    pub(super) fn bloom<E>(
        mut self,
        chain: &Chain,
        mut push_bits: impl FnMut(&mut Self, &Filter) -> Result<(), E>,
    ) -> Result<(), E> {
        self.unsigned(chain.items());
        self.unsigned(chain.filters.len() as u64);
        self.unsigned(chain.options.into());
        self.unsigned(chain.expansion.into());
        for filter in &chain.filters {
            self.unsigned(filter.capacity);
            self.double(filter.error_rate);
            self.unsigned(filter.hashes.into());
            self.double(filter.bits_per_item);
            self.unsigned(filter.bytes * 8);
            self.unsigned(0);
            self.begin_string(filter.bytes);
            push_bits(&mut self, filter)?;
            self.unsigned(filter.items);
        }
        self.0.length(END);
        Ok(())
    }
}
