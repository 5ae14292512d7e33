//! Chooses among the three forms of a hash.
//!
//! A hash within Redis's limits for a listpack is always packed. One with a longer field or value has
//! *outgrown* them. It stays packed only while it is cheap to rewrite, and is then *divided* among the
//! leaves of a tree. There a change rewrites one leaf, and reading all fields takes few rows. With many
//! fields, or one that does not fit in a leaf, each field gets a sub-key.
//!
//! The tree's flag marks a packed hash that has outgrown the limits, or a divided one.

use super::{DIVIDED, Hash, INDEX, deadline_of, split_packed, value_of};
use crate::base::error::Result;
use crate::base::options::Options;
use crate::base::row::U48_LEN;
use crate::btree::{Direction, Tree};
use crate::engine::entry::Entry;
use crate::engine::external;
use crate::engine::txn::Txn;
use crate::engine::txn::view::View;

/// In nodes: the size up to which a hash that has outgrown the limits is packed.
const OUTGROWN_NODES_MAX: usize = 2;

/// What an item takes beside its field and value, at most.
const ITEM_OVERHEAD_MAX: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Form {
    Packed,
    Divided,
    WithSubKeys,
}

impl Form {
    #[inline]
    pub fn of(entry: &Entry) -> Self {
        match entry.id() {
            None => Self::Packed,
            Some(_) if Tree::is_flagged(entry.body()) => Self::Divided,
            Some(_) => Self::WithSubKeys,
        }
    }

    /// Where an item has its field and content as in a packed hash, if it has.
    #[inline]
    pub fn packed_item_start(self) -> Option<usize> {
        match self {
            Self::Packed => Some(0),
            Self::Divided => Some(U48_LEN),
            Self::WithSubKeys => None,
        }
    }
}

#[inline]
pub(super) fn item_len(field: &[u8], value: &[u8]) -> usize {
    field.len() + value.len() + ITEM_OVERHEAD_MAX
}

/// Whether a hash of `len` fields that takes `size` bytes may be packed.
#[inline]
pub(super) fn may_be_packed(options: &Options, len: u64, size: usize, has_outgrown: bool) -> bool {
    len <= options.packed_hash.entries as u64
        && (!has_outgrown || size <= OUTGROWN_NODES_MAX * options.node_size)
}

/// Whether a hash of `len` fields may be divided, if it has this one.
#[inline]
pub(super) fn may_be_divided(view: &View<'_>, len: u64, field: &[u8], value: &[u8]) -> bool {
    let options = view.options();
    len <= options.packed_hash.entries as u64
        && item_len(field, value) <= DIVIDED.leaf_limit(options)
        && !external::is_needed(view, value)
}

#[inline]
pub(super) fn is_too_long(options: &Options, field: &[u8], value: &[u8]) -> bool {
    field.len().max(value.len()) > options.packed_hash.element_size
}

impl Hash {
    /// Whether Redis would hold the hash in a table, rather than a listpack.
    pub fn has_outgrown_listpack(&self) -> bool {
        self.entry.is_sub_keyed() || Tree::is_flagged(self.entry.body())
    }

    /// Stores the fields anew, in a later form. If the key is absent, a field must be stored afterwards.
    #[cold]
    pub(super) fn convert(&mut self, txn: &mut Txn<'_>, form: Form) -> Result<()> {
        let old = self.entry.clone();
        let start = Form::of(&old).packed_item_start().expect("no form follows sub-keys");
        let mut items = INDEX.cursor(0..self.stored_len(), Direction::Forward);
        // The old nodes can be read until the transaction has ended.
        INDEX.restart_unpacked(txn, &mut self.entry)?;
        if form == Form::Divided {
            Tree::set_flag(txn, &mut self.entry)?;
        }
        while let Some(item) = items.next(txn, &old)? {
            let (field, content) = split_packed(&item[start..]);
            self.store(txn, field, value_of(content), deadline_of(content))?;
        }
        self.entry.expired_elements = old.expired_elements;
        Ok(())
    }
}
