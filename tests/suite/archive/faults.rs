//! An archive that is absent or damaged, and mistakes in asking.

use std::fs;
use std::path::Path;

use anyhow::Result;
use thermocline_tests::process::Port;
use thermocline_tests::{Program, Server};

use super::{Archive, Moment, archived, data_of, digest, info, now, wait_until, write};
use crate::monitoring::{ask, metric};
use crate::support::{files_under, fill, noise};

/// Puts a file in place of the archive's folder while `outage` runs.
fn without_archive<T>(
    archive: &Archive,
    server: &mut Server,
    outage: impl FnOnce(&Server) -> Result<T>,
) -> Result<T> {
    let (path, away) = (Path::new(&archive.location), format!("{}.away", archive.location));
    server.pause()?;
    fs::rename(path, &away)?;
    fs::write(path, "")?;
    server.resume()?;
    wait_until(server, "archive_last_error", |error| error.contains("there is no folder"))?;
    let outcome = outage(server)?;
    server.pause()?;
    fs::remove_file(path)?;
    fs::rename(away, path)?;
    server.resume()?;
    wait_until(server, "archive_last_error", str::is_empty).map(|()| outcome)
}

#[test]
fn an_absent_archive_is_shown_and_caught_up_with_but_takes_only_so_much_disk() -> Result<()> {
    let (mut archive, port) = (Archive::in_folder()?, Port::reserve()?);
    let number = port.number.to_string();
    let settings = [("http-port", &*number), ("maxdisk", "32mb"), ("maxmemory", "64mb")];
    let mut server = archive.start(&settings)?;
    let waiting = data_of(&server).join("unarchived");
    let overwrite = |server: &Server, round: u64| {
        let pairs = (0..500).map(|key| [key.to_string(), noise(1000, round + key)]);
        fill(&mut server.client()?, "MSET", pairs)
    };
    let fill_segments = |server: &Server| {
        for round in 0.. {
            overwrite(server, round)?;
            if !files_under(&waiting)?.is_empty() {
                break;
            }
        }
        anyhow::Ok(Moment { digest: digest(server)?, time: now() })
    };

    let bridged = without_archive(&archive, &mut server, |server| {
        let moment = fill_segments(server)?;
        assert!(info(server, "archive_lag_seconds")?.parse::<f64>()? > 0.0);
        assert!(metric(&port, "archive_lag_seconds")? > 0.0);
        assert!(ask(&port, "GET /metrics")?.1.contains("archive_error_info{error=\"cannot send"));
        Ok(moment)
    })?;
    archived(&server)?;
    assert_eq!((files_under(&waiting)?.len(), metric(&port, "archive_gaps_total")?), (0, 0.0));

    let lost = without_archive(&archive, &mut server, |server| {
        let moment = fill_segments(server)?;
        server.client()?.run_ok("CONFIG SET archive-journal-size 0")?;
        wait_until(server, "archive_enabled", |_| {
            files_under(&waiting).is_ok_and(|it| it.is_empty())
        })?;
        Ok(moment)
    })?;
    let after = write(&server, &["SET after 1"])?;
    assert_eq!(info(&server, "archive_gaps")?, "1");
    archive.expect_moment(&bridged)?;
    archive.expect_refusal(&["--until", &lost.time], "it has a gap from")?;
    archive.expect(&[], &after)
}

#[test]
fn an_unmounted_volume_leaves_no_hole() -> Result<()> {
    let mut archive = Archive::in_folder()?;
    let mut server = archive.start(&[])?;
    let (path, away) = (archive.location.clone(), format!("{}.away", archive.location));
    write(&server, &["SET a 1"])?;

    // A folder inside the mount point vanishes, and the journal waits for it.
    fs::rename(&path, &away)?;
    server.client()?.run_ok("SET b 2")?;
    wait_until(&server, "archive_last_error", |error| error.contains("there is no folder"))?;
    fs::rename(&away, &path)?;
    archive.expect(&[], &archived(&server)?)?;
    assert_eq!(info(&server, "archive_gaps")?, "0");

    // The mount point itself stays, and is empty.
    server.pause()?;
    fs::rename(&path, &away).and_then(|()| fs::create_dir(&path))?;
    server.resume()?;
    wait_until(&server, "archive_gaps", |gaps| gaps == "1")?;
    archive.expect(&[], &write(&server, &["SET c 3"])?)
}

