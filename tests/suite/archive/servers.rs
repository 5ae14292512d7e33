//! Several servers that share an archive.

use std::fs;

use anyhow::Result;

use super::{Archive, archived, copy_folder, data_of, wait_until, write};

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
