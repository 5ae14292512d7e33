//! Writing a stream, in the order that `stream_reader` draws.

use std::io::{self, Write};

use super::listpack::Listpack;
use super::output::Output;
use super::stream_reader::{HAS_SAME_NAMES, halves};
use super::{Consumer, Group, History, MessageCounts, Pending, ProducerLimits, StreamId, codes};

pub struct StreamWriter<'w, W> {
    out: &'w mut Output<W>,
    code: u8,
    node: Node,
}

#[derive(Default)]
struct Node {
    /// The id and the field names of the first entry.
    base: StreamId,
    names: Vec<Vec<u8>>,
    len: i64,
    entries: Listpack,
}

impl<'w, W: Write> StreamWriter<'w, W> {
    pub(super) fn new(out: &'w mut Output<W>, code: u8) -> Self {
        Self { out, code, node: Node::default() }
    }

    /// Adds an entry to the current node. `texts` are each field's name, then its value.
    pub fn entry<'t>(&mut self, id: StreamId, texts: impl Iterator<Item = &'t [u8]> + Clone) {
        let node = &mut self.node;
        let names = texts.clone().step_by(2);
        if node.len == 0 {
            node.base = id;
            node.names = names.clone().map(<[u8]>::to_vec).collect();
        }
        let entries = &mut node.entries;
        let count = names.clone().count() as i64;
        let has_same_names = names.eq(&node.names);
        entries.push_integer(if has_same_names { HAS_SAME_NAMES } else { 0 });
        for (half, base) in halves(id).into_iter().zip(halves(node.base)) {
            entries.push_integer(half.wrapping_sub(base) as i64);
        }
        if has_same_names {
            for value in texts.skip(1).step_by(2) {
                entries.push_text(value);
            }
            entries.push_integer(count + 3);
        } else {
            entries.push_integer(count);
            for text in texts {
                entries.push_text(text);
            }
            entries.push_integer(2 * count + 4);
        }
        node.len += 1;
    }

    /// Writes the current node, which must have an entry.
    pub fn end_node(&mut self) -> io::Result<()> {
        let node = std::mem::take(&mut self.node);
        let mut head = Listpack::default();
        assert!(node.len > 0);
        for number in [node.len, 0, node.names.len() as i64] {
            head.push_integer(number);
        }
        for name in &node.names {
            head.push_text(name);
        }
        head.push_integer(0);
        self.out.string(&node.base.to_be_bytes())?;
        let written = head.joined(&node.entries, |parts| {
            self.out.length(parts.iter().map(|part| part.len() as u64).sum());
            parts.iter().try_for_each(|part| self.out.bytes(part))
        });
        written.unwrap_or_else(|| Err(io::Error::other("a stream's node is over 4 GB long")))
    }

    /// Writes the stream's history and its number of groups, after the last node.
    pub fn history(&mut self, history: History, groups: u64) {
        self.out.length(history.len);
        self.id(history.last_id);
        if self.code >= codes::STREAM_2 {
            self.id(history.first_id);
            self.id(history.max_deleted_id);
            self.out.length(history.entries_added);
        }
        self.out.length(groups);
    }

    pub fn group(&mut self, group: Group<'_>, pending: u64) -> io::Result<()> {
        self.out.string(group.name)?;
        self.id(group.last_id);
        if self.code >= codes::STREAM_2 {
            self.out.length(group.entries_read.unwrap_or(u64::MAX));
        }
        self.out.length(pending);
        Ok(())
    }

    pub fn pending(&mut self, pending: Pending) -> io::Result<()> {
        self.listed(pending.id)?;
        self.out.time(Some(pending.delivered_at));
        self.out.length(pending.deliveries);
        Ok(())
    }

    /// Writes the number of a group's consumers, after its last pending entry.
    pub fn consumers(&mut self, count: u64) {
        self.out.length(count);
    }

    pub fn consumer(&mut self, consumer: Consumer<'_>, owned: u64) -> io::Result<()> {
        self.out.string(consumer.name)?;
        self.out.time(Some(consumer.seen_at));
        if self.code >= codes::STREAM_3 {
            self.out.time(consumer.active_at);
        }
        self.out.length(owned);
        Ok(())
    }

    /// Writes the number of a group's pending entries that have no owner, after its last consumer.
    pub fn released(&mut self, count: u64) {
        assert!(count == 0 || self.code >= codes::STREAM_5);
        if self.code >= codes::STREAM_5 {
            self.out.length(count);
        }
    }

    /// Writes one of the ids that [`Self::consumer`] or [`Self::released`] has announced.
    pub fn listed(&mut self, id: StreamId) -> io::Result<()> {
        self.out.bytes(&id.to_be_bytes())
    }

    /// Whether the stream's last group is followed by its idempotent producers.
    pub fn has_producers(&self) -> bool {
        self.code >= codes::STREAM_4
    }

    pub fn producers(&mut self, limits: ProducerLimits, count: u64) {
        for number in [limits.seconds, limits.messages, count] {
            self.out.length(number);
        }
    }

    pub fn producer(&mut self, name: &[u8], messages: u64) -> io::Result<()> {
        self.out.string(name).map(|()| self.out.length(messages))
    }

    pub fn message(&mut self, name: &[u8], id: StreamId) -> io::Result<()> {
        self.out.string(name).map(|()| self.id(id))
    }

    /// Ends the stream, after its last producer.
    pub fn message_counts(&mut self, counts: MessageCounts) {
        self.out.length(counts.added);
        self.out.length(counts.duplicates);
    }

    fn id(&mut self, id: StreamId) {
        for half in halves(id) {
            self.out.length(half);
        }
    }
}
