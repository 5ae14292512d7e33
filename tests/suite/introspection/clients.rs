use anyhow::Result;
use thermocline_tests::process::wait_for;
use thermocline_tests::{Client, Program, Server};

use super::{field, next, send, start};
use crate::support::{NO_FSYNC, expect, fill, on_both, wait_for_info};

fn connect(server: &Server) -> Result<(Client, i64)> {
    let mut client = server.client()?;
    let id = client.run("CLIENT ID")?.integer()?;
    Ok((client, id))
}

fn listed(admin: &mut Client, id: i64, names: &str) -> Result<String> {
    let line = admin.run(&format!("CLIENT LIST ID {id}"))?;
    let values = names.split(' ').map(|name| field(line.text()?, name));
    Ok(values.collect::<Result<Vec<_>>>()?.join(" "))
}

#[test]
fn the_list_shows_what_each_client_is_doing() -> Result<()> {
    on_both(|server| {
        let (mut admin, (mut client, id)) = (server.client()?, connect(server)?);
        for line in ["CLIENT SETNAME al", "CLIENT SETINFO LIB-VER 1.2", "SELECT 3", "WATCH a b"] {
            client.run_ok(line)?;
        }
        let names = "name lib-ver db watch multi flags cmd user resp";
        assert_eq!(listed(&mut admin, id, names)?, "al 1.2 3 2 -1 N watch default 2");
        assert_eq!(listed(&mut admin, id, "laddr")?, format!("127.0.0.1:{}", server.port()));
        wait_for_info(&mut admin, "watching_clients", 1)?;

        for line in ["CLIENT NO-EVICT ON", "CLIENT NO-TOUCH ON", "MULTI", "GET a"] {
            client.run(line)?;
        }
        assert_eq!(listed(&mut admin, id, "multi flags cmd")?, "1 xeT get");
        for line in ["RESET", "HELLO 3", "PSUBSCRIBE a*"] {
            client.run(line)?;
        }
        assert_eq!(listed(&mut admin, id, "name db sub psub flags resp")?, " 0 0 1 P 3");
        assert_eq!(admin.run("CLIENT LIST TYPE pubsub")?.text()?.lines().count(), 1);
        wait_for_info(&mut admin, "pubsub_clients", 1)?;

        send(&mut client, &["BLPOP q 0"])?;
        wait_for_info(&mut admin, "blocked_clients", 1)?;
        assert_eq!(listed(&mut admin, id, "flags cmd")?, "Pb blpop");
        drop(client);
        wait_for_info(&mut admin, "pubsub_clients", 0)?;

        // A client's own line includes the pipeline that asks for it.
        send(&mut admin, &["SELECT 5", "CLIENT INFO"])?;
        let (_, own) = (admin.read()?, admin.read()?);
        assert_eq!([field(own.text()?, "db")?, field(own.text()?, "cmd")?], ["5", "client|info"]);
        Ok(())
    })
}

#[test]
fn a_killed_client_is_gone_at_once() -> Result<()> {
    on_both(|server| {
        let (mut admin, admin_id) = connect(server)?;
        let (mut waiter, id) = connect(server)?;
        send(&mut waiter, &["BLPOP q 0", "SET late 1"])?;
        wait_for_info(&mut admin, "blocked_clients", 1)?;
        let kill = format!("CLIENT KILL ID {id}");
        send(&mut admin, &[&kill, &kill, "RPUSH q job", "LLEN q"])?;
        for reply in ["1", "0", "1", "1"] {
            assert_eq!(next(&mut admin)?, reply);
        }
        assert!(waiter.is_closed()?);
        expect(&mut admin, "EXISTS late", "0")?;

        let ((mut plain, id), mut subscriber) = (connect(server)?, server.client()?);
        subscriber.run("SUBSCRIBE news")?;
        expect(&mut admin, "CLIENT KILL TYPE pubsub USER default", "1")?;
        let address = listed(&mut admin, id, "addr")?;
        expect(&mut admin, &format!("CLIENT KILL ADDR {address} LADDR nowhere"), "0")?;
        admin.run_ok(&format!("CLIENT KILL {address}"))?;
        assert!(plain.is_closed()? && subscriber.is_closed()?);

        admin.run_ok("ACL SETUSER al on >pw +@all")?;
        let (mut al, id) = connect(server)?;
        al.run_ok("AUTH al pw")?;
        al.run_ok("CLIENT TRACKING ON BCAST")?;
        assert_eq!(listed(&mut admin, id, "user flags redir")?, "al tB 0");
        expect(&mut admin, "CLIENT KILL USER al", "1")?;
        assert!(al.is_closed()?);

        expect(&mut admin, &format!("CLIENT KILL ID {admin_id}"), "0")?;
        expect(&mut admin, &format!("CLIENT KILL ID {admin_id} SKIPME no"), "1")?;
        assert!(admin.is_closed()?);
        Ok(())
    })
}

