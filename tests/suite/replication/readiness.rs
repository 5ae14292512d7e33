//! What a replica says of itself while it has no data, or no link.

use anyhow::Result;
use thermocline_tests::Program;
use thermocline_tests::process::{Port, wait_for};

use super::Node;
use crate::monitoring::ask;

fn with_http() -> Result<(Node, Port)> {
    let port = Port::reserve()?;
    Ok((Node::start(Program::Thermocline, &[("http-port", &port.number.to_string())])?, port))
}

/// An ordinary start would wait for the end of `LOADING`.
pub fn start_without_data(replica: &mut Node) -> Result<()> {
    replica.server.spawn_again()?;
    wait_for("the replica to start", || {
        let Ok(client) = replica.server.client() else { return Ok(None) };
        replica.client = client;
        Ok(replica.info("master_link_status").ok().map(drop))
    })
}

#[test]
fn a_replica_is_loading_until_its_first_copy() -> Result<()> {
    let (mut primary, (mut replica, http)) = (Node::ours()?, with_http()?);
    primary.server.stop()?;
    replica.point_at(primary.server.port())?;
    for _ in 0..2 {
        for line in ["PING", "GET a", "DBSIZE", "SCAN 0", "EVAL 'return 1' 0", "SYNC"] {
            replica.expect_error(line, "LOADING")?;
        }
        // Sentinel must reach it, and must not promote it.
        replica.expect("PUBLISH __sentinel__:hello hi", "0")?;
        replica.client.run_ok("CLIENT SETNAME sentinel")?;
        assert_eq!([replica.info("slave_priority")?, replica.info("loading")?], ["0", "1"]);
        let (status, text) = ask(&http, "GET /health")?;
        assert!(status == 503 && text.starts_with("loading; link down: "), "{status} {text}");
        replica.server.kill()?;
        start_without_data(&mut replica)?;
    }
    replica.client.run_ok("REPLICAOF NO ONE")?;
    replica.expect("PING", "+PONG")?;

    // The copy of an empty primary counts.
    primary.start_again()?;
    replica.follow(&mut primary)?;
    assert_eq!(ask(&http, "GET /health")?, (200, "ok\n".into()));
    primary.server.stop()?;
    replica.server.stop()?;
    replica.start_again()?;
    replica.expect("GET a", "nil")?;
    assert_eq!(replica.info("slave_priority")?, "100");
    Ok(())
}

#[test]
fn a_broken_link_shows_its_last_error_until_it_is_mended() -> Result<()> {
    let (mut primary, (mut replica, http)) = (Node::ours()?, with_http()?);
    replica.follow(&mut primary)?;
    primary.client.run_ok("CONFIG SET requirepass secret-one")?;
    replica.client.run_ok("CONFIG SET masterauth secret-two")?;
    replica.expect("CLIENT KILL TYPE master", "1")?;
    let error = wait_for("the refusal", || {
        Ok(replica.info("master_link_last_error").ok().filter(|it| it.contains("WRONGPASS")))
    })?;
    assert!(!error.contains("secret"), "{error}");
    assert_eq!(ask(&http, "GET /health")?, (200, format!("link down: {error}\n")));
    let sample = format!("\nthermocline_primary_link_error_info{{error=\"{error}\"}} 1\n");
    assert!(ask(&http, "GET /metrics")?.1.contains(&sample));
    replica.client.run_ok("CONFIG SET replica-serve-stale-data no")?;
    assert_eq!(ask(&http, "GET /health")?.0, 503);

    replica.client.run_ok("CONFIG SET masterauth secret-one")?;
    replica.catch_up(&mut primary)?;
    assert!(replica.info("master_link_last_error").is_err());
    assert!(replica.info("master_total_sync_attempts")?.parse::<u64>()? >= 3);
    assert_eq!(ask(&http, "GET /health")?, (200, "ok\n".into()));
    Ok(())
}

#[test]
fn a_server_has_an_id_of_its_own_before_any_replica_comes() -> Result<()> {
    let (mut one, mut other) = (Node::ours()?, Node::ours()?);
    let id = one.info("master_replid")?;
    assert!(id.len() == 40 && id.bytes().all(|it| it.is_ascii_hexdigit()), "{id}");
    assert_eq!(one.info("master_replid")?, id);
    assert_ne!(other.info("master_replid")?, id);
    Ok(())
}
