//! The command table, which finds a request's command. Start-up fills it with [`declare`].

use std::sync::OnceLock;

use foldhash::HashMap;
use thermocline_proto::request::Request;
use thermocline_storage::Kind;

use super::secrets::may_hold_secrets;
use super::{Command, DataType, Error, Flags, Group, Name, Outcome, renames};
use crate::settings::Settings;

/// What a first word names. `COMMAND` is both a command and a container of subcommands.
#[derive(Default)]
pub struct Entry {
    pub command: Option<&'static Command>,
    pub subcommands: HashMap<&'static Name, &'static Command>,
}

type Table = HashMap<&'static Name, Entry>;

/// What the groups declare.
struct Declarations {
    groups: &'static [Group],
    /// The commands that clients may send, by [`Command::index`].
    commands: Vec<Command>,
    primary_only: Vec<Command>,
}

static DECLARATIONS: OnceLock<Declarations> = OnceLock::new();

/// The commands by the names that clients use, after `rename-command`.
static TABLE: OnceLock<Table> = OnceLock::new();

/// Makes the commands of `groups` known. It must be called before anything else here.
pub fn declare(groups: &'static [Group]) {
    DECLARATIONS.get_or_init(|| {
        let mut commands = Vec::new();
        let mut primary_only = Vec::new();
        for group in groups {
            for command in group.commands() {
                let index =
                    u16::try_from(commands.len()).expect("there are a few hundred commands");
                let subjects = command.subjects.or(Some(group.categories));
                commands.push(Command { index, subjects, group: group.name, ..*command });
            }
            primary_only.extend(group.primary_only.iter().map(|it| it.flags(Flags::PRIMARY_ONLY)));
        }
        Declarations { groups, commands, primary_only }
    });
}

fn declarations() -> &'static Declarations {
    DECLARATIONS.get().expect("the commands are declared at start-up")
}

/// Every command that clients may send, whatever it was renamed to.
pub fn all() -> &'static [Command] {
    &declarations().commands
}

pub fn data_type(kind: Kind) -> &'static DataType {
    let mut types = declarations().groups.iter().filter_map(|group| group.data_type.as_ref());
    types.find(|data_type| data_type.kind == kind).expect("every kind has a group")
}

/// The commands by their declared names.
fn declared() -> Table {
    let key = |name: &'static str| Name::of(name.as_bytes());
    let mut table = HashMap::<_, Entry>::default();
    for command in all() {
        let replaced = match command.name.split_once('|') {
            Some((name, sub)) => {
                table.entry(key(name)).or_default().subcommands.insert(key(sub), command)
            }
            None => table.entry(key(command.name)).or_default().command.replace(command),
        };
        assert!(replaced.is_none(), "{} is declared twice", command.name);
    }
    table
}

/// Applies `rename-command`, which must happen before the first request is resolved.
pub fn install_names(settings: &Settings) -> anyhow::Result<()> {
    let mut table = declared();
    settings.statements("rename-command").try_for_each(|line| renames::apply(&mut table, line))?;
    TABLE.set(table).map_err(|_| anyhow::anyhow!("the commands are already in use"))
}

/// The entry of every first word that clients can use.
pub fn entries() -> impl Iterator<Item = &'static Entry> {
    TABLE.get_or_init(declared).values()
}

#[inline]
pub fn entry(name: &[u8]) -> Option<&'static Entry> {
    TABLE.get_or_init(declared).get(Name::of(name))
}

/// The command that `request` names.
#[inline]
pub fn find(request: Request<'_>) -> Outcome<&'static Command> {
    let name = request.get(0).unwrap_or_default();
    let entry = entry(name).ok_or_else(|| unknown_command(request))?;
    match request.get(1).filter(|_| !entry.subcommands.is_empty()) {
        Some(sub) => entry.subcommands.get(Name::of(sub)).copied().ok_or_else(|| {
            let after = format!("'. Try {} HELP.", String::from_utf8_lossy(name).to_uppercase());
            Error::quoting("ERR unknown subcommand '", &sub[..sub.len().min(QUOTED_MAX)], &after)
        }),
        None => entry
            .command
            .ok_or_else(|| Error::arity_of(&String::from_utf8_lossy(name).to_lowercase())),
    }
}

/// The command that `request` would name without `rename-command`.
fn find_declared(request: Request<'_>) -> Option<&'static Command> {
    static DECLARED: OnceLock<Table> = OnceLock::new();
    let entry = DECLARED.get_or_init(declared).get(Name::of(request.get(0)?))?;
    match request.get(1).filter(|_| !entry.subcommands.is_empty()) {
        Some(sub) => entry.subcommands.get(Name::of(sub)).copied(),
        None => entry.command,
    }
}

/// The command that `request` names in a primary's stream or an append-only file, if it is allowed
/// there. `rename-command` concerns only clients.
pub fn find_in_stream(request: Request<'_>) -> Option<&'static Command> {
    let name = request.get(0)?;
    let primary_only = &declarations().primary_only;
    find_declared(request)
        .or_else(|| primary_only.iter().find(|it| name.eq_ignore_ascii_case(it.name.as_bytes())))
        .filter(|command| command.is_allowed_in_stream())
}

/// The command that `request` names, if its number of arguments is one that the command declares.
#[inline]
pub fn resolve(request: Request<'_>) -> Outcome<&'static Command> {
    let command = find(request)?;
    if command.takes(request.len()) { Ok(command) } else { Err(Error::arity_of(command.name)) }
}

const QUOTED_MAX: usize = 128;

#[cold]
fn unknown_command(request: Request<'_>) -> Error {
    let quoted = |word: &[u8], len_max: usize| -> Vec<u8> {
        word.iter().copied().take_while(|byte| *byte != 0).take(len_max).collect()
    };
    // The arguments are hidden if they may hold a password, since applications log their errors.
    let is_secret = request.get(0).is_some_and(may_hold_secrets);
    let mut arguments = Vec::new();
    for argument in request.iter().skip(1) {
        let argument = if is_secret { b"(redacted)" } else { argument };
        let Some(len_max @ 1..) = QUOTED_MAX.checked_sub(arguments.len()) else { break };
        arguments.extend([&b"'"[..], &quoted(argument, len_max), b"' "].concat());
    }
    let name = quoted(request.get(0).unwrap_or_default(), QUOTED_MAX);
    let joint: &[u8] = if request.len() > 1 { b"', with args beginning with: " } else { b"'" };
    Error::Reply([b"ERR unknown command '", &name[..], joint, &arguments].concat().into())
}
