//! Hashes.
//!
//! ```text
//! packed     items, in order of insertion:  field length (varint) | field | value
//! sub-keyed  a map row for each field:      0 | value
//!            items, in hash order:          position (6) | field
//! ```
//!
//! Reading or overwriting a field touches its map row alone. The index serves whatever walks or
//! picks fields.

use std::ops::Range;

use super::{Part, names};
use crate::entry::{Entry, Kind};
use crate::error::{Result, Stop};
use crate::row::{RowKey, Slice, Value};
use crate::tree::{Buffer, Direction, Order, Spot, Tree, push_sized, sized_at};
use crate::txn::{PREFETCH_MAX, Txn};

const PACKED: Tree<'_> = Tree::of_key(Kind::Hash, Order::Positional);
const INDEX: Tree<'_> = Tree::of_key(Kind::Hash, Order::Sorted);

pub struct Hash {
    entry: Entry,
}

impl Txn<'_> {
    #[inline]
    pub fn hash(&mut self, key: &[u8]) -> Result<Hash> {
        Hash::of(self.open(key)?)
    }
}

#[inline]
fn split_packed(item: &[u8]) -> (&[u8], &[u8]) {
    let field = sized_at(item, 0);
    (&item[field.clone()], &item[field.end..])
}

impl Hash {
    #[inline]
    pub fn of(entry: Entry) -> Result<Self> {
        Ok(Self { entry: entry.expect(Kind::Hash)? })
    }

    pub fn len(&self) -> u64 {
        Tree::len_of_key(&self.entry)
    }

    pub fn is_empty(&self) -> bool {
        !self.entry.exists()
    }

    /// Call this before using many fields.
    pub fn prefetch<'f>(
        &self,
        txn: &mut Txn<'_>,
        fields: impl ExactSizeIterator<Item = &'f [u8]>,
    ) -> Result<()> {
        names::prefetch(txn, &self.entry, fields)
    }

    pub fn get(&self, txn: &mut Txn<'_>, field: &[u8]) -> Result<Option<Slice>> {
        if self.entry.is_sub_keyed() {
            let row = names::map_row(txn, &self.entry, field);
            return Ok(txn.get(&row)?.map(|value| Slice::from(value).skip(1)));
        }
        let spot = self.search_packed(txn, field)?;
        let value_start = spot.item().map(|item| sized_at(item, 0).end);
        Ok(value_start.map(|start| spot.into_item().skip(start)))
    }

    /// Tells whether the field is new.
    pub fn set(&mut self, txn: &mut Txn<'_>, field: &[u8], value: &[u8]) -> Result<bool> {
        if !self.entry.is_sub_keyed() {
            let (spot, limit) = (self.search_packed(txn, field)?, txn.options().packed_hash);
            let is_new = spot.item().is_none();
            if field.len().max(value.len()) <= limit.element_size
                && self.len() + u64::from(is_new) <= limit.entries as u64
            {
                let mut name = Buffer::new();
                push_sized(&mut name, &[field]);
                let edit = if is_new { Tree::insert } else { Tree::replace };
                edit(PACKED, txn, &mut self.entry, spot, &[&name, value])?;
                return Ok(is_new);
            }
            let body = INDEX.restart_unpacked(txn, &mut self.entry)?;
            for (field, value) in Tree::packed_items(&body).map(split_packed) {
                self.set(txn, field, value)?;
            }
        }
        let row = names::map_row(txn, &self.entry, field);
        let is_new = txn.get(&row)?.is_none();
        if is_new {
            let item = names::item(txn, field);
            let spot = INDEX.find(txn, &self.entry, &item)?;
            INDEX.insert(txn, &mut self.entry, spot, &[&item])?;
        }
        self.entry.put_part(txn, &row, Value::from_parts(&[&[0], value]))?;
        Ok(is_new)
    }

    /// Tells whether the field existed.
    pub fn remove(&mut self, txn: &mut Txn<'_>, field: &[u8]) -> Result<bool> {
        if !self.entry.is_sub_keyed() {
            let spot = self.search_packed(txn, field)?;
            if spot.item().is_none() {
                return Ok(false);
            }
            return PACKED.remove(txn, &mut self.entry, spot).map(|()| true);
        }
        let row = names::map_row(txn, &self.entry, field);
        if txn.get(&row)?.is_none() {
            return Ok(false);
        }
        self.entry.put_part(txn, &row, Value::ABSENT)?;
        let spot = INDEX.find_known(txn, &self.entry, &names::item(txn, field))?;
        INDEX.remove(txn, &mut self.entry, spot).map(|()| true)
    }

    /// Visits the fields with `ranks`, in an order that only a write changes.
    pub fn each_field(
        &self,
        txn: &mut Txn<'_>,
        ranks: Range<u64>,
        mut visit: impl FnMut(&[u8]),
    ) -> Result<()> {
        let mut items = INDEX.cursor(ranks, Direction::Forward);
        while let Some(item) = items.next(txn, &self.entry)? {
            visit(if self.entry.is_sub_keyed() {
                names::name_of(item)
            } else {
                split_packed(item).0
            });
        }
        Ok(())
    }

    /// Like [`Hash::each_field`], with each field's value.
    pub fn each(
        &self,
        txn: &mut Txn<'_>,
        ranks: Range<u64>,
        mut visit: impl FnMut(&[u8], &[u8]),
    ) -> Result<()> {
        let mut items = INDEX.cursor(ranks.clone(), Direction::Forward);
        if !self.entry.is_sub_keyed() {
            while let Some((field, value)) = items.next(txn, &self.entry)?.map(split_packed) {
                visit(field, value);
            }
            return Ok(());
        }
        txn.expect_work(ranks.end - ranks.start)?;
        let (prefix, mut rows) = (self.entry.part_row(Part::Map, &[], &[]), Vec::<RowKey>::new());
        loop {
            while rows.len() < PREFETCH_MAX
                && let Some(item) = items.next(txn, &self.entry)?
            {
                rows.push(prefix.join(&[item]));
            }
            if rows.is_empty() {
                return Ok(());
            }
            txn.prefetch(rows.iter().cloned())?;
            for row in rows.drain(..) {
                let value =
                    txn.get(&row)?.ok_or_else(|| Stop::inconsistent("a hash lacks a field"))?;
                txn.spend(value.len() as u64 / 1024)?;
                visit(names::name_of(&row[prefix.len()..]), &value[1..]);
            }
        }
    }

    /// The ranks of one step of `HSCAN`, and the next cursor.
    pub fn scan_ranks(
        &self,
        txn: &mut Txn<'_>,
        cursor: u64,
        count: u64,
    ) -> Result<(Range<u64>, u64)> {
        names::scan_ranks(txn, INDEX, &self.entry, cursor, count)
    }

    #[inline]
    fn search_packed(&self, txn: &mut Txn<'_>, field: &[u8]) -> Result<Spot> {
        PACKED.search_packed(txn, &self.entry, |item| names::is_same(split_packed(item).0, field))
    }
}
