//! Moving in from a live Redis Cluster.

use anyhow::Result;
use thermocline_tests::cluster::router::Router;
use thermocline_tests::cluster::{Cluster, address, start_redis_cluster};
use thermocline_tests::peers::skip_without;
use thermocline_tests::{Program, Reply};

use super::{PATIENT, expect_refusal, expect_routed, lacks_etcd, wait_for_equal_data};

const KEYS: usize = 300;

fn write_round(redis: &mut Router, round: usize) -> Result<()> {
    for key in 0..KEYS {
        let line = match key % 3 {
            0 => format!("RPUSH key:{key} {round}"),
            1 => format!("SET key:{key} {round} EX 9999"),
            _ => format!(
                "EVAL \"redis.call('HINCRBY', KEYS[1], 'a', 1) redis.call('HSET', KEYS[1], 'b', {round})\" 1 key:{key}"
            ),
        };
        assert!(!redis.run(&line)?.is_error(), "{line}");
    }
    Ok(())
}

fn read_all(router: &mut Router) -> Result<Vec<Reply>> {
    let read = |key| {
        router.run(&format!(
            "{} key:{key} {}",
            ["LRANGE", "GET", "HMGET"][key % 3],
            ["0 -1", "", "a b"][key % 3]
        ))
    };
    (0..KEYS).map(read).collect()
}

#[test]
fn a_redis_cluster_is_copied_and_followed_until_the_switch() -> Result<()> {
    if lacks_etcd()? || skip_without(Program::Redis)? {
        return Ok(());
    }
    let source = start_redis_cluster(3, &[("repl-diskless-sync-delay", "0")])?;
    let (cluster, mut redis) = (Cluster::create(2, 1, PATIENT)?, Router::new(source[0].port()));
    let (follow, mut router) = (format!("follow {} #0", address(&source[1])), cluster.router(0));
    write_round(&mut redis, 0)?;
    for node in &source {
        node.client()?.call(&[
            "FUNCTION",
            "LOAD",
            "#!lua name=it\nredis.register_function('one', function() return 1 end)",
        ])?;
    }
    expect_routed(&mut router, "SET mine 1", "+OK")?;
    expect_refusal(&cluster, &follow, "holds 1 keys")?;
    expect_refusal(&cluster, "follow #1 #0", "cannot follow itself")?;
    expect_routed(&mut router, "DEL mine", "1")?;

    cluster.run(&follow)?;
    assert_eq!(read_all(&mut router)?, read_all(&mut redis)?);
    assert!(router.run("SET mine 1")?.to_string().starts_with("-READONLY"));
    source[1].client()?.run_ok("FLUSHALL")?;
    write_round(&mut redis, 1)?;
    // A new primary takes the following up.
    cluster.run("failover #2")?;
    write_round(&mut redis, 2)?;
    cluster.run("switch #3")?;
    assert_eq!(read_all(&mut router)?, read_all(&mut redis)?);
    assert_eq!(router.run("PEXPIRETIME key:1")?, redis.run("PEXPIRETIME key:1")?);
    expect_routed(&mut router, "FCALL one 1 foo", "1")?;
    wait_for_equal_data(&cluster, 0, 2)?;
    wait_for_equal_data(&cluster, 1, 3)?;
    expect_routed(&mut router, "SET mine 1", "+OK")?;
    cluster.run("switch #0").map(drop)
}
