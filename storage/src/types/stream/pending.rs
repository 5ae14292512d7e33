//! Entries that a group has delivered and that nobody has acknowledged.
//!
//! Invariant: a group's `Pending` and `Owned` trees name the same ids, with the same consumers.

use std::ops::{Range, RangeInclusive};

use smallvec::SmallVec;

use super::id::{Words, read_words};
use super::{ConsumerNumber, ENTRIES, Group, Index, Stream, StreamEntry, StreamId, find_id, item};
use crate::base::error::{Result, Stop};
use crate::base::units::Millis;
use crate::btree::Direction;
use crate::engine::entry::Entry;
use crate::engine::txn::Txn;
use crate::engine::txn::view::View;

/// Deliveries are recorded this many at a time.
const BATCH_LEN: usize = 32;

const PAGE_LEN_MAX: u64 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pending {
    pub id: StreamId,
    pub owner: ConsumerNumber,
    /// Without an owner, a number that gives the order of release. See [`Pending::delivery_time`].
    pub delivered_at: Millis,
    pub deliveries: u64,
}

impl Pending {
    /// The same entry, delivered once more.
    pub fn redelivered(self, delivered_at: Millis) -> Self {
        Self { delivered_at, deliveries: super::summary::incremented(self.deliveries), ..self }
    }

    /// When it was delivered, which is 0 once it has been released.
    pub fn delivery_time(self) -> Millis {
        if self.owner == ConsumerNumber::NOBODY { 0 } else { self.delivered_at }
    }

    pub(super) fn read(item: &[u8]) -> Self {
        let [ms, seq, owner, delivered_at, deliveries] = read_words(item);
        Self { id: StreamId::new(ms, seq), owner: ConsumerNumber(owner), delivered_at, deliveries }
    }

    pub(super) fn item(self) -> Words<5> {
        Words::of([self.id.ms, self.id.seq, self.owner.0, self.delivered_at, self.deliveries])
    }
}

pub(super) fn owned_item(owner: ConsumerNumber, id: StreamId) -> Words<3> {
    Words::of([owner.0, id.ms, id.seq])
}

fn read_owned(item: &[u8]) -> (ConsumerNumber, StreamId) {
    let [owner, ms, seq] = read_words(item);
    (ConsumerNumber(owner), StreamId::new(ms, seq))
}

/// Removes the `Pending` and `Idle` items that match the `Owned` `item`. There are none if those
/// trees were purged first.
pub(super) fn forget_owned(
    txn: &mut Txn<'_>,
    entry: &mut Entry,
    group: u64,
    item: &[u8],
) -> Result<()> {
    let name = Index::Pending.of(group);
    let Ok(spot) = find_id(name.tree(), txn, entry, read_owned(item).1)? else { return Ok(()) };
    let pending = spot.item().map(Pending::read);
    name.tree().remove(txn, entry, spot)?;
    pending.map_or(Ok(()), |pending| super::idle::forget(txn, entry, group, pending))
}

impl Stream {
    /// The number of pending entries in the whole group, or of those that `owner` has.
    pub fn pending_count(
        &self,
        view: &mut View<'_>,
        group: &Group,
        owner: Option<ConsumerNumber>,
    ) -> Result<u64> {
        match owner {
            Some(owner) => self.owned_ranks(view, group, owner).map(|it| it.end - it.start),
            None => Index::Pending.of(group.number).tree().len(view, &self.entry),
        }
    }

    /// The least and the greatest pending id.
    pub fn pending_span(
        &self,
        view: &mut View<'_>,
        group: &Group,
    ) -> Result<Option<[StreamId; 2]>> {
        let name = Index::Pending.of(group.number);
        let count = self.pending_count(view, group, None)?;
        let mut id_at =
            |rank| name.tree().at(view, &self.entry, rank).map(|it| it.item().map(StreamId::read));
        Ok(id_at(0)?.zip(id_at(count.saturating_sub(1))?).map(<[_; 2]>::from))
    }

    pub fn pending(
        &self,
        view: &mut View<'_>,
        group: &Group,
        id: StreamId,
    ) -> Result<Option<Pending>> {
        let spot = find_id(Index::Pending.of(group.number).tree(), view, &self.entry, id)?;
        Ok(spot.ok().and_then(|spot| spot.item().map(Pending::read)))
    }

