//! Client-side caching under load and at its limits. `tests/scenes/tracking.txt` has the replies.

use std::collections::{BTreeSet, HashMap};
use std::thread;

use anyhow::{Result, ensure};
use thermocline_tests::{Client, Program, Reply, Server};

use crate::support::{SUB_KEYED, expect, id_of, noise, on_both, seed};

const ALL_INVALID: &str = r#"push["invalidate", null]"#;

/// A client that keeps what it reads until that is invalidated.
struct Cache {
    client: Client,
    values: HashMap<Reply, Reply>,
    invalidations: usize,
}

impl Cache {
    fn new(server: &Server) -> Result<Self> {
        let mut client = server.client()?;
        client.run("HELLO 3")?;
        client.run_ok("CLIENT TRACKING ON")?;
        Ok(Self { client, values: HashMap::new(), invalidations: 0 })
    }

    fn call(&mut self, args: &[&str]) -> Result<Reply> {
        self.client.send(args);
        loop {
            match self.client.read()? {
                Reply::Push(parts) if parts[1].is_null() => self.values.clear(),
                Reply::Push(parts) => {
                    parts[1].items()?.iter().for_each(|key| drop(self.values.remove(key)));
                }
                reply => return Ok(reply),
            }
            self.invalidations += 1;
        }
    }

    fn fetch(&mut self, key: &str) -> Result<()> {
        let value = self.call(&["GET", key])?;
        self.values.insert(Reply::bulk(key), value);
        Ok(())
    }

    /// Once it has heard all there is to hear, whatever it still holds must be current.
    fn check(&mut self, other: &mut Client) -> Result<()> {
        self.call(&["PING"])?;
        for (key, value) in &self.values {
            let current = other.call(&[b"GET", key.bytes()?])?;
            ensure!(current == *value, "{key} is stale");
        }
        Ok(())
    }
}

fn race_with_a_writer(server: &Server) -> Result<()> {
    const KEYS: [&str; 3] = ["a", "b", "c"];
    let (mut cache, mut writer) = (Cache::new(server)?, server.client()?);
    writer.run_ok("CONFIG SET appendfsync no")?;
    writer.run("HELLO 3")?;
    let mut rng = fastrand::Rng::with_seed(seed()?);
    for round in 0..150 {
        let writes: Vec<_> = (0..rng.usize(1..4))
            .map(|turn| format!("SET {} {round}:{turn}:padding", KEYS[rng.usize(..KEYS.len())]))
            .collect();
        thread::scope(|scope| {
            let writing = scope.spawn(|| writes.iter().try_for_each(|line| writer.run_ok(line)));
            KEYS.iter().try_for_each(|key| cache.fetch(key))?;
            writing.join().map_err(|_| anyhow::anyhow!("the writer panicked"))?
        })?;
        cache.check(&mut writer)?;
    }
    ensure!(cache.invalidations >= 149, "only {} invalidations", cache.invalidations);
    Ok(())
}

#[test]
fn a_cache_never_stays_stale() -> Result<()> {
    on_both(race_with_a_writer)?;
    let as_long_commands = [("inline-work-limit", "1"), ("io-threads", "3")];
    let settings = [SUB_KEYED, &as_long_commands].concat();
    race_with_a_writer(&Server::start(Program::Thermocline, &settings)?)
}

#[test]
fn keys_beyond_the_limit_are_invalidated() -> Result<()> {
    on_both(|server| {
        let (mut cache, mut other) = (Cache::new(server)?, server.client()?);
        other.run_ok("CONFIG SET tracking-table-max-keys 50")?;
        (0..200).try_for_each(|number| cache.fetch(&format!("key{number}")))?;
        cache.call(&["PING"])?;
        assert_eq!((cache.values.len(), cache.invalidations), (50, 150));
        assert_eq!(other.info("stats", "tracking_total_keys")?, "50");
        other.pipeline((0..200).map(|it| ["SET".into(), format!("key{it}"), "new".into()]))?;
        cache.check(&mut other)?;
        assert_eq!(other.info("stats", "tracking_total_items")?, "0");
        Ok(())
    })
}

