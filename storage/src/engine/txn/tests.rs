//! Long commands against a plain map: spilled writes, their commit, and read views.

use std::collections::BTreeMap;

use fastrand::Rng;

use super::Txn;
use super::detached::LongCommand;
use crate::base::error::{Result, Stop};
use crate::base::row::{PendingWork, Table};
use crate::engine::keyspace;
use crate::engine::session::{Intent, Session};
use crate::testing::TestStore;
use crate::types::StringValue;

type Model = BTreeMap<Vec<u8>, Vec<u8>>;

const NAMES: u32 = 400;

fn small_store() -> TestStore {
    TestStore::with(|options| {
        options.dirty_size = Some(16 << 10);
        options.string_inline_size = 40;
        options.string_chunk_size = 32;
    })
}

/// Names come in every length around that from which keys are abbreviated.
fn name(number: u32) -> Vec<u8> {
    let padding = if number.is_multiple_of(4) { 220 + number as usize % 41 } else { 0 };
    format!("{}{number}", "-".repeat(padding)).into_bytes()
}

/// Sets or deletes `count` keys, both in the transaction and in the model.
fn change(txn: &mut Txn<'_>, model: &mut Model, rng: &mut Rng, count: usize) -> Result<()> {
    for _ in 0..count {
        let name = name(rng.u32(..NAMES));
        let mut entry = txn.open(&name)?;
        if rng.u8(..4) == 0 {
            assert_eq!(entry.delete(txn)?, model.remove(&name).is_some());
        } else {
            let value = vec![rng.u8(..); rng.usize(1..120)];
            StringValue::set(txn, entry, &value, None)?;
            model.insert(name, value);
        }
    }
    Ok(())
}

/// Like [`change`], in a transaction of its own.
fn commit_changes(store: &TestStore, model: &mut Model, seed: u64, count: usize) {
    *model = store.write(|txn| {
        let mut changed = model.clone();
        change(txn, &mut changed, &mut Rng::with_seed(seed), count).map(|()| changed)
    });
}

fn assert_holds(txn: &mut Txn<'_>, model: &Model) -> Result<()> {
    let mut names = Vec::new();
    keyspace::each_key(txn, |_| true, |name| names.push(name.to_vec()))?;
    names.sort();
    assert!(names.iter().eq(model.keys()));
    assert_eq!(keyspace::key_counts(txn, 0).keys, model.len() as u64);
    for name in (0..NAMES).map(name) {
        let found = StringValue::open(txn, &name)?.bytes(txn)?.to_vec();
        assert_eq!(found, model.get(&name).cloned().unwrap_or_default());
    }
    Ok(())
}

/// Runs nested commands of all sizes, and has a third of them fail.
fn nest(txn: &mut Txn<'_>, model: &mut Model, rng: &mut Rng, depth: u32) -> Result<()> {
    for _ in 0..6 {
        let mut changed = model.clone();
        let outcome = txn.nested(|txn| {
            let count = if rng.bool() { 3 } else { 100 };
            change(txn, &mut changed, rng, count)?;
            if rng.u8(..12) == 0 {
                keyspace::flush(txn, 0)?;
                changed.clear();
            }
            if depth > 0 {
                nest(txn, &mut changed, rng, depth - 1)?;
            }
            if rng.u8(..3) == 0 { Err(Stop::WrongType) } else { Ok(()) }
        });
        match outcome {
            Ok(()) => *model = changed,
            Err(Stop::WrongType) => {}
            Err(stop) => return Err(stop),
        }
    }
    assert_holds(txn, model)
}

fn assert_no_garbage(store: &TestStore, model: &Model) {
    store.sweep_now().unwrap();
    let rows =
        |table: Table| store.cold.rows(&table.prefix(), &table.prefix(), usize::MAX).unwrap();
    let chunked = model.values().filter(|value| value.len() > 40);
    let chunks: usize = chunked.map(|value| value.len().div_ceil(32)).sum();
    assert!(rows(Table::Elements).len() <= chunks);
    let is_compaction = |row: &[u8]| row.starts_with(&PendingWork::Compaction.prefix());
    assert!(rows(Table::PendingWork).iter().all(|(row, _)| is_compaction(row)));
}

#[test]
fn nested_commands_roll_back_although_they_have_spilled() {
    let (store, mut model) = (small_store(), Model::new());
    for seed in 0..3 {
        model = store.write(|txn| {
            let mut changed = model.clone();
            nest(txn, &mut changed, &mut Rng::with_seed(seed), 1).map(|()| changed)
        });
        store.write(|txn| assert_holds(txn, &model));
    }
    assert_no_garbage(&store, &model);
}

