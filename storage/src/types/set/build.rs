//! Building a whole set from members that come in any order.

use thermocline_proto::number::parse_i64;

use super::{IN_NUMERIC_ORDER, compare_integers, packed_tag};
use crate::base::error::{Result, Stop};
use crate::base::kind::Kind;
use crate::btree::{Buffer, Builder, push_sized, sized_items};
use crate::engine::entry::Entry;
use crate::engine::sorter::Sorter;
use crate::engine::txn::Txn;
use crate::engine::txn::view::View;
use crate::types::names;

/// Gathers distinct members in any order and any number, to store them as a set.
#[derive(Default)]
pub struct SetBuilder {
    /// The members so far, for as long as the set is small enough to be packed.
    packed: Buffer,
    /// The index items, once it is not.
    items: Option<Sorter>,
    len: u64,
    has_text: bool,
    member_len_max: usize,
}

impl SetBuilder {
    #[inline]
    pub fn add(&mut self, view: &mut View<'_>, member: &[u8]) -> Result<()> {
        self.len += 1;
        if let Some(items) = &mut self.items {
            return push_item(view, items, member);
        }
        self.has_text = self.has_text || parse_i64(member).is_none();
        self.member_len_max = self.member_len_max.max(member.len());
        if self.tag(view).is_some() {
            push_sized(&mut self.packed, &[member]);
            return view.spend(self.len % 2);
        }
        let items = self.items.insert(Sorter::new(view));
        let packed = std::mem::take(&mut self.packed);
        sized_items(&packed).chain([member]).try_for_each(|member| push_item(view, items, member))
    }

    #[inline]
    fn tag(&self, view: &View<'_>) -> Option<u8> {
        packed_tag(view.options(), self.len, !self.has_text, self.member_len_max)
    }

    /// Replaces whatever `target` holds, and returns the number of members. `target` may be a key
    /// that the members were read from.
    pub fn store(self, txn: &mut Txn<'_>, target: &mut Entry) -> Result<u64> {
        self.build(txn, target)?.ok_or_else(|| Stop::inconsistent("a member repeats"))
    }

    /// Like [`SetBuilder::store`], but `None` if a member was added twice. The transaction must
    /// then fail.
    pub(crate) fn try_store(self, txn: &mut Txn<'_>, target: &mut Entry) -> Result<Option<u64>> {
        let mut members = Vec::from_iter(sized_items(&self.packed));
        members.sort_unstable();
        if members.windows(2).any(|pair| pair[0] == pair[1]) {
            return Ok(None);
        }
        self.build(txn, target)
    }

    fn build(mut self, txn: &mut Txn<'_>, target: &mut Entry) -> Result<Option<u64>> {
        let mut tree = Builder::new(self.items.is_some().then(|| txn.allocate_id()));
        if let Some(items) = self.items.take() {
            let mut items = items.finish(txn)?;
            let mut repeats = names::Repeats::default();
            while let Some((item, _)) = items.next_record()? {
                if repeats.is_repeat(item) {
                    return Ok(None);
                }
                tree.push(txn, &[item])?;
            }
        } else if let Some(tag) = self.tag(txn) {
            let mut members = Vec::from_iter(sized_items(&self.packed));
            if tag == IN_NUMERIC_ORDER {
                members.sort_unstable_by(|a, b| compare_integers(a, b));
            }
            members.iter().try_for_each(|member| tree.push(txn, &[&[tag], member]))?;
        }
        tree.store(txn, target, Kind::Set).map(|()| Some(self.len))
    }
}

#[inline]
fn push_item(view: &mut View<'_>, items: &mut Sorter, member: &[u8]) -> Result<()> {
    items.push(view, &[&names::position(view.store.seed, member), member], &[])
}
