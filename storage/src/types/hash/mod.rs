//! Hashes.
//!
//! ```text
//! content    0 | value,  or  1 | deadline (6) | value
//! packed     items, in order of insertion:  field length (varint) | field | content
//! divided    items, in hash order:          position (6) | field length (varint) | field | content
//! large      a sub-key for each field:      content
//!            items, in hash order:          position (6) | field
//! in both    a tree of deadlines:           deadline (6) | position (6) | field
//! ```
//!
//! [`forms`] chooses among the three. In a large hash, reading or overwriting a field touches its
//! sub-key alone, and the index serves whatever walks or picks fields. Only there can a value be
//! [`external`].
//!
//! A field is absent from the moment that its deadline has passed, though it may stay stored for a
//! while: see [`expiry`].

mod build;
mod data_type;
mod expiry;
mod forms;
#[cfg(test)]
mod tests;
mod walk;

use smallvec::SmallVec;

use self::forms::Form;
pub use self::walk::{Picker, Span};
use super::names;
use crate::base::error::{Result, Stop};
use crate::base::kind::Kind;
use crate::base::row::{Part, Slice, U48_LEN, Value, read_u48, u48};
use crate::base::units::Millis;
use crate::btree::{Buffer, Order, Spot, Tree, push_sized, sized_at};
use crate::engine::entry::Entry;
use crate::engine::external::{self, Element, StandIn};
use crate::engine::txn::Txn;
use crate::engine::txn::view::View;

const PACKED: Tree<'_> = Tree::of_key(Kind::Hash, Order::Positional);
const INDEX: Tree<'_> = Tree::of_key(Kind::Hash, Order::Sorted);

/// With smaller leaves a cold hash takes longer to read whole, and with larger ones to change.
const DIVIDED: Tree<'_> = INDEX.with_leaf_scale(2);

pub struct Hash {
    entry: Entry,
}

/// Splits an item of a packed hash into its field and its content.
#[inline]
fn split_packed(item: &[u8]) -> (&[u8], &[u8]) {
    let field = sized_at(item, 0);
    (&item[field.clone()], &item[field.end..])
}

/// The bytes before the value in a field's content: a tag, and the deadline if there is one.
#[inline]
fn stamp(deadline: Option<Millis>) -> SmallVec<[u8; 8]> {
    debug_assert!(deadline.is_none_or(|deadline| deadline >> 48 == 0), "a deadline has 6 bytes");
    let mut stamp = SmallVec::from_slice(&[u8::from(deadline.is_some())]);
    if let Some(deadline) = deadline {
        stamp.extend_from_slice(&u48(deadline));
    }
    stamp
}

#[inline]
fn stamp_len(content: &[u8]) -> usize {
    1 + usize::from(content[0]) * U48_LEN
}

/// The value in a field's content, or its stand-in.
#[inline]
fn value_of(content: &[u8]) -> &[u8] {
    &content[stamp_len(content)..]
}

#[inline]
fn deadline_of(content: &[u8]) -> Option<Millis> {
    (content[0] != 0).then(|| read_u48(&content[1..]))
}

/// Like a key, a field is still alive in the millisecond of its deadline.
#[inline]
fn has_passed(deadline: Option<Millis>, now: Millis) -> bool {
    deadline.is_some_and(|deadline| deadline < now)
}

impl Hash {
    #[inline]
    pub fn open(view: &mut View<'_>, key: &[u8]) -> Result<Self> {
        Self::of(view.open(key)?)
    }

    #[inline]
    pub fn of(entry: Entry) -> Result<Self> {
        Ok(Self { entry: entry.expect(Kind::Hash)? })
    }

    pub fn len(&self) -> u64 {
        self.stored_len() - self.entry.expired_elements
    }

    pub fn is_empty(&self) -> bool {
        !self.entry.exists()
    }

