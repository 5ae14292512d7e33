//! What a stream remembers of idempotent producers: the entry that each recent message became.
//!
//! A message is remembered from the time in its entry's id. One that is older than the stream's
//! limit is ignored at once, and removed as later messages are recorded.
//!
//! Invariant: each item of `Messages` has a sub-key, and `Producers` has one item for each producer
//! that has messages, under the id of its latest.

use std::io::Write;
use std::ops::Range;

use thermocline_proto::rdb::{MessageCounts, ProducerLimits, StreamWriter};

use super::id::{ID_LEN, Words, read_words};
use super::index::{Index, MESSAGES, PRODUCERS};
use super::summary::incremented;
use super::{Stream, StreamId};
use crate::base::error::{Result, Stop};
use crate::base::row::{Part, RowKey, Value};
use crate::base::units::Millis;
use crate::btree::{Buffer, Direction, push_sized, sized_at};
use crate::engine::entry::Entry;
use crate::engine::txn::Txn;
use crate::engine::txn::view::View;
use crate::types::rdb::Transfer;

/// Recording a message removes up to this many expired ones of its own producer, and as many of
/// another, so that they go faster than they come.
const EXPIRED_PER_MESSAGE: usize = 2;

/// A message, by the names that its producer gives to itself and to the message.
#[derive(Clone, Copy)]
pub struct Message<'a> {
    pub producer: &'a [u8],
    pub name: &'a [u8],
}

/// A stream's limits and totals. The default is stored as no row.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Idempotence {
    pub limits: ProducerLimits,
    pub counts: MessageCounts,
}

/// The least id whose message is still remembered at `now`.
fn least_remembered(limits: ProducerLimits, now: Millis) -> StreamId {
    StreamId::new(now.saturating_sub(limits.seconds * 1000), 0)
}

/// Where a message sorts in `Messages`. With an empty name, it precedes those with its id.
fn item(message: Message<'_>, id: StreamId) -> Buffer {
    let mut item = Buffer::new();
    push_sized(&mut item, &[message.producer]);
    for part in [&[0][..], &id.bytes(), message.name] {
        item.extend_from_slice(part);
    }
    item
}

fn read_item(item: &[u8]) -> (Message<'_>, StreamId) {
    let producer = sized_at(item, 0);
    let (id, name) = item[producer.end + 1..].split_at(ID_LEN);
    (Message { producer: &item[producer], name }, StreamId::read(id))
}

fn message_row(entry: &Entry, message: Message<'_>) -> RowKey {
    let mut prefix = Buffer::from_slice(b"m");
    push_sized(&mut prefix, &[message.producer]);
    entry.part_row(Part::SubKey, &prefix, message.name)
}

/// Removes the sub-key of an item of `Messages`.
pub(super) fn forget_message(txn: &mut Txn<'_>, entry: &mut Entry, item: &[u8]) -> Result<()> {
    entry.put_part(txn, &message_row(entry, read_item(item).0), Value::ABSENT)
}

impl Stream {
    pub fn idempotence(&self, view: &mut View<'_>) -> Result<Idempotence> {
        let Some(value) = view.get(&self.idempotence_row())? else { return Ok(Default::default()) };
        let [seconds, messages, added, duplicates] = read_words(&value);
        let limits = ProducerLimits { seconds, messages };
        Ok(Idempotence { limits, counts: MessageCounts { added, duplicates } })
    }

    /// The id of the entry that a message became, if that is still remembered.
    pub fn recorded(&self, view: &mut View<'_>, message: Message<'_>) -> Result<Option<StreamId>> {
        if !self.exists() {
            return Ok(None);
        }
        view.prefetch([self.idempotence_row(), message_row(&self.entry, message)].into_iter())?;
        let least = least_remembered(self.idempotence(view)?.limits, view.now());
        Ok(self.stored_id(view, message)?.filter(|id| *id >= least))
    }

    pub fn count_duplicate(&mut self, txn: &mut Txn<'_>) -> Result<()> {
        let mut state = self.idempotence(txn)?;
        state.counts.duplicates = incremented(state.counts.duplicates);
        self.save_idempotence(txn, state)
    }

