//! Removing a stream's oldest entries.

use super::{BLOCKS, ENTRIES, Index, Stream, StreamId};
use crate::base::error::Result;
use crate::btree::Direction;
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

/// What is to become of an entry that a trim has reached.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Remove,
    Keep,
    /// It is kept, and so are all later entries.
    KeepRest,
}

/// The entries that a trim would remove.
#[derive(Default)]
pub struct TrimPlan {
    /// The number of the oldest entries.
    pub oldest: u64,
    /// Those that come after an entry which is kept.
    pub scattered: Vec<StreamId>,
    /// The first block has no entries left, and is to go too.
    pub passes_empty_block: bool,
}

impl Stream {
    /// Plans a trim in which `judge` may spare entries. As in Redis, it ends before a block that
    /// could take it past `limit` entries, and after one that it would not have removed whole.
    pub fn plan_trim(
        &self,
        view: &mut View<'_>,
        threshold: Threshold,
        limit: u64,
        mut judge: impl FnMut(&mut View<'_>, StreamId) -> Result<Verdict>,
    ) -> Result<TrimPlan> {
        let mut plan = TrimPlan::default();
        let mut removed = 0;
        let mut rank = 0;
        for index in 0..self.block_count(view)? {
            let ranks = rank..self.block_start(view, index + 1)?;
            let block_len = ranks.end - ranks.start;
            if removed + block_len > limit {
                break;
            }
            let is_passed = match threshold {
                Threshold::MaxLen(most) => self.summary.len - removed - block_len >= most,
                Threshold::MinId(id) => self.block(view, index)?.is_some_and(|it| it.last_id < id),
            };
            plan.passes_empty_block |= is_passed && block_len == 0;
            let mut cursor = ENTRIES.cursor(ranks, Direction::Forward);
            while let Some(id) = cursor.next(view, &self.entry)?.map(StreamId::read) {
                view.spend(1)?;
                let is_reached = match threshold {
                    Threshold::MaxLen(most) => self.summary.len - removed <= most,
                    Threshold::MinId(least) => id >= least,
                };
                match if is_reached { Verdict::KeepRest } else { judge(view, id)? } {
                    Verdict::KeepRest => return Ok(plan),
                    Verdict::Keep => {}
                    Verdict::Remove if removed == rank => plan.oldest += 1,
                    Verdict::Remove => plan.scattered.push(id),
                }
                removed = plan.oldest + plan.scattered.len() as u64;
                rank += 1;
            }
            if !is_passed {
                break;
            }
        }
        Ok(plan)
    }

    /// See [`TrimPlan::passes_empty_block`]. By itself, this is no change that clients hear of.
    pub fn release_empty_block(&mut self, txn: &mut Txn<'_>) -> Result<()> {
        self.entry.keep_quiet(txn)?;
        self.release_block(txn, StreamId::ZERO)?;
        self.save(txn)
    }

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
        if entries == 0 {
            self.entry.keep_quiet(txn)?;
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