    /// Makes an id pending, or changes what is recorded for it.
    pub fn set_pending(&mut self, txn: &mut Txn<'_>, group: &Group, new: Pending) -> Result<()> {
        self.entry.keep_quiet(txn)?;
        let name = Index::Pending.of(group.number);
        let item = new.item();
        match find_id(name.tree(), txn, &self.entry, new.id)? {
            Ok(spot) => {
                let old = spot.item().map_or(new, Pending::read);
                name.tree().replace(txn, &mut self.entry, spot, &[item.as_ref()])?;
                self.track_idle(txn, group, Some(old), Some(new))?;
                if old.owner == new.owner {
                    return Ok(());
                }
                self.disown(txn, group, old)?;
            }
            Err(spot) => {
                name.tree().insert(txn, &mut self.entry, spot, &[item.as_ref()])?;
                self.track_idle(txn, group, None, Some(new))?;
            }
        }
        let owned = [owned_item(new.owner, new.id)];
        Index::Owned.of(group.number).tree().insert_sorted(txn, &mut self.entry, &owned)
    }

    /// Makes an id pending without an owner, behind those that were released earlier.
    pub fn release(
        &mut self,
        txn: &mut Txn<'_>,
        group: &Group,
        id: StreamId,
        deliveries: u64,
    ) -> Result<()> {
        self.last_number += 1;
        let owner = ConsumerNumber::NOBODY;
        self.set_pending(
            txn,
            group,
            Pending { id, owner, delivered_at: self.last_number, deliveries },
        )?;
        self.save(txn)
    }

    /// Removes an id from the pending entries, and returns whether it was there.
    pub fn acknowledge(&mut self, txn: &mut Txn<'_>, group: &Group, id: StreamId) -> Result<bool> {
        let name = Index::Pending.of(group.number);
        let Ok(spot) = find_id(name.tree(), txn, &self.entry, id)? else { return Ok(false) };
        let Some(pending) = spot.item().map(Pending::read) else { return Ok(false) };
        self.entry.keep_quiet(txn)?;
        name.tree().remove(txn, &mut self.entry, spot)?;
        self.track_idle(txn, group, Some(pending), None)?;
        self.disown(txn, group, pending).map(|()| true)
    }

    /// Moves a group past the entries with `ranks`, which must be its next. They become pending if
    /// they have an `owner`.
    pub fn deliver<E: From<Stop>>(
        &mut self,
        txn: &mut Txn<'_>,
        group: &mut Group,
        owner: Option<ConsumerNumber>,
        ranks: Range<u64>,
        mut visit: impl FnMut(StreamEntry<&[u8]>) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut left = ranks.end - ranks.start;
        let mut cursor = ENTRIES.cursor(ranks, Direction::Forward);
        let mut batch = SmallVec::<[_; BATCH_LEN]>::new();
        let delivered_at = txn.now();
        while let Some(item) = cursor.next(txn, &self.entry)? {
            let id = StreamId::read(item);
            visit(StreamEntry(item::load(txn, &self.entry, item)?.as_deref().unwrap_or(item)))?;
            group.progress = self.summary.advanced(group.progress, id);
            batch.extend(owner.map(|owner| Pending { id, owner, delivered_at, deliveries: 1 }));
            left -= 1;
            if left == 0 || batch.len() == BATCH_LEN {
                self.set_all_pending(txn, group, &batch)?;
                batch.clear();
            }
        }
        Ok(self.save_group(txn, group)?)
    }

    /// Makes a batch of entries pending. They must be in order of id, and have one owner.
    fn set_all_pending(
        &mut self,
        txn: &mut Txn<'_>,
        group: &Group,
        batch: &[Pending],
    ) -> Result<()> {
        debug_assert!(batch.is_sorted_by(|a, b| a.id < b.id && a.owner == b.owner));
        let pending = Index::Pending.of(group.number);
        let owned = Index::Owned.of(group.number);
        let are_new = match batch {
            [first, _, ..] => {
                let rank = pending.tree().find(txn, &self.entry, &first.id.bytes())?.rank;
                rank == self.pending_count(txn, group, None)?
            }
            _ => false,
        };
        if !are_new {
            return batch.iter().try_for_each(|each| self.set_pending(txn, group, *each));
        }
        self.entry.keep_quiet(txn)?;
        let items: SmallVec<[_; BATCH_LEN]> = batch.iter().map(|it| it.item()).collect();
        pending.tree().insert_sorted(txn, &mut self.entry, &items)?;
        for each in batch {
            self.track_idle(txn, group, None, Some(*each))?;
        }
        let items: SmallVec<[_; BATCH_LEN]> =
            batch.iter().map(|it| owned_item(it.owner, it.id)).collect();
        owned.tree().insert_sorted(txn, &mut self.entry, &items)
    }

