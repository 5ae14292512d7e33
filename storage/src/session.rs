//! One client's standing with the store, and its current command's progress across retries.

use crate::hot::{Epoch, Ticket};
use crate::journal::Position;
use crate::row::{RowKey, Value};

/// Whether a command may write. Readers are never held back by a backlog of writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Intent {
    Read,
    Write,
}

/// A blocked client's place in the order of arrival. Any other session comes last.
pub type Rank = u64;

/// What stopped a command with [`crate::Stop::Wait`].
#[derive(Debug)]
pub(crate) enum Obstacle {
    Claim(RowKey),
    LongCommands,
    Reservations,
    Backlog,
    Eviction,
}

/// The keys that were looked up, by whether they existed.
#[derive(Clone, Copy, Debug, Default)]
pub struct Lookups {
    pub hits: u64,
    pub misses: u64,
}

impl std::ops::AddAssign for Lookups {
    #[inline]
    fn add_assign(&mut self, more: Self) {
        self.hits += more.hits;
        self.misses += more.misses;
    }
}

#[derive(Debug)]
pub struct Session {
    /// The selected database.
    pub db: u32,
    pub rank: Rank,
    /// Those of the latest transaction.
    pub lookups: Lookups,
    /// Reads leave the hot tier's order of eviction alone.
    pub no_touch: bool,
    /// It repeats what was done elsewhere: nothing has expired for it, it may write on a replica, and
    /// it propagates nothing.
    pub is_applying: bool,
    /// What has expired is hidden from it, but left in place. It must not write.
    pub spares_expired: bool,
    /// A long command may be waiting for this session, so nothing that waits for those holds it back.
    pub(crate) is_evictor: bool,
    pub(crate) observed: Position,
    pub(crate) ticket: Ticket,
    /// Kept across retries, so that a random pick asks for the rows that were loaded for it.
    pub(crate) seed: u64,
    pub(crate) loads: u32,
    pub(crate) misses: Misses,
    pub(crate) obstacle: Option<Obstacle>,
}

impl Default for Session {
    fn default() -> Self {
        Self {
            db: 0,
            rank: Rank::MAX,
            lookups: Lookups::default(),
            no_touch: false,
            is_applying: false,
            spares_expired: false,
            is_evictor: false,
            observed: 0,
            ticket: Ticket::NONE,
            seed: fastrand::u64(..),
            loads: 0,
            misses: Misses::default(),
            obstacle: None,
        }
    }
}

impl Session {
    /// No reply may be sent until the journal is safe up to here.
    pub fn observed(&self) -> Position {
        self.observed
    }

    /// Makes later replies wait for what another session has observed.
    pub fn observe(&mut self, position: Position) {
        self.observed = self.observed.max(position);
    }

    /// Ends a command: the next transaction is not a retry.
    #[inline]
    pub fn end_command(&mut self) {
        self.ticket = Ticket::NONE;
        self.seed = fastrand::u64(..);
        self.loads = 0;
    }

    /// Whether the current command has had rows loaded, or has been detached.
    #[inline]
    pub fn has_met_cold_tier(&self) -> bool {
        self.loads > 0
    }

    /// Whether what last stopped it was that writes have outrun the disk.
    pub fn waits_for_disk(&self) -> bool {
        matches!(self.obstacle, Some(Obstacle::Backlog | Obstacle::Eviction))
    }

    /// Takes the rows that transactions have missed, for [`crate::Store::load`].
    pub fn take_misses(&mut self) -> Misses {
        self.loads += 1;
        std::mem::take(&mut self.misses)
    }

    pub fn miss_count(&self) -> usize {
        self.misses.row_count()
    }
}

/// Cold rows on their way to the hot tier.
#[derive(Debug, Default)]
pub struct Misses {
    pub(crate) wanted: Vec<RowKey>,
    pub(crate) loaded: Vec<(RowKey, Value)>,
    pub(crate) epoch: Epoch,
    pub(crate) is_for_write: bool,
}

impl Misses {
    /// The rows that are yet to be loaded.
    pub fn row_count(&self) -> usize {
        self.wanted.len()
    }

    pub(crate) fn push(&mut self, row: RowKey, epoch: Epoch) {
        if self.wanted.is_empty() {
            self.epoch = epoch;
        }
        self.wanted.push(row);
    }
}
