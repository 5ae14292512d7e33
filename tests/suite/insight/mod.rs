//! Knowing the data, and starting warm.

mod hot_keys;
mod tools;
mod warm;

use anyhow::Result;
use thermocline_tests::process::wait_for;
use thermocline_tests::{Client, Program, Server};

use crate::support::{NO_FSYNC, fill, noise};

fn figure(client: &mut Client, field: &str) -> Result<f64> {
    Ok(client.info("tiers", field)?.parse()?)
}

/// The rows that `work` reads from the disk.
fn misses(client: &mut Client, work: impl FnOnce(&mut Client) -> Result<()>) -> Result<f64> {
    let before = figure(client, "hot_misses")?;
    work(client)?;
    Ok(figure(client, "hot_misses")? - before)
}

/// Reads `prefix:ID` for each id.
fn read(client: &mut Client, prefix: &str, ids: impl Iterator<Item = u64>) -> Result<()> {
    let replies = client.pipeline(ids.map(|id| ["STRLEN".into(), format!("{prefix}:{id}")]))?;
    replies.iter().try_for_each(|reply| reply.integer().map(drop))
}

#[test]
fn the_lookups_of_a_recovery_are_not_counted() -> Result<()> {
    let mut server = Server::start(Program::Thermocline, &[])?;
    let mut client = server.client()?;
    let write = |client: &mut Client| {
        client.pipeline((0..100).map(|id| ["RPUSH".into(), format!("list:{id}"), "job".into()]))
    };
    write(&mut client)?;
    client.run_ok("DEBUG EVICT")?;
    write(&mut client)?;
    server.kill_and_restart()?;
    let mut client = server.client()?;
    assert_eq!([figure(&mut client, "hot_hits")?, figure(&mut client, "hot_misses")?], [0.0; 2]);
    assert!(figure(&mut client, "hit_rate_at_1x").is_err());
    Ok(())
}

/// The accuracy at each size is for the storage crate's tests and the benchmark.
#[test]
fn the_curve_shows_the_memory_that_a_load_lacks() -> Result<()> {
    const KEYS: u64 = 8000;
    let settings = [NO_FSYNC, &[("maxmemory", "64mb"), ("string-max-inline-size", "8kb")]].concat();
    let server = Server::start(Program::Thermocline, &settings)?;
    let mut client = server.client()?;
    let text = noise(1 << 20, 1);
    let value = |id: u64| text[id as usize * 80..][..7000].to_owned();
    fill(&mut client, "MSET", (0..KEYS).map(|id| [format!("key:{id}"), value(id)]))?;
    client.run_ok("DEBUG EVICT")?;
    read(&mut client, "key", 0..KEYS)?;
    let mut rng = fastrand::Rng::with_seed(1);
    wait_for("the curve to settle", || {
        let missed = misses(&mut client, |it| read(it, "key", (0..2000).map(|_| rng.u64(..KEYS))))?;
        let found = 1.0 - missed / 2000.0;
        let [half, same, fourfold] =
            ["0.5", "1", "4"].map(|factor| figure(&mut client, &format!("hit_rate_at_{factor}x")));
        let (half, same, fourfold) = (half?, same?, fourfold?);
        println!("{found} found, for {half}, {same} and {fourfold}");
        Ok((half < same && (same - found).abs() < 0.05 && found < 0.7 && fourfold > 0.85)
            .then_some(()))
    })?;
    client.run_ok("CONFIG SET hit-rate-curve no")?;
    wait_for("the curve to go", || Ok(figure(&mut client, "hit_rate_at_2x").err().map(drop)))
}
