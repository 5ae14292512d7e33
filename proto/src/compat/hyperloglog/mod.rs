//! HyperLogLogs, as the strings that Redis keeps them in.
//!
//! ```text
//! "HYLL" | encoding | unused (3) | cached estimate (8) | registers
//! ```
//!
//! The estimate is little-endian, and its top bit marks it as stale. There are 16384 registers:
//! *dense*, six bits each with the lowest first, or *sparse*, as runs. Clients can store any bytes,
//! so nothing here trusts them.

mod estimate;
mod sparse;

use std::borrow::Cow;
use std::ops::Range;

use smallvec::SmallVec;

use self::estimate::Histogram;
use super::bits;

const INDEX_BITS: u32 = 14;
const REGISTERS: usize = 1 << INDEX_BITS;

const MAGIC: &[u8] = b"HYLL";
const ENCODING_AT: usize = 4;
const DENSE: u8 = 0;
const SPARSE: u8 = 1;
const ESTIMATE_AT: usize = 8;
const HEADER_LEN: usize = 16;
const DENSE_LEN: usize = HEADER_LEN + REGISTERS * 6 / 8;
const EMPTY: &[u8] = b"HYLL\x01\0\0\0\0\0\0\0\0\0\0\0\x7f\xff";

/// No valid HyperLogLog is this long, so the rest of a longer one need not be read.
pub const LEN_READ_MAX: usize = HEADER_LEN + 2 * REGISTERS + 1;

/// About what it costs to record an edit, in bytes.
const EDIT_COST: usize = 48;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Invalid {
    #[error("WRONGTYPE Key is not a valid HyperLogLog string value.")]
    Header,
    #[error("INVALIDOBJ Corrupted HLL object detected")]
    Registers,
}

/// A HyperLogLog's bytes, and how they have been changed.
pub struct Sketch<'a> {
    bytes: Cow<'a, [u8]>,
    /// The changes so far, or `None` once writing all the bytes would cost less.
    edits: Option<SmallVec<[Edit; 2]>>,
    place: sparse::Place,
}

type Edit = (Range<usize>, SmallVec<[u8; 8]>);

impl<'a> Sketch<'a> {
    /// Returns an empty HyperLogLog, which counts as changed.
    pub fn created() -> Self {
        Self { bytes: EMPTY.into(), edits: None, place: sparse::Place::FIRST }
    }

    /// Checks the header only. As in Redis, damaged registers show when they are needed.
    pub fn parse(bytes: Cow<'a, [u8]>) -> Result<Self, Invalid> {
        match (bytes.strip_prefix(MAGIC), bytes.len()) {
            (Some([DENSE, ..]), DENSE_LEN) | (Some([SPARSE, ..]), HEADER_LEN..) => {
                Ok(Self { bytes, edits: Some(SmallVec::new()), place: sparse::Place::FIRST })
            }
            _ => Err(Invalid::Header),
        }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn is_dense(&self) -> bool {
        self.bytes[ENCODING_AT] == DENSE
    }

    /// `None` if nothing has changed.
    pub fn into_changed(self) -> Option<Sketch<'static>> {
        let Self { bytes, edits, place } = self;
        let is_changed = edits.as_ref().is_none_or(|edits| !edits.is_empty());
        is_changed.then(|| Sketch { bytes: bytes.into_owned().into(), edits, place })
    }

    /// The splices that turn the parsed bytes into the present ones, unless there are too many.
    pub fn edits(&self) -> Option<impl Iterator<Item = (Range<usize>, &[u8])> + Clone> {
        Some(self.edits.as_ref()?.iter().map(|(range, bytes)| (range.clone(), &**bytes)))
    }

    /// Adds an element, and returns whether a register changed. If so, the caller must mark the
    /// estimate as stale. A sparse string turns dense rather than grow past `sparse_len_max`.
    pub fn add(&mut self, element: &[u8], sparse_len_max: usize) -> Result<bool, Invalid> {
        let hash = super::murmur::hash_64a(element, 0xadc8_3b19);
        let rest = hash >> INDEX_BITS | 1 << (u64::BITS - INDEX_BITS);
        self.raise(hash as usize % REGISTERS, rest.trailing_zeros() as u8 + 1, sparse_len_max)
    }

    /// Raises the registers to those of `union`, which must include this one.
    pub fn absorb(&mut self, union: &Union, sparse_len_max: usize) -> Result<(), Invalid> {
        if union.has_dense {
            self.make_dense(&union.registers);
        } else {
            // Most registers stay as they are, and comparing them in blocks is the quickest.
            let mut own = Union::default();
            own.add(self)?;
            let blocks =
                union.registers.as_chunks::<32>().0.iter().zip(own.registers.as_chunks::<32>().0);
            for (start, (new, old)) in
                (0..).step_by(32).zip(blocks).filter(|(_, (new, old))| new != old)
            {
                for (index, (new, _)) in
                    (start..).zip(new.iter().zip(old)).filter(|(_, (new, old))| new > old)
                {
                    self.raise(index, *new, sparse_len_max)?;
                }
            }
        }
        self.mark_stale();
        Ok(())
    }

    pub fn turn_dense(&mut self) -> Result<(), Invalid> {
        if !self.is_dense() {
            let mut own = Union::default();
            own.add(self)?;
            self.make_dense(&own.registers);
        }
        Ok(())
    }

    pub fn mark_stale(&mut self) {
        self.splice(HEADER_LEN - 1..HEADER_LEN, &[self.bytes[HEADER_LEN - 1] | 0x80]);
    }

