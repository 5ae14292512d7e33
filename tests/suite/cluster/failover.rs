//! What each kind of failure costs. `faults` has them at random.

use std::fs;
use std::process::Command;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use tempfile::TempDir;
use thermocline_tests::cluster::etcd::{self, Etcd};
use thermocline_tests::cluster::{Cluster, output_of};
use thermocline_tests::process::wait_for;
use thermocline_tests::{Reply, Server};

use super::{PATIENT, expect_refusal, expect_routed, lacks_etcd, wait_for_equal_data};
use crate::support::{build_preload, expect, wait_for_info};

const HASTY: &[(&str, &str)] = &[("cluster-node-timeout", "1000")];

fn wait_for_role(server: &Server, role: &str) -> Result<()> {
    wait_for(role, || Ok((server.client()?.info("replication", "role")? == role).then_some(())))
}

#[test]
fn a_switchover_shows_no_error_and_needs_no_full_copy() -> Result<()> {
    if lacks_etcd()? {
        return Ok(());
    }
    let (mut cluster, is_over) = (Cluster::create(1, 2, PATIENT)?, AtomicBool::new(false));
    let mut blocked = cluster.nodes[0].client()?;
    blocked.send(&["BLPOP", "jobs", "0"]);
    blocked.flush()?;
    wait_for_info(&mut cluster.nodes[0].client()?, "blocked_clients", 1)?;
    let (mut router, mut successor) = (cluster.router(0), cluster.nodes[1].client()?);
    std::thread::scope(|threads| {
        // A client may be sent to the new primary before that knows itself to be one.
        let early = threads.spawn(|| {
            while !is_over.load(Relaxed) {
                let reply = successor.run("INCR early")?;
                ensure!(!reply.is_error() || reply.to_string().starts_with("-MOVED"), "{reply}");
            }
            Ok(())
        });
        let counter = threads.spawn(|| {
            for count in (1..).take_while(|_| !is_over.load(Relaxed)) {
                let replies = [router.run("INCR n")?, router.run("GET n")?];
                ensure!(
                    replies == [Reply::Integer(count), Reply::bulk(count.to_string())],
                    "{replies:?}"
                );
            }
            Ok(())
        });
        let outcome = ["failover #1", "failover #2", "failover #2"].map(|words| cluster.run(words));
        is_over.store(true, Relaxed);
        for client in [counter, early] {
            client.join().map_err(|_| anyhow!("a client panicked"))??;
        }
        outcome.into_iter().try_for_each(|it| it.map(drop))
    })?;
    assert!(blocked.read()?.to_string().starts_with("-MOVED"));
    expect(&mut blocked, "PING", "+PONG")?;

    // A primary that is shut down hands over first: its lease would last another half minute.
    let primary = cluster.owner(0, "n")?;
    cluster.nodes[primary].stop()?;
    assert!(cluster.router(2).run("INCR n")?.integer()? > 1);
    assert_eq!(cluster.log_tails().matches("so this replica takes over").count(), 0);
    let copies =
        cluster.nodes.iter().map(|node| Ok(node.log()?.matches("receiving a full copy").count()));
    assert_eq!(copies.collect::<Result<Vec<_>>>()?, [0, 1, 1]);
    Ok(())
}

