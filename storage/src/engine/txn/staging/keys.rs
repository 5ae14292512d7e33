//! Sorts the key rows of a staged load, which come in any order, and writes them as table files.
//!
//! One thread sorts while the load goes on reading. Compressing costs the most, so the positions are
//! divided among *lanes*, each of which has a sorter and then writes its files on a thread of its own.
//!
//! ```text
//! a record's key:  place (2) | the row's key on disk, without its keyspace | the rest of a long key
//! ```
//!
//! The *place* is the index of the key's database in the load. It sorts as the keyspace does, and
//! leaves room for the position in the sorter's leading word.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, SyncSender};
use std::thread::{self, JoinHandle};

use thermocline_proto::schema::Database;
use thermocline_proto::slot::SlotSet;

use crate::base::disk_key::{self, ABBREVIATED_LEN};
use crate::base::error::{Failure, Result};
use crate::base::header::Header;
use crate::base::kind::Kind;
use crate::base::progress::Progress;
use crate::base::row::{HASH_BITS, RowKey, Table, U48_LEN, Value, read_u48, u48};
use crate::base::units::{KB, MB};
use crate::cold::Tables;
use crate::compression::is_compressed;
use crate::engine::slot_table::KeyCounts;
use crate::engine::sorter::{Sorted, Sorter};
use crate::engine::store::Store;

/// Within the data directory, for table files that are being written.
const DRAFTS_FOLDER: &str = "staging";

const LANES_MAX: usize = 4;

/// About the memory that a lane needs to write a table file.
const LANE_MEMORY: usize = 4 * MB;

const PARCEL_BYTES: usize = 128 * KB;

/// Records on their way to the sorting thread.
#[derive(Default)]
struct Parcel {
    bytes: Vec<u8>,
    /// The lengths of each record's key and value.
    lengths: Vec<(usize, usize)>,
}

pub(super) struct Keys {
    parcel: Parcel,
    /// Absent until the first key.
    sorting: Option<Sorting>,
    directory: PathBuf,
    budget: usize,
    /// The slots that the lanes divide evenly among them.
    slots: SlotSet,
    /// The bytes of all rows so far, and of those that came compressed.
    bytes: usize,
    compressed_bytes: usize,
}

struct Sorting {
    parcels: SyncSender<Parcel>,
    lanes: JoinHandle<Result<Vec<Sorter>>>,
}

impl Sorting {
    fn start(directory: PathBuf, budget: usize, slots: &SlotSet) -> Result<Self> {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let count = cores.min(budget / LANE_MEMORY).clamp(1, LANES_MAX);
        let firsts = slots.iter().step_by(slots.len().div_ceil(count).max(1));
        let starts = Vec::from_iter(firsts.skip(1).map(|slot| u64::from(slot) << HASH_BITS));
        // The channel holds enough parcels for the load to go on reading while a sorter spills.
        let (parcels, received) = mpsc::sync_channel::<Parcel>(budget / 4 / PARCEL_BYTES);
        let sort = move || {
            let mut lanes: Vec<_> =
                (0..count).map(|_| Sorter::with_budget(budget / count)).collect();
            for Parcel { bytes, lengths } in received {
                let mut rest = &bytes[..];
                for (key_len, value_len) in lengths {
                    let (key, value) = rest[..key_len + value_len].split_at(key_len);
                    let position = read_u48(&key[2..]);
                    let lane = starts.partition_point(|start| *start <= position);
                    lanes[lane].push_off_the_lock(&directory, &[key], value)?;
                    rest = &rest[key_len + value_len..];
                }
            }
            Ok(lanes)
        };
        let lanes = thread::Builder::new().name("staging".into()).spawn(sort);
        Ok(Self { parcels, lanes: lanes.map_err(Failure::new)? })
    }

    fn end(self) -> Result<Vec<Sorter>> {
        drop(self.parcels);
        self.lanes.join().expect("a panic ends the process")
    }
}

impl Keys {
    pub fn new(directory: &Path, budget: usize, slots: SlotSet) -> Self {
        let directory = directory.to_owned();
        Self {
            parcel: Parcel::default(),
            sorting: None,
            directory,
            budget,
            slots,
            bytes: 0,
            compressed_bytes: 0,
        }
    }

