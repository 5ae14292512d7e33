//! Strings, and the bitmaps and HyperLogLogs that are stored as strings.

mod bitfield;
mod bitmap;
mod bounded;
mod conditions;
pub mod counters;
mod hyperloglog;
mod lcs;
mod ranges;
mod values;

use thermocline_proto::number::parse_i64;
use thermocline_storage::types::StringValue;
use thermocline_storage::{Entry, Kind};

use crate::settings::keyspace_events::Classes;
use crate::state::command::{Categories, DataType, Group, Outcome};

pub const GROUP: Group = Group {
    name: "string",
    title: "Strings",
    categories: Categories::STRING,
    commands: &[
        values::COMMANDS,
        conditions::COMMANDS,
        ranges::COMMANDS,
        counters::COMMANDS,
        bounded::COMMANDS,
        lcs::COMMANDS,
    ],
    primary_only: &[],
    data_type: Some(DataType { kind: Kind::String, event_class: Classes::STRING, encoding }),
};

pub const BITMAP_GROUP: Group = Group {
    name: "bitmap",
    title: "Bitmaps",
    categories: Categories::BITMAP,
    commands: &[bitmap::COMMANDS, bitfield::COMMANDS],
    primary_only: &[],
    data_type: None,
};

pub const HYPERLOGLOG_GROUP: Group = Group {
    name: "hyperloglog",
    title: "HyperLogLog",
    categories: Categories::HYPERLOGLOG,
    commands: &[hyperloglog::COMMANDS],
    primary_only: hyperloglog::PRIMARY_ONLY,
    data_type: None,
};

const LEN_MAX: u64 = 512 << 20;

/// Redis calls a string of up to this length `embstr`.
const EMBEDDED_LEN_MAX: usize = 44;

fn encoding(entry: Entry) -> Outcome<&'static str> {
    Ok(match StringValue::of(entry)?.inline_bytes() {
        Some(bytes) if parse_i64(bytes).is_some() => "int",
        Some(bytes) if bytes.len() <= EMBEDDED_LEN_MAX => "embstr",
        _ => "raw",
    })
}
