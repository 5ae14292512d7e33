use std::collections::BTreeMap;

use thermocline_proto::slot::SlotSet;

use super::*;
use crate::base::error::Result;
use crate::base::header::Header;
use crate::base::options::PackedLimit;
use crate::base::row::{Id, Part, RowKey, Table, Value, key_row, u48};
use crate::btree::End;
use crate::engine::slots;
use crate::engine::txn::locked::LockedTxn;
use crate::testing::TestStore;
use crate::types::stream::{Pending, Progress, Stream, StreamId};
use crate::types::{Hash, List, Set, SortedSet, StringValue};

const DEADLINE: u64 = 1 << 47;

/// Creates keys of each type, both packed and sub-keyed.
fn fill(txn: &mut LockedTxn<'_>) -> Result<()> {
    txn.run_alone();
    for (size, len) in [("small", 3), ("large", 60)] {
        let key = |kind: &str| format!("{size} {kind}").into_bytes();
        let entry = txn.open(&key("string\n"))?;
        StringValue::set(txn, entry, b"", Some(DEADLINE))?.write(txn, 0, &b"abc".repeat(len))?;
        for number in 0..len {
            let name = number.to_string().into_bytes();
            let mut hash = Hash::open(txn, &key("hash"))?;
            hash.set(txn, &name, b"value")?;
            hash.set_deadline(txn, &name, (number % 2 == 0).then_some(DEADLINE))?;
            SortedSet::open(txn, &key("zset"))?.set(txn, &name, None, number as f64)?;
            Set::open(txn, &key("set"))?.add(txn, &name)?;
            List::open(txn, &key("list"))?.push(txn, End::Back, &name)?;
        }
    }
    let mut divided = Hash::open(txn, b"divided hash")?;
    for name in [b"a", b"b", b"c"] {
        divided.store(txn, name, &[b'v'; 100], Some(DEADLINE))?;
    }
    let mut stream = Stream::open(txn, b"stream")?;
    let group = stream.create_group(txn, b"group", Progress::default())?;
    let owner = stream.create_consumer(txn, &group, b"consumer")?.number();
    for id in (1..20).map(|ms| StreamId::new(ms, 0)) {
        stream.append(txn, id, [(&b"field"[..], &b"value"[..])].into_iter())?;
        stream.set_pending(txn, &group, Pending { id, owner, delivered_at: 1, deliveries: 1 })?;
    }
    Ok(())
}

/// A sound cold tier, whose rows are changed and put back.
struct Patient {
    store: TestStore,
    catalog: Catalog,
    rows: BTreeMap<RowKey, Value>,
}

type Changes = Vec<(RowKey, Vec<u8>)>;

impl Patient {
    fn new() -> Self {
        let store = TestStore::with(|options| {
            let limit = PackedLimit { entries: 4, element_size: 64 };
            (options.packed_hash, options.packed_set, options.packed_sorted_set) =
                (limit, limit, limit);
            (options.packed_integer_set_entries, options.stream_block_entries) = (4, 4);
            (options.node_size, options.string_inline_size, options.string_chunk_size) =
                (64, 16, 32);
        });
        store.alarms.sweeper.close();
        store.write_locked(fill);
        store.checkpoint_now();
        let catalog = Catalog::new(&store.cold.catalog().unwrap().unwrap(), 0);
        let rows = all_rows(&store.cold);
        Self { store, catalog, rows }
    }

    fn key(&self, name: &str) -> RowKey {
        key_row(self.store.seed, 0, name.as_bytes())
    }

    fn id(&self, name: &str) -> Id {
        Header::read(&self.rows[&self.key(name)]).0.id.unwrap()
    }

    /// The first row of the key `name`, among those of `part`, whose row key continues with
    /// `start`.
    fn part(&self, name: &str, part: Part, start: &[u8]) -> RowKey {
        let prefix = part.row(self.id(name), start, &[]);
        self.rows.keys().find(|row| row.starts_with(&prefix)).unwrap().clone()
    }

    fn edited(&self, row: RowKey, edit: impl FnOnce(&mut Vec<u8>)) -> Changes {
        let mut value = self.rows[&row].to_vec();
        edit(&mut value);
        vec![(row, value)]
    }

