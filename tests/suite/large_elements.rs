//! Hash values, list elements and stream entries that are too large for a row.

use std::thread;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use thermocline_tests::peers::skip_without;
use thermocline_tests::process::wait_for;
use thermocline_tests::{Client, Program, Reply, Server};

use crate::disk::directory_bytes;
use crate::replication::Node;
use crate::support::{NO_FSYNC, TINY, expect, noise, seed};

/// What a collection holds in place of a large element, here with a made-up number and length.
const STAND_IN: &[u8] =
    b"\xf7\x1c\x9e\x42\xd3\x60\xb5\x08\x7a\xe1\x2f\xc4\x93\x5d\xab\x36\0\0\0\0\0\x20\0\0\0\0\x02\x01";

/// `@` stands for an element, `#` for a small number and `+ID` for the next entry id.
const COMMANDS: &[&str] = &[
    "HSET hash # @ # @",
    "HSETNX hash # @",
    "HGET hash #",
    "HSTRLEN hash #",
    "HDEL hash # #",
    "HPEXPIREAT hash 7258118400000 FIELDS 1 #",
    "RPUSH list @ @ @",
    "LPUSH list @",
    "LSET list # @",
    "LINSERT list BEFORE @ @",
    "LINDEX list #",
    "LPOS list @",
    "LREM list 0 @",
    "LPOP list",
    "RPOP list #",
    "LTRIM list # -2",
    "LTRIM list 0 0",
    "LMOVE list other LEFT RIGHT",
    "LMOVE other other LEFT RIGHT",
    "LRANGE list 0 -1",
    "XADD stream +ID f @ @ v",
    "XADD stream MAXLEN 6 +ID f @",
    "XDEL stream +LAST",
    "XGROUP CREATE stream group 0",
    "XREADGROUP GROUP group ann COUNT 2 STREAMS stream >",
    "XREADGROUP GROUP group ann COUNT 2 STREAMS stream 0",
    "XRANGE stream - +",
    "COPY hash hash2 REPLACE",
    "COPY list other REPLACE",
    "COPY stream stream2 REPLACE",
    "RENAME hash2 hash",
    "DEL other",
];

#[test]
fn large_elements_act_as_in_redis_and_leave_nothing_behind() -> Result<()> {
    if skip_without(Program::Redis)? {
        return Ok(());
    }
    let mut rng = Rng::with_seed(seed()?);
    // Elements are external from 513 bytes up, in chunks of 256.
    let mut server = Server::start(Program::Thermocline, &[TINY, NO_FSYNC].concat())?;
    let redis = Server::start(Program::Redis, &[("enable-debug-command", "yes")])?;
    let (mut ours, mut theirs) = (server.client()?, redis.client()?);
    let elements = [1, 512, 513, 768, 769, 20_000].map(|len| noise(len, 1).into_bytes());
    let elements = [&elements[..], &[STAND_IN.to_vec(), noise(513, 2).into()]].concat();
    for step in 1..=2000_usize {
        let line = COMMANDS[rng.usize(..COMMANDS.len())];
        let words = Vec::from_iter(line.split(' ').map(|word| match word {
            "@" => elements[rng.usize(..elements.len())].clone(),
            "#" => rng.u8(..6).to_string().into(),
            "+ID" => format!("{step}-1").into(),
            "+LAST" => format!("{}-1", step.saturating_sub(rng.usize(..8))).into(),
            _ => word.into(),
        }));
        ensure!(ours.call(&words)? == theirs.call(&words)?, "step {step}: {line}");
        if step % 100 == 0 {
            for key in ["hash", "list", "stream"] {
                if let Reply::Bulk(payload) = ours.call(&["DUMP", key])? {
                    let restore = [b"RESTORE", key.as_bytes(), b"0", &payload, b"REPLACE"];
                    ensure!(ours.call(&restore)? == Reply::ok());
                }
            }
            ours.run_ok("DEBUG EVICT")?;
            ensure!(ours.run("DEBUG DIGEST")? == theirs.run("DEBUG DIGEST")?, "step {step}");
        }
        if step % 650 == 0 {
            server.kill_and_check()?;
            server.start_again()?;
            ours = server.client()?;
        }
    }
    ours.run_ok("FLUSHALL")?;
    ours.run_ok("DEBUG EVICT")?;
    server.stop()?;
    server.check().map(drop)
}

