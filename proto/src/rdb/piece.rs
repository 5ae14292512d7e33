//! The pieces of a value, whatever its encoding.

use super::{Text, Texts};
use crate::bloom::Chain;
use crate::json::Token;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    String,
    List,
    Set,
    SortedSet,
    Hash,
    Stream,
    Bloom,
    Json,
}

/// Milliseconds in the upper half, and a sequence number in the lower.
pub type StreamId = u128;

/// One part of a value. The reader checks each piece, and the order of a stream's entries. It
/// leaves to its caller the checks that need a sort: that no name repeats, and that each pending
/// entry has one owner.
#[derive(Clone, Copy, Debug)]
pub enum Piece<'a> {
    /// A stretch of a string. One of up to 64 KB comes whole.
    Text {
        bytes: &'a [u8],
        is_last: bool,
    },
    /// An element of a list or a set.
    Element(&'a [u8]),
    Scored {
        member: &'a [u8],
        score: f64,
    },
    Field {
        name: &'a [u8],
        value: &'a [u8],
        deadline: Option<u64>,
    },

    Json(Token<'a>),

    // A Bloom filter is: Bits ..., Chain.
    Bits(&'a [u8]),
    Chain(&'a Chain),

    // A stream is: { Entry ..., Node } ..., History, { Group, Pending ...,
    // { Consumer, Owned ... } ..., Released ... } ..., and then perhaps ProducerLimits,
    // Message ..., MessageCounts.
    Entry {
        id: StreamId,
        fields: Fields<'a>,
    },
    Node(Node<'a>),
    History(History),
    /// `is_estimated` if the encoding is too old to hold the entries read.
    Group {
        group: Group<'a>,
        is_estimated: bool,
    },
    Pending(Pending),
    Consumer(Consumer<'a>),
    /// A pending entry that belongs to the latest consumer.
    Owned(StreamId),
    /// A pending entry that belongs to nobody.
    Released(StreamId),
    ProducerLimits(ProducerLimits),
    /// The entry that an idempotent producer added under a `name` of its own.
    Message {
        producer: &'a [u8],
        name: &'a [u8],
        id: StreamId,
    },
    MessageCounts(MessageCounts),
}

/// The name and the value of each field of a stream's entry.
#[derive(Clone, Copy, Debug)]
pub struct Fields<'a> {
    /// The node's field names, if the entry shares them and so stores only values.
    pub(super) names: Option<Texts<'a>>,
    pub(super) own: Texts<'a>,
}

impl<'a> Iterator for Fields<'a> {
    type Item = [Text<'a>; 2];

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        Some([self.names.as_mut().unwrap_or(&mut self.own).next()?, self.own.next()?])
    }
}

/// The listpack that held the entries since the last node. There is at least one of those.
#[derive(Clone, Copy, Debug)]
pub struct Node<'a> {
    /// Above the ids of earlier entries, and not above those of its own.
    pub base_id: StreamId,
    /// The field names that an entry need not repeat.
    pub names: Texts<'a>,
    /// The greatest id. Deleted entries count here, and in `entries` and `size`.
    pub last_id: StreamId,
    pub entries: u64,
    pub size: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct History {
    pub len: u64,
    /// Zero if the stream is empty.
    pub first_id: StreamId,
    pub last_id: StreamId,
    pub max_deleted_id: StreamId,
    pub entries_added: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Group<'a> {
    pub name: &'a [u8],
    pub last_id: StreamId,
    pub entries_read: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pending {
    pub id: StreamId,
    pub delivered_at: u64,
    pub deliveries: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Consumer<'a> {
    pub name: &'a [u8],
    pub seen_at: u64,
    pub active_at: Option<u64>,
}

/// How long a stream remembers an idempotent producer's messages, and how many of each producer's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProducerLimits {
    pub seconds: u64,
    pub messages: u64,
}

impl ProducerLimits {
    /// The greatest that Redis allows. The least are 1.
    pub const MAX: Self = Self { seconds: 86_400, messages: 10_000 };
}

impl Default for ProducerLimits {
    fn default() -> Self {
        Self { seconds: 100, messages: 100 }
    }
}

/// How many messages of idempotent producers a stream has ever added, and refused as repeated.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MessageCounts {
    pub added: u64,
    pub duplicates: u64,
}
