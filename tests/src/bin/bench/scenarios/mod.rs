//! The scenarios, in the order in which they run.

mod archive;
mod board;
mod capacity;
mod churn;
mod cluster;
mod cold;
mod collections;
mod curve;
mod debian;
mod greedy;
mod growth;
mod hot;
mod import;
mod ingest;
mod isolation;
mod maxdisk;
mod profiles;
mod replication;
mod stock;
mod warm;
mod wide;
mod zipf;

use anyhow::Result;
use thermocline_tests::Program::{self, Kvrocks, Redis};

use crate::stage::Stage;

pub struct Scenario {
    pub name: &'static str,
    /// What it measures, and the names of its rows.
    pub summary: &'static str,
    pub peers: &'static [Program],
    /// Peers that no target needs. They run at full size, or when asked for by name.
    pub extras: &'static [Program],
    pub run: fn(&mut Stage) -> Result<()>,
}

pub const SCENARIOS: &[Scenario] = &[
    hot::PIPELINED,
    stock::SCENARIO,
    hot::UNPIPELINED,
    hot::ALWAYS,
    debian::SCENARIO,
    profiles::SCENARIO,
    capacity::SCENARIO,
    cold::SCENARIO,
    ingest::SCENARIO,
    growth::SCENARIO,
    import::SCENARIO,
    zipf::SCENARIO,
    isolation::SCENARIO,
    greedy::SCENARIO,
    board::RANK,
    board::HUGE,
    collections::SCENARIO,
    churn::SCENARIO,
    maxdisk::SCENARIO,
    replication::SCENARIO,
    cluster::SCENARIO,
    curve::SCENARIO,
    warm::SCENARIO,
    archive::SCENARIO,
    wide::HOT,
    wide::MODULES,
    wide::COLD,
    wide::WAYS,
    wide::GROWTH,
    wide::WORKERS,
    wide::CEILING,
];

/// A quick run stays under ten minutes by leaving these out, unless they are asked for by name.
pub const NOT_QUICK: &[&str] = &[
    debian::SCENARIO.name,
    capacity::SCENARIO.name,
    cold::SCENARIO.name,
    growth::SCENARIO.name,
    import::SCENARIO.name,
    collections::SCENARIO.name,
    maxdisk::SCENARIO.name,
    cluster::SCENARIO.name,
    curve::SCENARIO.name,
    warm::SCENARIO.name,
    archive::SCENARIO.name,
    wide::HOT.name,
    wide::MODULES.name,
    wide::COLD.name,
    wide::WAYS.name,
    wide::GROWTH.name,
    wide::WORKERS.name,
    wide::CEILING.name,
];

const BOTH_PEERS: &[Program] = &[Redis, Kvrocks];
