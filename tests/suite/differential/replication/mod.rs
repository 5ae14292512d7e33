//! A primary under random commands and its replicas end equal, through broken links and `kill -9`.
//!
//! A full copy would hide any divergence, so no replica may need a second one.

mod contents;
mod effects;
mod extras;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use thermocline_tests::Program::{self, Redis, Thermocline, Valkey};
use thermocline_tests::client::split;
use thermocline_tests::peers::skip_without;
use thermocline_tests::process::wait_for;
use thermocline_tests::server::Settings;
use thermocline_tests::{Client, Server};

use self::contents::Contents;
use super::generators::Source;
use super::{PIPELINE_BYTES_MAX, SMALL_STREAM_NODES};
use crate::support::{CONSTANT_CUTS, NO_FSYNC, SUB_KEYED, TINY, knob, seed};

/// The servers are compared after this many commands.
const LAP: usize = 500;

const LONG_COMMANDS: Settings = &[("inline-work-limit", "1")];

const PROMPT: Settings = &[
    ("repl-backlog-size", "256mb"),
    ("repl-diskless-sync-delay", "0"),
    ("repl-ping-replica-period", "1"),
];

#[test]
fn a_chain_of_replicas_ends_equal() -> Result<()> {
    let mut group = Group::led_by(Thermocline, &[TINY, SMALL_STREAM_NODES].concat())?;
    group.add(0, Thermocline, &[SUB_KEYED, CONSTANT_CUTS].concat())?;
    group.add(1, Thermocline, &[])?;
    group.run("chain")
}

#[test]
fn long_commands_end_equal() -> Result<()> {
    let settings = [SUB_KEYED, CONSTANT_CUTS, LONG_COMMANDS].concat();
    let mut group = Group::led_by(Thermocline, &settings)?;
    group.add(0, Thermocline, &[TINY, CONSTANT_CUTS, LONG_COMMANDS].concat())?;
    group.run("long")
}

#[test]
fn redis_and_valkey_end_equal_as_replicas() -> Result<()> {
    if skip_without(Redis)? || skip_without(Valkey)? {
        return Ok(());
    }
    let mut group = Group::led_by(Thermocline, &[TINY, SMALL_STREAM_NODES].concat())?;
    group.add(0, Redis, &[])?;
    group.add(0, Valkey, &[])?;
    group.run("peers")
}

/// The first copy has a stream with limits of its own, so loading it shows that Redis is new enough. A
/// restart of the primary would forget that.
#[test]
fn redis_ends_equal_as_a_replica_of_what_needs_its_version() -> Result<()> {
    if skip_without(Redis)? {
        return Ok(());
    }
    let mut group = Group::led_by(Thermocline, &[])?;
    group.primary().run("XADD proof 1 a b")?;
    group.primary().run_ok("XCFGSET proof IDMP-MAXSIZE 1")?;
    group.add(0, Redis, &[])?;
    group.0[0].may_be_killed = false;
    group.run("newest")
}

#[test]
fn a_replica_of_redis_ends_equal() -> Result<()> {
    follow_peer(Redis)
}

#[test]
fn a_replica_of_valkey_ends_equal() -> Result<()> {
    follow_peer(Valkey)
}

fn follow_peer(program: Program) -> Result<()> {
    if skip_without(program)? {
        return Ok(());
    }
    let mut group = Group::led_by(program, SMALL_STREAM_NODES)?;
    group.add(0, program, &[])?;
    group.add(0, Thermocline, TINY)?;
    group.run("follower")
}

fn has(command: &[Vec<u8>], keyword: &str) -> bool {
    command.iter().any(|word| word.eq_ignore_ascii_case(keyword.as_bytes()))
}

struct Member {
    program: Program,
    server: Server,
    client: Client,
    /// The full copies that it has had to give since it started.
    copies: usize,
    may_be_killed: bool,
}

