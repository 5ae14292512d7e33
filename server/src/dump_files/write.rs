//! Writing a snapshot as an RDB.

use std::io::Write;

use anyhow::Result;
use thermocline_proto::rdb::{Version, Writer};
use thermocline_storage::types::value;
use thermocline_storage::{
    Cargo, Entry, Kind, Progress, Slice, Snapshot, Stop, TransferError, View, clock,
};

use super::explain;

/// What goes into an RDB. The default is all the data.
#[derive(Default)]
pub struct Contents {
    /// The aux fields, which are written before any data.
    pub aux: Vec<(&'static str, String)>,
    pub omits_keys: bool,
    pub omits_libraries: bool,
    /// Whether Valkey will read the file. It has its own format for the deadlines of hash fields.
    pub is_for_valkey: bool,
    /// The RDB version to write. If it is `None`, it is the oldest that will do.
    pub version: Option<Version>,
    /// Packed keys go as they are stored, to a node that has the same format.
    pub ships_rows: bool,
}

impl Contents {
    fn libraries(&self, snapshot: &Snapshot) -> Result<Vec<(Vec<u8>, Slice)>, Stop> {
        if self.omits_libraries { Ok(Vec::new()) } else { snapshot.libraries() }
    }

    /// The databases' numbers, and the number of keys in them all.
    fn databases(&self, snapshot: &Snapshot) -> (Vec<u32>, u64) {
        let databases: Vec<_> = snapshot.databases().filter(|_| !self.omits_keys).collect();
        let key_count = databases.iter().map(|(_, counts)| counts.keys).sum();
        (databases.into_iter().map(|(db, _)| db).collect(), key_count)
    }
}

/// What a server must have to load an RDB.
pub struct Needs {
    /// The oldest version that can hold the data.
    pub version: Version,
    /// The types that occur.
    pub kinds: Vec<Kind>,
}

/// This takes a pass over the keys.
pub fn find_needs(snapshot: &Snapshot, contents: &Contents) -> Result<Needs> {
    let libraries = contents.libraries(snapshot).map_err(explain)?;
    let (databases, key_count) = contents.databases(snapshot);
    let progress = Progress::start("choosing the RDB's version", "keys", Some(key_count));
    let mut version = if libraries.is_empty() { Version::OLDEST } else { Version::FOR_LIBRARIES };
    let mut kinds = Vec::new();
    for db in databases {
        let outcome = snapshot.each_key(db, |txn, entry| -> Result<(), Stop> {
            progress.advance(1);
            version = version.max(value::rdb_version(txn, &entry)?);
            kinds.extend(entry.kind().filter(|kind| !kinds.contains(kind)));
            Ok(())
        });
        outcome.map_err(explain)?;
    }
    if contents.is_for_valkey && version == Version::Redis74 {
        version = Version::Valkey9;
    }
    Ok(Needs { version, kinds })
}

/// Writes the data, and flushes.
pub fn write_rdb(snapshot: &Snapshot, contents: &Contents, out: impl Write) -> Result<()> {
    let version = match contents.version {
        Some(version) => version,
        None => find_needs(snapshot, contents)?.version,
    };
    write(snapshot, contents, version, out).map_err(explain)
}

fn write(
    snapshot: &Snapshot,
    contents: &Contents,
    version: Version,
    out: impl Write,
) -> Result<(), TransferError> {
    let libraries = contents.libraries(snapshot)?;
    let (databases, key_count) = contents.databases(snapshot);
    let progress = Progress::start("writing the RDB", "keys", Some(key_count));
    let mut writer = Writer::new(out, version)?;
    let usual = [
        ("redis-ver", crate::REDIS_VERSION.to_owned()),
        ("redis-bits", usize::BITS.to_string()),
        ("ctime", (clock() / 1000).to_string()),
    ];
    for (name, value) in usual.iter().chain(&contents.aux) {
        writer.aux(name.as_bytes(), value.as_bytes())?;
    }
    libraries.iter().try_for_each(|(_, source)| writer.library(source))?;
    let save = |writer: &mut Writer<_>, txn: &mut View<'_>, db, entry: Entry| {
        progress.advance(1);
        value::save(txn, &entry, writer.key(db, entry.name(), entry.deadline()))
    };
    for db in databases {
        if contents.ships_rows && db == 0 {
            snapshot.ship(|txn, cargo| match cargo {
                Cargo::Shipment { bytes, keys } => {
                    progress.advance(keys);
                    Ok(writer.shipment(bytes)?)
                }
                Cargo::Key(entry) => save(&mut writer, txn, db, entry),
            })?;
        } else {
            snapshot.each_key(db, |txn, entry| save(&mut writer, txn, db, entry))?;
        }
    }
    Ok(writer.finish().map(drop)?)
}