    /// Loads the sub-keys of `fields` in one batch, where using them in turn would miss once each.
    pub fn prefetch<'f>(
        &self,
        view: &mut View<'_>,
        fields: impl ExactSizeIterator<Item = &'f [u8]>,
    ) -> Result<()> {
        if Form::of(&self.entry) != Form::Divided {
            return names::prefetch(view, &self.entry, fields);
        }
        view.expect_work(fields.len() as u64)?;
        view.prefetch_searches(0, fields, |view, field| self.content(view, field).map(drop))
    }

    /// Like [`Hash::prefetch`], with the index nodes where the new ones among `fields` would belong.
    pub fn prefetch_for_setting<'f>(
        &self,
        view: &mut View<'_>,
        fields: impl ExactSizeIterator<Item = &'f [u8]> + Clone,
    ) -> Result<()> {
        self.prefetch(view, fields.clone())?;
        if Form::of(&self.entry) != Form::WithSubKeys {
            return Ok(());
        }
        view.prefetch_searches(1, fields, |view, field| {
            if self.content(view, field)?.is_none() {
                INDEX.find_unranked(view, &self.entry, &names::item(view, field))?;
            }
            Ok(())
        })
    }

    pub fn get(&self, view: &mut View<'_>, field: &[u8]) -> Result<Option<Element>> {
        let Some(content) = self.content(view, field)? else { return Ok(None) };
        let len = stamp_len(&content);
        Element::of(view, &self.entry, content.skip(len)).map(Some)
    }

    /// The length of a field's value, without reading one that is external.
    pub fn value_len(&self, view: &mut View<'_>, field: &[u8]) -> Result<Option<u64>> {
        Ok(self.content(view, field)?.map(|content| {
            let value = value_of(&content);
            StandIn::parse(value).map_or(value.len() as u64, StandIn::len)
        }))
    }

    /// A field's deadline, if it has one. The outer `None` means that there is no such field.
    pub fn deadline(&self, view: &mut View<'_>, field: &[u8]) -> Result<Option<Option<Millis>>> {
        Ok(self.content(view, field)?.map(|content| deadline_of(&content)))
    }

    /// Sets a field's value and clears its deadline. Returns whether the field is new.
    pub fn set(&mut self, txn: &mut Txn<'_>, field: &[u8], value: &[u8]) -> Result<bool> {
        self.store(txn, field, value, None)
    }

    /// Like [`Hash::set`], but the field keeps its deadline.
    pub fn update(&mut self, txn: &mut Txn<'_>, field: &[u8], value: &[u8]) -> Result<bool> {
        let may_have_one = self.entry.element_deadline().is_some();
        let deadline = if may_have_one { self.deadline(txn, field)?.flatten() } else { None };
        self.store(txn, field, value, deadline)
    }

    /// Sets or removes a field's deadline, if the field exists. The deadline must be in the future,
    /// and below 2^48.
    pub fn set_deadline(
        &mut self,
        txn: &mut Txn<'_>,
        field: &[u8],
        deadline: Option<Millis>,
    ) -> Result<()> {
        let Some(content) = self.content(txn, field)? else { return Ok(()) };
        let old = deadline_of(&content);
        let old_stamp_len = stamp_len(&content);
        if Form::of(&self.entry) != Form::WithSubKeys {
            return self.store(txn, field, &content[old_stamp_len..], deadline).map(drop);
        }
        drop(content);
        let row = names::sub_key(txn, &self.entry, field);
        self.entry.splice_part(txn, &row, 0..old_stamp_len, &stamp(deadline))?;
        self.reschedule(txn, field, old, deadline)
    }

    /// Removes a field, and returns whether it existed.
    pub fn remove(&mut self, txn: &mut Txn<'_>, field: &[u8]) -> Result<bool> {
        if !self.entry.is_sub_keyed() {
            let spot = self.search_packed(txn, field)?;
            if spot.item().is_none() {
                return Ok(false);
            }
            return PACKED.remove(txn, &mut self.entry, spot).map(|()| true);
        }
        let Some(deadline) = self.deadline(txn, field)? else { return Ok(false) };
        if self.len() == 1 {
            if self.entry.expired_elements > 0 {
                self.entry.propagate(txn, b"DEL", None);
            }
            return self.entry.delete(txn);
        }
        self.reschedule(txn, field, deadline, None)?;
        let item = names::item(txn, field);
        remove_unpacked(txn, &mut self.entry, &item).map(|()| true)
    }

    /// The number of stored fields, including those that have expired.
    fn stored_len(&self) -> u64 {
        Tree::len_of_key(&self.entry)
    }

    /// The content of a field that has not expired.
    #[inline]
    fn content(&self, view: &mut View<'_>, field: &[u8]) -> Result<Option<Slice>> {
        let content = match Form::of(&self.entry) {
            Form::Packed => content_at(self.search_packed(view, field)?, 0),
            Form::Divided => {
                let (spot, is_found) =
                    search_divided(view, &self.entry, &divided_name(view, field))?;
                content_at(spot, U48_LEN).filter(|_| is_found)
            }
            Form::WithSubKeys => {
                view.get(&names::sub_key(view, &self.entry, field))?.map(Slice::from)
            }
        };
        Ok(content.filter(|content| !has_passed(deadline_of(content), view.expiry_time())))
    }

    /// Sets a field's value and deadline, and returns whether the field is new. The deadline must
    /// lie ahead, and below 2^48.
    pub fn store(
        &mut self,
        txn: &mut Txn<'_>,
        field: &[u8],
        value: &[u8],
        deadline: Option<Millis>,
    ) -> Result<bool> {
        let old = match Form::of(&self.entry) {
            Form::Packed => return self.store_packed(txn, field, value, deadline),
            Form::Divided => self.store_divided(txn, field, value, deadline)?,
            Form::WithSubKeys => self.store_sub_key(txn, field, value, deadline)?,
        };
        self.reschedule(txn, field, old.flatten(), deadline)?;
        let had_expired = has_passed(old.flatten(), txn.expiry_time());
        if had_expired {
            self.entry.expired_elements -= 1;
            self.entry.propagate(txn, b"HDEL", Some(field));
        }
        Ok(old.is_none() || had_expired)
    }

    #[inline]
    fn store_packed(
        &mut self,
        txn: &mut Txn<'_>,
        field: &[u8],
        value: &[u8],
        deadline: Option<Millis>,
    ) -> Result<bool> {
        let spot = self.search_packed(txn, field)?;
        let is_new = spot.item().is_none();
        let had_outgrown = self.has_outgrown_listpack();
        let has_outgrown = had_outgrown || forms::is_too_long(txn.options(), field, value);
        let size = self.entry.body().len() - spot.item().map_or(0, <[u8]>::len)
            + forms::item_len(field, value);
        let len = self.len() + u64::from(is_new);
        if !forms::may_be_packed(txn.options(), len, size, has_outgrown)
            || external::is_needed(txn, value)
        {
            drop(spot);
            let is_divided = forms::may_be_divided(txn, len, field, value);
            self.convert(txn, if is_divided { Form::Divided } else { Form::WithSubKeys })?;
            return self.store(txn, field, value, deadline);
        }
        let mut name = Buffer::new();
        push_sized(&mut name, &[field]);
        let edit = if is_new { Tree::insert } else { Tree::replace };
        edit(PACKED, txn, &mut self.entry, spot, &[&name, &stamp(deadline), value])?;
        if has_outgrown && !had_outgrown {
            Tree::set_flag(txn, &mut self.entry)?;
        }
        self.reschedule(txn, field, None, deadline).map(|()| is_new)
    }

    /// Like [`Hash::store_sub_key`], for a hash that is divided so far.
    #[inline]
    fn store_divided(
        &mut self,
        txn: &mut Txn<'_>,
        field: &[u8],
        value: &[u8],
        deadline: Option<Millis>,
    ) -> Result<Option<Option<Millis>>> {
        let name = divided_name(txn, field);
        let (spot, is_found) = search_divided(txn, &self.entry, &name)?;
        if !forms::may_be_divided(txn, self.stored_len() + u64::from(!is_found), field, value) {
            drop(spot);
            self.convert(txn, Form::WithSubKeys)?;
            return self.store_sub_key(txn, field, value, deadline);
        }
        let old = spot.item().filter(|_| is_found).map(|item| deadline_of(&item[name.len()..]));
        let edit = if is_found { Tree::replace } else { Tree::insert };
        edit(DIVIDED, txn, &mut self.entry, spot, &[&name, &stamp(deadline), value]).map(|()| old)
    }

    /// Returns the field's former deadline, if it was stored.
    #[inline]
    fn store_sub_key(
        &mut self,
        txn: &mut Txn<'_>,
        field: &[u8],
        value: &[u8],
        deadline: Option<Millis>,
    ) -> Result<Option<Option<Millis>>> {
        let row = names::sub_key(txn, &self.entry, field);
        let mut old = None;
        if let Some(content) = txn.get(&row)? {
            external::discard(txn, &mut self.entry, value_of(&content))?;
            old = Some(deadline_of(&content));
        }
        if old.is_none() {
            let item = names::item(txn, field);
            let spot = INDEX.find_unranked(txn, &self.entry, &item)?;
            INDEX.insert(txn, &mut self.entry, spot, &[&item])?;
        }
        let stand_in = external::store(txn, value)?;
        if let Some(stand_in) = stand_in {
            stand_in.link_to(txn, &self.entry)?;
        }
        let value = stand_in.as_ref().map_or(value, StandIn::bytes);
        self.entry.put_part(txn, &row, Value::from_parts(&[&stamp(deadline), value]))?;
        Ok(old)
    }

    #[inline]
    fn search_packed(&self, view: &mut View<'_>, field: &[u8]) -> Result<Spot> {
        PACKED.search_packed(view, &self.entry, |item| names::is_same(split_packed(item).0, field))
    }
}

