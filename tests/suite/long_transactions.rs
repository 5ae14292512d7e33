//! Transactions and scripts that are too long for the execution lock, or too large for memory.

use anyhow::{Result, anyhow, ensure};
use thermocline_tests::client::split;
use thermocline_tests::process::wait_for;
use thermocline_tests::server::Settings;
use thermocline_tests::{Client, Program, Reply, Server};

use crate::support::{expect, fill, noise, wait_for_info};

/// A few hundred rows, changes or commands for replicas are enough to spill.
const CRAMPED: Settings =
    &[("appendfsync", "no"), ("max-dirty-size", "32kb"), ("inline-work-limit", "100")];

/// Ends a script that is to run for as long as its server does.
const SPIN: &str = "redis.log(3, 'spinning') while true do end";

fn transact(client: &mut Client, lines: &[String]) -> Result<Reply> {
    let lines = ["MULTI"].into_iter().chain(lines.iter().map(String::as_str)).chain(["EXEC"]);
    let replies = client.pipeline(lines.map(split).collect::<Result<Vec<_>>>()?)?;
    Ok(replies[replies.len() - 1].clone())
}

fn start_replica(primary: &Server) -> Result<Server> {
    let replica = Server::start(Program::Thermocline, CRAMPED)?;
    let mut client = replica.client()?;
    client.run_ok(&format!("REPLICAOF 127.0.0.1 {}", primary.port()))?;
    wait_for("the link", || {
        Ok((client.info("replication", "master_link_status")? == "up").then_some(()))
    })?;
    Ok(replica)
}

fn await_same_data(primary: &Server, replica: &Server) -> Result<()> {
    let digest = primary.client()?.run("DEBUG DIGEST")?;
    let mut client = replica.client()?;
    wait_for("the same data", || Ok((client.run("DEBUG DIGEST")? == digest).then_some(())))
}

/// Starts a script that never ends, and returns its client once it has been detached.
fn start_endless(server: &Server, request: &[&str]) -> Result<Client> {
    let spins = || Ok::<_, anyhow::Error>(server.log()?.matches("script: spinning").count());
    let (mut client, before) = (server.client()?, spins()?);
    client.send(request);
    client.flush()?;
    wait_for("a second try", || Ok((spins()? >= before + 2).then_some(())))?;
    Ok(client)
}

#[test]
fn a_spilled_transaction_does_what_its_commands_would_do_one_by_one() -> Result<()> {
    let members = || (0..2000).map(|it| [(it % 97).to_string(), format!("m{it}")]);
    let value = noise(900, 1);
    let mut lines = Vec::from_iter((0..1500).map(|it| format!("SET k{it} {value}{it} EX 9999")));
    lines.extend(
        [
            "ZUNIONSTORE season 1 board",
            "ZREMRANGEBYRANK board 5 -5",
            "ZADD season 1 late",
            "RPUSH words 3 x 1",
            "SORT words STORE season",
            "COPY season archive DB 2",
            "SELECT 1",
            "MSET a 1 b 2",
            "FLUSHDB",
            "SET c 3",
            "SWAPDB 1 2",
            "ZCARD archive",
            "SELECT 0",
            "PING",
            "KEYS k149?",
            "DBSIZE",
            "ZRANGE board 0 -1",
            "EVAL \"for _, k in ipairs(redis.call('KEYS', 'k1*')) do redis.call('DEL', k) end\" 0",
            "DBSIZE",
        ]
        .map(String::from),
    );
    let plain = Server::start(Program::Thermocline, &[CRAMPED[0]])?;
    fill(&mut plain.client()?, "ZADD board", members())?;
    let commands = lines.iter().map(|line| split(line)).collect::<Result<Vec<_>>>()?;
    let expected = plain.client()?.pipeline(commands)?;

    let mut primary = Server::start(Program::Thermocline, CRAMPED)?;
    let mut replica = start_replica(&primary)?;
    let mut second_replica = start_replica(&replica)?;
    fill(&mut primary.client()?, "ZADD board", members())?;
    let found = transact(&mut primary.client()?, &lines)?;
    for ((line, found), expected) in lines.iter().zip(found.items()?).zip(&expected) {
        if line.starts_with("KEYS") {
            assert_eq!(found.items()?.len(), 10);
        } else {
            assert_eq!(found, expected, "{line}");
        }
    }
    for server in [&primary, &replica, &second_replica] {
        await_same_data(&plain, server)?;
    }
    assert_eq!(primary.client()?.info("stats", "sync_full")?, "1");
    assert_eq!(replica.client()?.info("stats", "sync_full")?, "1");
    second_replica.kill_and_check()?;
    replica.kill_and_check()?;
    primary.kill_and_check()
}

