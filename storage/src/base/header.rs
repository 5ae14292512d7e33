//! The header that starts every key's row.
//!
//! ```text
//! tag | deadline (8)? | element deadline (8)? | collection id (6)? | body
//! ```
//!
//! The tag holds the [`Kind`] and says which fields follow. The body belongs to the type.

use smallvec::SmallVec;

use crate::base::kind::Kind;
use crate::base::row::{Id, U48_LEN, read_u48, read_u64, u48};
use crate::base::units::Millis;

const KIND_MASK: u8 = 0x0f;
const HAS_DEADLINE: u8 = 0x10;
const HAS_ELEMENT_DEADLINE: u8 = 0x20;
const HAS_ID: u8 = 0x40;

const _: () =
    assert!(Kind::ALL.len() <= KIND_MASK as usize + 1, "the tag has four bits for the kind");

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    pub kind: Kind,
    pub deadline: Option<Millis>,
    /// No element expires before this.
    pub element_deadline: Option<Millis>,
    /// The id under which the value has rows of its own.
    pub id: Option<Id>,
}

impl Header {
    pub fn new(kind: Kind, deadline: Option<Millis>) -> Self {
        Self { kind, deadline, element_deadline: None, id: None }
    }

    /// The header of a key's row, and its length.
    #[inline]
    pub fn read(row: &[u8]) -> (Self, usize) {
        let tag = row[0];
        let mut len = 1;
        let mut field = |flag: u8, size: usize| {
            (tag & flag != 0).then(|| {
                len += size;
                &row[len - size..]
            })
        };
        let header = Self {
            kind: Kind::ALL[usize::from(tag & KIND_MASK)],
            deadline: field(HAS_DEADLINE, 8).map(read_u64),
            element_deadline: field(HAS_ELEMENT_DEADLINE, 8).map(read_u64),
            id: field(HAS_ID, U48_LEN).map(read_u48),
        };
        (header, len)
    }

    /// Like [`Header::read`], but returns `None` if the row does not start with a valid header.
    #[inline]
    pub fn parse(row: &[u8]) -> Option<(Self, usize)> {
        let tag = *row.first()?;
        let size = |flag: u8, size: usize| if tag & flag == 0 { 0 } else { size };
        let len = 1 + size(HAS_DEADLINE, 8) + size(HAS_ELEMENT_DEADLINE, 8) + size(HAS_ID, U48_LEN);
        let kind = tag & !(HAS_DEADLINE | HAS_ELEMENT_DEADLINE | HAS_ID);
        (usize::from(kind) < Kind::ALL.len() && len <= row.len()).then(|| Self::read(row))
    }

    #[inline]
    pub fn bytes(self) -> SmallVec<[u8; 24]> {
        let mut bytes = SmallVec::new();
        bytes.push(self.kind as u8);
        let mut field = |flag: u8, value: &[u8]| {
            bytes[0] |= flag;
            bytes.extend_from_slice(value);
        };
        if let Some(deadline) = self.deadline {
            field(HAS_DEADLINE, &deadline.to_be_bytes());
        }
        if let Some(deadline) = self.element_deadline {
            field(HAS_ELEMENT_DEADLINE, &deadline.to_be_bytes());
        }
        if let Some(id) = self.id {
            field(HAS_ID, &u48(id));
        }
        debug_assert_eq!(Self::parse(&bytes), Some((self, bytes.len())));
        bytes
    }

    /// When the expirer must look at the key.
    #[inline]
    pub fn due(self) -> Option<Millis> {
        match (self.deadline, self.element_deadline) {
            (Some(key), Some(element)) => Some(key.min(element)),
            (key, element) => key.or(element),
        }
    }

    /// As in Redis, a key is still alive in the millisecond of its deadline.
    #[inline]
    pub fn is_expired(self, now: Millis) -> bool {
        self.deadline.is_some_and(|deadline| deadline < now)
    }
}