#[test]
fn a_restart_finishes_a_spilled_transaction_only_if_it_has_committed() {
    for commits in [false, true] {
        let (store, mut before) = (small_store(), Model::new());
        commit_changes(&store, &mut before, 1, 300);
        let (mut after, mut session) = (before.clone(), Session::default());
        store.checkpoint_now();
        let mut command = LongCommand::begin(&store, &mut session, Intent::Write).unwrap();
        let outcome = command.run(&mut session, |txn| {
            change(txn, &mut after, &mut Rng::with_seed(2), 600)?;
            if commits { Ok(()) } else { Err(Stop::WrongType) }
        });
        assert_eq!(outcome.map(drop).is_ok(), commits);
        assert_eq!(store.state().key_locks().hides_any(), commits);
        drop(command);

        let (store, model) = (store.reopen(), if commits { after } else { before });
        store.write(|txn| assert_holds(txn, &model));
        assert_no_garbage(&store, &model);
    }
}

#[test]
fn a_long_reader_sees_one_moment_and_holds_no_writer_back() {
    let (store, mut model, mut rng) = (small_store(), Model::new(), Rng::with_seed(1));
    for round in 0..8 {
        commit_changes(&store, &mut model, rng.u64(..), 200);
        if round % 2 == 0 {
            store.empty_hot_tier();
        }
        let seen = model.clone();
        let read = |txn: &mut Txn<'_>| {
            for _ in 0..4 {
                commit_changes(&store, &mut model, rng.u64(..), 10);
                match rng.u8(..6) {
                    0 => store.empty_hot_tier(),
                    1 => store.sweep_now().unwrap(),
                    2 => {
                        store.write(|txn| keyspace::flush(txn, 0));
                        model.clear();
                    }
                    _ => {}
                }
            }
            assert_holds(txn, &seen)
        };
        drop(store.run_detached(&mut Session::default(), Intent::Read, read).unwrap());
    }
}

#[test]
fn a_reader_that_writers_outrun_gets_through_at_its_second_try() {
    let store = TestStore::with(|options| options.memory = 48 << 20);
    let set_all = |byte: u8| {
        for name in (0..NAMES).map(name) {
            store.write(|txn| {
                txn.open(&name).and_then(|it| StringValue::set(txn, it, &[byte; 5000], None))
            });
        }
    };
    let first = |txn: &mut Txn<'_>| Ok::<_, Stop>(StringValue::open(txn, &name(1))?.bytes(txn)?[0]);
    set_all(1);
    let mut session = Session::default();
    let outrun = store.run_detached(&mut session, Intent::Read, |txn| {
        let _no_checkpoints = store.hold_checkpoints();
        // Writers would stall, so the rows are written as a commit writes them.
        let mut locked = store.lock();
        for number in 0..100_000 {
            let row = crate::base::row::RowKey::collection((1 << 40) + number);
            locked.state.put(&row, Default::default(), crate::hot::OnDisk::No);
        }
        locked.state.commit();
        drop(locked);
        first(txn)
    });
    assert!(matches!(outrun.map(drop), Err(Stop::Wait)));
    let outcome = store.run_detached(&mut session, Intent::Read, |txn| {
        set_all(2);
        first(txn)
    });
    assert_eq!(outcome.map(|(byte, _)| byte).unwrap(), 1);
}

#[test]
fn a_stored_result_lets_writers_at_its_source_unless_its_target_is_seen_meanwhile() {
    let store = TestStore::with(|options| options.string_inline_size = 4);
    let set = |txn: &mut Txn<'_>, name: &[u8], value: &[u8]| {
        txn.open(name).and_then(|it| StringValue::set(txn, it, value, None)).map(drop)
    };
    let target = || store.write(|txn| Ok(StringValue::open(txn, b"target")?.bytes(txn)?.to_vec()));
    // Copies the source, and tells whether a write to it got through meanwhile.
    let copy = |session: &mut Session, is_target_seen: bool| {
        let outcome = store.run_detached(session, Intent::Write, |txn| {
            let (source, mut entry) = (txn.open(b"source")?, txn.open(b"target")?);
            txn.lend_sources(&entry);
            let write = store.lock().run(&mut Session::default(), Intent::Write, |txn| {
                txn.open(b"source")?.delete(txn)
            });
            if is_target_seen {
                target();
            }
            source
                .copy_to(txn, &mut entry, crate::engine::entry::copy_by_scanning)
                .map(|()| write.is_ok())
        });
        outcome.map(|(was_overtaken, _)| was_overtaken)
    };
    store.write(|txn| set(txn, b"source", b"the first value"));
    assert_eq!(target(), b"");
    assert!(copy(&mut Session::default(), false).unwrap());
    assert_eq!(target(), b"the first value");

    let mut session = Session::default();
    store.write(|txn| set(txn, b"source", b"the second value"));
    assert!(matches!(copy(&mut session, true), Err(Stop::Wait)));
    store.write(|txn| set(txn, b"source", b"the third value"));
    assert!(!copy(&mut session, true).unwrap());
    assert_eq!(target(), b"the third value");
}
