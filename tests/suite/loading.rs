//! What clients see while the server recovers or imports.

use std::fs;
use std::path::Path;

use anyhow::Result;
use rustix::fs::{CWD, Mode, mkfifoat};
use thermocline_tests::process::{Port, wait_for};
use thermocline_tests::{Client, Program, Server};

use crate::monitoring::ask;
use crate::support::{expect, wait_for_info};

const LOADING: &str = "-LOADING Redis is loading the dataset in memory";

/// Starts the server with a pipe in place of `file`, so that it loads until that is written.
fn start_stuck_at(server: &mut Server, file: &Path) -> Result<Client> {
    mkfifoat(CWD, file, Mode::RUSR | Mode::WUSR)?;
    server.spawn_again()?;
    wait_for("the port", || Ok(server.client().ok()))
}

/// Leaves the client logged in, with a name, RESP3 and database 3.
fn expect_loading(client: &mut Client, http: &Port) -> Result<()> {
    expect(client, "PING", LOADING)?;
    expect(client, "INFO", "-NOAUTH Authentication required.")?;
    assert!(client.run("AUTH wrong")?.to_string().starts_with("-WRONGPASS"));
    assert!(!client.run("HELLO 3 AUTH default secret SETNAME early")?.is_error());
    for line in ["PING", "GET k", "SET k 1", "DBSIZE", "FLUSHALL", "EVAL 'return 1' 0", "SAVE"] {
        expect(client, line, LOADING)?;
    }
    expect(client, "GET", "-ERR wrong number of arguments for 'get' command")?;
    client.run_ok("CLIENT SETINFO LIB-NAME tester")?;
    client.run_ok("SELECT 3")?;
    client.run_ok("MULTI")?;
    expect(client, "SET k 1", LOADING)?;
    client.run_ok("DISCARD")?;
    assert!(!client.run("COMMAND DOCS get")?.is_error());
    assert_eq!(client.info("persistence", "loading")?, "1");
    let health = wait_for("the HTTP port", || Ok(ask(http, "GET /health").ok()))?;
    assert_eq!(health, (503, "loading\n".into()));
    Ok(())
}

fn start() -> Result<(Server, Port)> {
    let http = Port::reserve()?;
    let settings = [("requirepass", "secret"), ("http-port", &http.number.to_string())];
    Ok((Server::start(Program::Thermocline, &settings)?, http))
}

#[test]
fn a_client_that_came_during_recovery_gets_loading_and_is_then_served() -> Result<()> {
    let (mut server, http) = start()?;
    server.client()?.pipeline([
        &["AUTH", "secret"][..],
        &["SELECT", "3"],
        &["SET", "k", "kept"],
    ])?;
    server.kill()?;
    let format = server.dir().join("thermocline/FORMAT");
    fs::remove_file(&format)?;
    let mut client = start_stuck_at(&mut server, &format)?;
    expect_loading(&mut client, &http)?;
    let mut subscriber = server.client()?;
    subscriber.send_raw(b"AUTH secret\r\nSUBSCRIBE news\r\n");
    assert_eq!(subscriber.read()?.to_string(), "+OK");

    fs::write(&format, "2\n")?;
    assert_eq!(subscriber.read()?.to_string(), r#"["subscribe", "news", 1]"#);
    wait_for_info(&mut client, "loading", 0)?;
    expect(&mut client, "GET k", r#""kept""#)?;
    let description = client.run("CLIENT INFO")?;
    for field in [" name=early ", " resp=3 ", " lib-name=tester "] {
        assert!(description.text()?.contains(field), "{description}");
    }
    assert_eq!(ask(&http, "GET /health")?.0, 200);
    Ok(())
}

#[test]
fn a_signal_or_a_shutdown_ends_a_recovery_or_an_import() -> Result<()> {
    for file in ["thermocline/FORMAT", "dump.rdb"] {
        for is_signal in [true, false] {
            let (mut server, http) = start()?;
            server.stop()?;
            let file = server.dir().join(file);
            if file.exists() {
                fs::remove_file(&file)?;
            }
            let mut client = start_stuck_at(&mut server, &file)?;
            if file.ends_with("dump.rdb") {
                // This waits for the store, which an import has.
                expect(&mut client, "RESET", "+RESET")?;
            }
            expect_loading(&mut client, &http)?;
            if is_signal {
                server.stop()?;
            } else {
                assert!(client.run("SHUTDOWN SAVE").is_err());
                assert!(server.wait()?.success());
            }
            assert!(!server.dir().join("dump.rdb").is_file());
        }
    }
    Ok(())
}
