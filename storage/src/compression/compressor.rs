//! Compresses rows with the latest dictionary, as long as that pays.

use std::sync::Arc;

use zstd::zstd_safe::compress_bound;

use super::{COMPRESSED, Dictionaries, FRAME_HEAD_LEN, ROW_LENGTHS, frame_head, is_eligible};
use crate::base::row::Table;

/// Level 1 is a fifth faster, but its rows are 4% longer. Higher levels gain nothing on short rows.
const LEVEL: i32 = 3;

/// After this many consecutive rows of similar size fail to shrink, only one in this many is tried.
const FAILURES_MAX: u8 = 32;

/// Compresses with one dictionary.
pub(super) struct Encoder {
    number: u8,
    context: zstd::bulk::Compressor<'static>,
    frame: Vec<u8>,
}

impl Encoder {
    pub fn new(number: u8, dictionary: &[u8]) -> std::io::Result<Self> {
        let mut context = zstd::bulk::Compressor::with_dictionary(LEVEL, dictionary)?;
        context.include_dictid(false)?;
        context.include_contentsize(false)?;
        let frame = Vec::with_capacity(compress_bound(*ROW_LENGTHS.end()));
        Ok(Self { number, context, frame })
    }

    /// The compressed row, unless that saves too little to be worth decompressing.
    pub fn encode(&mut self, row: &[u8]) -> Option<&[u8]> {
        self.frame.clear();
        self.context.compress_to_buffer(row, &mut self.frame).ok()?;
        // The head is left out, since it follows from the length. Any window that holds the row
        // will do, but the block may not be of another type, as it is if zstd has found no gain.
        let (head, block) = self.frame.split_first_chunk::<FRAME_HEAD_LEN>()?;
        let expected = frame_head(block.len());
        if head[..5] != expected[..5] || head[6..] != expected[6..] {
            return None;
        }
        let stored = &mut self.frame[FRAME_HEAD_LEN - 1..];
        stored[0] = COMPRESSED | self.number;
        (stored.len() <= row.len() - row.len() / 8).then_some(stored)
    }
}

pub(crate) struct Compressor {
    dictionaries: Arc<Dictionaries>,
    len_max: usize,
    encoder: Option<Encoder>,
    /// The rows since one last shrank, by the binary logarithm of their length.
    failures: [u8; ROW_LENGTHS.end().ilog2() as usize + 1],
}

impl Compressor {
    pub fn new(dictionaries: Arc<Dictionaries>) -> Self {
        Self { dictionaries, len_max: usize::MAX, encoder: None, failures: Default::default() }
    }

    /// Leaves rows of more than `len_max` bytes as they are.
    pub fn up_to(self, len_max: usize) -> Self {
        Self { len_max, ..self }
    }

    /// The form in which to store `row`: compressed, or else as it is.
    #[inline]
    pub fn stored_form<'a>(&'a mut self, table: Table, row: &'a [u8]) -> &'a [u8] {
        if row.len() <= self.len_max && is_eligible(table, row) {
            self.compress(row).unwrap_or(row)
        } else {
            row
        }
    }

    fn compress(&mut self, row: &[u8]) -> Option<&[u8]> {
        let number = self.dictionaries.latest_number()?;
        if self.encoder.as_ref().is_none_or(|encoder| encoder.number != number) {
            self.encoder = Encoder::new(number, &self.dictionaries.get(number)?.bytes).ok();
            self.failures.fill(0);
        }
        let failures = &mut self.failures[row.len().ilog2() as usize];
        *failures += 1;
        if *failures > FAILURES_MAX {
            if *failures < 2 * FAILURES_MAX {
                return None;
            }
            *failures = FAILURES_MAX;
        }
        let stored = self.encoder.as_mut()?.encode(row)?;
        *failures = 0;
        Some(stored)
    }
}