impl Member {
    fn start(program: Program, settings: Settings) -> Result<Self> {
        let server = Server::start(program, &[NO_FSYNC, PROMPT, settings].concat())?;
        Ok(Self { program, client: server.client()?, server, copies: 0, may_be_killed: true })
    }

    fn info(&mut self, field: &str) -> Result<String> {
        self.client.info("default", field)
    }

    fn expect_no_more_copies(&mut self) -> Result<()> {
        let copies: usize = self.server.client()?.info("stats", "sync_full")?.parse()?;
        ensure!(copies == self.copies, "a replica needed a full copy");
        Ok(())
    }

    fn kill_and_restart(&mut self) -> Result<()> {
        self.expect_no_more_copies()?;
        self.server.kill_and_restart()?;
        (self.client, self.copies) = (self.server.client()?, 0);
        Ok(())
    }
}

/// A primary, and then the replicas.
struct Group(Vec<Member>);

impl Group {
    fn led_by(program: Program, settings: Settings) -> Result<Self> {
        Ok(Self(vec![Member::start(program, settings)?]))
    }

    fn add(&mut self, primary: usize, program: Program, settings: Settings) -> Result<()> {
        let mut replica = Member::start(program, settings)?;
        replica.client.run_ok(&format!("REPLICAOF 127.0.0.1 {}", self.0[primary].server.port()))?;
        self.0[primary].copies += 1;
        self.0.push(replica);
        self.catch_up()
    }

    fn primary(&mut self) -> &mut Client {
        &mut self.0[0].client
    }

    fn logs(&self) -> String {
        self.0.iter().map(|member| member.server.log_tail()).collect::<Vec<_>>().join("\n")
    }

    fn catch_up(&mut self) -> Result<()> {
        let end: u64 = self.0[0].info("master_repl_offset")?.parse()?;
        for replica in &mut self.0[1..] {
            wait_for("a replica to catch up", || {
                let is_up = replica.info("master_link_status")? == "up";
                Ok((is_up && replica.info("slave_repl_offset")?.parse::<u64>()? >= end)
                    .then_some(()))
            })?;
        }
        Ok(())
    }

    /// Keys may still be expiring. Redis and Valkey keep a few changes to themselves, such as those
    /// of a `BITFIELD` that overflows, so it is enough to be like their first replica, one of their
    /// own.
    fn expect_equal(&mut self) -> Result<()> {
        let (mut difference, has_peer) = (String::new(), self.0[0].program != Thermocline);
        let outcome = wait_for("the replicas to be equal", || {
            self.catch_up()?;
            let read = |member: &Member| Contents::of(&mut member.server.client()?);
            let all = self.0.iter().map(read).collect::<Result<Vec<_>>>()?;
            for (index, replica) in all.iter().enumerate().skip(1) {
                if let Some(found) = all[0].difference(replica, has_peer.then(|| &all[1])) {
                    difference = format!("replica {index} differs in {found}");
                    return Ok(None);
                }
            }
            Ok(Some(()))
        });
        outcome.context(difference).with_context(|| self.logs())?;
        for member in &mut self.0 {
            // So Redis reports a command from its primary that failed.
            let is_sound = !member.server.log()?.contains("== CRITICAL ==");
            ensure!(is_sound, member.server.log_tail());
        }
        self.0.iter_mut().try_for_each(Member::expect_no_more_copies).with_context(|| self.logs())
    }

    fn run(&mut self, name: &str) -> Result<()> {
        let seed = seed()?;
        let mut rng =
            Rng::with_seed(name.bytes().fold(seed, |sum, byte| 31 * sum + u64::from(byte)));
        let mut source =
            Source::new(rng.u64(..), &knob("THERMOCLINE_GROUPS", String::new())?, &[])?;
        for lap in 0..knob("THERMOCLINE_REPLICATED", 3000)? / LAP {
            let outcome = self.lap(lap, &mut source, &mut rng).and_then(|()| self.expect_equal());
            outcome.with_context(|| format!("THERMOCLINE_SEED={seed} fails in lap {lap}"))?;
        }
        Ok(())
    }

