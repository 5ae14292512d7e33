//! Operations on the slots of a cluster's node. They concern database 0, and need its slot table.

use thermocline_proto::schema::Database;
use thermocline_proto::slot::{SLOT_COUNT, SlotSet};

use crate::base::error::{Failure, Result, Stop};
use crate::base::header::Header;
use crate::base::progress::Progress;
use crate::base::row::{Id, Stretch, Value};
use crate::engine::driver::run_to_end;
use crate::engine::entry::Entry;
use crate::engine::lock::Locked;
use crate::engine::session::Session;
use crate::engine::slot_table::{KeyCounts, SlotTable};
use crate::engine::state::State;
use crate::engine::store::Store;
use crate::engine::txn::Txn;
use crate::engine::txn::locked::LockedTxn;
use crate::engine::txn::view::View;
use crate::hot::OnDisk;

impl Store {
    /// Gives database 0 a slot table at start-up, unless it has one. That takes a pass over its keys.
    pub fn enable_slots(&self) -> Result<(), Failure> {
        let state = self.state();
        if let Some(database) = state.catalog().databases[1..].iter().find(|it| it.keys > 0) {
            let number = database.number;
            let reason = format!("database {number} holds keys, but a cluster has only database 0");
            return Err(Failure::new(reason));
        }
        if state.catalog().slots.is_some() {
            return Ok(());
        }
        let keys = state.catalog().databases[0].keys;
        drop(state);
        let progress = Progress::start("counting the keys of each slot", "keys", Some(keys));
        self.at_start_up(|txn| {
            let (keyspace, mut counts) = (txn.keyspace(0), KeyCounts::by_slot());
            txn.scan_stretches(&[Stretch::whole(keyspace)], |_, row, value| {
                counts[usize::from(row.slot())] += KeyCounts::of(Header::read(&value).0);
                progress.advance(1);
                Ok::<_, Stop>(())
            })?;
            txn.state().set_slots(Some(SlotTable::of_one(keyspace, counts)));
            Ok(())
        })
    }

    /// Removes the slot table at start-up, unless the keys lie in several keyspaces.
    pub fn disable_slots(&self) -> Result<(), Failure> {
        let keyspaces = self.state().catalog().slots.as_ref().map(|slots| slots.map.keyspaces());
        let [keyspace] = Vec::from_iter(keyspaces.unwrap_or_default())[..] else { return Ok(()) };
        self.at_start_up(|txn| {
            let state = txn.state();
            state.set_slots(None);
            state.set_database(Database { keyspace, ..state.catalog().databases[0] });
            Ok(())
        })
    }

    /// Runs `body` alone, once the bulk removals that a crash interrupted have ended.
    fn at_start_up(&self, body: impl Fn(&mut LockedTxn<'_>) -> Result<()>) -> Result<(), Failure> {
        let alone = |txn: &mut Txn<'_>| {
            let txn = txn.locked().ok_or(Stop::Detach)?;
            txn.lock_all()?;
            txn.run_alone();
            body(txn)
        };
        run_to_end(self, Session::default(), alone, |_| {}).map_err(|stop| match stop {
            Stop::Failed(failure) => failure,
            stop => unreachable!("changing the slot table cannot end with {stop:?}"),
        })
    }
}

impl Locked<'_> {
    /// Says which slots are served, and which are held. Until the first call, all are served.
    pub fn set_slot_access(&mut self, served: SlotSet, held: SlotSet) {
        let Some(slots) = &self.state.catalog().slots else { return };
        if slots.map.served != served || slots.map.held != held {
            self.state.set_slot_access(served, held);
            self.wake_blocked();
        }
    }

    /// The slots that hold keys, served or not.
    pub fn occupied_slots(&self) -> SlotSet {
        let Some(slots) = &self.state.catalog().slots else { return SlotSet::default() };
        (0..SLOT_COUNT).filter(|slot| slots.counts(*slot).keys > 0).collect()
    }

    /// The keys in `slots`, served or not.
    pub fn keys_in_slots(&self, slots: &SlotSet) -> u64 {
        let Some(table) = &self.state.catalog().slots else { return 0 };
        slots.iter().map(|slot| table.counts(slot).keys).sum()
    }
}

/// The slots that are served, on a node of a cluster.
pub fn served(view: &View<'_>) -> Option<SlotSet> {
    Some(view.slot_map(0)?.served.clone())
}

/// What a slot holds by now, or nothing if it is not served. A long command's own writes do not count.
pub fn counts(view: &mut View<'_>, slot: u16) -> KeyCounts {
    view.observe(|state| match &state.catalog().slots {
        Some(slots) if slots.map.served.contains(slot) => slots.counts(slot),
        _ => KeyCounts::default(),
    })
}

/// Visits the first `most` keys of a slot, expired or not, unless it is not served.
pub fn each_stored(
    view: &mut View<'_>,
    slot: u16,
    mut most: u64,
    mut visit: impl FnMut(&mut View<'_>, Entry) -> Result<()>,
) -> Result<()> {
    let Some(map) = view.slot_map(0).filter(|map| map.served.contains(slot)) else { return Ok(()) };
    let stretch = Stretch { keyspace: map.keyspace(slot), slots: slot..slot + 1 };
    let (prefix, rows) = (stretch.prefix(), stretch.rows());
    let mut from = Some(rows.start);
    while let Some(start) = from.filter(|start| most > 0 && *start < rows.end) {
        let page = view.scan(&prefix, &start, most as usize)?;
        let in_slot = page.rows.into_iter().take_while(|(row, _)| *row < rows.end);
        for (row, stored) in in_slot.take(most as usize) {
            let value = view.store.plain(&row, stored)?;
            visit(view, Entry::stored(0, row, value))?;
            most -= 1;
        }
        from = page.resume;
    }
    Ok(())
}

/// Deletes every key of `slots`, in constant time. No change is listed.
pub fn discard(txn: &mut LockedTxn<'_>, slots: &SlotSet) -> Result<()> {
    txn.lock_all()?;
    let keyspace = txn.allocate_id();
    rebind(txn.state(), slots, keyspace, |_| KeyCounts::default())
}

/// Leaves the keys of `slots` to the sweeper, and gives the slots `keyspace`, in which each holds what
/// `counts_of` says. No long writer may be running.
pub(super) fn rebind(
    state: &mut State,
    slots: &SlotSet,
    keyspace: Id,
    counts_of: impl Fn(u16) -> KeyCounts,
) -> Result<()> {
    let Some(old) = &state.catalog().slots else {
        return Err(Failure::new("this server is no node of a cluster").into());
    };
    let mut dead = old.map.stretches(slots);
    dead.retain(|stretch| old.sum(stretch.slots.clone()).keys > 0);
    let new = old.rebound(slots, keyspace, counts_of);
    let KeyCounts { keys, expiring_keys } = new.sum(0..SLOT_COUNT);
    for stretch in dead {
        state.put(&stretch.work_row(), Value::MARK, OnDisk::No);
    }
    state.set_database(Database { keys, expiring_keys, ..state.catalog().databases[0] });
    state.set_slots(Some(new));
    Ok(())
}

#[cfg(test)]
mod tests;
