//! The generators of every command group. To add one, write its file and list it in `GROUPS`.

mod bitmaps;
mod geo;
mod hash_expiry;
mod hashes;
mod hyperloglog;
mod keys;
mod lists;
mod scripts;
mod sets;
mod sorted_sets;
mod sorting;
mod streams;
mod strings;

use anyhow::{Result, ensure};

use super::draft::{Command, Draft, Pool, Tide};
use super::rules::Rule;

pub const GROUPS: &[CommandGroup] = &[
    strings::GROUP,
    keys::GROUP, // It works on the keys of all the others.
    bitmaps::GROUP,
    hyperloglog::GROUP,
    hashes::GROUP,
    hash_expiry::GROUP,
    lists::GROUP,
    sorting::GROUP,
    sorted_sets::GROUP,
    geo::GROUP,
    sets::GROUP,
    scripts::GROUP,
    streams::GROUP,
];

/// The commands between two turns of the tide.
const TIDE_LENGTH: usize = 2500;

pub struct CommandGroup {
    /// Its name in `THERMOCLINE_GROUPS`.
    pub name: &'static str,
    /// The shared pool that its values live in.
    pub pool: Pool,
    /// For a command group with a type of its own: the type, and commands that read all of a `KEY`.
    pub reads: Option<(&'static str, &'static [(&'static str, Rule)])>,
    pub generators: &'static [Generator],
}

/// A weight (10 for an everyday command), a command's name, how to compare its replies, and how to
/// make up its arguments.
pub type Generator = (usize, &'static str, Rule, fn(&mut Draft) -> &mut Draft);

/// An endless supply of commands.
pub struct Source {
    draft: Draft,
    /// Each generator, as many times as its weight.
    generators: Vec<&'static Generator>,
    pub generated: usize,
}

impl Source {
    /// `names` lists command groups with commas, or is empty for all of them. The generators named in
    /// `excluded` are left out.
    pub fn new(seed: u64, names: &str, excluded: &[&str]) -> Result<Self> {
        let names: Vec<_> = names.split(',').map(str::trim).filter(|it| !it.is_empty()).collect();
        let known: Vec<_> = GROUPS.iter().map(|group| group.name).collect();
        ensure!(names.iter().all(|it| known.contains(it)), "{names:?} are not all in {known:?}");
        let (mut generators, mut pools) = (Vec::new(), Vec::new());
        for group in GROUPS.iter().filter(|it| names.is_empty() || names.contains(&it.name)) {
            for generator @ (weight, name, ..) in group.generators {
                if !excluded.contains(name) {
                    generators.extend([generator].repeat(*weight));
                }
            }
            if !pools.contains(&group.pool) {
                pools.push(group.pool);
            }
        }
        Ok(Self { draft: Draft::new(seed, pools), generators, generated: 0 })
    }

    pub fn next(&mut self) -> Command {
        let tide = [Tide::Flood, Tide::Ebb][self.generated / TIDE_LENGTH % 2];
        self.generated += 1;
        loop {
            let &(_, name, rule, build) = self.draft.pick(&self.generators);
            // Even the smallest weight would leave no time for anything to grow.
            if !name.starts_with("FLUSH") || self.draft.chance(10) {
                return self.draft.generate(name, rule, tide, build);
            }
        }
    }
}
