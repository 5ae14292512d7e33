//! What each command costs on ten times the size, held against its documented complexity.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use thermocline_tests::{Client, Reply};

use super::dataset::{Scale, Size};
use super::rows::{Datasets, Row};
use super::table::{self, Flag};
use super::template::{Draw, Slot};
use super::{HOT_SETUP, begin, hot_scale, hot_trial};
use crate::load::Command;
use crate::sample::Metric;
use crate::scenarios::Scenario;
use crate::stage::Stage;
use crate::target::{Base, Target};

pub const SCENARIO: Scenario = Scenario {
    name: "wide-growth",
    summary: "Each command's cost on large keys, against keys of a tenth the size: named likewise",
    peers: &[],
    extras: &[],
    run,
};

/// The words with which the command reference says that a cost grows as the key does.
const LINEAR: [&str; 8] = [
    "O(n",
    "O(m log n)",
    "+ n)",
    "elements passed",
    "value's chunks",
    "stored chunks",
    "bytes returned",
    "bytes given",
];

fn run(stage: &mut Stage) -> Result<()> {
    begin(
        stage,
        "Server CPU on large hot keys, against keys of a tenth the size. A logarithm, and noise, may \
         double a cost. A row may grow as much as the dearest of its commands is documented to.",
    );
    let scale = hot_scale(stage.plan);
    let (mut large, mut tenth) =
        (Datasets::new(scale), Datasets::new(Scale { divisor: 10, ..scale }));
    let lines = table::parse(table::COMMANDS)?;
    let mut pairs = Vec::new();
    for line in &lines {
        let data = (line.data[0].0, Size::Large);
        let has_large = data.0.sizes[Size::Large as usize] > 0;
        if has_large && !line.has(Flag::Idle) && !line.template.has(Slot::Port) {
            let wants = |name: &str| stage.wants_row(name);
            pairs.extend(large.row(line, data, wants).zip(tenth.row(line, data, wants)));
        }
    }
    if pairs.is_empty() {
        return Ok(());
    }
    stage.start(HOT_SETUP);
    let mut complexities = Complexities::default();
    stage.prepare("loading", |subject| {
        complexities = Complexities::ask(&mut subject.client()?)?;
        large.load(subject)?;
        tenth.load(subject)
    });
    let trial = hot_trial(stage.plan);
    for (large, tenth) in &pairs {
        let bound = 2.0 * complexities.growth(large)?;
        let target = Target::at_most(Metric::ServerCpu, bound, Base::Own(Metric::TenthSizeCpu));
        stage.note_size(large.dataset.describe());
        stage.measure(&large.name, &[target], |subject| {
            let smaller = tenth.measure(subject, trial)?.get(Metric::ServerCpu);
            Ok(large.measure(subject, trial)?.with(Metric::TenthSizeCpu, smaller))
        });
    }
    Ok(())
}

/// What `COMMAND DOCS` says that each command costs, by the names that rows give commands.
/// It is empty for one that reads no data.
#[derive(Default)]
pub struct Complexities(pub BTreeMap<String, String>);

impl Complexities {
    pub fn ask(client: &mut Client) -> Result<Self> {
        let mut complexities = Self::default();
        complexities.add(&client.run("COMMAND DOCS")?)?;
        Ok(complexities)
    }

    fn add(&mut self, commands: &Reply) -> Result<()> {
        for (name, fields) in commands.pairs()? {
            let name = name.text()?.replace('|', ".");
            self.0.insert(name.clone(), String::new());
            for (field, value) in fields.pairs()? {
                if field.text()? == "complexity" {
                    self.0.insert(name.clone(), value.text()?.to_owned());
                } else if field.text()? == "subcommands" {
                    self.add(value)?;
                }
            }
        }
        Ok(())
    }

    /// The name of the command or subcommand that a request calls.
    pub fn name_of(&self, command: &Command) -> Result<String> {
        let names = [2, 1].into_iter().filter_map(|words| command.get(..words));
        let mut names = names.map(|it| String::from_utf8_lossy(&it.join(&b'.')).to_lowercase());
        names.find(|name| self.0.contains_key(name)).context("an unknown command")
    }

    /// How many times dearer a row may be on ten times the size, logarithms aside.
    fn growth(&self, row: &Row) -> Result<f64> {
        // No cost can grow more slowly than the values that the request itself carries.
        let sends_values =
            row.dataset.kind.value_bytes.is_none() && row.line.template.has(Slot::Value);
        let mut growth: f64 = if row.line.is_variant("all") || sends_values { 10.0 } else { 1.0 };
        for command in row.line.template.commands(&Draw::new(&row.dataset, 0))? {
            let text = &self.0[&self.name_of(&command)?];
            if text.contains("product of the lengths") {
                growth = 100.0;
            } else if LINEAR.iter().any(|words| text.contains(words)) {
                growth = growth.max(10.0);
            }
        }
        Ok(growth)
    }
}
