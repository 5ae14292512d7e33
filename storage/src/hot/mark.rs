//! How much a row has been used, in three bits.

use std::cell::Cell;

/// Identifies a command, so that its retries and repeated reads of a row count as one use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct CommandId(u32);

impl CommandId {
    /// For reads that must not count as a use of the row.
    pub const NONE: Self = Self(0);

    /// An id that differs from those of this thread's recent commands.
    #[inline]
    pub fn new() -> Self {
        thread_local!(static LAST: Cell<CommandId> = const { Cell::new(CommandId::NONE) });
        LAST.set(LAST.get().next());
        LAST.get()
    }

    pub fn next(self) -> Self {
        Self(self.0.wrapping_add(1).max(1))
    }
}

/// A row's usage: `UNUSED`, `REUSED`, or a value between them that is a hash of the only command to
/// have used the row. Two commands with the same hash count as one, which only delays promotion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Mark(pub u8);

impl Mark {
    pub const BITS: u32 = 3;
    pub const UNUSED: Self = Self(0);
    /// As after one command's use.
    pub const USED: Self = Self(1);
    /// More than one command has used the row.
    pub const REUSED: Self = Self((1 << Self::BITS) - 1);

    #[inline]
    pub fn after_use(self, user: CommandId) -> Self {
        if self == Self::REUSED || user == CommandId::NONE {
            return self;
        }
        let hash = u64::from(user.0.wrapping_mul(0x9e37_79b9));
        let own = Self(1 + ((hash * u64::from(Self::REUSED.0 - 1)) >> 32) as u8);
        if self == Self::UNUSED || self == own { own } else { Self::REUSED }
    }

    /// Whether a row with this mark stays when its turn to be dropped comes.
    #[inline]
    pub fn is_kept(self, needs_reuse: bool) -> bool {
        if needs_reuse { self == Self::REUSED } else { self != Self::UNUSED }
    }
}
