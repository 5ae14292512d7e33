//! The generators of every family. To add one, write its file and list it in `FAMILIES`.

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

pub const FAMILIES: &[Family] = &[
    strings::FAMILY,
    keys::FAMILY, // It works on the keys of all the others.
    bitmaps::FAMILY,
    hyperloglog::FAMILY,
    hashes::FAMILY,
    hash_expiry::FAMILY,
    lists::FAMILY,
    sorting::FAMILY,
    sorted_sets::FAMILY,
    geo::FAMILY,
    sets::FAMILY,
    scripts::FAMILY,
    streams::FAMILY,
];

/// The commands between two turns of the tide.
const TIDE_LENGTH: usize = 2500;

pub struct Family {
    /// Its name in `THERMOCLINE_FAMILIES`.
    pub name: &'static str,
    /// The shared pool that its values live in.
    pub pool: Pool,
    /// For a family with a type of its own: the type, and commands that read all of a `KEY`.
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
    /// `names` lists families with commas, or is empty for all of them. The generators named in
    /// `excluded` are left out.
    pub fn new(seed: u64, names: &str, excluded: &[&str]) -> Result<Self> {
        let names: Vec<_> = names.split(',').map(str::trim).filter(|it| !it.is_empty()).collect();
        let known: Vec<_> = FAMILIES.iter().map(|family| family.name).collect();
        ensure!(names.iter().all(|it| known.contains(it)), "{names:?} are not all in {known:?}");
        let (mut generators, mut pools) = (Vec::new(), Vec::new());
        for family in FAMILIES.iter().filter(|it| names.is_empty() || names.contains(&it.name)) {
            for generator @ (weight, name, ..) in family.generators {
                if !excluded.contains(name) {
                    generators.extend([generator].repeat(*weight));
                }
            }
            if !pools.contains(&family.pool) {
                pools.push(family.pool);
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
