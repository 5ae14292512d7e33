//! The *working set*: a list of the hot tier's rows, hottest first, from which a server starts warm.
//!
//! A list is only a hint. It is never synced, and nothing in it is trusted. It is one zstd frame of
//! records, whose numbers are big-endian:
//!
//! ```text
//! kind (1) | number of the database, or id of the collection (6) | length (2) | name, or rest of the row's key
//! ```

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use foldhash::HashMap;

use crate::base::header::Header;
use crate::base::row::{Id, Table, U48_LEN, read_u48, u48};
use crate::base::units::KB;
use crate::engine::catalog::Catalog;
use crate::engine::store::Store;
use crate::hot::{Heat, Listed};

/// Rows with longer names are not listed, which bounds what one hold of the lock copies.
const NAME_LEN_MAX: usize = KB;
const LISTED_PER_HOLD: usize = 4096;

const LEVEL: i32 = 1;
/// Names lie in the order of their hashes, so a window larger than 64 KB would gain nothing.
const WINDOW_LOG: u32 = 16;

const KEY: u8 = 0;
const SUB_KEYED_KEY: u8 = 1;
const ELEMENT: u8 = 2;

/// Whose working set a list has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ListOf {
    Own,
    /// The server's primary, whose collections have other ids.
    Primary,
}

/// How long to wait before a list is saved or fetched again. A working set seldom changes much once a
/// server has run for a while.
pub fn list_interval(age: Duration) -> Duration {
    (age / 16).clamp(Duration::from_secs(1), Duration::from_secs(300))
}

/// What `INFO` tells of starting warm.
#[derive(Default)]
pub struct WarmStart {
    pub is_preloading: AtomicBool,
    pub preloaded_rows: AtomicU64,
    /// The rows in the latest list that this process has saved.
    pub listed_rows: AtomicU64,
    /// The lists that this process has received from primaries.
    pub received_lists: AtomicU64,
}

pub(crate) enum Listing<'a> {
    Key { db: u64, name: &'a [u8], is_sub_keyed: bool },
    Element { id: Id, rest: &'a [u8] },
}

/// A list that is being written. Dropping it leaves the earlier list in place.
pub struct ListDraft<'s> {
    store: &'s Store,
    file: File,
    len: u64,
    whose: ListOf,
}

impl ListDraft<'_> {
    pub fn publish(self) -> io::Result<()> {
        fs::rename(self.store.draft_path(self.whose), self.store.list_path(self.whose))?;
        let is_received = self.whose == ListOf::Primary;
        self.store.warm_start.received_lists.fetch_add(is_received.into(), Relaxed);
        Ok(())
    }
}

impl Write for ListDraft<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // A hint must not take from the disk's reserve.
        self.len += bytes.len() as u64;
        if self.store.disk().shortfall(self.len).is_some() {
            return Err(ErrorKind::StorageFull.into());
        }
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for ListDraft<'_> {
    fn drop(&mut self) {
        // There is none if it was published.
        let _ = fs::remove_file(self.store.draft_path(self.whose));
    }
}

impl Store {
    pub(crate) fn list_path(&self, whose: ListOf) -> PathBuf {
        self.path().join(match whose {
            ListOf::Own => "WORKING_SET",
            ListOf::Primary => "PRIMARY_WORKING_SET",
        })
    }

    fn draft_path(&self, whose: ListOf) -> PathBuf {
        self.list_path(whose).with_extension("new")
    }

