//! A server under measurement.

use std::path::Path;
use std::time::{Duration, Instant};
use std::{process, thread};

use anyhow::{Result, ensure};
use thermocline_tests::process::Process;
use thermocline_tests::{Client, Program, Reply, Server};

use crate::data::Name;
use crate::load::{Load, PATIENCE, Request, Turn};
use crate::machine;
use crate::sample::{Metric, Sample};

#[derive(Clone, Copy, PartialEq)]
pub enum Fsync {
    Always,
    EverySecond,
}

impl Fsync {
    pub fn name(self) -> &'static str {
        if self == Self::Always { "always" } else { "everysec" }
    }
}

#[derive(Clone, Copy)]
pub struct Setup {
    pub memory_mb: u64,
    pub fsync: Fsync,
}

/// Settings of one program, beyond those of its [`Setup`].
pub type MoreSettings = Vec<(&'static str, String)>;

impl Setup {
    /// The nearest that each server has to these settings. Redis holds all its data in memory.
    fn start(self, program: Program, more: &MoreSettings) -> Result<Server> {
        let (memory, fsync) = (self.memory_mb, self.fsync.name());
        let more: Vec<_> = more.iter().map(|(name, value)| (*name, value.as_str())).collect();
        let start = |settings: &[(&str, &str)]| Server::start(program, &[settings, &more].concat());
        match program {
            Program::Thermocline => {
                start(&[("maxmemory", &format!("{memory}mb")), ("appendfsync", fsync)])
            }
            Program::Redis | Program::Valkey => {
                start(&[("appendonly", "yes"), ("appendfsync", fsync)])
            }
            Program::Kvrocks => start(&[
                ("workers", &machine::cores()?.to_string()),
                ("rocksdb.block_cache_size", &(memory / 2).to_string()),
                ("rocksdb.write_buffer_size", &(memory / 8).to_string()),
                (
                    "rocksdb.write_options.sync",
                    if self.fsync == Fsync::Always { "yes" } else { "no" },
                ),
            ]),
        }
    }
}

pub struct Subject {
    pub program: Program,
    pub server: Server,
    setup: Setup,
    more: MoreSettings,
    loads: u64,
    /// Survives restarts, which the kernel's figure does not.
    peak_rss: f64,
}

impl Subject {
    pub fn start(program: Program, setup: Setup) -> Result<Self> {
        Self::start_with(program, setup, Vec::new())
    }

    pub fn start_with(program: Program, setup: Setup, more: MoreSettings) -> Result<Self> {
        let server = setup.start(program, &more)?;
        Ok(Self { program, server, setup, more, loads: 0, peak_rss: 0.0 })
    }

    /// Starts another server with the same settings.
    pub fn start_another(&self) -> Result<Self> {
        Self::start_with(self.program, self.setup, self.more.clone())
    }

    pub fn set_memory(&mut self, memory_mb: u64) -> Result<()> {
        self.ask(&format!("CONFIG SET maxmemory {memory_mb}mb"))?;
        self.setup.memory_mb = memory_mb;
        self.forget_peak_rss()
    }

    pub fn has_setting(&self, name: &str) -> bool {
        self.more.iter().any(|(known, _)| *known == name)
    }

    /// Makes the next reads go to the server's files. Redis has no such thing.
    pub fn empty_caches(&self) -> Result<()> {
        let is_ours = self.program == Program::Thermocline;
        self.ask(if is_ours { "DEBUG EVICT" } else { "FLUSHBLOCKCACHE" }).map(drop)
    }

    /// Replaces a server that has had any load with one on an empty directory.
    pub fn renew(&mut self) -> Result<()> {
        if self.loads > 0 {
            (self.server, self.peak_rss) = (self.setup.start(self.program, &self.more)?, 0.0);
        }
        Ok(())
    }

    /// A clean restart, which leaves nothing to replay or preload into the server's caches.
    pub fn restart(&mut self) -> Result<()> {
        if self.program == Program::Thermocline {
            self.ask("CONFIG SET warm-start no")?;
        }
        self.note_peak_rss()?;
        self.server.restart()
    }

    /// Returns the seconds from `kill -9` until the server serves again.
    pub fn crash(&mut self) -> Result<f64> {
        self.note_peak_rss()?;
        let killed = Instant::now();
        self.server.kill_and_restart()?;
        Ok(killed.elapsed().as_secs_f64())
    }

    /// Runs a subcommand on the stopped server's directory, and starts the peak of memory anew with
    /// it. Returns the seconds that it took, and those of CPU time.
    pub fn run_tool(&mut self, name: &str, operand: &Path) -> Result<(f64, f64)> {
        let (started, cpu_before) = (Instant::now(), machine::cpu_seconds(process::id())?);
        let (status, peak) =
            Process::spawn(self.server.tool(name, operand)?)?.watch(12 * PATIENCE)?;
        ensure!(status.success(), "{name} ended with {status}");
        self.peak_rss = peak as f64;
        Ok((started.elapsed().as_secs_f64(), machine::cpu_seconds(process::id())? - cpu_before))
    }

    pub fn client(&self) -> Result<Client> {
        let client = self.server.client()?;
        client.set_timeout(PATIENCE)?;
        Ok(client)
    }

    /// Runs a command that must succeed.
    pub fn ask(&self, line: &str) -> Result<Reply> {
        let reply = self.client()?.run(line)?;
        ensure!(!reply.is_error(), "{line} => {reply}");
        Ok(reply)
    }

    pub fn expect_count(&self, line: &str, expected: u64) -> Result<()> {
        let count = self.ask(line)?.integer()?;
        ensure!(count == expected as i64, "{line} => {count}, not {expected}");
        Ok(())
    }

    /// Sends a load, and measures only what the client sees.
    pub fn send(
        &mut self,
        load: Load,
        make: impl FnMut(&mut Request, &mut Turn),
    ) -> Result<Sample> {
        load.send(self.server.port(), self.next_seed(), make)
    }

    /// Every load has a new seed, and every server sees the same seeds.
    pub fn next_seed(&mut self) -> u64 {
        self.loads += 1;
        self.loads
    }

    /// Sends the elements `0..count` in commands that start with `head` and carry many each.
    pub fn fill(
        &mut self,
        head: &[&str],
        count: u64,
        element: impl Fn(&mut Request, u64),
    ) -> Result<()> {
        const BATCH: u64 = 200;
        let load = Load::new(4, 2).requests(count.div_ceil(BATCH));
        let sent = self.send(load, |request, turn| {
            head.iter().fold(&mut *request, |request, word| request.arg(*word));
            let first = turn.number * BATCH;
            (first..count.min(first + BATCH)).for_each(|id| element(request, id));
        });
        sent.map(drop)
    }

    /// Sends one `command` for each of `keys` keys, with `elements` elements.
    pub fn fill_each(
        &mut self,
        command: &str,
        keys: u64,
        name: impl Fn(u64) -> Name,
        elements: u64,
        element: impl Fn(&mut Request, u64, u64),
    ) -> Result<()> {
        let sent = self.send(Load::PIPELINED.requests(keys), |request, turn| {
            request.arg(command).arg(name(turn.number));
            for at in 0..elements {
                element(request, turn.number, at);
            }
        });
        sent.map(drop)
    }

    pub fn info_figure(&self, section: &str, field: &str) -> Result<f64> {
        Ok(self.client()?.info(section, field)?.parse()?)
    }

    /// Sends a load, and also measures what it costs the server.
    pub fn run(&mut self, load: Load, make: impl FnMut(&mut Request, &mut Turn)) -> Result<Sample> {
        self.with_costs(|subject| subject.send(load, make))
    }

    /// Adds the costs per request of `work`, including what the server put off until afterwards.
    pub fn with_costs(&mut self, work: impl FnOnce(&mut Self) -> Result<Sample>) -> Result<Sample> {
        let before = self.usage()?;
        let sample = work(self)?;
        self.settle()?;
        let after = self.usage()?;

        let growth = |field: fn(&Usage) -> Option<f64>| Some(field(&after)? - field(&before)?);
        let quotient = |part: Option<f64>, whole: Option<f64>| Some(part? / whole?);
        // Less than this is mostly what the server does while idle.
        let cpu = |field| growth(field).filter(|&seconds| seconds > 0.045);
        let (server_cpu, client_cpu) =
            (cpu(|it| Some(it.server_cpu)), cpu(|it| Some(it.client_cpu)));
        let (requests, locked) = (sample.get(Metric::Requests), growth(|it| it.locked));
        let lookups = growth(|it| Some(it.hits? + it.misses?));
        Ok(sample
            .with(Metric::ServerCpu, quotient(server_cpu, requests))
            .with(Metric::ClientCpu, quotient(client_cpu, requests))
            .with(Metric::HitRate, quotient(growth(|it| it.hits), lookups))
            .with(Metric::LockShare, quotient(locked, server_cpu))
            .with(Metric::LockCeiling, quotient(requests, locked)))
    }

    fn usage(&self) -> Result<Usage> {
        let mut client = self.client()?;
        // The peers have no such section.
        let mut tiers = |field| client.info("tiers", field).ok()?.parse::<f64>().ok();
        Ok(Usage {
            hits: tiers("hot_hits"),
            misses: tiers("hot_misses"),
            locked: tiers("lock_held_us").map(|micros| micros / 1e6),
            server_cpu: machine::cpu_seconds(self.server.pid())?,
            client_cpu: machine::cpu_seconds(process::id())?,
        })
    }

    /// Waits for background work to end, so that it never runs in another server's turn.
    pub fn settle(&self) -> Result<()> {
        self.wait_until_idle(Duration::from_millis(100))
    }

    /// Waits until the server has done next to nothing for a whole `period`.
    pub fn wait_until_idle(&self, period: Duration) -> Result<()> {
        let started = Instant::now();
        while started.elapsed() < PATIENCE {
            let before = machine::cpu_seconds(self.server.pid())?;
            thread::sleep(period);
            let busy = machine::cpu_seconds(self.server.pid())? - before;
            if busy < 0.15 * period.as_secs_f64() && !self.is_rewriting()? {
                return Ok(());
            }
        }
        eprintln!("    {:?} is still busy after {PATIENCE:?}; going on", self.program);
        Ok(())
    }

    /// Like [`Subject::settle`], but also waits for the work that a server begins only once writes
    /// have stopped for a while.
    pub fn rest(&self) -> Result<()> {
        thread::sleep(Duration::from_secs(4));
        self.settle()
    }

    /// Redis rewrites its log in a child, whose CPU time shows only when it ends.
    fn is_rewriting(&self) -> Result<bool> {
        Ok(self.program == Program::Redis
            && self.client()?.info("persistence", "aof_rewrite_in_progress")? == "1")
    }

    /// Starts the peak of memory anew.
    pub fn forget_peak_rss(&mut self) -> Result<()> {
        self.peak_rss = 0.0;
        machine::forget_peak_rss(self.server.pid())
    }

    fn note_peak_rss(&mut self) -> Result<()> {
        self.peak_rss = self.peak_rss.max(machine::peak_rss(self.server.pid())?);
        Ok(())
    }

    /// Adds the server's memory and disk use so far.
    pub fn add_footprint(&mut self, sample: Sample) -> Result<Sample> {
        self.note_peak_rss()?;
        Ok(sample
            .with(Metric::PeakRss, self.peak_rss)
            .with(Metric::MaxMemory, (self.setup.memory_mb << 20) as f64)
            .with(Metric::Disk, machine::disk_bytes(self.server.dir())?))
    }
}

/// Running totals, with times in seconds.
struct Usage {
    server_cpu: f64,
    client_cpu: f64,
    locked: Option<f64>,
    hits: Option<f64>,
    misses: Option<f64>,
}