/// How to write an element, read it back, and remove it.
const TYPES: [(&[&str], &str, &str); 3] = [
    (&["HSET", "hash", "field"], "HGET hash field", "HDEL hash field"),
    (&["RPUSH", "list"], "LINDEX list -1", "LTRIM list 0 0"),
    (&["XADD", "stream", "*", "field"], "XREVRANGE stream + - COUNT 1", "DEL stream"),
];

fn write(client: &mut Client, words: &[&str], element: &[u8]) -> Result<()> {
    let words = words.iter().map(|word| word.as_bytes());
    let reply = client.call(&Vec::from_iter(words.chain([element])))?;
    ensure!(!reply.is_error(), "{reply}");
    Ok(())
}

fn random_bytes(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    Rng::with_seed(1).fill(&mut bytes);
    bytes
}

fn start_in(maxmemory: &str) -> Result<Server> {
    Server::start(Program::Thermocline, &[NO_FSYNC, &[("maxmemory", maxmemory)]].concat())
}

#[test]
fn a_huge_element_is_held_once_and_its_space_comes_back() -> Result<()> {
    const LEN: usize = 60 << 20;
    let server = start_in("64mb")?;
    let (mut client, element) = (server.client()?, random_bytes(LEN));
    client.pipeline([&["HSET", "hash", "small", "v"][..], &["RPUSH", "list", "small"]])?;
    for (words, read, remove) in TYPES {
        write(&mut client, words, &element)?;
        let reply = client.run(read)?;
        ensure!(reply.leaves().last().context("no reply")?.bytes()? == element, "{read}");
        ensure!(!client.run(remove)?.is_error());
        server.expect_peak_memory((64 << 20) + LEN as u64).context(read)?;
    }
    let cold = server.dir().join("thermocline/cold");
    wait_for("the space to come back", || Ok((directory_bytes(&cold)? < 2 << 20).then_some(())))
}

#[test]
fn clients_with_elements_of_a_few_megabytes_do_not_add_up() -> Result<()> {
    let server = start_in("128mb")?;
    let element = random_bytes(3 << 20);
    let work = |number: usize| {
        let (mut client, key) = (server.client()?, format!("key{number}"));
        let (words, read, _) = TYPES[number % TYPES.len()];
        for _ in 0..4 {
            write(&mut client, &[&[words[0], &key], &words[2..]].concat(), &element)?;
            client.run(&read.replace(words[1], &key))?;
            write(&mut client, &["SET", &format!("text{number}")], &element[..number << 17])?;
        }
        anyhow::Ok(())
    };
    thread::scope(|scope| {
        let threads = Vec::from_iter((0..24).map(|number| scope.spawn(move || work(number))));
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })?;
    server.expect_peak_memory(128 << 20)
}

#[test]
fn a_huge_request_is_held_once_in_a_transaction_and_on_its_way_to_a_replica() -> Result<()> {
    const LEN: usize = 60 << 20;
    let start = || Node::start(Program::Thermocline, &[NO_FSYNC[0], ("maxmemory", "64mb")]);
    let (mut primary, mut replica, element) = (start()?, start()?, random_bytes(LEN));
    replica.follow(&mut primary)?;
    // What goes to Redis is read on its way, to see that it has each command.
    let mut peers = Vec::new();
    for _ in 0..if skip_without(Program::Redis)? { 0 } else { 2 } {
        let mut redis = Node::start(Program::Redis, &[])?;
        redis.follow(&mut primary)?;
        peers.push(redis);
    }
    let replies = primary.client.pipeline([
        &[b"MULTI".as_slice()][..],
        &[b"SET", b"before", b"1"],
        &[b"HSET", b"hash", b"field", &element],
        &[b"SET", b"after", b"1"],
        &[b"EXEC"],
    ])?;
    assert_eq!(replies[4].to_string(), "[+OK, 1, +OK]");
    for node in peers.iter_mut().chain([&mut replica]) {
        node.catch_up(&mut primary)?;
        expect(&mut node.client, "DBSIZE", "3")?;
    }
    ensure!(replica.client.run("HGET hash field")?.bytes()? == element);
    ensure!(primary.client.info("stats", "sync_full")? == (1 + peers.len()).to_string());
    primary.server.expect_peak_memory((64 << 20) + LEN as u64).context("the primary")?;
    replica.server.expect_peak_memory((64 << 20) + LEN as u64).context("the replica")
}
