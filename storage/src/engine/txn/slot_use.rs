//! What a long writer has done in the slots of a cluster's node.

use std::collections::BTreeMap;

use thermocline_proto::slot::SlotSet;

use crate::base::row::{Id, RowKey};
use crate::engine::state::State;

/// What has been added to the counts of keys and of expiring keys, by keyspace and slot.
type Counts = BTreeMap<(Id, u16), (i64, i64)>;

#[derive(Default)]
pub(super) struct SlotUse {
    /// The slots of the keys that it has opened. They must still be open when it commits.
    opened: Option<SlotSet>,
    /// It has emptied every slot, so none may be held when it commits.
    pub has_flushed: bool,
    /// The counts of the innermost nested command, or of the transaction itself.
    counts: Counts,
    /// The counts of the commands around that one, from the outermost.
    outer_counts: Vec<Counts>,
}

fn add(counts: &mut Counts, place: (Id, u16), (keys, expiring_keys): (i64, i64)) {
    let count = counts.entry(place).or_default();
    count.0 += keys;
    count.1 += expiring_keys;
}

impl SlotUse {
    pub fn note_opened(&mut self, slot: u16) {
        self.opened.get_or_insert_default().insert(slot);
    }

    /// Whether a slot that it has used is held by now, or no longer served.
    pub fn is_outdated(&self, state: &State) -> bool {
        if self.has_flushed && state.catalog().holds_slots() {
            return true;
        }
        let Some((opened, slots)) = self.opened.as_ref().zip(state.catalog().slots.as_ref()) else {
            return false;
        };
        !opened.is_subset(&slots.map.served.difference(&slots.map.held))
    }

    pub fn count(&mut self, key: &RowKey, keys: i64, expiring_keys: i64) {
        add(&mut self.counts, (key.owner(), key.slot()), (keys, expiring_keys));
    }

    pub fn begin_nested(&mut self) {
        self.outer_counts.push(std::mem::take(&mut self.counts));
    }

    pub fn keep_nested(&mut self) {
        let outer = self.outer_counts.pop().unwrap_or_default();
        for (place, count) in std::mem::replace(&mut self.counts, outer) {
            add(&mut self.counts, place, count);
        }
    }

    pub fn roll_back(&mut self) {
        self.counts = self.outer_counts.pop().unwrap_or_default();
    }

    /// Applies the counts, except in the keyspaces that the transaction has flushed since.
    pub fn commit(&mut self, state: &mut State) {
        for ((keyspace, slot), (keys, expiring_keys)) in std::mem::take(&mut self.counts) {
            if state.catalog().slots.as_ref().is_some_and(|it| it.map.keyspace(slot) == keyspace) {
                state.count_in_slot(0, slot, keys, expiring_keys);
            }
        }
    }
}
