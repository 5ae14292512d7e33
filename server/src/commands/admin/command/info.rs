//! `COMMAND INFO`.

use super::{Subject, subjects, write_set};
use crate::commands::prelude::*;
use crate::state::clients::Client;
use crate::state::command::{Place, Run};
use crate::state::server::Server;

pub fn info(_: &Server, _: &mut Client, args: Args<'_>, out: &mut Output) -> Outcome {
    out.deferred(Aggregate::Array, |out| {
        subjects(args).try_fold(0, |count, subject| {
            match subject {
                Some(subject) => describe(&subject, out),
                None => out.null(),
            }
            out.check().map(|()| count + 1)
        })
    })
}

/// Cluster clients route by the tips, and clients with a cache learn from them what they may keep.
fn write_tips(command: Option<&Command>, out: &mut Output) {
    let (request, response) = command.map_or(("", ""), |it| it.policies);
    let policies = [("request", request), ("response", response)].into_iter();
    let policies =
        policies.filter(|(_, it)| !it.is_empty()).map(|(kind, it)| format!("{kind}_policy:{it}"));
    let tips =
        Vec::from_iter(policies.chain(command.and_then(|it| it.variation).map(str::to_owned)));
    out.aggregate(Aggregate::Set, tips.len() as u64);
    tips.iter().for_each(|tip| out.bulk(tip));
}

fn describe(subject: &Subject, out: &mut Output) {
    let Subject { name, command, subcommands } = subject;
    let keys = command.map_or(&[][..], |command| command.keys);
    let categories = subject.categories();
    let (mut positions, mut are_all) = fixed_positions(keys);
    if let Some(command) = command {
        if let Some((first, last)) = command.routing {
            positions = [first, last, 1];
        }
        are_all &= command.refuse_key_patterns.is_none();
    }
    out.array(10);
    out.bulk(name);
    out.integer(command.map_or(-2, |command| command.arity));
    write_set(&command.map_or(Vec::new(), |command| flags(command, categories, are_all)), out);
    for number in positions {
        out.integer(number);
    }
    write_set(&categories.names().map(|name| format!("@{name}")).collect::<Vec<_>>(), out);
    write_tips(*command, out);
    out.aggregate(Aggregate::Set, keys.len() as u64);
    for keys in keys {
        write_key_spec(keys, out);
    }
    let kind = if subcommands.is_empty() { Aggregate::Set } else { Aggregate::Array };
    out.aggregate(kind, subcommands.len() as u64);
    for command in subcommands {
        describe(&Subject::of(command), out);
    }
}

fn flags(command: &Command, categories: Categories, has_fixed_keys: bool) -> Vec<&'static str> {
    let has = |flag| command.flags.contains(flag);
    let flags = [
        ("write", has(Flags::WRITE)),
        ("readonly", has(Flags::READONLY)),
        ("denyoom", has(Flags::GROWS)),
        ("admin", has(Flags::ADMIN)),
        ("pubsub", categories.contains(Categories::PUBSUB)),
        ("noscript", !command.is_scriptable()),
        ("blocking", has(Flags::BLOCKING)),
        ("stale", has(Flags::WHILE_STALE)),
        ("skip_slowlog", !command.is_in_slowlog()),
        ("fast", has(Flags::FAST)),
        ("no_auth", has(Flags::NO_AUTH)),
        ("no_multi", matches!(command.run, Run::Unlocked(_))),
        ("movablekeys", !has_fixed_keys),
    ];
    flags.into_iter().filter(|(_, is_set)| *is_set).map(|(name, _)| name).collect()
}

/// Returns the first key's index, the last key's and the step, which is how old clients find keys,
/// and whether these three numbers cover all of the command's keys.
fn fixed_positions(keys: &[Keys]) -> ([isize; 3], bool) {
    let mut found = [0; 3];
    for keys in keys {
        found = match (found, keys.place) {
            ([0, ..], Place::Span { first, last, step }) => [first as isize, last, step as isize],
            ([start, end, 1], Place::Span { first, last, step: 1 })
                if first as isize == end + 1 =>
            {
                [start, last, 1]
            }
            _ => return (found, false),
        };
    }
    (found, true)
}

pub fn key_flags(access: Access) -> &'static [&'static str] {
    match access {
        Access::Metadata => &["RO"],
        Access::Read => &["RO", "access"],
        Access::Write => &["RW", "update"],
        Access::ReadWrite => &["RW", "access", "update"],
    }
}

fn write_key_spec(keys: &Keys, out: &mut Output) {
    out.map(3);
    out.bulk("flags");
    write_set(key_flags(keys.access), out);
    let mut step = |name: &str, kind: &str, fields: &[(&str, isize)]| {
        out.bulk(name);
        out.map(2);
        for text in ["type", kind, "spec"] {
            out.bulk(text);
        }
        out.map(fields.len() as u64);
        for (field, number) in fields {
            out.bulk(field);
            out.integer(*number);
        }
    };
    match keys.place {
        Place::Span { first, last, step: stride } => {
            let last = if last < 0 { last } else { last - first as isize };
            step("begin_search", "index", &[("index", first as isize)]);
            step(
                "find_keys",
                "range",
                &[("lastkey", last), ("keystep", stride as isize), ("limit", 0)],
            );
        }
        Place::Counted { index, step: stride } => {
            step("begin_search", "index", &[("index", index as isize)]);
            step(
                "find_keys",
                "keynum",
                &[("keynumidx", 0), ("firstkey", 1), ("keystep", stride as isize)],
            );
        }
        // These keys have no fixed place, so the client has to ask `COMMAND GETKEYS` for them.
        Place::Found(_) => {
            step("begin_search", "unknown", &[]);
            step("find_keys", "unknown", &[]);
        }
    }
}
