//! Clients that ask for too much. Each act checks that it is served, held back or refused. The suite
//! runs them small, and the benchmark large, where it also measures what they cost everyone else.

use std::io::{ErrorKind, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};

use crate::client::encode;
use crate::process::wait_for;
use crate::{Client, Reply};

/// Where an act plays, and how large it is.
#[derive(Clone, Copy)]
pub struct Scene {
    pub port: u16,
    /// About how much the greedy clients ask the server to hold.
    pub megabytes: usize,
    pub connections: usize,
}

pub type Act = fn(Scene) -> Result<()>;

pub const ACTS: &[(&str, Act)] = &[
    ("declared-lengths", declared_lengths),
    ("endless-lines", endless_lines),
    ("connections", connections),
    ("large-requests", large_requests),
    ("deaf-subscribers", deaf_subscribers),
    ("deaf-pipelines", deaf_pipelines),
    ("hoarders", hoarders),
    ("hgetall", hgetall),
    ("random-picks", random_picks),
    ("globs", globs),
    ("lua", lua),
];

const MB: usize = 1 << 20;

impl Scene {
    fn client(self) -> Result<Client> {
        Client::connect(self.port)
    }

    /// Connections that only write.
    fn sockets(self, count: usize) -> Result<Vec<TcpStream>> {
        crate::process::raise_open_files_limit()?;
        (0..count).map(|_| Ok(TcpStream::connect((Ipv4Addr::LOCALHOST, self.port))?)).collect()
    }

    /// Gives the server time to take in what was offered, and checks its own account.
    fn expect_calm(self) -> Result<()> {
        let mut client = self.client()?;
        let mut figure = |name| anyhow::Ok(client.info("all", name)?.parse::<u64>()?);
        thread::sleep(Duration::from_millis(500));
        let limit = figure("maxmemory")? / 6;
        wait_for("the clients' memory to be within its limit", || {
            Ok((figure("mem_clients_normal")? <= limit).then_some(()))
        })
    }
}

/// Writes as much as the server takes. It may stop reading, or hang up.
fn offer(socket: &mut TcpStream, bytes: &[u8]) -> Result<()> {
    use ErrorKind::{BrokenPipe, ConnectionReset, WouldBlock};
    socket.set_write_timeout(Some(Duration::from_secs(5)))?;
    match socket.write_all(bytes) {
        Err(error) if matches!(error.kind(), BrokenPipe | ConnectionReset | WouldBlock) => Ok(()),
        outcome => Ok(outcome?),
    }
}

fn request(words: &[impl AsRef<[u8]>]) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode(words, &mut bytes);
    bytes
}

fn expect_refusal(reply: Reply, cause: &str) -> Result<()> {
    ensure!(reply.is_error() && reply.to_string().contains(cause), "not refused for {cause:?}");
    Ok(())
}

fn side_by_side(count: usize, work: impl Fn(usize) -> Result<()> + Sync) -> Result<()> {
    thread::scope(|threads| {
        let work = &work;
        let all: Vec<_> = (0..count).map(|number| threads.spawn(move || work(number))).collect();
        all.into_iter().try_for_each(|it| it.join().map_err(|_| anyhow!("a client panicked"))?)
    })
}

/// Requests of the largest size, of which a good part arrives, and never the end.
fn declared_lengths(scene: Scene) -> Result<()> {
    let mut sockets = scene.sockets(16)?;
    let starts = ["*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$536870912\r\n", "*2000000000\r\n"];
    for (socket, start) in sockets.iter_mut().zip(starts.iter().cycle()) {
        offer(socket, start.as_bytes())?;
    }
    let filler = "$2\r\nab\r\n".repeat(MB / 8);
    for turn in 0..scene.megabytes {
        offer(&mut sockets[turn % 16], filler.as_bytes())?;
    }
    scene.expect_calm()
}

fn endless_lines(scene: Scene) -> Result<()> {
    let mut sockets = scene.sockets(scene.connections)?;
    sockets.iter_mut().try_for_each(|socket| offer(socket, &[b'x'; 60_000]))?;
    scene.expect_calm()?;
    drop(sockets);
    let mut client = scene.client()?;
    client.send_raw(&[b'x'; 66_000]);
    expect_refusal(client.read()?, "too big inline request")
}

/// Each is served, although each needs its buffers at the same time.
fn connections(scene: Scene) -> Result<()> {
    let value = "v".repeat(20_000);
    drop(scene.sockets(0)?);
    let mut clients = (0..scene.connections).map(|_| scene.client()).collect::<Result<Vec<_>>>()?;
    for _ in 0..2 {
        for client in &mut clients {
            client.send(&["SET", "greedy:shared", &value]);
            client.send(&["GET", "greedy:shared"]);
            client.flush()?;
        }
        for client in &mut clients {
            ensure!(!client.read()?.is_error() && client.read()? == Reply::bulk(&value));
        }
    }
    scene.expect_calm()
}

fn large_requests(scene: Scene) -> Result<()> {
    const CLIENTS: usize = 40;
    side_by_side(CLIENTS, |number| {
        let value = format!("{number:8}").repeat(scene.megabytes * MB / CLIENTS / 8);
        let (mut client, key) = (scene.client()?, format!("greedy:large:{number}"));
        let replies =
            client.pipeline([&["SET", &key, &value][..], &["GET", &key], &["DEL", &key]])?;
        ensure!(replies[1] == Reply::bulk(&value), "{key} came back changed");
        Ok(())
    })
}

