//! `COMMAND DOCS`.

use super::syntax::{self, Argument, Shape};
use super::{Subject, subjects};
use crate::commands::prelude::*;
use crate::state::clients::Client;
use crate::state::server::Server;

pub fn docs(_: &Server, _: &mut Client, args: Args<'_>, out: &mut Output) -> Outcome {
    out.deferred(Aggregate::Map, |out| {
        subjects(args).flatten().try_fold(0, |count, subject| {
            describe(&subject, out);
            out.check().map(|()| count + 1)
        })
    })
}

fn describe(subject: &Subject, out: &mut Output) {
    let Subject { name, command, subcommands } = subject;
    let any = command.or(subcommands.first().copied());
    let texts = [
        ("summary", command.map_or("A container of subcommands.", |command| command.summary)),
        ("group", any.map_or("", |command| command.group)),
        ("complexity", command.map_or("", |command| command.cost)),
    ];
    let texts: Vec<_> = texts.into_iter().filter(|(_, text)| !text.is_empty()).collect();
    let arguments = syntax::parse(command.map_or("", |command| command.syntax));
    out.bulk(name);
    out.map(
        texts.len() as u64 + u64::from(!arguments.is_empty()) + u64::from(!subcommands.is_empty()),
    );
    texts.into_iter().flat_map(<[_; 2]>::from).for_each(|text| out.bulk(text));
    write_arguments(&arguments, out);
    if !subcommands.is_empty() {
        out.bulk("subcommands");
        out.map(subcommands.len() as u64);
        for command in subcommands {
            describe(&Subject::of(command), out);
        }
    }
}

/// Writes the `arguments` entry of a command's map, or nothing if there are no arguments.
fn write_arguments(arguments: &[Argument], out: &mut Output) {
    if arguments.is_empty() {
        return;
    }
    out.bulk("arguments");
    out.array(arguments.len() as u64);
    for argument in arguments {
        let (kind, parts): (_, &[_]) = match &argument.shape {
            Shape::Token => ("pure-token", &[]),
            Shape::Value("key" | "key1" | "key2" | "newkey" | "source" | "destination") => {
                ("key", &[])
            }
            Shape::Value("pattern") => ("pattern", &[]),
            Shape::Value(_) => ("string", &[]),
            Shape::Block(parts) => ("block", parts),
            Shape::OneOf(parts) => ("oneof", parts),
        };
        let flags = [("optional", argument.is_optional), ("multiple", argument.is_multiple)];
        let flags: Vec<_> = flags.iter().filter(|(_, is_set)| *is_set).map(|it| it.0).collect();
        let extras = [argument.token.is_some(), !flags.is_empty(), !parts.is_empty()];
        out.map(2 + extras.map(u64::from).iter().sum::<u64>());
        for text in ["name", &argument.name(), "type", kind] {
            out.bulk(text);
        }
        if let Some(token) = argument.token {
            out.bulk("token");
            out.bulk(token);
        }
        if !flags.is_empty() {
            out.bulk("flags");
            super::write_set(&flags, out);
        }
        write_arguments(parts, out);
    }
}
