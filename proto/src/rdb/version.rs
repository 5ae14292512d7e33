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
    /// Adds pending entries that belong to no consumer, and idempotent producers.
    Redis88 = 14,
    /// Holds what [`Version::Redis74`] does, for Valkey alone.
    Valkey9 = 80,
}

impl Version {
    pub const OLDEST: Self = Self::Redis5;
    pub const NEWEST: Self = Self::Redis88;
    pub const FOR_LIBRARIES: Self = Self::Redis7;

    /// The newest of these that a reader of version `number` also reads.
    pub(super) fn up_to(number: u16) -> Self {
        let newer = [Self::Valkey9, Self::Redis88, Self::Redis74, Self::Redis72, Self::Redis7];
        newer.into_iter().find(|version| *version as u16 <= number).unwrap_or(Self::OLDEST)
    }

    /// Whether it can hold data whose oldest version is `needed`.
    pub fn holds(self, needed: Self) -> bool {
        needed <= if self == Self::Valkey9 { Self::Redis74 } else { self }
    }
}

/// Which server wrote an RDB. Redis and Valkey give some codes different meanings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Dialect {
    Redis,
    Valkey,
}

impl Dialect {
    /// `None` if the version is newer than any that is known.
    pub fn of(version: u16) -> Option<Self> {
        match version {
            // Redis 8.10 and Valkey 9.2 only add types. One that cannot be held is refused where it occurs.
            ..=15 => Some(Self::Redis),
            80..=81 => Some(Self::Valkey),
            _ => None,
        }
    }
}