    /// Each lap has one fault, which strikes while commands are on their way.
    fn lap(&mut self, lap: usize, source: &mut Source, rng: &mut Rng) -> Result<()> {
        let (end, mut fault_at) =
            (source.generated + LAP, Some(source.generated + rng.usize(..LAP)));
        let mut waiters = Vec::new();
        for line in extras::BLOCKING {
            waiters.push(self.0[0].server.client()?);
            waiters.last_mut().into_iter().try_for_each(|waiter| {
                waiter.send_raw(format!("{line}\r\n").repeat(8).as_bytes());
                waiter.flush()
            })?;
        }
        while source.generated < end {
            let commands = self.batch(source, rng)?;
            commands.iter().for_each(|command| self.primary().send(command));
            self.primary().flush()?;
            if fault_at.take_if(|at| *at < source.generated).is_some() && self.strike(lap, rng)? {
                continue;
            }
            commands.iter().try_for_each(|_| self.primary().read().map(drop))?;
        }
        Ok(())
    }

    fn batch(&self, source: &mut Source, rng: &mut Rng) -> Result<Vec<Vec<Vec<u8>>>> {
        let (mut commands, mut bytes, depth) = (Vec::new(), 0, rng.usize(1..40));
        let mut templates = [extras::TIMED, extras::NEWER, extras::NEWER].concat();
        // Those servers pass on a range of names among unequal scores, whose result is undefined.
        templates.retain(|it| self.0[0].program == Thermocline || !it.contains("t:mixed ["));
        if self.0[0].program == Valkey {
            // It tells its replicas of an expired field late, and that of a copied hash never.
            templates.retain(|it| !it.contains("t:hash MS") && !it.contains("t:hash PX MS"));
        }
        while commands.len() < depth && bytes < PIPELINE_BYTES_MAX {
            commands.push(match rng.choice(&templates).filter(|_| rng.bool()) {
                Some(template) => split(&extras::fill_in(template, rng))?,
                None => source.next().args,
            });
            bytes += commands.last().into_iter().flatten().map(Vec::len).sum::<usize>();
        }
        if self.0[0].program != Thermocline {
            // Their order of equal weights cannot always be repeated, and then costs a full copy.
            commands.retain(|command| !["BY", "ALPHA", "STORE"].iter().all(|it| has(command, it)));
        }
        if self.0[0].program == Thermocline && self.0.iter().any(|it| it.program == Valkey) {
            commands.retain(|command| !extras::NEED_REDIS_88.iter().any(|it| has(command, it)));
        }
        if self.0[0].program == Valkey {
            // It takes a count that cannot be right as it is, where Redis lowers it.
            commands.retain(|command| !has(command, "ENTRIESREAD"));
        }
        if rng.u8(..6) == 0 {
            commands.insert(0, split("MULTI")?);
            commands.push(split("EXEC")?);
        }
        Ok(commands)
    }

    /// Tells whether the primary was restarted.
    fn strike(&mut self, lap: usize, rng: &mut Rng) -> Result<bool> {
        let ours = (0..self.0.len()).filter(|index| self.0[*index].program == Thermocline);
        let ours: Vec<_> = ours.collect();
        let victim = ours[lap / 2 % ours.len()];
        if lap.is_multiple_of(2) && self.0[victim].may_be_killed {
            return self.0[victim].kill_and_restart().map(|()| victim == 0);
        }
        let mut client = self.0[victim].server.client()?;
        client.run_ok("DEBUG EVICT")?;
        let kind = if victim > 0 && rng.bool() { "master" } else { "replica" };
        let mut client = if kind == "master" { client } else { self.0[0].server.client()? };
        client.run(&format!("CLIENT KILL TYPE {kind}"))?.integer().map(|_| false)
    }
}
