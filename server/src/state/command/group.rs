//! Command groups: the sections of the command reference. Each data type has one.

use thermocline_storage::{Entry, Kind};

use super::{Categories, Command, Outcome};
use crate::settings::keyspace_events::Classes;

pub struct Group {
    /// Redis's name for the group, such as `sorted-set`.
    pub name: &'static str,
    /// Its heading in the command reference.
    pub title: &'static str,
    /// The ACL categories of those of its commands that do not declare their own.
    pub categories: Categories,
    /// One list for each file of the group.
    pub commands: &'static [&'static [Command]],
    /// The commands that only a primary may send: those that Redis 8 and Valkey 9 propagate, and
    /// that this server does not offer to clients.
    pub primary_only: &'static [Command],
    /// The type that the group's commands create. `None` if there is none, or if another group
    /// declares it, as the string group does for bitmaps.
    pub data_type: Option<DataType>,
}

/// What the server must know about a type, besides its commands.
pub struct DataType {
    pub kind: Kind,
    /// The class of its keyspace events.
    pub event_class: Classes,
    /// Names a value's encoding for `OBJECT ENCODING`, as Redis would.
    pub encoding: fn(Entry) -> Outcome<&'static str>,
}

impl Group {
    /// The commands that clients may send.
    pub fn commands(&self) -> impl Iterator<Item = &'static Command> + use<> {
        self.commands.iter().copied().flatten()
    }

    /// Whether each [`Kind`] is the type of exactly one of `groups`. It runs at compile time.
    pub const fn cover_every_kind(mut groups: &[Self]) -> bool {
        let mut is_covered = [false; Kind::ALL.len()];
        let mut count = 0;
        while let [group, rest @ ..] = groups {
            if let Some(DataType { kind, .. }) = group.data_type {
                if is_covered[kind as usize] {
                    return false;
                }
                is_covered[kind as usize] = true;
                count += 1;
            }
            groups = rest;
        }
        count == Kind::ALL.len()
    }
}
