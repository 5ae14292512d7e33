//! Why something was not allowed, and how a client is told.

use crate::state::command::{Command, Error};

/// What was denied, in the order in which a request is checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    Auth,
    Command,
    Key,
    Channel,
}

impl Reason {
    pub fn name(self) -> &'static str {
        match self {
            Self::Auth => "auth",
            Self::Command => "command",
            Self::Key => "key",
            Self::Channel => "channel",
        }
    }
}

/// How a request came to be checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Occasion {
    /// The request has just arrived, or was blocked and can now be served.
    Request,
    /// The request is about to be queued after `MULTI`.
    Queueing,
    Exec,
    Script,
}

#[derive(Clone, Copy)]
pub struct Denial<'a> {
    pub reason: Reason,
    /// How many of the request's keys, or channels, were allowed before this one.
    pub place: usize,
    /// The name of the command, key or channel.
    pub object: &'a [u8],
}

impl Denial<'_> {
    pub fn of_command(command: &Command) -> Self {
        Self { reason: Reason::Command, place: 0, object: command.name.as_bytes() }
    }

    /// Describes the denial in the words of `ACL DRYRUN`, which name the key or channel.
    pub fn describe(&self, username: &[u8]) -> Vec<u8> {
        let verb: &[u8] = if self.reason == Reason::Command { b"run" } else { b"access" };
        let object = self.object;
        let noun = self.reason.name().as_bytes();
        [b"User ", username, b" has no permissions to ", verb, b" the '", object, b"' ", noun]
            .concat()
    }

    pub fn error(&self, username: &[u8], occasion: Occasion) -> Error {
        let noun = self.reason.name();
        let text = match (occasion, self.reason) {
            (Occasion::Exec, reason) => format!(
                "ACLs rules changed between the moment the transaction was accumulated and the \
                 EXEC call. This command is no longer allowed for the following reason: no \
                 permission to {}",
                match reason {
                    Reason::Key => "touch the specified keys",
                    Reason::Channel => "access one of the channels used as arguments",
                    _ => "execute the command or subcommand",
                }
            )
            .into(),
            (_, Reason::Command) => self.describe(username),
            _ => format!("No permissions to access a {noun}").into(),
        };
        let code =
            if occasion == Occasion::Script { "ERR ACL failure in script: " } else { "NOPERM " };
        Error::Reply([code.as_bytes(), &text].concat().into())
    }
}