    /// Only one draft of each list may exist at a time.
    pub fn draft_list(&self, whose: ListOf) -> io::Result<ListDraft<'_>> {
        Ok(ListDraft { store: self, file: File::create(self.draft_path(whose))?, len: 0, whose })
    }

    pub fn open_list(&self, whose: ListOf) -> io::Result<Option<File>> {
        match File::open(self.list_path(whose)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            file => file.map(Some),
        }
    }

    /// Saves the server's own list, unless `should_stop` says so before it is whole.
    pub(crate) fn save_list(&self, mut should_stop: impl FnMut() -> bool) -> io::Result<()> {
        let mut encoder = zstd::Encoder::new(self.draft_list(ListOf::Own)?, LEVEL)?;
        encoder.include_checksum(true)?;
        encoder.window_log(WINDOW_LOG)?;
        let databases = databases_by_keyspace(self.look().catalog());
        let (mut records, mut rows) = (Vec::new(), 0);
        for heat in Heat::HOTTEST_FIRST {
            let mut cursor = Some(0);
            while let Some(from) = cursor {
                if should_stop() {
                    return Ok(());
                }
                cursor = self.look().hot().list(from, LISTED_PER_HOLD, |row| {
                    if row.heat() == heat && encode(&row, &databases, &mut records) {
                        rows += 1;
                    }
                });
                encoder.write_all(&records)?;
                records.clear();
            }
        }
        encoder.finish()?.publish()?;
        self.warm_start.listed_rows.store(rows, Relaxed);
        Ok(())
    }
}

/// A slot's old rows may still be held after it has left a keyspace. Listing their names does no harm.
fn databases_by_keyspace(catalog: &Catalog) -> HashMap<Id, u32> {
    let of_slots = catalog.slots.iter().flat_map(|slots| slots.map.keyspaces());
    let of_databases = catalog.databases.iter().map(|it| (it.keyspace, it.number));
    of_databases.chain(of_slots.map(|keyspace| (keyspace, 0))).collect()
}

/// Appends a row's record, if the row is worth listing. `databases` gives each keyspace's number.
fn encode(row: &Listed<'_>, databases: &HashMap<Id, u32>, records: &mut Vec<u8>) -> bool {
    let (identity, stored) = row.row();
    if stored.is_empty() || identity.tail.len() > NAME_LEN_MAX {
        return false;
    }
    let (kind, owner) = if identity.table() == Table::Elements {
        (ELEMENT, identity.owner())
    } else {
        let Some(db) = databases.get(&identity.owner()) else { return false };
        // A compressed row has no header to parse, but that of a sub-keyed key is never compressed.
        let is_sub_keyed = Header::parse(stored).is_some_and(|(header, _)| header.id.is_some());
        (if is_sub_keyed { SUB_KEYED_KEY } else { KEY }, u64::from(*db))
    };
    records.push(kind);
    records.extend_from_slice(&u48(owner));
    records.extend_from_slice(&(identity.tail.len() as u16).to_be_bytes());
    records.extend_from_slice(identity.tail);
    true
}

pub(crate) struct ListReader {
    records: BufReader<zstd::Decoder<'static, BufReader<File>>>,
    tail: Vec<u8>,
}

impl ListReader {
    pub fn new(file: File) -> io::Result<Self> {
        let mut decoder = zstd::Decoder::new(file)?;
        decoder.window_log_max(WINDOW_LOG)?;
        Ok(Self { records: BufReader::new(decoder), tail: Vec::new() })
    }

    pub fn next(&mut self) -> io::Result<Option<Listing<'_>>> {
        if self.records.fill_buf()?.is_empty() {
            return Ok(None);
        }
        let mut head = [0; 1 + U48_LEN + 2];
        self.records.read_exact(&mut head)?;
        let [kind, owner @ .., high, low] = head;
        let (owner, len) = (read_u48(&owner), usize::from(u16::from_be_bytes([high, low])));
        if kind > ELEMENT || len > NAME_LEN_MAX {
            return Err(ErrorKind::InvalidData.into());
        }
        self.tail.resize(len, 0);
        self.records.read_exact(&mut self.tail)?;
        Ok(Some(match kind {
            ELEMENT => Listing::Element { id: owner, rest: &self.tail },
            _ => Listing::Key { db: owner, name: &self.tail, is_sub_keyed: kind == SUB_KEYED_KEY },
        }))
    }
}