#[test]
fn a_primary_goes_on_alone_and_then_its_replica_is_not_promoted() -> Result<()> {
    if lacks_etcd()? {
        return Ok(());
    }
    let mut cluster = Cluster::create(1, 1, HASTY)?;
    cluster.nodes[1].pause()?;
    cluster.nodes[0].client()?.run_ok("SET alone 1")?;
    assert_eq!(cluster.info(0, "synced_replicas")?, "0");
    cluster.nodes[0].kill()?;
    cluster.nodes[1].kill_and_restart()?;
    cluster.wait_for_info(1, "slots_fail", "16384")?;
    expect_refusal(&cluster, "failover #1 --force", "may lack acknowledged writes")?;
    expect_refusal(&cluster, "status #1", "shards that are down: 1")?;

    // An empty server at the primary's address must not become the replica's source.
    let (data, aside) =
        (cluster.nodes[0].dir().to_owned(), cluster.nodes[0].dir().with_file_name("aside"));
    fs::rename(&data, &aside).and_then(|()| fs::create_dir(&data))?;
    cluster.nodes[0].start_again()?;
    wait_for("the stranger to be refused", || {
        Ok(cluster.nodes[1].log()?.contains("does not lead this shard").then_some(()))
    })?;
    cluster.nodes[0].kill()?;
    fs::remove_dir_all(&data).and_then(|()| fs::rename(&aside, &data))?;
    cluster.nodes[0].start_again()?;
    cluster.wait_for_info(1, "synced_replicas", "1")?;

    cluster.nodes[0].kill()?;
    wait_for_role(&cluster.nodes[1], "master")?;
    expect_routed(&mut cluster.router(1), "INCR alone", "2")?;
    // If the only node with the latest writes is gone for good, an operator can do without them.
    cluster.nodes[1].kill()?;
    cluster.nodes[0].start_again()?;
    cluster.run("failover #0 --takeover")?;
    cluster.run("del-node #0 #1")?;
    expect_routed(&mut cluster.router(0), "GET alone", r#""1""#)
}

#[test]
fn a_primary_that_comes_back_with_an_older_disk_yields_to_its_replica() -> Result<()> {
    if lacks_etcd()? {
        return Ok(());
    }
    let mut cluster = Cluster::create(1, 1, PATIENT)?;
    let (data, older) =
        (cluster.nodes[0].dir().to_owned(), cluster.nodes[0].dir().with_file_name("older"));
    cluster.nodes[0].kill()?;
    let mut copy = Command::new("cp");
    copy.arg("-a").args([&data, &older]);
    output_of(copy)?;
    cluster.nodes[0].start_again()?;
    cluster.wait_for_info(0, "state", "ok")?;
    cluster.nodes[0].client()?.run_ok("SET acknowledged 1")?;
    cluster.nodes[0].kill()?;
    fs::remove_dir_all(&data).and_then(|()| fs::rename(&older, &data))?;
    cluster.nodes[0].start_again()?;
    wait_for_role(&cluster.nodes[1], "master")?;
    expect_routed(&mut cluster.router(1), "GET acknowledged", r#""1""#)?;
    wait_for_equal_data(&cluster, 0, 1)
}

/// Makes each `fdatasync` wait for as long as the file `$STALL` exists.
const STALLING_DISK: &str = r#"
    #include <stdlib.h>
    #include <sys/syscall.h>
    #include <unistd.h>
    int fdatasync(int file) {
        while (access(getenv("STALL"), F_OK) == 0) usleep(10000);
        return syscall(SYS_fdatasync, file);
    }"#;

#[test]
fn a_primary_whose_disk_stalls_does_not_blame_its_replica_and_yields_to_it() -> Result<()> {
    if lacks_etcd()? {
        return Ok(());
    }
    let (mut cluster, folder) = (Cluster::on(Etcd::start(1, etcd::QUICK)?, HASTY), TempDir::new()?);
    let (primary, replica) = (cluster.start_node(&[])?, cluster.start_node(&[])?);
    let stall = folder.path().join("stall");
    cluster.nodes[primary].set_variable("LD_PRELOAD", build_preload(folder.path(), STALLING_DISK)?);
    cluster.nodes[primary].set_variable("STALL", &stall);
    cluster.nodes[primary].kill_and_restart()?;
    cluster.run("create #0 #1 --replicas 1")?;
    let mut client = cluster.nodes[primary].client()?;
    client.run_ok("SET saved 1")?;
    fs::write(&stall, "")?;
    client.send(&["SET", "saved", "2"]);
    client.flush()?;
    wait_for_role(&cluster.nodes[replica], "master")?;
    fs::remove_file(&stall)?;
    assert!(client.is_closed()?);
    expect_routed(&mut cluster.router(replica), "GET saved", r#""1""#)
}

#[test]
fn a_shard_that_a_restored_etcd_lacks_keeps_its_slots() -> Result<()> {
    if lacks_etcd()? {
        return Ok(());
    }
    let mut cluster = Cluster::create(1, 0, PATIENT)?;
    let (data, older) = (cluster.etcd.members[0].data(), TempDir::new()?);
    cluster.etcd.members[0].kill()?;
    let mut copy = Command::new("cp");
    copy.arg("-a").arg(&data).arg(older.path().join("data"));
    output_of(copy)?;
    cluster.etcd.members[0].start_again()?;
    cluster.wait_for_info(0, "etcd_connected", "1")?;
    cluster.start_node(&[])?;
    cluster.run("add-node #1 #0")?;
    cluster.router(0).run("SET foo 1")?;
    cluster.nodes[1].client()?.run("CLUSTER MIGRATION IMPORT 12182 12182")?;
    wait_for("the slot to move", || Ok((cluster.owner(0, "foo")? == 1).then_some(())))?;

    cluster.etcd.members[0].kill()?;
    fs::remove_dir_all(&data).and_then(|()| fs::rename(older.path().join("data"), &data))?;
    cluster.etcd.members[0].start_again()?;
    wait_for("the old map to be refused", || {
        Ok(cluster.nodes[1].log()?.contains("as if etcd had been restored").then_some(()))
    })?;
    expect_routed(&mut cluster.router(0), "INCR foo", "2")
}

#[test]
fn a_replica_that_is_not_synced_cannot_stop_a_shard_while_etcd_is_away() -> Result<()> {
    if lacks_etcd()? {
        return Ok(());
    }
    let mut cluster = Cluster::create(1, 1, HASTY)?;
    cluster.nodes[1].pause()?;
    cluster.wait_for_info(0, "synced_replicas", "0")?;
    cluster.etcd.members[0].kill()?;
    cluster.wait_for_info(0, "etcd_connected", "0")?;
    cluster.nodes[1].resume()?;
    let mut client = cluster.nodes[0].client()?;
    for _ in 0..10 {
        client.run("INCR n")?;
        expect(&mut client, "WAIT 1 0", "1")?;
        std::thread::sleep(Duration::from_millis(50));
    }
    cluster.nodes[1].kill()?;
    expect(&mut client, "INCR n", "11")
}

#[test]
fn shards_keep_serving_while_etcd_is_away_or_has_lost_its_data() -> Result<()> {
    if lacks_etcd()? {
        return Ok(());
    }
    // The replica would be dropped after a long pause of the machine, for which etcd is needed.
    let mut cluster = Cluster::create(2, 0, HASTY)?;
    cluster.start_node(&[])?;
    cluster.run("add-node #2 #0 --replica-of #0")?;
    cluster.etcd.members[0].kill()?;
    cluster.wait_for_info(0, "etcd_connected", "0")?;
    let mut router = cluster.router(2);
    ["SET bar 1", "SET foo 2"]
        .into_iter()
        .try_for_each(|line| expect_routed(&mut router, line, "+OK"))?;
    assert!(cluster.run("status #0")?.contains("may have an old map"));

    cluster.etcd.members[0].start_empty()?;
    wait_for("the loss to be noticed", || {
        Ok(cluster.nodes[0].log()?.contains("etcd has no cluster").then_some(()))
    })?;
    expect_routed(&mut router, "INCR bar", "2")?;
    for node in &mut cluster.nodes[..2] {
        node.kill()?;
        fs::remove_file(node.dir().join("thermocline/CLUSTER"))?;
        node.start_again()?;
    }
    cluster.run("create #0 #1 --keep-data")?;
    let mut router = cluster.router(0);
    ["GET bar", "GET foo"]
        .into_iter()
        .try_for_each(|line| expect_routed(&mut router, line, r#""2""#))
}
