//! Runs one scenario: its servers take turns, and one's failure does not stop the others.

use std::time::{Duration, Instant};

use anyhow::Result;
use thermocline_tests::Program::{self, Thermocline};

use crate::plan::Plan;
use crate::report::{Outcome, Row, Section};
use crate::sample::{Metric, Sample};
use crate::scenarios::Scenario;
use crate::subject::{MoreSettings, Setup, Subject};
use crate::target::{Base, Target, Verdict};

/// A survey's row that misses its target gets this many rounds, since one can be noise.
const DOUBTFUL_ROUNDS: u32 = 3;

pub struct Stage<'a> {
    pub plan: &'a Plan,
    programs: Vec<Program>,
    /// In the order of `programs`. A server that could not be prepared leaves the reason.
    subjects: Vec<Result<Subject, String>>,
    settings: String,
    is_survey: bool,
    section: Section,
}

impl<'a> Stage<'a> {
    pub fn perform(plan: &'a Plan, scenario: &Scenario) -> Section {
        let mut stage = Self {
            plan,
            programs: plan.programs(scenario.peers, scenario.extras),
            subjects: Vec::new(),
            settings: String::new(),
            is_survey: false,
            section: Section { name: scenario.name, ..Section::default() },
        };
        if !stage.programs.is_empty() {
            stage.section.failure = (scenario.run)(&mut stage).err().map(|it| explain(&it));
            stage.rank();
            stage.judge_memory();
        }
        stage.section
    }

    /// Says what the scenario does, with the sizes of this run.
    pub fn describe(&mut self, text: String) {
        self.section.description = text;
    }

    /// Makes the scenario a survey: many brief rows of one round, reported worst first.
    ///
    /// A first round does not wait for a server to settle. It is paused between its turns instead, so that its
    /// background work falls on its own rows.
    pub fn survey(&mut self) {
        self.is_survey = true;
    }

    /// Says how much data the next rows have, in place of the servers' settings.
    pub fn note_size(&mut self, text: String) {
        self.settings = text;
    }

    /// Whether the filters leave any row whose name starts with `prefix`.
    pub fn wants(&self, prefix: &str) -> bool {
        self.plan.selects(&format!("{}/{prefix}", self.section.name))
    }

    pub fn wants_row(&self, name: &str) -> bool {
        self.plan.selects_row(&format!("{}/{name}", self.section.name))
    }

    /// Leaves the other servers out, from the next [`Stage::start`] on.
    pub fn keep_only(&mut self, program: Program) {
        self.programs.retain(|it| *it == program);
    }

    /// Replaces the servers with empty ones.
    pub fn start(&mut self, setup: Setup) {
        self.start_with(setup, |_| Vec::new());
    }

    pub fn start_with(&mut self, setup: Setup, mut more: impl FnMut(Program) -> MoreSettings) {
        self.subjects.clear();
        let start = |&program| {
            Subject::start_with(program, setup, more(program)).map_err(|it| explain(&it))
        };
        self.subjects = self.programs.iter().map(start).collect();
        self.settings = format!("{}mb, {}", setup.memory_mb, setup.fsync.name());
    }

    /// Does unmeasured work on each server. One that fails here fails the rows that follow.
    pub fn prepare(&mut self, what: &str, mut work: impl FnMut(&mut Subject) -> Result<()>) {
        for slot in &mut self.subjects {
            let Ok(subject) = slot else { continue };
            eprintln!("  {what}: {:?}", subject.program);
            if let Err(error) = work(subject).and_then(|()| subject.settle()) {
                *slot = Err(explain_with_log(&error.context(what.to_owned()), subject));
            }
        }
    }

    /// Measures a row, for as many rounds as the plan says.
    pub fn measure(
        &mut self,
        name: &str,
        targets: &[Target],
        trial: impl FnMut(&mut Subject) -> Result<Sample>,
    ) {
        let rounds = if self.is_survey { self.plan.rounds_or(1, 3) } else { self.plan.rounds() };
        self.measure_rounds(name, targets, rounds, trial);
    }

    /// Measures a row whose trial cannot be repeated.
    pub fn measure_once(
        &mut self,
        name: &str,
        targets: &[Target],
        trial: impl FnMut(&mut Subject) -> Result<Sample>,
    ) {
        self.take_turns(name, targets, |round, _| round < 1, trial);
    }

    /// Like `measure_once`, for a trial that later rows build on: it runs whatever the filters say.
    pub fn measure_or_prepare(
        &mut self,
        name: &str,
        targets: &[Target],
        mut trial: impl FnMut(&mut Subject) -> Result<Sample>,
    ) {
        if !self.wants_row(name) {
            return self.prepare(name, |subject| trial(subject).map(drop));
        }
        self.measure_once(name, targets, trial);
        let outcomes = self.section.rows.last().into_iter().flat_map(|row| &row.outcomes);
        for (slot, outcome) in self.subjects.iter_mut().zip(outcomes) {
            if let Err(reason) = &outcome.result {
                *slot = Err(reason.clone());
            }
        }
    }

    pub fn measure_rounds(
        &mut self,
        name: &str,
        targets: &[Target],
        rounds: u32,
        trial: impl FnMut(&mut Subject) -> Result<Sample>,
    ) {
        let (started, seconds) = (Instant::now(), self.plan.seconds);
        let is_survey = self.is_survey;
        let is_due = |round, so_far: &Row| {
            let misses = |target: &Target| Verdict::on(so_far, target, &[]).is_met() == Some(false);
            round < rounds
                || started.elapsed().as_secs() < seconds
                || is_survey && round < DOUBTFUL_ROUNDS && targets.iter().any(misses)
        };
        self.take_turns(name, targets, is_due, trial);
    }

