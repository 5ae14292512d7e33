//! What stands in a piece for a value that has a tree of its own.
//!
//! ```text
//! link     0x01 | "s", "a" or "o" | the tree's number (12 hex digits) | a string's length (8)
//! string   items: stretches of its escaped text, which end between two escapes
//! array    items: the elements
//! object   items: sequence number (6) | the member, with its name     sorted, so as they were added
//!          sub-keys: the tree's number (6) | a name  →  sequence number
//! ```
//!
//! Canonical text escapes every control character, so the first byte marks a link wherever it is.

use thermocline_proto::json::{Kind, text};

use crate::base::error::{Result, Stop};
use crate::base::row::{RowKey, U48_LEN, read_u48, u48};
use crate::btree::{Buffer, Order, Spot, Tree};
use crate::engine::entry::Entry;
use crate::engine::txn::view::View;
use crate::types::names;

pub(super) const MARK: u8 = 1;

#[derive(Clone, Copy, Debug)]
pub(super) struct Link {
    pub kind: Kind,
    pub name: [u8; U48_LEN],
    /// A string's bytes, without quotes or escapes.
    pub string_len: u32,
}

impl Link {
    pub const LEN: usize = 22;

    /// What a link to an empty tree adds to a document's length: two delimiters take its place.
    pub const ADDED_LEN: i64 = 2 - Self::LEN as i64;

    pub fn new(kind: Kind, number: u64) -> Self {
        Self { kind, name: u48(number), string_len: 0 }
    }

    /// The link with which `text` starts, if it starts with one.
    #[inline]
    pub fn read(text: &[u8]) -> Option<Self> {
        let [MARK, letter, digits @ ..] = text.first_chunk::<{ Self::LEN }>()? else { return None };
        let kind = match letter {
            b's' => Kind::String,
            b'a' => Kind::Array,
            b'o' => Kind::Object,
            _ => return None,
        };
        let hex = |digits: &[u8]| u64::from_str_radix(str::from_utf8(digits).ok()?, 16).ok();
        let (number, string_len) = digits.split_at(2 * U48_LEN);
        Some(Self { kind, name: u48(hex(number)?), string_len: hex(string_len)? as u32 })
    }

    /// Splits `text` into what comes before its first link, that link, and what follows.
    #[inline]
    pub fn split(text: &[u8]) -> Option<(&[u8], Self, &[u8])> {
        let (before, rest) = text.split_at(memchr::memchr(MARK, text)?);
        Some((before, Self::read(rest)?, &rest[Self::LEN..]))
    }

    pub fn text(self) -> Vec<u8> {
        let letter = match self.kind {
            Kind::Array => 'a',
            Kind::Object => 'o',
            _ => 's',
        };
        let (mark, number) = (char::from(MARK), read_u48(&self.name));
        format!("{mark}{letter}{number:012x}{:08x}", self.string_len).into_bytes()
    }

    pub fn order(self) -> Order {
        if self.kind == Kind::Object { Order::Sorted } else { Order::Positional }
    }

    #[inline]
    pub fn tree(&self) -> Tree<'_> {
        Tree::named(&self.name, self.order())
    }

    /// Where an item's text starts.
    #[inline]
    pub fn text_start(self) -> usize {
        if self.kind == Kind::Object { U48_LEN } else { 0 }
    }

    /// The element or the member that is an item.
    #[inline]
    pub fn child_in(self, item: &[u8]) -> text::Child {
        text::Child::at(item, self.text_start(), self.kind == Kind::Object)
    }

    /// What an item adds to a document's length, in a tree that has `others` too.
    pub fn len_of(self, item: &[u8], others: u64) -> i64 {
        let has_comma = self.kind != Kind::String && others > 0;
        (item.len() - self.text_start() + usize::from(has_comma)) as i64
    }

    /// The name of a member's sub-key.
    pub fn qualify(self, name: &[u8]) -> Buffer {
        let mut qualified = Buffer::from_slice(&self.name);
        qualified.extend_from_slice(name);
        qualified
    }

    pub fn sub_key(self, view: &View<'_>, entry: &Entry, name: &[u8]) -> RowKey {
        names::sub_key(view, entry, &self.qualify(name))
    }

    /// The spot of an object's member.
    pub fn find(self, view: &mut View<'_>, entry: &Entry, name: &[u8]) -> Result<Option<Spot>> {
        let Some(sequence) = view.get(&self.sub_key(view, entry, name))? else { return Ok(None) };
        let spot = self.tree().find(view, entry, &sequence)?;
        if spot.item().is_some_and(|item| self.child_in(item).name(item) == name) {
            Ok(Some(spot))
        } else {
            Err(Stop::inconsistent("an object lacks a member that its sub-keys have"))
        }
    }
}
