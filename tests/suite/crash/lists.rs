//! Lists under `kill -9`: jobs that move between queues, and removals too large for one step.

use std::thread;
use std::time::Instant;

use anyhow::{Result, ensure};
use fastrand::Rng;
use thermocline_tests::{Client, Program, Server};

use super::Workload;
use crate::support::{TINY, fill, knob, seed};

const QUEUES: [&str; 3] = ["jobs:new", "jobs:busy", "jobs:done"];
const JOBS: i64 = 300;

fn read_list(client: &mut Client, key: &str) -> Result<Vec<i64>> {
    let reply = client.call(&["LRANGE", key, "0", "-1"])?;
    let list: Vec<_> = reply.items()?.iter().map(|it| it.integer()).collect::<Result<_>>()?;
    let len = client.call(&["LLEN", key])?.integer()?;
    ensure!(len == list.len() as i64, "LLEN is {len}, but LRANGE has {}", list.len());
    Ok(list)
}

/// Every job is always in exactly one queue.
pub struct Jobs;

impl Workload for Jobs {
    fn name(&self) -> &str {
        "LMOVE"
    }

    fn clients(&self) -> usize {
        3
    }

    fn step(&self, index: usize, client: &mut Client, rng: &mut Rng) -> Result<()> {
        if index == 0 && client.call(&[&["EXISTS"][..], &QUEUES].concat())?.integer()? == 0 {
            fill(client, "RPUSH jobs:new", (0..JOBS).map(|job| [job.to_string()]))?;
        }
        let [source, target] = [(); 2].map(|()| QUEUES[rng.usize(..QUEUES.len())]);
        let [from, to] = [(); 2].map(|()| if rng.bool() { "LEFT" } else { "RIGHT" });
        let reply = client.call(&["LMOVE", source, target, from, to])?;
        ensure!(reply.is_null() || (0..JOBS).contains(&reply.integer()?), "LMOVE => {reply}");
        Ok(())
    }

    fn verify(&self, client: &mut Client) -> Result<()> {
        let mut jobs = Vec::new();
        for queue in QUEUES {
            jobs.extend(read_list(client, queue)?);
        }
        jobs.sort_unstable();
        ensure!(jobs.iter().copied().eq(0..JOBS), "the queues hold {jobs:?}");
        Ok(())
    }
}

#[test]
fn ltrim_of_both_ends() -> Result<()> {
    is_atomic("LTRIM list 12000 -12001", |list| list[12_000..list.len() - 12_000].to_vec())
}

#[test]
fn lrem_of_scattered_elements() -> Result<()> {
    is_atomic("LREM list 0 0", |list| list.iter().copied().filter(|it| *it != 0).collect())
}

fn is_atomic(command: &str, result: fn(&[i64]) -> Vec<i64>) -> Result<()> {
    let mut rng = Rng::with_seed(seed()?);
    let settings = [TINY, &[("max-dirty-size", "32kb"), ("inline-work-limit", "2000")]].concat();
    let mut server = Server::start(Program::Thermocline, &settings)?;
    let mut client = server.client()?;
    let before: Vec<_> = (0..30_000).map(|number| number * i64::from(rng.bool())).collect();
    let after = result(&before);
    fill(&mut client, "RPUSH source", before.iter().map(|it| [it.to_string()]))?;
    client.run("COPY source list")?.integer()?;
    let start = Instant::now();
    client.run(command)?;
    let duration = start.elapsed();
    server.kill_and_restart()?;
    ensure!(read_list(&mut server.client()?, "list")? == after, "an answered removal is lost");

    let kills: u32 = knob("THERMOCLINE_KILLS", 3)?;
    for kill in 0..kills {
        client = server.client()?;
        client.run("COPY source list REPLACE")?.integer()?;
        client.send(&command.split(' ').collect::<Vec<_>>());
        client.flush()?;
        thread::sleep(duration.mul_f64(f64::from(kill) + rng.f64()) / kills);
        server.kill_and_restart()?;
        let found = read_list(&mut server.client()?, "list")?;
        ensure!(found == before || found == after, "kill {kill} left {} elements", found.len());
    }
    server.kill_and_check()
}
