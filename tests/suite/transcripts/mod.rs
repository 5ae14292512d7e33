//! Replays every transcript in every mode: no reply may depend on which tier holds the data.
//!
//! Cases that keep to one database run side by side, each in its own, one row each per round. One
//! restart or sleep then serves them all, so a replay takes as long as its longest case.

mod case;
mod pattern;

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use thermocline_tests::peers::skip_without;
use thermocline_tests::server::Settings;
use thermocline_tests::{Client, Program, Server};

use self::case::{Case, Row, Scope};
use crate::support::{NO_FSYNC, SUB_KEYED, abridged, knob};

/// The transcripts of commands that the tests' build of Redis lacks.
const MODULE_FILES: &[&str] = &["/bloom.txt:", "/json.txt:"];

#[test]
fn hot() -> Result<()> {
    Mode::PLAIN.replay()
}

#[test]
fn cold() -> Result<()> {
    Mode { between_rows: Disturbance::EmptyHotTier, ..Mode::PLAIN }.replay()
}

#[test]
fn restarted() -> Result<()> {
    Mode { between_rows: Disturbance::Restart, ..Mode::PLAIN }.replay()
}

#[test]
fn sub_keyed() -> Result<()> {
    Mode { settings: SUB_KEYED, ..Mode::PLAIN }.replay()
}

#[test]
fn sub_keyed_and_cold() -> Result<()> {
    Mode { settings: SUB_KEYED, between_rows: Disturbance::EmptyHotTier, ..Mode::PLAIN }.replay()
}

#[test]
fn as_long_commands() -> Result<()> {
    Mode { settings: &[("inline-work-limit", "1")], ..Mode::PLAIN }.replay()
}

/// Shows that the transcripts themselves are right.
#[test]
fn on_redis() -> Result<()> {
    if skip_without(Program::Redis)? {
        return Ok(());
    }
    // Each tick of Redis's clock looks for expired keys in only 16 databases.
    Mode { program: Program::Redis, settings: &[("hz", "500")], ..Mode::PLAIN }.replay()
}

struct Mode {
    program: Program,
    settings: Settings<'static>,
    between_rows: Disturbance,
}

#[derive(PartialEq)]
enum Disturbance {
    None,
    EmptyHotTier,
    Restart,
}

impl Mode {
    const PLAIN: Self =
        Self { program: Program::Thermocline, settings: &[], between_rows: Disturbance::None };

    fn replay(&self) -> Result<()> {
        let filter = knob("THERMOCLINE_CASES", String::new())?;
        let mut cases = case::load_all()?;
        cases.retain(|case| {
            case.name.contains(&filter) || case.rows.iter().any(|row| row.place.contains(&filter))
        });
        ensure!(!cases.is_empty(), "no case's name or file contains {filter:?}");
        if self.program == Program::Redis {
            let needs_module = |row: &Row| MODULE_FILES.iter().any(|file| row.place.contains(file));
            cases.retain(|case| !case.rows.iter().any(needs_module));
        }

        let mut failures = Vec::new();
        let (together, alone): (Vec<_>, Vec<_>) =
            cases.iter().partition(|case| case.scope == Scope::Database);
        let mut server = self.start(&[("databases", &together.len().max(1).to_string())])?;
        self.play(&mut server, &together, &mut failures).with_context(|| server.log_tail())?;
        server = self.start(&[])?;
        for case in alone {
            self.play(&mut server, &[case], &mut failures).with_context(|| server.log_tail())?;
            match case.scope {
                Scope::Process => server = self.start(&[])?,
                _ => server.client()?.run_ok("FLUSHALL")?,
            }
        }
        ensure!(failures.is_empty(), "{} cases failed:\n{}", failures.len(), failures.join("\n"));
        Ok(())
    }

    fn start(&self, settings: Settings) -> Result<Server> {
        Server::start(self.program, &[NO_FSYNC, self.settings, settings].concat())
    }

    fn play(&self, server: &mut Server, cases: &[&Case], failures: &mut Vec<String>) -> Result<()> {
        let mut players: Vec<_> = (cases.iter().zip(0..))
            .map(|(case, database)| Player { case, rows: &case.rows, database, client: None })
            .collect();
        for round in 0.. {
            let mut sleep = Duration::ZERO;
            for player in &mut players {
                sleep = sleep.max(player.take_turn(self, server, failures)?);
            }
            players.retain(|player| !player.rows.is_empty());
            if players.is_empty() {
                break;
            }
            match self.between_rows {
                Disturbance::None => {}
                Disturbance::EmptyHotTier => server.client()?.run_ok("DEBUG EVICT")?,
                Disturbance::Restart => {
                    if round % 2 == 0 { server.kill_and_restart() } else { server.restart() }?;
                    players.iter_mut().for_each(|player| player.client = None);
                }
            }
            thread::sleep(sleep);
        }
        Ok(())
    }
}

/// A case under way.
struct Player<'a> {
    case: &'a Case,
    /// The rows still to play. The first wrong reply empties it.
    rows: &'a [Row],
    database: usize,
    client: Option<Client>,
}

impl Player<'_> {
    /// Plays rows up to the next point where the mode may disturb the server. Returns how long to
    /// sleep after that.
    fn take_turn(
        &mut self,
        mode: &Mode,
        server: &Server,
        failures: &mut Vec<String>,
    ) -> Result<Duration> {
        let client = match &mut self.client {
            Some(client) => client,
            None => {
                let client = self.client.insert(server.client()?);
                client.run_ok(&format!("SELECT {}", self.database))?;
                client
            }
        };
        while !self.rows.is_empty() {
            // Rows before a sleep may race a short deadline, so they go in one pipeline.
            let last = self.rows.iter().position(|row| !row.sleep_after.is_zero()).unwrap_or(0);
            let burst;
            (burst, self.rows) = self.rows.split_at(last + 1);
            burst.iter().for_each(|row| client.send(&row.args));
            for row in burst {
                let reply =
                    client.read().with_context(|| format!("{}: {}", row.place, row.text))?;
                let sub_keyed = mode.settings == SUB_KEYED;
                let expected = if sub_keyed { &row.expected_sub_keyed } else { &row.expected };
                if !expected.matches(&reply) {
                    let (name, reply) = (&self.case.name, abridged(reply, 1000));
                    failures.push(format!("{} ({name})\n  {}\n  got {reply}", row.place, row.text));
                    self.rows = &[];
                    return Ok(Duration::ZERO);
                }
                self.database = row.selects.unwrap_or(self.database);
            }
            let holds_state = burst[last].in_transaction || self.case.scope == Scope::Process;
            if !(holds_state && mode.between_rows == Disturbance::Restart) {
                return Ok(burst[last].sleep_after);
            }
            thread::sleep(burst[last].sleep_after);
        }
        Ok(Duration::ZERO)
    }
}
