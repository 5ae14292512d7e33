//! Verifies the tables against each other: keys against the catalog, the expiry index and the
//! pending work, and every other row against the key or the pending work that accounts for it.

use super::{Data, Report};
use crate::base::error::Failure;
use crate::base::header::Header;
use crate::base::progress::Progress;
use crate::base::row::{
    HASH_BITS, Id, PendingWork, RowKey, Stretch, Table, U48_LEN, Value, key_row, read_u64, u48,
};
use crate::engine::external::Link;
use crate::engine::libraries::LIBRARIES;
use crate::engine::slot_table::KeyCounts;
use crate::types::value;
use crate::types::verify::fields::Fields;
use crate::types::verify::{Parts, Stored, each_row, quoted, require};

pub(super) fn verify(data: Data<'_>, report: &mut Report<'_>) {
    let progress = Progress::start("checking deadlines", "keys", None);
    let pending = each_row(data.cold, &Table::PendingWork.prefix(), |row, value| {
        report.note(pending_work(data, row, value));
        Ok(())
    });
    report.note(pending);
    let index = each_row(data.cold, &Table::Expiry.prefix(), |row, _| {
        report.note(expiry_row(data, row));
        progress.advance(1);
        Ok(())
    });
    report.note(index);
    drop(progress);
    let keys = keys(data, report);
    // Look for collections without an owner only if every key was read. Otherwise those of the
    // unread keys would be reported as strays.
    if report.note(keys) {
        let strays = stray_collections(data, report);
        report.note(strays);
    }
}

impl Data<'_> {
    fn has(self, row: &RowKey) -> Result<bool, Failure> {
        Ok(!self.cold.get(row)?.is_empty())
    }

    /// Whether pending work will delete the row of a key.
    fn is_garbage(self, key: &RowKey) -> Result<bool, Failure> {
        let prefix = PendingWork::DeadSlots.row(key.owner());
        let dead = self.cold.rows(&prefix, &prefix, usize::MAX)?;
        let mut dead = dead.iter().filter_map(|(row, _)| Stretch::from_work_row(row));
        Ok(dead.any(|stretch| stretch.slots.contains(&key.slot()))
            || self.has(&PendingWork::DeadKeyspace.row(key.owner()))?)
    }

    /// Whether any slot of a stretch is part of a database.
    fn is_live(self, stretch: &Stretch) -> bool {
        let row_in = |slot| stretch.row_at(u64::from(slot) << HASH_BITS);
        stretch.slots.clone().any(|slot| self.catalog.database_of(&row_in(slot)).is_some())
    }

    fn describe(self, key: &RowKey) -> String {
        let name = quoted(key.key_name());
        match self.catalog.database_of(key) {
            Some(number) => format!("key {name} in database {number}"),
            None => format!("key {name} in keyspace {}", key.owner()),
        }
    }
}

/// The row in which the check notes which key owns a collection. It exists only in the shadow.
fn owner_row(id: Id) -> RowKey {
    Table::PendingWork.prefix().join(&[&[0xfe], &u48(id)])
}

/// The header of a key's row, and its body.
pub(super) fn split_header(value: &[u8]) -> Result<(Header, &[u8]), Failure> {
    let (header, len) =
        Header::parse(value).ok_or_else(|| Failure::new("its header is invalid"))?;
    Ok((header, &value[len..]))
}

fn keys(data: Data<'_>, report: &mut Report<'_>) -> Result<(), Failure> {
    let databases = &data.catalog.databases;
    // Progress counts rows rather than keys, since one key may have nearly all the rows.
    let key_count: u64 = databases.iter().map(|database| database.keys).sum();
    let total = key_count + data.cold.estimate_rows(Table::Elements);
    let progress = Progress::start("checking keys", "rows", Some(total));
    let mut counts = vec![(0, 0); databases.len()];
    let mut slot_counts = KeyCounts::by_slot();
    // The keyspace and the slot of the last row, with its database.
    let mut last = None;
    each_row(data.cold, &Table::Keys.prefix(), |row, value| {
        if row.len() < 1 + 2 * U48_LEN {
            report.problem(format_args!("the key row {} is too short", quoted(row)));
            return Ok(());
        }
        // Without a slot table, all the slots of a keyspace belong together.
        let place = (row.owner(), data.catalog.slots.as_ref().map(|_| row.slot()));
        if last.is_none_or(|(last, _)| last != place) {
            let database = data.catalog.database_of(row);
            last = Some((place, database));
            if database.is_none() && !data.is_garbage(row)? {
                let key = data.describe(row);
                report.problem(format_args!("{key}: the keyspace is no database's, nor garbage"));
            }
        }
        let outcome = split_header(value).and_then(|(header, body)| {
            header.id.map_or(Ok(()), |id| note_owner(data, id, row))?;
            // Skip a key in a dead keyspace, since the sweeper may already have deleted some of its
            // rows.
            let Some((_, Some(database))) = last else { return Ok(()) };
            counts[database as usize].1 += u64::from(header.deadline.is_some());
            if database == 0 {
                slot_counts[usize::from(row.slot())] += KeyCounts::of(header);
            }
            live_key(data, &progress, row, header, body)
        });
        if let Err(failure) = outcome {
            report.failure(&format!("{}: ", data.describe(row)), failure);
        }
        if let Some((_, Some(database))) = last {
            counts[database as usize].0 += 1;
            report.findings.keys += 1;
            progress.advance(1);
        }
        Ok(())
    })?;
    for (database, (keys, expiring)) in databases.iter().zip(counts) {
        if (database.keys, database.expiring_keys) != (keys, expiring) {
            report.problem(format_args!(
                "database {} counts {} keys, {} with a deadline, but holds {keys} and {expiring}",
                database.number, database.keys, database.expiring_keys
            ));
        }
    }
    if let Some(slots) = &data.catalog.slots {
        for (slot, held) in (0..).zip(slot_counts) {
            let KeyCounts { keys, expiring_keys } = slots.counts(slot);
            if slots.counts(slot) != held {
                report.problem(format_args!(
                    "slot {slot} counts {keys} keys, {expiring_keys} with a deadline, but holds {} and {}",
                    held.keys, held.expiring_keys
                ));
            }
        }
    }
    Ok(())
}

