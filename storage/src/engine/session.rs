//! What the store knows of one client, and of its current command across retries.

use crate::base::error::Stop;
use crate::base::row::{RowKey, Value};
use crate::base::units::Position;
use crate::engine::loading::Misses;
use crate::engine::txn::page_load::PageLoad;
use crate::hot::{CommandId, Epoch};

/// Whether a command may write. Readers are never held back by a write stall.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Intent {
    Read,
    Write,
}

/// A blocked client's place in the order of arrival. Any other session comes last.
pub type QueuePosition = u64;

/// A command's age among those that lock keys or wait for them: the lower, the older.
pub(crate) type Ticket = u64;

/// What stopped a command with [`Stop::Wait`].
#[derive(Debug)]
pub(crate) enum Obstacle {
    /// The key is locked or reserved.
    KeyLock(RowKey),
    /// The key is hidden or reserved.
    HiddenKey(RowKey),
    /// An older command is waiting for the key.
    Claim(RowKey),
    LongCommand(Ticket),
    LongCommands,
    Reservations,
    /// Slots are held, for a handover.
    HeldSlots,
    WriteStall,
    Eviction,
    Expiry,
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
    pub queue_position: QueuePosition,
    /// The lookups of the latest transaction.
    pub lookups: Lookups,
    /// Reads do not count as uses, for the hot tier or for the evictor.
    pub no_touch: bool,
    /// The session repeats commands that ran elsewhere. Nothing has expired for it, it may write on
    /// a replica, and it propagates nothing.
    pub is_applying: bool,
    /// Expired keys are hidden from the session, but not deleted. It must not write.
    pub spares_expired: bool,
    /// Long commands may be waiting for the evictor, so it must never wait for them.
    pub(crate) is_evictor: bool,
    /// The journal position just after the last write that the session has made or seen.
    pub(super) observed: Position,
    /// How many rows were loaded for the session's commands and not yet looked up. Finding such a
    /// row does not count as a hot-tier hit.
    pub(super) unused_loads: u64,
    /// The rows that the session has added to the expiry index, and the state has yet to count.
    pub(super) new_deadlines: u64,
    // The rest belongs to the current command.
    pub(super) command: CommandId,
    /// Kept across retries, so that a random pick asks for the rows that were loaded for it.
    pub(super) seed: u64,
    pub(super) loads: u32,
    pub(super) misses: Misses,
    /// Rows that go into the hot tier when the command next has the lock.
    pub(super) loaded: Option<Misses>,
    /// The one page that a command may have loaded.
    pub(super) page: Option<Box<PageLoad>>,
    pub(super) obstacle: Option<Obstacle>,
    /// The command was too long to run inline, and cannot run beside others.
    pub(super) runs_alone: bool,
    /// The command's next try is detached, since the last one was.
    pub(super) skips_inline_try: bool,
    /// Set once it is known that the command cannot be a mere long reader.
    pub(super) locking: Option<Intent>,
    /// Writers have outrun the command's read view, so the next one begins with a checkpoint.
    pub(super) reads_at_checkpoint: bool,
    /// The command's stored result has been spoiled once, so it no longer lends its sources.
    pub(super) keeps_sources: bool,
    /// The command has started again once because a slot was no longer served.
    pub(super) has_lost_slot: bool,
    pub(super) ticket: Option<Ticket>,
    /// The hashes of the keys that the command has claimed.
    pub(super) claims: Vec<u64>,
}

impl Default for Session {
    fn default() -> Self {
        Self {
            db: 0,
            queue_position: QueuePosition::MAX,
            lookups: Lookups::default(),
            no_touch: false,
            is_applying: false,
            spares_expired: false,
            is_evictor: false,
            observed: 0,
            unused_loads: 0,
            new_deadlines: 0,
            command: CommandId::NONE,
            seed: fastrand::u64(..),
            loads: 0,
            misses: Misses::default(),
            loaded: None,
            page: None,
            obstacle: None,
            runs_alone: false,
            skips_inline_try: false,
            locking: None,
            reads_at_checkpoint: false,
            keeps_sources: false,
            has_lost_slot: false,
            ticket: None,
            claims: Vec::new(),
        }
    }
}

impl Session {
    pub(crate) fn for_evictor() -> Self {
        Self { no_touch: true, is_evictor: true, ..Self::default() }
    }

    /// Spares the next command loading `rows`, which a scan that began at `epoch` has read.
    pub(crate) fn with_scanned(self, rows: Vec<(RowKey, Value)>, epoch: Epoch) -> Self {
        Self { loaded: Some(Misses::scanned(rows, epoch)), ..self }
    }

    /// A session for commands that ran elsewhere. See [`Session::is_applying`].
    pub fn applying() -> Self {
        Self { is_applying: true, ..Self::default() }
    }

    /// No reply may be sent until the journal is safe up to here.
    pub fn observed(&self) -> Position {
        self.observed
    }

    /// Makes later replies wait for the journal to hold `position`.
    #[inline]
    pub fn observe(&mut self, position: Position) {
        self.observed = self.observed.max(position);
    }

    #[inline]
    pub(super) fn begin_try(&mut self) {
        if self.command == CommandId::NONE {
            self.command = CommandId::new();
        }
    }

    /// Whether the current command has been tried before.
    #[inline]
    pub fn is_retrying(&self) -> bool {
        self.command != CommandId::NONE
    }

    /// How many of the hot-tier hits of a command's last try were not of rows loaded for the session.
    #[inline]
    pub(super) fn true_hits(&mut self, hits: u64) -> u64 {
        let loaded = hits.min(self.unused_loads);
        self.unused_loads -= loaded;
        hits - loaded
    }

    /// Ends a command: the next transaction is not a retry.
    #[inline]
    pub fn end_command(&mut self) {
        self.command = CommandId::NONE;
        self.seed = fastrand::u64(..);
        self.loads = 0;
        self.page = None;
        self.runs_alone = false;
        self.skips_inline_try = false;
        self.locking = None;
        self.reads_at_checkpoint = false;
        self.keeps_sources = false;
        self.has_lost_slot = false;
        self.ticket = None;
        self.claims.clear();
    }

    /// Whether the current command has had rows loaded, or has been detached.
    #[inline]
    pub fn has_met_cold_tier(&self) -> bool {
        self.loads > 0
    }

    /// Whether the session was last stopped because writes have outrun the disk.
    pub fn waits_for_disk(&self) -> bool {
        matches!(self.obstacle, Some(Obstacle::WriteStall | Obstacle::Eviction | Obstacle::Expiry))
    }

    #[cold]
    pub(super) fn wait_for(&mut self, obstacle: Obstacle) -> Stop {
        self.obstacle = Some(obstacle);
        Stop::Wait
    }

    /// Stops the command so that it runs again at once, with nothing to wait for.
    #[cold]
    pub(super) fn start_again(&mut self) -> Stop {
        self.obstacle = None;
        Stop::Wait
    }

    /// Like [`Session::start_again`], for a long command that would only be detached again.
    #[cold]
    pub(super) fn detach_again(&mut self) -> Stop {
        self.skips_inline_try = true;
        self.start_again()
    }

    #[cold]
    pub(super) fn keep_sources(&mut self) -> Stop {
        self.keeps_sources = true;
        self.detach_again()
    }

    /// Takes the rows that transactions have missed, for [`Misses::load`].
    pub fn take_misses(&mut self) -> Misses {
        self.loads += 1;
        std::mem::take(&mut self.misses)
    }

    pub fn miss_count(&self) -> usize {
        self.misses.wanted_len()
    }
}
