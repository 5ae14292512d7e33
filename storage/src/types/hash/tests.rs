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

fn mostly_expired(form: Form) -> (TestStore, BTreeSet<Vec<u8>>) {
    match form {
        Form::Packed => mostly_expired_of(100, b"v", form),
        Form::Divided => mostly_expired_of(100, &[1; 70], form),
        Form::WithSubKeys => mostly_expired_of(900, b"v", form),
    }
}

/// A hash of `len` fields, of which every third lives on, half of those with a deadline.
fn mostly_expired_of(len: u32, value: &[u8], form: Form) -> (TestStore, BTreeSet<Vec<u8>>) {
    let store = TestStore::with(|options| options.node_size = 64);
    store.write(|txn| {
        let (mut hash, now) = (Hash::open(txn, KEY)?, txn.now());
        for number in 0..len {
            let lifetime = [None, Some(0), Some(0), Some(1 << 30), Some(0), Some(0)];
            hash.set(txn, &name(number), value)?;
            let deadline = lifetime[number as usize % 6].map(|lifetime| now + lifetime);
            hash.set_deadline(txn, &name(number), deadline)?;
        }
        assert_eq!(Form::of(&hash.entry), form);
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
    for form in [Form::Packed, Form::Divided, Form::WithSubKeys] {
        let (store, live) = mostly_expired(form);
        let read = |txn: &mut Txn<'_>| assert_holds(txn, &live);
        let ((), locked) = store.run_detached(&mut Session::default(), Intent::Read, read).unwrap();
        assert!(locked.changes().is_empty());
        drop(locked);
        store.write(read);
    }
}

#[test]
fn writes_take_expired_fields_for_absent() {
    // The long value gives a divided hash sub-keys, while it still stores expired fields.
    for (form, value) in [(Form::Divided, 1), (Form::Divided, 1000), (Form::WithSubKeys, 1)] {
        let (store, mut live) = mostly_expired(form);
        let value = vec![b'w'; value];
        store.write(|txn| {
            let mut hash = Hash::open(txn, KEY)?;
            assert!(hash.set(txn, &name(1), &value)? && hash.update(txn, &name(2), &value)?);
            assert_eq!(hash.deadline(txn, &name(2))?, Some(None));
            assert!(!hash.remove(txn, &name(4))?);
            assert_eq!(hash.len(), live.len() as u64 + 2);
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
}

#[test]
fn the_expirer_removes_fields_in_steps_and_says_so() {
    let (store, live) = mostly_expired_of(3000, b"v", Form::WithSubKeys);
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
fn a_hash_of_long_values_is_packed_then_divided_and_then_sub_keyed() {
    let store = TestStore::with(|options| options.packed_hash.entries = 512);
    let set = |numbers: std::ops::Range<u32>, value: &[u8]| {
        store.write(|txn| {
            let mut hash = Hash::open(txn, KEY)?;
            numbers.clone().try_for_each(|it| hash.set(txn, &name(it), value).map(drop))?;
            Ok((hash.has_outgrown_listpack(), Form::of(&hash.entry)))
        })
    };
    let first_bytes_before_deleting = || {
        store.write(|txn| {
            let hash = Hash::open(txn, KEY)?;
            let firsts = (0..hash.len() as u32).map(|it| Ok(hash.get(txn, &name(it))?.unwrap()[0]));
            let firsts = firsts.collect::<Result<Vec<_>>>()?;
            txn.open(KEY)?.delete(txn).map(|_| firsts)
        })
    };
    assert_eq!(set(0..5, b"short"), (false, Form::Packed));
    assert_eq!(set(0..1, &[1; 100]), (true, Form::Packed));
    assert_eq!(set(0..1, b"short again"), (true, Form::Packed));
    assert_eq!(set(2..512, &[2; 100]), (true, Form::Divided));
    assert_eq!(set(512..513, &[3; 1]), (true, Form::WithSubKeys));
    assert_eq!(first_bytes_before_deleting(), [&b"ss"[..], &[2; 510], &[3]].concat());

    assert_eq!(set(0..20, &[4; 2000]), (true, Form::Divided));
    store.empty_hot_tier();
    assert_eq!(set(20..40, &[5; 2100]), (true, Form::WithSubKeys));
    assert_eq!(first_bytes_before_deleting(), [[4; 20], [5; 20]].concat());
    assert_eq!(set(0..1, &[6; 2100]), (true, Form::WithSubKeys));
}
