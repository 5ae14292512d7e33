//! What work on part of a string costs, in rows read, journal written and disk taken.

use anyhow::Result;
use thermocline_tests::{Client, Program, Reply, Server};

use crate::support::{NO_FSYNC, expect, fill, noise};

const CHUNK: u64 = 8 << 10;
const LEN: u64 = (512 << 20) - 100;
const LAST_BIT: u64 = LEN * 8 - 1;

fn figure(client: &mut Client, name: &str) -> Result<u64> {
    Ok(client.info("tiers", name)?.parse()?)
}

/// Runs a command on cold data. Returns the rows that it read and the bytes that it journaled.
fn cost(client: &mut Client, line: &str, reply: &str) -> Result<(u64, u64)> {
    client.run_ok("DEBUG EVICT")?;
    let before = (figure(client, "hot_misses")?, figure(client, "journal_position")?);
    expect(client, line, reply)?;
    Ok((figure(client, "hot_misses")? - before.0, figure(client, "journal_position")? - before.1))
}

#[test]
fn a_point_operation_on_512_mb_touches_one_chunk() -> Result<()> {
    let server = Server::start(Program::Thermocline, NO_FSYNC)?;
    let client = &mut server.client()?;
    let (last, middle) = (LEN - 1, LEN / 2);
    for (line, reply, journal_max) in [
        (format!("SETBIT huge {LAST_BIT} 1"), "0".into(), CHUNK + 300),
        (format!("SETBIT huge {} 1", LAST_BIT - 6), "0".into(), 100),
        (format!("SETBIT huge {LAST_BIT} 1"), "1".into(), 0),
        (format!("GETBIT huge {LAST_BIT}"), "1".into(), 0),
        (format!("GETRANGE huge {last} -1"), r#""A""#.into(), 0),
        ("APPEND huge BC".into(), (LEN + 2).to_string(), 200),
        (format!("SETRANGE huge {middle} D"), (LEN + 2).to_string(), CHUNK + 100),
        (format!("BITFIELD huge INCRBY u8 #{middle} 1"), "[69]".into(), 100),
        (format!("GETRANGE huge {middle} {middle}"), r#""E""#.into(), 0),
        ("BITCOUNT huge -3 -1".into(), "7".into(), 0),
    ] {
        let (rows, journaled) = cost(client, &line, &reply)?;
        assert!(rows <= 2 && journaled <= journal_max, "{line}: {rows}, {journaled}");
    }
    Ok(())
}

#[test]
fn a_string_that_is_set_whole_is_one_chunk_until_a_part_changes() -> Result<()> {
    let server = Server::start(Program::Thermocline, NO_FSYNC)?;
    let client = &mut server.client()?;
    for (len, seed) in [(100_000, 1), (40_000, 2), (200_000, 3)] {
        let text = noise(len, seed);
        client.run_ok(&format!("SET page {text}"))?;
        assert_eq!(cost(client, "GET page", &format!("{text:?}"))?.0, 2);
    }
    expect(client, "SETRANGE page 5 !", "200000")?;
    let (rows, journaled) = cost(client, "SETRANGE page 100000 ?", "200000")?;
    assert!(rows == 2 && journaled < 100, "{rows}, {journaled}");
    assert!(figure(client, "dirty_bytes")? < 2 * CHUNK);
    let mut text = noise(200_000, 3);
    text.replace_range(5..6, "!");
    text.replace_range(100_000..100_001, "?");
    expect(client, "GET page", &format!("{text:?}"))
}

#[test]
fn renewing_a_deadline_does_not_write_the_value_again() -> Result<()> {
    let server = Server::start(Program::Thermocline, NO_FSYNC)?;
    let client = &mut server.client()?;
    let text = noise(30_000, 1);
    client.run_ok(&format!("SET early {text} EX 1000"))?;
    client.run_ok(&format!("SET late {text}"))?;
    expect(client, "EXPIRE late 1000", "1")?;
    for key in ["early", "late"] {
        let (rows, journaled) = cost(client, &format!("EXPIRE {key} 2000"), "1")?;
        let dirty = figure(client, "dirty_bytes")?;
        assert!(rows == 1 && journaled < 200 && dirty < 1000, "{rows}, {journaled}, {dirty}");
        expect(client, &format!("GET {key}"), &format!("{text:?}"))?;
    }
    Ok(())
}

#[test]
fn empty_stretches_take_no_space_and_are_not_read() -> Result<()> {
    let mut server = Server::start(Program::Thermocline, NO_FSYNC)?;
    let client = &mut server.client()?;
    let disk_bytes_empty = figure(client, "disk_bytes")?;
    let (middle, len) = (LAST_BIT / 2, LEN.to_string());
    for (key, bit) in [("a", 5), ("a", middle), ("a", LAST_BIT), ("b", middle), ("b", middle + 1)] {
        expect(client, &format!("SETBIT {key} {bit} 1"), "0")?;
    }
    for (line, reply) in [
        ("BITCOUNT a", "3"),
        ("BITPOS a 1 1", &middle.to_string()),
        ("BITOP AND both a b", &len),
        ("BITOP OR either a b", &len),
        ("BITOP XOR a a b", &len),
        ("BITCOUNT both", "1"),
        ("BITCOUNT either", "4"),
        ("BITPOS a 1 1", &(middle + 1).to_string()),
    ] {
        let (rows, journaled) = cost(client, line, reply)?;
        assert!(rows < 400 && journaled < 4 * CHUNK, "{line}: {rows}, {journaled}");
    }
    server.restart()?;
    let disk_bytes = figure(&mut server.client()?, "disk_bytes")?;
    assert!(disk_bytes < disk_bytes_empty + (256 << 10), "{disk_bytes_empty} grew to {disk_bytes}");
    Ok(())
}

#[test]
fn a_chunk_goes_with_its_last_bit() -> Result<()> {
    let server = Server::start(Program::Thermocline, NO_FSYNC)?;
    let client = &mut server.client()?;
    for bit in ["1", "0"] {
        let offsets = (1..=100).map(|chunk| (chunk * CHUNK * 8 - 1).to_string());
        let steps = offsets.map(|offset| ["SET".into(), "u1".into(), offset, bit.into()]);
        fill(client, "BITFIELD flags", steps)?;
    }
    // A copy writes every row that there is.
    let (_, journaled) = cost(client, "COPY flags copy", "1")?;
    assert!(journaled < 300, "{journaled}");
    Ok(())
}

#[test]
fn a_copy_is_not_journaled_yet_outlives_its_source_and_a_crash() -> Result<()> {
    let mut server = Server::start(Program::Thermocline, NO_FSYNC)?;
    let mut client = server.client()?;
    let [saved, unsaved] = [1, 2].map(|seed| noise(100_000, seed));
    client.run_ok(&format!("SET source {saved}"))?;
    let (_, journaled) = cost(&mut client, "COPY source first", "1")?;
    assert!(journaled < 300, "{journaled}");
    client.run_ok(&format!("SET source {unsaved}"))?;
    expect(&mut client, "COPY source second", "1")?;
    expect(&mut client, "COPY second third", "1")?;
    expect(&mut client, "DEL source second", "2")?;
    server.kill_and_restart()?;
    expect(&mut server.client()?, "MGET first third", &format!("[{saved:?}, {unsaved:?}]"))
}

#[test]
fn a_result_larger_than_memory_is_streamed() -> Result<()> {
    let server = Server::start(Program::Thermocline, &[("maxmemory", "64mb"), NO_FSYNC[0]])?;
    let client = &mut server.client()?;
    let len: u64 = 80 << 20;
    expect(client, &format!("SETBIT few {} 1", len * 8 - 2), "0")?;
    expect(client, "BITOP NOT most few", &len.to_string())?;
    expect(client, "BITPOS most 0", &(len * 8 - 2).to_string())?;
    let used: u64 = client.info("memory", "used_memory")?.parse()?;
    let journaled = figure(client, "journal_position")?;
    assert!(used < 64 << 20 && journaled < 1 << 20, "{used}, {journaled}");
    Ok(())
}

#[test]
fn pfadd_journals_only_what_it_changes() -> Result<()> {
    let server = Server::start(Program::Thermocline, NO_FSYNC)?;
    let client = &mut server.client()?;
    for (elements, len_min) in [(1000, 1500), (3000, 12_304)] {
        fill(client, "PFADD seen", (0..elements).map(|number| [number.to_string()]))?;
        assert!(matches!(client.run("STRLEN seen")?, Reply::Integer(len) if len >= len_min));
        client.run("PFCOUNT seen")?;
        let line = format!("PFADD seen new:{elements}");
        let (rows, journaled) = cost(client, &line, "1")?;
        assert!(rows == 1 && journaled < 150, "{line}: {rows}, {journaled}");
        assert_eq!(cost(client, &line, "0")?, (1, 0));
    }
    Ok(())
}
