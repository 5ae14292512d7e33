//! MIGRATE between real servers, and to a target that the test plays.

use std::io::{BufReader, Write};
use std::net::{TcpListener, TcpStream};

use anyhow::Result;
use thermocline_tests::{Program, Reply, Server};

use super::{DATASET, run_all, start_with, words};
use crate::replication::Node;
use crate::support::{NO_FSYNC, expect, noise, on_both};

#[test]
fn every_type_goes_to_redis_and_back() -> Result<()> {
    let Some(servers) = start_with(Program::Redis, &[])? else { return Ok(()) };
    let mut ours = servers[0].client()?;
    run_all(&mut ours, DATASET)?;
    ours.call(&["SET", "long", &noise(3 << 20, 1)])?;
    let (digest, keys) = (ours.run("DEBUG DIGEST")?, ours.run("KEYS *")?);
    let keys = keys.items()?.iter().map(Reply::text).collect::<Result<Vec<_>>>()?.join(" ");
    for (from, to) in [(&servers[0], &servers[1]), (&servers[1], &servers[0])] {
        from.client()?
            .run_ok(&format!("MIGRATE 127.0.0.1 {} '' 0 60000 KEYS {keys}", to.port()))?;
        expect(&mut from.client()?, "DBSIZE", "0")?;
        assert_eq!(to.client()?.run("DEBUG DIGEST")?, digest);
    }
    let deadline = ours.run("EXPIRETIME expiring-string")?.integer()?;
    assert!((0..120).contains(&(deadline - 4_102_444_800)), "{deadline}");
    Ok(())
}