#[test]
fn a_replica_resumes_across_a_spilled_script_that_its_primary_has_recovered() -> Result<()> {
    let mut primary = Server::start(Program::Thermocline, &[("maxmemory", "64mb")])?;
    let mut replica = start_replica(&primary)?;
    primary.client()?.run_ok("SET first 1")?;
    await_same_data(&primary, &replica)?;
    replica.stop()?;
    let script = "for i = 1, 400 do redis.call('SET', 'k' .. i % 3, ARGV[1] .. i) end";
    primary.client()?.call(&["EVAL", script, "0", &noise(5000, 1)])?;
    primary.kill_and_restart()?;
    replica.start_again()?;
    await_same_data(&primary, &replica)?;
    assert_eq!(primary.client()?.info("stats", "sync_full")?, "0");
    Ok(())
}

#[test]
fn every_change_of_a_long_script_is_announced_in_order() -> Result<()> {
    const COUNT: usize = 1500;
    let settings = [CRAMPED, &[("notify-keyspace-events", "E$")]].concat();
    let server = Server::start(Program::Thermocline, &settings)?;
    let (client, listener) = (&mut server.client()?, &mut server.client()?);
    let (watcher, waiter) = (&mut server.client()?, &mut server.client()?);
    listener.run("SUBSCRIBE __keyevent@0__:set")?;
    watcher.run_ok("WATCH k2")?;
    waiter.send(&["BLPOP", "jobs", "0"]);
    waiter.flush()?;
    wait_for_info(client, "blocked_clients", 1)?;
    let script = "redis.call('RPUSH', 'jobs', 'j') for i = 1, ARGV[1] do \
        if i % 3 == 0 then redis.call('PUBLISH', '__keyevent@0__:set', 'k' .. i) \
        else redis.call('SET', 'k' .. i, i) end end";
    ensure!(!client.call(&["EVAL", script, "0", &COUNT.to_string()])?.is_error());
    for number in 1..=COUNT {
        assert_eq!(listener.read()?.items()?[2], Reply::bulk(format!("k{number}")));
    }
    assert_eq!(waiter.read()?.to_string(), r#"["jobs", "j"]"#);
    ensure!(transact(watcher, &["PING".into()])?.is_null());
    Ok(())
}

#[test]
fn a_long_script_holds_only_the_keys_that_it_has_used() -> Result<()> {
    let server = Server::start(Program::Thermocline, &[("busy-reply-threshold", "0")])?;
    let mut client = server.client()?;
    let library = format!(
        "#!lua name=l\nlocal function set(key) return redis.call('SET', key, 'new') end \
        redis.register_function('set', function(keys) return set(keys[1]) end) \
        redis.register_function('spin', function(keys) set(keys[1]) {SPIN} end)"
    );
    client.call(&["FUNCTION", "LOAD", &library])?;
    client.run_ok("MSET held old read old")?;
    let writer = format!(
        "redis.call('SET', 'held', 'new') redis.call('KEYS', 'p:*') redis.call('INFO') {SPIN}"
    );
    let mut endless = server.client()?;
    endless.send(&["EVAL", &writer, "0"]);
    endless.flush()?;
    wait_for("the script", || Ok(server.log()?.contains("script: spinning").then_some(())))?;
    let reader = format!("redis.call('GET', 'read') {SPIN}");
    let _reader = start_endless(&server, &["EVAL", &reader, "0"])?;
    let _function = start_endless(&server, &["FCALL", "spin", "1", "called"])?;

    expect(&mut client, "MGET held called", r#"["old", nil]"#)?;
    client.run_ok("SET read new")?;
    client.run_ok("EVAL \"return redis.call('SET', 'scripted', 1)\" 0")?;
    client.run_ok("FCALL set 1 other")?;
    let reply = transact(&mut client, &["GET held".into(), "INCR scripted".into()])?;
    assert_eq!(reply.to_string(), r#"["old", 2]"#);
    Ok(())
}

#[test]
fn a_script_that_is_killed_after_it_has_spilled_leaves_the_rest_of_its_transaction() -> Result<()> {
    let settings = [CRAMPED, &[("busy-reply-threshold", "50")]].concat();
    let mut server = Server::start(Program::Thermocline, &settings)?;
    let replica = start_replica(&server)?;
    let (mut client, mut killer) = (server.client()?, server.client()?);
    client.run_ok("MULTI")?;
    client.pipeline((0..500).map(|it| ["SET".into(), format!("k{it}"), "kept".into()]))?;
    let script = format!("for i = 0, 999 do redis.call('SET', 'k' .. i, ('x'):rep(99)) end {SPIN}");
    client.call(&["EVAL", &script, "0"])?;
    client.run("APPEND k1 !")?;
    client.send(&["EXEC"]);
    client.flush()?;
    wait_for("the script", || Ok(server.log()?.contains("script: spinning").then_some(())))?;
    wait_for("the kill", || Ok((killer.run("SCRIPT KILL")? == Reply::ok()).then_some(())))?;
    let replies = client.read()?;
    ensure!(replies.items()?[500].to_string().starts_with("-ERR Script killed"));
    expect(&mut client, "MGET k0 k1 k500", r#"["kept", "kept!", nil]"#)?;
    expect(&mut client, "DBSIZE", "500")?;
    await_same_data(&server, &replica)?;
    server.kill_and_check()
}

/// Each script takes the accounts in an order of its own, so they keep meeting each other's locks.
#[test]
fn long_scripts_on_the_same_keys_all_get_through_and_none_is_seen_halfway() -> Result<()> {
    const ROUNDS: i64 = 8;
    const ADD: &str = "for i = 0, 199 do redis.call('INCR', 'n' .. (i * ARGV[1]) % 200) end";
    const READ: &str = "local first = redis.call('GET', 'n0') for i = 1, 199 do \
        if redis.call('GET', 'n' .. i) ~= first then return 0 end end return 1";
    let server = Server::start(Program::Thermocline, CRAMPED)?;
    server.client()?.call(&["EVAL", ADD, "0", "1"])?;
    std::thread::scope(|threads| {
        let clients = ["1", "199", "67", "read"].map(|step| {
            let server = &server;
            threads.spawn(move || -> Result<()> {
                let mut client = server.client()?;
                for _ in 0..ROUNDS {
                    if step != "read" {
                        ensure!(client.call(&["EVAL", ADD, "0", step])?.is_null());
                    }
                    ensure!(client.call(&["EVAL", READ, "0"])?.integer()? == 1);
                    client.run("APPEND n7 \"\"")?.integer()?;
                }
                Ok(())
            })
        });
        clients
            .into_iter()
            .try_for_each(|client| client.join().map_err(|_| anyhow!("a client panicked"))?)
    })?;
    expect(&mut server.client()?, "GET n123", &format!("\"{}\"", 1 + 3 * ROUNDS))
}

#[test]
fn a_function_changes_its_variables_once_however_often_it_meets_cold_keys() -> Result<()> {
    let server = Server::start(Program::Thermocline, CRAMPED)?;
    let mut client = server.client()?;
    // These are saved at every call, only after a slow one, and never.
    for values in [0, 1000, 10_000] {
        let library = format!(
            "#!lua name=l\nlocal runs, values = 0, {{}} for i = 1, {values} do values[i] = i end \
            redis.register_function('f', function() runs = runs + 1 + 0 * #values \
                for i = 1, 500 do redis.call('GET', 'cold' .. i) end return runs end)"
        );
        client.call(&["FUNCTION", "LOAD", "REPLACE", &library])?;
        for runs in 1..=3 {
            client.run_ok("DEBUG EVICT")?;
            expect(&mut client, "FCALL f 0", &runs.to_string())?;
        }
    }
    Ok(())
}

#[test]
fn a_key_that_changes_during_a_long_read_is_not_left_in_the_readers_cache() -> Result<()> {
    let server = Server::start(Program::Thermocline, &[("busy-reply-threshold", "0")])?;
    let (mut reader, mut writer) = (server.client()?, server.client()?);
    writer.run_ok("SET k old")?;
    reader.run("HELLO 3")?;
    reader.run_ok("CLIENT TRACKING ON")?;
    // `INFO` shows the live server, so the script can wait for the writer's second command.
    let script = "redis.call('KEYS', 'x') redis.log(3, 'reading') \
        repeat until redis.call('INFO', 'commandstats'):find('cmdstat_echo') \
        return redis.call('GET', 'k')";
    reader.send(&["EVAL_RO", script, "0"]);
    reader.flush()?;
    wait_for("the script", || Ok(server.log()?.contains("script: reading").then_some(())))?;
    writer.run_ok("SET k new")?;
    writer.run("ECHO done")?;
    assert_eq!(reader.read()?, Reply::bulk("old"));
    assert_eq!(reader.read()?.leaves(), [&Reply::bulk("invalidate"), &Reply::bulk("k")]);
    Ok(())
}

#[test]
fn a_replica_gets_the_result_that_was_stored_while_its_source_changed() -> Result<()> {
    let server = Server::start(Program::Thermocline, CRAMPED)?;
    let replica = start_replica(&server)?;
    let (mut client, mut writer) = (server.client()?, server.client()?);
    fill(&mut client, "ZADD board", (0..3000).map(|it| [format!("{it}.5"), format!("m{it}")]))?;
    fill(&mut client, "SADD tags", (0..3000).map(|it| [format!("m{it}")]))?;
    let stores = ["ZUNIONSTORE a 1 board", "ZRANGESTORE b board 0 -1", "SUNIONSTORE c tags"];
    let writes = std::thread::scope(|threads| -> Result<i64> {
        let storing =
            threads.spawn(|| client.pipeline(stores.map(|it| Vec::from_iter(it.split(' ')))));
        let mut writes = 0;
        while !storing.is_finished() {
            writes += 1;
            writer.run(&format!("ZADD board 0 late{writes}"))?.integer()?;
            writer.run(&format!("SADD tags late{writes}"))?.integer()?;
        }
        storing.join().map_err(|_| anyhow!("a client panicked"))??;
        Ok(writes)
    })?;
    for line in ["ZCARD a", "ZCARD b", "SCARD c"] {
        ensure!((3000..=3000 + writes).contains(&writer.run(line)?.integer()?), "{line}");
    }
    await_same_data(&server, &replica)
}

#[test]
fn lua_may_take_half_of_maxmemory() -> Result<()> {
    let server = Server::start(Program::Thermocline, &[("maxmemory", "64mb")])?;
    let script = "local t, piece = {}, ('x'):rep(1e5) \
        for i = 1, ARGV[1] * 10 do t[i] = piece .. i end return #t";
    let mut client = server.client()?;
    assert_eq!(client.call(&["EVAL", script, "0", "26"])?.integer()?, 260);
    ensure!(client.call(&["EVAL", script, "0", "40"])?.to_string().contains("lua-memory-limit"));
    Ok(())
}

#[test]
fn figures_within_a_long_transaction_count_its_own_keys() -> Result<()> {
    let server = Server::start(Program::Thermocline, CRAMPED)?;
    let mut client = server.client()?;
    for (line, expected) in
        [("INFO keyspace", "keys=300,"), ("MEMORY STATS", r#""keys.count", 300"#)]
    {
        client.run_ok("FLUSHALL")?;
        let pairs: String = (0..300).map(|number| format!(" key:{number} v")).collect();
        let reply = transact(&mut client, &[format!("MSET{pairs}"), line.into()])?.to_string();
        ensure!(reply.contains(expected), "{line} => {reply}");
    }
    Ok(())
}

#[test]
fn large_scripts_that_run_at_once_stay_within_maxmemory() -> Result<()> {
    let server = Server::start(Program::Thermocline, &[CRAMPED[0], ("maxmemory", "128mb")])?;
    let script = "for i = 1, 1200 do redis.call('SET', ARGV[1] .. i, ARGV[2]) end";
    let mut clients = Vec::new();
    for number in 0..8 {
        let mut client = server.client()?;
        client.send(&["EVAL", script, "0", &format!("{number}:"), &noise(12_000, number)]);
        client.flush()?;
        clients.push(client);
    }
    for client in &mut clients {
        ensure!(client.read()?.is_null());
    }
    expect(&mut clients[0], "DBSIZE", "9600")?;
    server.expect_peak_memory(128 << 20)
}

#[test]
fn a_watch_of_many_cold_keys_is_a_long_command() -> Result<()> {
    let server = Server::start(Program::Thermocline, CRAMPED)?;
    let (mut watcher, mut writer) = (server.client()?, server.client()?);
    fill(&mut writer, "MSET", (0..300).map(|it| [format!("k{it}"), "v".into()]))?;
    let keys: String = (0..400).map(|number| format!(" k{number}")).collect();
    for (write, reply) in [("DEL k299", "nil-array"), ("DEL k399", "[+PONG]")] {
        writer.run_ok("DEBUG EVICT")?;
        let before = writer.info("tiers", "long_commands")?;
        watcher.run_ok(&format!("WATCH{keys}"))?;
        ensure!(writer.info("tiers", "long_commands")? != before);
        writer.run(write)?;
        assert_eq!(transact(&mut watcher, &["PING".into()])?.to_string(), reply);
    }
    Ok(())
}
