//! What Thermocline should reach, and whether it did.

use thermocline_tests::Program::{self, Thermocline};

use crate::report::Row;
use crate::sample::Metric;

#[derive(Clone, Copy)]
pub enum Bound {
    AtLeast(f64),
    AtMost(f64),
}

/// What Thermocline's figure is divided by.
#[derive(Clone)]
pub enum Base {
    Nothing,
    /// The same figure of a peer.
    Peer(Program),
    /// Another of its figures in the same row.
    Own(Metric),
    /// The same figure in an earlier row.
    Row(String),
}

#[derive(Clone)]
pub struct Target {
    pub metric: Metric,
    pub bound: Bound,
    pub base: Base,
}

impl Target {
    pub fn at_least(metric: Metric, bound: f64, base: Base) -> Self {
        Self { metric, bound: Bound::AtLeast(bound), base }
    }

    pub fn at_most(metric: Metric, bound: f64, base: Base) -> Self {
        Self { metric, bound: Bound::AtMost(bound), base }
    }

    /// At least `times` a peer's rate.
    pub fn rate(times: f64, peer: Program) -> Self {
        Self::at_least(Metric::Rate, times, Base::Peer(peer))
    }

    /// The figure to hold against the bound, if all that it needs was measured.
    pub fn value(&self, row: &Row, earlier: &[Row]) -> Option<f64> {
        let base = match &self.base {
            Base::Nothing => 1.0,
            Base::Peer(peer) => row.get(*peer, self.metric)?,
            Base::Own(metric) => row.get(Thermocline, *metric)?,
            Base::Row(name) => {
                earlier.iter().find(|it| it.name == *name)?.get(Thermocline, self.metric)?
            }
        };
        Some(row.get(Thermocline, self.metric)? / base)
    }
}

#[derive(Clone)]
pub struct Verdict {
    pub row: String,
    pub target: Target,
    pub value: Option<f64>,
}

impl Verdict {
    pub fn on(row: &Row, target: &Target, earlier: &[Row]) -> Self {
        Self { row: row.name.clone(), target: target.clone(), value: target.value(row, earlier) }
    }

    /// How many times better than its bound the figure is. Infinite if it was not measured.
    pub fn margin(&self) -> f64 {
        self.value.map_or(f64::INFINITY, |value| match self.target.bound {
            Bound::AtLeast(bound) => value / bound,
            Bound::AtMost(bound) => bound / value,
        })
    }

    pub fn is_met(&self) -> Option<bool> {
        self.value.map(|value| match self.target.bound {
            Bound::AtLeast(bound) => value >= bound,
            Bound::AtMost(bound) => value <= bound,
        })
    }
}