    fn problems_with(&self, changes: &Changes) -> Vec<String> {
        let (cold, mut problems) = (&self.store.cold, Vec::new());
        let mut batch = cold.batch(0);
        changes.iter().for_each(|(row, value)| batch.put(row, value));
        batch.commit().unwrap();
        let (findings, shadow, original) = (Findings::default(), "none".into(), "none".into());
        let tell = &mut |problem: &str| problems.push(problem.to_owned());
        let report = &mut Report { tell, findings, shadow, original, obstacle: None };
        keys::verify(Data { cold, seed: self.store.seed, catalog: &self.catalog }, report);

        let mut batch = cold.batch(0);
        let notes = cold
            .rows(&Table::PendingWork.prefix(), &Table::PendingWork.prefix(), usize::MAX)
            .unwrap();
        for row in changes.iter().map(|it| &it.0).chain(notes.iter().map(|it| &it.0)) {
            batch.put(row, self.rows.get(row).map_or(&[], |value| value));
        }
        batch.commit().unwrap();
        problems
    }
}

fn all_rows(cold: &ColdTier) -> BTreeMap<RowKey, Value> {
    let rows = |table: Table| cold.rows(&table.prefix(), &table.prefix(), usize::MAX).unwrap();
    Table::ALL.into_iter().flat_map(rows).collect()
}

#[test]
fn each_kind_of_inconsistency_is_named() {
    let it = Patient::new();
    assert_eq!(it.problems_with(&vec![]), [""; 0]);
    let put = |row: RowKey, value: &[u8]| vec![(row, value.to_vec())];
    let delete = |row: RowKey| put(row, &[]);
    let flip = |row: RowKey, at: usize| it.edited(row, |value| value[at] ^= 1);
    let flip_last = |row: RowKey| flip(row.clone(), it.rows[&row].len() - 1);
    let copy = |from: &str, to: RowKey| put(to, &it.rows[&it.key(from)]);
    let replace = |name: &str, old: &[u8], new: &[u8]| {
        it.edited(it.key(name), |value| {
            let at = memchr::memmem::rfind(value, old).unwrap();
            value[at..][..new.len()].copy_from_slice(new);
        })
    };
    let leaf = |name: &str| it.part(name, Part::Node, &u48(1));
    let stream_root =
        |tree: u8, group| it.part("stream", Part::Node, &[&[tree], &u48(group)[..]].concat());
    let stream_tree = |tree: u8| -> Changes {
        let root = stream_root(tree, 1);
        let nodes = it.rows.keys().filter(|row| row.starts_with(&root[..root.len() - 6]));
        nodes.map(|row| (row.clone(), vec![])).collect()
    };
    let chunk = |index| Part::Chunk.row(it.id("large string\n"), &u48(index), &[]);
    let deadlines = it.rows.keys().filter(|row| {
        row.len() == 15 && row.starts_with(&Part::Node.row(it.id("large hash"), b"d", &[]))
    });
    let divided_leaf = it.part("divided hash", Part::Node, &[0x80]);
    let cases = [
        ("database 0 counts 12 keys, 2 with a deadline, but holds 11", delete(it.key("small set"))),
        ("belongs to no key", delete(it.key("large set"))),
        ("collection 7 belongs to no key", put(Part::SubKey.row(7, b"x", &[]), b"x")),
        ("no database's, nor garbage", copy("small set", key_row(it.store.seed, 99, b"x"))),
        ("it is at the wrong position", copy("small set", it.key("x").successor())),
        ("shares its collection", copy("large set", it.key("twin"))),
        ("its header is invalid", put(it.key("small set"), &[0x0e])),
        ("its header is invalid", put(it.key("small set"), &[0x10, 1])),
        ("was never given out", flip(it.key("large set"), 1)),
        ("on the garbage list", put(PendingWork::DeadCollection.row(it.id("large set")), &[0])),
        ("would delete live data", put(PendingWork::DeadKeyspace.row(0), &[0])),
        (
            r#"key "small string\n" in database 0: the expiry index lacks it"#,
            delete(RowKey::expiry(DEADLINE, &it.key("small string\n"))),
        ),
        ("has a stray row", put(RowKey::expiry(5, &it.key("small set")), &[0])),
        ("an index counts 61 items, but holds 60", flip(it.key("large set"), 13)),
        ("a buffer counts 19 items, but holds 18", flip(it.key("large list"), 13)),
        ("is counted as", it.edited(leaf("large list"), |leaf| leaf.extend([1, b'x']))),
        ("node 1 is missing", delete(leaf("large list"))),
        ("are in no index", put(Part::Node.row(it.id("large list"), &u48(999), &[]), b"\x01x")),
        ("out of order", replace("small zset", b"\xc0\0\0\0\0\0\0\x002", b"\x70")),
        ("directory is wrong", flip(it.key("large set"), it.rows[&it.key("large set")].len() - 5)),
        (
            "above the next separator",
            it.edited(it.key("large zset"), |root| {
                let second = 20 + 13 + usize::from(root[32]);
                root[second + 13] = 0;
            }),
        ),
        ("is at the wrong position", flip_last(leaf("large set"))),
        ("has no sub-key", delete(it.part("large hash", Part::SubKey, &[]))),
        ("has no sub-key", delete(it.part("large zset", Part::SubKey, &[]))),
        ("are in no index", put(Part::SubKey.row(it.id("large hash"), b"123456", b"x"), &[0])),
        ("are in no index", put(Part::SubKey.row(it.id("large zset"), b"123456", b"x"), &[0; 8])),
        ("another score", flip_last(it.part("large zset", Part::SubKey, &[]))),
        ("30 fields have a deadline, but 0", deadlines.map(|row| (row.clone(), vec![])).collect()),
        ("3 fields have a deadline, but 0", delete(it.part("divided hash", Part::Node, b"d"))),
        ("is at the wrong position", it.edited(divided_leaf, |leaf| leaf[8] = b'd')),
        ("expires before the key says", replace("small hash", b"\x010\x01\x80", b"\x010\x01\x7f")),
        ("\"0\" occurs twice", replace("small hash", b"\x011\0value", b"\x010")),
        ("not in numeric order", replace("small set", b"\x02\x001", b"\x02\x003")),
        ("chunk 0 is longer", put(chunk(0), &[1; 33])),
        ("chunk 6 reaches beyond", put(chunk(6), &[1])),
        ("its length is 18, but it holds 19", flip(it.key("stream"), 7 + 13 * 8 - 1)),
        ("its first id", flip(it.key("stream"), 7 + 15)),
        ("after the last id", flip(it.key("stream"), 7 + 15 * 8 - 1)),
        ("\"group\" is listed, but has no row", delete(it.part("stream", Part::SubKey, b"g"))),
        ("\"consumer\" is listed, but has no row", delete(it.part("stream", Part::SubKey, b"c"))),
        ("another consumer's", flip_last(it.part("stream", Part::SubKey, b"n"))),
        ("unknown owner", [stream_tree(4), delete(it.part("stream", Part::SubKey, b"n"))].concat()),
        ("pending entries differ", stream_tree(3)),
        ("pending entries differ", stream_tree(5)),
        ("is in no block", delete(stream_root(1, 0))),
    ];
    for (expected, changes) in cases {
        let problems = it.problems_with(&changes);
        assert!(problems.iter().any(|it| it.contains(expected)), "{expected}: {problems:#?}");
    }
}

