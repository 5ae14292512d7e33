//! Bloom filters: their error rate, their cost when cold, and their encodings.

use std::ops::Range;

use anyhow::Result;
use thermocline_tests::{Client, Program, Reply, Server};

use super::{cost, payload, restore};
use crate::support::{NO_FSYNC, TINY, expect};

/// Runs a command such as `BF.MADD key` on numbered items, and counts the replies that are 1.
fn count(client: &mut Client, prefix: &str, numbers: Range<u32>) -> Result<usize> {
    let mut request: Vec<_> = prefix.split(' ').map(String::from).collect();
    request.extend(numbers.map(|number| format!("item:{number}")));
    Ok(client.call(&request)?.items()?.iter().filter(|it| **it == Reply::Integer(1)).count())
}

#[test]
fn false_positives_come_at_the_rate_that_was_asked_for() -> Result<()> {
    const ITEMS: u32 = 15_000;
    const TRIALS: u32 = 40_000;
    let server = Server::start(Program::Thermocline, NO_FSYNC)?;
    let client = &mut server.client()?;
    // Four filters of a scaling chain are full, and they spend 15/16 of its rate.
    for (shape, rate) in [
        ("0.01 15000 NONSCALING", 0.01),
        ("0.1 15000 NONSCALING", 0.1),
        ("0.02 1000", 0.02 * 15.0 / 16.0),
    ] {
        client.run("DEL f")?;
        client.run_ok(&format!("BF.RESERVE f {shape}"))?;
        count(client, "BF.MADD f", 0..ITEMS)?;
        client.run_ok("DEBUG EVICT")?;
        assert_eq!(count(client, "BF.MEXISTS f", 0..ITEMS)?, ITEMS as usize);
        let found = count(client, "BF.MEXISTS f", ITEMS..ITEMS + TRIALS)?;
        let measured = found as f64 / f64::from(TRIALS);
        assert!((0.8..1.15).contains(&(measured / rate)), "{shape}: {measured}");
    }
    Ok(())
}

#[test]
fn a_filter_larger_than_memory_costs_only_its_probes() -> Result<()> {
    let mut server =
        Server::start(Program::Thermocline, &[NO_FSYNC, &[("maxmemory", "64mb")]].concat())?;
    let client = &mut server.client()?;
    client.run_ok("BF.RESERVE f 0.01 1000000000")?;
    expect(client, "BF.INFO f SIZE", "[1378469280]")?;
    assert_eq!(count(client, "BF.MADD f", 0..200)?, 200);
    for (line, reply, journal_max) in [
        ("BF.EXISTS f item:7", "1", 0),
        // Its first probe settles this one, but that is not known before they are all read.
        ("BF.EXISTS f other", "0", 0),
        ("BF.ADD f other", "1", 9000),
    ] {
        let [rows, journaled] = cost(client, |client| expect(client, line, reply))?;
        assert!(
            (9..=10).contains(&rows) && journaled <= journal_max,
            "{line}: {rows}, {journaled}"
        );
    }
    server.kill_and_check()
}

#[test]
fn a_dump_in_chunks_restores_the_same_bits_in_any_layout() -> Result<()> {
    let source = Server::start(Program::Thermocline, NO_FSYNC)?;
    let mut target = Server::start(Program::Thermocline, &[NO_FSYNC, TINY].concat())?;
    let (from, to) = (&mut source.client()?, &mut target.client()?);
    from.run_ok("BF.RESERVE f 0.001 100")?;
    count(from, "BF.MADD f", 0..7000)?;
    let mut iterator = "0".to_owned();
    loop {
        let reply = from.call(&["BF.SCANDUMP", "f", &iterator])?;
        iterator = reply.items()?[0].to_string();
        if iterator == "0" {
            break;
        }
        let request = [b"BF.LOADCHUNK", &b"f"[..], iterator.as_bytes(), reply.items()?[1].bytes()?];
        assert_eq!(to.call(&request)?, Reply::ok());
    }
    for client in [&mut *from, &mut *to] {
        count(client, "BF.MADD f", 7000..8000)?;
    }
    assert!(to.run("DUMP f")? == from.run("DUMP f")?);
    assert_eq!(count(to, "BF.MEXISTS f", 0..8000)?, 8000);
    target.kill_and_check()
}

#[test]
fn a_payload_has_the_encoding_of_redisbloom() -> Result<()> {
    const ID: u64 = 0x3016_e5a2_89be_f804;
    let server = Server::start(Program::Thermocline, NO_FSYNC)?;
    let client = &mut server.client()?;
    let double = |number: f64| [&[4][..], &number.to_le_bytes()].concat();
    let encode = |id: u64, options: u8, bits: u8| {
        payload(
            id,
            &[
                // The items, the filters, the options and the expansion.
                &[2, 1, 2, 1, 2, options, 2, 2],
                // The capacity, the error rate, the hashes and the bits for each item.
                &[2, 10],
                &double(0.05),
                &[2, 5],
                &double(-(0.05_f64.ln() / 0.480_453_013_918_201)),
                // The number of bits, no rounded size, the bits and the items.
                &[2, 0x40, bits, 2, 0],
                b"\x05\x08\x20\x00\x00\x02\x02\x02\x00\x20",
                &[2, 1],
            ],
        )
    };
    expect(client, "BF.INSERT f ERROR 0.1 CAPACITY 10 ITEMS hello", "[1]")?;
    assert_eq!(client.run("DUMP f")?, Reply::bulk(encode(ID, 5, 64)));
    assert_eq!(restore(client, "g", &encode(ID, 5, 64))?, "+OK");
    expect(client, "BF.MEXISTS g hello world", "[1, 0]")?;
    for (bytes, reason) in [
        (encode(ID, 5, 128), "Bad data format"),
        (encode(ID, 0, 64), "a Bloom filter of an early RedisBloom"),
        (encode(ID + 1, 5, 64), "version 5 of the module type MBbloom--"),
    ] {
        let reply = restore(client, "g", &bytes)?;
        assert!(reply.ends_with(reason), "{reply}");
    }
    expect(client, "BF.CARD g", "1")
}
