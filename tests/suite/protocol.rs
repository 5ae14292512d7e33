//! The wire: framing, malformed input, and the handshake.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result};
use thermocline_tests::client::encode;
use thermocline_tests::process::wait_for;
use thermocline_tests::{Client, Program, Reply, Server};

use crate::support::{abridged, expect, noise, on_both};

fn read_all(client: &mut Client, count: usize) -> Result<Vec<String>> {
    (0..count).map(|_| Ok(client.read()?.to_string())).collect()
}

#[test]
fn inline_commands_and_empty_frames() -> Result<()> {
    on_both(|server| {
        let mut client = server.client()?;
        for (input, reply) in [
            ("PING\r\n", "+PONG"),
            ("ping\n", "+PONG"),
            ("\r\n\n   \r\n*0\r\n*-1\r\nPING\r\n", "+PONG"),
            ("  ECHO \t spaced  \r\n", r#""spaced""#),
            ("ECHO \"a b\\r\\n\\x41\\\"\"\r\n", r#""a b\r\nA\"""#),
            ("ECHO 'it\\'s \\n'\r\n", r#""it\'s \\n""#),
            ("ECHO \"\"\r\n", r#""""#),
            ("ECHO é\r\n", r#""\xc3\xa9""#),
            ("ECHO a b\r\n", "-ERR wrong number of arguments for 'echo' command"),
            ("$4\r\n", "-ERR unknown command '$4'"),
            ("*2\r\n$4\r\nECHO\r\n$0\r\n\r\n", r#""""#),
        ] {
            client.send_raw(input.as_bytes());
            assert_eq!(client.read()?.to_string(), reply, "{input:?}");
        }
        Ok(())
    })
}

#[test]
fn frames_may_be_split_anywhere() -> Result<()> {
    let mut input = Vec::new();
    encode(&["SET", "split", "\r\n$2\r\n*1\r\nabc"], &mut input);
    input.extend_from_slice(b"APPEND split \"d e\"\r\n");
    encode(&["GET", "split"], &mut input);
    let replies = ["+OK", "16", r#""\r\n$2\r\n*1\r\nabcd e""#];
    on_both(|server| {
        let mut client = server.client()?;
        let halves = (1..input.len()).map(|at| vec![&input[..at], &input[at..]]);
        for pieces in halves.chain([input.chunks(1).collect()]) {
            for piece in &pieces {
                client.send_raw(piece);
                client.flush()?;
                // So that the server reads each piece by itself.
                thread::sleep(Duration::from_millis(1));
            }
            assert_eq!(read_all(&mut client, 3)?, replies, "first {} bytes", pieces[0].len());
        }
        Ok(())
    })
}

#[test]
fn malformed_frames_get_an_error_and_a_hang_up() -> Result<()> {
    let long = "1".repeat((64 << 10) + 1);
    on_both(|server| {
        for (input, error) in [
            ("*x\r\n", "invalid multibulk length"),
            ("*\r\n", "invalid multibulk length"),
            ("*+1\r\n", "invalid multibulk length"),
            ("*2147483648\r\n", "invalid multibulk length"),
            ("*99999999999999999999\r\n", "invalid multibulk length"),
            ("*1\r\n$x\r\n", "invalid bulk length"),
            ("*1\r\n$-1\r\n", "invalid bulk length"),
            ("*1\r\n$536870913\r\n", "invalid bulk length"),
            ("*1\r\n:1\r\n", "expected '$', got ':'"),
            ("*1\r\n*1\r\n", "expected '$', got '*'"),
            ("*2\r\n$4\r\nECHO\r\n\n\r\n", "expected '$', got ' '"),
            ("ECHO \"open\r\n", "unbalanced quotes in request"),
            ("ECHO 'closed'early\r\n", "unbalanced quotes in request"),
            (&long, "too big inline request"),
            (&format!("*{long}"), "too big mbulk count string"),
        ] {
            // What came before the bad frame is run and answered.
            let mut client = server.client()?;
            client.send(&["SET", "before", error]);
            client.send_raw(input.as_bytes());
            let input = abridged(input.escape_debug(), 40);
            let replies = read_all(&mut client, 2).context(input.clone())?;
            assert_eq!(replies, ["+OK", &format!("-ERR Protocol error: {error}")], "{input}");
            assert!(client.is_closed()?, "{input}");
            assert_eq!(server.client()?.run("GET before")?, Reply::bulk(error));
        }
        Ok(())
    })
}

#[test]
fn nothing_runs_after_quit_a_bad_frame_or_half_a_frame() -> Result<()> {
    on_both(|server| {
        for (input, reply) in
            [("QUIT\r\n", "+OK"), ("*x\r\n", "-ERR Protocol error: invalid multibulk length")]
        {
            let mut client = server.client()?;
            client.send_raw(input.as_bytes());
            expect(&mut client, "SET stray 1", reply)?;
            assert!(client.is_closed()?, "{input:?}");
        }
        let mut client = server.client()?;
        client.send_raw(b"PING\r\n*3\r\n$3\r\nSET\r\n$5\r\nstray\r\n$5\r\nab");
        assert_eq!(client.read()?, Reply::simple("PONG"));
        drop(client);
        thread::sleep(Duration::from_millis(50));
        expect(&mut server.client()?, "EXISTS stray", "0")
    })
}

#[test]
fn a_declared_length_allocates_nothing() -> Result<()> {
    let server = Server::start(Program::Thermocline, &[])?;
    // Address space, since memory that is allocated but never touched is not resident.
    let gigabytes = || -> Result<u64> {
        let status = fs::read_to_string(format!("/proc/{}/status", server.pid()))?;
        let size = status.lines().find_map(|line| line.strip_prefix("VmSize:"));
        Ok(size.context("no VmSize")?.trim_end_matches("kB").trim().parse::<u64>()? >> 20)
    };
    let before = gigabytes()?;
    let mut clients = Vec::new();
    for header in ["*2\r\n$4\r\nECHO\r\n$536870912\r\nx", "*2147483647\r\n$1\r\nx"].repeat(20) {
        let mut client = server.client()?;
        client.send_raw(format!("PING\r\n{header}").as_bytes());
        assert_eq!(client.read()?, Reply::simple("PONG"));
        clients.push(client);
    }
    expect(&mut server.client()?, "PING", "+PONG")?;
    let after = gigabytes()?;
    assert!(after < before + 4, "the address space grew from {before} GB to {after} GB");
    Ok(())
}

/// Client libraries send a whole pipeline before they read, so neither side's buffers can hold it.
#[test]
fn a_large_pipeline_is_answered_in_order() -> Result<()> {
    let filler = noise(10_000, 0);
    let message = |number| format!("{number}{filler}");
    on_both(|server| {
        let commands = (0..2000).map(|number| ["ECHO".into(), message(number)]);
        for (reply, number) in server.client()?.pipeline(commands)?.into_iter().zip(0..) {
            assert!(reply == Reply::bulk(message(number)), "reply {number} is wrong");
        }
        Ok(())
    })
}

#[test]
fn a_large_value_comes_back_from_either_tier() -> Result<()> {
    let mut server = Server::start(Program::Thermocline, &[])?;
    let value = noise(100_003, 0).repeat(50);
    assert_eq!(server.client()?.call(&["SET", "large", &value])?, Reply::ok());
    let value = Reply::bulk(value);
    assert!(server.client()?.run("GET large")? == value, "hot");
    server.kill_and_restart()?;
    assert!(server.client()?.run("GET large")? == value, "from the journal");
    server.client()?.run_ok("DEBUG EVICT")?;
    assert!(server.client()?.run("GET large")? == value, "cold");
    Ok(())
}

#[test]
fn hello_switches_the_protocol_of_one_connection() -> Result<()> {
    on_both(|server| {
        let (mut client, mut other) = (server.client()?, server.client()?);
        for (line, protocol) in [("HELLO", 2), ("HELLO 3", 3), ("hello", 3), ("HELLO 2", 2)] {
            let reply = client.run(line)?;
            assert_eq!(matches!(reply, Reply::Map(_)), protocol == 3, "{line} => {reply}");
            let pairs = reply.pairs()?;
            let names = pairs.iter().map(|(name, _)| name.text()).collect::<Result<Vec<_>>>()?;
            assert_eq!(names, ["server", "version", "proto", "id", "mode", "role", "modules"]);
            assert_eq!(*pairs[2].1, Reply::Integer(protocol));
            assert_eq!((pairs[4].1.text()?, pairs[5].1.text()?), ("standalone", "master"));
            expect(&mut client, "GET absent", if protocol == 3 { "null" } else { "nil" })?;
            expect(&mut other, "GET absent", "nil")?;
            let info = client.run("INFO server")?;
            assert_eq!(matches!(info, Reply::Verbatim(_)), protocol == 3, "{info}");
        }
        for (line, error) in [
            ("HELLO 1", "-NOPROTO unsupported protocol version"),
            ("HELLO 4", "-NOPROTO unsupported protocol version"),
            ("HELLO three", "-ERR Protocol version is not an integer or out of range"),
            ("HELLO 3 LOUDLY", "-ERR Syntax error in HELLO option 'LOUDLY'"),
            ("HELLO 3 SETNAME", "-ERR Syntax error in HELLO option 'SETNAME'"),
        ] {
            expect(&mut client, line, error)?;
            expect(&mut client, "GET absent", "nil")?;
        }
        assert!(matches!(client.run("HELLO 3 SETNAME worker")?, Reply::Map(_)));
        Ok(())
    })
}

/// A web page can make a browser send HTTP to loopback, with commands as the lines of its body.
#[test]
fn an_http_request_runs_nothing() -> Result<()> {
    let server = Server::start(Program::Thermocline, &[("requirepass", "secret")])?;
    let body = "RESET\r\nAUTH secret\r\nSET stray 1\r\n";
    for before in ["", "AUTH secret", "AUTH secret\r\nMULTI", "AUTH secret\r\nSUBSCRIBE news"] {
        for head in [
            "POST / HTTP/1.1\r\nHost: localhost",
            "post /",
            "PUT / HTTP/1.0",
            "GET / HTTP/1.1",
            "hOST: localhost",
            "Host:localhost",
        ] {
            let mut client = server.client()?;
            client.send_raw(format!("{before}\r\n{head}\r\n\r\n{body}").as_bytes());
            client.flush()?;
            read_all(&mut client, before.lines().count())?;
            assert!(client.is_closed()?, "{head:?} after {before:?}");
        }
    }
    let mut client = server.client()?;
    client.run_ok("AUTH secret")?;
    expect(&mut client, "EXISTS stray", "0")?;
    client.run_ok("SET post HTTP/1.1")?;
    assert_eq!(server.log()?.matches("sent HTTP").count(), 1);
    Ok(())
}

#[test]
fn an_http_request_runs_nothing_on_a_unix_socket_or_beside_a_busy_script() -> Result<()> {
    let settings = [("unixsocket", "socket"), ("busy-reply-threshold", "10")];
    let server = Server::start(Program::Thermocline, &settings)?;
    let (mut runaway, mut client) = (server.client()?, server.client()?);
    runaway.send(&["EVAL", "while true do end", "0"]);
    runaway.flush()?;
    wait_for("the script", || Ok(client.run("PING")?.is_error().then_some(())))?;
    let mut socket = UnixStream::connect(server.dir().join("socket"))?;
    socket.write_all(b"POST / HTTP/1.1\r\n\r\nSCRIPT KILL\r\n")?;
    assert_eq!(socket.read(&mut [0])?, 0);
    client.run_ok("SCRIPT KILL")
}
