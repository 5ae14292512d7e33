//! Sends the same random commands to Thermocline and to Redis, and compares every reply.
//!
//! The commands depend on the seed alone, never on a reply, so a failure can be run again.

mod access;
mod dataset;
mod draft;
mod generators;
mod newest;
mod notifications;
mod pair;
mod replication;
mod rules;
mod valkey;

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use thermocline_tests::peers::skip_without;
use thermocline_tests::server::Settings;
use thermocline_tests::{Program, Reply, Server};

use self::draft::Command;
use self::generators::Source;
use self::pair::{Event, Pair, Step};
use self::rules::Rule;
use crate::support::{CONSTANT_CUTS, NO_FSYNC, SUB_KEYED, TINY, knob, seed};

/// The tests below that run Thermocline. They share `THERMOCLINE_COMMANDS` equally.
const CONFIGURATIONS: usize = 6;
const COMMANDS_DEFAULT: usize = 90_000;

/// The datasets are compared, and the protocol is switched, after this many commands.
const LAP: usize = 2000;

/// A pipeline must fit in the socket's buffers, since nothing is read until all of it is sent.
const PIPELINE_BYTES_MAX: usize = 64 << 10;

/// These show in replies, so Redis gets them too.
const SMALL_STREAM_NODES: Settings =
    &[("stream-node-max-entries", "5"), ("stream-node-max-bytes", "150")];

/// Commands that can change a key without Redis aborting a `WATCH` of it. Ours aborts on any change.
const UNWATCHED_WRITES: [&str; 7] =
    ["BITFIELD", "XREADGROUP", "XACK", "XCLAIM", "XAUTOCLAIM", "XGROUP", "XSETID"];

/// What `retune_every` sets, and to what.
const TUNING: &[(&str, &[&str])] = &[
    ("hash-max-listpack-entries", &["0", "5", "128", "1000"]),
    ("hash-max-listpack-value", &["0", "8", "64"]),
    ("zset-max-listpack-entries", &["0", "5", "128", "1000"]),
    ("set-max-listpack-entries", &["0", "5", "128", "1000"]),
    ("set-max-intset-entries", &["0", "5", "512"]),
    ("list-max-listpack-size", &["1", "5", "128", "-2"]),
    ("index-node-size", &["32", "200", "4096"]),
    ("string-max-inline-size", &["0", "10", "4096"]),
    ("string-chunk-size", &["4", "50", "4096"]),
    ("max-dirty-size", &["4kb", "64kb", "4mb"]),
    ("inline-work-limit", &["1", "20", "10000"]),
];

#[test]
fn with_default_settings() -> Result<()> {
    Configuration { cold_every: Some(1000), ..Configuration::named("with_default_settings") }.test()
}

#[test]
fn with_tiny_nodes_and_constant_checkpoints() -> Result<()> {
    let name = "with_tiny_nodes_and_constant_checkpoints";
    Configuration {
        settings: &[TINY, CONSTANT_CUTS, SMALL_STREAM_NODES],
        ..Configuration::named(name)
    }
    .test()
}

#[test]
fn sub_keyed_and_often_cold() -> Result<()> {
    let base = Configuration::named("sub_keyed_and_often_cold");
    Configuration { settings: &[SUB_KEYED], cold_every: Some(25), ..base }.test()
}

#[test]
fn as_long_commands() -> Result<()> {
    let settings = &[TINY, SMALL_STREAM_NODES, &[("inline-work-limit", "1")]];
    Configuration { settings, cold_every: Some(200), ..Configuration::named("as_long_commands") }
        .test()
}

#[test]
fn with_restarts() -> Result<()> {
    Configuration {
        settings: &[TINY, &[("inline-work-limit", "20"), ("max-dirty-size", "256kb")]],
        cold_every: Some(500),
        restart_every: Some(1500),
        ..Configuration::named("with_restarts")
    }
    .test()
}

#[test]
fn while_settings_change() -> Result<()> {
    Configuration {
        settings: &[&[("maxmemory", "64mb"), ("io-threads", "1")]],
        cold_every: Some(100),
        retune_every: Some(50),
        restart_every: Some(10_000),
        ..Configuration::named("while_settings_change")
    }
    .test()
}

/// Tests the generators and their rules. Two Redis servers that store collections differently must
/// agree, or a difference elsewhere would prove nothing. And the commands must do real work.
#[test]
fn redis_agrees_with_itself() -> Result<()> {
    if skip_without(Program::Redis)? {
        return Ok(());
    }
    let configuration = Configuration {
        program: Program::Redis,
        settings: &[&SUB_KEYED[..4]],
        ..Configuration::named("redis_agrees_with_itself")
    };
    // For each command: how often it ran, failed, and found nothing.
    let mut tally = BTreeMap::<String, [usize; 3]>::new();
    let mut large_replies = 0;
    configuration.run(knob("THERMOCLINE_COMMANDS", 0)?.max(40_000), |command, reply| {
        let name = String::from_utf8_lossy(&command.args[0]).to_uppercase();
        let [ran, failed, empty] = tally.entry(name).or_default();
        let length = reply.items().map(<[Reply]>::len).ok();
        *ran += 1;
        *failed += usize::from(reply.is_error());
        *empty += usize::from(reply.is_null() || length == Some(0) || *reply == Reply::Integer(0));
        large_replies += usize::from(length > Some(300));
    })?;
    println!("{large_replies} large replies; [ran, failed, found nothing]: {tally:?}");
    for (name, [ran, failed, empty]) in tally {
        assert!(ran < 50 || failed + empty < ran, "{name} never did anything in {ran} tries");
    }
    let all_families = knob("THERMOCLINE_GROUPS", String::new())?.is_empty();
    assert!(large_replies > 20 || !all_families, "collections seldom grow large");
    Ok(())
}

