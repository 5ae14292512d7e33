//! What to run and at which size, from the command line.

use std::path::PathBuf;
use std::time::Duration;

use clap::Parser;
use thermocline_tests::Program;

use crate::scenarios::NOT_QUICK;

pub const PROGRAMS: [Program; 3] = [Program::Thermocline, Program::Redis, Program::Kvrocks];

/// Runs Thermocline, Redis and Kvrocks in turn under equal settings.
///
/// The servers keep their data under $TMPDIR. The exit code is 1 if a server failed a row; a missed
/// target is only reported.
#[derive(Parser)]
#[command(name = "bench")]
pub struct Plan {
    /// Runs only the rows whose SCENARIO/ROW name starts like this: `hot`, `profiles/get`
    filters: Vec<String>,
    /// Runs only these servers: thermocline, redis, kvrocks
    #[arg(long = "server", value_name = "NAMES", value_delimiter = ',', value_parser = program)]
    servers: Vec<Program>,
    /// Runs every scenario, at full size and longer, with the peers that no target needs. Takes hours
    #[arg(long)]
    pub full: bool,
    /// Rounds to take the median of [default: 3, or 5 with --full; in `wide` scenarios 1, or 3]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: Option<u32>,
    /// Adds rounds until each row has run this long, to give a profiler time
    #[arg(long, default_value_t = 0)]
    pub seconds: u64,
    /// How long a round of a `wide` scenario lasts, in milliseconds [default: 50, or 300 with --full]
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..))]
    millis: Option<u64>,
    /// Picks the names and sizes of the `wide` scenarios' data [default: a new one each run]
    #[arg(long, default_value_t = fastrand::u64(..1_000_000), hide_default_value = true)]
    pub seed: u64,
    /// Shrinks all data to this percentage, to try a scenario out. Targets then mean little
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u64).range(1..=100))]
    pub percent: u64,
    /// The folder for the tables and the chart
    #[arg(long, default_value = "target/bench")]
    pub out: PathBuf,
    /// Lists the scenarios and their rows
    #[arg(long)]
    pub list: bool,
}

fn program(name: &str) -> Result<Program, &'static str> {
    let found = PROGRAMS.into_iter().find(|it| format!("{it:?}").eq_ignore_ascii_case(name.trim()));
    found.ok_or("expected thermocline, redis or kvrocks")
}

impl Plan {
    /// Whether to run any row whose name starts with `prefix`.
    pub fn selects(&self, prefix: &str) -> bool {
        self.selects_row(prefix) || self.filters.iter().any(|it| it.starts_with(prefix))
    }

    pub fn selects_scenario(&self, name: &str) -> bool {
        self.selects(name) && (self.full || !self.filters.is_empty() || !NOT_QUICK.contains(&name))
    }

    pub fn selects_row(&self, name: &str) -> bool {
        self.filters.is_empty() || self.filters.iter().any(|it| name.starts_with(it))
    }

    /// The servers for a scenario that always has `peers` and can also take `extras`.
    pub fn programs(&self, peers: &[Program], extras: &[Program]) -> Vec<Program> {
        let takes_part = |program: &Program| {
            let needed = *program == Program::Thermocline || peers.contains(program);
            if self.servers.is_empty() {
                needed || self.full && extras.contains(program)
            } else {
                self.servers.contains(program) && (needed || extras.contains(program))
            }
        };
        PROGRAMS.into_iter().filter(takes_part).collect()
    }

    pub fn pick<T>(&self, quick: T, full: T) -> T {
        if self.full { full } else { quick }
    }

    /// A number of keys, elements or operations.
    pub fn size(&self, quick: u64, full: u64) -> u64 {
        self.pick(quick, full) * self.percent / 100
    }

    pub fn rounds(&self) -> u32 {
        self.rounds_or(3, 5)
    }

    pub fn rounds_or(&self, quick: u32, full: u32) -> u32 {
        self.rounds.unwrap_or(self.pick(quick, full))
    }

    /// How long a timed trial lasts.
    pub fn trial_time(&self) -> Duration {
        Duration::from_millis(self.pick(400, 2000))
    }

    /// How long a trial lasts in a survey, which has hundreds of rows.
    pub fn survey_time(&self) -> Duration {
        Duration::from_millis(self.millis.unwrap_or(self.pick(50, 300)))
    }

    /// A partial run has a name of its own, so that it never overwrites a whole one.
    pub fn report_name(&self) -> &'static str {
        let whole = self.filters.is_empty() && self.servers.is_empty() && self.percent == 100;
        if whole { self.pick("quick", "full") } else { "partial" }
    }
}

#[cfg(test)]
mod tests {
    use Program::{Kvrocks, Redis, Thermocline};

    use super::*;

    #[test]
    fn a_filter_selects_its_scenario_and_rows_but_not_shorter_rows() {
        let plan = Plan::parse_from(["bench", "profiles/get-pipelined", "hot"]);
        assert!(plan.selects("profiles") && plan.selects("profiles/get"));
        assert!(plan.selects_row("profiles/get-pipelined-dropped"));
        assert!(plan.selects_row("hot-always/set"));
        assert!(!plan.selects_row("profiles/get") && !plan.selects("zipf"));
    }

    #[test]
    fn a_slow_scenario_runs_at_full_size_or_by_name() {
        let runs = |args: &[&str]| Plan::parse_from(args).selects_scenario("import");
        assert!(runs(&["bench", "--full"]) && runs(&["bench", "import/board"]));
        assert!(!runs(&["bench"]) && !runs(&["bench", "--full", "hot"]));
    }

    #[test]
    fn extra_peers_run_at_full_size_or_by_name() {
        let programs = |args: &[&str]| Plan::parse_from(args).programs(&[Redis], &[Kvrocks]);
        assert_eq!(programs(&["bench"]), [Thermocline, Redis]);
        assert_eq!(programs(&["bench", "--full"]), [Thermocline, Redis, Kvrocks]);
        assert_eq!(programs(&["bench", "--server", "KVrocks,redis"]), [Redis, Kvrocks]);
    }
}
