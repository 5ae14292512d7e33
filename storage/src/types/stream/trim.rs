//! Removing a stream's oldest entries.

use super::{BLOCKS, Index, Stream, StreamId};
use crate::base::error::Result;
use crate::engine::txn::Txn;
use crate::engine::txn::view::View;

#[derive(Clone, Copy, Debug)]
pub enum Threshold {
    MaxLen(u64),
    MinId(StreamId),
}

#[derive(Clone, Copy, Debug)]
pub enum Precision {
    Exact,
    /// Only whole blocks go, and no more than `limit` entries.
    Blocks {
        limit: u64,
    },
}

impl Stream {
    /// Removes the oldest entries, and returns their number. This may commit in steps, so a command
    /// must read or write nothing afterwards.
    pub fn trim(
        &mut self,
        txn: &mut Txn<'_>,
        threshold: Threshold,
        precision: Precision,
    ) -> Result<u64> {
        self.trim_with(txn, threshold, precision, |_, _| {})
    }

    /// Like [`Stream::trim`]. If anything is to go, `before` is first told how many entries stay.
    pub fn trim_with(
        &mut self,
        txn: &mut Txn<'_>,
        threshold: Threshold,
        precision: Precision,
        before: impl FnOnce(&mut Txn<'_>, u64),
    ) -> Result<u64> {
        let len = self.summary.len;
        let (mut entries, mut blocks) = match threshold {
            _ if !self.exists() => return Ok(0),
            Threshold::MaxLen(most) if len <= most => return Ok(0),
            Threshold::MaxLen(most) => (len - most, self.blocks_before(txn, len - most)?),
            Threshold::MinId(id) => {
                let index = self.block_index(txn, id)?;
                let is_passed = self.block(txn, index)?.is_some_and(|block| block.last_id < id);
                (self.rank_of(txn, id)?, index + u64::from(is_passed))
            }
        };
        if let Precision::Blocks { limit } = precision {
            if limit < entries {
                blocks = blocks.min(self.blocks_before(txn, limit)?);
            }
            entries = self.block_start(txn, blocks)?;
        }
        if (entries, blocks) == (0, 0) {
            return Ok(0);
        }
        before(txn, len - entries);
        let sealed = BLOCKS.len(txn, &self.entry)?;
        self.open_block = self.open_block.filter(|_| blocks <= sealed);
        self.summary.first_id = self.id_at(txn, entries)?.unwrap_or_default();
        self.summary.len -= entries;
        self.save(txn)?;
        self.purge(txn, Index::Blocks, 0, 0..blocks.min(sealed))?;
        Ok(entries)
    }

    /// How many blocks lie wholly before `rank`.
    fn blocks_before(&self, view: &mut View<'_>, rank: u64) -> Result<u64> {
        match self.id_at(view, rank)? {
            Some(id) => self.block_index(view, id),
            None => self.block_count(view),
        }
    }
}
