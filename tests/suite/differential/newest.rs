//! Redis 8.10's commands, for which there is no server to compare with. Each is held against older
//! commands that its documentation says give the same.

use anyhow::Result;
use fastrand::Rng;
use thermocline_tests::{Program, Reply, Server};

use crate::support::{NO_FSYNC, TINY, expect, fill, seed, wait_for_info};

#[test]
fn several_elements_move_as_pops_and_then_pushes_would() -> Result<()> {
    let mut server = Server::start(Program::Thermocline, &[NO_FSYNC, TINY].concat())?;
    let mut client = server.client()?;
    let mut rng = Rng::with_seed(seed()?);
    let mut lists = [(0..60).map(|it| it.to_string()).collect::<Vec<_>>(), Vec::new()];
    fill(&mut client, "RPUSH 0", lists[0].iter().map(|it| [it.clone()]))?;
    let as_reply = |elements: &[String]| Reply::Array(elements.iter().map(Reply::bulk).collect());
    for round in 0..600 {
        if round % 20 == 0 {
            client.run_ok("DEBUG EVICT")?;
        }
        let [source, target] = [rng.usize(..2), rng.usize(..2)];
        let [from, to] = [(); 2].map(|()| if rng.bool() { "LEFT" } else { "RIGHT" });
        let selector = if rng.bool() { "COUNT" } else { "EXACTLY" };
        let order = if rng.bool() { "OBO" } else { "BULK" };
        let count = rng.usize(1..70);
        let line = format!("LMOVEM {source} {target} {from} {to} {selector} {count} {order}");
        let reply = client.run(&line)?;
        let len = lists[source].len();
        if len == 0 || (selector == "EXACTLY" && len < count) {
            assert!(reply.is_null(), "{line} => {reply}");
            continue;
        }
        let count = count.min(len);
        let ranks = if from == "LEFT" { 0..count } else { len - count..len };
        let mut moved: Vec<_> = lists[source].drain(ranks).collect();
        if order == "OBO" && from == to {
            moved.reverse();
        }
        assert_eq!(reply, as_reply(&moved), "{line}");
        let at = if to == "LEFT" { 0 } else { lists[target].len() };
        lists[target].splice(at..at, moved);
        for (key, list) in lists.iter().enumerate() {
            assert_eq!(client.run(&format!("LRANGE {key} 0 -1"))?, as_reply(list), "after {line}");
        }
    }
    server.kill_and_check()
}

#[test]
fn a_move_of_an_exact_count_waits_for_enough() -> Result<()> {
    let server = Server::start(Program::Thermocline, &[])?;
    let (mut waiter, mut client) = (server.client()?, server.client()?);
    waiter.send_raw(b"BLMOVEM jobs taken LEFT RIGHT 0 EXACTLY 2 BULK\r\n");
    waiter.flush()?;
    wait_for_info(&mut client, "blocked_clients", 1)?;
    expect(&mut client, "RPUSH jobs a", "1")?;
    expect(&mut client, "LLEN jobs", "1")?;
    expect(&mut client, "RPUSH jobs b c", "3")?;
    assert_eq!(waiter.read()?.to_string(), r#"["a", "b"]"#);
    assert!(client.run("BLMOVEM jobs taken LEFT RIGHT 0.01 EXACTLY 2 BULK")?.is_null());
    expect(&mut client, "LMOVEM jobs taken LEFT LEFT COUNT 2", "-ERR syntax error")?;
    expect(
        &mut client,
        "LMOVEM jobs taken LEFT LEFT COUNT 0 OBO",
        "-ERR count should be greater than 0",
    )?;
    expect(&mut client, "EXPIRE jobs 9000", "1")?;
    expect(&mut client, "LMOVEM jobs jobs LEFT RIGHT", r#"["c"]"#)?;
    expect(&mut client, "PERSIST jobs", "1")
}

#[test]
fn counts_are_the_sizes_of_unions_and_differences() -> Result<()> {
    let server = Server::start(Program::Thermocline, &[NO_FSYNC, TINY].concat())?;
    let mut client = server.client()?;
    let mut rng = Rng::with_seed(seed()?);
    for (key, len) in [3, 4, 40, 900].into_iter().enumerate() {
        let members: Vec<_> = (0..len).map(|_| [rng.usize(..2 * len).to_string()]).collect();
        fill(&mut client, &format!("SADD {key}"), members)?;
    }
    for _ in 0..100 {
        let keys: Vec<_> = (0..rng.usize(1..4)).map(|_| rng.usize(..5).to_string()).collect();
        let (count, keys) = (keys.len(), keys.join(" "));
        for (name, option) in [("SUNION", ""), ("SUNION", "APPROX"), ("SDIFF", "")] {
            let len = client.run(&format!("{name} {keys}"))?.items()?.len();
            let limit = rng.choice([0, 1, 5, 100]).unwrap_or(0);
            let expected = if limit == 0 { len } else { len.min(limit) };
            let line = format!("{name}CARD {count} {keys} {option} LIMIT {limit}");
            expect(&mut client, &line, &expected.to_string())?;
        }
    }
    expect(&mut client, "SDIFFCARD 1 0 APPROX", "-ERR syntax error")
}