    pub fn cached_estimate(&self) -> Option<i64> {
        let estimate = i64::from_le_bytes(*self.bytes[ESTIMATE_AT..].first_chunk()?);
        (estimate >= 0).then_some(estimate)
    }

    /// Works the estimate out, and caches it.
    pub fn estimate(&mut self) -> Result<i64, Invalid> {
        let estimate = if self.is_dense() {
            let mut own = Union::default();
            own.add(self)?;
            own.estimate()
        } else {
            let mut histogram = Histogram::default();
            sparse::for_each_run(self.registers(), |run, value| histogram.add(value, run.len()))?;
            histogram.estimate()
        };
        self.splice(ESTIMATE_AT..HEADER_LEN, &estimate.to_le_bytes());
        Ok(estimate)
    }

    fn registers(&self) -> &[u8] {
        &self.bytes[HEADER_LEN..]
    }

    fn raise(&mut self, index: usize, value: u8, sparse_len_max: usize) -> Result<bool, Invalid> {
        if !self.is_dense() {
            if let Some(is_changed) = self.raise_sparse(index, value, sparse_len_max)? {
                return Ok(is_changed);
            }
            self.turn_dense()?;
        }
        let at = HEADER_LEN + index * 6 / 8;
        let shift = index * 6 % 8;
        let len = if shift > 2 { 2 } else { 1 };
        let word = u16::from_le_bytes([self.bytes[at], self.bytes[at + len - 1]]);
        let is_raised = u16::from(value) > word >> shift & 0x3f;
        if is_raised {
            let word = word & !(0x3f << shift) | u16::from(value) << shift;
            self.splice(at..at + len, &word.to_le_bytes()[..len]);
        }
        Ok(is_raised)
    }

    fn make_dense(&mut self, registers: &[u8; REGISTERS]) {
        let mut bytes = vec![0; DENSE_LEN];
        bytes[..HEADER_LEN].copy_from_slice(&self.bytes[..HEADER_LEN]);
        bytes[ENCODING_AT] = DENSE;
        bits::pack(registers, &mut bytes[HEADER_LEN..]);
        if bytes != *self.bytes {
            self.edits = None;
        }
        self.bytes = bytes.into();
    }

    fn splice(&mut self, range: Range<usize>, inserted: &[u8]) {
        self.bytes.to_mut().splice(range.clone(), inserted.iter().copied());
        if self.edits.as_ref().is_some_and(|edits| edits.len() > 4 + self.bytes.len() / EDIT_COST) {
            self.edits = None;
        }
        if let Some(edits) = &mut self.edits {
            edits.push((range, inserted.into()));
        }
    }
}

/// The largest value of each register among some HyperLogLogs.
pub struct Union {
    /// Boxed, since moving them would take longer than merging them.
    registers: Box<[u8; REGISTERS]>,
    has_dense: bool,
}

impl Default for Union {
    fn default() -> Self {
        Self { registers: Box::new([0; REGISTERS]), has_dense: false }
    }
}

impl Union {
    pub fn add(&mut self, sketch: &Sketch<'_>) -> Result<(), Invalid> {
        if sketch.is_dense() {
            self.has_dense = true;
            bits::raise_to_packed(&mut *self.registers, sketch.registers());
            return Ok(());
        }
        sparse::for_each_run(sketch.registers(), |run, value| {
            if value > 0 {
                for own in &mut self.registers[run] {
                    *own = value.max(*own);
                }
            }
        })
    }

    pub fn estimate(&self) -> i64 {
        Histogram::of(&self.registers).estimate()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whatever the bytes, nothing panics, and the edits lead to the result.
    #[test]
    fn edits_describe_every_change_even_to_damaged_strings() {
        let (mut rng, mut sound) = (fastrand::Rng::with_seed(1), EMPTY.to_vec());
        let (mut edited, mut refused) = (0, 0);
        for round in 0..1500 {
            let mut bytes = sound.clone();
            let is_damaged = round % 2 == 1;
            match rng.u8(..3) {
                _ if !is_damaged => {}
                0 => bytes.truncate(rng.usize(..bytes.len())),
                1 => bytes.extend((0..rng.u8(1..4)).map(|_| rng.u8(..))),
                _ => bytes[rng.usize(..sound.len())] = rng.u8(..),
            }
            let Ok(mut sketch) = Sketch::parse(bytes.clone().into()) else { continue };
            let added =
                (0..3).try_for_each(|_| sketch.add(&rng.u64(..).to_le_bytes(), 3000).map(drop));
            let result = added.and_then(|()| sketch.estimate());
            assert!(result.is_ok() || is_damaged);
            refused += usize::from(result.is_err());
            if let Some(edits) = sketch.edits() {
                edits.for_each(|(range, new)| drop(bytes.splice(range, new.iter().copied())));
                assert_eq!(bytes, sketch.bytes());
                edited += 1;
            }
            if !is_damaged {
                sound = sketch.bytes().to_vec();
            }
        }
        assert!(edited > 1000 && refused > 300, "{edited} edited, {refused} refused");
        assert_eq!(sound.len(), DENSE_LEN);
    }

    #[test]
    fn a_value_too_large_for_a_run_makes_the_string_dense() {
        let mut sketch = Sketch::created();
        assert_eq!((sketch.raise(5, 32, 3000), sketch.is_dense()), (Ok(true), false));
        assert_eq!((sketch.raise(REGISTERS - 1, 33, 3000), sketch.is_dense()), (Ok(true), true));
        let mut union = Union::default();
        union.add(&sketch).unwrap();
        assert_eq!((union.registers[5], union.registers[REGISTERS - 1]), (32, 33));
    }
}
