use std::collections::BTreeSet;

use super::*;
use crate::base::header::Header;
use crate::engine::txn::Txn;
use crate::engine::txn::locked::LockedTxn;
use crate::testing::TestStore;

/// Checks counts and separators below a node, collects its items and counts its nodes.
fn walk(
    tree: Tree,
    txn: &mut Txn,
    entry: &Entry,
    number: u64,
    height: u8,
    found: &mut (Vec<Vec<u8>>, usize),
) {
    let entries = tree.node(txn, entry, number).unwrap();
    let (node, entries) = (entries.clone(), tree.entries_of(entries, height));
    assert_eq!(node[entries.len()..], *node::directory(&entries, height, tree.order));
    found.1 += 1;
    assert!(!entries.is_empty());
    for offset in node::offsets(&entries, height) {
        if height == 0 {
            found.0.push(entries[sized_at(&entries, offset)].to_vec());
            continue;
        }
        let (child, before) = (Child::at(&entries, offset).0, found.0.len());
        walk(tree, txn, entry, child.number, height - 1, found);
        assert_eq!(child.count as usize, found.0.len() - before);
        if tree.order == Order::Sorted && offset > 0 {
            assert!(
                *found.0[before - 1] < *child.separator && *child.separator <= *found.0[before]
            );
        }
    }
}

fn verify(tree: Tree, txn: &mut LockedTxn, entry: &Entry, model: &[Vec<u8>]) {
    txn.run_alone();
    let (header, mut found) = (tree.start(txn, entry).unwrap().header, (Vec::new(), 0));
    assert_eq!(header.len as usize, model.len());
    if !model.is_empty() {
        walk(tree, txn, entry, ROOT, header.height, &mut found);
    }
    assert_eq!(found.0, model);
    let mut rows = 0;
    if let Some(id) = entry.id() {
        let count = |_: &mut View, _, _| {
            rows += 1;
            Ok::<_, Stop>(())
        };
        txn.scan_all(&RowKey::collection(id), count).unwrap();
    }
    let in_key = usize::from(matches!(tree.home, Home::Key(_)) && !model.is_empty());
    assert_eq!(rows + in_key, found.1, "no node is leaked");
}

fn read(mut cursor: Cursor, txn: &mut Txn, entry: &Entry) -> Result<Vec<Vec<u8>>> {
    let mut items = Vec::new();
    while let Some(item) = cursor.next(txn, entry)? {
        items.push(item.to_vec());
    }
    Ok(items)
}

fn race_against_a_vector(tree: Tree, seed: u64) {
    let store =
        TestStore::with(|options| (options.node_size, options.dirty_size) = (48, Some(20_000)));
    let (mut rng, mut model) = (fastrand::Rng::with_seed(seed), Vec::<Vec<u8>>::new());
    if let Home::Named(_) = tree.home {
        store.write(|txn| {
            let mut entry = txn.open(b"k")?;
            entry.replace(txn, Header::new(Kind::Stream, None), &[0])?;
            entry.ensure_id(txn)
        });
    }
    for round in 0..6000 {
        let len = model.len();
        let is_growing = round % 2000 < 1100;
        let longest = if rng.u8(..20) == 0 { 200 } else { 10 };
        let item: Vec<u8> = (0..rng.usize(..longest)).map(|_| rng.u8(..4)).collect();
        let anywhere = rng.usize(..=len);
        let start = *rng.choice(&[0, len.saturating_sub(1), len, anywhere, anywhere]).unwrap();
        let range = start..len.min(start + if rng.u8(..30) == 0 { 60 } else { 1 });
        if rng.u8(..10) < if is_growing { 9 } else { 3 } {
            let rank = match tree.order {
                Order::Sorted => model.binary_search(&item).err(),
                Order::Positional => Some(start),
            };
            let Some(rank) = rank else { continue };
            store.write(|txn| {
                let mut entry = txn.open(b"k")?;
                let spot = match tree.order {
                    Order::Sorted => tree.find(txn, &entry, &item)?,
                    Order::Positional => tree.at(txn, &entry, rank as u64)?,
                };
                assert_eq!(spot.rank as usize, rank);
                tree.insert(txn, &mut entry, spot, &[&item])?;
                if len >= 20 && !entry.is_sub_keyed() {
                    tree.unpack(txn, &mut entry)
                } else {
                    Ok(())
                }
            });
            model.insert(rank, item);
        } else {
            store.write(|txn| {
                let (mut entry, ranks) = (txn.open(b"k")?, range.start as u64..range.end as u64);
                let backward = read(tree.cursor(ranks.clone(), Direction::Backward), txn, &entry)?;
                assert!(backward.iter().rev().eq(&model[range.clone()]));
                let forward = read(tree.cursor(ranks.clone(), Direction::Forward), txn, &entry)?;
                assert_eq!(forward, model[range.clone()]);
                tree.remove_range(txn, &mut entry, ranks, |_, _, _| Ok(()))
            });
            model.drain(range);
        }
        if round % 97 == 0 {
            store.empty_hot_tier();
            store.write_locked(|txn| txn.open(b"k").map(|entry| verify(tree, txn, &entry, &model)));
            store.empty_hot_tier();
        }
    }
}

#[test]
fn a_sorted_tree_matches_a_vector() {
    race_against_a_vector(Tree::of_key(Kind::SortedSet, Order::Sorted), 1);
}

#[test]
fn a_positional_tree_matches_a_vector() {
    race_against_a_vector(Tree::of_key(Kind::List, Order::Positional), 2);
}

