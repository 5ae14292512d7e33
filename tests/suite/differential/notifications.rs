//! Compares the keyspace events and the invalidations that random commands cause.
//!
//! A listener on each server is subscribed to everything, and gets the invalidations of the client
//! that runs the commands. That client publishes a mark after each command.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;
use thermocline_tests::peers::skip_without;
use thermocline_tests::server::Settings;
use thermocline_tests::{Client, Program, Reply, Server};

use super::draft::Command;
use super::generators::Source;
use super::rules::Rule;
use super::{COMMANDS_DEFAULT, CONFIGURATIONS, SMALL_STREAM_NODES};
use crate::support::{NO_FSYNC, TINY, abridged, id_of, knob, seed};

const ALL_EVENTS: Settings = &[("notify-keyspace-events", "KEAnmocSTIV")];
const MARK: [&str; 3] = ["PUBLISH", "mark", ""];

#[test]
fn hot() -> Result<()> {
    compare(&[], None, 0)
}

#[test]
fn cold_and_as_long_commands() -> Result<()> {
    compare(&[TINY, &[("inline-work-limit", "4")]].concat(), Some(30), 1)
}

struct Side {
    server: Server,
    runner: Client,
    listener: Client,
}

/// What a command, or a transaction's end, caused.
#[derive(Default)]
struct Heard {
    /// Channels with their messages.
    events: Vec<(String, String)>,
    invalidated: Vec<Reply>,
}

impl Side {
    fn start(program: Program, settings: Settings) -> Result<Self> {
        let server = Server::start(program, &[settings, ALL_EVENTS, SMALL_STREAM_NODES].concat())?;
        let (mut runner, mut listener) = (server.client()?, server.client()?);
        runner.run_ok(&format!("CLIENT TRACKING ON REDIRECT {}", id_of(&mut listener)?))?;
        listener.run("PSUBSCRIBE *")?;
        Ok(Self { server, runner, listener })
    }

    fn send(&mut self, commands: &[Command], is_transaction: bool) -> Result<()> {
        if is_transaction {
            self.runner.send(&["MULTI"]);
        }
        for command in commands {
            self.runner.send(&command.args);
            self.runner.send(&MARK);
        }
        if is_transaction {
            self.runner.send(&["EXEC"]);
        }
        self.runner.send(&MARK);
        self.runner.flush()
    }

    /// Tells for each command that ran whether it failed.
    fn failures(&mut self, count: usize, is_transaction: bool) -> Result<Vec<bool>> {
        let reply_count = 2 * (count + usize::from(is_transaction));
        let mut replies =
            (0..reply_count).map(|_| self.runner.read()).collect::<Result<Vec<_>>>()?;
        self.runner.read()?;
        if is_transaction {
            let Some(Reply::Array(inner)) = replies.pop() else { return Ok(Vec::new()) };
            replies = inner;
        }
        Ok(replies.iter().step_by(2).map(Reply::is_error).collect())
    }

    fn track(&mut self, keys: &BTreeSet<Reply>) -> Result<()> {
        let keys = keys.iter().map(|key| Ok([b"OBJECT", &b"REFCOUNT"[..], key.bytes()?]));
        self.runner.pipeline(keys.collect::<Result<Vec<_>>>()?).map(drop)
    }

    fn listen_until_mark(&mut self) -> Result<Heard> {
        let mut heard = Heard::default();
        loop {
            match self.listener.read()?.items()? {
                [_, _, channel, _] if channel.bytes()? == MARK[1].as_bytes() => return Ok(heard),
                [_, _, channel, text] => heard.events.push((channel.to_string(), text.to_string())),
                [_, _, keys] => heard.invalidated.extend(keys.leaves().into_iter().cloned()),
                other => bail!("not a message: {other:?}"),
            }
        }
    }
}

/// Leaves out the differences that `docs/notifications.md` lists.
fn comparable(command: &Command, has_failed: bool, heard: &Heard) -> Vec<(String, String)> {
    let is_miss = |(channel, text): &(String, String)| {
        channel.ends_with(":keymiss\"") || text == "\"keymiss\""
    };
    let (misses, mut writes): (BTreeSet<_>, Vec<_>) = (
        heard.events.iter().filter(|event| is_miss(event)).cloned().collect(),
        heard.events.iter().filter(|event| !is_miss(event)).cloned().collect(),
    );
    if has_failed {
        writes
    } else if ["XREAD", "SORT", "SORT_RO"].iter().any(|name| command.has(name)) {
        writes.extend(misses);
        writes
    } else {
        heard.events.clone()
    }
}

