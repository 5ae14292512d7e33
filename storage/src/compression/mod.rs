//! Compresses the rows of keys one by one, with zstd dictionaries that are trained on the data.
//!
//! One row is too short to compress by itself, and a block of rows must be decompressed whole for
//! each read. With a dictionary, a single row shrinks about as well as a block would.
//!
//! ```text
//! 0x80 + number of the dictionary | the content of one compressed zstd block
//! ```
//!
//! No header's tag has the high bit, so the first byte tells the two forms apart. Only the two
//! tiers hold compressed rows: what a transaction gets is plain.

mod compressor;
mod trainer;

use std::cell::RefCell;
use std::ops::RangeInclusive;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Acquire, Release};

use zstd::zstd_safe::{DCtx, DDict, MAGICNUMBER};

pub(crate) use self::compressor::Compressor;
pub(crate) use self::trainer::Trainer;
use crate::base::error::Failure;
use crate::base::header::Header;
use crate::base::kind::Kind;
use crate::base::row::{Table, Value};
use crate::base::units::KB;

const COMPRESSED: u8 = 0x80;

/// A shorter row cannot gain much, and a longer one is kept outside the segments.
const ROW_LENGTHS: RangeInclusive<usize> = 32..=16 * KB;

/// A longer row is compressed only if it is a string. A command often needs just one element of a
/// collection, and would have to decompress them all.
pub(crate) const SHORT_ROW_LEN_MAX: usize = 2 * KB;

/// What precedes the block's content in a frame: the magic number, a descriptor that announces no
/// optional field, the size of the window, and the block's header (RFC 8878, section 3.1.1).
const FRAME_HEAD_LEN: usize = 9;

/// The head of a frame whose one block is compressed and has `len` bytes.
fn frame_head(len: usize) -> [u8; FRAME_HEAD_LEN] {
    const WINDOW_OF_128_KB: u8 = 7 << 3;
    const LAST_AND_COMPRESSED: u32 = 0b101;
    let [a, b, c, d] = MAGICNUMBER.to_le_bytes();
    let [low, middle, high, _] = ((len as u32) << 3 | LAST_AND_COMPRESSED).to_le_bytes();
    [a, b, c, d, 0, WINDOW_OF_128_KB, low, middle, high]
}

pub(crate) const DICTIONARIES_MAX: usize = COMPRESSED as usize;

#[inline]
pub(crate) fn is_compressed(table: Table, stored: &[u8]) -> bool {
    table == Table::Keys && stored.first().is_some_and(|tag| tag & COMPRESSED != 0)
}

/// The number of the dictionary with which a key's row is compressed, if it is.
#[inline]
pub(crate) fn dictionary_of(stored: &[u8]) -> Option<u8> {
    is_compressed(Table::Keys, stored).then(|| stored[0] & !COMPRESSED)
}

/// Changes a compressed row to name its dictionary by another number.
#[inline]
pub(crate) fn renumber(stored: &mut [u8], number: u8) {
    stored[0] = COMPRESSED | number;
}

/// Whether a row is one that may be compressed. That of a key with an id is not: it is the root of
/// a tree or the like, which every command on the key reads and most writes change.
#[inline]
pub(crate) fn is_eligible(table: Table, row: &[u8]) -> bool {
    table == Table::Keys
        && ROW_LENGTHS.contains(&row.len())
        && Header::parse(row).is_some_and(|(header, _)| {
            header.id.is_none() && (row.len() <= SHORT_ROW_LEN_MAX || header.kind == Kind::String)
        })
}

struct Dictionary {
    bytes: Box<[u8]>,
    /// Built on first use, since an old dictionary may have no rows left.
    decoder: OnceLock<Option<DDict<'static>>>,
}

/// Every dictionary of a store, by number. None ever changes, and new rows use the latest.
pub(crate) struct Dictionaries {
    by_number: [OnceLock<Dictionary>; DICTIONARIES_MAX],
    len: AtomicU8,
}

impl Default for Dictionaries {
    fn default() -> Self {
        Self { by_number: [const { OnceLock::new() }; DICTIONARIES_MAX], len: AtomicU8::new(0) }
    }
}

/// What a thread needs to decompress a row.
#[derive(Default)]
struct Scratch {
    context: DCtx<'static>,
    frame: Vec<u8>,
    row: Vec<u8>,
}

thread_local! {
    static SCRATCH: RefCell<Scratch> = RefCell::default();
}

impl Dictionaries {
    /// The number that the next dictionary would get, unless the numbers are used up.
    pub fn next_number(&self) -> Option<u8> {
        Some(self.len.load(Acquire)).filter(|len| usize::from(*len) < DICTIONARIES_MAX)
    }

    /// Only one thread may add at a time.
    pub fn add(&self, number: u8, bytes: &[u8]) {
        assert_eq!(Some(number), self.next_number(), "dictionaries are numbered in order");
        let dictionary = || Dictionary { bytes: bytes.into(), decoder: OnceLock::new() };
        self.by_number[usize::from(number)].get_or_init(dictionary);
        self.len.store(number + 1, Release);
    }

    #[inline]
    pub fn latest_number(&self) -> Option<u8> {
        self.len.load(Acquire).checked_sub(1)
    }

    fn get(&self, number: u8) -> Option<&Dictionary> {
        self.by_number[usize::from(number)].get()
    }

    pub fn bytes_of(&self, number: u8) -> Option<&[u8]> {
        self.get(number).map(|dictionary| &*dictionary.bytes)
    }

    /// Returns the original row, decompressing `stored` if it is compressed.
    #[inline]
    pub fn plain(&self, table: Table, stored: &[u8]) -> Result<Value, Failure> {
        if !is_compressed(table, stored) {
            return Ok(stored.into());
        }
        SCRATCH.with_borrow_mut(|scratch| {
            self.decompress(stored, scratch)?;
            Ok(scratch.row[..].into())
        })
    }

    /// Like [`Dictionaries::plain`], without a copy of a row that is not compressed.
    #[inline]
    pub fn plain_value(&self, table: Table, stored: Value) -> Result<Value, Failure> {
        if is_compressed(table, &stored) { self.plain(table, &stored) } else { Ok(stored) }
    }

    fn decompress(&self, stored: &[u8], scratch: &mut Scratch) -> Result<(), Failure> {
        let number = stored[0] & !COMPRESSED;
        let damaged = |reason: &str| {
            Failure::new(format_args!("a row compressed with dictionary {number}: {reason}"))
        };
        let dictionary = self.get(number).ok_or_else(|| damaged("the dictionary is missing"))?;
        let decoder = dictionary.decoder.get_or_init(|| DDict::try_create(&dictionary.bytes));
        let decoder = decoder.as_ref().ok_or_else(|| damaged("the dictionary is damaged"))?;
        let Scratch { context, frame, row } = scratch;
        frame.clear();
        frame.extend_from_slice(&frame_head(stored.len() - 1));
        frame.extend_from_slice(&stored[1..]);
        row.clear();
        row.reserve(*ROW_LENGTHS.end());
        let outcome = context.decompress_using_ddict(row, frame, decoder);
        outcome.map(drop).map_err(|code| damaged(zstd::zstd_safe::get_error_name(code)))
    }
}

#[cfg(test)]
pub(crate) mod tests;
