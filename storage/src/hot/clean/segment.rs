//! A block of memory with the records of rows, end to end.
//!
//! ```text
//! a record:  head | length of tail | length of value, and whether it is large | tail | value
//! ```
//!
//! The first three are varints. *Head* and *tail* are the row's [`Identity`]. A large value lies
//! beside the segment, and its record holds a number in place of the length. So may a smaller one
//! that is about to be dropped again.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use prost::encoding::{decode_varint, encode_varint};

use super::index::OFFSET_BITS;
use crate::base::row::{Identity, Value};
use crate::base::units::KB;

/// With the two counts of its `Arc`, a segment fills one of the allocator's sizes exactly.
pub(super) const SEGMENT_BYTES: usize = (1 << OFFSET_BITS) - 2 * size_of::<usize>();

/// A longer value has pages of its own, so dropping it leaves no hole in the heap.
const VALUE_LEN_MAX: usize = 16 * KB;

/// The most bytes that a record's three varints take.
const PREAMBLE_LEN_MAX: usize = 30;

/// Which of the two LRU orders a segment is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Queue {
    Probation,
    Protected,
}

/// What a record holds of its row's value.
#[derive(Clone)]
pub(super) enum Stored {
    Here(Range<usize>),
    Large(usize),
}

#[derive(Clone)]
pub(super) struct Record<'a> {
    pub identity: Identity<'a>,
    pub value: Stored,
    pub extent: Range<usize>,
}

/// Decodes short varints by hand: every lookup needs this, and `prost`'s decoder is not inlined.
#[inline(always)]
fn take_varint(bytes: &mut &[u8]) -> u64 {
    let (number, len) = match **bytes {
        [low @ ..0x80, ..] => (low.into(), 1),
        [low, high @ ..0x80, ..] => (u64::from(low & 0x7f) | u64::from(high) << 7, 2),
        _ => return decode_varint(bytes).expect("a record starts with three varints"),
    };
    *bytes = &bytes[len..];
    number
}

impl<'a> Record<'a> {
    #[inline(always)]
    pub fn read(bytes: &'a [u8], offset: usize) -> Self {
        let mut rest = &bytes[offset..];
        let head = take_varint(&mut rest);
        let tail_len = take_varint(&mut rest) as usize;
        let value = take_varint(&mut rest) as usize;
        let start = bytes.len() - rest.len() + tail_len;
        let (value, end) = match (value & 1, value >> 1) {
            (0, len) => (Stored::Here(start..start + len), start + len),
            (_, number) => (Stored::Large(number), start),
        };
        Self { identity: Identity { head, tail: &rest[..tail_len] }, value, extent: offset..end }
    }
}

pub(super) struct Segment {
    pub queue: Queue,
    bytes: Arc<[u8]>,
    /// Where the records end.
    pub len: usize,
    /// Values may share the bytes of a sealed segment, since nothing is added to it any more.
    pub is_sealed: bool,
    large: Vec<Value>,
    large_bytes: usize,
    /// The records that the index points to.
    pub live_rows: u32,
    /// The bytes of the records that the index no longer points to.
    pub garbage: usize,
    /// The rows that got their first use since the segment last moved to the front of its queue.
    pub used_rows: AtomicU32,
}

/// The most that a record takes.
pub(super) fn record_len_max(identity: Identity<'_>, value_len: usize) -> usize {
    PREAMBLE_LEN_MAX + identity.tail.len() + if is_large(value_len) { 0 } else { value_len }
}

pub(super) fn is_large(value_len: usize) -> bool {
    value_len > VALUE_LEN_MAX
}

fn as_spare(bytes: Arc<[u8]>) -> Option<Arc<[u8]>> {
    (bytes.len() == SEGMENT_BYTES && Arc::strong_count(&bytes) == 1).then_some(bytes)
}

impl Segment {
    /// Allocates a segment or reuses `spare`. It exceeds the usual size only if its first record
    /// does, which takes a huge key.
    pub fn new(queue: Queue, first_len: usize, spare: Option<Arc<[u8]>>) -> Self {
        let allocate = || std::iter::repeat_n(0, SEGMENT_BYTES.max(first_len)).collect();
        Self {
            queue,
            bytes: spare.filter(|spare| spare.len() >= first_len).unwrap_or_else(allocate),
            len: 0,
            is_sealed: false,
            large: Vec::new(),
            large_bytes: 0,
            live_rows: 0,
            garbage: 0,
            used_rows: AtomicU32::new(0),
        }
    }