    #[inline]
    pub fn push(&mut self, place: u16, row: &RowKey, value: &[u8]) -> Result<()> {
        self.bytes += row.len() + value.len();
        self.compressed_bytes += if is_compressed(Table::Keys, value) { value.len() } else { 0 };
        let Parcel { bytes, lengths } = &mut self.parcel;
        let start = bytes.len();
        bytes.extend_from_slice(&place.to_be_bytes());
        bytes.extend_from_slice(&row.disk_key()[U48_LEN..]);
        bytes.extend_from_slice(disk_key::rest(row.in_table()));
        lengths.push((bytes.len() - start, value.len()));
        bytes.extend_from_slice(value);
        if bytes.len() + size_of_val(&lengths[..]) >= PARCEL_BYTES { self.send() } else { Ok(()) }
    }

    fn send(&mut self) -> Result<()> {
        let start = || Sorting::start(self.directory.clone(), self.budget, &self.slots);
        let sorting = self.sorting.take().map_or_else(start, Ok)?;
        let next = Parcel {
            bytes: Vec::with_capacity(PARCEL_BYTES),
            lengths: Vec::with_capacity(self.parcel.lengths.len()),
        };
        // The thread hangs up only when it fails.
        if sorting.parcels.send(std::mem::replace(&mut self.parcel, next)).is_err() {
            return sorting.end().map(drop);
        }
        self.sorting = Some(sorting);
        Ok(())
    }

    /// Adds the keys and their deadlines to the cold tier, and counts them in `databases`. Those of
    /// database 0 are also counted in `slot_counts`.
    pub fn write(
        mut self,
        store: &Store,
        databases: &mut [Database],
        slot_counts: &mut [KeyCounts],
        may_hide_deadlines: bool,
    ) -> Result<()> {
        self.send()?;
        let sorters = self.sorting.map_or(Ok(Vec::new()), Sorting::end)?;
        let (len, budget) = (sorters.iter().map(Sorter::len).sum(), store.state().budget());
        let folder = self.directory.join(DRAFTS_FOLDER);
        fs::create_dir_all(&folder).map_err(Failure::at(&folder))?;
        let mut options = store.cold.table_options(Table::Keys, len, budget)?;
        // Blocks of such rows would not shrink enough to stay compressed.
        if self.compressed_bytes > self.bytes / 3 * 2 {
            options.set_bottommost_compression_type(rocksdb::DBCompressionType::None);
        }
        let lane = &Lane {
            store,
            databases,
            may_hide_deadlines,
            options,
            progress: Progress::start("writing the loaded keys", "keys", Some(len)),
            sorting_budget: self.budget / 2 / sorters.len().max(1),
        };
        let counts = thread::scope(|scope| {
            let start = |(index, keys)| {
                let draft =
                    Draft(folder.join(format!("{}-{index}.sst", lane.databases[0].keyspace)));
                let thread = thread::Builder::new().name("staging".into());
                thread.spawn_scoped(scope, move || lane.write(keys, draft)).map_err(Failure::new)
            };
            let threads: Vec<_> = sorters.into_iter().enumerate().map(start).collect();
            let ends = threads.into_iter().map(|it| it?.join().expect("a panic ends the process"));
            ends.collect::<Result<Vec<_>>>()
        })?;
        for Counts { by_place, by_slot } in counts {
            for (database, counts) in databases.iter_mut().zip(by_place) {
                database.keys += counts.keys;
                database.expiring_keys += counts.expiring_keys;
            }
            slot_counts.iter_mut().zip(by_slot).for_each(|(total, more)| *total += more);
        }
        Ok(())
    }
}

/// The keys that one lane has written.
struct Counts {
    by_place: Vec<KeyCounts>,
    /// Those of database 0.
    by_slot: Vec<KeyCounts>,
}

/// What every lane works with.
struct Lane<'a> {
    store: &'a Store,
    databases: &'a [Database],
    /// Rows that came compressed may have deadlines.
    may_hide_deadlines: bool,
    options: rocksdb::Options,
    progress: Progress,
    sorting_budget: usize,
}

