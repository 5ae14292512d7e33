//! A snapshot: all the data as of one checkpoint, read while clients go on writing.
//!
//! Its transactions take neither the execution lock nor key locks, and their clock stands at zero. So they show
//! every stored key and field, expired or not, as a replica needs them and as Redis saves them.

use std::sync::Arc;
use std::time::Duration;

use thermocline_proto::slot::SlotSet;

use super::Txn;
use super::shipment::Packer;
use super::workspace::{Base, Workspace};
use crate::base::error::{Failure, Result, Stop};
use crate::base::options::Options;
use crate::base::row::Slice;
use crate::cold::ColdSnapshot;
use crate::engine::catalog::Catalog;
use crate::engine::entry::Entry;
use crate::engine::libraries;
use crate::engine::lock::Locked;
use crate::engine::session::{Intent, Session};
use crate::engine::slot_table::KeyCounts;
use crate::engine::store::Store;
use crate::engine::txn::view::View;

const REMOVAL_POLL: Duration = Duration::from_millis(5);

/// What [`Snapshot::ship`] gives.
pub enum Cargo<'a> {
    /// Packed keys, for [`Staging::add_shipment`](super::staging::Staging::add_shipment).
    Shipment { bytes: &'a [u8], keys: u64 },
    /// A key that has rows of its own.
    Key(Entry),
}

pub struct Snapshot {
    store: Arc<Store>,
    rows: Arc<ColdSnapshot>,
    catalog: Catalog,
    options: Arc<Options>,
}