#[test]
fn a_missing_or_damaged_object_is_named_and_never_gives_an_older_state() -> Result<()> {
    let mut archive = Archive::in_folder()?;
    let mut server = archive.start(&[])?;
    let early = write(&server, &["SET a 1"])?;
    write(&server, &["SET b 2"])?;
    write(&server, &["SET c 3"])?;
    server.kill()?;
    let last = |part| anyhow::Ok(archive.objects(part)?.pop().unwrap());
    let [piece, table, head, base] =
        ["/journal/", ".sst", "/head", "/base-"].map(|it| last(it).unwrap());
    for path in [&piece, &table, &head, &base] {
        let (name, intact) = (path.file_name().unwrap().to_string_lossy(), fs::read(path)?);
        let mut flipped = intact.clone();
        flipped[intact.len() / 2] ^= 1;
        for bytes in [flipped, Vec::new()] {
            fs::write(path, bytes)?;
            archive.expect_refusal(&[], &format!("{name} is damaged"))?;
        }
        fs::remove_file(path)?;
        archive.expect_refusal(&[], "is missing")?;
        if *path == piece {
            archive.expect_moment(&early)?;
        }
        fs::write(path, intact)?;
    }

    archive.expect_refusal(&["--until", "2000-01-01 00:00:00+01:00"], "it begins at")?;
    archive.expect_refusal(&["--until", &now()], "it ends at")?;
    archive.expect_refusal(&["--until", "2030-01-01T00:00:00"], "a time with its zone")?;
    archive.expect_refusal(&["--span", "0"], "there is no span")?;
    archive.restore(&[])?;
    archive.restored.kill()?;
    assert!(archive.run(&[]).is_err_and(|it| it.to_string().contains("never overwritten")));
    Ok(())
}

#[test]
fn an_earlier_base_copy_stands_in_for_a_damaged_one() -> Result<()> {
    let mut archive = Archive::in_folder()?;
    let mut server = archive.start(&[])?;
    write(&server, &["SET a 1", "CONFIG SET archive-retention 4"])?;
    wait_until(&server, "archive_enabled", |_| {
        archive.objects("/base-").is_ok_and(|it| it.len() > 1)
    })?;
    let last = write(&server, &["CONFIG SET archive-retention 0", "SET b 2"])?;
    server.kill()?;
    for base in &archive.objects("/base-")?[1..] {
        fs::write(base, "damaged")?;
    }
    archive.expect(&[], &last)
}

#[test]
fn a_location_that_can_never_work_stops_the_start_without_showing_it() -> Result<()> {
    let keys = [("archive-s3-access-key", "key"), ("archive-s3-secret-key", "hush")];
    for (location, endpoint, complaint) in [
        ("s3://key:hush@bucket", "http://127.0.0.1:1", "only letters"),
        ("gs://hush", "http://127.0.0.1:1", "a folder or s3://"),
        ("s3://bucket", "http://key:hush@127.0.0.1:1", "endpoint must be like"),
        ("s3://bucket", "127.0.0.1:1", "endpoint must be like"),
    ] {
        let settings = [keys, [("archive", location), ("archive-s3-endpoint", endpoint)]].concat();
        let error = Server::start(Program::Thermocline, &settings).err().map(|it| it.to_string());
        let error = error.unwrap_or_default();
        assert!(error.contains(complaint) && !error.contains("hush"), "{location}: {error}");
    }
    Ok(())
}
