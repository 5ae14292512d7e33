//! Command groups: the sections of the command reference.

use super::{Categories, Command};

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
}

impl Group {
    /// The commands that clients may send.
    pub fn commands(&self) -> impl Iterator<Item = &'static Command> + use<> {
        self.commands.iter().copied().flatten()
    }
}