impl Snapshot {
    /// Takes a snapshot, blocking. `at_point` runs once, under the lock, between the last transaction
    /// that the snapshot shows and the first that it does not.
    pub fn take<T>(
        store: &Arc<Store>,
        at_point: impl FnOnce(&mut Locked<'_>) -> T,
    ) -> Result<(Self, T), Failure> {
        let mut at_point = Some(at_point);
        let mut gate = None;
        loop {
            let checkpoints = store.hold_checkpoints();
            let mut seen = None;
            let is_taken = checkpoints.take_if(|locked| {
                // A snapshot must not fall between the steps of a bulk removal, when the key holds
                // a partial result that no client may see.
                if let Some(at_point) = at_point.take_if(|_| !locked.state.key_locks().hides_any())
                {
                    let value = at_point(locked);
                    let state = &locked.state;
                    seen = Some((value, state.catalog().clone(), state.options().clone()));
                }
                seen.is_some()
            });
            if !is_taken {
                return Err(Failure::read_only(store.damage().unwrap_or_default()));
            }
            if let Some((value, catalog, options)) = seen {
                let rows = Arc::new(ColdSnapshot::take(store.cold.clone()));
                return Ok((Self { store: store.clone(), catalog, rows, options }, value));
            }
            // The removal may need checkpoints to go on.
            drop(checkpoints);
            gate.get_or_insert_with(|| store.removal_gate.lock());
            while store.state().key_locks().hides_any() {
                std::thread::sleep(REMOVAL_POLL);
            }
        }
    }

    /// Makes the snapshot show `slots`, rather than those that were served. Without a slot table it
    /// shows them all.
    pub fn show_slots(&mut self, slots: SlotSet) {
        if let Some(table) = &mut self.catalog.slots {
            *table = table.with_access(slots, SlotSet::default());
        }
    }

    /// The databases that hold keys, in order.
    pub fn databases(&self) -> impl Iterator<Item = (u32, KeyCounts)> {
        let used = self.catalog.all_served().into_iter().filter(|database| database.keys > 0);
        used.map(|it| (it.number, KeyCounts { keys: it.keys, expiring_keys: it.expiring_keys }))
    }

    /// The name and the source of every function library.
    pub fn libraries(&self) -> Result<Vec<(Vec<u8>, Slice)>> {
        self.read(libraries::scan)
    }

    /// Visits every key of a database.
    pub fn each_key<E: From<Stop>>(
        &self,
        db: u32,
        mut visit: impl FnMut(&mut View<'_>, Entry) -> Result<(), E>,
    ) -> Result<(), E> {
        self.read(|txn| {
            let stretches = txn.stretches(db);
            txn.scan_stretches(&stretches, |txn, row, value| {
                visit(txn, Entry::stored(db, row, value))
            })
        })
    }

    /// Like [`Snapshot::each_key`] for database 0, but packed keys come in shipments.
    pub fn ship<E: From<Stop>>(
        &self,
        mut visit: impl FnMut(&mut View<'_>, Cargo<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut packer = Packer::new(&self.store.cold, &self.rows);
        self.read(|txn| {
            for rows in txn.stretches(0).iter().map(|stretch| stretch.rows()) {
                let mut next = Some(rows.start);
                while let Some(from) = next {
                    next = packer.pack(&from, &rows.end).map_err(Stop::from)?;
                    visit(txn, Cargo::Shipment { bytes: &packer.bytes, keys: packer.keys })?;
                    for (row, value) in packer.left_out.drain(..) {
                        visit(txn, Cargo::Key(Entry::stored(0, row, value)))?;
                    }
                }
            }
            Ok(())
        })
    }

    /// Runs a transaction that only reads.
    pub fn read<T>(&self, body: impl FnOnce(&mut View<'_>) -> T) -> T {
        let base = Base::Snapshot(self.rows.clone());
        let mut workspace =
            Workspace::on(base, self.options.clone(), self.options.budget(), Intent::Read);
        let databases = self.catalog.databases.iter();
        workspace.keyspaces = databases.map(|it| (it.number, it.keyspace)).collect();
        workspace.slots = self.catalog.slots.as_ref().map(|slots| slots.map.clone());
        body(&mut Txn::detached(&self.store, &mut workspace, &mut Session::default(), 0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::keyspace;
    use crate::engine::txn::locked::LockedTxn;
    use crate::testing::TestStore;
    use crate::types::{SortedSet, StringValue};

    #[test]
    fn later_writes_flushes_and_sweeps_do_not_show() {
        let store = TestStore::with(|options| options.string_inline_size = 4);
        let set = |name: &[u8], value: &[u8], deadline| {
            store.write(|txn| {
                txn.open(name).and_then(|it| StringValue::set(txn, it, value, deadline))
            });
        };
        set(b"chunked", b"the old value", None);
        set(b"expired", b"gone", Some(1));
        let (snapshot, ()) = Snapshot::take(&store, |_| ()).unwrap();
        set(b"chunked", b"the new value", None);
        set(b"later", b"x", None);
        store.write_locked(|txn| keyspace::flush(txn, 0));
        store.checkpoint_now();
        store.wait_for_sweeper();

        let mut found = Vec::new();
        let visit = |txn: &mut View<'_>, entry: Entry| {
            let name = entry.name().escape_ascii().to_string();
            found.push(format!("{name}: {}", StringValue::of(entry)?.bytes(txn)?.escape_ascii()));
            Ok::<_, Stop>(())
        };
        snapshot.each_key(0, visit).unwrap();
        found.sort();
        assert_eq!(found, ["chunked: the old value", "expired: gone"]);
    }

    #[test]
    fn the_space_that_it_has_kept_returns_once_it_is_dropped() {
        let (store, mut noise) = (TestStore::with(|_| {}), vec![0; 6 << 20]);
        fastrand::Rng::with_seed(1).fill(&mut noise);
        store.write(|txn| {
            txn.open(b"k").and_then(|it| StringValue::set(txn, it, &noise, None)).map(drop)
        });
        let (snapshot, ()) = Snapshot::take(&store, |_| ()).unwrap();
        store.write_locked(|txn| keyspace::flush(txn, 0));
        store.sweep_now().unwrap();
        assert!(store.cold.disk_bytes() > 5 << 20);
        drop(snapshot);
        let start = std::time::Instant::now();
        while store.cold.disk_bytes() > 1 << 20 {
            assert!(start.elapsed().as_secs() < 60, "the space never came back");
            std::thread::sleep(REMOVAL_POLL);
        }
    }

    #[test]
    fn it_stands_at_the_point_that_the_caller_saw() {
        let store = TestStore::with(|_| {});
        let count = |txn: &mut LockedTxn<'_>| Ok::<_, Stop>(keyspace::key_counts(txn, 0).keys);
        std::thread::scope(|threads| {
            let writer = threads.spawn(|| {
                for name in (0..3000u32).map(u32::to_be_bytes) {
                    store.write(|txn| {
                        txn.open(&name).and_then(|it| StringValue::set(txn, it, b"", None))
                    });
                }
            });
            while !writer.is_finished() {
                let look =
                    |it: &mut Locked<'_>| it.run(&mut Session::default(), Intent::Read, count);
                let ((snapshot, seen), mut keys) = (Snapshot::take(&store, look).unwrap(), 0);
                let visit = |_: &mut View<'_>, _| {
                    keys += 1;
                    Ok::<_, Stop>(())
                };
                snapshot.each_key(0, visit).unwrap();
                assert_eq!(keys, seen.unwrap());
            }
        });
    }

    #[test]
    fn a_bulk_removal_shows_whole_or_not_at_all() {
        const LEN: u64 = 3000;
        let store = TestStore::with(|options| {
            (options.dirty_size, options.inline_work) = (Some(16 << 10), 100)
        });
        let open = |txn: &mut Txn<'_>| SortedSet::of(txn.open(b"board")?);
        for rank in 0..LEN {
            store.write(|txn| open(txn)?.set(txn, &rank.to_be_bytes(), None, rank as f64));
        }
        std::thread::scope(|threads| {
            let removal = threads.spawn(|| store.write(|txn| open(txn)?.remove_range(txn, 1..LEN)));
            while !store.state().key_locks().hides_any() && !removal.is_finished() {
                std::thread::yield_now();
            }
            let (snapshot, ()) = Snapshot::take(&store, |_| ()).unwrap();
            assert_eq!(snapshot.read(|view| SortedSet::open(view, b"board")).unwrap().len(), 1);
        });
    }
}