    /// The segment's memory, if another segment can use it.
    pub fn into_spare(self) -> Option<Arc<[u8]>> {
        as_spare(self.bytes)
    }

    /// The memory that dropping the segment would free.
    pub fn weight(&self) -> usize {
        size_of::<Self>() + self.bytes.len() + self.large_bytes
    }

    #[inline]
    pub fn bytes(&self) -> &Arc<[u8]> {
        &self.bytes
    }

    #[inline]
    pub fn record(&self, offset: usize) -> Record<'_> {
        Record::read(&self.bytes, offset)
    }

    /// The value's bytes, which may be compressed.
    #[inline]
    pub fn stored(&self, value: &Stored) -> &[u8] {
        match value {
            Stored::Here(range) => &self.bytes[range.clone()],
            Stored::Large(number) => &self.large[*number],
        }
    }

    /// Like [`Segment::stored`], but as a [`Value`], which shares the memory where it can.
    #[inline]
    pub fn lend(&self, value: Stored) -> Value {
        match value {
            Stored::Here(range) if self.is_sealed => Value::within(&self.bytes, range),
            Stored::Here(range) => Value::from(&self.bytes[range]),
            Stored::Large(number) => self.large[number].clone(),
        }
    }

    pub fn has_space_for(&self, record_len: usize) -> bool {
        self.len + self.large_bytes + record_len <= SEGMENT_BYTES
    }

    /// Adds a record and returns its offset.
    pub fn append(&mut self, identity: Identity<'_>, value: &[u8]) -> usize {
        debug_assert!(!is_large(value.len()));
        self.write(identity, value.len() << 1, value)
    }

    pub fn append_large(&mut self, identity: Identity<'_>, value: Value) -> usize {
        self.large_bytes += value.heap_size();
        self.large.push(value);
        self.write(identity, (self.large.len() - 1) << 1 | 1, &[])
    }

    fn write(&mut self, identity: Identity<'_>, descriptor: usize, value: &[u8]) -> usize {
        let offset = self.len;
        let bytes = Arc::get_mut(&mut self.bytes).expect("only a sealed segment is shared");
        let capacity = bytes.len();
        let mut rest = &mut bytes[offset..];
        for number in [identity.head, identity.tail.len() as u64, descriptor as u64] {
            encode_varint(number, &mut rest);
        }
        for part in [identity.tail, value] {
            bytes::BufMut::put_slice(&mut rest, part);
        }
        self.len = capacity - rest.len();
        self.live_rows += 1;
        debug_assert_eq!(self.record(offset).extent, offset..self.len);
        debug_assert_eq!(self.record(offset).identity, identity);
        offset
    }

    /// Replaces a value with another of its length, unless a reader shares the segment. Tells
    /// whether it did.
    pub fn overwrite(&mut self, old: &Stored, new: &[u8]) -> bool {
        if let Stored::Here(range) = old
            && range.len() == new.len()
            && let Some(bytes) = Arc::get_mut(&mut self.bytes)
        {
            bytes[range.clone()].copy_from_slice(new);
            return true;
        }
        false
    }

    /// Makes a record garbage, and returns its value if that is large.
    pub fn retire(&mut self, offset: usize) -> Option<Value> {
        let Record { value, extent, .. } = self.record(offset);
        self.live_rows -= 1;
        self.garbage += extent.len();
        let Stored::Large(number) = value else { return None };
        let value = std::mem::take(&mut self.large[number]);
        self.large_bytes -= value.heap_size();
        Some(value)
    }

    /// Ends the appending. A segment that large values have filled moves to a smaller allocation, and
    /// returns the old one as a spare.
    pub fn seal(&mut self) -> Option<Arc<[u8]>> {
        self.is_sealed = true;
        if self.len >= self.bytes.len() - self.bytes.len() / 8 {
            return None;
        }
        let used = self.bytes[..self.len].into();
        as_spare(std::mem::replace(&mut self.bytes, used))
    }
}