impl Lane<'_> {
    fn write(&self, keys: Sorter, draft: Draft) -> Result<Counts> {
        const KEYS_PER_ADVANCE: u64 = 1024;
        let (directory, by_place) =
            (self.store.path(), vec![KeyCounts::default(); self.databases.len()]);
        let mut counts = Counts { by_place, by_slot: KeyCounts::by_slot() };
        let check_space = |bytes| self.store.check_space(bytes);
        let budget = self.store.state().budget();
        let mut tables = Tables::new(
            &self.store.cold,
            budget,
            &check_space,
            Table::Keys,
            &self.options,
            &draft.0,
        );
        let (mut keys, mut dues) =
            (keys.finish_in(directory)?, Sorter::with_budget(self.sorting_budget));
        let (mut row, mut previous) = (Vec::new(), Vec::new());
        while let Some((key, value)) = keys.next_record()? {
            let (place, rest) = (usize::from(u16::from_be_bytes([key[0], key[1]])), &key[2..]);
            let keyspace = u48(self.databases[place].keyspace);
            std::mem::swap(&mut row, &mut previous);
            row.clear();
            [&keyspace, rest].iter().for_each(|part| row.extend_from_slice(part));
            let (stored, left_out) = row.split_at(row.len().min(ABBREVIATED_LEN));
            let key = RowKey::from_disk(Table::Keys, stored, left_out);
            let name = key.key_name();
            if row == previous {
                let name = name[..name.len().min(100)].escape_ascii();
                return Err(Failure::new(format_args!("key \"{name}\" comes twice")).into());
            }
            let in_place = &mut counts.by_place[place];
            if in_place.keys == 0 {
                // A file that went on into this keyspace would overlap those of other lanes.
                tables.end_file()?;
            }
            tables.put(&key, value)?;
            let header = self.header(value)?;
            *in_place += KeyCounts::of(header);
            if self.databases[place].number == 0 {
                counts.by_slot[usize::from(key.slot())] += KeyCounts::of(header);
            }
            if let Some(due) = header.due() {
                dues.push_off_the_lock(directory, &[&due.to_be_bytes(), &keyspace, name], &[])?;
            }
            if in_place.keys.is_multiple_of(KEYS_PER_ADVANCE) {
                self.progress.advance(KEYS_PER_ADVANCE);
            }
        }
        tables.end_file()?;
        drop(keys);
        // The expiry rows are written last, since after a failure the sweeper can find them only
        // through their keys.
        self.write_expiry_index(dues.finish_in(directory)?).map(|()| counts)
    }

    /// A row's header, or one with the same deadlines.
    fn header(&self, stored: &[u8]) -> Result<Header, Failure> {
        if !is_compressed(Table::Keys, stored) {
            Ok(Header::read(stored).0)
        } else if self.may_hide_deadlines {
            let plain = self.store.cold.dictionaries().plain(Table::Keys, stored)?;
            Ok(Header::parse(&plain).ok_or_else(|| Failure::new("a shipped key is damaged"))?.0)
        } else {
            Ok(Header::new(Kind::String, None))
        }
    }

    /// Writes the expiry rows in batches. Table files will not do, as their range overlaps live
    /// rows.
    fn write_expiry_index(&self, mut dues: Sorted) -> Result<()> {
        let cold = &self.store.cold;
        let (index, mut batch) = (Table::Expiry.prefix(), cold.batch(0));
        while let Some((key, _)) = dues.next_record()? {
            batch.put(&index.join(&[key]), &Value::MARK);
            if batch.size() > MB / 2 {
                self.store.check_space(batch.size() as u64)?;
                cold.pace();
                std::mem::replace(&mut batch, cold.batch(0)).commit()?;
            }
        }
        Ok(batch.commit()?)
    }
}

/// The path of a table file that is being written. Dropping this deletes any file left there.
struct Draft(PathBuf);

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

/// At start-up, removes the table files that a crash left unfinished.
pub(crate) fn remove_staging_folder(directory: &Path) -> Result<(), Failure> {
    let drafts = directory.join(DRAFTS_FOLDER);
    if drafts.exists() { fs::remove_dir_all(&drafts).map_err(Failure::at(&drafts)) } else { Ok(()) }
}
