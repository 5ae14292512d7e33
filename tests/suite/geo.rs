//! Searches among many places: what they read, and results that are sorted on disk.

use anyhow::Result;
use thermocline_tests::peers::skip_without;
use thermocline_tests::{Client, Program, Server};

use crate::support::{NO_FSYNC, expect, fill};

const PLACES: usize = 20_000;

/// All over a square of ten degrees.
fn add_places(client: &mut Client) -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut degrees = move || (rng.f64() * 10.0).to_string();
    fill(client, "GEOADD places", (0..PLACES).map(|it| [degrees(), degrees(), it.to_string()]))
}

#[test]
fn a_search_reads_only_nearby_cells() -> Result<()> {
    let server = Server::start(Program::Thermocline, NO_FSYNC)?;
    let client = &mut server.client()?;
    add_places(client)?;
    let mut rows_read = |area: &str| -> Result<(u64, usize)> {
        client.run_ok("DEBUG EVICT")?;
        let before: u64 = client.info("tiers", "hot_misses")?.parse()?;
        let found = client.run(&format!("GEOSEARCH places FROMLONLAT 5 5 {area}"))?.items()?.len();
        Ok((client.info("tiers", "hot_misses")?.parse::<u64>()? - before, found))
    };
    let (all_rows, all) = rows_read("BYRADIUS 1000 km")?;
    assert_eq!(all, PLACES);
    for area in ["BYRADIUS 20 km", "BYBOX 30 30 km ASC", "BYRADIUS 1000 km COUNT 5 ANY"] {
        let (rows, found) = rows_read(area)?;
        assert!(found > 0 && rows < all_rows / 2, "{area}: {rows} of {all_rows} rows");
    }
    Ok(())
}

#[test]
fn a_result_that_outgrows_its_memory_is_as_in_redis() -> Result<()> {
    if skip_without(Program::Redis)? {
        return Ok(());
    }
    let redis = Server::start(Program::Redis, &[])?;
    let ours = Server::start(Program::Thermocline, &[("max-dirty-size", "256kb"), NO_FSYNC[0]])?;
    let mut clients = [redis.client()?, ours.client()?];
    for client in &mut clients {
        add_places(client)?;
        let store =
            "GEOSEARCHSTORE near places FROMMEMBER 7 BYRADIUS 2000 km COUNT 15000 STOREDIST";
        expect(client, store, "15000")?;
    }
    for line in ["GEORADIUS places 3 4 900 km DESC WITHDIST", "ZRANGE near 0 -1 WITHSCORES"] {
        assert!(clients[0].run(line)? == clients[1].run(line)?, "{line}");
    }
    Ok(())
}
