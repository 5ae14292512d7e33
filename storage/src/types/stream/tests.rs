use super::*;
use crate::base::row::{RowKey, u48};
use crate::testing::TestStore;
use crate::types::value;

const ALL_IDS: RangeInclusive<StreamId> = StreamId::ZERO..=StreamId::MAX;

fn store() -> TestStore {
    TestStore::with(|options| {
        (options.node_size, options.stream_block_entries) = (96, 3);
        (options.dirty_size, options.inline_work) = (Some(20_000), 50);
    })
}

/// Gives `s` 600 entries, and a group `g` whose three consumers hold 500 of them.
fn fill(txn: &mut Txn) -> Result<()> {
    let mut stream = Stream::open(txn, b"s")?;
    for ms in 1..=600u64 {
        let field = (&b"n"[..], &ms.to_be_bytes()[..]);
        stream.append(txn, StreamId::new(ms, 0), [field].into_iter())?;
    }
    stream.delete(txn, StreamId::new(550, 0))?;
    let mut group = stream.create_group(txn, b"g", Progress::default())?;
    let mut owners = Vec::new();
    for name in [&b""[..], b"al", b"bo"] {
        owners.push(stream.create_consumer(txn, &group, name)?.number());
    }
    for (start, owner) in (0..500).step_by(50).zip(owners.into_iter().cycle()) {
        stream.deliver(txn, &mut group, Some(owner), start..start + 50, |_| Ok::<_, Stop>(()))?;
    }
    Ok(())
}

fn row_count(txn: &mut Txn) -> Result<usize> {
    let (id, mut count) = (txn.open(b"s")?.id().unwrap(), 0);
    txn.scan_all(&RowKey::collection(id), |_, _, _| {
        count += 1;
        Ok::<_, Stop>(())
    })?;
    Ok(count)
}

fn describe(txn: &mut Txn, key: &[u8]) -> Result<Vec<String>> {
    let stream = Stream::open(txn, key)?;
    let mut lines = vec![format!("{:?}", stream.summary())];
    stream.each_entry(txn, 0..stream.summary().len, Direction::Forward, |entry| {
        lines.push(format!("{:?} {:?}", entry.id(), Vec::from_iter(entry.texts())));
        Ok::<_, Stop>(())
    })?;
    stream.each_group(txn, |txn, name, group| {
        lines.push(format!("{name:?} {:?}", group.progress));
        stream.each_consumer(txn, &group, |txn, name, consumer| {
            lines.push(format!("{name:?} {} {:?}", consumer.seen_at, consumer.active_at));
            let mut walk = group.pending(Some(consumer.number()), ALL_IDS, 7);
            while let Some(Pending { id, delivered_at, deliveries, .. }) =
                walk.next(txn, &stream)?
            {
                lines.push(format!("{id:?} {delivered_at} {deliveries}"));
            }
            Ok::<_, Stop>(())
        })
    })?;
    Ok(lines)
}

#[test]
fn a_stream_can_be_rebuilt_in_the_order_of_an_rdb_file() {
    let store = store();
    store.write(fill);
    store.write(|txn| {
        let (source, mut copy) = (Stream::open(txn, b"s")?, Stream::open(txn, b"copy")?);
        for block in 0..source.block_count(txn)? {
            let (ranks, mut entries) = (source.block_ranks(txn, block)?, Vec::new());
            source.each_entry(txn, ranks, Direction::Forward, |entry| {
                entries.push((entry.id(), Vec::from_iter(entry.texts().map(<[u8]>::to_vec))));
                Ok::<_, Stop>(())
            })?;
            for (id, texts) in entries {
                copy.append(txn, id, texts.chunks(2).map(|pair| (&*pair[0], &*pair[1])))?;
            }
        }
        let StreamSummary { last_id, max_deleted_id, entries_added, .. } = *source.summary();
        copy.set_history(txn, last_id, max_deleted_id, entries_added)?;
        let mut groups = Vec::new();
        source.each_group(txn, |_, name, group| {
            groups.push((name.to_vec(), group));
            Ok::<_, Stop>(())
        })?;
        for (name, group) in groups {
            let new_group = copy.create_group(txn, &name, group.progress)?;
            let mut walk = group.pending(None, ALL_IDS, u64::MAX);
            while let Some(pending) = walk.next(txn, &source)? {
                copy.set_pending(
                    txn,
                    &new_group,
                    Pending { owner: ConsumerNumber::NOBODY, ..pending },
                )?;
            }
            let mut consumers = Vec::new();
            source.each_consumer(txn, &group, |_, name, consumer| {
                consumers.push((name.to_vec(), consumer));
                Ok::<_, Stop>(())
            })?;
            for (name, consumer) in consumers {
                let mut new = copy.create_consumer(txn, &new_group, &name)?;
                (new.seen_at, new.active_at) = (consumer.seen_at, consumer.active_at);
                let mut walk = group.pending(Some(consumer.number()), ALL_IDS, u64::MAX);
                while let Some(Pending { id, .. }) = walk.next(txn, &source)? {
                    let unowned = copy.pending(txn, &new_group, id)?.unwrap();
                    copy.set_pending(txn, &new_group, Pending { owner: new.number(), ..unowned })?;
                }
                copy.save_consumer(txn, &new)?;
            }
        }
        Ok(())
    });
    let original = store.write(|txn| describe(txn, b"s"));
    assert_eq!(original.len(), 1 + 599 + 1 + 3 + 500);
    assert_eq!(store.write(|txn| describe(txn, b"copy")), original);
}

#[test]
fn removals_leave_no_rows_behind() {
    let store = store();
    store.write(fill);
    let deleted = store.write(|txn| {
        let mut stream = Stream::open(txn, b"s")?;
        let group = stream.group(txn, b"g")?.unwrap();
        stream.delete_consumer(txn, &group, b"al")
    });
    assert_eq!(deleted, Some(150));
    assert!(store.write(|txn| Stream::open(txn, b"s")?.destroy_group(txn, b"g")));
    let trim =
        |txn: &mut Txn| Stream::open(txn, b"s")?.trim(txn, Threshold::MaxLen(0), Precision::Exact);
    assert_eq!(store.write(trim), 599);
    assert_eq!(store.write(row_count), 0);
}

/// The state is that of a crash in the first tree of each purge, so all later trees are still whole.
#[test]
fn a_resumed_purge_goes_on_through_the_later_trees() {
    let store = store();
    store.write(fill);
    let number = store.write(|txn| {
        let mut stream = Stream::open(txn, b"s")?;
        let group = stream.group(txn, b"g")?.unwrap();
        (stream.summary.len, stream.open_block) = (0, None);
        stream.save(txn).map(|()| group.number)
    });
    for (index, group, left) in [(Index::Blocks, 0, 199), (Index::Pending, number, 500)] {
        let name = [&[index as u8][..], &u48(group)].concat();
        store.write(|txn| {
            let entry = txn.open(b"s")?;
            value::resume_removal(txn, entry, &name, 0..left)
        });
    }
    assert_eq!(store.write(row_count), 2, "only the group's row and its name are left");
}
