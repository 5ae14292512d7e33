//! Which stream of writes the data has come from, and how far.
//!
//! Invariant: an id and an offset name the same bytes on every server. So only the server that made
//! up an id adds bytes of its own under it, and only until it stops or becomes a replica.

use std::fmt;
use std::hash::{BuildHasher, RandomState};

use thermocline_proto::schema;

/// The most former ids that are remembered. It is enough for a replica to resume after missing a
/// few restarts and failovers.
const EARLIER_MAX: usize = 8;

/// Forty hexadecimal digits.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ReplicationId([u8; 40]);

impl ReplicationId {
    pub const NONE: Self = Self([b'0'; 40]);

    pub fn random() -> Self {
        // Seeded by the system: two machines must not make up the same id.
        let mut rng = fastrand::Rng::with_seed(RandomState::new().hash_one(()));
        Self(std::array::from_fn(|_| rng.digit(16) as u8))
    }

    pub fn parse(text: &[u8]) -> Option<Self> {
        text.try_into().ok().filter(|_| text.iter().all(u8::is_ascii_hexdigit)).map(Self)
    }
}

impl fmt::Display for ReplicationId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.escape_ascii().fmt(formatter)
    }
}

impl fmt::Debug for ReplicationId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct History {
    pub id: ReplicationId,
    /// How many bytes of the stream the data reflects. The offset in a `PSYNC` is one greater.
    pub offset: u64,
    /// The database that the stream has selected.
    pub db: u32,
    /// Former ids, newest first, each with the offset up to which its stream equals this one.
    pub earlier: Vec<(ReplicationId, u64)>,
    /// A random number that marks the backlog's files. Unlike the id, it changes only when the
    /// stream starts afresh, as after a full copy.
    pub(super) lineage: u64,
}

impl History {
    pub(super) fn new(id: ReplicationId, offset: u64, db: u32) -> Self {
        Self { id, offset, db, earlier: Vec::new(), lineage: fastrand::u64(..) }
    }

    pub(super) fn rename(&mut self, id: ReplicationId) {
        if id != self.id {
            self.earlier.insert(0, (std::mem::replace(&mut self.id, id), self.offset));
            self.earlier.truncate(EARLIER_MAX);
        }
    }

    /// Whether the first `offset` bytes of the stream called `id` are also those of this one.
    pub fn shares(&self, id: ReplicationId, offset: u64) -> bool {
        let mut ends = self.earlier.iter().copied().chain([(self.id, self.offset)]);
        ends.any(|(known, end)| known == id && offset <= end)
    }

    pub(super) fn from_stored(stored: &schema::Replication) -> Option<Self> {
        let schema::History { id, offset, db, earlier, lineage } = stored.history.as_ref()?;
        let earlier =
            earlier.iter().filter_map(|it| Some((ReplicationId::parse(it.id.as_bytes())?, it.end)));
        Some(Self {
            id: ReplicationId::parse(id.as_bytes())?,
            offset: *offset,
            db: *db,
            earlier: earlier.collect(),
            lineage: *lineage,
        })
    }

    pub(super) fn stored(&self) -> schema::History {
        let Self { id, offset, db, lineage, .. } = *self;
        let earlier = self.earlier.iter();
        let earlier = earlier.map(|(id, end)| schema::FormerId { id: id.to_string(), end: *end });
        schema::History { id: id.to_string(), offset, db, earlier: earlier.collect(), lineage }
    }
}
