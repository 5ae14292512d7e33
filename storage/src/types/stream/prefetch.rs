//! Loads the rows that a group's commands need, a level of all their trees at a time. In turn, they
//! would take about a dozen loads.

use super::pending::owned_item;
use super::{Group, Index, Stream, StreamId};
use crate::base::error::Result;
use crate::engine::txn::view::{PREFETCH_MAX, View};

impl Stream {
    /// For acknowledging `ids`, or with a `consumer`, for delivering their entries to that.
    pub fn prefetch_pending(
        &self,
        view: &mut View<'_>,
        group: &Group,
        consumer: Option<&[u8]>,
        ids: impl Iterator<Item = StreamId>,
    ) -> Result<()> {
        enum Search<'n> {
            Consumer(&'n [u8]),
            OwnedRoot,
            Pending(StreamId),
            Entry(StreamId),
        }

        if !view.has_met_cold_tier() {
            return Ok(());
        }
        let mut searches = Vec::from_iter(consumer.map(Search::Consumer));
        searches.push(Search::OwnedRoot);
        for id in ids.take(PREFETCH_MAX) {
            searches.push(Search::Pending(id));
            searches.extend(consumer.map(|_| Search::Entry(id)));
        }
        let owned = Index::Owned.of(group.number);
        view.prefetch_searches(0, searches.into_iter(), |view, search| match search {
            Search::Consumer(name) => self.consumer(view, group, name).map(drop),
            Search::OwnedRoot => owned.tree().len(view, &self.entry).map(drop),
            Search::Entry(id) => self.locate(view, id).map(drop),
            Search::Pending(id) => {
                let Some(pending) = self.pending(view, group, id)? else { return Ok(()) };
                let item = owned_item(pending.owner, id);
                owned.tree().find_unranked(view, &self.entry, item.as_ref()).map(drop)
            }
        })
    }
}
