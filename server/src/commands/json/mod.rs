//! JSON documents, as RedisJSON has them.

mod arrays;
mod inspection;
mod matches;
mod reply;
mod scalars;
mod values;

use thermocline_proto::json;
use thermocline_proto::json::path::Path;
use thermocline_storage::types::json::{EditError, Json};
use thermocline_storage::{Kind, View};

use crate::settings::keyspace_events::Classes;
use crate::state::command::{Args, Categories, DataType, Error, Group, Outcome};

pub const GROUP: Group = Group {
    name: "json",
    title: "JSON",
    categories: Categories::JSON,
    commands: &[values::COMMANDS, inspection::COMMANDS, scalars::COMMANDS, arrays::COMMANDS],
    primary_only: &[],
    data_type: Some(DataType {
        kind: Kind::Json,
        event_class: Classes::MODULE,
        encoding: |_| Ok("raw"),
    }),
};

const NO_KEY: &str = "ERR could not perform this operation on a key that doesn't exist";
const NO_PATH: &str = "ERR Path does not exist";
const NO_ARRAY: &str = "ERR Path does not exist or not an array";
const NOT_STRING: &str = "WRONGTYPE wrong type of path value - expected string";

impl From<json::Error> for Error {
    #[cold]
    fn from(error: json::Error) -> Self {
        format!("ERR {error}").into()
    }
}

impl From<EditError> for Error {
    #[inline]
    fn from(error: EditError) -> Self {
        match error {
            EditError::Stop(stop) => stop.into(),
            EditError::Refused(error) => error.into(),
        }
    }
}

#[inline]
fn parse_path<'a>(view: &mut View<'_>, argument: &'a [u8]) -> Outcome<Path<'a>> {
    view.spend(argument.len() as u64 / 8)?;
    Ok(Path::parse(argument)?)
}

/// Reads a last argument, which is a path and may be left out.
fn optional_path<'a>(view: &mut View<'_>, mut args: Args<'a>) -> Outcome<Path<'a>> {
    match args.len() {
        0 => Ok(Path::legacy_root()),
        1 => parse_path(view, args.bytes()?),
        _ => Err(Error::Arity),
    }
}

#[inline]
fn open_existing(view: &mut View<'_>, key: &[u8]) -> Outcome<Json> {
    let document = Json::open(view, key)?;
    if document.exists() { Ok(document) } else { Err(NO_KEY.into()) }
}
