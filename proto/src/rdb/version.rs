//! The versions of the format.

/// A version to write, named for the first release that reads it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Version {
    Redis5 = 9,
    /// Adds function libraries, and the history of streams.
    Redis7 = 10,
    /// Adds the time at which a consumer was last active. The last that Valkey reads too.
    Redis72 = 11,
    /// Adds the deadlines of hash fields.
    Redis74 = 12,
    /// Adds pending entries that belong to no consumer.
    Redis88 = 14,
    /// Holds what [`Version::Redis74`] does, for Valkey alone.
    Valkey9 = 80,
}

impl Version {
    pub const OLDEST: Self = Self::Redis5;
    pub const FOR_LIBRARIES: Self = Self::Redis7;

    /// Whether it can hold data whose oldest version is `needed`.
    pub fn holds(self, needed: Self) -> bool {
        needed <= if self == Self::Valkey9 { Self::Redis74 } else { self }
    }
}

/// Whose meaning the codes that Redis and Valkey do not share have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Dialect {
    Redis,
    Valkey,
}

impl Dialect {
    /// `None` if the version is newer than any that is known.
    pub fn of(version: u16) -> Option<Self> {
        if version <= Version::Redis88 as u16 {
            Some(Self::Redis)
        } else {
            (version == Version::Valkey9 as u16).then_some(Self::Valkey)
        }
    }
}