fn note_owner(data: Data<'_>, id: Id, key: &RowKey) -> Result<(), Failure> {
    if let Some(other) = data.cold.get(&owner_row(id))?.present() {
        let other = RowKey::from_parts(&[&other]);
        let other = data.describe(&other);
        return Err(Failure::new(format_args!("it shares its collection with {other}")));
    }
    let mut batch = data.cold.batch(0);
    batch.put(&owner_row(id), key);
    batch.commit()?;
    each_external(data, id, |element| note_owner(data, element, key))
}

/// Visits the ids of a collection's external elements.
fn each_external(
    data: Data<'_>,
    id: Id,
    mut visit: impl FnMut(Id) -> Result<(), Failure>,
) -> Result<(), Failure> {
    each_row(data.cold, &Link::prefix(id), |row, value| {
        Link::parse(row, value).map_or(Ok(()), |link| visit(link.id))
    })
}

/// Marks the external elements of a dead collection dead in the shadow, as the sweeper will.
fn release_external_elements(data: Data<'_>, id: Id) -> Result<(), Failure> {
    each_external(data, id, |element| {
        let mut batch = data.cold.batch(0);
        batch.put(&PendingWork::DeadCollection.row(element), &Value::MARK);
        batch.commit()
    })
}

fn live_key(
    data: Data<'_>,
    progress: &Progress,
    row: &RowKey,
    header: Header,
    body: &[u8],
) -> Result<(), Failure> {
    require!(
        *row == key_row(data.seed, row.owner(), row.key_name()),
        "it is at the wrong position"
    );
    // A lookup uses RocksDB's filters and indexes, which a scan does not, so check it as well.
    require!(data.has(row)?, "a scan finds it, but a lookup does not");
    if let Some(due) = header.due() {
        require!(data.has(&RowKey::expiry(due, row))?, "the expiry index lacks it");
    }
    let mut removal = Value::ABSENT;
    if let Some(id) = header.id {
        require!(id != LIBRARIES && id < data.catalog.next_id, "its id {id} was never given out");
        require!(
            !data.has(&PendingWork::DeadCollection.row(id))?,
            "its rows are on the garbage list"
        );
        removal = data.cold.get(&PendingWork::Removal.prefix().join(&[row]))?;
    }
    let parts = Parts::new(data.cold, data.seed, header.id, progress)?;
    value::verify(&parts, Stored { header, body, removal: removal.get(16..) })
}

fn expiry_row(data: Data<'_>, row: &RowKey) -> Result<(), Failure> {
    let mut fields = Fields(row.in_table());
    let due = fields.word()?;
    let keyspace = fields.u48()?;
    let key = key_row(data.seed, keyspace, fields.0);
    let is_right = if data.catalog.database_of(&key).is_some() {
        Header::parse(&data.cold.get(&key)?).is_some_and(|(header, _)| header.due() == Some(due))
    } else {
        data.is_garbage(&key)?
    };
    require!(is_right, "{}: the expiry index has a stray row for it", data.describe(&key));
    Ok(())
}

fn pending_work(data: Data<'_>, row: &RowKey, value: &[u8]) -> Result<(), Failure> {
    let subject = row.get(2..).unwrap_or_default();
    let is = |work: PendingWork| row.starts_with(&work.prefix());
    let is_sound = if is(PendingWork::DeadCollection)
        || is(PendingWork::Construction)
        || is(PendingWork::Staging)
        || is(PendingWork::Commit)
    {
        subject.len() == U48_LEN && subject != u48(LIBRARIES)
    } else if is(PendingWork::DeadKeyspace) {
        subject.len() == U48_LEN && !data.is_live(&Stretch::whole(Fields(subject).u48()?))
    } else if is(PendingWork::DeadSlots) {
        Stretch::from_work_row(row).is_some_and(|stretch| !data.is_live(&stretch))
    } else if is(PendingWork::Removal) {
        subject.len() > 2 * U48_LEN
            && subject[0] == Table::Keys as u8
            && value.len() >= 16
            && read_u64(value) <= read_u64(&value[8..])
    } else if is(PendingWork::Compaction) {
        subject.first().is_some_and(|table| usize::from(*table) < Table::ALL.len())
    } else {
        false
    };
    require!(
        is_sound,
        "the pending work {} is invalid, or would delete live data",
        quoted(&row[1..])
    );
    if is(PendingWork::DeadCollection) {
        release_external_elements(data, Fields(subject).u48()?)?;
    }
    Ok(())
}

fn stray_collections(data: Data<'_>, report: &mut Report<'_>) -> Result<(), Failure> {
    let progress = Progress::start("looking for stray rows", "rows", None);
    let prefix = Table::Elements.prefix();
    let mut last = LIBRARIES;
    each_row(data.cold, &prefix, |row, _| {
        progress.advance(1);
        let id = Fields(row.in_table()).u48()?;
        if std::mem::replace(&mut last, id) != id
            && !data.has(&owner_row(id))?
            && !data.has(&PendingWork::DeadCollection.row(id))?
        {
            report.problem(format_args!("collection {id} belongs to no key, and is not garbage"));
        }
        Ok(())
    })
}
