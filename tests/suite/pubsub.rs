//! Subscribers under load. `tests/scenes/pubsub.txt` has the replies.

use anyhow::{Result, ensure};
use thermocline_tests::{Client, Program, Reply, Server};

use crate::support::{expect, noise, on_both, wait_for_info};

fn subscriber(server: &Server) -> Result<Client> {
    let mut client = server.client()?;
    expect(&mut client, "SUBSCRIBE news", r#"["subscribe", "news", 1]"#)?;
    Ok(client)
}

#[test]
fn a_late_reader_gets_every_message_in_order() -> Result<()> {
    on_both(|server| {
        let (mut listener, mut publisher) = (subscriber(server)?, server.client()?);
        let padding = noise(8000, 1);
        let message = |number| format!("{number} {padding}");
        publisher.pipeline((0..2000).map(|it| ["PUBLISH".into(), "news".into(), message(it)]))?;
        listener.send(&["UNSUBSCRIBE"]);
        for number in 0..2000 {
            ensure!(listener.read()?.items()?[2].text()? == message(number), "at {number}");
        }
        assert_eq!(listener.read()?.to_string(), r#"["unsubscribe", "news", 0]"#);
        Ok(())
    })
}

#[test]
fn a_subscriber_that_never_reads_is_disconnected() -> Result<()> {
    on_both(|server| {
        let (_stalled, mut reader) = (subscriber(server)?, subscriber(server)?);
        let (mut publisher, message) = (server.client()?, noise(1 << 20, 1));
        for _ in 0..64 {
            publisher.call(&["PUBLISH", "news", &message])?;
            ensure!(reader.read()?.items()?[2].text()? == message, "a message has changed");
        }
        wait_for_info(&mut publisher, "connected_clients", 2)?;
        expect(&mut publisher, "PUBLISH news last", "1")
    })
}

#[test]
fn no_message_tells_of_a_write_that_a_crash_takes_back() -> Result<()> {
    let mut server = Server::start(Program::Thermocline, &[("io-threads", "2")])?;
    for round in 1..=5 {
        let (mut listener, mut publisher) = (subscriber(&server)?, server.client()?);
        publisher.send_raw(b"INCR rounds\r\nPUBLISH news counted\r\n");
        // These keep the publisher's own task from asking for the journal.
        (0..2000).for_each(|_| publisher.send(&["GET", "rounds"]));
        publisher.flush()?;
        listener.read()?;
        server.kill_and_restart()?;
        assert_eq!(server.client()?.run("GET rounds")?, Reply::bulk(round.to_string()));
    }
    Ok(())
}
