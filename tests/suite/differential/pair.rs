//! Two servers kept in step: Redis, and the one under test.

use std::collections::VecDeque;
use std::fmt::{self, Write};

use anyhow::{Context, Result, bail, ensure};
use thermocline_tests::reply::Quoted;
use thermocline_tests::{Client, Reply, Server};

use super::draft::Command;
use super::rules::Rule;
use crate::support::abridged;

/// How many commands are remembered, and how many of them a report shows.
const HISTORY_KEPT: usize = 5000;
const HISTORY_SHOWN: usize = 40;

/// Commands that bear on a key without naming it.
const KEYLESS_WRITES: [&str; 4] = ["SELECT", "SWAPDB", "FLUSHDB", "FLUSHALL"];

pub enum Step {
    Both(Command),
    /// A line that only the server under test runs, and that must answer OK.
    Ours(String),
}

pub enum Event {
    /// A command with the reply that Redis gave.
    Ran(Command, Reply),
    Note(String),
}

pub struct Pair {
    pub ours: Server,
    client: Client,
    _redis: Server,
    pub oracle: Client,
    protocol: u8,
    pub history: VecDeque<Event>,
}

impl Pair {
    pub fn new(redis: Server, ours: Server) -> Result<Self> {
        let (client, oracle) = (ours.client()?, redis.client()?);
        Ok(Self { ours, client, _redis: redis, oracle, protocol: 2, history: VecDeque::new() })
    }

    /// Runs the steps as one pipeline on both servers at once. Only the last may be a `Take`.
    pub fn pipeline(&mut self, steps: Vec<Step>) -> Result<()> {
        for step in &steps {
            match step {
                Step::Both(command) => self.send(command),
                Step::Ours(line) => self.client.send(&line.split(' ').collect::<Vec<_>>()),
            }
        }
        self.oracle.flush()?;
        self.client.flush()?;
        for step in steps {
            match step {
                Step::Both(command) => {
                    let (listed, expected, actual) = self.read(&command)?;
                    self.judge(command, listed, expected, actual)?;
                }
                Step::Ours(line) => {
                    let reply = self.client.read().context(line.clone())?;
                    ensure!(reply == Reply::ok(), "{line} => {reply}");
                    self.record(Event::Note(line));
                }
            }
        }
        Ok(())
    }

    /// Like `pipeline`, between MULTI and EXEC.
    pub fn transaction(&mut self, commands: Vec<Command>) -> Result<()> {
        let [multi, exec] = ["MULTI", "EXEC"].map(|name| Command::new(&[name], Rule::Exact));
        self.record(Event::Note("MULTI".into()));
        [&multi].into_iter().chain(&commands).chain([&exec]).for_each(|it| self.send(it));
        for command in [&multi].into_iter().chain(&commands) {
            let (_, expected, actual) = self.read(command)?;
            ensure!(expected == actual, self.difference(command, &expected, &actual));
        }
        match self.read(&exec).with_context(|| format!("after queueing {commands:?}"))? {
            (_, Reply::Array(expected), Reply::Array(actual)) if actual.len() == commands.len() => {
                let mut expected = expected.into_iter();
                for (command, actual) in commands.into_iter().zip(actual) {
                    let listed = command.listing().and_then(|_| expected.next());
                    let expected = expected.next().context("Redis's EXEC is too short")?;
                    self.judge(command, listed, expected, actual)?;
                }
            }
            (_, expected, actual) => {
                let report = || self.difference(&exec, &expected, &actual);
                ensure!(expected == actual, "{}\n  after queueing {commands:?}", report());
                commands.into_iter().for_each(|it| self.record(Event::Ran(it, expected.clone())));
            }
        }
        self.record(Event::Note("EXEC".into()));
        Ok(())
    }

    /// Runs a `WATCH`, which the history only notes.
    pub fn watch(&mut self, command: &Command) -> Result<()> {
        self.send(command);
        let (_, expected, actual) = self.read(command)?;
        ensure!(expected == actual, self.difference(command, &expected, &actual));
        self.record(Event::Note("WATCH".into()));
        Ok(())
    }

    /// Runs one command by itself, which may be a `Walk`.
    pub fn run(&mut self, command: Command) -> Result<()> {
        let Rule::Walk(elements) = command.rule else {
            return self.pipeline(vec![Step::Both(command)]);
        };
        let expected = command.walk(elements, &mut self.oracle)?;
        let actual = command.walk(elements, &mut self.client);
        let actual = actual.with_context(|| self.story(&command))?;
        self.judge(command, None, expected, actual)
    }

    /// Makes `copy` on each server what `key` is on the other.
    pub fn restore_from_each_other(&mut self, key: &[u8], copy: &[u8]) -> Result<()> {
        let payloads = [self.client.call(&[b"DUMP", key])?, self.oracle.call(&[b"DUMP", key])?];
        for (client, payload) in [&mut self.oracle, &mut self.client].into_iter().zip(payloads) {
            let reply = client.call(&[b"RESTORE", copy, b"0", payload.bytes()?])?;
            ensure!(reply == Reply::ok(), "RESTORE of {} => {reply}", abridged(payload, 1500));
        }
        Ok(())
    }

