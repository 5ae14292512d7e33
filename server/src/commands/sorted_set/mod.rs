//! Sorted sets, and the geo indexes that are stored as sorted sets.

mod algebra;
pub mod geo;
mod listing;
mod members;
mod pop;
mod range;

use thermocline_storage::{Entry, Kind};

use crate::settings::keyspace_events::Classes;
use crate::state::command::{Categories, DataType, Group, Outcome};

pub const GROUP: Group = Group {
    name: "sorted-set",
    title: "Sorted sets",
    categories: Categories::SORTEDSET,
    commands: &[members::COMMANDS, range::COMMANDS, pop::COMMANDS, algebra::COMMANDS],
    primary_only: &[],
    data_type: Some(DataType { kind: Kind::SortedSet, event_class: Classes::SORTED_SET, encoding }),
};

fn encoding(entry: Entry) -> Outcome<&'static str> {
    Ok(if entry.is_sub_keyed() { "skiplist" } else { "listpack" })
}
