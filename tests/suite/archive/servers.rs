//! Several servers that share an archive.

use std::fs;

use anyhow::Result;
use thermocline_tests::cluster::Cluster;
use thermocline_tests::cluster::etcd::{self, Etcd};
use thermocline_tests::peers::{self, skip_unless};
use thermocline_tests::process::wait_for;

use super::{Archive, archived, copy_folder, data_of, wait_until, write};
use crate::support::NO_FSYNC;

#[test]
fn the_archive_follows_a_failover() -> Result<()> {
    let mut archive = Archive::in_folder()?;
    let mut primary = archive.start(&[])?;
    let alone = write(&primary, &["SET a 1"])?;
    let address = format!("127.0.0.1 {}", primary.port());
    let mut replica = archive.start(&[("replicaof", &address)])?;
    wait_until(&replica, "master_link_status", |status| status == "up")?;
    let both = write(&primary, &["SET b 2", "WAIT 1 0"])?;
    archived(&replica)?;
    let list = archive.run(&["--list"])?;
    assert!(
        list.contains(" primary ") && list.contains(" replica ") && !list.contains("\n\n"),
        "{list}"
    );

    primary.kill()?;
    let bases = archive.objects("/base-")?;
    write(&replica, &["REPLICAOF NO ONE"])?;
    let promoted = write(&replica, &["SET c 3"])?;
    assert_eq!(archive.objects("/base-")?, bases, "a promotion needs no base copy");

    // The old primary comes back unaware, and is then told.
    primary.start_again()?;
    let split = write(&primary, &["SET stray 1"])?;
    archived(&replica)?;
    archive.expect_refusal(&["--until", &split.time], "2 servers were primaries")?;
    archive.expect_refusal(&[], "were both primaries")?;
    archive.expect(&["--span", &archive.span_of(&primary)?, "--until", &split.time], &split)?;
    primary.client()?.run_ok(&format!("REPLICAOF 127.0.0.1 {}", replica.port()))?;
    wait_until(&primary, "master_link_status", |status| status == "up")?;
    archived(&primary)?;
    let last = write(&replica, &["SET d 4"])?;
    replica.kill()?;
    primary.kill()?;

    for moment in [&alone, &both, &promoted] {
        archive.expect_moment(moment)?;
    }
    archive.expect(&[], &last)
}

#[test]
fn a_primary_that_starts_after_its_successor_has_died_is_not_taken_for_the_latest() -> Result<()> {
    let mut archive = Archive::in_folder()?;
    let mut primary = archive.start(&[])?;
    let mut replica = archive.start(&[("replicaof", &format!("127.0.0.1 {}", primary.port()))])?;
    wait_until(&replica, "master_link_status", |status| status == "up")?;
    archived(&primary)?;
    primary.kill()?;
    let newest = write(&replica, &["REPLICAOF NO ONE", "SET promoted 1"])?;
    replica.kill()?;
    primary.start_again()?;
    archived(&primary)?;
    archive.expect_refusal(&[], "were both primaries")?;
    archive.expect(&["--span", &archive.span_of(&replica)?], &newest)
}

#[test]
fn a_shard_is_restored_into_its_running_cluster_and_a_removed_node_does_not_count() -> Result<()> {
    if skip_unless(peers::etcd())? {
        return Ok(());
    }
    let mut archive = Archive::in_folder()?;
    let mut cluster = Cluster::on(Etcd::start(1, etcd::QUICK)?, NO_FSYNC);
    let archiving = [("archive", &*archive.location), ("archive-interval", "20")];
    for settings in [&archiving[..], &[], &archiving, &[]] {
        cluster.start_node(settings)?;
    }
    cluster.run("create #0 #1")?;
    cluster.run("add-node #2 #0 --replica-of #0")?;
    cluster.router(0).run("SET foo moves")?;
    cluster.nodes[0].client()?.run("CLUSTER MIGRATION IMPORT 12182 12182")?;
    wait_for("the slot to move", || Ok((cluster.owner(1, "foo")? == 0).then_some(())))?;
    cluster.run("del-node #2")?;
    let last = write(&cluster.nodes[0], &["APPEND foo !", "SET bar 1"])?;
    archived(&cluster.nodes[2])?;

    let replace = "add-node #3 #1 --replace #0";
    assert!(cluster.run(replace).is_err_and(|it| format!("{it:#}").contains("is still running")));
    cluster.nodes[0].kill()?;
    archive.expect(&[], &last)?;
    archive.restored.stop()?;
    cluster.nodes[3].kill()?;
    fs::remove_dir_all(data_of(&cluster.nodes[3]))?;
    copy_folder(&data_of(&archive.restored), &data_of(&cluster.nodes[3]))?;
    cluster.nodes[3].start_again()?;
    cluster.wait_for_info(1, "slots_fail", "8193")?;
    cluster.run(replace)?;
    cluster.run(replace)?;
    assert_eq!(cluster.router(1).run("GET foo")?.text()?, "moves!");
    Ok(())
}

#[test]
fn neither_a_copy_of_the_directory_nor_a_stranger_overwrites_anything() -> Result<()> {
    let mut archive = Archive::in_folder()?;
    let mut original = archive.start(&[])?;
    let common = write(&original, &["SET a 1"])?;
    original.stop()?;
    let mut copy = archive.start(&[])?;
    let stranger = write(&copy, &["SET stranger 1"])?;
    copy.stop()?;
    let strangers_span = archive.span_of(&copy)?;
    fs::remove_dir_all(data_of(&copy))?;
    copy_folder(&data_of(&original), &data_of(&copy))?;

    // Both go on from the same position, with writes of the same size.
    original.start_again()?;
    copy.start_again()?;
    let ends = [write(&original, &["SET b 1"])?, write(&copy, &["SET b 2"])?];
    archive.expect_refusal(&[], "unrelated servers")?;
    archive.expect(&["--span", &strangers_span], &stranger)?;
    for (server, end) in [&mut original, &mut copy].into_iter().zip(ends) {
        server.kill_and_restart()?;
        archived(server)?;
        let list = archive.run(&["--list"])?;
        let port = format!(":{}", server.port());
        let is_own = |line: &&str| line.ends_with(&port) && !line.starts_with(&strangers_span);
        let span = &list.lines().rfind(is_own).unwrap()[..16];
        archive.expect(&["--span", span], &end)?;
        archive.expect(&["--span", span, "--until", &common.time], &common)?;
    }
    Ok(())
}
