use std::fs;
use std::path::Path;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use super::*;
use crate::base::error::{Result, Stop};
use crate::base::options::Fsync;
use crate::engine::session::{Intent, Session};
use crate::engine::txn::Txn;
use crate::engine::txn::locked::LockedTxn;
use crate::replication::{History, LogReader, ReplicationId, RoleChange};
use crate::types::StringValue;

fn open(directory: &Path) -> Storage {
    let options = Options { fsync: Fsync::Never, backlog_size: 100_000, ..Options::default() };
    Storage::open(directory, 16, options).unwrap()
}

fn leading(directory: &Path) -> (Storage, History) {
    let store = open(directory);
    store.lock().change_role(RoleChange::Serve);
    let history = store.replication().history().unwrap();
    (store, history)
}

fn run(store: &Store, body: impl FnOnce(&mut LockedTxn<'_>) -> Result<()>) -> Result<()> {
    store.lock().run(&mut Session::default(), Intent::Write, body)
}

fn tell(txn: &mut Txn<'_>, db: u32, word: &[u8]) -> Result<()> {
    txn.replication().send_in(db, &[word]);
    Ok(())
}

/// Adds about a kilobyte for each of `count` transactions.
fn say(store: &Store, letter: u8, count: usize) {
    for _ in 0..count {
        run(store, |txn| tell(txn, 0, &[letter; 1000])).unwrap();
    }
}

fn read_on(store: &Store, reader: &mut LogReader) -> Result<Vec<u8>, Failure> {
    let mut bytes = Vec::new();
    while reader.offset() < store.replication().offset() {
        if let Poll::Ready(read) = reader.poll_read(&Context::from_waker(Waker::noop()), &mut bytes)
        {
            read?;
        }
    }
    Ok(bytes)
}

fn read(store: &Store, id: ReplicationId, offset: u64) -> Option<Vec<u8>> {
    Some(read_on(store, &mut store.log_reader(id, offset, 0)?).unwrap())
}

/// Replaces one folder of a data directory with another's.
fn copy_folder(from: &Path, to: &Path) {
    let _ = fs::remove_dir_all(to);
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(|entry| entry.unwrap()) {
        match entry.path().is_dir() {
            true => copy_folder(&entry.path(), &to.join(entry.file_name())),
            false => drop(fs::copy(entry.path(), to.join(entry.file_name())).unwrap()),
        }
    }
}

#[test]
fn there_is_no_stream_until_a_replica_comes() {
    let directory = tempfile::tempdir().unwrap();
    let store = open(directory.path());
    let before = store.lock().state.position();
    say(&store, b'a', 1);
    assert_eq!((store.replication().history(), store.lock().state.position()), (None, before));
    store.close().unwrap();
    assert!(!directory.path().join("backlog").exists());
}

#[test]
fn a_transaction_is_whole_in_the_stream_or_absent() {
    let directory = tempfile::tempdir().unwrap();
    let (store, History { id, .. }) = leading(directory.path());
    let failing = |txn: &mut LockedTxn<'_>| {
        txn.replication().send_in(3, &[b"lost"]);
        txn.replication().change_role(RoleChange::Follow);
        Err::<(), _>(Stop::WrongType)
    };
    run(&store, failing).unwrap_err();
    let two_and_a_failure = |txn: &mut LockedTxn<'_>| {
        txn.replication().send_in(0, &[b"a"]);
        txn.with_savepoint(failing).unwrap_err();
        tell(txn, 2, b"b")
    };
    run(&store, two_and_a_failure).unwrap();
    run(&store, |txn| tell(txn, 2, b"c")).unwrap();
    let text = String::from_utf8(read(&store, id, 0).unwrap()).unwrap();
    let words: Vec<_> = text.lines().filter(|line| !line.starts_with(['*', '$'])).collect();
    assert_eq!(words.join(" "), "MULTI SELECT 0 a SELECT 2 b EXEC c");
    assert!(!store.replication().is_replica());
    store.close().unwrap();
}