    pub(super) fn owned_ranks(
        &self,
        view: &mut View<'_>,
        group: &Group,
        owner: ConsumerNumber,
    ) -> Result<Range<u64>> {
        let name = Index::Owned.of(group.number);
        let mut rank = |owner: u64| {
            name.tree().find(view, &self.entry, &owner.to_be_bytes()).map(|spot| spot.rank)
        };
        Ok(rank(owner.0)?..rank(owner.0 + 1)?)
    }

    /// Visits the ids that are pending for `owner`, in order.
    pub(super) fn each_owned<E: From<Stop>>(
        &self,
        view: &mut View<'_>,
        group: &Group,
        owner: ConsumerNumber,
        mut visit: impl FnMut(StreamId) -> Result<(), E>,
    ) -> Result<(), E> {
        let name = Index::Owned.of(group.number);
        let ranks = self.owned_ranks(view, group, owner)?;
        let mut cursor = name.tree().cursor(ranks, Direction::Forward);
        while let Some(item) = cursor.next(view, &self.entry)? {
            visit(read_owned(item).1)?;
        }
        Ok(())
    }

    fn disown(&mut self, txn: &mut Txn<'_>, group: &Group, pending: Pending) -> Result<()> {
        let name = Index::Owned.of(group.number);
        let item = owned_item(pending.owner, pending.id);
        let spot = name.tree().find_known(txn, &self.entry, item.as_ref())?;
        name.tree().remove(txn, &mut self.entry, spot)
    }
}

/// A walk through pending entries by id. Those that it has returned may be changed or acknowledged.
pub struct PendingWalk<'g> {
    group: &'g Group,
    owner: Option<ConsumerNumber>,
    /// Where the next page starts, unless the last has been read.
    from: Option<StreamId>,
    last: StreamId,
    page: std::vec::IntoIter<Pending>,
    page_len: u64,
}

impl Group {
    /// The group's pending entries within `ids`, or only `owner`'s. `expected` says how many are
    /// worth reading ahead.
    pub fn pending(
        &self,
        owner: Option<ConsumerNumber>,
        ids: RangeInclusive<StreamId>,
        expected: u64,
    ) -> PendingWalk<'_> {
        let from = Some(*ids.start());
        let last = *ids.end();
        let page = Default::default();
        let page_len = expected.clamp(1, PAGE_LEN_MAX);
        PendingWalk { group: self, owner, from, last, page, page_len }
    }
}

impl PendingWalk<'_> {
    pub fn next(&mut self, view: &mut View<'_>, stream: &Stream) -> Result<Option<Pending>> {
        if let Some(from) = self.from.filter(|_| self.page.len() == 0) {
            let page = self.read_page(view, stream, from)?;
            let last = page.last().filter(|_| page.len() as u64 == self.page_len);
            self.from = last.and_then(|last| last.id.next());
            self.page = page.into_iter();
            self.page_len = (2 * self.page_len).min(PAGE_LEN_MAX);
        }
        Ok(self.page.next())
    }

    fn read_page(
        &self,
        view: &mut View<'_>,
        stream: &Stream,
        from: StreamId,
    ) -> Result<Vec<Pending>> {
        let entry = &stream.entry;
        let owned = self.owner.map(|owner| owned_item(owner, from));
        let name =
            if owned.is_some() { Index::Owned } else { Index::Pending }.of(self.group.number);
        let tree = name.tree();
        let id = from.bytes();
        let start = tree.find(view, entry, owned.as_ref().map_or(&id, Words::as_ref))?.rank;
        let end = tree.len(view, entry)?.min(start + self.page_len);
        let mut cursor = tree.cursor(start..end, Direction::Forward);
        let mut page = Vec::new();
        while let Some(item) = cursor.next(view, entry)? {
            let pending = match self.owner {
                None => Pending::read(item),
                Some(owner) if read_owned(item).0 != owner => break,
                Some(_) => (stream.pending(view, self.group, read_owned(item).1)?)
                    .ok_or_else(|| Stop::inconsistent("a consumer owns what is not pending"))?,
            };
            if pending.id > self.last {
                break;
            }
            page.push(pending);
        }
        Ok(page)
    }
}
