//! Trains dictionaries on the rows that are being written.
//!
//! The first comes early and is small. Later tries use larger samples and come ever more seldom,
//! and a new dictionary is kept only if it clearly beats the latest.

use super::compressor::Encoder;
use super::{Dictionaries, is_eligible};
use crate::base::row::Table;
use crate::base::units::{KB, MB};

const SAMPLE_BYTES_MIN: usize = 128 * KB;
const SAMPLE_BYTES_MAX: usize = MB;
const SAMPLE_BYTES_PER_DICTIONARY_BYTE: usize = 32;

/// Each pause between two samples is this many times the one before, up to a limit.
const GROWTH: usize = 4;
const RESUMED_PAUSE_BYTES: usize = 64 * MB;
const PAUSE_BYTES_MAX: usize = 2048 * MB;

/// One row in this many is kept out of the training, to judge the result by.
const HELD_OUT_ONE_IN: usize = 8;

/// About what zstd allocates to train, mostly for tables of a fixed size.
const TRAINING_BYTES: usize = 20 * MB;

/// Rows, end to end.
#[derive(Default)]
struct Sample {
    bytes: Vec<u8>,
    lengths: Vec<usize>,
}

impl Sample {
    fn push(&mut self, row: &[u8]) {
        self.bytes.extend_from_slice(row);
        self.lengths.push(row.len());
    }

    /// The bytes that the rows would be stored in.
    fn stored_len(&self, dictionary: Option<&[u8]>) -> usize {
        let Some(Ok(mut encoder)) = dictionary.map(|bytes| Encoder::new(0, bytes)) else {
            return self.bytes.len();
        };
        let mut rest = &self.bytes[..];
        let rows = self.lengths.iter().filter_map(|len| rest.split_off(..*len));
        rows.map(|row| encoder.encode(row).map_or(row.len(), <[u8]>::len)).sum()
    }
}

pub(crate) struct Trainer {
    training: Sample,
    held_out: Sample,
    /// The bytes of rows that are yet to be passed over before the next sample.
    pause_left: usize,
    /// The length of that pause, which also sets the size of the sample.
    pause: usize,
}

impl Default for Trainer {
    fn default() -> Self {
        Self {
            training: Sample::default(),
            held_out: Sample::default(),
            pause_left: 0,
            pause: SAMPLE_BYTES_MIN,
        }
    }
}

impl Trainer {
    /// A trainer whose first sample is as large as any, for data that exists already.
    pub fn for_existing_data() -> Self {
        Self { pause: SAMPLE_BYTES_MAX, ..Self::default() }
    }

    /// A trainer for a store that has a dictionary. It is in no hurry, since training takes a good
    /// part of a second.
    pub fn for_replacing() -> Self {
        Self { pause: RESUMED_PAUSE_BYTES, pause_left: RESUMED_PAUSE_BYTES, ..Self::default() }
    }

    /// Notes a plain row, and tells whether the sample is now ready for [`Trainer::train`].
    #[inline]
    pub fn observe(&mut self, table: Table, row: &[u8]) -> bool {
        if !is_eligible(table, row) {
            return false;
        }
        if self.pause_left > 0 {
            self.pause_left = self.pause_left.saturating_sub(row.len());
            return false;
        }
        if self.training.lengths.len() < self.held_out.lengths.len() * (HELD_OUT_ONE_IN - 1) {
            self.training.push(row);
        } else {
            self.held_out.push(row);
        }
        self.training.bytes.len() >= self.pause.min(SAMPLE_BYTES_MAX)
    }

    /// Trains a dictionary on the sample, and clears the sample. Returns the dictionary only if it
    /// stores the held-out rows in a sixteenth less space than they would take now. `make_way_for`
    /// is first told the memory that this takes.
    pub fn train(
        &mut self,
        dictionaries: &Dictionaries,
        make_way_for: impl Fn(usize),
    ) -> Option<Vec<u8>> {
        let training = std::mem::take(&mut self.training);
        let held_out = std::mem::take(&mut self.held_out);
        self.pause = (self.pause * GROWTH).min(PAUSE_BYTES_MAX);
        self.pause_left = self.pause;

        // No dictionary helps rows that do not even shrink together.
        let together = zstd::bulk::compress(&training.bytes, 1).ok()?.len();
        if together > training.bytes.len() / 16 * 15 {
            return None;
        }
        make_way_for(TRAINING_BYTES);
        let size = training.bytes.len() / SAMPLE_BYTES_PER_DICTIONARY_BYTE;
        // zstd gives up on a sample in which it finds nothing to use.
        let new = zstd::dict::from_continuous(&training.bytes, &training.lengths, size).ok()?;
        let latest = dictionaries.latest_number().and_then(|number| dictionaries.get(number));
        let len_now = held_out.stored_len(latest.map(|latest| &*latest.bytes));
        (held_out.stored_len(Some(&new)) < len_now - len_now / 16).then_some(new)
    }
}
