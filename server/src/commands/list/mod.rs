//! Lists.

mod batches;
mod blocking;
mod elements;
mod ends;

use thermocline_storage::{Entry, Kind};

use crate::settings::keyspace_events::Classes;
use crate::state::command::{Categories, DataType, Group, Outcome};

pub const GROUP: Group = Group {
    name: "list",
    title: "Lists",
    categories: Categories::LIST,
    commands: &[ends::COMMANDS, elements::COMMANDS, blocking::COMMANDS, batches::COMMANDS],
    primary_only: &[],
    data_type: Some(DataType { kind: Kind::List, event_class: Classes::LIST, encoding }),
};

fn encoding(entry: Entry) -> Outcome<&'static str> {
    Ok(if entry.is_sub_keyed() { "quicklist" } else { "listpack" })
}
