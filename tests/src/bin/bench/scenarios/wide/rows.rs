//! A row is a line of a table on one dataset. This picks the rows, loads their data and times them.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustls::ClientConfig;
use thermocline_tests::Program::{Kvrocks, Thermocline};
use thermocline_tests::{Client, Reply};

use super::dataset::{Dataset, Scale, Size};
use super::kinds::Kind;
use super::table::{Flag, Line};
use super::template::{Draw, Slot};
use crate::load::{Command, Load, Nulls, Request, Turn};
use crate::machine;
use crate::random::Shuffle;
use crate::sample::{Metric, Sample};
use crate::subject::Subject;

/// Costly requests are pipelined less deeply, so that a row does not outlast its time by much.
const BATCH_TIME: Duration = Duration::from_millis(10);

/// The datasets that the chosen rows need, each once.
pub struct Datasets {
    scale: Scale,
    chosen: Vec<Rc<Dataset>>,
}

impl Datasets {
    pub fn new(scale: Scale) -> Self {
        Self { scale, chosen: Vec::new() }
    }

    /// The row of a line on one kind and size of data, if `wants` its name.
    pub fn row<'a>(
        &mut self,
        line: &'a Line,
        (kind, size): (&'static Kind, Size),
        wants: impl Fn(&str) -> bool,
    ) -> Option<Row<'a>> {
        let dataset = Dataset::new(kind, size, self.scale);
        let name = format!("{}:{}", line.name, dataset.name);
        if !wants(&name) {
            return None;
        }
        let known = self.chosen.iter().position(|it| it.name == dataset.name);
        let at = known.unwrap_or(self.chosen.len());
        if known.is_none() {
            self.chosen.push(Rc::new(dataset));
        }
        Some(Row { name, line, size, dataset: self.chosen[at].clone() })
    }

    /// The rows of these lines whose names it `wants`.
    pub fn rows<'a>(
        &mut self,
        lines: impl IntoIterator<Item = &'a Line>,
        wants: impl Fn(&str) -> bool,
    ) -> Vec<Row<'a>> {
        let mut rows = Vec::new();
        for line in lines {
            rows.extend(line.data.iter().filter_map(|&data| self.row(line, data, &wants)));
        }
        rows
    }

    pub fn load(&self, subject: &mut Subject) -> Result<()> {
        for dataset in &self.chosen {
            let lacks_type = dataset.kind.name == "hash-ttl" && subject.program == Kvrocks;
            if !lacks_type {
                dataset.load(subject)?;
            }
        }
        Ok(())
    }
}

/// How rows are timed.
#[derive(Clone, Copy)]
pub struct Trial<'a> {
    pub time: Duration,
    pub seed: u64,
    /// The server's caches are emptied whenever a row has been through its data.
    pub is_cold: bool,
    pub tls: Option<&'a Arc<ClientConfig>>,
    /// Fills the slot `<port>`.
    pub second_port: u16,
}

pub struct Row<'a> {
    /// Such as `hget-absent:hash-large`.
    pub name: String,
    pub line: &'a Line,
    pub size: Size,
    pub dataset: Rc<Dataset>,
}

