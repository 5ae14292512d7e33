//! `COMMAND`: the command table, for clients to read.

mod docs;
mod info;
mod syntax;

use thermocline_proto::glob;
use thermocline_proto::request::OwnedRequest;

use crate::commands::help::help;
use crate::commands::modules::MODULES;
use crate::commands::prelude::*;
use crate::state::clients::Client;
use crate::state::command::{self, Entry};
use crate::state::server::Server;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::storeless("command", -1, info::info).in_categories(Categories::CONNECTION).always_served().unordered()
        .doc("", "Returns the arity, flags and key positions of every command.", ""),
    Command::storeless("command|count", 2, count).in_categories(Categories::CONNECTION).always_served()
        .doc("", "Counts the commands.", ""),
    Command::storeless("command|info", -2, info::info).in_categories(Categories::CONNECTION).always_served().unordered()
        .doc("[command-name [command-name ...]]", "Returns the arity, flags and key positions of commands.", ""),
    Command::storeless("command|docs", -2, docs::docs).in_categories(Categories::CONNECTION).always_served().unordered()
        .doc("[command-name [command-name ...]]", "Returns the summaries and arguments of commands.", ""),
    Command::control("command|list", -2, list).in_categories(Categories::CONNECTION).always_served().unordered()
        .doc("[FILTERBY <MODULE module-name | ACLCAT category | PATTERN pattern>]", "Returns the names of commands and subcommands.", ""),
    Command::control("command|getkeys", -3, |_, args, out| keys(args, false, out))
        .flags(Flags::QUOTES_REQUEST).in_categories(Categories::CONNECTION).always_served()
        .doc("command [arg [arg ...]]", "Picks the keys out of a command.", ""),
    Command::control("command|getkeysandflags", -3, |_, args, out| keys(args, true, out))
        .flags(Flags::QUOTES_REQUEST).in_categories(Categories::CONNECTION).always_served()
        .doc("command [arg [arg ...]]", "Picks the keys out of a command, with what it does to each.", ""),
    Command::control("command|help", 2, help).in_categories(Categories::CONNECTION).always_served()
        .doc("", "Lists the subcommands.", ""),
];

/// A command, a container of subcommands, or both.
struct Subject {
    name: &'static str,
    command: Option<&'static Command>,
    subcommands: Vec<&'static Command>,
}

impl Subject {
    fn of(command: &'static Command) -> Self {
        Self { name: command.name, command: Some(command), subcommands: Vec::new() }
    }

    fn of_entry(entry: &Entry) -> Self {
        let mut subcommands: Vec<_> = entry.subcommands.values().copied().collect();
        subcommands.sort_by_key(|command| command.name);
        let any = entry.command.or(subcommands.first().copied());
        Self { name: any.map_or("", Command::container), command: entry.command, subcommands }
    }

    /// Finds a subject by a name such as `get`, `config` or `config|get`.
    fn named(name: &[u8]) -> Option<Self> {
        let mut words = name.splitn(2, |byte| *byte == b'|');
        let entry = command::entry(words.next()?)?;
        match words.next() {
            Some(sub) => {
                entry.subcommands.get(command::Name::of(&Keyword::of(sub))).copied().map(Self::of)
            }
            None => Some(Self::of_entry(entry)),
        }
    }

    fn all() -> Vec<Self> {
        let mut all: Vec<_> = command::entries().map(Self::of_entry).collect();
        all.sort_by_key(|subject| subject.name);
        all
    }

    fn categories(&self) -> Categories {
        self.command.map_or(Categories::SLOW, Command::categories)
    }
}

/// The subjects that `names` asks for, or all of them if there is no name.
fn subjects(names: Args<'_>) -> impl Iterator<Item = Option<Subject>> {
    let all = if names.is_empty() { Subject::all() } else { Vec::new() };
    all.into_iter().map(Some).chain(names.map(Subject::named))
}

fn write_set(words: &[impl AsRef<[u8]>], out: &mut Output) {
    out.aggregate(Aggregate::Set, words.len() as u64);
    for word in words {
        out.status(word);
    }
}

fn count(_: &Server, _: &mut Client, _: Args<'_>, out: &mut Output) -> Outcome {
    out.integer(command::entries().count());
    Ok(())
}

fn list(_: &mut Context<'_, '_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let mut found = Subject::all();
    let subcommands: Vec<_> =
        found.iter().flat_map(|subject| subject.subcommands.clone()).collect();
    found.extend(subcommands.into_iter().map(Subject::of));
    if args.eat("FILTERBY") {
        let kind = Keyword::of(args.bytes()?);
        let value = args.bytes()?.to_ascii_lowercase();
        let category = Categories::named(&value).unwrap_or(Categories::empty());
        match &*kind {
            b"MODULE" => {
                let module =
                    MODULES.iter().find(|it| value.eq_ignore_ascii_case(it.name.as_bytes()));
                let category = module.map_or(Categories::empty(), |module| module.category);
                found.retain(|subject| subject.categories().intersects(category));
            }
            b"ACLCAT" => found.retain(|subject| subject.categories().intersects(category)),
            b"PATTERN" => found.retain(|subject| glob::matches(&value, subject.name.as_bytes())),
            _ => return Err(Error::SYNTAX),
        }
    }
    args.end()?;
    out.array(found.len() as u64);
    for subject in found {
        out.bulk(subject.name);
    }
    Ok(())
}

fn keys(args: Args<'_>, with_flags: bool, out: &mut Output) -> Outcome {
    let request: OwnedRequest = args.collect();
    let request = request.as_request();
    let command = command::find(request).map_err(|_| "ERR Invalid command specified")?;
    if command.keys.is_empty() {
        return Err("ERR The command has no key arguments".into());
    }
    if !command.takes(request.len()) {
        return Err("ERR Invalid number of arguments specified for command".into());
    }
    let is_sound = command.keys.iter().all(|keys| keys.fits(request));
    let specs = if is_sound { command.keys } else { &[] };
    let count: usize = specs.iter().map(|keys| keys.of(request).len()).sum();
    // A data command must name a key. Only a script may be called with none.
    if count == 0 && command.is_data() {
        return Err("ERR Invalid arguments specified for command".into());
    }
    out.array(count as u64);
    for (key, access) in
        specs.iter().flat_map(|keys| keys.of(request).map(|key| (key, keys.access)))
    {
        if with_flags {
            out.array(2);
        }
        out.bulk(key);
        if with_flags {
            write_set(info::key_flags(access), out);
        }
    }
    Ok(())
}
