//! A node without etcd, which serves every slot.

use anyhow::Result;
use thermocline_tests::cluster::start_redis_cluster;
use thermocline_tests::peers::skip_without;
use thermocline_tests::{Program, Reply, Server};

use crate::support::expect;

const ENABLED: &[(&str, &str)] = &[("cluster-enabled", "yes")];

const LINES: &str = r##"
    MSET {a}1 1 {a}2 2
    MSET a 1 b 2
    MGET {a}1 {a}2
    RENAME {a}1 b
    ZUNIONSTORE a 2 {a}x b
    ZUNIONSTORE a 9 b
    XREAD STREAMS a b 0 0
    WATCH a b
    SPUBLISH a hello
    SSUBSCRIBE a b
    PUBLISH a hello
    SELECT 0
    SELECT 1
    MOVE a 1
    SWAPDB 0 0
    COPY {a}1 {a}3 DB 1
    COPY {a}1 {a}3 DB 0
    REPLICAOF NO ONE
    FAILOVER
    RPUSH {a}list 2 1
    SORT {a}list BY {a}* GET # GET {a}*
    SORT {a}list BY w*
    SORT {a}list GET *{a}
    SORT {a}list BY nosort
    SORT {a}list STORE b
    MULTI
    SET a 1
    SET b 1
    EXEC
    MULTI
    MSET a 1 b 2
    EXEC
    MULTI
    INCR {a}1
    PING
    INCR {a}2
    EXEC
    EVAL "return 1" 2 a b
    EVAL "redis.call('SET', 'a', 1) return redis.call('SET', 'b', 1)" 1 c
    EVAL "return redis.call('MGET', 'a', 'b')" 0
    EVAL "#!lua\nredis.call('GET', 'a') return redis.call('GET', 'b')" 0
    EVAL "#!lua\nreturn redis.call('GET', 'b')" 1 a
    EVAL "#!lua flags=allow-cross-slot-keys\nreturn redis.call('GET', 'b')" 1 a
    EVAL "#!lua flags=no-cluster\nreturn 1" 0
    READONLY
    READWRITE
    ASKING
    CONFIG GET databases
    CONFIG GET cluster-enabled
    CLUSTER KEYSLOT {a}x
    CLUSTER COUNTKEYSINSLOT 15495
    CLUSTER COUNTKEYSINSLOT 16384
    CLUSTER COUNTKEYSINSLOT x
    CLUSTER GETKEYSINSLOT 3300 9
    CLUSTER GETKEYSINSLOT 3300 0
    CLUSTER GETKEYSINSLOT 1 -1
    CLUSTER SLOT-STATS SLOTSRANGE 3299 3300
    CLUSTER SLOT-STATS SLOTSRANGE 2 1
    CLUSTER SLOT-STATS ORDERBY KEY-COUNT LIMIT 3
    CLUSTER SLOT-STATS ORDERBY key-count LIMIT 2 ASC
    CLUSTER SLOT-STATS ORDERBY KEY-COUNT LIMIT 0
    CLUSTER REPLICAS nobody
    CLUSTER FAILOVER
    CLUSTER MIGRATION IMPORT 1 2
    CLUSTER MIGRATION STATUS ALL
    CLUSTER MIGRATION CANCEL ALL
    CLUSTER LINKS
    CLUSTER SAVECONFIG
    FLUSHALL
    CLUSTER COUNTKEYSINSLOT 15495
"##;

#[test]
fn it_answers_as_a_redis_that_has_every_slot() -> Result<()> {
    if skip_without(Program::Redis)? {
        return Ok(());
    }
    let (server, redis) =
        (Server::start(Program::Thermocline, ENABLED)?, start_redis_cluster(1, &[])?);
    let (mut ours, mut theirs) = (server.client()?, redis[0].client()?);
    for protocol in ["2", "3"] {
        for client in [&mut ours, &mut theirs] {
            assert!(client.call(&["HELLO", protocol])?.leaves().contains(&&Reply::bulk("cluster")));
        }
        for line in LINES.trim().lines() {
            expect(&mut ours, line, &theirs.run(line)?.to_string())?;
        }
    }
    Ok(())
}

#[test]
fn a_server_with_data_can_turn_cluster_mode_on_and_off() -> Result<()> {
    let mut server = Server::start(Program::Thermocline, &[])?;
    server.client()?.run_ok("MSET a 1 {a}2 2 b 3")?;
    expect(
        &mut server.client()?,
        "CLUSTER INFO",
        "-ERR This instance has cluster support disabled",
    )?;
    server.set("cluster-enabled", "yes");
    server.restart()?;
    let (mut client, port) = (server.client()?, server.port());
    let id = client.run("CLUSTER MYID")?.text()?.to_owned();
    expect(
        &mut client,
        "CLUSTER SLOTS",
        &format!(r#"[[0, 16383, ["127.0.0.1", {port}, "{id}", []]]]"#),
    )?;
    let line = format!("{id} 127.0.0.1:{port}@{port} myself,master - 0 0 0 connected 0-16383\n");
    assert_eq!(client.run("CLUSTER NODES")?.text()?, line);
    assert!(client.run("CLUSTER INFO")?.text()?.starts_with("cluster_state:ok\r\n"));
    assert_eq!(
        [client.info("cluster", "cluster_enabled")?, client.info("server", "redis_mode")?],
        ["1", "cluster"]
    );
    client.run_ok("SET {a}3 3")?;
    server.kill_and_check()?;
    server.start_again()?;
    expect(&mut server.client()?, "CLUSTER COUNTKEYSINSLOT 15495", "3")?;
    assert_eq!(server.client()?.run("CLUSTER MYID")?.text()?, id);

    server.set("cluster-enabled", "no");
    server.restart()?;
    expect(&mut server.client()?, "MGET a b {a}3", r#"["1", "3", "3"]"#)?;
    server.client()?.run_ok("SWAPDB 0 1")?;
    server.set("cluster-enabled", "yes");
    server.stop()?;
    assert!(
        server.start_again().is_err() && server.log()?.contains("database 1"),
        "{}",
        server.log_tail()
    );
    Ok(())
}
