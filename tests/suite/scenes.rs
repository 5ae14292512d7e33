//! Replays the scenes in `tests/scenes`: transcripts for several clients.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::path::Path;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, bail, ensure};
use thermocline_tests::client::split;
use thermocline_tests::peers::skip_without;
use thermocline_tests::server::Settings;
use thermocline_tests::{Client, Program, Server};

use crate::support::{SUB_KEYED, files_under, id_of, knob, wait_for_info};

#[test]
fn hot() -> Result<()> {
    replay(Program::Thermocline, &[], false)
}

#[test]
fn sub_keyed_and_cold() -> Result<()> {
    replay(Program::Thermocline, SUB_KEYED, true)
}

#[test]
fn as_long_commands() -> Result<()> {
    replay(Program::Thermocline, &[("inline-work-limit", "1"), ("io-threads", "3")], true)
}

/// Shows that the scenes themselves are right.
#[test]
fn on_redis() -> Result<()> {
    if skip_without(Program::Redis)? {
        return Ok(());
    }
    replay(Program::Redis, &[("hz", "500")], false)
}

fn replay(program: Program, settings: Settings, is_cold: bool) -> Result<()> {
    let (server, filter) =
        (Server::start(program, settings)?, knob("THERMOCLINE_CASES", String::new())?);
    let (director, clients) = (server.client()?, HashMap::new());
    let mut stage = Stage { server: &server, director, clients, last_id: String::new() };
    for path in files_under(&Path::new(env!("CARGO_MANIFEST_DIR")).join("scenes"))? {
        let text = format!("\n{}", fs::read_to_string(&path)?);
        for scene in text.split("\n# ").skip(1) {
            let mut rows = scene.lines().map(str::trim).filter(|row| !row.is_empty());
            let name = format!("{}: {}", path.display(), rows.next().unwrap_or_default());
            if !name.contains(&filter) {
                continue;
            }
            for row in rows {
                if is_cold {
                    stage.director.run_ok("DEBUG EVICT")?;
                }
                stage.play(row).with_context(|| format!("{name}\n{row}\n{}", server.log_tail()))?;
            }
            stage.clear().context(name)?;
        }
    }
    Ok(())
}

struct Stage<'a> {
    server: &'a Server,
    director: Client,
    clients: HashMap<String, Client>,
    /// What `$ID` stands for.
    last_id: String,
}

impl Stage<'_> {
    fn play(&mut self, row: &str) -> Result<()> {
        match row.split_once(' ').context("a row has at least two words")? {
            ("@sleep", seconds) => thread::sleep(Duration::try_from_secs_f64(seconds.parse()?)?),
            ("@blocked", count) => {
                wait_for_info(&mut self.director, "blocked_clients", count.parse()?)?;
            }
            ("@close", name) => {
                self.clients.remove(name).context("no such client")?;
                self.wait_for_departures()?;
            }
            ("@id", name) => self.last_id = id_of(self.client(name)?)?,
            (name, action) => {
                let action = action.replace("$ID", &self.last_id);
                act(self.client(name)?, &action)?;
            }
        }
        Ok(())
    }

    fn client(&mut self, name: &str) -> Result<&mut Client> {
        Ok(match self.clients.entry(name.into()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(self.server.client()?),
        })
    }

    fn wait_for_departures(&mut self) -> Result<()> {
        wait_for_info(&mut self.director, "connected_clients", self.clients.len() + 1)
    }

    /// Clients that go must leave nothing behind.
    fn clear(&mut self) -> Result<()> {
        self.clients.clear();
        self.wait_for_departures()?;
        for field in [
            "blocked_clients",
            "pubsub_channels",
            "pubsub_patterns",
            "pubsubshard_channels",
            "tracking_clients",
        ] {
            ensure!(self.director.info("all", field)? == "0", "{field} is not 0");
        }
        self.director.run_ok("CONFIG SET notify-keyspace-events ''")?;
        self.director.run_ok("FLUSHALL")
    }
}

fn act(client: &mut Client, action: &str) -> Result<()> {
    if let Some(line) = action.strip_suffix(" ...") {
        // Both arrive together, so the reply to the first shows that the second has run.
        client.send(&["PING"]);
        client.send(&split(line)?);
        ensure!(client.read()?.to_string() == "+PONG", "a reply was left unread");
        return Ok(());
    }
    let Some((line, expected)) = action.split_once("=> ") else { bail!("expected `=>` or `...`") };
    if !line.is_empty() {
        client.send(&split(line)?);
    }
    let reply = client.read()?;
    ensure!(reply.to_string() == expected || (expected == "*" && !reply.is_error()), "got {reply}");
    Ok(())
}
