//! OBJECT and MEMORY USAGE, whose replies depend on how a key is stored.

use anyhow::Result;
use thermocline_tests::{Program, Server};

use crate::support::{NO_FSYNC, expect, fill, noise, on_both};

#[test]
fn encodings_have_the_names_that_redis_gives_them() -> Result<()> {
    on_both(|server| {
        let mut client = server.client()?;
        let long = "x".repeat(9000);
        for (write, encoding) in [
            ("SET string 12", "int"),
            ("SET string text", "embstr"),
            ("SET string LONG", "raw"),
            ("HSET hash f v", "listpack"),
            ("HEXPIRE hash 1000 FIELDS 1 f", "listpackex"),
            ("HSET hash g LONG", "hashtable"),
            ("SADD set 1", "intset"),
            ("SADD set a", "listpack"),
            ("SADD set LONG", "hashtable"),
            ("ZADD zset 1 a", "listpack"),
            ("ZADD zset 1 LONG", "skiplist"),
            ("RPUSH list a", "listpack"),
            ("RPUSH list LONG", "quicklist"),
        ] {
            client.run(&write.replace("LONG", &long))?;
            let key = write.split(' ').nth(1).unwrap_or_default();
            expect(&mut client, &format!("OBJECT ENCODING {key}"), &format!("{encoding:?}"))?;
        }
        expect(&mut client, "OBJECT IDLETIME none", "nil")
    })
}

#[test]
fn memory_usage_is_near_the_data_and_the_same_on_both_tiers() -> Result<()> {
    const LEN: u64 = 1000;
    const SIZE: usize = 200;
    let server = Server::start(Program::Thermocline, NO_FSYNC)?;
    let mut client = server.client()?;
    let values = || (0..LEN).map(|number| noise(SIZE, number));
    fill(&mut client, "RPUSH list", values().map(|it| [it]))?;
    fill(&mut client, "SADD set", values().map(|it| [it]))?;
    fill(&mut client, "ZADD zset", values().map(|it| ["1".into(), it]))?;
    fill(&mut client, "HSET hash", values().map(|it| [it[..8].into(), it]))?;
    client.call(&["SET", "string", &values().collect::<String>()])?;
    client.pipeline(values().map(|it| ["XADD", "stream", "*", "f", &it].map(String::from)))?;
    for key in ["list", "set", "zset", "hash", "string", "stream"] {
        let usage = client.run(&format!("MEMORY USAGE {key}"))?.integer()?;
        let data = LEN as i64 * SIZE as i64;
        assert!((data..data * 5 / 2).contains(&usage), "{key} takes {usage} bytes");
        let whole = client.run(&format!("MEMORY USAGE {key} SAMPLES 0"))?.integer()?;
        assert!(whole.abs_diff(usage) < usage as u64 / 10, "{key} takes {whole}, not {usage}");
        client.run_ok("DEBUG EVICT")?;
        expect(&mut client, &format!("MEMORY USAGE {key}"), &usage.to_string())?;
    }
    client.run("SETBIT sparse 4000000000 1")?;
    assert!(client.run("MEMORY USAGE sparse")?.integer()? < 100_000);
    let large = "x".repeat(200_000);
    for _ in 0..5 {
        client.call(&["XADD", "large-entries", "*", "field", &large])?;
        client.call(&["LPUSH", "large-elements", &large])?;
    }
    for key in ["large-entries", "large-elements"] {
        let usage = client.run(&format!("MEMORY USAGE {key}"))?.integer()?;
        assert!((1_000_000..1_010_000).contains(&usage), "{key}: {usage}");
    }
    Ok(())
}
