//! No expirer runs here unless a test calls it, so expired fields stay stored.

use std::collections::BTreeSet;
use std::time::Duration;

use super::*;
use crate::engine::changes::Change;
use crate::engine::keyspace;
use crate::engine::session::{Intent, Session};
use crate::jobs::expirer::expire_due;
use crate::testing::TestStore;
use crate::types::List;

const KEY: &[u8] = b"h";

fn name(number: u32) -> Vec<u8> {
    number.to_string().into()
}

/// A hash of `len` fields, of which every third lives on, half of those with a deadline.
fn mostly_expired(len: u32) -> (TestStore, BTreeSet<Vec<u8>>) {
    let store = TestStore::with(|options| options.node_size = 64);
    store.write(|txn| {
        let (mut hash, now) = (Hash::open(txn, KEY)?, txn.now());
        for number in 0..len {
            let lifetime = [None, Some(0), Some(0), Some(1 << 30), Some(0), Some(0)];
            hash.set(txn, &name(number), b"v")?;
            let deadline = lifetime[number as usize % 6].map(|lifetime| now + lifetime);
            hash.set_deadline(txn, &name(number), deadline)?;
        }
        Ok(())
    });
    std::thread::sleep(Duration::from_millis(3));
    (store, (0..len).step_by(3).map(name).collect())
}

fn assert_holds(txn: &mut Txn<'_>, live: &BTreeSet<Vec<u8>>) -> Result<()> {
    let (hash, mut walked, mut picked) = (Hash::open(txn, KEY)?, Vec::new(), Vec::new());
    assert_eq!(hash.len(), live.len() as u64);
    hash.each_field(txn, hash.all(), |field| walked.push(field.to_vec()))?;
    assert_eq!(&BTreeSet::from_iter(walked.clone()), live);
    let picker = hash.picker(txn)?;
    for rank in 0..hash.len() {
        let span = picker.span(txn, rank..rank + 1)?;
        hash.each(txn, span, |field, _| picked.push(field.to_vec()))?;
    }
    assert_eq!(picked, walked);
    for field in (0..30).map(name) {
        assert_eq!(hash.get(txn, &field)?.is_some(), live.contains(&field));
    }
    Ok(())
}

#[test]
fn expired_fields_are_hidden_whether_or_not_the_reader_may_write() {
    for len in [100, 900] {
        let (store, live) = mostly_expired(len);
        let read = |txn: &mut Txn<'_>| assert_holds(txn, &live);
        let ((), locked) = store.run_detached(&mut Session::default(), Intent::Read, read).unwrap();
        assert!(locked.changes().is_empty());
        drop(locked);
        store.write(read);
    }
}

#[test]
fn writes_take_expired_fields_for_absent() {
    let (store, mut live) = mostly_expired(900);
    store.write(|txn| {
        let mut hash = Hash::open(txn, KEY)?;
        assert!(hash.set(txn, &name(1), b"w")? && hash.update(txn, &name(2), b"w")?);
        assert_eq!(hash.deadline(txn, &name(2))?, Some(None));
        assert!(!hash.remove(txn, &name(4))?);
        Ok(())
    });
    live.extend([name(1), name(2)]);
    store.write(|txn| assert_holds(txn, &live));
    store.write(|txn| {
        let mut hash = Hash::open(txn, KEY)?;
        live.iter().try_for_each(|field| hash.remove(txn, field).map(drop))
    });
    assert_eq!(store.write(|txn| Ok(keyspace::key_counts(txn, 0).keys)), 0);
}

#[test]
fn the_expirer_removes_fields_in_steps_and_says_so() {
    let (store, live) = mostly_expired(3000);
    let mut steps = 0;
    let count_step = |locked: &mut crate::Locked<'_>| {
        let expected = Change::FieldsExpired { db: 0, key: KEY, were_last: false };
        assert!(locked.changes().iter().all(|change| change == expected));
        steps += usize::from(!locked.changes().is_empty());
    };
    expire_due(&store, count_step).unwrap();
    assert_eq!(steps, 4);
    store.write_locked(|txn| {
        let hash = Hash::open(txn, KEY)?;
        assert!(txn.change_count() == 0);
        assert_eq!(hash.stored_len(), live.len() as u64);
        assert!(hash.entry.element_deadline() > Some(txn.now()));
        assert_holds(txn, &live)
    });
}

#[test]
fn a_deadline_that_was_lifted_changes_nothing_when_it_passes() {
    let store = TestStore::with(|_| {});
    store.write(|txn| {
        let mut hash = Hash::open(txn, KEY)?;
        hash.set(txn, b"f", b"v")?;
        hash.set_deadline(txn, b"f", Some(txn.now()))?;
        hash.set(txn, b"f", b"w")
    });
    std::thread::sleep(Duration::from_millis(3));
    expire_due(&store, |locked| assert!(locked.changes().is_empty())).unwrap();
    assert_eq!(store.write(|txn| Hash::open(txn, KEY)?.get(txn, b"f")).as_deref(), Some(&b"w"[..]));
}

/// Removing expired fields comes in the middle of a command, where a step would commit half of it.
#[test]
fn a_long_command_that_meets_expired_fields_stays_whole() {
    let store = TestStore::with(|options| {
        (options.node_size, options.packed_hash.entries) = (16, 0);
        options.dirty_size = Some(64 << 10);
    });
    store.write(|txn| {
        let mut hash = Hash::open(txn, KEY)?;
        for number in 0..10 {
            hash.set(txn, &name(number), b"v")?;
            hash.set_deadline(txn, &name(number), (number > 0).then(|| txn.now()))?;
        }
        Ok(())
    });
    std::thread::sleep(Duration::from_millis(3));
    let fails_at_the_end = |txn: &mut Txn<'_>| {
        for number in 0..1000 {
            List::open(txn, &name(number))?.push(txn, crate::End::Back, b"v")?;
        }
        List::open(txn, KEY).map(drop)
    };
    assert!(store.run_detached(&mut Session::default(), Intent::Write, fails_at_the_end).is_err());
    assert_eq!(store.write(|txn| Ok(keyspace::key_counts(txn, 0).keys)), 1);
}

#[test]
fn a_small_hash_of_long_values_is_packed_until_it_is_often_rewritten() {
    let store = TestStore::with(|_| {});
    let set = |numbers: std::ops::Range<u32>, value: &[u8]| {
        store.write(|txn| {
            let mut hash = Hash::open(txn, KEY)?;
            numbers.clone().try_for_each(|it| hash.set(txn, &name(it), value).map(drop))?;
            Ok((hash.has_outgrown_listpack(), hash.entry.is_sub_keyed()))
        })
    };
    assert_eq!(set(0..5, b"short"), (false, false));
    assert!((0..20).all(|_| set(0..1, &[1; 100]) == (true, false)));
    assert_eq!(set(0..1, b"short again"), (true, false));
    assert_eq!(set(0..40, &[2; 100]), (true, false));
    let packed_rewrites = (0..20).take_while(|it| !set(*it..it + 1, &[3; 100]).1).count();
    assert_eq!(packed_rewrites, 8);
    store.write(|txn| {
        let hash = Hash::open(txn, KEY)?;
        let firsts = (0..40).map(|it| Ok(hash.get(txn, &name(it))?.unwrap()[0]));
        assert_eq!(firsts.collect::<Result<Vec<_>>>()?, [&[3; 9][..], &[2; 31]].concat());
        txn.open(KEY)?.delete(txn)
    });
    assert_eq!(set(0..100, &[4; 100]), (true, true));
}