fn deaf_subscribers(scene: Scene) -> Result<()> {
    let (mut publisher, message) = (scene.client()?, "m".repeat(100_000));
    let mut deaf = (0..20).map(|_| scene.client()).collect::<Result<Vec<_>>>()?;
    let mut listener = scene.client()?;
    for client in deaf.iter_mut().chain([&mut listener]) {
        client.run("SUBSCRIBE greedy")?;
    }
    // They are dropped at the default limit for subscribers, 32 MB.
    for _ in 0..1000 {
        let receivers = publisher.call(&["PUBLISH", "greedy", &message])?.integer()?;
        ensure!(listener.read()?.items()?[2] == Reply::bulk(&message));
        if receivers == 1 {
            return Ok(());
        }
    }
    Err(anyhow!("subscribers that never read are still connected"))
}

/// Many never read, and one reads only at the end.
fn deaf_pipelines(scene: Scene) -> Result<()> {
    const VALUE_BYTES: usize = 500_000;
    let (mut late, value) = (scene.client()?, "v".repeat(VALUE_BYTES));
    late.call(&["SET", "greedy:wide", &value])?;
    let (get, depth) = (request(&["GET", "greedy:wide"]), scene.megabytes * MB / VALUE_BYTES);
    late.send_raw(&get.repeat(depth));
    late.flush()?;
    let mut sockets = scene.sockets(scene.connections / 20)?;
    sockets.iter_mut().try_for_each(|socket| offer(socket, &get.repeat(16)))?;
    scene.expect_calm()?;
    for _ in 0..depth {
        ensure!(late.read()? == Reply::bulk(&value));
    }
    Ok(())
}

/// State that no disk can take: subscriptions, watches, transactions and blocked commands.
fn hoarders(scene: Scene) -> Result<()> {
    let mut modest = scene.client()?;
    modest.run("SUBSCRIBE greedy:modest")?;
    let mut sockets = scene.sockets(scene.megabytes)?;
    for (number, socket) in sockets.iter_mut().enumerate() {
        let name = format!("{number:8}").repeat(MB / 16);
        let hoard = match number % 4 {
            0 => request(&["SUBSCRIBE", &name]),
            1 => request(&["WATCH", &name]),
            2 => [request(&["MULTI"]), request(&["SET", &name, &name])].concat(),
            _ => request(&["BLPOP", &name, "0"]),
        };
        offer(socket, &hoard)?;
    }
    scene.expect_calm()?;
    wait_for("a client to be disconnected", || {
        Ok((scene.client()?.info("stats", "evicted_clients")? != "0").then_some(()))
    })?;
    modest.run("PING").map(drop)
}

fn hgetall(scene: Scene) -> Result<()> {
    let (mut client, value, fields) = (scene.client()?, "v".repeat(4000), scene.megabytes * 256);
    for first in (0..fields).step_by(256) {
        let set =
            |field: usize| ["HSET", "greedy:hash", &field.to_string(), &value].map(String::from);
        client.pipeline((first..first + 256).map(set))?;
    }
    ensure!(client.run("HGETALL greedy:hash")?.pairs()?.len() == fields);
    client.run("DEL greedy:hash").map(drop)
}

fn random_picks(scene: Scene) -> Result<()> {
    let (mut client, count) = (scene.client()?, scene.megabytes * 1024);
    client.call(&["SADD", "greedy:set", &"a".repeat(1000), &"b".repeat(1000)])?;
    expect_refusal(client.run("SRANDMEMBER greedy:set -9000000000000000000")?, "out of range")?;
    expect_refusal(client.run("SRANDMEMBER greedy:set -100000000")?, "too large")?;
    ensure!(client.run(&format!("SRANDMEMBER greedy:set -{count}"))?.items()?.len() == count);
    Ok(())
}

fn globs(scene: Scene) -> Result<()> {
    let (mut client, mut subscriber, name) =
        (scene.client()?, scene.client()?, "a".repeat(100_000));
    client.run_ok("SELECT 9")?;
    client.call(&["SET", &name, "1"])?;
    let classes = format!("*[{}]", "b".repeat(4000));
    for pattern in ["a*".repeat(900) + "b", format!("*{}b", "a".repeat(4000)), classes] {
        ensure!(client.call(&["KEYS", &pattern])?.items()?.is_empty());
        subscriber.call(&["PSUBSCRIBE", &pattern])?;
        ensure!(client.call(&["PUBLISH", &name, "m"])?.integer()? == 0);
        subscriber.run("PUNSUBSCRIBE")?;
    }
    let endless = format!("*{name}b");
    for start in ["KEYS", "SCAN 0 MATCH", "PSUBSCRIBE", "PUBSUB CHANNELS"] {
        expect_refusal(client.run(&format!("{start} {endless}"))?, "a pattern may have")?;
    }
    Ok(())
}

fn lua(scene: Scene) -> Result<()> {
    let (mut client, mut subscriber) = (scene.client()?, scene.client()?);
    subscriber.run("SUBSCRIBE greedy:lua")?;
    for (script, cause) in [
        ("return cjson.decode(('['):rep(1e6))", "nested"),
        ("local t = {} for i = 1, 5e3 do t = {t} end return cjson.encode(t)", "nesting"),
        ("while true do redis.call('PUBLISH', 'greedy:lua', ('m'):rep(1e5)) end", "memory"),
    ] {
        expect_refusal(client.call(&["EVAL", script, "0"])?, cause)?;
    }
    Ok(())
}
