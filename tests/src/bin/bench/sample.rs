//! The figures that a trial yields.

use std::collections::{BTreeMap, BTreeSet};

/// Times are in seconds, sizes in bytes, and shares from 0 to 1.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Metric {
    Requests,
    Rate,
    StartingRate,
    OneWorkerRate,
    Mean,
    Median,
    P99,
    P999,
    Slowest,
    ServerCpu,
    /// Server CPU on keys of a tenth the size.
    TenthSizeCpu,
    /// Server CPU, over that without the feature that the row is about.
    CpuRatio,
    /// The rate, likewise.
    RateRatio,
    ClientCpu,
    /// How long the work beside the measured requests took.
    OtherWork,
    Recovery,
    /// The time until 90% of reads need no disk.
    Warming,
    Differences,
    PeakRss,
    ReplicaPeakRss,
    MaxMemory,
    Disk,
    /// All that the server has written to files.
    Written,
    RawBytes,
    /// The size in Redis of the data that stays hot, over `maxmemory`.
    DataPerByte,
    HitRate,
    HitRateBefore,
    /// The hit rate that the server had foreseen, and how far that was off.
    Estimate,
    EstimateError,
    LockShare,
    /// The rate at which the execution lock would be held all the time, given enough cores.
    LockCeiling,
}

#[derive(Clone, Copy)]
enum Unit {
    Count,
    Time,
    Bytes,
    Share,
}

impl Metric {
    fn describe(self) -> (&'static str, Unit) {
        match self {
            Self::Requests => ("requests", Unit::Count),
            Self::Rate => ("requests/s", Unit::Count),
            Self::StartingRate => ("starting requests/s", Unit::Count),
            Self::OneWorkerRate => ("one worker's requests/s", Unit::Count),
            Self::Mean => ("mean", Unit::Time),
            Self::Median => ("p50", Unit::Time),
            Self::P99 => ("p99", Unit::Time),
            Self::P999 => ("p99.9", Unit::Time),
            Self::Slowest => ("slowest", Unit::Time),
            Self::ServerCpu => ("server CPU", Unit::Time),
            Self::TenthSizeCpu => ("CPU at a tenth the size", Unit::Time),
            Self::ClientCpu => ("client CPU", Unit::Time),
            Self::OtherWork => ("other work", Unit::Time),
            Self::Recovery => ("recovery", Unit::Time),
            Self::Differences => ("differences", Unit::Count),
            Self::PeakRss => ("peak RSS", Unit::Bytes),
            Self::ReplicaPeakRss => ("replica's peak RSS", Unit::Bytes),
            Self::MaxMemory => ("maxmemory", Unit::Bytes),
            Self::Disk => ("disk", Unit::Bytes),
            Self::Written => ("written", Unit::Bytes),
            Self::RawBytes => ("raw bytes", Unit::Bytes),
            Self::DataPerByte => ("data per byte", Unit::Count),
            Self::HitRate => ("hot hits", Unit::Share),
            Self::HitRateBefore => ("hot hits before", Unit::Share),
            Self::Estimate => ("estimate", Unit::Share),
            Self::EstimateError => ("error", Unit::Share),
            Self::CpuRatio => ("CPU over that without", Unit::Count),
            Self::RateRatio => ("rate over that without", Unit::Count),
            Self::Warming => ("until 90% hits", Unit::Time),
            Self::LockShare => ("CPU under lock", Unit::Share),
            Self::LockCeiling => ("ceiling/s", Unit::Count),
        }
    }

    pub fn name(self) -> &'static str {
        self.describe().0
    }

    pub fn format(self, value: f64) -> String {
        match self.describe().1 {
            Unit::Count if value >= 1e6 => format!("{}M", figure(value / 1e6)),
            Unit::Count if value >= 1e3 => format!("{}k", figure(value / 1e3)),
            Unit::Count if value.fract() == 0.0 => value.to_string(),
            Unit::Count => figure(value),
            Unit::Time if value >= 1.0 => format!("{} s", figure(value)),
            Unit::Time if value >= 1e-3 => format!("{} ms", figure(value * 1e3)),
            Unit::Time => format!("{} µs", figure(value * 1e6)),
            Unit::Bytes => format!("{} MiB", figure(value / f64::from(1 << 20))),
            Unit::Share => format!("{}%", figure(value * 100.0)),
        }
    }
}

/// About three significant digits.
pub fn figure(value: f64) -> String {
    let decimals = [100.0, 10.0, 0.1].iter().filter(|&&bound| value < bound).count();
    format!("{value:.decimals$}")
}

pub fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    let upper = values.get(values.len() / 2)?;
    Some(upper.midpoint(values[(values.len() - 1) / 2]))
}

#[derive(Clone, Default)]
pub struct Sample(BTreeMap<Metric, f64>);

impl Sample {
    /// Leaves the metric out if the value is `None`, or a quotient of nothing.
    pub fn with(mut self, metric: Metric, value: impl Into<Option<f64>>) -> Self {
        self.0.extend(value.into().filter(|it| it.is_finite()).map(|value| (metric, value)));
        self
    }

    pub fn get(&self, metric: Metric) -> Option<f64> {
        self.0.get(&metric).copied()
    }

    pub fn metrics<'a>(samples: impl IntoIterator<Item = &'a Self>) -> BTreeSet<Metric> {
        samples.into_iter().flat_map(|it| it.0.keys().copied()).collect()
    }

    /// The median of each metric, except for those that state a worst case.
    pub fn combine(rounds: &[Self]) -> Self {
        Self::metrics(rounds).into_iter().fold(Self::default(), |combined, metric| {
            let values = rounds.iter().filter_map(|it| it.get(metric));
            let value = match metric {
                Metric::Slowest | Metric::PeakRss | Metric::Differences => values.reduce(f64::max),
                _ => median(values.collect()),
            };
            combined.with(metric, value)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounds_give_the_median_rate_and_the_worst_pause() {
        let round =
            |value| Sample::default().with(Metric::Rate, value).with(Metric::Slowest, value);
        let combined = Sample::combine(&[9.0, 1.0, 2.0, 4.0].map(round));
        assert_eq!(combined.get(Metric::Rate), Some(3.0));
        assert_eq!(combined.get(Metric::Slowest), Some(9.0));
    }
}