/// A few commands, some of them called from scripts.
fn draw(source: &mut Source, rng: &mut Rng) -> Vec<Command> {
    let mut commands = Vec::new();
    for _ in 0..rng.usize(1..12) {
        let mut command = source.next();
        // The servers pick different members.
        let cleanup = matches!(command.rule, Rule::Take { .. }) && command.args.len() > 1;
        let cleanup = cleanup.then(|| Command::on_key("DEL KEY", &command.args[1], Rule::Exact));
        if command.args.len() < 1000 && rng.u8(..10) == 0 {
            let call = ["EVAL", "return redis.call(unpack(ARGV))", "0"];
            command.args.splice(..0, call.map(Vec::from));
        }
        commands.extend([command].into_iter().chain(cleanup));
    }
    commands
}

fn compare(settings: Settings, cold_every: Option<usize>, salt: u64) -> Result<()> {
    if skip_without(Program::Redis)? {
        return Ok(());
    }
    let seed = seed()?;
    let mut rng = Rng::with_seed(2 * seed + salt);
    let groups = knob("THERMOCLINE_GROUPS", String::new())?;
    // Redis invalidates nothing on SWAPDB.
    let mut source = Source::new(rng.u64(..), &groups, &["SWAPDB"])?;
    let mut redis = Side::start(Program::Redis, &[])?;
    let mut ours = Side::start(Program::Thermocline, &[NO_FSYNC, settings].concat())?;
    let mut totals = (0, 0);
    while source.generated < knob("THERMOCLINE_COMMANDS", COMMANDS_DEFAULT)? / CONFIGURATIONS {
        let (commands, is_transaction) = (draw(&mut source, &mut rng), rng.u8(..5) == 0);
        if cold_every.is_some_and(|every| rng.usize(..every) == 0) {
            ours.runner.run_ok("DEBUG EVICT")?;
        }
        let (events, keys) =
            round(&mut redis, &mut ours, &commands, is_transaction).with_context(|| {
                let (count, log) = (source.generated, ours.server.log_tail());
                format!("THERMOCLINE_SEED={seed} fails within {count} commands\n{log}")
            })?;
        totals = (totals.0 + events, totals.1 + keys);
    }
    println!("{totals:?} events and invalidations were compared");
    ensure!(totals.0 > 0 && totals.1 > 0, "too little was heard: {totals:?}");
    Ok(())
}

/// Returns how many events and invalidations it compared.
fn round(
    redis: &mut Side,
    ours: &mut Side,
    commands: &[Command],
    is_transaction: bool,
) -> Result<(usize, usize)> {
    redis.send(commands, is_transaction)?;
    ours.send(commands, is_transaction)?;
    let failures = redis.failures(commands.len(), is_transaction)?;
    let report = || abridged(format!("{commands:#?}"), 3000);
    ensure!(failures == ours.failures(commands.len(), is_transaction)?, "fail: {}", report());
    let (mut invalidated, mut event_count) = ([Vec::new(), Vec::new()], 0);
    // The keys that only one of the servers may be tracking.
    let mut doubtful = BTreeSet::new();
    for ran in commands.iter().zip(failures).map(Some).chain([None]) {
        let heard = [redis.listen_until_mark()?, ours.listen_until_mark()?];
        if let Some((command, has_failed)) = ran {
            let [expected, actual] = heard.each_ref().map(|it| comparable(command, has_failed, it));
            let show = |events| abridged(format!("{events:?}").replace(['"', '\\'], ""), 1500);
            ensure!(
                expected == actual,
                "{}\n  Redis: {}\n  ours:  {}",
                abridged(format!("{command:?}"), 500),
                show(&expected),
                show(&actual)
            );
            event_count += actual.len();
            if has_failed || command.has("DESTROY") || command.has("FAIL") {
                doubtful.extend(command.args.iter().cloned().map(Reply::Bulk));
            }
        }
        invalidated.iter_mut().zip(heard).for_each(|(all, heard)| all.extend(heard.invalidated));
    }
    let [expected, actual] = invalidated.each_ref().map(|keys| {
        let mut keys: Vec<_> = keys.iter().filter(|key| !doubtful.contains(key)).collect();
        // Only Redis repeats itself after two flushes in a row.
        keys.dedup_by(|next, previous| next.is_null() && previous.is_null());
        keys.sort_unstable();
        keys
    });
    ensure!(expected == actual, "{}\n  Redis: {expected:?}\n  ours:  {actual:?}", report());
    redis.track(&doubtful)?;
    ours.track(&doubtful)?;
    Ok((event_count, actual.len()))
}