/// Intervals are averages, in commands.
#[derive(Debug)]
struct Configuration<'a> {
    name: &'static str,
    program: Program,
    settings: &'a [Settings<'a>],
    cold_every: Option<usize>,
    retune_every: Option<usize>,
    restart_every: Option<usize>,
}

impl Configuration<'_> {
    fn named(name: &'static str) -> Self {
        Self {
            name,
            program: Program::Thermocline,
            settings: &[],
            cold_every: None,
            retune_every: None,
            restart_every: None,
        }
    }

    fn test(&self) -> Result<()> {
        if skip_without(Program::Redis)? {
            return Ok(());
        }
        self.run(knob("THERMOCLINE_COMMANDS", COMMANDS_DEFAULT)? / CONFIGURATIONS, |_, _| {})
    }

    /// `observe` sees the commands that were generated, with Redis's replies.
    fn run(&self, commands: usize, mut observe: impl FnMut(&Command, &Reply)) -> Result<()> {
        let seed = seed()?;
        // Each configuration gets its own commands.
        let mut rng = Rng::with_seed(
            self.name
                .bytes()
                .fold(seed, |sum, byte| sum.wrapping_mul(31).wrapping_add(byte.into())),
        );
        let groups = knob("THERMOCLINE_GROUPS", String::new())?;
        let mut source = Source::new(rng.u64(..), &groups, &[])?;
        let ours = Server::start(self.program, &[NO_FSYNC, &self.settings.concat()].concat())?;
        let mut shared = self.settings.concat();
        shared.retain(|setting| SMALL_STREAM_NODES.contains(setting));
        let mut pair = Pair::new(Server::start(Program::Redis, &shared)?, ours)?;

        let mut lap = |pair: &mut Pair, source: &mut Source| {
            let end = source.generated + LAP;
            while source.generated < end {
                let before = source.generated;
                self.run_batch(pair, source, &mut rng)?;
                let count = source.generated - before;
                let ran = pair.history.iter().rev().filter_map(|event| match event {
                    Event::Ran(command, reply) => Some((command, reply)),
                    Event::Note(_) => None,
                });
                ran.take(count).for_each(|(command, reply)| observe(command, reply));
                if self.restart_every.is_some_and(|every| rng.usize(..every) < count) {
                    pair.kill_and_restart()?;
                }
            }
            dataset::compare(pair).context("while comparing the datasets")?;
            pair.switch_protocol()
        };
        ensure!(commands > 0, "THERMOCLINE_COMMANDS must be at least {CONFIGURATIONS}");
        while source.generated < commands {
            lap(&mut pair, &mut source).with_context(|| {
                let (count, log) = (source.generated, pair.ours.log_tail());
                format!("THERMOCLINE_SEED={seed} fails within {count} commands of {self:?}\n{log}")
            })?;
        }
        Ok(())
    }

    /// Runs a pipeline or a transaction of random depth.
    fn run_batch(&self, pair: &mut Pair, source: &mut Source, rng: &mut Rng) -> Result<()> {
        let is_transaction = rng.u8(..100) < 15;
        let depth = match rng.u8(..4) {
            _ if is_transaction => rng.usize(..12),
            0 => 1,
            1 => rng.usize(2..10),
            _ => rng.usize(10..200),
        };
        let (mut commands, mut walk, mut bytes) = (Vec::new(), None, 0);
        while commands.len() < depth && bytes < PIPELINE_BYTES_MAX {
            let command = source.next();
            bytes += command.args.iter().map(|arg| arg.len() + 8).sum::<usize>();
            // What follows a walk or a random removal has to wait for its replies.
            match command.rule {
                Rule::Walk(_) => walk = Some(command),
                Rule::Take { .. } => commands.push(command),
                _ => {
                    commands.push(command);
                    continue;
                }
            }
            break;
        }
        if is_transaction {
            pair.transaction(commands)?;
        } else {
            // Shows whether both servers take a command for a change to its keys.
            let is_watched = depth == 1
                && commands.iter().any(|it| {
                    !it.keys.is_empty() && !UNWATCHED_WRITES.iter().any(|name| it.has(name))
                });
            if is_watched {
                let keys = commands.iter().flat_map(Command::keys);
                let mut watch = Command::new(&["WATCH"], Rule::Exact);
                watch.args.extend(keys.map(|key| key.to_vec()));
                pair.watch(&watch)?;
            }
            let mut steps = Vec::new();
            for command in commands {
                steps.extend(self.disturbance(rng).map(Step::Ours));
                steps.push(Step::Both(command));
            }
            pair.pipeline(steps)?;
            if is_watched {
                pair.transaction(Vec::new())?;
            }
        }
        walk.map_or(Ok(()), |walk| pair.run(walk))
    }

    fn disturbance(&self, rng: &mut Rng) -> Option<String> {
        let mut is_due = |interval: Option<usize>| interval.is_some_and(|it| rng.usize(..it) == 0);
        if is_due(self.cold_every) {
            Some("DEBUG EVICT".into())
        } else if is_due(self.retune_every) {
            let (name, values) = rng.choice(TUNING)?;
            Some(format!("CONFIG SET {name} {}", rng.choice(*values)?))
        } else {
            None
        }
    }
}
