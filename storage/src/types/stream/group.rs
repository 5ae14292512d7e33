//! Consumer groups and their consumers. Each is a sub-key, and its name is in a tree for listing.
//!
//! As in Redis, a change to them does not count as a change of the key for `WATCH`, nor does it
//! wake anyone. Only destroying a group does, since the clients that wait on it must be told.

use super::id::{Words, optional_word, read_optional, read_words};
use super::{GROUPS, Index, Progress, Stream, StreamId};
use crate::base::error::{Result, Stop};
use crate::base::row::{Part, RowKey, Slice, Value};
use crate::base::units::Millis;
use crate::btree::{Direction, Tree};
use crate::engine::entry::Entry;
use crate::engine::txn::Txn;
use crate::engine::txn::view::View;

/// The words in a group's row. One more marks a group that keeps its `Idle` tree.
const GROUP_WORDS: usize = 4;

/// A consumer group. Changes to its fields are stored only by [`Stream::save_group`].
pub struct Group {
    row: RowKey,
    pub(super) number: u64,
    pub progress: Progress,
    /// Whether it keeps its `Idle` tree.
    pub(super) tracks_idle: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConsumerNumber(pub(super) u64);

impl ConsumerNumber {
    /// The owner of pending entries that `XNACK` has released. Its name is empty.
    pub const NOBODY: Self = Self(0);
}

/// A consumer in a group. Changes to its fields are stored only by [`Stream::save_consumer`].
pub struct Consumer {
    row: RowKey,
    number: ConsumerNumber,
    /// When it last asked for entries.
    pub seen_at: Millis,
    /// When it last got any.
    pub active_at: Option<Millis>,
}

impl Consumer {
    pub fn number(&self) -> ConsumerNumber {
        self.number
    }
}

fn consumer_row(entry: &Entry, group: u64, name: &[u8]) -> RowKey {
    let mut prefix = [b'c'; 9];
    prefix[1..].copy_from_slice(&group.to_be_bytes());
    entry.part_row(Part::SubKey, &prefix, name)
}

fn name_row(entry: &Entry, consumer: ConsumerNumber) -> RowKey {
    entry.part_row(Part::SubKey, b"n", &consumer.0.to_be_bytes())
}

fn read_consumer(view: &mut View<'_>, row: RowKey) -> Result<Option<Consumer>> {
    Ok(view.get(&row)?.map(|value| {
        let [number, seen_at, active_at] = read_words(&value);
        let number = ConsumerNumber(number);
        let active_at = read_optional(active_at);
        Consumer { row, number, seen_at, active_at }
    }))
}

/// Removes a consumer's sub-keys.
pub(super) fn forget_consumer(
    txn: &mut Txn<'_>,
    entry: &mut Entry,
    group: u64,
    name: &[u8],
) -> Result<()> {
    let consumer = listed(read_consumer(txn, consumer_row(entry, group, name))?)?;
    entry.put_part(txn, &name_row(entry, consumer.number), Value::ABSENT)?;
    entry.put_part(txn, &consumer.row, Value::ABSENT)
}

fn listed<T>(found: Option<T>) -> Result<T> {
    found.ok_or_else(|| Stop::inconsistent("a stream lists a name that it has no row for"))
}

impl Stream {
    pub fn group(&self, view: &mut View<'_>, name: &[u8]) -> Result<Option<Group>> {
        if !self.exists() {
            return Ok(None);
        }
        let row = self.group_row(name);
        Ok(view.get(&row)?.map(|value| {
            let [number, ms, seq, entries_read] = read_words(&value);
            let last_id = StreamId::new(ms, seq);
            let entries_read = read_optional(entries_read);
            let tracks_idle = value.len() > 8 * GROUP_WORDS;
            Group { row, number, progress: Progress { last_id, entries_read }, tracks_idle }
        }))
    }

    /// Creates a group, and the stream too if that is missing. The name must not be in use.
    pub fn create_group(
        &mut self,
        txn: &mut Txn<'_>,
        name: &[u8],
        progress: Progress,
    ) -> Result<Group> {
        self.create(txn)?;
        let number = self.add_name(txn, GROUPS, name)?;
        let group = Group { row: self.group_row(name), number, progress, tracks_idle: false };
        self.save_group(txn, &group).map(|()| group)
    }

    pub fn save_group(&mut self, txn: &mut Txn<'_>, group: &Group) -> Result<()> {
        let Progress { last_id, entries_read } = group.progress;
        let words = [group.number, last_id.ms, last_id.seq, optional_word(entries_read), 1];
        let len = 8 * (GROUP_WORDS + usize::from(group.tracks_idle));
        self.put_quietly(txn, &group.row, Words::of(words).as_ref()[..len].into())
    }

    /// Removes a group, and returns whether it existed. This may commit in steps, so a command must
    /// read or write nothing afterwards.
    pub fn destroy_group(&mut self, txn: &mut Txn<'_>, name: &[u8]) -> Result<bool> {
        let Some(group) = self.group(txn, name)? else { return Ok(false) };
        self.entry.put_part(txn, &group.row, Value::ABSENT)?;
        self.remove_name(txn, GROUPS, name)?;
        self.purge_down_to(txn, Index::Idle, group.number, 0).map(|()| true)
    }