/// The content in the item at `spot`, if there is one, whose field's length lies at `start`.
#[inline]
fn content_at(spot: Spot, start: usize) -> Option<Slice> {
    let end = sized_at(spot.item()?, start).end;
    Some(spot.into_item().skip(end))
}

/// What the item of `field` starts with in a divided hash. No other field's does.
#[inline]
fn divided_name(view: &View<'_>, field: &[u8]) -> Buffer {
    let mut name = Buffer::from_slice(&names::position(view.store.seed, field));
    push_sized(&mut name, &[field]);
    name
}

/// Where the item with a [`divided_name`] is or belongs, and whether it is there.
#[inline]
fn search_divided(view: &mut View<'_>, entry: &Entry, name: &[u8]) -> Result<(Spot, bool)> {
    let spot = DIVIDED.find(view, entry, name)?;
    let is_found = spot.item().is_some_and(|item| item.starts_with(name));
    Ok((spot, is_found))
}

/// The spot of a stored field of a hash that is not packed. `item` is the field's [`names::item`].
fn find_stored(view: &mut View<'_>, entry: &Entry, item: &[u8]) -> Result<Spot> {
    if Form::of(entry) == Form::WithSubKeys {
        return INDEX.find_known(view, entry, item);
    }
    match search_divided(view, entry, &divided_name(view, names::name_of(item)))? {
        (spot, true) => Ok(spot),
        _ => Err(Stop::inconsistent("a hash lacks a field")),
    }
}

/// Removes the field that [`find_stored`] finds, with any sub-key.
fn remove_unpacked(txn: &mut Txn<'_>, entry: &mut Entry, item: &[u8]) -> Result<()> {
    let spot = find_stored(txn, entry, item)?;
    if Form::of(entry) == Form::Divided {
        return DIVIDED.remove(txn, entry, spot);
    }
    let row = entry.part_row(Part::SubKey, item, &[]);
    if let Some(content) = txn.get(&row)? {
        external::discard(txn, entry, value_of(&content))?;
    }
    entry.put_part(txn, &row, Value::ABSENT)?;
    INDEX.remove(txn, entry, spot)
}
