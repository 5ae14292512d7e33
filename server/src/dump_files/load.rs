//! Loading an RDB, which replaces the store's data completely or not at all.

use std::io::BufRead;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use thermocline_proto::rdb::{Reader, Record};
use thermocline_proto::slot::{SlotSet, key_slot};
use thermocline_storage::types::value;
use thermocline_storage::{
    Locked, LockedTxn, RoleChange, Staged, Staging, Stop, Store, Txn, clock, libraries,
};

use super::explain;
use crate::scripting::Scripting;
use crate::settings::Settings;
use crate::state::command::Error;

/// Limits on the number and size of the aux fields that are kept. Others are skipped, since old
/// versions of Redis store scripts in aux fields.
const AUX_FIELDS_MAX: usize = 64;
const AUX_BYTES_MAX: usize = 1024;

/// What becomes of keys whose deadlines have passed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Expired {
    Drop,
    /// Keep them, because commands will be replayed that first ran while those keys were alive.
    Keep,
}

/// New data that is whole and on the disk, but that nobody can see. Dropping it discards it.
pub struct Loaded {
    staged: Staged,
    /// The name and the source of each function library.
    libraries: Vec<(Vec<u8>, Vec<u8>)>,
    aux: Vec<(Vec<u8>, Vec<u8>)>,
    pub expired_keys: u64,
}

/// Takes the RDB's bytes from `input`, and none that follow them.
pub fn load_rdb(
    store: &Arc<Store>,
    settings: &Settings,
    input: impl BufRead,
    expired: Expired,
) -> Result<Loaded> {
    load(store, settings, Reader::open(input)?, expired, &SlotSet::all())
}

/// Loads a copy of `slots` from a Redis Cluster, passing over any other keys, or from a node of this one.
pub fn load_slots(
    store: &Arc<Store>,
    settings: &Settings,
    input: impl BufRead,
    slots: &SlotSet,
    is_from_node: bool,
) -> Result<Loaded> {
    let mut reader = Reader::open(input)?;
    if is_from_node {
        reader.accept_shipments();
    }
    load(store, settings, reader, Expired::Keep, slots)
}

fn load(
    store: &Arc<Store>,
    settings: &Settings,
    mut reader: Reader<impl BufRead>,
    expired: Expired,
    slots: &SlotSet,
) -> Result<Loaded> {
    let mut staging = Staging::of_slots(store, slots.clone());
    let is_partial = *slots != SlotSet::all();
    let (mut libraries, mut aux, mut expired_keys) = (Vec::new(), Vec::new(), 0);
    let scripting = Scripting::default();
    let now = clock();
    while let Some(record) = reader.next_record()? {
        match record {
            Record::Aux { name, value } => {
                if aux.len() < AUX_FIELDS_MAX && name.len() + value.len() <= AUX_BYTES_MAX {
                    aux.push((name, value));
                }
            }
            Record::Library(source) => {
                let name = scripting.with_functions(settings, |it| it.vet(&source));
                libraries.push((name.map_err(|error| refused(&source, error))?, source));
            }
            Record::Shipment(bytes) => staging.add_shipment(&bytes).map_err(explain)?,
            Record::Key { deadline: Some(at), .. } if expired == Expired::Drop && at < now => {
                expired_keys += 1;
            }
            Record::Key { name, .. } if is_partial && !slots.contains(key_slot(&name)) => {}
            Record::Key { db, name, deadline, value } => staging
                .add(db, &name, |txn, mut entry| value::load(txn, &mut entry, value, deadline))
                .map_err(explain)?,
        }
    }
    Ok(Loaded { staged: staging.finish().map_err(explain)?, libraries, aux, expired_keys })
}

fn refused(source: &[u8], error: Error) -> anyhow::Error {
    let heading = source[..source.len().min(100)].split(|byte| *byte == b'\n').next();
    let reason = match error {
        Error::Reply(text) => text.escape_ascii().to_string(),
        other => format!("{other:?}"),
    };
    anyhow!("cannot load the library \"{}\": {reason}", heading.unwrap_or_default().escape_ascii())
}

impl Loaded {
    pub fn nothing(store: &Arc<Store>) -> Result<Self> {
        let staged = Staging::new(store).finish().map_err(explain)?;
        Ok(Self { staged, libraries: Vec::new(), aux: Vec::new(), expired_keys: 0 })
    }

    pub fn aux(&self, name: &str) -> Option<&[u8]> {
        self.aux.iter().find(|(known, _)| known == name.as_bytes()).map(|(_, value)| &**value)
    }

    pub fn key_count(&self) -> u64 {
        self.staged.key_count()
    }

    /// The keys, and the sources of the function libraries.
    pub fn into_parts(self) -> (Staged, Vec<Vec<u8>>) {
        (self.staged, self.libraries.into_iter().map(|(_, source)| source).collect())
    }

    /// Commits data that did not come from a primary, and ends the replication stream so that no
    /// replica can resume it. No client may be served meanwhile.
    pub fn adopt(self, store: &Store) -> Result<()> {
        let end_stream = |txn: &mut Txn<'_>| {
            txn.replication().change_role(RoleChange::End);
            Ok(())
        };
        self.commit(store, end_stream).map(drop)
    }

    /// Replaces every database and library, in one transaction with `more`. The lock is returned
    /// still held, for [`crate::state::server::Server::after_commit`].
    pub fn commit(
        self,
        store: &Store,
        more: impl FnOnce(&mut Txn<'_>) -> Result<(), Stop>,
    ) -> Result<Locked<'_>> {
        let swap_libraries = |txn: &mut LockedTxn<'_>| {
            for (name, _) in libraries::all(txn)? {
                libraries::set(txn, &name, None)?;
            }
            for (name, source) in &self.libraries {
                libraries::set(txn, name, Some(source))?;
            }
            more(txn)
        };
        self.staged.commit(store, swap_libraries).map_err(explain)
    }
}
