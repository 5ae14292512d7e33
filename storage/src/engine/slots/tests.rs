use std::collections::BTreeSet;
use std::task::{Context, Waker};

use thermocline_proto::slot::key_slot;

use super::*;
use crate::base::row::Table;
use crate::engine::keyspace;
use crate::engine::random_key::random_key;
use crate::engine::session::Intent;
use crate::engine::txn::snapshot::Snapshot;
use crate::engine::txn::staging::{Staged, Staging};
use crate::jobs::expirer::expire_due;
use crate::testing::TestStore;
use crate::types::{StringValue, footprint};

const FAR: u64 = 1 << 45;
const KEYS: u32 = 300;

fn name(number: u32) -> Vec<u8> {
    format!("key:{number}").into_bytes()
}

fn slots(text: &str) -> SlotSet {
    text.parse().unwrap()
}

fn names_in(slots: &SlotSet) -> BTreeSet<Vec<u8>> {
    (0..KEYS).map(name).filter(|name| slots.contains(key_slot(name))).collect()
}

fn set(txn: &mut Txn<'_>, name: &[u8], deadline: Option<u64>) -> Result<()> {
    let entry = txn.open(name)?;
    StringValue::set(txn, entry, b"the first value", deadline).map(drop)
}

fn get(store: &TestStore, name: &[u8]) -> Vec<u8> {
    store.write(|txn| Ok(StringValue::open(txn, name)?.bytes(txn)?.to_vec()))
}

/// Every value has rows of its own and a deadline, and was there before the slot table.
fn filled_store() -> TestStore {
    let store = TestStore::with(|options| options.string_inline_size = 4);
    for number in 0..KEYS {
        store.write(|txn| set(txn, &name(number), Some(FAR)));
    }
    store.enable_slots().unwrap();
    store
}

fn stage(store: &TestStore, slots: &SlotSet, deadline: u64) -> Staged {
    let mut staging = Staging::of_slots(store, slots.clone());
    for name in names_in(slots) {
        let fill = |txn: &mut Txn<'_>, entry| {
            StringValue::set(txn, entry, b"the second value", Some(deadline)).map(drop)
        };
        staging.add(0, &name, fill).unwrap();
    }
    staging.finish().unwrap()
}

/// Asserts that every way of listing or counting keys shows those of `slots`.
fn assert_shows(store: &TestStore, slots: &SlotSet) {
    let expected = names_in(slots);
    let counts = store.write(|txn| Ok(keyspace::key_counts(txn, 0)));
    assert_eq!((counts.keys, counts.expiring_keys), (expected.len() as u64, expected.len() as u64));
    let by_slot: u64 =
        store.write(|txn| Ok((0..SLOT_COUNT).map(|it| super::counts(txn, it).keys).sum()));
    assert_eq!(counts.keys, by_slot);

    let (mut scanned, mut cursor) = (Vec::new(), 0);
    loop {
        cursor = store.write(|txn| {
            keyspace::scan_keys(txn, cursor, 7, |_| true, |name, _| scanned.push(name.to_vec()))
        });
        if cursor == 0 {
            break;
        }
    }
    let mut listed = Vec::new();
    store.write(|txn| keyspace::each_key(txn, |_| true, |name| listed.push(name.to_vec())));
    let mut saved = Vec::new();
    let (snapshot, ()) = Snapshot::take(store, |_| ()).unwrap();
    let save = |_: &mut View<'_>, entry: Entry| {
        saved.push(entry.name().to_vec());
        Ok::<_, Stop>(())
    };
    snapshot.each_key(0, save).unwrap();
    let mut weighed = Vec::new();
    loop {
        cursor = store.write(|txn| {
            footprint::of_keys(txn, cursor, 200, |key| weighed.push(key.name.to_vec()))
        });
        if cursor == 0 {
            break;
        }
    }
    for mut names in [scanned, listed, saved, weighed] {
        names.sort();
        assert!(names.iter().eq(&expected));
    }
    for _ in 0..20 {
        let picked = store.write(|txn| random_key(txn));
        assert!(picked.map_or(expected.is_empty(), |name| expected.contains(&name)));
    }
}