#[test]
fn a_transaction_that_starts_again_kills_once() -> Result<()> {
    let server = start()?;
    let (mut admin, (mut victim, _)) = (server.client()?, connect(&server)?);
    admin.run_ok("SET cold 1")?;
    admin.run_ok("DEBUG EVICT")?;
    for line in ["MULTI", "CLIENT KILL TYPE normal", "GET cold"] {
        admin.run(line)?;
    }
    expect(&mut admin, "EXEC", r#"[1, "1"]"#)?;
    assert!(victim.is_closed()?);
    Ok(())
}

#[test]
fn a_client_that_does_not_read_shows_its_backlog_and_can_be_killed() -> Result<()> {
    let server = start()?;
    let (mut admin, (mut sleeper, id)) = (server.client()?, connect(&server)?);
    admin.call(&["SET", "big", &"x".repeat(1 << 20)])?;
    send(&mut sleeper, &["GET big"; 30])?;
    wait_for("a backlog", || Ok((listed(&mut admin, id, "omem")? != "0").then_some(())))?;
    admin.run_ok("CONFIG SET maxclients 2")?;
    expect(&mut admin, &format!("CLIENT KILL ID {id}"), "1")?;
    wait_for("its seat", || Ok(server.client()?.run_ok("SELECT 0").ok()))
}

#[test]
fn unblocking_ends_a_wait_as_asked() -> Result<()> {
    on_both(|server| {
        let (mut admin, (mut waiter, id)) = (server.client()?, connect(server)?);
        expect(&mut admin, &format!("CLIENT UNBLOCK {id}"), "0")?;
        for (line, how, reply) in [
            ("BLPOP q 0", "", "nil-array"),
            ("WAIT 1 0", "TIMEOUT", "0"),
            ("BLPOP q 0", "ERROR", "-UNBLOCKED client unblocked via CLIENT UNBLOCK"),
        ] {
            send(&mut waiter, &[line])?;
            wait_for_info(&mut admin, "blocked_clients", 1)?;
            send(&mut admin, &[&format!("CLIENT UNBLOCK {id} {how}"), "RPUSH q job", "DEL q"])?;
            assert_eq!([next(&mut admin)?, next(&mut admin)?, next(&mut admin)?], ["1"; 3]);
            assert_eq!(next(&mut waiter)?, reply);
        }
        let blpop = admin.info("commandstats", "cmdstat_blpop")?;
        assert_eq!([field(&blpop, "calls")?, field(&blpop, "failed_calls")?], ["2", "1"]);
        assert_eq!(admin.info("errorstats", "errorstat_UNBLOCKED")?, "count=1");
        Ok(())
    })
}

#[test]
fn a_pause_holds_back_whatever_may_write() -> Result<()> {
    on_both(|server| {
        let (mut admin, (mut client, id)) = (server.client()?, connect(server)?);
        for line in ["SET a 1", "PUBLISH news hi", "PFCOUNT h", "EVAL 'return 1' 0", "EXEC"] {
            if line == "EXEC" {
                client.run("MULTI")?;
                client.run("SET a 2")?;
            }
            admin.run_ok("CLIENT PAUSE 100000 WRITE")?;
            send(&mut client, &[line])?;
            wait_for_info(&mut admin, "blocked_clients", 1)?;
            expect(&mut admin, "EXISTS a", if line == "SET a 1" { "0" } else { "1" })?;
            expect(&mut admin, &format!("CLIENT UNBLOCK {id}"), "0")?;
            admin.run_ok("CLIENT UNPAUSE")?;
            assert!(!client.read()?.is_error(), "{line}");
        }
        // A pause of everything ends by itself, and not before its time.
        send(&mut admin, &["TIME", "CLIENT PAUSE 200", "TIME"])?;
        let micros = |time: thermocline_tests::Reply| -> Result<i64> {
            let parts = time.items()?;
            Ok(parts[0].text()?.parse::<i64>()? * 1_000_000 + parts[1].text()?.parse::<i64>()?)
        };
        let (before, _, after) = (micros(admin.read()?)?, admin.read()?, micros(admin.read()?)?);
        assert!(after - before >= 190_000);
        Ok(())
    })
}

/// A long command runs off the lock, and used to commit after `CLIENT PAUSE` had been answered.
#[test]
fn a_long_write_in_flight_does_not_commit_during_a_pause() -> Result<()> {
    let server = Server::start(Program::Thermocline, NO_FSYNC)?;
    let (mut admin, mut client) = (server.client()?, server.client()?);
    fill(&mut admin, "SADD large", (0..20_000).map(|number| [format!("member{number}")]))?;
    send(&mut client, &["SUNIONSTORE copy large"])?;
    expect(&mut admin, "EXISTS large", "1")?;
    admin.run_ok("CLIENT PAUSE 100000 WRITE")?;
    if admin.run("EXISTS copy")?.integer()? == 0 {
        wait_for_info(&mut admin, "blocked_clients", 1)?;
        expect(&mut admin, "EXISTS copy", "0")?;
    }
    admin.run_ok("CLIENT UNPAUSE")?;
    assert_eq!(client.read()?.integer()?, 20_000);
    expect(&mut admin, "SCARD copy", "20000")
}

#[test]
fn replies_can_be_turned_off_but_pushes_cannot() -> Result<()> {
    on_both(|server| {
        let (mut admin, mut client) = (server.client()?, server.client()?);
        admin.run_ok("CONFIG RESETSTAT")?;
        send(&mut client, &["CLIENT REPLY SKIP", "INCR n", "INCR n"])?;
        assert_eq!(next(&mut client)?, "2");
        send(&mut client, &["CLIENT REPLY OFF", "INCR n", "NOTHING", "CLIENT REPLY SKIP"])?;
        send(&mut client, &["BLPOP other 0.01", "BLPOP q 0", "CLIENT REPLY ON", "GET n"])?;
        wait_for_info(&mut admin, "total_error_replies", 1)?;
        admin.run("RPUSH q job")?;
        assert_eq!([next(&mut client)?, next(&mut client)?], ["+OK", r#""3""#]);

        send(&mut client, &["CLIENT REPLY OFF", "SUBSCRIBE news", "PING"])?;
        assert_eq!(next(&mut client)?, r#"["subscribe", "news", 1]"#);
        admin.run("PUBLISH news hi")?;
        assert_eq!(next(&mut client)?, r#"["message", "news", "hi"]"#);
        expect(&mut client, "RESET", "+RESET")
    })
}

#[test]
fn waitaof_syncs_whatever_the_policy() -> Result<()> {
    let server = Server::start(Program::Thermocline, &[("appendfsync", "no")])?;
    let mut client = server.client()?;
    send(&mut client, &["SET a 1", "WAITAOF 0 0 0"])?;
    assert_eq!([next(&mut client)?, next(&mut client)?], ["+OK", "[0, 0]"]);
    expect(&mut client, "WAITAOF 1 0 0", "[1, 0]")?;
    expect(&mut client, "WAITAOF 0 0 0", "[1, 0]")?;
    expect(&mut client, "WAITAOF 1 1 10", "[1, 0]")
}
