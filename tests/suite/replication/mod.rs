//! Replication's connections: between Thermocline, Redis and Valkey, in every direction.

mod acks;
mod certificates;
mod failover;
mod following;
mod migration;
mod older;
mod readiness;
mod recipes;
mod relayed;
mod resuming;
mod sentinel;
mod serving;
mod ties;
mod writers;

use anyhow::{Context, Result};
use thermocline_tests::peers::skip_without;
use thermocline_tests::process::wait_for;
use thermocline_tests::server::Settings;
use thermocline_tests::{Client, Program, Server};

use crate::support::{NO_FSYNC, expect};

/// Redis otherwise waits five seconds for more replicas before it sends a copy.
const PROMPT_COPIES: Settings = &[("repl-diskless-sync-delay", "0")];

/// A server, and a client of it that is replaced at each restart.
pub struct Node {
    pub server: Server,
    pub client: Client,
}

impl Node {
    pub fn start(program: Program, settings: Settings) -> Result<Self> {
        Self::of(Server::start(program, &[NO_FSYNC, PROMPT_COPIES, settings].concat())?)
    }

    fn of(server: Server) -> Result<Self> {
        Ok(Self { client: server.client()?, server })
    }

    /// Runs a test on Redis too, which shows that its replies are right.
    fn on_both(test: impl Fn(Self) -> Result<()>) -> Result<()> {
        if !skip_without(Program::Redis)? {
            test(Self::start(Program::Redis, &[])?).context("on Redis")?;
        }
        test(Self::ours()?)
    }

    pub fn ours() -> Result<Self> {
        Self::start(Program::Thermocline, &[])
    }

    /// A primary, and a replica that has caught up with it.
    pub fn pair() -> Result<(Self, Self)> {
        let (mut primary, mut replica) = (Self::ours()?, Self::ours()?);
        replica.follow(&mut primary)?;
        Ok((primary, replica))
    }

    fn start_again(&mut self) -> Result<()> {
        self.server.start_again()?;
        self.client = self.server.client()?;
        Ok(())
    }

    #[track_caller]
    fn expect(&mut self, line: &str, reply: &str) -> Result<()> {
        expect(&mut self.client, line, reply)
    }

    #[track_caller]
    fn expect_error(&mut self, line: &str, start: &str) -> Result<()> {
        let reply = self.client.run(line)?.to_string();
        assert!(reply.starts_with(&format!("-{start}")), "{line} => {reply}");
        Ok(())
    }

    fn info(&mut self, field: &str) -> Result<String> {
        self.client.info("default", field)
    }

    fn wait_for_info(&mut self, field: &str, value: &str) -> Result<()> {
        let is_there = || Ok(self.info(field).is_ok_and(|it| it == value).then_some(()));
        wait_for(&format!("{field}:{value}"), is_there).with_context(|| self.server.log_tail())
    }

    fn wait_for_log(&self, text: &str) -> Result<()> {
        wait_for(text, || Ok(self.server.log()?.contains(text).then_some(())))
            .with_context(|| self.server.log_tail())
    }

    fn point_at(&mut self, port: u16) -> Result<()> {
        self.client.run_ok(&format!("REPLICAOF 127.0.0.1 {port}"))
    }

    pub fn follow(&mut self, primary: &mut Self) -> Result<()> {
        self.point_at(primary.server.port())?;
        self.catch_up(primary)
    }

    /// Waits until this replica has all that `primary` has now.
    pub fn catch_up(&mut self, primary: &mut Self) -> Result<()> {
        let end: u64 = primary.info("master_repl_offset")?.parse()?;
        let has_caught_up = || {
            Ok((self.info("master_link_status")? == "up"
                && self.info("master_replid")? == primary.info("master_replid")?
                && self.info("slave_repl_offset")?.parse::<u64>()? >= end)
                .then_some(()))
        };
        wait_for("the replica to catch up", has_caught_up)
            .with_context(|| format!("{}\n{}", primary.server.log_tail(), self.server.log_tail()))
    }

    /// The full copies and the resumptions that this server has granted since it started.
    fn syncs(&mut self) -> Result<(u32, u32)> {
        Ok((self.info("sync_full")?.parse()?, self.info("sync_partial_ok")?.parse()?))
    }
}