fn assert_rows(store: &TestStore, keys: usize) {
    store.checkpoint_now();
    store.wait_for_sweeper();
    for table in [Table::Keys, Table::Elements, Table::Expiry] {
        assert_eq!(store.cold.rows(&table.prefix(), &table.prefix(), 9999).unwrap().len(), keys);
    }
}

#[test]
fn slots_leave_and_come_back_with_exact_counts_and_no_rows_left_over() {
    let (store, moved) = (filled_store(), slots("0-99,3000-9000,16000-16383"));
    let kept = SlotSet::all().difference(&moved);
    let returning = names_in(&moved).pop_first().unwrap();
    assert_shows(&store, &SlotSet::all());
    store.lock().set_slot_access(kept.clone(), SlotSet::default());
    assert_shows(&store, &kept);
    assert_eq!(store.lock().occupied_slots().difference(&kept).len(), {
        BTreeSet::from_iter(names_in(&moved).iter().map(|name| key_slot(name))).len()
    });

    store.write_locked(|txn| discard(txn, &moved));
    let store = store.reopen();
    assert_shows(&store, &kept);
    assert_eq!(get(&store, &returning), b"");
    assert_rows(&store, names_in(&kept).len());

    // The second load replaces the first.
    for _ in 0..2 {
        let mut staged = stage(&store, &moved, FAR);
        store.write_locked(|txn| staged.attach(txn));
    }
    assert_eq!(get(&store, &returning), b"the second value");
    assert_shows(&store, &SlotSet::all());
    assert_rows(&store, KEYS as usize);

    store.write_locked(|txn| keyspace::flush(txn, 0));
    assert_shows(&store, &SlotSet::default());
    assert_rows(&store, 0);
}

#[test]
fn the_table_is_rebuilt_from_the_journal_and_passes_the_check() {
    let (store, moved) = (filled_store(), slots("4000-12000"));
    store.alarms.sweeper.close();
    let mut staged = stage(&store, &moved, FAR);
    let _no_checkpoints = store.hold_checkpoints();
    store.write_locked(|txn| staged.attach(txn));
    store.write_locked(|txn| discard(txn, &slots("0-5000")));
    store.write(|txn| set(txn, b"foo", None));
    store.sync();

    let copy = tempfile::tempdir().unwrap();
    let mut cp = std::process::Command::new("cp");
    assert!(cp.arg("-a").arg(store.path().join(".")).arg(copy.path()).status().unwrap().success());
    let findings = crate::check(copy.path(), &mut |problem| panic!("{problem}")).unwrap();
    assert_eq!(findings.keys as usize, names_in(&slots("5001-16383")).len() + 1);
}

#[test]
fn keys_do_not_expire_until_their_slots_are_served() {
    let (store, arriving) = (filled_store(), slots("0-8000"));
    let own = SlotSet::all().difference(&arriving);
    store.lock().set_slot_access(own.clone(), SlotSet::default());
    let mut staged = stage(&store, &arriving, 1);
    store.write_locked(|txn| staged.attach(txn));
    for (served, held) in [(own.clone(), SlotSet::default()), (SlotSet::all(), arriving.clone())] {
        store.lock().set_slot_access(served, held);
        expire_due(&store, |_| {}).unwrap();
        assert_eq!(store.key_count(), u64::from(KEYS));
    }
    store.lock().set_slot_access(SlotSet::all(), SlotSet::default());
    expire_due(&store, |_| {}).unwrap();
    assert_shows(&store, &own);
}