    /// Remembers that a message became the entry `id`. The stream must exist.
    pub fn record(&mut self, txn: &mut Txn<'_>, message: Message<'_>, id: StreamId) -> Result<()> {
        let mut state = self.idempotence(txn)?;
        state.counts.added = incremented(state.counts.added);
        self.save_idempotence(txn, state)?;
        self.add_message(txn, message, id, state.limits)?;
        let least = least_remembered(state.limits, txn.now());
        self.remove_expired(txn, message.producer, least)?;
        let longest_silent = PRODUCERS.at(txn, &self.entry, 0)?;
        let expired = longest_silent.item().filter(|item| StreamId::read(item) < least);
        match expired.map(|item| Buffer::from_slice(&item[ID_LEN..])) {
            Some(producer) => self.remove_expired(txn, &producer, least),
            None => Ok(()),
        }
    }

    /// Changes the limits, which forgets every message unless they are as before. This may commit in
    /// steps, so a command must read or write nothing afterwards.
    pub fn set_producer_limits(&mut self, txn: &mut Txn<'_>, limits: ProducerLimits) -> Result<()> {
        let state = self.idempotence(txn)?;
        if state.limits == limits {
            return Ok(());
        }
        self.save_idempotence(txn, Idempotence { limits, ..state })?;
        self.purge_down_to(txn, Index::Messages, 0, 0)
    }

    /// How many producers are remembered, and how many of their messages.
    pub fn remembered_counts(&self, view: &mut View<'_>) -> Result<(u64, u64)> {
        let least = least_remembered(self.idempotence(view)?.limits, view.now());
        let producers = self.producer_ranks(view, least)?;
        let mut messages = 0;
        let mut cursor = PRODUCERS.cursor(producers.clone(), Direction::Forward);
        while let Some(item) = cursor.next(view, &self.entry)? {
            let ranks = self.message_ranks(view, &item[ID_LEN..], least)?;
            messages += ranks.end - ranks.start;
        }
        Ok((producers.end - producers.start, messages))
    }

    /// Gives a new stream the limits of the settings.
    pub(super) fn adopt_producer_limits(&mut self, txn: &mut Txn<'_>) -> Result<()> {
        let state = Idempotence { limits: txn.options().producer_limits, ..Default::default() };
        if state == Idempotence::default() { Ok(()) } else { self.save_idempotence(txn, state) }
    }

    pub(super) fn save_idempotence(&mut self, txn: &mut Txn<'_>, state: Idempotence) -> Result<()> {
        let Idempotence { limits, counts } = state;
        let words = Words::of([limits.seconds, limits.messages, counts.added, counts.duplicates]);
        let value =
            if state == Idempotence::default() { Value::ABSENT } else { words.as_ref().into() };
        self.put_quietly(txn, &self.idempotence_row(), value)
    }

    /// Stores a message in place of any with its name, and drops its producer's oldest if that then
    /// has too many.
    pub(super) fn add_message(
        &mut self,
        txn: &mut Txn<'_>,
        message: Message<'_>,
        id: StreamId,
        limits: ProducerLimits,
    ) -> Result<()> {
        let latest = self.latest_of(txn, message.producer)?;
        if let Some(old) = self.stored_id(txn, message)? {
            let spot = MESSAGES.find_known(txn, &self.entry, &item(message, old))?;
            MESSAGES.remove(txn, &mut self.entry, spot)?;
        }
        self.put_quietly(txn, &message_row(&self.entry, message), id.bytes()[..].into())?;
        MESSAGES.insert_sorted(txn, &mut self.entry, &[item(message, id)])?;
        let ranks = self.message_ranks(txn, message.producer, StreamId::ZERO)?;
        if ranks.end - ranks.start > limits.messages {
            self.remove_message(txn, ranks.start)?;
        }
        self.relist(txn, message.producer, latest)
    }

    /// Whether, at `now`, the stream has limits or messages that only a newer RDB can hold.
    pub(super) fn has_producers(&self, view: &mut View<'_>, now: Millis) -> Result<bool> {
        let limits = self.idempotence(view)?.limits;
        let remembered = self.producer_ranks(view, least_remembered(limits, now))?;
        Ok(limits != ProducerLimits::default() || !remembered.is_empty())
    }

