//! The `HELP` subcommand of any container, derived from the command table.

use super::prelude::*;
use crate::state::command;

pub fn help(_: &mut Context<'_, '_>, args: Args<'_>, out: &mut Output) -> Outcome {
    let container = args.command.split('|').next().unwrap_or_default();
    let subcommands = command::all().iter().filter_map(|command| {
        Some((command.name.strip_prefix(container)?.strip_prefix('|')?, command))
    });
    out.deferred(Aggregate::Array, |out| {
        let container = container.to_uppercase();
        out.status(format!("{container} <subcommand> [<arg> [value] [opt] ...]. Subcommands are:"));
        let mut lines = 1;
        for (name, command) in subcommands {
            out.status(format!("{} {}", name.to_uppercase(), command.syntax).trim_end());
            out.status(format!("    {}", command.summary));
            lines += 2;
        }
        Ok(lines)
    })
}
