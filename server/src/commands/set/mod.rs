//! Sets.

mod algebra;
mod members;

use thermocline_storage::types::Set;
use thermocline_storage::{Entry, Kind};

use crate::settings::keyspace_events::Classes;
use crate::state::command::{Categories, DataType, Group, Outcome};

pub const GROUP: Group = Group {
    name: "set",
    title: "Sets",
    categories: Categories::SET,
    commands: &[members::COMMANDS, algebra::COMMANDS],
    primary_only: &[],
    data_type: Some(DataType { kind: Kind::Set, event_class: Classes::SET, encoding }),
};

fn encoding(entry: Entry) -> Outcome<&'static str> {
    if entry.is_sub_keyed() {
        return Ok("hashtable");
    }
    Ok(if Set::of(entry)?.is_in_numeric_order() { "intset" } else { "listpack" })
}