    pub(super) fn write_producers(
        &self,
        view: &mut View<'_>,
        now: Millis,
        out: &mut StreamWriter<'_, impl Write>,
    ) -> Transfer {
        let state = self.idempotence(view)?;
        let least = least_remembered(state.limits, now);
        let ranks = self.producer_ranks(view, least)?;
        out.producers(state.limits, ranks.end - ranks.start);
        let mut producers = PRODUCERS.cursor(ranks, Direction::Forward);
        while let Some(item) = producers.next(view, &self.entry)? {
            let ranks = self.message_ranks(view, &item[ID_LEN..], least)?;
            out.producer(&item[ID_LEN..], ranks.end - ranks.start)?;
            let mut messages = MESSAGES.cursor(ranks, Direction::Forward);
            while let Some((message, id)) = messages.next(view, &self.entry)?.map(read_item) {
                out.message(message.name, id.number())?;
            }
        }
        out.message_counts(state.counts);
        Ok(())
    }

    fn idempotence_row(&self) -> RowKey {
        self.entry.part_row(Part::SubKey, b"p", &[])
    }

    fn stored_id(&self, view: &mut View<'_>, message: Message<'_>) -> Result<Option<StreamId>> {
        Ok(view.get(&message_row(&self.entry, message))?.map(|value| StreamId::read(&value)))
    }

    /// The ranks of the producers that have a message from `least` on.
    fn producer_ranks(&self, view: &mut View<'_>, least: StreamId) -> Result<Range<u64>> {
        Ok(PRODUCERS.find(view, &self.entry, &least.bytes())?.rank
            ..PRODUCERS.len(view, &self.entry)?)
    }

    /// The ranks of a producer's messages from `least` on.
    fn message_ranks(
        &self,
        view: &mut View<'_>,
        producer: &[u8],
        least: StreamId,
    ) -> Result<Range<u64>> {
        let mut bound = item(Message { producer, name: &[] }, least);
        let start = MESSAGES.find(view, &self.entry, &bound)?.rank;
        // The zero after the producer's name is there so that a one sorts after all its messages.
        let marker = bound.len() - ID_LEN - 1;
        bound[marker] = 1;
        Ok(start..MESSAGES.find(view, &self.entry, &bound)?.rank)
    }

    fn latest_of(&self, view: &mut View<'_>, producer: &[u8]) -> Result<Option<StreamId>> {
        let Some(rank) = self.message_ranks(view, producer, StreamId::ZERO)?.next_back() else {
            return Ok(None);
        };
        Ok(MESSAGES.at(view, &self.entry, rank)?.item().map(|item| read_item(item).1))
    }

    fn remove_expired(
        &mut self,
        txn: &mut Txn<'_>,
        producer: &[u8],
        least: StreamId,
    ) -> Result<()> {
        let all = self.message_ranks(txn, producer, StreamId::ZERO)?;
        let expired = all.start..self.message_ranks(txn, producer, least)?.start;
        if expired.is_empty() {
            return Ok(());
        }
        let latest = self.latest_of(txn, producer)?;
        for _ in expired.take(EXPIRED_PER_MESSAGE) {
            self.remove_message(txn, all.start)?;
        }
        self.relist(txn, producer, latest)
    }

    fn remove_message(&mut self, txn: &mut Txn<'_>, rank: u64) -> Result<()> {
        let spot = MESSAGES.at(txn, &self.entry, rank)?;
        let item = spot.item().ok_or_else(|| Stop::inconsistent("a producer's message is lost"))?;
        forget_message(txn, &mut self.entry, item)?;
        MESSAGES.remove(txn, &mut self.entry, spot)
    }

    /// Updates `Producers` after a change to the messages of one whose latest was `old`.
    fn relist(&mut self, txn: &mut Txn<'_>, producer: &[u8], old: Option<StreamId>) -> Result<()> {
        let new = self.latest_of(txn, producer)?;
        if new == old {
            return Ok(());
        }
        let item = |id: StreamId| [&id.bytes(), producer].concat();
        if let Some(old) = old {
            let spot = PRODUCERS.find_known(txn, &self.entry, &item(old))?;
            PRODUCERS.remove(txn, &mut self.entry, spot)?;
        }
        PRODUCERS.insert_sorted(txn, &mut self.entry, new.map(item).as_slice())
    }
}