#[test]
fn no_write_commits_in_a_slot_that_is_held_or_gone() {
    let store = filled_store();
    let slot = SlotSet::from_iter([key_slot(b"foo")]);
    let others = SlotSet::all().difference(&slot);
    let mut client = Session::default();
    let context = Context::from_waker(Waker::noop());

    // The hold begins while a long command is running.
    let overtaken = store.run_detached(&mut client, Intent::Write, |txn| {
        set(txn, b"foo", None)?;
        store.lock().set_slot_access(SlotSet::all(), slot.clone());
        Ok(())
    });
    assert!(matches!(overtaken.map(drop), Err(Stop::Wait)));
    let mut inline = || store.lock().run(&mut client, Intent::Write, |txn| set(txn, b"foo", None));
    assert!(matches!(inline(), Err(Stop::Wait)));
    assert!(store.poll_unblocked(&client, &context).is_pending());
    store.write(|txn| set(txn, b"bar", None));

    store.lock().set_slot_access(others, SlotSet::default());
    assert!(store.poll_unblocked(&client, &context).is_ready());
    let mut detached =
        || store.run_detached(&mut client, Intent::Write, |txn| set(txn, b"foo", None)).map(drop);
    assert!(matches!(detached(), Err(Stop::Wait)), "it is admitted anew");
    assert!(matches!(detached(), Err(Stop::ForeignSlot)));
    assert_eq!(store.lock().keys_in_slots(&slot), names_in(&slot).len() as u64);
}

#[test]
fn a_long_transaction_counts_what_it_keeps() {
    let store = filled_store();
    let body = |txn: &mut Txn<'_>| {
        txn.nested(|txn| set(txn, b"{a}flushed", None))?;
        txn.nested(|txn| keyspace::flush(txn, 0))?;
        txn.nested(|txn| set(txn, b"{a}kept", Some(FAR)))?;
        let failing = |txn: &mut Txn<'_>| {
            set(txn, b"{a}undone", None)?;
            keyspace::flush(txn, 0)?;
            Err::<(), _>(Stop::WrongType)
        };
        assert!(txn.nested(failing).is_err());
        txn.nested(|txn| set(txn, b"{a}last", None))
    };
    drop(store.run_detached(&mut Session::default(), Intent::Write, body).unwrap());
    let counts = store.write(|txn| Ok(counts(txn, key_slot(b"a"))));
    assert_eq!((counts.keys, counts.expiring_keys, store.key_count()), (2, 1, 2));
    assert_eq!(get(&store, b"{a}kept"), b"the first value");
}

#[test]
fn the_space_of_discarded_slots_comes_back() {
    let (store, mut noise) = (TestStore::with(|_| {}), [0; 1000]);
    store.enable_slots().unwrap();
    let (mut staging, mut rng) = (Staging::new(&store), fastrand::Rng::with_seed(1));
    for number in 0..12_000 {
        rng.fill(&mut noise);
        let fill = |txn: &mut Txn<'_>, entry| StringValue::set(txn, entry, &noise, None).map(drop);
        staging.add(0, &name(number), fill).unwrap();
    }
    drop(staging.finish().unwrap().commit(&store, |_| Ok::<_, Stop>(())).unwrap());
    let before = store.cold.live_bytes();
    store.write_locked(|txn| discard(txn, &slots("1000-13287")));
    store.sweep_now().unwrap();
    assert!(store.cold.live_bytes() < before / 3);
    let is_kept = |number: &u32| !(1000..=13287).contains(&key_slot(&name(*number)));
    let mut listed = 0;
    store.write(|txn| keyspace::each_key(txn, |_| true, |_| listed += 1));
    assert_eq!([listed, store.key_count() as usize], [(0..12_000).filter(is_kept).count(); 2]);
}

#[test]
fn the_working_set_returns_from_the_keyspaces_of_all_slots() {
    let store = filled_store();
    let mut staged = stage(&store, &slots("3000-9000"), FAR);
    store.write_locked(|txn| staged.attach(txn));
    drop(staged);
    let read_all = |store: &TestStore| (0..KEYS).for_each(|it| drop(get(store, &name(it))));
    read_all(&store);
    store.checkpoint_now();
    store.save_list(|| false).unwrap();

    let store = store.reopen();
    store.start_preloading().unwrap();
    while store.warm_start.is_preloading.load(std::sync::atomic::Ordering::Relaxed) {
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
    let misses = store.look().counters().hot_misses;
    read_all(&store);
    assert_eq!(store.look().counters().hot_misses, misses);
}
