//! Bloom filters, as RedisBloom has them.

mod inspection;
mod items;

use thermocline_storage::types::Bloom;
use thermocline_storage::{Kind, View};

use crate::settings::keyspace_events::Classes;
use crate::state::command::{Categories, DataType, Error, Group, Outcome};

pub const GROUP: Group = Group {
    name: "bf",
    title: "Bloom filters",
    categories: Categories::BLOOM,
    commands: &[items::COMMANDS, inspection::COMMANDS],
    primary_only: &[],
    data_type: Some(DataType {
        kind: Kind::Bloom,
        event_class: Classes::MODULE,
        encoding: |_| Ok("raw"),
    }),
};

const NOT_FOUND: Error = Error::fixed("ERR not found");
const TOO_LARGE: Error = Error::fixed("ERR could not create filter: it would be over 64 GB");

fn open_existing(view: &mut View<'_>, key: &[u8]) -> Outcome<Bloom> {
    Bloom::of(view.open(key)?)?.ok_or(NOT_FOUND)
}
