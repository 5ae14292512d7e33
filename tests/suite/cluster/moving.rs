//! Moving slots between shards.

use std::process::Stdio;

use anyhow::Result;
use thermocline_tests::cluster::etcd::{self, Etcd};
use thermocline_tests::cluster::{Cluster, address};
use thermocline_tests::process::{Process, wait_for};
use thermocline_tests::{Client, Reply};

use super::{PATIENT, expect_routed, lacks_etcd, wait_for_equal_data};
use crate::support::{TINY, expect, fill, noise, wait_for_info};

/// A key of each type in the slot of `foo`, both small and large.
fn add_every_type(client: &mut Client) -> Result<Vec<String>> {
    for (size, len) in [("small", 2), ("large", 600)] {
        let numbers = || (0..len).map(|it: u32| it.to_string());
        fill(client, &format!("HSET {{foo}}hash-{size}"), numbers().map(|it| [it.clone(), it]))?;
        fill(client, &format!("ZADD {{foo}}board-{size}"), numbers().map(|it| [it.clone(), it]))?;
        for command in ["SADD", "RPUSH", "PFADD", "BF.MADD"] {
            fill(client, &format!("{command} {{foo}}{command}-{size}"), numbers().map(|it| [it]))?;
        }
        client.run_ok(&format!(
            "SET {{foo}}string-{size} {} EX 9999",
            noise(100 * len as usize, 1)
        ))?;
        client.run_ok(&format!(
            "JSON.SET {{foo}}json-{size} $ [{}]",
            Vec::from_iter(numbers()).join(",")
        ))?;
    }
    for line in [
        "XADD {foo}stream * a 1",
        "XGROUP CREATE {foo}stream group 0",
        "XREADGROUP GROUP group me STREAMS {foo}stream >",
        "HEXPIRE {foo}hash-large 9999 FIELDS 1 7",
    ] {
        assert!(!client.run(line)?.is_error(), "{line}");
    }
    let names = client.run("CLUSTER GETKEYSINSLOT 12182 99")?;
    names.items()?.iter().map(|name| Ok(name.text()?.to_owned())).collect()
}

fn describe(client: &mut Client, keys: &[String]) -> Result<Vec<Reply>> {
    let commands = [&["DEBUG", "DIGEST-VALUE"][..], &["PEXPIRETIME"]];
    let requests = keys.iter().flat_map(|key| commands.map(|command| [command, &[key]].concat()));
    let mut replies = client.pipeline(requests)?;
    replies.push(client.run("HPEXPIRETIME {foo}hash-large FIELDS 1 7")?);
    replies.push(client.run("XPENDING {foo}stream group")?);
    Ok(replies)
}