#[test]
fn the_backlog_is_bounded_but_waits_for_a_reader_within_its_limit() {
    let directory = tempfile::tempdir().unwrap();
    let (store, History { id, .. }) = leading(directory.path());
    let mut patient = store.log_reader(id, 0, 400_000).unwrap();
    say(&store, b'a', 300);
    store.replication.write();
    assert_eq!(read_on(&store, &mut patient).unwrap().len() as u64, store.replication().offset());
    say(&store, b'b', 500);
    store.replication.write();
    assert!(patient.check().is_err() && store.log_reader(id, 0, 0).is_none());
    let kept = store.replication().backlog();
    assert!((100_000..180_000).contains(&store.replication().disk_bytes()), "{kept:?}");
    assert_eq!(read(&store, id, kept.start + 7).unwrap().len() as u64, kept.end - kept.start - 7);
    store.close().unwrap();
}

#[test]
fn a_stream_ends_once_it_has_had_no_reader_for_its_lifetime() {
    let directory = tempfile::tempdir().unwrap();
    let (store, History { id, .. }) = leading(directory.path());
    let reader = store.log_reader(id, 0, 0).unwrap();
    store
        .replication
        .set_options(&Options { backlog_lifetime: Some(Duration::ZERO), ..Options::default() });
    say(&store, b'a', 1);
    store.replication.write();
    assert_eq!(store.replication.lifetime_without_replicas(), None);
    drop(reader);
    let started = Instant::now();
    while store.replication().history().is_some() || store.replication().disk_bytes() > 0 {
        assert!(started.elapsed().as_secs() < 60);
        std::thread::sleep(Duration::from_millis(100));
    }
    store.close().unwrap();
}

/// A replica received bytes that the primary then lost in a power cut, and the primary went on to
/// write different bytes at those offsets.
#[test]
fn a_replica_that_is_ahead_of_a_recovered_primary_never_resumes() {
    let (directory, survivor) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let (store, History { id, .. }) = leading(directory.path());
    say(&store, b'a', 3);
    store.checkpoint_now();
    store.cold.flush().unwrap();
    say(&store, b'b', 3);
    let (saved, stream) = (store.replication().offset(), read(&store, id, 0).unwrap());
    copy_folder(directory.path(), survivor.path());
    say(&store, b'c', 3);
    let ahead = read(&store, id, 0).unwrap().len() as u64;
    copy_folder(&directory.path().join("backlog"), &survivor.path().join("backlog"));
    store.close().unwrap();

    let store = open(survivor.path());
    assert_eq!(store.replication().resumable(), Some((id, saved)));
    say(&store, b'd', 5);
    assert_ne!(store.replication().history().unwrap().id, id);
    assert!(store.replication().offset() > ahead && read(&store, id, saved + 1).is_none());
    let resumed = read(&store, id, 0).unwrap();
    assert!(resumed.starts_with(&stream) && !resumed[stream.len()..].contains(&b'c'));
    store.close().unwrap();
}

#[test]
fn a_damaged_backlog_costs_a_full_copy() {
    let directory = tempfile::tempdir().unwrap();
    let (store, History { id, .. }) = leading(directory.path());
    for _ in 0..60 {
        say(&store, b'a', 1);
        store.replication.write();
    }
    let segments = fs::read_dir(store.directory.backlog()).unwrap();
    let first = segments.map(|entry| entry.unwrap().path()).min().unwrap();
    let mut bytes = fs::read(&first).unwrap();
    bytes[5000] ^= 1;
    fs::write(&first, bytes).unwrap();
    let failure = read_on(&store, &mut store.log_reader(id, 0, 0).unwrap()).unwrap_err();
    assert!(failure.to_string().starts_with(first.to_str().unwrap()), "{failure}");
    assert!(read(&store, id, 0).is_none() && read(&store, id, 50_000).is_some());
    store.close().unwrap();
}

/// The writer would otherwise commit a write that no replica is told of, or write on a replica.
#[test]
fn a_long_writer_starts_again_if_the_role_changes_under_it() {
    for turn in [RoleChange::Serve, RoleChange::Follow] {
        let directory = tempfile::tempdir().unwrap();
        let store = open(directory.path());
        let outcome = store.run_detached(&mut Session::default(), Intent::Write, |txn| {
            txn.open(b"k").and_then(|entry| StringValue::set(txn, entry, b"v", None))?;
            store.lock().change_role(turn);
            Ok(())
        });
        assert!(matches!(outcome.map(drop), Err(Stop::Wait)));
        assert_eq!(store.lock().state.catalog().databases[0].keys, 0);
        store.close().unwrap();
    }
}
