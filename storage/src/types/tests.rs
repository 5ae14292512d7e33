//! Loading real files, inconsistent values and mutated ones, and saving them again.

use fastrand::Rng;
use thermocline_proto::rdb::{Reader, Record, Version, Writer};

use crate::engine::txn::Txn;
use crate::engine::txn::locked::LockedTxn;
use crate::testing::TestStore;
use crate::types::rdb::{Transfer, TransferError};
use crate::types::stream::{Stream, StreamId};
use crate::types::value;

/// What Redis gave for `DEBUG DIGEST`, without and with the hashes whose fields expire.
const DIGEST: &str = "024c2ff848d2ceafab4d86f0a0762cf4d61f7b5e";
const FULL_DIGEST: &str = "f8c18ceaab87eb449c1894a250cac2e8fd35898d";

fn fixture(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/../proto/fixtures/{name}.rdb", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

/// Loads an RDB file, and returns the database and name of each of its keys.
fn load(txn: &mut LockedTxn<'_>, file: &[u8]) -> Transfer<Vec<(u32, Vec<u8>)>> {
    txn.run_alone();
    let (mut reader, mut keys) = (Reader::open(file)?, Vec::new());
    while let Some(record) = reader.next_record()? {
        if let Record::Key { db: db @ ..16, name, deadline, value } = record {
            let mut entry = txn.open_in(db, &name)?;
            value::load(txn, &mut entry, value, deadline)?;
            keys.push((db, name));
        }
    }
    Ok(keys)
}

fn save(txn: &mut Txn<'_>, keys: &[(u32, Vec<u8>)], version: Version) -> Transfer<Vec<u8>> {
    let mut writer = Writer::new(Vec::new(), version)?;
    for (db, name) in keys {
        let entry = txn.open_in(*db, name)?;
        value::save(txn, &entry, writer.key(*db, name, entry.deadline()))?;
    }
    Ok(writer.finish()?)
}

fn stores() -> [TestStore; 2] {
    let tiny = TestStore::with(|options| {
        for limit in
            [&mut options.packed_hash, &mut options.packed_set, &mut options.packed_sorted_set]
        {
            limit.entries = 0;
        }
        (options.node_size, options.string_inline_size, options.string_chunk_size) = (48, 0, 1000);
    });
    [TestStore::with(|_| {}), tiny]
}

#[test]
fn files_of_every_version_load_and_come_back_with_redis_s_digest() {
    for (name, digest, version) in [
        ("redis-6.2", DIGEST, Version::Redis5),
        ("redis-7.0", DIGEST, Version::Redis7),
        ("redis-7.2", DIGEST, Version::Redis72),
        ("redis-7.4", FULL_DIGEST, Version::Redis74),
        ("redis-8.6", FULL_DIGEST, Version::Valkey9),
        ("redis-8.8", FULL_DIGEST, Version::Redis74),
        ("valkey-9.1", FULL_DIGEST, Version::Redis74),
    ] {
        for store in stores() {
            store.write_locked(|txn| {
                let mut file = fixture(name);
                for _ in ["theirs", "ours"] {
                    let keys = load(txn, &file).unwrap();
                    assert_eq!(value::digest_all(txn)?.to_string(), digest, "{name}");
                    assert_rest_of_dataset(txn, digest == FULL_DIGEST)?;
                    file = save(txn, &keys, version).unwrap();
                }
                Ok(())
            });
        }
    }
}

/// Checks the parts of the fixture's data that a digest does not cover.
fn assert_rest_of_dataset(txn: &mut Txn<'_>, has_expiring_fields: bool) -> crate::Result<()> {
    let deadline = Some(4_102_444_800_000);
    assert_eq!(txn.open(b"expiring-string")?.deadline(), deadline);
    for key in [&b"packed"[..], b"large"].into_iter().filter(|_| has_expiring_fields) {
        let hash = crate::types::Hash::of(txn.open_in(1, key)?)?;
        assert_eq!(
            [hash.deadline(txn, b"a")?, hash.deadline(txn, b"b")?],
            [None, deadline].map(Some)
        );
    }
    let stream = Stream::open(txn, b"stream")?;
    let group = stream.group(txn, b"readers")?.unwrap();
    assert_eq!((stream.group_count(txn)?, stream.block_count(txn)?), (2, 2));
    assert_eq!(group.progress.last_id, StreamId::new(5, 2));
    let (mut walk, mut found) =
        (group.pending(None, StreamId::ZERO..=StreamId::MAX, 9), Vec::new());
    while let Some(pending) = walk.next(txn, &stream)? {
        let owner = stream.consumer_name(txn, pending.owner)?;
        found.push(format!("{} {} {}", pending.id.ms, owner.escape_ascii(), pending.deliveries));
    }
    assert_eq!(found, ["1 bo 5", "3 al 1", "4 bo 1", "5 bo 1"]);
    Ok(())
}

fn file_with(record: &[u8]) -> Vec<u8> {
    [b"REDIS0014", record, &[0xff], &[0; 8]].concat()
}

#[test]
fn inconsistent_values_are_refused() {
    let (id, time) = (&[1; 16][..], &[0; 8][..]);
    let (pending, owner) = ([id, time, b"\x01"].concat(), [b"\x01c", time, b"\x01", id].concat());
    let group = |pending: &[&[u8]], consumers: &[&[u8]]| {
        let counted = |items: &[&[u8]]| [&[items.len() as u8], &items.concat()[..]].concat();
        [&b"\x01g\0\0"[..], &counted(pending), &counted(consumers)].concat()
    };
    let stream = |groups: &[Vec<u8>]| {
        [&b"\x0f\x01k\0\0\0\0"[..], &[groups.len() as u8], &groups.concat()].concat()
    };
    let other_owner = [b"\x01d", &owner[2..]].concat();
    let cases = [
        (b"\x02\x01k\x03\x01a\x01b\x01a".to_vec(), "comes twice"),
        (b"\x02\x01k\x02\x011\xc0\x01".to_vec(), "comes twice"),
        (b"\x03\x01k\x03\x01a\x011\x01b\x012\x01a\x013".to_vec(), "comes twice"),
        (b"\x03\x01k\x01\x01a\xfd".to_vec(), "not a number"),
        (b"\x04\x01k\x02\x01a\x011\x01a\x012".to_vec(), "comes twice"),
        (b"\x0f\x01k\0\x01\0\0\0".to_vec(), "contradicts its entries"),
        (stream(&[group(&[], &[]), group(&[], &[])]), "a group comes twice"),
        (stream(&[group(&[&pending], &[&owner, &owner])]), "a consumer comes twice"),
        (stream(&[group(&[&pending], &[])]), "exactly one owner"),
        (stream(&[group(&[], &[&owner])]), "exactly one owner"),
        (stream(&[group(&[&pending], &[&owner, &other_owner])]), "exactly one owner"),
        (stream(&[group(&[&pending, &pending], &[&owner, &other_owner])]), "exactly one owner"),
    ];
    for store in stores() {
        store.write_locked(|txn| {
            for (record, expected) in &cases {
                let outcome = txn.with_savepoint(|txn| load(txn, &file_with(record)));
                let Err(TransferError::Rdb(error)) = outcome else { panic!("{record:?} loads") };
                assert!(
                    error.to_string().contains(&format!("{expected}, in key \"k\"")),
                    "{error}"
                );
            }
            load(txn, &file_with(&stream(&[group(&[&pending], &[&owner])]))).unwrap();
            Ok(())
        });
    }
}

/// Whatever loads must be sound enough to be saved, and to load again as the same.
#[test]
fn a_mutated_value_is_refused_or_sound() {
    let knob = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let mut rng = Rng::with_seed(knob("THERMOCLINE_SEED", 1));
    for store in stores() {
        // Unlike the fixtures, our own files are not compressed, so more mutations get through.
        let files: Vec<_> = store.write_locked(|txn| {
            let keys = load(txn, &fixture("redis-8.8")).unwrap();
            let files = keys.chunks(1).map(|key| save(txn, key, Version::Redis74).unwrap());
            Ok(files.filter(|file| file.len() < 3000 && file[11] != 0).collect())
        });
        let (rounds, mut loaded) = (knob("THERMOCLINE_FUZZ", 40_000) / 20, 0);
        for _ in 0..rounds {
            let mut file = files[rng.usize(..files.len())].clone();
            let end = file.len() - 8;
            file[end..].fill(0);
            for _ in 0..rng.u8(1..3) {
                // Half of the mutations aim at the end of the file, where a stream's groups are.
                let start = if rng.bool() { 9 } else { end.saturating_sub(400).max(9) };
                let at = rng.usize(start..end);
                file[at] = if rng.bool() { rng.u8(..) } else { file[at] ^ 1 << rng.u8(..3) };
            }
            store.write_locked(|txn| {
                txn.dry_run(|txn| {
                    let Ok(keys) = load(txn, &file) else { return };
                    let saved = save(txn, &keys, Version::Redis88).unwrap();
                    load(txn, &saved).unwrap();
                    assert!(save(txn, &keys, Version::Redis88).unwrap() == saved, "{file:?}");
                    loaded += 1;
                });
                Ok(())
            });
        }
        assert!(loaded > rounds / 10, "{loaded} were loaded");
    }
}
