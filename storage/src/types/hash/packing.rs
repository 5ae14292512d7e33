//! Decides how long a hash stays packed in its key's row.
//!
//! A hash within Redis's limits for a listpack always does. One with a longer field or value has
//! *outgrown* them, but is still best read whole while it is small: that takes one row, rather than
//! a row for each field. Yet each change then rewrites all of it. So it is unpacked once such
//! rewrites have cost about as much as unpacking does.
//!
//! The tree's tally is zero until the hash has outgrown the limits, and then one more than the
//! number of those rewrites.

use super::{Hash, INDEX, deadline_of, split_packed, stamp_len};
use crate::base::error::Result;
use crate::base::options::Options;
use crate::btree::Tree;
use crate::engine::txn::Txn;

/// In nodes, the size up to which a rewrite is too cheap to count, and up to which a hash that has
/// outgrown the limits may be packed.
const CHEAP_NODES: usize = 2;
const OUTGROWN_NODES_MAX: usize = 8;

const REWRITES_MAX: u64 = 8;

/// What an item takes beside its field and value, at most.
pub(super) const ITEM_OVERHEAD_MAX: usize = 16;

/// Whether a hash of `len` fields that takes `size` bytes may be packed.
#[inline]
pub(super) fn may_be_packed(options: &Options, len: u64, size: usize, has_outgrown: bool) -> bool {
    len <= options.packed_hash.entries as u64
        && (!has_outgrown || size <= OUTGROWN_NODES_MAX * options.node_size)
}

#[inline]
pub(super) fn is_too_long(options: &Options, field: &[u8], value: &[u8]) -> bool {
    field.len().max(value.len()) > options.packed_hash.element_size
}

impl Hash {
    /// Whether Redis would hold the hash in a table, rather than a listpack.
    pub fn has_outgrown_listpack(&self) -> bool {
        self.entry.is_sub_keyed() || Tree::packed_tally(&self.entry) > 0
    }

    /// Counts the running command as a rewrite of the hash, which it may unpack.
    #[inline]
    pub(in crate::types) fn note_rewrite(&mut self, txn: &mut Txn<'_>) -> Result<()> {
        if std::mem::replace(&mut self.is_rewrite_noted, true)
            || self.entry.is_sub_keyed()
            || self.entry.body().len() <= CHEAP_NODES * txn.options().node_size
        {
            return Ok(());
        }
        match Tree::packed_tally(&self.entry) {
            0 => Ok(()),
            tally @ ..=REWRITES_MAX => Tree::set_packed_tally(txn, &mut self.entry, tally + 1),
            _ => self.unpack(txn),
        }
    }

    /// Gives each field a sub-key. If the key is absent, a field must be stored afterwards.
    #[cold]
    pub(super) fn unpack(&mut self, txn: &mut Txn<'_>) -> Result<()> {
        let body = INDEX.restart_unpacked(txn, &mut self.entry)?;
        for (field, content) in Tree::packed_items(&body).map(split_packed) {
            self.store(txn, field, &content[stamp_len(content)..], deadline_of(content))?;
        }
        Ok(())
    }
}
