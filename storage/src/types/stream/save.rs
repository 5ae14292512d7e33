//! Writing a whole stream to an RDB. Each block becomes one of Redis's nodes.

use std::io::Write;

use thermocline_proto::rdb::{self, StreamWriter, ValueWriter, Version};

use super::{ConsumerNumber, Group, Stream, StreamId};
use crate::base::error::{Result, Stop};
use crate::base::units::clock;
use crate::btree::Direction;
use crate::engine::sorter::Sorter;
use crate::engine::txn::view::View;
use crate::types::rdb::Transfer;

impl Stream {
    /// The oldest version from which Redis would load all that the stream knows.
    pub(crate) fn rdb_version(&self, view: &mut View<'_>) -> Result<Version> {
        let summary = self.summary;
        let mut version = Version::OLDEST;
        let mut require = |is_needed: bool, needed: Version| {
            version = if is_needed { version.max(needed) } else { version };
        };
        require(summary.entries_added != summary.len, Version::Redis7);
        require(summary.max_deleted_id != StreamId::ZERO, Version::Redis7);
        // A snapshot's own clock stands at zero, and would keep every message for ever.
        require(self.has_producers(view, clock())?, Version::Redis88);
        self.each_group(view, |view, _, group| {
            let estimate = summary.estimate_read(group.progress.last_id);
            require(group.progress.entries_read != estimate, Version::Redis7);
            let released = self.pending_count(view, &group, Some(ConsumerNumber::NOBODY))?;
            require(released > 0, Version::Redis88);
            self.each_consumer(view, &group, |_, _, consumer| {
                require(consumer.active_at != Some(consumer.seen_at), Version::Redis72);
                Ok::<_, Stop>(())
            })
        })?;
        Ok(version)
    }

    pub(crate) fn write_rdb(
        &self,
        view: &mut View<'_>,
        out: ValueWriter<'_, impl Write>,
    ) -> Transfer {
        view.expect_work(self.summary.len / 4)?;
        let count = self.block_count(view)?;
        let blocks = u64::from(count > 0 && self.block_ranks(view, 0)?.is_empty())..count;
        let mut out = out.stream(blocks.end - blocks.start, self.rdb_version(view)?)?;
        let mut start = 0;
        for block in blocks {
            let ranks = start..self.block_start(view, block + 1)?;
            if ranks.is_empty() {
                return Err(Stop::inconsistent("a stream has an empty block").into());
            }
            start = ranks.end;
            self.each_entry(view, ranks, Direction::Forward, |entry| {
                out.entry(entry.id().number(), entry.texts());
                Ok::<_, Stop>(())
            })?;
            out.end_node()?;
        }
        let history = rdb::History {
            len: self.summary.len,
            first_id: self.summary.first_id.number(),
            last_id: self.summary.last_id.number(),
            max_deleted_id: self.summary.max_deleted_id.number(),
            entries_added: self.summary.entries_added,
        };
        out.history(history, self.group_count(view)?);
        self.each_group(view, |view, name, group| self.write_group(view, name, &group, &mut out))?;
        if out.has_producers() {
            self.write_producers(view, clock(), &mut out)?;
        }
        Ok(())
    }

    fn write_group(
        &self,
        view: &mut View<'_>,
        name: &[u8],
        group: &Group,
        out: &mut StreamWriter<'_, impl Write>,
    ) -> Transfer {
        let progress = group.progress;
        let count = self.pending_count(view, group, None)?;
        let last_id = progress.last_id.number();
        let entries_read = progress.entries_read;
        out.group(rdb::Group { name, last_id, entries_read }, count)?;
        let mut walk = group.pending(None, StreamId::ZERO..=StreamId::MAX, count);
        let mut released = Sorter::new(view);
        while let Some(pending) = walk.next(view, self)? {
            let id = pending.id.number();
            let delivered_at = pending.delivery_time();
            out.pending(rdb::Pending { id, delivered_at, deliveries: pending.deliveries })?;
            if pending.owner == ConsumerNumber::NOBODY {
                released.push(
                    view,
                    &[&pending.delivered_at.to_be_bytes(), &pending.id.bytes()],
                    &[],
                )?;
            }
        }
        out.consumers(self.consumer_count(view, group)?);
        self.each_consumer(view, group, |view, name, consumer| -> Transfer {
            let seen_at = consumer.seen_at;
            let active_at = consumer.active_at;
            let owner = consumer.number();
            let owned = self.pending_count(view, group, Some(owner))?;
            out.consumer(rdb::Consumer { name, seen_at, active_at }, owned)?;
            self.each_owned(view, group, owner, |id| Ok(out.listed(id.number())?))
        })?;
        out.released(released.len());
        let mut released = released.finish(view)?;
        while let Some((order_and_id, _)) = released.next_record()? {
            out.listed(StreamId::read(&order_and_id[8..]).number())?;
        }
        Ok(())
    }
}
