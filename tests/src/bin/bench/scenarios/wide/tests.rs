//! Holds the tables against the server's own list of commands, and tries each line.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use thermocline_tests::Program::Thermocline;
use thermocline_tests::{Client, Reply};

use super::COLD_SETUP;
use super::dataset::Scale;
use super::growth::Complexities;
use super::rows::{Datasets, Row, call_each};
use super::table::{self, Flag};
use super::template::{Draw, Template};
use crate::subject::Subject;

/// The commands of an ACL category, by the names that rows give them.
fn category(client: &mut Client, name: &str) -> Result<BTreeSet<String>> {
    let names = client.call(&["ACL", "CAT", name])?;
    names.items()?.iter().map(|name| Ok(name.text()?.replace('|', "."))).collect()
}

#[test]
fn every_data_command_has_a_row() -> Result<()> {
    let subject = Subject::start(Thermocline, COLD_SETUP)?;
    let mut client = subject.client()?;
    let complexities = Complexities::ask(&mut client)?.0;
    let mut names = category(&mut client, "read")?;
    names.extend(category(&mut client, "write")?);
    // Libraries of functions are written, yet they are no data.
    names.retain(|name| !complexities[name].is_empty() && !name.starts_with("function."));
    let runs_others = complexities.iter().filter(|(_, text)| *text == "That of its commands");
    names.extend(runs_others.map(|(name, _)| name.clone()));
    assert!(names.len() > 200, "{names:?}");

    for line in table::parse(table::COMMANDS)? {
        names.remove(line.command());
    }
    assert!(names.is_empty(), "commands.txt of the `wide` benchmark lacks rows for {names:?}");
    Ok(())
}

#[test]
fn every_row_does_its_work_and_leaves_its_data_as_it_was() -> Result<()> {
    let mut subject = Subject::start(Thermocline, COLD_SETUP)?;
    let second = Subject::start(Thermocline, COLD_SETUP)?;
    let mut client = subject.client()?;
    let mut lines = table::parse(table::WAYS)?;
    let inspector = Inspector {
        complexities: Complexities::ask(&mut client)?,
        writers: category(&mut client, "write")?,
        ways: lines.iter().map(|line| line.name.clone()).collect(),
        second_port: second.server.port(),
    };
    lines.extend(table::parse(table::COMMANDS)?);
    let mut datasets = Datasets::new(Scale { seed: 1, elements: 0, divisor: 10_000 });
    let rows = lines.iter().filter_map(|line| datasets.row(line, line.data[0], |_| true));
    let rows: Vec<_> = rows.collect();
    datasets.load(&mut subject)?;

    let (mut names, mut faults) = (BTreeSet::new(), Vec::new());
    for row in &rows {
        assert!(names.insert(&row.name), "two lines make {}", row.name);
        if let Err(fault) = inspector.inspect(row, &subject) {
            faults.push(format!("{}: {fault:#}", row.name));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
}

struct Inspector {
    complexities: Complexities,
    writers: BTreeSet<String>,
    /// The names of the lines of `ways.txt`.
    ways: BTreeSet<String>,
    second_port: u16,
}

impl Inspector {
    fn inspect(&self, row: &Row, subject: &Subject) -> Result<()> {
        let (mut client, mut observer) = (subject.client()?, subject.client()?);
        let state = format!("{} ; EXISTS <none>", row.dataset.kind.invariant);
        let state = Template::parse(&state)?;
        let state = [0, 1].map(|key| state.commands(&Draw::new(&row.dataset, key)));
        let state = state.into_iter().collect::<Result<Vec<_>>>()?.concat();
        let before = call_each(&mut observer, &state)?;

        let reply = row.greet(&mut client)?;
        let mut random = fastrand::Rng::with_seed(1);
        // A rank of 0 looks like nothing, so one good turn of several will do.
        let mut has_worked = false;
        for _ in 0..3 {
            let draw = Draw { reply: &reply, port: self.second_port, ..row.draw(0, &mut random) };
            has_worked |= self.take_turn(row, &draw, &mut client, &mut observer)?;
        }
        let is_idle = row.line.has(Flag::Idle);
        ensure!(has_worked != is_idle, "it did {}", if is_idle { "something" } else { "nothing" });
        let after = call_each(&mut observer, &state)?;
        ensure!(after == before, "its data went from {before:?} to {after:?}");
        Ok(())
    }

    /// Returns whether the command that the row names changed or found anything. In a row of
    /// `ways.txt`, which names none, any command counts.
    fn take_turn(
        &self,
        row: &Row,
        draw: &Draw,
        client: &mut Client,
        observer: &mut Client,
    ) -> Result<bool> {
        let names_command = !self.ways.contains(&row.line.name);
        let mut changes = || observer.info("tiers", "journal_position");
        let mut has_worked = None;
        for command in row.line.template.commands(draw)? {
            let name = self.complexities.name_of(&command)?;
            let is_measured = !names_command || name == row.line.command();
            let writes = self.writers.contains(&name) && !row.line.has(Flag::Reads);
            let before = (is_measured && writes).then(&mut changes).transpose()?;
            let reply = call_each(client, &[command])?.remove(0);
            if is_measured {
                *has_worked.get_or_insert(false) |= match before {
                    Some(before) => changes()? != before,
                    None => reply.leaves().into_iter().any(is_something),
                };
            }
        }
        has_worked.context("it does not send the command that it names")
    }
}

fn is_something(leaf: &Reply) -> bool {
    match leaf {
        Reply::Integer(number) => *number > 0 || *number < -2,
        Reply::Boolean(is_true) => *is_true,
        _ => {
            leaf.bytes().is_ok_and(|text| !matches!(text, b"" | b"0" | b"[]" | b"none" | b"NOKEY"))
        }
    }
}