    /// Goes from RESP2 to RESP3, or back.
    pub fn switch_protocol(&mut self) -> Result<()> {
        self.protocol = 5 - self.protocol;
        greet(&mut self.oracle, self.protocol)?;
        greet(&mut self.client, self.protocol)
    }

    pub fn kill_and_restart(&mut self) -> Result<()> {
        self.record(Event::Note("kill -9 and restart".into()));
        self.ours.kill_and_restart()?;
        self.client = self.ours.client()?;
        greet(&mut self.client, self.protocol)?;
        let select = format!("SELECT {}", self.database()?);
        self.client.run_ok(&select)
    }

    /// The selected database.
    pub fn database(&mut self) -> Result<String> {
        let info = self.oracle.run("CLIENT INFO")?;
        let database = info.text()?.split(' ').find_map(|field| field.strip_prefix("db="));
        Ok(database.context("CLIENT INFO lacks the database")?.into())
    }

    fn send(&mut self, command: &Command) {
        if let Some(listing) = command.listing() {
            self.oracle.send(&listing);
        }
        self.oracle.send(&command.args);
        self.client.send(&command.args);
    }

    /// Reads the listing if there is one, Redis's reply, and ours.
    fn read(&mut self, command: &Command) -> Result<(Option<Reply>, Reply, Reply)> {
        let listed = command.listing().map(|_| self.oracle.read()).transpose()?;
        let expected = self.oracle.read().with_context(|| format!("Redis fails on {command:?}"))?;
        Ok((listed, expected, self.client.read().with_context(|| self.story(command))?))
    }

    fn judge(
        &mut self,
        command: Command,
        listed: Option<Reply>,
        expected: Reply,
        actual: Reply,
    ) -> Result<()> {
        if !command.agrees(listed.as_ref(), &expected, &actual) {
            bail!(self.difference(&command, &expected, &actual));
        }
        let mirrored = self.oracle.pipeline(command.mirror(&expected, &actual)?)?;
        ensure!(!mirrored.iter().any(Reply::is_error), "mirroring {command:?} gave {mirrored:?}");
        self.record(Event::Ran(command, expected));
        Ok(())
    }

    fn record(&mut self, event: Event) {
        if self.history.len() == HISTORY_KEPT {
            self.history.pop_front();
        }
        self.history.push_back(event);
    }

    fn difference(&self, command: &Command, expected: &Reply, actual: &Reply) -> String {
        let mut report = self.story(command);
        let _ = write!(report, "\n  Redis: {}", abridged(expected, 1500));
        let _ = write!(report, "\n  ours:  {}", abridged(actual, 1500));
        let (expected, actual) = (expected.leaves(), actual.leaves());
        if expected.len().max(actual.len()) > 10 {
            let same = expected.iter().zip(&actual).take_while(|(a, b)| a == b).count();
            let [expected, actual] = [expected, actual].map(|leaves| {
                let next = &leaves[same..leaves.len().min(same + 4)];
                format!("{} of {}", abridged(format!("{next:?}"), 300), leaves.len())
            });
            let _ = write!(report, "\n  after {same} equal elements: {expected} against {actual}");
        }
        report
    }

    /// The command, after the recent events that concern its keys.
    fn story(&self, command: &Command) -> String {
        let concerns = |earlier: &Command| {
            earlier.keys().any(|key| command.keys().any(|it| it == key))
                || KEYLESS_WRITES.iter().any(|name| earlier.has(name))
                || command.keys.is_empty()
        };
        let mut lines: Vec<_> = (self.history.iter())
            .filter_map(|event| match event {
                Event::Ran(earlier, reply) => concerns(earlier).then(|| {
                    format!("{} => {}", abridged(format!("{earlier:?}"), 200), abridged(reply, 100))
                }),
                Event::Note(note) => Some(format!("({note})")),
            })
            .collect();
        lines.dedup_by(|next, previous| next.starts_with('(') && next == previous);
        let recent = lines[lines.len().saturating_sub(HISTORY_SHOWN)..].join("\n  ");
        let command = abridged(format!("{command:?}"), 3000);
        format!("recently:\n  {recent}\nthen, in RESP{}:\n  {command}", self.protocol)
    }
}

fn greet(client: &mut Client, protocol: u8) -> Result<()> {
    let reply = client.run(&format!("HELLO {protocol}"))?;
    ensure!(!reply.is_error(), "HELLO {protocol} => {reply}");
    Ok(())
}

/// As one would type it into `redis-cli`.
impl fmt::Debug for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_bare = |byte: &u8| byte.is_ascii_graphic() && !b"\"'".contains(byte);
        let args = self.args.iter().map(|arg| match str::from_utf8(arg) {
            Ok(word) if !arg.is_empty() && arg.iter().all(is_bare) => word.into(),
            _ => Quoted(arg).to_string(),
        });
        f.write_str(&args.collect::<Vec<_>>().join(" "))
    }
}