#[test]
fn a_named_tree_matches_a_vector() {
    race_against_a_vector(Tree::named(b"n", Order::Sorted), 3);
}

#[test]
fn mass_deletion_leaves_no_sparse_nodes() {
    let tree = Tree::of_key(Kind::SortedSet, Order::Sorted);
    let store = TestStore::with(|options| options.node_size = 128);
    let mut items: BTreeSet<_> = (0..20_000u32).map(u32::to_be_bytes).collect();
    store.write_locked(|txn| {
        txn.run_alone();
        let mut entry = txn.open(b"k")?;
        tree.restart_unpacked(txn, &mut entry)?;
        for item in &items {
            let spot = tree.find(txn, &entry, item)?;
            tree.insert(txn, &mut entry, spot, &[item])?;
        }
        for item in items.extract_if(.., |item| u32::from_be_bytes(*item) % 100 != 0) {
            let spot = tree.find_known(txn, &entry, &item)?;
            tree.remove(txn, &mut entry, spot)?;
        }
        let (height, mut found) = (tree.start(txn, &entry)?.header.height, (Vec::new(), 0));
        walk(tree, txn, &entry, ROOT, height, &mut found);
        assert_eq!(found.0.len(), 200);
        assert!(found.1 <= 200 * 5 / 32 + 12, "{} nodes", found.1);
        Ok(())
    });
}

#[test]
fn a_built_tree_is_sound_and_can_be_edited() {
    let tree = Tree::of_key(Kind::Set, Order::Sorted);
    let store = TestStore::with(|options| options.node_size = 32);
    for len in (0..70u32).chain([1000]) {
        // Long shared prefixes make separators that overflow a node by themselves.
        let item = |n: u32| [vec![0; len as usize % 3 * 40], n.to_be_bytes().into()].concat();
        let mut model: Vec<_> = (0..len).map(item).collect();
        store.write_locked(|txn| {
            txn.run_alone();
            let (mut entry, mut builder) = (txn.open(b"k")?, Builder::new(Some(txn.allocate_id())));
            model.iter().try_for_each(|item| builder.push(txn, &[item]))?;
            builder.store(txn, &mut entry, Kind::Set)?;
            verify(tree, txn, &entry, &model);
            while !model.is_empty() {
                let spot = tree.find_known(txn, &entry, &model.remove(model.len() * 9 / 10))?;
                tree.remove(txn, &mut entry, spot)?;
            }
            assert!(!entry.exists());
            Ok(())
        });
    }
}

#[test]
fn a_buffered_tree_matches_a_deque() {
    let tree = Tree::of_key(Kind::List, Order::Positional).buffered(0);
    let store = TestStore::with(|options| options.node_size = 48);
    let (mut rng, mut model) = (fastrand::Rng::with_seed(4), Vec::<Vec<u8>>::new());
    let mut most_buffered = 0;
    for round in 0..8000 {
        let len = model.len();
        let longest = if rng.u8(..20) == 0 { 80 } else { 8 };
        let item: Vec<u8> = (0..rng.usize(..longest)).map(|_| rng.u8(..)).collect();
        let end = *rng.choice(&[End::Front, End::Back]).unwrap();
        let rank =
            *rng.clone().choice(&[rng.usize(..=len), len.min(2), len.saturating_sub(2)]).unwrap();
        let range = rank..len.min(rank + rng.usize(..12));
        let grows = len == 0 || rng.u8(..10) < if round % 1000 < 450 { 8 } else { 3 };
        let is_at_end = rng.u8(..5) > 0;
        let replaces = rank < len && rng.bool();
        store.write(|txn| {
            let mut entry = txn.open(b"k")?;
            let ranks = range.start as u64..range.end as u64;
            let backward = read(tree.cursor(ranks.clone(), Direction::Backward), txn, &entry)?;
            assert!(backward.iter().rev().eq(&model[range.clone()]));
            let spot = tree.at(txn, &entry, ranks.start)?;
            match (grows, is_at_end) {
                (true, true) => tree.push(txn, &mut entry, end, &item)?,
                (true, false) if replaces => tree.replace(txn, &mut entry, spot, &[&item])?,
                (true, false) => tree.insert(txn, &mut entry, spot, &[&item])?,
                (false, true) => {
                    let spot = tree.spot_to_pop(txn, &mut entry, end)?;
                    let expected = &model[if end == End::Front { 0 } else { len - 1 }];
                    assert_eq!(spot.item(), Some(&expected[..]));
                    tree.remove(txn, &mut entry, spot)?;
                }
                (false, false) => tree.remove_range(txn, &mut entry, ranks, |_, _, _| Ok(()))?,
            }
            most_buffered = most_buffered.max(tree.buffers(&entry).count());
            if entry.exists() && !entry.is_sub_keyed() {
                tree.unpack(txn, &mut entry)
            } else {
                Ok(())
            }
        });
        match (grows, is_at_end) {
            (true, true) => model.insert(if end == End::Front { 0 } else { len }, item),
            (true, false) if replaces => model[rank] = item,
            (true, false) => model.insert(rank, item),
            (false, true) => drop(model.remove(if end == End::Front { 0 } else { len - 1 })),
            (false, false) => drop(model.drain(range)),
        }
        if round % 13 == 0 || model.len() < 20 {
            let stored = store.write(|txn| {
                let entry = txn.open(b"k")?;
                assert_eq!(entry.exists(), !model.is_empty());
                read(tree.cursor(0..Tree::len_of_key(&entry), Direction::Forward), txn, &entry)
            });
            assert_eq!(stored, model);
        }
    }
    assert!(most_buffered > 12, "{most_buffered}");
}