#[test]
fn the_table_keeps_to_its_share_of_memory() -> Result<()> {
    let server = Server::start(Program::Thermocline, &[("maxmemory", "64mb")])?;
    let (mut cache, padding) = (Cache::new(&server)?, noise(100_000, 1));
    (0..100).try_for_each(|number| cache.fetch(&format!("{number}{padding}")))?;
    cache.call(&["PING"])?;
    assert_eq!(cache.values.len(), (4 << 20) / padding.len());
    assert_eq!(server.client()?.info("stats", "tracking_total_keys")?, "41");
    Ok(())
}

#[test]
fn what_is_too_much_to_list_invalidates_everything() -> Result<()> {
    let server = Server::start(Program::Thermocline, &[("maxmemory", "256mb")])?;
    let (mut client, mut other) = (Cache::new(&server)?.client, server.client()?);
    let mut read = |count: usize, padding: &str| -> Result<Reply> {
        let keys = (0..count).map(|number| format!("{number}{padding}"));
        client.call(&["EXISTS".into()].into_iter().chain(keys).collect::<Vec<_>>())?;
        other.run_ok("CONFIG SET tracking-table-max-keys 100")?;
        client.read()
    };
    assert_eq!(read(5000, "")?.to_string(), ALL_INVALID);
    assert_eq!(read(50, &noise(100_000, 1))?.to_string(), ALL_INVALID);
    Ok(())
}

/// Redis leaves caches stale here.
#[test]
fn swapping_databases_invalidates_everything() -> Result<()> {
    let server = Server::start(Program::Thermocline, &[])?;
    let mut client = Cache::new(&server)?.client;
    expect(&mut client, "GET k", "null")?;
    server.client()?.run_ok("SWAPDB 0 1")?;
    assert_eq!(client.read()?.to_string(), ALL_INVALID);
    expect(&mut client, "PING", "+PONG")
}

#[test]
fn departed_readers_of_a_key_are_forgotten() -> Result<()> {
    let server = Server::start(Program::Thermocline, &[])?;
    let mut staying = Cache::new(&server)?;
    staying.fetch("k")?;
    for _ in 0..50 {
        let mut leaving = Cache::new(&server)?;
        leaving.fetch("k")?;
        leaving.client.run_ok("CLIENT TRACKING OFF")?;
    }
    let mut other = server.client()?;
    assert_eq!(other.info("stats", "tracking_total_items")?, "2");
    other.run_ok("SET k new")?;
    staying.check(&mut other)
}

#[test]
fn a_client_has_a_limited_number_of_prefixes() -> Result<()> {
    let server = Server::start(Program::Thermocline, &[])?;
    let prefixes: String = (0..4097).map(|number| format!(" PREFIX {number}:")).collect();
    let refusal = "-ERR a client can track at most 4096 prefixes, of 1048576 bytes in all";
    expect(&mut server.client()?, &format!("CLIENT TRACKING ON BCAST{prefixes}"), refusal)
}

#[test]
fn nothing_tells_of_a_write_that_a_crash_takes_back() -> Result<()> {
    let settings = [("io-threads", "2"), ("notify-keyspace-events", "K$")];
    let mut server = Server::start(Program::Thermocline, &settings)?;
    let mut heard = BTreeSet::new();
    for round in 1..=6 {
        let (mut listener, mut writer) = (server.client()?, server.client()?);
        let redirect = format!("CLIENT TRACKING ON BCAST REDIRECT {}", id_of(&mut listener)?);
        listener.run("SUBSCRIBE __keyspace@0__:rounds")?;
        if round % 2 == 0 {
            writer.run_ok(&redirect)?;
        }
        writer.send(&["INCR", "rounds"]);
        // These keep the writer's own task from asking for the journal.
        (0..2000).for_each(|_| writer.send(&["GET", "rounds"]));
        writer.flush()?;
        heard.insert(listener.read()?.items()?[1].text()?.to_owned());
        server.kill_and_restart()?;
        assert_eq!(server.client()?.run("GET rounds")?, Reply::bulk(round.to_string()));
    }
    assert!(heard.iter().eq(["__keyspace@0__:rounds", "__redis__:invalidate"]));
    Ok(())
}
