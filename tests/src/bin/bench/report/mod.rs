//! Results, and their two renderings.

pub mod chart;
pub mod markdown;

use thermocline_tests::Program;

use crate::sample::{Metric, Sample};
use crate::target::Verdict;

/// The results of one scenario.
#[derive(Default)]
pub struct Section {
    pub name: &'static str,
    pub description: String,
    pub rows: Vec<Row>,
    pub verdicts: Vec<Verdict>,
    /// The verdicts on a survey's rows, worst first. They are too many for the summary.
    pub ranking: Vec<Verdict>,
    /// Why the scenario stopped, if that was no server's fault.
    pub failure: Option<String>,
}

impl Section {
    pub fn failed(&self) -> bool {
        self.failure.is_some() || self.outcomes().any(|it| it.result.is_err())
    }

    fn outcomes(&self) -> impl Iterator<Item = &Outcome> {
        self.rows.iter().flat_map(|row| &row.outcomes)
    }
}

pub struct Row {
    pub name: String,
    pub settings: String,
    pub outcomes: Vec<Outcome>,
}

pub struct Outcome {
    pub program: Program,
    pub result: Result<Sample, String>,
}

impl Row {
    pub fn get(&self, program: Program, metric: Metric) -> Option<f64> {
        self.outcomes.iter().find(|it| it.program == program)?.result.as_ref().ok()?.get(metric)
    }
}