#[test]
fn slots_move_whole_to_a_shard_and_its_replica_and_their_clients_follow() -> Result<()> {
    if lacks_etcd()? {
        return Ok(());
    }
    let mut cluster = Cluster::create(1, 1, &[PATIENT, TINY].concat())?;
    let mut source = cluster.nodes[0].client()?;
    let keys = add_every_type(&mut source)?;
    assert_eq!(keys.len(), 17);
    source.run_ok("SET bar stays")?;
    source.call(&[
        "FUNCTION",
        "LOAD",
        "#!lua name=it\nredis.register_function('one', function() return 1 end)",
    ])?;
    let before = describe(&mut source, &keys)?;
    let [blocked, subscriber, queuing, watching, caching] =
        [(); 5].map(|()| cluster.nodes[0].client());
    let (mut blocked, mut subscriber, mut queuing, mut watching, mut caching) =
        (blocked?, subscriber?, queuing?, watching?, caching?);
    blocked.send(&["BLPOP", "{foo}empty", "0"]);
    blocked.flush()?;
    wait_for_info(&mut source, "blocked_clients", 1)?;
    subscriber.pipeline([["SSUBSCRIBE", "bar"], ["SSUBSCRIBE", "foo"]])?;
    queuing.pipeline([&["MULTI"][..], &["INCR", "foo"]])?;
    watching.pipeline([&["WATCH", "foo"][..], &["MULTI"], &["GET", "bar"]])?;
    caching.pipeline([&["HELLO", "3"][..], &["CLIENT", "TRACKING", "ON"], &["GET", "foo"]])?;

    (0..2).try_for_each(|_| cluster.start_node(&[]).map(drop))?;
    cluster.run("add-node #2 #1")?;
    cluster.run("add-node #3 #0 --replica-of #2")?;
    let mut target = cluster.nodes[2].client()?;
    target.run("CLUSTER MIGRATION IMPORT 12000 12999")?;
    let moved = format!("-MOVED 12182 {}", address(&cluster.nodes[2]));
    assert_eq!(blocked.read()?.to_string(), moved);
    assert_eq!(subscriber.read()?.to_string(), r#"["sunsubscribe", "foo", 1]"#);
    expect(&mut queuing, "EXEC", &moved)?;
    assert!(watching.run("EXEC")?.is_null());
    assert!(caching.read()?.leaves().contains(&&Reply::bulk("invalidate")));
    expect_routed(&mut cluster.router(0), "FCALL one 1 foo", "1")?;
    assert_eq!(describe(&mut target, &keys)?, before);
    assert_eq!([source.run("DBSIZE")?, target.run("DBSIZE")?], [1, 17].map(Reply::Integer));
    wait_for_equal_data(&cluster, 2, 3)?;
    wait_for_equal_data(&cluster, 0, 1)?;
    // The replica has attached its own load, and needed no second full copy.
    assert_eq!(target.info("stats", "sync_full")?, "1");

    // The slots come back, by way of the replica, while the source has old rows of theirs.
    expect_routed(&mut cluster.router(0), "DEL {foo}SADD-small", "1")?;
    cluster.run("del-node #2")?;
    cluster.run("del-node #0 #3")?;
    expect_routed(&mut cluster.router(3), "EXISTS {foo}SADD-small {foo}SADD-large", "1")?;
    expect(&mut source, "DBSIZE", "17")?;
    wait_for_equal_data(&cluster, 0, 1)?;
    assert!(cluster.run("del-node #0 #3")?.contains("is not in the cluster"));
    // A former member may join again, although it has kept an old copy.
    cluster.run("add-node #2 #0 --replica-of #0")?;
    wait_for_equal_data(&cluster, 0, 2)?;
    cluster.nodes.iter_mut().try_for_each(|node| node.kill_and_check())
}

#[test]
fn a_server_with_data_becomes_the_first_shard_and_is_divided_by_bytes() -> Result<()> {
    if lacks_etcd()? {
        return Ok(());
    }
    let mut cluster =
        Cluster::on(Etcd::start(1, etcd::QUICK)?, &[PATIENT, &[("maxmemory", "64mb")]].concat());
    cluster.start_node(&[("cluster-enabled", "no"), ("cluster-etcd", "")])?;
    let mut client = cluster.nodes[0].client()?;
    // Half of the bytes are in one slot, and more than the process could hold twice.
    fill(&mut client, "MSET", (0..400).map(|it| [format!("key:{it}"), noise(100_000, it)]))?;
    let value = noise(100_000, 1);
    (0..400).try_for_each(|it| client.call(&["HSET", "foo", &it.to_string(), &value]).map(drop))?;
    cluster.nodes[0].set("cluster-enabled", "yes");
    cluster.nodes[0].set("cluster-etcd", &cluster.etcd.urls());
    cluster.nodes[0].restart()?;
    expect(&mut cluster.nodes[0].client()?, "HLEN foo", "400")?;
    cluster.start_node(&[])?;

    // The tool is interrupted, and then run again.
    let mut command = cluster.tool("create #0 #1")?;
    command.stdout(Stdio::null());
    let tool = Process::spawn(command)?;
    wait_for("a move to begin", || {
        Ok(cluster.nodes[0].log()?.contains("asks for a full copy").then_some(()))
    })?;
    drop(tool);
    cluster.run("create #0 #1")?;
    assert!(cluster.run("rebalance #1")?.contains("balanced already"));
    let counts = [0, 1].map(|node| cluster.nodes[node].client()?.run("DBSIZE")?.integer());
    let [kept, moved] = counts.map(Result::unwrap);
    assert!(kept + moved == 401 && kept.min(moved) < 150, "{kept} and {moved}");
    expect_routed(&mut cluster.router(0), "HSTRLEN foo 399", "100000")?;
    cluster.nodes.iter().try_for_each(|node| node.expect_peak_memory(64 << 20))?;
    let mut source = cluster.nodes[0].client()?;
    wait_for("the source's disk to come back", || {
        Ok((source.info("tiers", "disk_data_bytes")?.parse::<u64>()? < 50 << 20).then_some(()))
    })
}
