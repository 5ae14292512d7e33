//! Building a whole stream from an RDB's pieces.
//!
//! A group lists its pending entries first and their owners later, so a sort brings the two together.

use std::io::BufRead;

use thermocline_proto::rdb::{self, Piece};

use super::id::{Words, read_words};
use super::pending::owned_item;
use super::{
    ConsumerNumber, ENTRIES, Group, Idempotence, Index, Message, Pending, Progress, Stream,
    StreamId, StreamSummary, item,
};
use crate::base::row::Id;
use crate::engine::entry::Entry;
use crate::engine::sorter::Sorter;
use crate::engine::txn::Txn;
use crate::types::rdb::{Transfer, TransferError};

/// The first word of a record about a pending entry, which tells the record's kind. An entry's
/// delivery record sorts before its owner record.
const DELIVERY: u64 = 0;
const OWNER: u64 = 1;

/// The group that is being read from the RDB.
struct OpenGroup {
    group: Group,
    /// The delivery and owner records of the group's pending entries, sorted by entry id.
    records: Sorter,
    latest_consumer: ConsumerNumber,
}

impl Stream {
    /// Replaces whatever `target` holds.
    pub(crate) fn load(
        txn: &mut Txn<'_>,
        mut target: Entry,
        value: rdb::Value<'_, impl BufRead>,
    ) -> Transfer<Entry> {
        target.delete(txn)?;
        let mut stream = Self::of(target)?;
        stream.create(txn)?;
        let id = stream.entry.id().expect("a stream always has an id");
        let mut entries = ENTRIES.builder(id);
        let mut open = None;
        let mut idempotence = Idempotence::default();
        value.read(|piece| match piece {
            Piece::Entry { id: number, fields } => {
                let item = item::store(txn, id, StreamId::of_number(number), fields.flatten())?;
                txn.spend(1)?;
                Ok(entries.push(txn, &[&item])?)
            }
            Piece::Node(node) => Ok(stream.add_node(txn, node)?),
            Piece::History(history) => {
                stream.summary = StreamSummary {
                    len: history.len,
                    first_id: StreamId::of_number(history.first_id),
                    last_id: StreamId::of_number(history.last_id),
                    max_deleted_id: StreamId::of_number(history.max_deleted_id),
                    entries_added: history.entries_added,
                };
                Ok(stream.save(txn)?)
            }
            Piece::Group { group, is_estimated } => {
                stream.close_group(txn, id, open.take())?;
                stream.open_group(txn, group, is_estimated).map(|group| open = Some(group))
            }
            Piece::ProducerLimits(limits) => {
                idempotence.limits = limits;
                Ok(())
            }
            Piece::Message { producer, name, id } => {
                let id = StreamId::of_number(id);
                Ok(stream.add_message(txn, Message { producer, name }, id, idempotence.limits)?)
            }
            Piece::MessageCounts(counts) => {
                idempotence.counts = counts;
                if idempotence != stream.idempotence(txn)? {
                    stream.save_idempotence(txn, idempotence)?;
                }
                Ok(())
            }
            _ => stream.add_to_group(txn, open.as_mut().expect("a group comes first"), piece),
        })?;
        stream.close_group(txn, id, open)?;
        stream.save(txn)?;
        entries.finish(txn)?;
        Ok(stream.entry)
    }

    fn refusal(&self, what: &'static str) -> TransferError {
        rdb::Error::inconsistent(self.entry.name(), what).into()
    }

    fn open_group(
        &mut self,
        txn: &mut Txn<'_>,
        group: rdb::Group<'_>,
        is_estimated: bool,
    ) -> Transfer<OpenGroup> {
        if self.group(txn, group.name)?.is_some() {
            return Err(self.refusal("a group comes twice"));
        }
        let last_id = StreamId::of_number(group.last_id);
        let entries_read =
            if is_estimated { self.summary.estimate_read(last_id) } else { group.entries_read };
        let group = self.create_group(txn, group.name, Progress { last_id, entries_read })?;
        Ok(OpenGroup { group, records: Sorter::new(txn), latest_consumer: ConsumerNumber::NOBODY })
    }

    fn add_to_group(
        &mut self,
        txn: &mut Txn<'_>,
        open: &mut OpenGroup,
        piece: Piece<'_>,
    ) -> Transfer {
        let (id, words) = match piece {
            Piece::Pending(it) => (it.id, [DELIVERY, it.delivered_at, it.deliveries]),
            Piece::Owned(id) => (id, [OWNER, open.latest_consumer.0, 0]),
            Piece::Released(id) => {
                self.last_number += 1;
                (id, [OWNER, ConsumerNumber::NOBODY.0, self.last_number])
            }
            Piece::Consumer(rdb::Consumer { name, seen_at, active_at }) => {
                if self.consumer(txn, &open.group, name)?.is_some() {
                    return Err(self.refusal("a consumer comes twice"));
                }
                let mut consumer = self.create_consumer(txn, &open.group, name)?;
                consumer.seen_at = seen_at;
                consumer.active_at = active_at;
                open.latest_consumer = consumer.number();
                return Ok(self.save_consumer(txn, &consumer)?);
            }
            _ => unreachable!("{piece:?} is no part of a group"),
        };
        Ok(open.records.push(txn, &[&id.to_be_bytes()], Words::of(words).as_ref())?)
    }

    /// Builds the trees of a group's pending entries.
    fn close_group(&self, txn: &mut Txn<'_>, id: Id, open: Option<OpenGroup>) -> Transfer {
        let Some(OpenGroup { group, records, .. }) = open else { return Ok(()) };
        let pending_name = Index::Pending.of(group.number);
        let owned_name = Index::Owned.of(group.number);
        let mut tree = pending_name.tree().builder(id);
        let mut owned = Sorter::new(txn);
        let mut records = records.finish(txn)?;
        let mut previous = None;
        let mut next = || {
            records
                .next_record()
                .map(|it| it.map(|(id, words)| (StreamId::read(id), read_words(words))))
        };
        while let Some(delivery) = next()? {
            let pending = match (delivery, next()?) {
                (
                    (id, [DELIVERY, delivered_at, deliveries]),
                    Some((same, [OWNER, owner, order])),
                ) if id == same && previous.replace(id) != Some(id) => {
                    let owner = ConsumerNumber(owner);
                    let delivered_at =
                        if owner == ConsumerNumber::NOBODY { order } else { delivered_at };
                    Pending { id, owner, delivered_at, deliveries }
                }
                _ => return Err(self.refusal("a pending entry does not have exactly one owner")),
            };
            tree.push(txn, &[pending.item().as_ref()])?;
            owned.push(txn, &[owned_item(pending.owner, pending.id).as_ref()], &[])?;
        }
        drop(records);
        tree.finish(txn)?;
        Ok(owned_name.tree().builder(id).fill(txn, owned)?)
    }
}