impl Row<'_> {
    /// Fills the slots for the next turn on a key.
    pub fn draw<'a>(&'a self, key: u64, random: &mut fastrand::Rng) -> Draw<'a> {
        let dataset = &*self.dataset;
        Draw {
            index: random.u64(..dataset.size),
            random: random.u64(..),
            serial: dataset.turns.replace(dataset.turns.get() + 1),
            ..Draw::new(dataset, key)
        }
    }

    pub fn prologue(&self) -> Result<Vec<Command>> {
        self.line.prologue.commands(&Draw::new(&self.dataset, 0))
    }

    /// Sends the prologue, and returns what fills the slot `<reply>`.
    pub fn greet(&self, client: &mut Client) -> Result<Vec<u8>> {
        let replies = call_each(client, &self.prologue()?)?;
        if !self.line.template.has(Slot::Reply) {
            return Ok(Vec::new());
        }
        let last = replies.last().and_then(|reply| reply.leaves().pop());
        Ok(last.context("the prologue has no reply")?.bytes()?.to_vec())
    }

    /// The figures of one round. There are none if a peer lacks a command or an option.
    pub fn measure(&self, subject: &mut Subject, trial: Trial) -> Result<Sample> {
        let seed = trial.seed.wrapping_mul(1 << 32) + subject.next_seed();
        let reply = match self.try_once(subject, trial) {
            Err(error) if subject.program != Thermocline && error.is::<Refusal>() => {
                return Ok(Sample::default());
            }
            reply => reply?,
        };
        let (prologue, pid) = (self.prologue()?, subject.server.pid());
        let dataset = &*self.dataset;
        let clients = if self.line.has(Flag::Alone) { 1 } else { dataset.clients };
        let mut load = Load::new(clients as usize, 16)
            .lasting(trial.time)
            .pacing(BATCH_TIME)
            .with_nulls(if self.line.has(Flag::Idle) { Nulls::Accepted } else { Nulls::Nested })
            .greeting(&prologue);
        let mut port = subject.server.port();
        if let Some(config) = trial.tls {
            load = load.over_tls(config);
            port = subject.ask("CONFIG GET tls-port")?.pairs()?[0].1.integer()? as u16;
        }
        if trial.is_cold {
            load = load.requests(dataset.cold_turns());
            subject.empty_caches()?;
        }
        let mut connections = load.connect(port)?;

        // Each client goes round its own keys, so that nobody comes between a turn's commands.
        let share = dataset.keys / dataset.clients;
        let mut positions = vec![seed % share; clients as usize];
        let mut make = |request: &mut Request, turn: &mut Turn| {
            positions[turn.client] += 1;
            let key = turn.client as u64 * share + Shuffle::new(share).at(positions[turn.client]);
            let draw = self.draw(key, &mut turn.random);
            let draw = Draw { reply: &reply, port: trial.second_port, ..draw };
            self.line.template.write(&draw, request);
        };

        let cpu_before = machine::cpu_seconds(pid)?;
        let (mut requests, mut seconds) = (0.0, 0.0);
        for pass in 0.. {
            let sample = connections.send(seed + (pass << 20), &mut make)?;
            let sent = sample.get(Metric::Requests).context("nothing was sent")?;
            requests += sent;
            seconds += sent / sample.get(Metric::Rate).context("no time has passed")?;
            if trial.is_cold {
                // This is when our writes reach RocksDB, so it counts, but for its wait on a sync.
                let before = machine::cpu_seconds(pid)?;
                subject.empty_caches()?;
                seconds += machine::cpu_seconds(pid)? - before;
            }
            // A further pass is taken only if it is likely to end in time.
            if seconds + seconds / (pass + 1) as f64 > trial.time.as_secs_f64() {
                break;
            }
        }
        Ok(Sample::default()
            .with(Metric::Requests, requests)
            .with(Metric::Rate, requests / seconds)
            .with(Metric::ServerCpu, (machine::cpu_seconds(pid)? - cpu_before) / requests))
    }

    /// Takes one turn by itself, to learn whether the server knows its commands.
    fn try_once(&self, subject: &Subject, trial: Trial) -> Result<Vec<u8>> {
        let mut client = subject.client()?;
        let reply = self.greet(&mut client)?;
        let draw = self.draw(0, &mut fastrand::Rng::with_seed(trial.seed));
        let draw = Draw { reply: &reply, port: trial.second_port, ..draw };
        call_each(&mut client, &self.line.template.commands(&draw)?)?;
        Ok(reply)
    }
}

/// An error reply.
#[derive(Debug)]
struct Refusal(Reply);

impl std::fmt::Display for Refusal {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "the server answered {}", self.0)
    }
}

/// Sends commands one by one, and stops at the first error, even one within a reply.
pub fn call_each(client: &mut Client, commands: &[Command]) -> Result<Vec<Reply>> {
    let mut replies = Vec::new();
    for command in commands {
        let mut reply = client.call(command)?;
        // A subscriber gets its own message, and perhaps before the reply.
        while matches!(&reply, Reply::Push(items) if items[0] == Reply::bulk("message")) {
            reply = client.read()?;
        }
        if let Some(error) = reply.leaves().into_iter().find(|leaf| leaf.is_error()) {
            bail!(Refusal(error.clone()));
        }
        replies.push(reply);
    }
    Ok(replies)
}