    fn take_turns(
        &mut self,
        name: &str,
        targets: &[Target],
        is_due: impl Fn(u32, &Row) -> bool,
        mut trial: impl FnMut(&mut Subject) -> Result<Sample>,
    ) {
        if !self.wants_row(name) {
            return;
        }
        let mut results: Vec<Result<Vec<Sample>, String>> = (self.subjects.iter())
            .map(|slot| slot.as_ref().map(|_| Vec::new()).map_err(String::clone))
            .collect();
        let mut round = 0;
        while is_due(round, &self.combine(name, &results)) && results.iter().any(Result::is_ok) {
            let mut turns: Vec<_> = self.subjects.iter_mut().zip(&mut results).collect();
            // Nobody always goes first.
            if round % 2 == 1 {
                turns.reverse();
            }
            round += 1;
            for (slot, result) in turns {
                let (Ok(subject), Ok(samples)) = (slot, &mut *result) else { continue };
                let (program, pid) = (subject.program, subject.server.pid());
                if !self.is_survey || self.plan.seconds > 0 && round == 1 {
                    eprintln!("  {name}, round {round}: {program:?} (pid {pid})");
                }
                match take_turn(subject, self.is_survey, round, &mut trial) {
                    Ok(sample) => samples.push(sample),
                    Err(error) => *result = Err(explain_with_log(&error, subject)),
                }
            }
        }
        let row = self.combine(name, &results);
        let Section { rows, verdicts, ranking, .. } = &mut self.section;
        let verdicts = if self.is_survey { ranking } else { verdicts };
        verdicts.extend(targets.iter().map(|target| Verdict::on(&row, target, rows)));
        rows.push(row);
    }

    /// Makes a row of each server's rounds.
    fn combine(&self, name: &str, results: &[Result<Vec<Sample>, String>]) -> Row {
        let outcomes = (self.programs.iter().zip(results)).map(|(&program, rounds)| Outcome {
            program,
            result: rounds.as_deref().map(Sample::combine).map_err(String::clone),
        });
        Row { name: name.to_owned(), settings: self.settings.clone(), outcomes: outcomes.collect() }
    }

    fn judge(&mut self, row: String, target: Target, value: Option<f64>) {
        self.section.verdicts.push(Verdict { row, target, value });
    }

    /// Holds the geometric mean of some rows against a target, if all of them ran.
    pub fn judge_mean(&mut self, names: &[&str], target: Target) {
        let rows = &self.section.rows;
        let chosen: Vec<_> = rows.iter().filter(|it| names.contains(&&*it.name)).collect();
        if chosen.len() == names.len() {
            let values: Option<Vec<_>> = chosen.iter().map(|row| target.value(row, rows)).collect();
            let mean = values.map(|values| geometric_mean(&values));
            self.judge(format!("geometric mean of {}", names.len()), target, mean);
        }
    }

    /// Holds the geometric mean of a survey's ratios against a target.
    pub fn judge_ranked_mean(&mut self, target: Target) {
        let values: Vec<_> = self.section.ranking.iter().filter_map(|it| it.value).collect();
        if !values.is_empty() {
            let mean = geometric_mean(&values);
            self.judge(format!("geometric mean of {}", values.len()), target, Some(mean));
        }
    }

    /// Sorts a survey's rows. The worst stands for them all in the summary.
    fn rank(&mut self) {
        let Section { ranking, verdicts, .. } = &mut self.section;
        ranking.sort_by(|a, b| {
            a.margin().total_cmp(&b.margin()).then(b.value.is_some().cmp(&a.value.is_some()))
        });
        if let Some(worst) = ranking.first() {
            verdicts.push(Verdict { row: format!("worst: {}", worst.row), ..worst.clone() });
        }
    }

    /// The bound on memory holds in every row from 128mb up, so the worst of them is judged.
    fn judge_memory(&mut self) {
        let target = Target::at_most(Metric::PeakRss, 1.05, Base::Own(Metric::MaxMemory));
        let worst = (self.section.rows.iter())
            .filter(|row| row.get(Thermocline, Metric::MaxMemory) >= Some(f64::from(128 << 20)))
            .filter_map(|row| target.value(row, &[]))
            .reduce(f64::max);
        if worst.is_some() {
            self.judge("every row".to_owned(), target, worst);
        }
    }
}

fn take_turn(
    subject: &mut Subject,
    is_survey: bool,
    round: u32,
    trial: impl FnOnce(&mut Subject) -> Result<Sample>,
) -> Result<Sample> {
    subject.server.resume()?;
    if is_survey && round == 2 {
        // What earlier rows left to the background may be why this one is in doubt.
        subject.wait_until_idle(Duration::from_millis(15))?;
    }
    let sample = trial(subject).and_then(|sample| subject.add_footprint(sample));
    if is_survey {
        subject.server.pause()?;
    }
    sample
}

fn geometric_mean(values: &[f64]) -> f64 {
    (values.iter().map(|value| value.ln()).sum::<f64>() / values.len() as f64).exp()
}

/// Prints an error at once, and returns it for the report.
fn explain(error: &anyhow::Error) -> String {
    eprintln!("  FAILED: {error:#}");
    format!("{error:#}")
}

fn explain_with_log(error: &anyhow::Error, subject: &Subject) -> String {
    eprintln!("{}", subject.server.log_tail());
    explain(error)
}
