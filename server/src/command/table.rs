//! Finds a request's command.

use std::sync::LazyLock;

use foldhash::HashMap;
use thermocline_proto::request::Request;

use super::{Command, Error, Keyword, Outcome};
pub use crate::families::FAMILIES;

pub struct Family {
    /// Redis's name for the group, such as `sorted-set`.
    pub name: &'static str,
    pub title: &'static str,
    /// One list for each file of the family.
    pub commands: &'static [&'static [Command]],
}

impl Family {
    pub fn commands(&self) -> impl Iterator<Item = &'static Command> + use<> {
        self.commands.iter().copied().flatten()
    }
}

/// What a first word names. `COMMAND` is both a command and a container of subcommands.
#[derive(Default)]
struct Entry {
    command: Option<&'static Command>,
    subcommands: HashMap<Box<[u8]>, &'static Command>,
}

static TABLE: LazyLock<HashMap<Box<[u8]>, Entry>> = LazyLock::new(|| {
    let key = |name: &str| Box::from(&*Keyword::of(name.as_bytes()));
    let mut table = HashMap::<_, Entry>::default();
    for command in FAMILIES.iter().flat_map(Family::commands) {
        let replaced = match command.name.split_once('|') {
            Some((name, sub)) => {
                table.entry(key(name)).or_default().subcommands.insert(key(sub), command)
            }
            None => table.entry(key(command.name)).or_default().command.replace(command),
        };
        assert!(replaced.is_none(), "{} is declared twice", command.name);
    }
    table
});

/// The command that `request` names, if its number of arguments is one that the command declares.
#[inline]
pub fn resolve(request: Request<'_>) -> Outcome<&'static Command> {
    let name = Keyword::of(request.get(0).unwrap_or_default());
    let entry = TABLE.get(&*name).ok_or_else(|| unknown_command(request))?;
    let command = match request.get(1).filter(|_| !entry.subcommands.is_empty()) {
        Some(sub) => entry.subcommands.get(&*Keyword::of(sub)).copied().ok_or_else(|| {
            let after = format!("'. Try {} HELP.", String::from_utf8_lossy(&name));
            Error::quoting("ERR unknown subcommand '", &sub[..sub.len().min(QUOTED_MAX)], &after)
        })?,
        None => entry
            .command
            .ok_or_else(|| Error::arity_of(&String::from_utf8_lossy(&name).to_lowercase()))?,
    };
    let (len, declared) = (request.len(), command.arity.unsigned_abs() as usize);
    if len == declared || (command.arity < 0 && len > declared) {
        Ok(command)
    } else {
        Err(Error::arity_of(command.name))
    }
}

const QUOTED_MAX: usize = 128;

#[cold]
fn unknown_command(request: Request<'_>) -> Error {
    let quoted = |word: &[u8], room: usize| -> Vec<u8> {
        word.iter().copied().take_while(|byte| *byte != 0).take(room).collect()
    };
    let mut arguments = Vec::new();
    for argument in request.iter().skip(1) {
        let Some(room @ 1..) = QUOTED_MAX.checked_sub(arguments.len()) else { break };
        arguments.extend([&b"'"[..], &quoted(argument, room), b"' "].concat());
    }
    let name = quoted(request.get(0).unwrap_or_default(), QUOTED_MAX);
    let joint: &[u8] = if request.len() > 1 { b"', with args beginning with: " } else { b"'" };
    Error::Reply([b"ERR unknown command '", &name[..], joint, &arguments].concat().into())
}
