//! Transactions under contention and at their limit. Transcripts and scenes have the replies.

use std::thread;

use anyhow::{Result, anyhow, ensure};
use thermocline_tests::client::split;
use thermocline_tests::{Client, Program, Reply, Server};

use crate::support::{NO_FSYNC, expect, fill, noise, on_both};

/// Runs `work` on `count` connections at once, telling each its number.
fn race(
    server: &Server,
    count: usize,
    work: impl Fn(usize, &mut Client) -> Result<()> + Sync,
) -> Result<()> {
    thread::scope(|scope| {
        let work = &work;
        let start = |index| scope.spawn(move || work(index, &mut server.client()?));
        let threads: Vec<_> = (0..count).map(start).collect();
        threads
            .into_iter()
            .try_for_each(|it| it.join().map_err(|_| anyhow!("a client panicked"))?)
    })
}

#[test]
fn watch_loses_no_update() -> Result<()> {
    on_both(|server| {
        server.client()?.run_ok("SET n 0")?;
        race(server, 4, |_, client| {
            let mut wins = 0;
            while wins < 30 {
                client.run_ok("WATCH n")?;
                let next = (client.run("GET n")?.integer()? + 1).to_string();
                let replies = client.pipeline([&["MULTI"][..], &["SET", "n", &next], &["EXEC"]])?;
                wins += usize::from(!replies[2].is_null());
            }
            Ok(())
        })?;
        expect(&mut server.client()?, "GET n", "\"120\"")
    })
}

/// The hash is often locked by a long read, so the `EXEC` is rolled back at its last command.
#[test]
fn an_exec_that_starts_again_does_everything_once() -> Result<()> {
    const ROUNDS: i64 = 100;
    let settings = [NO_FSYNC, &[("inline-work-limit", "50")]].concat();
    let server = Server::start(Program::Thermocline, &settings)?;
    let mut listener = server.client()?;
    fill(&mut listener, "HSET big", (0..2000).map(|it| [it.to_string(), "v".into()]))?;
    listener.run("SUBSCRIBE news")?;
    race(&server, 2, |index, client| {
        for round in 1..=ROUNDS {
            if index == 0 {
                client.run("HGETALL big")?;
                continue;
            }
            let lines = format!(
                "RESET,CONFIG SET set-max-intset-entries 1,MULTI,INCR n,GET absent,\
                 CONFIG GET set-max-intset-entries,CONFIG SET set-max-intset-entries 2,\
                 PUBLISH own x,PUBLISH news {round},SELECT 1,HELLO 3,SUBSCRIBE own,\
                 SELECT 0,HINCRBY big n 1,SELECT 1,SWAPDB 2 3,EXEC"
            );
            let replies =
                client.pipeline(lines.split(',').map(split).collect::<Result<Vec<_>>>()?)?;
            let results = replies[replies.len() - 1].items()?;
            let expected = format!(r#"[{round}, nil, ["set-max-intset-entries", "1"], +OK, 0, 1]"#);
            assert_eq!(format!("{:?}", &results[..6]), expected);
            assert_eq!(results[10], Reply::Integer(round));
        }
        Ok(())
    })?;
    for round in 1..=ROUNDS {
        assert_eq!(listener.read()?.items()?[2].integer()?, round);
    }
    expect(&mut listener, "PING", r#"["pong", ""]"#)
}

#[test]
fn a_queue_past_its_limit_is_refused_whole() -> Result<()> {
    let server = Server::start(Program::Thermocline, &[("multi-max-size", "4kb")])?;
    let (mut client, set) = (server.client()?, format!("SET k {}", noise(3000, 1)));
    client.run_ok("MULTI")?;
    expect(&mut client, &set, "+QUEUED")?;
    expect(&mut client, &set, "-ERR transaction exceeds multi-max-size (4096 bytes)")?;
    expect(&mut client, "EXEC", "-EXECABORT Transaction discarded because of previous errors.")?;
    expect(&mut client, "EXISTS k", "0")
}

#[test]
fn a_transaction_may_be_large_and_so_may_its_reply() -> Result<()> {
    on_both(|server| {
        let (mut client, value) = (server.client()?, noise(300, 1));
        let keys: Vec<_> = (0..10_000).map(|number| format!("key:{number}")).collect();
        client.run_ok(&format!("WATCH {}", keys.join(" ")))?;
        client.run_ok("MULTI")?;
        client
            .pipeline(keys.iter().flat_map(|key| [vec!["SET", key, &value], vec!["GET", key]]))?;
        let expected = [Reply::ok(), Reply::bulk(&value)];
        let reply = client.run("EXEC")?;
        ensure!(reply.items()?.chunks(2).filter(|it| *it == expected).count() == keys.len());
        Ok(())
    })
}
