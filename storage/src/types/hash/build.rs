//! Building a whole hash from fields that come in any order.

use super::expiry::DEADLINES;
use super::{DIVIDED, deadline_of, forms, split_packed, stamp, value_of};
use crate::base::error::Result;
use crate::base::header::Header;
use crate::base::kind::Kind;
use crate::base::row::{Part, U48_MAX, u48};
use crate::base::units::{KB, Millis};
use crate::btree::{Buffer, Builder, Tree, push_sized, sized_items};
use crate::engine::entry::Entry;
use crate::engine::external::{self, StandIn};
use crate::engine::sorter::Sorter;
use crate::engine::txn::Txn;
use crate::hot::OnDisk;
use crate::types::names;

/// A divided hash is sorted in memory, so a larger one gets sub-keys.
const DIVIDED_BYTES_MAX: usize = 256 * KB;

#[derive(Default)]
pub(crate) struct HashBuilder {
    /// The fields so far, encoded as a leaf, for as long as the hash needs no sub-keys.
    packed: Buffer,
    len: usize,
    has_outgrown: bool,
    is_divided: bool,
    /// The fields, once the hash needs sub-keys. The sorter maps index items to contents.
    fields: Option<Sorter>,
    earliest: Option<Millis>,
}

impl HashBuilder {
    #[inline]
    pub fn add(
        &mut self,
        txn: &mut Txn<'_>,
        field: &[u8],
        value: &[u8],
        deadline: Option<Millis>,
    ) -> Result<()> {
        // A deadline is stored in 48 bits, which reach the year 10889. Valkey allows later ones.
        let deadline = deadline.map(|at| at.min(U48_MAX));
        let stand_in = external::store(txn, value)?;
        let value = stand_in.as_ref().map_or(value, StandIn::bytes);
        let options = txn.options();
        self.has_outgrown |= forms::is_too_long(options, field, value);
        self.earliest = self.earliest.into_iter().chain(deadline).min();
        self.len += 1;
        let (len, item_len) = (self.len as u64, forms::item_len(field, value));
        self.is_divided |=
            !forms::may_be_packed(options, len, self.packed.len() + item_len, self.has_outgrown);
        let fits = !self.is_divided
            || (forms::may_be_divided(txn, len, field, value)
                && self.packed.len() < DIVIDED_BYTES_MAX);
        let fields = match &mut self.fields {
            Some(fields) => fields,
            None if fits && stand_in.is_none() => {
                let mut name = Buffer::new();
                push_sized(&mut name, &[field]);
                push_sized(&mut self.packed, &[&name, &stamp(deadline), value]);
                return txn.spend(self.len as u64 % 2);
            }
            none => {
                let fields = none.insert(Sorter::new(txn));
                for (field, content) in
                    sized_items(&std::mem::take(&mut self.packed)).map(split_packed)
                {
                    let item = names::item(txn, field);
                    fields.push(txn, &[&item], content)?;
                }
                fields
            }
        };
        let mut content = Buffer::from_slice(&stamp(deadline));
        content.extend_from_slice(value);
        let item = names::item(txn, field);
        fields.push(txn, &[&item], &content)
    }

    /// Replaces whatever `target` holds, and returns the number of fields. Returns `None` if a
    /// field was added twice, and the transaction must then fail.
    pub fn try_store(self, txn: &mut Txn<'_>, target: &mut Entry) -> Result<Option<u64>> {
        let is_flagged = self.fields.is_none() && (self.has_outgrown || self.is_divided);
        let tree = match self.fields {
            Some(fields) => build_sub_keyed(txn, fields)?,
            None if has_repeats(&self.packed) => None,
            None if self.is_divided => Some(build_divided(txn, &self.packed)?),
            None => Some(build_packed(txn, &self.packed)?),
        };
        let Some(tree) = tree else { return Ok(None) };
        let header = Header { element_deadline: self.earliest, ..Header::new(Kind::Hash, None) };
        tree.store_as(txn, target, header)?;
        if is_flagged {
            Tree::set_flag(txn, target)?;
        }
        Ok(Some(self.len as u64))
    }
}

fn has_repeats(leaf: &[u8]) -> bool {
    let mut fields: Vec<_> = sized_items(leaf).map(|item| split_packed(item).0).collect();
    fields.sort_unstable();
    fields.windows(2).any(|pair| pair[0] == pair[1])
}

fn build_packed(txn: &mut Txn<'_>, leaf: &[u8]) -> Result<Builder<'static>> {
    let mut tree = Builder::new(None);
    sized_items(leaf).try_for_each(|item| tree.push(txn, &[item])).map(|()| tree)
}

fn build_divided(txn: &mut Txn<'_>, leaf: &[u8]) -> Result<Builder<'static>> {
    let position = |item| names::position(txn.store.seed, split_packed(item).0);
    let mut items: Vec<_> = sized_items(leaf).map(|item| (position(item), item)).collect();
    items.sort_unstable();
    let id = txn.allocate_id();
    let mut tree = DIVIDED.builder(id);
    let mut deadlines = Sorter::new(txn);
    for (position, item) in items {
        tree.push(txn, &[&position, item])?;
        let (field, content) = split_packed(item);
        if let Some(deadline) = deadline_of(content) {
            deadlines.push(txn, &[&u48(deadline), &position, field], &[])?;
        }
    }
    DEADLINES.builder(id).fill(txn, deadlines).map(|()| tree)
}

fn build_sub_keyed(txn: &mut Txn<'_>, fields: Sorter) -> Result<Option<Builder<'static>>> {
    let id = txn.allocate_id();
    let mut index = Builder::new(Some(id));
    let mut deadlines = Sorter::new(txn);
    let mut fields = fields.finish(txn)?;
    let mut repeats = names::Repeats::default();
    while let Some((item, content)) = fields.next_record()? {
        if repeats.is_repeat(item) {
            return Ok(None);
        }
        index.push(txn, &[item])?;
        txn.put(&Part::SubKey.row(id, item, &[]), content.into(), OnDisk::No)?;
        if let Some(stand_in) = StandIn::parse(value_of(content)) {
            stand_in.link(txn, id)?;
        }
        if let Some(deadline) = deadline_of(content) {
            deadlines.push(txn, &[&u48(deadline), item], &[])?;
        }
    }
    drop(fields);
    DEADLINES.builder(id).fill(txn, deadlines).map(|()| Some(index))
}
