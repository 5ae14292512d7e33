//! `thermocline preflight`: what of a running Redis or Valkey would not carry over, and what to plan.

mod census;

use std::io::{self, Write};

use anyhow::{Context, Result, ensure};
use thermocline_storage::Kind;

use self::census::Census;
use super::remote::{Remote, connection_help};
use super::{Job, Tool};
use crate::commands::{self, modules};
use crate::replication::peer::{Info, Reply};
use crate::settings::text_file::printable;
use crate::settings::{Fate, fate_of};
use crate::state::command;

pub(super) const TOOL: Tool =
    Tool { name: "preflight", usage: USAGE, flags: &["--user NAME", "--tls"], run };

const USAGE: &str = concat!(
    "\
Usage: thermocline preflight HOST:PORT

Reads a running Redis or Valkey, and says which of its commands, types and
settings would not carry over, and what disk and memory to plan. It looks at
every key, and writes nothing. Exits with 1 if anything stands in the way.

",
    connection_help!()
);

/// The lines of the report, by section.
#[derive(Default)]
struct Findings {
    obstacles: Vec<String>,
    differences: Vec<String>,
    unchecked: Vec<String>,
}

fn run(job: Job) -> Result<()> {
    let mut remote = Remote::connect(&job)?;
    let info = remote.info()?;
    ensure!(
        info.get("thermocline_version").is_none(),
        "this is a Thermocline server: `thermocline usage` reads those"
    );
    let mut findings = Findings::default();
    findings.check_commands(&info);
    findings.check_modules(&mut remote, &info)?;
    findings.check_settings(&mut remote)?;
    let census = Census::take(&mut remote, &info)?;
    findings.check_types(&census);

    let (name, field) = match info.get("valkey_version") {
        Some(_) => ("Valkey", "valkey_version"),
        None => ("Redis", "redis_version"),
    };
    let mut text =
        format!("{name} {}, with {} keys\n", info.get(field).unwrap_or("?"), census.keys);
    for (title, lines) in [
        ("In the way of a move", &findings.obstacles),
        ("Different afterwards", &findings.differences),
        ("Not checked", &findings.unchecked),
        ("To plan", &census.plan(&info)),
    ] {
        if !lines.is_empty() {
            text += &format!("\n{title}:\n  {}\n", lines.join("\n  "));
        }
    }
    io::stdout().write_all(text.as_bytes()).context("cannot print the report")?;
    let count = findings.obstacles.len();
    ensure!(count == 0, "things in the way of a move: {count}");
    Ok(writeln!(io::stdout(), "\nNothing that was checked is in the way of a move.")?)
}

/// Whether this server has a command, given as `name` or `name|subcommand`.
fn has_command(name: &str) -> bool {
    let (name, subcommand) = name.split_once('|').unwrap_or((name, ""));
    command::entry(name.as_bytes()).is_some_and(|entry| {
        subcommand.is_empty()
            || entry.subcommands.is_empty()
            || entry.subcommands.contains_key(command::Name::of(subcommand.as_bytes()))
    })
}

impl Findings {
    fn check_commands(&mut self, info: &Info) {
        command::declare(commands::GROUPS);
        let mut called = Vec::from_iter(info.records("cmdstat_"));
        called.sort();
        if called.is_empty() {
            self.unchecked.push("Commands: INFO commandstats shows none".into());
        }
        for (name, record) in called {
            let calls = record.get("calls").copied().unwrap_or("0");
            let shown = name.to_uppercase().replace('|', " ");
            // An earlier run of this tool may have asked for the search indexes.
            if calls != "0" && !has_command(name) && shown != "FT._LIST" {
                self.obstacles.push(format!("The command {shown} is missing (calls: {calls})"));
            }
        }
    }

    fn check_modules(&mut self, remote: &mut Remote, info: &Info) -> Result<()> {
        for name in info.records("module").filter_map(|(_, record)| record.get("name").copied()) {
            if !modules::MODULES.iter().any(|module| module.name == name) {
                self.differences.push(format!("The module {name} is missing"));
            }
            if name == "search" {
                match remote.call(&["FT._LIST"])? {
                    Reply::Error(error) => self.unchecked.push(format!("Search indexes: {error}")),
                    indexes => {
                        for index in indexes.list()? {
                            let index = printable(index.text()?);
                            self.obstacles.push(format!("The search index {index} cannot be kept"));
                        }
                    }
                }
            }
        }
        Ok(())
    }

    fn check_settings(&mut self, remote: &mut Remote) -> Result<()> {
        let reply = remote.call(&["CONFIG", "GET", "*"])?;
        if let Reply::Error(error) = &reply {
            self.unchecked.push(format!("Settings: {error}"));
            return Ok(());
        }
        let mut fates = Vec::new();
        for [name, value] in reply.list()?.as_chunks().0 {
            let (name, fate) = fate_of(name.text()?, value.text().unwrap_or_default());
            fates.push((printable(name), fate));
        }
        fates.sort_by(|(a, _), (b, _)| a.cmp(b));
        fates.dedup();
        // Values are never shown, since some are passwords.
        let (mut unused, mut unknown) = (Vec::new(), Vec::new());
        for (name, fate) in fates {
            match fate {
                Fate::Kept => {}
                Fate::Unused => unused.push(name),
                Fate::Unknown => unknown.push(name),
                Fate::Differs(how) => self.differences.push(format!("The setting {name}: {how}")),
                Fate::Refused(why) => {
                    self.obstacles.push(format!("The setting {name} is refused: {why}"));
                }
            }
        }
        for (what, names) in [("have no effect", unused), ("must not be in its file", unknown)] {
            if !names.is_empty() {
                self.differences.push(format!("These settings {what}: {}", names.join(", ")));
            }
        }
        Ok(())
    }

    fn check_types(&mut self, census: &Census) {
        for (name, (count, example)) in &census.types {
            if !Kind::ALL.iter().any(|kind| kind.name() == name) {
                let line = format!("The type {name} is missing (keys: {count}, such as {example})");
                self.obstacles.push(line);
            }
        }
    }
}
