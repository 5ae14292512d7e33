//! Verifies a data directory that no server is using, without changing it.
//!
//! The check recovers a *shadow* of the cold tier: a temporary folder with links to the table files
//! and copies of the rest. So it sees what the next start would, and has a place on disk for what
//! it must remember. It decodes rows by itself, from the documented format, and trusts no byte.

mod keys;
pub(crate) mod salvage;
#[cfg(test)]
mod tests;

use std::fmt::Display;
use std::path::{Path, PathBuf};

use crate::base::directory::Directory;
use crate::base::error::Failure;
use crate::base::options::Options;
use crate::base::progress::Progress;
use crate::base::row::PendingWork;
use crate::base::units::MB;
use crate::cold::{ColdTier, files, format_1};
use crate::engine::catalog::Catalog;
use crate::lifecycle::recovery;
use crate::types::verify::count_rows;

/// What a check found in a directory.
#[derive(Clone, Copy, Debug, Default)]
pub struct Findings {
    pub keys: u64,
    /// Large results that a crash interrupted. The next start discards them.
    pub unfinished_results: u64,
    /// Bulk removals that a crash interrupted. The next start finishes them.
    pub unfinished_removals: u64,
}

/// Checks the directory at `path`, and passes each problem to `tell` as a line of text. Damage that
/// keeps the check from continuing is returned as an error instead.
pub fn check(path: &Path, tell: &mut dyn FnMut(&str)) -> Result<Findings, Failure> {
    let directory = Directory::open_existing(path)?;
    let original = std::path::absolute(directory.cold()).map_err(Failure::at(path))?;
    let shadow = files::create_shadow(&original)?;
    let findings = Findings::default();
    let mut report =
        Report { tell, findings, shadow: shadow.path().into(), original, obstacle: None };
    let outcome = recover_and_verify(&directory, shadow.path(), &mut report);
    match report.obstacle.take().map_or(outcome, Err) {
        Err(failure) if failure.is_environmental() => Err(Failure::new(format_args!(
            "cannot check the data: {}",
            report.in_original(failure)
        ))),
        Ok(()) => Ok(report.findings),
        Err(failure) => Err(Failure::new(report.in_original(failure))),
    }
}

fn recover_and_verify(
    directory: &Directory,
    shadow: &Path,
    report: &mut Report<'_>,
) -> Result<(), Failure> {
    let options = Options { memory: 96 * MB, ..Options::default() };
    let progress = Progress::uncounted("verifying the table files");
    let cold = &ColdTier::open_shadow(shadow, options.budget())?;
    report.note(cold.verify_files());
    drop(progress);
    if directory.is_of_previous_format {
        report.note(format_1::upgrade_shadow(cold));
    }
    // If the journal is damaged, the cold tier is still the whole database as of some position.
    let replayed = recovery::replay(directory, cold, 0, options, None);
    report.findings.unfinished_results = count_rows(cold, &PendingWork::Construction.prefix())?;
    report.findings.unfinished_removals = count_rows(cold, &PendingWork::Removal.prefix())?;
    report.note(
        replayed.and_then(|(mut state, seed)| recovery::discard_unfinished(&mut state, cold, seed)),
    );
    let stored = cold.catalog()?.unwrap_or_default();
    keys::verify(Data { cold, seed: stored.seed, catalog: &Catalog::new(&stored, 0) }, report);
    Ok(())
}

/// The recovered data.
#[derive(Clone, Copy)]
struct Data<'a> {
    cold: &'a ColdTier,
    seed: u64,
    catalog: &'a Catalog,
}

struct Report<'a> {
    tell: &'a mut dyn FnMut(&str),
    findings: Findings,
    shadow: PathBuf,
    original: PathBuf,
    /// The first failure that is the machine's fault rather than the data's. Later problems may be
    /// mere results of it, so they are not reported.
    obstacle: Option<Failure>,
}

impl Report<'_> {
    fn problem(&mut self, text: impl Display) {
        if self.obstacle.is_none() {
            let text = self.in_original(text);
            (self.tell)(&text);
        }
    }

    /// Reports a failure that came up while checking what `subject` names.
    fn failure(&mut self, subject: &str, failure: Failure) {
        if failure.is_environmental() {
            self.obstacle.get_or_insert(failure);
        } else {
            self.problem(format_args!("{subject}{failure}"));
        }
    }

    /// Reports the failure in `outcome`, if any, and returns whether it was a success.
    fn note(&mut self, outcome: Result<(), Failure>) -> bool {
        outcome.map_err(|failure| self.failure("", failure)).is_ok()
    }

    /// Rewrites a message to name the real files rather than their shadows.
    fn in_original(&self, text: impl Display) -> String {
        text.to_string().replace(&*self.shadow.to_string_lossy(), &self.original.to_string_lossy())
    }
}
