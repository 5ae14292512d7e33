//! Decides when a checkpoint is due, and when writers must wait for the disk: a *write stall*.

use crate::base::budget::Budget;
use crate::base::disk::{Disk, Limit};
use crate::base::error::{Failure, Result};
use crate::base::units::{KB, Position};
use crate::engine::session::{Obstacle, Session};
use crate::engine::state::State;

/// While compactions are behind, a checkpoint may shrink to this size.
const SLOWED_SIZE_MIN: usize = 256 * KB;

pub(super) struct Pressure {
    budget: Budget,
    /// The latest measurement.
    disk: Disk,
    /// The journal is at the end of its files, and the volume has no space for more.
    is_journal_full: bool,
    /// Why the cold tier takes no more writes, if it has met damage.
    damage: Option<Box<str>>,
    /// An evictor is running, and has not run out of keys.
    can_evict: bool,
    /// The position of the latest checkpoint.
    checkpoint_at: Position,
    /// The position of the latest checkpoint that would survive a crash.
    durable_at: Position,
    /// The dirty bytes at which a checkpoint is due.
    checkpoint_size: usize,
    /// What [`ColdTier::pace`] returned before the latest checkpoint.
    headroom: f64,
}

impl Pressure {
    pub fn new(budget: Budget, position: Position) -> Self {
        Self {
            budget,
            disk: Disk::default(),
            is_journal_full: false,
            damage: None,
            can_evict: false,
            checkpoint_at: position,
            durable_at: position,
            checkpoint_size: budget.dirty,
            headroom: 1.0,
        }
    }
}

/// The dirty bytes at which a checkpoint is due. It grows with the hot tier, since a large
/// checkpoint merges more writes to a row, and dirty rows answer reads as well as clean ones. A
/// tier that has been left next to nothing gets half the usual size, to stay within `maxmemory`. While
/// compactions are behind it shrinks, which slows writers down without making any one of them wait
/// for long.
fn checkpoint_size(
    Budget { dirty, dirty_max, .. }: Budget,
    hot_limit: usize,
    headroom: f64,
) -> usize {
    if headroom < 1.0 {
        ((dirty as f64 * headroom.powi(2)) as usize).max(dirty.min(SLOWED_SIZE_MIN))
    } else {
        (hot_limit / 5 * 2).clamp(hot_limit.clamp(dirty / 2, dirty), dirty_max)
    }
}

impl State {
    #[inline]
    pub fn budget(&self) -> Budget {
        self.pressure.budget
    }

    pub fn disk(&self) -> Disk {
        self.pressure.disk
    }

    /// Takes a new measurement, and fits the budget to it.
    pub fn set_disk(&mut self, disk: Disk) {
        self.pressure.disk = disk;
        self.pressure.budget = self.options.budget().within(disk);
        self.size_checkpoints();
    }

    #[inline]
    pub fn is_journal_full(&self) -> bool {
        self.pressure.is_journal_full
    }

    #[inline]
    pub fn set_journal_full(&mut self, is_full: bool) {
        self.pressure.is_journal_full = is_full;
    }

    pub fn set_damage(&mut self, damage: &str) {
        self.pressure.damage = Some(damage.into());
    }

    pub fn can_evict(&self) -> bool {
        self.pressure.can_evict
    }

    pub fn set_can_evict(&mut self, can_evict: bool) {
        self.pressure.can_evict = can_evict;
    }

    pub fn set_headroom(&mut self, headroom: f64) {
        self.pressure.headroom = headroom;
        self.size_checkpoints();
    }

    pub fn checkpoint_at(&self) -> Position {
        self.pressure.checkpoint_at
    }

    pub(super) fn note_checkpoint(&mut self) {
        assert!(self.position() >= self.pressure.checkpoint_at);
        self.pressure.checkpoint_at = self.position();
    }

    pub fn durable_at(&self) -> Position {
        self.pressure.durable_at
    }

    pub fn note_durable(&mut self, position: Position) {
        let Pressure { durable_at, checkpoint_at, .. } = &mut self.pressure;
        assert!((*durable_at..=*checkpoint_at).contains(&position), "only a checkpoint is flushed");
        *durable_at = position;
    }

    pub(super) fn size_checkpoints(&mut self) {
        let Pressure { budget, headroom, .. } = self.pressure;
        self.pressure.checkpoint_size = checkpoint_size(budget, self.hot.limit, headroom);
    }

    /// What the dirty rows count for against the size of a checkpoint. Long rows count for more than
    /// they take now, since their copies on the way to the disk will be as long.
    #[inline]
    fn dirty_load(&self) -> usize {
        self.hot.dirty_bytes().max(self.hot.dirty_copy_bytes() / 2 * 3)
    }

    #[inline]
    pub fn needs_checkpoint(&self) -> bool {
        self.dirty_load() >= self.pressure.checkpoint_size
            || self.position() - self.pressure.checkpoint_at >= self.pressure.budget.journal
            || (self.options.tracks_uses() && self.uses.lock().len() >= self.uses_per_checkpoint())
            || (self.read_views.need_checkpoint() && self.has_unsaved_changes())
    }

    /// How many recorded uses make a checkpoint due: about as many as a checkpoint of tiny rows
    /// holds.
    #[inline]
    pub(super) fn uses_per_checkpoint(&self) -> usize {
        (self.pressure.budget.dirty / 128).max(1024)
    }

    /// Whether writers must wait for the cold tier to catch up.
    #[inline]
    pub fn is_write_stalled(&self) -> bool {
        let Pressure { budget, checkpoint_size, durable_at, is_journal_full, .. } = &self.pressure;
        self.dirty_load() > checkpoint_size + budget.dirty.min(*checkpoint_size) / 2
            || self.position() - durable_at > 3 * budget.journal
            || *is_journal_full
            || self.pressure.damage.is_some()
    }

    /// Whether a write stall cannot end, since the cold tier is damaged or has no space to catch up in.
    pub fn is_out_of_space(&self) -> bool {
        let Pressure { disk, is_journal_full, damage, .. } = &self.pressure;
        disk.is_starved() || *is_journal_full || damage.is_some()
    }

    /// Fails if a writer would wait for ever for the current write stall to end.
    pub fn refuse_endless_stall(&self) -> Result<(), Failure> {
        match &self.pressure.damage {
            Some(damage) => Err(Failure::read_only(damage)),
            None if self.is_out_of_space() => Err(Limit::Volume.into()),
            None => Ok(()),
        }
    }

    /// Stops a writer during a write stall. It is told to wait, unless that would be for ever.
    #[inline]
    pub fn admit_writer(&self, session: &mut Session) -> Result<()> {
        if !self.is_write_stalled() {
            return Ok(());
        }
        self.refuse_endless_stall()?;
        Err(session.wait_for(Obstacle::WriteStall))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::options::Options;
    use crate::base::units::MB;

    #[test]
    fn checkpoints_grow_with_the_hot_tier_and_shrink_behind_compactions() {
        let budget = Options { memory: 140 * MB, ..Options::default() }.budget();
        let size = |hot_limit: usize, headroom| checkpoint_size(budget, hot_limit * MB, headroom);
        let sizes = [0, 10, 40, 100].map(|limit| size(limit, 1.0));
        assert_eq!(sizes, [5 * MB, 10 * MB, 16 * MB, 30 * MB]);
        assert_eq!([0.5, 0.0].map(|headroom| size(100, headroom)), [10 * MB / 4, 256 * KB]);
    }
}