#[test]
fn any_lost_row_is_noticed_and_no_bytes_cause_a_panic() {
    let (it, mut rng) = (Patient::new(), fastrand::Rng::with_seed(1));
    // A missing chunk stands for zeros.
    let chunks = RowKey::collection(it.id("large string\n"));
    for row in it.rows.keys().filter(|row| !row.starts_with(&chunks) && rng.u8(..4) == 0) {
        assert!(!it.problems_with(&vec![(row.clone(), vec![])]).is_empty(), "{row:?}");
    }
    for _ in 0..100 {
        it.problems_with(&it.edited(rng.choice(it.rows.keys()).unwrap().clone(), |value| {
            let at = rng.usize(..value.len());
            if rng.bool() { value[at] = rng.u8(..) } else { value.truncate(at) }
        }));
    }
}

#[test]
fn salvage_keeps_a_slot_table_and_leaves_out_discarded_slots() {
    let store = TestStore::with(|options| options.string_inline_size = 4);
    store.alarms.sweeper.close();
    store.enable_slots().unwrap();
    let set_all = |count: u32| {
        for name in (0..count).map(u32::to_be_bytes) {
            store.write(|txn| {
                let entry = txn.open(&name)?;
                StringValue::set(txn, entry, b"in chunks", Some(DEADLINE)).map(drop)
            });
        }
    };
    set_all(200);
    store.write_locked(|txn| slots::discard(txn, &"3000-9000".parse().unwrap()));
    store.lock().set_slot_access(SlotSet::all(), SlotSet::default());
    set_all(50);
    let keys = store.key_count();
    assert!((51..200).contains(&keys));

    let folder = tempfile::tempdir().unwrap();
    let (copy, dir) = (folder.path().join("copy"), folder.path().join("new"));
    store.back_up(&copy).unwrap();
    let mut fail = |problem: &str| panic!("{problem}");
    let salvaged = salvage::salvage(&copy, &dir, Options::default(), &mut fail).unwrap();
    assert_eq!((salvaged.keys, salvaged.lost_keys), (keys, 0));
    assert_eq!(check(&salvaged.path, &mut fail).unwrap().keys, keys);
}