#[test]
fn options_refusals_and_events_are_those_of_redis() -> Result<()> {
    on_both(|source| {
        let server = Server::start(Program::Thermocline, &[("requirepass", "sesame")])?;
        let (mut client, mut target) = (source.client()?, server.client()?);
        run_all(&mut target, "AUTH sesame\nACL SETUSER al on >pw ~* +@all\nSELECT 3\nSET b old")?;
        run_all(
            &mut client,
            "MSET a 1 b 2 c 3\nCONFIG SET notify-keyspace-events Egm slowlog-log-slower-than 0",
        )?;
        let mut listener = source.client()?;
        listener.run("PSUBSCRIBE __keyevent@0__:*")?;
        let refused = "-ERR Target instance replied with error:";
        for (rest, reply) in [
            ("a 3 60000", &*format!("{refused} NOAUTH Authentication required.")),
            (
                "a 3 60000 AUTH2 al no",
                &format!("{refused} WRONGPASS invalid username-password pair or user is disabled."),
            ),
            ("a 3 60000 AUTH", "-ERR syntax error"),
            ("a 3 x", "-ERR value is not an integer or out of range"),
            (
                "a 3 60000 KEYS b",
                "-ERR When using MIGRATE KEYS option, the key argument must be set to the empty string",
            ),
            ("absent 3 60000", "+NOKEY"),
            ("a 99 60000 AUTH sesame", &format!("{refused} ERR DB index is out of range")),
            ("a 3 60000 COPY AUTH sesame", "+OK"),
            (
                "'' 3 60000 AUTH2 al pw KEYS b c",
                &format!("{refused} BUSYKEY Target key name already exists."),
            ),
            ("'' 3 60000 AUTH sesame REPLACE KEYS b", "+OK"),
        ] {
            expect(&mut client, &format!("MIGRATE 127.0.0.1 {} {rest}", server.port()), reply)?;
        }
        expect(&mut client, "KEYS *", r#"["a"]"#)?;
        expect(&mut target, "MGET a b c", r#"["1", "2", "3"]"#)?;
        for (event, key) in [("keymiss", "absent"), ("del", "c"), ("del", "b")] {
            let expected = [format!("__keyevent@0__:{event}"), key.into()].map(Reply::bulk);
            assert_eq!(listener.read()?.items()?[2..], expected);
        }
        let log = client.run("SLOWLOG GET 20")?.to_string();
        assert!(log.contains("MIGRATE") && !log.contains("sesame") && !log.contains("pw"), "{log}");
        Ok(())
    })
}

/// A target that answers when and what the test tells it to.
struct Target(BufReader<TcpStream>);

impl Target {
    fn accept(listener: &TcpListener) -> Result<Self> {
        let mut target = Self(BufReader::new(listener.accept()?.0));
        target.receive("SELECT")?;
        target.answer("+OK").map(|()| target)
    }

    fn receive(&mut self, command: &str) -> Result<()> {
        assert_eq!(Reply::read(&mut self.0)?.items()?[0], Reply::bulk(command));
        Ok(())
    }

    fn answer(&mut self, line: &str) -> Result<()> {
        Ok(self.0.get_mut().write_all(format!("{line}\r\n").as_bytes())?)
    }
}

fn start_with_target() -> Result<(Server, TcpListener, String)> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let migrate = format!("MIGRATE 127.0.0.1 {}", listener.local_addr()?.port());
    Ok((Server::start(Program::Thermocline, NO_FSYNC)?, listener, migrate))
}

#[test]
fn a_slow_target_holds_up_only_the_writers_of_its_keys() -> Result<()> {
    let (server, listener, migrate) = start_with_target()?;
    let (mut writer, mut other, mut movers) = (server.client()?, server.client()?, Vec::new());
    let mut target = None;
    // More than may run as long commands at once.
    for index in 0..10 {
        let mut mover = server.client()?;
        mover.run_ok(&format!("SET k{index} old"))?;
        mover.send(&words(&format!("{migrate} k{index} 0 600000")));
        mover.flush()?;
        movers.push(mover);
        if index == 0 {
            target.insert(Target::accept(&listener)?).receive("RESTORE")?;
        }
    }
    writer.send(&["APPEND", "k0", "new"]);
    writer.flush()?;
    expect(&mut other, "GET k0", r#""old""#)?;
    expect(&mut other, "SET unrelated 1", "+OK")?;
    expect(&mut other, "KEYS un*", r#"["unrelated"]"#)?;
    target.iter_mut().try_for_each(|target| target.answer("+OK"))?;
    assert_eq!([movers[0].read()?, writer.read()?], [Reply::ok(), Reply::Integer(3)]);
    expect(&mut other, "GET k0", r#""new""#)
}

#[test]
fn a_key_stays_unless_the_target_has_confirmed_it() -> Result<()> {
    let (server, listener, migrate) = start_with_target()?;
    let mut client = server.client()?;
    let unread = "-IOERR error or timeout reading to target instance";
    for answers in [&["+OK"][..], &["+OK", "HTTP/1.1 400 Bad Request"]] {
        client.run_ok("MSET a 1 b 2")?;
        client.send(&words(&format!("{migrate}  0 60000 KEYS a b")));
        client.flush()?;
        let mut target = Target::accept(&listener)?;
        ["RESTORE"; 2].iter().try_for_each(|command| target.receive(command))?;
        answers.iter().try_for_each(|line| target.answer(line))?;
        drop(target);
        assert_eq!(client.read()?.to_string(), unread);
        expect(&mut client, "KEYS *", r#"["b"]"#)?;
    }
    expect(&mut client, &format!("{migrate} b 0 200"), unread)?;

    let refusal = "-ERR MIGRATE is not allowed inside a transaction or a script";
    run_all(&mut client, &format!("MULTI\n{migrate} b 0 200"))?;
    expect(&mut client, "EXEC", &format!("[{refusal}]"))?;
    let reply =
        client.run(&format!("EVAL 'return redis.pcall(unpack(ARGV))' 0 {migrate} b 0 200"))?;
    assert_eq!(reply.to_string(), refusal);

    let unconnected = "-IOERR error or timeout connecting to the client";
    expect(&mut client, "MIGRATE 127.0.0.1 no-port b 0 200", unconnected)?;
    expect(&mut client, "GET b", r#""2""#)
}

#[test]
fn a_connection_is_used_again_unless_it_is_closed_or_for_another_database() -> Result<()> {
    let (server, listener, migrate) = start_with_target()?;
    let mut client = server.client()?;
    client.run_ok("SET k v")?;
    let mut copy = |db: u32, kept: Option<Target>| {
        client.send(&words(&format!("{migrate} k {db} 60000 COPY")));
        client.flush()?;
        let mut target = kept.map_or_else(|| Target::accept(&listener), Ok)?;
        target.receive("RESTORE")?;
        target.answer("+OK")?;
        assert_eq!(client.read()?, Reply::ok());
        anyhow::Ok(target)
    };
    let first = copy(0, None)?;
    let _other = copy(1, None)?;
    drop(copy(0, Some(first))?);
    let mut dying = copy(0, None)?;

    client.send(&words(&format!("{migrate} k 0 60000")));
    client.flush()?;
    dying.receive("RESTORE")?;
    drop(dying);
    let mut target = Target::accept(&listener)?;
    target.receive("RESTORE")?;
    target.answer("+OK")?;
    assert_eq!(client.read()?, Reply::ok());
    expect(&mut client, "EXISTS k", "0")
}

#[test]
fn a_first_replica_that_comes_meanwhile_is_told_of_the_move() -> Result<()> {
    let (server, listener, migrate) = start_with_target()?;
    let (mut mover, mut replica) = (server.client()?, Node::ours()?);
    let mut primary = Node { client: server.client()?, server };
    mover.run_ok("MSET alone 1 moved 2 kept 3")?;
    for (key, has_replica) in [("alone", false), ("moved", true)] {
        mover.send(&words(&format!("{migrate} {key} 0 60000")));
        mover.flush()?;
        let mut target = Target::accept(&listener)?;
        target.receive("RESTORE")?;
        assert_eq!(primary.client.info("replication", "repl_backlog_active")?, "0");
        if has_replica {
            replica.follow(&mut primary)?;
        }
        target.answer("+OK")?;
        assert_eq!(mover.read()?, Reply::ok());
    }
    replica.catch_up(&mut primary)?;
    expect(&mut mover, "KEYS *", r#"["kept"]"#)?;
    expect(&mut replica.client, "KEYS *", r#"["kept"]"#)
}
