//! A snapshot as an RDB.

use std::io::Write;

use anyhow::Result;
use thermocline_proto::rdb::{Version, Writer};
use thermocline_storage::{Progress, Snapshot, Stop, TransferError, clock};

use super::explain;

/// What goes into an RDB. The default is all the data.
#[derive(Default)]
pub struct Contents {
    /// These come before any data.
    pub aux: Vec<(&'static str, String)>,
    pub omits_keys: bool,
    pub omits_libraries: bool,
    /// Valkey has a format of its own for the deadlines of hash fields.
    pub is_for_valkey: bool,
}

/// Writes the oldest version that holds the data, and flushes. It takes a pass over the keys to find
/// that version, before the first byte.
pub fn write_rdb(snapshot: &Snapshot, contents: &Contents, out: impl Write) -> Result<()> {
    write(snapshot, contents, out).map_err(explain)
}

fn write(snapshot: &Snapshot, contents: &Contents, out: impl Write) -> Result<(), TransferError> {
    let libraries = if contents.omits_libraries { Vec::new() } else { snapshot.libraries()? };
    let databases: Vec<_> = snapshot.databases().filter(|_| !contents.omits_keys).collect();
    let key_count = Some(databases.iter().map(|(_, counts)| counts.keys).sum());

    let progress = Progress::start("choosing the RDB's version", "keys", key_count);
    let mut version = if libraries.is_empty() { Version::OLDEST } else { Version::FOR_LIBRARIES };
    for (db, _) in &databases {
        snapshot.each_key(*db, |txn, entry| -> Result<(), Stop> {
            progress.advance(1);
            entry.rdb_version(txn).map(|needed| version = version.max(needed))
        })?;
    }
    if contents.is_for_valkey && version >= Version::Redis74 {
        version = Version::Valkey9;
    }
    drop(progress);

    let progress = Progress::start("writing the RDB", "keys", key_count);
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
    for (db, _) in &databases {
        snapshot.each_key(*db, |txn, entry| {
            progress.advance(1);
            entry.save(txn, writer.key(*db, entry.name(), entry.deadline()))
        })?;
    }
    Ok(writer.finish().map(drop)?)
}
