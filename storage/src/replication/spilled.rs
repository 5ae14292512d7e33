//! Bytes of the stream that a transaction had too many of for memory.
//!
//! They lie in the cold tier, in a collection of chunks that is durable before the commit. So the
//! journal and the queue only refer to them, and they are read once, to be copied to the backlog.

use thermocline_proto::schema::SpilledStream;

use crate::base::error::Failure;
use crate::base::row::{Id, Part, RowKey, Value};
use crate::cold::ColdTier;

pub(super) const CHUNK_LEN: usize = 32 << 10;

/// The row of the chunk that starts at `offset`.
pub(super) fn chunk_row(id: Id, offset: u64) -> RowKey {
    Part::Chunk.row(id, &offset.to_be_bytes(), &[])
}

pub(super) fn read_chunk(cold: &ColdTier, id: Id, offset: u64) -> Result<Value, Failure> {
    let chunk = cold.get(&chunk_row(id, offset))?;
    if chunk.len() != CHUNK_LEN {
        return Err(Failure::new("a transaction's commands for replicas are missing"));
    }
    Ok(chunk)
}

/// A stretch of the stream on its way to the backlog.
#[derive(Default)]
pub(super) struct Stretch {
    pub bytes: Vec<u8>,
    /// The parts that are in the cold tier, each with the length of `bytes` that comes before it.
    spilled: Vec<(usize, SpilledStream)>,
}

impl Stretch {
    pub fn len(&self) -> u64 {
        self.bytes.len() as u64 + self.spilled.iter().map(|(_, part)| part.len).sum::<u64>()
    }

    pub fn has_spilled(&self) -> bool {
        !self.spilled.is_empty()
    }

    pub fn push_spilled(&mut self, part: SpilledStream) {
        self.spilled.push((self.bytes.len(), part));
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.spilled.clear();
    }

    /// Moves all of `later` to the end.
    pub fn append(&mut self, later: &mut Self) {
        let start = self.bytes.len();
        self.spilled.extend(later.spilled.drain(..).map(|(at, part)| (start + at, part)));
        if start == 0 {
            std::mem::swap(&mut self.bytes, &mut later.bytes);
        }
        self.bytes.append(&mut later.bytes);
    }

    /// Visits all the bytes, in order.
    pub fn each(
        &self,
        cold: &ColdTier,
        mut visit: impl FnMut(&[u8]) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let mut from = 0;
        for (at, part) in &self.spilled {
            visit(&self.bytes[from..*at])?;
            for offset in (0..part.len).step_by(CHUNK_LEN) {
                visit(&read_chunk(cold, part.id, offset)?)?;
            }
            from = *at;
        }
        visit(&self.bytes[from..])
    }
}
