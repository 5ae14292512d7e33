//! Hashes.

mod combined;
pub mod expiry;
mod fields;

use thermocline_storage::types::Hash;
use thermocline_storage::{Entry, Kind};

use crate::settings::keyspace_events::Classes;
use crate::state::command::{Categories, DataType, Group, Outcome};

pub const GROUP: Group = Group {
    name: "hash",
    title: "Hashes",
    categories: Categories::HASH,
    commands: &[fields::COMMANDS, expiry::COMMANDS, combined::COMMANDS],
    primary_only: &[],
    data_type: Some(DataType { kind: Kind::Hash, event_class: Classes::HASH, encoding }),
};

fn encoding(entry: Entry) -> Outcome<&'static str> {
    Ok(match entry.element_deadline() {
        _ if Hash::of(entry)?.has_outgrown_listpack() => "hashtable",
        Some(_) => "listpackex",
        None => "listpack",
    })
}