    /// The number of groups. The stream must exist.
    pub fn group_count(&self, view: &mut View<'_>) -> Result<u64> {
        GROUPS.len(view, &self.entry)
    }

    /// Visits each group, in order of name. The stream must exist.
    pub fn each_group<E: From<Stop>>(
        &self,
        view: &mut View<'_>,
        mut visit: impl FnMut(&mut View<'_>, &[u8], Group) -> Result<(), E>,
    ) -> Result<(), E> {
        self.each_name(view, GROUPS, |view, name| {
            let group = listed(self.group(view, name)?)?;
            visit(view, name, group)
        })
    }

    pub fn consumer(
        &self,
        view: &mut View<'_>,
        group: &Group,
        name: &[u8],
    ) -> Result<Option<Consumer>> {
        read_consumer(view, consumer_row(&self.entry, group.number, name))
    }

    pub fn consumer_name(&self, view: &mut View<'_>, consumer: ConsumerNumber) -> Result<Slice> {
        let name = view.get(&name_row(&self.entry, consumer))?;
        Ok(name.map(|name| Slice::from(name).skip(1)).unwrap_or_default())
    }

    /// Adds a consumer to a group. The name must not be in use.
    pub fn create_consumer(
        &mut self,
        txn: &mut Txn<'_>,
        group: &Group,
        name: &[u8],
    ) -> Result<Consumer> {
        let number = self.add_name(txn, Index::Consumers.of(group.number).tree(), name)?;
        let number = ConsumerNumber(number);
        // A zero byte precedes the name, since a name may be empty and an empty row means deletion.
        self.put_quietly(txn, &name_row(&self.entry, number), Value::from_parts(&[&[0], name]))?;
        let row = consumer_row(&self.entry, group.number, name);
        let consumer = Consumer { row, number, seen_at: txn.now(), active_at: None };
        self.save_consumer(txn, &consumer).map(|()| consumer)
    }

    pub fn save_consumer(&mut self, txn: &mut Txn<'_>, consumer: &Consumer) -> Result<()> {
        let words = [consumer.number.0, consumer.seen_at, optional_word(consumer.active_at)];
        self.put_quietly(txn, &consumer.row, Words::of(words).as_ref().into())
    }

    /// Returns how many pending entries went with the consumer, if it existed. This may commit in
    /// steps, so a command must read or write nothing afterwards.
    pub fn delete_consumer(
        &mut self,
        txn: &mut Txn<'_>,
        group: &Group,
        name: &[u8],
    ) -> Result<Option<u64>> {
        let Some(consumer) = self.consumer(txn, group, name)? else { return Ok(None) };
        self.entry.keep_quiet(txn)?;
        forget_consumer(txn, &mut self.entry, group.number, name)?;
        self.remove_name(txn, Index::Consumers.of(group.number).tree(), name)?;
        let ranks = self.owned_ranks(txn, group, consumer.number)?;
        self.purge(txn, Index::Owned, group.number, ranks.clone())?;
        Ok(Some(ranks.end - ranks.start))
    }

    pub fn consumer_count(&self, view: &mut View<'_>, group: &Group) -> Result<u64> {
        Index::Consumers.of(group.number).tree().len(view, &self.entry)
    }

    /// Visits each consumer of a group, in order of name.
    pub fn each_consumer<E: From<Stop>>(
        &self,
        view: &mut View<'_>,
        group: &Group,
        mut visit: impl FnMut(&mut View<'_>, &[u8], Consumer) -> Result<(), E>,
    ) -> Result<(), E> {
        self.each_name(view, Index::Consumers.of(group.number).tree(), |view, name| {
            let consumer = listed(self.consumer(view, group, name)?)?;
            visit(view, name, consumer)
        })
    }

    fn group_row(&self, name: &[u8]) -> RowKey {
        self.entry.part_row(Part::SubKey, b"g", name)
    }

    /// Writes a row without counting that as a change of the key for `WATCH` and blocked clients.
    pub(super) fn put_quietly(
        &mut self,
        txn: &mut Txn<'_>,
        row: &RowKey,
        value: Value,
    ) -> Result<()> {
        self.entry.keep_quiet(txn)?;
        self.entry.put_part(txn, row, value)
    }

    /// Adds a name to a tree of groups or consumers, and returns a new number for it.
    fn add_name(&mut self, txn: &mut Txn<'_>, names: Tree<'_>, name: &[u8]) -> Result<u64> {
        self.entry.keep_quiet(txn)?;
        let spot = names.find(txn, &self.entry, name)?;
        assert!(spot.item() != Some(name));
        names.insert(txn, &mut self.entry, spot, &[name])?;
        self.last_number += 1;
        self.save(txn).map(|()| self.last_number)
    }

    fn remove_name(&mut self, txn: &mut Txn<'_>, names: Tree<'_>, name: &[u8]) -> Result<()> {
        let spot = names.find_known(txn, &self.entry, name)?;
        names.remove(txn, &mut self.entry, spot)
    }

    fn each_name<E: From<Stop>>(
        &self,
        view: &mut View<'_>,
        names: Tree<'_>,
        mut visit: impl FnMut(&mut View<'_>, &[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut cursor = names.cursor(0..names.len(view, &self.entry)?, Direction::Forward);
        while let Some(name) = cursor.next(view, &self.entry)? {
            visit(view, name)?;
        }
        Ok(())
    }
}
